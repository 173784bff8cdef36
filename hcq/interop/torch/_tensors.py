"""PyTorch's tensors in GPU memory."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.dlpack import extended_dtype
from hcq.api.symbol import maximum, minimum, unwrap
from hcq.api.view import Placeholder
from hcq.encoding.expression import same
from hcq.errors import UsageError
from hcq.interop.triton._captured import common_factor

Length = Any  # an int, or in a capture with dynamic shapes a symbol
VECTOR_BYTES = 16


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    try:
        return extended_dtype(name) if name.startswith(("bfloat", "float8")) else np.dtype(name)
    except (TypeError, AttributeError):
        raise UsageError(f"a buffer cannot hold {dtype}") from None


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise UsageError(f"a tensor cannot hold {dtype}")
    return found


def dense_strides(shape: Sequence[Length]) -> tuple[Length, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_known(length: Length, value: Length) -> bool:
    """Whether the two are equal at every call."""
    return same(unwrap(length), unwrap(value))


@dataclass(frozen=True)
class Tensor:
    """What Inductor's code and hcq's operators hold for a tensor, while their launches are captured."""

    storage: Buffer  # of one dimension
    shape: tuple[Length, ...]
    strides: tuple[Length, ...]  # in elements, like the offset
    offset: Length = 0

    @classmethod
    def of(cls, buffer: Buffer, shape: Sequence[Length]) -> "Tensor":
        return cls(buffer.reshape(buffer.size), tuple(shape), dense_strides(shape))

    @classmethod
    def empty(
        cls, device: Device, shape: Sequence[Length], dtype: torch.dtype, strides: Sequence[Length] | None = None
    ) -> "Tensor":
        if strides is None:
            return cls.of(device.empty(math.prod(shape), numpy_dtype(dtype)), shape)
        span = 1 + sum(maximum(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True))
        return cls(device.empty(span, numpy_dtype(dtype)), tuple(shape), tuple(strides))

    @property
    def device(self) -> Device:
        return self.storage.device

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self.storage.dtype)

    @property
    def pointer(self) -> Buffer:
        """For a kernel: the storage from the first element on."""
        return self.storage if is_known(self.offset, 0) else self.storage[minimum(self.offset, self.storage.size) :]

    @property
    def is_aligned(self) -> bool:
        """Whether its address suits vector loads at every call. A caller's buffer may be any view."""
        view = self.storage._view
        if isinstance(view.root, Placeholder) and view.root.alignment % VECTOR_BYTES:
            return False
        offset = view.offset + unwrap(self.offset) * view.dtype.itemsize
        return common_factor(offset, VECTOR_BYTES) == VECTOR_BYTES

    def new_empty(self, shape: Sequence[Length], dtype: torch.dtype | None = None) -> "Tensor":
        return Tensor.empty(self.device, shape, dtype or self.dtype)

    def as_strided(self, shape: Sequence[Length], strides: Sequence[Length], offset: Length = 0) -> "Tensor":
        """`offset` counts from this tensor's own."""
        return Tensor(self.storage, tuple(shape), tuple(strides), self.offset + offset)

    def view(self, dtype: torch.dtype) -> "Tensor":
        """The same bytes. As in PyTorch, the last dimension changes to suit."""
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return replace(self, storage=self.storage.view(numpy_dtype(dtype)))
        memory = self.pointer.view(np.uint8)
        storage = memory[: memory.size // new * new].view(numpy_dtype(dtype))
        strides = (*(stride * old // new for stride in self.strides[:-1]), 1)
        return Tensor(storage, (*self.shape[:-1], self.shape[-1] * old // new), strides)

    def size(self) -> tuple[Length, ...]:
        return self.shape

    def stride(self) -> tuple[Length, ...]:
        return self.strides

    def numel(self) -> Length:
        return math.prod(self.shape)
