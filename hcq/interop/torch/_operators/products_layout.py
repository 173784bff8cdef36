"""The strides of results. A later `view` was traced for those that torch gives, so a decomposition has to keep them."""

from collections.abc import Sequence
from typing import Any

import torch

from hcq.errors import UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._tensors import Length, Tensor, dense_strides, is_known


def is_one(length: Any) -> bool:
    """At every call, so it costs no guard."""
    return bool(_private.statically_known_true(length == 1))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What products are summed in."""
    if dtype == torch.bool or dtype.is_complex:
        raise UsageError(f"hcq has no matrix product or convolution of {dtype}")
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)


def axis_order(tensor: torch.Tensor) -> list[int]:
    """From the outermost axis in memory to the innermost."""
    return sorted(range(tensor.dim()), key=lambda axis: -_private.example(tensor.stride(axis)))


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Dense, with its axes in this order in memory."""
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def empty_in_order(like: Tensor, shape: Sequence[Length], order: Sequence[int], dtype: torch.dtype) -> Tensor:
    stored = [shape[axis] for axis in order]
    strides = dense_strides(stored)
    return like.new_empty(stored, dtype).as_strided(shape, [strides[order.index(axis)] for axis in range(len(order))])


def broadcast_strides(tensor: Tensor, dimensions: int) -> tuple[Length, ...]:
    own = (0 if is_known(length, 1) else stride for length, stride in zip(tensor.shape, tensor.strides, strict=True))
    return *[0] * (dimensions - len(tensor.shape)), *own


def broadcast_shape(*shapes: Sequence[Any]) -> list[Any]:
    """Of shapes that are known to suit each other, and have the same number of axes."""
    return [next((each for each in lengths if not _is_known_one(each)), 1) for lengths in zip(*shapes, strict=True)]


def _is_known_one(length: Any) -> bool:
    return is_one(length) if type(length) is torch.SymInt else is_known(length, 1)
