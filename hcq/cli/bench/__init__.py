"""`hcq bench`: the host's time in hcq's calls, against their targets. It also leads to the other benchmarks."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import hcq
from hcq.cli import options
from hcq.cli.bench import allreduce as bench_allreduce
from hcq.cli.bench import mock as bench_mock
from hcq.cli.bench.host import IMPORT_TARGET, ROWS, Bench, Result, measure_import
from hcq.cli.bench.timing import Pair, describe_host, print_row, show_host, show_spread, show_time, show_verdict

MOCK = "mock:gfx1100*4,sm_90*4"
NAMES = [*ROWS, "import"]
MOST_BATCHES = 10_000
_SUITES = {
    "allreduce": (bench_allreduce, "an allreduce by size and algorithm"),
    "mock": (bench_mock, "the speed of the mock GPUs themselves"),
}
_WIDTHS = (10, 21, 10, 10, 10, 8, 11)
_STREAM_WIDTHS = (10, 12, 10, 10)
_LEGEND = """\
# Host time of one call, with the Python loop around it and the doorbell store; the GPUs are held meanwhile.
# median, quartiles: of batches of calls over images already built, with warm caches; their results are checked.
# evicted: of batches right after the mock has computed on this core. first: the very first call.
# cold: one call after the CPU's caches have been overwritten."""


def configure(parser: argparse.ArgumentParser) -> None:
    # A suite's options of the same names would overwrite these, so they are stored apart.
    parser.add_argument("--devices", dest="host_devices", metavar="SPEC", help=f"default: all GPUs, else {MOCK}")
    parser.add_argument("--json", dest="host_json", action="store_true", help="print JSON, with times in microseconds")
    add_selection(parser, NAMES)
    suites = parser.add_subparsers(title="other benchmarks", dest="suite")
    for name, (module, summary) in _SUITES.items():
        module.configure(suites.add_parser(name, help=summary, description=summary))


def add_selection(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    def rows(text: str) -> list[str]:
        chosen = re.findall(r"[^\s,;]+", text.lower().replace("_", "-"))
        if unknown := [name for name in chosen or [text] if name not in names]:
            raise argparse.ArgumentTypeError(f"there is no row {unknown[0]!r}; the rows are {', '.join(names)}")
        return chosen

    def batches(text: str) -> int:
        if not 1 <= int(text) <= MOST_BATCHES:
            raise argparse.ArgumentTypeError(f"{text} is not from 1 to {MOST_BATCHES:,}")
        return int(text)

    parser.add_argument("--rows", type=rows, action="extend", metavar="A,B", help=f"only these of: {', '.join(names)}")
    parser.add_argument("--batches", type=batches, metavar="N", help="timed batches for each row")


def run(arguments: argparse.Namespace) -> int:
    """A wrong result is an error. A missed target is only reported, since it depends on the machine."""
    if arguments.suite:
        if arguments.host_devices or arguments.host_json or arguments.rows or arguments.batches:
            raise hcq.UsageError(f"the options of `hcq bench {arguments.suite}` go after its name")
        return int(_SUITES[arguments.suite][0].run(arguments))
    names = [name for name in NAMES if name in (arguments.rows or NAMES)]
    with hcq.open(options.spec_or_mock(arguments.host_devices, MOCK)) as devices:
        records = _records(devices, names, arguments.batches)
        if arguments.host_json:
            machine = {"mock": devices.machine is not None, "gpus": [gpu.name for gpu in devices]}
            print(json.dumps(describe_host() | machine | {"rows": list(records)}, indent=2))
        else:
            print(f"# {options.describe(devices)}; {show_host()}\n{_LEGEND}")
            _print_table(records, "real" if devices.machine is None else "mock")
    return 0


def judge(name: str, median: float, in_turns: Pair | None = None) -> tuple[str, bool] | None:
    """A row's target, and whether it is met. Two rows are held against the replay of 10 kernels."""
    if in_turns:
        own, control = in_turns
        figures = f"in turns with the graph of 10: {show_time(own)} and {show_time(control)}"
        if name == "jit":
            return f"{figures}, target 0.5 us more", own - control <= 0.5
        return f"{figures}, {own / control:.2f} times, target 1.3", 1 / 1.3 <= own / control <= 1.3
    target = IMPORT_TARGET if name == "import" else ROWS[name].target
    return None if target is None else (f"target {show_time(target)}", median <= target)


def _records(devices: hcq.Devices, names: Sequence[str], batches: int | None) -> Iterator[dict[str, Any]]:
    for arch in dict.fromkeys(gpu.arch for gpu in devices):
        bench = Bench(devices, arch)
        for name, row in ROWS.items():
            if name not in names:
                continue
            head = {"row": name, "title": row.title, "arch": arch}
            if row.gpus > len(bench.gpus):
                yield head | {"skipped": f"it takes {row.gpus} GPUs of one architecture"}
                continue
            yield head | _figures(name, bench.measure(row, batches)) | {"verified": True}
    if "import" in names:
        figures = _figures("import", Result(measure_import("hcq", batches or 9)))
        yield {"row": "import", "title": "import hcq, beyond numpy", "arch": None} | figures


def _figures(name: str, result: Result) -> dict[str, Any]:
    target, met = judge(name, result.timing.time.median, result.in_turns) or (None, None)
    return result.timing.time._asdict() | {
        "first": result.timing.first,
        "cold": result.timing.cold,
        "evicted": result.timing.evicted and result.timing.evicted.median,
        "in_turns": result.in_turns and result.in_turns._asdict(),
        "ioctls": result.ioctls,
        "doorbells": result.doorbells,
        "per_node": result.stream and result.stream._asdict(),
        "target": target,
        "met": met,
    }


def _print_table(records: Iterator[dict[str, Any]], kind: str) -> None:
    graphs, last = [], ""
    for record in records:
        if record["arch"] != last:
            last = record["arch"]
            print()
            heading = f"{kind} {last}" if last else "without a GPU"
            print_row(heading, ("median", "quartiles", "evicted", "first", "cold", "ioctls", "doorbells"), _WIDTHS)
        if "skipped" in record:
            print_row(record["title"], (), (), f"skipped: {record['skipped']}")
            continue
        median, *others = (show_time(record[key]) for key in ("median", "evicted", "first", "cold"))
        counts = ("-" if record[key] is None else record[key] for key in ("ioctls", "doorbells"))
        verdict = show_verdict(record["target"], record["met"]) if record["target"] else ""
        quartiles = show_spread(record["low"], record["high"])
        print_row(record["title"], (median, quartiles, *others, *counts), _WIDTHS, verdict)
        graphs += [record] if record["per_node"] else []
    if graphs:
        print()
        print_row("what the GPUs get for each node", ("words", "data bytes", "barriers", "waits"), _STREAM_WIDTHS)
    for record in graphs:
        print_row(
            record["title"], (f"{each:.2f}" for each in record["per_node"].values()), _STREAM_WIDTHS, record["arch"]
        )
