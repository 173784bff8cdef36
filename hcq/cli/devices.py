"""`hcq devices`: the GPUs that the kernel drivers list, and why hcq cannot use some."""

import argparse
import dataclasses
import json
import sys

from hcq.cli import options
from hcq.cli.inventory import Selection, label, size
from hcq.hal.backend import Candidate

HEADINGS = ("GPU", "ARCH", "NAME", "MEMORY", "PCI", "DRIVER", "STATUS")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)
    parser.add_argument("--json", action="store_true", help="print all that is known of each GPU, as JSON")
    parser.epilog = "Exits with 1 if no GPU is usable."


def run(arguments: argparse.Namespace) -> int:
    target = Selection.parse(arguments.devices)
    inventory = target.survey()
    if arguments.json:
        gpus = [_facts(gpu) for gpu in inventory.gpus]
        print(json.dumps({"mock": target.is_mock, "gpus": gpus, "problems": inventory.problems}, indent=2))
        return 0 if inventory.usable else 1

    if inventory.gpus:
        rows = [HEADINGS, *(_row(gpu, "mock" if target.is_mock else "ready") for gpu in inventory.gpus)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for gpu in inventory.gpus:
        if gpu.problem:
            print(f"{label(gpu)}: {gpu.problem}")
    if target.spec is not None or not inventory.usable:  # otherwise it is no news that one vendor is absent
        for problem in inventory.problems:
            print(problem, file=sys.stderr)
    if not inventory.usable:
        print('No usable GPU. To work without one, give --devices "mock:gfx1100,sm_90".', file=sys.stderr)
    return 0 if inventory.usable else 1


def _facts(gpu: Candidate) -> dict[str, object]:
    facts = dataclasses.asdict(gpu)
    details = facts.pop("details")
    return {**facts, **details}


def _row(gpu: Candidate, status: str) -> tuple[str, ...]:
    return (
        label(gpu),
        gpu.arch,
        f"{gpu.name} (integrated)" if gpu.integrated else gpu.name,
        size(gpu.details.get("vram_bytes")),
        str(gpu.details.get("pci_address", "-")),
        str(gpu.details.get("driver", "-")),
        "unusable" if gpu.problem else status,
    )
