"""Moving data between numpy and GPUs, through the staging pool."""

import contextlib
from collections import deque
from typing import Any

import numpy as np
import numpy.typing as npt

from hcq.api.buffer_type import remember, type_of
from hcq.api.eager import CHUNK_BYTES, staged_pieces
from hcq.api.nodes import Copy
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
        self.__array_interface__ = {"shape": (view.nbytes,), "typestr": "|u1", "data": (view.address, False)}


def host_bytes(view: View) -> npt.NDArray[np.uint8]:
    return np.asarray(_HostMemory(view))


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
            host_bytes(dest)[:] = content
            return
        content = content.copy()  # the array may be this very buffer, shared through DLPack
    device = dest.device
    if 0 < dest.nbytes <= SMALL_UPLOAD_BYTES and not dest.host:
        _upload_small(dest, content)
        return
    with contextlib.closing(staged_pieces(dest)) as pieces:
        for start, chunk in pieces:
            host_bytes(chunk)[:] = content[start : start + CHUNK_BYTES]
            device._eager.run(Copy(device, dest.piece(start, CHUNK_BYTES), chunk))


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
        content[:] = host_bytes(src)
        return result
    starts = deque(range(0, src.nbytes, CHUNK_BYTES))
    in_flight: deque[tuple[int, View]] = deque()
    try:
        while starts or in_flight:
            while starts and len(in_flight) < _CHUNKS_AHEAD:
                piece = src.piece(starts[0], CHUNK_BYTES)
                if (chunk := device._eager.take_chunk(piece.nbytes, wait=not in_flight)) is None:
                    break
                in_flight.append((starts.popleft(), chunk))
                device._eager.run(Copy(device, chunk, piece))
            start, chunk = in_flight[0]
            device._runtime.monitor.wait_for_domain(chunk.allocation.domain, f"the download of {src!r}")
            content[start : start + CHUNK_BYTES] = host_bytes(chunk)
            in_flight.popleft()[1].allocation.release()
    finally:
        for _, chunk in in_flight:
            chunk.allocation.release()
    return result
