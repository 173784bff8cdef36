"""Tracing a function for each GPU that it runs on, and issuing their work together."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.encoding.expression import Operand
from hcq.errors import UsageError
from hcq.graph.tracing.containers import leaves
from hcq.interop.torch import _collectives, _group, _shards
from hcq.interop.torch._program import Program
from hcq.interop.torch._shapes import Axes, Lengths, Variable
from hcq.interop.torch._tracing import Number, Output, Traced, trace

Function = Callable[..., Any]


class Ranks:
    """A program for each GPU, all traced with the same lengths."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self.programs, self.lengths = programs, programs[0].traced.lengths
        self.results = [each.traced.result for each in programs]
        self.fixed = {variable for each in programs for variable in each.traced.fixed}

    def serves(self, lengths: Mapping[Variable, Operand]) -> Operand:
        return functools.reduce(operator.and_, (each.serves(lengths) for each in self.programs))

    def describe_conditions(self) -> str:
        return " and ".join(dict.fromkeys(text for each in self.programs for text in each.conditions()))

    def issue(
        self,
        arguments: Sequence[Mapping[str, Buffer]],
        outputs: Sequence[Sequence[Buffer]],
        lengths: Mapping[Variable, Operand],
    ) -> None:
        by_rank = zip(self.programs, arguments, outputs, strict=True)
        _collectives.run_in_lockstep([program.steps(given, made, lengths) for program, given, made in by_rank])


class Job:
    """What is to be captured. One function stays on the first GPU until it turns out to use `torch.distributed`."""

    def __init__(self, given: Function | Sequence[Function], memories: Sequence[_shards.ShardedResident]) -> None:
        self.is_parallel = isinstance(given, list | tuple)
        self.functions: list[Any] = [*given] if isinstance(given, list | tuple) else [given] * len(memories)
        if len(self.functions) != len(memories):
            raise UsageError(
                f"capture takes one module or function, or one for each of {len(memories)} GPUs, "
                f"not {len(self.functions)}"
            )
        self._memories = memories

    @property
    def devices(self) -> list[Device]:
        return [memory.device for memory in self._memories[: None if self.is_parallel else 1]]

    def build(self, examples: inspect.BoundArguments, axes: Axes, lengths: Lengths) -> Ranks:
        traces: list[Traced] = []
        size = len(self._memories)
        while len(traces) < len(self.devices):
            rank = len(traces)
            with _group.standing_in(rank, size, is_expected=self.is_parallel or size > 1) as group:
                traces.append(trace(self.functions[rank], examples, axes, lengths))
            self.is_parallel |= group.is_used and size > 1
            _collectives.rewrite(traces[rank].graph)
            _check_agreement(traces[0], traces[rank], rank)
        if len(traces) > 1:
            _shards.cut(traces, self._memories)
        return Ranks([*map(Program, traces, self._memories)])


def form(result: Any) -> list[tuple[str, Any]]:
    """All but the lengths and the values of integers."""

    def of(leaf: Any) -> Any:
        if type(leaf) is Output:
            return leaf.dtype, len(leaf.shape)
        return int if type(leaf) is Number else leaf

    return [(name, of(leaf)) for name, leaf in leaves(result)]


def _check_agreement(first: Traced, other: Traced, rank: int) -> None:
    numbers = [[leaf.value for _, leaf in leaves(each.result) if type(leaf) is Number] for each in (first, other)]
    if rank and (form(first.result) != form(other.result) or numbers[0] != numbers[1]):
        raise UsageError(
            f"ranks 0 and {rank} disagree on the result, which may differ only in the values and lengths of its tensors"
        )
