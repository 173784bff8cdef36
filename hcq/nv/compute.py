"""Commands for the compute engine. The methods used here are the same from NVC6C0 to NVCEC0."""

import functools
from collections.abc import Sequence

from hcq.encoding.expression import Expr, Operand, minimum, where
from hcq.encoding.image import IMAGE_SLOT, Recording, constant_part, high, low
from hcq.encoding.layout import SemaphorePacket
from hcq.hal.backend import ComputeEncoder, Launch
from hcq.nv import copy, methods
from hcq.nv.abi import clc6c0
from hcq.nv.chain import Links
from hcq.nv.launch import ComputeContext, is_constant
from hcq.nv.loader import NvKernel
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
QMD_ADDRESS_SHIFT = 8

WAIT_FOR_IDLE = immediate(COMPUTE, clc6c0.WAIT_FOR_IDLE)
DROP_QMDS = immediate(COMPUTE, clc6c0.INVALIDATE_SKED_CACHES)
DROP_DATA = immediate(COMPUTE, clc6c0.INVALIDATE_SHADER_CACHES_NO_WFI, GLOBAL_DATA="TRUE", CONSTANT="TRUE")
DROP_DATA_AND_CODE = DROP_DATA | immediate(COMPUTE, clc6c0.INVALIDATE_SHADER_CACHES_NO_WFI, INSTRUCTION="TRUE")


def set_up(context: ComputeContext) -> list[int]:
    """What a channel runs once, before its first submission."""
    return [
        *copy.set_up(context.chip),  # the compute channel fills the mirror with its own copy engine
        *(SET_OBJECT, context.chip.compute_class),
        *(SHARED_WINDOW, *divmod(context.shared_window, 1 << 32)),
        *(LOCAL_WINDOW, *divmod(context.local_window, 1 << 32)),
    ]


class NvComputeEncoder(ComputeEncoder):
    """Launches overlap unless a barrier separates them. The launch after a barrier waits in one of two ways.

    If only one launch is running, its QMD can schedule the next one's, and the engine never drains. Such a link
    orders only those two, so the second is held back until it is clear that no other launch runs beside it.
    Otherwise the host engine waits for idle.
    """

    def __init__(self, out: Recording, context: ComputeContext, progress: int, mirror_address: int) -> None:
        super().__init__(out)
        self._context = context
        self._progress = progress
        self._mirror_address = mirror_address
        self._mirror: Mirror | None = None
        self._base = IMAGE_SLOT  # the slot with the address of the launches' data: the image or its mirror
        self._send_words = constant_part((SEND_QMD, 0, SEND_ACTION, context.options.launch_action))
        self._links = Links()
        self._launches = 0
        self._reported = False  # whether the progress word will need clearing
        self._busy = False  # whether work may be running
        self._barrier = False  # whether the next launch must wait for that work
        self._tail: int | None = None  # the QMD of the only running launch, if a successor can be linked to it
        self._held: int | None = None  # the last launch's QMD, which waits to be linked to the tail or sent

    @functools.cached_property
    def _progress_packet(self) -> SemaphorePacket:
        return methods.RELEASE.at(self._progress)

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
        self._end_chain()
        self.out.semaphore(methods.ACQUIRE, address, value)

    def acquire(self) -> None:
        self._end_chain()
        self.out.emit(DROP_DATA)

    def signal(self, address: Operand, value: Operand) -> None:
        self._release(address, value, methods.RELEASE)

    def timestamp(self, address: Operand) -> None:
        self._release(address, 0, methods.RELEASE_WITH_TIME)

    def barrier(self) -> None:
        self._link_held()
        self._barrier = self._busy

    def memory_barrier(self) -> None:
        self._link_held()
        self.out.emit(methods.WAIT_FOR_ENGINE, *methods.SYSTEM_MEMORY_BARRIER, DROP_DATA_AND_CODE)
        self._now_idle()

    def raw(self, words: Sequence[int]) -> None:
        self._end_chain()
        if self._barrier:
            self.out.emit(methods.WAIT_FOR_ENGINE)
        self.out.raw(words)
        self._busy, self._barrier = True, False

    def close(self) -> None:
        self._link_held()
        if self._links:
            self._links.write(self.out.data, self._context.qmd, self._context.options.chain_action, self._progress)
        if self._mirror:
            self._mirror.close()
        if self._reported:
            self._release(self._progress, 0, methods.RELEASE)

    def call(self, address: Operand, nwords: Operand) -> None:
        """No method is needed: the ring gives these commands a GPFIFO entry of their own."""

    def expect(self, launches: int) -> None:
        if launches >= LEAST_LAUNCHES and self._context.options.mirror:
            self._fill_mirror()

    def launch(self, launch: Launch) -> int:
        assert isinstance(launch.code, NvKernel)
        data = self.out.data
        if self._mirror and len(data.content) > self._mirror.limit:
            self._link_held()
            self._report(self._launches)
            self._fill_mirror()
        qmd = self._context.describe(data, launch, self._base)
        if self._mirror:
            self._mirror.end = len(data.content)
        always_runs = is_constant(launch.grid)
        if self._held is not None:
            self._end_chain()
        if self._barrier and self._tail is not None and always_runs:
            self._held = qmd
        else:
            alone = self._barrier or not self._busy
            if self._barrier or (alone and self._launches):
                self._report(self._launches)
            self._send(qmd, None if always_runs else launch)
            self._tail = qmd if alone and always_runs and self._context.options.chain else None
        self._busy, self._barrier = True, False
        self._launches += 1
        return qmd + self._context.bank_offset + launch.code.parameter_base

    def _fill_mirror(self) -> None:
        if self._mirror:
            self._mirror.close()
        self._mirror = Mirror(self.out, self._mirror_address)
        self._base = self._mirror.base
        self.out.emit(DROP_QMDS, DROP_DATA)
        self._now_idle()

    def _send(self, qmd: int, unless_empty: Launch | None = None) -> None:
        out = self.out
        address_word = len(out) + 1
        if unless_empty is None:
            out.raw(self._send_words)
        else:
            sizes: list[Operand] = [size for size in unless_empty.grid if isinstance(size, Expr)]
            smallest = functools.reduce(minimum, sizes)
            out.emit(SEND_QMD, 0, SEND_ACTION, where(smallest, self._context.options.launch_action, NO_ACTION))
        out.relocate(bit=32 * address_word, width=32, slot=self._base, addend=qmd, shift=QMD_ADDRESS_SHIFT)

    def _link_held(self) -> None:
        """Whatever comes next waits for the held launch, so that launch can be the tail's only successor."""
        if self._held is not None and self._tail is not None:
            self._links.add(self._tail, self._held, self._base, self._launches - 1)
            self._tail, self._held = self._held, None
            self._reported = True

    def _end_chain(self) -> None:
        """Whatever comes next does not wait for the held launch, but must still wait for the work before it."""
        if self._held is not None:
            self._report(self._launches - 1)
            self._send(self._held)
        self._tail = self._held = None

    def _report(self, finished: int) -> None:
        """Wait for idle, and note how many launches have finished."""
        self.out.raw(self._progress_packet.with_value(finished))
        self._reported = True

    def _release(self, address: Operand, value: Operand, packet: SemaphorePacket) -> None:
        self._link_held()
        self.out.semaphore(packet, address, value)
        self._now_idle()

    def _now_idle(self) -> None:
        self._busy = self._barrier = False
        self._tail = None
