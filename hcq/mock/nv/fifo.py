"""A channel's front end: it fetches ring entries and pushbuffers, and hands each method to its unit."""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hcq.mock.address_space import AddressSpace
from hcq.mock.errors import PageFaultError, RuleError
from hcq.mock.memory import WORDS
from hcq.mock.nv.compute import ComputeEngine
from hcq.mock.nv.copy import CopyEngine
from hcq.mock.nv.host import Host
from hcq.mock.nv.methods import Action, ChannelError, Registers, Unit
from hcq.mock.nv.pipeline import Pipeline
from hcq.mock.ordering import Clock
from hcq.mock.queue import Steps, Wait
from hcq.mock.shader import ShaderFaultError
from hcq.nv.abi import clc56f, clc86f, rm

if TYPE_CHECKING:
    from hcq.mock.nv.cards import Card

USERD, NOTIFIER = 0x1000, 0x2000  # where the mock maps the two, in an address space that each channel has for them
GP_GET = USERD + clc56f.Nvc56fControl.offset("GPGet")
GP_PUT = USERD + clc56f.Nvc56fControl.offset("GPPut")
ENTRY_ADDRESS_MASK = (1 << 40) - 4
LENGTH, OPCODE, SYNC = (clc86f.GP_ENTRY1[name] for name in ("LENGTH", "OPCODE", "SYNC"))
FIRST_ENGINE_METHOD = 0x100
COMPUTE_SUBCHANNEL, COPY_SUBCHANNEL = 1, 4
KEPT_PLANS = 4096
NOT_SCHEDULED = "is not scheduled"
NOTIFIED = 0xFFFF


@dataclass(eq=False)
class TimeSliceGroup:
    """Channels that share a context, and die together."""

    graphics: bool  # it is on the graphics runlist, not on that of one copy engine
    has_compute_context: bool = False
    fifos: list[Fifo] = field(default_factory=list)
    fault: PageFaultError | ShaderFaultError | None = None
    entry: int = 0  # of the kernel that faulted


@dataclass(eq=False)
class Context:
    """The compute engine's state belongs to a subcontext, not to a channel."""

    space: AddressSpace
    registers: Registers = field(default_factory=lambda: defaultdict(int))


class Run(NamedTuple):
    """Methods that follow one header and go to one unit. All but the last only set registers."""

    unit: Unit
    methods: tuple[int, ...]
    action: Action | None


class Plan(NamedTuple):
    """What a method header asks for."""

    runs: tuple[Run, ...]
    immediate: int | None = None
    ends_segment: bool = False


def _pushbuffer_error(reason: str) -> ChannelError:
    return ChannelError(rm.ROBUST_CHANNEL_PBDMA_ERROR, reason)


