"""Buffer types: a device, a place, a dtype and a shape, with what has been worked out for buffers of that signature."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from hcq.api.view import View
from hcq.native import core
from hcq.runtime.allocator import Allocation

if TYPE_CHECKING:
    from hcq.api.device import Device

_MAX_REMEMBERED = 1024


class BufferType(core.BufferType):
    """There is one object for each, so the native core compares them by identity. Get it from `Device._buffer_type`.

    A call that has passed all checks leaves its outcome in `known`, and the next such call only looks it up:

    | key                      | value                                                              |
    |--------------------------|--------------------------------------------------------------------|
    | a count of rows          | the type of a slice; -1 gives that of one row                      |
    | a shape                  | the type of that shape, for the results of graphs                  |
    | a method and its inputs  | the type that `view` or `reshape` gives                            |
    | another type             | the executable that copies from a buffer of that type              |
    | `"fill"`                 | the executable that fills it with a number                         |
    | `"write"`                | the type of its staging memory, and the executable that copies it  |
    """

    __slots__ = ("__weakref__", "device", "dtype", "element", "host", "known", "shape")

    def __init__(
        self, buffer_class: type, device: "Device", host: bool, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> None:
        self.device = device
        self.host = host
        self.dtype = dtype
        self.shape = shape
        self.element = device._buffer_type(host, dtype, ()) if shape else None  # bind.c compares it, and `shape`
        self.known: dict[Hashable, Any] = {}
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        length = shape[0] if shape else -1
        super().__init__(buffer_class, abs(length) * row_bytes, row_bytes, length, self.known)

    def with_rows(self, count: int) -> "BufferType":
        shape = self.shape[1:] if count < 0 else (count, *self.shape[1:])
        derived = self.device._buffer_type(self.host, self.dtype, shape)
        remember(self.known, count, derived)
        return derived

    def with_shape(self, shape: tuple[int, ...]) -> "BufferType":
        derived = self.device._buffer_type(self.host, self.dtype, shape)
        remember(self.known, shape, derived)
        return derived

    def view(self, allocation: Allocation, address: int) -> View:
        return View(self.device, allocation, self.shape, self.dtype, address - allocation.address)


def type_of(view: View) -> BufferType:
    """A symbolic length counts as zero."""
    shape = view.shape if type(view.nbytes) is int else tuple(each if type(each) is int else 0 for each in view.shape)
    return view.device._buffer_type(view.root.host, view.dtype, shape)


def remember(table: dict[Hashable, Any], key: Hashable, value: object) -> None:
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value
