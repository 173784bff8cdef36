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

NOT_EMULATED = {
    "a matrix instruction": (0x037, 0x03C, 0x03D, 0x03F, 0x07A, 0x07F, 0x1C5, *range(0x1E3, 0x1F4)),
    "a texture or surface instruction": (*range(0x160, 0x175), *range(0x193, 0x1A1), 0x1B3),
    "an mbarrier instruction": (0x1A7, 0x1B0, 0x1B1, 0x1B2),
    "a bulk copy (TMA)": range(0x1B4, 0x1BD),
    "a cluster instruction": (0x1BD, 0x1BE, 0x1C7, 0x1CA),
}


class Opcode(NamedTuple):
    name: str
    lower: Lower
    uniform: bool  # it runs once for the warp, on the uniform registers and predicates


class Opcodes:
    """A family's table, filled by using it as a decorator."""

    def __init__(self) -> None:
        self.rows: dict[tuple[int, int], Opcode] = {}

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


def describe_unknown(code: int) -> str:
    kind = next((kind for kind, bases in NOT_EMULATED.items() if code & 0x1FF in bases), "unknown")
    return f"opcode {code:#05x} is {kind}"
