"""Branches, calls, reconvergence and barriers."""

from hcq.mock.shader.builder import ACTIVE, PATIENT, TRUE, Completion, Relation, Row, Value, Word
from hcq.mock.shader.sass.instruction import (
    INSTRUCTION_BYTES,
    TRUE_PREDICATE,
    USES_UNIFORM_REGISTER,
    WIDE,
    Instruction,
)
from hcq.mock.shader.sass.opcodes import BEFORE_BLACKWELL, BEFORE_HOPPER, FROM_HOPPER, Opcodes

opcode = Opcodes()
opcode.refuse("a texture or surface instruction", *range(0x160, 0x175), *range(0x193, 0x1A1), 0x1B3)

DIVERGED, CONVERGED = 2, 3  # BRA.DIV and BRA.CONV


def taking_lanes(inst: Instruction) -> Word:
    return inst.both(inst.guard, inst.predicate(87))


def encoded_target(inst: Instruction) -> int:
    upper = inst.signed_field(34, 48)
    return 4 * (upper << 8 | inst.field(16, 8) if inst.sm >= 90 else upper)


def relative_target(inst: Instruction) -> int:
    return inst.offset + INSTRUCTION_BYTES + encoded_target(inst)


def jump(inst: Instruction, target: int, lanes: Word) -> None:
    inst.out.branch(immediate=target, guard=lanes)
    inst.falls_through = lanes != ACTIVE


def jump_indirectly(inst: Instruction, address: Value) -> None:
    lanes = taking_lanes(inst)
    inst.out.branch_indirect(address, guard=lanes)
    inst.falls_through = lanes != ACTIVE


def is_converged(inst: Instruction) -> Row:
    """Whether the lanes that run, and whose guard holds, are just the live lanes of the mask."""
    out, mask = inst.out, inst.out.sass_alive()
    inst.expect(87, 4, TRUE_PREDICATE)
    if inst.flag(USES_UNIFORM_REGISTER):
        named = inst.uniform_registers(24)[0]
        mask = out.bit_and(mask, inst.inverse(named) if inst.flag(82 if inst.sm >= 100 else 30) else named)
    present = out.ballot(TRUE, inst.guard)
    return inst.row(out.u64_compare((present, present), (mask, ACTIVE), immediate=Relation.EQUAL))


@opcode("BRA", 0x947)
def branch(inst: Instruction) -> None:
    mode, target = inst.field(32, 2), relative_target(inst)
    if mode in (DIVERGED, CONVERGED):
        jump(inst, target, is_converged(inst) if mode == CONVERGED else inst.inverse(is_converged(inst)))
    elif mode:  # .U: all lanes go if every lane would or, with .ANY, if one would
        willing = inst.out.ballot(TRUE, taking_lanes(inst))
        if inst.sm >= 90 and inst.flag(84):
            jump(inst, target, inst.out.u32_compare(willing, 0, immediate=Relation.DIFFERENT))
        else:
            jump(inst, target, inst.out.u32_compare(willing, ACTIVE, immediate=Relation.EQUAL))
    else:
        jump(inst, target, taking_lanes(inst))


@opcode("BRA", 0x547)
def branch_on_uniform_predicate(inst: Instruction) -> None:
    inst.expect(32, 2, 1)
    inst.ignore(USES_UNIFORM_REGISTER)
    jump(inst, relative_target(inst), inst.both(taking_lanes(inst), inst.predicate(24, uniform=True)))


@opcode("CALL", 0x944)
def call(inst: Instruction) -> None:
    """The caller has put the return address in a register."""
    inst.expect(86, 1, 1)  # .NOINC
    if inst.flag(USES_UNIFORM_REGISTER):
        branch_by_register(inst)
    else:
        jump(inst, relative_target(inst), taking_lanes(inst))


def target_register(inst: Instruction) -> Value:
    return inst.uniform_registers(24, 2) if inst.flag(USES_UNIFORM_REGISTER) else inst.registers(24, 2)


@opcode("BRX", 0x949)
@opcode("BRXU", 0x958)
@opcode("CALL", 0x344)
@opcode("RET", 0x950)
def branch_by_register(inst: Instruction) -> None:
    if inst.name in ("CALL", "RET"):
        inst.expect(86, 1, 1)  # .NOINC, .NODEC
    absolute = inst.name == "RET" and inst.flag(85)
    base = encoded_target(inst) if absolute else inst.out.code_address(immediate=relative_target(inst))
    jump_indirectly(inst, inst.out.u64_add(base, target_register(inst)))


