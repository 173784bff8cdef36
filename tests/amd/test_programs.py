"""Users' programs on mock AMD GPUs."""

import subprocess
import time

import numpy as np
import pytest

import hcq
from hcq.amd import compiler, loader
from hcq.amd.chips import CHIPS
from hcq.mock import Machine
from hcq.mock.errors import RuleError

# It reads hidden arguments and the dispatch packet, and uses static LDS, dynamic LDS and scratch.
SOURCE = """
extern "C" __global__ void everything(int *out, int pick) {
  __shared__ int fixed[100];
  extern __shared__ int dynamic[];
  volatile int local[40];
  for (int i = 0; i < 40; i++) local[i] = i * threadIdx.x;
  const int last = (65536 - sizeof fixed) / 4 - 1;
  fixed[99 - threadIdx.x] = local[pick];
  dynamic[last - threadIdx.x] = 1000 * threadIdx.x;
  __syncthreads();
  if (threadIdx.x || threadIdx.y || blockIdx.x != gridDim.x - 1 || blockIdx.y != gridDim.y - 1 || blockIdx.z) return;
  const unsigned *packet = (const unsigned *)__builtin_amdgcn_dispatch_ptr();
  out[0] = fixed[97] + dynamic[last - 3];
  out[1] = gridDim.x * 100 + gridDim.y * 10 + gridDim.z;
  out[2] = blockDim.x * 100 + blockDim.y * 10 + blockDim.z;
  out[3] = packet[3] * 100 + packet[4] * 10 + packet[5];
  out[4] = packet[7];
}"""
EVERYTHING = hcq.Kernel(SOURCE, "everything")
COUNT = hcq.Kernel('extern "C" __global__ void count(int *total) { atomicAdd(total, 1); }', "count")


@pytest.fixture(params=["gfx1100", "gfx1201"])
def gpu(request):
    with hcq.open(f"mock:{request.param}") as (gpu,):
        yield gpu


@pytest.mark.parametrize("arch", CHIPS)
def test_every_chip_gives_a_kernel_all_that_it_asks_for(arch):
    with hcq.open(f"mock:{arch}*2") as (first, second):
        out, copied = first.zeros(5, np.int32), second.zeros(5, np.int32)
        EVERYTHING[(3, 2, 1), 4, 65536 - 400](out, 7)
        hcq.copy(copied, out)
        assert copied.numpy().tolist() == [3014, 321, 411, 1221, 65536]


def test_patched_geometry_reaches_registers_hidden_arguments_and_dispatch_packet(gpu):
    out = gpu.zeros(5, np.int32)
    queue = gpu.compute_queue().exec(EVERYTHING, (out, 7), (3, 2, 1), 4, 65536 - 400).bind().submit()
    queue.update_exec(0, grid=(1, 2, 2), block=(5, 1, 1), args=(out, 9)).submit()
    assert out.numpy().tolist() == [3018, 122, 511, 522, 65536]


def test_grid_patched_to_zero_becomes_a_nop(gpu):
    total = gpu.zeros(1, np.int32)
    queue = gpu.compute_queue().exec(COUNT, (total,), (2, 3, 1), 1).submit()
    assert queue.packets()[-1].words == (0xC0031502, 2, 3, 1, 0x8045)
    assert queue.update_exec(0, grid=(2, 0, 1)).submit().packets()[-1].name == "NOP"
    assert total.numpy() == 6


def test_copy_has_the_exact_words_before_and_after_update_copy(gpu):
    def copy_linear(dest, src, nbytes):
        return [1, nbytes - 1, 0, *divmod(src.address, 2**32)[::-1], *divmod(dest.address, 2**32)[::-1]]

    first, second, source = gpu.zeros(100), gpu.zeros(100, host=True), gpu.array(np.arange(100, dtype=np.uint8))
    queue = gpu.copy_queue().copy(first, source)
    assert queue.words().tolist() == copy_linear(first, source, 100)
    queue.update_copy(0, dest=second, src=source[1:], nbytes=3).submit()
    assert queue.words().tolist() == copy_linear(second, source[1:], 3)
    assert [packet.name for packet in queue.update_copy(0, nbytes=0).submit().packets()] == ["NOP"]
    assert second.numpy().tolist() == [1, 2, 3] + [0] * 97
    assert not first.numpy().any()


