"""Measure the host cost of hcq and of HIP, for the same work on a mock GPU. HIP is called from C.

    python tools/compare_hip.py
    python tools/compare_hip.py --arch gfx942 --rocm /opt/rocm --rows eager,build --markdown

Both sides have the same code object, and take turns at each row. The GPU is held meanwhile, so neither includes GPU
work or waiting. HIP's time is its calling thread's CPU time. hcq's is all that passes, which is never less: to read a
thread's CPU time takes longer than a replay. At the end of a row, each buffer is compared with numpy's.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hcq
from hcq.cli.bench import add_selection, loops, workloads
from hcq.cli.bench.rows import BenchRow
from hcq.cli.bench.timing import Spread, mark_missed, print_markdown, print_row, show_host, show_spread, show_time
from hcq.cli.bench.trial import Trial
from hcq.cli.bench.workloads import THREADS, MismatchError, Operands, Platform, Uint32Array, Workload

REPLAY_TARGETS = {"gfx1100": 150, "gfx942": 30}  # an AQL ring takes a copy of every launch
KERNELS, SHORT_CHAIN = 1000, 10
HELD_PACKETS = 14_000  # of the 16,384 in HIP's ring: a held batch must fit, with the call that leads in
MOST_KERNELS = 2000
BATCHES, BATCHES_IN_TURN = 12, 4
LOOPS = {"eager": loops.launch, "replay": loops.replay, "build": loops.build}
HEADING = ("HIP", "quartiles", "hcq", "quartiles", "HIP / hcq", "target")
WIDTHS = (10, 22, 10, 22, 11, 8)


class Row(NamedTuple):
    title: str
    kind: str
    workload: Workload
    batch: int  # calls
    target: int | None = None  # how many times faster hcq is to be
    warm_up: int = 0  # batches


def rows(kernels: int, arch: str) -> dict[str, Row]:
    graph = f"graph of {kernels:,}"
    short, chain = partial(workloads.chain, SHORT_CHAIN), partial(workloads.chain, kernels)
    shared, own = partial(workloads.chain_on_arguments, kernels), partial(workloads.chain_of_inputs, kernels)
    layers = partial(workloads.layers, kernels)
    return {
        "replay-short": Row(f"graph of {SHORT_CHAIN}, 2 nodes changed", "replay", short, 32),
        "replay": Row(
            f"{graph}, 2 nodes changed", "replay", chain, min(13, HELD_PACKETS // kernels - 1), REPLAY_TARGETS[arch]
        ),
        "replay-shared": Row(f"{graph}, all changed: 2 shared inputs", "replay", shared, 4, 100),
        "replay-inputs": Row(f"{graph}, all changed: an input each", "replay", own, 4),
        "eager": Row("eager launch", "eager", workloads.one_launch, 200, 3, warm_up=85),  # a lap of each ring
        "build": Row("capture and instantiate, a node", "build", chain, 1, 1),
        "build-layers": Row("the same, other buffers in each node", "build", layers, 1, 1),
    }


def describe(workload: Workload) -> tuple[Uint32Array, int, int]:
    """The work as compare_hip.c reads it, its number of calls, and the launches in each."""
    arrays: list[Uint32Array] = []
    launches: list[Sequence[int]] = []

    def upload(_rank: int, array: Uint32Array) -> int:
        arrays.append(array)
        return len(arrays) - 1

    platform = Platform(upload, np.asarray, lambda *buffers: launches.append(buffers), np.copyto)
    work = workload(platform, Operands(platform))
    for call in work.calls:
        work.step(*call)
    counts = len(work.calls), len(launches) // len(work.calls)
    return np.concatenate([[len(arrays), *counts], *arrays, *launches]).astype(np.uint32), *counts


class Hip:
    """One row, in a process of its own: HIP and hcq cannot share a KFD."""

    def __init__(self, folder: Path, arch: str, row: Row) -> None:
        words, self._calls, launches = describe(row.workload)
        words.tofile(folder / "work")
        self._row, self._made = row, 0
        self._lead_in, self._units = (0, launches) if row.kind == "build" else (1, 1)
        command = [sys.executable, "-m", "hcq", "mock", "--devices", arch, "--"]
        command += [str(folder / "compare_hip"), str(folder / "mix.co"), str(folder / "work"), row.kind]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def version(self) -> str:
        major, rest = divmod(int(self._read()), 10_000_000)
        return f"{major}.{rest // 100_000}.{rest % 100_000}"

    def sample(self) -> float:
        print(self._lead_in, self._row.batch, file=self.process.stdin)
        self._made += self._lead_in + self._row.batch
        return float(self._read()) / self._units

    def verify(self) -> None:
        printed = self.process.communicate()[0]
        if self.process.returncode:
            raise hcq.Error(f"HIP's half ended with status {self.process.returncode}")
        found = np.array(printed.split(), np.uint32).reshape(-1, THREADS)
        issued = [turn % self._calls for turn in range(self._made)]
        workloads.verify(f"HIP's {self._row.title}", self._row.workload, issued, list(found))

    def _read(self) -> str:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise hcq.Error(f"HIP's half ended with status {self.process.wait()} in the row {self._row.title!r}")
        return line


def prepare(folder: Path, arch: str, rocm: Path) -> None:
    libraries = rocm.resolve() / "lib"
    if not (libraries / "libamdhip64.so").exists():
        raise hcq.UsageError(f"there is no libamdhip64.so in {libraries}; name ROCm's folder with --rocm")
    if not shutil.which("cc"):
        raise hcq.UsageError("HIP's half is written in C, and there is no cc to compile it")
    (folder / "mix.co").write_bytes(hcq.compile(workloads.source(), arch))
    command = ["cc", "-O2", "-rdynamic", str(Path(__file__).with_suffix(".c")), "-o", str(folder / "compare_hip")]
    subprocess.run(
        [*command, f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lamdhip64", "-ldl", "-pthread"], check=True
    )


def in_turns(sides: Sequence[Callable[[], float]], warm_up: int, batches: int) -> list[Spread]:
    """A turn's first batch is not counted, since the other side has cooled the caches."""
    samples: list[list[float]] = [[] for _ in sides]
    for done in range(0, batches, BATCHES_IN_TURN):
        for sample, own in zip(sides, samples, strict=True):
            for _ in range(1 if done else 1 + warm_up):
                sample()
            own += [sample() for _ in range(min(BATCHES_IN_TURN, batches - done))]
    return list(map(Spread.of, samples))


