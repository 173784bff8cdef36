from collections.abc import Callable
from typing import Any, TypeAlias

from typing_extensions import Buffer

# None when done; else a status, the slot or resource concerned, and a refused step's three 128-bit operands.
Outcome: TypeAlias = tuple[int, int, bytes] | None

STORE_DOORBELL: int

UNUSABLE: int
MISMATCH: int
REFUSED: int
FREED: int
UNSET: int
OVERLAP: int
NO_IMAGE: int
FULL: int
NO_MEMORY: int
BACKLOG: int

SEQUENCE: int
RECORD: int
CONSTANT: int
IDENTITY: int
INTEGER: int
REAL: int
DIMENSIONS: int
ADDRESS: int
POINTER: int
SAME: int
RANGE: int
BYTES: int

ORDERED: int
SUBMISSION: int
INTERNAL: int

FIXED: int
ARGUMENT: int
VIEW: int
CONTAINER: int

def stamp(
    content: bytearray,
    sites: bytearray,
    places: dict[int, Any],
    locate: Callable[[Any], object],
    template_content: bytearray,
    template_sites: bytearray,
    operands: tuple[object, ...],
    alignment: int,
    base: int,
    origin: int | None,
    /,
) -> int: ...
def raise_levels(accesses: Any, ring_of: Any, levels: Any, /) -> None: ...
def find_conflicts(accesses: Any, ring_of: Any, latest: Any, chain_of: Any, leaders: Any, outsiders: Any, /) -> None: ...
def synchronize(ring_of: Any, latest: Any, waits: Any, barriers: Any, /) -> None: ...
def view(address: int, nbytes: int, /) -> memoryview: ...
def address_of(buffer: Buffer, /) -> int: ...
def float_bits(op: str, number: float, /) -> int: ...
def fence() -> None: ...
def divert(on: bool, /) -> None: ...

class Ring:
    index: int
    submitted: int
    def __init__(self, **layout: int) -> None: ...
    def set_template(self, name: str, words: bytes, sites: bytes, /) -> None: ...
    def oldest(self) -> tuple[tuple[str, ...], tuple[int, int, int] | None] | None:
        """The label of the oldest unfinished submission, and a wait in it: the signal's address, goal and value."""

    def skip_to(self, ticket: int, /) -> None: ...

class Context:
    usable: bool
    mapped: bool
    def __init__(self, rings: tuple[Ring, ...], /) -> None: ...
    def completed(self, ring: int, /) -> int: ...
    def pump(self) -> tuple[int, bool]: ...
    def spin_for_signal(self, address: int, value: int, seconds: float, /) -> bool: ...
    def spin_for_tickets(self, tickets: list[tuple[int, int]], seconds: float, /) -> bool: ...

class Domain:
    def __init__(self, context: Context, /) -> None: ...
    def pending(self) -> list[tuple[int, int]]: ...

class Lease:
    block: Any
    def __init__(self, block: Any, domain: Domain, sink: Callable[[Any], None], /) -> None: ...

class Allocation:
    domain: Domain
    address: int
    reach: int
    freed: bool
    captured: bool
    def __init__(self, domain: Domain, device_id: int, reach: int, address: int, /) -> None: ...
    def mark_freed(self) -> None: ...

class Span:
    def __init__(self, allocation: Allocation, address: int, nbytes: int, signature: object, /) -> None: ...

class Executable:
    def __init__(
        self,
        *,
        context: Context,
        usage: Domain,
        content: bytearray,
        user_waits: bytes,
        binders: tuple[tuple[Any, ...], ...],
        order: int,
        in_place: bool,
        data_bytes: int,
        signal_bytes: int,
        rows: list[tuple[str, int, int, int]],
        sites: list[tuple[int, bytes]],
        resources: list[tuple[int, bool, Allocation | Domain | None]],
        command_buffers: list[tuple[Ring, tuple[str, ...], bytes, bool]],
    ) -> None: ...
    def run(self, *arguments: object) -> Outcome: ...
    def update(self, index: object, tag: int, /, *arguments: object) -> Outcome: ...
    def restore(self, index: int, tag: int, /, *arguments: object) -> Outcome: ...
    def evaluate(self, *arguments: object) -> bytes | tuple[int, int, bytes]: ...
    def submit(self) -> Outcome: ...
    def try_submit(self) -> Outcome: ...
    def adopt(self, earlier: Executable, /) -> None: ...
    def add_image(self, address: int, /) -> None: ...
    def snapshot(self) -> bytearray: ...

class Kernel:
    def __init__(self, executables: dict[Any, Any], device_id: int | None, /) -> None: ...
    def __getitem__(self, configuration: tuple[Any, ...], /) -> Callable[..., None]: ...

class Replay:
    _is_native: bool
    _variants: tuple[Any, ...]
    _used_at: int
    def __init__(
        self,
        plain: Executable,
        schedules: dict[bytes, Any],
        closure: bytes,
        result: tuple[tuple[Any, ...], tuple[Any, ...], list[Any]] | None,
        names: tuple[str | None, ...],
        /,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _replay(self, *arguments: object) -> tuple[Outcome, Any, bytes | None]: ...
    def _overlaps(self, *arguments: object) -> bytes | None: ...

class Jit:
    _replays: tuple[Replay, ...]
    _calls: int
    _names: tuple[str | None, ...]
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
