"""Memory that KFD maps into GPUs, at the address that it has on the CPU."""

import errno
import mmap
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from hcq.amd.abi import kfd
from hcq.amd.process import IoctlError, Kfd
from hcq.errors import DriverError, OutOfMemoryError
from hcq.hal.system import MAP_FIXED, PAGE, READ_WRITE, libc
from hcq.native import core

HUGE_PAGE = 2 << 20  # VRAM aligned to this takes one TLB entry for each

_ANY_USE = (
    kfd.KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE
    | kfd.KFD_IOC_ALLOC_MEM_FLAGS_EXECUTABLE
    | kfd.KFD_IOC_ALLOC_MEM_FLAGS_NO_SUBSTITUTE
)
# Either flag turns the GPU's caching off on gfx11, but only the second does on gfx12.
_UNCACHED = kfd.KFD_IOC_ALLOC_MEM_FLAGS_COHERENT | kfd.KFD_IOC_ALLOC_MEM_FLAGS_UNCACHED
# Never PUBLIC, which a small BAR refuses: the CPU does not touch VRAM.
VRAM = kfd.KFD_IOC_ALLOC_MEM_FLAGS_VRAM | _ANY_USE
GTT = kfd.KFD_IOC_ALLOC_MEM_FLAGS_GTT | _ANY_USE | _UNCACHED
USERPTR = kfd.KFD_IOC_ALLOC_MEM_FLAGS_USERPTR | _ANY_USE | kfd.KFD_IOC_ALLOC_MEM_FLAGS_COHERENT


@dataclass
class BufferObject:
    address: int
    nbytes: int
    handle: int
    owns_addresses: bool  # and so unmaps them from the CPU when it is freed
    gpu_ids: list[int] = field(default_factory=list)  # where it is mapped


class Memory:
    """The allocations of one open, by address. A call that fails leaves nothing behind."""

    def __init__(self, driver: Kfd) -> None:
        self._kfd = driver
        self._system = driver.system
        self.allocations: dict[int, BufferObject] = {}

    def vram(self, gpu_id: int, nbytes: int) -> int:
        address = self._system.reserve(nbytes, HUGE_PAGE if nbytes >= HUGE_PAGE else PAGE)
        self._allocate(address, nbytes, VRAM, [gpu_id], owns_addresses=True)
        return address

    def gtt(self, gpu_id: int, nbytes: int) -> int:
        """Zeroed host memory that belongs to the kernel, and so never moves under a queue."""
        address = self._system.reserve(nbytes)
        self._allocate(address, nbytes, GTT, [gpu_id], owns_addresses=True)
        return address

    def host(self, gpu_id: int, nbytes: int) -> int:
        """Zeroed pages of this process, which a gfx12 may cache."""
        address = self._system.map_memory(nbytes)
        self._allocate(address, nbytes, USERPTR, [gpu_id], owns_addresses=True)
        return address

    def register(self, gpu_ids: Sequence[int], address: int, nbytes: int) -> None:
        self._allocate(address, nbytes, USERPTR | _UNCACHED, gpu_ids, owns_addresses=False)

    def map(self, address: int, gpu_id: int) -> None:
        allocation = self.allocations[address]
        if gpu_id not in allocation.gpu_ids:
            with _needing_room(f"the page tables of {allocation.nbytes:,} bytes"):
                map_handle(self._kfd, allocation.handle, gpu_id)
            allocation.gpu_ids.append(gpu_id)

    def free(self, address: int) -> None:
        allocation = self.allocations.pop(address)
        self._release(allocation)
        if allocation.owns_addresses:
            self._system.munmap(address, allocation.nbytes)

    def close(self) -> None:
        for address in list(self.allocations):
            with suppress(IoctlError):  # what a queue that would not stop still uses stays until the process ends
                self.free(address)

    def _allocate(self, address: int, nbytes: int, flags: int, gpu_ids: Sequence[int], *, owns_addresses: bool) -> None:
        arguments = kfd.kfd_ioctl_alloc_memory_of_gpu_args(va_addr=address, size=nbytes, gpu_id=gpu_ids[0], flags=flags)
        if flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_USERPTR:
            arguments.mmap_offset = address
        kind = "VRAM" if flags == VRAM else "pinned host memory"
        with ExitStack() as undo, _needing_room(f"{nbytes:,} bytes of {kind}"):
            if owns_addresses:
                undo.callback(self._system.munmap, address, nbytes)
            self._kfd.call(kfd.AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, arguments)
            allocation = BufferObject(address, nbytes, arguments.handle, owns_addresses)
            undo.callback(self._release, allocation)
            if flags == GTT:
                self._map_to_cpu(allocation, self._kfd.process.render_fds[gpu_ids[0]], arguments.mmap_offset)
            for gpu_id in gpu_ids:
                map_handle(self._kfd, allocation.handle, gpu_id)
                allocation.gpu_ids.append(gpu_id)
            self.allocations[address] = allocation
            undo.pop_all()

    def _map_to_cpu(self, allocation: BufferObject, fd: int, offset: int) -> None:
        try:
            self._system.mmap(
                allocation.address, allocation.nbytes, READ_WRITE, mmap.MAP_SHARED | MAP_FIXED, fd, offset
            )
        except OSError as error:
            raise DriverError(f"cannot map an AMD GPU's memory: {error.strerror}; `dmesg` may say why") from None
        # A forked child's mapping would keep the memory alive after it is freed here.
        libc().madvise(allocation.address, allocation.nbytes, mmap.MADV_DONTFORK)

    def _release(self, allocation: BufferObject) -> None:
        if allocation.gpu_ids:
            _change_mapping(self._kfd, kfd.AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU, allocation.handle, allocation.gpu_ids)
        arguments = kfd.kfd_ioctl_free_memory_of_gpu_args(handle=allocation.handle)
        self._kfd.call(kfd.AMDKFD_IOC_FREE_MEMORY_OF_GPU, arguments)


def map_handle(driver: Kfd, handle: int, gpu_id: int) -> None:
    """One GPU a call, so that a failure leaves no doubt about where the memory is mapped."""
    _change_mapping(driver, kfd.AMDKFD_IOC_MAP_MEMORY_TO_GPU, handle, [gpu_id])


def _change_mapping(driver: Kfd, request: int, handle: int, gpu_ids: Sequence[int]) -> None:
    """Mapping and unmapping take the same arguments."""
    ids = array("I", gpu_ids)
    arguments = kfd.kfd_ioctl_map_memory_to_gpu_args(
        handle=handle, device_ids_array_ptr=core.address_of(ids), n_devices=len(ids)
    )
    driver.call(request, arguments)


@contextmanager
def _needing_room(what: str) -> Iterator[None]:
    try:
        yield
    except IoctlError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise OutOfMemoryError(f"the amdgpu driver has no room for {what}; free some buffers") from None
