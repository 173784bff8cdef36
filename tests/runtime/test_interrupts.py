"""Ctrl-C at each line of a call in turn."""

import functools
import gc
import itertools
import random
import signal
import sys
import threading

import pytest

import hcq

pytestmark = pytest.mark.mock


def is_interrupted(action, files, nth):
    lines = itertools.count(1)

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_name != "guarded" and next(lines) == nth:
            raise KeyboardInterrupt
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.endswith(files) else None)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_an_interrupted_allocation_never_hands_out_memory_twice():
    with hcq.open("mock:gfx1100") as (gpu,):
        kept = []
        for nth in itertools.count(1):
            kept += [gpu.empty(300 + nth) for _ in range(3)][::2]
            if not is_interrupted(lambda: gpu.empty(700), "hcq/runtime/allocator.py", nth):
                break
        ranges = sorted((buffer.address, buffer.address + buffer.nbytes) for buffer in kept)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))
        assert gc.isenabled()
        assert nth > 30


def test_a_command_that_counts_is_run():
    with hcq.open("mock:gfx1100") as (gpu,):
        for nth in range(1, 15):
            done, queue = gpu.signal(), gpu.copy_queue().memory_barrier().submit()
            is_interrupted(lambda: queue.signal(done, 1), "hcq/api/queue.py", nth)  # noqa: B023
            queue.submit()
            gpu.synchronize()
            assert done.value == len(queue) - 1


def test_interrupted_waits_leave_nothing_for_another_threads_close_to_wait_for(arch, request):
    """With real signals, since they also strike within a line."""
    handlers = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGPROF: lambda *_: signal.raise_signal(signal.SIGINT),
    }
    for number, handler in handlers.items():
        request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, handler)))
    gpus, tracebacks, pick = hcq.open(f"mock:{arch}"), [], random.Random(0)
    for _ in range(200):
        try:
            signal.setitimer(signal.ITIMER_PROF, pick.uniform(5e-5, 3e-4), 1)  # again, if a finalizer swallows it
            while True:
                gpus.synchronize()
        except KeyboardInterrupt as interrupt:
            tracebacks.append(interrupt)  # as an interactive shell does
    signal.setitimer(signal.ITIMER_PROF, 0)
    closer = threading.Thread(target=gpus.close, daemon=True)
    closer.start()
    closer.join(30)
    assert not closer.is_alive()


def test_an_interrupted_close_can_be_repeated(arch):
    for nth in range(1, 40, 2):
        gpus = hcq.open(f"mock:{arch}")
        gpus[0].zeros(4)
        is_interrupted(gpus.close, "hcq/runtime/runtime.py", nth)
        gpus.close()
        assert gpus.machine.stats.vram_bytes < 1 << 20


def test_an_interrupted_allocation_loses_no_memory():
    with hcq.open("mock:gfx1100") as (gpu,):
        pool = gpu._agent.vram
        for nth in itertools.count(1):
            kept = [gpu.empty(300 + nth) for _ in range(4)][::2]
            was_interrupted = is_interrupted(lambda: gpu.empty(700), "hcq/runtime/allocator.py", nth)
            del kept
            pool.reclaim(0)
            assert gpu.memory_info().held == 0, nth
            if not was_interrupted:
                break
