"""Hopper's `wgmma`: four warps multiply together, with B and perhaps A in shared memory.

Each warp works out its own 16 rows of D, at once. The sanitizer treats the work as pending until the wait for it.
"""

from functools import cache

import numpy as np

from hcq.mock.shader import matrix
from hcq.mock.shader.builder import TRUE, Completion, Row, Word
from hcq.mock.shader.matrix import Element, Fragment, describe_product
from hcq.mock.shader.sass.instruction import LAST, TRUE_PREDICATE, A, Instruction
from hcq.mock.shader.sass.matrix import (
    HALF_TYPES,
    WARP_BITS,
    factor,
    fragment_registers,
    negated,
    refuse_sparse,
    sums,
)
from hcq.mock.shader.sass.opcodes import Opcodes

opcode = Opcodes()

HOPPER = [90]
WARP_ROWS, DEPTH_BITS = 16, 256
A_IN_REGISTERS = 6  # the form
INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))


def shared_factor(element: Element, lines: int, transposed: bool) -> Fragment:
    """As `sass_load_factor` gives it."""
    depth = DEPTH_BITS // element.bits
    line, k = np.indices((lines, depth))
    number = (line // 8 * depth + k) * 8 + line % 8 if transposed else line * depth + k
    return Fragment(element, number * element.bits)


@cache
def describe(n: int, a: Element, b: Element, c: Element, a_in_registers: bool, transposed: tuple[bool, bool]) -> int:
    left = factor(a, WARP_ROWS, DEPTH_BITS // a.bits) if a_in_registers else shared_factor(a, WARP_ROWS, transposed[0])
    return describe_product(left, shared_factor(b, n, transposed[1]), sums(c, WARP_ROWS, n))


def accumulates(inst: Instruction) -> Word:
    """PTX's scale-d, as a uniform predicate that is numbered backwards."""
    number = TRUE_PREDICATE - inst.field(87, 3)
    value = TRUE if number == TRUE_PREDICATE else inst.predicate_row(number, uniform=True)
    return inst.inverse(value) if inst.flag(90) else value


def multiply(inst: Instruction, n: int, a: Element, b: Element, c: Element) -> None:
    out, a_in_registers = inst.out, inst.form == A_IN_REGISTERS
    refuse_sparse(inst, 73)
    transposed = (not a_in_registers and inst.flag(61), inst.flag(62)) if a.bits == 16 else (False, False)
    target = fragment_registers(inst, 16, WARP_ROWS * n, c)
    addend = fragment_registers(inst, LAST.low, WARP_ROWS * n, c)
    adds = accumulates(inst)
    descriptors = inst.uniform_registers(32 if a_in_registers else 24, 4)
    left = inst.registers(A.low, 4) if a_in_registers else out.temporaries(4)
    negate = a.name[0] not in "iu" and inst.flag(72) != inst.flag(63)
    if any(isinstance(word, Row) for word in target):  # one that writes RZ only commits
        if not a_in_registers:
            first = out.multiply(out.bit_and(out.wave_index(), 3), WARP_ROWS)
            out.sass_load_factor(descriptors[:2], first, into=left, immediate=transposed[0], guard=inst.guard)
        right = out.temporaries(n * DEPTH_BITS // WARP_BITS)
        out.sass_load_factor(descriptors[2:], 0, into=right, immediate=transposed[1], guard=inst.guard)
        options = {"immediate": describe(n, a, b, c, a_in_registers, transposed), "guard": inst.guard}
        left = negated(inst, left, a) if negate else left
        out.matrix_product(left, right, addend, adds, into=target, **options)
        out.hold_until_wait(target, guard=inst.guard)
    if inst.choice(84, 3, {0: True, 7: False}):
        out.commit_group(immediate=Completion.PRODUCTS, guard=inst.guard)
        # The four warps keep step: kernels let one thread hand back shared memory that all of them have read.
        out.warpgroup_barrier(guard=inst.guard)


@opcode("HGMMA", 0x9F0, 0xDF0, sms=HOPPER)
def multiply_halves(inst: Instruction) -> None:
    element = inst.choice(76, 2, HALF_TYPES)
    inst.expect(58, 1, element == matrix.TF32)  # a depth of 8
    multiply(inst, 8 * inst.field(53, 5) + 8, element, element, matrix.F32 if inst.flag(75) else matrix.F16)


@opcode("QGMMA", 0x9F3, 0xDF3, sms=HOPPER)
def multiply_quarters(inst: Instruction) -> None:
    a, b = (matrix.E5M2 if inst.flag(bit) else matrix.E4M3 for bit in (76, 77))
    multiply(inst, 8 * inst.field(53, 5) + 8, a, b, matrix.F32 if inst.flag(75) else matrix.F16)


@opcode("IGMMA", 0x9F1, 0xDF1, sms=HOPPER)
def multiply_integers(inst: Instruction) -> None:
    a, b = (matrix.I8 if inst.flag(bit) else matrix.U8 for bit in (76, 82))
    n = inst.choice(53, 6, {3 * number: width for number, width in enumerate(INTEGER_WIDTHS)})
    multiply(inst, n, a, b, matrix.SATURATING_I32 if inst.flag(75) else matrix.I32)


@opcode("BGMMA", 0x9F2, 0xDF2, sms=HOPPER)
def multiply_bits(inst: Instruction) -> None:
    inst.expect(77, 4, 0b1010)  # .AND.POPC
    multiply(inst, inst.choice(53, 5, dict(enumerate(INTEGER_WIDTHS))), matrix.BIT, matrix.BIT, matrix.I32)


@opcode("WARPGROUP", 0x9C5, sms=HOPPER)
def fence_or_wait(inst: Instruction) -> None:
    """.ARRIVE orders register accesses, which here are in order anyway."""
    if inst.flag(80):  # .DEPBAR.LE
        inst.expect(47, 1, 1)
        inst.out.wait_groups(inst.field(72, 3), immediate=Completion.PRODUCTS, guard=inst.guard)
