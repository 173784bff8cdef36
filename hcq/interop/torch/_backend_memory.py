"""The GPU's copies of a compiled model's parameters and buffers. The CPU's tensors are always what counts."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.interop.torch._memory import Resident, check_tensor
from hcq.interop.torch._tensors import numpy_dtype

_BLOCK_WORDS = 2048
_ByRunner = weakref.WeakKeyDictionary[Any, Any]


def span(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    if tensor.layout != torch.strided or not tensor.numel():
        return range(0)
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.dtype.itemsize)


def checksum(content: npt.NDArray[np.uint8]) -> bytes:
    """A sum for each block, of its 32-bit words times random 64-bit factors; and the bytes that fill no block.

    Whatever has changed in a block, its sum stays the same with a chance of at most one in 2**33.
    """
    whole = content.size - content.size % (4 * _BLOCK_WORDS)
    sums = np.einsum("ij,j->i", content[:whole].view(np.uint32).reshape(-1, _BLOCK_WORDS), _factors())
    return b"".join((sums.tobytes(), content[whole:].tobytes()))


@functools.cache
def _factors() -> npt.NDArray[np.uint64]:
    return np.random.default_rng().integers(1 << 64, size=_BLOCK_WORDS, dtype=np.uint64)


@dataclass
class Copy:
    buffer: Buffer | None = None
    checksum: bytes | None = None
    graphs: _ByRunner = field(default_factory=weakref.WeakKeyDictionary)  # so that temporaries go with the model


class Weights:
    """No version counter sees `p.data.mul_()` or a write through numpy, so the bytes themselves are compared."""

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
        # numpy() would keep the tensor from ever being resized.
        content: Any = np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))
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
