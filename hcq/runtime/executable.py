"""Linking recordings into something the native core can patch and submit, and the slow side of submitting it."""

import contextlib
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hcq.encoding.expression import AlignedAddress, Slot, describe_failure
from hcq.encoding.image import IMAGE_ALIGNMENT, ImageAddress, Recording, Section, SlotTable
from hcq.errors import OutOfMemoryError, UsageError
from hcq.hal.backend import ComputeEncoder, CopyEncoder
from hcq.native import core
from hcq.runtime.allocator import ALIGNMENT, Allocation
from hcq.runtime.ring import Ring
from hcq.runtime.runtime import Runtime
from hcq.runtime.workspace import Claim, Workspace

if TYPE_CHECKING:
    from hcq.native.core import Outcome

IMAGE_BUDGET = 256 << 20  # an executable makes images up to this, and at least two, before it waits for one
SIGNAL_BYTES = 64
_LASTING_BYTES = 1024
_PIECE_WORDS = 256
_SLOT_BYTES = 16
_MASK_BITS = 64


class Binding(NamedTuple):
    """One node of the pattern that the native core matches arguments against; core.h has the kinds."""

    kind: int
    slot: int = 0
    size: int = 0
    resource: int = -1
    needs: int = 0
    exact_type: type | None = None
    expected: object = None


@dataclass(slots=True)
class Resource:
    """Memory that an executable touches: fixed, or whatever a parameter is given."""

    what: str
    ring_mask: int  # a bit for each command buffer that touches it
    required: bool = False
    content: core.Allocation | core.Domain | None = None