def measure(folder: Path, arch: str, row: Row, batches: int) -> tuple[str, Spread, Spread]:
    """HIP's version, its times, and hcq's."""
    hip = Hip(folder, arch, row)
    with hip.process, hcq.open(f"mock:{arch}") as devices:
        bench_row = BenchRow(row.title, LOOPS[row.kind], row.workload, per_node=row.kind == "build")
        trial, version = Trial(loops.Testbed(devices, arch), bench_row), hip.version()
        theirs, ours = in_turns([hip.sample, partial(trial.sampler.sample, row.batch)], row.warm_up, batches)
        hip.verify()
        if not trial.verify():
            raise MismatchError(f"MISMATCH in hcq's {row.title}: the results are not numpy's")
    return version, theirs, ours


def compare(folder: Path, arch: str, chosen: Sequence[Row], batches: int, markdown: bool) -> None:
    table = []
    for row in chosen:
        version, theirs, ours = measure(folder, arch, row, batches)
        if not table:
            print(f"HIP {version} and hcq on a mock {arch}; {show_host()}")
            print_row("", HEADING, WIDTHS)
        ratio = theirs.median / ours.median
        met = ratio >= row.target if row.target else None
        times = [text for each in (theirs, ours) for text in (show_time(each.median), show_spread(each.low, each.high))]
        shown, target = f"{ratio:.{2 if ratio < 10 else 0}f}", str(row.target or "")
        print_row(row.title, [*times, shown, target], WIDTHS, "MISSED" if met is False else "")
        table.append([row.title, *times, mark_missed(shown, met), target])
    if markdown:
        print_markdown(["work", *HEADING], table)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=str.lower, choices=REPLAY_TARGETS, default="gfx1100")
    parser.add_argument("--rocm", type=Path, default=Path(sys.prefix, "rocm"), help="its folder (default: %(default)s)")
    parser.add_argument("--kernels", type=int, default=KERNELS, metavar="N", help="in the long graphs")
    parser.add_argument("--markdown", action="store_true", help="also print the table for the manual")
    add_selection(parser, list(rows(KERNELS, "gfx1100")))
    arguments = parser.parse_args(argv)
    if not 3 <= arguments.kernels <= MOST_KERNELS:
        parser.error(f"--kernels is from 3 to {MOST_KERNELS:,}")
    arch = arguments.arch
    chosen = [row for name, row in rows(arguments.kernels, arch).items() if name in (arguments.rows or [name])]
    try:
        with tempfile.TemporaryDirectory() as folder:
            prepare(Path(folder), arch, arguments.rocm)
            compare(Path(folder), arch, chosen, arguments.batches or BATCHES, arguments.markdown)
    except hcq.Error as error:
        print(f"compare_hip: {error}", file=sys.stderr)
        return 2 if isinstance(error, hcq.UsageError) else 1
    return 0


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # both sides, since two cores can differ in speed
    sys.exit(main())
