"""Whole programs on every chip and with every option."""

import threading
import time

import numpy as np
import pytest

import hcq
from hcq.mock import Machine
from hcq.nv import faults
from hcq.nv.chips import CHIPS
from hcq.nv.options import Options

SOURCE = """
__constant__ int table[4] = {10, 20, 30, 40};
__device__ int calls = 100;

extern "C" __global__ void step(int *x, int n) { x[blockIdx.x * blockDim.x + threadIdx.x] = 2 * x[blockIdx.x] + n; }

extern "C" __global__ void shape(int *out) {
  if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z) return;
  out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z;
  out[3] = blockDim.x, out[4] = blockDim.y, out[5] = blockDim.z;
}

extern "C" __global__ void shared(int *out, int last) {
  __shared__ int fixed[64];
  extern __shared__ int dynamic[];
  fixed[threadIdx.x] = threadIdx.x;
  dynamic[threadIdx.x] = 100;
  dynamic[last - threadIdx.x] = 1000 * threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = fixed[63 - threadIdx.x] + dynamic[63 - threadIdx.x] + dynamic[last - 63 + threadIdx.x];
}

extern "C" __global__ void stack(int *out, int index) {
  volatile int own[64];
  for (int i = 0; i < 64; i++) own[i] = i * threadIdx.x;
  out[threadIdx.x] = own[index];
}

extern "C" __global__ void data(int *out, int index) { out[0] = table[index] + calls++; }

extern "C" __global__ void store(long long address) { *(int *)address = 1; }
"""
step, shape, shared, stack, data, store = (
    hcq.Kernel(SOURCE, name) for name in ("step", "shape", "shared", "stack", "data", "store")
)
OPTIONS = [f"{name}={value}" for name, values in Options.choices().items() for value in values[1:]]


