"""Which pointers a Triton kernel only reads through, found by following them in its IR."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import Any

from triton._C.libtriton import ir
from triton.compiler import make_backend

from hcq.compiler import cache

# Their results are their operands, moved or rearranged.
_DERIVING = {"tt.addptr", "tt.bitcast", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.splat", "arith.select"}
_DERIVING |= {"tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.advance"}
_READING = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}  # through their first operand
_STRUCTURED = {"scf.for", "scf.if"}
_LOOP_BOUNDS = 3  # the first operands of scf.for
_ESCAPED = -1


def find_read_only(compiled: Any) -> list[bool]:
    """By parameter. Any use that is not known to be harmless, such as a cast to an integer, counts as a write."""
    key = cache.digest("read only", compiled.asm["ttir"], _own_source())
    return list(map(bool, cache.Cache().fetch(key, str, lambda: bytes(_follow_pointers(compiled)))))


@functools.cache
def _own_source() -> str:
    return Path(__file__).read_text("utf-8")


def _follow_pointers(compiled: Any) -> list[bool]:
    context = ir.context()
    ir.load_dialects(context)
    make_backend(compiled.metadata.target).load_dialects(context)
    path = next(path for name, path in compiled.metadata_group.items() if name.endswith(".ttir"))
    module = ir.parse_mlir_module(path, context)
    operations: list[Any] = []
    module.walk(operations.append)

    sources = _trace_sources(operations)
    written: set[int] = set()
    pending = [_ESCAPED]
    while pending:
        fresh = sources[pending.pop()] - written
        written |= fresh
        pending += fresh
    function = module.get_function(module.get_entry_func_name())
    return [function.args(index).id() not in written for index in range(function.get_num_args())]


def _trace_sources(operations: list[Any]) -> defaultdict[int, set[int]]:
    """For each value, and for `_ESCAPED`, the values that flow into it."""
    owners = {each.get_region(index).id(): each for each in operations for index in range(each.get_num_regions())}
    sources: defaultdict[int, set[int]] = defaultdict(set)
    for operation in operations:
        name, operands = operation.get_name(), _operands(operation)
        if name in _DERIVING:
            sources[operation.get_result(0).id()].update(operands)
        elif name in _READING:
            sources[_ESCAPED].update(operands[1:])
        elif (
            name == "scf.yield" and (owner := owners[operation.get_block().get_parent().id()]).get_name() in _STRUCTURED
        ):
            for index, operand in enumerate(operands):
                result = owner.get_result(index).id()
                sources[result].add(operand)
                if owner.get_name() == "scf.for":  # its block takes the counter, then what it carries
                    carried = operation.get_block().get_argument(1 + index).id()
                    for value in (result, carried):
                        sources[value] |= {operand, _operands(owner)[_LOOP_BOUNDS + index]}
        elif name != "scf.for":
            sources[_ESCAPED].update(operands)
    return sources


def _operands(operation: Any) -> list[int]:
    return [operation.get_operand(index).id() for index in range(operation.get_num_operands())]
