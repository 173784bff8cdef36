"""Buffers and their views."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np
import numpy.typing as npt

from hcq.api import dlpack, indexing, sharing, staging, work
from hcq.api.buffer_type import BufferType, remember, type_of
from hcq.api.indexing import MAX_DIMENSIONS
from hcq.api.scalars import to_array
from hcq.api.symbol import type_name, unwrap, wrap
from hcq.api.view import View
from hcq.encoding.expression import Expr, Operand, less, require
from hcq.errors import UsageError
from hcq.native import core
from hcq.runtime.allocator import Allocation

if TYPE_CHECKING:
    from hcq.api.device import Device

ShapeLike = SupportsIndex | Sequence[SupportsIndex]


class Buffer(core.Buffer):
    """Memory on a GPU, or pinned on the host. Get one from `Device.empty`, `zeros` or `array`."""

    __slots__ = ()
    _view: View
    _type: BufferType | None  # None for a stand-in and for a strided view, which the native core thus never takes
    _argument: "Buffer | None"
    _capture: work.Capture | None  # that a stand-in belongs to

    def __init__(self, view: View, argument: "Buffer | None" = None) -> None:
        """With a view that is not concrete it is a stand-in, perhaps for the `argument` of a captured call."""
        self._view = view
        self._argument = argument
        if view.is_concrete:
            if not view.strides:
                super().__init__(view.allocation, view.address, view.nbytes, type_of(view))
        elif capture := work.current.capture:
            self._capture = capture
            capture.track(self)

    @property
    def device(self) -> "Device":
        return self._view.device

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """Integers; but in a capture a slice with symbolic bounds has a symbolic length."""
        shape = self._view.shape
        return shape if self._capture is None else tuple(map(self._number, shape))

    @property
    def strides(self) -> tuple[Any, ...]:
        """The bytes from one element to the next along each axis."""
        return tuple(map(self._number, self._view.byte_strides))

    @property
    def contiguous(self) -> bool:
        """Whether its elements have no gaps between them; in a capture, at every call."""
        return not self._view.strides

    @property
    def nbytes(self) -> Any:
        return self._number(self._view.nbytes)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return self._number(self._view.size)

    @property
    def host(self) -> bool:
        return self._view.root.host

    @property
    def address(self) -> int:
        """The same on every GPU that can reach the buffer."""
        view = self._check(strided=True)
        if not isinstance(view.root, Allocation) or isinstance(view.offset, Expr):
            raise UsageError("this buffer's address is not known during a capture; pass the buffer itself")
        return view.address

    def __repr__(self) -> str:
        return self._view.describe(self.shape if self._capture is work.current.capture else self._view.shape)

    def __len__(self) -> int:
        if not self._view.shape:
            raise UsageError("a buffer with no dimensions has no length; use reshape(1)")
        return operator.index(self.shape[0])

    def __bool__(self) -> bool:
        return True

    def __hash__(self) -> int:
        return object.__hash__(self._identity())

    def __eq__(self, other: object) -> bool:
        if type(other) is not Buffer:
            return NotImplemented
        for each in (self, other):
            if each._capture and self is not other and (work.current.capture or not each._capture.is_running):
                each._check(strided=True)
        return self is other or self._identity() is other._identity()

    def __iter__(self) -> Iterator["Buffer"]:
        return (self[index] for index in range(len(self)))

    def _index(self, key: object) -> "Buffer":
        """What the native `buffer[key]` leaves: several axes, steps, symbols, conversions and errors."""
        return Buffer(indexing.index(self._check(strided=True), key))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise UsageError("a buffer cannot be assigned to; use buffer[...].write(array), hcq.fill or hcq.copy")

    def view(self, dtype: npt.DTypeLike) -> "Buffer":
        """The same bytes as another type. As in numpy, the last dimension changes to suit."""
        if (recalled := self._recall("view", dtype)) is not None:
            return recalled
        view, new = self._check(strided=True), check_dtype(dtype)
        if new != np.dtype(dtype):
            raise UsageError(f"GPUs are little-endian, so a buffer has no view as {np.dtype(dtype)}; view its numpy()")
        return self._derive(indexing.retype(view, new), "view", dtype)

    def reshape(self, shape: ShapeLike, *more: SupportsIndex) -> "Buffer":
        """The same elements in another shape. One dimension may be -1."""
        if (recalled := self._recall("reshape", shape, more)) is not None:
            return recalled
        view = indexing.reshape(self._check(strided=True), [*_dimensions(shape), *_dimensions(more)])
        return self._derive(view, "reshape", shape, more)

    def write(self, array: npt.ArrayLike) -> None:
        """Upload as ordered work. The array may be changed as soon as this returns."""
        own = self._type
        if own and type(array) is np.ndarray and array.dtype is own.dtype and array.shape == own.shape:
            staging_type, executable = own.known.get("write", (None, None))
            chunk = staging_type and staging_type.allocate()
            if chunk is not None and chunk._store(array) and executable.try_run(self, chunk):
                return
        view = self._check(strided=True)
        content = to_array(array, view.dtype)
        _check_fit(content.shape, view)
        if capture := self._capture or work.capturing():
            snapshot = capture.snapshot(view.device, content)
            work.copy(view, snapshot.reinterpret(view.shape, view.dtype) if view.strides and content.size else snapshot)
        else:
            staging.upload(view, staging.as_bytes(content))

    def numpy(self) -> npt.NDArray[Any]:
        """Wait for earlier work, and return a copy of the contents."""
        return staging.download(self._check_outside_capture("numpy()", strided=True))

    def free(self) -> None:
        """Give back the memory of this buffer and all its views, once queued work is done with it."""
        root = self._view.root
        if isinstance(root, Allocation):
            work.refuse_in_capture("freeing a buffer from outside the function")
            if root in self._view.device._modules.binaries:
                raise UsageError("this buffer is a kernel's variable, which cannot be freed; it goes with its device")
            root.free()
        elif root.is_argument:
            raise UsageError("a captured function cannot free its arguments")
        else:
            root.freed = True

    def share(self) -> sharing.Handle:
        """Wait for earlier ordered work, and return a handle for `Device.open_shared` in another process.

        It can be opened for as long as this process has the buffer. That of a view reveals the whole buffer.
        """
        return sharing.share(self._check_outside_capture("share()", strided=True))

    def __dlpack__(self, **options: Any) -> Any:
        """Share a host buffer without a copy, once earlier work on it has ended."""
        view = self._check_outside_capture("sharing a buffer")
        if not view.host:
            raise UsageError(
                "only a host buffer can be shared through DLPack; allocate it with host=True, or use numpy()"
            )
        staging.wait_for(view)
        view.device._runtime.borrowed.exported.setdefault(view.allocation, view.device)
        return dlpack.export(staging.share(view).view(view.dtype).reshape(view.shape), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("a buffer is not a numpy array; use its numpy(), or hcq.copy between buffers")

    def __reduce__(self) -> NoReturn:
        raise UsageError("a buffer cannot be pickled or copied as an object; use its numpy(), or hcq.copy")

    def _check(self, what: str = "this buffer", runtime: object = None, *, strided: bool = False) -> View:
        """Refuse a buffer that is dead, that is not of this runtime, or that has gaps unless it may be `strided`."""
        view = self._view
        own = view.device._runtime
        if not own.context.usable:
            own.monitor.check()
        if runtime is not None and runtime is not own:
            raise UsageError(f"{what} belongs to the devices of another hcq.open(); move its data through numpy()")
        if view.root.freed:
            also = ", or was allocated in a body of cond or while_loop that has ended"
            raise UsageError(f"{what} has been freed{'' if isinstance(view.root, Allocation) else also}")
        if view.strides and not strided:
            raise UsageError(f"{what} must be contiguous, but is a strided view; hcq.copy it into a buffer of its own")
        capture = work.current.capture
        if self._capture is None:
            if capture is not None:
                capture.closure.append(self)
        elif self._capture is not capture:
            work.refuse_kept(what, "return it, or make a buffer before the first call and copy into that")
        return view

    def _derive(self, view: View, *key: Any) -> "Buffer":
        """Of the same bytes. `_recall` then finds its type by `key`."""
        derived = Buffer(view)
        if self._type and derived._type and core.is_plain_key(key):
            remember(self._type.known, key, derived._type)
        return derived

    def _check_outside_capture(self, what: str, *, strided: bool = False) -> View:
        view = self._check(strided=strided)
        work.refuse_in_capture(what, stand_in=self._capture is not None)
        return view

    def _number(self, number: Operand) -> Any:
        is_stale = self._capture not in (None, work.current.capture)
        if is_stale and (work.current.capture or isinstance(number, Expr)):
            self._check(strided=True)
        return wrap(number)

    def _identity(self) -> "Buffer":
        """In a set or as a key, a stand-in is the argument that it stands for."""
        if self._argument is None or self._capture is None:
            return self
        (work.current.capture or self._capture).ask_identity(self._argument)
        return self._argument


def check_buffer(value: object, what: str, runtime: object = None, *, strided: bool = False) -> View:
    if type(value) is not Buffer:
        hint = "; upload it with device.array()" if type(value) is np.ndarray else ""
        raise UsageError(f"{what} must be a buffer, not {type_name(value)}{hint}")
    return value._check(what, runtime, strided=strided)


def check_dtype(dtype: npt.DTypeLike) -> np.dtype[Any]:
    """In the host's byte order, which is also every GPU's."""
    try:
        checked: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise UsageError(f"{dtype!r} is not a dtype: {error}") from None
    if checked.hasobject or checked.kind in "SUT" or checked.shape or not checked.itemsize:
        raise UsageError(f"a buffer holds numbers or structs of numbers, not {checked}")
    return checked if checked.isnative and not checked.names else checked.newbyteorder("=")


def check_shape(shape: ShapeLike) -> tuple[int, ...]:
    if type(shape) is int and shape > 0:
        return (shape,)
    dimensions = tuple(operator.index(wrap(length)) for length in _dimensions(shape))
    if any(length < 0 for length in dimensions):
        raise UsageError(f"the shape {dimensions} has a negative dimension")
    if len(dimensions) > MAX_DIMENSIONS or (0 in dimensions and math.prod(filter(None, dimensions)) >> 56):
        raise UsageError(f"a shape has at most {MAX_DIMENSIONS} dimensions, and must be one that numpy can hold")
    return dimensions


def _dimensions(shape: Any) -> list[Operand]:
    shape = unwrap(shape)
    is_sequence = isinstance(shape, list | tuple) or (isinstance(shape, np.ndarray) and shape.ndim == 1)
    return [indexing.to_index(length, "a dimension") for length in (shape if is_sequence else [shape])]


def _check_fit(shape: tuple[int, ...], view: View) -> None:
    """Flat on either side will do; two different tables, such as a matrix and its transpose, will not."""
    if view.is_concrete and shape == view.shape:
        return
    problem = f"an array of shape {shape} does not fit a buffer of shape {view.shape}"
    if min(len(shape), len(view.shape)) <= 1:
        work.check(require(less(abs(view.size - math.prod(shape)), 1), problem))
    else:
        indexing.check_same_shape(shape, view.shape, problem)
