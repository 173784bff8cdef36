"""The address space that the CPU and all GPUs share. RM makes the memory, and UVM maps it on the GPUs."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from hcq.encoding.structs import Record
from hcq.hal.system import PAGE
from hcq.nv.abi import rm, uvm
from hcq.nv.client import UNANSWERED, Client, StatusError, check, open_node, system_call
from hcq.nv.device import RmDevice
from hcq.nv.options import Options

UVM_NODE = "/dev/nvidia-uvm"
HUGE_PAGE = 2 << 20
WINDOW_BYTES = 4 << 30  # the size and the alignment of Hopper's shared-memory window
GENERIC_MEMORY = 6  # the page kind of uncompressed, linear data
VA_LIMITS = {"vaBase": PAGE, "vaSize": (1 << 49) - (80 << 20)}
ALLOCATION_FLAGS = (
    rm.NVOS32_ALLOC_FLAGS_IGNORE_BANK_PLACEMENT
    | rm.NVOS32_ALLOC_FLAGS_ALIGNMENT_FORCE
    | rm.NVOS32_ALLOC_FLAGS_MEMORY_HANDLE_PROVIDED
    | rm.NVOS32_ALLOC_FLAGS_MAP_NOT_REQUIRED
)


@dataclass(frozen=True)
class MemoryObject:
    address: int
    nbytes: int
    handle: int
    undo: ExitStack


class AddressSpace:
    def __init__(self, client: Client, options: Options) -> None:
        self._client = client
        self._system = client.system
        self._options = options
        self._allocations: dict[int, MemoryObject] = {}
        self._introduced: set[frozenset[RmDevice]] = set()
        with ExitStack() as undo:
            self._fd = open_node(self._system, UVM_NODE)
            undo.callback(self._system.close, self._fd)
            self.call(uvm.UVM_INITIALIZE, uvm.UVM_INITIALIZE_PARAMS(flags=options.uvm_flags), "start UVM")
            # A second file holds on to the process's page tables. GPU work ends when it closes.
            holder = open_node(self._system, UVM_NODE)
            undo.callback(self._system.close, holder)
            request = uvm.UVM_MM_INITIALIZE_PARAMS(uvmFd=self._fd)
            self.call(uvm.UVM_MM_INITIALIZE, request, "tie UVM to this process", holder)
            # Kernels reach shared and local memory through these addresses, so no buffer may have them.
            self.shared_window = self.reserve(undo, WINDOW_BYTES, WINDOW_BYTES)
            self.local_window = self.reserve(undo, WINDOW_BYTES, WINDOW_BYTES)
            self.close = undo.pop_all().close

    def call(self, number: int, request: Record, purpose: str, fd: int | None = None) -> None:
        """UVM's calls carry no size, so only a status that has changed shows that the layout was right."""
        assert isinstance(request.raw, bytearray)
        request.rmStatus = UNANSWERED
        with system_call(purpose):
            self._system.ioctl(self._fd if fd is None else fd, number, request.raw)
        check(request.rmStatus, purpose)

    def reserve(self, undo: ExitStack, nbytes: int, alignment: int = PAGE, *, low: bool = False) -> int:
        address = self._system.reserve(nbytes, alignment, low=low)
        undo.callback(self._system.munmap, address, nbytes)
        return address

    def attach(self, undo: ExitStack, device: RmDevice) -> int:
        """Give UVM a GPU and its page tables. Return the handle of that GPU's view of this address space."""
        client, uuid = self._client, {"uuid": device.uuid.bytes}
        flags = rm.NV_VASPACE_ALLOCATION_FLAGS_IS_EXTERNALLY_OWNED
        if self._options.page_faults:
            flags |= rm.NV_VASPACE_ALLOCATION_FLAGS_ENABLE_PAGE_FAULTING
        limits = VA_LIMITS if self._options.va_limits else {}
        parameters = client.layouts.NV_VASPACE_ALLOCATION_PARAMETERS(flags=flags, **limits)
        space = client.allocate(device.handle, rm.FERMI_VASPACE_A, parameters, "create an address space")
        undo.callback(client.free, device.handle, space)

        self.call(uvm.UVM_REGISTER_GPU, uvm.UVM_REGISTER_GPU_PARAMS(gpu_uuid=uuid, rmCtrlFd=-1), "give UVM a GPU")
        request = uvm.UVM_UNREGISTER_GPU_PARAMS(gpu_uuid=uuid)
        undo.callback(self.call, uvm.UVM_UNREGISTER_GPU, request, "take a GPU from UVM")

        request = uvm.UVM_REGISTER_GPU_VASPACE_PARAMS(
            gpuUuid=uuid, rmCtrlFd=client.fd, hClient=client.handle, hVaSpace=space
        )
        self.call(uvm.UVM_REGISTER_GPU_VASPACE, request, "give UVM an address space")
        request = uvm.UVM_UNREGISTER_GPU_VASPACE_PARAMS(gpuUuid=uuid)
        undo.callback(self.call, uvm.UVM_UNREGISTER_GPU_VASPACE, request, "take an address space from UVM")
        return space

    def allocate_vram(self, device: RmDevice, nbytes: int, *, low: bool = False) -> MemoryObject:
        """Memory that the CPU never sees, so the size of the BAR does not matter."""
        with ExitStack() as undo:
            page = HUGE_PAGE if self._options.pages == "huge" else PAGE
            handle = self._create(undo, device, nbytes, page, LOCATION="VIDMEM", PHYSICALITY="ALLOW_NONCONTIGUOUS")
            return self._publish(undo, [device], self.reserve(undo, nbytes, HUGE_PAGE, low=low), nbytes, handle)

    def allocate_visible(self, device: RmDevice, nbytes: int, *, host: bool) -> MemoryObject:
        """A few contiguous pages below 2^40 that the CPU can reach too, for a channel's own structures."""
        with ExitStack() as undo:
            place = {"LOCATION": "PCI", "COHERENCY": "CACHED"} if host else {"LOCATION": "VIDMEM"}
            handle = self._create(undo, device, nbytes, PAGE, PHYSICALITY="CONTIGUOUS", **place)
            address = self.reserve(undo, nbytes, low=True)
            card = None if host else device.card
            self._client.map_to_cpu(card, device.handle, handle, address, nbytes, "map a channel's memory")
            return self._publish(undo, [device], address, nbytes, handle)

    def register(self, devices: Sequence[RmDevice], address: int, nbytes: int) -> None:
        with ExitStack() as undo:
            owner = devices[0]
            handle = self._client.pin(owner.fd, owner.handle, address, nbytes)
            undo.callback(self._client.free, owner.handle, handle)
            self._publish(undo, devices, address, nbytes, handle)

    def map_peer(self, device: RmDevice, owner: RmDevice, address: int) -> bool:
        if (pair := frozenset((device, owner))) not in self._introduced:
            request = uvm.UVM_ENABLE_PEER_ACCESS_PARAMS(
                gpuUuidA={"uuid": device.uuid.bytes}, gpuUuidB={"uuid": owner.uuid.bytes}
            )
            # NVLink peers are enabled from the start and refuse this as unlinked ones do, so the mapping decides.
            with suppress(StatusError):
                self.call(uvm.UVM_ENABLE_PEER_ACCESS, request, "link two GPUs")
            self._introduced.add(pair)
        allocation = self._allocations[address]
        try:
            self._map([device], address, allocation.nbytes, allocation.handle)
        except StatusError as error:
            if error.status not in (rm.NV_ERR_INVALID_DEVICE, rm.NV_ERR_NOT_SUPPORTED):
                raise
            return False
        return True

    def free(self, address: int) -> None:
        self._allocations.pop(address).undo.close()

    def free_all(self) -> None:
        with ExitStack() as remaining:
            for address in self._allocations:
                remaining.callback(self.free, address)

    def _create(self, undo: ExitStack, device: RmDevice, nbytes: int, page: int, **attributes: str) -> int:
        in_vram = attributes["LOCATION"] == "VIDMEM"
        persistent = rm.NVOS32_ALLOC_FLAGS_PERSISTENT_VIDMEM if in_vram else 0  # or a suspend would discard it
        parameters = self._client.layouts.NV_MEMORY_ALLOCATION_PARAMS(
            owner=self._client.handle,
            type=rm.NVOS32_TYPE_IMAGE,
            flags=ALLOCATION_FLAGS | persistent,
            attr=rm.NVOS32_ATTR.encode(PAGE_SIZE="HUGE" if page == HUGE_PAGE else "4KB", **attributes),
            attr2=rm.NVOS32_ATTR2.encode(
                ZBC="PREFER_NO_ZBC",
                GPU_CACHEABLE="YES" if in_vram else "NO",
                P2P_GPU_CACHEABLE="NO",  # a peer's L2 would not learn of the owner's writes
                PAGE_SIZE_HUGE="2MB" if page == HUGE_PAGE else "DEFAULT",
            ),
            format=GENERIC_MEMORY,
            size=nbytes,
            alignment=page,
        )
        kind, where = (rm.NV01_MEMORY_LOCAL_USER, "VRAM") if in_vram else (rm.NV01_MEMORY_SYSTEM, "host memory")
        handle = self._client.allocate(device.handle, kind, parameters, f"allocate {nbytes:,} bytes of {where}")
        undo.callback(self._client.free, device.handle, handle)
        return handle

    def _publish(
        self, undo: ExitStack, devices: Sequence[RmDevice], address: int, nbytes: int, handle: int
    ) -> MemoryObject:
        """Map the memory on these GPUs, and keep all that `undo` holds until it is freed."""
        request = uvm.UVM_CREATE_EXTERNAL_RANGE_PARAMS(base=address, length=nbytes)
        self.call(uvm.UVM_CREATE_EXTERNAL_RANGE, request, f"reserve {nbytes:,} bytes of addresses")
        undo.callback(self._unmap, address, nbytes)
        self._map(devices, address, nbytes, handle)
        self._allocations[address] = MemoryObject(address, nbytes, handle, undo.pop_all())
        return self._allocations[address]

    def _map(self, devices: Sequence[RmDevice], address: int, nbytes: int, handle: int) -> None:
        request = self._client.layouts.UVM_MAP_EXTERNAL_ALLOCATION_PARAMS(
            base=address,
            length=nbytes,
            perGpuAttributes=[
                {"gpuUuid": {"uuid": device.uuid.bytes}, "gpuMappingType": uvm.UvmGpuMappingTypeReadWriteAtomic}
                for device in devices
            ],
            gpuAttributesCount=len(devices),
            rmCtrlFd=self._client.fd,
            hClient=self._client.handle,
            hMemory=handle,
        )
        self.call(uvm.UVM_MAP_EXTERNAL_ALLOCATION, request, f"map {nbytes:,} bytes on a GPU")

    def _unmap(self, address: int, nbytes: int) -> None:
        request = self._client.layouts.UVM_FREE_PARAMS(base=address)
        if "length" in request.struct.fields:
            request.length = nbytes
        self.call(uvm.UVM_FREE, request, "unmap memory from the GPUs")
