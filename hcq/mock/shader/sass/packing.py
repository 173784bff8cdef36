"""Conversions that pack two narrow results into a word, or unpack two narrow sources."""

from typing import NamedTuple

from hcq.mock.shader.builder import Relation, Rounding, Word
from hcq.mock.shader.sass.convert import NARROW_INTEGERS
from hcq.mock.shader.sass.half import BF16, F16, Half
from hcq.mock.shader.sass.instruction import USES_UNIFORM_REGISTER, A, Instruction
from hcq.mock.shader.sass.integer import Integer
from hcq.mock.shader.sass.opcodes import ALL_SMS, BLACKWELL, VARIED_B, VARIED_B_OR_C, VARIED_C, Opcodes

opcode = Opcodes()


class Minifloat(NamedTuple):
    format: int  # the bits of exponent and of fraction, as two hex digits
    bits: int = 8  # the room that one takes


E5M2, E4M3, E3M2, E2M3, E8M0 = map(Minifloat, (0x52, 0x43, 0x32, 0x23, 0x80))
E2M1 = Minifloat(0x21, 4)
SOURCES: dict[int, Half | Minifloat | str] = {0: "f32", 1: F16, 2: E5M2, 3: E4M3}
SOURCES |= {5: E2M1, 6: E2M3, 7: E3M2, 9: BF16, 11: E8M0}
RESULTS: dict[int, Half | Minifloat | str] = {0: F16, 1: BF16, 3: E2M1, 5: "tf32", 6: E2M3, 7: E3M2}
RESULTS |= {8: E5M2, 9: E4M3, 12: E8M0}
ARRANGEMENTS = ("PACK_AB", "MERGE_C", "UNPACK_B", "PACK_B", "UNPACK_B_MERGE_C", "PACK_AB_MERGE_C")
TINY_INTEGERS = dict(enumerate(Integer(bits, signed) for bits in (2, 4) for signed in (False, True)))
NEAREST_OR_TRUNCATED = {0: Rounding.NEAREST_EVEN, 3: Rounding.TOWARD_ZERO}
RECTIFY, SATURATE = 75, 77  # .RELU and .SATFINITE
UNIT_SCALES = 0x7F7F


def set_merged(inst: Instruction, bits: int, low: Word, high: Word) -> None:
    """Above the pair comes what fits of c or, if that is a half, the one that a bit picks."""
    out, rest = inst.out, inst.source(inst.c)
    if bits >= 8:
        rest = out.u32_shift_right(rest, 16 * inst.flag(72))
    pair = Integer(bits, False).pack(inst, [low, high])
    inst.set(pair if bits == 16 else Integer(2 * bits, False).pack(inst, [pair, rest]))


def set_saturated_pair(inst: Instruction, kind: Integer, high: Word, low: Word) -> None:
    set_merged(inst, kind.bits, kind.saturate(inst, low), kind.saturate(inst, high))


@opcode.forms("I2IP", 0x039, VARIED_B, uniform=0x04F)
def pack_integers(inst: Instruction) -> None:
    inst.expect(74, 1, inst.sm >= 90)  # .SAT, once the only choice
    kind = inst.choice(76, 2, TINY_INTEGERS if inst.flag(78) else NARROW_INTEGERS)
    if kind.bits < 8:
        inst.expect(72, 2, 2 if kind.bits == 4 else 3)  # 24 or 28 bits of c
    set_saturated_pair(inst, kind, inst.source(A), inst.source(inst.b))


@opcode.forms("F2IP", 0x043, VARIED_B_OR_C, uniform=0x059, sms=ALL_SMS[1:])
def pack_floats_as_bytes(inst: Instruction) -> None:
    out, way = inst.out, inst.choice(78, 2, NEAREST_OR_TRUNCATED)
    inst.expect(74, 1, 1)  # .NTZ
    values = [out.f32_to_i32(out.f32_round(inst.source(slot), rounding=way)) for slot in (A, inst.b)]
    if inst.flag(RECTIFY):
        values = [out.i32_max(value, 0) for value in values]
    set_saturated_pair(inst, Integer(8, inst.flag(76)), *values)


def rectified(inst: Instruction, value: Word) -> Word:
    """A NaN stays."""
    if not inst.flag(RECTIFY):
        return value
    is_kept = inst.out.f32_compare(value, 0, immediate=Relation.GREATER | Relation.UNORDERED)
    return inst.row(inst.out.select(is_kept, value, 0))


def finite(inst: Instruction, bits: Word, infinity: int, step: int = 1) -> Word:
    """With .SATFINITE, an infinity goes back one step."""
    if not inst.flag(SATURATE):
        return bits
    magnitude = inst.out.bit_and(bits, 2 ** infinity.bit_length() - 1)
    is_infinite = inst.out.u32_compare(magnitude, infinity, immediate=Relation.EQUAL)
    return inst.row(inst.out.multiply_add(is_infinite, step, bits))


