"""/dev/nvidia-uvm, as far as it maps what the resource manager allocated. Managed memory is left out."""

from __future__ import annotations

import errno
from bisect import bisect_right, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, TypeVar

from hcq.encoding.structs import Record
from hcq.hal.system import PAGE, align_up
from hcq.mock.address_space import AddressSpace
from hcq.mock.errors import RuleError, refusal
from hcq.mock.nv.cards import Card, KernelModule
from hcq.mock.nv.channels import Channel, ChannelGroup
from hcq.mock.nv.resources import Allocation, Resource, StatusError, VaSpace, VideoMemory, require
from hcq.mock.system import File
from hcq.nv.abi import rm, uvm

R = TypeVar("R", bound=Resource)

CONTEXT_BYTES = 32 << 20  # about what a graphics context's buffers take
CONTEXT_ALIGNMENT = 2 << 20
_by_start = attrgetter("start")


class Piece(NamedTuple):
    start: int
    end: int
    allocation: Allocation
    offset: int
    writable: bool


@dataclass(eq=False)
class Range:
    """Addresses that are taken: by a channel group's context, or for external allocations."""

    start: int
    end: int
    group: ChannelGroup | None = None
    pieces: dict[Card, list[Piece]] = field(default_factory=dict)


def _check_range(base: int, length: int, page: int = PAGE) -> None:
    require(base and length and (base | length) % page == 0 and base + length < 1 << 64, rm.NV_ERR_INVALID_ADDRESS)


