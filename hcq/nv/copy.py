"""Commands for the copy engine. The methods used here are the same from NVC6B5 to NVCAB5."""

from collections.abc import Iterator, Sequence

from hcq.encoding.expression import Operand, maximum, minimum, where
from hcq.encoding.image import ImageAddress, Recording, Section, high, low, packet_template, words_template
from hcq.encoding.layout import PacketFormat, Piece
from hcq.hal.backend import CopyEncoder
from hcq.hal.box import AxisLimits, Box, BoxLimits
from hcq.nv import methods
from hcq.nv.abi import clc6b5, clc56f
from hcq.nv.chips import Chip
from hcq.nv.methods import COPY, header

PIECE_BYTES = 1 << 31  # LINE_LENGTH_IN has 32 bits, and this keeps every piece aligned like the first
# No source says whether a pitch has a sign. There is no pitch for slices.
BOX_LIMITS = BoxLimits(PIECE_BYTES, AxisLimits((1 << 32) - 1, (1 << 31) - 1), can_fill=True)

SET_OBJECT = header(COPY, clc56f.SET_OBJECT)
OFFSETS = header(COPY, clc6b5.OFFSET_IN_UPPER, 4)
OFFSET_OUT = header(COPY, clc6b5.OFFSET_OUT_UPPER, 2)
LINE_LENGTH = header(COPY, clc6b5.LINE_LENGTH_IN)
LINES = header(COPY, clc6b5.PITCH_IN, 4)
REMAP = header(COPY, clc6b5.SET_REMAP_CONST_A, 3)
LAUNCH = header(COPY, clc6b5.LAUNCH_DMA)

_launch = clc6b5.LAUNCH_DMA.encode
NOTHING = _launch(DATA_TRANSFER_TYPE="NONE")
ORDERED = _launch(DATA_TRANSFER_TYPE="NON_PIPELINED")
OVERLAPPING = _launch(DATA_TRANSFER_TYPE="PIPELINED")
LINEAR = _launch(SRC_MEMORY_LAYOUT="PITCH", DST_MEMORY_LAYOUT="PITCH")
FLUSHED = _launch(FLUSH_ENABLE="TRUE", FLUSH_TYPE="GL")
MULTI_LINE = _launch(MULTI_LINE_ENABLE="TRUE")
REMAPPED = LINEAR | _launch(REMAP_ENABLE="TRUE")


def _release(semaphore_type: str) -> Section:
    fields = {"header": Piece(0, 32), "value": Piece(96, 32), "launch": Piece(128, 64)}
    address = {"address": (Piece(32, 32, shift=32), Piece(64, 32))}
    launch = _launch(FLUSH_ENABLE="TRUE", FLUSH_TYPE="SYS", SEMAPHORE_TYPE=semaphore_type) << 32 | LAUNCH
    preset = {"header": header(COPY, clc6b5.SET_SEMAPHORE_A, 3), "launch": launch}
    return packet_template(PacketFormat("SET_SEMAPHORE", 6, {**fields, **address}, **preset), "address", "value")


RELEASE = _release("RELEASE_ONE_WORD_SEMAPHORE")
RELEASE_WITH_TIME = _release("RELEASE_FOUR_WORD_SEMAPHORE")

# A fill is a copy whose elements are all remapped to constants, by the size of an element.
_components = clc6b5.SET_REMAP_COMPONENTS.encode
COMPONENTS = {
    1: _components(DST_X="CONST_A", COMPONENT_SIZE="ONE"),
    2: _components(DST_X="CONST_A", COMPONENT_SIZE="TWO"),
    4: _components(DST_X="CONST_A", COMPONENT_SIZE="FOUR"),
    8: _components(DST_X="CONST_A", DST_Y="CONST_B", COMPONENT_SIZE="FOUR", NUM_DST_COMPONENTS="TWO"),
}


def set_up(chip: Chip) -> list[int]:
    """What a channel runs once, before its first submission."""
    return [SET_OBJECT, chip.copy_class]


def addresses(dest: Operand, src: Operand) -> tuple[Operand, ...]:
    return OFFSETS, high(src), low(src), high(dest), low(dest)


_COPY = words_template(lambda dest, src, length, launch: (*addresses(dest, src), LINE_LENGTH, length, LAUNCH, launch))


