"""What an operator demands of its operands' values, which only the GPU can see.

Inductor checks an index where it is used: not at all if the result is unused or empty, and not in every thread that
goes on to use it. So operands are made harmless first, and a call asserts at its end that they had been right.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import triton.language as tl

from hcq.api import work
from hcq.api.symbol import unwrap
from hcq.encoding.expression import compared, require
from hcq.errors import UsageError
from hcq.interop.torch import _private, _tensors
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.general_kernels import general_kernel
from hcq.interop.torch._operators.registry import operator

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])
_REWRITES: dict[Any, Callable[..., Any]] = {}


def _always_runs(function: _Function) -> _Function:
    """Or torch would drop its calls, whose results nothing uses."""
    torch.fx.has_side_effect(function)
    return function


class Checks:
    """Those of one call. Equal messages share an assertion, as those of a model's layers do."""

    def __init__(self) -> None:
        self._holds: dict[str, torch.Tensor] = {}

    def require(self, condition: torch.Tensor, message: str) -> None:
        """Of every element."""
        holds = condition.all()
        self._holds[message] = self._holds[message] & holds if message in self._holds else holds

    def index(self, index: torch.Tensor, length: Any, name: str, *, wraps: bool = False) -> torch.Tensor:
        """An index that is safe to use, and not negative. With `wraps`, a negative one counts from the end."""
        if index.dtype not in (torch.int32, torch.int64) and index.numel():
            raise UsageError(f"the indices of {name} must be int32 or int64, not {index.dtype}")
        require_elements(length, index.numel(), f"an index is out of range in {name}: the axis is empty")
        index = torch.where(index < 0, index.long() + length, index) if wraps else index.long()
        self.require((index >= 0) & (index < length), out_of_range(name, length, wraps=wraps))
        return index.clamp(max=length - 1).clamp(min=0)

    def finish(self) -> None:
        if self._holds:
            failure = torch.full((), -1, dtype=torch.int32)
            for number, holds in reversed([*enumerate(self._holds.values())]):
                failure = torch.where(holds, failure, number)
            report(failure, [*self._holds])


@_always_runs
@operator("(Tensor failure, str[] messages) -> ()", lambda *_: None)
def report(_memory: Resident, failure: _tensors.Tensor, messages: list[str]) -> None:
    """In a kernel of its own: a thread that fails ends, and later kernels would use what it had left unwritten."""
    _assert[1](failure.pointer, tuple(messages), num_warps=1)


@general_kernel
def _assert(failure: tl.tensor, messages: tl.constexpr) -> None:
    number = tl.load(failure)
    for each in tl.static_range(len(messages)):
        tl.device_assert(number != each, messages[each])


def require_elements(length: Any, accesses: Any, message: str) -> None:
    """No access to an empty axis is harmless. A guard would not do, since torch takes symbols to be positive."""
    if type(length) is not int:
        refuse_empty(length, accesses, message)
    elif not length and accesses:
        raise UsageError(message)


@_always_runs
@operator("(SymInt length, SymInt accesses, str message) -> ()", lambda *_: None)
def refuse_empty(_memory: Resident, length: Any, accesses: Any, message: str) -> None:
    work.check(require(compared("ne", unwrap(length), 0) | compared("eq", unwrap(accesses), 0), message))


def out_of_range(name: str, length: Any, *, wraps: bool = False) -> str:
    bounds = f": it must be from {-length if wraps else 0} to {length - 1}" if type(length) is int else ""
    return f"an index is out of range in {name}{bounds}"


def rewrites(*operators: Any) -> Callable[[_Function], _Function]:
    """In place of overloads that the function itself has reached, changes in place included. It may call them.

    It gets the call's `Checks`, the overload, and that one's arguments.
    """
    return lambda ours: _REWRITES.update(dict.fromkeys(operators, ours)) or ours


def with_checks(graph: torch.fx.Graph) -> torch.fx.Graph:
    graph = copy.deepcopy(graph)
    if nodes := [each for each in graph.nodes if _private.without_out(each.target) in _REWRITES]:
        with graph.inserting_before(nodes[0]):
            checks = graph.call_function(Checks)
        for node in nodes:
            node.target, node.args = _rewritten, (checks, _private.without_out(node.target), *node.args)
        with graph.inserting_before(graph.output_node()):
            graph.call_function(_always_runs(Checks.finish), (checks,))
    return graph


@_always_runs
def _rewritten(checks: Checks, overload: Any, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
    result = _REWRITES[overload](checks, overload, *args, **keywords)
    return result if out is None else (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def deliver(overload: Any, target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """For a rewrite that serves an operator and its form in place."""
    return target.copy_(result) if is_in_place(overload) else torch.empty_like(target).copy_(result)


def is_in_place(overload: Any) -> bool:
    return bool(overload.overloadpacket.__name__.endswith("_"))


@rewrites(aten._assert_async.default, aten._assert_async.msg)
def _assertion(checks: Checks, _overload: Any, condition: torch.Tensor, message: str = "") -> None:
    if condition.numel() != 1:
        raise UsageError(f"an assertion takes one value, not a tensor of shape {tuple(condition.shape)}")
    checks.require(condition != 0, message or "Expected Tensor with single nonzero value, but got zero")
