"""Ctrl-C at each line of a call in turn."""

import gc
import itertools
import sys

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
            if not is_interrupted(lambda: gpu.empty(700), "hcq/memory.py", nth):
                break
        ranges = sorted((buffer.address, buffer.address + buffer.nbytes) for buffer in kept)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))
        assert gc.isenabled()
        assert nth > 30


def test_a_command_that_counts_is_run():
    with hcq.open("mock:gfx1100") as (gpu,):
        for nth in range(1, 15):
            signal, queue = gpu.signal(), gpu.copy_queue().memory_barrier().submit()
            is_interrupted(lambda: queue.signal(signal, 1), "hcq/queue.py", nth)  # noqa: B023
            queue.submit()
            gpu.synchronize()
            assert signal.value == len(queue) - 1


def test_an_interrupted_close_can_be_repeated(arch):
    for nth in range(1, 40, 2):
        gpus = hcq.open(f"mock:{arch}")
        gpus[0].zeros(4)
        is_interrupted(gpus.close, "hcq/runtime.py", nth)
        gpus.close()
        assert gpus.machine.stats.vram_bytes < 1 << 20
