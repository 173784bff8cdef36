"""Numbers as users give them, turned into the bits of a parameter's or a buffer's type."""

import math
import numbers
import operator
import struct
from typing import Any

import numpy as np

from hcq.api.nodes import Words
from hcq.api.symbol import StandIn, StructSymbol, Symbol, is_a, is_complex, type_name, unwrap
from hcq.compiler.signature import ParameterType
from hcq.encoding.expression import Expr, Number, Operand, bounded, to_float, to_integer
from hcq.errors import UsageError
from hcq.native import core

_FLOAT_CODES = {2: "<e", 4: "<f", 8: "<d"}
_FLOAT_OPS = {
    ("float", 8): "identity",
    ("float", 4): "to_float32",
    ("float", 2): "to_float16",
    ("bfloat", 2): "to_bfloat16",
}


def check_integer(value: object, low: int, high: int, what: str) -> int:
    if is_a(value, Symbol):
        value._refuse()
    if not isinstance(value, numbers.Integral):
        raise UsageError(f"{what} must be an integer, not {value!r}")
    return operator.index(bounded(operator.index(value), low, high, what))


def is_floating(type_: ParameterType) -> bool:
    return type_.kind in ("float", "bfloat")


def to_number(value: Any, type_: ParameterType, what: str) -> Number:
    """A Python number of the type's kind, or the expression for one."""
    if type(value) is not int and type(value) is not float and not isinstance(value := unwrap(value), Expr):
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise UsageError(f"{what} must be a number ({type_}), not {type_name(value)}")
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


def to_pattern(number: Number, type_: ParameterType, what: str) -> Operand:
    """`to_bits`, unsigned."""
    return to_bits(number, type_, what) & (1 << 8 * type_.size) - 1


def to_wide_bits(number: Number, type_: ParameterType, what: str) -> bytes | Words:
    """Of a 128-bit integer, which is passed as a struct is. A slot has a sign, and holds no more than that."""
    if not isinstance(number, Expr):
        return int(to_pattern(number, type_, what)).to_bytes(type_.size, "little")
    checked = number if type_.kind == "signed" else bounded(number, 0, (1 << 127) - 1, what)
    return checked & (1 << 64) - 1, checked >> 64


def from_bits(bits: int, type_: ParameterType) -> int | float:
    """A number that `to_bits` turns into these."""
    if not is_floating(type_):
        return bits
    size, bits = (4, bits << 16) if type_.kind == "bfloat" else (type_.size, bits)
    return float(struct.unpack(_FLOAT_CODES[size], bits.to_bytes(size, "little"))[0])


def to_struct(value: Any, nbytes: int) -> bytes | Words | None:
    """The bytes of a numpy value, a complex number or a stand-in for one; None if they are not `nbytes`."""
    if is_a(value, StructSymbol):
        if type(value._sample) is not complex and len(to_bytes(value._sample)) != nbytes:
            return None
        items = tuple(map(unwrap, value._items))
        return _complex_words(*items, nbytes=nbytes) if is_complex(value._sample) else items
    if type(value) is complex:
        words = _complex_words(value.real, value.imag, nbytes=nbytes)
        return words and struct.pack(f"<{len(words)}Q", *words)
    if isinstance(value, bytes | bytearray) or (
        isinstance(value, np.generic | np.ndarray) and not value.dtype.hasobject
    ):
        return content if len(content := to_bytes(value)) == nbytes else None
    return None


def to_bytes(value: Any) -> bytes:
    """In the host's byte order."""
    if isinstance(value, np.generic | np.ndarray):
        return value.astype(value.dtype.newbyteorder("=")).tobytes()
    return bytes(value)


def _complex_words(*parts: Any, nbytes: int) -> Words | None:
    if nbytes not in (8, 16):
        return None
    real, imag = (to_bits(part, ParameterType("float", nbytes // 2), "") for part in parts)
    return (real, imag) if nbytes == 16 else (real | imag << 32,)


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


def fill_patterns(value: Any, dtype: np.dtype[Any], offset: int = 0) -> tuple[list[Operand], int]:
    """The unsigned patterns, one after the other, of an element of `dtype` that holds `value`, and their size.

    Those of a compound element suit its `offset` in memory.
    """
    if type_ := element_type(dtype):
        what = f"the value to fill a {dtype} buffer with"
        return [to_pattern(to_number(value, type_, what), type_, what)], type_.size
    size = math.gcd(dtype.itemsize, offset, 8)
    if is_a(value, StandIn) and (words := _symbolic_element(value, dtype)):
        mask = (1 << 8 * size) - 1
        return [words[start // 8] >> 8 * (start % 8) & mask for start in range(0, dtype.itemsize, size)], size
    element = _constant_element(_value_of(value), dtype)
    for period in (1, 2, 4, 8):
        if not offset % period and element[:period] * (len(element) // period) == element:
            return [int.from_bytes(element[:period], "little")], period
    return np.frombuffer(element, f"<u{size}").tolist(), size


def _value_of(value: Any) -> Any:
    """Where no expression can convert a symbol, the function is traced for each value."""
    if type(value) is tuple:
        return tuple(map(_value_of, value))
    return value._value() if is_a(value, StandIn) else value


def _constant_element(value: Any, dtype: np.dtype[Any]) -> bytes:
    what = f"the value to fill a {dtype} buffer with"
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if not isinstance(value, numbers.Number | np.generic) and not (dtype.names and isinstance(value, tuple)):
        raise UsageError(f"{what} must be one constant element, not {value!r}")
    if _is_integral(dtype) or (dtype.names and isinstance(value, np.void)):
        value = to_array(value, dtype)
    element = np.zeros((), dtype)  # so that a record's padding is zero
    try:
        element[()] = value
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{what} does not fit: {error}") from None
    return element.tobytes()


def _symbolic_element(value: Any, dtype: np.dtype[Any]) -> Words | None:
    words: Any = None
    if dtype.kind == "c" and is_a(value, Symbol):
        words = _complex_words(to_float(unwrap(value)), 0.0, nbytes=dtype.itemsize)
    elif dtype.kind == "c" and is_complex(value._sample):
        words = _complex_words(*map(unwrap, value._items), nbytes=dtype.itemsize)
    elif is_a(value, StructSymbol) and isinstance(value._sample, np.void) and value._sample.dtype == dtype:
        words = to_struct(value, dtype.itemsize)
    return tuple(words) if words else None


def to_array(data: Any, dtype: np.dtype[Any] | None = None) -> np.ndarray:
    """As numpy would read `data`. A float is rounded to `dtype`; any other change of a value is refused."""
    is_listed = is_a(data, list) or is_a(data, tuple)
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
