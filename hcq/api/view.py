"""Views: which bytes a buffer stands for, as plain data. Nodes and traces hold these, and never a user's `Buffer`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hcq.encoding.expression import Operand, maximum, minimum, same
from hcq.native import core
from hcq.runtime.allocator import ALIGNMENT, Allocation

if TYPE_CHECKING:
    from hcq.api.device import Device

BYTE = np.dtype(np.uint8)


@dataclass(eq=False, slots=True)
class Placeholder:
    """Takes the place of an allocation in a trace: an argument, or memory that the function allocates."""

    device: "Device"
    nbytes: int
    host: bool
    is_argument: bool = False
    alignment: int = ALIGNMENT  # what code may be compiled to take its address to be a multiple of
    freed: bool = False
    reach: int = 0  # a bit for each GPU that is known to reach it

    def whole(self) -> "View":
        return View(self.device, self, (self.nbytes,), BYTE)


Root = Allocation | Placeholder


class View:
    """Contiguous elements of a root. Only the offset and the first dimension may be symbolic."""

    # result.c copies these to a view of another root, so none but `root` may depend on that.
    __slots__ = ("device", "dtype", "extent", "max_nbytes", "nbytes", "offset", "root", "shape")

    def __init__(
        self,
        device: "Device",
        root: Root,
        shape: tuple[Operand, ...],
        dtype: np.dtype[Any],
        offset: Operand = 0,
        extent: range | None = None,
    ) -> None:
        """A symbolic view needs an `extent`: bytes of `root` that hold it at every call."""
        self.device = device
        self.root = root
        self.shape: tuple[Any, ...] = shape
        self.dtype = dtype
        self.offset = offset
        nbytes = shape[0] * self.row_bytes if shape else dtype.itemsize
        self.nbytes: Any = nbytes
        if isinstance(offset, int):
            if isinstance(nbytes, int):
                extent = range(offset, offset + nbytes)
            elif extent is not None:
                extent = range(offset, max(offset, extent.stop))
        assert extent is not None
        self.extent: range = extent
        self.max_nbytes = nbytes if isinstance(nbytes, int) else len(extent)

    def __repr__(self) -> str:
        return self.describe(self.shape)

    def describe(self, shape: tuple[object, ...]) -> str:
        place = "pinned" if self.host else f"on {self.device._agent}"
        return f"<Buffer {self.dtype}{list(shape)} {place}{', freed' if self.root.freed else ''}>"

    @property
    def host(self) -> bool:
        return self.root.host

    @property
    def size(self) -> Any:
        """The number of elements."""
        return self.shape[0] * math.prod(self.shape[1:]) if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.shape[1:]) * self.dtype.itemsize)

    @property
    def is_concrete(self) -> bool:
        """Whether its address and length are known now."""
        return type(self.root) is Allocation and isinstance(self.offset, int) and isinstance(self.nbytes, int)

    @property
    def allocation(self) -> Allocation:
        assert isinstance(self.root, Allocation)
        return self.root

    @property
    def address(self) -> int:
        """Of a concrete view."""
        assert isinstance(self.offset, int)
        return self.allocation.address + self.offset

    def starts_with(self, other: "View", distance: Operand = 0) -> bool:
        """Whether `other` is known to start `distance` bytes into this view."""
        return other.root is self.root and same(other.offset, self.offset + distance)

    def span(self) -> core.Span:
        """A concrete view as the native core takes it."""
        return core.Span(self.allocation, self.address, self.nbytes, None)

    def reinterpret(self, shape: tuple[Operand, ...], dtype: np.dtype[Any], start: Operand = 0) -> "View":
        """Elements from the byte `start` on, which are known to lie inside this view."""
        return View(self.device, self.root, shape, dtype, self.offset + start, self.extent)

    def window(self, start: Operand, nbytes: Operand) -> "View":
        """Bytes that are known to lie inside this view."""
        return self.reinterpret((nbytes,), BYTE, start)

    def piece(self, start: int, max_nbytes: int) -> "View":
        """Up to `max_nbytes` bytes from `start`: fewer, or none, where the view ends first."""
        nbytes = maximum(minimum(self.nbytes - start, max_nbytes), 0)
        extent = self.extent[start : start + max_nbytes] if isinstance(self.offset, int) else self.extent
        return View(self.device, self.root, (nbytes,), BYTE, self.offset + start, extent)
