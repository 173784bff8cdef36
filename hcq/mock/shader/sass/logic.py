"""Moves, selections, bit operations, and logic on predicates."""

from hcq.mock.shader.builder import TRUE, Relation, Word, words_of
from hcq.mock.shader.sass.instruction import LAST, TRUE_PREDICATE, WIDE, A, Instruction, Slot
from hcq.mock.shader.sass.opcodes import VARIED_B, VARIED_B_OR_C, WITHOUT_IMMEDIATES, Opcodes

opcode = Opcodes()

COMBINERS = {0: "bit_and", 1: "bit_or", 2: "bit_xor"}


def combined(inst: Instruction, result: Word, low: int = 74) -> Word:
    """Comparisons combine their result with a further predicate."""
    combiner, other = inst.choice(low, 2, COMBINERS), inst.predicate(87)
    return result if (combiner, other) == ("bit_and", TRUE) else inst.row(inst.out.emit(combiner, result, other))


def set_combined_predicates(inst: Instruction, result: Word, second: Word | None = None, low: int = 74) -> None:
    """The second predicate takes the opposite of the result, unless the instruction has another use for it."""
    first = combined(inst, result, low)
    if inst.sets_predicate(84):
        inst.set_predicate(84, combined(inst, inst.inverse(result) if second is None else second, low))
    inst.set_predicate(81, first)


def is_nonzero(inst: Instruction, value: Word) -> Word:
    return inst.row(inst.out.u32_compare(value, 0, immediate=Relation.DIFFERENT))


@opcode.forms("MOV", 0x002, VARIED_B)
def move(inst: Instruction) -> None:
    inst.expect(72, 4, 0xF)  # all lanes of each quad
    words = 2 if inst.sm == 120 and inst.flag(80) else 1
    inst.set(inst.sources(WIDE, words), words)


@opcode("UMOV", 0x882, 0xC82, uniform=True)
def move_uniform(inst: Instruction) -> None:
    words = 2 if inst.sm == 120 and inst.flag(80) else 1
    inst.set(inst.sources(WIDE, words), words)


@opcode("MOV", 0x402, sms=[120])
@opcode("UMOV", 0x482, sms=[120], uniform=True)
def move_long_immediate(inst: Instruction) -> None:
    inst.set(inst.field(24, 64), 2)


@opcode.forms("SEL", 0x007, VARIED_B, uniform=0x087)
def select(inst: Instruction) -> None:
    inst.set(inst.out.select(inst.predicate(87), inst.source(A), inst.source(WIDE)))


@opcode("SEL", 0x407, 0x607, 0xE07, sms=[120])
@opcode("USEL", 0x487, 0xC87, sms=[120], uniform=True)
def select_pair(inst: Instruction) -> None:
    if inst.is_immediate(WIDE):
        b = words_of(inst.signed_field(32, 33), 2)
    else:
        b = inst.uniform_registers(32, 2) if inst.code == 0xE07 else inst.registers(32, 2)
    condition = inst.predicate(87)
    inst.set([inst.out.select(condition, *pair) for pair in zip(inst.sources(A, 2), b, strict=True)], 2)


@opcode.forms("LOP3", 0x012, VARIED_B, uniform=0x092)
def bit_lookup(inst: Instruction) -> None:
    result = inst.out.bit_lookup(inst.source(A), inst.source(WIDE), inst.source(LAST), immediate=inst.field(72, 8))
    combiner, other = "bit_and" if inst.flag(80) else "bit_or", inst.predicate(87)
    if inst.sets_predicate(81):
        inst.set_predicate(81, inst.out.emit(combiner, is_nonzero(inst, result), other))
    inst.set(result)


def set_looked_up_predicates(inst: Instruction, table: int, *inputs: Word) -> None:
    first = inst.out.bit_lookup(*inputs, immediate=table)
    second_table = inst.field(16, 8)
    if inst.sets_predicate(84):
        inst.set_predicate(84, inst.out.bit_lookup(*inputs, immediate=second_table))
    inst.set_predicate(81, first)


@opcode("PLOP3", 0x81C)
@opcode("UPLOP3", 0x89C, uniform=True)
def predicate_lookup(inst: Instruction) -> None:
    inputs = inst.predicate(87), inst.predicate(77), inst.predicate(68, uniform=inst.flag(67))
    set_looked_up_predicates(inst, inst.field(64, 3) | inst.field(72, 5) << 3, *inputs)


@opcode.forms("PLOP3", 0x01D, WITHOUT_IMMEDIATES, uniform=0x09D)
@opcode.forms("PLOP3", 0x01E, WITHOUT_IMMEDIATES, uniform=0x09E)
@opcode.forms("PLOP3", 0x01F, WITHOUT_IMMEDIATES, uniform=0x09F)
def sign_lookup(inst: Instruction) -> None:
    """One, two or three of the inputs are the sign bits of registers."""

    def sign(slot: Slot) -> Word:
        return inst.row(inst.out.i32_shift_right(inst.source(slot), 31))

    signs = inst.code & 3
    inputs = sign(A) if signs == 3 else inst.predicate(87), sign(WIDE), sign(LAST) if signs > 1 else inst.predicate(68)
    set_looked_up_predicates(inst, inst.field(72, 8), *inputs)


