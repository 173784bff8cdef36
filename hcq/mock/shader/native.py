"""Loads the C interpreter, which is also where the list of micro-ops comes from."""

from functools import cache
from importlib.resources import files
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeVar

from cffi import FFI

T = TypeVar("T")

ffi: Any = FFI()
ffi.cdef((files(__package__) / "interpreter" / "api.h").read_text())

LIBRARY_FILES = {32: "_interpreter.abi3.so", 64: "_interpreter64.abi3.so"}  # by the number of lanes in a wave
RANGE = -1  # in place of a number of rows


class Definition(NamedTuple):
    """A micro-op: its C function, and how many rows its result and each of its operands span."""

    function: int
    result_rows: int
    operand_rows: tuple[int, ...]


class Interpreter(NamedTuple):
    lanes: int
    library: Any
    definitions: dict[str, Definition]


@cache
def interpreter(lanes: int) -> Interpreter:
    """The library that is compiled for waves of that many lanes."""
    # Never unloaded: at exit, objects with a destructor in the library can outlive this module.
    loaded = ffi.dlopen(str(files(__package__) / LIBRARY_FILES[lanes]), ffi.RTLD_NOW | ffi.RTLD_NODELETE)
    definitions = {
        ffi.string(entry.name).decode(): Definition(entry.function, sum(_shape(entry.results)), _shape(entry.operands))
        for entry in takewhile(bool, map(loaded.hcq_definition, count()))
    }
    return Interpreter(lanes, loaded, definitions)


def _shape(text: Any) -> tuple[int, ...]:
    return tuple(RANGE if digit == "*" else int(digit) for digit in ffi.string(text).decode())


library: Any = interpreter(32).library  # for constants and page tables, which are the same in both


def allocated(result: T) -> T:
    """Pass on the result of a C function that returns false or NULL when it runs out of memory."""
    if not result:
        raise MemoryError("the mock GPU's shader interpreter ran out of host memory")
    return result
