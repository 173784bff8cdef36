"""Encodes the packets of an AQL queue.

A launch is one packet, from which firmware sets the registers. Whatever else AQL lacks is a few words of PM4 in the
recording's data, which a packet of its own calls.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hcq.amd import aql, dispatch, packets, pm4
from hcq.amd.aql import ACQUIRING, FENCE, ORDERED, OVERLAPPING, PM4_IB_PACKET
from hcq.amd.loader import AmdKernel
from hcq.amd.runs import KeptSteps, Step, Steps
from hcq.amd.target import Target
from hcq.encoding.expression import Operand
from hcq.encoding.image import IMAGE_SLOT, Blank, Recording, Section, SlotTable, packet_template
from hcq.hal.backend import Dispatch, Launches, UnrollingEncoder, are_constant, check_unrolled_size
from hcq.hal.indirect import GridSource

FROM_GPU_CLOCK = 9  # src_sel
FIRST_XCC = 1
COMMAND_ALIGNMENT = 32

_CLOCK = packets.COPY_DATA.with_preset(src_sel=FROM_GPU_CLOCK, dst_sel=pm4.TO_MEMORY, count_sel=1, wr_confirm=1)
_TIMESTAMP = packet_template(_CLOCK, "dst_addr")
_WRITE = packet_template(pm4.CONFIRMED_WRITE, "addr", "data")
_FENCE = bytes(aql.BARRIER_AND_PACKET(header=FENCE).raw)


class EncodedLaunch(NamedTuple):
    segment: dispatch.KernargSegment
    packets: dict[int, Section]  # templates, by header. The blank is for the launch's number


class AqlEncoder(UnrollingEncoder):
    def __init__(self, out: Recording, target: Target, publisher: Callable[[], Dispatch], kept: KeptSteps) -> None:
        """`publisher` gives the kernel of publish_packet.cu."""
        super().__init__(out)
        self._target = target
        self._publisher = publisher
        self._least_header = OVERLAPPING if target.options.barrier == "light" else aql.CAUTIOUS
        self._header = ORDERED  # the least that the next launch needs
        self._launches = 0
        self._gate: Operand | None = None
        self._plans: dict[Dispatch, EncodedLaunch] = {}
        self._steps: Steps[int] = Steps(kept)  # whose state is `_header`

    def begin(self) -> None:
        """No fence is known to drop cached code, so ROCR too sends an ACQUIRE_MEM for that."""
        acquire = pm4.ACQUIRE_WITH_CODE_GFX9 if self._target.chip.is_cdna else pm4.ACQUIRE_WITH_CODE
        self._call(_constant(pm4.FLUSH_HDP[self._target.hdp_flush] + acquire), acquire=aql.SYSTEM_SCOPE)

    def finish(self, address: Operand, value: Operand) -> None:
        self.out.append_packet(_FENCE)
        self._call(_WRITE, address, value, once=True, completion_signal=self._target.waking_signal)

    def wait(self, address: Operand, value: Operand) -> None:
        self._call(pm4.WAIT, address, value)

    def acquire(self) -> None:
        if self._target.hdp_flush:
            self._call(_constant(pm4.FLUSH_HDP[self._target.hdp_flush]))
        self._header = ACQUIRING

    def signal(self, address: Operand, value: Operand) -> None:
        """Each XCC has an L2 of its own, and only a packet's fence waits for them all to be written back."""
        self.out.append_packet(_FENCE)
        self._call(_WRITE, address, value, once=True)

    def timestamp(self, address: Operand) -> None:
        self._call(_TIMESTAMP, address, once=True)

    def barrier(self) -> None:
        self._header = max(self._header, ORDERED)

    def memory_barrier(self) -> None:
        self.out.append_packet(_FENCE)
        self.begin()

    def raw(self, words: Sequence[int]) -> None:
        self.out.append_packet(_FENCE)
        self.out.raw(words)
        self._header = ORDERED

    def call(self, address: Operand, nwords: Operand) -> None:
        """AQL has no call, so the ring takes a copy of every packet."""

    def clear(self, address: Operand) -> None:
        self._call(_WRITE, address, 0, once=True)

    def flush(self) -> None:
        self.acquire()  # the engine reads nothing that kernels write: gates and grids go through the publisher

    def gate(self, address: Operand | None) -> None:
        self._gate = address

    @contextlib.contextmanager
    def repeat(self, rounds: int) -> Iterator[None]:
        start = self.out.mark()
        yield
        check_unrolled_size(self._target.chip.arch, rounds, len(self.out.content) - start.content)
        self.out.repeat(start, rounds - 1)

    def close(self) -> None:
        """What is held back is for the next launch, and the next submission's `begin` covers that."""

    def launch_run(self, launches: Launches, run: range) -> None:
        if (first := launches.dispatches[run.start]).grid_barrier:
            x, y, z = first.config.grid
            self.signal(first.grid_barrier + dispatch.GRID_BLOCKS_OFFSET, x * y * z)
            self._header = ACQUIRING
        if self._gate is None:
            self._header = self._steps.stamp(self.out, launches, run, self._step, self._header, self._launches)
            self._launches += len(run)
            return
        for index in run:
            if launches.barriers[index] and index > run.start:
                self.barrier()
            self._launch_gated(launches.dispatches[index], launches.arguments[index])
            self._header = OVERLAPPING
            self._launches += 1

    def launch_indirect(
        self, launch: Dispatch, arguments: tuple[object, ...], preparer: Dispatch, source: GridSource
    ) -> None:
        segment, code = self._plan(launch).segment, launch.code
        assert isinstance(code, AmdKernel)
        places = dispatch.grid_places(launch, code, segment, in_threads=True)
        self.barrier()
        self.launch(preparer, source.stage(self.out.data, segment.template, arguments, places))
        self._launches -= 1
        self._publish(launch, source.area, ORDERED, ORDERED, grid=source.area + places[-3].offset)
        self._launches += 1

    def _step(self, header: int, launch: Dispatch, barrier: bool) -> Step[int]:
        segment = self._plan(launch).segment
        packet = self._packet(launch, ORDERED if barrier and header == OVERLAPPING else header)
        return Step(segment.template, segment.alignment, packet, OVERLAPPING, are_constant(*launch.config))

    def _launch_gated(self, launch: Dispatch, arguments: tuple[object, ...]) -> None:
        """A gate changes only before a flush. So unless one is due, the publisher need not wait for earlier work."""
        segment, data = self._plan(launch).segment, self.out.data
        start = data.place(segment.template, arguments, segment.alignment)
        first = ACQUIRING if self._header == ACQUIRING else OVERLAPPING
        self._publish(launch, data.address(start), first, min(self._header, ORDERED))

    def _publish(self, launch: Dispatch, arguments: Operand, first: int, second: int, grid: int = 0) -> None:
        """As in IREE: the launch's packet is invalid, and holds the queue until the publisher gives it a header.

        `first` and `second` are the headers of those two.
        """
        publisher, gate = self._publisher(), 0 if self._gate is None else self._gate
        segment = self._plan(publisher).segment
        start = self.out.data.place(
            segment.template, (gate, grid, max(second, self._least_header), FENCE), segment.alignment
        )
        pair = Section(self.out.slots)  # one stamp, so that the two always enter the ring together
        pair.place(self._packet(publisher, first), (self._launches,), aql.PACKET_BYTES)
        held = pair.allocate(aql.PACKET_BYTES)
        self._fill_packet(pair, held, launch, aql.INVALID, self._launches, Blank(0))
        self.out.stamp(pair, (arguments,), start)

    def _plan(self, launch: Dispatch) -> EncodedLaunch:
        if launch not in self._plans:
            assert isinstance(launch.code, AmdKernel)
            segment = dispatch.segment(launch, launch.code, self._target, self.out.slots, with_packet=False)
            self._plans[launch] = EncodedLaunch(segment, {})
        return self._plans[launch]

    def _packet(self, launch: Dispatch, header: int) -> Section:
        templates = self._plans[launch].packets
        if header not in templates:
            template = Section(self.out.slots)
            chosen = dispatch.unless_empty(launch.config.grid, max(header, self._least_header), aql.SKIPPED)
            self._fill_packet(
                template, template.allocate(aql.PACKET_BYTES), launch, chosen, Blank(0), template.address(0)
            )
            templates[header] = template
        return templates[header]

    def _fill_packet(
        self, section: Section, start: int, launch: Dispatch, header: Operand, number: Operand, arguments: Operand
    ) -> None:
        """The number tells which launch is running. HIP keeps an id of its own in that field."""
        assert isinstance(launch.code, AmdKernel)
        dispatch.store_packet(section, start, launch, launch.code, header, arguments)
        section.store(start + aql.DISPATCH_PACKET.offset("reserved2"), 8, number)

    def _call(
        self,
        commands: Section,
        *operands: Operand,
        once: bool = False,
        acquire: int = aql.NO_SCOPE,
        completion_signal: int = 0,
    ) -> None:
        """Run PM4 after all earlier packets. Every XCC runs it, unless it is to be done `once`."""
        data, nwords = self.out.data, len(commands.content) // 4
        prefix = _on_first_xcc(nwords) if once and self._target.xccs > 1 else b""
        start = data.append(prefix, COMMAND_ALIGNMENT)
        data.place(commands, operands, 4)
        self.out.stamp(_caller(len(prefix) // 4 + nwords, acquire, completion_signal), (), start)
        self.barrier()


@functools.cache
def _constant(commands: bytes) -> Section:
    template = Section(SlotTable())
    template.append(commands, 4)
    return template


@functools.cache
def _on_first_xcc(nwords: int) -> bytes:
    return packets.prebuilt(packets.PRED_EXEC, virtual_xcc_id_select=FIRST_XCC, exec_count=nwords)


@functools.lru_cache(maxsize=128)
def _caller(nwords: int, acquire: int, completion_signal: int) -> Section:
    """The packet that calls so many words, which start where its stamp's addresses count from."""
    jump = packets.prebuilt(packets.INDIRECT_BUFFER, shader_type=0, ib_size=nwords, valid=1)
    packet = PM4_IB_PACKET(
        header=aql.HEADER.encode(type=aql.VENDOR_SPECIFIC, barrier=1, acquire_scope=acquire),
        format=aql.PM4_IB,
        ib_jump_cmd=memoryview(jump).cast("I").tolist(),
        dw_cnt_remain=aql.WORDS_AFTER_JUMP,
        completion_signal=completion_signal,
    )
    template = Section(SlotTable())
    template.append(bytes(packet.raw), 4)
    template.relocate(bit=8 * PM4_IB_PACKET.offset("ib_jump_cmd") + 32, width=64, slot=IMAGE_SLOT)
    return template