def predicate_positions(inst: Instruction) -> dict[int, int]:
    """Which predicates a register's byte holds, and at which bit."""
    mask, byte = inst.field(32, 8), inst.field(76, 2)
    return {number: 1 << 8 * byte + number for number in range(TRUE_PREDICATE) if mask >> number & 1}


@opcode("P2R", 0x803)
@opcode("UP2UR", 0x883, uniform=True)
def predicates_to_register(inst: Instruction) -> None:
    out, value = inst.out, inst.source(A)
    for number, bit in predicate_positions(inst).items():
        value = out.bit_select(bit, out.select(inst.predicate_row(number), bit, 0), value)
    inst.set(value)


@opcode("R2P", 0x804)
@opcode("UR2UP", 0x884, uniform=True)
def register_to_predicates(inst: Instruction) -> None:
    value, guard = inst.source(A), inst.guard
    for number, bit in predicate_positions(inst).items():
        inst.out.write(inst.predicate_row(number), is_nonzero(inst, inst.out.bit_and(value, bit)), guard)


def bit_count(inst: Instruction, value: Word, limit: int = 32) -> Word:
    """A shift or a width stops at the limit, or with .W wraps there."""
    if isinstance(value, int):
        return value % limit if inst.flag(75) else min(value, limit)
    return inst.row(inst.out.bit_and(value, limit - 1) if inst.flag(75) else inst.out.u32_min(value, limit))


@opcode.forms("SHF", 0x019, VARIED_B_OR_C, uniform=0x099)
def funnel_shift(inst: Instruction) -> None:
    signed, rightward, upper = not inst.flag(73), inst.flag(76), inst.flag(80)
    pair = inst.source(A), inst.source(inst.c)
    count = bit_count(inst, inst.source(inst.b), 32 if inst.flag(74) else 64)
    if isinstance(count, int) and count < 32 and rightward == upper:
        name = "shift_left" if not rightward else "i32_shift_right" if signed else "u32_shift_right"
        inst.set(inst.out.emit(name, pair[1 if upper else 0], count))
    else:
        name = "sass_shift_left" if not rightward else "sass_i64_shift_right" if signed else "sass_u64_shift_right"
        inst.set(inst.out.emit(name, pair, count)[1 if upper else 0])


def low_mask(inst: Instruction, width: Word) -> Word:
    return inst.inverse(inst.out.sass_shift_left(TRUE, width)[0])


@opcode.forms("BMSK", 0x01B, VARIED_B, uniform=0x09B)
def bit_mask(inst: Instruction) -> None:
    position, width = bit_count(inst, inst.source(A)), bit_count(inst, inst.source(WIDE))
    inst.set(inst.out.sass_shift_left(low_mask(inst, width), position)[0])


@opcode.forms("SGXT", 0x01A, VARIED_B, uniform=0x09A)
def extend(inst: Instruction) -> None:
    out, value, width = inst.out, inst.source(A), bit_count(inst, inst.source(WIDE))
    extended = out.emit("i32_extract" if inst.flag(73) else "u32_extract", value, 0, width)
    inst.set(out.select(out.u32_compare(width, 32, immediate=Relation.EQUAL), value, extended))


@opcode.forms("PRMT", 0x016, VARIED_B_OR_C)
@opcode("UPRMT", 0x296, 0x896, uniform=True)
def permute_bytes(inst: Instruction) -> None:
    selector = inst.source(inst.b)
    # The other modes take one of four selectors, by the low two bits.
    modes = {0: 0, 1: 0x6543_5432_4321_3210, 2: 0x0123_7012_6701_5670, 3: 0x3333_2222_1111_0000}
    modes |= {4: 0x3333_3222_3211_3210, 5: 0x3210_2210_1110_0000, 6: 0x3232_1010_3232_1010}
    if selectors := inst.choice(72, 3, modes):
        selector = inst.out.u64_shift_right(selectors, inst.out.shift_left(selector, 4))[0]
    inst.set(inst.out.sass_permute((inst.source(A), inst.source(inst.c)), selector))


def complemented_source(inst: Instruction) -> Word:
    return inst.inverse(inst.source(WIDE)) if inst.negated(WIDE) else inst.source(WIDE)


@opcode.forms("POPC", 0x109, VARIED_B, uniform=0x0BF)
def count_ones(inst: Instruction) -> None:
    inst.set(inst.out.count_ones(complemented_source(inst)))


@opcode.forms("BREV", 0x101, VARIED_B, uniform=0x0BE)
def reverse_bits(inst: Instruction) -> None:
    inst.set(inst.out.reverse_bits(inst.source(WIDE)))


@opcode.forms("FLO", 0x100, VARIED_B, uniform=0x0BD)
def find_leading_one(inst: Instruction) -> None:
    """The position of the highest bit that is not a sign bit, or with .SH its distance from the top; -1 for none."""
    out, value = inst.out, complemented_source(inst)
    inst.expect(81, 3, TRUE_PREDICATE)
    if inst.flag(73):
        value = out.bit_xor(value, out.i32_shift_right(value, 31))
    zeros = out.leading_zeros(value)
    inst.set(zeros if inst.flag(74) else out.select(is_nonzero(inst, value), out.subtract(31, zeros), TRUE))
