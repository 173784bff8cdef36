"""The host's end of device printf and assert, for one GPU. hcq_console.h is the device's, and has the layouts."""

import codecs
import io
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

import numpy as np

from hcq.errors import DeviceAssertionError, DeviceFaultError, UsageError
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.printf import WORD_BYTES, Arguments, render

VARIABLE = "HCQ_PRINTF_BYTES"
DEFAULT_BYTES = 4 << 20
SIZES = [1 << bits for bits in range(12, 31)]

_STATE = struct.Struct("<QQ40x")  # the mailbox's address and the ring's capacity; then counters
_FAILURE = struct.Struct("<8I1024s1024s1024s")
_CONSUMED, _DROPPED, _FAILURE_START = range(3)  # words of the mailbox
_RING_START = _FAILURE_START + _FAILURE.size // WORD_BYTES
_COMPLETE = 1 << 32


class _Cause(IntEnum):
    NONE = 0
    ASSERTION = 1
    BULK_COPY_IN_CLUSTER = 2


class Console:
    """Its owner uploads `first_state()` to `state`, whose address is what modules are linked with."""

    def __init__(self, allocate: Callable[..., Allocation]) -> None:
        self.nbytes = _ring_bytes()
        self.state = allocate(_STATE.size)
        self._mailbox = allocate(WORD_BYTES * _RING_START + self.nbytes, host=True, own=True)
        self._words = core.view(self._mailbox.address, self._mailbox.nbytes).cast("Q")
        np.asarray(self._words).fill(0)
        self._ring = self._words[_RING_START:]
        self._cause = self._words[_FAILURE_START:].cast("B").cast("I")[:1]
        self._position = 0  # words that have been read, of all time
        self._dropped = 0  # messages that the user has heard of
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span two messages
        self._lock = threading.RLock()

    def first_state(self) -> bytes:
        return _STATE.pack(self._mailbox.address, len(self._ring))

    def failure(self) -> DeviceFaultError | None:
        if self._cause[0] == _Cause.NONE:
            return None
        core.fence()
        cause, line, *place, expression, file, function = _FAILURE.unpack_from(self._words[_FAILURE_START:])
        block, thread = tuple(place[:3]), tuple(place[3:])
        where = f"block {block}, thread {thread}"
        if cause == _Cause.BULK_COPY_IN_CLUSTER:
            return DeviceFaultError(
                f"{where} made a bulk copy into another block of its cluster, which on this chip takes a routine of "
                "libcuda's; let each block copy its own data"
            )
        expression, file, function = map(_text, (expression, file, function))
        parts = f"{file}:{line}", function, f"assertion `{expression}` failed in {where}"
        error = DeviceAssertionError(": ".join(filter(None, parts)))
        vars(error).update(expression=expression, file=file, function=function, line=line, block=block, thread=thread)
        return error

    def forward(self, *, is_last: bool = False) -> None:
        """Print the messages that are complete. Only at the last does it pass over one that is not."""
        with self._lock:
            if self._ring[self._position % len(self._ring)] or is_last:
                self.print(piece for message in self._take(is_last) for piece in render(message.text(), message))
            if self._words[_CONSUMED] != self._position:
                self._give_back()
            if count := self._words[_DROPPED] - self._dropped:
                self._dropped += count
                self.report_dropped(f"{count:,} message" + ("" if count == 1 else "s"))

    def print(self, pieces: Iterable[bytes]) -> None:
        stream = sys.stdout or io.StringIO()  # a program without a terminal may have none
        encoding = getattr(stream, "encoding", None) or "utf-8"
        for piece in filter(None, pieces):
            stream.write(self._decoder.decode(piece).encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()

    def report_dropped(self, amount: str) -> None:
        self.print(
            [
                f"hcq: device printf dropped {amount}, since its buffer of {self.nbytes:,} bytes was full; "
                f"synchronize more often, or set {VARIABLE}\n".encode()
            ]
        )

    def _take(self, is_last: bool) -> Iterator[Arguments]:
        ring, end = self._ring, self._words[_CONSUMED] + len(self._ring)
        while self._position < end:
            header = ring[self._position % len(ring)]
            start, length = self._position, min(header % _COMPLETE, end - self._position)
            if header >= _COMPLETE and length:
                core.fence()
                self._position += length
                body = ring[(start + 1) % len(ring) :][: length - 1]
                yield Arguments(body.tobytes() + ring[: length - 1 - len(body)].tobytes())
            elif not is_last:
                return
            else:
                self._position += length or self._zeros_ahead(end)

    def _zeros_ahead(self, end: int) -> int:
        """The room of a thread that had not yet written anything, or else the rest of the ring."""
        ahead = np.roll(np.asarray(self._ring) != 0, -self._position)[1 : end - self._position]
        return 1 + int(ahead.argmax() if ahead.any() else len(ahead))

    def _give_back(self) -> None:
        """It can be repeated, if Ctrl-C cuts it short."""
        ring, consumed = np.asarray(self._ring), self._words[_CONSUMED]
        start = consumed % len(ring)
        stop = start + self._position - consumed
        ring[start:stop] = ring[: max(stop - len(ring), 0)] = 0
        core.fence()
        self._words[_CONSUMED] = self._position


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def _ring_bytes() -> int:
    setting = os.environ.get(VARIABLE) or str(DEFAULT_BYTES)
    if setting not in map(str, SIZES):
        raise UsageError(f"{VARIABLE} is {setting!r}, but it takes a power of two from {SIZES[0]} to {SIZES[-1]}")
    return int(setting)
