"""Waits until a new render file's page tables have been cleared.

Opening the file queues that clear on an SDMA engine. ACQUIRE_VM may hand the tables over to the CPU without waiting
for it, and a late clear would then erase the first mappings. A submission through the file does wait for it.
"""

import mmap
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from hcq.amd.abi import drm
from hcq.amd.ioctl import ioctl, query
from hcq.encoding.structs import Record, Struct
from hcq.errors import DriverError
from hcq.hal.system import MAP_FIXED, PAGE, READ_WRITE, System
from hcq.native import core

TIMEOUT_NS = 5 * 10**9
PAUSE_SECONDS = 0.05


@contextmanager
def cleared(system: System, fd: int) -> Iterator[None]:
    """Run a page of NOPs, and keep it mapped within the block: unmapping it queues another update of the tables."""
    call = partial(ioctl, system, fd)
    engine = drm.drm_amdgpu_info_hw_ip()
    query(system, fd, drm.AMDGPU_INFO_HW_IP_INFO, engine.raw, query_hw_ip={"type": drm.AMDGPU_HW_IP_DMA})
    if not engine.available_rings:
        raise DriverError("the amdgpu driver keeps no SDMA ring for submissions")
    with ExitStack() as undo:
        context = call(drm.DRM_IOCTL_AMDGPU_CTX, _input(drm.drm_amdgpu_ctx, op=drm.AMDGPU_CTX_OP_ALLOC_CTX))
        context_id = context.out.alloc.ctx_id
        free_context = _input(drm.drm_amdgpu_ctx, op=drm.AMDGPU_CTX_OP_FREE_CTX, ctx_id=context_id)
        undo.callback(call, drm.DRM_IOCTL_AMDGPU_CTX, free_context)
        handle, address = _map_nops(system, fd, undo)

        # Ring 0 is the context's first SDMA entity, whichever engines are present.
        queue = {"ip_type": drm.AMDGPU_HW_IP_DMA, "ring": 0}
        commands = drm.drm_amdgpu_cs_chunk_ib(va_start=address, ib_bytes=max(engine.ib_size_alignment, 4), **queue)
        ticket = _submit(system, fd, context_id, commands, handle)
        deadline = time.monotonic_ns() + TIMEOUT_NS
        wait = _input(drm.drm_amdgpu_wait_cs, handle=ticket, timeout=deadline, ctx_id=context_id, **queue)
        if call(drm.DRM_IOCTL_AMDGPU_WAIT_CS, wait).out.status:
            raise DriverError("the amdgpu driver did not run an empty submission in time")
        yield


@contextmanager
def probably_cleared(_system: System, _fd: int) -> Iterator[None]:
    """For where nothing can be submitted. The clear is of one page, and ROCR does not wait for it at all."""
    time.sleep(PAUSE_SECONDS)
    yield


def _map_nops(system: System, fd: int, undo: ExitStack) -> tuple[int, int]:
    """The handle and the address of a page of zeros, which SDMA reads as NOPs."""
    call = partial(ioctl, system, fd)
    address = system.reserve(PAGE)
    undo.callback(system.munmap, address, PAGE)
    page = _input(
        drm.drm_amdgpu_gem_create,
        bo_size=PAGE,
        alignment=PAGE,
        domains=drm.AMDGPU_GEM_DOMAIN_GTT,
        domain_flags=drm.AMDGPU_GEM_CREATE_CPU_ACCESS_REQUIRED,
    )
    handle = call(drm.DRM_IOCTL_AMDGPU_GEM_CREATE, page).out.handle
    undo.callback(call, drm.DRM_IOCTL_GEM_CLOSE, drm.drm_gem_close(handle=handle))
    offset = call(drm.DRM_IOCTL_AMDGPU_GEM_MMAP, _input(drm.drm_amdgpu_gem_mmap, handle=handle)).out.addr_ptr
    try:
        system.mmap(address, PAGE, READ_WRITE, mmap.MAP_SHARED | MAP_FIXED, fd, offset)
    except OSError as error:
        raise DriverError(f"cannot map a page of an AMD GPU's render node: {error.strerror}") from None
    core.view(address, PAGE)[:] = bytes(PAGE)
    mapping = drm.drm_amdgpu_gem_va(
        handle=handle,
        operation=drm.AMDGPU_VA_OP_MAP,
        flags=drm.AMDGPU_VM_DELAY_UPDATE | drm.AMDGPU_VM_PAGE_READABLE | drm.AMDGPU_VM_PAGE_EXECUTABLE,
        va_address=address,
        map_size=PAGE,
    )
    call(drm.DRM_IOCTL_AMDGPU_GEM_VA, mapping)
    return handle, address


def _submit(system: System, fd: int, context_id: int, commands: Record, handle: int) -> int:
    entry = drm.drm_amdgpu_bo_list_entry(bo_handle=handle)
    buffers = drm.drm_amdgpu_bo_list_in(
        operation=drm.AMDGPU_BO_LIST_OP_CREATE,
        bo_number=1,
        bo_info_size=len(entry.raw),
        bo_info_ptr=core.address_of(entry.raw),
    )
    chunks = [
        drm.drm_amdgpu_cs_chunk(chunk_id=kind, length_dw=len(content.raw) // 4, chunk_data=core.address_of(content.raw))
        for kind, content in ((drm.AMDGPU_CHUNK_ID_IB, commands), (drm.AMDGPU_CHUNK_ID_BO_HANDLES, buffers))
    ]
    pointers = array("Q", [core.address_of(chunk.raw) for chunk in chunks])
    submission = _input(drm.drm_amdgpu_cs, ctx_id=context_id, num_chunks=len(chunks), chunks=core.address_of(pointers))
    return int(ioctl(system, fd, drm.DRM_IOCTL_AMDGPU_CS, submission).out.handle)


def _input(union: Struct, **fields: int) -> Record:
    """These ioctls take a union of `in` and `out`."""
    return union(**{"in": fields})
