"""Large copies within VRAM, which are launches. The tests that take `gpu` run on real GPUs too."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import hcq
from hcq.api import copy_kernel
from hcq.api.copy_kernel import LEAST_BYTES, TILE_BYTES
from hcq.compiler import toolchain
from hcq.mock import Machine
from hcq.nv import compiler as nvrtc
from hcq.nv.chips import CHIPS
from tests.graph.kernels import add


@pytest.fixture
def for_any_size(monkeypatch):
    monkeypatch.setattr(copy_kernel, "LEAST_BYTES", 1)


@pytest.fixture
def nv(gpu):
    if gpu.vendor != "nv":
        pytest.skip("only NVIDIA copies by a kernel")
    return gpu


def noise(nbytes):
    return np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)


def assert_exact(gpu, copy):
    data = noise(3 * TILE_BYTES)
    src, dest = gpu.array(data), gpu.empty(len(data))
    starts = (0, 0), (16, 32), (4, 16), (16, 8), (1, 1), (0, 2), (3, 16)
    for (to, start), nbytes in itertools.product(
        starts, (0, 1, 15, 17, TILE_BYTES - 1, TILE_BYTES, 2 * TILE_BYTES + 7)
    ):
        hcq.fill(dest, 0xAA)
        copy(dest, src, to, start, nbytes)
        expected = np.full_like(data, 0xAA)
        expected[to : to + nbytes] = data[start : start + nbytes]
        assert np.array_equal(dest.numpy(), expected), (to, start, nbytes)


def copy_slice(dest, src, to, start, nbytes):
    hcq.copy(dest[to : to + nbytes], src[start : start + nbytes])


@pytest.mark.parametrize("wrap", [lambda function: function, hcq.jit], ids=["eager", "graph"])
def test_every_alignment_and_tail_is_exact(for_any_size, nv, wrap):
    assert_exact(nv, wrap(copy_slice))


@pytest.mark.parametrize("arch", CHIPS)
def test_on_every_chip(for_any_size, arch):
    with hcq.open(f"mock:{arch}") as gpus:
        assert_exact(gpus[0], copy_slice)
        assert gpus.machine.stats.kernels == 7 * 6


@pytest.mark.parametrize("wrap", [lambda function: function, hcq.jit], ids=["eager", "graph"])
@pytest.mark.parametrize(("to", "start"), [(0, 100), (100, 0), (0, 0)])
def test_overlapping_ranges_move_as_with_memmove(nv, wrap, to, start):
    buffer = nv.array(data := noise(LEAST_BYTES + 100))
    wrap(hcq.copy)(buffer[to:][:LEAST_BYTES], buffer[start:][:LEAST_BYTES])
    data[to:][:LEAST_BYTES] = data[start:][:LEAST_BYTES].copy()
    assert np.array_equal(buffer.numpy(), data)


def test_a_graph_orders_it_among_other_nodes_and_saves_it_as_a_copy(nv, hcq_devices, tmp_path, monkeypatch):
    def step(x, value):
        hcq.fill(x, value)
        hcq.copy(y := nv.empty(x.shape, x.dtype), x)
        add[1, 1](x[-1:], y[:1], 1)
        return y

    x = nv.zeros(LEAST_BYTES // 4, np.uint32)
    graph = hcq.capture(step, x, 0)
    graph.save(tmp_path / "step.hcq")
    assert "copy_bytes" in graph.dot()
    for value, each in enumerate((graph, graph, hcq.load(tmp_path / "step.hcq", hcq_devices)), 5):
        assert (each(x, value).numpy() == value).all() and x[-1:].numpy().tolist() == [value + 1]
    monkeypatch.setenv("HCQ_NV", "vram_copy=engine")
    with hcq.open(f"mock:{nv.arch}") as others:
        assert "copy_bytes" not in hcq.load(tmp_path / "step.hcq", others).dot()


def test_unequal_slices_are_refused(for_any_size, nv):
    dest, src = nv.zeros(8), nv.array(noise(8))
    graph = hcq.capture(lambda dest, src, n: hcq.copy(dest[:4], src[:n]), dest, src, 4)
    with pytest.raises(hcq.UsageError, match="size in bytes of a copy's source"):
        graph(dest, src, 3)
    assert not dest.numpy().any()


def test_small_copies_and_those_that_leave_the_gpu_stay_on_the_engine(tmp_path):
    with hcq.open("mock:sm_90*2") as (gpu, peer), hcq.profile(tmp_path / "trace.json"):
        one, other, host = gpu.empty(LEAST_BYTES), gpu.empty(LEAST_BYTES), gpu.empty(LEAST_BYTES, host=True)
        far = peer.empty(LEAST_BYTES)
        for dest, src in (one[1:], other[1:]), (one, host), (host, one), (one, far), (one, other):
            hcq.copy(dest, src)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sorted(event["name"] for event in events if event["ph"] == "X") == ["copy"] * 4 + ["copy_bytes"]


def kernels_in_a_copy(gpus, dest, src, wrap=lambda function: function):
    before = gpus.machine.stats.kernels
    src.write(data := noise(src.nbytes))
    wrap(hcq.copy)(dest, src)
    assert np.array_equal(dest.numpy(), data)
    return gpus.machine.stats.kernels - before


@pytest.mark.parametrize(("setting", "kernels"), [("", 1), ("vram_copy=kernel", 1), ("vram_copy=engine", 0)])
def test_the_kernel_is_the_default_and_is_loaded_only_when_needed(monkeypatch, setting, kernels):
    monkeypatch.setenv("HCQ_NV", setting)
    with hcq.open("mock:sm_90") as gpus:
        assert not gpus.machine.system.kernel_names
        assert kernels_in_a_copy(gpus, gpus[0].empty(LEAST_BYTES), gpus[0].empty(LEAST_BYTES)) == kernels


@pytest.mark.parametrize("wrap", [lambda function: function, hcq.jit], ids=["eager", "graph"])
def test_the_engine_copies_while_vram_is_short(wrap):
    with hcq.open(Machine("sm_90", vram=64 << 20)) as gpus:
        dest, src = gpus[0].empty(LEAST_BYTES), gpus[0].empty(LEAST_BYTES)
        assert kernels_in_a_copy(gpus, dest[:8], src[:8], wrap) == 0
        with hcq.open(gpus.machine) as (other,):
            held = other.empty(other._agent.gpu.memory_info()[0])
            assert kernels_in_a_copy(gpus, dest, src, wrap) == 0
            held.free()
        assert kernels_in_a_copy(gpus, dest, src, wrap) == 1


def test_the_engine_copies_where_the_kernel_can_be_neither_found_nor_compiled(monkeypatch, tmp_path):
    def locate():
        attempts.append("NVRTC")
        raise toolchain.not_installed("NVRTC", "nv")

    attempts = []
    source = Path(copy_kernel.__file__).with_suffix(".cu").read_text() + "// in no cache"
    monkeypatch.setattr(copy_kernel, "_kernel", lambda: hcq.Kernel(source, "copy_bytes"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "locate", locate)
    monkeypatch.setattr(nvrtc, "_nvrtc", locate)
    with hcq.open("mock:sm_90") as gpus:
        dest, src = gpus[0].empty(LEAST_BYTES), gpus[0].empty(LEAST_BYTES)
        assert kernels_in_a_copy(gpus, dest, src) == 0
        tried = len(attempts)
        assert kernels_in_a_copy(gpus, dest, src, hcq.jit) == 0
        assert len(attempts) == tried > 0
