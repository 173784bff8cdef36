"""The tables of `hcq bench`, made from the records that `--json` prints."""

from collections.abc import Sequence
from typing import Any

from hcq.cli.bench.rows import UNIT, show_ratio
from hcq.cli.bench.timing import mark_missed, print_markdown, print_row, show_spread, show_time, show_verdict

Records = Sequence[dict[str, Any]]

_COLUMNS = {"median": 10, "quartiles": 21, "ratio": 8, "first": 10, "cold": 10, "ioctls": 8, "doorbells": 11}
_NODE_COLUMNS = {"words": 10, "data bytes": 12, "barriers": 10, "waits": 10}
_ROUND_COLUMNS = {"words, run": 12, "words, skipped": 16}
_LEGEND = f"""\
# Host time of one call, with the Python loop around it and the doorbell store; the GPUs are held meanwhile.
# median, quartiles: of batches of calls, each after the GPUs have run the last; all results are checked.
# ratio: to R, which is {UNIT} timed in turns with the row, or to the row that the target names.
# first: the very first call. cold: one call after the CPU's caches have been overwritten."""


def print_latest(records: Records, kind: str) -> None:
    """The last record's line, so that a long run shows its rows as they come."""
    *earlier, record = records
    if not earlier:
        print(_LEGEND)
    if not earlier or earlier[-1]["arch"] != record["arch"]:
        print()
        print_row(f"{kind} {record['arch']}" if record["arch"] else "without a GPU", _COLUMNS, _COLUMNS.values())
    if "skipped" in record:
        print_row(record["title"], (), (), f"skipped: {record['skipped']}")
        return
    median, first, cold = (show_time(record[key]) for key in ("median", "first", "cold"))
    ratio = "-" if record["ratio"] is None else f"{record['ratio']:.2f}"
    counts = ("-" if record[key] is None else record[key] for key in ("ioctls", "doorbells"))
    cells = median, show_spread(record["low"], record["high"]), ratio, first, cold, *counts
    verdict = show_verdict(record["target"], record["met"]) if record["target"] else ""
    print_row(record["title"], cells, _COLUMNS.values(), "WRONG RESULT" if record["verified"] is False else verdict)


def print_costs(records: Records) -> None:
    for unit, columns in (("node", _NODE_COLUMNS), ("round", _ROUND_COLUMNS)):
        if lines := _costs(records, unit):
            print()
            print_row(f"what the GPUs get for each {unit}", columns, columns.values())
        for title, arch, *cells in lines:
            print_row(title, cells, columns.values(), arch)


def print_for_manual(records: Records) -> None:
    archs = list(dict.fromkeys(record["arch"] for record in records if record["arch"])) or [None]
    by_row: dict[str, dict[str | None, dict[str, Any]]] = {}
    for record in records:
        if "skipped" not in record:
            by_row.setdefault(record["row"], {})[record["arch"]] = record
    lines = []
    for name, by_arch in by_row.items():
        some = next(iter(by_arch.values()))
        found = [by_arch.get(arch) or by_arch.get(None) for arch in archs]
        cells = [_figure(each) if each else "" for each in found]
        colds = " / ".join(show_time(each["cold"] if each else None) for each in found) if some["cold"] else ""
        lines.append([f"`{name}`", some["title"], (some["target"] or "").removeprefix("target "), *cells, colds])
    print_markdown(["row", "call", "target", *(arch or "without a GPU" for arch in archs), "cold"], lines)
    if costs := _costs([record for record in records if record["row"] in ("replay-1000", "replay-4-gpus")], "node"):
        print_markdown(["graph", "GPU", *_NODE_COLUMNS], costs)
    if costs := _costs(records, "round"):
        print_markdown(["each round of", "GPU", *_ROUND_COLUMNS], costs)


def _figure(record: dict[str, Any]) -> str:
    if record["verified"] is False:
        return "wrong result"
    figure = show_time(record["median"])
    if record["ratio"] is not None:
        figure += f", {show_ratio(record['ratio'], record['control'])}"
    return mark_missed(figure, record["met"])


def _costs(records: Records, unit: str) -> list[list[str]]:
    return [
        [record["title"], record["arch"], *(f"{each:.2f}" for each in cost.values())]
        for record in records
        if (cost := record.get(f"per_{unit}"))
    ]
