"""`hcq bench allreduce`: a table by size and algorithm, in the manner of nccl-tests."""

import argparse
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

import hcq
from hcq.api.nodes import uses
from hcq.cli import options
from hcq.collectives.algorithms import ALLREDUCE
from hcq.collectives.reduction import DTYPES
from hcq.graph.passes.plan import Plan

_MOCK = "mock:gfx1100*4"
_SIZE = re.compile(r"(\d+(?:\.\d+)?|\d{1,3}(?:[,_]\d{3})+)\s*(?:([kmg])i?)?b?", re.IGNORECASE)
_MOST_BYTES = 1 << 36
_MOST_ITERATIONS = 1_000_000
_PERIOD = 13  # of the test data: no power of two, and small enough for its sums to be exact in every type

_REAL_LEGEND = """\
# time: of one out-of-place sum, in a run of them. algbw: size / time. busbw: algbw * 2(N-1)/N."""
_MOCK_LEGEND = """\
# Mock GPUs have no speed, so this shows no bandwidth. host time: to issue one out-of-place sum.
# moved: the most bytes that one GPU sends or receives. vs ideal: moved / (size * 2(N-1)/N).
# steps: the longest chain of kernels and copies that wait for each other."""


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)
    parser.add_argument("-b", "--min-bytes", type=_size, metavar="SIZE", help="the first size (default: 1K)")
    parser.add_argument("-e", "--max-bytes", type=_size, metavar="SIZE", help="the last (default: 256M; on mocks 4M)")
    parser.add_argument("-f", "--factor", type=int, default=4, help="from one size to the next (default: 4)")
    parser.add_argument("-n", "--iterations", type=int, help="timed calls for each row (default: 20; on mocks 3)")
    parser.add_argument(
        "-d", "--dtype", type=str.lower, choices=[each for each in DTYPES if each != "bfloat16"], default="float32"
    )
    parser.add_argument(
        "-a", "--algorithm", type=str.lower, choices=ALLREDUCE, action="append", help="repeatable (default: all)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if any element of any result is wrong."""
    if arguments.factor < 2:
        raise hcq.UsageError(f"--factor is {arguments.factor}, but must be at least 2")
    if arguments.iterations is not None and not 1 <= arguments.iterations <= _MOST_ITERATIONS:
        raise hcq.UsageError(f"--iterations is {arguments.iterations}, but must be from 1 to {_MOST_ITERATIONS:,}")
    dtype = np.dtype(arguments.dtype)
    with options.spec_or_mock(arguments.devices, _MOCK) as spec, hcq.open(spec) as gpus:
        is_real = gpus.machine is None
        measure = _bandwidth if is_real else _structure
        iterations = arguments.iterations or (20 if is_real else 3)
        counts = list(_counts(arguments, 256 << 20 if is_real else 4 << 20, dtype.itemsize))
        titles = ["time (us)", "algbw (GB/s)", "busbw (GB/s)"]
        if not is_real:
            titles = ["host time (us)", "moved (B)", "vs ideal", "steps"]
        print(f"# allreduce of {dtype} on {options.describe(gpus)}\n{_REAL_LEGEND if is_real else _MOCK_LEGEND}")
        _print_row(["size (B)", "algorithm", *titles, "wrong"], mark="#")
        failed = False
        for count in counts:
            pattern = np.resize(np.arange(_PERIOD, dtype=dtype), count)
            buffers = [gpu.array(pattern + rank) for rank, gpu in enumerate(gpus)]
            expected = pattern * len(gpus) + sum(range(len(gpus)))
            for algorithm in arguments.algorithm or ALLREDUCE:
                out = [gpu.zeros(count, dtype) for gpu in gpus]
                call = partial(hcq.allreduce, buffers, out=out, algorithm=algorithm)
                call()
                gpus.synchronize()
                figures = measure(gpus, call, pattern.nbytes, iterations)
                wrong = sum(np.count_nonzero(each.numpy() != expected) for each in out)
                _print_row([pattern.nbytes, algorithm, *figures, wrong])
                failed |= bool(wrong)
                for buffer in out:
                    buffer.free()
            for buffer in buffers:
                buffer.free()
    return int(failed)


def bytes_moved(plan: Plan) -> int:
    """The most that one GPU sends or receives, by copies and by kernels that use memory other than its own."""
    traffic: Counter[tuple[hcq.Device, str]] = Counter()
    for node in plan.nodes:
        for buffer, writes in set(uses(node)):  # a kernel's spare pointers repeat a buffer
            if buffer.host or buffer.device is not node.device:
                traffic[node.device, "sent" if writes else "received"] += buffer.nbytes
                if not buffer.host:
                    traffic[buffer.device, "received" if writes else "sent"] += buffer.nbytes
    return max(traffic.values(), default=0)


def dependent_steps(plan: Plan) -> int:
    depth_of_ring = [0] * len(plan.rings)
    depths: list[int] = []  # waiting for a node also waits for those before it on its ring
    for after, ring in zip(plan.dependencies, plan.ring_of, strict=True):
        depth = 1 + max((depths[node] for node in after), default=0)
        depth_of_ring[ring] = max(depth_of_ring[ring], depth)
        depths.append(depth_of_ring[ring])
    return max(depths, default=0)


def _bandwidth(gpus: hcq.Devices, call: Callable[[], None], nbytes: int, iterations: int) -> list[str]:
    start = time.perf_counter()
    for _ in range(iterations):
        call()
    gpus.synchronize()
    seconds = (time.perf_counter() - start) / iterations
    return [f"{seconds * 1e6:.1f}", f"{nbytes / seconds / 1e9:.2f}", f"{_ideal(gpus, nbytes) / seconds / 1e9:.2f}"]


def _structure(gpus: hcq.Devices, call: Callable[[], None], nbytes: int, iterations: int) -> list[str]:
    seconds = []
    for _ in range(iterations):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
        gpus.synchronize()
    plan = Plan(hcq.capture(lambda: call())._trace)
    moved = bytes_moved(plan)
    ratio = f"{moved / _ideal(gpus, nbytes):.2f}" if len(gpus) > 1 else "-"
    return [f"{statistics.median(seconds) * 1e6:.1f}", str(moved), ratio, str(dependent_steps(plan))]


def _ideal(gpus: hcq.Devices, nbytes: int) -> float:
    return nbytes * 2 * (len(gpus) - 1) / len(gpus)


def _counts(arguments: argparse.Namespace, default_last: int, itemsize: int) -> Iterator[int]:
    nbytes = arguments.min_bytes or min(1 << 10, arguments.max_bytes or default_last)
    last = arguments.max_bytes or max(nbytes, default_last)
    if nbytes > last:
        raise hcq.UsageError(f"--min-bytes is {nbytes:,}, which is above the {last:,} of --max-bytes")
    while nbytes <= last:
        yield -(-nbytes // itemsize)
        nbytes *= arguments.factor


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    scale = 1024 ** " kmg".index((match[2] or " ").lower()) if match else 0
    nbytes = float(match[1].replace(",", "")) * scale if match else 0
    if not 1 <= nbytes <= _MOST_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is no size from 1 byte to 64G, such as 4096, 64K or 1.5M")
    return int(nbytes)


def _print_row(cells: Sequence[object], mark: str = " ") -> None:
    print(mark + "".join(f"{cell:>15}" for cell in cells), flush=True)
