"""The pure passes, each against a model that is too slow or too plain to be wrong."""

import itertools
import random
from collections import namedtuple

import numpy as np
import pytest

import hcq
import hcq.mock
from hcq.api.nodes import Copy
from hcq.graph.passes.accesses import find_kinds, to_cells
from hcq.graph.passes.dependencies import find_conflicts, find_levels
from hcq.graph.passes.memory_plan import Lifetime, plan_memory
from hcq.graph.passes.plan import Plan
from hcq.graph.passes.schedule import schedule
from hcq.runtime.allocator import ALIGNMENT
from tests.graph.kernels import add, plus, words

Access = namedtuple("Access", "space start stop writes")
Step = namedtuple("Step", "waits barrier")


def reads(start, stop, space="x"):
    return Access(space, start, stop, False)


def writes(start, stop, space="x"):
    return Access(space, start, stop, True)


def cells(accesses):
    rows = [
        (node, 100 * ord(space) + start, 100 * ord(space) + stop, writes)
        for node, own in enumerate(accesses)
        for space, start, stop, writes in own
    ]
    nodes, starts, stops, written = np.array(rows, np.int64).reshape(-1, 4).T
    uses, ranges = np.column_stack([nodes, np.arange(len(rows)), written]), np.column_stack([0 * starts, starts, stops])
    base = np.int64([-100 * ord("x") - 5])  # so that ranges lie on both sides of zero, as a barrier's does
    return to_cells(uses, ranges, base, np.arange(len(accesses)))


def conflicts_of(accesses, ring_of):
    return find_conflicts(cells(accesses), np.array(ring_of), max(ring_of) + 1)


def dependencies(accesses, ring_of):
    return [tuple(sorted(set(row) - {-1}, reverse=True)) for row in conflicts_of(accesses, ring_of).latest.tolist()]


def steps_of(waits, barriers, *_):
    return [Step(sorted(waits.get(node, []), reverse=True), bool(barrier)) for node, barrier in enumerate(barriers)]


def conflict(first, second):
    return any(
        a.space == b.space and (a.writes or b.writes) and max(a.start, b.start) < min(a.stop, b.stop)
        for a, b in itertools.product(first, second)
    )


def random_program(seed):
    pick = random.Random(seed)
    size, count = pick.choice([1, 3, 12, 40]), pick.randint(1, 40)
    accesses = [
        [
            Access(pick.choice("xy"), start := pick.randrange(size), pick.randint(start, size), pick.random() < 0.4)
            for _ in range(pick.randint(0, 3))
        ]
        for _ in range(count)
    ]
    return accesses, [pick.randrange(1 + seed % 4) for _ in range(count)]


def test_only_overlapping_bytes_with_a_writer_conflict():
    accesses = [[writes(0, 4)], [writes(4, 8)], [reads(3, 5)], [reads(0, 8)], [writes(0, 8, "y")], [writes(7, 7)]]
    accesses += [[reads(0, 1), writes(0, 1)]]
    assert dependencies(accesses, range(7)) == [(), (), (1, 0), (1, 0), (), (), (3, 0)]


def test_each_node_knows_its_last_conflict_on_each_ring_and_outside_its_chain():
    for seed in range(300):
        accesses, ring_of = random_program(seed)
        latest, chain_of, leaders, outsiders = conflicts_of(accesses, ring_of)
        for node, ring in enumerate(ring_of):
            conflicts = [earlier for earlier in range(node) if conflict(accesses[earlier], accesses[node])]
            last = {ring_of[earlier]: earlier for earlier in conflicts}
            assert latest[node].tolist() == [last.get(each, -1) for each in range(max(ring_of) + 1)]
            assert leaders[node] == (-1 if last.get(ring) in leaders[:node] else last.get(ring, -1))
            assert chain_of[node] == (node if leaders[node] < 0 else chain_of[leaders[node]])
            others = [each for each in conflicts if ring_of[each] == ring and chain_of[each] != chain_of[node]]
            assert outsiders[node] == max(others, default=-1)


def test_levels_rise_along_a_ring_and_are_the_lowest_that_do():
    for seed in range(300):
        accesses, ring_of = random_program(seed)
        expected = []
        for node, ring in enumerate(ring_of):
            conflicts = [earlier for earlier in range(node) if conflict(accesses[earlier], accesses[node])]
            expected.append(max((expected[each] + (ring_of[each] == ring) for each in conflicts), default=0))
        assert find_levels(cells(accesses), np.array(ring_of)).tolist() == expected


