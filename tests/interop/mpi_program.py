"""Runs in each process that test_mpi.py starts."""

import numpy as np
import pytest
from mpi4py import MPI

import hcq
from hcq.interop import mpi
from tests.collectives.reference import (
    FLOATS,
    INTEGERS,
    UFUNCS,
    accumulator,
    assert_all_hold,
    mock,
    reduced,
    samples,
    upload,
)

world = MPI.COMM_WORLD
is_first = world.rank == 0
own = slice(2 * world.rank, 2 * world.rank + 2)


def expected(data, op):
    """Each process's GPUs first, then the processes, and one rounding to 16 bits."""
    wide, inner = data.astype(accumulator(data.dtype)), op.replace("mean", "sum")
    total = reduced([reduced(wide[:2], inner), reduced(wide[2:], inner)], inner)
    with np.errstate(over="ignore"):
        return (total / 4 if op == "mean" else total).astype(data.dtype)


def results_are_exact(gpus):
    for dtype in FLOATS + INTEGERS:
        data = samples(4, 101, dtype)
        if dtype in FLOATS:
            data[:, 0], data[1, 1], data[:, 2] = 60000, -np.nan, [np.inf, 1, 1, -np.inf]
        for op in [op for op in UFUNCS if op != "mean" or dtype in FLOATS]:
            buffers = upload(gpus, data[own])
            mpi.allreduce(buffers, world, op)
            assert_all_hold(buffers, expected(data, op))


def any_count_will_do(gpus):
    mpi._CHUNK_ELEMENTS = 140_000
    for count in (0, 1, 150_001):
        data = samples(4, count, np.float16)
        buffers = upload(gpus, data[own])
        mpi.allreduce(buffers, world)
        assert_all_hold(buffers, expected(data, "sum"))


def processes_may_have_different_numbers_of_gpus(gpus):
    buffers = [gpu.array(np.full((2, 3), 3.0 if is_first else 6.0)) for gpu in gpus[: world.rank + 1]]
    mpi.allreduce(buffers, world, "mean")
    assert_all_hold(buffers, np.full((2, 3), 5.0))


def every_process_hears_of_a_disagreement(gpus):
    for count, dtype, op, message in [
        (5, np.float32, "sum", "rank 1 for the sum of 5 elements"),
        (4, np.int32, "sum", "rank 1 for the sum of 4 elements of int32"),
        (4, np.float32, "max", "rank 1 for the max"),
        (4, np.float32, "median", "'median' is no op"),
    ]:
        data = np.ones((2, 4), np.float32) if is_first else np.ones((2, count), dtype)
        buffers = upload(gpus, data)
        with pytest.raises(hcq.UsageError, match=message):
            mpi.allreduce(buffers, world, "sum" if is_first else op)
        assert_all_hold(buffers, data[0])
    call = lambda xs: mpi.allreduce(xs, world)  # noqa: E731
    with pytest.raises(hcq.UsageError, match="during a capture"):
        (hcq.jit(call) if is_first else call)(buffers)
    with pytest.raises(hcq.UsageError, match="intracommunicator"):
        mpi.allreduce(buffers, "sum")


def every_process_hears_of_a_fault():
    with pytest.raises(hcq.Error if is_first else hcq.DeviceFaultError, match="MPI rank 1" if is_first else None):  # noqa: SIM117
        with mock("gfx1100*2") as gpus:
            if not is_first:
                gpus.machine.inject_fault()
            mpi.allreduce(upload(gpus, samples(2, 8)), world)


with mock("gfx1100,sm_90" if is_first else "sm_90*2", seed=world.rank) as devices:
    every_process_hears_of_a_disagreement(devices)
    results_are_exact(devices)
    any_count_will_do(devices)
    processes_may_have_different_numbers_of_gpus(devices)
every_process_hears_of_a_fault()
finished = world.allgather(world.rank)
if is_first:
    print(f"finished: {finished}")
