"""The same bytes under another type."""

from collections.abc import Sequence
from typing import Any

import torch

from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.registry import decomposes, implements
from hcq.interop.torch._tensors import Tensor, numpy_dtype


@implements("aten.view.dtype")
def view_as(_memory: Resident, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.view(dtype)


@implements("aten.view_as_real.default")
def view_as_pairs(_memory: Resident, numbers: Tensor) -> Tensor:
    storage = numbers.storage.view(numpy_dtype(numbers.dtype.to_real()))
    return Tensor(storage, (*numbers.shape, 2), (*(2 * stride for stride in numbers.strides), 1), 2 * numbers.offset)


@decomposes(torch.ops.aten.view.dtype)
def _view_booleans(tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    """In Triton they have one bit."""
    if (tensor.dtype is torch.bool) == (dtype is torch.bool):
        return NotImplemented
    return tensor.view(torch.uint8) != 0 if dtype is torch.bool else tensor.to(torch.uint8).view(dtype)


@decomposes(torch.ops.aten.cat.default)
def _join_bytes(tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """Inductor leaves these to the CPU's library."""
    dtypes = {each.dtype for each in tensors}
    if not dtypes <= {torch.int8, torch.uint8}:
        return NotImplemented
    joined = torch.cat([each.short() for each in tensors], dim)
    return joined.to(dtypes.pop()) if len(dtypes) == 1 else joined
