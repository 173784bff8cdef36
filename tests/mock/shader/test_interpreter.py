"""The interpreter's memory checks, footprints, scheduling and code cache, on programs written as micro-ops."""

import gc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hcq.mock.shader import ShaderFaultError, SharedRaceError, UnknownInstructionError
from hcq.mock.shader.builder import ACTIVE, PATIENT, TRUE, Relation, Rounding, Space
from tests.mock.shader.toy import DATA, Memory, Toy, equal, jump, load, save, thread, word

FRESH = 0xCDCDCDCD


@pytest.fixture(params=[32, 64])
def memory(request):
    return Memory(lanes=request.param)


def merged(touched):
    return (np.flatnonzero(np.diff(touched, prepend=False, append=False)).reshape(-1, 2) + DATA).tolist()


@pytest.mark.parametrize("size", [1, 2, 4, 8, 12, 16])
def test_any_pattern_of_addresses_moves_and_records_exactly_its_bytes(memory, size):
    rng, table = np.random.default_rng(size), np.zeros((2, 2048), np.uint32)
    for wave in table.reshape(2, -1, memory.lanes).transpose(1, 0, 2):
        steps = rng.choice(
            [0, size, 3 * size + 1],
            memory.lanes,
            p=rng.permutation([1, 0, 0] if rng.random() < 0.5 else [0.8, 0.15, 0.05]),
        )
        wave[:] = rng.integers(3000, 9000) + steps.cumsum(), (rng.random(memory.lanes) < rng.choice([0.8, 1])) * TRUE
    offsets, enabled = table[0].astype(int), table[1] != 0
    source, copy = memory.data.view(np.uint8), np.zeros(memory.data.nbytes, np.uint8)
    source[:] = rng.integers(1, 256, len(source))
    memory.pages.map(0x10000, table.nbytes, table.ctypes.data)
    memory.pages.map(2 * DATA, copy.nbytes, copy.ctypes.data)

    def move(out):
        offset, guard = (load(out, out.multiply(thread(out), 4), offset=0x10000 + skip) for skip in (0, 8192))
        value = out.load(Space.GLOBAL, offset, size, offset=DATA, guard=guard)
        out.store(Space.GLOBAL, offset, size, value, offset=2 * DATA, guard=guard)

    footprint = memory.run(move, blocks=8, threads=256)
    touched = np.zeros(len(source), bool)
    touched[offsets[enabled, None] + np.arange(size)] = True
    assert_array_equal(copy, source * touched)
    assert footprint.reads.tolist() == [[0x10000, 0x10000 + table.nbytes], *merged(touched)]
    assert (footprint.writes - DATA).tolist() == merged(touched)


def test_a_large_footprint_is_one_range():
    memory = Memory(2**18)
    footprint = memory.run(lambda out: save(out, thread(out)), blocks=1024, threads=256)
    assert footprint.writes.tolist() == [[DATA, DATA + 2**20]]
    assert_array_equal(memory.data, np.arange(2**18))


def test_atomic_accesses_are_told_apart(memory):
    footprint = memory.run(
        lambda out: out.atomic("add", Space.GLOBAL, DATA, 4, 3, guard=ACTIVE),
        lambda out: load(out, DATA + 8, coherent=True),
        threads=50,
    )
    assert [kind.tolist() for kind in footprint] == [[], [], [[DATA, DATA + 4]], [[DATA + 8, DATA + 12]]]
    assert memory.data[0] == 150


def test_a_fault_names_the_first_bad_byte_and_who_touched_it(memory):
    memory.pages.unmap(DATA + 402, 100)
    fault = memory.fault(lambda out: None, lambda out: save(out, 1), blocks=2, threads=64)
    assert (fault.kind, fault.access, fault.address) == ("unmapped", "write", DATA + 402)
    assert (fault.offset, fault.block, fault.thread) == (4, (1, 0, 0), 36)
    assert memory.pages.find(DATA + 502).host == memory.data.ctypes.data + 502


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda out: out.store(Space.GLOBAL, 0x100, 4, 0, guard=ACTIVE), ("protected", "write", "global", 0x100)),
        (
            lambda out: out.atomic("or", Space.GLOBAL, 0x100, 4, 0, guard=ACTIVE),
            ("protected", "atomic", "global", 0x100),
        ),
        (lambda out: load(out, DATA + 2, aligned=True), ("misaligned", "read", "global", DATA + 2)),
        (lambda out: load(out, 62, Space.SHARED), ("out of range", "read", "shared", 62)),
        (lambda out: load(out, 96, Space.LOCAL), ("out of range", "read", "local", 96)),
        (lambda out: load(out, 100, Space.LOCAL), ("unmapped", "write", "global", 0x900000)),
        (lambda out: load(out, (16, 0), Space.CONSTANT), ("out of range", "read", "constant bank 0", 16)),
        (lambda out: load(out, (0, 1), Space.CONSTANT), ("out of range", "read", "constant bank 1", 0)),
        (lambda out: out.branch_indirect(DATA), ("protected", "execute", "global", DATA)),
        (lambda out: out.branch_indirect(0), ("unmapped", "execute", "global", 0)),
    ],
)
def test_bad_accesses_fault(memory, step, expected):
    memory.pages.map(0x100, 64, memory.data.ctypes.data, writable=False)
    sizes = {"shared_bytes": 64, "local_bytes": 16, "local_origin": 100}
    fault = memory.fault(step, **sizes, local_backing=(0x900000, 4096), constant_banks=[(DATA, 16)])
    assert (fault.kind, fault.access, fault.space, fault.address) == expected


