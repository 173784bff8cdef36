"""What the devices of one `hcq.open` share: drivers, rings, memory and links."""

import contextlib
import gc
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NoReturn, Protocol

from hcq.compiler.binary import KernelCode
from hcq.errors import DriverError, OutOfMemoryError, UsageError, WaitTimeoutError
from hcq.hal.backend import Driver, Engine, Gpu, RingSpec
from hcq.hal.system import System, align_up, linux
from hcq.native import core
from hcq.runtime import ring
from hcq.runtime.allocator import SEGMENT_BYTES, Allocation, Pool, Segment, SharedPool, exclusive
from hcq.runtime.borrowed import Borrowed
from hcq.runtime.links import LinkRings
from hcq.runtime.monitor import Monitor
from hcq.runtime.ring import Ring
from hcq.runtime.segments import Pinning, allocate_shareable, allocate_vram, free_vram
from hcq.runtime.workspace import Workspace

log = logging.getLogger("hcq")

MAX_GPUS = 32
MAX_RINGS = 128  # in one executable, as core.h has it
STAGING_BYTES = 32 << 20
_GRACE_SECONDS = 0.1

_device_ids = itertools.count()
_open: set["Runtime"] = set()


class Dependent(Protocol):
    """Something that outlives the devices it has been loaded on."""

    def _forget(self, device_id: int) -> None: ...


class Evictable(Protocol):
    """Something that holds memory which it can do without."""

    def _evict(self, pool: Pool) -> bool:
        """Let go of some of this pool's. False if there is none left."""


@dataclass(eq=False)
class Agent:
    """One GPU of a runtime."""

    index: int
    gpu: Gpu
    compute: Ring
    copy: Ring
    private: Ring  # hcq's own copies, which must not queue behind a user's wait
    link_rings: LinkRings
    domain: core.Domain
    vram: Pool
    shared: SharedPool  # VRAM that other processes may have too
    coherent: SharedPool  # the same, for flags that kernels poll
    staging: Pool
    links: int  # a bit for each GPU whose VRAM this one reaches
    device_id: int  # unique in the process
    uploads: core.Domain  # of the staging memory that comes from bins
    scratch: list[Allocation] = field(default_factory=list)
    scratch_bytes: int = 0

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.gpu.arch})"

    @cached_property
    def bit(self) -> int:
        return 1 << self.index

    def reaches(self, owner: "Agent") -> bool:
        return bool(self.links & owner.bit)


