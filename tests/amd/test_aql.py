"""What is peculiar to AQL queues. The rest of the suite runs on them too, on gfx942."""

import itertools

import numpy as np
import pytest

import hcq
from hcq.amd import aql, aql_encoder, queues
from hcq.cli import main
from hcq.mock import Machine, RuleError
from hcq.mock.amd.aql import AqlQueue
from hcq.runtime import ring

STACKS = """
#define SPILL(name, words)                                                  \\
  extern "C" __global__ void name(unsigned *out, unsigned index) {         \\
    volatile unsigned own[words];                                          \\
    own[index] = threadIdx.x, own[words - 1] = words;                      \\
    out[threadIdx.x] += own[index] + own[words - 1];                       \\
  }
SPILL(small, 20)
SPILL(large, 300)
"""
on_each_kind = pytest.mark.parametrize("hcq_spec", ["mock:gfx942", "mock:gfx1100"])
on_gfx942 = pytest.mark.parametrize("hcq_spec", ["mock:gfx942"])


@pytest.fixture(autouse=True)
def with_aql(all_gpus_visible, monkeypatch):
    monkeypatch.setenv("HCQ_AMD", " Queue = AQL")


@pytest.fixture
def short_ring(monkeypatch):
    monkeypatch.setattr(ring, "SIZES", ring.Sizes(compute=256 * aql.PACKET_BYTES))


@pytest.fixture
def doorbells(monkeypatch):
    """Each value, with the write index and the types of the packets that it announces."""
    seen, announce = [], AqlQueue.announce

    def note(queue, value, cautious):
        kinds = queue._fetch(16 * queue._announced, 16 * (value + 1))[::64]
        seen.append((value, queue._written(), list(kinds)))
        announce(queue, value, cautious)

    monkeypatch.setattr(AqlQueue, "announce", note)
    return seen


def test_rdna_has_pm4_unless_told_otherwise(monkeypatch, kernels):
    def packets():
        with hcq.open("mock:gfx1100") as (gpu,):
            return {packet.name for packet in gpu.compute_queue().exec(kernels.nothing, [], 1, 1).packets()}

    assert packets() == {"KERNEL_DISPATCH"}
    monkeypatch.delenv("HCQ_AMD")
    assert "DISPATCH_DIRECT" in packets()


@on_each_kind
def test_a_graph_rings_once_with_the_index_of_its_last_packet(gpu, kernels, doorbells):
    state = gpu.zeros(1, np.uint32)
    graph = hcq.capture(lambda first: [kernels.hash[1, 1](state, first + index) for index in range(20)] and None, 0)
    gpu.synchronize()
    doorbells.clear()
    graph(5)
    wanted = 0
    for value in range(5, 25):
        wanted = (wanted * 31 + value) % 2**32
    assert state.numpy().tolist() == [wanted]
    [(value, written, kinds)] = doorbells
    assert value == written - 1
    assert kinds == [aql.VENDOR_SPECIFIC, *[aql.KERNEL_DISPATCH] * 20, aql.BARRIER_AND, aql.VENDOR_SPECIFIC]


@on_each_kind
def test_a_long_graph_is_streamed_whole_from_each_image_across_the_rings_end(short_ring, gpu, kernels):
    """Its packets are constant, hold an address in the image, or follow an argument, and may then be skipped."""
    state, flag = gpu.zeros(1, np.uint32), gpu.zeros(1, np.int32)

    def step(first, blocks):
        for index in range(70):
            kernels.hash[blocks if index % 23 == 0 else 1, 1](state, first + index)
        kernels.add[1, 1](flag, 1, 1)
        hcq.copy(seen, flag)  # for which the queue signals

    seen, wanted = gpu.zeros(1, np.int32), 0
    graph = hcq.capture(step, 0, 1)
    for call in range(12):
        graph(100 * call, call % 2)
        for index in range(70):
            wanted = wanted if index % 23 == 0 and not call % 2 else (wanted * 31 + 100 * call + index) % 2**32
    assert len(graph._executable._images) > 1
    assert (state.numpy().tolist(), seen.numpy().tolist()) == ([wanted], [12])