def test_dispatches_run_after_a_failed_one_is_collected(memory):
    memory.fault(lambda out: out.trap())
    gc.collect()
    memory.run(lambda out: save(out, 9), threads=1024)
    assert set(memory.data[:1024]) == {9}


def test_void_memory_reads_zeros_and_drops_writes(memory):
    memory.data[:] = 5
    memory.pages.map(DATA + 64, 64, None)
    footprint = memory.run(lambda out: save(out, out.add(load(out, word(out, out.bit_xor(thread(out), 16))), 2)))
    assert memory.data[:32].tolist() == [2] * 16 + [5] * 16
    assert footprint.writes.tolist() == [[DATA, DATA + 64]]


@pytest.mark.parametrize("space", [Space.SHARED, Space.LOCAL, None])
def test_every_block_starts_with_a_pattern(memory, space):
    def read_then_clear(out):
        save(out, out.register("r") if space is None else load(out, 0, space))
        out.write(out.register("r"), 0)
        out.store(space or Space.SHARED, 0, 4, 0, guard=ACTIVE)

    memory.run(read_then_clear, blocks=3, shared_bytes=4, local_bytes=4)
    assert set(memory.data[:96]) == {FRESH}


def test_a_kernel_that_waits_for_the_host_can_be_resumed(memory):
    toy = Toy(lambda out: jump(out, 0, equal(out, load(out, DATA + 512), 0)), lambda out: save(out, 7))
    dispatch = memory.start(toy)
    assert [dispatch.run(1000) for _ in range(3)] == [False] * 3
    memory.data[128] = 1
    assert dispatch.run()
    assert set(memory.data[:32]) == {7}


def test_code_that_is_replaced_under_a_running_kernel_faults(memory):
    dispatch = memory.start(Toy(lambda out: jump(out, 0)))
    assert not dispatch.run(1000)
    memory.code[0] = 1
    with pytest.raises(ShaderFaultError, match="overwritten while it runs"):
        dispatch.run()


def test_blocks_that_wait_for_each_other_finish(memory):
    memory.run(
        lambda out: out.atomic("add", Space.GLOBAL, DATA, 4, 1, guard=ACTIVE),
        lambda out: jump(out, 1, out.bit_not(equal(out, load(out, DATA), 5 * 64))),
        blocks=5,
        threads=64,
    )
    assert memory.data[0] == 5 * 64


def test_lanes_that_spin_on_a_lock_let_its_holder_go_on(memory):
    memory.run(
        lambda out: out.write(out.register("group"), ACTIVE),
        lambda out: out.yield_lanes(),
        lambda out: jump(out, 1, equal(out, out.atomic("exchange", Space.GLOBAL, DATA, 4, 1, guard=ACTIVE)[0], 1)),
        lambda out: out.converge(out.register("group")),
        lambda out: out.store(Space.GLOBAL, DATA + 4, 4, out.add(load(out, DATA + 4), 1), guard=ACTIVE),
        lambda out: out.store(Space.GLOBAL, DATA, 4, 0, guard=ACTIVE),
        threads=40,
    )
    assert memory.data[:2].tolist() == [0, 40]


def test_lanes_part_and_meet_again(memory):
    memory.run(
        lambda out: jump(out, 2, equal(out, out.bit_and(thread(out), 1), 0)),
        lambda out: out.write(out.register("apart"), ACTIVE),
        lambda out: out.converge(TRUE, immediate=PATIENT),
        lambda out: save(out, out.subtract(ACTIVE, out.register("apart"))),
        threads=8,
    )
    assert set(memory.data[:8]) == {0xFF - 0xAA}


def test_a_barrier_counts_votes_and_does_not_wait_for_threads_that_left(memory):
    memory.run(
        lambda out: out.exit(guard=out.u32_compare(thread(out), 69, immediate=Relation.GREATER)),
        lambda out: out.barrier(0, 0, equal(out, out.bit_and(thread(out), 7), 0)),
        lambda out: save(out, out.pack_halves(out.barrier_votes(), out.barrier_voters())),
        threads=128,
    )
    assert set(memory.data[:70]) == {70 << 16 | 9}


def test_waves_at_different_barriers_deadlock(memory):
    assert (
        memory.fault(lambda out: out.barrier(out.wave_index(), 0, 0), threads=2 * memory.lanes, barrier_count=2).kind
        == "deadlock"
    )


