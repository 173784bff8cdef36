"""Writes through indices, where several values may meet in one place and are combined there."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from hcq.errors import UsageError
from hcq.interop.torch import _tensors
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.assertions import Checks, deliver, is_in_place, rewrites
from hcq.interop.torch._operators.general_kernels import general_kernel
from hcq.interop.torch._operators.indexing import MASKS, axis_length, checked_indices, masked_put, name_of
from hcq.interop.torch._operators.registry import operator

aten = torch.ops.aten

_ADDED_BY_INDUCTOR = torch.float32, torch.float64, torch.int32  # in place, and fused
_REDUCTIONS = {"add": "sum", "multiply": "prod"} | {name: name for name in ("sum", "prod", "mean", "amax", "amin")}
_BLOCK = 128


@rewrites(aten.index_put.default, aten.index_put_.default)
@rewrites(aten._index_put_impl.default, aten._index_put_impl_.default)
def _index_put(
    checks: Checks,
    overload: Any,
    target: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    _unsafe: bool = False,
) -> Any:
    if any(each is not None and each.dtype in MASKS for each in indices):
        return deliver(overload, target, masked_put(checks, target, indices, values, accumulate))
    indices = checked_indices(checks, target, indices)
    if not accumulate or target.dtype in _ADDED_BY_INDUCTOR:
        return (aten.index_put_ if is_in_place(overload) else aten.index_put)(target, indices, values, accumulate)
    return deliver(overload, target, _reduce(target, aten.index(_places(target), indices), values, "sum"))


@rewrites(aten.put.default, aten.put_.default)
def _put(checks: Checks, overload: Any, target: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Any:
    index = checks.index(index, target.numel(), "put", wraps=True).flatten()
    values = values.reshape(index.shape)
    result = _reduce(target, index, values, "sum") if accumulate else target.flatten().index_put((index,), values)
    return deliver(overload, target, result.reshape(target.shape))


@rewrites(aten.index_add.default, aten.index_add_.default)
def _index_add(
    checks: Checks, overload: Any, target: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: Any = 1
) -> Any:
    if target.dtype in _ADDED_BY_INDUCTOR:
        return overload(target, dim, checks.index(index, axis_length(target, dim), "index_add"), values, alpha=alpha)
    return _index_reduce(checks, overload, target, dim, index, values if alpha == 1 else values * alpha, "sum")


@rewrites(aten.index_reduce.default, aten.index_reduce_.default)
def _index_reduce(
    checks: Checks, overload: Any, target: Tensor, dim: int, index: Tensor, values: Tensor, how: str, **keywords: Any
) -> Tensor:
    places = _places(target).index_select(dim, checks.index(index, axis_length(target, dim), name_of(overload)))
    return deliver(overload, target, _reduce(target, places, values.reshape(places.shape), how, **keywords))


@rewrites(aten.scatter_add.default, aten.scatter_add_.default, aten.scatter_reduce.two, aten.scatter_reduce_.two)
@rewrites(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_.reduce, aten.scatter_.value_reduce)
def _scatter(
    checks: Checks,
    overload: Any,
    target: Tensor,
    dim: int,
    index: Tensor,
    values: Any,
    reduce: str = "sum",
    include_self: bool = True,
) -> Any:
    index = checks.index(torch.atleast_1d(index), axis_length(target, dim), name_of(overload))
    if type(index.numel()) is int and not index.numel():  # which may have any shape
        return deliver(overload, target, target)
    if isinstance(values, Tensor):
        values = torch.atleast_1d(values)
        for axis, length in enumerate(index.shape):
            values = values.narrow(axis, 0, length)
    else:
        values = target.new_full(index.shape, values)
    if reduce == "sum" and include_self and target.dtype in _ADDED_BY_INDUCTOR:
        return (aten.scatter_add_ if is_in_place(overload) else aten.scatter_add)(target, dim, index, values)
    places = torch.atleast_1d(_places(target)).gather(dim, index)
    return deliver(overload, target, _reduce(target, places, values, reduce, include_self))


def _places(target: Tensor) -> Tensor:
    """Reading this through indices tells where they write. Inductor makes arithmetic of it."""
    return torch.arange(target.numel()).reshape(target.shape)


def _reduce(target: Tensor, places: Tensor, values: Tensor, how: str, include_self: bool = True) -> Tensor:
    if how not in _REDUCTIONS or target.is_complex():
        raise UsageError(f"hcq has no GPU kernel that scatters {target.dtype} with the reduction {how!r}")
    how, is_float = _REDUCTIONS[how], target.is_floating_point()
    # The GPUs have atomics for these.
    wide = torch.promote_types(target.dtype, torch.float32 if is_float else torch.int32)
    start, values = target.to(wide).flatten(), values.to(wide).expand(places.shape).flatten()
    # Inductor takes these for arithmetic, and checks them even in the threads beyond their end.
    places = places.flatten().clamp(max=target.numel() - 1).clamp(min=0)
    if not include_self:
        least, most = (-torch.inf, torch.inf) if is_float else (torch.iinfo(wide).min, torch.iinfo(wide).max)
        start = start.scatter(0, places, {"prod": 1, "amax": least, "amin": most}.get(how, 0))
    result = combine(start, places, values, "sum" if how == "mean" else how)
    if how == "mean":
        counts = torch.full_like(start, include_self, dtype=torch.int32)
        counts = counts.scatter_add(0, places, torch.ones_like(places, dtype=torch.int32)).clamp(min=1)
        result = result / counts if is_float else result.to(target.dtype) // counts
    return result.reshape(target.shape).to(target.dtype)


@operator(
    "(Tensor start, Tensor places, Tensor values, str how) -> Tensor", lambda start, *_: start.new_empty(start.shape)
)
def combine(
    _memory: Resident, start: _tensors.Tensor, places: _tensors.Tensor, values: _tensors.Tensor, how: str
) -> _tensors.Tensor:
    """Each has one dimension."""
    result = start.new_empty(start.shape)
    _copy[(start.numel() + _BLOCK - 1) // _BLOCK](result.pointer, start.pointer, *start.strides, start.numel(), _BLOCK)
    operands = places.pointer, *places.strides, values.pointer, *values.strides
    _combine[(places.numel() + _BLOCK - 1) // _BLOCK](result.pointer, *operands, places.numel(), how, _BLOCK)
    return result


@general_kernel
def _copy(result: tl.tensor, source: tl.tensor, stride: tl.int64, count: tl.int64, block: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(result + index, tl.load(source + index * stride, mask=index < count), mask=index < count)


@general_kernel
def _combine(
    result: tl.tensor,
    places: tl.tensor,
    place_stride: tl.int64,
    values: tl.tensor,
    value_stride: tl.int64,
    count: tl.int64,
    how: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    pending = index < count
    index = tl.minimum(index, count - 1)
    target = result + tl.load(places + index * place_stride)
    value = tl.load(values + index * value_stride)
    if how == "sum":
        tl.atomic_add(target, value, mask=pending, sem="relaxed")
    else:
        bits: tl.constexpr = tl.int64 if value.dtype.primitive_bitwidth == 64 else tl.int32
        target = target.to(tl.pointer_type(bits))
        expected = tl.zeros([block], bits)
        seen = tl.atomic_cas(target, expected, expected, sem="relaxed")
        while tl.max(pending.to(tl.int32)) > 0:
            expected = seen
            old = expected.to(value.dtype, bitcast=True)
            if how == "prod":
                new = old * value
            else:
                new = tl.where((value > old if how == "amax" else value < old) | (value != value), value, old)
            # This atomic has no mask, so a thread that is done swaps a value for itself.
            new = tl.where(pending, new.to(bits, bitcast=True), expected)
            seen = tl.atomic_cas(target, expected, new, sem="relaxed")
            pending &= (seen != expected) & (new != expected)
