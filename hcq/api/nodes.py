"""Ordered work as data: one class for each kind of node. A node has been checked, and does not change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias

from hcq.api.view import View
from hcq.encoding.expression import Operand
from hcq.hal.backend import LaunchConfig
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.ring import Ring

if TYPE_CHECKING:
    from hcq.api.device import Device
    from hcq.api.program import Program

Words: TypeAlias = tuple[Operand, ...]  # a symbolic struct, eight bytes to a word
MapWords: TypeAlias = tuple[View, *Words]  # a tensor map, whose first word is the address of its buffer
Argument: TypeAlias = View | Operand | bytes | Words | MapWords  # a number is given by its bits
Use: TypeAlias = tuple[View, bool]  # with whether it may be written
Mapper: TypeAlias = Callable[[Any], Any]  # from a view or a number to another


class Mode(IntEnum):
    UNUSED = 0
    READ = 1
    WRITTEN = 2  # and perhaps read


# Operands, and a `Mode` for each. Those that are not views, such as a null pointer, are unused whatever it says.
Accessed: TypeAlias = tuple[tuple[object, ...], bytes]
_WRITES_ONE, _WRITES_AND_READS = bytes([Mode.WRITTEN]), bytes([Mode.WRITTEN, Mode.READ])


class _WithProgram:
    """A large graph asks every node, so these run no Python. From 3.13 on, a dataclass with slots cannot have them."""

    __slots__ = ()

    name = property(attrgetter("program.name"))
    ring = property(attrgetter("program.agent.compute"))


@dataclass(eq=False, slots=True)
class Launch(_WithProgram):
    """record.c copies its slots."""

    kind: ClassVar[str] = "kernel"

    device: "Device"
    program: "Program"
    config: LaunchConfig
    arguments: tuple[Argument, ...]
    pointees: tuple[View, ...] = ()  # what it is given by address, in an integer or a struct
    is_empty: bool = field(init=False)  # known to do nothing

    def __post_init__(self) -> None:
        x, y, z = self.config.grid
        self.is_empty = (type(x) is int and not x) or (type(y) is int and not y) or (type(z) is int and not z)

    @property
    def uses_only_arguments(self) -> bool:
        return self.program.uses_only_buffers and not self.pointees

    def accessed(self) -> Accessed:
        program = self.program
        if self.uses_only_arguments:
            return self.arguments, program.modes
        maps = self.mapped()
        # Writing the barrier keeps two cooperative grids from waiting for each other's places.
        written = *self.pointees, program.grid_barrier
        modes = program.modes + bytes(program.parameters[each].mode for each in maps) + _WRITES_ONE * len(written)
        return (*self.arguments, *maps.values(), *written), modes

    def mapped(self) -> dict[int, View]:
        """The buffers of its tensor maps, by their positions."""
        structs = ((position, self.arguments[position]) for position in self.program.map_positions)
        return {position: words[0] for position, words in structs if type(words) is tuple and type(words[0]) is View}

    def map_operands(self, function: Mapper) -> "Launch":
        config, arguments, pointees = _map(function, (self.config, self.arguments, self.pointees))
        return Launch(self.device, self.program, LaunchConfig(*config), arguments, pointees)


core.introduce(Launch, View)


@dataclass(eq=False, slots=True)
class Copy:
    kind: ClassVar[str] = "copy"
    name: ClassVar[str] = "copy"

    device: "Device"  # whose engine moves the bytes; routing may choose another
    dest: View
    src: View
    is_duplex: bool = field(default=False, kw_only=True)  # a download that routing has found to run beside uploads

    @property
    def ring(self) -> Ring:
        agent, dest = self.device._agent, self.dest
        if self.is_duplex or (not dest.root.host and self.max_nbytes >= agent.link_rings.least_peer_bytes):
            return agent.link_rings.to(_location(dest)) or agent.copy
        return agent.copy

    @property
    def max_nbytes(self) -> int:
        dest, src = self.dest.max_nbytes, self.src.max_nbytes
        return dest if dest < src else src

    @property
    def nbytes(self) -> Operand:
        """Every call checks that both ends have this length, so the one that is a constant serves."""
        nbytes: Operand = self.dest.nbytes if type(self.dest.nbytes) is int else self.src.nbytes
        return self.max_nbytes if type(nbytes) is int else nbytes

    @property
    def is_empty(self) -> bool:
        dest, src = self.dest, self.src
        return not (dest.max_nbytes and src.max_nbytes) or (dest.root is src.root and dest.walks_like(src))

    @property
    def is_strided(self) -> bool:
        """Its ends then have one shape."""
        return bool(self.dest.strides or self.src.strides)

    def accessed(self) -> Accessed:
        return (self.dest, self.src), _WRITES_AND_READS

    def map_operands(self, function: Mapper) -> "Copy":
        return Copy(self.device, function(self.dest), function(self.src))


@dataclass(eq=False, slots=True)
class Fill:
    kind: ClassVar[str] = "fill"
    name: ClassVar[str] = "fill"

    dest: View
    pattern: Operand
    itemsize: int  # of the pattern: 1, 2, 4 or 8

    @property
    def device(self) -> "Device":
        return self.dest.device

    @property
    def ring(self) -> Ring:
        return self.dest.device._agent.copy

    @property
    def is_empty(self) -> bool:
        return not self.dest.max_nbytes

    @property
    def is_strided(self) -> bool:
        return bool(self.dest.strides)

    def accessed(self) -> Accessed:
        return (self.dest,), _WRITES_ONE

    def map_operands(self, function: Mapper) -> "Fill":
        return Fill(function(self.dest), function(self.pattern), self.itemsize)


class Body(NamedTuple):
    nodes: tuple["Node", ...] = ()
    temporaries: tuple[View, ...] = ()  # what it allocates, each one whole. Their values do not outlive a run

    def map_operands(self, function: Mapper) -> "Body":
        temporaries = tuple(map(function, self.temporaries))
        return Body(tuple(node.map_operands(function) for node in self.nodes), temporaries)


class _Flagged:
    """A node whose bodies run as a flag in GPU memory says."""

    flag: View

    @property
    def bodies(self) -> tuple[Body, ...]:
        raise NotImplementedError

    @property
    def device(self) -> "Device":
        return self.flag.device

    @property
    def is_empty(self) -> bool:
        return all(node.is_empty for body in self.bodies for node in body.nodes)

    def accessed(self) -> Accessed:
        parts = [node.accessed() for body in self.bodies for node in body.nodes]
        used = self.flag, *(operand for own, _ in parts for operand in own)
        return used, b"".join([bytes([Mode.READ]), *(modes for _, modes in parts)])


@dataclass(eq=False)
class Cond(_Flagged):
    kind: ClassVar[str] = "cond"
    name: ClassVar[str] = "cond"

    flag: View
    then: Body
    otherwise: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.then, self.otherwise

    def map_operands(self, function: Mapper) -> "Cond":
        return Cond(function(self.flag), self.then.map_operands(function), self.otherwise.map_operands(function))


@dataclass(eq=False)
class WhileLoop(_Flagged):
    kind: ClassVar[str] = "while_loop"
    name: ClassVar[str] = "while_loop"

    flag: View
    body: Body
    at_most: int

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    @property
    def is_empty(self) -> bool:
        return not self.at_most or super().is_empty

    def map_operands(self, function: Mapper) -> "WhileLoop":
        return WhileLoop(function(self.flag), self.body.map_operands(function), self.at_most)


Work: TypeAlias = Launch | Copy | Fill
Control: TypeAlias = Cond | WhileLoop
Node: TypeAlias = Work | Control

MOST_DEPTH = 32  # of bodies within bodies
TOO_DEEP = f"conditions and loops can be nested {MOST_DEPTH} deep at most"


def has_control(nodes: Sequence[object]) -> bool:
    return not {Cond, WhileLoop}.isdisjoint(map(type, nodes))


def walk(nodes: Sequence[Node]) -> list[Node]:
    """All of them, each before those of its bodies. A node's place here is its number in errors and pictures."""
    if not has_control(nodes):
        return list(nodes)
    found: list[Node] = []
    for node in nodes:
        found.append(node)
        for body in node.bodies if isinstance(node, Control) else ():
            found += walk(body.nodes)
    return found


class Accessor(Protocol):
    def accessed(self) -> Accessed: ...


def uses(node: Accessor) -> list[Use]:
    pairs = zip(*node.accessed(), strict=True)
    return [(view, mode == Mode.WRITTEN) for view, mode in pairs if mode and type(view) is View]


def operands(node: Node) -> list[Any]:
    """Its views, numbers and structs."""
    found: list[Any] = []
    node.map_operands(found.append)
    return found


def _location(view: View) -> str | None:
    """Of the GPU whose VRAM it is. That of another process counts as its importer's in all else."""
    if view.root.host:
        return None
    segment = view.root.segment if type(view.root) is Allocation else None
    return segment.export.gpu if segment and segment.export else view.device._agent.gpu.location


def _map(function: Mapper, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([_map(function, value) if isinstance(value, tuple) else function(value) for value in values])


class Disjoint(NamedTuple):
    """Two views that must not overlap in any call; with `or_equal`, except by being the same bytes."""

    first: View
    second: View
    message: str
    or_equal: bool = False
