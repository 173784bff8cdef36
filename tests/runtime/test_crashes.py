"""What could crash the interpreter. Each program runs in a process of its own."""

import subprocess
import sys
import textwrap


def run_alone(program):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, timeout=80
    )
    assert result.returncode == 0, result.stderr


def test_memory_outlasts_a_free_while_the_host_reads_it():
    run_alone("""
        import numpy as np, hcq
        from hcq.api import staging

        def free_at_the_worst_moment(view, host_bytes=staging.host_bytes):
            content = host_bytes(view)
            buffer.free()
            gpu.empty(1, host=True)  # gives the memory back, since it is more than the cache holds
            return content

        with hcq.open("mock:sm_90") as (gpu,):
            buffer = gpu.empty(300 << 20, host=True)
            buffer[-1:].write([7])
            staging.host_bytes = free_at_the_worst_moment
            assert buffer[-4096:].numpy()[-1] == 7
        """)


def test_a_forked_child_gets_its_own_copy_of_exported_arrays():
    run_alone("""
        import os, numpy as np, hcq

        with hcq.open("mock:gfx1100") as (gpu,):
            buffers = [gpu.array(np.arange(length), host=True) for length in (3, 5, 100_000)]
            arrays = [np.from_dlpack(buffer[1:]) for buffer in buffers]
            if not (child := os.fork()):
                is_right = all(array.tolist() == list(range(1, len(array) + 1)) for array in arrays)
                arrays[0][:] = 0
                os._exit(0 if is_right else 1)
            assert os.waitpid(child, 0)[1] == 0
            assert buffers[0].numpy().tolist() == [0, 1, 2]
        """)


def test_a_signal_handler_reads_a_buffer_or_is_refused_at_every_line_of_an_upload():
    run_alone("""
        import itertools, signal, sys, numpy as np, hcq

        outcomes = set()

        def checkpoint(*_):
            try:
                outcomes.add(weights.numpy().tolist() == list(range(300)))
            except hcq.UsageError as error:
                outcomes.add("refused" if "signal handler" in str(error) else error)

        def trace(frame, event, _):
            if event == "line" and next(lines) == nth:
                signal.raise_signal(signal.SIGUSR1)
            return trace

        with hcq.open("mock:sm_90") as (gpu,):
            weights = gpu.array(np.arange(300))
            signal.signal(signal.SIGUSR1, checkpoint)
            for nth in range(0, 400, 2):
                lines = itertools.count()
                sys.settrace(lambda frame, *_: trace if "/runtime/" in frame.f_code.co_filename else None)
                buffer = gpu.array(np.arange(nth))
                sys.settrace(None)
                assert buffer.numpy().tolist() == list(range(nth))
        assert outcomes == {True, "refused"}, outcomes
        """)