class Names(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> str: ...


@dataclass(eq=False)
class CommandBuffer:
    """The commands of one executable for one ring."""

    ring: Ring
    out: Recording
    encoder: ComputeEncoder | CopyEncoder
    bit: int
    launches: Names = field(default_factory=list)  # for errors. A graph gives them all at once

    def name_launch(self, name: str) -> None:
        assert isinstance(self.launches, list)
        self.launches.append(name)

    @cached_property
    def compute(self) -> ComputeEncoder:
        assert isinstance(self.encoder, ComputeEncoder)
        return self.encoder

    @cached_property
    def copy(self) -> CopyEncoder:
        assert isinstance(self.encoder, CopyEncoder)
        return self.encoder


class Linker:
    """Collects command buffers, and the binders through which their slots are set."""

    def __init__(self, runtime: Runtime, what: str) -> None:
        """`what` names the work in errors."""
        self.runtime = runtime
        self.what = what
        self.slots = SlotTable()
        self.data = Section(self.slots)
        self.command_buffers: list[CommandBuffer] = []
        self.resources: list[Resource] = []
        self.held: dict[Allocation, int] = {}  # a graph's own memory, by the rings that use it: the last resources
        self.claims: dict[Workspace, Claim] = {}
        self.kept: set[object] = set()  # what must live as long as the executable
        self.user_waits = array("I")  # the slots of each user's wait, its address and its value, for a timeout to name
        self._binders: list[tuple[Any, ...]] = []
        self._bindings: list[Binding] = []
        self._end_of_inputs = (0, 0)
        self._signal_bytes = 0
        self._lasting_signals: list[int] = []  # that are not given out yet
        self.usage = core.Domain(runtime.context)  # of the images, and of the memory that they share
        self.shared_bytes = 0  # of commands outside the images

    def add_commands(self, ring: Ring) -> CommandBuffer:
        out = Recording(self.data, min(_PIECE_WORDS, ring.spec.nwords // 16))
        self.command_buffers.append(CommandBuffer(ring, out, ring.encoder(out), 1 << len(self.command_buffers)))
        return self.command_buffers[-1]

    def add_signal(self) -> ImageAddress:
        """A word of the image that is zero at the start of each submission. Add these before any other data."""
        assert len(self.data.content) == self._signal_bytes
        self._signal_bytes += SIGNAL_BYTES
        return self.data.address(self.data.allocate(SIGNAL_BYTES))

    def add_lasting_signal(self) -> int:
        """Words outside the images, which start as zeros and keep their values from one submission to the next."""
        if not self._lasting_signals:
            start = self._share(bytes(_LASTING_BYTES))
            self._lasting_signals += range(start, start + _LASTING_BYTES, SIGNAL_BYTES)
        return self._lasting_signals.pop()

    def touch(self, content: core.Allocation | core.Domain, ring_mask: int, what: str = "a buffer") -> None:
        self.resources.append(Resource(what, ring_mask, False, content))

    def claim(self, workspace: Workspace, nbytes: int, ring_mask: int, gpus: int) -> AlignedAddress:
        """The address of the workspace's block, wherever that is at each submission."""
        slot = Slot("the temporaries")
        self.claims[workspace] = Claim(nbytes, gpus, self.slots.add_input(slot), len(self.resources))
        self.resources.append(Resource(slot.what, ring_mask, True))
        return AlignedAddress(slot, 0, ALIGNMENT)

    @contextlib.contextmanager
    def binder(self, tag: int = 0) -> Iterator[None]:
        """Declare parameters, then encode what depends on them."""
        first_slot = self.slots.scope = len(self.slots.rows)
        first_resource = len(self.resources)
        self._bindings, self._end_of_inputs = [], (first_slot, first_resource)
        yield
        first_derived, end_resource = self._end_of_inputs
        end_slot = len(self.slots.rows)
        if end_slot - first_derived == len(self.claims):  # these alone follow its inputs, so a call derives nothing
            end_slot = first_derived
        bindings = tuple(self._bindings)
        self._binders.append((tag, first_slot, first_derived, end_slot, first_resource, end_resource, bindings))

    def declare(self, kind: int, *slots: Slot, resource: Resource | None = None, **details: Any) -> None:
        first_slot = len(self.slots.rows)
        for slot in slots:
            self.slots.add_input(slot)
        self._bindings.append(Binding(kind, first_slot, resource=len(self.resources) if resource else -1, **details))
        if resource:
            self.resources.append(resource)
        self._end_of_inputs = len(self.slots.rows), len(self.resources)

    def integer(self, name: str) -> Slot:
        self.declare(core.INTEGER, slot := Slot(name))
        return slot

    def dimensions(self, name: str) -> tuple[Slot, Slot, Slot]:
        slots = Slot(f"{name}.x"), Slot(f"{name}.y"), Slot(f"{name}.z")
        self.declare(core.DIMENSIONS, *slots)
        return slots

    def span(self, name: str, exact_type: type, commands: CommandBuffer) -> tuple[Slot, Slot]:
        """A buffer or signal that the ring's GPU must reach: its address and its length."""
        slots = Slot(name), Slot(f"the length of {name}")
        needs = 1 << commands.ring.gpu_index
        self.declare(
            core.RANGE, *slots, resource=Resource(name, commands.bit, True), needs=needs, exact_type=exact_type
        )
        return slots

    def link(self, order: int, *, bound: bool = False) -> "Executable":
        """Only once. Unless `bound`, commands and data are copied out at each submission, if they are small enough."""
        for commands in self.command_buffers:
            commands.encoder.close()
        data_bytes = len(self.data.content)
        self.data.allocate(0, IMAGE_ALIGNMENT)
        in_place = len(self.command_buffers) > 1 or any(
            self._runs_in_place(commands, bound) for commands in self.command_buffers
        )
        sections: list[Section] = [self.data, *(commands.out for commands in self.command_buffers)]
        content = self.data.content  # grown in place, since it can be huge
        places = [range(len(content))]
        for commands in self.command_buffers:
            places.append(range(len(content), len(content) + len(commands.out.content)))
            content += commands.out.content
            content += bytes(-len(content) % IMAGE_ALIGNMENT)
        command_buffers = []
        for commands, place in zip(self.command_buffers, places[1:], strict=True):
            called = in_place and commands.ring.spec.call_words > 0
            cuts = _cuts(commands.out, commands.ring.spec.call_words if called else 0)
            label = self.what, commands.launches
            starts = array("I", [place.start // 4 + at for at in cuts]).tobytes()
            command_buffers.append((commands.ring, label, starts, self._share_pieces(commands.out, cuts), called))
        if len(command_buffers) > _MASK_BITS:
            self._fold_masks()
        return Executable(
            self,
            places,
            content=content,
            binders=tuple(self._binders),
            user_waits=self.user_waits.tobytes(),
            order=order,
            in_place=in_place,
            data_bytes=data_bytes,
            signal_bytes=self._signal_bytes,
            rows=self.slots.rows,
            sites=[(place.start, each.sites) for place, each in zip(places, sections, strict=True)],
            resources=[(resource.ring_mask, resource.required, resource.content) for resource in self.resources],
            held=self.held,
            command_buffers=command_buffers,
        )

    def _fold_masks(self) -> None:
        """Into the native core's one word. Rings that share a bit only wait for more than they must."""
        for resource in self.resources:
            resource.ring_mask |= resource.ring_mask >> _MASK_BITS
        self.held = {allocation: mask | mask >> _MASK_BITS for allocation, mask in self.held.items()}

    def _share(self, content: bytes) -> int:
        """The address of a copy that lives as long as the executable's work."""
        memory = self.runtime.allocate(self.runtime.agents[0], len(content), host=True, own=True, domain=self.usage)
        core.view(memory.address, len(content))[:] = content
        self.kept.add(memory)
        return memory.address

    def _share_pieces(self, out: Recording, cuts: Sequence[int]) -> bytes:
        """An address and a length for each piece, as core.h has them."""
        if not out.shared:
            return b""
        addresses = {content: self._share(content) for content in {content for content, _ in out.shared.values()}}
        self.shared_bytes += sum(map(len, addresses))
        pieces = {start: (addresses[content], nwords) for start, (content, nwords) in out.shared.items()}
        return b"".join(struct.pack("2Q", *pieces.get(start, (0, 0))) for start in cuts[:-1])

    def _runs_in_place(self, commands: CommandBuffer, bound: bool) -> bool:
        ring = commands.ring
        if len(self.data.content) > ring.arena_bytes // 4:
            return True
        is_spared_copying = ring.spec.call_words > 0 or ring.engine == "compute"  # of its commands, or of their data
        return is_spared_copying and (bound or len(commands.out) > ring.spec.nwords // 8)


def _cuts(out: Recording, longest: int) -> list[int]:
    """The ends of pieces, merged up to `longest` words. No piece is empty."""
    cuts = [0]
    for cut in (*out.cuts[1:], len(out)):
        if len(cuts) > 1 and cut - cuts[-2] <= longest and cuts[-1] not in out.ends:
            cuts[-1] = cut
        elif cut > cuts[-1]:
            cuts.append(cut)
    return cuts


class Executable(core.Executable):
    __slots__ = (
        "__weakref__",
        "_binders",
        "_images",
        "_in_place",
        "_kept",
        "_nodes",
        "_resources",
        "_usage",
        "claims",
        "nbinders",
        "runtime",
        "sections",
        "shared_bytes",
        "what",
    )

    def __init__(self, linker: Linker, sections: Sequence[range], **linked: Any) -> None:
        self.runtime = linker.runtime
        self.what = linker.what
        self.sections = sections  # of the image: the data, then each command buffer
        self.shared_bytes = linker.shared_bytes
        self.claims = linker.claims
        self.nbinders = len(linked["binders"])
        self._binders = linked["binders"]  # the native core borrows from these
        self._in_place = linked["in_place"]
        self._usage = linker.usage
        self._images: list[Allocation] = []
        self._kept = linker.kept
        self._nodes = linker.slots.nodes
        self._resources: list[str | Allocation] = [*(resource.what for resource in linker.resources), *linker.held]
        super().__init__(context=self.runtime.context, usage=self._usage, **linked)

    def call(self, *arguments: object) -> None:
        """Bind arguments that have been checked, and submit."""
        self.persist(lambda: self.run(*arguments))

    def compute(self, *arguments: object) -> bytes:
        """The value of every slot for these arguments. Nothing is submitted."""
        values = self.evaluate(*arguments)
        if not isinstance(values, bytes):
            raise self.error(values)
        return values

    def persist(self, attempt: Callable[[], "Outcome"]) -> None:
        while not self.settle(self.runtime.context.pump()[0], attempt()):
            pass

    def settle(self, before: int, outcome: "Outcome") -> bool:
        """Deal with what an attempt met. Tells whether it is submitted. `before` is the rings' state ahead of it."""
        if outcome is None:
            return True
        status = outcome[0]
        if status == core.BACKLOG:
            self.drain()
        elif status == core.FULL:
            self.runtime.wait_for_progress(before, f"room in a ring for {self.what}, which has not been submitted")
        elif status == core.UNSET and self.claims:
            self._take_workspaces()
        elif status != core.NO_IMAGE:
            raise self.error(outcome)
        elif not self.grow():
            self.runtime.wait_for_progress(before, f"an earlier run of {self.what} to end; this one is not submitted")
        return status == core.BACKLOG

    def drain(self) -> None:
        """Feed a submission that is longer than its ring. If this is cut short, any later wait goes on with it."""
        pump = self.runtime.context.pump
        self.runtime.monitor.wait_for_room(
            lambda: not pump()[1], f"room in a ring for the rest of {self.what}, which stays queued", pump
        )

    def prepare(self) -> None:
        """Take its temporaries and make the first image now, if it needs them."""
        self._take_workspaces()
        if self._in_place and not self._images:
            self.grow()

    def _take_workspaces(self) -> None:
        for workspace, claim in self.claims.items():
            workspace.provide(self, claim)

    def grow(self) -> bool:
        """Add an image, if the budget and the host allow it."""
        runtime, nbytes = self.runtime, self.sections[-1].stop + IMAGE_ALIGNMENT
        image: Allocation | None = None
        if not self._images:
            image = runtime.allocate(runtime.agents[0], nbytes, host=True, own=True, domain=self._usage)
        elif len(self._images) < max(2, IMAGE_BUDGET // nbytes):
            image = runtime.try_allocate(runtime.own, runtime.agents[0], nbytes, self._usage)
        if image is None:
            return False
        self._images.append(image)
        self.add_image(image.address)
        return True

    def error(self, outcome: tuple[int, int, bytes]) -> Exception:
        self.runtime.monitor.check()
        status, index, operands = outcome
        if status == core.REFUSED:
            node = self._nodes[index]
            assert node is not None
            return UsageError(
                describe_failure(node.op, node.what, *(int(slot_value(operands, each)) for each in range(3)))
            )
        if status == core.FREED:
            return UsageError(f"{self._name_resource(index)} has been freed, and {self.what} still uses it")
        if status == core.UNSET:
            return UsageError(f"{self._name_resource(index)} is still a placeholder; give it with update_copy first")
        if status == core.NO_MEMORY:
            return OutOfMemoryError(f"the host has no memory to queue {self.what}")
        return UsageError(f"an argument of {self.what} was freed or changed during the call")

    def _name_resource(self, index: int) -> str:
        resource = self._resources[index]
        return (
            resource
            if isinstance(resource, str)
            else f"a buffer of {resource.nbytes:,} bytes in the function's closure"
        )


def slot_value(values: bytes, slot: int, *, is_float: bool = False) -> int | float:
    if is_float:
        return float(struct.unpack_from("<d", values, slot * _SLOT_BYTES)[0])
    return int.from_bytes(values[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES], "little", signed=True)
