"""Issuing a lowered function's work on one GPU, during a capture.

Inductor's own Python does that, with hcq's objects under the names that it uses.
"""

import functools
import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.symbol import maximum, minimum, wrap
from hcq.encoding.expression import Operand
from hcq.errors import CompileError
from hcq.interop.torch._collectives import Steps, pausing
from hcq.interop.torch._kernels import Generated
from hcq.interop.torch._lowering import lower
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._operators import IMPLEMENTATIONS
from hcq.interop.torch._operators.random import NEW_KEYS
from hcq.interop.torch._recorder import Input
from hcq.interop.torch._shapes import Formula, Variable, equal, evaluate, formula
from hcq.interop.torch._shards import Shard
from hcq.interop.torch._tensors import Tensor
from hcq.interop.torch._tracing import Traced


class Program:
    def __init__(self, traced: Traced, memory: Resident) -> None:
        """Lowers the function, and uploads what it reaches."""
        self.traced, self.device, self._memory = traced, memory.device, memory
        self._lowered = lowered = lower(traced)
        self._kernels = {name: Generated(each, memory.device) for name, each in lowered.kernels.items()}
        self._constants = {name: _unpack(*packed) for name, packed in lowered.constants.items()}
        self.is_random = NEW_KEYS in lowered.call
        self._pinned = {each: length for each, length in traced.lengths.items() if each not in traced.symbols}
        for name, constant in self._constants.items():
            memory.place(constant, name, is_written=False)
        for each in traced.inputs:
            if each.real is not None and not isinstance(each, Shard):
                memory.place(each.real, each.name, is_written=each.is_written)

    def evaluate(self, number: Formula, lengths: Mapping[Variable, Operand]) -> Operand:
        return evaluate(number, {str(symbol): length for symbol, length in self.traced.at(lengths).items()})

    def serves(self, lengths: Mapping[Variable, Operand]) -> Operand:
        """1 or 0."""
        conditions = [self.evaluate(guard, lengths) for guard, _ in self._lowered.guards]
        conditions += [equal(lengths[each], length) for each, length in self._pinned.items()]
        return functools.reduce(operator.and_, conditions, 1)

    def conditions(self) -> list[str]:
        """In words."""
        pinned = [f"{each.name} = {length}" for each, length in self._pinned.items()]
        return [*pinned, *(text for _, text in self._lowered.guards)]

    def steps(
        self, arguments: Mapping[str, Buffer], outputs: Sequence[Buffer], lengths: Mapping[Variable, Operand]
    ) -> Steps:
        """Issues the work up to each collective in turn."""
        results = iter(outputs)

        def bind(each: Input) -> Tensor:
            if isinstance(each, Shard):
                return each.placed
            if each.real is not None:
                return self._memory.tensor(each.real)
            buffer = next(results) if each.is_result else arguments[each.name]
            return Tensor.of(buffer, [wrap(self.evaluate(formula(length), lengths)) for length in each.fake.shape])

        tensors = [*map(bind, self.traced.inputs)]
        self._require_disjoint(tensors)
        namespace = self._namespace()
        exec(pausing(self._lowered.call), namespace)
        try:
            called = namespace["call"]([*(wrap(lengths[each]) for each in self.traced.symbols), *tensors])
            if inspect.isgenerator(called):
                yield from called
        except (NameError, AttributeError) as error:
            raise CompileError(f"Inductor's code does something that hcq does not know: {error}") from error

    def _require_disjoint(self, tensors: Sequence[Tensor]) -> None:
        """Inductor has fused and ordered its kernels for inputs that share no memory."""
        views = [(each, tensor.storage._view) for each, tensor in zip(self.traced.inputs, tensors, strict=True)]
        views = [(each, view) for each, view in views if not each.is_result]
        for argument, view in (pair for pair in views if pair[0].real is None):
            for other, other_view in views:
                written, read = (argument, other) if argument.is_written else (other, argument)
                if written.is_written and other is not argument:
                    problem = f"{written.name} is written, so it must not overlap {read.name}; pass a copy"
                    work.require_disjoint(view, other_view, problem)

    def _namespace(self) -> dict[str, Any]:
        device = self._memory.device
        operators = _tree({name: functools.partial(each, self._memory) for name, each in IMPLEMENTATIONS.items()})
        values = {name: value for name, value in vars(torch).items() if isinstance(value, _PLAIN)}
        return {
            **self._kernels,
            **{name: self._memory.tensor(constant) for name, constant in self._constants.items()},
            "torch": SimpleNamespace(**values, ops=operators),
            "aten": operators.aten,
            "device": torch.device,
            "empty_strided_cpu": lambda shape, strides, dtype: Tensor.empty(device, shape, dtype, strides),
            "reinterpret_tensor": Tensor.as_strided,
            "get_raw_stream": lambda _: None,
            "max": lambda *lengths: functools.reduce(maximum, lengths),
            "min": lambda *lengths: functools.reduce(minimum, lengths),
            "math": math,
            "inf": math.inf,
            "nan": math.nan,
        }


_PLAIN = torch.dtype, torch.layout, torch.memory_format


def _tree(functions: Mapping[str, Any]) -> SimpleNamespace:
    """In which `a.b.c` finds `functions["a.b.c"]`."""
    root = SimpleNamespace()
    for path, function in functions.items():
        *parents, name = path.split(".")
        parent = functools.reduce(lambda node, step: node.__dict__.setdefault(step, SimpleNamespace()), parents, root)
        setattr(parent, name, function)
    return root


def _unpack(dtype: str, shape: list[int], strides: list[int], content: str) -> torch.Tensor:
    storage = torch.tensor([*bytes.fromhex(content)], dtype=torch.uint8)
    return storage.view(getattr(torch, dtype)).as_strided(shape, strides)
