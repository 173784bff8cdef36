"""Tensors on their way to and from one GPU, and that GPU's copies of parameters and state."""

import functools
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from hcq.api.buffer import Buffer, check_buffer
from hcq.api.device import Device
from hcq.api.view import View
from hcq.errors import UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._tensors import Tensor, numpy_dtype, torch_dtype


def check_tensor(tensor: object, what: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{what} must be a torch tensor, not {type(tensor).__name__}")
    if tensor.device.type != "cpu":
        raise UsageError(f"{what} is on {tensor.device}, and must be on the CPU; hcq moves it to the GPU itself")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UsageError(f"{what} must be an ordinary dense tensor, not a sparse, nested or quantized one")
    numpy_dtype(tensor.dtype)
    return tensor


def upload(device: Device, tensor: torch.Tensor) -> Buffer:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    content = np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))
    return device.array(content.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape))


def download(buffer: Buffer) -> torch.Tensor:
    dtype = torch_dtype(check_buffer(buffer, "what is downloaded", strided=True).dtype)
    content = buffer.numpy()
    if not content.size:
        return torch.empty(content.shape, dtype=dtype)
    return torch.from_numpy(content.reshape(-1).view(np.uint8)).view(dtype).reshape(content.shape)


@dataclass
class _Copy:
    memory: Buffer  # the bytes of a whole storage
    version: int  # of the tensor, when it was uploaded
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

    def place(self, tensor: torch.Tensor, *, is_written: bool) -> None:
        """Upload what is new, or has changed on the CPU. But once a graph writes it, the GPU's copy is what counts."""
        storage, version = tensor.untyped_storage(), _private.version(tensor)
        copy = self._copies.get(storage)
        if copy is None or (copy.version != version and not copy.is_state):
            memory = copy.memory if copy else self.device.empty(storage.nbytes())
            memory.write(np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage)))
            copy = self._copies[storage] = _Copy(memory, version)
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
