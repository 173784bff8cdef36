"""The GPU's copies of a compiled model's parameters and buffers. The CPU's tensors are always what counts."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.interop.torch._checksum import checksum
from hcq.interop.torch._memory import Resident, bytes_of, check_tensor
from hcq.interop.torch._tensors import numpy_dtype

_ByRunner = weakref.WeakKeyDictionary[Any, Any]


def span(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    if tensor.layout != torch.strided or not tensor.numel():
        return range(0)
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.dtype.itemsize)


@dataclass
class Copy:
    buffer: Buffer | None = None
    checksum: bytes | None = None
    graphs: _ByRunner = field(default_factory=weakref.WeakKeyDictionary)  # so that temporaries go with the model


class Weights:
    def __init__(self, device: Device) -> None:
        self.device, self.resident = device, Resident(device)
        self.programs: _ByRunner = weakref.WeakKeyDictionary()
        self.graphs: _ByRunner = weakref.WeakKeyDictionary()  # that use no weights
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Copy]] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, device: Device) -> "Weights":
        """One for each GPU, which goes when that is closed."""
        if device not in _BY_DEVICE:
            _BY_DEVICE[device] = cls(device)
            device._runtime.before_release.append(_BY_DEVICE[device]._forget)
        return _BY_DEVICE[device]

    def _forget(self) -> None:
        _BY_DEVICE.pop(self.device, None)

    def keep(self, tensor: torch.Tensor) -> None:
        """From its first upload on, for as long as its storage lives."""
        if self.find(check_tensor(tensor, "a parameter or buffer")) is None:
            self._copies.setdefault(tensor.untyped_storage(), {})[_place(tensor)] = Copy()

    def find(self, tensor: torch.Tensor) -> Copy | None:
        """Also for a view of the same bytes, such as the transpose that a backward pass gets."""
        copies = self._copies.get(tensor.untyped_storage())
        return (copies and copies.get(_place(tensor))) or None

    def upload(self, dense: torch.Tensor, copy: Copy | None) -> Buffer:
        """A flat buffer with the elements of a contiguous tensor."""
        content = bytes_of(dense)
        elements = content.view(numpy_dtype(dense.dtype))
        if copy is None:
            return self.device.array(elements)
        present = checksum(content)
        if copy.buffer is None or copy.buffer.size != elements.size:
            copy.buffer, copy.checksum = self.device.empty(elements.size, elements.dtype), None
        if copy.checksum != present:
            copy.checksum = None  # in case the upload is interrupted
            copy.buffer.write(elements)
            copy.checksum = present
        return copy.buffer


_BY_DEVICE: dict[Device, Weights] = {}


def _place(tensor: torch.Tensor) -> tuple[int, int, torch.dtype]:
    return tensor.storage_offset(), len(span(tensor)), tensor.dtype
