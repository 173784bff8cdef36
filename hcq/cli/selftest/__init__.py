"""`hcq selftest`: bring GPUs up stage by stage, try the fallbacks of a stage that fails, and write a report."""

import argparse
from contextlib import suppress

from hcq.cli import options
from hcq.cli.inventory import Selection
from hcq.cli.selftest.ladder import Ladder
from hcq.cli.selftest.report import DETAILS, SUMMARY, Report
from hcq.cli.selftest.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="write one file to attach to a bug, such as report.txt (default: a temporary one, kept only after a "
        f"failure). A folder, or a new name without a suffix, gets {DETAILS} and {SUMMARY} with every stage's log",
    )
    parser.add_argument("--limit", metavar="SECONDS", type=_seconds, default=30.0, help="for each stage (default: 30)")
    parser.epilog = "Exits with 1 if a stage fails, or passes only with a setting that HCQ_NV or HCQ_AMD lacks."


def run(arguments: argparse.Namespace) -> int:
    target = Selection.parse(arguments.devices)
    given = Settings.from_environment()
    report = Report(arguments.report, target)
    ladder = Ladder(target, given, report, arguments.limit)
    passed = ladder.climb()
    print(report.verdict)
    if passed and ladder.settings == given:
        if arguments.report is None:
            report.path.unlink()
        else:
            print(f"The report is in {report.path}")
        return 0
    print(f"Attach the report in {report.path} to a bug" if report.gpus else "`hcq doctor` checks the set-up")
    return 1


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to 3600")
