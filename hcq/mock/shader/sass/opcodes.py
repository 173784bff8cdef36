"""How each family of instructions declares its opcodes.

An opcode has 12 bits. In arithmetic instructions the top three are the *form*, which says where the operands are.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from hcq.mock.shader.sass.instruction import Form, Instruction

Lower = Callable[[Instruction], None]

ALL_SMS = (80, 86, 89, 90, 100, 120)
BEFORE_HOPPER, FROM_HOPPER = ALL_SMS[:3], ALL_SMS[3:]
BEFORE_BLACKWELL, BLACKWELL = ALL_SMS[:4], ALL_SMS[4:]

VARIED_B = (Form.REGISTERS, Form.IMMEDIATE_B, Form.CONSTANT_B, Form.UNIFORM_B)
VARIED_C = (Form.REGISTERS, Form.IMMEDIATE_C, Form.CONSTANT_C, Form.UNIFORM_C)
VARIED_B_OR_C = tuple(Form)
WITHOUT_IMMEDIATES = (Form.REGISTERS, Form.CONSTANT_B, Form.UNIFORM_B)
UNIFORM_FORMS = (Form.REGISTERS, Form.IMMEDIATE_B, Form.IMMEDIATE_C)
TWINS_OF_SM_120 = (*range(0x049, 0x05F), 0x085, 0x0A6)  # floating point among them


class Opcode(NamedTuple):
    name: str
    lower: Lower
    uniform: bool  # it runs once for the warp, on the uniform registers and predicates


class Opcodes:
    """A family's table, filled by using it as a decorator."""

    def __init__(self) -> None:
        self.rows: dict[tuple[int, int], Opcode] = {}
        self.refused: dict[int, str] = {}

    def refuse(self, kind: str, *bases: int) -> None:
        """Name opcodes that are not emulated, by their low nine bits, for the error. A declared opcode wins."""
        self.refused.update(dict.fromkeys(bases, kind))

    def __call__(
        self, name: str, *codes: int, sms: Iterable[int] = ALL_SMS, uniform: bool = False
    ) -> Callable[[Lower], Lower]:
        def declare(lower: Lower) -> Lower:
            self.rows.update({(sm, code): Opcode(name, lower, uniform) for sm in sms for code in codes})
            return lower

        return declare

    def forms(
        self,
        name: str,
        base: int,
        forms: Iterable[Form],
        *,
        uniform: int = 0,
        sms: Iterable[int] = ALL_SMS,
    ) -> Callable[[Lower], Lower]:
        """Declare an arithmetic instruction, and with `uniform` the base opcode of its twin in the uniform unit."""

        def declare(lower: Lower) -> Lower:
            for form in forms:
                # Blackwell reads constants only with loads.
                constant = form in (Form.CONSTANT_B, Form.CONSTANT_C)
                self(name, form << 9 | base, sms=[sm for sm in sms if sm < 100 or not constant])(lower)
                if uniform and form in UNIFORM_FORMS:
                    twin_sms = [sm for sm in sms if sm == 120 or uniform not in TWINS_OF_SM_120]
                    self(f"U{name}", form << 9 | uniform, sms=twin_sms, uniform=True)(lower)
            return lower

        return declare
