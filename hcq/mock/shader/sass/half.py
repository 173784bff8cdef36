"""Arithmetic on pairs of halves or bfloat16s. Each element is widened to a float, and the result rounded once."""

from collections.abc import Sequence
from typing import NamedTuple

from hcq.mock.shader.builder import Rounding, Word
from hcq.mock.shader.sass.floating import FLUSH, ONE, SATURATE, extreme
from hcq.mock.shader.sass.instruction import LAST, SIGN, TRUE_PREDICATE, WIDE, A, Form, Instruction, Slot
from hcq.mock.shader.sass.logic import combined, set_combined_predicates
from hcq.mock.shader.sass.opcodes import BEFORE_BLACKWELL, VARIED_B, VARIED_B_OR_C, VARIED_C, Opcodes

opcode = Opcodes()

BOTH_SIGNS = 0x8000_8000
SWIZZLES = {0: (0, 1), 2: (0, 0), 3: (1, 1)}
SWIZZLE_FIELDS = {A: 74, WIDE: 60, LAST: 81}
LAST_MODIFIERS = Slot(64, 84, 83)


class Half(NamedTuple):
    """A 16-bit floating-point format."""

    name: str
    one: int
    infinity: int

    def widen(self, inst: Instruction, word: Word, index: int = 0, flush: bool = False) -> Word:
        bits = inst.out.u32_shift_right(word, 16) if index else word
        if flush:
            bits = inst.out.sass_flush_half(bits, immediate=self.infinity)
        return inst.row(inst.out.emit(f"{self.name}_to_f32", bits))

    def narrow(self, inst: Instruction, value: Word, rounding: int = Rounding.NEAREST_EVEN) -> Word:
        return self.canonical(inst, inst.out.emit(f"f32_to_{self.name}", value, rounding=rounding))

    def canonical(self, inst: Instruction, bits: Word) -> Word:
        return inst.row(inst.out.sass_canonical_half(bits, immediate=self.infinity))


F16, BF16 = Half("f16", 0x3C00, 0x7C00), Half("bf16", 0x3F80, 0x7F80)


def format_of(inst: Instruction, bit: int = 85) -> Half:
    return BF16 if inst.flag(bit) else F16


def order_of(inst: Instruction, slot: Slot, swizzle_field: int = 0) -> tuple[int, int]:
    return (0, 1) if inst.is_immediate(slot) else inst.choice(swizzle_field or SWIZZLE_FIELDS[slot], 2, SWIZZLES)


def halves(inst: Instruction, kind: Half, slot: Slot, swizzle_field: int = 0) -> list[Word]:
    word = inst.signs_applied(LAST_MODIFIERS if slot is LAST else slot, inst.source(slot), BOTH_SIGNS)
    order = order_of(inst, slot, swizzle_field)
    widened = {index: kind.widen(inst, word, index, inst.flag(FLUSH)) for index in set(order)}
    return [widened[index] for index in order]


def set_fused(inst: Instruction, kind: Half, *operands: Sequence[Word], rectify: bool = False) -> None:
    out, results = inst.out, []
    for a, b, c in zip(*operands, strict=True):
        bits = kind.canonical(inst, out.emit(f"f32_fma_to_{kind.name}", a, b, c))
        if inst.flag(FLUSH):
            bits = out.sass_flush_half(bits, immediate=kind.infinity)
        if inst.flag(SATURATE):
            bits = kind.narrow(inst, out.f32_saturate(kind.widen(inst, bits)))
        if rectify:
            bits = out.i32_max(out.i32_extract(bits, 0, 16), 0)
        results.append(bits)
    inst.set(out.pack_halves(*results))


@opcode.forms("HADD2", 0x030, VARIED_C)
def add(inst: Instruction) -> None:
    kind = format_of(inst)
    a, b = halves(inst, kind, A), halves(inst, kind, WIDE)
    if inst.flag(78):  # .F32, which is how a half is widened
        total = inst.out.sass_add(a[0], b[0])
        inst.set(inst.out.f32_saturate(total) if inst.flag(SATURATE) else total)
    else:
        set_fused(inst, kind, a, [ONE, ONE], b)