@on_each_kind
def test_a_grid_that_turns_out_empty_leaves_a_barrier_without_dependencies(gpu, kernels, doorbells):
    y = gpu.zeros(4, np.int32)
    queue = gpu.compute_queue().exec(kernels.add, [y, 1, 4], 1, 4).exec(kernels.add, [y, 10, 4], 1, 4).bind()
    queue.update_exec(0, grid=(1, 0, 1)).submit()
    assert y.numpy().tolist() == [10] * 4
    assert [packet.name for packet in queue.packets()] == ["SKIPPED", "KERNEL_DISPATCH"]
    assert doorbells[-1][2][-4:-2] == [aql.BARRIER_AND, aql.KERNEL_DISPATCH]
    queue.update_exec(0, grid=1).submit()
    assert y.numpy().tolist() == [21] * 4


@on_each_kind
def test_held_launches_are_published_at_every_place_in_the_ring(tiny_rings, gpu, kernels):
    """The ring has 64 slots, so some publisher stands in the last, and the loop is longer than the ring."""
    left, rounds = gpu.zeros(1, np.int32), gpu.zeros(1, np.int32)

    def body():
        kernels.add[1, 1](left, -1, 1)
        kernels.add[1, 1](rounds, 1, 1)

    graph, total = hcq.capture(lambda: hcq.while_loop(left, body, at_most=12)), 0
    for wanted in (12, 0, 5, 20):
        hcq.fill(left, wanted)
        graph()
        total += min(wanted, 12)
        assert rounds.numpy().tolist() == [total]
        gpu.compute_queue().exec(kernels.nothing, [], 1, 1).signal(gpu.signal(), 1).submit()


@pytest.mark.parametrize("hcq_spec", ["mock:gfx942", "mock:gfx90a", "mock:gfx1100"])
def test_scratch_grows_while_a_launch_that_uses_it_is_held(gpu):
    out, gate = gpu.zeros(64, np.uint32), gpu.signal()
    gpu.compute_queue().wait(gate, 1).exec(hcq.Kernel(STACKS, "small"), [out, 3], 1, 64).submit()
    hcq.Kernel(STACKS, "large")[1, 64](out, 7)
    gate.value = 1
    assert out.numpy().tolist() == (2 * np.arange(64) + 320).tolist()


