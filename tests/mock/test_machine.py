"""The mock machine under hcq's own drivers."""

import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import hcq
from hcq.mock import Machine
from hcq.mock.memory import is_mapped

add = hcq.Kernel("__global__ void add(int *out, int amount) { out[threadIdx.x] += amount; }", "add")
spin = hcq.Kernel("__global__ void spin(volatile int *flag) { while (!*flag); }", "spin")
each_vendor = pytest.mark.parametrize("arch", ["gfx1100", "sm_90"])


def test_a_spec_ignores_case_and_spaces():
    assert Machine(" GFX1100 * 2 , Sm_90 ", schedule=" Lazy").archs == ("gfx1100", "gfx1100", "sm_90")


@pytest.mark.parametrize(
    "spec", ["", "gfx1100,", "gfx1100*0", "gfx1100*-1", "gfx1100*2*2", "gfx9999", "sm_90*99999", 3]
)
def test_a_bad_spec_is_refused(spec):
    with pytest.raises(hcq.UsageError, match=r"gfx1100|at most 64"):
        Machine(spec)


@pytest.mark.parametrize(
    "option",
    [{"seed": 1.5}, {"schedule": "eager"}, {"vram": 0}, {"pinned_limit": -1}, {"p2p": True}, {"nv_driver": "new"}],
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(hcq.UsageError, match=next(iter(option))):
        Machine("gfx1100", **option)


@pytest.mark.parametrize(
    "arch", ["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1201"]
)
def test_every_amd_chip_runs_a_kernel(arch):
    with hcq.open(f"mock:{arch}") as (gpu,):
        out = gpu.array(np.int32([1, 2]))
        add[1, 2](out, 5)
        assert (gpu.arch, out.numpy().tolist()) == (arch, [6, 7])


@each_vendor
def test_stats_count_the_work(arch):
    with hcq.open(Machine(arch)) as gpus:
        stats, out, twin = gpus.machine.stats, gpus[0].zeros(8, np.int32), gpus[0].empty(8, np.int32)
        add[1, 8](out, 1)
        hcq.copy(twin, out)
        gpus.synchronize()
        before = (stats.kernels, stats.doorbells, stats.bytes_copied, stats.ioctls)
        add[1, 8](out, 1)
        hcq.copy(twin, out)
        gpus.machine.run()
        after = (stats.kernels, stats.doorbells, stats.bytes_copied, stats.ioctls)
        assert np.subtract(after, before).tolist() == [1, 2, 32, 0]
    assert stats.vram_bytes == 0


def test_host_memory_that_both_vendors_pin_counts_once():
    with hcq.open("mock:gfx1100,sm_90") as gpus:
        before = gpus.machine.stats.pinned_bytes
        buffer = gpus[0].empty(64 << 20, host=True)
        assert gpus.machine.stats.pinned_bytes - before == buffer.nbytes


@each_vendor
def test_fresh_vram_holds_a_pattern_even_in_gigabytes(arch):
    with hcq.open(f"mock:{arch}") as (gpu,):
        buffer = gpu.empty(12 << 28, np.uint32)
        hcq.fill(buffer[1 << 19 : (1 << 20) + 1], 7)
        assert buffer[(1 << 19) - 1 : (1 << 19) + 1].numpy().tolist() == [0xDEADBEEF, 7]
        assert buffer[1 << 20 : (1 << 20) + 2].numpy().tolist() == [7, 0xDEADBEEF]
        assert buffer[-1:].numpy().tolist() == [0xDEADBEEF]


@each_vendor
def test_limits_and_injected_failures_are_out_of_memory_errors(arch):
    machine = Machine(arch, vram=256 << 20, pinned_limit=256 << 20)
    with hcq.open(machine) as (gpu,):
        for host in (False, True):
            with pytest.raises(hcq.OutOfMemoryError):
                gpu.empty(257 << 20, host=host)
        machine.inject_out_of_memory(after=1, count=100)
        kept = gpu.empty(32 << 20)
        with pytest.raises(hcq.OutOfMemoryError):
            gpu.empty(32 << 20)
        machine.inject_out_of_memory(count=0)
        assert gpu.empty(32 << 20).address != kept.address


@each_vendor
def test_a_paused_machine_holds_its_work(arch):
    with hcq.open(f"mock:{arch}") as gpus:
        done = gpus[0].signal()
        gpus.machine.pause()
        gpus[0].copy_queue().signal(done, 1).submit()
        assert done.value == 0
        with pytest.raises(hcq.WaitTimeoutError, match="paused"):
            done.wait(1)
        gpus.machine.resume()
        assert done.value == 1


@each_vendor
def test_the_thread_schedule_needs_no_wait(arch):
    with hcq.open(Machine(arch, schedule="thread")) as (gpu,):
        out = gpu.zeros(1, np.int32, host=True)
        seen = np.from_dlpack(out)
        add[1, 1](out, 3)
        while seen[0] != 3:
            time.sleep(0.001)
        assert out.numpy().tolist() == [3]


@each_vendor
def test_a_deadlock_names_who_waits_for_what(arch):
    with hcq.open(Machine(arch, seed=5)) as (gpu,):
        first, second = gpu.signal(), gpu.signal()
        gpu.compute_queue().wait(first, 3).signal(second, 4).submit()
        gpu.copy_queue().wait(second, 4).signal(first, 3).submit()
        with pytest.raises(hcq.WaitTimeoutError, match=r"(?s)(?=.*>= 3, but it is 0)(?=.*>= 4, but it is 0).*seed 5"):
            gpu.synchronize()
        first.value = 3


@each_vendor
def test_a_wait_that_another_thread_can_end_is_no_deadlock(arch):
    with hcq.open(f"mock:{arch}") as (gpu,):
        gate, done = gpu.signal(), gpu.signal()
        gpu.compute_queue().wait(gate, 1).signal(done, 1).submit()
        opener = threading.Timer(0.02, setattr, (gate, "value", 1))
        opener.start()
        done.wait(1)
        opener.join()
        assert gate.value == 1


@each_vendor
def test_an_endless_kernel_times_out_and_can_still_end(arch):
    with hcq.open(f"mock:{arch}") as (gpu,):
        flag = gpu.zeros(1, np.int32, host=True)
        cell = np.from_dlpack(flag)
        spin[1, 1](flag)
        with pytest.raises(hcq.WaitTimeoutError):
            gpu.synchronize(timeout=0.05)
        cell[0] = 1


@each_vendor
def test_ctrl_c_never_tears_an_engine(arch):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with hcq.open(f"mock:{arch}") as gpus:
        out, interrupts = gpus[0].zeros(1, np.int32), 0
        for _ in range(10):
            for _ in range(50):
                add[1, 1](out, 1)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005)
                gpus.machine.run()
                time.sleep(10)
            except KeyboardInterrupt:
                interrupts += 1
        signal.signal(signal.SIGALRM, previous)
        assert (out.numpy().tolist(), interrupts) == ([500], 10)


