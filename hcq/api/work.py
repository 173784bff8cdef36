"""Ordered work as data, and the hook through which a capture takes it instead of a GPU."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from hcq.encoding.expression import Operand
from hcq.errors import UsageError
from hcq.hal.backend import Dimensions

if TYPE_CHECKING:
    import numpy as np

    from hcq.api.buffer import Buffer, Placeholder
    from hcq.api.device import Device
    from hcq.api.program import Program

# A kernel's argument after checking: a buffer, the bits of a number, or a struct.
Argument: TypeAlias = "Buffer | Operand | bytes"


class LaunchWork(NamedTuple):
    device: "Device"
    program: "Program"
    grid: Dimensions
    block: Dimensions
    shared: Operand
    arguments: tuple[Argument, ...]


class CopyWork(NamedTuple):
    dest: "Buffer"
    src: "Buffer"


class FillWork(NamedTuple):
    dest: "Buffer"
    pattern: Operand
    itemsize: int


Work: TypeAlias = LaunchWork | CopyWork | FillWork


class Recorder(Protocol):
    views: list["Buffer"]  # every buffer that has been made over memory from `allocate`

    def add(self, work: Work) -> None: ...

    def allocate(self, device: "Device", nbytes: int, host: bool) -> "Placeholder": ...

    def snapshot(self, device: "Device", array: "np.ndarray") -> "Buffer": ...

    def check(self, condition: Operand) -> None:
        """Evaluate a `bounded` or a `require` at every call, whether or not any work uses its value."""

    def require_disjoint(self, first: "Buffer", second: "Buffer", message: str, *, or_equal: bool = False) -> None: ...


class _Thread(threading.local):
    recorder: Recorder | None = None


current = _Thread()
profiler: Any = None  # while there is one, it submits the work of all threads


def refuse_in_capture(what: str) -> None:
    if current.recorder is not None:
        raise UsageError(f"{what} is not possible during a capture, which runs nothing; do it outside the function")
