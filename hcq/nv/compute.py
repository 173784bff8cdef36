"""Commands for the compute engine. The methods used here are the same from NVC6C0 to NVCEC0."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hcq.encoding.expression import Expr, Operand, minimum, where
from hcq.encoding.image import IMAGE_SLOT, Recording, Section, constant_part, high, low, words_template
from hcq.hal.backend import Dispatch, Launches, UnrollingEncoder, check_unrolled_size
from hcq.hal.indirect import GridSource
from hcq.nv import copy, methods
from hcq.nv.abi import clc6c0
from hcq.nv.chain import Links
from hcq.nv.launch import ALIGNMENT, ComputeContext
from hcq.nv.methods import COMPUTE, header, immediate
from hcq.nv.mirror import LEAST_LAUNCHES, Mirror

SET_OBJECT = header(COMPUTE, clc6c0.SET_OBJECT)
SHARED_WINDOW = header(COMPUTE, clc6c0.SET_SHADER_SHARED_MEMORY_WINDOW_A, 2)
LOCAL_WINDOW = header(COMPUTE, clc6c0.SET_SHADER_LOCAL_MEMORY_WINDOW_A, 2)
LOCAL_MEMORY = header(COMPUTE, clc6c0.SET_SHADER_LOCAL_MEMORY_A, 2)
LOCAL_MEMORY_SIZE = header(COMPUTE, clc6c0.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A, 3)
SEND_QMD = header(COMPUTE, clc6c0.SEND_PCAS_A)
SEND_ACTION = header(COMPUTE, clc6c0.SEND_SIGNALING_PCAS2_B)
NO_ACTION = clc6c0.SEND_SIGNALING_PCAS2_B.encode(PCAS_ACTION="NOP")
RELOADING_ACTION = clc6c0.SEND_SIGNALING_PCAS2_B.encode(PCAS_ACTION="INVALIDATE_COPY_SCHEDULE")
QMD_ADDRESS_SHIFT = 8
RENDER_ENABLE = header(COMPUTE, clc6c0.SET_RENDER_ENABLE_A, 3)
IF_NOT_EQUAL = clc6c0.SET_RENDER_ENABLE_C.encode(MODE="RENDER_IF_NOT_EQUAL")
ALWAYS = clc6c0.SET_RENDER_ENABLE_C.encode(MODE="TRUE")
SHARED_PIECE_BYTES = 4 << 20  # of rounds, for one GPFIFO entry
MOST_SHARED_PIECES = 64  # after which later loops stay in the image, since one submission must fit the ring's entries

WAIT_FOR_IDLE = immediate(COMPUTE, clc6c0.WAIT_FOR_IDLE)
DROP_QMDS = immediate(COMPUTE, clc6c0.INVALIDATE_SKED_CACHES)
DROP_DATA = immediate(COMPUTE, clc6c0.INVALIDATE_SHADER_CACHES_NO_WFI, GLOBAL_DATA="TRUE", CONSTANT="TRUE")
DROP_DATA_AND_CODE = DROP_DATA | immediate(COMPUTE, clc6c0.INVALIDATE_SHADER_CACHES_NO_WFI, INSTRUCTION="TRUE")

_DROP_DATA = constant_part([DROP_DATA])
_SEND = words_template(lambda action: (SEND_QMD, 0, SEND_ACTION, action))
_SEND.relocate(bit=32, width=32, slot=IMAGE_SLOT, shift=QMD_ADDRESS_SHIFT)


def set_up(context: ComputeContext) -> list[int]:
    """What a channel runs once, before its first submission."""
    return [
        *copy.set_up(context.chip),  # the compute channel fills the mirror with its own copy engine
        *(SET_OBJECT, context.chip.compute_class),
        *(SHARED_WINDOW, *divmod(context.shared_window, 1 << 32)),
        *(LOCAL_WINDOW, *divmod(context.local_window, 1 << 32)),
    ]


@dataclass(frozen=True, slots=True)
class EncodedLaunch:
    template: Section  # of its QMD and bank
    action: Operand  # with which it is sent
    can_link: bool  # a link cannot skip an empty grid


class NvComputeEncoder(UnrollingEncoder):
    """Launches overlap unless a barrier separates them. A launch after a barrier waits in one of two ways.

    If all that it needs and that may still run is one chain of launches, the last QMD of that chain schedules it, and
    the engine never drains. Several chains can run side by side. Otherwise the host engine waits for idle.

    That wait must not cover the launches since the last barrier, or they would not overlap those after it. So their
    links are held back until the next barrier, and if the wait comes first, they are sent after it instead.
    """

    def __init__(self, out: Recording, context: ComputeContext, progress: int, mirror_address: int) -> None:
        super().__init__(out)
        self._context = context
        self._progress = progress
        self._mirror_address = mirror_address
        self._mirror: Mirror | None = None
        self._base = IMAGE_SLOT  # the slot with the address of the launches' data: the image or its mirror
        self._side_chains = context.options.side_chains
        self._encoded: dict[Dispatch, EncodedLaunch] = {}
        self._links = Links()
        self._held: list[int] = []  # as `Links` has them
        self._launches = 0
        self._ended = 0  # so many of the first launches are known to have ended
        self._running = 0  # the chains, and runs of the user's packets, that may not have
        self._barrier = False  # whether some of those stand before a barrier
        self._tails: dict[int, int] = {}  # by their number: the QMDs of launches that a successor can be linked to
        self._reported = False  # whether the progress word will need clearing
        self._repeats = False  # whether these commands are those of a loop

    def begin(self) -> None:
        context = self._context
        self._link_held()
        self.out.emit(WAIT_FOR_IDLE)
        if context.local_memory:
            address, per_tpc = context.local_memory
            self.out.emit(
                *(LOCAL_MEMORY, high(address), low(address)),
                *(LOCAL_MEMORY_SIZE, high(per_tpc), low(per_tpc), context.local_count),
            )
        self.out.emit(DROP_QMDS, DROP_DATA_AND_CODE)
        self._now_idle()

    def finish(self, address: Operand, value: Operand) -> None:
        self.signal(address, value)

    def wait(self, address: Operand, value: Operand) -> None:
        self._end_chains()
        self.out.stamp(methods.ACQUIRE, (address, value))

    def acquire(self) -> None:
        self._end_chains()
        self.out.append_packet(_DROP_DATA)

    def signal(self, address: Operand, value: Operand) -> None:
        self._release(address, value, methods.RELEASE)

    def timestamp(self, address: Operand) -> None:
        self._release(address, 0, methods.RELEASE_WITH_TIME)

    def barrier(self) -> None:
        self._link_held()
        self._barrier = self._running > 0

    def memory_barrier(self) -> None:
        self._link_held()
        self.out.emit(methods.WAIT_FOR_ENGINE, *methods.SYSTEM_MEMORY_BARRIER, DROP_DATA_AND_CODE)
        self._now_idle()

    def raw(self, words: Sequence[int]) -> None:
        self._end_chains()
        if self._barrier:
            self.out.emit(methods.WAIT_FOR_ENGINE)
        self.out.raw(words)
        self._running, self._barrier = self._running + 1, False

    def close(self) -> None:
        self._link_held()
        if self._links:
            self._links.write(self.out.data, self._context.qmd, self._context.options.chain_action, self._progress)
        if self._mirror:
            self._mirror.close()
        if self._reported or self._links:
            self._release(self._progress, 0, methods.RELEASE)

    def call(self, address: Operand, nwords: Operand) -> None:
        """No method is needed: the ring gives these commands a GPFIFO entry of their own."""

    def clear(self, address: Operand) -> None:
        self.out.stamp(methods.RELEASE_AT_ONCE, (address, 0))

    def flush(self) -> None:
        self._link_held()
        self.out.emit(methods.WAIT_FOR_ENGINE, *methods.SYSTEM_MEMORY_BARRIER, DROP_DATA)
        self._now_idle()

    def gate(self, address: Operand | None) -> None:
        """It governs what is sent. A skipped launch takes its chain with it, so no link may lead past a gate."""
        self._link_held()
        self._tails.clear()
        condition = (0, 0, ALWAYS) if address is None else (high(address), low(address), IF_NOT_EQUAL)
        self.out.emit(RENDER_ENABLE, *condition)

    @contextlib.contextmanager
    def repeat(self, rounds: int) -> Iterator[None]:
        start, outer = self.out.mark(), (self._repeats, self._encoded)
        self._repeats, self._encoded = True, self._encoded if self._repeats else {}
        yield
        self._repeats, self._encoded = outer
        nbytes = len(self.out.content) - start.content
        check_unrolled_size(self._context.chip.arch, rounds, nbytes)
        can_share = self.out.settle(start) and not self._repeats and len(self.out.shared) < MOST_SHARED_PIECES
        if can_share and nbytes <= SHARED_PIECE_BYTES:
            self._share(bytes(self.out.content[start.content :]), rounds - 1)
        else:
            self.out.repeat(start, rounds - 1)

    def expect(self, launches: int) -> None:
        if launches >= LEAST_LAUNCHES and self._context.options.mirror:
            self._fill_mirror()

    def launch_run(self, launches: Launches, run: range) -> None:
        data, (dispatches, arguments, barriers, needs) = self.out.data, launches
        content, held, tails, known, first = data.content, self._held, self._tails, self._encoded, run.start
        leaders, outsiders = needs if needs and self._side_chains else ((), ())
        for index in run:
            if barriers[index] and index > first:  # as `barrier`
                self._links += held
                held.clear()
                self._barrier = self._running > 0
            encoded, number = known.get(dispatches[index]) or self._encode(dispatches[index]), self._launches
            if self._mirror and len(content) > self._mirror.limit:
                self._renew_mirror(self._mirror)
            qmd = data.place(encoded.template, arguments[index], ALIGNMENT, self._base)
            if self._mirror:
                self._mirror.end = len(content)
            if leaders:
                leader, can_follow = leaders[index], outsiders[index] < self._ended
                waits = leader >= self._ended or not can_follow
            else:
                leader, waits, can_follow = number - 1, self._barrier, self._running == 1 and not self._held
            if waits and can_follow and encoded.can_link and leader in tails:
                held += tails.pop(leader), qmd, self._base, number
            else:
                if waits or (not self._running and (number or self._repeats)):
                    self._drain()
                self._send(qmd, encoded.action)
            if encoded.can_link:
                tails[number] = qmd
            self._launches = number + 1

    def launch_indirect(
        self, launch: Dispatch, arguments: tuple[object, ...], preparer: Dispatch, source: GridSource
    ) -> None:
        """As in NVK, the QMD is sent whatever its grid, and the scheduler passes over an empty one."""
        context, data = self._context, self.out.data
        staged = source.stage(
            data, context.describe(launch, data.slots), arguments, context.grid_places(launch.cluster)
        )
        if self._mirror and len(data.content) > self._mirror.limit:
            self._renew_mirror(self._mirror)
        qmd = data.place(context.describe(preparer, data.slots), staged, ALIGNMENT, self._base)
        if self._mirror:
            self._mirror.end = len(data.content)
        self._link_held()
        self._drain()
        self.out.stamp(_SEND, (context.options.launch_action,), qmd, self._base)
        self.out.emit(methods.WAIT_FOR_ENGINE, *methods.SYSTEM_MEMORY_BARRIER, DROP_QMDS, DROP_DATA)
        self.out.emit(SEND_QMD, source.area >> QMD_ADDRESS_SHIFT, SEND_ACTION, RELOADING_ACTION)
        self._launches, self._running = self._launches + 1, 1

    def _encode(self, launch: Dispatch) -> EncodedLaunch:
        options, template = self._context.options, self._context.describe(launch, self.out.slots)
        unknown: list[Operand] = [size for size in launch.config.grid if isinstance(size, Expr)]
        # A loop sends an empty grid as it is, as NVK does, since an action would have to be patched in every round.
        least = functools.reduce(minimum, unknown) if unknown and not self._repeats else 1
        action = where(least, options.launch_action, NO_ACTION)
        self._encoded[launch] = encoded = EncodedLaunch(template, action, bool(options.chain) and not unknown)
        return encoded

    def _share(self, one_round: bytes, rounds: int) -> None:
        """Keep these rounds out of the images, so that a new image costs no more for a higher bound."""
        together = SHARED_PIECE_BYTES // len(one_round)
        piece = one_round * min(rounds, together)
        for done in range(0, rounds, together):
            self.out.call_shared(piece, min(rounds - done, together) * len(one_round) // 4)

    def _renew_mirror(self, full: Mirror) -> None:
        if self._repeats:  # the next round needs what it holds, so further launches are read from the image
            full.close()
            self._mirror, self._base = None, IMAGE_SLOT
        else:
            self._link_held()
            self._report(self._launches)
            self._fill_mirror()

    def _fill_mirror(self) -> None:
        if self._mirror:
            self._mirror.close()
        self._mirror = Mirror(self.out, self._mirror_address)
        self._base = self._mirror.base
        self.out.emit(DROP_QMDS, DROP_DATA)
        self._now_idle()

    def _send(self, qmd: int, action: Operand) -> None:
        self.out.stamp(_SEND, (action,), qmd, self._base)
        self._running += 1

    def _link_held(self) -> None:
        """Whatever comes next may wait for the held launches."""
        if self._held:
            self._links += self._held
            self._held.clear()

    def _drain(self) -> None:
        """Wait for all but the held launches, and send those."""
        qmds = dict(zip(self._held[3::4], self._held[1::4], strict=True)) if self._held else {}
        finished = min(qmds) if qmds else self._launches
        self._report(finished)
        self._held.clear()
        self._ended, self._running, self._barrier = finished, 0, False
        self._tails.clear()
        self._tails.update(qmds)
        for qmd in qmds.values():
            self._send(qmd, self._context.options.launch_action)

    def _end_chains(self) -> None:
        """Before a command that holds back only what is sent after it, and not what is linked."""
        if self._held:
            self._drain()
        self._tails.clear()

    def _report(self, finished: int) -> None:
        """Wait for idle, and note how many launches have finished."""
        self.out.stamp(methods.RELEASE, (self._progress, finished))
        self._reported = True

    def _release(self, address: Operand, value: Operand, packet: Section) -> None:
        self._link_held()
        self.out.stamp(packet, (address, value))
        self._now_idle()

    def _now_idle(self) -> None:
        self._ended, self._running, self._barrier = self._launches, 0, False
        self._tails.clear()
