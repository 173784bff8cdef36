"""The selftest's report. It grows on disk as the stages run, so that it outlives a machine that locks up."""

import json
import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import hcq
from hcq.cli.inventory import Selection, label
from hcq.cli.selftest.settings import Settings
from hcq.hal.backend import Candidate

DETAILS, SUMMARY = "selftest.txt", "selftest.json"


@dataclass
class Attempt:
    gpu: str
    stage: str
    assignments: str  # of the options that differ from their defaults
    seconds: float = 0.0
    error: str | None = None
    note: str | None = None

    def __str__(self) -> str:
        line = f"{self.gpu:14} {self.stage:21} {'ok' if self.error is None else 'FAILED':6} {self.seconds:5.1f} s"
        if self.assignments:
            line += f"  with {self.assignments}"
        return "\n    ".join([line, *(self.error or self.note or "").splitlines()])

    def as_json(self) -> dict[str, object]:
        facts = asdict(self)
        facts["options"] = ",".join(each.partition("=")[2] for each in facts.pop("assignments").split())
        return facts


class Report:
    """One file, with the logs of what failed; or a folder, with every log and a summary for programs."""

    def __init__(self, destination: str | None, target: Selection) -> None:
        self.path, self._is_folder = _prepare(destination)
        self.log = self.path / DETAILS if self._is_folder else self.path
        self.gpus: list[Candidate] = []
        self.verdict = ""
        self._target = target
        self._lines: list[str] = []
        self._attempts: list[Attempt] = []
        self._skipped: list[dict[str, str]] = []
        self._versions = (
            f"hcq {hcq.__version__}, Python {platform.python_version()}, numpy {np.__version__}, {platform.platform()}"
        )
        self._heading = f"{self._versions}\ndevices: {target.spec or 'all'}\n"
        self.log.write_text(self._heading, "utf-8")
        self._start_of_attempt = 0
        if self._is_folder:
            (self.path / SUMMARY).unlink(missing_ok=True)

    def append(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8", errors="replace") as file:
            print(text, file=file)

    def begin(self, attempt: Attempt) -> None:
        self._start_of_attempt = self.log.stat().st_size
        self.append(f"\n==== {attempt.gpu}: {attempt.stage} {attempt.assignments}".rstrip())

    def end(self, attempt: Attempt, *, keep_log: bool) -> None:
        self._attempts.append(attempt)
        if attempt.error is None and not (keep_log or self._is_folder):
            os.truncate(self.log, self._start_of_attempt)
        self._announce(str(attempt))

    def skip(self, subject: str, stages: Sequence[str]) -> None:
        self._skipped += [{"gpu": subject, "stage": stage} for stage in stages]
        if stages:
            self._announce(f"{subject:14} hung, so these are skipped: {', '.join(stages)}")

    def finish(self, passed: bool, verdict: str, settings: Settings) -> None:
        """Put the summary before the logs."""
        self.verdict = verdict
        logs = self.log.read_text("utf-8", "replace").removeprefix(self._heading)
        summary = {
            "passed": passed,
            "verdict": verdict,
            "versions": self._versions,
            "mock": self._target.is_mock,
            "options": settings.environment["HCQ_NV"],
            "environment": settings.environment,
            "gpus": [asdict(gpu) for gpu in self.gpus],
            "attempts": [attempt.as_json() for attempt in self._attempts],
            "skipped": self._skipped,
        }
        if self._is_folder:
            (self.path / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
        if self.log.suffix == ".json":
            text = json.dumps(summary | {"log": logs.splitlines()}, indent=2) + "\n"
        else:
            text = "\n".join([self._heading, *self._topology(), "", *self._lines, verdict, logs])
        self.log.write_text(text, "utf-8", "replace")

    def _topology(self) -> Iterator[str]:
        for gpu in self.gpus:
            details = ", ".join(f"{name} {value}" for name, value in gpu.details.items())
            yield f"{label(gpu)} {gpu.arch} {gpu.name}: {details}"

    def _announce(self, line: str) -> None:
        print(line, flush=True)
        self._lines.append(line)
        self.append(f"---- {line}")


def _prepare(destination: str | None) -> tuple[Path, bool]:
    """The report's place, and whether it is a folder."""
    if destination is None:
        fd, name = tempfile.mkstemp(prefix="hcq-selftest-", suffix=".txt")
        os.close(fd)
        return Path(name), False
    path = Path(destination)
    if path.is_dir() or destination.endswith("/") or not (path.suffix or path.exists()):
        path.mkdir(parents=True, exist_ok=True)
        return path, True
    if path.exists() and not path.is_file():
        raise hcq.UsageError(f"--report takes a file or a folder, and {destination} is neither; try report.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path, False
