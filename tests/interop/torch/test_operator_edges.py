"""What PyTorch's samples leave out: extreme values, aliases, long reductions, and the operators of whole layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import hcq

amd = pytest.mark.parametrize("arch", ["gfx1100"])
nvidia = pytest.mark.parametrize("arch", ["sm_90"])

UNARY = """abs neg sign signbit floor ceil round trunc frac sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p
    sin cos tan tanh sinh cosh asin acos atan erf erfinv sigmoid isnan isinf isfinite nan_to_num relu gelu silu mish elu
    softplus logsigmoid hardswish hardsigmoid leaky_relu logical_not"""
BINARY = "add sub mul floor_divide remainder fmod pow maximum minimum eq lt logical_and logical_xor"


def by_name(names, *operands):
    return {name: (getattr(torch, name, None) or getattr(F, name))(*operands) for name in names.split()}


def both_signs(dtype, *values):
    return torch.tensor([*values, *(-each for each in values), math.nan], dtype=torch.float64).to(dtype)


def test_functions_of_one_number_take_denormal_huge_and_infinite_ones(check):
    tiny, most = torch.finfo().tiny, torch.finfo().max
    values = both_signs(torch.float32, 0.0, tiny / 4, tiny, 1e-3, 0.5, 1, 1.5, 2.5, 20, 100, 12345.678, most, math.inf)
    check(lambda x: by_name(UNARY, x), values, rtol=3e-6, atol=1e-6)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_90", torch.float32), ("gfx1100", torch.bfloat16)])
def test_functions_of_two_numbers_take_every_pair(check, dtype):
    values = both_signs(dtype, 0.0, 1e-3, 0.1, 0.5, 1, 2.5, 3, 7, 1000, 12345.678, math.inf)

    def function(a, b):
        quotients = [torch.div(a, b, rounding_mode=mode) for mode in (None, "trunc", "floor")]
        return by_name(f"{BINARY} atan2 copysign fmax xlogy", a, b), quotients, a // 0.1, a % 0.3

    check(function, *torch.cartesian_prod(values, values).t().contiguous())


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_90", torch.uint8), ("gfx1100", torch.int8), ("sm_90", torch.int64)],
)
def test_integers_round_wrap_and_shift_as_in_eager(check, dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = torch.tensor(
        [1, 2, 3, 7, 8, 63, 64, most, *([-1, -2, -7, least + 1, least] if least else [])], dtype=dtype
    )
    pairs = torch.cartesian_prod(values, values)
    pairs = pairs[(pairs[:, 0] != least) | (pairs[:, 1] != -1)]  # whose quotient the CPU traps

    def function(a, b):
        others = a << b, a >> b, a << 70, a // 3, a % 3, 2**b, a + b > b, torch.div(a, b, rounding_mode="trunc")
        return by_name(BINARY, a, b), by_name("abs neg sign relu", a), others, torch.cat([a, b])

    check(function, *pairs.t().contiguous())


@nvidia
def test_fusion_changes_no_rounding(check):
    def function(x, half):
        casts = x.half().float(), x.bfloat16().float(), (x / x).long(), x * 0.3 - (x * 0.3).amax()
        tenths = torch.full_like(half, 0.1), half.masked_fill(half > 0, 0.1), half.new_full((2,), 0.1)
        return (
            casts,
            [each.float() for each in tenths],
            (half + 1) - half,
            half * 3 == (half.float() * 3).bfloat16(),
            (x.double() * 0).signbit(),
        )

    check(function, torch.randn(300) * 1000, (torch.randn(300) * 300).bfloat16(), rtol=0, atol=0)


@amd
def test_arithmetic_on_a_range_keeps_its_type(check):
    def function():
        index = torch.arange(5)
        wide = index * 2**30, index * 2**31, (index * 2**20) ** 2, torch.arange(0, 5 * 2**30, 2**30)
        narrow = (index * 100).byte().long(), (index * 301).bfloat16().float(), index.bool().long()
        return wide, narrow, (index - 3) // 2, (index - 3) % 2, (index - 3).fmod(2)

    check(function, rtol=0, atol=0)


@amd
def test_a_tensor_may_be_written_from_itself(check):
    def function(shifted, rolled, flipped, scattered, indexed, square):
        shifted[1:] = shifted[:-1].clone()
        rolled.copy_(rolled.roll(1))
        flipped.add_(flipped.flip(0))
        backwards = torch.arange(len(indexed)).flip(0)
        scattered.scatter_(0, backwards, scattered.clone())
        indexed[backwards] = indexed.clone()
        square.copy_(square.t().clone())
        square[0] = square[:, 1].clone()
        square.diagonal().copy_(square[-1].clone())
        sums = shifted.cumsum(0)
        sums[2:] = sums[:-2].clone()
        return sums

    check(function, *(torch.randint(99, (3000,)) for _ in range(5)), torch.randn(70, 70))


@nvidia
def test_memory_may_be_seen_with_other_types_and_strides(check):
    def function(floats, shorts, flags):
        floats.view(torch.int32).bitwise_and_(-256)
        floats.view(torch.uint8)[:, 1::4] = 0
        (doubled := floats * 2).as_strided((3, 2), (1, 5), 2).zero_()
        flags.view(torch.uint8)[0] = 1
        others = shorts[1:].view(torch.int64), (floats.bfloat16() * 3).view(torch.int16), (floats > 0).view(torch.int8)
        return doubled, (floats.t() + 1).as_strided((4,), (2,), 1), others

    check(function, torch.randn(5, 4), torch.randint(60, (3, 8), dtype=torch.int16), torch.randn(9) > 1)


@nvidia
def test_long_reductions_and_scans(check):
    def function(far, spoilt, columns, counts):
        return far.var(), far.softmax(0), by_name("max argmax", spoilt), columns.sum(0), counts.cummax(0)

    spoilt = torch.randn(20_000).index_fill(0, torch.tensor(555), math.nan)
    check(function, torch.randn(20_001) + 100, spoilt, torch.rand(9001, 3), torch.randint(9999, (20_000,)))


@amd
def test_reductions_of_narrow_types(check):
    def function(flags, octets, halves):
        narrow = octets.sum(1, dtype=torch.uint8) // 3
        return by_name("sum all amax cumsum", flags, 1), by_name("sum amin argmax", octets, 1), narrow, halves.mean()

    octets = torch.randint(256, (5, 40), dtype=torch.uint8)
    check(function, torch.randn(5, 40) > -1.8, octets, (torch.randn(3000) + 100).half())


@nvidia
def test_blocks_suit_every_length(check):
    def function(x):
        rotated = torch.cat([-x[:, 3:], x[:, :3]], 1) * 2
        return x.sum(0), x.softmax(1), x.cumsum(1), rotated, F.adaptive_avg_pool1d(x, 3)

    others = [(torch.rand(shape),) for shape in ((1, 4), (70, 33), (3, 3000))]
    shapes = ({0: Dim("rows", min=1, max=300), 1: Dim("columns", min=4, max=3000)},)
    check(function, torch.rand(2, 5), others=others, dynamic_shapes=shapes)


@amd
def test_pooling_takes_large_windows_ties_and_nans(check):
    def function(x, ties):
        averages = F.avg_pool2d(x, 7, 2, 3, ceil_mode=True, count_include_pad=False), F.adaptive_avg_pool2d(x, (2, 3))
        return averages, F.adaptive_max_pool2d(ties, 3, return_indices=True)

    ties = torch.randint(3, (2, 17, 20)).float()
    ties[0, :3, 2], ties[1, 9:] = math.nan, -math.inf
    check(function, torch.randn(2, 17, 20), ties)


@amd
def test_a_rotary_embedding_may_be_written_with_complex_numbers(check):
    table = torch.polar(torch.ones(9, 4), torch.randn(9, 4))

    def function(x, angles):
        numbers = torch.view_as_complex(x.reshape(2, 5, 3, -1, 2))
        turns = table[2:7].view(1, 5, 1, 4), (torch.polar(torch.ones_like(angles), angles) * 1.5)[:, :, None]
        return [torch.view_as_real(numbers * each).flatten(3) for each in turns]

    check(function, torch.randn(2, 5, 3, 8), torch.randn(2, 5, 4))


@pytest.mark.parametrize(("arch", "layer"), [("sm_90", torch.nn.LSTM), ("gfx1100", torch.nn.GRU)])
def test_recurrent_layers(check, layer):
    check(layer(4, 5), torch.randn(3, 2, 4))


@pytest.mark.parametrize(
    ("arch", "kind", "options"),
    [("sm_90", torch.optim.AdamW, {"amsgrad": True}), ("gfx1100", torch.optim.SGD, {"momentum": 0.9})],
)
def test_an_optimizer_may_update_lists_of_tensors(bridge, kind, options):
    weights = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4,))]
    optimizer = kind(weights, lr=0.1, weight_decay=0.1, foreach=True, **options)

    def step(x):
        optimizer.zero_grad()
        (weights[0] * x + weights[1]).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.5, foreach=True)
        optimizer.step()

    step(x := torch.randn(3, 4))
    graph = bridge.capture(step, x)
    for _ in range(3):
        graph(bridge.upload(x))
        step(x)
    torch.testing.assert_close([bridge.download(bridge.buffer(each)) for each in weights], weights)


@amd
@pytest.mark.parametrize(
    ("function", "name"),
    [(torch.linalg.inv, "linalg_inv_ex"), (lambda x: torch.fft.rfft(x).abs(), "_fft_r2c"), (torch.histc, "histc")],
)
def test_an_operator_without_a_kernel_is_named(bridge, function, name):
    with pytest.raises(hcq.UsageError, match=f"no GPU kernel for .*aten.{name}"):
        bridge.capture(lambda x: function(x), torch.randn(4, 4))
