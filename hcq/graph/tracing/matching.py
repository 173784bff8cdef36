"""Holding a call against the signature that a trace was made for."""

from collections.abc import Sequence
from typing import Any

from hcq.errors import UsageError
from hcq.graph.tracing.arguments import Flat, Keywords, Token, form_of
from hcq.graph.tracing.trace import GraphParameter, Trace


def check_fit(trace: Trace, flat: Flat) -> None:
    """Refuse a call of another signature. Forms may differ, and an int may stand for a float."""
    for parameter, token, value in zip(trace.parameters, flat.tokens, flat.values, strict=False):
        own = parameter.token
        if token[:2] != own[:2] and (own.kind, token.kind) != ("float", "int"):
            difference = _describe_difference(trace, flat, parameter, _describe(token, value))
            raise UsageError(f"{difference}; hcq.jit captures again for each new signature")
        if own.is_number and parameter.value.needs_numpy_type and form_of(value) is not parameter.value.numpy_type:
            raise UsageError(
                f"{parameter.name} goes to a kernel without a signature, so it must stay a numpy."
                f"{parameter.value.numpy_type.__name__}"
            )


def fits_exactly(trace: Trace, flat: Flat) -> bool:
    """For a call that `check_fit` has passed: whether its forms are the trace's too."""
    return all(
        own.form == token.form or (own.is_number and own.form is None)
        for own, token in zip(trace.tokens, flat.tokens, strict=True)
    )


def _describe_difference(trace: Trace, flat: Flat, parameter: GraphParameter, given: str) -> str:
    captured_names = _outermost([(each.token, each.name) for each in trace.parameters])
    given_names = _outermost(list(zip(flat.tokens, flat.names, strict=True)))
    if captured_names != given_names:
        return f"the graph of {trace.name} was captured with the arguments ({captured_names}), not ({given_names})"
    captured = _describe(parameter.token, parameter.value)
    return f"{parameter.name} is {given}, but the graph of {trace.name} was captured for {captured}"


def _describe(token: Token, value: Any) -> str:
    match token.kind:
        case "sequence":
            return f"a sequence of {token.detail}"
        case "record":
            return f"a {token.detail[0].__name__} with {list(token.detail[1])}"
        case "struct":
            return f"a {token.detail.dtype or token.detail.kind.__name__} of {token.detail.nbytes} bytes"
        case "int":
            return "an integer"
        case "float":
            return "a float"
    return repr(value)


def _outermost(nodes: Sequence[tuple[Token, str]]) -> str:
    """The names of a call's arguments, without those of their items."""
    names, inner = [], 0
    for token, name in nodes[1:]:
        if token.kind == "record" and token.detail[0] is Keywords:
            continue
        names += [] if inner else [name]
        inner += token.children - bool(inner)
    return ", ".join(names)
