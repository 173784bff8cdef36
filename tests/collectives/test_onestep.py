"""Small collectives as one kernel for each GPU, and collectives of more than eight GPUs."""

import gc
import itertools
import time
import weakref

import numpy as np
import pytest

import hcq
from hcq.amd.abi import kfd
from hcq.api import mailboxes
from hcq.collectives import onestep
from hcq.collectives.reduction import Reduction
from hcq.graph.passes.plan import Plan
from hcq.mock import spinning
from tests.collectives.reference import FLOATS, assert_all_hold, assert_each_holds, mock, reduced, samples, upload

slow = pytest.mark.slow
COHERENT = ["sm_90", *(pytest.param(arch, marks=slow) for arch in ("sm_80", "sm_120", "gfx90a", "gfx942", "gfx950"))]


def plan_of(function, *arguments):
    return Plan(hcq.capture(function, *arguments)._trace)


def kernels_of(buffers, **options):
    return [node.name for node in plan_of(lambda xs: hcq.allreduce(xs, **options), buffers).nodes]


@pytest.mark.parametrize("arch", COHERENT)
def test_no_queue_waits_for_another_even_between_calls(arch):
    data = samples(3, 700, np.int32)
    with mock(f"{arch}*3") as gpus:
        buffers = upload(gpus, data)
        assert kernels_of(buffers) == ["one_step"] * 3
        plan = plan_of(lambda xs: [hcq.allreduce(xs) for _ in range(3)] and None, buffers)
        assert not plan.schedule.waits
        for _ in range(3):
            hcq.allreduce(buffers)
        for gpu in gpus:  # all that the next call would follow is on its own ring
            assert [ring for ring, _ in gpu._agent.domain.pending()] == [gpu._agent.compute.index]
        assert_all_hold(buffers, reduced(data) * 9)


@pytest.mark.parametrize(
    ("spec", "options"), [("gfx1100*2", {}), ("sm_90*2", {"p2p": "broken"}), ("sm_90*2,gfx1100", {})], ids=str
)
def test_it_takes_coherent_links(spec, options):
    with mock(spec, **options) as gpus:
        assert "one_step" not in kernels_of([gpu.empty(8, np.float32) for gpu in gpus])


def test_an_option_turns_it_off(monkeypatch):
    monkeypatch.setenv("HCQ_NV", "one_step=0")
    with mock("sm_90*2") as gpus:
        assert "one_step" not in kernels_of([gpu.empty(8, np.float32) for gpu in gpus])


@slow
def test_no_cache_of_a_cdna_gpu_holds_a_mailbox():
    with mock("gfx942*2") as gpus:
        for box in gpus._mailboxes.of(gpus, 8):
            flags = box.memory.device._agent.gpu._memory.allocations[box.memory.address].request.flags
            assert flags & kfd.KFD_IOC_ALLOC_MEM_FLAGS_UNCACHED


def test_it_ends_at_its_threshold_and_leaves_host_buffers_alone(monkeypatch):
    monkeypatch.setattr(onestep, "ONE_STEP_BYTES", 6000)
    with mock("sm_90*2") as gpus:
        for count, host, expected in ((3000, False, True), (3001, False, False), (8, True, False)):
            data = samples(2, count, np.int8)
            buffers = [gpu.array(array, host=host) for gpu, array in zip(gpus, data, strict=True)]
            assert ("one_step" in kernels_of(buffers)) == expected
            hcq.allreduce(buffers)
            assert_all_hold(buffers, reduced(data))


@pytest.mark.parametrize("schedule", ["random", *(pytest.param(each, marks=slow) for each in ("lazy", "thread"))])
def test_calls_of_any_size_and_kind_follow_each_other_without_a_wait(schedule):
    """Slots that only long messages use fall behind in their epochs, and one GPU may be a whole call ahead."""
    random, checks = np.random.default_rng(1), []
    with mock("sm_90*3", schedule=schedule, seed=7) as gpus:
        replayed = hcq.jit(lambda xs, start, stop: hcq.allreduce([x[start:stop] for x in xs], "max"))
        for turn in range(14):
            data = samples(3, 600, np.int32, seed=turn)
            buffers, (start, stop) = upload(gpus, data), sorted(random.integers(0, 600, 2).tolist())
            if turn % 3:
                replayed(buffers, start, stop)
                data[:, start:stop] = data[:, start:stop].max(axis=0)
            else:
                hcq.broadcast([buffer[:stop] for buffer in buffers], turn % 2)
                data[:, :stop] = data[turn % 2, :stop]
            checks.append((buffers, data))
        for buffers, data in checks:
            assert_each_holds(buffers, data)


@slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_bits_are_those_of_direct(arch, dtype):
    data = np.random.default_rng(2).integers(0, 256, (3, 2056), np.uint8).view(dtype)
    with mock(f"{arch}*3") as gpus:
        for op in ("sum", "prod", "min", "max", "mean"):
            stepped, direct = upload(gpus, data), upload(gpus, data)
            hcq.allreduce(stepped, op)
            hcq.allreduce(direct, op, algorithm="direct")
            assert_all_hold(stepped, direct[0].numpy())


def test_a_graph_keeps_the_kernels_that_meet_together(kernels):
    """By levels alone, GPU 0's part and what follows it would come before GPU 1's, which then would wait for them."""

    def step(xs, ys):
        for _ in range(4):
            kernels.add[1, 8](xs[1], 1, 8)
        for _ in range(4):
            kernels.add[1, 8](ys[1], 1, 8)
        hcq.allreduce(xs)
        kernels.add[1, 8](xs[0], 1, 8)
        kernels.add.on(ys[1].device)[1, 8](xs[0], 1, 8)

    with mock("sm_90*2") as gpus:
        xs, ys = (upload(gpus, np.zeros((2, 8), np.int32)) for _ in range(2))
        plan = plan_of(step, xs, ys)
        assert [node.name for node in plan.nodes][8:10] == ["one_step"] * 2
        assert plan.origins.tolist()[:8] != list(range(8))  # the rest is still reordered
        hcq.jit(step)(xs, ys)
        assert_each_holds(xs, np.int32([[6] * 8, [4] * 8]))


@slow
def test_groups_that_overlap_and_loops_share_a_graph(monkeypatch):
    monkeypatch.setattr(mailboxes, "_KEPT_GROUPS", 1)

    def body(rows):
        for row, group in zip(rows, [(0, 1, 2), (2, 0), (1, 0)], strict=True):
            hcq.allreduce([row[gpu] for gpu in group])

    with mock("sm_90*3", seed=5) as gpus:
        rows = [upload(gpus, np.ones((3, 4), np.int32)) for _ in range(3)]
        hcq.while_loop(gpus[1].array(np.int32([1])), lambda: body(rows), at_most=3)
        hcq.jit(body)(rows)
        assert [[each.numpy()[0] for each in row] for row in rows] == [[81] * 3, [16, 1, 16], [16, 16, 1]]


def test_a_saved_graph_gets_the_mailboxes_of_the_gpus_that_load_it(tmp_path):
    data, path = samples(2, 100), tmp_path / "graph"
    with mock("sm_90*2") as gpus:
        graph = hcq.capture(lambda xs: hcq.allreduce(xs), upload(gpus, data))
        graph(upload(gpus, data))
        graph.save(path)
    assert path.stat().st_size < 300_000
    with mock("sm_90*3") as machine:
        gpus = [machine[2], machine[1]]
        graph = hcq.load(path, gpus)
        for run in (graph, hcq.allreduce, graph):
            run(buffers := upload(gpus, data))
            assert_all_hold(buffers, reduced(data))
    with mock("sm_90*2", p2p="off") as gpus, pytest.raises(hcq.UsageError, match="peer link"):
        hcq.load(path, gpus)


@slow
def test_a_full_gpu_does_without_a_mailbox():
    with mock("sm_90*2", vram=64 << 20) as gpus:
        buffers, taken = upload(gpus, np.ones((2, 9), np.int32)), []
        with pytest.raises(hcq.OutOfMemoryError):
            while True:
                taken.append(gpus[1].empty(2 << 20))
        taken.pop()
        hcq.allreduce(buffers)
        assert_all_hold(buffers, np.full(9, 2, np.int32))


