"""Scheduling by level: what it saves, what it must leave alone, and that any schedule gives the eager result."""

import random

import numpy as np
import pytest

import hcq
import hcq.mock
from hcq.graph.passes import plan as planning
from hcq.graph.passes.plan import REORDERING_BUDGET, Plan
from hcq.nv.compute import NvComputeEncoder
from tests.graph.kernels import add, mix, plus, read, words

CHAINS, LENGTH = 8, 25


def in_place(ys):
    for y in ys:
        for _ in range(LENGTH):
            add[1, 1](y, y, 1)


def through_temporaries(ys, size=1):
    for y in ys:
        x = y
        for _ in range(LENGTH - 1):
            add[1, 1](temporary := y.device.empty(size, np.uint32), x, 1)
            x = temporary
        add[1, 1](y, x, 1)


def after_fills(ys):
    for y in ys:
        hcq.fill(y, 0)
        in_place([y])


def sent_chains(graph):
    """How many QMDs the commands send. The others are linked."""
    executable = graph._executable
    commands = executable.sections[1]
    packets = hcq.decode(np.frombuffer(executable.snapshot()[commands.start : commands.stop], "u4"), "nv", "sm_90")
    return [packet.name for packet in packets].count("SEND_PCAS_A")


@pytest.mark.parametrize("step", [in_place, through_temporaries, after_fills])
def test_independent_chains_share_their_barriers(any_gpu, step):
    ys = [words(any_gpu, 0) for _ in range(CHAINS)]
    graph = hcq.capture(step, ys)
    graph(ys)
    assert [read(y) for y in ys] == [[LENGTH]] * CHAINS
    assert graph.stats.barriers == LENGTH - 1
    assert graph.stats.depth == LENGTH + (step is after_fills)
    assert graph.stats.temporary_bytes <= CHAINS * 3 * 256


@pytest.mark.parametrize("step", [in_place, through_temporaries])
@pytest.mark.parametrize(("switch", "sent"), [("", CHAINS), ("side_chains=0", CHAINS * LENGTH)])
def test_on_nvidia_only_the_head_of_each_chain_is_sent(monkeypatch, step, switch, sent):
    monkeypatch.setenv("HCQ_NV", switch)
    with hcq.open("mock:sm_90") as (gpu,):
        ys = [words(gpu, 0) for _ in range(CHAINS)]
        graph = hcq.capture(step, ys)
        graph(ys)
        assert (sent_chains(graph), [read(y) for y in ys]) == (sent, [[LENGTH]] * CHAINS)


@pytest.mark.parametrize("hazard", ["read after write", "write after read", "write after write"])
@pytest.mark.parametrize("victim", [0, 1])
def test_the_mock_reports_a_link_that_passes_another_chain(monkeypatch, hazard, victim):
    def step(ys, shared):
        for index, y in enumerate(ys):
            if index == victim and hazard != "write after read":
                add[1, 1](shared, y, 1)
            else:
                mix[1, 1](y, shared if hazard == "write after read" else y, 1, 1)
        mix[1, 1](ys[2], shared, 1, 1) if hazard == "read after write" else add[1, 1](shared, ys[2], 1)

    launch_run = NvComputeEncoder.launch_run

    def forget_outsiders(self, launches, run):
        needs = launches.needs and (launches.needs[0], [-1] * len(launches.barriers))
        launch_run(self, launches._replace(needs=needs), run)

    monkeypatch.setattr(NvComputeEncoder, "launch_run", forget_outsiders)
    with pytest.raises(hcq.mock.RaceError), hcq.open("mock:sm_90") as (gpu,):
        arguments = [words(gpu, 0) for _ in range(3)], words(gpu, 0)
        hcq.capture(step, *arguments)(*arguments)
        gpu.synchronize()


