"""Conversions, rounding to whole numbers, and the special functions that share their unit."""

from collections.abc import Sequence

from hcq.mock.shader.builder import Relation, Rounding, Value
from hcq.mock.shader.sass.floating import FLUSH, ONE, double, flushed, rounding, single
from hcq.mock.shader.sass.half import BF16, BOTH_SIGNS, F16
from hcq.mock.shader.sass.instruction import WIDE, Instruction
from hcq.mock.shader.sass.integer import Integer
from hcq.mock.shader.sass.opcodes import ALL_SMS, VARIED_B, Opcodes

opcode = Opcodes()

FLOAT_NAMES = {1: "f16", 2: "f32", 3: "f64", 4: "bf16"}
HALVES = {"f16": F16, "bf16": BF16}
NARROW_INTEGERS = dict(enumerate(Integer(bits, signed) for bits in (8, 16) for signed in (False, True)))
PAIRS = {(3, 0): F16, (0, 1): BF16}  # the formats of a MUFU on two halves, by bits 73:72 and 80
DOUBLE_ONE = 0x3FF << 52
FUNCTIONS = {0: "f32_cos_turns", 1: "f32_sin_turns", 2: "f32_exp2", 3: "f32_log2", 4: "f32_divide", 5: "f32_rsqrt"}
FUNCTIONS |= {6: "f64_divide", 7: "f64_rsqrt", 8: "f32_sqrt", 9: "f32_tanh"}


def float_source(inst: Instruction, name: str) -> tuple[Value, str]:
    """The value, and whether it is now an "f32" or an "f64"."""
    if name == "f64":
        return double(inst, WIDE), name
    if name == "f32":
        return single(inst, WIDE), name
    index = 0 if inst.is_immediate(WIDE) else inst.field(60, 1)
    return HALVES[name].widen(inst, inst.signs_applied(WIDE, inst.source(WIDE), BOTH_SIGNS), index), "f32"


def set_float(inst: Instruction, value: Value, held_as: str, name: str) -> None:
    if held_as != name:
        value = inst.out.emit(f"{held_as}_to_{name}", value, rounding=rounding(inst))
    if name in HALVES:
        value = inst.out.sass_canonical_half(value, immediate=HALVES[name].infinity)
    elif name == "f32":
        value = flushed(inst, inst.out.sass_canonical(value))
    inst.set(value, 2 if name == "f64" else 1)


@opcode.forms("F2F", 0x104, VARIED_B, uniform=0x05B)
@opcode.forms("F2F", 0x110, VARIED_B)
def float_to_float(inst: Instruction) -> None:
    inst.ignore(78, 2)  # widening is exact
    set_float(inst, *float_source(inst, inst.choice(84, 3, FLOAT_NAMES)), inst.choice(75, 3, FLOAT_NAMES))


def whole_source(inst: Instruction) -> tuple[Value, str]:
    value, held_as = float_source(inst, inst.choice(84, 3, FLOAT_NAMES))
    return inst.out.emit(f"{held_as}_round", value, rounding=rounding(inst)), held_as


@opcode.forms("FRND", 0x107, VARIED_B, uniform=0x05D)
@opcode.forms("FRND", 0x113, VARIED_B)
def round_to_whole(inst: Instruction) -> None:
    set_float(inst, *whole_source(inst), inst.choice(75, 3, FLOAT_NAMES))


@opcode.forms("F2I", 0x105, VARIED_B, uniform=0x05C)
@opcode.forms("F2I", 0x111, VARIED_B)
def float_to_integer(inst: Instruction) -> None:
    """Saturates. A NaN gives the top bit alone, or with .NTZ zero."""
    out, kind = inst.out, Integer(8 << inst.field(75, 2), inst.flag(72))
    value, held_as = whole_source(inst)
    if kind.bits < 32:
        words = [kind.saturate(inst, out.emit(f"{held_as}_to_i32", value))]
    else:
        result = out.emit(f"{held_as}_to_{kind.prefix[0]}{kind.bits}", value)
        words = list(result) if kind.bits == 64 else [result]
    if not inst.flag(77):
        is_nan = out.emit(f"{held_as}_compare", value, value, immediate=Relation.UNORDERED)
        words[-1] = out.select(is_nan, 1 << (kind.bits - 1) % 32, words[-1])
    inst.set(words, len(words))


@opcode.forms("I2F", 0x106, VARIED_B, uniform=0x05A)
@opcode.forms("I2F", 0x112, VARIED_B)
@opcode.forms("I2FP", 0x045, VARIED_B, uniform=0x05E, sms=ALL_SMS[1:])
def integer_to_float(inst: Instruction) -> None:
    out, kind, name = inst.out, Integer(8 << inst.field(84, 2), inst.flag(74)), inst.choice(75, 3, FLOAT_NAMES)
    value: Value = inst.sources(WIDE, 2) if kind.bits == 64 else inst.source(WIDE)
    if not isinstance(value, Sequence) and kind.bits < 32:
        value = kind.element(inst, value, 0 if inst.is_immediate(WIDE) else inst.field(60, 2 if kind.bits == 8 else 1))
    source = f"{kind.prefix[0]}{max(kind.bits, 32)}"
    if name not in HALVES:
        inst.set(out.emit(f"{source}_to_{name}", value, rounding=rounding(inst)), 2 if name == "f64" else 1)
        return
    # Round to odd: narrowing that double then gives the same result as rounding once.
    below, above = (out.emit(f"{source}_to_f64", value, rounding=way) for way in (Rounding.DOWN, Rounding.UP))
    is_odd = out.i32_extract(below[0], 0, 1)
    set_float(inst, [out.select(is_odd, *pair) for pair in zip(below, above, strict=True)], "f64", name)


@opcode.forms("I2I", 0x038, VARIED_B, uniform=0x04E)
def saturate_integer(inst: Instruction) -> None:
    inst.set(inst.choice(76, 2, NARROW_INTEGERS).saturate(inst, inst.source(WIDE)))


@opcode.forms("MUFU", 0x108, VARIED_B)
def special_function(inst: Instruction) -> None:
    """The hardware approximates these. Here they are rounded correctly, or nearly."""
    out, name = inst.out, inst.choice(74, 4, FUNCTIONS)
    if inst.chip == 103 and name == "f32_exp2" and (pair := PAIRS.get((inst.field(72, 2), inst.field(80, 1)))):
        word = inst.signs_applied(WIDE, inst.source(WIDE), BOTH_SIGNS)
        powers = [out.f32_flush(out.f32_exp2(out.f32_flush(pair.widen(inst, word, index)))) for index in (0, 1)]
        inst.set(out.pack_halves(*(pair.narrow(inst, power) for power in powers)))
        return
    half = inst.choice(72, 2, {0: None, 1: F16, 2: BF16} if inst.sm >= 90 else {0: None, 2: F16})
    inst.expect(FLUSH, 1, 0)
    value = float_source(inst, half.name if half else "f32")[0]
    if name.startswith("f64"):  # RCP64H and RSQ64H take and give upper words
        inst.expect(72, 2, 0)
        operand = (0, out.sass_flush_upper(value))
        result = out.f64_divide(DOUBLE_ONE, operand) if name == "f64_divide" else out.f64_rsqrt(operand)
        inst.set(out.sass_flush_upper(result[1]))
        return
    if name == "f32_tanh":  # the only one that keeps denormals
        result = out.f32_tanh(value)
    else:
        value = out.f32_flush(value)
        result = out.f32_flush(out.f32_divide(ONE, value) if name == "f32_divide" else out.emit(name, value))
    inst.set(half.narrow(inst, result) if half else out.sass_canonical(result))
