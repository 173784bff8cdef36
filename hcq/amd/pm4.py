"""Encodes the packets of a PM4 compute queue."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from hcq.amd import dispatch, packets
from hcq.amd.abi import gfx11, pm4
from hcq.amd.branches import Block, Branches
from hcq.amd.loader import AmdKernel
from hcq.amd.packets import (
    ACQUIRE_MEM,
    BYPASS_CACHE,
    EVENT_WRITE,
    INDIRECT_BUFFER,
    RELEASE_MEM,
    WAIT_REG_MEM,
    WRITE_DATA,
    pm4_header,
)
from hcq.amd.runs import KeptSteps, Step, Steps
from hcq.amd.target import Target
from hcq.encoding.expression import Operand
from hcq.encoding.image import (
    IMAGE_SLOT,
    Blank,
    ImageAddress,
    Recording,
    Section,
    packet_template,
)
from hcq.encoding.layout import PacketFormat
from hcq.hal.backend import (
    BranchingEncoder,
    Dispatch,
    LaunchConfig,
    Launches,
    RingWords,
    are_constant,
    constant_dispatch,
)
from hcq.hal.indirect import GridSource

EVENT_INDEX_PARTIAL_FLUSH, EVENT_INDEX_END_OF_PIPE = 4, 5
SEND_32_BITS, SEND_GPU_CLOCK = 1, 3  # data_sel
INTERRUPT_AFTER_CONFIRM, CONFIRM = 2, 3  # int_sel
MEMORY_SPACE = 1
TO_MEMORY = 5  # dst_sel
POLL_INTERVAL = 4
WRITE_THEN_WAIT = 1  # operation: store to one register, then poll another
GPU_HDP_FLUSH_REQ, GPU_HDP_FLUSH_DONE = 0xE26, 0xE27  # the same in the NBIO block of every chip here
ALL_MEMORY = (1 << 40) - 1


def _caches(*actions: str) -> int:
    return sum(getattr(pm4, f"PACKET3_ACQUIRE_MEM_GCR_CNTL_{action}").encode(1) for action in actions)


def _acquire_mem(gcr_cntl: int) -> bytes:
    return packets.prebuilt(ACQUIRE_MEM, coher_size=ALL_MEMORY, poll_interval=POLL_INTERVAL, gcr_cntl=gcr_cntl)


_ABOVE_L2 = _caches("GLK_INV", "GLV_INV", "GL1_INV")
_ALL_DATA = _ABOVE_L2 | _caches("GLM_WB", "GLM_INV", "GL2_WB", "GL2_INV")
_GFX9_CACHES = 1 << 29 | 1 << 27 | 1 << 23 | 1 << 18  # ROCR's: drop code, constants and L2, and write L2 back
RELEASE_L2 = (pm4.PACKET3_RELEASE_MEM_GCR_GL2_WB | pm4.PACKET3_RELEASE_MEM_GCR_SEQ) >> 12

DRAIN = packets.prebuilt(EVENT_WRITE, event_type=pm4.CS_PARTIAL_FLUSH, event_index=EVENT_INDEX_PARTIAL_FLUSH)
# Kernels of one GPU meet in L2, and the caches above it write through.
BARRIER = DRAIN + _acquire_mem(_ABOVE_L2)
ACQUIRE = _acquire_mem(_ALL_DATA)
ACQUIRE_WITH_CODE = _acquire_mem(_ALL_DATA | _caches("GLI_INV"))
ACQUIRE_WITH_CODE_GFX9 = packets.prebuilt(packets.ACQUIRE_MEM_GFX9, coher_cntl=_GFX9_CACHES, coher_size=ALL_MEMORY)
# A peer's writes arrive through the BAR and can linger in the host data path (HDP), which ACQUIRE_MEM leaves alone.
FLUSH_HDP = {
    None: b"",
    "packet": packets.prebuilt(packets.HDP_FLUSH),
    # Linux sets the bit of its own pipe. A user queue cannot know its pipe, so it sets all.
    "handshake": packets.prebuilt(
        WAIT_REG_MEM,
        function=packets.EQUAL,
        operation=WRITE_THEN_WAIT,
        addr=GPU_HDP_FLUSH_REQ | GPU_HDP_FLUSH_DONE << 32,
        reference=0xFFFFFFFF,
        mask=0xFFFFFFFF,
        poll_interval=0x20,
    ),
}
_RELEASE = RELEASE_MEM.with_preset(
    event_type=pm4.CACHE_FLUSH_AND_INV_TS_EVENT,
    event_index=EVENT_INDEX_END_OF_PIPE,
    data_sel=SEND_32_BITS,
    int_sel=CONFIRM,
)
_POLL = WAIT_REG_MEM.with_preset(
    mem_space=MEMORY_SPACE,
    mask=0xFFFFFFFF,
    poll_interval=POLL_INTERVAL,
    optimize_ace_offload_mode=1,  # other queues of the pipe run meanwhile
)
CONFIRMED_WRITE = WRITE_DATA.with_preset(dst_sel=TO_MEMORY, wr_confirm=1, cache_policy=BYPASS_CACHE)
_SIGNAL = packet_template(_RELEASE.with_preset(gcr_cntl=RELEASE_L2), "addr", "data")
WAIT = packet_template(_POLL.with_preset(function=packets.GREATER_OR_EQUAL), "addr", "reference")

SET_POINTER_HEADER = pm4_header(pm4.PACKET3_SET_SH_REG, 2)
DISPATCH_HEADER = pm4_header(pm4.PACKET3_DISPATCH_DIRECT, 3)
SKIPPED_DISPATCH_HEADER = pm4_header(pm4.PACKET3_NOP, 3)


@dataclass(eq=False)
class RegisterState:
    """The registers of a kernel with one block size, and the words that lead to them from each earlier state."""

    sizes: tuple[Operand, ...]  # of the block and its dynamic LDS
    registers: dict[int, Operand]
    changes: dict["RegisterState | None", list[Operand]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class EncodedLaunch:
    """A launch, ready to be stamped out at any place in a recording."""

    launch: Dispatch
    program: RegisterState
    segment: dispatch.KernargSegment


# Before a launch: whether the engine is busy, a barrier is due, progress is worth marking, some is marked and a gate is
# set; and whose values the registers hold.
_State: TypeAlias = tuple[bool, bool, bool, bool, bool, Dispatch | None]


class Pm4Encoder(BranchingEncoder):
    def __init__(self, out: Recording, target: Target, own: RingWords, kept: KeptSteps) -> None:
        super().__init__(out)
        self._target = target
        # A mark is not confirmed, which would stall the queue for a round trip to the host.
        self._mark = packets.prebuilt(WRITE_DATA, dst_sel=TO_MEMORY, cache_policy=BYPASS_CACHE, addr=own.progress)[:-4]
        self._dummy = own.dummy
        self._acquire = FLUSH_HDP[target.hdp_flush] + ACQUIRE
        is_light = target.options.barrier == "light"
        self._drain = DRAIN if is_light else _drain_by_release(own.dummy)
        self._barrier = BARRIER if is_light else self._drain + ACQUIRE
        self._keeps_registers = target.options.registers == "changed"
        self._marked = False
        self._launches = 0
        self._busy = False  # a kernel may be running
        self._barrier_due = False
        self._signal_in_flight = False
        self._previous: Dispatch | None = None  # whose values the registers hold
        self._programs: dict[tuple[object, ...], RegisterState] = {}
        self._plans: dict[Dispatch, EncodedLaunch] = {}
        self._steps: Steps[_State] = Steps(kept)
        self._gate: Operand | None = None
        self._branches: Branches | None = None

    def begin(self) -> None:
        self.memory_barrier()
        base = self._target.scratch_address >> 8
        scratch = {
            gfx11.COMPUTE_DISPATCH_SCRATCH_BASE_LO.number: base & 0xFFFFFFFF,
            gfx11.COMPUTE_DISPATCH_SCRATCH_BASE_HI.number: base >> 32,
            gfx11.COMPUTE_TMPRING_SIZE.number: self._target.tmpring_size,
        }
        self.out.emit(*_set_registers(scratch, {}))

    def finish(self, address: Operand, value: Operand) -> None:
        self.out.stamp(_SIGNAL, (address, value))
        event_id = self._target.event_id
        self._release(self._target.event_slot, event_id, int_sel=INTERRUPT_AFTER_CONFIRM, int_ctxid=event_id)

    def wait(self, address: Operand, value: Operand) -> None:
        if self._signal_in_flight:
            self._land_signals()
        self.out.stamp(WAIT, (address, value))

    def acquire(self) -> None:
        self.out.append_packet(self._acquire)

    def signal(self, address: Operand, value: Operand) -> None:
        self.out.stamp(_SIGNAL, (address, value))
        self._signal_in_flight |= not isinstance(address, ImageAddress)  # a graph's edges are never lowered

    def timestamp(self, address: Operand) -> None:
        self._release(address, 0, data_sel=SEND_GPU_CLOCK)

    def barrier(self) -> None:
        # Held back for the next launch: signals and timestamps wait for earlier kernels by themselves.
        self._barrier_due = self._busy

    def memory_barrier(self) -> None:
        self.out.append_packet(DRAIN + FLUSH_HDP[self._target.hdp_flush] + ACQUIRE_WITH_CODE)
        self._busy = self._barrier_due = False

    def raw(self, words: Sequence[int]) -> None:
        self._hand_over()
        self.out.raw(words)

    def call(self, address: Operand, nwords: Operand) -> None:
        self._hand_over()
        self.out.packet(INDIRECT_BUFFER, addr=address, ib_size=nwords, valid=1, cache_policy=BYPASS_CACHE)

    def post(self, address: Operand) -> None:
        self.out.stamp(_SIGNAL, (address, 1))

    def clear(self, address: Operand) -> None:
        self.out.packet(CONFIRMED_WRITE, addr=address, data=0)

    def flush(self) -> None:
        # L2 too, since gfx12's command processor reads behind it.
        self.out.append_packet(self._drain + self._acquire)
        self._busy = self._barrier_due = False

    def gate(self, address: Operand | None) -> None:
        self._gate = address

    @contextlib.contextmanager
    def only_if(self, gate: Operand) -> Iterator[None]:
        inside, after = Block(), Block()
        with self._branching(after) as branches:
            branches.branch(gate, inside, after)
            self._begin(branches, inside)
            yield
            branches.jump(after)

    @contextlib.contextmanager
    def while_open(self, gate: Operand) -> Iterator[None]:
        test, inside, after = Block(), Block(), Block()
        with self._branching(after) as branches:
            branches.jump(test)
            self._begin(branches, test)
            branches.branch(gate, inside, after)
            self._begin(branches, inside)
            yield
            branches.jump(test)

    def close(self) -> None:
        if self._signal_in_flight:
            self._land_signals()
        if self._marked:
            self.out.append_packet(DRAIN + self._mark + bytes(4))
            self._marked = False

    def launch_run(self, launches: Launches, run: range) -> None:
        may_mark = self._launches > 0 or self._branches is not None
        state = self._busy, self._barrier_due, may_mark, self._marked, self._gate is not None, self._previous
        state = self._steps.stamp(self.out, launches, run, self._step, state, self._launches, self._gate)
        self._busy, self._barrier_due, _, self._marked, _, self._previous = state
        self._launches += len(run)

    def launch_indirect(
        self, launch: Dispatch, arguments: tuple[object, ...], preparer: Dispatch, source: GridSource
    ) -> None:
        plan, code = self._plan(launch), launch.code
        assert isinstance(code, AmdKernel)
        places = dispatch.grid_places(launch, code, plan.segment, in_threads=False)
        self._barrier_due = True
        self.launch(preparer, source.stage(self.out.data, plan.segment.template, arguments, places))
        self.out.append_packet(DRAIN + ACQUIRE)  # on gfx12 the packet reads its counts behind L2
        commands = Recording(self.out.data)
        self._set_up(commands, plan, self._previous)
        self._gate_next(commands, packets.DISPATCH_INDIRECT)
        commands.packet(
            packets.DISPATCH_INDIRECT, addr=source.area + places[-3].offset, dispatch_initiator=dispatch.INITIATOR
        )
        self.out.stamp(commands, (None, self._gate), 0, self.out.slots.index(source.area))
        self._previous = _without_grid(launch) if self._keeps_registers else None

    def _step(self, state: _State, launch: Dispatch, barrier: bool) -> Step[_State]:
        busy, barrier_due, may_mark, marked, has_gate, previous = state
        is_due = busy if barrier else barrier_due  # as after `barrier`
        plan, marks = self._plan(launch), (is_due or not busy) and may_mark
        following = (
            True,
            False,
            True,
            marked or marks,
            has_gate,
            _without_grid(launch) if self._keeps_registers else None,
        )
        commands = self._commands(plan, is_due, marks, previous)
        is_constant = are_constant(*launch.config) and (previous is None or are_constant(*previous.config))
        return Step(plan.segment.template, plan.segment.alignment, commands, following, is_constant)

    def _plan(self, launch: Dispatch) -> EncodedLaunch:
        if launch not in self._plans:
            code = launch.code
            assert isinstance(code, AmdKernel)
            with_packet = "dispatch_ptr" in code.user_sgprs
            segment = dispatch.segment(launch, code, self._target, self.out.slots, with_packet=with_packet)
            self._plans[launch] = EncodedLaunch(launch, self._find_program(launch), segment)
        return self._plans[launch]

    def _commands(self, plan: EncodedLaunch, barrier: bool, marks: bool, previous: Dispatch | None) -> Section:
        """The blanks are for the count in the mark, and for the gate."""
        out, config, grid_barrier = Recording(self.out.data), plan.launch.config, plan.launch.grid_barrier
        if barrier:
            out.append_packet(self._barrier)
        if grid_barrier:
            # The packet writes behind L2, so no earlier grid's copy of the barrier may be left there.
            out.append_packet(DRAIN + ACQUIRE)
            x, y, z = config.grid
            out.packet(CONFIRMED_WRITE, addr=grid_barrier + dispatch.GRID_BLOCKS_OFFSET, data=x * y * z)
        if marks:
            out.append_packet(self._mark)
            out.emit(Blank(0))
        self._set_up(out, plan, previous)
        self._gate_next(out, packets.DISPATCH_DIRECT)
        header = dispatch.unless_empty(config.grid, DISPATCH_HEADER, SKIPPED_DISPATCH_HEADER)
        out.emit(header, *config.grid, dispatch.INITIATOR)
        return out

    def _gate_next(self, template: Recording, packet: PacketFormat) -> None:
        """Only a dispatch is skipped, so the registers are known either way. The gate is the second blank."""
        if self._gate is not None:
            template.packet(packets.COND_EXEC, addr=Blank(1), exec_count=packet.nwords)

    def _set_up(self, out: Recording, plan: EncodedLaunch, earlier: Dispatch | None) -> None:
        """The registers of a launch, with addresses that count from its segment."""
        program, code = plan.program, plan.launch.code
        assert isinstance(code, AmdKernel)
        previous = self._find_program(earlier) if earlier else None
        if previous not in program.changes:
            program.changes[previous] = _set_registers(program.registers, previous.registers if previous else {})
        out.emit(*program.changes[previous])
        places = dispatch.user_registers(code)
        for name, offset in (("dispatch_ptr", plan.segment.packet), ("kernarg_segment_ptr", 0)):
            if name in places and offset is not None:
                out.emit(SET_POINTER_HEADER, places[name], 0, 0)
                out.relocate(bit=32 * (len(out) - 2), width=64, slot=IMAGE_SLOT, addend=offset)

    def _find_program(self, launch: Dispatch) -> RegisterState:
        code, sizes = launch.code, (*launch.config.block, launch.config.shared)
        assert isinstance(code, AmdKernel)
        # Symbolic sizes are keyed by identity. The RegisterState keeps them alive, so no id is reused.
        key = (code, launch.module_address, *[size if isinstance(size, int) else (id(size),) for size in sizes])
        if key not in self._programs:
            self._programs[key] = RegisterState(sizes, dispatch.registers(launch, code, self._target))
        return self._programs[key]

    @contextlib.contextmanager
    def _branching(self, after: Block) -> Iterator[Branches]:
        """What follows the block goes into `after`, or for the outermost one back into the main recording."""
        outer = self._branches
        self._branches = branches = outer or Branches(self.out)
        yield branches
        self._begin(branches, after)
        if outer is None:
            branches.close()
            self.out, self._branches = branches.main, None

    def _begin(self, branches: Branches, block: Block) -> None:
        """Several ways may lead here, with other values in the registers."""
        branches.begin(block)
        self.out, self._previous = branches.out, None

    def _hand_over(self) -> None:
        """Before packets that the encoder cannot see into: emit what is held back, and forget the registers."""
        if self._signal_in_flight:
            self._land_signals()
        if self._barrier_due:
            self.out.append_packet(self._barrier)
        self._busy, self._barrier_due, self._previous = True, False, None

    def _land_signals(self) -> None:
        """RELEASE_MEM holds nothing back, so a wait could see the old value of a signal that this queue has lowered."""
        self.out.append_packet(_drain_by_release(self._dummy))
        self._signal_in_flight = False

    def _release(self, address: Operand, value: Operand, **fields: int) -> None:
        self.out.packet(_RELEASE, addr=address, data=value, **fields)


def _without_grid(launch: Dispatch) -> Dispatch:
    """One object for the launches that leave the same in the registers, so that they share their steps."""
    config = LaunchConfig((1, 1, 1), launch.config.block, launch.config.shared)
    return constant_dispatch(launch.code, launch.module_address, config) if are_constant(*config) else launch


@functools.lru_cache(maxsize=64)
def _drain_by_release(word: int) -> bytes:
    """Releases land in order, after earlier kernels. This waits for one more, then clears its word for the next."""
    return (
        packets.prebuilt(_RELEASE, addr=word, data=1)
        + packets.prebuilt(_POLL, function=packets.EQUAL, addr=word, reference=1)
        + packets.prebuilt(CONFIRMED_WRITE, addr=word, data=0)
    )


def _set_registers(values: Mapping[int, Operand], held: Mapping[int, Operand]) -> list[Operand]:
    """One SET_SH_REG for each run of neighbours that do not hold their value yet."""
    runs: dict[int, list[Operand]] = {}
    following = None
    for register, value in values.items():
        old = held.get(register)
        if old is value or (isinstance(old, int) and isinstance(value, int) and old == value):
            continue
        if register != following:
            run = runs[register] = []
        run.append(value)
        following = register + 1
    return [word for first, run in runs.items() for word in (pm4_header(pm4.PACKET3_SET_SH_REG, len(run)), first, *run)]
