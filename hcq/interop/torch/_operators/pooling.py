"""Pooling with windows of any size, and its gradients. Inductor has kernels only for small windows, in two axes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from hcq.interop.torch import _private
from hcq.interop.torch._operators.arithmetic import widened
from hcq.interop.torch._operators.registry import decomposes

aten = torch.ops.aten


class _Windows(NamedTuple):
    """Along one axis, for each result. They may reach beyond the tensor."""

    start: torch.Tensor
    stop: torch.Tensor
    widest: Any


def _adaptive(length: Any, count: Any) -> _Windows:
    index = torch.arange(count)
    widest = length // count + (0 if _private.statically_known_true(length % count == 0) else 2)
    return _Windows(index * length // count, ((index + 1) * length + count - 1) // count, widest)


def _gather(tensor: torch.Tensor, windows: Sequence[_Windows], fill: float) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The last axes become one for each result and then one for each window, with `fill` to spare. Also the indices."""
    rank, indices, masks = len(windows), [], []
    for axis, ((start, stop, widest), length) in enumerate(zip(windows, tensor.shape[-rank:], strict=True)):
        index = _along(start, axis, 2 * rank) + _along(torch.arange(widest), rank + axis, 2 * rank)
        indices.append(index)
        masks.append((index >= 0) & (index < length) & (index < _along(stop, axis, 2 * rank)))
    # Inductor would make `clamp` a part of its formulas for addresses, and fail to simplify those.
    safe = [torch.where(mask, index, 0) for mask, index in zip(masks, indices, strict=True)]
    values = aten._unsafe_index(tensor, [None] * (tensor.dim() - rank) + safe)
    return torch.where(functools.reduce(operator.and_, masks), values, fill), indices


def _along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    return vector.reshape([vector.shape[0] if each == axis else 1 for each in range(rank)])


def _sums(tensor: torch.Tensor, windows: Sequence[_Windows]) -> torch.Tensor:
    values, _ = _gather(widened(tensor), windows, 0)
    return values.sum([*range(-len(windows), 0)])


def _areas(windows: Sequence[_Windows]) -> Any:
    return math.prod(_along(each.stop - each.start, axis, len(windows)) for axis, each in enumerate(windows))


def _all_adaptive(lengths: Sequence[Any], counts: Sequence[Any]) -> list[_Windows]:
    return [*map(_adaptive, lengths[-len(counts) :], counts)]


def _empty(tensor: torch.Tensor, counts: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
    return tensor.new_zeros([*tensor.shape[: -len(counts)], *counts], dtype=dtype)


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average(tensor: torch.Tensor, counts: Sequence[Any]) -> torch.Tensor:
    if 0 in counts:
        return _empty(tensor, counts, tensor.dtype)
    windows = _all_adaptive(tensor.shape, counts)
    return (_sums(tensor, windows) / _areas(windows)).to(tensor.dtype)


def _adaptive_average_gradient(rank: int, gradient: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The results whose windows hold an element are themselves a window, by the same rule."""
    if not gradient.numel():
        return torch.zeros_like(tensor)
    shares = widened(gradient) / _areas(_all_adaptive(tensor.shape, gradient.shape[-rank:]))
    return _sums(shares, _all_adaptive(gradient.shape, tensor.shape[-rank:])).to(tensor.dtype)


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_maximum(tensor: torch.Tensor, counts: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    if 0 in counts:
        return _empty(tensor, counts, tensor.dtype), _empty(tensor, counts, torch.int64)
    rank = len(counts)
    least = -math.inf if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min
    values, indices = _gather(tensor, _all_adaptive(tensor.shape, counts), least)
    place: Any = 0
    for index, length in zip(indices, tensor.shape[-rank:], strict=True):
        place = place * length + index
    axes = [*range(-rank, 0)]
    largest = values.amax(axes, keepdim=True)
    # Of equal numbers PyTorch takes the first, and of NaNs the last. Where there is a NaN, nothing equals the largest.
    ranks = torch.where(values.isnan(), -place, torch.where(values == largest, place, math.prod(tensor.shape[-rank:])))
    return largest.squeeze(axes), ranks.amin(axes).abs()


def _maximum_gradient(rank: int, gradient: torch.Tensor, tensor: torch.Tensor, *others: Any) -> torch.Tensor:
    shares, places = widened(gradient).flatten(-rank), others[-1].flatten(-rank)
    zeros = shares.new_zeros([*tensor.shape[:-rank], math.prod(tensor.shape[-rank:])])
    return zeros.scatter_add(-1, places, shares).reshape(tensor.shape).to(tensor.dtype)


class _Average:
    """The arguments of `avg_pool2d` and `avg_pool3d`."""

    def __init__(
        self,
        lengths: Sequence[Any],
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        lists = ([*each] * (len(lengths) // len(each)) for each in (kernel_size, stride or kernel_size, padding))
        self.windows: list[_Windows] = []
        self.transposed: list[_Windows] = []  # for each element, the results that it counts in
        counted = []
        for length, size, step, pad in zip(lengths, *lists, strict=True):
            count = (length + 2 * pad - size + (step - 1 if ceil_mode else 0)) // step + 1
            if ceil_mode:  # no window starts in the padding at the end
                count = torch.sym_min(count, (length + pad - 1) // step + 1)
            start, padded = torch.arange(count) * step - pad, torch.arange(length) + pad
            self.windows.append(_Windows(start, start + size, size))
            self.transposed.append(_Windows((padded - size) // step + 1, padded // step + 1, -(-size // step)))
            margin = pad if count_include_pad else 0
            first = torch.where(start < -margin, -margin, start)
            counted.append(
                _Windows(first, torch.where(start + size > length + margin, length + margin, start + size), size)
            )
        self.divisors = divisor_override or _areas(counted)


def _average(rank: int, tensor: torch.Tensor, *args: Any, **keywords: Any) -> torch.Tensor:
    pool = _Average(tensor.shape[-rank:], *args, **keywords)
    rounding = None if tensor.is_floating_point() else "trunc"
    return torch.div(_sums(tensor, pool.windows), pool.divisors, rounding_mode=rounding).to(tensor.dtype)


def _average_gradient(rank: int, gradient: torch.Tensor, tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    pool = _Average(tensor.shape[-rank:], *args)
    return _sums(widened(gradient) / pool.divisors, pool.transposed).to(tensor.dtype)


@decomposes(aten.replication_pad1d_backward.default, aten.replication_pad2d_backward.default)
@decomposes(aten.replication_pad3d_backward.default)
def _replication_gradient(gradient: torch.Tensor, tensor: torch.Tensor, padding: Sequence[Any]) -> torch.Tensor:
    """An element at an edge gets the sum of its copies."""
    windows = []
    for length, before, after in zip(reversed(tensor.shape), padding[::2], padding[1::2], strict=False):
        index = torch.arange(length)
        start = torch.where(index == 0, 0, index + before)
        stop = torch.where(index == length - 1, before + length + after, index + before + 1)
        windows.append(_Windows(start, stop, torch.sym_max(before, 0) + 1 + torch.sym_max(after, 0)))
    return _sums(gradient, windows[::-1]).to(tensor.dtype)


_BY_RANK: dict[str, Callable[..., torch.Tensor]] = {
    "avg_pool{}d": _average,
    "avg_pool{}d_backward": _average_gradient,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_gradient,
    "adaptive_max_pool{}d_backward": _maximum_gradient,
    "max_pool{}d_with_indices_backward": _maximum_gradient,
}
for _rank in (2, 3):
    for _name, _function in _BY_RANK.items():
        decomposes(getattr(aten, _name.format(_rank)).default)(functools.partial(_function, _rank))
