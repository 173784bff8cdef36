import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import hcq
from hcq.api.open import survey
from hcq.mock import Machine

pytestmark = pytest.mark.mock


@pytest.mark.parametrize("spec", ["mock:sm_90,gfx1100*2", " MOCK : SM_90 , GFX1100 * 2 "])
def test_devices_come_in_the_order_of_the_spec(spec, monkeypatch):
    monkeypatch.setenv("HCQ_DEVICES", spec)
    for given in (spec, None):
        with hcq.open(given) as gpus:
            assert [(gpu.vendor, gpu.arch) for gpu in gpus] == [("nv", "sm_90"), ("amd", "gfx1100"), ("amd", "gfx1100")]


@pytest.mark.parametrize("spec", ["", "cuda", "nv:", "nv:-1", "amd:x", "mock", "mock:", "mock:gfx1100*0", 0, ["nv"]])
def test_a_spec_that_cannot_be_read_is_refused(spec):
    with pytest.raises(hcq.UsageError):
        hcq.open(spec)


def test_without_a_gpu_the_error_has_the_causes_and_nothing_falls_back(monkeypatch):
    machine = Machine("gfx1100,sm_90")
    machine.remove_node("/dev/kfd"), machine.forbid_node("/dev/nvidiactl")
    monkeypatch.delenv("HCQ_DEVICES", raising=False)
    monkeypatch.setattr("hcq.api.open.linux", lambda: machine.system)
    with pytest.raises(hcq.DriverError, match=r"(?s)/dev/kfd.*/dev/nvidiactl"):
        hcq.open()


def test_real_gpus_are_chosen_by_vendor_and_index(monkeypatch):
    machine = Machine("sm_80,sm_70,sm_90,gfx1103,gfx1100")
    monkeypatch.delenv("HCQ_DEVICES", raising=False)
    monkeypatch.setattr("hcq.api.open.linux", lambda: machine.system)
    by_index = {each.index: each.arch for each in survey(machine.system, ["nv"])[0]}
    good = [index for index, arch in by_index.items() if arch != "sm_70"][::-1]
    with hcq.open(f"NV: {good[0]}, {good[1]}") as gpus:
        assert [gpu.arch for gpu in gpus] == [by_index[index] for index in good]
    with hcq.open() as gpus:
        assert (len(gpus), gpus[0].arch, gpus[-1].arch) == (4, "gfx1100", "gfx1103")
    for spec in ("nv:3", f"nv:{3 - sum(good)}"):
        with pytest.raises(hcq.DriverError):
            hcq.open(spec)


def test_a_queue_that_never_runs_fails_the_opening(arch):
    machine = Machine(arch)
    machine.inject_dead_queues()
    with pytest.raises(hcq.DriverError, match=r"does not run|never"):
        hcq.open(machine)


def test_objects_of_two_openings_do_not_mix(arch, kernels):
    with hcq.open(f"mock:{arch}") as (one,), hcq.open(f"mock:{arch}") as (other,):
        y, x = one.zeros(4, np.float32), other.zeros(4, np.float32)
        kernels.saxpy[1, 4](y, y, 1, 4)
        for mistake in (
            lambda: hcq.copy(y, x),
            lambda: kernels.saxpy[1, 4](y, x, 1, 4),
            lambda: one.copy_queue().wait(other.signal(), 1),
            lambda: one.copy_queue().copy(y, y).update_copy(0, src=x),
        ):
            with pytest.raises(hcq.UsageError, match=r"another hcq.open"):
                mistake()


def test_everything_refuses_use_after_close(arch, kernels):
    with hcq.open(f"mock:{arch}") as gpus:
        y, signal = gpus[0].zeros(4, np.int32), gpus[0].signal()
        queue, graph = gpus[0].copy_queue().copy(y, y).submit(), hcq.capture(lambda y: hcq.fill(y, 1), y)
        kernels.add[1, 4](y, 1, 4)
    gpus.close(), y.free()
    uses = [y.numpy, queue.submit, gpus.synchronize, gpus[0].signal, lambda: signal.value, lambda: signal.wait(0)]
    for use in (*uses, lambda: kernels.add[1, 4](y, 1, 4), lambda: graph(y), lambda: queue.update_copy(0, nbytes=1)):
        with pytest.raises(hcq.UsageError, match="closed"):
            use()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_inherited_devices_but_can_open_its_own(arch, kernels):
    with hcq.open(f"mock:{arch}") as (gpu,):
        y = gpu.zeros(4, np.int32)
        kernels.add[1, 4](y, 1, 4)
        if not (child := os.fork()):
            code = 1
            try:
                with pytest.raises(hcq.UsageError, match="fork"):
                    kernels.add[1, 4](y, 1, 4)
                gpu._devices.close()
                with hcq.open(f"mock:{arch}") as (own,):
                    kernels.add[1, 4](z := own.zeros(4, np.int32), 5, 4)
                    code = 0 if z.numpy().tolist() == [5] * 4 else 2
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        assert y.numpy().tolist() == [1] * 4


@pytest.mark.slow
def test_a_hundred_openings_hold_no_more_than_the_first(arch, kernels):
    machine, levels = Machine(arch), []
    for _ in range(100):
        with hcq.open(machine) as (gpu,):
            kernels.add[1, 4](gpu.zeros(4, np.int32), 1, 4)
        levels.append((machine.stats.open_files, machine.stats.pinned_bytes, machine.stats.vram_bytes))
    assert levels == levels[:1] * 100


def test_devices_that_were_dropped_are_released_at_the_next_opening(arch):
    machine = Machine(arch)
    hcq.open(machine)[0].zeros(8 << 20)
    gc.collect()
    with hcq.open(machine):
        assert machine.stats.vram_bytes < 8 << 20


def test_an_opening_that_runs_out_of_memory_leaks_nothing(arch):
    machine = Machine(f"{arch}*2")
    hcq.open(machine).close()
    clean, steps = (machine.stats.open_files, machine.stats.pinned_bytes, machine.stats.vram_bytes), 0
    while True:
        machine.inject_out_of_memory(after=steps, count=1000)
        try:
            hcq.open(machine).close()
            break
        except hcq.OutOfMemoryError:
            assert (machine.stats.open_files, machine.stats.pinned_bytes, machine.stats.vram_bytes) == clean
        steps += 1
    assert steps > 10


def test_importing_loads_no_driver_compiler_or_mock():
    program = "import sys, hcq; print(*sys.modules); hcq.mock.Machine"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "hcq.api.device" in loaded
    assert not {"hcq.amd", "hcq.nv", "hcq.mock", "cffi", "elftools", "msgpack"} & set(loaded)
    assert not {"hcq.graph", "hcq.collectives", "hcq.compiler.source", "shutil"} & set(loaded)
