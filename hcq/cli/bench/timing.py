"""Timing calls in batches, and showing the figures."""

import functools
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
import numpy.typing as npt

import hcq
from hcq.cli.bench.workloads import CallArguments

_BALLAST_BYTES = 256 << 20  # more than a core can cache

CallLoop = Callable[[Sequence[CallArguments]], object]  # makes the calls in a plain loop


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


class TurnMedians(NamedTuple):
    """The medians of a row and of its control, in microseconds."""

    own: float
    control: float


class Sampler:
    """Makes a workload's calls in turn, and remembers which it has made."""

    def __init__(
        self,
        issue: CallLoop,
        calls: Sequence[CallArguments],
        drain: Callable[[], object],
        held: Callable[[], AbstractContextManager[object]] = nullcontext,
        *,
        units: int = 1,
        lead_in: int = 1,
    ) -> None:
        """Inside `held` the GPUs stand still. A call does `units` things, and times are for one of them.

        The `lead_in` calls before a batch are not timed: a wait has cooled the caches, which `cold` measures.
        """
        self.issued: list[int] = []
        self.clock = time.perf_counter_ns
        self._units = units
        self._lead_in = lead_in
        self._issue = issue
        self._calls = calls
        self._drain = drain
        self._held = held
        self._order = itertools.cycle(range(len(calls)))

    def time(self, count: int, before: Callable[[], object] = bool) -> float:
        """Microseconds for each of `count` calls, with the loop and the clock included."""
        indices = list(itertools.islice(self._order, count))
        calls, issue, clock = [self._calls[index] for index in indices], self._issue, self.clock
        before()
        started = clock()
        issue(calls)
        elapsed = clock() - started
        self.issued += indices
        return elapsed / count / self._units / 1000

    def start(self, batch: int) -> float:
        """Time the very first call, and build all the images that a batch can need."""
        with self._held():
            first = self.time(1)
            self.time(batch)
        self._drain()
        return first

    def sample(self, batch: int) -> float:
        with self._held():
            if self._lead_in:
                self.time(self._lead_in)
            microseconds = self.time(batch)
        self._drain()
        return microseconds

    def cold(self) -> float:
        """One call after the CPU's caches have been overwritten."""
        ballast = _ballast()
        with self._held():
            microseconds = self.time(1, lambda: np.add(ballast, 1, ballast))
        self._drain()
        return microseconds


def in_turns(samplers: Sequence[Sampler], batch: int, batches: int) -> list[Timing]:
    """They take turns, since a machine's speed wanders by more than they may differ."""
    firsts = [sampler.start(batch) for sampler in samplers]
    turns = [[sampler.sample(batch) for sampler in samplers] for _ in range(batches)]
    return [Timing(Spread.of(samples), first) for first, *samples in zip(firsts, *turns, strict=True)]


def repeat(action: Callable[[], object], times: int) -> Timing:
    """For an action long enough to be timed by itself."""
    samples = []
    for _ in range(1 + times):
        started = time.perf_counter()
        action()
        samples.append((time.perf_counter() - started) * 1e6)
    return Timing(Spread.of(samples[1:]), samples[0])


@functools.cache
def _ballast() -> npt.NDArray[np.uint8]:
    return np.zeros(_BALLAST_BYTES, np.uint8)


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
    print(f"{title:<46}{figures}  {remark}".rstrip(), flush=True)


def print_markdown(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for cells in (heading, ["---"] * len(heading), *rows):
        print(re.sub(r"\bus\b", "µs", f"| {' | '.join(cells)} |"))


def mark_missed(figure: str, met: bool | None) -> str:
    """For Markdown. `met` is None where there is no target."""
    return f"**{figure}**" if met is False else figure
