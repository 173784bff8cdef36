"""Time rows of `hcq bench` on this checkout and on another built one, in turns, on mock GPUs.

    python tools/compare_commits.py ../other
    python tools/compare_commits.py ../other --rows replay-10,eager --batches 101

Each checkout has a worker process, and both are bound to one core. Both run this checkout's benchmark code, which
calls hcq by its public names alone, so the method is the same whatever the other's own benchmark does. The workers
alternate batch by batch, and take turns to go first. A ratio is the median of the turns' own ratios, this checkout's
time over the other's: above 1, this one is slower. Where a process's memory happens to lie changes its speed, so the
turns are spread over several pairs of workers. Builds are timed in processor time. Every call runs, and is checked
against numpy.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

HERE = Path(__file__).resolve().parents[1]
DEFAULT_ROWS = [
    "replay-10",
    "replay-1000",
    "replay-shared",
    "replay-inputs",
    "replay-4-gpus",
    "replay-python",
    "replay-output",
    "jit",
    "eager",
    "update-exec",
    "update-copy",
    "build",
    "build-layers",
    "build-4-gpus",
]
ARCHS = "gfx1100", "sm_90"
PAIRS = 4
WIDTHS = (10, 10, 8, 15)

Turn = tuple[float, float]  # microseconds in this checkout, and in the other


def serve(checkout: str, arch: str, gpus: str) -> None:
    """A worker: answers each line of its input, which is a row's name, "sample" or "verify", with one of JSON."""
    sys.path.insert(0, checkout)
    import hcq

    if not Path(hcq.__file__).is_relative_to(checkout):
        sys.exit(f"hcq was imported from {hcq.__file__}, not from {checkout}")
    sys.modules["hcq.cli.bench"] = package = ModuleType("hcq.cli.bench")
    package.__path__ = [str(HERE / "hcq/cli/bench")]
    from hcq.cli.bench.loops import Testbed
    from hcq.cli.bench.pinning import open_pinned
    from hcq.cli.bench.rows import ROWS
    from hcq.cli.bench.trial import Trial

    with open_pinned(f"mock:{arch}*{gpus}") as devices:
        bed = Testbed(devices, arch)
        requests = (line.strip() for line in sys.stdin)
        for name in requests:
            trial = Trial(bed, row := ROWS[name])
            if row.per_node:  # long enough for other programs to take the core meanwhile
                trial.sampler.clock = time.process_time_ns
            print(json.dumps(trial.sampler.start(row.batch)), flush=True)
            while next(requests, None) == "sample":
                print(json.dumps(trial.sampler.sample(row.batch)), flush=True)
            print(json.dumps(trial.verify()), flush=True)


class Worker:
    def __init__(self, checkout: Path, arch: str, gpus: int) -> None:
        self.checkout = checkout
        command = [sys.executable, __file__, "--serve", str(checkout), arch, str(gpus)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def ask(self, request: str) -> float:
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{request}\n")
        if not (answer := self._process.stdout.readline()):
            sys.exit(f"compare_commits: the worker for {self.checkout} failed; is that checkout built?")
        return json.loads(answer)

    def close(self) -> None:
        """A worker ends with its input."""
        self._process.communicate()


def take_turns(own: Worker, other: Worker, name: str, turns: range) -> Iterator[Turn]:
    for worker in (own, other):
        worker.ask(name)
    for turn in turns:
        times = {worker: worker.ask("sample") for worker in ((other, own) if turn % 2 else (own, other))}
        yield times[own], times[other]
    for worker in (own, other):
        if not worker.ask("verify"):
            sys.exit(f"compare_commits: MISMATCH in {name} of {worker.checkout}: the results are not numpy's")


def compare(other: Path, arch: str, gpus: int, turns: dict[str, int], pairs: int) -> dict[str, list[Turn]]:
    found: dict[str, list[Turn]] = {name: [] for name in turns}
    for pair in range(pairs):
        with contextlib.closing(Worker(HERE, arch, gpus)) as own, contextlib.closing(Worker(other, arch, gpus)) as its:
            for name, count in turns.items():
                found[name] += take_turns(own, its, name, range(pair, pair + count))
    return found


def main(words: Sequence[str]) -> None:
    # Imported here, since a worker must choose its hcq first.
    from hcq.cli.bench import add_selection
    from hcq.cli.bench.rows import ROWS
    from hcq.cli.bench.timing import Spread, print_row, show_host, show_time

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument("--arch", type=str.lower, action="append", help=f"repeatable (default: {' and '.join(ARCHS)})")
    parser.add_argument(
        "--pairs", type=int, default=PAIRS, help="of workers, each doing all turns (default: %(default)s)"
    )
    add_selection(parser, list(ROWS))
    arguments = parser.parse_args(words)
    other = arguments.other.resolve()
    if not (other / "hcq/__init__.py").is_file():
        parser.error(f"{other} is no checkout of hcq")
    if arguments.pairs < 1:
        parser.error("--pairs must be at least 1")
    rows = {name: row for name, row in ROWS.items() if name in (arguments.rows or DEFAULT_ROWS)}
    turns = {name: arguments.batches or row.batches for name, row in rows.items()}
    gpus = max(row.gpus for row in rows.values())
    print(f"# Host time of {HERE} (this) and {other} (other); {show_host()}")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the workers inherit it
    for arch in arguments.arch or ARCHS:
        print_row(f"mock {arch}", ("this", "other", "ratio", "quartiles"), WIDTHS)
        for name, found in compare(other, arch, gpus, turns, arguments.pairs).items():
            medians = (show_time(statistics.median(side)) for side in zip(*found, strict=True))
            ratio = Spread.of([own / its for own, its in found])
            print_row(
                rows[name].title, (*medians, f"{ratio.median:.2f}", f"{ratio.low:.2f} - {ratio.high:.2f}"), WIDTHS
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        main(sys.argv[1:])
