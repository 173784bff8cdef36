"""`hcq demo`: capture a multi-GPU step, replay it with changing inputs, and check every result against numpy."""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import hcq
from hcq.cli import options

COUNT = 4096
ROUNDS = 6
CALLS = 8  # in a round, back to back


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)


def saxpy_kernel() -> hcq.Kernel:
    return hcq.Kernel(Path(__file__).with_name("demo.cu").read_text("utf-8"), "saxpy")


def run(arguments: argparse.Namespace) -> int:
    saxpy = saxpy_kernel()

    def step(ys: Sequence[hcq.Buffer], xs: Sequence[hcq.Buffer], a: float, n: int) -> None:
        for rank, (y, x) in enumerate(zip(ys, xs, strict=True)):
            hcq.copy(y, xs[rank - 1])
            saxpy[(n + 255) // 256, 256](y, x, a, n)
        hcq.allreduce(ys)

    random = np.random.default_rng(0)
    with options.spec_or_mock(arguments.devices, "mock:gfx1100*2,sm_90*2") as spec, hcq.open(spec) as gpus:
        print(f"Running on {options.describe(gpus)}")
        inputs, outputs = ([[gpu.empty(COUNT, np.float32) for gpu in gpus] for _ in range(CALLS)] for _ in range(2))
        graph = hcq.capture(step, outputs[0], inputs[0], 1.0, COUNT)
        print(f"Captured a copy and a kernel for each GPU, and an allreduce: {len(graph)} nodes")
        times = []
        for _ in range(ROUNDS):
            # Small whole numbers, so that float32 is exact and any difference is a fault.
            data = random.integers(-99, 100, (CALLS, len(gpus), COUNT)).astype(np.float32)
            scalars = [(float(random.integers(-9, 10)), int(random.integers(COUNT + 1))) for _ in range(CALLS)]
            for xs, arrays in zip(inputs, data, strict=True):
                for x, array in zip(xs, arrays, strict=True):
                    x.write(array)
            calls = [(ys, xs, a, n) for ys, xs, (a, n) in zip(outputs, inputs, scalars, strict=True)]
            started = time.perf_counter()
            for call in calls:
                graph(*call)
            times.append((time.perf_counter() - started) / CALLS)
            for (ys, _, a, n), arrays in zip(calls, data, strict=True):
                expected = arrays.sum(axis=0)
                expected[:n] *= 1 + a
                for y in ys:
                    if wrong := np.count_nonzero(y.numpy() != expected):
                        print(f"MISMATCH on {y.device!r}: {wrong} of {COUNT} values differ from numpy's (a={a}, n={n})")
                        return 1
        print(f"Replayed {ROUNDS * CALLS} times with other buffers, scalars and grids: every result matches numpy")
        print(f"Host time of a replay: {statistics.median(times) * 1e6:.1f} us (median; the GPUs' work excluded)")
    return 0
