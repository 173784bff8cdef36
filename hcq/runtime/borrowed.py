"""Host memory of other libraries, registered with the drivers for as long as buffers or queued work need it.

Graphs take two allocations to be different bytes, so the live ones never overlap. Drivers register whole pages, each
only once, so neighbours share the pages at their ends.
"""

import bisect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TypeVar, cast

from hcq.errors import DriverError, OutOfMemoryError, UsageError
from hcq.hal.system import System, align_up
from hcq.native import core
from hcq.native.core import Block
from hcq.runtime.allocator import Allocation, Pool, Segment, exclusive, usable_bytes
from hcq.runtime.monitor import Monitor

_T = TypeVar("_T")
_ADDRESS_LIMIT = 1 << 47  # of an AMD process's GPU addresses
_address_of: Callable[[Segment], int] = attrgetter("address")


class _Lent(Segment):
    """Keeps the memory's owner alive."""

    def __init__(self, address: int, nbytes: int, reach: int, keeper: object) -> None:
        super().__init__(address, nbytes, reach)
        self.keeper = keeper
        self.blocks: dict[int, Block] = {}

    def nearest_buffer(self, address: int) -> range:
        """A dropped loan may overlap a later one."""
        loans = [usable_bytes(block) for block in list(self.blocks.values()) if block.address <= address]
        return max(loans, key=attrgetter("stop"), default=range(0))


