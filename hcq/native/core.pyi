from collections.abc import Callable
from types import EllipsisType, FrameType
from typing import Any, Self, SupportsIndex, TypeAlias, TypeVar

from typing_extensions import Buffer as Bytes

_Item = TypeVar("_Item")
# None when done; else a status, the slot or resource concerned, and a refused step's three 128-bit operands.
Outcome: TypeAlias = tuple[int, int, bytes] | None

STORE_DOORBELL: int
BIN_BLOCKS: int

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
SLOTS: int
CONSTANT: int
IDENTITY: int
INTEGER: int
REAL: int
DIMENSIONS: int
ADDRESS: int
DYNAMIC: int
POINTER: int
SAME: int
RANGE: int
BYTES: int

ORDERED: int
SUBMISSION: int
INTERNAL: int

FIXED: int
RECEIVER: int
ARGUMENT: int
INTEGER_VALUE: int
REAL_VALUE: int
REPEAT: int
VIEW: int
SHAPED_VIEW: int
CONTAINER: int

def repeat_launch(launch: Any, columns: list[list[Any]], places: list[int], nodes: list[Any], /) -> None: ...
def introduce(launch_type: type, view_type: type, /) -> None: ...
def find_kinds(nodes: list[_Item], /) -> tuple[list[_Item], bytes]: ...
def pick(items: list[_Item], indices: Any, /) -> list[_Item]: ...
def list_uses(nodes: list[Any], modes: list[bytes | None], accessed: Any, /) -> tuple[list[Any], bytes]: ...
def describe_views(views: list[Any], /) -> tuple[list[Any], bytes, bytes, dict[Any, int], float, int]: ...
def find_ring_masks(uses: Any, ranges: Any, ring_of: Any, roots: list[Any], /) -> dict[Any, int]: ...
def find_cells(uses: Any, ranges: Any, bases: Any, positions: Any, /) -> bytes: ...
def sort_addresses(views: list[Any], /) -> bytes: ...
def raise_levels(accesses: Any, ring_of: Any, levels: Any, /) -> None: ...
def find_conflicts(
    accesses: Any, ring_of: Any, latest: Any, chain_of: Any, leaders: Any, outsiders: Any, /
) -> None: ...
def synchronize(ring_of: Any, latest: Any, waits: Any, barriers: Any, /) -> bool: ...
def view(address: int, nbytes: int, /) -> memoryview: ...
def address_of(buffer: Bytes, /) -> int: ...
def float_bits(op: str, number: float, /) -> int: ...
def fence() -> None: ...
def divert(recorder: Recorder | None, /) -> None: ...
def divert_all_threads(on: bool, /) -> None: ...
def note_collection(phase: str, details: object, /) -> None: ...
def intercept(handler: Any, own_folder: str, answerers: set[Any], /) -> None: ...
def trace_other_threads(function: object, wanted: bool, /) -> None: ...
def begin_muting(own_folder: str, api_folder: str, /) -> None: ...
def filter_tracing() -> None: ...
def end_muting() -> None: ...
def in_collection() -> bool: ...
def is_plain_key(key: object, /) -> bool: ...

_Index: TypeAlias = slice | SupportsIndex | EllipsisType | None

class Ring:
    index: int
    submitted: int
    def __init__(self, **layout: int) -> None: ...
    def set_template(self, name: str, words: bytes, sites: bytes, data_bytes: int, /) -> None: ...
    def oldest(self) -> tuple[tuple[str, Any], tuple[int, int, int] | None] | None:
        """The label of the oldest unfinished submission, and a wait in it: the signal's address, goal and value."""

    def skip_to(self, ticket: int, /) -> None: ...

class Context:
    usable: bool
    mapped: bool
    def __init__(self, rings: tuple[Ring, ...], spare: int, /) -> None: ...
    def add(self, ring: Ring, /) -> bool:
        """False if it has had as many as it had spare places for."""

    def completed(self, ring: int, /) -> int: ...
    def pump(self) -> tuple[int, bool]: ...
    def spin_for_signal(self, address: int, value: int, seconds: float, /) -> bool: ...
    def spin_for_tickets(self, tickets: list[tuple[int, int]], seconds: float, /) -> bool: ...

class Domain:
    def __init__(self, context: Context, /) -> None: ...
    def pending(self) -> list[tuple[int, int]]: ...
    def pending_ordered(self) -> list[tuple[int, int]]: ...

class Block:
    segment: Any
    domain: Domain
    address: int
    nbytes: int
    used_bytes: int
    is_leased: bool
    allocation: Allocation | None
    def __init__(self, segment: object, address: int, nbytes: int, domain: Domain, /) -> None: ...
    def blocker(self) -> tuple[int, int] | None:
        """The ring and ticket of some work that may still touch it, once its lease has gone."""

class Allocation:
    domain: Domain
    owner: int | None
    device_id: int
    lease: object  # whoever holds it keeps the memory, also past `free`
    segment: Any  # None once it is released
    address: int
    nbytes: int
    reach: int
    host: bool
    freed: bool
    captured: bool
    def __init__(
        self, block: Block, nbytes: int, owner: int | None, device_id: int, sink: Bin | Callable[[Block], None], /
    ) -> None: ...
    def free(self) -> None: ...
    def release(self) -> None:
        """For memory that no recording holds. Dropping it is not enough: a traceback may keep the frame."""

