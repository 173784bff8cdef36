"""Convolutions in any number of dimensions, and their gradients, as products whose left factor is never stored."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from hcq.errors import UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.products_layout import axis_order, empty_in_order, wide_dtype
from hcq.interop.torch._operators.products_tiles import (
    Launcher,
    find_part,
    find_tile,
    is_small,
    launch_tiles,
    multiply_add,
)
from hcq.interop.torch._operators.registry import decomposes, operator
from hcq.interop.torch._tensors import Tensor

aten = torch.ops.aten
Lengths = Sequence[Any]


@decomposes(aten.convolution.default)
def _forward(source: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    stride, padding, dilation, transposed, _, groups = options
    if bias is not None and bias.dtype != source.dtype:
        raise UsageError(f"the input of a convolution is {source.dtype}, and so must its bias be, not {bias.dtype}")
    with _private.untraced():
        like = aten.convolution.default(source, weight, bias, *options)
    filters = weight.unflatten(0, (groups, -1))
    bias = None if bias is None else bias.unflatten(0, (groups, -1))
    window = _window(source, stride, padding, dilation)
    return _to_images(like, source, filters.transpose(1, 2) if transposed else filters, bias, window, transposed)


@decomposes(aten.convolution_backward.default)
def _backward(gradient: torch.Tensor, source: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = options
    with _private.untraced():
        like = aten.convolution_backward.default(gradient, source, weight, *options)
    window = stride, padding, dilation = _window(source, stride, padding, dilation)
    gradients: list[torch.Tensor | None] = [None, None, None]
    if wanted[0]:
        filters = weight.unflatten(0, (groups, -1))
        filters = filters if transposed else filters.transpose(1, 2)
        gradients[0] = _to_images(like[0], gradient, filters, None, window, not transposed)
    if wanted[1]:
        # One side slides over the other. The batch takes the place of the channels, and stride that of dilation.
        fixed, sliding = (gradient, source) if transposed else (source, gradient)
        fixed, sliding = (each.unflatten(1, (groups, -1)) for each in (fixed, sliding))
        order = [axis for each in axis_order(like[1]) for axis in {0: [1, 2], 1: [0]}.get(each, [each + 1])]
        operands = fixed.transpose(0, 2), sliding.movedim(0, 2), None
        result = convolution(*operands, weight.shape[2:], dilation, padding, stride, False, order)
        gradients[1] = result.movedim(0, 2).flatten(0, 1)
    if wanted[2]:
        total = gradient.sum([0, *range(2, gradient.dim())], dtype=wide_dtype(gradient.dtype))
        gradients[2] = total.to(gradient.dtype)
    return tuple(gradients)


def _window(source: torch.Tensor, *options: Lengths) -> list[Lengths]:
    """A single number stands for all dimensions."""
    return [[*each] * ((source.dim() - 2) // len(each)) for each in options]


def _to_images(
    like: torch.Tensor,
    source: torch.Tensor,
    filters: torch.Tensor,
    bias: torch.Tensor | None,
    window: Sequence[Lengths],
    transposed: bool,
) -> torch.Tensor:
    order = [axis for each in axis_order(like) for axis in {0: [0], 1: [1, 2]}.get(each, [each + 1])]
    grouped = source.unflatten(1, (filters.shape[0], filters.shape[2]))
    return convolution(grouped, filters, bias, like.shape[2:], *window, transposed, order).flatten(1, 2)


def _shape(source: Any, filters: Any, size: Lengths) -> list[Any]:
    return [source.shape[0], *filters.shape[:2], *size]


@operator(
    "(Tensor source, Tensor filters, Tensor? bias, SymInt[] size, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, bool transposed, int[] order) -> Tensor",
    lambda source, filters, _bias, size, *rest: torch.empty_permuted(
        _shape(source, filters, size), rest[-1], dtype=source.dtype
    ),
)
def convolution(
    _memory: Resident,
    source: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    size: Lengths,
    stride: Lengths,
    padding: Lengths,
    dilation: Lengths,
    transposed: bool,
    order: Sequence[int],
) -> Tensor:
    """Images are (batch, group, channel, ...), and filters (group, output channel, input channel, ...)."""
    out = empty_in_order(source, _shape(source, filters, size), order, source.dtype)
    groups, columns, channels, *taps = filters.shape
    sizes = groups, source.shape[0] * math.prod(size), columns, channels * math.prod(taps)

    def fixed(*lengths: Any) -> tuple[Any, ...]:
        """The inner loop divides by these, which is quick only for a constant."""
        return tuple(
            tl.constexpr(each) if type(each) is int and each and not is_small(math.prod(sizes)) else each
            for each in lengths
        )

    strides = source.strides, filters.strides, bias and bias.strides, out.strides
    geometry = source.shape[3:], (*size,), fixed(*taps, channels), fixed(*stride), (*padding,), (*dilation,)
    launch_tiles(_convolution, out, sizes, source, filters, bias, *strides, *geometry, tl.constexpr(transposed))
    return out


@Launcher
def _convolution(
    out: tl.tensor, part_size: tl.tensor, rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, source: tl.tensor,
    filters: tl.tensor, bias: tl.tensor, source_strides: tl.tuple, filter_strides: tl.tuple, bias_strides: tl.tuple,
    out_strides: tl.tuple, source_size: tl.tuple, size: tl.tuple, window: tl.tuple, stride: tl.tuple, padding: tl.tuple,
    dilation: tl.tuple, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """A row is a place in an image, a column an output channel, and a term a place in the window and a channel."""
    group, row, column = find_tile(rows, columns, ROWS, COLUMNS, INDEX)
    place, first, end = find_part(part_size, depth, DEPTH, INDEX)
    row, column = row[:, None], column[None, :]
    image, positions = _split(row, size)
    source += group * source_strides[1]
    filters += group * filter_strides[0]
    total = tl.zeros([ROWS, COLUMNS], SUM)
    for step in range(first, end):
        term = step * DEPTH + tl.arange(0, DEPTH)
        _, taps = _split(term, window)
        at = image * source_strides[0] + taps[-1][None, :] * source_strides[2]
        weight_at = taps[-1] * filter_strides[2]
        inside = (row < rows) & (term < depth)[None, :]
        for axis in tl.static_range(len(size)):
            shift = (taps[axis] * dilation[axis] - padding[axis])[None, :]
            if TRANSPOSED:
                inside &= (positions[axis] - shift) % stride[axis] == 0
                position = (positions[axis] - shift) // stride[axis]
            else:
                position = positions[axis] * stride[axis] + shift
            inside &= (position >= 0) & (position < source_size[axis])
            at += position * source_strides[3 + axis]
            weight_at += taps[axis] * filter_strides[3 + axis]
        is_weight = (term < depth)[:, None] & (column < columns)
        weights = tl.load(filters + (weight_at[:, None] + column * filter_strides[1]), is_weight, 0)
        total = multiply_add(tl.load(source + at, inside, 0), weights, total, PRECISION)
    if bias is not None:
        bias += group * bias_strides[0] + column * bias_strides[1]
        total += tl.load(bias, (column < columns) & (tl.program_id(1) == 0), 0).to(SUM)
    place += image * out_strides[0] + group * out_strides[1] + column * out_strides[2]
    for axis in tl.static_range(len(size)):
        place += positions[axis] * out_strides[3 + axis]
    tl.store(out + place, total, (row < rows) & (column < columns))


@triton.jit  # type: ignore[untyped-decorator]
def _split(index: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """How many whole arrays of this shape come before the index, and its coordinates in the next."""
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        coordinates = (index % shape[axis],) + coordinates  # noqa: RUF005 (Triton unpacks no tuples)
        index //= shape[axis]
    return index, coordinates
