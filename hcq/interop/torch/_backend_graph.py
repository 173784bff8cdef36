"""Reading a graph of AOTAutograd's: what goes to the GPU, what comes back, and what the host makes of that.

Dense tensors travel, with their axes in the order of their memory. Views are made on the side that needs them.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from hcq.errors import UsageError
from hcq.interop.torch import _private

aten = torch.ops.aten
Symbols = Mapping[Any, Any]  # Dynamo's, each with an integer or with one of our own symbolic ones
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# A retrace may choose other strides, and in a functional graph nobody can tell a copy from a view.
_RESHAPES = dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default)


def value_of(expression: Any, symbols: Symbols) -> Any:
    if not isinstance(expression, sympy.Basic):
        return expression
    if expression in symbols:
        return symbols[expression]
    if missing := expression.atoms(Rounded) - symbols.keys():
        symbols = {**symbols, **{each: value_of(each.definition, symbols) for each in missing}}
    return _private.interpret(expression, symbols)


def values_of(expressions: Iterable[Any], symbols: Symbols) -> list[Any]:
    return [value_of(each, symbols) for each in expressions]


class Layout(NamedTuple):
    """Of a tensor in eager PyTorch, in integers and expressions."""

    dtype: torch.dtype
    shape: list[Any]
    strides: list[Any]
    offset: Any
    order: list[int]  # the axes, from the largest stride to the smallest

    @classmethod
    def of(cls, fake: torch.Tensor) -> "Layout":
        order = sorted(range(fake.dim()), key=lambda axis: -_private.example(fake.stride(axis)))
        shape, strides = ([*map(_expression, each)] for each in (fake.shape, fake.stride()))
        return cls(fake.dtype, shape, strides, _expression(fake.storage_offset()), order)

    @property
    def packed_shape(self) -> list[Any]:
        """Without the repeats of a broadcast."""
        return [1 if self.strides[axis] == 0 != self.shape[axis] else self.shape[axis] for axis in self.order]

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view, which is contiguous if the tensor has no gaps."""
        ordered = tensor.permute(self.order)
        for place, axis in enumerate(self.order):
            if self.strides[axis] == 0 != self.shape[axis]:
                ordered = ordered.narrow(place, 0, 1)
        return ordered

    def unpack(self, packed: torch.Tensor, symbols: Symbols) -> torch.Tensor:
        axes = [self.order.index(axis) for axis in range(len(self.order))]
        return packed.permute(axes).expand(values_of(self.shape, symbols))


class View(NamedTuple):
    """A result in the memory of an input, or of a tensor that the GPU computes."""

    base: torch.fx.Node
    layout: Layout | None  # None for the base itself
    is_absolute: bool  # whether as_strided() has given it an offset that does not follow the base's


class Functional:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._module = module
        nodes = list(module.graph.nodes)
        for node in nodes:
            _check_operator(node)
        self.placeholders = [node for node in nodes if node.op == "placeholder"]
        self.results = [_read_result(each) for each in nodes[-1].args[0]]
        bases = dict.fromkeys(each.base for each in self.results if type(each) is View)
        self.computed = [node for node in bases if node.op != "placeholder"]
        needed = _ancestors([*self.computed, *(node for node in nodes if "aten._assert_async" in str(node.target))])
        self._steps = [node for node in nodes if node in needed and node.op != "placeholder"]
        self.has_work = bool(self._steps)
        self.uploaded = [node for node in self.placeholders if node in needed and not _is_number(node)]
        tensors = (node for node in (*self.placeholders, *self.computed) if isinstance(_fake(node), torch.Tensor))
        self.layouts = {node: Layout.of(_fake(node)) for node in tensors}
        self._numbers = {node: _expression(_fake(node)) for node in nodes if _is_number(node)}
        # These operators count in elements of the storage, so what they read has to keep its place in that.
        self.addressed = _ancestors(node.args[0] for node in self._steps if "as_strided" in str(node.target))

        places = sorted(self._places(), key=operator.itemgetter(2), reverse=True)
        self._sources = {number: source for number, source, _ in places if isinstance(number, sympy.Symbol)}
        used = [number for node, number in self._numbers.items() if node in needed]
        for node in self.uploaded:
            used += self.layouts[node].shape + (self.layouts[node].strides if node in self.addressed else [])
        self.variables = _symbols_in(used)
        unknown = [each for each in _symbols_in([*used, *self.results]) if each not in self._sources]
        if not self._sources.keys() >= {*_symbols_in(getattr(each, "definition", each) for each in unknown)}:
            raise _needs_values()

    def _places(self) -> Iterator[tuple[Any, tuple[int, int | None], bool]]:
        """The numbers among the arguments: where `bind` finds each, and whether a gradient could have another."""
        for index, node in enumerate(self.placeholders):
            if node in self._numbers:
                yield self._numbers[node], (index, None), False
            elif layout := self.layouts.get(node):
                for place, number in enumerate((*layout.shape, *layout.strides, layout.offset)):
                    yield number, (index, place), place >= len(layout.shape)

    def bind(self, args: Sequence[Any]) -> dict[Any, Any]:
        def read(value: Any, place: int | None) -> Any:
            return value if place is None else (*value.shape, *value.stride(), value.storage_offset())[place]

        return {symbol: read(args[index], place) for symbol, (index, place) in self._sources.items()}

    def run(self, inputs: Mapping[torch.fx.Node, torch.Tensor], symbols: Symbols) -> list[torch.Tensor]:
        """The part for the GPU, to be traced. Returns the `computed` tensors, packed."""
        values: dict[torch.fx.Node, Any] = dict(inputs)

        def operand(node: torch.fx.Node) -> Any:
            return value_of(self._numbers[node], symbols) if node in self._numbers else values[node]

        for node in self._steps:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._module)
            elif node not in self._numbers:
                args, keywords = torch.fx.node.map_arg((node.args, node.kwargs), operand)
                values[node] = _RESHAPES.get(node.target, node.target)(*args, **keywords)
        return [self.layouts[node].pack(values[node]) for node in self.computed]


