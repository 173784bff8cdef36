"""KFD's events: how a GPU wakes the host, and how the host learns of a fault."""

import errno
import itertools
from dataclasses import dataclass, field

from hcq.amd.abi import kfd
from hcq.encoding.structs import Record
from hcq.mock.amd.pointers import client_memory
from hcq.mock.errors import refusal
from hcq.mock.memory import QUADS, Memory, repeat
from hcq.mock.scheduler import Scheduler

PAGE_BYTES = 8 * kfd.KFD_SIGNAL_EVENT_LIMIT
UNSIGNALLED = 2**64 - 1
FIRST_OTHER_ID = 0x40000000
WAIT_FOR_EVER = 0xFFFFFFFF
HAVE_SLOTS = (kfd.KFD_IOC_EVENT_SIGNAL, kfd.KFD_IOC_EVENT_DEBUG_EVENT)


@dataclass(eq=False)
class Event:
    kind: int
    auto_reset: bool
    signalled: bool = False
    age: int = 1
    data: bytes = b""
    waiters: list["Waiter"] = field(default_factory=list)
    destroyed: bool = False

    def set(self) -> None:
        self.signalled = not (self.auto_reset and self.waiters)
        self.age += 1
        for waiter in self.waiters:
            waiter.activated = True


@dataclass(eq=False)
class Waiter:
    event: Event
    record: Record
    activated: bool


class Events:
    def __init__(self, scheduler: Scheduler) -> None:
        self.page: Memory | None = None
        self._scheduler = scheduler
        self._events: dict[int, Event] = {}

    def use_page(self, page: Memory) -> None:
        if self.page or page.nbytes < PAGE_BYTES:
            raise refusal(errno.EINVAL)
        repeat(page.host, PAGE_BYTES, b"\xff")
        self.page = page

    def create(self, kind: int, auto_reset: bool) -> int:
        candidates = itertools.count(1 if kind in HAVE_SLOTS else FIRST_OTHER_ID)
        event_id = next(candidate for candidate in candidates if candidate not in self._events)
        if kind in HAVE_SLOTS:
            assert self.page
            if event_id >= kfd.KFD_SIGNAL_EVENT_LIMIT:
                raise refusal(errno.ENOSPC)
            QUADS[self.page.host // 8 + event_id] = UNSIGNALLED
        self._events[event_id] = Event(kind, auto_reset)
        return event_id

    def destroy(self, event_id: int) -> None:
        self._find(event_id).destroyed = True
        del self._events[event_id]

    def signal_event(self, event_id: int) -> Event:
        """An event that the host may set and reset."""
        if self._find(event_id).kind != kfd.KFD_IOC_EVENT_SIGNAL:
            raise refusal(errno.EINVAL)
        return self._events[event_id]

    def interrupt(self, context: int) -> None:
        """Set the event that `context` names if its slot was written, or else every event whose slot was."""
        if not self.page:
            return
        slots, limit = self.page.host // 8, kfd.KFD_SIGNAL_EVENT_LIMIT
        named = context < limit and context in self._events and QUADS[slots + context] != UNSIGNALLED
        for event_id in (context,) if named else self._events:
            if event_id < limit and QUADS[slots + event_id] != UNSIGNALLED:
                QUADS[slots + event_id] = UNSIGNALLED
                self._events[event_id].set()

    def report_memory_fault(self, data: Record) -> None:
        for event in self._events.values():
            if event.kind == kfd.KFD_IOC_EVENT_MEMORY:
                event.data = bytes(data.raw)
                event.set()

    def wait(self, arguments: Record) -> None:
        """The machine's lock is not held, so that other threads get on while this one sleeps."""
        size = kfd.kfd_event_data.size
        memory = client_memory(arguments.events_ptr, size * arguments.num_events)
        records = [kfd.kfd_event_data.view(memory, offset) for offset in range(0, len(memory), size)]
        enough, timeout = all if arguments.wait_for_all else any, arguments.timeout
        waiters: list[Waiter] = []

        def over() -> bool:
            return enough(waiter.activated for waiter in waiters) or any(waiter.event.destroyed for waiter in waiters)

        try:
            self._scheduler.atomically(self._enlist, records, waiters, timeout != 0)
            if timeout:
                self._scheduler.sleep(over, float("inf") if timeout == WAIT_FOR_EVER else timeout / 1000)
        finally:
            if timeout:
                self._scheduler.atomically(self._dismiss, waiters)
        if any(waiter.event.destroyed for waiter in waiters):
            arguments.wait_result = kfd.KFD_IOC_WAIT_RESULT_FAIL
            raise refusal(errno.EIO)
        if not over():
            arguments.wait_result = kfd.KFD_IOC_WAIT_RESULT_TIMEOUT
            return
        arguments.wait_result = kfd.KFD_IOC_WAIT_RESULT_COMPLETE
        for waiter in waiters:
            if waiter.activated and _wants_age(waiter):
                waiter.record.signal_event_data.last_event_age = waiter.event.age
            elif waiter.activated:
                waiter.record.raw[: len(waiter.event.data)] = waiter.event.data

    def _enlist(self, records: list[Record], waiters: list[Waiter], sleeps: bool) -> None:
        self._scheduler.on_call()
        for record in records:
            event = self._find(record.event_id)
            waiter = Waiter(event, record, event.signalled)
            event.signalled &= not event.auto_reset
            if _wants_age(waiter) and record.signal_event_data.last_event_age != event.age:
                waiter.activated = True
            waiters.append(waiter)
            if sleeps and not waiter.activated:
                event.waiters.append(waiter)

    def _dismiss(self, waiters: list[Waiter]) -> None:
        for waiter in waiters:
            if waiter in waiter.event.waiters:
                waiter.event.waiters.remove(waiter)

    def _find(self, event_id: int) -> Event:
        if event_id not in self._events:
            raise refusal(errno.EINVAL)
        return self._events[event_id]


def _wants_age(waiter: Waiter) -> bool:
    return bool(waiter.event.kind == kfd.KFD_IOC_EVENT_SIGNAL and waiter.record.signal_event_data.last_event_age)
