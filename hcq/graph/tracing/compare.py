"""Whether two traces of one signature do the same."""

from collections.abc import Hashable
from enum import Enum
from itertools import zip_longest
from typing import Any

from hcq.api.buffer import Buffer
from hcq.api.nodes import Control, Launch, Node, WhileLoop, operands, walk
from hcq.api.staging import host_bytes
from hcq.api.view import Placeholder, View
from hcq.encoding.expression import Expr, unvisited
from hcq.graph.tracing.arguments import compares_by_identity
from hcq.graph.tracing.containers import leaves
from hcq.graph.tracing.trace import Trace


def find_difference(old: Trace, new: Trace) -> str | None:
    """In words, the first thing that differs."""
    expressions: dict[Hashable, int] = {}
    before, after = _Describer(old, expressions), _Describer(new, expressions)
    for index, (one, other) in enumerate(zip_longest(walk(old.nodes), walk(new.nodes))):
        if one is None or other is None or one.name != other.name:
            return f"node {index} was {_title(one)}, and is now {_title(other)}"
        if before.node(one) != after.node(other):
            return f"node {index} ({_title(one)}) now has other buffers, numbers or sizes"
    if before.result() != after.result():
        return "its result differs"
    return None if before.conditions() == after.conditions() else "its conditions on the arguments differ"


def _title(node: Node | None) -> str:
    if node is None:
        return "absent"
    return f"kernel {node.name}" if isinstance(node, Launch) else f"a {node.name}"


class _Describer:
    """Describes the parts of a trace by values that do not depend on which objects the capture happened to make."""

    def __init__(self, trace: Trace, expressions: dict[Hashable, int]) -> None:
        """`expressions` numbers them by their structure, across traces."""
        self._trace = trace
        self._expressions = expressions
        self._numbers = {id(slot): -1 - index for index, slot in enumerate(trace.inputs)}
        self._placeholders = {each.value.root: index for index, each in enumerate(trace.buffers)}

    def node(self, node: Node) -> object:
        if isinstance(node, Control):  # the nodes of its bodies come next
            bodies = [(len(body.nodes), list(map(self._operand, body.temporaries))) for body in node.bodies]
            return self._operand(node.flag), bodies, node.at_most if isinstance(node, WhileLoop) else None
        return node.device, self._code(node), list(map(self._operand, operands(node)))

    def result(self) -> object:
        return [(name, self._operand(leaf)) for name, leaf in leaves(self._trace.result)]

    def conditions(self) -> object:
        pairs = [list(map(self._operand, each)) for each in self._trace.disjoint]
        return set(map(self._operand, self._trace.checks)), pairs

    def _code(self, node: Node) -> object:
        """By content, since a function may make its kernel anew at each call."""
        if not isinstance(node, Launch):
            return node.kind
        program, variant = node.program, node.program.variant
        variables = program.memory if program.has_data else None
        return variant.binary, variant.code.name, variant.multiples, program.grouping, program.is_indirect, variables

    def _operand(self, value: Any) -> object:
        if type(value) is Buffer:
            value = value._view
        if type(value) is View:
            numbers = value.offset, *value.shape, *(value.strides or ())
            return self._root(value), value.dtype, len(value.shape), *map(self._operand, numbers)
        if isinstance(value, Expr):
            for node in unvisited(value, self._numbers):
                structure = node.op, *map(self._operand, node.operands)
                self._numbers[id(node)] = self._expressions.setdefault(structure, len(self._expressions))
            return Expr, self._numbers[id(value)]
        # An object that only has an identity is returned as it is, however new the function's own would be.
        has_value = not compares_by_identity(type(value)) or isinstance(value, Enum | type)
        return type(value), repr(value) if has_value else None

    def _root(self, view: View) -> Hashable:
        root = view.root
        if isinstance(root, Placeholder):
            return root.device, root.host, root.nbytes, self._placeholders.setdefault(root, len(self._placeholders))
        return host_bytes(view).tobytes() if root in self._trace.snapshots else root
