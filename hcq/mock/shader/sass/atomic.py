"""Atomic updates and reductions of memory."""

from typing import NamedTuple

from hcq.mock.shader.builder import TRUE, Relation, Row, Space, Value
from hcq.mock.shader.sass.instruction import USES_UNIFORM_REGISTER, Instruction
from hcq.mock.shader.sass.mbarrier import ARRIVE, arrive_on_ampere, mbarrier_address
from hcq.mock.shader.sass.memory import Address, wide_address, window_address
from hcq.mock.shader.sass.opcodes import BEFORE_HOPPER, BLACKWELL, FROM_HOPPER, Opcodes

opcode = Opcodes()


class Cell(NamedTuple):
    """What an instruction updates: `repeats` values of `size` bytes."""

    kind: str
    size: int
    repeats: int = 1


OPERATIONS = dict(enumerate(("add", "min", "max", "increment", "decrement", "and", "or", "xor", "exchange")))
INTEGER_CELLS = {0: Cell("unsigned", 4), 1: Cell("signed", 4), 2: Cell("unsigned", 8)}
AMPERE_CELLS = INTEGER_CELLS | {3: Cell("flushed", 4), 4: Cell("f16x2", 4), 5: Cell("signed", 8), 6: Cell("float", 8)}
HOPPER_CELLS = INTEGER_CELLS | {3: Cell("signed", 8)}
HOPPER_FLOAT_CELLS = {15: Cell("float", 8)} | {
    first + doubling: Cell(kind, 4, 1 << doubling)
    for first, kind in ((0, "f16x2"), (3, "bf16x2"), (9, "flushed"), (12, "float"))
    for doubling in range(3)
}
FLOAT_BASES = (0x1A2, 0x1A3, 0x1A6)  # from Hopper on, floats have opcodes of their own


def update(
    inst: Instruction, name: str, address: Address, size: int, value: Value, other: Value = 0
) -> tuple[Row, ...]:
    return inst.out.atomic(
        name, address.space, address.base, size, value, other, offset=address.offset, guard=inst.guard
    )


def apply(inst: Instruction, address: Address, cell: Cell, operation: str) -> list[Row]:
    words = cell.size // 4
    values = inst.registers(32, words * cell.repeats)
    if cell.kind in ("signed", "unsigned"):
        name = f"{cell.kind}_{operation}" if operation in ("min", "max") else operation
    elif operation == "add":
        name = f"{cell.kind}_add"
    else:
        raise inst.unsupported(f"the {operation} of floating-point numbers")
    if cell.kind == "flushed":
        name, values = "float_add", [inst.out.f32_flush(value) for value in values]
    old: list[Row] = []
    for index in range(cell.repeats):
        old += update(inst, name, address.plus(index * cell.size), cell.size, values[index * words :][:words])
    return old


def apply_widely(inst: Instruction, space: Space, returns: bool) -> list[Row]:
    floats, blackwell = inst.code & 0x1FF in FLOAT_BASES, inst.sm >= 100
    if floats:
        cell, operation = inst.choice(73, 4, HOPPER_FLOAT_CELLS), inst.choice(88, 2, OPERATIONS)
    else:
        cell = inst.choice(73, 3, HOPPER_CELLS if inst.sm >= 90 else AMPERE_CELLS)
        operation = inst.choice(87, 4 if returns else 3, OPERATIONS)
    # Blackwell's wider uniform register numbers pushed these two bits to wherever there was room.
    wide = 90 if not returns else 63 if blackwell else 70
    descriptor = 71 if not blackwell else 81 if not returns else 90 if floats else 76
    offset = inst.signed_field(40, 23 if wide == 63 and inst.flag(USES_UNIFORM_REGISTER) else 24)
    return apply(inst, wide_address(inst, space, offset, uniform=64, wide=wide, descriptor=descriptor), cell, operation)


def space_of(inst: Instruction) -> Space:
    return {"ATOM": Space.GENERIC, "ATOMG": Space.GLOBAL, "ATOMS": Space.SHARED}[inst.name]


@opcode("ATOM", 0x38A, 0x98A)
@opcode("ATOMG", 0x3A8, 0x9A8)
@opcode("ATOM", 0x3A2, 0x9A2, sms=FROM_HOPPER)
@opcode("ATOMG", 0x3A3, 0x9A3, sms=FROM_HOPPER)
def update_and_return(inst: Instruction) -> None:
    old = apply_widely(inst, space_of(inst), returns=True)
    inst.set_predicate(81, TRUE)  # success, so the kernel skips its compare-and-swap fallback
    inst.set(old, len(old))


@opcode("RED", 0x98E, sms=BEFORE_HOPPER)
@opcode("REDG", 0x98E, 0x9A6, sms=FROM_HOPPER)
def reduce_into(inst: Instruction) -> None:
    apply_widely(inst, Space.GLOBAL, returns=False)


@opcode("ATOMS", 0x38C, 0x98C)
def update_shared(inst: Instruction) -> None:
    address = window_address(inst, Space.SHARED, uniform=64, scaled=True)
    old = apply(inst, address, inst.choice(73, 2, INTEGER_CELLS), inst.choice(87, 4, OPERATIONS))
    inst.set(old, len(old))


@opcode("ATOMS", 0xF8C)
def count_in_shared(inst: Instruction) -> None:
    if inst.sm < 90 and inst.peek(87, 4) == ARRIVE:
        arrive_on_ampere(inst, mbarrier_address(inst, scaled=True))
        return
    inst.expect(87, 4, 11 if inst.sm >= 90 else 10)  # .POPC.INC
    inst.set(update(inst, "add", window_address(inst, Space.SHARED, uniform=64, scaled=True), 4, 1))


@opcode("ATOM", 0x38B)
@opcode("ATOMG", 0x3A9)
@opcode("ATOMS", 0x38D)
@opcode("ATOMS", 0x58D, sms=BLACKWELL)
def compare_and_swap(inst: Instruction) -> None:
    """With .CAST the result is whether it stored, in a register or a predicate."""
    out, space, size = inst.out, space_of(inst), inst.choice(73, 2, INTEGER_CELLS).size
    inst.expect(USES_UNIFORM_REGISTER, 1, 0)
    if space == Space.SHARED:
        address = window_address(inst, space, uniform=64, scaled=True)
    else:
        address = wide_address(inst, space, inst.signed_field(40, 24), uniform=64)
    expected = inst.registers(32, size // 4)
    result: Value = update(inst, "compare_exchange", address, size, inst.registers(64, size // 4), expected)
    if inst.choice(87, 2, {0: False, 1: True, 3: True}):
        stored = out.u64_compare(result, expected, immediate=Relation.EQUAL)
        if inst.code == 0x58D:
            inst.set_predicate(81, stored)
            return
        result = out.bit_and(stored, 1)
    if space != Space.SHARED:
        inst.set_predicate(81, TRUE)
    inst.set(result, size // 4)
