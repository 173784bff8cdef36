"""Races and stale caches between real kernels, and what happens when the driver leaves something out."""

import re

import numpy as np
import pytest

import hcq
from hcq.amd import pm4
from hcq.encoding.image import packet_template
from hcq.mock import RaceError, RuleError

pytestmark = pytest.mark.mock

SOURCE = """
__global__ void stripe(int *out, int phase) { out[2 * threadIdx.x + phase] = phase + 1; }
__global__ void count(int *total) { atomicAdd(total, 1); }
__global__ void next(int *out, const int *in) { out[threadIdx.x] = in[threadIdx.x] + 1; }
"""
stripe, count, following = (hcq.Kernel(SOURCE, name) for name in ("stripe", "count", "next"))


def on_both(gpus, kernel, first, second, threads):
    for gpu in gpus:
        kernel.load(gpu)
        gpu.synchronize()
    for gpu, arguments in zip(gpus, (first, second), strict=False):
        gpu.compute_queue().exec(kernel, arguments, 1, threads).submit()


def test_interleaved_bytes_are_no_race(gpus):
    out = gpus[0].zeros(512, np.int32, host=True)
    on_both(gpus, stripe, (out, 0), (out, 1), 256)
    assert out.numpy().tolist() == [1, 2] * 256


def test_atomics_are_no_race(gpus):
    total = gpus[0].zeros(1, np.int32, host=True)
    on_both(gpus, count, (total,), (total,), 100)
    assert total.numpy().tolist() == [200]


def test_one_shared_word_is_a_race_that_names_both_kernels_and_the_bytes(gpus):
    out = gpus[0].zeros(1024, np.int32, host=True)
    on_both(gpus, stripe, (out, 0), (out[510:], 0), 256)
    with pytest.raises(RaceError, match=rf"(?=.*GPU 0)(?=.*GPU 1).* 4 bytes from {out.address + 4 * 510:#x} .*seed"):
        gpus.synchronize()


def test_a_dropped_wait_is_a_race(gpu):
    first, second, third = (gpu.zeros(32, np.int32) for _ in range(3))
    ready = gpu.signal()
    following.load(gpu)
    gpu.synchronize()
    producer = gpu.compute_queue().exec(following, (second, first), 1, 32).signal(ready, 1)
    producer.submit()
    gpu.copy_queue().wait(ready, 1).copy(third, second).submit()
    assert third.numpy().tolist() == [1] * 32
    producer.submit()
    gpu.copy_queue().copy(third, second).submit()
    with pytest.raises(RaceError, match="a signal and a wait"):
        gpu.synchronize()


def two_steps(gpu):
    first, second, third = (gpu.zeros(32, np.int32) for _ in range(3))
    gpu.compute_queue().exec(following, (second, first), 1, 32).exec(following, (third, second), 1, 32).submit()
    return third.numpy().tolist()


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100", "mock:gfx1200"])
@pytest.mark.parametrize(
    ("name", "weakened", "error", "message"),
    [
        ("BARRIER", pm4.BARRIER.removeprefix(pm4.DRAIN), RaceError, "a barrier"),
        ("BARRIER", pm4.DRAIN, RuleError, "missing cache maintenance"),
        ("ACQUIRE_WITH_CODE", pm4.ACQUIRE, RuleError, "missing cache maintenance"),
        ("_SIGNAL", packet_template(pm4._RELEASE, "addr", "data"), RuleError, "missing cache maintenance"),
    ],
    ids=["barrier", "data invalidation", "code invalidation", "write-back"],
)
def test_what_the_amd_driver_emits_is_needed(hcq_spec, hcq_devices, monkeypatch, name, weakened, error, message):
    assert two_steps(hcq_devices[0]) == [2] * 32
    monkeypatch.setattr(pm4, name, weakened)
    gpus = hcq.open(hcq_spec)
    with pytest.raises(error, match=message):
        two_steps(gpus[0])
    gpus.close()


def test_a_kernel_faults_on_memory_that_only_another_gpu_has_mapped(gpus):
    by_address = hcq.Kernel("__global__ void poke(long address) { *(int *)address = 1; }", "poke")
    theirs = gpus[1].zeros(4 << 20)
    by_address.on(gpus[1])[1, 1](theirs.address)
    assert theirs[:1].numpy().tolist() == [1]
    by_address.on(gpus[0])[1, 1](theirs.address)
    with pytest.raises(hcq.DeviceFaultError):
        gpus.synchronize()
    gpus.close()


def test_the_whole_reason_for_a_fault_is_logged(gpu, caplog):
    stray = hcq.Kernel("__global__ void stray(int *out) { out[threadIdx.x == 3 ? 1L << 33 : 0] = 1; }", "stray")
    stray[1, 8](gpu.empty(1, np.int32))
    with pytest.raises(hcq.DeviceFaultError):
        gpu.synchronize()
    (record,) = [record for record in caplog.records if record.name == "hcq.mock"]
    assert re.search(r"kernel stray .*write of global address .* unmapped.* thread 3 of block", record.getMessage())