@opcode("CALL", 0x943, 0x343)
def call_absolute(inst: Instruction) -> None:
    inst.expect(86, 1, 1)  # .NOINC
    by_register = inst.code == 0x343 or inst.flag(USES_UNIFORM_REGISTER)
    jump_indirectly(inst, inst.out.u64_add(encoded_target(inst), target_register(inst) if by_register else 0))


@opcode("LEPC", 0x34E)
@opcode("LEPC", 0x94E, sms=FROM_HOPPER)
@opcode("ULEPC", 0x3CE, 0x9CE, sms=FROM_HOPPER, uniform=True)
def load_code_address(inst: Instruction) -> None:
    distance = INSTRUCTION_BYTES + inst.signed_field(24, 58) if inst.code & 0x800 else 0
    inst.set(inst.out.code_address(immediate=inst.offset + distance), 2)


@opcode("RPCMOV", 0x352, 0x353)
def move_return_address(inst: Instruction) -> None:
    """Compiled code uses this register pair only to hold two more values."""
    half = inst.out.register("return address, high" if inst.flag(31) else "return address, low")
    if inst.code == 0x352:
        inst.out.write(half, inst.register(32), inst.guard)
    else:
        inst.set(half)


@opcode("EXIT", 0x94D)
def exit_lanes(inst: Instruction) -> None:
    lanes = taking_lanes(inst)
    inst.out.exit(guard=lanes)
    inst.falls_through = lanes != ACTIVE


@opcode("BPT", 0x95C)
def trap(inst: Instruction) -> None:
    inst.ignore(84, 3)  # a trap or a breakpoint, and there is no debugger
    inst.out.trap(immediate=inst.field(34, 20), guard=inst.guard)
    inst.falls_through = not inst.unconditional


def convergence_register(inst: Instruction, low: int = 16) -> Row:
    """Each lane keeps its own copy of the mask of those that it is to meet again."""
    if inst.sm >= 100 and low == 16:
        inst.ignore(72, 2)  # .RELIABLE and .RECONVERGENT are promises that the compiler makes
    return inst.out.register(f"B{inst.field(low, 4)}")


@opcode("BSSY", 0x945)
def begin_divergence(inst: Instruction) -> None:
    inst.ignore(34, 30)  # where the lanes will meet, for debuggers
    lanes = taking_lanes(inst)
    inst.out.write(convergence_register(inst), inst.out.ballot(TRUE, lanes), lanes)


@opcode("BREAK", 0x942)
def leave_divergence(inst: Instruction) -> None:
    mask = convergence_register(inst)
    inst.out.write(mask, inst.out.bit_and_not(mask, inst.out.ballot(TRUE, taking_lanes(inst))))


@opcode("BSYNC", 0x941)
def end_divergence(inst: Instruction) -> None:
    inst.out.converge(convergence_register(inst), immediate=inst.field(16, 4), guard=taking_lanes(inst))


@opcode("BMOV", 0x355)
def save_convergence(inst: Instruction) -> None:
    mask = convergence_register(inst, 24)
    inst.set(mask)
    if inst.flag(84):
        inst.out.write(mask, 0, inst.guard)


@opcode("BMOV", 0x356, 0x956, 0xD56)
def restore_convergence(inst: Instruction) -> None:
    inst.out.write(convergence_register(inst, 24), inst.source(WIDE), inst.guard)


def kept(inst: Instruction, name: str, value: Word) -> Word:
    """A copy that outlasts a wait, during which other lanes use the temporaries."""
    if isinstance(value, int):
        return value
    inst.out.write(inst.out.register(name), value, inst.guard)
    return inst.out.register(name)


def collective_end(inst: Instruction) -> tuple[Row, Row]:
    """Where each lane goes on after running another's copy of the instructions."""
    return inst.out.register("collective end, low"), inst.out.register("collective end, high")


@opcode("WARPSYNC", 0x348, 0x948)
@opcode("WARPSYNC", 0xB48, 0xD48, sms=BEFORE_HOPPER)
def synchronize_warp(inst: Instruction) -> None:
    """With .EXCLUSIVE lanes of other masks stay behind. With .COLLECTIVE lanes that wait elsewhere come along."""
    out, hopper = inst.out, inst.sm >= 90
    mask = inst.source(WIDE) if not hopper else inst.register(24) if inst.code == 0x348 else TRUE
    exclusive, collective = inst.flag(85 if hopper else 86), hopper and inst.flag(86)
    mask = kept(inst, "warp mask", mask)
    if collective:
        out.write(collective_end(inst), out.code_address(immediate=relative_target(inst)), inst.guard)
    out.converge(mask, immediate=PATIENT + 1 if collective else PATIENT, guard=taking_lanes(inst))
    if exclusive or collective:
        inst.expect(12, 4, TRUE_PREDICATE)
        inst.expect(87, 4, TRUE_PREDICATE)
        out.sass_run_together(mask, immediate=collective)


