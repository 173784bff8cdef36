"""Takes an instruction to the function that lowers it, and refuses it unless every bit was understood."""

import pkgutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from hcq.mock.shader.builder import Builder
from hcq.mock.shader.faults import UnsupportedError
from hcq.mock.shader.sass.instruction import INSTRUCTION_BYTES, Instruction, instruction_set
from hcq.mock.shader.sass.opcodes import Opcode, Opcodes


def _families() -> list[Opcodes]:
    """Every module of this package that has a table named `opcode` is a family."""
    names = [f"{__package__}.{module.name}" for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return [table for name in names if (table := vars(import_module(name)).get("opcode"))]


FAMILIES = _families()
OPCODES: dict[tuple[int, int], Opcode] = {key: row for family in FAMILIES for key, row in family.rows.items()}
NOT_EMULATED = {base: kind for family in FAMILIES for base, kind in family.refused.items()}


@dataclass(frozen=True)
class SassTarget:
    arch: str
    register_count: int

    @property
    def sm(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    def begin(self, out: Builder) -> "SassLowering":
        return SassLowering(self, out, self.register_count)


@dataclass
class SassLowering:
    target: SassTarget
    out: Builder
    register_count: int

    def decode(self, code: bytes, offset: int) -> Instruction:
        if len(code) < INSTRUCTION_BYTES or offset % INSTRUCTION_BYTES:
            raise UnsupportedError("it is not a whole instruction on a 16-byte boundary")
        word, sm = int.from_bytes(code, "little"), self.target.sm
        opcode = OPCODES.get((instruction_set(sm), word & 0xFFF))
        if opcode is None:
            raise UnsupportedError(f"opcode {word & 0xFFF:#05x} is {NOT_EMULATED.get(word & 0x1FF, 'unknown')}")
        instruction = Instruction(self.out, word, offset, opcode.name, opcode.uniform, sm, self.register_count)
        opcode.lower(instruction)
        instruction.refuse_unread_bits()
        if opcode.name == "USETMAXREG":  # code that uses more registers is only reached, and decoded, after this
            self.register_count = max(self.register_count, instruction.peek(32, 10))
        return instruction

    def lower(self, code: bytes, offset: int) -> tuple[int, bool]:
        return INSTRUCTION_BYTES, self.decode(code, offset).falls_through
