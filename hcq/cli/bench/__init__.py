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
from hcq.cli.bench import report
from hcq.cli.bench.host import RowFigures, measure, measure_import
from hcq.cli.bench.loops import Testbed
from hcq.cli.bench.pinning import open_pinned
from hcq.cli.bench.rows import IMPORT_TARGET, ROWS, judge
from hcq.cli.bench.timing import describe_host, show_host, show_time
from hcq.cli.bench.workloads import MismatchError

MOCK = "mock:gfx1100*8,sm_90*8"
NAMES = [*ROWS, "import"]
MOST_BATCHES = 10_000
_SUITES = {
    "allreduce": (bench_allreduce, "an allreduce by size and algorithm"),
    "mock": (bench_mock, "the speed of the mock GPUs themselves"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    # A suite's options of the same names would overwrite these, so they are stored apart.
    parser.add_argument("--devices", dest="host_devices", metavar="SPEC", help=f"default: all GPUs, else {MOCK}")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", dest="host_json", action="store_true", help="print JSON, with times in microseconds")
    form.add_argument("--markdown", dest="host_markdown", action="store_true", help="print the manual's tables")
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
        given = arguments.host_devices, arguments.host_json, arguments.host_markdown, arguments.rows, arguments.batches
        if any(given):
            raise hcq.UsageError(f"the options of `hcq bench {arguments.suite}` go after its name")
        return int(_SUITES[arguments.suite][0].run(arguments))
    names = [name for name in NAMES if name in (arguments.rows or NAMES)]
    records = []
    with options.spec_or_mock(arguments.host_devices, MOCK) as spec, open_pinned(spec) as devices:
        as_table = not (arguments.host_json or arguments.host_markdown)
        if not arguments.host_json:
            print(f"# {options.describe(devices)}; {show_host()}")
        for record in _records(devices, names, arguments.batches):
            records.append(record)
            if as_table:
                report.print_latest(records, "real" if devices.machine is None else "mock")
        if as_table:
            report.print_costs(records)
        elif arguments.host_markdown:
            report.print_for_manual(records)
        else:
            machine = {"mock": devices.machine is not None, "gpus": [gpu.name for gpu in devices]}
            print(json.dumps(describe_host() | machine | {"rows": records}, indent=2))
    if wrong := [f"{each['row']} on {each['arch']}" for each in records if each.get("verified") is False]:
        raise MismatchError(f"MISMATCH in {', '.join(wrong)}: the results are not numpy's")
    return 0


def _records(devices: hcq.Devices, names: Sequence[str], batches: int | None) -> Iterator[dict[str, Any]]:
    for arch in dict.fromkeys(gpu.arch for gpu in devices):
        bed = Testbed(devices, arch)
        for name, row in ROWS.items():
            if name not in names:
                continue
            head = {"row": name, "title": row.title, "arch": arch}
            if row.gpus > len(bed.gpus):
                yield head | {"skipped": f"it takes {row.gpus} GPUs of one architecture"}
                continue
            figures = measure(bed, row, batches)
            median = figures.timing.time.median
            # On a mock every batch follows the mock's own work on this core.
            evicted = median if devices.machine else None
            verdict = judge(row, median, figures.in_turns)
            yield head | _fields(figures, verdict) | {"control": row.control, "evicted": evicted}
    if "import" in names:
        timing = measure_import("hcq", batches or 9)
        verdict = f"target {show_time(IMPORT_TARGET)}", timing.time.median <= IMPORT_TARGET
        head = {"row": "import", "title": "import hcq, beyond numpy"}
        yield head | _fields(RowFigures(timing), verdict) | {"arch": None, "control": None, "evicted": None}


def _fields(figures: RowFigures, verdict: tuple[str, bool] | None) -> dict[str, Any]:
    target, met = verdict or (None, None)
    return figures.timing.time._asdict() | {
        "first": figures.timing.first,
        "cold": figures.timing.cold,
        "in_turns": figures.in_turns and figures.in_turns._asdict(),
        "ratio": figures.in_turns and figures.in_turns.own / figures.in_turns.control,
        "ioctls": figures.ioctls,
        "doorbells": figures.doorbells,
        "per_node": figures.per_node and figures.per_node._asdict(),
        "per_round": figures.per_round and figures.per_round._asdict(),
        "target": target,
        "met": met and figures.verified is not False,
        "verified": figures.verified,
    }