def narrowed(inst: Instruction, kind: Half | Minifloat, value: Word) -> Word:
    if kind == E8M0:
        way = inst.choice(79, 3, {2: Rounding.UP, 3: Rounding.TOWARD_ZERO})
        return inst.row(inst.out.sass_to_e8m0(value, immediate=inst.flag(SATURATE), rounding=way))
    way, value = inst.choice(79, 3, NEAREST_OR_TRUNCATED), rectified(inst, value)
    if isinstance(kind, Half):
        return finite(inst, kind.narrow(inst, value, way), kind.infinity)
    inst.expect(SATURATE, 1, 1)
    return inst.row(inst.out.sass_to_minifloat(value, immediate=kind.format, rounding=way))


def unpack(inst: Instruction, word: Word, source: Minifloat, result: Half) -> None:
    out, first = inst.out, 16 * inst.flag(88) + (8 * inst.flag(72) if source == E2M1 else 0)
    codes = [out.u32_extract(word, first + index * source.bits, source.bits) for index in (0, 1)]
    if source == E8M0:
        inst.set(out.pack_halves(*map(out.sass_e8m0_to_bf16, codes)))
    else:
        values = [out.minifloat_to_f32(code, immediate=source.format) for code in codes]
        inst.set(out.pack_halves(*(narrowed(inst, result, value) for value in values)))


def unscaled_source(inst: Instruction) -> Word:
    """Widening to bfloat16 also takes a pair of scales, and has forms of its own for that."""
    b: Word
    scales: Word
    match inst.form, inst.flag(USES_UNIFORM_REGISTER):
        case 7, False:
            b, scales = inst.register(64), inst.field(32, 32)
        case 3, False:
            b, scales = inst.register(32), inst.register(64)
        case 5, False:
            b, scales = inst.field(32, 32), inst.register(64)
        case 1, True:
            b, scales = inst.uniform_registers(32)[0], inst.register(64)
        case _:
            raise inst.unsupported("an unknown form of its scales")
    scaled = inst.out.u32_compare(inst.out.bit_and(scales, 0xFFFF), UNIT_SCALES, immediate=Relation.DIFFERENT)
    inst.out.refuse_if(inst.both(inst.guard, scaled), "F2FP with scales other than one")
    return b


@opcode.forms("F2FP", 0x03E, VARIED_B)
@opcode.forms("F2FP", 0x03E, VARIED_C, sms=[80, 86, 120])
@opcode("F2FP", 0x63E, 0xA3E, 0xE3E, sms=BLACKWELL)
def pack_floats(inst: Instruction) -> None:
    out = inst.out
    codes = inst.field(73, 2) | inst.field(82, 2) << 2, inst.field(76, 1) | inst.field(85, 3) << 1
    arrangement = inst.field(78, 1) | inst.field(89, 2) << 1
    source, result, name = SOURCES.get(codes[0]), RESULTS.get(codes[1]), dict(enumerate(ARRANGEMENTS)).get(arrangement)
    a = inst.source(A)
    if isinstance(source, Minifloat) and source != E8M0 and (result, name) == (BF16, "UNPACK_B"):
        unpack(inst, unscaled_source(inst), source, BF16)
        return
    if inst.sm in BLACKWELL and inst.form in (3, 5):
        raise inst.unsupported("a form that only widening to bfloat16 has")
    b = inst.source(inst.b)
    inst.ignore(64, 8)  # not every arrangement has a third source
    match source, result, name:
        case "f32", Half() as half, "PACK_AB":
            inst.set(out.pack_halves(narrowed(inst, half, b), narrowed(inst, half, a)))
        case "f32", Half() as half, "MERGE_C":
            inst.set(
                out.pack_halves(narrowed(inst, half, b), out.u32_shift_right(inst.source(inst.c), 16 * inst.flag(72)))
            )
        case "f32", "tf32", "PACK_B":
            bits = out.sass_to_tf32(rectified(inst, b), rounding=inst.choice(79, 3, NEAREST_OR_TRUNCATED))
            inst.set(finite(inst, bits, 0x7F80_0000, step=0x2000))
        case "f32", Minifloat() as tiny, "PACK_AB_MERGE_C":
            set_merged(inst, tiny.bits, narrowed(inst, tiny, b), narrowed(inst, tiny, a))
        case Half() as half, Minifloat() as tiny, "UNPACK_B_MERGE_C":
            set_merged(inst, tiny.bits, *(narrowed(inst, tiny, half.widen(inst, b, index)) for index in (0, 1)))
        case Minifloat() as tiny, Half() as half, "UNPACK_B" if (tiny == E8M0) == (half == BF16):
            unpack(inst, b, tiny, half)
        case _:
            raise inst.unsupported(f"source format {codes[0]}, result format {codes[1]} and arrangement {arrangement}")
