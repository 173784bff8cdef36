"""Special registers, and the exchange of values between a warp's lanes."""

from collections.abc import Callable

from hcq.mock.shader.builder import TRUE, Builder, Relation, Row, Word
from hcq.mock.shader.sass.instruction import SIGN, TRUE_PREDICATE, USES_UNIFORM_REGISTER, Instruction
from hcq.mock.shader.sass.opcodes import BEFORE_HOPPER, FROM_HOPPER, Opcodes

opcode = Opcodes()

CONFIGURATION, CLOCK, TIMER, ZERO = 2, 80, 82, 255

SPECIAL_REGISTERS: dict[int, Callable[[Builder], Word]] = {
    0: lambda out: out.lane_index(),
    3: lambda out: out.multiply_add(out.wave_index(), 256, out.lane_index()),  # VIRTID, on the first SM
    33: lambda out: out.thread_index(immediate=0),
    34: lambda out: out.thread_index(immediate=1),
    35: lambda out: out.thread_index(immediate=2),
    37: lambda out: out.block_index(immediate=0),
    38: lambda out: out.block_index(immediate=1),
    39: lambda out: out.block_index(immediate=2),
    46: lambda out: out.local_window()[1],
    47: lambda out: out.shared_window()[1],
    50: lambda out: out.sass_shared_bytes(),
    55: lambda out: out.sass_local_origin(),
    56: lambda out: out.shift_left(1, out.lane_index()),  # the masks of the lanes ==, <, <=, > and >= this one
    57: lambda out: out.bit_not(out.shift_left(TRUE, out.lane_index())),
    58: lambda out: out.bit_not(out.shift_left(TRUE - 1, out.lane_index())),
    59: lambda out: out.shift_left(TRUE - 1, out.lane_index()),
    60: lambda out: out.shift_left(TRUE, out.lane_index()),
    67: lambda out: 0,  # the SM
    CLOCK: lambda out: out.clock()[0],
    CLOCK + 1: lambda out: out.clock()[1],
    TIMER: lambda out: out.clock()[0],
    TIMER + 1: lambda out: out.clock()[1],
    136: lambda out: out.cluster_rank(),
    138: lambda out: 0,  # which of a launch's two sizes of cluster this has: the regular one
    ZERO: lambda out: 0,
}


@opcode("S2R", 0x919)
@opcode("S2UR", 0x9C3, uniform=True)
def read_special(inst: Instruction) -> None:
    if inst.field(72, 8) == CONFIGURATION:  # warps in an SM, and lanes in a warp
        inst.set((64 if inst.sm in (80, 90, 100) else 48) << 8 | 32)
    else:
        inst.set(inst.choice(72, 8, SPECIAL_REGISTERS)(inst.out))


@opcode("CS2R", 0x805)
@opcode("CS2UR", 0x8CB, sms=[120], uniform=True)
def read_special_pair(inst: Instruction) -> None:
    if inst.flag(80):
        inst.set(inst.out.clock() if inst.choice(72, 8, {ZERO: False, CLOCK: True, TIMER: True}) else 0, 2)
    else:
        read_special(inst)


@opcode("SHFL", 0x389, 0x589, 0x989, 0xF89)
def shuffle(inst: Instruction) -> None:
    lane = inst.field(53, 5) if inst.code in (0x989, 0xF89) else inst.register(32)
    bounds = inst.field(40, 13) if inst.code in (0x589, 0xF89) else inst.register(64)
    source, in_bounds = inst.out.sass_shuffle_source(lane, bounds, immediate=inst.field(58, 2))
    inst.set_predicate(81, in_bounds)
    inst.set(inst.out.shuffle(inst.register(24), source))


@opcode("VOTE", 0x806)
@opcode("VOTEU", 0x886)
def vote(inst: Instruction) -> None:
    out = inst.out
    ballot, voters = out.ballot(inst.predicate(87), inst.guard), out.ballot(TRUE, inst.guard)
    everyone = out.u32_compare(ballot, voters, immediate=Relation.EQUAL)
    someone = out.u32_compare(ballot, 0, immediate=Relation.DIFFERENT)
    verdict = inst.choice(72, 2, {0: everyone, 1: someone, 2: out.bit_or(everyone, out.bit_not(someone))})
    if inst.name == "VOTE":
        inst.set_predicate(81, verdict)
        inst.set(ballot)
        return
    if inst.sets_predicate(81):
        out.write(inst.predicate_row(inst.field(81, 3), uniform=True), verdict, out.sass_any(inst.guard))
    inst.set_uniform(ballot)


