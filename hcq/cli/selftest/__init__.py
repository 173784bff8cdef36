"""`hcq selftest`: bring GPUs up stage by stage, try the fallbacks of a stage that fails, and write a report."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

import hcq
from hcq.cli import options
from hcq.cli.inventory import Inventory, Selection, label
from hcq.cli.selftest import stages
from hcq.cli.selftest.isolation import Outcome, isolated
from hcq.cli.selftest.recorder import RecordingSystem
from hcq.cli.selftest.rig import Rig
from hcq.hal.backend import Candidate
from hcq.nv.options import Options

VARIABLE = Options.variable
DETAILS, SUMMARY = "selftest.txt", "selftest.json"
WAITS_IN_LIMIT = 6  # a wait gives up long before its stage is killed, which leaves time to write down the rings
KERNEL_LOG_LINES = 30


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)
    parser.add_argument(
        "--report",
        metavar="DIR",
        type=Path,
        help=f"write {DETAILS} and {SUMMARY} here (default: a temporary folder, kept only after a failure)",
    )
    parser.add_argument("--limit", metavar="SECONDS", type=_seconds, default=30.0, help="for each stage (default: 30)")
    parser.epilog = f"Exits with 1 if a stage fails, or passes only with a setting that {VARIABLE} lacks."


def run(arguments: argparse.Namespace) -> int:
    target = Selection.parse(arguments.devices)
    given = Options.from_environment()
    folder: Path = arguments.report or Path(tempfile.mkdtemp(prefix="hcq-selftest-"))
    folder.mkdir(parents=True, exist_ok=True)
    ladder = Ladder(target, given, folder, arguments.limit)
    passed = ladder.climb()
    if passed and ladder.options == given:
        print("Every stage passed on the mock" if target.is_mock else "Every stage passed")
        if arguments.report is None:
            shutil.rmtree(folder)
        else:
            print(f"The report is in {folder}")
        return 0
    if passed:
        print(f"Every stage passed, but only with fallbacks. Before using hcq: export {VARIABLE}={ladder.options}")
    print(f"Attach the report in {folder} to a bug" if ladder.gpus else "`hcq doctor` checks the set-up")
    return 1


class Ladder:
    """This process never calls a driver, so that every child meets the kernel afresh."""

    def __init__(self, target: Selection, settings: Options, folder: Path, limit: float) -> None:
        self.options = settings  # with the fallbacks that have been needed so far
        self.gpus: list[Candidate] = []
        self._target = target
        self._folder = folder
        self._limit = limit
        self._attempts: list[dict[str, object]] = []
        host = f"hcq {hcq.__version__}, Python {platform.python_version()}, {platform.platform()}"
        (folder / DETAILS).write_text(f"{host}\ndevices: {target.spec or 'all'}\n", "utf-8")

    def climb(self) -> bool:
        """Stop at the first stage whose fallbacks all fail: the GPU may be shared, and later stages would tell less."""
        self._summarize(passed=False)
        self.gpus = self._attempt("drivers", "survey", self.options, self._survey).value or []
        firsts = {gpu.arch: gpu for gpu in reversed(self.gpus)}.values()
        plan = [(stage, [gpu]) for gpu in self.gpus if gpu in firsts for stage in stages.LADDER]
        if len(self.gpus) > 1:
            plan.append((stages.TOGETHER, self.gpus))
        passed = bool(plan) and all(self._stage(stage, gpus) for stage, gpus in plan)
        self._summarize(passed)
        return passed

    def _survey(self, log: TextIO) -> list[Candidate]:
        inventory: Inventory = self._target.survey(RecordingSystem(self._target.system, log))
        print(*inventory.gpus, *inventory.problems, sep="\n", file=log)
        refused = [f"{label(gpu)}: {gpu.problem}" for gpu in inventory.gpus if gpu.problem] + inventory.problems
        if not inventory.usable or (refused and self._target.indices):
            raise hcq.DriverError("\n".join(refused))
        return inventory.usable

    def _stage(self, stage: stages.Stage, gpus: Sequence[Candidate]) -> bool:
        def body(log: TextIO) -> None:
            stage.run(
                Rig(self._target, gpus, RecordingSystem(self._target.system, log), log, self._limit / WAITS_IN_LIMIT)
            )

        subject = f"{label(gpus[0])} {gpus[0].arch}" if len(gpus) == 1 else f"{len(gpus)} GPUs"
        fallbacks = stage.fallbacks if gpus[0].vendor == "nv" else ()
        for settings in dict.fromkeys([self.options, *map(self.options.changed, fallbacks)]):
            outcome = self._attempt(subject, stage.name, settings, body)
            if outcome.error is None:
                self.options = settings
                return True
            if outcome.hung:  # inside the kernel driver, perhaps, which more attempts would not help
                break
        return False

    def _attempt(self, subject: str, name: str, settings: Options, body: Callable[[TextIO], object]) -> Outcome:
        def with_settings(log: TextIO) -> object:
            os.environ[VARIABLE] = str(settings)
            return body(log)

        suffix = f"  with {VARIABLE}={settings}" if str(settings) else ""
        self._append(f"\n==== {subject}: {name}{suffix}")
        started = time.monotonic()
        outcome = isolated(with_settings, self._folder / DETAILS, self._limit)
        seconds = time.monotonic() - started
        line = f"{subject:14} {name:21} {'FAILED' if outcome.error is not None else 'ok':6} {seconds:5.1f} s{suffix}"
        line += "".join(f"\n    {part}" for part in (outcome.error or "").splitlines())
        print(line, flush=True)
        self._append(f"\n---- {line}")
        if outcome.error is not None and not self._target.is_mock and self.gpus:
            self._append(_kernel_log())
        facts = {"gpu": subject, "stage": name, "options": str(settings), "seconds": round(seconds, 2)}
        self._attempts.append(facts | {"error": outcome.error})
        self._summarize(passed=False)
        return outcome

    def _append(self, text: str) -> None:
        with (self._folder / DETAILS).open("a", encoding="utf-8", errors="replace") as file:
            print(text, file=file)

    def _summarize(self, passed: bool) -> None:
        summary = {
            "passed": passed,
            "mock": self._target.is_mock,
            "options": str(self.options),
            "gpus": [asdict(gpu) for gpu in self.gpus],
            "attempts": self._attempts,
        }
        (self._folder / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", "utf-8")


def _kernel_log() -> str:
    """The GPU drivers' latest lines, where this user may read them."""
    lines = []
    with suppress(OSError, subprocess.TimeoutExpired):
        log = subprocess.run(["dmesg"], capture_output=True, text=True, errors="replace", timeout=5).stdout
        lines = [line for line in log.splitlines() if any(name in line for name in ("NVRM", "nvidia", "amdgpu", "kfd"))]
    return "\n".join(["kernel log:", *(lines[-KERNEL_LOG_LINES:] or ["nothing from a GPU driver, or not readable"])])


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to 3600")