class UnifiedSpace:
    """The process's addresses, as all its GPUs share them."""

    def __init__(self, module: KernelModule, flags: int) -> None:
        self.module = module
        self.flags = flags
        self.needs_mm = not flags & uvm.UVM_INIT_FLAGS_MULTI_PROCESS_SHARING_MODE
        self.mm_state = "uninitialized"
        self.references = 1
        self._cards: list[Card] = []
        self._spaces: dict[Card, AddressSpace] = {}
        self._peers: set[frozenset[Card]] = set()
        self._channels: dict[tuple[int, int], Channel] = {}
        self._ranges: list[Range] = []

    def release(self) -> None:
        self.references -= 1
        if not self.references:
            for card in list(self._cards):
                self._drop_gpu(card)

    def stop_channels(self) -> None:
        for channel in self._channels.values():
            channel.fifo.set_enabled(False)

    def register_gpu(self, params: Record) -> None:
        cards = [card for card in self.module.cards if card.uuid == params.gpu_uuid.uuid]
        require(cards, rm.NV_ERR_GPU_UUID_NOT_FOUND)
        card = cards[0]
        require(card not in self._cards, rm.NV_ERR_INVALID_DEVICE)
        require(card.open_files, rm.NV_ERR_INSUFFICIENT_PERMISSIONS)
        if self.module.system.unready_fabric_attempts:
            self.module.system.unready_fabric_attempts -= 1
            raise StatusError(rm.NV_ERR_NVLINK_FABRIC_NOT_READY)
        self._peers |= {frozenset((card, other)) for other in self._cards if card.has_nvlink_to(other.gpu)}
        self._cards.append(card)
        params.numaEnabled, params.numaNodeId = 0, -1

    def unregister_gpu(self, params: Record) -> None:
        self._drop_gpu(self._card(params.gpu_uuid))

    def register_gpu_vaspace(self, params: Record) -> None:
        card = self._card(params.gpuUuid)
        require(self.mm_state == "alive" or not self.needs_mm, rm.NV_ERR_PAGE_TABLE_NOT_AVAIL)
        va_space = self._resource(params.hClient, params.hVaSpace, VaSpace)
        require(va_space.card is card, rm.NV_ERR_OTHER_DEVICE_FOUND)
        require(va_space.externally_owned, rm.NV_ERR_INVALID_FLAGS)
        require(card not in self._spaces, rm.NV_ERR_INVALID_DEVICE)
        self._spaces[card] = va_space.space
        va_space.has_page_directory = True

    def unregister_gpu_vaspace(self, params: Record) -> None:
        self._drop_space(self._card(params.gpuUuid, with_space=True))

    def register_channel(self, params: Record) -> None:
        card = self._card(params.gpuUuid, with_space=True)
        channel = self._resource(params.hClient, params.hChannel, Channel)
        require(channel.card is card, rm.NV_ERR_OTHER_DEVICE_FOUND)
        require(channel.fifo.space is self._spaces[card], rm.NV_ERR_INVALID_CHANNEL)
        require(self.mm_state != "released", rm.NV_ERR_INVALID_STATE)
        require((params.hClient, params.hChannel) not in self._channels, rm.NV_ERR_INVALID_CHANNEL)
        if channel.group.hardware.graphics:
            require(channel.group.hardware.has_compute_context, rm.NV_ERR_INVALID_OBJECT)
            _check_range(params.base, params.length, self.module.system.page_size)
            require(params.base + params.length <= 1 << card.chip.host_address_bits, rm.NV_ERR_OUT_OF_RANGE)
            if not any(taken.group is channel.group for taken in self._ranges):
                self._place_context(channel.group, params.base, params.base + params.length)
        channel.bound = True
        self._channels[params.hClient, params.hChannel] = channel

    def unregister_channel(self, params: Record) -> None:
        require((params.hClient, params.hChannel) in self._channels, rm.NV_ERR_INVALID_CHANNEL)
        self._drop_channel((params.hClient, params.hChannel))

    def enable_peer_access(self, params: Record) -> None:
        pair = frozenset((self._card(params.gpuUuidA), self._card(params.gpuUuidB)))
        require(len(pair) == 2 and pair not in self._peers, rm.NV_ERR_INVALID_DEVICE)
        require(self.module.system.options.p2p != "off", rm.NV_ERR_NOT_SUPPORTED)
        self._peers.add(pair)

    def disable_peer_access(self, params: Record) -> None:
        first, second = self._card(params.gpuUuidA), self._card(params.gpuUuidB)
        pair = frozenset((first, second))
        require(pair in self._peers and not first.has_nvlink_to(second.gpu), rm.NV_ERR_INVALID_DEVICE)
        self._drop_peers(pair)

    def create_external_range(self, params: Record) -> None:
        _check_range(params.base, params.length)
        require(not self._last_overlap(params.base, params.base + params.length), rm.NV_ERR_UVM_ADDRESS_IN_USE)
        insort(self._ranges, Range(params.base, params.base + params.length), key=_by_start)

    def map_external_allocation(self, params: Record) -> None:
        start, end = params.base, params.base + params.length
        _check_range(start, params.length)
        require(0 < params.gpuAttributesCount <= len(params.perGpuAttributes), rm.NV_ERR_INVALID_ARGUMENT)
        taken = self._external_range(start, end)
        pieces = {}
        for index in range(params.gpuAttributesCount):
            attributes = params.perGpuAttributes[index]
            require(attributes.gpuMappingType < uvm.UvmGpuMappingTypeCount, rm.NV_ERR_INVALID_ARGUMENT)
            card = self._card(attributes.gpuUuid, with_space=True)
            # The upper half of the addresses is the sign extension of the top bit.
            require(end <= 1 << card.chip.address_bits - 1, rm.NV_ERR_OUT_OF_RANGE)
            allocation = self._resource(params.hClient, params.hMemory, Allocation)
            require(allocation.card in self._cards, rm.NV_ERR_INVALID_DEVICE)
            if isinstance(allocation, VideoMemory) and allocation.card is not card:
                require(frozenset((card, allocation.card)) in self._peers, rm.NV_ERR_INVALID_DEVICE)
            require(params.offset % PAGE == 0, rm.NV_ERR_INVALID_ADDRESS)
            require(params.offset + params.length <= allocation.memory.nbytes, rm.NV_ERR_INVALID_OFFSET)
            writable = allocation.writable and attributes.gpuMappingType != uvm.UvmGpuMappingTypeReadOnly
            pieces[card] = Piece(start, end, allocation, params.offset, writable)
        for card, piece in pieces.items():
            self._unmap(taken, card, start, end)
            self._map(taken, card, piece)

    def unmap_external(self, params: Record) -> None:
        _check_range(params.base, params.length)
        start, end = params.base, params.base + params.length
        self._unmap(self._external_range(start, end), self._card(params.gpuUuid), start, end)

    def free(self, params: Record) -> None:
        taken = self._external_range(params.base, params.base + 1)
        length = params.length if "length" in params.struct.fields else taken.end - taken.start
        require((taken.start, taken.end) == (params.base, params.base + length), rm.NV_ERR_INVALID_ADDRESS)
        for card in taken.pieces:
            self._unmap(taken, card, taken.start, taken.end)
        self._ranges.remove(taken)

    def _card(self, uuid: Record, *, with_space: bool = False) -> Card:
        cards = [card for card in (self._spaces if with_space else self._cards) if card.uuid == uuid.uuid]
        require(cards, rm.NV_ERR_INVALID_DEVICE)
        return cards[0]

    def _resource(self, client: int, handle: int, kind: type[R]) -> R:
        require(client in self.module.clients, rm.NV_ERR_INVALID_CLIENT)
        return self.module.clients[client].find(handle, kind)

    def _last_overlap(self, start: int, end: int) -> Range | None:
        index = bisect_right(self._ranges, end - 1, key=_by_start)
        return self._ranges[index - 1] if index and self._ranges[index - 1].end > start else None

    def _external_range(self, start: int, end: int) -> Range:
        taken = self._last_overlap(start, start + 1)
        if taken is None or taken.group or taken.end < end:
            raise StatusError(rm.NV_ERR_INVALID_ADDRESS)
        return taken

    def _place_context(self, group: ChannelGroup, start: int, end: int) -> None:
        start = align_up(start, CONTEXT_ALIGNMENT)
        while taken := self._last_overlap(start, start + CONTEXT_BYTES):
            start = align_up(taken.end, CONTEXT_ALIGNMENT)
        require(start + CONTEXT_BYTES <= end, rm.NV_ERR_INVALID_ADDRESS)
        insort(self._ranges, Range(start, start + CONTEXT_BYTES, group), key=_by_start)

    def _map(self, taken: Range, card: Card, piece: Piece) -> None:
        piece.allocation.retain()
        taken.pieces.setdefault(card, []).append(piece)
        memory, nbytes = piece.allocation.memory, piece.end - piece.start
        self._spaces[card].map(piece.start, nbytes, memory, piece.offset, writable=piece.writable)

    def _unmap(self, taken: Range, card: Card, start: int, end: int) -> None:
        """What a mapping has outside the range stays."""
        for piece in [piece for piece in taken.pieces.get(card, ()) if piece.start < end and start < piece.end]:
            taken.pieces[card].remove(piece)
            self._spaces[card].unmap(piece.start, piece.end - piece.start)
            if piece.start < start:
                self._map(taken, card, piece._replace(end=start))
            if end < piece.end:
                self._map(taken, card, piece._replace(start=end, offset=piece.offset + end - piece.start))
            piece.allocation.release()

    def _unmap_where(self, doomed: Callable[[Card, Allocation], bool]) -> None:
        for taken in self._ranges:
            for card, pieces in taken.pieces.items():
                for piece in [piece for piece in pieces if doomed(card, piece.allocation)]:
                    self._unmap(taken, card, piece.start, piece.end)

    def _drop_channel(self, key: tuple[int, int]) -> None:
        channel = self._channels.pop(key)
        channel.bound = False
        channel.fifo.set_enabled(False)
        if not any(other.group is channel.group for other in self._channels.values()):
            self._ranges = [taken for taken in self._ranges if taken.group is not channel.group]

    def _drop_space(self, card: Card) -> None:
        for key in [key for key, channel in self._channels.items() if channel.card is card]:
            self._drop_channel(key)
        self._unmap_where(lambda mapper, _: mapper is card)
        del self._spaces[card]

    def _drop_peers(self, pair: frozenset[Card]) -> None:
        self._peers.remove(pair)
        self._unmap_where(lambda mapper, mapped: isinstance(mapped, VideoMemory) and {mapper, mapped.card} == pair)

    def _drop_gpu(self, card: Card) -> None:
        if card in self._spaces:
            self._drop_space(card)
        for pair in [pair for pair in self._peers if card in pair]:
            self._drop_peers(pair)
        self._cards.remove(card)