@on_gfx942
@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_while_scratch_grows_leaves_the_queue_running(gpu, monkeypatch, interrupted):
    out, calls, update = gpu.zeros(64, np.uint32), itertools.count(), queues.Queues._update

    def interrupt(*arguments, **keywords):
        if next(calls) == interrupted:
            raise KeyboardInterrupt
        update(*arguments, **keywords)

    monkeypatch.setattr(queues.Queues, "_update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hcq.Kernel(STACKS, "large")[1, 64](out, 7)
    gpu.compute_queue().signal(done := gpu.signal(), 1).submit()
    done.wait(1)
    hcq.Kernel(STACKS, "small")[1, 64](out, 3)
    assert out.numpy().tolist() == list(range(20, 84))


def test_the_command_tells_aql_from_sdma(tmp_path, capsys):
    dump, fences = tmp_path / "dump", np.uint32([5, 0x1000, 0, 1] * 4).tobytes()
    for content, engine in ((aql.BARRIER_AND_PACKET(header=aql.FENCE).raw, "aql"), (fences, "sdma")):
        dump.write_bytes(content)
        assert main(["decode", str(dump)]) == 0
        assert f"--engine {engine}" in capsys.readouterr().err


def test_the_mock_refuses_scratch_that_changes_under_a_mapped_queue(monkeypatch):
    monkeypatch.setattr(queues.Queues, "_update", lambda *_, **__: None)
    with pytest.raises(RuleError, match="scratch was changed while it was mapped"), hcq.open("mock:gfx942") as (gpu,):
        hcq.Kernel(STACKS, "small")[1, 64](gpu.zeros(64, np.uint32), 3)


def test_a_queue_that_firmware_has_stopped_is_a_fault(monkeypatch):
    monkeypatch.setattr(queues.Queues, "point_at_scratch", lambda *_: None)
    with pytest.raises(hcq.DeviceFaultError, match="too little scratch"), hcq.open("mock:gfx942") as (gpu,):
        hcq.Kernel(STACKS, "small")[1, 64](gpu.zeros(64, np.uint32), 3)


def test_only_one_xcc_may_write_a_signal(monkeypatch):
    monkeypatch.setattr(aql_encoder, "_on_first_xcc", lambda nwords: b"")
    with pytest.raises(RuleError, match="every XCC would run WRITE_DATA"), hcq.open("mock:gfx942"):
        pass
    with hcq.open(Machine("gfx942", partition="cpx")) as (gpu,):
        gpu.compute_queue().signal(done := gpu.signal(), 1).submit()
        done.wait(1)


def test_a_signal_needs_the_fence_before_it(monkeypatch, kernels):
    weak = aql.HEADER.encode(type=aql.BARRIER_AND, barrier=1)
    monkeypatch.setattr(aql_encoder, "_FENCE", bytes(aql.BARRIER_AND_PACKET(header=weak).raw))
    with pytest.raises(RuleError, match="cache maintenance"), hcq.open("mock:gfx942") as (gpu,):
        kernels.store[1, 1](y := gpu.empty(1, np.int32), 0, 7)
        y.numpy()


def test_a_fault_names_the_launch_from_its_packet(kernels):
    def three(y):
        kernels.store[1, 1](y, 0, 1)
        kernels.add[1, 1](y, 1, 1)
        kernels.hash[1, 1](y, 1)

    machine = Machine("gfx942")
    with pytest.raises(hcq.DeviceFaultError, match=r"at .*add"), hcq.open(machine) as (gpu,):
        graph = hcq.capture(three, y := gpu.zeros(1, np.int32))
        machine.inject_fault(kernel=2)
        graph(y)


@on_gfx942
def test_raw_takes_whole_packets(gpu):
    block = gpu.array(np.int64([aql.USER_SIGNAL, 5, 0, 0, 0, 0, 0, 0]), host=True)
    gpu.compute_queue().raw(aql.BARRIER_AND_PACKET(header=aql.FENCE, completion_signal=block.address).raw).submit()
    gpu.synchronize()
    assert block.numpy()[1] == 4
    with pytest.raises(hcq.UsageError, match="AQL packets, of 16 words each, and 5 words"):
        gpu.compute_queue().raw([0] * 5)


@on_gfx942
def test_a_signal_has_the_words_of_libamdf(gpu):
    signal = gpu.signal()
    queue = gpu.compute_queue().signal(signal, 9).timestamp(signal)
    fence, write, stamp, *_ = queue.packets()
    assert fence.words == (0x1503, *[0] * 15)
    assert write.words == (0x10100, 0xC0023F00, 0, 0, 1 << 23 | 7, 10, *[0] * 10)
    once, data = write.fields["commands"]
    assert (once["packet"], once["virtual_xcc_id_select"], once["exec_count"]) == ("PRED_EXEC", 1, 5)
    assert (data["packet"], data["addr"], data["data"], data["wr_confirm"]) == ("WRITE_DATA", signal.address, (9,), 1)
    clock = stamp.fields["commands"][1]
    assert [clock[field] for field in ("src_sel", "dst_sel", "count_sel", "wr_confirm")] == [9, 5, 1, 1]
    assert [each.name for each in hcq.decode(queue.words(), "AQL", "gfx942")] == [each.name for each in queue.packets()]


@pytest.mark.parametrize(("option", "fences"), [("light", [(1, 1, 1), (0, 1, 1)]), ("full", [(1, 2, 2)] * 2)])
def test_independent_launches_overlap_unless_barriers_are_full(monkeypatch, kernels, option, fences):
    monkeypatch.setenv("HCQ_AMD", f"barrier={option}")
    headers = []
    with hcq.open(machine := Machine("gfx942")) as (gpu,):
        graph = hcq.capture(
            lambda y: [kernels.store[1, 1](y[at : at + 1], 0, 3) for at in (0, 32)] and None,
            y := gpu.zeros(64, np.int32),
        )
        machine.system.trace = lambda _, packet: packet.name == "KERNEL_DISPATCH" and headers.append(packet.fields)
        graph(y)
        assert y.numpy()[::32].tolist() == [3, 3]
    assert [(each["barrier"], each["acquire_scope"], each["release_scope"]) for each in headers] == fences