class Runtime:
    def __init__(self, system: System, drivers: Sequence[Driver], gpus: Sequence[Gpu], timeout: float | None) -> None:
        """Takes over the drivers, unless it raises."""
        self.system = system
        self.abandoned = False  # nothing of the user's refers to it any more
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self.caches: weakref.WeakSet[Evictable] = weakref.WeakSet()
        self.before_release: list[Callable[[], None]] = []
        self._workspaces: dict[tuple[Agent, bool], Workspace] = {}
        self._drivers = drivers
        self._everyone = (1 << len(gpus)) - 1
        self._fixed: list[Segment] = []
        self.pinning = pinning = Pinning(system, drivers, self._everyone)
        self.max_signal_value = min((gpu.max_signal_value for gpu in gpus), default=0)
        rings = [self._create_rings(index, gpu) for index, gpu in enumerate(gpus)]
        link_rings = [
            LinkRings(gpu, MAX_RINGS // len(gpus) - 2, len(gpus), partial(self._add_link_ring, index, gpu))
            for index, gpu in enumerate(gpus)
        ]
        self.rings = [each for three in rings for each in three]
        self.context = core.Context(tuple(self.rings), sum(each.capacity for each in link_rings))
        self.monitor = Monitor(system, self.context, self.rings, timeout, self._describe_address)
        self.host = Pool(system, self.context, None, pinning.pin, pinning.unregister)
        # Signals and commands, which no other library sees, can be in pages that the kernel never moves.
        self.own = self.host
        if pinning.has_own_pages:
            self.own = Pool(system, self.context, None, pinning.pin_own, pinning.unregister)
        self.shared = SharedPool(system, self.context, None, pinning.pin_shareable, pinning.unregister)
        self.borrowed = Borrowed(
            system, self.context, self.monitor, self.host, pinning.register, pinning.unregister, self._everyone
        )
        self.agents = [
            Agent(
                index,
                gpu,
                *rings[index],
                link_rings[index],
                domain=core.Domain(self.context),
                vram=Pool(
                    system,
                    self.context,
                    index,
                    partial(allocate_vram, gpu, index),
                    partial(free_vram, gpu),
                    None,
                    device_id,
                ),
                shared=SharedPool(
                    system, self.context, index, partial(allocate_shareable, gpu, index), partial(free_vram, gpu)
                ),
                coherent=SharedPool(
                    system,
                    self.context,
                    index,
                    partial(allocate_shareable, gpu, index, coherent=True),
                    partial(free_vram, gpu),
                ),
                staging=Pool(system, self.context, None, pinning.pin_own, pinning.unregister, STAGING_BYTES, device_id),
                links=1 << index,
                device_id=device_id,
                uploads=core.Domain(self.context),
            )
            for index, (gpu, device_id) in enumerate(zip(gpus, _device_ids, strict=False))
        ]
        for agent in self.agents:  # so that transfers work however little can be pinned later
            agent.staging.take(1, agent.domain, agent.device_id)
        self._pools: list[Pool | Borrowed] = [*dict.fromkeys((self.host, self.own)), self.shared, self.borrowed]
        self._pools += [
            pool for agent in self.agents for pool in (agent.vram, agent.shared, agent.coherent, agent.staging)
        ]
        if gpus:
            _open.add(self)

    def allocate(
        self,
        agent: Agent,
        nbytes: int,
        *,
        host: bool = False,
        own: bool = False,
        shareable: bool = False,
        coherent: bool = False,
        domain: core.Domain | None = None,
        bin_: core.Bin | None = None,
    ) -> Allocation:
        """VRAM is ordered with its device. Host memory has a domain of its own, unless one is given.

        Host memory that is hcq's `own` never becomes a user's buffer.
        """
        pool = (self.own if own else self.host) if host else agent.vram
        if shareable:
            pool = self.shared if host else agent.coherent if coherent else agent.shared
        domain = domain or (core.Domain(self.context) if host else agent.domain)
        collected = False
        while True:
            before = self._memory_state(pool)
            try:
                allocation = self._take(pool, nbytes, domain, agent, bin_)
                assert allocation is not None  # only staging has a limit
                return allocation
            except OutOfMemoryError as error:
                cause = str(error)
            if not collected:
                gc.collect()  # buffers may be caught in reference cycles
                collected = True
            elif not self._wait_for_retiring(pool, nbytes, before) and not self._shrink_a_cache(pool):
                _out_of_memory(agent, nbytes, pool, cause)

    def _shrink_a_cache(self, pool: Pool) -> bool:
        return any(cache._evict(pool) for cache in [*self._workspaces.values(), *self.caches])

    def _wait_for_retiring(self, pool: Pool, nbytes: int, before: object) -> bool:
        """False if what queued work still holds would not help, or will not come."""
        siblings = [each for each in self._pools if each.owner == pool.owner]
        if not any(each.is_retiring for each in siblings):
            return False
        if not pool.could_grow(nbytes, [each for each in siblings if isinstance(each, Pool)]):
            return False
        try:
            self._wait_for_memory(pool, before, "freed memory to become idle")
        except WaitTimeoutError:
            self.monitor.forget_stall()  # the user hears of memory, not of this
            return False
        return True

    def stage(self, agent: Agent, nbytes: int, *, wait: bool, bin_: core.Bin | None = None) -> Allocation | None:
        """A chunk of the staging pool. The caller releases it once its last copy is submitted."""
        while True:
            before = self._memory_state(agent.staging)
            chunk = self.try_allocate(
                agent.staging, agent, nbytes, agent.uploads if bin_ else core.Domain(self.context), bin_
            )
            if chunk or not wait:
                return chunk
            self._wait_for_memory(agent.staging, before, "room in the staging pool")

    def try_allocate(
        self, pool: Pool, agent: Agent, nbytes: int, domain: core.Domain, bin_: core.Bin | None = None
    ) -> Allocation | None:
        """For memory that is only wanted: a caller without it waits for what it already has."""
        try:
            return self._take(pool, nbytes, domain, agent, bin_)
        except OutOfMemoryError:
            return None

    def wait_for_progress(self, before: int, what: str) -> None:
        """Wait until some ring has moved on from the state `before`."""
        self.monitor.wait_for_room(lambda: self.context.pump()[0] != before, what)

    def _memory_state(self, pool: Pool) -> object:
        return self.context.pump()[0], pool.turnover

    def _wait_for_memory(self, pool: Pool, before: object, what: str) -> None:
        self.monitor.wait_for_room(lambda: self._memory_state(pool) != before, what)

    def map_for(self, allocation: Allocation, agent: Agent, what: str) -> None:
        """Make sure that `agent` can address the allocation, mapping a peer's memory on first use."""
        if allocation.reach & agent.bit:
            return
        assert allocation.owner is not None
        owner = self.agents[allocation.owner]
        if not agent.reaches(owner) or not self.map_peer(allocation, agent):
            refuse_unreachable(what, owner, agent)

    def map_for_graph(self, allocation: Allocation, gpus: int) -> None:
        """`gpus` has a bit for each that must reach it."""
        if gpus & ~allocation.reach:
            for agent in self.agents:
                if gpus & agent.bit:
                    self.map_for(allocation, agent, "a buffer of this graph")

    @exclusive
    def map_peer(self, allocation: Allocation, agent: Agent) -> bool:
        self.monitor.check()
        if (segment := allocation.segment) is None:
            raise UsageError("a buffer was freed while it was being used")
        assert allocation.owner is not None
        if not segment.reach & agent.bit and agent.gpu.map_peer(self.agents[allocation.owner].gpu, segment.address):
            segment.reach |= agent.bit
        allocation.reach = segment.reach
        return bool(segment.reach & agent.bit)

    def provide_scratch(self, agent: Agent, code: KernelCode, kernel: str) -> None:
        """Grow by replacing: queued work keeps the old block, and every later submission gets the new one."""
        nbytes = agent.gpu.scratch_bytes(code)
        if nbytes <= agent.scratch_bytes:
            return
        try:
            scratch = self.allocate(agent, max(nbytes, SEGMENT_BYTES))  # a whole segment is aligned as chips want
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{kernel} has a stack of {code.scratch:,} bytes for every thread that can be resident, so shrink its "
                f"local arrays: {error}"
            ) from None
        self._replace_scratch(agent, code, nbytes, scratch)

    @exclusive
    def _replace_scratch(self, agent: Agent, code: KernelCode, nbytes: int, scratch: Allocation) -> None:
        if nbytes > agent.scratch_bytes:  # another thread may have been first
            agent.scratch.append(scratch)  # both are held until the prologue has changed
            agent.gpu.use_scratch(scratch.address, code)
            agent.compute.encode_prologue()
            agent.scratch, agent.scratch_bytes = [scratch], nbytes

    @exclusive
    def allocate_for_launches(self, agent: Agent, nbytes: int) -> int:
        self.monitor.check()
        return agent.gpu.allocate_for_launches(nbytes)

    @exclusive
    def workspace(self, agent: Agent, *, host: bool) -> Workspace:
        """For graphs' temporaries: in the GPU's VRAM, or in host memory on its behalf."""
        if (agent, host) not in self._workspaces:
            pool = self.host if host else agent.vram
            workspace = Workspace(
                pool,
                partial(self.allocate, agent, host=host),
                lambda nbytes: self.try_allocate(
                    pool, agent, nbytes, core.Domain(self.context) if host else agent.domain
                ),
                self.map_for_graph,
            )
            self._workspaces = self._workspaces | {(agent, host): workspace}  # another thread may be in the old dict
        return self._workspaces[agent, host]

    @exclusive
    def memory_info(self, agent: Agent) -> tuple[int, int, int]:
        """Bytes of VRAM: free, in all, and held by hcq."""
        self.monitor.check()
        self.workspace(agent, host=False).trim()
        agent.vram.reclaim()
        agent.shared.reclaim()
        agent.coherent.reclaim()
        return *agent.gpu.memory_info(), agent.vram.nbytes + agent.shared.nbytes + agent.coherent.nbytes

    def find(self, address: int) -> Allocation | None:
        """The live allocation that holds this address."""
        pools: list[Pool | Borrowed] = [self.host, self.own, self.shared, self.borrowed]
        pools += [pool for agent in self.agents for pool in (agent.vram, agent.shared)]
        for pool in pools:
            for allocation in pool.allocations(near=address):
                if allocation.address <= address < allocation.address + allocation.nbytes:
                    return allocation
        return None

    def synchronize(self, timeout: float | None = None) -> None:
        self.finish(self.monitor.all_tickets(), "all queued work", timeout)

    def finish(self, tickets: list[tuple[int, int]], what: str, timeout: float | None) -> None:
        """Wait for this work, and take back the dropped memory that it held."""
        for workspace in self._workspaces.values() if self.context.usable else ():
            workspace.trim()
        retiring = [pool for pool in self._pools if pool.is_retiring]  # now, while the GPUs are busy anyway
        self.monitor.wait_for_tickets(tickets, what, timeout)
        for pool in retiring:
            if self.context.usable:
                pool.reclaim()

    def close(self, *, wait: bool) -> None:
        """Release everything. With `wait`, first finish queued work, unless its failure has been reported."""
        try:
            if wait and self.context.usable and not self.monitor.has_reported:
                self._finish_work()
            for callback in list(self.before_release):
                callback()
            for console in list(self.monitor.consoles.values()) if self.context.usable else ():
                console.forward()
        finally:
            if self in _open:
                self.monitor.refuse(UsageError("these devices have been closed"))
                self.monitor.wait_for_other_threads()
                self._release()

    def _finish_work(self) -> None:
        if not self.monitor.is_stalled:
            self.synchronize()
            return
        try:
            self.synchronize(_GRACE_SECONDS)
        except WaitTimeoutError:  # the user has heard of this one
            log.info("closing drops the work that had timed out")

    @exclusive
    def _release(self) -> None:
        """Every step can be repeated, so that a close cut short by Ctrl-C can be."""
        self.context.mapped = False
        with contextlib.ExitStack() as stack:
            stack.callback(self._fixed.clear)
            stack.callback(self.monitor.consoles.clear)
            stack.callback(self.monitor.after_waits.clear)
            stack.callback(self.monitor.alarms.clear)
            for pool in self._pools:
                stack.callback(pool.forget)
            for driver in self._drivers:
                stack.callback(driver.close)
        for dependent, agent in itertools.product(list(self.dependents), self.agents):
            dependent._forget(agent.device_id)
        _open.discard(self)

    @exclusive
    def _take(
        self, pool: Pool, nbytes: int, domain: core.Domain, agent: Agent, bin_: core.Bin | None
    ) -> Allocation | None:
        self.monitor.check()
        try:
            return pool.take(nbytes, domain, agent.device_id, bin_)
        except OutOfMemoryError:
            if not sum(each.reclaim(0) for each in self._pools if each.owner == pool.owner):
                raise
        return pool.take(nbytes, domain, agent.device_id, bin_)

    def _create_rings(self, index: int, gpu: Gpu) -> tuple[Ring, Ring, Ring]:
        """The private ring is mostly idle, so it shares the engine for downloads, and leaves the copy ring its own."""
        sizes, create, second = ring.SIZES, partial(self._create_ring, index, gpu), gpu.link_engines.get(None)
        compute = create("compute", gpu.create_ring("compute", sizes.compute), sizes.compute_arena, "compute")
        spec = gpu.create_ring("copy", sizes.private) if second is None else gpu.create_link_ring(second, sizes.private)
        private = create("copy", spec, sizes.private, "private copy")
        return compute, create("copy", gpu.create_ring("copy", sizes.copy), sizes.copy_arena, "copy"), private

    def _add_link_ring(self, index: int, gpu: Gpu, engine: int, role: str) -> Ring:
        self.monitor.check()
        nbytes = ring.SIZES.link
        added = self._create_ring(index, gpu, "copy", gpu.create_link_ring(engine, nbytes), nbytes, role)
        if not self.context.add(added):
            raise DriverError("its place is taken by one whose creation was interrupted")
        self.rings.append(added)
        return added

    def _create_ring(self, index: int, gpu: Gpu, engine: Engine, spec: RingSpec, arena_bytes: int, role: str) -> Ring:
        used = ring.HEADER_BYTES + arena_bytes
        self._fixed.append(segment := self.pinning.pin_own(align_up(used, self.system.page_size)))
        return Ring(self.system, gpu, index, engine, spec, range(segment.address, segment.address + used), role)

    def _describe_address(self, address: int) -> str:
        def distance(allocation: Allocation) -> int:
            return max(allocation.address - address, address - allocation.address - allocation.nbytes + 1, 0)

        nearest = min((each for pool in self._pools for each in pool.allocations()), key=distance, default=None)
        if nearest is None:
            return f"{address:#x} is in no buffer"
        place = "in host memory" if nearest.owner is None else f"on {self.agents[nearest.owner]}"
        buffer = f"buffer of {nearest.nbytes:,} bytes at {nearest.address:#x} {place}"
        if address < nearest.address:
            return f"{address:#x} is {nearest.address - address:,} bytes before the nearest {buffer}"
        if distance(nearest):
            return f"{address:#x} is {distance(nearest) - 1:,} bytes past the end of the nearest {buffer}"
        return f"{address:#x} is {address - nearest.address:,} bytes into the {buffer}"


def without_gpus() -> Runtime:
    """For executables that only compute numbers."""
    return Runtime(linux(), [], [], None)


def refuse_unreachable(what: str, owner: Agent, agent: Agent) -> NoReturn:
    raise UsageError(
        f"{what} is on {owner}, which {agent} cannot reach; move it with hcq.copy, or allocate it with host=True"
    )


def _out_of_memory(agent: Agent, nbytes: int, pool: Pool, cause: str) -> NoReturn:
    place = "of pinned host memory" if pool.owner is None else f"on {agent}"
    raise OutOfMemoryError(
        f"cannot allocate {nbytes:,} bytes {place}, where hcq holds {pool.nbytes:,} ({cause}); free buffers or graphs"
    ) from None


def close_abandoned() -> None:
    """A finalizer only flags a runtime, since it may run in the middle of anything."""
    for runtime in list(_open):
        if runtime.abandoned:
            runtime.close(wait=False)


def _disown_after_fork() -> None:
    for runtime in _open:
        runtime.context.mapped = False
        runtime.monitor.refuse(UsageError("these devices were opened before a fork; call hcq.open in this process"))
    _open.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
