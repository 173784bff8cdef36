"""Arithmetic in single and double precision."""

from collections.abc import Sequence
from functools import reduce

from hcq.mock.shader.builder import Relation, Word
from hcq.mock.shader.sass.instruction import SIGN, WIDE, A, Instruction, Slot
from hcq.mock.shader.sass.logic import combined, set_combined_predicates
from hcq.mock.shader.sass.opcodes import VARIED_B, VARIED_B_OR_C, VARIED_C, Opcodes

opcode = Opcodes()

SATURATE, FLUSH = 77, 80  # .SAT and .FTZ
ONE = 0x3F80_0000
NAN = 0x7FFF_FFFF  # single-precision arithmetic gives no other NaN


def rounding(inst: Instruction) -> int:
    return inst.field(78, 2)


def flushed(inst: Instruction, value: Word) -> Word:
    return inst.row(inst.out.f32_flush(value)) if inst.flag(FLUSH) else value


def single(inst: Instruction, slot: Slot) -> Word:
    return flushed(inst, inst.signs_applied(slot, inst.source(slot)))


def double(inst: Instruction, slot: Slot) -> Sequence[Word]:
    """An immediate is the upper word."""
    low, high = inst.sources(slot, 2)
    return (0, low) if inst.is_immediate(slot) else (low, inst.signs_applied(slot, high))


def set_single(inst: Instruction, value: Word) -> None:
    value = flushed(inst, value)
    inst.set(inst.out.f32_saturate(value) if inst.flag(SATURATE) else value)


def maybe_half(inst: Instruction, slot: Slot, upper: int) -> Word:
    """On Blackwell a bit turns FADD and FFMA into FHADD and FHFMA, which widen 16-bit sources on the way in."""
    if inst.sm < 100 or inst.is_immediate(WIDE) or not inst.flag(81):
        return single(inst, slot)
    inst.name = inst.name.replace("FADD", "FHADD").replace("FFMA", "FHFMA")
    bits = inst.out.u32_shift_right(inst.source(slot), 16 if inst.flag(upper) else 0)
    return inst.signs_applied(slot, inst.out.emit("bf16_to_f32" if inst.flag(82) else "f16_to_f32", bits))


@opcode.forms("FADD", 0x021, VARIED_C, uniform=0x054)
def add(inst: Instruction) -> None:
    b = single(inst, inst.c if inst.uniform else WIDE)
    set_single(inst, inst.out.sass_add(maybe_half(inst, A, 83), b, rounding=rounding(inst)))


@opcode.forms("FMUL", 0x020, VARIED_B, uniform=0x056)
def multiply(inst: Instruction) -> None:
    out, a, b = inst.out, single(inst, A), single(inst, WIDE)
    if scale := inst.choice(84, 3, {code: code - 4 for code in range(1, 8)}):
        exact = out.f64_ldexp(out.f64_multiply(out.f32_to_f64(a), out.f32_to_f64(b)), scale)
        set_single(inst, out.sass_canonical(out.f64_to_f32(exact, rounding=rounding(inst))))
    else:
        set_single(inst, out.sass_multiply(a, b, rounding=rounding(inst)))


@opcode.forms("FFMA", 0x023, VARIED_B_OR_C, uniform=0x055)
def fused_multiply_add(inst: Instruction) -> None:
    a, b = maybe_half(inst, A, 83), maybe_half(inst, inst.b, 84)
    set_single(inst, inst.out.sass_fma(a, b, single(inst, inst.c), rounding=rounding(inst)))


def single_pair(inst: Instruction, slot: Slot, swizzle: int) -> list[Word]:
    """Two registers in either order, or one value twice."""
    order = inst.choice(swizzle, 2, {2: (0, 0)} if inst.is_immediate(slot) else {0: (0, 1), 1: (1, 0), 2: (0, 0)})
    words = inst.sources(slot, max(order) + 1)
    return [flushed(inst, inst.signs_applied(slot, words[index])) for index in order]


def set_pair(inst: Instruction, name: str, *operands: list[Word]) -> None:
    results = [inst.out.emit(name, *values, rounding=rounding(inst)) for values in zip(*operands, strict=True)]
    inst.set([flushed(inst, result) for result in results], 2)


@opcode.forms("FADD2", 0x04B, VARIED_C, sms=[100])
def add_pair(inst: Instruction) -> None:
    set_pair(inst, "sass_add", single_pair(inst, A, 81), single_pair(inst, WIDE, 84))


@opcode.forms("FMUL2", 0x04A, VARIED_B, sms=[100])
def multiply_pair(inst: Instruction) -> None:
    set_pair(inst, "sass_multiply", single_pair(inst, A, 81), single_pair(inst, WIDE, 87))


