"""What a vendor package provides. Backends are thin: all that they are given has been validated.

Addresses are the same on the CPU and on every GPU.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from hcq.compiler.binary import KernelCode
from hcq.encoding.expression import Operand
from hcq.encoding.image import Recording
from hcq.errors import UsageError
from hcq.hal.box import Box, BoxLimits
from hcq.hal.indirect import GridSource
from hcq.native import core

Engine: TypeAlias = Literal["compute", "copy"]
Dimensions: TypeAlias = tuple[Operand, Operand, Operand]

GRID_BARRIER_BYTES = 64
MOST_UNROLLED_BYTES = 256 << 20


@dataclass(frozen=True)
class Candidate:
    """A GPU that a survey found. `problem` says why it cannot be used, with the remedy."""

    vendor: str
    index: int  # as in "nv:0,2": among the GPUs that the vendor's environment variables leave visible
    arch: str
    name: str
    integrated: bool = False
    problem: str | None = None
    details: dict[str, object] = field(default_factory=dict, compare=False)  # JSON values, for `hcq devices`


@dataclass(frozen=True)
class Limits:
    block: tuple[int, int, int]
    grid: tuple[int, int, int]
    shared_bytes: int  # static and dynamic together, for one block
    threads_in_dimension: int  # of grid times block
    cluster: int = 0  # the most blocks in one; 0 for a chip without clusters
    has_tensor_maps: bool = False


@dataclass(frozen=True, kw_only=True)
class RingSpec:
    """A mapped ring of command words. The native core writes it; packets never cross its end."""

    words: int  # address
    nwords: int  # a power of two
    write_pointer: int  # address
    doorbell: int  # address
    call_words: int  # the longest buffer that the engine can run in place; 0 if commands must be copied to the ring


@dataclass(frozen=True, kw_only=True)
class DirectRingSpec(RingSpec):
    """The engine reads the words itself. Pointers and doorbell have 64 bits and count `1 << pointer_shift` a word."""

    read_pointer: int  # address; it may wrap at the ring's size
    pointer_shift: int
    nop: int  # a one-word packet, for padding
    alignment: int  # in words: each submission ends on a multiple


@dataclass(frozen=True, kw_only=True)
class PacketRingSpec(RingSpec):
    """The engine reads packets of one length, each as soon as its first word is valid. So that one is written last.

    The 64-bit pointers count packets, and the doorbell takes the index of the last.
    """

    PACKET_WORDS: ClassVar[int] = 16

    read_pointer: int  # address
    skipped: int  # a packet whose first 16 bits are these is replaced by `nop` and zeros
    nop: int


@dataclass(frozen=True, kw_only=True)
class FifoRingSpec(RingSpec):
    """The engine reads 64-bit entries, `address | nwords << length_shift`, that point at words.

    The 32-bit write pointer is the index of the next entry; it is read back before `token` goes to the doorbell.
    """

    entries: int  # address
    nentries: int  # a power of two
    length_shift: int
    token: int
    read_back: bool  # needed when the write pointer is across the BAR


class RingWords(NamedTuple):
    """Addresses of 32-bit words that belong to one ring, and start at zero."""

    progress: int  # see `Gpu.running_launch`
    dummy: int  # for a packet that must write somewhere


class LaunchConfig(NamedTuple):
    grid: Dimensions  # in blocks
    block: Dimensions
    shared: Operand  # dynamic bytes


@dataclass(eq=False, slots=True)
class Dispatch:
    """A launch without its arguments. A constant grid has no zero; a symbolic one may, and then nothing may run."""

    code: KernelCode
    module_address: int
    config: LaunchConfig
    cluster: tuple[int, ...] = ()  # its blocks along each axis, which divide the grid
    # Of a cooperative launch, whose blocks are all resident: the address of `GRID_BARRIER_BYTES` of VRAM. They start as
    # zeros, and the cooperative launches of a GPU share them, one after the other.
    grid_barrier: int = 0


# Encoders know a dispatch by its identity, so equal ones are to be one object.
constant_dispatch = functools.lru_cache(maxsize=4096)(Dispatch)


class Launches(NamedTuple):
    """Launches in their ring's order, as columns.

    Their *needs* are what each takes from the barriers before it: to follow its *leader* and all that that one follows,
    and to follow all up to its *outsider*. Those are numbered as the recording counts its launches, with -1 for none,
    and no two launches have one leader. With needs, an encoder may let a launch pass all other earlier work.
    """

    dispatches: list[Dispatch]  # the same object again where possible: each is encoded once
    arguments: list[tuple[object, ...]]  # operands of a stamp, one for each parameter
    barriers: list[int]  # whether one comes before it
    needs: tuple[Sequence[int], Sequence[int]] | None = None  # the leaders and the outsiders


def are_constant(grid: Dimensions, block: Dimensions, shared: Operand) -> bool:
    (grid_x, grid_y, grid_z), (x, y, z) = grid, block
    return int is type(grid_x) is type(grid_y) is type(grid_z) is type(x) is type(y) is type(z) is type(shared)


@dataclass(frozen=True)
class Fault:
    description: str  # in the vendor's terms
    address: int | None = None


class Encoder(ABC):
    """Appends the packets of one engine to `out`. It may remember what it has emitted, to emit less.

    Launches, copies and fills may overlap each other unless a `barrier` stands between them. A recording starts on
    an idle engine with fresh caches, and knows nothing else of the engine's state. `begin`, `wait`, `call` and
    `finish` also make the ring's own templates, where an operand can only be offset and shifted, and data is copied to
    the ring's arena at each use.
    """

    def __init__(self, out: Recording) -> None:
        self.out = out

    @abstractmethod
    def begin(self) -> None:
        """Start a submission: finish all earlier work, drop stale caches (of code too), point at the scratch."""

    @abstractmethod
    def finish(self, address: Operand, value: Operand) -> None:
        """End a submission, whatever it held: `signal`, and wake a sleeping host."""

    @abstractmethod
    def wait(self, address: Operand, value: Operand) -> None:
        """Hold later commands until the 32 bits at `address` are at least `value`, unsigned."""

    @abstractmethod
    def acquire(self) -> None:
        """After waits: let later commands see what the host and other engines wrote."""

    @abstractmethod
    def signal(self, address: Operand, value: Operand) -> None:
        """Store exactly 32 bits once all earlier work has ended and is visible to all."""

    @abstractmethod
    def timestamp(self, address: Operand) -> None:
        """Once earlier work has ended, store the time within the 16 bytes at `address`, which is aligned to 32."""

    @abstractmethod
    def barrier(self) -> None:
        """Later work starts after earlier work and sees its writes. Emits nothing if there is none."""

    @abstractmethod
    def memory_barrier(self) -> None:
        """Unconditionally finish earlier work, write caches back and drop them."""

    @abstractmethod
    def raw(self, words: Sequence[int]) -> None:
        """The user's own packets. Afterwards nothing is known of the engine's state."""

    @abstractmethod
    def close(self) -> None:
        """Emit whatever was held back. Nothing is recorded after this."""


class ComputeEncoder(Encoder):
    def expect(self, launches: int) -> None:
        """A hint, before any command: the recording will run about so many launches. It may add constant slots."""

    def launch(self, launch: Dispatch, arguments: tuple[object, ...] = ()) -> None:
        self.launch_run(Launches([launch], [arguments], [False]), range(1))

    @abstractmethod
    def launch_run(self, launches: Launches, run: range) -> None:
        """A run may have thousands, but a cooperative launch is alone. The barrier before the first is the caller's.

        In a recording of several launches, the GPU's `running_launch` tells which one is running: 0 before and after
        the recording, else the count of launches before it (where launches overlap, before one of those).
        """

    @abstractmethod
    def launch_indirect(
        self, launch: Dispatch, arguments: tuple[object, ...], preparer: Dispatch, source: GridSource
    ) -> None:
        """With the grid of `source`, after all earlier work. It counts as one launch."""

    @abstractmethod
    def call(self, address: Operand, nwords: Operand) -> None:
        """Run commands in place. Only a `DirectRingSpec` takes a packet for that."""

    def post(self, address: Operand) -> None:
        """`signal` a 1, in a word that only `clear` lowers."""
        self.signal(address, 1)

    @abstractmethod
    def clear(self, address: Operand) -> None:
        """Store 32 zero bits, ahead of any later signal. It need not wait for earlier launches."""

    @abstractmethod
    def flush(self) -> None:
        """Finish earlier work, and let the engine itself, like later launches, see what any engine has written."""

    @abstractmethod
    def gate(self, address: Operand | None) -> None:
        """Have later launches run only if the gate there is open; with None, always. Other commands always run.

        A *gate* is 32 bytes of host memory, aligned to 32, in which the first 64 bits are 1 if it is open and 0 if not,
        and the 64 at byte 16 are zero. Only the last launch that it governs may change it, and a `flush` must follow.
        """


class BranchingEncoder(ComputeEncoder):
    """Of a GPU that `can_branch`. The engine is to be flushed before each of these blocks, and at its end."""

    @abstractmethod
    def only_if(self, gate: Operand) -> AbstractContextManager[None]:
        """Skip all commands in the block unless the gate is open."""

    @abstractmethod
    def while_open(self, gate: Operand) -> AbstractContextManager[None]:
        """Run the block's commands for as long as the gate is open before them."""


