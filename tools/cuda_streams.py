"""Forms of NVIDIA's compute commands that hcq does not send, for the experiments of cuda_variants.py.

Each serves those experiments' kernels and rows, and is not fit for other work. None has run on a GPU.
"""

from collections.abc import Iterator

from hcq.encoding.expression import Operand
from hcq.encoding.image import Recording, Section, high, low
from hcq.hal.backend import Dispatch
from hcq.nv import compute, qmd
from hcq.nv.abi import clc6c0, clc56f, clcbc0
from hcq.nv.compute import NvComputeEncoder
from hcq.nv.methods import COMPUTE, header

_FIELDS = qmd.TABLES[4].fields
GPU_MEMBAR = _FIELDS["CWD_MEMBAR_TYPE"].values["L1_MEMBAR"]
DECREMENT = _FIELDS["DEPENDENT_QMD_ACTION"].values["QMD_DECREMENT_DEPENDENCE"]
ONE_WORD = _FIELDS["RELEASE_STRUCTURE_SIZE"].values["SEMAPHORE_ONE_WORD"]
SYSTEM_MEMBAR = _FIELDS["RELEASE_MEMBAR_TYPE"].values["FE_SYSMEMBAR"]
INLINE_QMD_BYTES = {3: 256, 4: 384, 5: 384}


class Stream(NvComputeEncoder):
    least_qmd_version = 3

    def _set(self, offset: int, **fields: Operand) -> None:
        self.out.data.put(offset, self._context.qmd, **fields)

    def _pairs(self) -> Iterator[tuple[int, int]]:
        """The offsets of the two QMDs of each link."""
        return zip(self._links[0::4], self._links[1::4], strict=True)


class LightLinks(Stream):
    """No count, and a barrier for this GPU alone. The last QMD of a chain keeps the system's."""

    def close(self) -> None:
        super().close()
        chasing = {"CWD_MEMBAR_TASK_CHASING_ENABLE": 1} if self._context.chip.qmd_version > 3 else {}
        for first, _ in self._pairs():
            self._set(first, RELEASE_ENABLE=0, CWD_MEMBAR_TYPE=GPU_MEMBAR, **chasing)


class CountedLinks(Stream):
    """With the fields that libcuda sets. Which QMD gets which is inferred from their names, not taken from a trace."""

    def close(self) -> None:
        super().close()
        linked = {second for _, second in self._pairs()}
        for first, second in self._pairs():
            self._set(first, DEPENDENT_QMD_ACTION=DECREMENT, SELF_COPY_ON_COMPLETION=1)
            self._set(second, DEPENDENCE_COUNTER=1, SELF_COPY_ON_COMPLETION=1)
            if first not in linked:
                self._set(first, REQUIRE_SCHEDULING_PCAS=1)


class LatchedLinks(Stream):
    """A kernel starts before the one before it has ended, so it must begin with `griddepcontrol.wait`."""

    least_qmd_version = 4

    def close(self) -> None:
        super().close()
        for latch, (first, second) in enumerate(self._pairs(), 1):
            self._set(first, ARRIVE_AT_LATCH_VALID=1, ARRIVE_AT_LATCH_ID=latch)
            self._set(first, ENABLE_PROGRAM_PRE_EXIT=1, PRE_EXIT_AT_LAST_CTA_LAUNCH=1)
            self._set(second, WAIT_ON_LATCH_VALID=1, WAIT_ON_LATCH_ID=latch)
            self._set(
                second, LATCH_ACQUIRE_INVALIDATE_SHADER_DATA_CACHE=1, LATCH_ACQUIRE_INVALIDATE_TEXTURE_DATA_CACHE=1
            )


class OwnRelease(Stream):
    """A signal after a queue's only launch is released by its QMD, without the host engine's wait for idle."""

    _last_qmd = 0

    def _send(self, offset: int, action: Operand) -> None:
        super()._send(offset, action)
        self._last_qmd = offset

    def signal(self, address: Operand, value: Operand) -> None:
        if self._launches != 1 or not self._running:
            super().signal(address, value)
            return
        barrier = "RELEASE_MEMBAR_TYPE" if self._context.chip.qmd_version > 3 else "RELEASE0_MEMBAR_TYPE"
        self._set(self._last_qmd, RELEASE_ENABLE=1, RELEASE_STRUCTURE_SIZE=ONE_WORD, **{barrier: SYSTEM_MEMBAR})
        self._set(self._last_qmd, RELEASE_SEMAPHORE0_ADDR=address, RELEASE_SEMAPHORE0_PAYLOAD_LOWER=value)


class NoFirstWait(Stream):
    """Every submission ends with a wait for idle, so the next need not start with one."""

    def begin(self) -> None:
        self.out.emit(compute.DROP_QMDS, compute.DROP_DATA_AND_CODE)


class KeepsCode(Stream):
    """Right as long as no code is loaded."""

    def begin(self) -> None:
        self.out.emit(compute.WAIT_FOR_IDLE, compute.DROP_QMDS, compute.DROP_DATA)


class InlineLaunch(Stream):
    """The bank and the QMD of an eager launch come among the commands, and the engine writes them to the mirror."""

    _is_graph = False

    def expect(self, launches: int) -> None:
        self._is_graph = True
        super().expect(launches)

    def launch(self, launch: Dispatch, arguments: tuple[object, ...] = ()) -> None:
        if self._is_graph or self._launches:
            super().launch(launch, arguments)
            return
        context, address, slots = self._context, self._mirror_address, self.out.slots
        described, bank = context.describe(launch, slots), context.bank_offset
        bank_bytes, qmd_bytes = len(described.content) - bank, INLINE_QMD_BYTES[context.chip.qmd_version]
        commands = Recording(Section(slots))
        commands.emit(
            header(COMPUTE, clc6c0.LINE_LENGTH_IN, 4), bank_bytes, 1, high(address + bank), low(address + bank)
        )
        transfer = clc6c0.LAUNCH_DMA.encode(
            DST_MEMORY_LAYOUT="PITCH", COMPLETION_TYPE="FLUSH_ONLY", SYSMEMBAR_DISABLE=1
        )
        then_data = clc56f.DMA.encode(
            SEC_OP="ONE_INC",
            METHOD_SUBCHANNEL=COMPUTE,
            METHOD_ADDRESS=clc6c0.LAUNCH_DMA.number >> 2,
            METHOD_COUNT=1 + bank_bytes // 4,
        )
        commands.emit(then_data, transfer)
        _append_part(commands, described, bank, bank_bytes)
        size = clcbc0.SET_INLINE_QMD_ADDRESS_A.encode(INLINE_SIZE=f"INLINE_{qmd_bytes}")
        commands.emit(header(COMPUTE, clc6c0.SET_INLINE_QMD_ADDRESS_A, 2 + qmd_bytes // 4), size, address >> 8)
        _append_part(commands, described, 0, qmd_bytes)
        self.out.stamp(commands, arguments, 0, slots.index(address))
        self._launches = self._running = 1


def _append_part(commands: Section, source: Section, start: int, nbytes: int) -> None:
    moved_bits = 8 * (commands.append(bytes(source.content[start : start + nbytes]), 4) - start)
    for bit, *rest in source.relocations():
        if start <= bit // 8 < start + nbytes:
            commands.relocate(bit + moved_bits, *rest)