def ended_before(steps, ring_of):
    """For each node, those that are sure to have ended when it starts."""
    ended = []
    for node, step in enumerate(steps):
        own = [earlier for earlier in range(node) if ring_of[earlier] == ring_of[node]]
        sure = set(ended[own[-1]]) if own else set()
        sure |= set(own) if step.barrier else set()
        for awaited in step.waits:
            sure |= ended[awaited] | {each for each in range(awaited + 1) if ring_of[each] == ring_of[awaited]}
        ended.append(sure)
    return ended


def test_a_schedule_orders_every_conflict_and_has_nothing_to_spare():
    for seed in range(120):
        accesses, ring_of = random_program(seed)
        steps = steps_of(*schedule(conflicts_of(accesses, ring_of).latest, np.array(ring_of)))
        for node, (step, ended) in enumerate(zip(steps, ended_before(steps, ring_of), strict=True)):
            conflicts = {earlier for earlier in range(node) if conflict(accesses[earlier], accesses[node])}
            assert conflicts <= ended
            weaker = [Step([each for each in step.waits if each != wait], step.barrier) for wait in step.waits]
            for other in weaker + ([Step(step.waits, False)] if step.barrier else []):
                assert not conflicts <= ended_before([*steps[:node], other], ring_of)[node]


def test_temporaries_that_live_together_never_overlap():
    for seed in range(200):
        pick = random.Random(seed)
        lifetimes = [
            Lifetime(
                first := pick.randrange(30), first + pick.randrange(8), nbytes, chain := pick.randrange(4), 12 * chain
            )
            for nbytes in pick.choices([0, 1, 300, 5000, 1 << 27], k=pick.randint(1, 30))
        ]
        offsets, total = plan_memory(lifetimes)
        placed = list(zip(lifetimes, offsets, strict=True))
        assert all(offset % ALIGNMENT == 0 and offset + each.nbytes <= total for each, offset in placed)
        for (one, here), (other, there) in itertools.combinations(placed, 2):
            if max(one.first, other.first) <= min(one.last, other.last):
                assert max(here, there) >= min(here + one.nbytes, there + other.nbytes)


@pytest.mark.parametrize(("nbytes", "blocks"), [(1024, 3), (1 << 30, 2)])
def test_a_chain_of_temporaries_needs_few_blocks(nbytes, blocks):
    assert plan_memory([Lifetime(node, node + 1, nbytes) for node in range(100)])[1] == blocks * nbytes


def plan_of(function, *args, overlaps=b""):
    return Plan(hcq.capture(function, *args)._trace, overlaps)


def test_only_dependent_kernels_have_a_barrier_between_them(any_gpu):
    def step(y, x):
        for index in range(3):
            add[1, 1](y[index], x, 1)
        add[1, 3](x, y, 1)

    y, x = words(any_gpu, 0, 0, 0), words(any_gpu, 0, 0, 0)
    assert [step.barrier for step in steps_of(*plan_of(step, y, x).schedule)] == [False, False, False, True]
    assert [step.barrier for step in steps_of(*plan_of(step, y, x, overlaps=b"\1\1").schedule)] == [
        False,
        True,
        True,
        True,
    ]


def test_an_upload_overlaps_the_kernel_before_it(any_gpu):
    def step(ys, batches):
        for y, batch in zip(ys, batches, strict=True):
            uploaded = any_gpu.empty(1, np.uint32)
            hcq.copy(uploaded, batch)
            add[1, 1](y, uploaded, 1)

    plan = plan_of(step, any_gpu.empty((4, 1), np.uint32), any_gpu.empty((4, 1), np.uint32, host=True))
    assert [step.waits for step in steps_of(*plan.schedule)] == [[], [0], [], [2], [1], [4], [3], [6]]
    assert sum(plan.heaps.values()) == 2 * ALIGNMENT


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100*2"])
def test_gpus_wait_for_each_other_only_where_data_crosses(gpus):
    def step(here, there):
        first, second = plus(here, 1), plus(there, 1)
        hcq.copy(there, first)
        add[1, 1](second, there, 1)

    plan = plan_of(step, words(gpus[0], 0), words(gpus[1], 0))
    assert plan.rings == [gpus[0]._agent.compute, gpus[1]._agent.compute, gpus[0]._agent.copy]
    assert [(step.waits, step.barrier) for step in steps_of(*plan.schedule)] == [
        ([], False),
        ([], False),
        ([1, 0], False),
        ([2], False),
    ]


