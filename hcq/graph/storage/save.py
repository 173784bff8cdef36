"""Traces and views as the rows of a manifest."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, assert_never

from hcq.api.buffer import Buffer
from hcq.api.nodes import Argument, Body, Cond, Copy, Fill, Launch, Node, WhileLoop, walk
from hcq.api.program import KernelParameter
from hcq.api.tensor_map import TensorMap
from hcq.api.view import View
from hcq.encoding.expression import Expr, Number, unvisited
from hcq.errors import UsageError
from hcq.graph.storage import envelope
from hcq.graph.storage.envelope import check_limit
from hcq.graph.storage.store import Store, Table, module_image
from hcq.graph.storage.values import encode_dtype, encode_value
from hcq.graph.tracing.arguments import Keywords
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.trace import GraphParameter, Trace


class ViewWriter:
    """The tables of views, and of the memory and the numbers that they are made of."""

    def __init__(self, store: Store, owner: str) -> None:
        """`owner` says in errors whose memory it is."""
        self._store = store
        self._owner = owner
        self._memory, self._views, self._numbers = Table(), Table(), Table()
        self._number_of: dict[int, int] = {}  # by the id of an expression
        self._derived: list[Number] = []  # made here, and kept so that their ids stay their own

    def tables(self) -> dict[str, list[Any]]:
        return {"views": self._views.rows, "numbers": self._numbers.rows, "memory": self._memory.rows}

    def view(self, view: View) -> int:
        root, offset, extent = view.root, view.offset, view.extent
        if image := module_image(view.device, root):  # which will start elsewhere in its next allocation
            start = image.extent.start
            offset, extent = offset - start, range(extent.start - start, extent.stop - start)
            self._derived.append(offset)
        row = [
            self._memory.index(root, lambda: self._store.memory(view.device, root, self._owner)),
            encode_dtype(view.dtype),
            [self._operand(length) for length in view.shape],
            self._operand(offset),
            [extent.start, extent.stop],
        ]
        if view.strides:
            row.append([self._operand(stride) for stride in view.strides])
        return self._views.index(repr(row), lambda: row)

    def _symbol(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, Buffer | View):
            return {"view": self.view(value._view if isinstance(value, Buffer) else value)}
        return {"number": self._number(value)} if isinstance(value, Expr) else None

    def _operand(self, value: Number) -> Any:
        return encode_value(value, self._symbol)

    def _number(self, value: Number) -> int:
        if not isinstance(value, Expr):
            encoded = encode_value(value + 0)  # a bool counts as an integer
            return self._numbers.index(repr(encoded), lambda: ["constant", encoded])
        known = self._number_of
        for node in unvisited(value, known):
            known[id(node)] = self._row(node.op, node.is_float, node.what, *map(self._number, node.operands))
        return known[id(value)]

    def _row(self, *row: Hashable) -> int:
        return self._numbers.index(row, lambda: row)


class GraphWriter(ViewWriter):
    def __init__(self, store: Store, trace: Trace) -> None:
        super().__init__(store, f"in the closure of {trace.name}")
        self._trace = trace
        for position, parameter in enumerate(trace.buffers):
            self._memory.indices[parameter.value.root] = position
            self._memory.rows.append({"argument": position})
        for position, slot in enumerate(trace.inputs):
            self._number_of[id(slot)] = self._row("input", position)

    def describe(self, signature: Signature) -> dict[str, Any]:
        trace, nodes = self._trace, walk(self._trace.nodes)
        self._store.count(nodes)
        if any(isinstance(node, Launch) and node.program.meets_processes for node in nodes):
            raise UsageError(
                "a graph that calls a communicator cannot be saved, since its ranks end with their processes"
            )
        if pointing := [index for index, node in enumerate(nodes) if isinstance(node, Launch) and node.pointees]:
            raise UsageError(
                f"node {pointing[0]} is given a buffer's address as a number or in a struct, which would "
                "be wrong after loading; pass the buffer itself"
            )
        parameters = iter(trace.parameters[1:])
        arguments = [self._parameter(parameters) for _ in range(trace.parameters[0].token.children)]
        has_keywords = any(
            each.token.kind == "record" and each.token.detail[0] is Keywords for each in trace.parameters
        )
        return {
            "name": trace.name,
            "parameters": [[each.name, each.kind.name, each.default is None] for each in signature.parameters],
            "static": sorted(signature.static),
            "dynamic": {name: list(bounds.items()) for name, bounds in signature.dynamic.items()},
            "keywords": arguments.pop() if has_keywords else {"dict": []},
            "arguments": arguments,
            **_fold_repeats(map(self._node, nodes)),
            "checks": list(dict.fromkeys(map(self._number, trace.checks))),
            "disjoint": [[self.view(first), self.view(second), *rest] for first, second, *rest in trace.disjoint],
            "result": encode_value(trace.result, self._symbol),
            **self.tables(),
        }

    def _parameter(self, parameters: Iterator[GraphParameter]) -> Any:
        token, name, value = next(parameters)
        match token.kind:
            case "struct":
                return encode_value(token.detail.join([0 for _ in itertools.islice(parameters, token.children)]))
            case "sequence":
                return {
                    "tuple" if token.form is tuple else "list": [
                        self._parameter(parameters) for _ in range(token.children)
                    ]
                }
            case "record" if token.detail[0] is TensorMap:
                return {"tensor map": [self._parameter(parameters) for _ in range(token.children)]}
            case "record" if issubclass(token.detail[0], list | tuple):
                return {"list": [self._parameter(parameters) for _ in range(token.children)]}
            case "record":
                return {"dict": [[encode_value(key), self._parameter(parameters)] for key in token.detail[1]]}
            case "buffer":
                like = token.largest
                check_limit(like.nbytes, envelope.MAX_BUFFER_BYTES, "bytes in one buffer")
                return {"buffer": [self._store.device(like.device), like.host, encode_dtype(like.dtype), like.shape]}
            case "int" | "float":
                return encode_value(value.numpy_type(0) if value.needs_numpy_type else 0.0 if value.is_float else 0)
            case "receiver":
                raise UsageError(f"a graph file cannot hold {name}; capture the bound method, as in object.method")
        return encode_value(value)

    def _node(self, node: Node) -> list[Any]:
        match node:
            case Launch(config=config):
                kernel = self._store.kernel(node.device, node.program)
                sizes = [self._number(each) for each in (*config.grid, *config.block, config.shared)]
                return ["launch", kernel, sizes, list(map(self._argument, node.program.parameters, node.arguments))]
            case Copy():
                return ["copy", self.view(node.dest), self.view(node.src)]
            case Fill():
                return ["fill", self.view(node.dest), self._number(node.pattern), node.itemsize]
            case Cond():
                return ["cond", self.view(node.flag), self._body(node.then), self._body(node.otherwise)]
            case WhileLoop():
                return ["while_loop", self.view(node.flag), self._body(node.body), node.at_most]
            case _:
                assert_never(node)

    def _body(self, body: Body) -> list[Any]:
        """Its nodes follow in the graph's list."""
        return [len(body.nodes), list(map(self.view, body.temporaries))]

    def _argument(self, parameter: KernelParameter, value: Argument) -> Any:
        return None if parameter.is_pointer and isinstance(value, int) else encode_value(value, self._symbol)


def _fold_repeats(rows: Iterable[list[Any]]) -> dict[str, list[Any]]:
    """Launches that differ from an earlier one only in their views are stored as columns, which are quick to read.

    A row of repeats has that node's index among those stored whole, their places in the graph, and by parameter the
    view that each is given; no column for a parameter that is the same in all.
    """
    nodes: list[Any] = []
    repeats: dict[str, list[Any]] = {}
    for place, row in enumerate(rows):
        if row[0] == "launch":
            views = [each.get("view") if type(each) is dict else None for each in row[3]]
            form = repr([row[:3], [each if view is None else ... for each, view in zip(row[3], views, strict=True)]])
            if form in repeats:
                _, places, columns = repeats[form]
                places.append(place)
                for column, view in zip(columns, views, strict=True):
                    column += [] if view is None else [view]
                continue
            repeats[form] = [len(nodes), [], [[] for _ in views]]
        nodes.append(row)
    for index, _, columns in repeats.values():
        for column, first in zip(columns, nodes[index][3], strict=True):
            if column and set(column) == {first["view"]}:
                column.clear()
    return {"nodes": nodes, "repeats": [row for row in repeats.values() if row[1]]}
