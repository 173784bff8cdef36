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
from hcq.cli.bench.workloads import Call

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
    evicted: Spread | None = None  # of batches right after a mock has run on this core


class Pair(NamedTuple):
    """The medians of a row and of its control, in microseconds."""

    own: float
    control: float


class Sampler:
    """Makes a workload's calls in turn, and remembers which it has made."""

    def __init__(
        self,
        issue: Issue,
        calls: Sequence[Call],
        drain: Callable[[], object],
        held: Callable[[], AbstractContextManager[object]] = nullcontext,
        issued: list[int] | None = None,
    ) -> None:
        """Inside `held` the GPUs stand still."""
        self.issued = [] if issued is None else issued
        self._issue = issue
        self._calls = calls
        self._drain = drain
        self._held = held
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

    def measure(self, batch: int, batches: int) -> Timing:
        first = self._start(batch)
        samples = [self.sample(batch) for _ in range(batches)]
        ballast, cold = np.zeros(_EVICTED_BYTES, np.uint8), []
        for _ in range(min(batches, COLD_CALLS)):
            cold.append(self.time(1, lambda: np.add(ballast, 1, ballast)))
            self._drain()
        return Timing(Spread.of(samples), first, Spread.of(cold).median)

    def compare(self, control: "Sampler", batch: int, batches: int) -> Pair:
        """After `measure`. The two take turns, since a machine's speed wanders by more than they differ."""
        control._start(batch)
        turns = [(self.sample(batch), control.sample(batch)) for _ in range(batches)]
        return Pair(*np.median(turns, axis=0).tolist())

    def _start(self, batch: int) -> float:
        """Time the very first call, and build all the images that a batch can need."""
        with self._held():
            first = self.time(1)
            self.time(batch)
        self._drain()
        return first

    def sample(self, batch: int) -> float:
        with self._held():
            microseconds = self._time_batch(batch)
        self._drain()
        return microseconds

    def _time_batch(self, batch: int) -> float:
        self.time(1)  # left out: the wait before it has cooled the caches, which `cold` measures
        return self.time(batch)


def repeat(action: Callable[[], object], times: int, units: int = 1) -> Timing:
    """For an action long enough to be timed by itself, which does `units` things."""
    return repeat_in_turns([action], times, units)[0]


def repeat_in_turns(actions: Sequence[Callable[[], object]], times: int, units: int) -> list[Timing]:
    samples: list[list[float]] = [[] for _ in actions]
    for _ in range(1 + times):
        for action, own in zip(actions, samples, strict=True):
            started = time.perf_counter()
            action()
            own.append((time.perf_counter() - started) * 1e6 / units)
    return [Timing(Spread.of(later), first) for first, *later in samples]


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
