"""Constants, containers and dtypes as JSON, and back. What does not read as expected raises a `ValueError`."""

import importlib
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hcq.api.buffer import check_dtype
from hcq.encoding.expression import Expr, Operand
from hcq.errors import UsageError
from hcq.graph.tracing.containers import members

T = TypeVar("T")


def expect(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"{value!r:.40} is not of the type {kind.__name__}")
    return value


def natural(value: Any, limit: int = 1 << 63) -> int:
    if not 0 <= expect(value, int) < limit:
        raise ValueError(f"{value!r:.40} is not from 0 to {limit - 1}")
    return int(value)


def pick(table: Sequence[T], index: Any) -> T:
    if type(index) is not int or not 0 <= index < len(table):
        raise ValueError(f"{index!r:.40} is no index of a table of {len(table)}")
    return table[index]


def encode_value(value: Any, symbol: Callable[[Any], dict[str, Any] | None] = lambda _: None) -> Any:
    """`symbol` encodes what only the caller knows. Classes are not stored: a container becomes a plain one."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:  # by its bits, since JSON has no infinity or NaN
        return {"float": struct.pack(">d", value).hex()}
    if type(value) is complex:
        return {"complex": struct.pack(">dd", value.real, value.imag).hex()}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, np.number | np.bool_ | np.void):
        return {"numpy": [encode_dtype(value.dtype), value.tobytes().hex()]}
    if encoded := symbol(value):
        return encoded
    if (items := members(value)) is None:
        raise UsageError(
            f"a graph file cannot hold a {type(value).__name__} as a static argument or in the result; "
            "use numbers, strings, bools or None"
        )
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [encode_value(item, symbol) for item in value]}
    return {"dict": [[encode_value(key), encode_value(item, symbol)] for key, item in items.items()]}


def decode_value(encoded: Any, symbols: Mapping[str, Callable[[Any], Any]]) -> Any:
    if encoded is None or type(encoded) in (bool, int, str):
        return encoded
    ((tag, content),) = expect(encoded, dict).items()
    match tag:
        case "float":
            return struct.unpack(">d", bytes.fromhex(content))[0]
        case "complex":
            return complex(*struct.unpack(">dd", bytes.fromhex(content)))
        case "bytes":
            return bytes.fromhex(content)
        case "numpy":
            return np.frombuffer(bytes.fromhex(content[1]), decode_dtype(content[0]))[0]
        case "list" | "tuple":
            items = [decode_value(item, symbols) for item in expect(content, list)]
            return items if tag == "list" else tuple(items)
        case "dict":
            return {decode_value(key, {}): decode_value(item, symbols) for key, item in expect(content, list)}
    return symbols[tag](content)


def encode_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [encode_dtype(dtype.base), list(dtype.shape)]
    if dtype.fields is None:
        return dtype.str if dtype.type is np.void or dtype.kind in "SU" or not dtype.isnative else dtype.name
    fields = [[name, encode_dtype(dtype.fields[name][0]), dtype.fields[name][1]] for name in dtype.names or ()]
    return {"fields": fields, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}


def decode_dtype(encoded: Any) -> np.dtype[Any]:
    return check_dtype(_dtype(encoded))


def _dtype(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return np.dtype((_dtype(encoded[0]), tuple(map(natural, encoded[1]))))
    if isinstance(encoded, dict):
        fields = encoded["fields"]
        layout: Any = {
            "names": [expect(name, str) for name, _, _ in fields],
            "formats": [_dtype(dtype) for _, dtype, _ in fields],
            "offsets": [natural(offset) for _, _, offset in fields],
            "itemsize": natural(encoded["itemsize"]),
        }
        return np.dtype(layout, align=expect(encoded["aligned"], bool))
    if not re.fullmatch(r"[<>|]?\w{2,40}(\[\w+\])?", expect(encoded, str)):
        raise ValueError(f"{encoded!r:.40} is not a dtype")
    try:
        if encoded.startswith(("bfloat", "float8_")):
            importlib.import_module("ml_dtypes")  # which teaches numpy these names
        return np.dtype(encoded)
    except (ImportError, TypeError):
        raise UsageError(
            f"numpy has no dtype {encoded}; install or import what defines it, such as ml_dtypes"
        ) from None


def decode_shape(encoded: Any) -> tuple[int, ...]:
    natural(len(encoded), 65)
    natural(math.prod(natural(length) or 1 for length in expect(encoded, list)))
    return tuple(encoded)


def decode_operand(value: Any) -> Operand:
    if isinstance(value, Expr) and not value.is_float:
        return value
    return natural(expect(value, int) + (1 << 127), 1 << 128) - (1 << 127)
