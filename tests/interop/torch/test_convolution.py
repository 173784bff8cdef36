import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional

AMD, NVIDIA = (pytest.mark.parametrize("arch", [each]) for each in ("gfx1100", "sm_90"))
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def with_gradients(function):
    def both_ways(*inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        return [(out.detach(), torch.autograd.grad(out, inputs, out.detach().cos())) for out in function(*inputs)]

    return both_ways


def test_every_option_and_its_gradients_equal_eager(check):
    def cases(x, weight, bias):
        return (
            functional.conv2d(x, weight[:, :3], bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
            functional.conv_transpose2d(x, weight[:, :2], bias, (3, 2), padding=1, output_padding=(2, 1), groups=3),
        )

    check(with_gradients(cases), randn(2, 6, 10, 9), randn(6, 6, 3, 2) / 4, randn(6), **CLOSE)


@AMD
def test_a_depthwise_convolution_keeps_channels_last(check):
    def depthwise(x, weight, bias):
        out = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1, groups=4)
        return [out.permute(0, 2, 3, 1).view(-1)]

    check(with_gradients(depthwise), randn(2, 13, 12, 4), randn(4, 1, 3, 3), randn(4), **CLOSE)


@NVIDIA
def test_one_and_three_dimensions_and_integers_equal_eager(check):
    def cases(x, weight):
        line = functional.conv1d((x[0, :, 0, 0] * 99).long(), (weight[..., 0, 0] * 99).long(), padding="same")
        return functional.conv3d(x, weight, stride=(1, 2, 3)), line

    check(cases, randn(2, 2, 4, 5, 9), randn(35, 2, 3, 2, 4), **CLOSE)


@NVIDIA
def test_the_batch_and_the_image_may_be_dynamic(check):
    shapes = [{0: Dim("batch", max=40), 2: Dim("height", max=20), 3: Dim("width", max=20)}]
    others = [[randn(*shape)] for shape in [(1, 3, 1, 2), (33, 3, 20, 5), (0, 3, 4, 4)]]
    check(nn.Conv2d(3, 5, 3, 2, 1), randn(2, 3, 9, 9), others=others, dynamic_shapes=shapes)


@AMD
def test_a_long_sum_with_few_results_adds_the_bias_once(check):
    check(nn.Conv1d(700, 3, 3), randn(1, 700, 6), **CLOSE)
