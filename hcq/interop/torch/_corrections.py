"""Changes to how Inductor lowers a graph, where it would give a wrong result or do what suits only a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from hcq.interop.torch import _private

aten = torch.ops.aten
_FEW_PARTS = 4


def read_before_writing(graph: torch.fx.Graph) -> None:
    """Brings back copies that Inductor has dropped as needless. Later it makes writes in place, which need them."""
    # Inputs get their new values one after another, so in a swap the second would get what the first has become.
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {_storage(each.args[0]) for each in writes}
    for write in writes:
        if _storage(source := write.args[1]) in written:
            with graph.inserting_after(source if source.op != "placeholder" else writes[0].prev):
                write.update_arg(1, _copy(source))
    # In `x[1:] = x[:-1].clone()` some threads would read what others have written.
    for update in [each for each in graph.nodes if "scatter" in str(each.target) or "index_put" in str(each.target)]:
        target, *others = update.args
        with graph.inserting_before(update):
            update.args = target, *torch.fx.map_arg(others, lambda each, target=target: _apart(each, target))


def _storage(node: Node) -> torch.UntypedStorage | None:
    value = node.meta.get("val")
    return value.untyped_storage() if torch.is_tensor(value) else None


def _apart(source: Node, target: Node) -> Node:
    return _copy(source) if _storage(source) is _storage(target) is not None else source


def _copy(source: Node) -> Node:
    copy = source.graph.call_function(aten.clone.default, (source,))
    copy.meta["val"] = source.meta["val"].clone()
    return copy


def _only_exact_formulas(propagate: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor turns arithmetic on `arange` into formulas as for addresses. Those have 32 bits and ignore casts."""

    def checked(propagation: Any, name: str, args: Any, keywords: Any) -> Any:
        result = propagate(propagation, name, args, keywords)
        if not result.is_symbolic or result.value.is_constant():
            return result
        if result.value.dtype in (torch.int32, torch.int64) and name != "mod":  # whose sign would be the divisor's
            bounds = _private.bound_sympy(result.value.expr, dict(propagation.var_to_range))
            if bounds.lower >= -(1 << 31) and bounds.upper < 1 << 31:
                return result
        return propagation.fallback(name, args, keywords)

    return checked


def _join_while_loading(join_by_stores: Callable[..., Any]) -> Callable[..., Any]:
    """As on a GPU, a `cat` of a few tensors is fused into the arithmetic that uses it. That saves a launch or two."""

    def join(parts: Any, axis: int) -> Any:
        node = _private.V.current_node
        is_fused = all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users)
        if node.target is aten.cat.default and len(parts) <= _FEW_PARTS and is_fused:
            return _private.join_by_loads(parts, axis).data
        return join_by_stores(parts, axis)

    return join


WRAPPERS = {"propagate_formula": _only_exact_formulas, "join_by_stores": _join_while_loading}
