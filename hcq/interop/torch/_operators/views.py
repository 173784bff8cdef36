"""Calls in Inductor's code that launch nothing."""

import torch

from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.registry import implements
from hcq.interop.torch._tensors import Tensor


@implements("aten.view.dtype")
def view_as(_memory: Resident, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.view(dtype)