@opcode("MATCH", 0x3A1)
def match(inst: Instruction) -> None:
    out, lanes = inst.out, inst.out.ballot(TRUE, inst.guard)
    peers = out.sass_match(inst.registers(24, 2 if inst.flag(73) else 1), lanes)
    if inst.flag(79):  # .ANY
        inst.expect(81, 3, TRUE_PREDICATE)
        inst.set(peers)
    else:
        all_agree = out.u32_compare(peers, lanes, immediate=Relation.EQUAL)
        inst.set_predicate(81, all_agree)
        inst.set(out.bit_and(all_agree, lanes))


def reduce_integers(inst: Instruction, operation: str) -> None:
    if inst.flag(73) and operation in ("min", "max"):
        operation = f"signed_{operation}"
    inst.set_uniform(inst.out.emit(f"sass_reduce_{operation}", inst.register(24), inst.guard))


@opcode("REDUX", 0x3C4)
def reduce_lanes(inst: Instruction) -> None:
    reduce_integers(inst, inst.choice(78, 3, dict(enumerate(("and", "or", "xor", "sum", "min", "max")))))


@opcode("CREDUX", 0x2CC, sms=[100])
def extreme_of_lanes(inst: Instruction) -> None:
    out, operation = inst.out, "min" if inst.flag(79) else "max"
    if not inst.flag(74):
        reduce_integers(inst, operation)
        return
    value = out.bit_and_not(inst.register(24), SIGN) if inst.flag(78) else inst.register(24)
    result = out.emit(f"sass_reduce_float_{operation}", value, inst.guard)
    if inst.flag(77):  # .NAN
        is_nan = out.f32_compare(value, value, immediate=Relation.UNORDERED)
        result = out.bit_or(result, out.sass_reduce_or(is_nan, inst.guard))
    inst.set_uniform(out.sass_canonical(result))


def first_lane(inst: Instruction, among: Word = TRUE) -> Row:
    return inst.row(inst.out.trailing_zeros(inst.out.ballot(among, inst.guard)))


@opcode("R2UR", 0x3C2, sms=BEFORE_HOPPER)
@opcode("R2UR", 0x2CA, sms=FROM_HOPPER)
def register_to_uniform(inst: Instruction) -> None:
    """The predicate marks the lanes whose value is another."""
    value = inst.register(24)
    chosen = inst.out.shuffle(value, first_lane(inst))
    if inst.sm >= 100:
        inst.ignore(87)  # .BROADCAST
    differs = inst.out.u32_compare(value, chosen, immediate=Relation.DIFFERENT)
    if inst.sm >= 90 and inst.flag(84) and inst.sets_predicate(81):  # .OR
        differs = inst.out.bit_or(differs, inst.predicate_row(inst.field(81, 3)))
    inst.set_predicate(81, differs)
    inst.set_uniform(chosen)


@opcode("ELECT", 0x82F, sms=FROM_HOPPER)
def elect(inst: Instruction) -> None:
    leader = first_lane(inst, inst.uniform_registers(32)[0] if inst.flag(USES_UNIFORM_REGISTER) else inst.predicate(87))
    inst.set_predicate(81, inst.out.u32_compare(inst.out.lane_index(), leader, immediate=Relation.EQUAL))
    inst.set_uniform(leader)


@opcode("USETMAXREG", 0x9C8, sms=FROM_HOPPER, uniform=True)
def set_register_count(inst: Instruction) -> None:
    """The warp gives registers to its block's pool, or takes some. Compiled code retries until it gets them."""
    out, count = inst.out, inst.field(32, 10)
    inst.choice(72, 3, {5: "release", 6: "try to take"})
    out.resize_registers(count, out.launch_value(immediate=0), guard=inst.guard)
    inst.set_predicate(81, TRUE)
