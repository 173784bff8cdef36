"""Handles, with which another process of the same user opens a buffer or a signal."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hcq.api import work
from hcq.api.nodes import Copy
from hcq.api.staging import host_bytes, upload_internal
from hcq.api.view import BYTE, View
from hcq.errors import UsageError
from hcq.runtime import exports, sharing
from hcq.runtime.allocator import PROBE_BYTES, Allocation
from hcq.runtime.exports import TOKEN_BYTES, Export

if TYPE_CHECKING:
    from hcq.api.device import Device

_HOST_REMEDY = "allocate it with host=True, which every GPU can reach"


class UnreachableError(UsageError):
    """The handle is good, but its VRAM is out of this GPU's reach."""


@dataclass(frozen=True)
class Handle:
    """Get one from `Buffer.share` or `Signal.share`. It can be pickled, and holds no memory alive."""

    is_signal: bool
    pid: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    gpu: str | None  # where its VRAM is
    offset: int = field(repr=False)
    strides: tuple[int, ...] | None = field(repr=False)
    nbytes: int = field(repr=False)  # of the whole allocation
    system: str = field(repr=False)
    server: str = field(repr=False)
    token: bytes = field(repr=False)


def share(view: View, *, is_signal: bool = False) -> Handle:
    allocation, runtime = view.allocation, view.device._runtime
    if allocation.segment.export is None:
        raise UsageError(
            "this buffer lies among others, which sharing it would reveal; allocate it with shareable=True"
        )
    # Not for queues, which may be waiting for the process that is to get the handle.
    runtime.monitor.wait_for_tickets(allocation.domain.pending_ordered(), f"the work before sharing {view!r}")
    export, server = sharing.offer(runtime, allocation)
    assert isinstance(view.offset, int)
    place = view.offset, view.strides, allocation.nbytes
    return Handle(
        is_signal, os.getpid(), view.dtype, view.shape, export.gpu, *place, runtime.system.kind, server, export.token
    )


def open_shared(device: "Device", handle: object) -> View:
    """Memory that is open already gives the same allocation, since graphs take two to be different bytes."""
    work.refuse_in_capture("open_shared()")
    runtime = device._runtime
    runtime.monitor.check()
    if not isinstance(handle, Handle):
        raise UsageError(f"open_shared takes what a buffer's or signal's share() gave, not {type(handle).__name__}")
    allocation = sharing.find_shared(runtime, handle.token) or _import(device, handle)
    owner = next(each for each in device._devices if each._agent.device_id == allocation.device_id)
    return View(owner, allocation, handle.shape, handle.dtype, handle.offset, None, handle.strides)


def _import(device: "Device", handle: Handle) -> Allocation:
    runtime, owner = device._runtime, None
    if handle.gpu is not None:
        owner = next((each for each in device._devices if each._agent.gpu.location == handle.gpu), None)
        if handle.system != runtime.system.kind or not (owner or handle.gpu.startswith(device.vendor)):
            raise UnreachableError(f"{device!r} cannot open VRAM of another driver, on {handle.gpu}; {_HOST_REMEDY}")
    with ExitStack() as undo:
        export = Export(handle.gpu, handle.token, exports.fetch(handle.server, handle.token, handle.pid))
        undo.callback(export.close)
        allocation = sharing.import_shared(runtime, (owner or device)._agent, export, handle.nbytes)
        if allocation and (owner or allocation.host or _link_moves_data(device, allocation)):
            undo.pop_all()
            return allocation
        if allocation:
            allocation.free()
    raise UnreachableError(f"{device!r} has no working link to the VRAM of {handle.gpu}; {_HOST_REMEDY}")


def _link_moves_data(device: "Device", allocation: Allocation) -> bool:
    """As at `hcq.open`. It is tried in the room after the buffer, where all processes write the same bytes."""
    segment = allocation.segment
    token: bytes = segment.export.token
    place = segment.nbytes - PROBE_BYTES + os.getpid() * TOKEN_BYTES % PROBE_BYTES
    remote = View(device, allocation, (TOKEN_BYTES,), BYTE, place)
    received = device._allocate((TOKEN_BYTES,), BYTE, host=True, own=True)
    host_bytes(received)[:] = 0
    upload_internal(remote, token)
    device._eager.run_internal(Copy(device, received, remote))
    device._runtime.monitor.wait_for_domain(received.allocation.domain, "the test of a link to another process's GPU")
    return host_bytes(received).tobytes() == token
