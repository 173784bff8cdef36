"""Barriers in shared memory, which count arrivals and, from Hopper on, the bytes of asynchronous copies."""

from hcq.mock.shader.builder import TRUE, Row, Space, Word
from hcq.mock.shader.sass.instruction import USES_UNIFORM_REGISTER, Instruction
from hcq.mock.shader.sass.memory import wide_address, window_address
from hcq.mock.shader.sass.opcodes import BEFORE_HOPPER, FROM_HOPPER, Opcodes

opcode = Opcodes()
opcode.refuse("an mbarrier instruction that no compiler emits", 0x1A7, 0x1B1, 0x1B2)

ARRIVE = 9  # among the operations of Ampere's atomics


def mbarrier_address(inst: Instruction, scaled: bool = False) -> Row:
    inst.expect(USES_UNIFORM_REGISTER, 1, 1)
    address = window_address(inst, Space.SHARED, uniform=64, scaled=scaled)
    return inst.row(inst.out.add(address.base, address.offset))


def variant(inst: Instruction) -> int:
    """Where the two bits lie that Blackwell's wider uniform register numbers pushed up."""
    return 76 if inst.sm >= 100 else 70


@opcode("SYNCS", 0x5B2, sms=FROM_HOPPER, uniform=True)
def initialize(inst: Instruction) -> None:
    inst.expect(72, 2, 1)  # .EXCH
    address = inst.out.add(inst.register(24), inst.signed_field(40, 24))
    inst.set(inst.out.mbarrier_exchange(address, inst.registers(32, 2), space=Space.SHARED, guard=inst.guard), 2)


@opcode("SYNCS", 0x9B1, sms=FROM_HOPPER)
def invalidate(inst: Instruction) -> None:
    """Without an address it only empties the barriers' cache, as after a plain store has initialized one."""
    if inst.flag(USES_UNIFORM_REGISTER):
        inst.out.mbarrier_invalidate(mbarrier_address(inst), space=Space.SHARED, guard=inst.guard)


@opcode("SYNCS", 0x9A7, sms=FROM_HOPPER)
def arrive_or_expect(inst: Instruction) -> None:
    """With .RED there is no token, and the barrier may be another block's."""
    out, address, count = inst.out, mbarrier_address(inst), inst.register(32)
    counts = {0: (1, count), 1: (1, 0), 2: (0, 1), 3: (0, count), 4: (0, out.subtract(0, count)), 5: (count, 0)}
    kind = inst.choice(73, 2, {0: "token", 1: "mask", 2: "reduce"})
    space = Space.CLUSTER if kind == "reduce" else Space.SHARED
    low, high = out.mbarrier_arrive(
        address, *inst.choice(84, 3, counts), immediate=inst.flag(75), space=space, guard=inst.guard
    )
    if kind == "mask":  # the lanes that arrived together, and the state before the first of them
        low = out.sass_match((address, 0), out.ballot(TRUE, inst.guard))
        high = out.shuffle(high, out.trailing_zeros(low))
    inst.set((low, high), 2)


@opcode("SYNCS", 0x5A7, sms=FROM_HOPPER)
def test_phase(inst: Instruction) -> None:
    inst.expect(variant(inst), 2, 1)  # .PHASECHK
    inst.ignore(72)  # .TRYWAIT may wait for a while, but need not
    over = inst.out.mbarrier_test(mbarrier_address(inst), inst.register(32), space=Space.SHARED, guard=inst.guard)
    inst.set_predicate(81, over)


@opcode("ARRIVES", 0x9B0)
def arrive_after_copies(inst: Instruction) -> None:
    """`cp.async.mbarrier.arrive`. With .TRANSCNT, each lane has first made the barrier expect one byte."""
    out, address = inst.out, mbarrier_address(inst)
    inst.expect(72, 4, 0b1010)  # .LDGSTSBAR.64
    out.mbarrier_follow_copies(address, space=Space.SHARED, guard=inst.guard)
    if inst.sm < 90:
        out.mbarrier_arrive_on_ampere(address, space=Space.SHARED, guard=inst.guard)
    else:
        arrivals, nbytes = inst.choice(variant(inst), 2, {1: (1, 0), 2: (0, -1)})
        out.mbarrier_arrive(address, arrivals, nbytes, space=Space.SHARED, guard=inst.guard)


def arrive_on_ampere(inst: Instruction, address: Word) -> None:
    inst.expect(73, 2, 2)  # .64
    inst.expect(87, 4, ARRIVE)
    inst.set(inst.out.mbarrier_arrive_on_ampere(address, space=Space.SHARED, guard=inst.guard), 2)


@opcode("ATOM", 0xF8A, sms=BEFORE_HOPPER)
def arrive_by_generic_address(inst: Instruction) -> None:
    out = inst.out
    address = wide_address(inst, Space.GENERIC, inst.signed_field(40, 24), uniform=64, wide=70, descriptor=71)
    generic = out.u64_add(address.base, address.offset)
    outside = inst.inverse(out.sass_lies_in(generic, immediate=Space.SHARED))
    out.refuse_if(inst.both(inst.guard, outside), "an arrival at an mbarrier that is not in shared memory")
    inst.set_predicate(81, TRUE)
    arrive_on_ampere(inst, out.subtract(generic[0], out.shared_window()[0]))
