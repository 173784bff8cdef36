"""How the native core reads a call of a graph, and where it finds the numbers of the result."""

from collections.abc import Mapping

from hcq.api.buffer import Buffer, signature_of
from hcq.api.view import View
from hcq.encoding.expression import Expr, Operand, Slot
from hcq.graph.tracing.containers import leaves
from hcq.graph.tracing.trace import GraphParameter, Trace
from hcq.native import core
from hcq.runtime.executable import Linker, Resource

_PLAIN_VALUES = (int, float, str, bytes, bool, type(None))  # the native core compares these by value


def declare_arguments(
    linker: Linker, trace: Trace, ring_masks: Mapping[object, int], needs: Mapping[object, int]
) -> dict[object, Operand]:
    """Returns the slots for the addresses of arguments and outputs."""
    addresses: dict[object, Operand] = {}

    def declare_span(root: object, name: str, exact_type: type, signature: bytes | None) -> None:
        addresses[root] = slot = Slot(name)
        resource = Resource(name, ring_masks.get(root, 0))
        linker.declare(
            core.ADDRESS, slot, resource=resource, needs=needs.get(root, 0), exact_type=exact_type, expected=signature
        )

    resources: dict[View, int] = {}
    for parameter in trace.parameters:
        view = parameter.value
        if parameter.token.kind != "buffer":
            _declare_other(linker, parameter)
        elif view in resources:
            linker.declare(core.SAME, size=resources[view])
        else:
            resources[view] = len(linker.resources)
            declare_span(view.root, parameter.name, Buffer, signature_of(view))
    linker.declare(core.SEQUENCE, size=len(trace.outputs))
    for root in trace.outputs:
        declare_span(root, "an output", core.Span, None)
    return addresses


def is_native(trace: Trace) -> bool:
    """Whether the native core can tell this trace's calls from all others."""
    return trace.tokens[0].form is None and all(each.token.native_type for each in trace.numbers if each.token.form)


def _declare_other(linker: Linker, parameter: GraphParameter) -> None:
    token, _, value = parameter
    if token.kind == "sequence":
        linker.declare(core.SEQUENCE, size=token.children, exact_type=list if token.form is list else tuple)
    elif token.is_plain_record:
        linker.declare(core.RECORD, size=token.children, exact_type=token.detail[0], expected=token.detail[1])
    elif token.is_container:  # behind its token, so that no plain tuple can pass for it
        linker.declare(core.SEQUENCE, size=token.children + 1)
        linker.declare(core.IDENTITY, size=id(token))
    elif token.kind == "receiver":
        linker.declare(core.IDENTITY, size=token.detail)
    elif token.is_number:
        linker.declare(core.REAL if value.is_float else core.INTEGER, value, exact_type=token.native_type)
    elif type(value) in _PLAIN_VALUES:
        linker.declare(core.CONSTANT, expected=value)
    else:
        linker.declare(core.IDENTITY, size=id(value))


def index_result(linker: Linker, trace: Trace) -> dict[int, int]:
    """The slots of the result's symbolic numbers, by their ids. All schedules of a graph number them alike."""
    returned = [leaf for _, leaf in leaves(trace.result)]
    returned += [number for view in returned if type(view) is View for number in (view.offset, *view.shape[:1])]
    return {id(number): linker.slots.index(number) for number in returned if isinstance(number, Expr)}
