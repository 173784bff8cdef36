"""Eager copies and fills, and moving data between numpy and GPUs through the staging pool."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from hcq.api import work
from hcq.api.buffer import BYTE, Buffer, check_buffer
from hcq.api.scalars import fill_pattern, to_array
from hcq.encoding.expression import Expr, Operand, bounded, less, require
from hcq.errors import UsageError
from hcq.native import core
from hcq.runtime.allocator import SMALL_BYTES
from hcq.runtime.executable import Executable, Linker
from hcq.runtime.ring import Ring

if TYPE_CHECKING:
    from hcq.api.device import Device

CHUNK_BYTES = SMALL_BYTES
_CHUNKS_AHEAD = 4  # of a download: enough to keep the engine busy while the host copies


def copy(dest: Buffer, src: Buffer) -> None:
    """Copy between any two buffers of equal `nbytes`, as ordered work. They may overlap."""
    check_buffer(src, "the source", check_buffer(dest, "the destination")._device._runtime)
    sizes_known = isinstance(dest._nbytes, int) and isinstance(src._nbytes, int)
    if sizes_known and dest._nbytes != src._nbytes:
        raise UsageError(f"a copy needs equal sizes, but has {src.nbytes:,} bytes for a buffer of {dest.nbytes:,}")
    if recorder := work.current.recorder:
        if not sizes_known:
            recorder.check(bounded(src.nbytes, dest.nbytes, dest.nbytes, "the size in bytes of a copy's source"))
        recorder.add(work.CopyWork(dest, src))
    elif dest.nbytes and (distance := dest.address - src.address):
        mover = choose_mover(dest, src)
        if mover and abs(distance) >= dest.nbytes:
            if (kernel := mover._copy_kernel) and kernel.suits(dest, src):
                kernel.launch(dest, src)
            else:
                mover._transfers.copy(dest, src)
            return
        starts = range(0, dest.nbytes, CHUNK_BYTES)
        for start in reversed(starts) if distance > 0 else starts:  # as memmove does
            piece = src._bytes(start, CHUNK_BYTES)
            with src.device._transfers.stage(piece.nbytes) as chunk:
                src.device._transfers.copy(chunk, piece)
                dest.device._transfers.copy(dest._bytes(start, CHUNK_BYTES), chunk)


def fill(dest: Buffer, value: Any) -> None:
    """Set every element to `value`, as ordered work."""
    fill_bytes(dest, *fill_pattern(value, check_buffer(dest, "the destination").dtype))


def fill_bytes(dest: Buffer, pattern: Operand, itemsize: int) -> None:
    if recorder := work.current.recorder:
        recorder.add(work.FillWork(dest, pattern, itemsize))
    elif isinstance(pattern, Expr):
        raise UsageError(f"{pattern!r} exists only in the capture that made it")
    elif dest.nbytes:
        check_fill_alignment(dest.address, itemsize)
        dest.device._transfers.fill(dest, pattern, itemsize)


def check_fill_alignment(address: Operand, itemsize: int) -> Operand:
    message = f"a view that is filled must start at a multiple of its {itemsize}-byte elements"
    return require(less(address & itemsize - 1, 1), message) if itemsize > 1 else 1


def choose_mover(dest: Buffer, src: Buffer) -> "Device | None":
    """The device whose copy engine reaches both. The source's is preferred: writes cross a link faster than reads."""
    receiver, sender = dest._device, src._device
    if src._root.host:
        return receiver
    if dest._root.host or sender._agent.reaches(receiver._agent):
        return sender
    return receiver if receiver._agent.reaches(sender._agent) else None