def test_mailboxes_do_not_keep_their_devices():
    gpus = mock("sm_90*2")
    hcq.allreduce(upload(gpus, samples(2, 10)))
    gpus.synchronize()
    watched = weakref.ref(gpus)
    del gpus
    gc.collect()
    assert watched() is None


def held_back(gpus):
    """An allreduce in which GPU 1 is behind a signal."""
    buffers, gate = upload(gpus, np.ones((2, 300), np.int32)), gpus[1].signal()
    gpus[1].compute_queue().wait(gate, 1).submit()
    hcq.allreduce(buffers)
    return buffers, gate


def test_a_peer_that_is_only_late_is_waited_for(monkeypatch):
    monkeypatch.setattr(spinning, "HOPELESS_SECONDS", 0.02)
    with mock("sm_90*2") as gpus:
        buffers, gate = held_back(gpus)
        with pytest.raises(hcq.WaitTimeoutError, match="kernel one_step"):
            buffers[0].numpy()
        gate.value = 1
        assert_all_hold(buffers, np.full(300, 2, np.int32))


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=slow)])
def test_a_gpu_gives_up_on_a_peer_that_never_arrives(arch, monkeypatch):
    monkeypatch.setattr(mailboxes, "_DEFAULT_PATIENCE_SECONDS", 0.05)
    with mock(f"{arch}*2") as gpus:
        buffers, _ = held_back(gpus)
        hcq.allreduce(buffers)
        compute, context = gpus[0]._agent.compute, gpus._runtime.context
        while context.completed(compute.index) < compute.submitted:  # both kernels end, and the host has no part in it
            gpus.machine.run()
            time.sleep(0.01)
        for wait in (buffers[0].numpy, gpus.synchronize):
            with pytest.raises(hcq.DeviceFaultError, match=r"GPU 0 .* gave up .* 0.05 s for GPU 1"):
                wait()


@pytest.mark.parametrize(
    "spec", ["sm_90*9", *(pytest.param(each, marks=slow) for each in ("sm_90*32", "gfx1100*16,sm_90*16"))]
)
def test_every_collective_takes_more_than_eight_gpus(spec):
    with mock(spec) as gpus:
        ranks = len(gpus)
        data = samples(ranks, ranks * 3, np.float16)
        total, buffers, out = reduced(data, "mean"), upload(gpus, data), upload(gpus, data)
        for algorithm in ("auto", "direct"):
            hcq.allreduce(buffers, "mean", out=out, algorithm=algorithm)
            assert_all_hold(out, total)
            hcq.alltoall(out, buffers)
        assert_each_holds(out, data.reshape(ranks, ranks, 3).swapaxes(0, 1).copy())
        hcq.reduce_scatter(parts := [each[:3] for each in out], buffers, "mean")
        hcq.allgather(buffers, parts)
        assert_all_hold(buffers, total)
        hcq.broadcast(buffers := upload(gpus, data), ranks - 1)
        assert_all_hold(buffers, data[-1])


@slow
@pytest.mark.parametrize("spec", ["gfx1100*9", "sm_90*5,gfx942*5"])
def test_large_messages_among_more_than_eight_gpus(spec, small_pieces):
    with mock(spec) as gpus:
        for dtype, algorithm in itertools.product((np.int64, FLOATS[1]), ("naive", "direct", "ring")):
            if algorithm != "ring" or dtype is np.int64:
                data = samples(len(gpus), 601, dtype)
                hcq.allreduce(buffers := upload(gpus, data), algorithm=algorithm)
                assert_all_hold(buffers, reduced(data))


@slow
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_subtotal_of_many_ranks_stays_wide(dtype):
    data = samples(32, 77, dtype)
    with mock("gfx1100") as (gpu,):
        out, inputs = gpu.empty(77, np.float32), [gpu.array(row)._view for row in data]
        Reduction(dtype, "sum", widens=True).launch(gpu, [out._view], inputs)
        assert_all_hold([out], reduced(data.astype(np.float32)))
