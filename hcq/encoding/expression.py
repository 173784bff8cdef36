"""Numbers whose value is known only when a recording is patched or a graph is called.

An `Expr` is a pure tree over slots and constants, with Python's arithmetic. The functions here take plain numbers
as well and then compute at once, so that one encoder or one check serves constants and slots alike.
"""

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from hcq.errors import UsageError

_INT128 = range(-(1 << 127), 1 << 127)
_NODES_SHOWN = 100  # a check's message names its numbers, and a captured loop makes trees as deep as it is long
_ONLY_INT = frozenset([int])


def _binary(name: str, *, reflected: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        return _combine(name, other, self) if reflected else _combine(name, self, other)

    return method


_add = _binary("add")


def _unknown(self: "Expr", *_: object, **__: object) -> NoReturn:
    raise UsageError(f"the value of {self!r} is not known during a capture")


class Expr:
    """`op` names an operation of the native evaluator; `what` words its failure."""

    __slots__ = ("is_float", "op", "operands", "what")

    def __init__(self, op: str, *operands: "Number", is_float: bool = False, what: str = "") -> None:
        self.op = op
        self.operands = operands
        self.is_float = is_float
        self.what = what

    def __repr__(self) -> str:
        names: dict[str, None] = {}
        nodes, seen = [self], set()
        for node in itertools.islice(nodes, _NODES_SHOWN):  # breadth first: the loop appends to `nodes`
            if isinstance(node, Slot):
                names[node.what] = None
            elif id(node) not in seen:
                seen.add(id(node))
                nodes += [operand for operand in node.operands if isinstance(operand, Expr)]
        return f"<a number computed from {', '.join(names) or 'the arguments'}>"

    def __add__(self, other: Any) -> "Expr":
        if type(other) is int and self.op == "input" and not self.is_float and 0 <= other < _INT128.stop:
            return Expr("add", self, other) if other else self  # a short cut for the commonest case, an offset
        return _add(self, other)

    __radd__ = _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", reflected=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __lshift__, __rlshift__ = _binary("lshift"), _binary("lshift", reflected=True)
    __rshift__, __rrshift__ = _binary("rshift"), _binary("rshift", reflected=True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")

    def __invert__(self) -> "Expr":
        return self ^ -1

    def __neg__(self) -> "Expr":
        return self * -1

    def __pos__(self) -> "Expr":
        return self

    def __abs__(self) -> "Expr":
        return Expr("float_abs", self, is_float=True) if self.is_float else Expr("max", self, -self)

    __bool__ = __index__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _unknown


Operand: TypeAlias = int | Expr
Number: TypeAlias = int | float | Expr


class Slot(Expr):
    """A number that is given from outside. `numpy_type` is that of a captured argument's example, if it had one."""

    __slots__ = ("needs_numpy_type", "numpy_type")

    def __init__(self, name: str, *, is_float: bool = False, numpy_type: type[np.generic] | None = None) -> None:
        super().__init__("input", is_float=is_float, what=name)
        self.numpy_type = numpy_type
        self.needs_numpy_type = False

    def __repr__(self) -> str:
        return f"<{self.what}>"


class AlignedAddress(Expr):
    """`base + offset`, where `base` is a multiple of `alignment`. Its low bits are known, so they cost no checks."""

    __slots__ = ("_alignment",)

    def __init__(self, base: Expr, offset: int, alignment: int) -> None:
        super().__init__("add", base, offset)
        self._alignment = alignment

    def __add__(self, other: Any) -> Expr:
        base, offset = split_addend(self)
        if type(other) is int:
            return AlignedAddress(base, offset + other, self._alignment)
        return _add(base, other) + offset  # the constant last, where a site adds it

    def __rsub__(self, other: Any) -> Expr:
        if type(other) is not int:
            return super().__rsub__(other)
        base, offset = split_addend(self)
        return AlignedAddress(-base, other - offset, self._alignment)

    def __and__(self, mask: Any) -> Any:
        is_known = type(mask) is int and 0 <= mask < self._alignment
        return split_addend(self)[1] & mask if is_known else super().__and__(mask)

    def __mod__(self, divisor: Any) -> Any:
        is_known = type(divisor) is int and divisor > 0 and not self._alignment % divisor
        return split_addend(self)[1] % divisor if is_known else super().__mod__(divisor)


class Length(Slot):
    """Of a dynamic axis of a graph's argument. A call in which it is more than `most` does not match."""

    __slots__ = ("most",)

    def __init__(self, name: str, most: int) -> None:
        super().__init__(name)
        self.most = most


def are_integers(values: Iterable[object]) -> bool:
    """Whether all are plain integers, and so known now."""
    return _ONLY_INT.issuperset(map(type, values))


def is_float(value: Number) -> bool:
    return value.is_float if isinstance(value, Expr) else isinstance(value, float)


def to_float(value: Number) -> "float | Expr":
    if isinstance(value, Expr):
        return value if value.is_float else Expr("to_float", value, is_float=True)
    return float(value)


def rounded(value: "float | Expr", dtype: str) -> Expr:
    """To the nearest value of the floating-point type of that name."""
    if dtype in ("float64", "float128"):
        return value if isinstance(value, Expr) else Expr("identity", value, is_float=True)
    if dtype not in ("float32", "float16", "bfloat16"):
        raise UsageError(f"a graph cannot compute in {dtype}; pass a Python float")
    return Expr(f"round_{dtype}", value, is_float=True)


def _combine(name: str, left: Number, right: Number) -> Expr:
    if is_float(left) or is_float(right):
        if name in ("lshift", "rshift", "and", "or", "xor"):
            raise UsageError("bit operations need integers, and this captured number is a float")
        return Expr(f"float_{name}", to_float(left), to_float(right), is_float=True)
    _check_constants(left, right)
    if name == "sub" and isinstance(right, int):
        name, right = "add", -right
    if name == "add":
        if isinstance(left, int):
            left, right = right, left
        if isinstance(left, Expr) and isinstance(right, int):
            base, addend = split_addend(left)
            return Expr("add", base, addend + right) if addend + right else base
    return Expr(name, left, right, is_float=name == "truediv")


def _check_constants(*operands: Number) -> None:
    if any(isinstance(operand, int) and not _INT128.start <= operand < _INT128.stop for operand in operands):
        raise UsageError("arithmetic on captured integers has 128 bits, and a constant in it needs more")


def unvisited(root: Expr, visited: Container[int]) -> Iterator[Expr]:
    """The nodes whose ids are not in `visited`, operands first. The caller adds each before it asks for the next."""
    pending = [root]
    while pending:  # no recursion: a captured loop makes deep trees
        node = pending[-1]
        if id(node) in visited:
            pending.pop()
        elif missing := [each for each in node.operands if isinstance(each, Expr) and id(each) not in visited]:
            pending += missing
        else:
            yield pending.pop()


def split_addend(value: Expr) -> tuple[Expr, int]:
    """Take a constant term off, which a site can add by itself."""
    if value.op == "add":
        base, addend = value.operands
        if isinstance(base, Expr) and isinstance(addend, int):
            return base, addend
    return value, 0


def _integer_function(op: str, compute: Callable[[int, int], int]) -> Callable[[Operand, Operand], Operand]:
    def function(left: Operand, right: Operand) -> Operand:
        if isinstance(left, int) and isinstance(right, int):
            return int(compute(left, right))
        return Expr(op, left, right)

    return function


minimum = _integer_function("min", min)
maximum = _integer_function("max", max)
less = _integer_function("less", operator.lt)


def compared(name: str, left: Number, right: Number) -> Expr:
    """1 or 0, for a comparison named as in the module `operator`."""
    if name in ("gt", "ge"):
        return compared(name.replace("g", "l"), right, left)
    if name in ("eq", "ne"):
        return (compared("le", left, right) & compared("le", right, left)) ^ int(name == "ne")
    if is_float(left) or is_float(right):
        return Expr("float_less" if name == "lt" else "float_at_most", to_float(left), to_float(right))
    return Expr("less", left, right) if name == "lt" else Expr("less", right, left) ^ 1


def extreme(left: Number, right: Number, *, least: bool) -> Number:
    """The lesser or the greater. It is a float if either is one, and NaN if either is."""
    if not is_float(left) and not is_float(right):
        if isinstance(left, Expr) or isinstance(right, Expr):
            _check_constants(left, right)
        return (minimum if least else maximum)(cast(Operand, left), cast(Operand, right))
    left, right = to_float(left), to_float(right)
    first, second = (right, left) if least else (left, right)
    if isinstance(first, float) and isinstance(second, float):
        return right if first < second or math.isnan(cast(float, right)) else left
    return Expr("where", compared("lt", first, second) | compared("ne", right, right), right, left, is_float=True)


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
    """`chosen if condition else otherwise`"""
    if isinstance(condition, int):
        return chosen if condition else otherwise
    return Expr("where", condition, chosen, otherwise)


def same(left: Number, right: Number, depth: int = 6) -> bool:
    """Whether two operands are equal whatever the slots hold. False where `depth` levels do not show it."""
    if not isinstance(left, Expr) or not isinstance(right, Expr):
        return type(left) is type(right) and left == right
    if left is right:
        return True
    if not depth or left.op != right.op or left.op == "input":
        return False
    return all(same(one, other, depth - 1) for one, other in zip(left.operands, right.operands, strict=True))


def bounded(value: Operand, low: Operand, high: Operand, what: str) -> Operand:
    """Return `value`, refusing it outside `low` to `high`: now if all are known, else whenever they are given."""
    if isinstance(value, int) and isinstance(low, int) and isinstance(high, int):
        if not low <= value <= high:
            raise UsageError(describe_failure("bounded", what, value, low, high))
        return value
    return Expr("bounded", value, low, high, what=what)


def require(condition: Operand, message: str) -> Operand:
    """Refuse with `message` if `condition` is zero: now if it is known, else whenever it is given."""
    if isinstance(condition, Expr):
        return Expr("require", condition, what=message)
    if not condition:
        raise UsageError(message)
    return condition


def to_integer(value: Number, what: str) -> Operand:
    """Refuse a fraction."""
    if isinstance(value, Expr):
        return Expr("to_integer", value, what=what) if value.is_float else value
    if isinstance(value, float) and not value.is_integer():
        raise UsageError(describe_failure("to_integer", what))
    return int(value)


def describe_failure(op: str, what: str, value: int = 0, low: int = 0, high: int = 0) -> str:
    match op:
        case "bounded" if value.bit_length() > 256:
            return f"{what} has {value.bit_length():,} bits, but must be from {low:,} to {high:,}"
        case "bounded" if low == high:
            return f"{what} is {value:,}, but must be {low:,}"
        case "bounded":
            return f"{what} is {value:,}, but must be from {low:,} to {high:,}"
        case "require":
            return what
        case "to_integer":
            return f"{what} must be a whole number"
        case "floordiv" | "mod" | "truediv" | "float_floordiv" | "float_mod" | "float_truediv":
            return "with these arguments the captured function divides by zero"
        case _:
            return f"with these arguments a captured {op!r} has no result of its type (integers have 128 bits)"
