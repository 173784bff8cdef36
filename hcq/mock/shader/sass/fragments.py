"""`ldmatrix`, `stmatrix` and `movmatrix`, which deal small matrices out to a warp's lanes and collect them again.

In shared memory a matrix is rows of 16 bytes. Each row has a lane that names its address, and here loads or stores it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from hcq.mock.shader.builder import Space, Word
from hcq.mock.shader.matrix import Table, describe_places, in_lanes
from hcq.mock.shader.sass.instruction import Instruction
from hcq.mock.shader.sass.memory import window_address
from hcq.mock.shader.sass.opcodes import FROM_HOPPER, Opcodes

opcode = Opcodes()

ROW_BYTES, ROWS_PER_REGISTER = 16, 8
COUNTS = {0: 1, 1: 2, 2: 4}
BYTES = 7  # among LDSM's sizes of element

# From a register, a lane and a byte, to a row in memory and a byte of that.
Layout = Callable[[Table, Table, Table], tuple[Table, Table]]


def straight(register: Table, lane: Table, byte: Table) -> tuple[Table, Table]:
    return 8 * register + lane // 4, lane % 4 * 4 + byte


def transposed_halves(register: Table, lane: Table, byte: Table) -> tuple[Table, Table]:
    return 8 * register + lane % 4 * 2 + byte // 2, lane // 4 * 2 + byte % 2


def transposed_16_by_16(register: Table, lane: Table, byte: Table) -> tuple[Table, Table]:
    return register // 2 * 16 + lane % 4 * 4 + byte, register % 2 * 8 + lane // 4


def transposed_16_by_8(register: Table, lane: Table, byte: Table) -> tuple[Table, Table]:
    return 8 * register + lane % 4 * 2 + byte % 2, byte // 2 * 8 + lane // 4


@cache
def dealing(layout: Layout, count: int) -> int:
    """For each byte of the registers, its place among the rows that the lanes have loaded."""
    row, column = layout(*np.indices((count, 32, 4)))
    return describe_places(in_lanes(row, column, 8))


@cache
def collecting(layout: Layout, count: int) -> int:
    """The reverse. The lanes that store no row get anything."""
    register, lane, byte = np.indices((count, 32, 4))
    row, column = layout(register, lane, byte)
    places = np.zeros(32 * ROW_BYTES, np.int64)
    places[in_lanes(row, column, 8) // 8] = in_lanes(lane, 4 * register + byte, 8)
    return describe_places(places)


@cache
def transposing() -> int:
    row, column = transposed_halves(*np.indices((1, 32, 4)))
    return describe_places(8 * (ROW_BYTES * row + column))


def lanes_with_rows(inst: Instruction, count: int) -> Word:
    return inst.both(inst.guard, 2 ** (ROWS_PER_REGISTER * count) - 1)


@opcode("LDSM", 0x83B)
def load_matrices(inst: Instruction) -> None:
    if inst.sm >= 100 and inst.field(75, 3) == BYTES:
        inst.expect(78, 3, 4)
        layout, count = transposed_16_by_16, inst.choice(72, 2, {0: 2, 1: 4})
    elif inst.sm >= 100 and inst.field(75, 3):
        raise inst.unsupported("packed elements of 4 or 6 bits")
    else:
        layout, count = transposed_halves if inst.flag(78) else straight, inst.choice(72, 2, COUNTS)
    _, base, offset, _ = window_address(inst, Space.SHARED, uniform=32)
    rows = inst.out.load(Space.SHARED, base, ROW_BYTES, offset=offset, guard=lanes_with_rows(inst, count), aligned=True)
    gather(inst, rows, inst.registers(16, count), dealing(layout, count))


@opcode("STSM", 0x844, sms=FROM_HOPPER)
def store_matrices(inst: Instruction) -> None:
    if inst.sm >= 100 and inst.flag(75):
        inst.expect(78, 2, 2)
        layout = transposed_16_by_8
    else:
        layout = transposed_halves if inst.flag(78) else straight
    count, rows = inst.choice(72, 2, COUNTS), inst.out.temporaries(4)
    gather(inst, inst.registers(32, count), rows, collecting(layout, count))
    _, base, offset, _ = window_address(inst, Space.SHARED, uniform=64)
    inst.out.store(Space.SHARED, base, ROW_BYTES, rows, offset=offset, guard=lanes_with_rows(inst, count), aligned=True)


@opcode("MOVM", 0x23A)
def transpose(inst: Instruction) -> None:
    if inst.field(75, 5):
        raise inst.unsupported("a shape other than 8 by 8 halves, as products of single bits use on Blackwell")
    gather(inst, inst.registers(24), inst.registers(16), transposing())


def gather(inst: Instruction, source: Sequence[Word], target: Sequence[Word], places: int) -> None:
    inst.out.gather_bytes(source, into=target, immediate=places, guard=inst.guard)
