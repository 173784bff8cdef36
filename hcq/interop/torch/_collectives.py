"""From torch's functional collectives in a trace, through Inductor, to hcq's.

All become one operator on flat tensors. Inductor's code for a rank pauses there until every rank has come as far.
"""

import ast
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch

from hcq import collectives
from hcq.api.transfer import copy
from hcq.errors import CompileError, UsageError
from hcq.interop.torch import _group
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators.registry import implements
from hcq.interop.torch._tensors import Length, Tensor, is_known

_CALL = "hcq.collective.default"
_OPS = {"sum": "sum", "avg": "mean", "product": "prod", "min": "min", "max": "max"}
_NARROW = torch.bool, torch.int8, torch.uint8, torch.int16  # which hcq reduces as int32

# Each depends on the one before and counts as having an effect. Otherwise Inductor, which sees one rank, would
# reorder them, or drop one whose result only other ranks use.
torch.library.define(
    "hcq::collective",
    "(Tensor tensor, Tensor? after, SymInt length, str kind, str option) -> Tensor",
    tags=(torch.Tag.needs_contiguous_strides,),
)
torch.library.register_fake("hcq::collective", lambda tensor, _after, length, *_: tensor.new_empty(length))
torch.fx.node.has_side_effect(torch.ops.hcq.collective.default)


def rewrite(graph: torch.fx.Graph) -> None:
    after = None
    for node in [*graph.nodes]:
        if not getattr(node.target, "namespace", "").startswith("_c10d_functional"):
            continue
        name = node.target.overloadpacket.__name__
        if name == "wait_tensor":
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif name not in _FUNCTIONAL:
            raise UsageError(f"hcq does not capture the collective {name}; it has {', '.join(_FUNCTIONAL)}")
        elif not isinstance(node.args[-1], str) or node.args[-1] != _group.NAME:
            raise UsageError(_group.FOREIGN)
        else:
            node.target, node.args, after = _FUNCTIONAL[name], (after, *node.args[:-1]), node


def _exchange(after: Any, tensor: torch.Tensor, shape: Sequence[Length], kind: str, option: str = "") -> torch.Tensor:
    flat = torch.ops.hcq.collective(tensor.reshape(tensor.numel()), after, math.prod(shape), kind, option)
    return flat.view(shape)


def _reduce(after: Any, tensor: torch.Tensor, shape: Sequence[Length], kind: str, op: str) -> torch.Tensor:
    if op not in _OPS:
        raise UsageError(f"hcq does not reduce with {op}; it has {', '.join(_OPS)}")
    return _exchange(after, tensor.int() if tensor.dtype in _NARROW else tensor, shape, kind, op).to(tensor.dtype)


def _rows_of_one(tensor: torch.Tensor, ranks: int) -> Length:
    if tensor.size(0) % ranks:
        raise UsageError(f"a collective cannot divide {tensor.size(0)} elements or rows among {ranks} ranks")
    return tensor.size(0) // ranks


def _all_reduce(after: Any, tensor: torch.Tensor, op: str) -> torch.Tensor:
    return _reduce(after, tensor, tensor.shape, "all_reduce", op)


def _reduce_scatter(after: Any, tensor: torch.Tensor, op: str, ranks: int) -> torch.Tensor:
    return _reduce(after, tensor, (_rows_of_one(tensor, ranks), *tensor.shape[1:]), "reduce_scatter", op)


def _all_gather(after: Any, tensor: torch.Tensor, ranks: int) -> torch.Tensor:
    rows, *rest = tensor.shape or (1,)
    return _exchange(after, tensor, (rows * ranks, *rest), "all_gather")


def _broadcast(after: Any, tensor: torch.Tensor, root: int) -> torch.Tensor:
    return _exchange(after, tensor, tensor.shape, "broadcast", str(root))


def _all_to_all(after: Any, tensor: torch.Tensor, received: list[Length], sent: list[Length]) -> torch.Tensor:
    rows = _rows_of_one(tensor, len(sent))
    if any(each != rows for each in (*received, *sent)):
        raise UsageError(f"hcq's all_to_all_single exchanges equal parts, not {sent} for {received}; pad them")
    return _exchange(after, tensor, tensor.shape, "all_to_all")


_FUNCTIONAL: dict[str, Callable[..., torch.Tensor]] = {
    "all_reduce": _all_reduce,
    "reduce_scatter_tensor": _reduce_scatter,
    "all_gather_into_tensor": _all_gather,
    "broadcast": _broadcast,
    "all_to_all_single": _all_to_all,
}


class Request(NamedTuple):
    """One rank's part in a collective."""

    kind: str
    option: str  # the op or the root
    source: Tensor
    result: Tensor

    @property
    def description(self) -> str:
        """Equal for ranks that agree. hcq's collective compares symbolic lengths, at each call."""
        option, count = self.option and f" ({self.option})", self.source.numel()
        amount = f"{count} elements" if type(count) is int else "a dynamic number"
        return f"{self.kind}{option} of {amount} of {self.source.dtype}"


Steps = Generator[Request, Tensor, None]


@implements(_CALL)
def _request(_memory: Resident, tensor: Tensor, _after: object, length: Length, kind: str, option: str) -> Request:
    if not (is_known(tensor.strides[0], 1) or is_known(tensor.shape[0], 1) or is_known(tensor.shape[0], 0)):
        raise CompileError(f"Inductor has given {kind} a tensor that is not contiguous")
    return Request(kind, option, tensor, tensor.new_empty([length]))


def pausing(source: str) -> str:
    """Inductor's function, which becomes a generator of `Request`s if it has collectives."""

    class Yielding(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.expr:
            return ast.Yield(node) if ast.unparse(node.func) == f"torch.ops.{_CALL}" else node

    return ast.unparse(Yielding().visit(ast.parse(source))) if _CALL in source else source


def run_in_lockstep(ranks: Sequence[Steps]) -> None:
    results: list[Any] = [None] * len(ranks)
    for index in itertools.count():
        requests = [*map(_resume, ranks, results)]
        deeds = [each.description if each else "no more" for each in requests]
        for rank, deed in enumerate(deeds):
            if deed != deeds[0]:
                raise UsageError(f"the ranks disagree at collective {index}: rank 0 has {deeds[0]}, rank {rank} {deed}")
        if not (present := [each for each in requests if each]):
            return
        _issue(present)
        results = [each.result for each in present]


def _resume(steps: Steps, result: Any) -> Request | None:
    try:
        return steps.send(result)
    except StopIteration:
        return None


def _issue(requests: Sequence[Request]) -> None:
    sources = [each.source.pointer[: each.source.numel()] for each in requests]
    results = [each.result.storage for each in requests]
    kind, option = requests[0][:2]
    match kind:
        case "all_reduce":
            collectives.allreduce(sources, _OPS[option], out=results)
        case "reduce_scatter":
            collectives.reduce_scatter(results, sources, _OPS[option])
        case "all_gather":
            collectives.allgather(results, sources)
        case "all_to_all":
            collectives.alltoall(results, sources)
        case "broadcast":
            if (root := int(option)) not in range(len(requests)):
                raise UsageError(f"a broadcast comes from rank {root}, but there are {len(requests)} ranks")
            copy(results[root], sources[root])
            collectives.broadcast(results, root)
