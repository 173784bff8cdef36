"""Reading back the arguments that a binder of an executable holds, as patched."""

import itertools
from collections.abc import Iterator

from hcq.native import core
from hcq.runtime.executable import Binding, Executable, slot_value


def held_arguments(executable: Executable, binder: int) -> tuple[object, ...]:
    """Of a queue's command, as `restore` takes them."""
    values, allocations = executable.inputs(binder)
    _, first_slot, _, _, first_resource, _, bindings = executable._binders[binder]
    rest: Iterator[Binding] = iter(bindings)

    def read(binding: Binding) -> object:
        def integers(count: int) -> list[int]:
            return [int(slot_value(values, binding.slot - first_slot + each)) for each in range(count)]

        if binding.resource >= 0 and (allocation := allocations[binding.resource - first_resource]):
            address, nbytes = integers(2) if binding.kind == core.RANGE else (*integers(1), 0)
            return core.Span(allocation, address, nbytes, None)
        match binding.kind:
            case core.RANGE | core.POINTER:
                return None
            case core.INTEGER | core.REAL:
                return slot_value(values, binding.slot - first_slot, is_float=binding.kind == core.REAL)
            case core.DIMENSIONS:
                return tuple(integers(3))
            case core.BYTES:
                return b"".join(word.to_bytes(8, "little") for word in integers(-(-binding.size // 8)))[: binding.size]
        items = tuple(map(read, itertools.islice(rest, binding.size)))
        return items if binding.kind == core.SEQUENCE else (binding.expected, *items)

    return tuple(map(read, rest))
