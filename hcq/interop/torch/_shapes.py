"""From `torch.export`'s `dynamic_shapes` to torch's symbols, and from those to hcq's."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.export import Dim

from hcq.api import work
from hcq.encoding.expression import Operand, bounded, less, maximum, minimum, require
from hcq.errors import UsageError
from hcq.graph.tracing.containers import member_name, members
from hcq.interop.torch import _private

Formula: TypeAlias = int | str | list[Any]  # a number, a symbol, or the name of a sympy function and its operands


def equal(left: Operand, right: Operand) -> Operand:
    return less(left, right + 1) & less(right, left + 1)


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Min": _folded(minimum),
    "Max": _folded(maximum),
    "And": _folded(operator.and_),
    "Or": _folded(operator.or_),
    "Not": lambda condition: condition ^ 1,
    "Abs": abs,
    "Identity": lambda number: number,
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "ModularIndexing": lambda index, divisor, modulus: index // divisor % modulus,
    "Equality": equal,
    "Unequality": lambda left, right: equal(left, right) ^ 1,
    "StrictLessThan": less,
    "StrictGreaterThan": lambda left, right: less(right, left),
    "LessThan": lambda left, right: less(right, left) ^ 1,
    "GreaterThan": lambda left, right: less(left, right) ^ 1,
}


def formula(value: Any) -> Formula:
    """Of an integer, symbolic or not, or of a sympy condition."""
    if isinstance(value, torch.SymInt):
        value = _private.expression(value)
    if isinstance(value, int) or value.is_Integer:
        return int(value)
    if value.is_Symbol:
        return str(value)
    if value.is_Boolean and value.is_Atom:
        return int(bool(value))
    name = type(value).__name__
    if name in ("CeilToInt", "FloorToInt", "TruncToInt") and type(value.args[0]).__name__ == "IntTrueDiv":
        dividend, divisor = map(formula, value.args[0].args)
        return ["FloorDiv", ["Add", dividend, divisor, -1] if name == "CeilToInt" else dividend, divisor]
    if name not in _FUNCTIONS:
        raise UsageError(f"a graph computes its shapes in integers, and cannot compute {value}; make that axis static")
    return [name, *map(formula, value.args)]


def evaluate(formula: Formula, symbols: Mapping[str, Operand]) -> Operand:
    if isinstance(formula, list):
        return _FUNCTIONS[formula[0]](*(evaluate(each, symbols) for each in formula[1:]))
    return symbols[formula] if isinstance(formula, str) else formula


class Variable(NamedTuple):
    """A `Dim`."""

    name: str
    least: int
    most: int


class Axis(NamedTuple):
    """Its length is `scale * variable + shift`."""

    variable: Variable
    scale: int = 1
    shift: int = 0

    @property
    def most(self) -> int:
        return self.scale * self.variable.most + self.shift


Lengths = Mapping[Variable, int]
Axes = dict[str, dict[int, Axis]]  # by the name of a tensor among the arguments


def read_axes(dynamic_shapes: Any, function: Any, bound: inspect.BoundArguments) -> Axes:
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(function, bound.args, bound.kwargs)
    arguments = bound.arguments
    if dynamic_shapes is None:
        return {}
    if isinstance(dynamic_shapes, list | tuple):
        if len(dynamic_shapes) == len(bound.args) and len(dynamic_shapes) != len(arguments):
            dynamic_shapes = bound.signature.bind(*dynamic_shapes).arguments  # one for each of *args
        elif len(dynamic_shapes) == len(arguments):
            dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=True))
    if not isinstance(dynamic_shapes, Mapping) or not dynamic_shapes.keys() <= arguments.keys():
        raise UsageError(
            f"dynamic_shapes has an entry for each of the arguments {', '.join(arguments)}, by name or in order; "
            f"not {dynamic_shapes!r}"
        )
    return dict(pair for name, spec in dynamic_shapes.items() for pair in _read(spec, arguments[name], name))


def _read(spec: Any, value: Any, name: str) -> Iterator[tuple[str, dict[int, Axis]]]:
    if spec is None:
        return
    specs = members(spec)
    if specs is not None and isinstance(value, torch.Tensor):
        yield name, dict(_read_tensor(specs, value.shape, name))
        return
    items = members(value)
    if specs is None or items is None or not (specs.keys() <= items.keys() or len(specs) == len(items)):
        raise UsageError(f"dynamic_shapes has {spec!r} for {name}, which is a {type(value).__name__}")
    keys = specs if specs.keys() <= items.keys() else items  # a list stands for the fields of a dataclass
    for key, item_spec in zip(keys, specs.values(), strict=True):
        yield from _read(item_spec, items[key], member_name(name, value, key))


def _read_tensor(specs: Mapping[Any, Any], shape: Sequence[int], name: str) -> Iterator[tuple[int, Axis]]:
    for axis, dim in specs.items():
        if type(axis) is not int or not -len(shape) <= axis < len(shape):
            raise UsageError(f"dynamic_shapes names axis {axis!r} of {name}, whose shape is {tuple(shape)}")
        what = f"axis {axis} of {name}"
        if dim is None or dim == Dim.STATIC or (type(dim) is int and dim == shape[axis]):
            continue
        if not isinstance(dim, Dim | type(Dim.AUTO)):
            raise UsageError(f"dynamic_shapes has {dim!r} for {what}, of length {shape[axis]}; give a Dim or None")
        root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda length: length)
        if not isinstance(root.max, int):
            raise UsageError(f'a graph plans its memory ahead, so {what} needs a bound, as Dim("batch", max=8) has')
        variable = Variable(getattr(root, "__name__", f"{name}.shape[{axis}]"), root.min or 0, root.max)
        yield axis % len(shape), Axis(variable, derive(1) - derive(0), derive(0))


def solve(axes: Axes, shapes: Mapping[str, Sequence[Operand]]) -> dict[Variable, Operand]:
    """The variables' values for these shapes. Checks that they fit: now, or for symbolic ones at each call."""
    values: dict[Variable, Operand] = {}
    for name, by_index in axes.items():
        for index, (variable, scale, shift) in by_index.items():
            length, what = shapes[name][index], f"the length of axis {index} of {name}"
            if variable in values:
                wanted = scale * values[variable] + shift
                work.check(bounded(length, wanted, wanted, f"{what}, which follows from {variable.name},"))
                continue
            work.check(bounded(length, scale * variable.least + shift, scale * variable.most + shift, what))
            if scale > 1:
                work.check(require(less((length - shift) % scale, 1), f"{what} is not {scale} * n + {shift}"))
            values[variable] = length if (scale, shift) == (1, 0) else maximum(length - shift, 0) // scale
    return values