class Bin:
    capacity: int
    def __init__(self, owner: int | None, device_id: int, overflow: Callable[[Block], None], /) -> None: ...
    def take(self, nbytes: int, /) -> Allocation | None: ...
    def stock(self, blocks: list[Block], /) -> None: ...
    def close(self) -> None: ...

class Span:
    def __init__(self, allocation: Allocation, address: int, nbytes: int, signature: object, /) -> None: ...

class Buffer(Span):
    _view: Any
    _type: Any  # None for a stand-in
    _capture: Any
    _argument: Any
    def __getitem__(self, key: _Index | tuple[_Index, ...], /) -> Self: ...
    def _recall(self, *key: object) -> Self | None: ...
    def _store(self, array: object, /) -> bool: ...

class BufferType:
    nbytes: int
    bin: Bin | None
    def __init__(self, cls: type, nbytes: int, row_bytes: int, length: int, known: dict[Any, Any], /) -> None: ...
    def allocate(self) -> Any: ...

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
        sites: list[tuple[int, bytearray]],
        resources: list[tuple[int, bool, Allocation | Domain | None]],
        held: dict[Allocation, int],
        command_buffers: list[tuple[Ring, tuple[str, Any], bytes, bytes, bool]],
    ) -> None: ...
    def run(self, *arguments: object) -> Outcome: ...
    def try_run(self, *arguments: object) -> bool: ...
    def update(self, index: object, tag: int, /, *arguments: object) -> Outcome: ...
    def restore(self, index: int, tag: int, /, *arguments: object) -> Outcome: ...
    def evaluate(self, *arguments: object) -> bytes | tuple[int, int, bytes]: ...
    def submit(self) -> Outcome: ...
    def try_submit(self) -> Outcome: ...
    def relocate(self, slot: int, resource: int, allocation: Allocation | None, /) -> None: ...
    def adopt(self, earlier: Executable, skipped: set[int], /) -> None: ...
    def release(self) -> None: ...
    def inputs(self, binder: int, /) -> tuple[bytes, tuple[Any, ...]]: ...
    def add_image(self, address: int, /) -> None: ...
    def snapshot(self) -> bytearray: ...

class Section:
    content: bytearray
    sites: bytearray
    cuts: list[int]  # in words: where its commands may be split, at the ring's end or between indirect buffers
    def __init__(
        self, places: dict[object, Any], locate: Callable[[Any], object], expression: type, piece_bytes: int, /
    ) -> None: ...
    def place(self, template: Section, operands: tuple[object, ...], alignment: int, base: int = 0, /) -> int:
        """Append a template of data, and return its offset. The GPU finds this section at the slot `base`.

        An operand is an integer or an expression, of which a blank takes the bits that fit; bytes; a tuple of 64-bit
        words; a view with a constant address; or something that the slot table has a `name` for.
        """
    def stamp(self, template: Section, operands: tuple[object, ...], origin: int = 0, base: int = 0, /) -> None:
        """Append a template of commands, never split. Its addresses in the image count from `origin` past `base`."""
    def stamp_run(
        self,
        data: Section,
        dispatches: list[Any],
        arguments: list[tuple[object, ...]],
        barriers: list[int],
        start: int,
        stop: int,
        tables: list[dict[Any, Any]],
        state: int,
        learn: Callable[[int, Any, int], object],
        number: int,
        gate: object,
        /,
    ) -> int:
        """For hcq/amd/runs.py. Returns the last state."""
    def append_packet(self, words: bytes, /) -> int:
        """Append constant words, which are never split, and return their offset."""

class Recorder:
    base: FrameType | None
    context: Context
    def __init__(
        self,
        capture: object,
        nodes: list[Any],
        closure: list[Any],
        precedents: dict[Any, Any],
        ordinary: dict[int, object],
        /,
    ) -> None: ...
    def take(self, *buffers: object) -> tuple[Any, ...] | None:
        """Their views, if the captured function may use them and they are contiguous; None if that takes Python."""

class Kernel:
    def __init__(self, executables: dict[Any, Any], device_id: int | None, /) -> None: ...
    def __getitem__(self, configuration: tuple[Any, ...], /) -> Callable[..., None]: ...

class Replay:
    _is_native: bool
    _pinned: tuple[tuple[int, Any], ...]
    _answers: bytes
    _has_asked: bool
    _variants: tuple[Any, ...]
    _used_at: int
    def __init__(
        self,
        plain: Executable,
        schedules: dict[bytes, Any],
        closure: bytes,
        result: tuple[tuple[Any, ...], tuple[Any, ...]],
        naming: tuple[Any, ...] | None,
        /,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def _result(self, *arguments: object) -> tuple[Outcome, Any]: ...
    def _replay(self, *arguments: object) -> tuple[Outcome, Any, bytes | None]: ...
    def _overlaps(self, *arguments: object) -> bytes | None: ...

class Jit:
    _replays: tuple[Replay, ...]
    _calls: int
    _naming: tuple[Any, ...] | None
    def _try(self, *arguments: object) -> bool: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