class UnrollingEncoder(ComputeEncoder):
    """Of any other GPU."""

    @abstractmethod
    def repeat(self, rounds: int) -> AbstractContextManager[None]:
        """Emit the block's commands so many times, at least once. The engine is to be flushed before it and at its end.

        The rounds share their launches' data, and no site in them follows an argument.
        """


def check_unrolled_size(arch: str, rounds: int, round_bytes: int) -> None:
    if (nbytes := rounds * round_bytes) > MOST_UNROLLED_BYTES:
        raise UsageError(
            f"{arch} cannot branch, and {rounds:,} rounds of this while_loop take {nbytes:,} bytes of commands, "
            f"where {MOST_UNROLLED_BYTES:,} is the limit; lower at_most"
        )


class CopyEncoder(Encoder):
    @abstractmethod
    def copy(self, dest: Operand, src: Operand, nbytes: Operand, most: int) -> None:
        """Copy disjoint ranges of any alignment. `nbytes` is from 0 to `most`, which fixes the number of pieces."""

    @abstractmethod
    def fill(self, dest: Operand, pattern: Operand, itemsize: int, nbytes: Operand, most: int) -> None:
        """Repeat the unsigned `pattern` of 1, 2, 4 or 8 bytes. `dest` and `nbytes` are multiples of `itemsize`."""

    @abstractmethod
    def copy_box(self, box: Box) -> None:
        """One packet, within the GPU's `box_limits`. Its ends share no byte."""

    def fill_box(self, box: Box, pattern: Operand, itemsize: int) -> None:
        """Likewise, as `fill`, where the limits say that it can."""
        raise NotImplementedError


