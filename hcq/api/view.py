"""Views: which bytes a buffer stands for, as plain data. Nodes and traces hold these, and never a user's `Buffer`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hcq.encoding.expression import Operand, are_integers, maximum, minimum, same
from hcq.encoding.limits import limits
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
    reach: int = field(init=False)  # a bit for each GPU that is known to reach it

    def __post_init__(self) -> None:
        self.reach = self.device._agent.bit

    def whole(self) -> "View":
        return View(self.device, self, (self.nbytes,), BYTE)


Root = Allocation | Placeholder


class View:
    """Elements of a root. The offset, the dimensions and the strides may be symbolic."""

    __slots__ = ("device", "dtype", "extent", "max_nbytes", "nbytes", "offset", "root", "shape", "strides")

    def __init__(
        self,
        device: "Device",
        root: Root,
        shape: tuple[Operand, ...],
        dtype: np.dtype[Any],
        offset: Operand = 0,
        extent: range | None = None,
        strides: tuple[Operand, ...] | None = None,
    ) -> None:
        """A symbolic view needs an `extent`: bytes of `root` that hold it at every call.

        `strides` are in bytes, and those of a slice: each axis steps over all that the later ones span.
        """
        self.device = device
        self.root = root
        self.shape: tuple[Any, ...] = shape
        self.dtype = dtype
        self.offset = offset
        nbytes = spanned = shape[0] * self.row_bytes if shape else dtype.itemsize
        self.nbytes: Any = nbytes  # of its elements, without the gaps
        self.strides: tuple[Any, ...] | None = None  # None if it is known to be contiguous
        if strides and not _is_dense(shape, strides, dtype.itemsize):
            self.strides = strides
            spanned = dtype.itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if isinstance(offset, int):
            if isinstance(spanned, int):
                extent = range(offset, offset + spanned)
            elif extent is not None:
                extent = range(offset, max(offset, extent.stop))
        assert extent is not None
        self.extent: range = extent
        self.max_nbytes = nbytes if isinstance(nbytes, int) else len(extent)
        if self.strides and not isinstance(nbytes, int):
            self.max_nbytes = int(max(min(self.max_nbytes, limits(nbytes).high), 0))

    def __repr__(self) -> str:
        return self.describe(self.shape)

    def describe(self, shape: tuple[object, ...]) -> str:
        place = "pinned" if self.host else f"on {self.device._agent}"
        notes = f"{', strided' if self.strides else ''}{', freed' if self.root.freed else ''}"
        return f"<Buffer {self.dtype}{list(shape)} {place}{notes}>"

    @property
    def host(self) -> bool:
        return self.root.host

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(self.shape) if isinstance(self.nbytes, int) else product(self.shape)

    @property
    def row_bytes(self) -> Any:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def byte_strides(self) -> tuple[Any, ...]:
        """Of a contiguous view too."""
        return self.strides or dense_strides(self.shape, self.dtype.itemsize)

    @property
    def is_concrete(self) -> bool:
        """Whether its bytes are known now."""
        is_placed = type(self.root) is Allocation and isinstance(self.offset, int) and isinstance(self.nbytes, int)
        return is_placed and (not self.strides or are_integers(self.strides))

    @property
    def is_constant(self) -> bool:
        """Whether it is the same bytes of its root at every call."""
        return are_integers((self.offset, *self.shape, *(self.strides or ())))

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

    def walks_like(self, other: "View") -> bool:
        """Whether the other end of a copy is known to have each byte in the same place."""
        if not self.starts_with(other):
            return False
        return not (self.strides or other.strides) or all(map(same, self.byte_strides, other.byte_strides))

    def span(self) -> core.Span:
        """A concrete view as the native core takes it: with its gaps."""
        return core.Span(self.allocation, self.address, len(self.extent), None)

    def reinterpret(
        self,
        shape: tuple[Operand, ...],
        dtype: np.dtype[Any],
        start: Operand = 0,
        strides: tuple[Operand, ...] | None = None,
    ) -> "View":
        """Elements from the byte `start` on, which are known to lie inside this view."""
        return View(self.device, self.root, shape, dtype, self.offset + start, self.extent, strides)

    def window(self, start: Operand, nbytes: Operand) -> "View":
        """Bytes that are known to lie inside this view."""
        return self.reinterpret((nbytes,), BYTE, start)

    def piece(self, start: int, max_nbytes: int) -> "View":
        """Up to `max_nbytes` bytes from `start`: fewer, or none, where the view ends first."""
        nbytes = maximum(minimum(self.nbytes - start, max_nbytes), 0)
        extent = self.extent[start : start + max_nbytes] if isinstance(self.offset, int) else self.extent
        return View(self.device, self.root, (nbytes,), BYTE, self.offset + start, extent)


def product(factors: Iterable[Operand]) -> Operand:
    """A lone symbolic factor stays itself, so that `same` knows it."""
    result: Operand = 1
    for factor in factors:
        if not same(factor, 1):
            result = factor if same(result, 1) else result * factor
    return result


def dense_strides(shape: Sequence[Operand], itemsize: int) -> tuple[Operand, ...]:
    strides: list[Operand] = [itemsize]
    for length in reversed(shape):
        strides.append(product((strides[-1], length)))
    return tuple(reversed(strides[:-1]))


def _is_dense(shape: Sequence[Operand], strides: Sequence[Operand], itemsize: int) -> bool:
    """As in numpy, the stride of an axis of length 1 does not count, and what is empty is contiguous."""
    axes = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return all(same(stride, dense) or same(length, 1) for length, stride, dense in axes) or any(
        same(length, 0) for length in shape
    )
