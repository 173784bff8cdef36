"""Moving data between numpy and GPUs, through the staging pool."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from hcq.api import indexing
from hcq.api.buffer_type import remember, type_of
from hcq.api.eager import CHUNK_BYTES
from hcq.api.nodes import Copy
from hcq.api.routing import route_strided
from hcq.api.view import BYTE, View
from hcq.errors import UsageError
from hcq.runtime import forks
from hcq.runtime.allocator import Segment

SMALL_UPLOAD_BYTES = 64 << 10
_CHUNKS_AHEAD = 4  # of a download: enough to keep the engine busy while the host copies


class _HostMemory:
    """Keeps a host view's memory for the arrays over it, also past `free()` and `close()` in another thread."""

    def __init__(self, view: View) -> None:
        self.kept = view, (lease := view.allocation.lease)
        if lease is None:
            raise UsageError("a buffer was freed while it was being used")
        self.__array_interface__ = {"shape": (len(view.extent),), "typestr": "|u1", "data": (view.address, False)}


def host_bytes(view: View) -> npt.NDArray[np.uint8]:
    """With its gaps."""
    return np.asarray(_HostMemory(view))


def _host_elements(view: View) -> npt.NDArray[np.uint8]:
    """Flat if it is contiguous; else along its axes, with one more for the bytes of an element."""
    if not view.strides:
        return host_bytes(view)
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] > 1]
    shape, strides = zip(*axes, (view.dtype.itemsize, 1), strict=True)
    return np.lib.stride_tricks.as_strided(host_bytes(view), shape, strides)


def share(view: View) -> npt.NDArray[np.uint8]:
    """For another library, which may read it in a forked child too."""
    memory = _HostMemory(view)
    if type(view.allocation.segment) is Segment:  # or else it is another library's own
        forks.inherit(memory, view.address, view.nbytes)
    return np.asarray(memory)


def as_bytes(array: np.ndarray) -> npt.NDArray[np.uint8]:
    """A view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def wait_for(view: View) -> None:
    view.device._runtime.monitor.wait_for_domain(view.allocation.domain, f"the work on {view!r}")


def upload(dest: View, content: npt.NDArray[np.uint8]) -> None:
    if dest.host:
        if not dest.allocation.domain.pending():
            elements = _host_elements(dest)
            elements[...] = content.reshape(elements.shape)
            return
        content = content.copy()  # the array may be this very buffer, shared through DLPack
    device = dest.device
    if 0 < dest.nbytes <= SMALL_UPLOAD_BYTES and not (dest.host or dest.strides):
        _upload_small(dest, content)
        return
    for start, piece in _pieces(dest):
        chunk = device._eager.take_chunk(piece.nbytes)
        assert chunk is not None
        try:
            host_bytes(chunk)[:] = content[start : start + piece.nbytes]
            _move(piece, chunk)
        finally:
            chunk.allocation.release()


def _pieces(view: View, start: int = 0) -> Iterator[tuple[int, View]]:
    """Parts that each fit a chunk, with the bytes of elements that come before each."""
    if not view.strides:
        for offset in range(0, view.nbytes, CHUNK_BYTES):
            yield start + offset, view.piece(offset, CHUNK_BYTES)
    elif rows := CHUNK_BYTES // view.row_bytes:
        for row in range(0, view.shape[0], rows):
            yield start + row * view.row_bytes, indexing.index(view, slice(row, row + rows))
    else:
        for row in range(view.shape[0]):
            yield from _pieces(indexing.index(view, row), start + row * view.row_bytes)


def _move(dest: View, src: View) -> None:
    """One end is a chunk of the other's device."""
    device = dest.device
    if not (dest.strides or src.strides):
        device._eager.run(Copy(device, dest, src))
        return
    like = dest if dest.strides else src
    ends = (end if end is like else end.reinterpret(like.shape, like.dtype) for end in (dest, src))
    for part in route_strided(Copy(device, *ends)):
        device._eager.run(part)


def _upload_small(dest: View, content: npt.NDArray[np.uint8]) -> None:
    """Through a bin, so that `Buffer.write` can do the next one natively."""
    device, own = dest.device, type_of(dest)
    staging = device._buffer_type(True, BYTE, (dest.nbytes,))
    staging.bin = device._agent.staging.bin_for(dest.nbytes)
    allocation = device._runtime.stage(device._agent, dest.nbytes, wait=True, bin_=staging.bin)
    assert allocation is not None
    try:
        copy = Copy(device, dest, staging.view(allocation, allocation.address))
        host_bytes(copy.src)[:] = content
        device._eager.run(copy)
    finally:
        allocation.release()
    remember(own.known, "write", (staging, device._eager.executable(copy)))


def upload_internal(dest: View, content: bytes) -> None:
    """Not through the staging pool, which may be full of uploads that wait for the user."""
    source = dest.device._allocate((len(content),), BYTE, host=True, own=True)
    host_bytes(source)[:] = np.frombuffer(content, np.uint8)
    dest.device._eager.run_internal(Copy(dest.device, dest, source))


def download(src: View) -> npt.NDArray[Any]:
    result = np.empty(src.shape, src.dtype)
    content, device = as_bytes(result), src.device
    if src.host:
        wait_for(src)
        elements = _host_elements(src)
        content.reshape(elements.shape)[...] = elements
        return result
    pieces = deque(_pieces(src))
    in_flight: deque[tuple[int, View]] = deque()
    try:
        while pieces or in_flight:
            while pieces and len(in_flight) < _CHUNKS_AHEAD:
                start, piece = pieces[0]
                if (chunk := device._eager.take_chunk(piece.nbytes, wait=not in_flight)) is None:
                    break
                in_flight.append((start, chunk))
                pieces.popleft()
                _move(chunk, piece)
            start, chunk = in_flight[0]
            device._runtime.monitor.wait_for_domain(chunk.allocation.domain, f"the download of {src!r}")
            content[start : start + chunk.nbytes] = host_bytes(chunk)
            in_flight.popleft()[1].allocation.release()
    finally:
        for _, chunk in in_flight:
            chunk.allocation.release()
    return result