@each_vendor
@pytest.mark.parametrize(
    ("inject", "error"), [("inject_fault", hcq.DeviceFaultError), ("inject_hang", hcq.WaitTimeoutError)]
)
def test_an_injected_failure_strikes_the_chosen_kernel(arch, inject, error):
    gpus = hcq.open(f"mock:{arch}")
    out = gpus[0].zeros(1, np.int32, host=True)
    seen = np.from_dlpack(out)
    getattr(gpus.machine, inject)(kernel=3)
    for _ in range(5):
        add[1, 1](out, 1)
    with pytest.raises(error):
        gpus.synchronize()
    assert seen[0] == 2
    gpus.close()


@each_vendor
def test_a_queue_that_never_runs_fails_the_open(arch):
    machine = Machine(arch)
    machine.inject_dead_queues()
    with pytest.raises(hcq.DriverError, match="never runs"):
        hcq.open(machine)


@pytest.mark.parametrize(("arch", "node"), [("gfx1100", "/dev/kfd"), ("sm_90", "/dev/nvidiactl")])
def test_missing_and_forbidden_nodes_have_their_own_messages(arch, node):
    messages = []
    for deny in (Machine.remove_node, Machine.forbid_node):
        machine = Machine(arch)
        deny(machine, node)
        with pytest.raises(hcq.DriverError, match=node) as caught:
            hcq.open(machine)
        messages.append(str(caught.value))
    assert messages[0] != messages[1]


@each_vendor
@pytest.mark.parametrize("options", [{"p2p": "on"}, {"p2p": "off"}, {"p2p": "broken"}, {"small_bar": True}])
def test_a_copy_between_gpus_takes_two_hops_without_a_working_link(arch, options):
    with hcq.open(Machine(f"{arch}*2", **options)) as gpus:
        src, dest = gpus[0].array(np.arange(100, dtype=np.uint8)), gpus[1].zeros(100)
        gpus.synchronize()
        before = gpus.machine.stats.bytes_copied
        hcq.copy(dest, src)
        gpus.synchronize()
        if "p2p" in options:
            assert gpus.machine.stats.bytes_copied - before == (100 if options["p2p"] == "on" else 200)
        assert dest.numpy().tolist() == list(range(100))


@pytest.mark.parametrize("schedule", ["lazy", "thread"])
def test_a_dropped_machine_frees_its_memory(schedule):
    machine = Machine("gfx1100", schedule=schedule)
    vram = machine.system.allocate_vram(machine.system.gpus[0], 1 << 30)
    host, gone = vram.host, weakref.ref(vram)
    machine.system.spaces.add(space := machine.system.gpus[0].address_space())
    space.map(1 << 30, 1 << 30, vram)
    del machine, vram, space
    deadline = time.monotonic() + 10  # a background scheduler holds the machine during each of its turns
    while gone() and time.monotonic() < deadline:
        gc.collect()
    assert gone() is None
    assert not is_mapped(host, 1 << 30)


def test_a_forked_child_cannot_use_its_parents_machine_but_can_make_its_own():
    machine = Machine("gfx1100")
    with hcq.open(machine) as (gpu,):
        out = gpu.array(np.int32([1]))
        add[1, 1](out, 1)
        if not (child := os.fork()):
            status = 1
            try:
                with pytest.raises(hcq.UsageError, match="fork"):
                    machine.run()
                with hcq.open("mock:gfx1100") as (own,):
                    status = int(own.array(np.uint8([40])).numpy()[0])
            finally:
                os._exit(status)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 40
        assert out.numpy().tolist() == [2]