CALLS = {
    getattr(uvm, name): name
    for name in vars(uvm)
    if name.startswith("UVM_") and not name.endswith("_PARAMS") and "_FLAGS_" not in name
}


class UvmFile(File):
    """It becomes either an address space, or the hold that keeps another file's address space running."""

    def __init__(self, module: KernelModule) -> None:
        self._module = module
        self._space: UnifiedSpace | None = None
        self._held: UnifiedSpace | None = None

    def ioctl(self, request: int, argument: bytearray) -> None:
        if request == uvm.UVM_DEINITIALIZE:
            return
        if request not in CALLS:
            raise refusal(errno.ENOSYS)
        name = CALLS[request]
        struct = getattr(self._module.branch, f"{name}_PARAMS", None) or getattr(uvm, f"{name}_PARAMS")
        if len(argument) < struct.size:
            raise RuleError(
                f"{name} reads and writes {struct.size} bytes in driver {self._module.version}, "
                f"but its argument has only {len(argument)}"
            )
        params = struct.view(argument)
        try:
            if request == uvm.UVM_INITIALIZE:
                self._initialize(params.flags)
            elif request == uvm.UVM_MM_INITIALIZE:
                self._hold(self._module.system.files.get(params.uvmFd))
            else:
                require(self._space, rm.NV_ERR_ILLEGAL_ACTION)
                getattr(self._space, name.removeprefix("UVM_").lower())(params)
        except StatusError as error:
            params.rmStatus = error.status
        else:
            params.rmStatus = rm.NV_OK
        self._module.tick()

    def close(self) -> None:
        if self._held:
            self._held.mm_state = "released"
            self._held.stop_channels()
        if space := self._held or self._space:
            space.release()

    def _initialize(self, flags: int) -> None:
        require(not self._held and not flags & ~uvm.UVM_INIT_FLAGS_MASK, rm.NV_ERR_INVALID_ARGUMENT)
        self._space = self._space or UnifiedSpace(self._module, flags)
        require(self._space.flags == flags, rm.NV_ERR_INVALID_ARGUMENT)

    def _hold(self, file: File | None) -> None:
        if not isinstance(file, UvmFile) or (space := file._space) is None:
            raise StatusError(rm.NV_ERR_INVALID_ARGUMENT)
        require(space.needs_mm, rm.NV_WARN_NOTHING_TO_DO)
        require(not (self._space or self._held), rm.NV_ERR_IN_USE)
        require(space.mm_state != "alive", rm.NV_ERR_INVALID_STATE)
        require(space.mm_state != "released", rm.NV_ERR_PAGE_TABLE_NOT_AVAIL)
        space.mm_state = "alive"
        space.references += 1
        self._held = space