@opcode.forms("FFMA2", 0x049, VARIED_B_OR_C, sms=[100])
def fused_multiply_add_pair(inst: Instruction) -> None:
    set_pair(inst, "sass_fma", single_pair(inst, A, 81), single_pair(inst, inst.b, 87), single_pair(inst, inst.c, 84))


def extreme(inst: Instruction, values: Sequence[Word]) -> Word:
    """The predicate picks the minimum. A number wins over a NaN, unless the instruction has .NAN."""
    out, wants_minimum = inst.out, inst.predicate(87)
    if isinstance(wants_minimum, int):
        result = reduce(out.f32_min if wants_minimum else out.f32_max, values)
    else:
        result = out.select(wants_minimum, reduce(out.f32_min, values), reduce(out.f32_max, values))
    if inst.flag(81):
        for value in values:
            result = out.select(out.f32_compare(value, value, immediate=Relation.UNORDERED), NAN, result)
    return result


@opcode.forms("FMNMX", 0x009, VARIED_B, uniform=0x050)
def extreme_of_two(inst: Instruction) -> None:
    out, result = inst.out, extreme(inst, [single(inst, A), single(inst, WIDE)])
    if inst.sm > 80 and inst.flag(82):  # .XORSIGN
        result = out.bit_select(SIGN, out.bit_xor(inst.source(A), inst.source(WIDE)), result)
    inst.set(out.sass_canonical(result))


@opcode.forms("FMNMX3", 0x076, VARIED_B, sms=[100])
def extreme_of_three(inst: Instruction) -> None:
    inst.set(inst.out.sass_canonical(extreme(inst, [single(inst, slot) for slot in (A, inst.b, inst.c)])))


@opcode.forms("FSEL", 0x008, VARIED_B, uniform=0x051)
def select(inst: Instruction) -> None:
    inst.set(inst.out.select(inst.predicate(87), single(inst, A), single(inst, WIDE)))


def compare(inst: Instruction) -> Word:
    return inst.row(inst.out.f32_compare(single(inst, A), single(inst, WIDE), immediate=inst.field(76, 4)))


@opcode.forms("FSETP", 0x00B, VARIED_B, uniform=0x053)
def compare_to_predicate(inst: Instruction) -> None:
    set_combined_predicates(inst, compare(inst))


@opcode.forms("FSET", 0x00A, VARIED_B, uniform=0x052)
def compare_to_register(inst: Instruction) -> None:
    inst.set(inst.out.select(combined(inst, compare(inst)), ONE, 0))


@opcode.forms("FCHK", 0x102, VARIED_B)
def check_division(inst: Instruction) -> None:
    operands = [inst.signs_applied(slot, inst.source(slot)) for slot in (A, WIDE)]
    inst.set_predicate(81, inst.out.sass_hard_to_divide(*operands))


@opcode.forms("DADD", 0x029, VARIED_C)
def add_double(inst: Instruction) -> None:
    b = double(inst, inst.c)
    inst.set(inst.out.f64_add(double(inst, A), b, rounding=rounding(inst)), 2)


@opcode.forms("DMUL", 0x028, VARIED_B)
def multiply_double(inst: Instruction) -> None:
    inst.set(inst.out.f64_multiply(double(inst, A), double(inst, WIDE), rounding=rounding(inst)), 2)


@opcode.forms("DFMA", 0x02B, VARIED_B_OR_C)
def fused_multiply_add_double(inst: Instruction) -> None:
    inst.set(inst.out.f64_fma(*(double(inst, slot) for slot in (A, inst.b, inst.c)), rounding=rounding(inst)), 2)


@opcode.forms("DSETP", 0x02A, VARIED_C)
def compare_double(inst: Instruction) -> None:
    out, a, b, relation = inst.out, double(inst, A), double(inst, WIDE), inst.field(76, 4)
    if relation in (0, 15):
        # "Never" and "always" stand for .MIN and .MAX: whether a is the result, and whether both are NaNs.
        a_is_nan, b_is_nan = (out.f64_compare(value, value, immediate=Relation.UNORDERED) for value in (a, b))
        takes_a = out.u64_compare(out.emit("f64_max" if relation else "f64_min", a, b), a, immediate=Relation.EQUAL)
        set_combined_predicates(inst, out.bit_and_not(takes_a, a_is_nan), out.bit_and(a_is_nan, b_is_nan))
    else:
        set_combined_predicates(inst, out.f64_compare(a, b, immediate=relation))
