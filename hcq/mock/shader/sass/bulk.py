"""Hopper's asynchronous copies: of contiguous bytes, of a box of a tensor (TMA), and of registers.

A destination in shared memory is a pair of registers: the address, and that of the mbarrier to tell.
"""

from hcq.mock.shader.builder import ACTIVE, TRUE, Space, Word
from hcq.mock.shader.sass.instruction import USES_UNIFORM_REGISTER, Instruction
from hcq.mock.shader.sass.opcodes import BLACKWELL, FROM_HOPPER, Opcodes

opcode = Opcodes()

# As in interpreter/bulk.h, which has the other operations.
REPLACE = 8
U32, S32, U64, S64, F16, F32, F32_FLUSHED, F64, BF16 = range(2, 11)
REDUCED_ELEMENTS = dict(enumerate((U32, S32, U64, S64, F16, F32, F32_FLUSHED, F64, BF16)))

RANKS = {number: number + 1 for number in range(5)}
GATHERED_ROWS = 4
EVERY_BYTE = 0xFFFF


def reduction(operation: int, element: int = 0) -> int:
    return element << 4 | operation


def ignore_cache_policy(inst: Instruction) -> None:
    if inst.flag(76):
        inst.uniform_registers(40)


def mask_if(inst: Instruction, present: bool, otherwise: int) -> Word:
    """A mask, of blocks or of bytes, lies in the upper half of the last register."""
    return inst.row(inst.out.u32_shift_right(inst.register(64), 16)) if present else otherwise


@opcode("UBLKCP", 0x3BA, sms=FROM_HOPPER, uniform=True)
@opcode("UBLKRED", 0x3BB, sms=FROM_HOPPER, uniform=True)
def copy_bytes(inst: Instruction) -> None:
    out, copying = inst.out, inst.name == "UBLKCP"
    source_space, space = inst.choice(
        73, 2, {1: (Space.GLOBAL, Space.CLUSTER), 2: (Space.SHARED, Space.GLOBAL), 3: (Space.SHARED, Space.CLUSTER)}
    )
    ignore_cache_policy(inst)
    update = REPLACE if copying else reduction(inst.field(87, 3), inst.choice(81, 4, REDUCED_ELEMENTS))
    destination, source = inst.registers(32, 2), inst.registers(24, 2 if source_space == Space.GLOBAL else 1)
    size = out.shift_left(out.bit_and(inst.register(64), 0xFFFF), 4)
    if space == Space.GLOBAL:
        mask = mask_if(inst, copying and inst.sm >= 100 and inst.flag(84), EVERY_BYTE)
        out.bulk_copy_to_global(destination, source, size, mask, immediate=update, guard=inst.guard)
    else:
        ranks = mask_if(inst, copying and inst.flag(75), TRUE)
        out.bulk_copy_to_shared(
            destination, source, size, ranks, immediate=update, space=source_space, guard=inst.guard
        )


def box_shape(inst: Instruction, mode_bits: int, gathering: int | None) -> tuple[int, int]:
    """The tensor's rank, and how many coordinates place the box: a gather has a column and four rows."""
    ignore_cache_policy(inst)
    rank, mode = inst.choice(79, 3, RANKS), inst.field(82, mode_bits if inst.sm >= 100 else 1)
    if mode == gathering and rank == 2:
        return rank, 1 + GATHERED_ROWS
    if mode:
        raise inst.unsupported("im2col mode")
    return rank, rank


@opcode("UTMALDG", 0x3B4, 0x5B4, sms=FROM_HOPPER, uniform=True)
def load_box(inst: Instruction) -> None:
    rank, coordinates = box_shape(inst, 3, gathering=4)
    if inst.sm >= 100 and inst.flag(85):
        raise inst.unsupported(".cta_group::2, which serves tensor memory (tcgen05)")
    if inst.code == 0x3B4:
        inst.expect(75, 1, 1)  # .MULTICAST
    address, mbarrier, *corner = inst.registers(32, 2 + coordinates)
    ranks = mask_if(inst, inst.code == 0x3B4, TRUE)
    inst.out.tensor_load(inst.registers(24, 2), corner, (address, mbarrier), ranks, size=rank, guard=inst.guard)


