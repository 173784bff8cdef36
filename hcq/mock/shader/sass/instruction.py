"""The fields and operands of one 128-bit instruction.

Reading a field marks its bits as understood. A bit that is set and was never read makes the instruction unsupported,
so a modifier cannot be overlooked. Operands come out as rows, or as plain integers where the encoding fixes them.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, TypeVar

from hcq.mock.shader.builder import ACTIVE, TRUE, Builder, Row, Space, Value, Word, words_of
from hcq.mock.shader.faults import UnsupportedError

Choice = TypeVar("Choice")

INSTRUCTION_BYTES = 16
SCHEDULING_BITS = ~0 << 105  # stalls, scoreboards and operand reuse, which change no result
ZERO_REGISTER = 255
TRUE_PREDICATE = 7
FALSE_PREDICATE = 15  # with its negation bit
USES_UNIFORM_REGISTER = 91
SIGN = 1 << 31


class Form(IntEnum):
    """Which of the sources b and c is something other than a register."""

    REGISTERS = 1
    IMMEDIATE_C = 2
    CONSTANT_C = 3
    IMMEDIATE_B = 4
    CONSTANT_B = 5
    UNIFORM_B = 6
    UNIFORM_C = 7


class Slot(NamedTuple):
    """Where a source and its modifiers lie."""

    low: int
    negate: int
    absolute: int


A = Slot(24, 72, 73)
WIDE = Slot(32, 63, 62)  # holds the source that the form varies, or else b
LAST = Slot(64, 75, 74)


def instruction_set(chip: int) -> int:
    """The first chip of a family, whose encodings the later ones keep: 103 gives 100."""
    return chip - chip % 10 if chip >= 100 else chip


class Instruction:
    def __init__(
        self, out: Builder, word: int, offset: int, name: str, uniform: bool, chip: int, register_count: int
    ) -> None:
        self.out, self.offset, self.name, self.uniform = out, offset, name, uniform
        self.chip, self.sm = chip, instruction_set(chip)
        self.code, self.form = word & 0xFFF, word >> 9 & 7
        self.b, self.c = (LAST, WIDE) if self.form in (2, 3, 7) else (WIDE, LAST)
        self.falls_through = True
        self._word, self._register_count = word, register_count
        self._read = SCHEDULING_BITS | 0xFFFF | uniform << USES_UNIFORM_REGISTER

    def peek(self, low: int, width: int) -> int:
        return self._word >> low & (1 << width) - 1

    def field(self, low: int, width: int) -> int:
        self._read |= (1 << width) - 1 << low
        return self.peek(low, width)

    def signed_field(self, low: int, width: int) -> int:
        return (self.field(low, width) ^ 1 << width - 1) - (1 << width - 1)

    def flag(self, bit: int) -> bool:
        return bool(self.field(bit, 1))

    def ignore(self, low: int, width: int = 1) -> None:
        """Accept a hint that changes no result, or a field that this variant does not use."""
        self.field(low, width)

    def choice(self, low: int, width: int, choices: Mapping[int, Choice]) -> Choice:
        value = self.field(low, width)
        if value not in choices:
            raise self.unsupported(f"{value:#x} in bits {low} to {low + width - 1}")
        return choices[value]

    def expect(self, low: int, width: int, value: int) -> None:
        self.choice(low, width, {value: None})

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} with {what}")

    def refuse_unread_bits(self) -> None:
        if unread := self._word & ~self._read:
            raise self.unsupported("modifier bit " + ", ".join(str(bit) for bit in range(128) if unread >> bit & 1))

    @property
    def unconditional(self) -> bool:
        return self.field(12, 4) == TRUE_PREDICATE

    @cached_property
    def guard(self) -> Word:
        """The lanes that execute this. A uniform instruction writes whole rows, or nothing."""
        if self.uniform:
            return TRUE if self.unconditional else self.out.move(self.predicate(12))
        return self.both(ACTIVE, self.predicate(12))

    def both(self, first: Word, second: Word) -> Word:
        if TRUE in (first, second):
            return second if first == TRUE else first
        return self.row(self.out.bit_and(first, second))

    def inverse(self, value: Word) -> Word:
        return value ^ TRUE if isinstance(value, int) else self.row(self.out.bit_not(value))

    @staticmethod
    def row(result: Row) -> Row:
        """Give a micro-op's result its type."""
        return result

    def predicate_row(self, number: int, uniform: bool = False) -> Row:
        return self.out.register(f"{'UP' if uniform or self.uniform else 'P'}{number}")

    def predicate(self, low: int, uniform: bool = False) -> Word:
        """A predicate's number and, after it, its negation bit."""
        number = self.field(low, 3)
        value = TRUE if number == TRUE_PREDICATE else self.predicate_row(number, uniform)
        return self.inverse(value) if self.flag(low + 3) else value

    def sets_predicate(self, low: int) -> bool:
        return self.field(low, 3) != TRUE_PREDICATE

    def set_predicate(self, low: int, value: Word) -> None:
        if self.sets_predicate(low):
            self.out.write(self.predicate_row(self.field(low, 3)), value, self.guard)

    def uniform_registers(self, low: int, count: int = 1) -> Sequence[Word]:
        self.ignore(USES_UNIFORM_REGISTER)
        width = 8 if self.sm >= 100 else 6
        return self._rows("UR", self.field(low, width), count, zero=(1 << width) - 1)

    def registers(self, low: int, count: int = 1) -> Sequence[Word]:
        if self.uniform:
            return self.uniform_registers(low, count)
        first = self.field(low, 8)
        if first != ZERO_REGISTER and first + count > self._register_count:
            raise self.unsupported(f"R{first + count - 1}, in a launch of only {self._register_count} registers")
        return self._rows("R", first, count, zero=ZERO_REGISTER)

    def register(self, low: int) -> Word:
        return self.registers(low)[0]

    def _rows(self, file: str, first: int, count: int, zero: int) -> Sequence[Word]:
        if first == zero:
            return [0] * count
        return [self.out.register(f"{file}{first + index}") for index in range(count)]

    def is_immediate(self, slot: Slot) -> bool:
        return slot is WIDE and self.form in (Form.IMMEDIATE_B, Form.IMMEDIATE_C)

    def sources(self, slot: Slot, count: int) -> Sequence[Word]:
        """A source of `count` words. An immediate is sign-extended."""
        if slot is not WIDE or self.form == Form.REGISTERS:
            return self.registers(slot.low, count)
        if self.is_immediate(slot):
            return words_of(self.signed_field(32, 32), count)
        if self.form in (Form.UNIFORM_B, Form.UNIFORM_C):
            return self.uniform_registers(32, count)
        address = (self.field(38, 16), self.field(54, 5))
        return self.out.load(Space.CONSTANT, address, 4 * count, guard=self.guard, aligned=True)

    def source(self, slot: Slot) -> Word:
        return self.sources(slot, 1)[0]

    def negated(self, slot: Slot) -> bool:
        return not self.is_immediate(slot) and self.flag(slot.negate)

    def signs_applied(self, slot: Slot, value: Word, sign_bits: int = SIGN) -> Word:
        """Apply a floating-point source's absolute value and negation."""
        if not self.is_immediate(slot) and self.flag(slot.absolute):
            value = value & ~sign_bits if isinstance(value, int) else self.out.bit_and_not(value, sign_bits)
        if self.negated(slot):
            value = value ^ sign_bits if isinstance(value, int) else self.out.bit_xor(value, sign_bits)
        return value

    def set(self, value: Value, count: int = 1, low: int = 16) -> None:
        """Write the result. This comes last, since the destination may also be a source."""
        self._write(self.registers(low, count), value, self.guard)

    def set_uniform(self, value: Word) -> None:
        """Write a uniform register from an instruction that runs in lanes, if any lane does."""
        self._write(self.uniform_registers(16), value, self.out.sass_any(self.guard))

    def _write(self, targets: Sequence[Word], value: Value, guard: Word) -> None:
        if rows := [target for target in targets if isinstance(target, Row)]:
            self.out.write(rows, value, guard)