class Fifo(Pipeline):
    """It fetches as early as hardware may: when the doorbell rings, however many waits stand before the words."""

    def __init__(
        self,
        card: Card,
        group: TimeSliceGroup,
        context: Context,
        physical: AddressSpace,
        token: int,
        entries: int,
        nentries: int,
    ) -> None:
        super().__init__(card, context.space, f"{'graphics' if group.graphics else 'copy'} channel {token & 0xFFFF}")
        self.has_copy_object = False
        self.rung_by_other_client = False
        self._group = group
        self._physical = physical
        self._entries, self._nentries = entries, nentries
        self._put = 0
        self._enabled = False
        self._extended_base = 0
        self._reports_get = card.chip.channel_class < rm.BLACKWELL_CHANNEL_GPFIFO_A
        self._fetched: deque[tuple[Clock, int, bytes | None, int, bytes | None]] = deque()
        self._plans: dict[int, Plan] = {}
        self._host = Host(self)
        self._compute = ComputeEngine(self, context.registers)
        self._copy = CopyEngine(self)
        self._engine: Unit | None = None  # the last to get a method
        self._unfinished: tuple[Run, ...] = ()  # a header's data may go on in the next segment
        group.fifos.append(self)

    def destroy(self) -> None:
        self._group.fifos.remove(self)
        self._enabled = False
        super().destroy()

    def set_enabled(self, enabled: bool) -> None:
        self._enabled = enabled
        if not enabled:
            self.blocker = NOT_SCHEDULED
        elif self.blocker == NOT_SCHEDULED and not self.gpu.stalled:
            self.blocker = None

    def unannounced(self) -> bool:
        return bool(self._physical.overlapping(GP_PUT, 4)) and self._read_put() != self._put

    def ring(self, *, cautious: bool) -> None:
        if self.faulted or self.error:
            return
        try:
            put = self._read_put()
        except PageFaultError:
            self.refuse(RuleError("its doorbell rang after its USERD was unmapped"))
            return
        if put >= self._nentries:
            self._kill(_pushbuffer_error(f"GPPut is {put}, in a ring of {self._nentries} entries"))
        elif put != self._put:
            self.rung_by_other_client = not cautious
            before_doorbell = self.wake(cautious=cautious)
            while self._put != put:
                self._fetched.append((before_doorbell, self._put, *self._prefetch(self._put)))
                self._put = (self._put + 1) % self._nentries

    def commands(self) -> Steps:
        try:
            while not self._enabled:
                yield NOT_SCHEDULED
            while self._fetched:
                before_doorbell, index, entry, address, words = self._fetched.popleft()
                self.begin_submission(before_doorbell)
                if words is None or self.cautious:
                    address, words = self._fetch_again(index, entry, address, words)
                if self._reports_get:
                    get = GP_GET + self._physical.find(GP_GET).to_host
                    WORDS[get >> 2] = (index + 1) % self._nentries
                self._stats.command_words += len(words) // 4
                yield from self._execute(address, words)
        except ChannelError as error:
            self._kill(error)

    def report_fault(self, fault: PageFaultError | ShaderFaultError) -> None:
        self._group.fault, self._group.entry = fault, self._compute.entry
        in_mmu = isinstance(fault, PageFaultError)
        self._recover(rm.ROBUST_CHANNEL_FIFO_ERROR_MMU_ERR_FLT if in_mmu else rm.ROBUST_CHANNEL_GR_EXCEPTION)

    def notify(self, index: int, info32: int, info16: int) -> None:
        notification = rm.NvNotification(info32=info32, info16=info16, status=NOTIFIED)
        notification.timeStamp.nanoseconds = divmod(self.card.now(), 1 << 32)[::-1]
        with contextlib.suppress(PageFaultError):  # a channel need not have a notifier
            self._physical.write(NOTIFIER + index * rm.NvNotification.size, bytes(notification.raw))

    def _read_put(self) -> int:
        return WORDS[GP_PUT + self._physical.find(GP_PUT).to_host >> 2]

    def _recover(self, xid: int) -> None:
        for fifo in self._group.fifos:
            fifo.halt()
            fifo.notify(rm.NV_CHANNELGPFIFO_NOTIFICATION_TYPE_ERROR, xid, self.engine_type)

    def _kill(self, error: ChannelError) -> None:
        """A real driver would put the reason in the kernel's log. The mock raises it in the host's next wait."""
        self._recover(error.xid)
        self.gpu.system.scheduler.report(RuleError(f"{self.name}: {error}"))

    def _prefetch(self, index: int) -> tuple[bytes | None, int, bytes | None]:
        """An entry, and its words with their address. Where reading would fault, None defers that until its turn."""
        entry, address, words = None, 0, None
        with contextlib.suppress(PageFaultError):
            entry = self.space.read(self._entries + 8 * index, 8)
            low, high = memoryview(entry).cast("I")
            address = self._extended_base | (high << 32 | low) & ENTRY_ADDRESS_MASK
            if nwords := LENGTH.decode(high):
                words = None if SYNC.decode(high) else self.space.read(address, 4 * nwords)
            elif OPCODE.describe(OPCODE.decode(high)) == "SET_PB_SEGMENT_EXTENDED_BASE":
                self._extended_base = clc86f.GP_ENTRY0["PB_EXTENDED_BASE_OPERAND"].decode(low) << 40
        return entry, address, words

    def _fetch_again(self, index: int, entry: bytes | None, address: int, words: bytes | None) -> tuple[int, bytes]:
        current = self.space.read(self._entries + 8 * index, 8)
        if entry is None:
            raise PageFaultError(self._entries + 8 * index, "read")
        if self.cautious and current != entry:
            raise RuleError(f"ring entry {index} was overwritten before the GPU had reached it")
        high = int.from_bytes(entry[4:], "little")
        nbytes = 4 * LENGTH.decode(high)
        if not nbytes:
            self._check_control_entry(OPCODE.describe(OPCODE.decode(high)))
            return address, b""
        if address >> 40 != address + nbytes - 1 >> 40:
            raise _pushbuffer_error(f"the pushbuffer at {address:#x} crosses a multiple of 2^40")
        if words is None:
            return address, self.space.read(address, nbytes)
        self._check_unchanged(address, words, 0)
        return address, words

    def _check_control_entry(self, opcode: str) -> None:
        extends = opcode == "SET_PB_SEGMENT_EXTENDED_BASE" and self.card.chip.hopper_or_later
        if opcode != "NOP" and not extends:
            raise _pushbuffer_error(f"a ring entry of length 0 is a control entry, and this one has opcode {opcode}")

    def _check_unchanged(self, address: int, words: bytes, start: int) -> None:
        if start < len(words) and self.space.read(address + start, len(words) - start) != words[start:]:
            raise RuleError(
                f"the pushbuffer at {address:#x} changed after it was submitted: a GPU may have fetched it already"
            )

    def _execute(self, address: int, segment: bytes) -> Steps:
        words, position = memoryview(segment).cast("I").tolist(), 0
        runs, self._unfinished = self._unfinished, ()
        while runs or position < len(words):
            if not runs:
                header = words[position]
                runs, immediate, ends_segment = self._plans.get(header) or self._plan(header)
                if ends_segment:
                    return
                if immediate is None:
                    position += 1
                else:
                    words[position] = immediate
            for index, (unit, methods, action) in enumerate(runs):
                data = words[position : position + len(methods)]
                position += len(methods)
                unit.registers.update(zip(methods, data, strict=False))
                if position > len(words):
                    self._unfinished = (Run(unit, methods[len(data) :], action), *runs[index + 1 :])
                    return
                if unit is not self._engine and unit is not self._host:
                    self._switch_engine(unit)
                if action and (steps := action(data[-1])):
                    for step in steps:
                        yield step
                        if self.cautious and isinstance(step, Wait):
                            self._check_unchanged(address, segment, 4 * position)
            runs = ()

    def _switch_engine(self, engine: Unit) -> None:
        if engine is self._compute and not self._group.has_compute_context:
            raise ChannelError(rm.ROBUST_CHANNEL_GR_CLASS_ERROR, "no compute object was allocated in its group")
        if engine is self._copy and self.cautious and not self.has_copy_object:
            raise RuleError("it got copy methods, but no copy object was allocated under it")
        if self._engine:
            self.wait_for_idle(flush=True)
            self.invalidate(data=engine is self._compute)
        self._engine = engine

    def _plan(self, header: int) -> Plan:
        fields = clc56f.DMA.decode(header)
        kind = clc56f.DMA["SEC_OP"].describe(fields["SEC_OP"])
        first, count = 4 * fields["METHOD_ADDRESS"], fields["METHOD_COUNT"]
        methods: list[int] = []
        match kind:
            case "INC_METHOD":
                methods = list(range(first, first + 4 * count, 4))
            case "NON_INC_METHOD":
                methods = [first] * count
            case "ONE_INC":
                methods = [first + 4 if index else first for index in range(count)]
            case "IMMD_DATA_METHOD":
                methods = [first]
            case _ if header and kind != "END_PB_SEGMENT":
                raise _pushbuffer_error(f"{header:#010x} is not a method header")
        runs: list[Run] = []
        for method in methods:
            unit = self._unit(fields["METHOD_SUBCHANNEL"], method)
            joined = runs.pop().methods if runs and runs[-1].unit is unit and not runs[-1].action else ()
            runs.append(Run(unit, (*joined, method), unit.action(method)))
        if len(self._plans) > KEPT_PLANS:
            self._plans.clear()
        self._plans[header] = Plan(tuple(runs), count if kind == "IMMD_DATA_METHOD" else None, kind == "END_PB_SEGMENT")
        return self._plans[header]

    def _unit(self, subchannel: int, method: int) -> Unit:
        if 0 < method < FIRST_ENGINE_METHOD:
            return self._host
        if subchannel > COPY_SUBCHANNEL:
            raise _pushbuffer_error(f"method {method:#x} is on subchannel {subchannel}, which traps to software")
        if subchannel == COPY_SUBCHANNEL or not self._group.graphics:
            return self._copy
        if subchannel != COMPUTE_SUBCHANNEL:
            raise ChannelError(
                rm.ROBUST_CHANNEL_GR_CLASS_ERROR,
                f"method {method:#x} is on subchannel {subchannel}, which has no object",
            )
        return self._compute
