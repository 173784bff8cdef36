"""Buffers and their views."""

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np
import numpy.typing as npt

from hcq.api import dlpack, work
from hcq.encoding.expression import Expr, Operand, bounded, less, maximum, minimum, require, same, split_addend, where
from hcq.errors import UsageError
from hcq.native import core
from hcq.runtime.allocator import Allocation

if TYPE_CHECKING:
    from hcq.api.device import Device

ShapeLike = SupportsIndex | Sequence[SupportsIndex]
_MAX_DIMENSIONS = 32


@dataclass(eq=False, slots=True)
class Placeholder:
    """Stands in for an allocation during a capture: an argument, or memory that the function allocates."""

    device: "Device"
    nbytes: int
    host: bool
    recorder: work.Recorder | None  # None once the capture has ended
    is_argument: bool = False
    freed: bool = False


class Buffer(core.Span):
    """Contiguous memory on a GPU, or pinned on the host. Get one from `Device.empty`, `zeros` or `array`."""

    # result.c copies these to a buffer in another allocation, so none but `_root` may depend on that.
    __slots__ = ("__weakref__", "_device", "_dtype", "_extent", "_most", "_nbytes", "_offset", "_root", "_shape")

    def __init__(
        self,
        device: "Device",
        root: Allocation | Placeholder,
        shape: tuple[Operand, ...],
        dtype: np.dtype[Any],
        offset: Operand = 0,
        extent: range | None = None,
    ) -> None:
        """Only the first dimension and the offset may be symbolic; the bytes of `root` then lie within `extent`."""
        self._device = device
        self._root = root
        self._shape = shape
        self._dtype = dtype
        self._offset = offset
        nbytes: Operand = shape[0] * _row_bytes(shape, dtype) if shape else dtype.itemsize
        self._nbytes = nbytes
        if isinstance(offset, int) and isinstance(nbytes, int):
            extent = range(offset, offset + nbytes)
            if isinstance(root, Allocation):
                signature = signature_of(device._agent.device_id, root.host, dtype, shape)
                super().__init__(root, root.address + offset, nbytes, signature)
        elif isinstance(offset, int) and extent is not None:
            extent = range(offset, max(offset, extent.stop))
        if isinstance(root, Placeholder) and root.recorder and not root.is_argument:
            root.recorder.views.append(self)
        assert extent is not None
        self._extent: range = extent
        self._most = nbytes if isinstance(nbytes, int) else len(extent)  # a bound on `nbytes`

    @property
    def device(self) -> "Device":
        return self._device

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """Integers; but in a capture a slice with symbolic bounds has a symbolic length."""
        return self._shape

    @property
    def nbytes(self) -> Any:
        return self._nbytes

    @property
    def size(self) -> Any:
        """The number of elements."""
        return self._shape[0] * math.prod(self.shape[1:]) if self._shape else 1

    @property
    def host(self) -> bool:
        return self._root.host

    @property
    def address(self) -> int:
        """The same on every GPU that can reach the buffer."""
        self._check("this buffer")
        if isinstance(self._root, Placeholder) or isinstance(self._offset, Expr):
            raise UsageError("this buffer's address is not known during a capture; pass the buffer itself")
        return self._root.address + self._offset

    def __repr__(self) -> str:
        place = "pinned" if self.host else f"on {self._device._agent}"
        return f"<Buffer {self._dtype}{list(self._shape)} {place}{', freed' if self._root.freed else ''}>"

    def __len__(self) -> int:
        if not self._shape:
            raise UsageError("a buffer with no dimensions has no length; use reshape(1)")
        return operator.index(self._shape[0])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Buffer"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: "slice | SupportsIndex") -> "Buffer":
        """A view along the first axis: some rows for a slice, one row for an integer."""
        self._check("this buffer")
        if not self._shape:
            raise UsageError("a buffer with no dimensions cannot be indexed; use reshape(1)")
        length, *rest = self._shape
        if isinstance(key, slice):
            start, count = _rows(key, length)
            shape = (count, *rest)
        else:
            index = _integer(key, "a buffer's index")
            start = _checked(bounded(index, -length, length - 1, "the index"))
            start, shape = where(less(start, 0), start + length, start), tuple(rest)
        offset = self._offset + start * _row_bytes(self._shape, self._dtype)
        return Buffer(self._device, self._root, shape, self._dtype, offset, self._extent)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise UsageError("a buffer cannot be assigned to; use buffer[...].write(array), hcq.fill or hcq.copy")

    def view(self, dtype: npt.DTypeLike) -> "Buffer":
        """The same bytes as another type. As in numpy, the last dimension changes to suit."""
        self._check("this buffer")
        new = check_dtype(dtype)
        shape = self._shape
        if new.itemsize != self._dtype.itemsize:
            last = (shape[-1] if shape else 1) * self._dtype.itemsize
            _checked(require(less(last % new.itemsize, 1), f"the last axis of {self!r} is no whole number of {new}"))
            shape = (*shape[:-1], last // new.itemsize)
        return Buffer(self._device, self._root, shape, new, self._offset, self._extent)

    def reshape(self, shape: ShapeLike, *more: SupportsIndex) -> "Buffer":
        """The same elements in another shape. One dimension may be -1."""
        self._check("this buffer")
        wanted: list[Operand] = [*_dimensions(shape), *_dimensions(more)]
        problem = f"{self!r} cannot take the shape {tuple(wanted)}"
        known = math.prod(length for length in wanted if isinstance(length, int) and length >= 0)
        negative = [axis for axis, length in enumerate(wanted) if isinstance(length, int) and length < 0]
        if negative:
            if len(negative) > 1 or wanted[negative[0]] != -1 or not known:
                raise UsageError(problem)
            wanted[negative[0]] = self.size // known
        if any(isinstance(length, Expr) for length in wanted[1:]):
            raise UsageError(f"{problem}: only the first dimension can be symbolic")
        size = wanted[0] * math.prod(map(operator.index, wanted[1:])) if wanted else 1
        _checked(require(less(abs(size - self.size), 1), problem))
        return Buffer(self._device, self._root, tuple(wanted), self._dtype, self._offset, self._extent)

    def write(self, array: npt.ArrayLike) -> None:
        """Upload as ordered work. The array may be changed as soon as this returns."""
        self._check("this buffer")
        self._device._transfers.write(self, array)

    def numpy(self) -> npt.NDArray[Any]:
        """Wait for earlier work, and return a copy of the contents."""
        work.refuse_in_capture("numpy()")
        self._check("this buffer")
        return self._device._transfers.read(self)

    def free(self) -> None:
        """Give back the memory of this buffer and all its views, once queued work is done with it."""
        root = self._root
        if isinstance(root, Allocation):
            work.refuse_in_capture("freeing a buffer from outside the function")
            root.free()
        elif root.is_argument:
            raise UsageError("a captured function cannot free its arguments")
        else:
            root.freed = True

    def __dlpack__(self, **options: Any) -> Any:
        """Share a host buffer without a copy, once earlier work on it has ended."""
        work.refuse_in_capture("sharing a buffer")
        self._check("this buffer")
        if not self.host:
            raise UsageError(
                "only a host buffer can be shared through DLPack; allocate it with host=True, or use numpy()"
            )
        self._device._transfers.wait_for(self)
        self._device._runtime.borrowed.exported.setdefault(self._allocation, self._device)
        return dlpack.export(np.asarray(_Export(self)).view(self._dtype).reshape(self.shape), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise UsageError("a buffer is not a numpy array; use its numpy(), or hcq.copy between buffers")

    def __reduce__(self) -> NoReturn:
        raise UsageError("a buffer cannot be pickled or copied as an object; use its numpy(), or hcq.copy")

    @property
    def _allocation(self) -> Allocation:
        """For a checked buffer outside a capture."""
        assert isinstance(self._root, Allocation)
        return self._root

    def _check(self, what: str, runtime: object = None) -> None:
        """Refuse a buffer that is dead, or that is not of this runtime."""
        root, own = self._root, self._device._runtime
        if not own.context.usable:
            own.monitor.check()
        if runtime is not None and runtime is not own:
            raise UsageError(f"{what} belongs to the devices of another hcq.open(); move its data through numpy()")
        if root.freed:
            raise UsageError(f"{what} has been freed")
        if isinstance(root, Placeholder):
            if root.recorder is None or root.recorder is not work.current.recorder:
                raise UsageError(f"{what} exists only in the capture; return it, or make it before the first call")
        elif work.current.recorder is None and (isinstance(self._offset, Expr) or isinstance(self._nbytes, Expr)):
            raise UsageError(f"{what} is a slice with symbolic bounds, which exists only in the capture that made it")

    def _bytes(self, start: int, most: int) -> "Buffer":
        """Up to `most` bytes from `start`: fewer, or none, where the buffer ends first."""
        nbytes = maximum(minimum(self._nbytes - start, most), 0)
        extent = self._extent[start : start + most] if isinstance(self._offset, int) else self._extent
        return Buffer(self._device, self._root, (nbytes,), BYTE, self._offset + start, extent)


class _Export:
    """Keeps a host buffer's memory for the arrays that share it, also past `free()` and `close()`."""

    def __init__(self, buffer: Buffer) -> None:
        self.kept = buffer, buffer._allocation.lease
        self.__array_interface__ = {"shape": (buffer.nbytes,), "typestr": "|u1", "data": (buffer.address, False)}


BYTE = np.dtype(np.uint8)


@lru_cache(maxsize=4096)
def signature_of(device_id: int, host: bool, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """What a graph's parameter and its argument must share. Cached, so that equal ones are usually the same object."""
    return repr((device_id, host, str(dtype), shape)).encode()


def check_buffer(value: object, what: str, runtime: object = None) -> Buffer:
    if not isinstance(value, Buffer):
        refuse_other_than_buffer(value, what)
    value._check(what, runtime)
    return value


def refuse_other_than_buffer(value: object, what: str) -> NoReturn:
    hint = "; upload it with device.array()" if isinstance(value, np.ndarray) else ""
    raise UsageError(f"{what} must be a buffer, not {type(value).__name__}{hint}")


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
    dimensions = tuple(map(operator.index, _dimensions(shape)))
    if any(length < 0 for length in dimensions):
        raise UsageError(f"the shape {dimensions} has a negative dimension")
    if len(dimensions) > _MAX_DIMENSIONS or (0 in dimensions and math.prod(filter(None, dimensions)) >> 56):
        raise UsageError(f"a shape has at most {_MAX_DIMENSIONS} dimensions, and must be one that numpy can hold")
    return dimensions


def _dimensions(shape: object) -> list[Operand]:
    is_sequence = isinstance(shape, list | tuple) or (isinstance(shape, np.ndarray) and shape.ndim == 1)
    return [_integer(length, "a dimension") for length in (shape if is_sequence else [shape])]  # type: ignore[attr-defined]


def _integer(value: Any, what: str) -> Operand:
    if type(value) is int or (isinstance(value, Expr) and not value.is_float):
        return value
    if not isinstance(value, Expr):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise UsageError(f"{what} must be an integer, not {value!r}")


def _row_bytes(shape: tuple[Any, ...], dtype: np.dtype[Any]) -> int:
    return int(math.prod(shape[1:]) * dtype.itemsize)


def _checked(condition: Operand) -> Operand:
    if isinstance(condition, Expr):
        if work.current.recorder is None:
            raise UsageError(f"{condition!r} exists only in the capture that made it")
        work.current.recorder.check(condition)
    return condition


def _rows(key: slice, length: Operand) -> tuple[Operand, Operand]:
    """The first row and their number. As in numpy, but a symbolic bound outside the buffer is refused."""
    if key.step is not None and _integer(key.step, "a slice's step") != 1:
        raise UsageError("buffers are contiguous, so a slice cannot have a step")

    def resolve(bound: object, default: Operand, what: str) -> Operand:
        if bound is None:
            return default
        index = _integer(bound, what)
        if isinstance(index, Expr):
            index = _checked(bounded(index, -length, length, what))
            return where(less(index, 0), index + length, index)
        return maximum(index + length, 0) if index < 0 else index and minimum(index, length)

    start, stop = resolve(key.start, 0, "the start of a slice"), resolve(key.stop, length, "the end of a slice")
    if isinstance(key.start, Expr) and isinstance(key.stop, Expr):
        (first, low), (last, high) = split_addend(key.start), split_addend(key.stop)
        if same(first, last) and low <= high:  # a window such as [i : i + 4] has a known length
            _checked(bounded(stop - start, high - low, high - low, "the length of a slice"))
            return start, high - low
    if isinstance(key.start, Expr) or isinstance(key.stop, Expr):
        return start, _checked(bounded(stop - start, 0, length, "the length of a slice"))
    return start, maximum(stop - start, 0)
