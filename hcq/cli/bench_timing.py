"""Timing calls in batches, and showing the figures."""

import itertools
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

import hcq
from hcq.cli.bench_work import Call

COLD_CALLS = 3
_EVICTED_BYTES = 256 << 20  # more than a core can cache

Issue = Callable[[Sequence[Call]], object]  # makes the calls in a plain loop


class Spread(NamedTuple):
    """A median and its quartiles."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        median, low, high = np.percentile(samples, [50, 25, 75]).tolist()
        return cls(median, low, high, len(samples))


class Timing(NamedTuple):
    """In microseconds."""

    time: Spread
    first: float
    cold: float | None = None


class Sampler:
    """Makes a workload's calls in turn, and remembers which it has made."""

    def __init__(self, issue: Issue, calls: Sequence[Call], drain: Callable[[], object]) -> None:
        self.issued: list[int] = []
        self._issue = issue
        self._calls = calls
        self._drain = drain
        self._order = itertools.cycle(range(len(calls)))

    def time(self, count: int, before: Callable[[], object] = bool) -> float:
        """Microseconds for each of `count` calls, with the loop and the clock included."""
        indices = list(itertools.islice(self._order, count))
        calls, issue, clock = [self._calls[index] for index in indices], self._issue, time.perf_counter_ns
        before()
        started = clock()
        issue(calls)
        elapsed = clock() - started
        self.issued += indices
        return elapsed / count / 1000

    def measure(
        self, batch: int, batches: int, held: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> Timing:
        """Inside `held` the GPUs stand still, so that a batch builds all the images that one can need."""
        with held():
            first = self.time(1)
            self.time(batch)
        self._drain()
        samples = []
        for _ in range(batches):
            with held():
                self.time(1)  # left out: the wait before it has cooled the caches, which `cold` measures
                samples.append(self.time(batch))
            self._drain()
        ballast, cold = np.zeros(_EVICTED_BYTES, np.uint8), []
        for _ in range(min(batches, COLD_CALLS)):
            cold.append(self.time(1, lambda: np.add(ballast, 1, ballast)))
            self._drain()
        return Timing(Spread.of(samples), first, Spread.of(cold).median)


def repeat(action: Callable[[], object], times: int, units: int = 1) -> Timing:
    """For an action long enough to be timed by itself, which does `units` things."""
    samples = []
    for _ in range(1 + times):
        started = time.perf_counter()
        action()
        samples.append((time.perf_counter() - started) * 1e6 / units)
    return Timing(Spread.of(samples[1:]), samples[0])


def describe_host() -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"), re.MULTILINE)
    return {
        "hcq": hcq.__version__,
        "python": platform.python_version(),
        "cpu": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "load": f"{os.getloadavg()[0]:.2f}",
    }


def show_host() -> str:
    return ", ".join(f"{name} {value}" for name, value in describe_host().items())


def show_time(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    value, unit = (microseconds, "us") if abs(microseconds) < 999.5 else (microseconds / 1000, "ms")
    return f"{value:.2f} {unit}" if abs(value) < 9.995 else f"{value:.{int(abs(value) < 99.95)}f} {unit}"


def show_spread(low: float, high: float) -> str:
    return f"{show_time(low)} - {show_time(high)}"


def show_verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def print_row(title: str, cells: Iterable[object], widths: Iterable[int], remark: str = "") -> None:
    figures = "".join(f"{cell:>{width}}" for cell, width in zip(cells, widths, strict=False))
    print(f"{title:<44}{figures}  {remark}".rstrip(), flush=True)
