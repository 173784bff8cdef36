"""Loads the C interpreter, which is also where the list of micro-ops comes from."""

from importlib.resources import files
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeVar

from cffi import FFI

T = TypeVar("T")

ffi: Any = FFI()
ffi.cdef((files(__package__) / "interpreter" / "api.h").read_text())
# Never unloaded: at exit, objects with a destructor in the library can outlive this module.
library: Any = ffi.dlopen(str(files(__package__) / "_interpreter.abi3.so"), ffi.RTLD_NOW | ffi.RTLD_NODELETE)


class Definition(NamedTuple):
    """A micro-op: its C function, and how many rows its result and each of its operands span."""

    function: int
    result_rows: int
    operand_rows: tuple[int, ...]


DEFINITIONS = {
    ffi.string(entry.name).decode(): Definition(
        entry.function, int(ffi.string(entry.results) or 0), tuple(map(int, ffi.string(entry.operands).decode()))
    )
    for entry in takewhile(bool, map(library.hcq_definition, count()))
}


def allocated(result: T) -> T:
    """Pass on the result of a C function that returns false or NULL when it runs out of memory."""
    if not result:
        raise MemoryError("the mock GPU's shader interpreter ran out of host memory")
    return result
