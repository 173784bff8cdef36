"""Sorting and selecting. Each value becomes an integer with its position in the low bits, and those are merged.

No two of the integers are equal, so every sort is stable, and one kernel serves all dtypes and both directions.
"""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from hcq.api.symbol import minimum, unwrap
from hcq.encoding.limits import limits
from hcq.errors import UsageError
from hcq.interop.torch import _tensors
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.assertions import require_elements
from hcq.interop.torch._operators.general_kernels import general_kernel
from hcq.interop.torch._operators.registry import decomposes, operator

aten = torch.ops.aten

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INFINITIES = {
    torch.float16: 0x1F << 10,
    torch.bfloat16: 0xFF << 7,
    torch.float32: 0xFF << 23,
    torch.float64: 0x7FF << 52,
}
_LOW_HALF = (1 << 32) - 1
_MOST_KEYS = 1 << 30  # the kernel counts in 32 bits
_FIRST_WAYS, _WAYS = 32, 4  # how many runs a pass merges: the first has runs of one key
_TILE = 512


@decomposes(aten.sort.default, aten.sort.stable)
def _sort(tensor: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> tuple[Tensor, Tensor]:
    rows = _rows(tensor, dim)
    results = _pick(tensor, dim, order(rows, rows.shape[-1], descending=descending))
    values, positions = (aten.copy(torch.empty_like(tensor, dtype=each.dtype), each) for each in results)
    return values, positions  # with the strides of the operand, as views of them expect


@decomposes(aten.topk.default)
def _topk(tensor: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    return _pick(tensor, dim, order(_rows(tensor, dim), k if tensor.dim() else 1, descending=largest))


@decomposes(aten.kthvalue.default)
def _kthvalue(tensor: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _pick(tensor, dim, order(_rows(tensor, dim), k).narrow(-1, k - 1, 1), keepdim)


@decomposes(aten.median.dim)
def _median(tensor: Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool = False) -> tuple[Tensor, Tensor]:
    rows = _rows(tensor, dim)
    require_elements(length := rows.shape[-1], 1, "an empty axis has no median")
    numbers = (~rows.isnan()).sum(-1, keepdim=True)  # which is where the first NaN goes
    middle = (numbers - 1) // 2
    rank = middle if skips_nan else torch.where(numbers < length, numbers, middle)
    return _pick(tensor, dim, order(rows, length).gather(-1, rank.clamp(0, length - 1)), keepdim)


@decomposes(aten.nanmedian.dim)
def _nanmedian(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _median(tensor, dim, keepdim, skips_nan=True)


@decomposes(aten.median.default)
def _median_of_all(tensor: Tensor, *, skips_nan: bool = False) -> Tensor:
    if not tensor.numel() > 0:
        return torch.full((), torch.nan).to(tensor.dtype)
    return _median(tensor.flatten(), 0, skips_nan=skips_nan)[0]


@decomposes(aten.nanmedian.default)
def _nanmedian_of_all(tensor: Tensor) -> Tensor:
    return _median_of_all(tensor, skips_nan=True)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    return torch.atleast_1d(tensor).transpose(dim, -1)


def _pick(tensor: Tensor, dim: int, positions: Tensor, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    """The values at `positions` of its rows, and those, with the axes in their places again."""
    positions = positions.transpose(dim, -1).contiguous()
    values = torch.atleast_1d(tensor).gather(dim, positions)
    return (values, positions) if keepdim and tensor.dim() else (values.squeeze(dim), positions.squeeze(dim))


def order(rows: Tensor, count: Any, *, descending: bool = False) -> Tensor:
    """The positions of the first `count` values along the last axis."""
    require_elements(rows.shape[-1], count, "nothing can be selected from an empty axis")
    keys = ~_keys(rows) if descending else _keys(rows)
    if rows.dtype.itemsize < torch.int64.itemsize:
        return _order_of_halves(keys, count)
    by_low = _order_of_halves((keys & _LOW_HALF) - (1 << 31), rows.shape[-1])
    return by_low.gather(-1, _order_of_halves(keys.gather(-1, by_low) >> 32, count))


def _order_of_halves(keys: Tensor, count: Any) -> Tensor:
    *batch, length = keys.shape
    packed = (keys << 32 | torch.arange(length)).reshape(math.prod(batch), length)
    return smallest(packed, count).reshape(*batch, count) & _LOW_HALF


def _keys(rows: Tensor) -> Tensor:
    """int64 in the order of the values, with -0 equal to 0 and NaN last. For narrower values they fit in 32 bits."""
    if rows.dtype in (torch.bool, torch.uint8) or (rows.dtype.is_signed and rows.dtype in _INTEGERS.values()):
        return rows.long()
    if rows.is_complex() or (rows.is_floating_point() and rows.dtype not in _INFINITIES):
        raise UsageError(f"hcq has no GPU kernel that sorts {rows.dtype}")
    signed = _INTEGERS[rows.dtype.itemsize]
    bits = rows.view(signed).long()
    magnitude = bits & torch.iinfo(signed).max
    if not rows.is_floating_point():
        return torch.where(bits < 0, magnitude, magnitude + torch.iinfo(signed).min)
    infinity = _INFINITIES[rows.dtype]
    return torch.where(magnitude > infinity, infinity + 1, torch.where(bits < 0, -magnitude, magnitude))


@operator("(Tensor keys, SymInt count) -> Tensor", lambda keys, count: keys.new_empty(keys.shape[0], count))
def smallest(_memory: Resident, keys: _tensors.Tensor, count: _tensors.Length) -> _tensors.Tensor:
    """Of each row, in order. A pass merges neighbouring runs, and keeps no more of a run than is wanted in the end."""
    rows = keys.shape[0]
    most_rows, most_length, most_wanted = (int(limits(unwrap(each)).high) for each in (*keys.shape, count))
    if most_rows * most_length > _MOST_KEYS:
        raise UsageError(f"hcq sorts at most {_MOST_KEYS} elements at once, not {most_rows} rows of {most_length}")
    if not most_rows * most_length * most_wanted:
        return keys.new_empty((rows, count))
    run, ways, runs = 1, _FIRST_WAYS, most_length
    while True:
        length, group, runs = keys.shape[1], run * ways, -(-runs // ways)
        kept = min(group, most_wanted)
        left = length if kept == group else length // group * kept + minimum(length % group, kept)
        merged = keys.new_empty((rows, count if runs == 1 else left))
        block = _TILE // ways
        sizes = rows * length, length, merged.shape[1], run, run.bit_length(), kept
        _merge[(rows * length + block - 1) // block](merged.pointer, keys.pointer, *keys.strides, *sizes, ways, block)
        if runs == 1:
            return merged
        keys, run, ways = merged, kept, _WAYS


@general_kernel
def _merge(
    merged: tl.tensor,
    keys: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    total: tl.tensor,
    length: tl.tensor,
    merged_length: tl.tensor,
    run: tl.tensor,
    steps: tl.tensor,
    kept: tl.tensor,
    ways: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A key's place in its group is the number of smaller ones there, found by bisecting each of the group's runs."""
    index = tl.program_id(0) * block + tl.arange(0, block)
    inside = index < total
    index = tl.minimum(index, total - 1)
    row, column = index // length, index % length
    keys += row.to(tl.int64) * row_stride
    key = tl.load(keys + column.to(tl.int64) * stride)
    group = column // run // ways
    start = tl.minimum((group[None, :] * ways + tl.arange(0, ways)[:, None]).to(tl.int64) * run, length).to(tl.int32)
    last = tl.minimum(start + run, length) - 1
    below = start - 1  # the last key that is known to be smaller
    for step in range(steps):
        probe = tl.minimum(below + (1 << (steps - 1 - step)), last)
        below = tl.where(tl.load(keys[None, :] + probe.to(tl.int64) * stride) < key[None, :], probe, below)
    rank = tl.sum(below + 1 - start, axis=0)
    place = group * kept + rank
    tl.store(merged + row * merged_length + place, key, mask=inside & (rank < kept) & (place < merged_length))
