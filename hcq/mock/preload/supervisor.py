"""Starts the program, and prints what its mocks report."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from hcq.errors import DriverError, UsageError
from hcq.mock.options import ARCHS, parse_gpus
from hcq.mock.preload.folder import LIBRARY, Folder

POLL_SECONDS = 0.1
CANNOT_RUN, NOT_FOUND, KILLED = 126, 127, 128  # as a shell has them
FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
FORWARDED = (*FROM_TERMINAL, signal.SIGTERM, signal.SIGHUP)


def run(command: Sequence[str], gpus: str, trace: str | None = None, **options: Any) -> int:
    """The program's exit status, or 1 if that is 0 and a mock has reported something. `options` are `Machine`'s."""
    if others := sorted(set(parse_gpus(gpus)) - set(ARCHS["amd"])):
        raise UsageError(f"other programs run only on AMD's mock GPUs, and {others[0]} is not one")
    if platform.libc_ver()[0] != "glibc":
        raise DriverError("running another program on the mock takes the GNU C library")
    if trace:
        trace = os.path.abspath(trace)
        open(trace, "w").close()
    if _is_static(shutil.which(command[0])):
        _say(f"{command[0]} is linked statically, so only the programs that it starts can see the mock GPUs")
    with tempfile.TemporaryDirectory(prefix="hcq-mock-") as path:
        folder = Folder(path)
        folder.prepare(gpus, options, trace)
        return _supervise(command, folder)


def _supervise(command: Sequence[str], folder: Folder) -> int:
    with _catching_signals() as caught:
        try:
            program = subprocess.Popen(command, env=_environment(folder), close_fds=False)
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
        try:
            with folder.failures.open(errors="replace") as failures:
                has_failed = _relay(program, failures, caught)
        finally:
            program.kill()  # if it still runs, since its folder is about to go
    return KILLED - program.returncode if program.returncode < 0 else program.returncode or int(has_failed)


def _say(text: str) -> None:
    print(f"hcq mock: {text}", file=sys.stderr, flush=True)


def _is_static(path: str | None) -> bool:
    with suppress(OSError, ELFError), open(path or "", "rb") as file:
        return not any(ELFFile(file).iter_segments("PT_INTERP"))
    return False


def _environment(folder: Folder) -> dict[str, str]:
    """The library comes last, so that what it passes on goes to libc. That of an outer run is left out."""
    others = [name for name in os.environ.get("LD_PRELOAD", "").replace(":", " ").split() if LIBRARY not in name]
    return os.environ | {
        "LD_PRELOAD": ":".join([*others, str(folder.library)]),
        "ASAN_OPTIONS": f"verify_asan_link_order=0:{os.environ.get('ASAN_OPTIONS', '')}",  # it asks to come first
    }


def _relay(program: "subprocess.Popen[bytes]", failures: TextIO, signals: list[int]) -> bool:
    has_failed = has_ended = False
    while not has_ended:
        while signals:
            program.send_signal(signals.pop(0))
        with suppress(subprocess.TimeoutExpired):
            program.wait(POLL_SECONDS)
            has_ended = True
        for line in failures.read().splitlines():
            _say(line)
            has_failed = True
    return has_failed


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Those that are for the program, which may run before `Popen` returns. It inherits those that are ignored."""

    def catch(number: int, _frame: object) -> None:
        if number not in FROM_TERMINAL or not _is_in_foreground():  # or else the program has had it too
            caught.append(number)

    caught: list[int] = []
    heeded = [number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, catch) for number in heeded}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