class Transfers:
    """One device's copy engines, for buffers that have been checked."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._runtime = device._runtime
        self._agent = device._agent
        self._executables: dict[tuple[object, int], Executable] = {}

    def copy(self, dest: Buffer, src: Buffer, *, internal: bool = False) -> None:
        """An internal copy waits for nothing, and comes before all later work on its buffers' devices."""
        for buffer in (dest, src):
            self._runtime.map_for(buffer._allocation, self._agent, "a buffer of this copy")
        if (profiler := work.profiler) and not internal:
            profiler.copy(self._device, dest, src, _size_class(dest.nbytes))
            return
        ring = self._agent.private if internal else self._agent.copy_ring_to(dest._device._agent, host=dest.host)
        key = ring, _size_class(dest.nbytes)
        if key not in self._executables:
            self._executables[key] = self._link_copy(*key)
        self._executables[key].call(dest, src)

    def fill(self, dest: Buffer, pattern: int, itemsize: int) -> None:
        key = itemsize, _size_class(dest.nbytes)
        if profiler := work.profiler:
            profiler.fill(self._device, dest, pattern, *key)
            return
        if key not in self._executables:
            self._executables[key] = self._link_fill(*key)
        self._executables[key].call(dest, pattern)

    def write(self, dest: Buffer, data: npt.ArrayLike) -> None:
        array = to_array(data, dest.dtype)
        if isinstance(dest.size, int) and not _shapes_agree(array.shape, dest.shape):
            raise UsageError(f"an array of shape {array.shape} does not fit a buffer of shape {dest.shape}")
        if recorder := work.current.recorder:
            copy(dest, recorder.snapshot(self._device, array))
        elif dest.host and not dest._allocation.domain.pending():
            host_bytes(dest)[:] = as_bytes(array)
        else:
            self.upload(dest, as_bytes(array))

    def upload(self, dest: Buffer, content: npt.NDArray[np.uint8]) -> None:
        if dest.host:  # the array may be this very buffer, shared through DLPack
            content = content.copy()
        for start in range(0, len(content), CHUNK_BYTES):
            piece = dest._bytes(start, CHUNK_BYTES)
            with self.stage(piece.nbytes) as chunk:
                host_bytes(chunk)[:] = content[start : start + CHUNK_BYTES]
                self.copy(piece, chunk)

    def upload_internal(self, dest: Buffer, content: bytes) -> None:
        """Not through the staging pool, which may be full of uploads that wait for the user."""
        source = self._device._allocate((len(content),), BYTE, host=True, own=True)
        host_bytes(source)[:] = np.frombuffer(content, np.uint8)
        self.copy(dest, source, internal=True)

    def read(self, src: Buffer) -> npt.NDArray[Any]:
        result = np.empty(src.shape, src.dtype)
        content = as_bytes(result)
        if src.host:
            self.wait_for(src)
            content[:] = host_bytes(src)
            return result
        starts = deque(range(0, src.nbytes, CHUNK_BYTES))
        in_flight: deque[tuple[int, Buffer]] = deque()
        try:
            while starts or in_flight:
                while starts and len(in_flight) < _CHUNKS_AHEAD:
                    piece = src._bytes(starts[0], CHUNK_BYTES)
                    if (chunk := self._take_chunk(piece.nbytes, wait=not in_flight)) is None:
                        break
                    in_flight.append((starts.popleft(), chunk))
                    self.copy(chunk, piece)
                start, chunk = in_flight[0]
                self._runtime.monitor.wait_for_domain(chunk._allocation.domain, f"the download of {src!r}")
                content[start : start + CHUNK_BYTES] = host_bytes(chunk)
                in_flight.popleft()[1]._allocation.release()
        finally:
            for _, chunk in in_flight:
                chunk._allocation.release()
        return result

    def wait_for(self, buffer: Buffer) -> None:
        self._runtime.monitor.wait_for_domain(buffer._allocation.domain, f"the work on {buffer!r}")

    @contextlib.contextmanager
    def stage(self, nbytes: int) -> Iterator[Buffer]:
        """A chunk of the staging pool, which goes back when the GPUs are done with what the block submitted."""
        chunk = self._take_chunk(nbytes, wait=True)
        assert chunk is not None
        try:
            yield chunk
        finally:
            chunk._allocation.release()

    def _take_chunk(self, nbytes: int, *, wait: bool) -> Buffer | None:
        allocation = self._runtime.stage(self._agent, nbytes, wait=wait)
        return Buffer(self._device, allocation, (nbytes,), BYTE) if allocation else None

    def _link_copy(self, ring: Ring, most: int) -> Executable:
        linker = Linker(self._runtime, "a copy")
        commands = linker.add_commands(ring)
        with linker.binder():
            dest, nbytes = linker.span("the destination", Buffer, commands)
            src, _ = linker.span("the source", Buffer, commands)
            commands.copy.copy(dest, src, nbytes, most)
        return linker.link(core.INTERNAL if ring is self._agent.private else core.ORDERED)

    def _link_fill(self, itemsize: int, most: int) -> Executable:
        linker = Linker(self._runtime, "a fill")
        commands = linker.add_commands(self._agent.copy)
        with linker.binder():
            dest, nbytes = linker.span("the destination", Buffer, commands)
            commands.copy.fill(dest, linker.integer("the pattern"), itemsize, nbytes, most)
        return linker.link(core.ORDERED)


def as_bytes(array: np.ndarray) -> npt.NDArray[np.uint8]:
    """A view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def host_bytes(buffer: Buffer) -> npt.NDArray[np.uint8]:
    """Valid for as long as the caller keeps the buffer."""
    return np.frombuffer(core.view(buffer.address, buffer.nbytes), np.uint8)


def _size_class(nbytes: int) -> int:
    """The bound that an executable is linked for. It sets the number of packets, of which the spare ones are NOPs."""
    return max(CHUNK_BYTES, 1 << (nbytes - 1).bit_length())


def _shapes_agree(array: tuple[int, ...], buffer: tuple[int, ...]) -> bool:
    """Flat on either side will do; two different tables, such as a matrix and its transpose, will not."""
    return array == buffer or (math.prod(array) == math.prod(buffer) and min(len(array), len(buffer)) <= 1)
