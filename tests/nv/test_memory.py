"""Memory on hosts with large pages, on GPUs without VRAM, and under Ctrl-C."""

import errno
import itertools
import mmap

import numpy as np
import pytest

import hcq
from hcq.hal.system import MAP_FIXED, PRIVATE_MEMORY, READ_WRITE
from hcq.mock import Machine
from hcq.nv import driver
from tests.runtime.test_interrupts import is_interrupted

MIB = 1 << 20
LARGE_PAGE = 64 << 10
DRIVER_FILES = tuple(f"hcq/nv/{name}.py" for name in ("client", "device", "driver", "gpu", "memory"))


def holdings(machine):
    return machine.stats.open_files, machine.stats.vram_bytes, machine.stats.pinned_bytes


@pytest.mark.parametrize("setting", ["", "ring=vram", "pages=small"])
@pytest.mark.parametrize("spec", ["sm_80", "sm_90*2", "sm_121"])
def test_a_host_with_large_pages_runs_launches_copies_and_graphs(monkeypatch, kernels, spec, setting):
    @hcq.jit
    def step(values, result):
        kernels.add[1, 8](values, 2, 8)
        hcq.copy(result, values)

    monkeypatch.setenv("HCQ_NV", setting)
    machine = Machine(spec, page_size=LARGE_PAGE)
    with hcq.open(machine) as gpus:
        values, result = gpus[0].zeros(8, np.int32), gpus[-1].empty(8, np.int32)
        step(values, result)
        step(values, result)
        assert result.numpy().tolist() == [4] * 8
    assert holdings(machine) == (0, 0, 0)


def test_borrowed_arrays_share_the_large_pages_at_their_ends(tiny_rings, kernels):
    whole = np.zeros(100_000, np.int32)
    cuts = [0, 7, 1500, 3000, 60_000, len(whole)]
    with hcq.open(Machine("sm_90", page_size=LARGE_PAGE)) as (gpu,):
        buffers = [gpu.from_dlpack(whole[start:stop]) for start, stop in itertools.pairwise(cuts)]
        for amount in range(1, len(cuts)):
            buffer = buffers.pop(0)
            kernels.add[-(-buffer.size // 256), 256](buffer, amount, buffer.size)
            buffer.free()
            gpu.synchronize()
    assert np.array_equal(whole, np.repeat([1, 2, 3, 4, 5], np.diff(cuts)))


def test_the_mock_refuses_parts_of_large_pages():
    system = Machine("sm_90", page_size=LARGE_PAGE).system
    address = system.map_memory(2 * LARGE_PAGE)
    with pytest.raises(OSError, match=f"Errno {errno.EINVAL}"):
        system.mmap(address + 4096, 4096, READ_WRITE, PRIVATE_MEMORY | MAP_FIXED)
    connection = driver.connect(system, driver.survey(system))
    with pytest.raises(hcq.DriverError, match="NOT_SUPPORTED"):
        connection.register(address + 4096, LARGE_PAGE)
    connection.close()
    system.munmap(address, 2 * LARGE_PAGE)


@pytest.mark.parametrize("size", [0, 1024, 5000, "64K"])
def test_a_page_size_that_no_host_has_is_refused(size):
    with pytest.raises(hcq.UsageError, match="page_size"):
        Machine("sm_90", page_size=size)


@pytest.mark.parametrize("arch", ["sm_86", "sm_121"])
def test_free_memory_counts_what_every_client_holds(arch):
    machine = Machine(arch, vram=256 * MIB)
    with hcq.open(machine) as (gpu,), hcq.open(machine) as (other,):
        free, total = gpu._agent.gpu.memory_info()
        assert (free, total) == (256 * MIB - machine.stats.vram_bytes, 256 * MIB)
        held = gpu.empty(10 * MIB), other.empty(20 * MIB)
        assert gpu._agent.gpu.memory_info() == (free - sum(buffer.nbytes for buffer in held), total)


def test_what_a_gpu_without_vram_caches_is_kept_from_its_peers():
    with hcq.open("mock:sm_121,sm_120") as (integrated, discrete):
        assert not discrete.can_reach(integrated)
        hcq.copy(result := discrete.empty(3), integrated.array(np.uint8([1, 2, 3])))
        assert result.numpy().tolist() == [1, 2, 3]


def test_registering_mapped_memory_again_leaves_it_mapped():
    with hcq.open("mock:sm_90") as (gpu,):
        for host in (False, True):
            buffer = gpu.zeros(2 * MIB, host=host)
            with pytest.raises(hcq.DriverError, match="already"):
                gpu._runtime.pinning.register(buffer.address, mmap.PAGESIZE)
            hcq.fill(buffer, 7)
            assert (buffer.numpy() == 7).all()


@pytest.fixture(params=["sm_90", "sm_121"])
def connection(request):
    """A machine and its open driver, which must give everything back when it closes."""
    machine = Machine(request.param)
    opened = driver.connect(machine.system, driver.survey(machine.system))
    yield machine, opened
    opened.close()
    assert holdings(machine) == (0, 0, 0)


def test_an_allocation_interrupted_at_any_line_is_taken_back(connection):
    machine, opened = connection
    before = holdings(machine)
    for nth in itertools.count(1):
        if not is_interrupted(lambda: opened.gpus[0].allocate(2 * MIB), DRIVER_FILES, nth):
            break
        assert holdings(machine) == before, nth
    assert nth > 50


def test_a_free_interrupted_at_any_line_is_finished_by_close(connection):
    _, opened = connection
    gpu = opened.gpus[0]
    for nth in itertools.count(1):
        address = gpu.allocate(2 * MIB)
        if not is_interrupted(lambda: gpu.free(address), DRIVER_FILES, nth):  # noqa: B023
            break
    assert nth > 30


@pytest.mark.parametrize("step", ["register", "unregister"])
def test_pages_can_be_registered_again_after_an_interrupt_at_any_line(connection, step):
    machine, opened = connection
    before, address = holdings(machine), machine.system.map_memory(MIB)

    def register():
        opened.register(address, MIB)

    def unregister():
        opened.unregister(address)

    for nth in itertools.count(1):
        if step == "unregister":
            register()
        interrupted = is_interrupted(register if step == "register" else unregister, DRIVER_FILES, nth)
        register()
        unregister()
        assert holdings(machine) == before, nth
        if not interrupted:
            break
    machine.system.munmap(address, MIB)
    assert nth > 30
