"""How the native core reads a call of a graph, and where it finds the numbers of the result."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from hcq.api.buffer import Buffer
from hcq.api.buffer_type import type_of
from hcq.api.view import View
from hcq.encoding.expression import Expr, Length, Operand, Slot
from hcq.graph.tracing.arguments import Keywords
from hcq.graph.tracing.containers import leaves, slot_names
from hcq.graph.tracing.trace import GraphParameter, Trace
from hcq.native import core
from hcq.runtime.executable import Linker, Resource

_PLAIN_VALUES = (int, float, str, bytes, bool, type(None))  # the native core compares these by value


def declare_arguments(
    linker: Linker, trace: Trace, ring_masks: Mapping[object, int], needs: Mapping[object, int]
) -> dict[object, Operand]:
    """Returns the slots for the addresses of arguments and outputs."""
    addresses: dict[object, Operand] = {}

    def declare_span(root: object, name: str, exact_type: type, view: View | None = None) -> None:
        addresses[root] = slot = Slot(name)
        resource = Resource(name, ring_masks.get(root, 0))
        lengths = [each for each in view.shape if type(each) is Length] if view else []
        details = {"needs": needs.get(root, 0), "exact_type": exact_type, "expected": view and _pattern(view)}
        linker.declare(core.DYNAMIC if lengths else core.ADDRESS, slot, *lengths, resource=resource, **details)

    resources: dict[View, int] = {}
    for parameter in trace.parameters:
        view = parameter.value
        if parameter.token.kind != "buffer":
            _declare_other(linker, parameter)
        elif view in resources:
            linker.declare(core.SAME, size=resources[view])
        else:
            resources[view] = len(linker.resources)
            declare_span(view.root, parameter.name, Buffer, view)
    linker.declare(core.SEQUENCE, size=len(trace.outputs))
    for root in trace.outputs:
        declare_span(root, "an output", core.Span)
    return addresses


def _pattern(argument: View) -> object:
    """Its type; or with dynamic axes, what `read_lengths` in bind.c takes."""
    if type(argument.nbytes) is int:
        return type_of(argument)
    return type_of(argument).element, *(~each.most if type(each) is Length else each for each in argument.shape)


def is_native(trace: Trace) -> bool:
    """Whether the native core can tell this trace's calls from all others."""
    if any(each.token.kind == "static" and isinstance(each.value, np.void) for each in trace.parameters):
        return False  # it can change in place
    return trace.tokens[0].form is None and all(each.token.native_type for each in trace.numbers if each.token.form)


def _native_record(kind: Any, keys: list[Any]) -> tuple[int, type | None]:
    """The kind of binding, and the class if the native core can read all of an instance without running Python."""
    slots, has_dict = slot_names(kind), kind.__dictoffset__ != 0
    if issubclass(kind, dict | list | tuple):
        is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields") and not has_dict
        return core.RECORD, kind if kind in (dict, Keywords) or (is_named_tuple and _is_read_as_tuple(kind)) else None
    if kind.__getattribute__ not in (object.__getattribute__, SimpleNamespace.__getattribute__):
        return core.RECORD, None
    if has_dict:
        is_computed = any(inspect.isdatadescriptor(inspect.getattr_static(kind, key, None)) for key in keys)
        return core.RECORD, None if slots or is_computed else kind
    return core.SLOTS, kind if set(keys) == set(slots) else None


def _is_read_as_tuple(kind: type[Any]) -> bool:
    return bool(kind.__getitem__ is tuple.__getitem__ and kind.__iter__ is tuple.__iter__)


def _declare_other(linker: Linker, parameter: GraphParameter) -> None:
    token, _, value = parameter
    if token.kind == "sequence":
        linker.declare(core.SEQUENCE, size=token.children, exact_type=list if token.form is list else tuple)
    elif token.is_container:
        kind, exact_type = _native_record(token.detail[0], value) if token.kind == "record" else (core.RECORD, None)
        linker.declare(kind, size=token.children, exact_type=exact_type, expected=value)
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
    views = [leaf for leaf in returned if type(leaf) is View]
    returned += [number for view in views for number in (view.offset, *view.shape, *(view.strides or ()))]
    return {id(number): linker.slots.index(number) for number in returned if isinstance(number, Expr)}
