"""Traces: all that a graph is, as plain data. The tracer writes one, and everything else only reads it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from hcq.api.buffer import Buffer
from hcq.api.nodes import Disjoint, Node
from hcq.api.view import Placeholder, View
from hcq.encoding.expression import Expr, Slot
from hcq.graph.tracing.arguments import Token
from hcq.graph.tracing.containers import leaves
from hcq.runtime.allocator import Allocation
from hcq.runtime.runtime import Runtime

RECEIVER = object()  # stands for a method's object in its result, which must not keep that object alive


class GraphParameter(NamedTuple):
    """One node of a graph's arguments. `value` is the view or the slot that stands for it, or its static value.

    For a container it is a list of its keys, by whose identity the native core knows `(keys, *items)` to stand for one.
    """

    token: Token
    name: str
    value: Any


@dataclass
class Trace:
    name: str
    parameters: list[GraphParameter] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)
    disjoint: list[Disjoint] = field(default_factory=list)
    snapshots: set[Allocation] = field(default_factory=set)  # of the arrays that the function uploads
    closure: list[Buffer] = field(default_factory=list)  # only to keep the user's objects alive
    result: Any = None  # with views and expressions where each call has its own buffers and numbers
    runtime: Runtime | None = None

    @property
    def tokens(self) -> list[Token]:
        return [parameter.token for parameter in self.parameters]

    @cached_property
    def buffers(self) -> list[GraphParameter]:
        """Without those that repeat an earlier one."""
        return [each for each in self.parameters if each.token.kind == "buffer" and each.token.form is None]

    @cached_property
    def numbers(self) -> list[GraphParameter]:
        return [each for each in self.parameters if each.token.is_number]

    @cached_property
    def inputs(self) -> list[Slot]:
        """What its expressions are computed from: the numeric arguments, and then the lengths of the dynamic axes."""
        lengths = [each.value.shape[axis] for each in self.buffers for axis in each.token.dynamic_axes]
        return [*(each.value for each in self.parameters if each.token.is_number), *lengths]

    @cached_property
    def outputs(self) -> list[Placeholder]:
        """What the function allocates and returns."""
        roots = (leaf.root for _, leaf in leaves(self.result) if type(leaf) is View)
        return [root for root in dict.fromkeys(roots) if isinstance(root, Placeholder) and not root.is_argument]
