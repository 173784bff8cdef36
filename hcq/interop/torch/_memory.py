"""Tensors on their way to and from one GPU, and that GPU's copies of parameters and state."""

import functools
import logging
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hcq.api.buffer import Buffer, check_buffer
from hcq.api.device import Device
from hcq.api.view import View
from hcq.errors import UsageError
from hcq.interop.torch._checksum import checksum
from hcq.interop.torch._tensors import Tensor, numpy_dtype, torch_dtype

log = logging.getLogger("hcq")


def check_tensor(tensor: object, what: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{what} must be a torch tensor, not {type(tensor).__name__}")
    if tensor.device.type != "cpu":
        raise UsageError(f"{what} is on {tensor.device}, and must be on the CPU; hcq moves it to the GPU itself")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UsageError(f"{what} must be an ordinary dense tensor, not a sparse, nested or quantized one")
    numpy_dtype(tensor.dtype)
    return tensor


def bytes_of(tensor: torch.Tensor) -> Any:
    """A flat array, which shares a contiguous tensor's memory. numpy() would keep that from ever being resized."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))


def upload(device: Device, tensor: torch.Tensor) -> Buffer:
    return device.array(bytes_of(tensor).view(numpy_dtype(tensor.dtype)).reshape(tensor.shape))


def download(buffer: Buffer) -> torch.Tensor:
    dtype = torch_dtype(check_buffer(buffer, "what is downloaded", strided=True).dtype)
    content = buffer.numpy()
    if not content.size:
        return torch.empty(content.shape, dtype=dtype)
    return torch.from_numpy(content.reshape(-1).view(np.uint8)).view(dtype).reshape(content.shape)


@dataclass
class _Copy:
    memory: Buffer  # the bytes of a whole storage
    checksum: bytes  # of the CPU's, as last seen
    is_state: bool = False  # whether a graph writes it


class Resident:
    """There is one copy for each storage, so tied weights and views of one tensor stay so."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, _Copy] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def generator(self) -> Buffer:
        """The seed of the random numbers, and how many keys have been drawn from it."""
        return self.device.empty(2, np.int64)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._copies

    def place(self, tensor: torch.Tensor, name: str, *, is_written: bool) -> None:
        """Upload what is new, or has changed on the CPU. But once a graph has changed it, the GPU's copy counts."""
        storage = tensor.untyped_storage()
        content = bytes_of(torch.empty(0, dtype=torch.uint8).set_(storage))
        copy, present = self._copies.get(storage), checksum(content)
        if copy is None:
            copy = self._copies[storage] = _Copy(self.device.array(content), present)
        elif copy.checksum != present:
            on_gpu = checksum(copy.memory.numpy()) if copy.is_state else copy.checksum
            if on_gpu == copy.checksum:
                copy.memory.write(content)
            elif on_gpu != present:
                log.warning("%s has changed on both the CPU and the GPU, whose values stay; see Bridge.buffer", name)
            copy.checksum = present
        copy.is_state |= is_written

    def tensor(self, tensor: torch.Tensor) -> Tensor:
        memory, itemsize = self._copies[tensor.untyped_storage()].memory, tensor.dtype.itemsize
        storage = memory[: memory.nbytes // itemsize * itemsize].view(numpy_dtype(tensor.dtype))
        return Tensor(storage, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def buffer(self, tensor: torch.Tensor) -> Buffer:
        placed = self.tensor(tensor)
        if tensor.is_contiguous():
            return placed.pointer[: tensor.numel()].reshape(placed.shape)
        axes = [(length, stride) for length, stride in zip(placed.shape, placed.strides, strict=True) if length > 1]
        spans = [length * stride for length, stride in axes[1:]] + [1]
        if any(stride < span for (_, stride), span in zip(axes, spans, strict=True)):
            raise UsageError(
                "a buffer's axes are in the order of its memory, and this tensor's are not; "
                "ask for a view of it that is, such as its transpose"
            )
        view = placed.pointer._view
        strides = tuple(stride * view.dtype.itemsize for stride in placed.strides)
        return Buffer(View(self.device, view.root, placed.shape, view.dtype, view.offset, None, strides))
