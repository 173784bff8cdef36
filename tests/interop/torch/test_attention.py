import math

import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import hcq
from hcq.interop.torch import _program

aten = torch.ops.aten
AMD, NVIDIA = (pytest.mark.parametrize("arch", [each]) for each in ("gfx1100", "sm_90"))


@pytest.fixture
def calls(monkeypatch):
    """The wrapper of each program that is captured."""
    found, lower = [], _program.lower

    def note(traced):
        lowered = lower(traced)
        found.append(lowered.call)
        return lowered

    monkeypatch.setattr(_program, "lower", note)
    return found


def test_every_option_equals_eager(check, calls):
    def cases(query, key, value, bias):
        return (
            attend(query, key, value, is_causal=True, enable_gqa=True),
            attend(query, key, value, bias > 0, enable_gqa=True),
            attend(query[0, :2], key[0, :1], value[0, :, :, :7], bias[0], scale=0.3),
            attend(query.view(2, 2, 2, 37, 20), key[:, None], value[:1, None], bias[0, :, :1] > 0),
        )

    bias = randn(4, 37, 45)
    bias[:, 3], bias[:, 4], bias[:, 5, :40] = -math.inf, torch.finfo().min, -math.inf
    check(cases, randn(2, 4, 37, 20), randn(2, 2, 45, 20), randn(2, 2, 45, 20), bias)
    assert calls[0].count("hcq.attention") == 4


@NVIDIA
def test_a_single_row_doubles_and_wide_heads_need_no_fused_kernel(check, calls):
    def cases(query, key, mask):
        narrow = key[..., :5].double()
        return (
            attend(query[:, :, :1], key, key, mask, enable_gqa=True),
            attend(query[:, :2], key, key, mask),
            attend(narrow, narrow, narrow, is_causal=True),
        )

    mask = torch.tensor([[True, False, True], [False] * 3]).view(2, 1, 1, 3)
    check(cases, randn(2, 4, 2, 300), randn(2, 2, 3, 300), mask, atol=1e-4, rtol=1e-4)
    assert "hcq.attention" not in calls[0]


@AMD
def test_one_program_serves_all_lengths(check, calls):
    def layer(query, key, mask):
        return attend(query.transpose(1, 2), key, key, mask, enable_gqa=True).transpose(1, 2).view(query.shape)

    def inputs(batch, rows, columns):
        return randn(batch, rows, 4, 8), randn(batch, 2, columns, 8), randn(batch, 1, rows, columns) > 0

    batch, rows, columns = Dim("batch", max=4), Dim("rows", max=70), Dim("columns", max=70)
    shapes = {0: batch, 1: rows}, {0: batch, 2: columns}, {0: batch, 2: rows, 3: columns}
    others = [inputs(*each) for each in [(1, 1, 1), (4, 70, 70), (2, 1, 9), (0, 3, 3)]]
    check(layer, *inputs(2, 5, 7), others=others, dynamic_shapes=shapes)
    assert len(calls) == 1


@NVIDIA
def test_gradients_equal_eager(check):
    def gradients(*inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        out = attend(*inputs, enable_gqa=True)
        return torch.autograd.grad(out, inputs, out.detach().cos())

    check(gradients, randn(2, 4, 5, 8), randn(2, 2, 7, 8), randn(1, 2, 7, 3), randn(5, 7))


@AMD
def test_the_cpus_flash_operators_give_their_values_and_strides(check):
    def both_ways(query, key, value, mask):
        inputs = query.transpose(1, 2), key, value
        out, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, attn_mask=mask)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = backward(out.cos(), *inputs, out, log_sums, 0.0, False, attn_mask=mask)
        return [each.transpose(1, 2).view(-1) for each in (out, log_sums, *gradients)]

    mask = randn(5, 7).index_fill(0, torch.tensor(2), -math.inf)
    check(both_ways, randn(2, 5, 4, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8), mask)


@NVIDIA
def test_torchs_layers_get_the_fused_kernel(check, calls):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    check(lambda x: layer(x, src_key_padding_mask=padding), randn(2, 5, 16))
    assert "hcq.attention" in calls[0]


@AMD
def test_the_layers_that_are_single_operators_equal_eager(check):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).requires_grad_(False)
    parameters = [each.normal_(std=0.3) for each in layer.parameters()]
    of_attention, feed_forward, norms = (16, 2, *parameters[:4]), parameters[4:8], parameters[8:]
    padding = torch.arange(5) >= torch.tensor([[3], [0]])

    def layers(x):
        attended = aten._native_multi_head_attention(x, x, x, *of_attention, padding, True, True, 1)
        return attended, aten._transformer_encoder_layer_fwd(x, *of_attention, True, True, 0.1, *norms, *feed_forward)

    check(layers, randn(2, 5, 16))


@AMD
def test_shapes_that_do_not_suit_are_refused(bridge):
    query, key = randn(4, 3, 8), randn(4, 5, 8)
    with pytest.raises(hcq.UsageError, match="cannot take the shapes"):
        bridge.capture(lambda: attend(query, key, key[:, :4]))
    with pytest.raises(hcq.UsageError, match="must divide the 4"):
        bridge.capture(lambda: attend(query, key[:3], key[:3], enable_gqa=True))
    with pytest.raises(RuntimeError, match="expand"):
        bridge.capture(lambda: attend(query, key, key, randn(3, 4)))