def test_a_copy_without_a_link_takes_turns_with_two_bounce_buffers():
    with hcq.open(hcq.mock.Machine("gfx1100*2", p2p="off")) as gpus:
        plan = plan_of(hcq.copy, gpus[1].empty(13 << 20), gpus[0].empty(13 << 20))
    assert [node.device.index for node in plan.nodes] == [0, 1] * 4
    assert [node.dest.nbytes >> 20 for node in plan.nodes] == [4] * 6 + [1] * 2
    assert [step.waits for step in steps_of(*plan.schedule)] == [[], [0], [], [2], [1], [4], [3], [6]]


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100,sm_90"])
def test_in_an_exchange_through_the_host_both_gpus_send_at_once(gpus):
    def exchange(here, there, returned):
        hcq.copy(there[1], here[0])
        hcq.copy(here[1], there[returned])

    here, there = words(gpus[0], 1, 2), words(gpus[1], 3, 4)
    plan = plan_of(lambda a, b: exchange(a, b, 0), here, there)
    assert [(origin, step.waits) for origin, step in zip(plan.origins, steps_of(*plan.schedule), strict=True)] == [
        (0, []),
        (1, []),
        (0, [0]),
        (1, [1]),
    ]
    hcq.capture(lambda a, b: exchange(a, b, 1), here, there)(here, there)
    assert (here.numpy().tolist(), there.numpy().tolist()) == ([1, 1], [3, 1])


def test_only_a_copy_that_may_overlap_itself_goes_through_a_temporary(any_gpu):
    def step(a, b, n):
        hcq.copy(a, a)
        hcq.copy(a[:2], a[2:])
        hcq.copy(a[1:], a[:3])
        hcq.copy(a[n], a[0])
        hcq.copy(a, b)

    a, b = words(any_gpu, 0, 0, 0, 0), words(any_gpu, 0, 0, 0, 0)
    for overlaps, origins in [(b"", [1, 2, 2, 3, 3, 4]), (b"\1\1", [1, 2, 2, 3, 3, 4, 4])]:
        plan = plan_of(step, a, b, 0, overlaps=overlaps)
        assert plan.origins.tolist() == origins and all(isinstance(node, Copy) for node in plan.nodes)


@pytest.mark.parametrize(("switch", "sent"), [("chain=1", 1), ("chain=0", 5)])
def test_dependent_kernels_are_chained_on_nvidia_unless_switched_off(monkeypatch, switch, sent):
    def step(y):
        for _ in range(5):
            add[1, 1](y, y, 1)

    monkeypatch.setenv("HCQ_NV", switch)
    with hcq.open("mock:sm_90") as (gpu,):
        y = words(gpu, 0)
        graph = hcq.capture(step, y)
        graph(y)
        assert y.numpy().tolist() == [5]
        executable = graph._executable
        commands = executable.sections[1]
        packets = hcq.decode(np.frombuffer(executable.snapshot()[commands.start : commands.stop], "u4"), "nv", "sm_90")
    assert [packet.name for packet in packets].count("SEND_PCAS_A") == sent


@pytest.mark.parametrize("count", [0, 1, 2, 3, 1000])
def test_nodes_that_are_no_launches_are_numbered_by_identity_as_they_first_come(count):
    equal = [[] for _ in range(count)]
    items = [*random.Random(count).choices(equal, k=count), *equal]
    distinct, indices = find_kinds(items)
    assert list(map(id, distinct)) == list(dict.fromkeys(map(id, items)))
    assert [id(distinct[index]) for index in indices] == list(map(id, items))


@pytest.mark.parametrize("seed", range(20))
def test_cells_number_the_ends_of_ranges_anywhere_in_the_address_space(seed):
    pick = np.random.default_rng(seed)
    ends = np.sort(pick.integers(-1 << 61, 1 << 61, (300, 2)) >> pick.integers(0, 62, (300, 1)))
    uses = np.column_stack([pick.integers(50, size=600), pick.integers(300, size=600), pick.integers(2, size=600)])
    ranges, positions = np.column_stack([np.zeros(300, np.int64), ends]), pick.permutation(50)
    rank = {end: index for index, end in enumerate(sorted(set(ends.flat)))}
    rows = [[positions[node], *map(rank.get, ends[index]), writes] for node, index, writes in uses]
    wanted = sorted((row for row in rows if row[1] < row[2]), key=lambda row: row[0])
    assert to_cells(uses, ranges, np.zeros(1, np.int64), positions).tolist() == wanted


def test_launches_are_of_one_kind_if_only_their_arguments_differ(gpu):
    def step(x, y):
        for buffer, blocks, amount in ((x, 1, 1), (y, 1, 2), (x, 2, 1), (y, 1, 3)):
            add[blocks, 1](buffer, x, amount)
            hcq.copy(y, x)

    nodes = hcq.capture(step, words(gpu, 0, 0), words(gpu, 0, 0))._trace.nodes
    assert find_kinds(nodes).of_node.tolist() == [0, 1, 0, 2, 3, 4, 0, 5]