class NvCopyEncoder(CopyEncoder):
    """A barrier costs no words: the transfer after it is launched as one that waits for those before it."""

    def __init__(self, out: Recording) -> None:
        super().__init__(out)
        self._order = ORDERED  # for the next transfer
        self._signal_in_flight = False

    def begin(self) -> None:
        self.barrier()

    def finish(self, address: Operand, value: Operand) -> None:
        self.out.stamp(RELEASE, (address, value))

    def wait(self, address: Operand, value: Operand) -> None:
        self._land_signals()
        self.out.stamp(methods.ACQUIRE, (address, value))

    def acquire(self) -> None:
        """The engine has no cache, and L2 holds only this GPU's own VRAM."""

    def signal(self, address: Operand, value: Operand) -> None:
        self.out.stamp(RELEASE, (address, value))
        if not isinstance(address, ImageAddress):  # a graph's own signals are never lowered: see `_land_signals`
            self._signal_in_flight = True

    def timestamp(self, address: Operand) -> None:
        self.out.stamp(RELEASE_WITH_TIME, (address, 0))

    def barrier(self) -> None:
        self._order = ORDERED

    def memory_barrier(self) -> None:
        self.out.emit(methods.WAIT_FOR_ENGINE, *methods.SYSTEM_MEMORY_BARRIER)

    def raw(self, words: Sequence[int]) -> None:
        # A pending barrier is normally a flag on the next transfer, which the caller's packets will not carry.
        if self._signal_in_flight or (len(self.out) and self._order == ORDERED):
            self.out.emit(methods.WAIT_FOR_ENGINE)
        self.out.raw(words)
        self._order, self._signal_in_flight = ORDERED, False

    def close(self) -> None:
        self._land_signals()

    def copy(self, dest: Operand, src: Operand, nbytes: Operand, most: int) -> None:
        for offset, length in _pieces(nbytes, most):
            self.out.stamp(_COPY, (dest + offset, src + offset, length, self._transfer(LINEAR, length)))

    def fill(self, dest: Operand, pattern: Operand, itemsize: int, nbytes: Operand, most: int) -> None:
        for offset, length in _pieces(nbytes, most):
            target = dest + offset
            self.out.emit(
                *(REMAP, low(pattern), high(pattern), COMPONENTS[itemsize]),
                *(OFFSET_OUT, high(target), low(target)),
                *(LINE_LENGTH, length >> itemsize.bit_length() - 1),  # in elements
                *(LAUNCH, self._transfer(REMAPPED, length)),
            )

    def copy_box(self, box: Box) -> None:
        self.out.emit(*addresses(box.dest, box.src), *self._lines(box, LINEAR, box.width))

    def fill_box(self, box: Box, pattern: Operand, itemsize: int) -> None:
        self.out.emit(
            *(REMAP, low(pattern), high(pattern), COMPONENTS[itemsize]),
            *(OFFSET_OUT, high(box.dest), low(box.dest)),
            *self._lines(box, REMAPPED, box.width >> itemsize.bit_length() - 1),
        )

    def _lines(self, box: Box, kind: int, length: Operand) -> tuple[Operand, ...]:
        count, dest_pitch, src_pitch = box.rows
        return LINES, src_pitch, dest_pitch, length, count, LAUNCH, self._transfer(kind | MULTI_LINE, box.nbytes)

    def _land_signals(self) -> None:
        """The host engine runs ahead of this one, so its wait could see the old value of a signal just lowered."""
        if self._signal_in_flight:
            self.out.emit(methods.WAIT_FOR_ENGINE)
            self._signal_in_flight = False

    def _transfer(self, kind: int, length: Operand) -> Operand:
        launch = where(length, kind | self._order, NOTHING)
        if isinstance(length, int):  # a patched length may be 0, and an empty transfer orders nothing
            self._order = OVERLAPPING
        return launch


def _pieces(nbytes: Operand, most: int) -> Iterator[tuple[int, Operand]]:
    end = nbytes if isinstance(nbytes, int) else most
    for offset in range(0, end, PIECE_BYTES):
        length = maximum(nbytes - offset, 0) if offset else nbytes
        yield offset, minimum(length, PIECE_BYTES) if end - offset > PIECE_BYTES else length
