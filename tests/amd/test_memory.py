import itertools
import os
import random
import signal
import sys
from contextlib import closing, suppress

import pytest

import hcq
from hcq.amd import driver
from hcq.mock import Machine
from hcq.mock.memory import is_mapped

MIB = 1 << 20
DRIVER_FOLDER = os.path.dirname(driver.__file__)


def connect(machine):
    return closing(driver.connect(machine.system, driver.survey(machine.system)))


def levels(machine):
    return machine.stats.pinned_bytes, machine.stats.vram_bytes


def is_interrupted(action, nth):
    """Ctrl-C before the `nth` line that the driver runs."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if event == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(DRIVER_FOLDER) else None)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= nth, "the interrupt was swallowed"
    return False


def test_free_memory_is_what_can_be_allocated_and_counts_other_opens():
    machine = Machine("gfx1100*2", vram=101 * MIB)
    with connect(machine) as one, connect(machine) as other:
        gpu = one.gpus[0]
        assert gpu.memory_info() == (100 * MIB, 101 * MIB)
        held = other.gpus[0].allocate(30 * MIB)
        assert [each.memory_info()[0] for each in one.gpus] == [70 * MIB, 100 * MIB]
        with pytest.raises(hcq.OutOfMemoryError):
            gpu.allocate(72 * MIB)
        gpu.allocate(70 * MIB)
        assert gpu.memory_info()[0] == 0
        other.gpus[0].free(held)
        assert gpu.memory_info()[0] == 30 * MIB


def allocate_share_and_free(connection, pages):
    owner, peer = connection.gpus
    address = owner.allocate(2 * MIB)
    assert peer.map_peer(owner, address)
    owner.free(address)


def register_and_unregister(connection, pages):
    connection.register(pages, 2 * MIB)
    connection.unregister(pages)


def swap_in_gtt_and_unregister(connection, pages):
    connection.register_own(pages, 2 * MIB)
    connection.unregister(pages)


@pytest.mark.parametrize("steps", [allocate_share_and_free, register_and_unregister, swap_in_gtt_and_unregister])
def test_ctrl_c_at_any_line_stays_ctrl_c_and_leaks_nothing(steps, monkeypatch):
    machine = Machine("gfx1100*2")
    system, reserved = machine.system, []
    pages = system.map_memory(2 * MIB)
    with connect(machine):
        pass
    before, reserve = levels(machine), system.reserve
    monkeypatch.setattr(system, "reserve", lambda *sizes: reserved.append(reserve(*sizes)) or reserved[-1])
    for nth in itertools.count(1):
        with connect(machine) as connection:
            interrupted = is_interrupted(lambda: steps(connection, pages), nth)
            steps(connection, pages)
        assert levels(machine) == before, nth
        assert not any(is_mapped(address, 1) for address in reserved), nth
        reserved.clear()
        if not interrupted:
            break
    assert nth > 50
    system.munmap(pages, 2 * MIB)


def test_real_signals_in_allocations_stay_ctrl_c_and_leak_nothing(request):
    """They also strike within a line, and just as an ioctl returns."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    machine, pick = Machine("gfx1100"), random.Random(0)
    ioctl = machine.system.ioctl

    def interrupted_ioctl(*arguments):
        ioctl(*arguments)
        if pick.random() < 0.3:
            signal.raise_signal(signal.SIGINT)

    with connect(machine) as connection:
        (gpu,) = connection.gpus
        machine.system.ioctl = interrupted_ioctl
        for _ in range(300):
            with suppress(KeyboardInterrupt):
                gpu.free(gpu.allocate(2 * MIB))
        machine.system.ioctl = ioctl
    assert machine.stats.vram_bytes == 0
