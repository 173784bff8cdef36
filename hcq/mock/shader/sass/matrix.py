"""A warp's matrix products: `mma.sync`."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from hcq.mock.shader import matrix
from hcq.mock.shader.builder import TRUE, Rounding, Word
from hcq.mock.shader.matrix import Element, Fragment, Table, describe_product, in_lanes
from hcq.mock.shader.sass.instruction import LAST, SIGN, WIDE, A, Instruction, Slot
from hcq.mock.shader.sass.opcodes import BEFORE_BLACKWELL, BEFORE_HOPPER, Opcodes

opcode = Opcodes()
opcode.refuse("a block-scaled matrix instruction", 0x07A, 0x07F)
opcode.refuse("a tensor memory instruction (tcgen05)", *range(0x1E3, 0x1F0))

WARP_BITS = 32 * 32
SIGNS = {32: SIGN, 16: 0x8000_8000, 8: 0x8080_8080}  # of the elements in a word, by their bits
HALF_TYPES = {0: matrix.F16, 1: matrix.BF16, 2: matrix.TF32}
QUARTER_TYPES = {0: matrix.E4M3, 1: matrix.E5M2, 3: matrix.E3M2, 4: matrix.E2M3, 5: matrix.E2M1}
ROW_BY_COLUMN = 0b10


class Shape(NamedTuple):
    m: int
    n: int
    k: int


def in_quads(lines: int, length: int, run: int, bits: int) -> Table:
    """Four lanes share a line, and take turns at `run` elements of it. Line 8 has the lanes of line 0."""
    line, position = np.indices((lines, length))
    turn = position // (4 * run) * (lines // 8) + line // 8
    return in_lanes(line % 8 * 4 + position // run % 4, turn * run + position % run, bits)


def factor(element: Element, lines: int, depth: int) -> Fragment:
    return Fragment(element, in_quads(lines, depth, max(32 // element.bits, 1), element.bits))


def sums(element: Element, m: int, n: int) -> Fragment:
    return Fragment(element, in_quads(m, n, 2, element.bits))


@cache
def describe(shape: Shape, a: Element, b: Element, c: Element) -> int:
    m, n, k = shape
    return describe_product(factor(a, m, k), factor(b, n, k), sums(c, m, n))


def fragment_registers(inst: Instruction, low: int, elements: int, element: Element) -> Sequence[Word]:
    return inst.registers(low, elements * element.bits // WARP_BITS)


def negated(inst: Instruction, words: Sequence[Word], element: Element) -> list[Word]:
    if element in (matrix.E3M2, matrix.E2M3, matrix.E2M1):
        raise inst.unsupported(f"a negated {element.name} operand")
    return [inst.out.bit_xor(word, SIGNS[element.bits]) for word in words]


def refuse_sparse(inst: Instruction, bit: int) -> None:
    if inst.flag(bit):
        raise inst.unsupported("a sparse operand (.SP)")


class Multiplication:
    """D = A B + C. The operands start out as the instruction's registers, and modifiers replace them."""

    def __init__(self, inst: Instruction, shape: Shape, a: Element, b: Element, c: Element) -> None:
        m, n, k = shape
        if k * a.bits not in (128, 256) and a != matrix.F64:
            raise inst.unsupported(f"a depth of {k}, which its type does not have")
        self.inst, self.elements, self.product = inst, {A: a, WIDE: b}, describe(shape, a, b, c)
        self.operands = {
            slot: fragment_registers(inst, slot.low, count, element)
            for slot, count, element in ((A, m * k, a), (WIDE, n * k, b), (LAST, m * n, c))
        }
        self.target = fragment_registers(inst, 16, m * n, c)

    def apply_negations(self) -> "Multiplication":
        for slot, element in self.elements.items():
            if self.inst.negated(slot):
                self.operands[slot] = negated(self.inst, self.operands[slot], element)
        return self

    def emit(self, rounding: Rounding = Rounding.NEAREST_EVEN) -> None:
        inst = self.inst
        options = {"immediate": self.product, "guard": inst.guard, "rounding": rounding}
        inst.out.matrix_product(*self.operands.values(), TRUE, into=self.target, **options)


