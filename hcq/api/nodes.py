"""Ordered work as data: one class for each kind of node. A node has been checked, and does not change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from hcq.api.view import View
from hcq.encoding.expression import Operand
from hcq.hal.backend import LaunchConfig
from hcq.runtime.ring import Ring

if TYPE_CHECKING:
    from hcq.api.device import Device
    from hcq.api.program import Program

Words: TypeAlias = tuple[Operand, ...]  # a symbolic struct, eight bytes to a word
MapWords: TypeAlias = tuple[View, *Words]  # a tensor map, whose first word is the address of its buffer
Argument: TypeAlias = View | Operand | bytes | Words | MapWords  # a number is given by its bits
Use: TypeAlias = tuple[View, bool]  # with whether it may be written
Mapper: TypeAlias = Callable[[Any], Any]  # from a view or a number to another


@dataclass(eq=False, slots=True)
class Launch:
    kind: ClassVar[str] = "kernel"

    device: "Device"
    program: "Program"
    config: LaunchConfig
    arguments: tuple[Argument, ...]
    pointees: tuple[View, ...] = ()  # what it is given by address, in an integer or a struct

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def ring(self) -> Ring:
        return self.device._agent.compute

    @property
    def is_empty(self) -> bool:
        """Whether it is known to do nothing."""
        x, y, z = self.config.grid
        return (type(x) is int and not x) or (type(y) is int and not y) or (type(z) is int and not z)

    def uses(self) -> list[Use]:
        arguments, uses = self.arguments, []
        for position, writes in self.program.buffer_positions:
            if type(view := arguments[position]) is View:
                uses.append((view, writes))
        if self.program.map_positions:
            uses += self.mapped()
        for view in self.pointees:
            uses.append((view, True))
        if barrier := self.program.grid_barrier:  # which keeps two grids from waiting for each other's places
            uses.append((barrier, True))
        return uses

    def mapped(self) -> list[Use]:
        """The buffers of its tensor maps."""
        structs = ((self.arguments[position], writes) for position, writes in self.program.map_positions)
        return [(words[0], writes) for words, writes in structs if type(words) is tuple and type(words[0]) is View]

    def map_operands(self, function: Mapper) -> "Launch":
        config, arguments, pointees = _map(function, (self.config, self.arguments, self.pointees))
        return Launch(self.device, self.program, LaunchConfig(*config), arguments, pointees)


@dataclass(eq=False, slots=True)
class Copy:
    kind: ClassVar[str] = "copy"
    name: ClassVar[str] = "copy"

    device: "Device"  # whose engine moves the bytes; routing may choose another
    dest: View
    src: View

    @property
    def ring(self) -> Ring:
        return self.device._agent.copy_ring_to(self.dest.device._agent, host=self.dest.root.host)

    @property
    def max_nbytes(self) -> int:
        return min(self.dest.max_nbytes, self.src.max_nbytes)

    @property
    def nbytes(self) -> Operand:
        """Every call checks that both ends have this length, so the one that is a constant serves."""
        nbytes: Operand = self.dest.nbytes if isinstance(self.dest.nbytes, int) else self.src.nbytes
        return min(nbytes, self.max_nbytes) if isinstance(nbytes, int) else nbytes

    @property
    def is_empty(self) -> bool:
        return not self.max_nbytes or self.dest.starts_with(self.src)

    def uses(self) -> list[Use]:
        return [(self.dest, True), (self.src, False)]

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

    def uses(self) -> list[Use]:
        return [(self.dest, True)]

    def map_operands(self, function: Mapper) -> "Fill":
        return Fill(function(self.dest), function(self.pattern), self.itemsize)


Node: TypeAlias = Launch | Copy | Fill


def operands(node: Node) -> list[Any]:
    """Its views, numbers and structs."""
    found: list[Any] = []
    node.map_operands(found.append)
    return found


def _map(function: Mapper, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([_map(function, value) if isinstance(value, tuple) else function(value) for value in values])


class Disjoint(NamedTuple):
    """Two views that must not overlap in any call; with `or_equal`, except by being the same bytes."""

    first: View
    second: View
    message: str
    or_equal: bool = False