@opcode("ENDCOLLECTIVE", 0x91B, sms=FROM_HOPPER)
def end_collective(inst: Instruction) -> None:
    jump_indirectly(inst, collective_end(inst))


@opcode("YIELD", 0x946)
def yield_lanes(inst: Instruction) -> None:
    inst.out.yield_lanes(guard=taking_lanes(inst))


@opcode("NANOSLEEP", 0x35D, 0x95D, 0xD5D)
@opcode("NANOSLEEP", 0xB5D, sms=BEFORE_BLACKWELL)
def sleep(inst: Instruction) -> None:
    inst.source(WIDE)  # a sleep may last from zero to twice this long, so the mock does not sleep
    if inst.sm >= 90:
        inst.ignore(84)  # .SYNCS: an mbarrier may end it early
    yield_lanes(inst)


@opcode("BAR", 0x31D, 0x51D, 0x91D, 0xB1D)
def barrier(inst: Instruction) -> None:
    out = inst.out
    inst.ignore(80)  # .DEFER_BLOCKING
    number: Word = inst.field(54, 4) if inst.code & 0x800 else out.bit_and(inst.register(32), 15)
    if inst.code in (0x51D, 0xB1D):
        threads: Word = inst.field(42, 12)
    else:  # a register that holds both has the count above the number
        threads = out.u32_extract(inst.register(32), 16 if inst.code == 0x31D else 0, 12)
    number, threads = kept(inst, "barrier number", number), kept(inst, "barrier threads", threads)
    match inst.choice(77, 2, {0: "wait", 1: "arrive", 2: "reduce"}):
        case "wait":
            out.barrier(number, threads, 0, guard=inst.guard)
        case "arrive":
            out.barrier_arrive(number, threads, guard=inst.guard)
        case "reduce":
            out.barrier(number, threads, inst.predicate(87), guard=inst.guard)
            votes = out.barrier_votes()
            needed = out.barrier_voters() if inst.choice(74, 2, {0: False, 1: True, 2: False}) else 1
            verdict = out.u32_compare(votes, needed, immediate=Relation.EQUAL | Relation.GREATER)
            out.write((out.register("barrier votes"), out.register("barrier verdict")), (votes, verdict), ACTIVE)


@opcode("B2R", 0x31C)
def read_barrier_result(inst: Instruction) -> None:
    inst.expect(78, 2, 1)  # .RESULT
    inst.set_predicate(81, inst.out.register("barrier verdict"))
    inst.set(inst.out.register("barrier votes"))


@opcode("DEPBAR", 0x91A)
def wait_for_results(inst: Instruction) -> None:
    """Compilers count groups of asynchronous copies on the first scoreboard. The others are always clear."""
    inst.ignore(32, 6)
    pending, scoreboard = inst.field(38, 6), inst.field(44, 3)
    if inst.flag(47) and scoreboard == 0:  # .LE
        inst.out.wait_groups(pending, immediate=Completion.COPIES, guard=inst.guard)


@opcode("LDGDEPBAR", 0x9AF)
@opcode("UTMACMDFLUSH", 0x9B7, sms=FROM_HOPPER, uniform=True)
def commit_copies(inst: Instruction) -> None:
    inst.out.commit_group(immediate=Completion.COPIES, guard=inst.guard)


@opcode("PMTRIG", 0x801)
def count_event(inst: Instruction) -> None:
    inst.ignore(32, 16)  # which of a profiler's counters
    inst.ignore(87, 4)


@opcode("NOP", 0x918)
@opcode("ERRBAR", 0x9AB)
@opcode("CGAERRBAR", 0x5AB, sms=FROM_HOPPER)
@opcode("PREEXIT", 0x82D, sms=FROM_HOPPER)
@opcode("ACQBULK", 0x82E, sms=FROM_HOPPER)
def do_nothing(inst: Instruction) -> None:
    """These wait for, or announce, things that the interpreter has always finished."""