@opcode("UTMASTG", 0x3B5, sms=FROM_HOPPER, uniform=True)
@opcode("UTMAREDG", 0x3B6, sms=FROM_HOPPER, uniform=True)
def store_box(inst: Instruction) -> None:
    copying = inst.name == "UTMASTG"
    rank, coordinates = box_shape(inst, 2, gathering=2) if copying else box_shape(inst, 1, gathering=None)
    source, *corner = inst.registers(32, 1 + coordinates)
    operation = REPLACE if copying else inst.field(87, 3)
    inst.out.tensor_store(inst.registers(24, 2), corner, source, immediate=operation, size=rank, guard=inst.guard)


@opcode("UBLKPF", 0x3BC, sms=FROM_HOPPER, uniform=True)
@opcode("UTMAPF", 0x3B8, 0x5B8, sms=FROM_HOPPER, uniform=True)
@opcode("UTMACCTL", 0x9B9, sms=FROM_HOPPER, uniform=True)
@opcode("CCTL", 0x540, sms=BLACKWELL, uniform=True)
def control_cache(inst: Instruction) -> None:
    """Prefetches, and invalidations of tensor maps, which the mock reads afresh for every copy."""
    inst.ignore(24, 67)


@opcode("STAS", 0xDBD, sms=FROM_HOPPER)
@opcode("REDAS", 0xDBE, sms=FROM_HOPPER)
def store_asynchronously(inst: Instruction) -> None:
    if inst.name == "STAS":
        inst.expect(90, 1, 1)  # a pair of addresses
        size, update = inst.choice(73, 3, {4: 4, 5: 8, 6: 16}), REPLACE
    else:
        inst.expect(72, 1, 1)
        size, element = inst.choice(73, 2, {0: (4, U32), 1: (4, S32), 2: (8, U64)})
        update = reduction(inst.field(87, 3), element)
    inst.expect(USES_UNIFORM_REGISTER, 1, 1)
    if inst.uniform_registers(64) != [0]:
        raise inst.unsupported("a uniform register in its address")
    value = inst.registers(32, size // 4)
    inst.out.store_asynchronously(inst.registers(24, 2), value, immediate=update, size=size, guard=inst.guard)


@opcode("USTGR", 0x377, sms=[100], uniform=True)
@opcode("UREDGR", 0x378, sms=[100], uniform=True)
def release_to_global(inst: Instruction) -> None:
    """`st.async` and `red.async` to global memory, which other chips do with a fence and a plain instruction."""
    out, address, offset = inst.out, inst.registers(24, 2), inst.signed_field(40, 24)
    inst.ignore(77, 10)  # the scope, and eviction priorities
    leader = inst.both(inst.guard, out.bit_and(ACTIVE, out.subtract(0, ACTIVE)))
    size = inst.choice(73, 3, {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 8} if inst.name == "USTGR" else {0: 4, 1: 4, 2: 8})
    value = inst.registers(32, (size + 3) // 4)
    if inst.name == "USTGR":
        out.store(Space.GLOBAL, address, size, value, offset=offset, guard=leader, aligned=True, coherent=True)
    else:
        out.atomic("add", Space.GLOBAL, address, size, value, offset=offset, guard=leader)


@opcode("UMEMSETS", 0x3CB, sms=BLACKWELL, uniform=True)
def clear_shared(inst: Instruction) -> None:
    inst.expect(32, 8, 0xFF)  # the value is always zero
    address = inst.out.add(inst.register(24), inst.signed_field(40, 24))
    inst.out.clear_shared(address, inst.register(64), guard=inst.guard)
