"""Integer arithmetic, on whole registers, on pairs of them, and on their bytes and halves."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from hcq.mock.shader.builder import TRUE, Relation, Value, Word
from hcq.mock.shader.sass.instruction import FALSE_PREDICATE, TRUE_PREDICATE, WIDE, A, Form, Instruction, Slot
from hcq.mock.shader.sass.logic import set_combined_predicates
from hcq.mock.shader.sass.opcodes import ALL_SMS, FROM_HOPPER, VARIED_B, VARIED_B_OR_C, WITHOUT_IMMEDIATES, Opcodes

opcode = Opcodes()

WIDE_ADDEND_FORMS = (*VARIED_B, Form.CONSTANT_C, Form.UNIFORM_C)
EXTENDED = 74  # .X: the upper part of a longer sum, which takes carries in and only complements what it subtracts


class Integer(NamedTuple):
    """A type of element. A register holds as many as fit."""

    bits: int
    signed: bool

    @property
    def prefix(self) -> str:
        return "i32" if self.signed else "u32"

    def element(self, inst: Instruction, value: Word, index: int) -> Word:
        if self.bits == 32:
            return value
        return inst.row(inst.out.emit(f"{self.prefix}_extract", value, index * self.bits, self.bits))

    def unpack(self, inst: Instruction, value: Word) -> list[Word]:
        return [self.element(inst, value, index) for index in range(32 // self.bits)]

    def pack(self, inst: Instruction, elements: Sequence[Word]) -> Word:
        packed = elements[0]
        for index, element in enumerate(elements[1:], 1):
            shift = index * self.bits
            packed = inst.out.bit_select((1 << shift) - 1, packed, inst.out.shift_left(element, shift))
        return packed

    def saturate(self, inst: Instruction, value: Word) -> Word:
        """Clamp a signed word to a narrower type."""
        least = -(1 << self.bits - 1) if self.signed else 0
        return inst.row(inst.out.i32_max(inst.out.i32_min(value, least + (1 << self.bits) - 1), least))


class Sum:
    """Up to three terms of some words each, and up to two carries into them."""

    def __init__(self, inst: Instruction, words: int = 1) -> None:
        self.inst, self.words, self.extended = inst, words, inst.flag(EXTENDED)
        self.terms: list[Sequence[Word]] = []
        self.carries: list[Word] = []

    def add(self, term: Sequence[Word], negated: bool = False) -> None:
        if negated:
            term = [self.inst.inverse(word) for word in term]
            self.carries += [] if self.extended else [TRUE]
        if any(word != 0 for word in term):
            self.terms.append(term)

    def add_source(self, slot: Slot) -> None:
        self.add(self.inst.sources(slot, self.words), self.inst.negated(slot))

    def finish(self, carries_in: Sequence[int] = (87,), carries_out: Sequence[int] = (81,)) -> Sequence[Word]:
        """Add up, and set the predicates that say whether one and two carries came out."""
        inst, out = self.inst, self.inst.out
        for low in carries_in:
            if not self.extended:
                inst.expect(low, 4, FALSE_PREDICATE)
            elif (carry := inst.predicate(low)) != 0:
                self.carries.append(carry)
        wanted = [inst.sets_predicate(low) for low in carries_out]
        terms = self.terms + [[0] * self.words] * (max(len(self.carries), 1) + 1 - len(self.terms))
        if not self.carries and not any(wanted):
            if self.words == 2:
                return reduce(out.u64_add, terms)
            return [out.emit("add3" if len(terms) == 3 else "add", *terms)]
        total, overflows = list(terms[0]), []
        for term, carry in zip(terms[1:], [*self.carries, 0, 0], strict=False):
            for index in range(self.words):
                total[index], carry = out.add_carry(total[index], term[index], carry)
            overflows.append(carry)
        if len(overflows) > 1 and any(wanted):
            overflows = [reduce(out.bit_or, overflows), reduce(out.bit_and, overflows)]
        for low, overflow in zip(carries_out, [*overflows, 0], strict=False):
            inst.set_predicate(low, overflow)
        return total


@opcode.forms("IADD3", 0x010, VARIED_B, uniform=0x090)
@opcode("UIADD3", 0x297, 0x897, uniform=True)
def add_three(inst: Instruction) -> None:
    total = Sum(inst, words=2 if inst.code & 0x1FF == 0x097 else 1)
    for slot in (A, inst.b, inst.c):
        total.add_source(slot)
    inst.set(total.finish(carries_in=(87, 77), carries_out=(81, 84)), total.words)


@opcode.forms("IADD", 0x035, VARIED_B, sms=[120])
def add_two(inst: Instruction) -> None:
    total = Sum(inst, words=2 if inst.flag(73) else 1)
    total.add_source(A)
    total.add_source(WIDE)
    inst.set(total.finish(), total.words)


@opcode.forms("LEA", 0x011, (*VARIED_B, Form.IMMEDIATE_C), uniform=0x091)
def shift_and_add(inst: Instruction) -> None:
    out, total, low, shift = inst.out, Sum(inst), inst.source(A), inst.field(75, 5)
    if not inst.flag(80):
        inst.ignore(64, 8)
        shifted = out.shift_left(low, shift)
    elif inst.flag(73):
        inst.ignore(64, 8)
        shifted = out.i32_shift_right(low, min(32 - shift, 31))
    else:
        shifted = out.u64_shift_left((low, inst.source(inst.c)), shift)[1]
    total.add([shifted], inst.negated(A))
    total.add_source(inst.b)
    inst.set(total.finish())


def is_plain_multiply_add(inst: Instruction) -> bool:
    if inst.flag(EXTENDED) or inst.negated(inst.c) or inst.sets_predicate(81):
        return False
    inst.expect(87, 4, FALSE_PREDICATE)
    return True


@opcode.forms("IMAD", 0x024, VARIED_B_OR_C, uniform=0x0A4)
def multiply_add(inst: Instruction) -> None:
    inst.ignore(73)  # signs do not reach the low word
    inst.expect(81, 3, TRUE_PREDICATE)
    a, b = inst.source(A), inst.source(inst.b)
    if is_plain_multiply_add(inst):
        c = inst.source(inst.c)
        inst.set(c if a == 0 else inst.out.multiply_add(a, b, c))
        return
    total = Sum(inst)
    total.add([0 if a == 0 else a if b == 1 else inst.out.multiply(a, b)])
    total.add_source(inst.c)
    inst.set(total.finish())


def wide_product(inst: Instruction) -> Sequence[Word]:
    name = "i32_multiply_add_wide" if inst.flag(73) else "u32_multiply_add_wide"
    a, b = inst.source(A), inst.source(inst.b)
    if is_plain_multiply_add(inst):
        return tuple(inst.out.emit(name, a, b, inst.sources(inst.c, 2)))
    total = Sum(inst, words=2)
    total.add(inst.out.emit(name, a, b, 0))
    total.add_source(inst.c)
    return total.finish()


@opcode.forms("IMAD", 0x025, WIDE_ADDEND_FORMS, uniform=0x0A5)
def multiply_add_wide(inst: Instruction) -> None:
    inst.set(wide_product(inst), 2)


@opcode.forms("IMAD", 0x027, WIDE_ADDEND_FORMS, uniform=0x0A6)
def multiply_add_high(inst: Instruction) -> None:
    inst.set(wide_product(inst)[1])


@opcode.forms("IABS", 0x013, VARIED_B, uniform=0x04D)
def absolute(inst: Instruction) -> None:
    inst.set(inst.out.i32_abs(inst.source(WIDE)))


def compare(inst: Instruction, a: Value, b: Value, relation: int, words: int) -> Word:
    return inst.row(inst.out.emit(f"{'i' if inst.flag(73) else 'u'}{32 * words}_compare", a, b, immediate=relation))


@opcode.forms("ISETP", 0x00C, VARIED_B, uniform=0x08C)
def compare_to_predicate(inst: Instruction) -> None:
    words = 2 if inst.sm == 120 and inst.flag(80) else 1
    a, b, relation = inst.sources(A, words), inst.sources(WIDE, words), inst.field(76, 3)
    result = compare(inst, a, b, relation, words)
    if not inst.flag(72):
        inst.ignore(68, 4)
    elif 0 < relation < 7:
        # .EX: where these upper words are equal, the comparison of the lower ones decides.
        result = inst.out.select(compare(inst, a, b, Relation.EQUAL, words), inst.predicate(68), result)
    set_combined_predicates(inst, result)


@opcode.forms("IMNMX", 0x017, VARIED_B, uniform=0x085)
def minimum_or_maximum(inst: Instruction) -> None:
    words = 1
    if inst.sm == 120:
        words += inst.flag(74)
        inst.expect(77, 4, FALSE_PREDICATE)
        inst.expect(81, 3, TRUE_PREDICATE)
        inst.expect(84, 3, TRUE_PREDICATE)
    a, b = inst.sources(A, words), inst.sources(WIDE, words)
    takes_b = inst.out.bit_xor(compare(inst, a, b, Relation.LESS, words), inst.predicate(87))
    inst.set([inst.out.select(takes_b, *pair) for pair in zip(b, a, strict=True)], words)


def element_type(inst: Instruction) -> Integer:
    return Integer(inst.choice(73, 2 if inst.sm == 120 else 1, {0: 32, 1: 16, 2: 8}), inst.flag(72))


def set_extremes(inst: Instruction, kind: Integer, *operands: Sequence[Word]) -> None:
    """The predicate picks the minimum. With .RELU no result is negative."""
    out, wants_minimum = inst.out, inst.predicate(87)

    def extreme(a: Word, b: Word) -> Word:
        takes_b = out.bit_xor(out.emit(f"{kind.prefix}_compare", a, b, immediate=Relation.LESS), wants_minimum)
        return inst.row(out.select(takes_b, b, a))

    results = [reduce(extreme, elements) for elements in zip(*operands, strict=True)]
    if inst.flag(76):
        results = [out.emit(f"{kind.prefix}_max", result, 0) for result in results]
    inst.set(kind.pack(inst, results))


@opcode.forms("VIMNMX", 0x048, VARIED_B, uniform=0x04A, sms=FROM_HOPPER)
def extreme_of_two(inst: Instruction) -> None:
    kind = element_type(inst)
    inst.expect(81, 3, TRUE_PREDICATE)
    inst.expect(84, 3, TRUE_PREDICATE)
    set_extremes(inst, kind, *(kind.unpack(inst, inst.source(slot)) for slot in (A, WIDE)))


@opcode.forms("VIMNMX3", 0x00F, VARIED_B, sms=[90, 100])
def extreme_of_three(inst: Instruction) -> None:
    kind = element_type(inst)
    set_extremes(inst, kind, *(kind.unpack(inst, inst.source(slot)) for slot in (A, inst.b, inst.c)))


def signed_elements(inst: Instruction, kind: Integer, slot: Slot) -> list[Word]:
    elements = kind.unpack(inst, inst.source(slot))
    return [inst.out.subtract(0, element) for element in elements] if inst.negated(slot) else elements


@opcode.forms("VIADDMNMX", 0x046, VARIED_B_OR_C, sms=[90, 100])
def extreme_of_sum(inst: Instruction) -> None:
    kind = element_type(inst)
    pairs = zip(kind.unpack(inst, inst.source(A)), signed_elements(inst, kind, inst.b), strict=True)
    sums = [kind.element(inst, inst.out.add(a, b), 0) for a, b in pairs]
    set_extremes(inst, kind, sums, kind.unpack(inst, inst.source(inst.c)))


@opcode.forms("VIADD", 0x036, VARIED_B, uniform=0x049, sms=FROM_HOPPER)
def add_elements(inst: Instruction) -> None:
    out = inst.out
    kinds = dict(enumerate(Integer(*kind) for kind in ((32, False), (16, False), (32, True), (16, True), (8, False))))
    kind = inst.choice(73, 3 if inst.sm == 120 else 1, kinds | {5: Integer(8, True)})
    saturates = inst.sm == 120 and inst.flag(80)
    if saturates and kind.bits == 32:
        inst.expect(74, 1, 1)
        a, b = (out.i32_multiply_add_wide(inst.source(slot), -1 if inst.negated(slot) else 1, 0) for slot in (A, WIDE))
        inst.set(out.sass_saturate_i32(out.u64_add(a, b)))
        return
    sums = [out.add(a, b) for a, b in zip(*(signed_elements(inst, kind, slot) for slot in (A, WIDE)), strict=True)]
    inst.set(kind.pack(inst, [kind.saturate(inst, total) for total in sums] if saturates else sums))


def absolute_differences(inst: Instruction, bits: int) -> list[Word]:
    out, kind = inst.out, Integer(bits, inst.flag(73))
    inst.expect(81, 3, TRUE_PREDICATE)
    pairs = zip(kind.unpack(inst, inst.source(A)), kind.unpack(inst, inst.source(inst.b)), strict=True)
    return [
        out.subtract(out.emit(f"{kind.prefix}_max", *pair), out.emit(f"{kind.prefix}_min", *pair)) for pair in pairs
    ]


@opcode.forms("VABSDIFF", 0x014, VARIED_B_OR_C, sms=ALL_SMS[:-1])
def add_difference(inst: Instruction) -> None:
    inst.set(inst.out.add(*absolute_differences(inst, 32), inst.source(inst.c)))


@opcode.forms("VABSDIFF4", 0x015, VARIED_B_OR_C, sms=ALL_SMS[:-1])
def byte_differences(inst: Instruction) -> None:
    differences = absolute_differences(inst, 8)
    if inst.flag(75):
        inst.set(reduce(inst.out.add, differences, inst.source(inst.c)))
    else:
        inst.source(inst.c)
        inst.set(Integer(8, False).pack(inst, differences))


@opcode.forms("IDP", 0x026, WITHOUT_IMMEDIATES)
def dot_product(inst: Instruction) -> None:
    bits, first_byte = inst.choice(76, 2, {0: (8, 0), 1: (16, 0), 3: (16, 2)})
    a = Integer(bits, inst.flag(73)).unpack(inst, inst.source(A))
    b = Integer(8, inst.flag(74)).unpack(inst, inst.source(WIDE))
    total = signed_elements(inst, Integer(32, True), inst.c)[0]
    for pair in zip(a, b[first_byte:], strict=False):
        total = inst.out.multiply_add(*pair, total)
    inst.set(total)