def run_everything(gpus):
    gpu, peer = gpus
    out = gpu.zeros(64, np.int32)

    shape[(2, 3, 4), (5, 6, 7)](out)
    assert out.numpy()[:6].tolist() == [2, 3, 4, 5, 6, 7]

    dynamic_bytes = CHIPS[gpu.arch].limits.shared_bytes - 256
    shared[1, 64, dynamic_bytes](out, dynamic_bytes // 4 - 1)
    assert out.numpy().tolist() == [100 + 1001 * (63 - thread) for thread in range(64)]

    stack[1, 64](out, 63)
    assert out.numpy().tolist() == [63 * thread for thread in range(64)]

    data[1, 1](out, 2)
    data[1, 1](out[1:], 3)
    assert out.numpy()[:2].tolist() == [130, 141]

    def chain(x, blocks):
        for bit in (1, 0, 1):
            step[1, 1](x, bit)
        step[blocks, 1](x, 0)
        step[1, 1](x, 1)

    x = gpu.zeros(1, np.int32)
    graph = hcq.capture(chain, x, 1)
    for blocks, expected in ((1, 0b10101), (0, 0b1011), (1, 0b10101)):
        hcq.fill(x, 0)
        graph(x, blocks)
        assert x.numpy().tolist() == [expected]

    for dtype in (np.uint8, np.uint16, np.uint32, np.uint64):
        filled, copied = gpu.zeros(5, dtype), peer.zeros(5, dtype)
        hcq.fill(filled[1:4], value := np.iinfo(dtype).max - 2)
        hcq.copy(copied, filled)
        assert copied.numpy().tolist() == [0, value, value, value, 0]


@pytest.mark.parametrize("arch", CHIPS)
def test_every_chip_runs_everything(arch):
    with hcq.open(f"mock:{arch}*2") as gpus:
        run_everything(gpus)
        assert not gpus.machine.system.refused_by_gvisor


@pytest.mark.parametrize("option", OPTIONS)
def test_no_option_changes_a_result(monkeypatch, option):
    monkeypatch.setenv("HCQ_NV", option)
    with hcq.open("mock:sm_90*2") as gpus:
        run_everything(gpus)


@pytest.mark.parametrize("p2p", ["off", "broken"])
@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_gpus_without_a_working_link_still_copy(arch, p2p):
    with hcq.open(Machine(f"{arch}*2", p2p=p2p)) as (first, second):
        dest = second.zeros(3, np.int32)
        hcq.copy(dest, first.array(np.int32([1, 2, 3])))
        assert dest.numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize("option", ["copy=async", "copy=graphics"])
def test_code_is_uploaded_while_both_of_the_users_rings_wait(monkeypatch, option):
    monkeypatch.setenv("HCQ_NV", option)
    with hcq.open("mock:sm_90", timeout=5) as (gpu,):
        x, gate = gpu.zeros(1, np.int32), gpu.signal()
        gpu.compute_queue().wait(gate, 1).submit()
        gpu.copy_queue().wait(gate, 1).submit()
        step.load(gpu)
        gate.value = 1
        step[1, 1](x, 7)
        assert x.numpy().tolist() == [7]


@pytest.mark.parametrize("engine", ["compute_queue", "copy_queue"])
def test_a_timestamp_is_on_the_hosts_clock(engine):
    with hcq.open("mock:sm_90") as (gpu,):
        stamp, before = gpu.signal(5), time.monotonic_ns()
        getattr(gpu, engine)().timestamp(stamp).submit()
        gpu.synchronize()
        # The mock's clock is decades from the host's, so a second of tolerance hides nothing.
        assert before - 10**9 < stamp.timestamp_ns < time.monotonic_ns() + 10**9
        assert stamp.value == 5


@pytest.mark.parametrize(
    ("offset", "message"),
    [(1 << 47, "Xid 31 .*unmapped memory.*{address:#x}"), (1, "Xid 13 .*SM 131 met a misaligned address")],
)
def test_a_fault_is_explained(offset, message):
    gpus = hcq.open("mock:sm_90")
    buffer = gpus[0].zeros(8)
    store.on(gpus[0])[1, 1](address := buffer.address + offset)
    with pytest.raises(hcq.DeviceFaultError, match="(?s)" + message.format(address=address)):
        gpus.synchronize()
    gpus.close()
    assert gpus.machine.stats.open_files == 0


@pytest.mark.parametrize("option", ["chain=1", "chain=0"])
def test_a_fault_in_a_run_of_launches_names_the_one(monkeypatch, option):
    def program(x):
        for index in range(20):
            (shape if index == 7 else step)[1, 1](x, *([] if index == 7 else [0]))

    monkeypatch.setenv("HCQ_NV", option)
    gpus = hcq.open("mock:sm_90")
    x = gpus[0].zeros(6, np.int32)
    graph = hcq.capture(program, x)
    gpus.machine.inject_fault(kernel=8)
    graph(x)
    with pytest.raises(hcq.DeviceFaultError, match="shape"):
        gpus.synchronize()
    gpus.close()


def test_no_thread_gets_results_while_another_looks_into_a_late_fault(monkeypatch):
    diagnose, outcomes = faults.diagnose, []

    def wait():
        try:
            outcomes.append(gpu.synchronize())
        except hcq.DeviceFaultError:
            outcomes.append("fault")

    def diagnose_beside_another_wait(*arguments):
        other.start()
        other.join(0.05)
        return diagnose(*arguments)

    other = threading.Thread(target=wait)
    monkeypatch.setattr(faults, "diagnose", diagnose_beside_another_wait)
    with hcq.open("mock:sm_90") as (gpu,):
        gpu._agent.gpu._channels.all[0].notifier.status = 0xFFFF
        wait()
        other.join()
    assert outcomes == ["fault", "fault"]


@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
def test_two_to_the_power_of_a_pair_of_bfloat16s(arch):
    """sm_103 has one instruction for it, where the rest of its family needs two."""
    source = '__global__ void k(unsigned *p) { asm("ex2.approx.ftz.bf16x2 %0, %0;" : "+r"(*p)); }'
    with hcq.open(f"mock:{arch}") as (gpu,):
        pair = gpu.array(np.uint32([0xC000_4040]))  # -2 and 3
        hcq.Kernel(source, "k")[1, 1](pair)
        assert pair.numpy().tolist() == [0x3E80_4100]  # 0.25 and 8
