"""Numbers as users give them, turned into the bits of a parameter's or a buffer's type."""

import numbers
import operator
from typing import Any

import numpy as np

from hcq.compiler.signature import ParameterType
from hcq.encoding.expression import Expr, Number, Operand, bounded, to_float, to_integer
from hcq.errors import UsageError
from hcq.native import core

_FLOAT_OPS = {
    ("float", 8): "identity",
    ("float", 4): "to_float32",
    ("float", 2): "to_float16",
    ("bfloat", 2): "to_bfloat16",
}


def check_integer(value: object, low: int, high: int, what: str) -> int:
    if not isinstance(value, numbers.Integral | Expr):
        raise UsageError(f"{what} must be an integer, not {value!r}")
    return operator.index(bounded(operator.index(value), low, high, what))


def is_floating(type_: ParameterType) -> bool:
    return type_.kind in ("float", "bfloat")


def to_number(value: Any, type_: ParameterType, what: str) -> Number:
    """A Python number of the type's kind, or the expression for one."""
    if type(value) not in (int, float, Expr) and not isinstance(value, Expr):
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise UsageError(f"{what} must be a number ({type_}), not {type(value).__name__}")
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not is_floating(type_):
        return to_integer(value, f"{what} ({type_})")
    try:
        return to_float(value)
    except OverflowError:
        raise UsageError(f"{what} is too large for any float") from None


def to_bits(number: Number, type_: ParameterType, what: str) -> Operand:
    """For what `to_number` gave. A negative integer stays negative."""
    if is_floating(type_):
        op = _FLOAT_OPS[type_.kind, type_.size]
        return Expr(op, number) if isinstance(number, Expr) else core.float_bits(op, number)
    assert not isinstance(number, float)
    bits = 1 if type_.kind == "bool" else 8 * type_.size
    low = -(1 << bits - 1) if type_.kind == "signed" else 0
    return bounded(number, low, low + (1 << bits) - 1, what)


def element_type(dtype: np.dtype[Any]) -> ParameterType | None:
    """None for a dtype that is no plain number."""
    if dtype.name == "bfloat16":
        return ParameterType("bfloat", 2)
    match dtype.kind:
        case "b":
            return ParameterType("bool", 1)
        case "i":
            return ParameterType("signed", dtype.itemsize)
        case "u":
            return ParameterType("unsigned", dtype.itemsize)
        case "f" if dtype.name in ("float16", "float32", "float64"):
            return ParameterType("float", dtype.itemsize)
    return None


def fill_pattern(value: Any, dtype: np.dtype[Any]) -> tuple[Operand, int]:
    """The unsigned pattern that fills a buffer of `dtype` with `value`, and its size."""
    what = f"the value to fill a {dtype} buffer with"
    if type_ := element_type(dtype):
        return to_bits(to_number(value, type_, what), type_, what) & (1 << 8 * type_.size) - 1, type_.size
    if not isinstance(value, numbers.Number | np.generic):
        raise UsageError(f"{what} must be a constant number, not {value!r}")
    if _is_integral(dtype):
        value = to_array(value, dtype)
    try:
        element = np.array(value, dtype).tobytes()
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{what} does not fit: {error}") from None
    for size in (1, 2, 4, 8):
        if element[:size] * (len(element) // size) == element:
            return int.from_bytes(element[:size], "little"), size
    raise UsageError(f"a copy engine repeats 1, 2, 4 or 8 bytes, and {value!r} as {dtype} is not such a pattern")


def to_array(data: Any, dtype: np.dtype[Any] | None = None) -> np.ndarray:
    """As numpy would read `data`. A float is rounded to `dtype`; any other change of a value is refused."""
    is_listed = isinstance(data, list | tuple)
    try:
        if dtype is not None and dtype.names:
            return _to_records(np.array(data, dtype) if is_listed else np.asarray(data), dtype)
        array = np.asarray(data)
        if dtype is None or not array.size or array.dtype == dtype:
            return array
        if array.dtype.kind in "OSU" or array.dtype.names or (array.dtype.kind == "c" and dtype.kind != "c"):
            raise TypeError(f"{array.dtype} does not convert to it")
        if _is_integral(dtype) and is_listed and array.dtype.kind == "f":
            array = np.array(data, object)  # numpy made floats of them, rounding large integers
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"this is no array{'' if dtype is None else f' of {dtype}'}: {error}") from None
    if _is_integral(dtype) and not np.array_equal(converted, array):
        raise UsageError(f"these values do not all fit {dtype}; convert them with astype() first")
    return converted


def _is_integral(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("bool", "int", "uint"))  # not by its kind, which is "V" for ml_dtypes' int4


def _to_records(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """By the fields' names, where numpy would go by their positions."""
    if array.dtype == dtype:
        return array
    if set(array.dtype.names or ()) != set(dtype.names or ()):
        raise TypeError(f"{array.dtype} has other fields")
    records = np.zeros(array.shape, dtype)
    for name in dtype.names or ():
        records[name] = to_array(array[name], dtype[name].base)
    return records