class Gpu(ABC):
    """An open GPU. A call that fails for lack of memory raises `OutOfMemoryError` and leaks nothing."""

    vendor: str
    arch: str
    name: str
    location: str  # its vendor, and then what tells it from the machine's other GPUs in any process
    limits: Limits
    box_limits: BoxLimits
    finishes_despite_faults = False  # a faulted submission may still signal, so success needs a look at `fault`
    can_branch = False  # whether its compute encoder is a `BranchingEncoder`, or else an `UnrollingEncoder`
    copies_by_kernel = False  # whether large copies within its VRAM are to be launches
    has_coherent_links = False  # whether a running kernel sees what peers write to VRAM from `allocate_coherent`
    max_signal_value = 2**32 - 1  # the largest that its waits compare correctly
    # The copy engines for writes to other GPUs, by their locations, and under None to host memory. A peer is listed
    # once its memory has been mapped here, unless the copy ring's engine serves it as well.
    link_engines: dict[str | None, int]
    most_link_engines: int

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Return the address of new VRAM that holds data or code. `nbytes` is a multiple of 2 MiB."""

    def allocate_coherent(self, nbytes: int) -> int:
        """`allocate`, for VRAM that running kernels poll while peers write to it."""
        return self.allocate(nbytes)

    def allocate_for_launches(self, nbytes: int) -> int:
        """`allocate`, for VRAM that is to hold a launch's descriptor and arguments. It stays until the GPU closes."""
        return self.allocate(nbytes)

    @abstractmethod
    def free(self, address: int) -> None:
        """Unmap idle VRAM from this GPU and its peers, and give it back."""

    @abstractmethod
    def memory_info(self) -> tuple[int, int]:
        """The free and the total bytes of its VRAM."""

    @abstractmethod
    def map_peer(self, owner: "Gpu", address: int) -> bool:
        """Map here what `owner`, of the same driver, allocated. False if the two have no link."""

    @abstractmethod
    def export(self, address: int) -> int:
        """A file of the `System` that stands for a whole allocation, and keeps its memory."""

    @abstractmethod
    def open_export(self, fd: int, nbytes: int, owner: str) -> int | None:
        """Map here what the GPU at the location `owner` has exported, until `free`. None if it is out of reach."""

    @abstractmethod
    def create_ring(self, engine: Engine, nbytes: int) -> RingSpec:
        """A hardware queue, ready for submissions. `nbytes` is a power of two, at least 4096."""

    @abstractmethod
    def create_link_ring(self, engine: int, nbytes: int) -> RingSpec:
        """A copy ring on one of the `link_engines`."""

    def packet_format(self, engine: Engine) -> str:
        """Of such a ring, as `hcq.decode` names it."""
        return self.vendor

    def running_launch(self, ring: RingSpec, own: RingWords) -> int:
        """See `ComputeEncoder.launch`."""
        return core.view(own.progress, 4).cast("I")[0]

    @abstractmethod
    def compute_encoder(self, out: Recording, own: RingWords) -> ComputeEncoder: ...

    @abstractmethod
    def copy_encoder(self, out: Recording, own: RingWords) -> CopyEncoder: ...

    @abstractmethod
    def resident_blocks(self, code: KernelCode, block: Dimensions, shared: Operand, cluster: int) -> Operand:
        """How many of these blocks the whole chip is sure to hold at once, in clusters of this many."""

    @abstractmethod
    def scratch_bytes(self, code: KernelCode) -> int:
        """The VRAM that the whole chip needs as scratch to run this kernel; 0 for none."""

    @abstractmethod
    def use_scratch(self, address: int, code: KernelCode) -> None:
        """Have later submissions use this block, of `scratch_bytes(code)`. It serves kernels that need less, too."""

    def use_printf_buffer(self, address: int) -> None:  # noqa: B027
        """Give it to the launches that are encoded from now on, if their modules have `printf_formats`."""

    @abstractmethod
    def read_timestamp(self, address: int) -> int:
        """What `timestamp` stored there, on the clock of `time.monotonic_ns`."""

    @abstractmethod
    def sleep(self, seconds: float) -> None:
        """Release the GIL for at most this long; less if a submission finishes and the GPU can tell."""

    @abstractmethod
    def fault(self) -> Fault | None:
        """What has stopped this GPU's queues, if anything has. Cheap, and never blocks."""


class Driver(ABC):
    """One vendor's share of a `Devices`. Calls are serialised by the caller, except a GPU's `sleep` and `fault`."""

    gpus: Sequence[Gpu]  # in the order of the candidates
    has_own_pages = False  # whether `register_own` differs from `register`

    @abstractmethod
    def register(self, address: int, nbytes: int) -> None:
        """Pin host pages from `System.map_memory`; every GPU can then read, write and fetch them, uncached."""

    def register_own(self, address: int, nbytes: int) -> None:
        """`register`, for fresh pages that only hcq and this driver will use. It may swap in pages of its own.

        Those stay mapped for the CPU after `unregister` and `close`, until the caller unmaps them.
        """
        self.register(address, nbytes)

    @abstractmethod
    def unregister(self, address: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Stop the rings without waiting for their work, then release all: VRAM, registrations and files."""