def _check_operator(node: torch.fx.Node) -> None:
    if node.op == "call_function" and getattr(node.target, "namespace", "") == "higher_order":
        inner = next((each for each in node.args[:2] if hasattr(each, "overloadpacket")), None)
        name = f"{inner} within {node.target}" if inner else node.target
        raise UsageError(f"hcq has no GPU kernel for {name}, and runs nothing on the CPU")
    if isinstance(_fake(node), (torch.Tensor, *_SYMBOLIC)) and _private.free_unbacked_symbols(_fake(node)):
        raise _needs_values()


def _needs_values() -> UsageError:
    return UsageError(
        "Dynamo has put a number or a shape that depends on a tensor's values into its graph, as of item(), "
        "nonzero() or mark_unbacked(); without fullgraph=True and capture_scalar_outputs, it returns to the host there"
    )


def _fake(node: torch.fx.Node) -> Any:
    return node.meta.get("val")


def _is_number(node: torch.fx.Node) -> bool:
    return isinstance(_fake(node), (*_SYMBOLIC, int, float))


class Rounded(sympy.Symbol):  # type: ignore[misc]
    """A length such as `int(1.5 * n)`. Graphs compute shapes in integers, so it is a variable that the host sets."""

    definition: Any

    @classmethod
    def of(cls, definition: Any) -> "Rounded":
        symbol: Rounded = cls(str(definition), integer=True)
        symbol.definition = definition
        return symbol


def _expression(number: Any) -> Any:
    if not isinstance(number, _SYMBOLIC):
        return number
    expression = _private.simplified(number)
    if expression.is_Integer:
        return int(expression)
    parts = sympy.preorder_traversal(expression)
    return expression.xreplace({each: Rounded.of(each) for each in parts if type(each).__name__.endswith("ToInt")})


def _symbols_in(values: Iterable[Any]) -> list[Any]:
    free = (sorted(each.free_symbols, key=str) for each in values if isinstance(each, sympy.Basic))
    return [*dict.fromkeys(symbol for symbols in free for symbol in symbols)]


def _ancestors(nodes: Iterable[torch.fx.Node]) -> set[torch.fx.Node]:
    """With the nodes themselves. A number has none, since its expression says all."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if _is_number(node) else node.all_input_nodes
    return found


def _read_result(result: Any) -> Any:
    if not isinstance(result, torch.fx.Node):
        return result
    fake, base, is_absolute = _fake(result), result, False
    if not isinstance(fake, torch.Tensor):
        return _expression(fake)
    while not (fake.is_conj() or fake.is_neg()) and (source := _source(base)):
        if _fake(source).untyped_storage() is not fake.untyped_storage():
            break
        is_absolute |= base.target is aten.as_strided.default and base.args[3:] not in ((), (None,))
        base = source
    return View(base, None if base is result else Layout.of(fake), is_absolute and base.op == "placeholder")


def _source(node: torch.fx.Node) -> torch.fx.Node | None:
    """The tensor of which it could be a view, also by way of the list that split() gives."""
    if not node.args or not isinstance(first := node.args[0], torch.fx.Node):
        return None
    return first if isinstance(_fake(first), torch.Tensor) else _source(first)
