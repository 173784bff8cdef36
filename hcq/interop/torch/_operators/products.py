"""Matrix products: a kernel for the matrix units, and reductions for a single row or column."""

import functools
import math
from typing import Any

import torch
import triton.language as tl

from hcq.errors import UsageError
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.products_layout import broadcast_shape, broadcast_strides, is_one, wide_dtype
from hcq.interop.torch._operators.products_tiles import (
    Launcher,
    find_part,
    find_tile,
    launch_tiles,
    multiply_add,
    offset,
)
from hcq.interop.torch._operators.registry import decomposes, operator
from hcq.interop.torch._tensors import Tensor

aten = torch.ops.aten


def multiply(
    left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, addend: torch.Tensor | None = None
) -> torch.Tensor:
    """`left @ right + addend`, rounded once. The factors have equally many axes, and those of the batch broadcast."""
    if left.dtype != right.dtype:
        raise UsageError(f"the factors of a matrix product must have one dtype, not {left.dtype} and {right.dtype}")
    wide = wide_dtype(left.dtype)
    if not any(map(is_one, (*left.shape[-2:], right.shape[-1]))):
        return product(left, right, addend, dtype)
    total = (left.to(wide).unsqueeze(-1) * right.to(wide).unsqueeze(-3)).sum(-2, dtype=wide)
    return (total if addend is None else total + addend).to(dtype).contiguous()


@decomposes(aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)
def _mm(left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
    return multiply(left, right, out_dtype or left.dtype)


@decomposes(aten._int_mm.default)
def _int_mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return multiply(left, right, torch.int32)


@decomposes(aten.addmm.default, aten.baddbmm.default)
def _addmm(
    addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    if addend.dtype != left.dtype:
        raise UsageError(f"a matrix product of {left.dtype} cannot be added to {addend.dtype}")
    addend.expand(_shape(left, right))  # it raises if they do not broadcast
    wide = wide_dtype(left.dtype)
    if not wide.is_floating_point:
        alpha, beta = int(alpha), int(beta)
    scaled = None if beta == 0 else addend if beta == 1 else beta * addend.to(wide)  # 0 hides a NaN too
    if alpha == 1:
        return multiply(left, right, left.dtype, scaled)
    total = alpha * multiply(left, right, wide)
    return (total if scaled is None else total + scaled).to(left.dtype).contiguous()


@decomposes(aten.addbmm.default)
def _addbmm(addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: Any) -> torch.Tensor:
    return _addmm(addend, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@decomposes(aten.addmv.default)
def _addmv(addend: torch.Tensor, matrix: torch.Tensor, vector: torch.Tensor, **factors: Any) -> torch.Tensor:
    return _addmm(addend.unsqueeze(-1), matrix, vector.unsqueeze(1), **factors).squeeze(1)


@decomposes(aten.mv.default)
def _mv(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    return _mm(matrix, vector.unsqueeze(1)).squeeze(1)


@decomposes(aten.dot.default, aten.vdot.default)
def _dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return _mv(left.unsqueeze(0), right).squeeze(0)


@decomposes(aten._trilinear.default)
def _trilinear(*arguments: Any) -> torch.Tensor:
    """What `bilinear` and its gradients come to: three factors, the axes that each lacks, and the axes to sum."""
    factors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    wide = wide_dtype(factors[0].dtype)
    first, second, third = (
        functools.reduce(torch.unsqueeze, sorted(axes), each.to(wide))
        for each, axes in zip(factors, lacking, strict=True)
    )
    terms = first * second * third
    return (terms.sum(summed) if summed else terms).to(factors[0].dtype).contiguous()


def _shape(left: Any, right: Any) -> list[Any]:
    return [*broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]]


@operator(
    "(Tensor left, Tensor right, Tensor? addend, ScalarType dtype) -> Tensor",
    lambda left, right, _addend, dtype: left.new_empty(_shape(left, right), dtype=dtype),
)
def product(_memory: Resident, left: Tensor, right: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = left.new_empty(_shape(left, right), dtype)
    *batch, rows, columns = out.shape
    batch = batch or [1]
    strides = [each and broadcast_strides(each, len(batch) + 2) for each in (left, right, addend)]
    sizes = math.prod(batch), rows, columns, left.shape[-1]
    launch_tiles(_product, out, sizes, left, right, addend, *strides, (0, *batch[1:]))
    return out


@Launcher
def _product(
    out: tl.tensor, part_size: tl.tensor, rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, left: tl.tensor,
    right: tl.tensor, addend: tl.tensor, left_strides: tl.tuple, right_strides: tl.tuple, addend_strides: tl.tuple,
    batch: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SUM: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    matrix, row, column = find_tile(rows, columns, ROWS, COLUMNS, INDEX)
    place, first, end = find_part(part_size, depth, DEPTH, INDEX)
    row, column = row[:, None], column[None, :]
    left += offset(matrix, batch, left_strides)
    right += offset(matrix, batch, right_strides)
    total = tl.zeros([ROWS, COLUMNS], SUM)
    for step in range(first, end):
        term = step * DEPTH + tl.arange(0, DEPTH)
        across, down = term[None, :], term[:, None]
        lefts = tl.load(left + (row * left_strides[-2] + across * left_strides[-1]), (row < rows) & (across < depth), 0)
        rights = tl.load(
            right + (down * right_strides[-2] + column * right_strides[-1]), (down < depth) & (column < columns), 0
        )
        total = multiply_add(lefts, rights, total, PRECISION)
    inside = (row < rows) & (column < columns)
    if addend is not None:
        addend += offset(matrix, batch, addend_strides) + row * addend_strides[-2] + column * addend_strides[-1]
        total += tl.load(addend, inside & (tl.program_id(1) == 0), 0).to(SUM)
    tl.store(out + (place + (matrix * rows + row) * columns + column), total, inside)