@opcode.forms("HMUL2", 0x032, VARIED_B)
def multiply(inst: Instruction) -> None:
    kind = format_of(inst)
    set_fused(inst, kind, halves(inst, kind, A), halves(inst, kind, WIDE), [SIGN, SIGN])


def loads_constant(inst: Instruction) -> bool:
    """Compilers load constants as -0 * 0 + c, to use an idle unit."""
    modifiers = inst.peek(72, 15)
    has_nan = any(inst.field(low, 15) > F16.infinity for low in (32, 48))
    return inst.negated(A) and modifiers == 1 and inst.source(A) == inst.source(LAST) == 0 and not has_nan


@opcode.forms("HFMA2", 0x031, VARIED_B_OR_C)
@opcode.forms("HFMA2", 0x035, VARIED_B_OR_C, sms=BEFORE_BLACKWELL)
def fused_multiply_add(inst: Instruction) -> None:
    kind, rectify = format_of(inst), inst.flag(79)
    if inst.form == Form.IMMEDIATE_C and loads_constant(inst):
        inst.set(inst.source(WIDE))
        return
    if rectify:
        inst.expect(87, 4, TRUE_PREDICATE)
    a, b, c = (halves(inst, kind, slot) for slot in (A, inst.b, inst.c))
    if not inst.is_immediate(inst.b) and inst.flag(86):  # .H0_NH1, which multiplies a complex number by i
        inst.expect(SWIZZLE_FIELDS[inst.b], 2, 0)
        b = [inst.out.bit_xor(b[1], SIGN), b[0]]
    set_fused(inst, kind, a, b, c, rectify=rectify)


@opcode.forms("HMNMX2", 0x040, VARIED_B)
@opcode.forms("VHMNMX", 0x047, VARIED_B, sms=[90, 100])
def extremes(inst: Instruction) -> None:
    out, kind = inst.out, format_of(inst)
    operands = [halves(inst, kind, A), halves(inst, kind, WIDE)]
    if inst.name == "VHMNMX":
        operands.append(halves(inst, kind, LAST, swizzle_field=76))
    results = [extreme(inst, values) for values in zip(*operands, strict=True)]
    if inst.name == "HMNMX2" and inst.sm > 80 and inst.flag(82):  # .XORSIGN
        a, b = (inst.source(slot) for slot in (A, WIDE))
        for index, (left, right) in enumerate(zip(order_of(inst, A), order_of(inst, WIDE), strict=True)):
            signs = out.bit_xor(out.shift_left(a, 16 - 16 * left), out.shift_left(b, 16 - 16 * right))
            results[index] = out.bit_select(SIGN, signs, results[index])
    inst.set(out.pack_halves(*(kind.narrow(inst, result) for result in results)))


def compare(inst: Instruction, kind: Half) -> list[Word]:
    pairs = zip(halves(inst, kind, A), halves(inst, kind, WIDE), strict=True)
    return [inst.out.f32_compare(a, b, immediate=inst.field(76, 4)) for a, b in pairs]


@opcode.forms("HSET2", 0x033, VARIED_C)
def compare_to_register(inst: Instruction) -> None:
    kind = format_of(inst, 65)
    true = kind.one if inst.flag(71) else 0xFFFF
    inst.set(
        inst.out.pack_halves(*(inst.out.select(combined(inst, held, 69), true, 0) for held in compare(inst, kind)))
    )


@opcode.forms("HSETP2", 0x034, VARIED_C)
def compare_to_predicates(inst: Instruction) -> None:
    low, high = compare(inst, format_of(inst, 65))
    if inst.flag(71):  # .H_AND
        set_combined_predicates(inst, inst.out.bit_and(low, high), low=69)
    else:
        set_combined_predicates(inst, low, high, low=69)
