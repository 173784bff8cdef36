"""Runs a function in a process of its own, which may crash or hang without taking the report with it."""

import faulthandler
import multiprocessing
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TextIO

import hcq
from hcq.amd.events import RESET

GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: str | None = None
    stalled: bool = False  # a queue made no progress, but the process could close it
    hung: bool = False  # the process did not end, or the kernel reset the GPU


def isolated(function: Callable[[TextIO], object], report: Path, seconds: float) -> Outcome:
    """`function` is given the report to append to. The child is a fork, so the caller must have no GPU open."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(function, report, sender), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            if not receiver.poll(seconds):
                child.terminate()
                return Outcome(error=f"it did not end within {seconds:g} s; the report shows where it stood", hung=True)
            outcome: Outcome = receiver.recv()
        except EOFError:
            child.join(GRACE_SECONDS)
            code = child.exitcode or 0
            return Outcome(error=f"its process died: {signal.strsignal(-code) if code < 0 else f'status {code}'}")
        finally:
            child.join(GRACE_SECONDS)
            child.kill()
    return outcome


def _serve(function: Callable[[TextIO], object], report: Path, sender: Connection) -> None:
    # Never closed: finalizers and the fault handler write to it until the process ends.
    log = report.open("a", encoding="utf-8", errors="replace", buffering=1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGTERM, log, chain=True)
    try:
        outcome = Outcome(function(log))
    except Exception as error:
        traceback.print_exc(file=log)
        outcome = Outcome(
            error=str(error) if isinstance(error, hcq.Error) else repr(error),
            stalled=any(isinstance(each, hcq.WaitTimeoutError) for each in (error, error.__context__)),
            hung=isinstance(error, hcq.DeviceFaultError) and RESET in str(error),
        )
    log.flush()
    sender.send(outcome)