@pytest.mark.parametrize("spec", ["gfx1100", "sm_90"])
def test_a_fault_names_a_node_as_captured_and_admits_to_others_beside_it(spec):
    machine = hcq.mock.Machine(spec)
    machine.inject_fault(kernel=7)
    node = 3 if spec == "gfx1100" else 6  # the mock runs levels on the one, and whole chains on the other
    message = rf"at node {node} \(kernel add\) or one that runs beside it"
    with pytest.raises(hcq.DeviceFaultError, match=message), hcq.open(machine) as (gpu,):
        hcq.jit(in_place)([words(gpu, 0), words(gpu, 0)])


def test_memory_limits_how_many_chains_go_side_by_side(any_gpu):
    ys = [words(any_gpu, 0) for _ in range(CHAINS)]
    size = REORDERING_BUDGET // 10 // 4
    alone, together = (hcq.capture(lambda ys: through_temporaries(ys, size), each).stats for each in (ys[:1], ys))
    assert together.temporary_bytes <= alone.temporary_bytes + REORDERING_BUDGET
    assert together.barriers == 2 * (LENGTH - 1)


def test_a_kernel_that_waits_for_an_upload_does_not_pass_those_that_hide_it(any_gpu):
    def step(ys, uploaded, batch):
        hcq.copy(uploaded, batch)
        in_place(ys)
        add[1, 1](uploaded, uploaded, 1)

    ys = [words(any_gpu, 0) for _ in range(2)]
    plan = Plan(hcq.capture(step, ys, words(any_gpu, 0), words(any_gpu, 0, host=True))._trace)
    assert plan.origins.tolist()[:5] == [0, 1, 1 + LENGTH, 2, 2 + LENGTH]
    assert plan.schedule.waits == {2 * LENGTH + 1: (0,)}


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100*2"])
def test_a_long_chain_on_one_gpu_costs_another_no_barriers(gpus):
    def step(long, ys):
        in_place([long] * 3)
        in_place(ys)

    graph = hcq.capture(step, words(gpus[0], 0), [words(gpus[1], 0) for _ in range(CHAINS)])
    assert graph.stats.barriers == 3 * LENGTH - 1 + LENGTH - 1


def random_step(seed, gpus):
    """Chains written one after the other, which fork, join, cross to other queues and work on parts of buffers."""

    def step(buffers, blocks):
        pick = random.Random(seed)
        for own in buffers:
            x, mingling = own, pick.choice([0, 0.1, 0.4])
            for _ in range(pick.randint(1, 8)):
                other = pick.choice(buffers) if pick.random() < mingling else own
                verb, number = pick.randrange(10), pick.randrange(1, 9)
                if verb < 3:
                    x = plus(x, number)
                elif verb < 6:
                    mix.on(x.device)[blocks if verb == 5 else 1, 4](x, other, number, 4)
                elif verb < 8:
                    mix.on(x.device)[1, 2](other[number % 3 :], plus(x, 1), number, 2)
                elif verb == 8:
                    hcq.copy(moved := pick.choice(gpus).empty(4, np.uint32), x)
                    x = moved
                else:
                    hcq.fill(other[number % 4 :], number)
            mix.on(own.device)[1, 4](own, x, 1, 4)

    return step


@pytest.mark.parametrize("budget", [REORDERING_BUDGET, 512])
@pytest.mark.parametrize("spec", ["gfx1100", "sm_90", "gfx1100*2", "sm_90*2"])
def test_any_schedule_gives_the_eager_result(monkeypatch, spec, budget):
    monkeypatch.setattr(planning, "REORDERING_BUDGET", budget)
    reordered = 0
    with hcq.open(hcq.mock.Machine(spec, seed=budget, schedule="random")) as gpus:
        for seed in range(budget, budget + 12):
            step, pick = random_step(seed, gpus), random.Random(seed)
            homes = pick.choices(gpus, k=pick.randint(2, 6))
            eager, replayed = ([words(gpu, 1, 2, 3, index) for index, gpu in enumerate(homes)] for _ in range(2))
            graph = hcq.capture(step, replayed, 1)
            for blocks in (1, 0):
                step(eager, blocks)
                graph(replayed, blocks)
            assert list(map(read, replayed)) == list(map(read, eager)), f"program {seed}"
            origins = Plan(graph._trace).origins.tolist()
            reordered += origins != sorted(origins)
    assert reordered >= 4