def test_translations_are_kept_until_other_code_takes_their_place(memory):
    toy = Toy(lambda out: None, lambda out: save(out, 1), lambda out: save(out, 2))
    memory.code[:101], memory.code[101] = 0, 3
    lowered = []
    for value in (1, 2, 1, 2):
        memory.code[100] = value
        assert memory.start(toy).run()
        assert memory.data[0] == value
        lowered.append(toy.lowered)
    assert lowered == [102, 204, 204, 204]


def test_an_unknown_instruction_fails_only_when_it_is_reached(memory):
    toy = Toy(lambda out: out.exit(guard=equal(out, load(out, DATA), 0)))
    memory.code[1] = 0xABCD
    assert memory.start(toy).run()
    memory.data[0] = 1
    with pytest.raises(UnknownInstructionError, match=r"offset 0x4 .*0000abcd.*no such step"):
        memory.start(toy).run()


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize(("name", "narrow"), [("f32_to_f16", np.float16), ("f32_to_bf16", ml_dtypes.bfloat16)])
def test_narrowing_rounds_in_every_direction(memory, name, narrow, rounding):
    rng = np.random.default_rng(0)
    x = (rng.integers(-(2**13), 2**13, 4096) * 2.0 ** rng.integers(-40, 6, 4096)).astype(np.float32)
    memory.data[:] = x.view(np.uint32)
    memory.run(lambda out: save(out, out.emit(name, load(out, word(out, thread(out))), rounding=rounding)), blocks=128)
    with np.errstate(all="ignore"):
        nearest, grid = x.astype(narrow), np.arange(2**16, dtype=np.uint16).view(narrow).astype(float)
    grid = np.unique(grid[~np.isnan(grid)])
    down, up = grid[np.searchsorted(grid, x, "right") - 1], grid[np.searchsorted(grid, x)]
    expected = (nearest.astype(float), down, up, np.where(x < 0, up, down))[rounding]
    assert_array_equal(memory.data.astype(np.uint16).view(narrow).astype(float), expected)


def test_a_range_is_any_rows_and_constants(memory):
    def move(out):
        rows, targets = [out.register(number) for number in range(200)], out.registers(200)
        for number, row in enumerate(rows):
            out.write(row, out.add(thread(out), number))
            out.fold()
        out.write(targets[1], 0)
        out.move_range([7, *rows[:0:-1]], into=targets, guard=equal(out, out.bit_and(thread(out), 1), 1))
        save(out, out.add3(targets[0], targets[1], targets[199]))

    memory.run(move, threads=64)
    assert_array_equal(memory.data[1:64:2], 7 + 2 * np.arange(1, 64, 2) + 200)
    assert set(memory.data[:64:2]) == {2 * FRESH % 2**32}


def test_lanes_reach_across_the_whole_wave(memory):
    def exchange(out):
        low, high = out.condition_to_mask(out.ballot(equal(out, out.bit_and(thread(out), 33), 32), ACTIVE))
        mirrored = out.shuffle(thread(out), out.bit_not(out.lane_index()))
        picked = out.select(out.mask_to_condition((low, high)), 1, 0)
        results = (mirrored, picked, out.wave_index(), out.add(out.count_ones(low), out.count_ones(high)))
        out.store(Space.GLOBAL, word(out, out.multiply(thread(out), 4)), 16, results, guard=ACTIVE)

    memory.run(exchange, threads=128)
    threads = np.arange(128)
    picked = threads & 33 == 32
    counts = picked.reshape(-1, memory.lanes).sum(1).repeat(memory.lanes)
    expected = [threads ^ memory.lanes - 1, picked, threads // memory.lanes, counts]
    assert_array_equal(memory.data[:512].reshape(-1, 4).T, expected)


def test_the_upper_lanes_part_and_meet_again(memory):
    memory.run(
        lambda out: jump(out, 2, equal(out, out.bit_and(thread(out), 48), 48)),
        lambda out: out.write(out.register("r"), thread(out), ACTIVE),
        lambda out: out.converge(2**64 - 1, immediate=PATIENT),
        lambda out: save(out, out.shuffle(out.register("r"), out.bit_xor(out.lane_index(), 16))),
        threads=64,
    )
    assert memory.data[:64].tolist() == [FRESH if lane >> 4 == 2 else lane ^ 16 for lane in range(64)]


def test_only_different_waves_race_on_shared_memory(memory):
    steps = (
        lambda out: out.store(Space.SHARED, out.multiply(thread(out), 4), 4, thread(out), guard=ACTIVE),
        lambda out: save(out, load(out, out.multiply(out.bit_xor(thread(out), memory.lanes - 1), 4), Space.SHARED)),
        lambda out: load(out, 0, Space.SHARED),
    )
    memory.run(*steps, threads=memory.lanes, shared_bytes=512)
    assert_array_equal(memory.data[: memory.lanes], np.arange(memory.lanes)[::-1])
    with pytest.raises(SharedRaceError, match=r"offset 0x8 .* write at code offset 0x0 by wave 0"):
        memory.run(*steps, threads=memory.lanes + 1, shared_bytes=512)