@opcode("HMMA", 0x23C)
def multiply_halves(inst: Instruction) -> None:
    refuse_sparse(inst, 73)
    element = inst.choice(82, 2, HALF_TYPES)
    depth = inst.choice(78, 1, {0: 16} if inst.flag(75) else {0: 8, 1: 4})
    result = matrix.F32 if inst.flag(76) else matrix.F16
    Multiplication(inst, Shape(16, 8, depth), element, element, result).apply_negations().emit()


@opcode("QMMA", 0x27A, sms=[89, 120])
def multiply_quarters(inst: Instruction) -> None:
    refuse_sparse(inst, 80)
    inst.expect(73, 2, ROW_BY_COLUMN)
    types = []
    for low, high in ((78, 82), (79, 84)):
        number = inst.field(low, 1) | (inst.field(high, 2) << 1 if inst.sm == 120 else 0)
        if number not in QUARTER_TYPES:
            raise inst.unsupported("an unknown type")
        types.append(QUARTER_TYPES[number])
    shape, result = Shape(16, 8, 32 if inst.flag(75) else 16), matrix.F32 if inst.flag(77) else matrix.F16
    Multiplication(inst, shape, types[0], types[1], result).apply_negations().emit()


@opcode("IMMA", 0x237)
def multiply_integers(inst: Instruction) -> None:
    refuse_sparse(inst, 72)
    inst.expect(73, 2, ROW_BY_COLUMN)
    nibbles = inst.sm in BEFORE_HOPPER and inst.choice(83, 2, {0: False, 3: True})
    types = (matrix.U4, matrix.I4) if nibbles else (matrix.U8, matrix.I8)
    if inst.flag(75):
        shape = inst.choice(85, 2, {2: Shape(16, 8, 32)})
    else:
        shapes = {1: Shape(8, 8, 32), 3: Shape(16, 8, 64)} if nibbles else {0: Shape(8, 8, 16), 2: Shape(16, 8, 16)}
        shape = inst.choice(85, 2, shapes)
    result = matrix.SATURATING_I32 if inst.flag(82) else matrix.I32
    Multiplication(inst, shape, types[inst.flag(76)], types[inst.flag(78)], result).emit()


@opcode("BMMA", 0x23D, sms=BEFORE_BLACKWELL)
def multiply_bits(inst: Instruction) -> None:
    inst.expect(73, 2, ROW_BY_COLUMN)
    inst.expect(80, 1, 1)  # .POPC
    shape = inst.choice(75, 2, {0: Shape(8, 8, 128), 1: Shape(16, 8, 128), 2: Shape(16, 8, 256)})
    step = Multiplication(inst, shape, matrix.BIT, matrix.BIT, matrix.I32)
    if not inst.flag(78):  # .XOR counts the ones of A against the zeros of B, and then the reverse
        out, (a, b, c) = inst.out, step.operands.values()
        part = out.temporaries(len(c))
        out.matrix_product(a, [*map(out.bit_not, b)], c, TRUE, into=part, immediate=step.product, guard=inst.guard)
        step.operands = {A: [*map(out.bit_not, a)], WIDE: b, LAST: part}
    step.emit()


@opcode("DMMA", 0x23F)
def multiply_doubles(inst: Instruction) -> None:
    larger = {number + 1: Shape(16, 8, 4 << number) for number in range(3)} if inst.sm == 90 else {}
    step = Multiplication(inst, inst.choice(76, 2, {0: Shape(8, 8, 4)} | larger), *[matrix.F64] * 3)
    step.operands = {slot: _doubles(inst, slot, words) for slot, words in step.operands.items()}
    step.emit(Rounding(inst.field(78, 2)))


def _doubles(inst: Instruction, slot: Slot, words: Sequence[Word]) -> list[Word]:
    return [inst.signs_applied(slot, word) if index % 2 else word for index, word in enumerate(words)]