def test_patched_length_empties_the_later_pieces_of_a_long_copy(gpu):
    dest, source = gpu.zeros(4), gpu.array(np.uint8([1, 2, 3, 4]))
    queue = gpu.copy_queue().copy(0, 0, 2**31).update_copy(0, dest, source, 3).submit()
    assert [packet.name for packet in queue.packets()] == ["COPY_LINEAR", "NOP", "NOP"]
    assert dest.numpy().tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_fill_of_any_length_and_alignment_is_exact(gpu, dtype):
    value = 0x0102030405060708 & np.iinfo(dtype).max
    for start, count in [(0, 1), (1, 1), (1, 2), (0, 3), (3, 32), (2, 33), (1, 1001)]:
        expected = np.zeros(start + count + 2, dtype)
        eager, queued = gpu.array(expected), gpu.array(expected)
        hcq.fill(eager[start : start + count], value)
        gpu.copy_queue().fill(queued[start : start + count], value).submit()
        expected[start : start + count] = value
        assert eager.numpy().tolist() == queued.numpy().tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_captured_fill_follows_its_bounds_and_value(gpu, dtype):
    @hcq.jit
    def fill(buffer, start, stop, value):
        hcq.fill(buffer[start:stop], value)

    expected = np.zeros(300, dtype)
    buffer = gpu.array(expected)
    for lap, (start, stop) in enumerate([(0, 300), (1, 1), (1, 2), (2, 3), (3, 7), (0, 32), (7, 40), (1, 299), (4, 4)]):
        value = (0x0102030405060708 + lap) & np.iinfo(dtype).max
        fill(buffer, start, stop, value)
        expected[start:stop] = value
        assert buffer.numpy().tolist() == expected.tolist()


@pytest.mark.parametrize("engine", ["compute_queue", "copy_queue"])
def test_queue_that_lowers_its_gate_stops_there_the_next_time(gpu, engine):
    gate, laps = gpu.signal(1), gpu.signal()
    queue = getattr(gpu, engine)().wait(gate, 1).signal(laps, 1).signal(gate, 0).submit()
    queue.update_signal(1, value=2).submit()
    laps.wait(1)
    assert (laps.value, gate.value) == (1, 0)
    gate.value = 1
    laps.wait(2)


@pytest.mark.parametrize("engine", ["compute_queue", "copy_queue"])
def test_timestamps_are_on_the_hosts_clock(gpu, engine):
    first, second = gpu.signal(), gpu.signal()
    before = time.monotonic_ns()
    getattr(gpu, engine)().timestamp(first).timestamp(second).submit()
    gpu.synchronize()
    slack = 50_000_000
    assert before - slack < first.timestamp_ns <= second.timestamp_ns < time.monotonic_ns() + slack


def test_host_sleeps_on_the_event_until_the_gpu_is_done():
    with hcq.open(Machine("gfx1100", schedule="thread")) as (gpu,):
        total = gpu.zeros(1, np.int32)
        for _ in range(20):
            COUNT[50, 64](total)
        assert total.numpy() == 20 * 50 * 64


def test_trap_instruction_that_a_gpu_would_skip_in_silence_breaks_a_rule():
    trap = hcq.Kernel('extern "C" __global__ void trap(int *x) { if (!*x) asm("s_trap 2"); }', "trap")
    with hcq.open("mock:gfx1201") as (gpu,):
        trap[1, 1](gpu.zeros(1, np.int32))
        with pytest.raises(RuleError, match="trap 2 at code offset"):
            gpu.synchronize()


def test_code_object_whose_globals_need_a_constructor_is_refused(tmp_path):
    (tmp_path / "first.cl").write_text("""
    global volatile int start;
    __attribute__((constructor)) void prepare(void) { start = 7; }
    kernel void first(global int *out) { *out = start; }""")
    commands = compiler.locate()
    options = ["-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1100", "-nogpulib", "-cl-std=CL2.0", "-cl-no-stdinc", "-O2"]
    subprocess.run([*commands.clang, *options, "-c", "first.cl", "-o", "first.o"], cwd=tmp_path, check=True)
    subprocess.run([*commands.linker, "-shared", "first.o", "-o", "first.co"], cwd=tmp_path, check=True)
    with pytest.raises(hcq.UsageError, match="has global constructors"):
        loader.parse((tmp_path / "first.co").read_bytes())
