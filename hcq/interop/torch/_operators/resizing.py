"""Interpolation with antialiasing. Along each axis it is a product with a matrix of weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hcq.interop.torch._operators.arithmetic import widened
from hcq.interop.torch._operators.registry import decomposes

aten = torch.ops.aten
_Filter = Callable[[torch.Tensor], torch.Tensor]  # from distances to weights


def _triangle(distance: torch.Tensor) -> torch.Tensor:
    return (1 - distance).clamp_min(0)


def _cubic(distance: torch.Tensor) -> torch.Tensor:
    """Keys' filter, with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _weights(
    weigh: _Filter, length: Any, count: Any, align_corners: bool, factor: float | None, dtype: torch.dtype
) -> torch.Tensor:
    """A row for each of `count` results."""
    if align_corners:
        step = torch.full((), (length - 1) * torch.sym_min(count - 1, 1), dtype=dtype) / torch.sym_max(count - 1, 1)
    else:
        step = torch.full((), 1 / factor, dtype=dtype) if factor else torch.full((), length, dtype=dtype) / count
    centres = (torch.arange(count, dtype=dtype) + 0.5) * step
    weights = weigh((torch.arange(length, dtype=dtype) + 0.5 - centres.unsqueeze(1)).abs() / step.clamp_min(1))
    totals = weights.sum(1, keepdim=True)
    return weights / torch.where(totals == 0, 1, totals)


def _matrices(
    weigh: _Filter,
    dtype: torch.dtype,
    shape: Sequence[Any],
    counts: Sequence[Any],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> list[torch.Tensor]:
    axes = zip(shape[-2:], counts, (scales_h, scales_w), strict=True)
    return [_weights(weigh, length, count, align_corners, factor, dtype) for length, count, factor in axes]


def _resize(weigh: _Filter, images: torch.Tensor, *args: Any, **keywords: Any) -> Any:
    if not images.is_floating_point():  # for bytes PyTorch computes in fixed point
        return NotImplemented
    wide = widened(images)
    rows, columns = _matrices(weigh, wide.dtype, images.shape, *args, **keywords)
    return (rows @ (wide @ columns.mT)).to(images.dtype)


def _gradient(weigh: _Filter, gradient: torch.Tensor, counts: Any, shape: Any, *args: Any) -> torch.Tensor:
    wide = widened(gradient)
    rows, columns = _matrices(weigh, wide.dtype, shape, counts, *args)
    return (rows.mT @ wide @ columns).to(gradient.dtype)


for _name, _filter in {"bilinear": _triangle, "bicubic": _cubic}.items():
    decomposes(getattr(aten, f"_upsample_{_name}2d_aa").default)(functools.partial(_resize, _filter))
    decomposes(getattr(aten, f"_upsample_{_name}2d_aa_backward").default)(functools.partial(_gradient, _filter))
