"""Tensor maps: a buffer as Hopper's bulk copies (TMA) see it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex

from hcq.api import work
from hcq.api.buffer import Buffer, ShapeLike, check_buffer, check_shape
from hcq.api.nodes import Words
from hcq.api.scalars import to_struct
from hcq.api.symbol import Symbol, is_a, unwrap
from hcq.api.view import View
from hcq.encoding import tensor_map as tma
from hcq.encoding.expression import Operand, are_integers, bounded, less, require
from hcq.errors import UsageError

LAYOUT_BYTES = tma.NBYTES - tma.ADDRESS_BYTES
_LAYOUT = struct.Struct(f"<{LAYOUT_BYTES // 8}Q")
_MAX_BOX_BYTES = 227 << 10  # no block has more shared memory


# A dataclass, so that a graph which takes one as an argument rebinds its buffer and its layout.
@dataclass(init=False, repr=False, frozen=True, slots=True)
class TensorMap:
    """The argument for a `CUtensorMap` parameter: `buffer`, in tiles of the shape `box`."""

    buffer: Buffer
    box: tuple[int, ...]
    swizzle: int | None
    _layout: Any  # bytes; in a capture also a stand-in for them, or symbolic words

    def __init__(self, buffer: Buffer, box: ShapeLike, *, swizzle: SupportsIndex | None = None) -> None:
        """`box` is in numpy's order of axes. `swizzle` is 32, 64 or 128: the bytes in a row of the box."""
        shape = check_buffer(buffer, "a tensor map's buffer").shape
        self._describe(buffer, box, swizzle, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    @classmethod
    def _strided(
        cls, buffer: Buffer, box: ShapeLike, swizzle: Any, shape: Sequence[Any], strides: Sequence[Any], **modes: bool
    ) -> Self:
        """Over any array that starts with the buffer and lies in it. Strides are in elements."""
        tensor_map = cls.__new__(cls)
        tensor_map._describe(buffer, box, swizzle, [*map(unwrap, shape)], [*map(unwrap, strides)], **modes)
        return tensor_map

    @classmethod
    def _from_fields(cls, *values: Any) -> Self:
        tensor_map = cls.__new__(cls)
        tensor_map._set(*values)
        return tensor_map

    def __repr__(self) -> str:
        swizzle = "" if self.swizzle is None else f", swizzle={self.swizzle}"
        return f"<TensorMap of {self.buffer!r}, box={self.box}{swizzle}>"

    def __bytes__(self) -> bytes:
        """For a kernel that finds its map in a struct or in memory."""
        return struct.pack("<Q", self.buffer.address) + bytes(self._layout)

    def _words(self) -> Words:
        """Of the layout."""
        words = self._layout if type(self._layout) is tuple else to_struct(self._layout, LAYOUT_BYTES)
        return _LAYOUT.unpack(words) if isinstance(words, bytes) else tuple(words or ())

    def _describe(
        self,
        buffer: Buffer,
        box: ShapeLike,
        swizzle: Any,
        shape: Sequence[Operand],
        strides: Sequence[Operand],
        *,
        nan_fill: bool = False,
        tf32: bool = False,
    ) -> None:
        view = check_buffer(buffer, "a tensor map's buffer")
        bounded(len(shape), 1, tma.MAX_RANK, "the number of axes of a tensor map's buffer")
        element_type, sizes, span = _element_type(view, nan_fill), check_shape(box), _check_swizzle(swizzle)
        _check_box(sizes, len(shape), view.dtype.itemsize, span)
        _check_array(view, shape, strides)
        outer = [stride * view.dtype.itemsize for stride in reversed(strides[:-1])]
        words = tma.encode_layout(element_type, shape[::-1], outer, sizes[::-1], span, nan_fill=nan_fill, tf32=tf32)
        self._set(buffer, sizes, span, _LAYOUT.pack(*words) if are_integers(words) else tuple(words))

    def _set(self, *values: Any) -> None:
        for name, value in zip(self.__slots__, values, strict=True):
            object.__setattr__(self, name, value)


def _element_type(view: View, nan_fill: bool) -> int:
    dtype = view.dtype
    if dtype.itemsize not in tma.UNSIGNED_TYPES:
        raise UsageError(f"a tensor map's elements have 1, 2, 4 or 8 bytes, and {dtype} has {dtype.itemsize}")
    if nan_fill and dtype.name not in tma.FLOAT_TYPES:
        raise UsageError(f"a tensor map cannot fill {dtype} with NaN")
    return (tma.FLOAT_TYPES | tma.SIGNED_TYPES).get(dtype.name, tma.UNSIGNED_TYPES[dtype.itemsize])


def _check_swizzle(swizzle: Any) -> int | None:
    if swizzle is None:
        return None
    span = swizzle.__index__() if is_a(swizzle, Symbol) or hasattr(swizzle, "__index__") else swizzle
    if type(span) is not int or (span and span not in tma.SWIZZLES):
        raise UsageError(f"a tensor map's swizzle is None, or 32, 64 or 128 bytes, not {swizzle!r}")
    return span or None


def _check_box(box: tuple[int, ...], rank: int, itemsize: int, swizzle: int | None) -> None:
    if len(box) != rank:
        raise UsageError(f"the box {box} needs one size for each of the buffer's {rank} axes")
    for size in box:
        bounded(size, 1, tma.MAX_BOX, f"a size of the box {box}")
    bounded(math.prod(box) * itemsize, 1, _MAX_BOX_BYTES, f"the number of bytes in the box {box}")
    row = f"a row of the box {box} has {box[-1] * itemsize} bytes"
    require(box[-1] * itemsize % tma.GRANULE == 0, f"{row}, which must be a multiple of {tma.GRANULE}")
    require(swizzle in (None, box[-1] * itemsize), f"{row}, which must equal the swizzle of {swizzle}")


def _check_array(view: View, shape: Sequence[Operand], strides: Sequence[Operand]) -> None:
    itemsize = view.dtype.itemsize
    if view.is_concrete and view.address % tma.GRANULE:
        raise UsageError(f"a tensor map's buffer must start at a multiple of {tma.GRANULE} bytes; copy this view")
    work.check(bounded(strides[-1], 1, 1, "the last stride of a tensor map"))
    last: Operand = 0
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        work.check(bounded(length, 1, tma.MAX_LENGTH, f"the length of axis {axis} of a tensor map's buffer"))
        last += (length - 1) * stride
    for axis, stride in enumerate(strides[:-1]):
        what = f"the stride in bytes of axis {axis} of a tensor map's buffer"
        work.check(bounded(stride * itemsize, 0, tma.MAX_STRIDE, what))
        uneven = f"{what} must be a multiple of {tma.GRANULE}; pad its rows"
        work.check(require(less(stride * itemsize % tma.GRANULE, 1), uneven))
    work.check(require(less(last, view.size), "a tensor map's shape and strides reach past the end of its buffer"))