class Borrowed:
    """Stands among the runtime's pools. The `blocks` of a registered segment are the loans that reach into it."""

    owner = None

    def __init__(
        self,
        system: System,
        context: core.Context,
        monitor: Monitor,
        host: Pool,
        register: Callable[[int, int], None],
        unregister: Callable[[Segment], None],
        everyone: int,
    ) -> None:
        """`everyone` has a bit for each GPU."""
        self.exported: weakref.WeakKeyDictionary[Allocation, object] = weakref.WeakKeyDictionary()  # to their holders
        self._system = system
        self._context = context
        self._monitor = monitor
        self._host = host
        self._register_pages = register
        self._unregister_pages = unregister
        self._everyone = everyone
        self._registered: list[_Lent] = []  # disjoint, and sorted
        self._holders: weakref.WeakKeyDictionary[Allocation, object] = weakref.WeakKeyDictionary()
        self._dropped: deque[Block] = deque()
        self._retiring: list[Block] = []

    def take(self, address: int, nbytes: int, keeper: object, holder: _T, device_id: int) -> tuple[Allocation, _T]:
        """An allocation over these bytes, which `keeper` keeps alive, and the holder that first asked for it."""
        if address + nbytes > _ADDRESS_LIMIT:
            raise UsageError(f"GPUs cannot reach this tensor at {address:#x}, above 2^47; use device.array()")
        while isinstance(found := self._try_take(address, nbytes, keeper, holder, device_id), core.Domain):
            self._monitor.wait_for_domain(found, "the work on an earlier buffer over this tensor")
        return cast(tuple[Allocation, _T], found)

    @property
    def is_retiring(self) -> bool:
        return bool(self._dropped or self._retiring)

    @exclusive
    def reclaim(self, cached_bytes: int = 0) -> bool:
        """Give back the loans that no GPU can touch any more. Tells whether there were any."""
        while self._dropped:
            self._retiring.append(self._dropped.popleft())
        blocks, self._retiring = self._retiring, []
        for block in blocks:
            if block.blocker() is None:
                self._release(block)
            else:
                self._retiring.append(block)
        return len(self._retiring) < len(blocks)

    def allocations(self, near: int | None = None) -> Iterator[Allocation]:
        start, stop = (0, _ADDRESS_LIMIT) if near is None else (near, near + 1)
        for block in self._blocks(start, stop):
            if (allocation := block.allocation) and not allocation.freed:
                yield allocation

    def forget(self) -> None:
        """The drivers have released everything."""
        for segment in self._registered:
            self._system.name_heap(segment.address, segment.nbytes, None)
        for table in (self._registered, self._dropped, self._retiring):
            table.clear()

    @exclusive
    def _try_take(
        self, start: int, nbytes: int, keeper: object, holder: object, device_id: int
    ) -> tuple[Allocation, object] | core.Domain:
        """Returns a domain if its work must end first."""
        self._monitor.check()
        self.reclaim()
        stop = start + nbytes
        if known := self._find(start, stop):
            return known
        # Work may still be queued on a dropped buffer over these bytes. Taking over its domain keeps the order.
        busy = [*dict.fromkeys(block.domain for block in self._blocks(start, stop) if block.domain.pending())]
        if len(busy) > 1:
            return busy[0]
        lent = _Lent(start, nbytes, self._everyone, keeper)
        domain = busy[0] if busy else core.Domain(self._context)
        block = Block(lent, start, nbytes, domain)
        allocation = Allocation(block, nbytes, None, device_id, self._dropped.append)
        self._register(block, lent)
        self._holders[allocation] = holder
        return allocation, holder

    def _find(self, start: int, stop: int) -> tuple[Allocation, object] | None:
        """The live allocation that holds these bytes, with its holder."""
        own = [each for each in self.exported if each.address < stop and start < each.address + each.nbytes]
        if any(each.freed and each not in self._holders for each in own):
            raise UsageError("this tensor shares a host buffer that has been freed; use device.array()")
        for allocation in (*own, *(block.allocation for block in self._blocks(start, stop))):
            if allocation is None or allocation.freed:
                continue
            if not allocation.address <= start < stop <= allocation.address + allocation.nbytes:
                raise UsageError(
                    f"this tensor overlaps a live buffer of {allocation.nbytes:,} bytes without lying inside it; "
                    "free that one, or call from_dlpack on the whole tensor first"
                )
            return allocation, self._holders.get(allocation) or self.exported[allocation]
        return None

    def _register(self, block: Block, lent: _Lent) -> None:
        """The first and the last page are segments of their own, since a neighbour may need them for longer."""
        page = self._system.page_size
        first, end = block.address - block.address % page, align_up(block.address + block.nbytes, page)
        cuts = {first, first + page, end - page, end}
        for segment in self._segments(first, end):
            segment.blocks[id(block)] = block
            cuts |= {max(segment.address, first), min(segment.address + segment.nbytes, end)}
        try:
            for start, stop in itertools.pairwise(sorted(cuts)):
                if not self._segments(start, stop):
                    self._pin(start, stop - start)
                    # Registered pages must stay mapped, also where only some of them are still in use.
                    segment = _Lent(start, stop - start, lent.reach, lent.keeper if stop - start > page else None)
                    segment.blocks[id(block)] = block
                    bisect.insort(self._registered, segment, key=_address_of)
                    self._system.name_heap(start, stop - start, segment.nearest_buffer)
        except BaseException as error:
            self._release(block)
            if isinstance(error, DriverError):
                raise DriverError(
                    f"cannot pin this tensor's memory ({error}); it may be mapped from a file, or share a page with "
                    "a buffer of another hcq.open(); use device.array()"
                ) from error
            raise

    def _pin(self, address: int, nbytes: int) -> None:
        try:
            self._register_pages(address, nbytes)
        except OutOfMemoryError:
            if not self._host.reclaim(0):
                raise
            self._register_pages(address, nbytes)

    def _release(self, block: Block) -> None:
        for segment in self._segments(block.address, block.address + block.nbytes):
            segment.blocks.pop(id(block), None)
            if not segment.blocks:
                self._system.name_heap(segment.address, segment.nbytes, None)
                self._registered.remove(segment)
                self._unregister_pages(segment)

    def _segments(self, start: int, stop: int) -> list[_Lent]:
        low = bisect.bisect_right(self._registered, start, key=lambda each: each.address + each.nbytes)
        return self._registered[low : bisect.bisect_left(self._registered, stop, key=_address_of)]

    def _blocks(self, start: int, stop: int) -> list[Block]:
        """The loans of any of these bytes."""
        near = {key: block for segment in self._segments(start, stop) for key, block in segment.blocks.items()}
        return [block for block in near.values() if block.address < stop and start < block.address + block.nbytes]
