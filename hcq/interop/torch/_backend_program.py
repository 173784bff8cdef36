"""A functional graph as the core's programs, each for all lengths, and as hcq graphs, each up to powers of two."""

import logging
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from hcq.api.buffer import Buffer
from hcq.api.symbol import maximum, minimum, unwrap
from hcq.errors import CompileError, UsageError
from hcq.graph.graph import Graph, capture
from hcq.interop.torch import _branches, _private
from hcq.interop.torch._backend_graph import Functional, Symbols, values_of
from hcq.interop.torch._memory import Resident
from hcq.interop.torch._objects import Snapshot
from hcq.interop.torch._program import Program
from hcq.interop.torch._questions import Questions
from hcq.interop.torch._recorder import Recorder
from hcq.interop.torch._shapes import Lengths, Variable
from hcq.interop.torch._tensors import VECTOR_BYTES
from hcq.interop.torch._tracing import Traced, store_result

_MOST_ELEMENTS = 1 << 40  # of an argument. No memory is planned for those
_lowering = threading.RLock()  # it patches torch's globals

log = logging.getLogger("hcq")


class Form(NamedTuple):
    """What a program is lowered for, besides its guards."""

    factors: tuple[tuple[int, bool], ...]  # for each number: its value; or its sign, and True for a variable's
    stored: tuple[torch.fx.Node, ...]  # the inputs that come with their whole storage


class Programs:
    """Those of one functional graph on one GPU."""

    def __init__(self, graph: Functional, resident: Resident) -> None:
        self._graph, self._resident = graph, resident
        self._lowered: dict[Form, list[Program]] = {}
        self._needs_values = False

    def find(self, numbers: Symbols, stored: Sequence[torch.fx.Node]) -> tuple[Program, Lengths]:
        if self._needs_values or all(abs(value) <= 1 for value in numbers.values()):
            return self._find(numbers, stored, {})
        try:
            lengths = {_variable(symbol): abs(value) for symbol, value in numbers.items() if abs(value) > 1}
            return self._find(numbers, stored, lengths)
        except (UsageError, CompileError) as error:  # the user has not asked for symbols, so they must not stop a call
            found = self._find(numbers, stored, {})
            log.warning("a compiled function is lowered anew for each shape: %s", error)
            self._needs_values = True
            return found

    def _find(self, numbers: Symbols, stored: Sequence[torch.fx.Node], lengths: Lengths) -> tuple[Program, Lengths]:
        factors = [(n // abs(n), True) if _variable(each) in lengths else (n, False) for each, n in numbers.items()]
        form = Form(tuple(factors), tuple(stored))
        known = self._lowered.setdefault(form, [])
        program = next((each for each in known if each.serves(lengths)), None)
        if program is None:
            known.append(program := lower(self._graph, form, numbers, lengths, self._resident))
        return program, lengths


def place_of(node: torch.fx.Node) -> tuple[Any, Any]:
    """The symbols for the length of an input's storage, and for its offset in that."""
    return sympy.Symbol(f"{node.name}_storage"), sympy.Symbol(f"{node.name}_offset")


def _variable(symbol: Any) -> Variable:
    return Variable(symbol.name, 2, sys.maxsize)


def lower(graph: Functional, form: Form, numbers: Symbols, lengths: Lengths, resident: Resident) -> Program:
    """It may be called in a backward pass, or under any of torch's modes."""
    with _lowering, torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        with _private.for_every_length():
            traced = _trace(graph, form, numbers, lengths)
        return Program(traced, resident)


def _trace(graph: Functional, form: Form, numbers: Symbols, lengths: Lengths) -> Traced:
    """In symbols of our own, since Dynamo no longer looks at guards on its ones."""
    questions = Questions()
    fake_mode = _private.new_fake_mode(questions.answer)
    own = {
        each: _private.new_symbol(fake_mode, f"length{index}", length, each.least, each.most)
        for index, (each, length) in enumerate(lengths.items())
    }
    symbols = {each: n * own.get(_variable(each), 1) for each, (n, _) in zip(numbers, form.factors, strict=True)}
    recorder, inputs = Recorder(fake_mode, list(own.values()), Snapshot(None), questions), {}
    for node in graph.uploaded:
        layout = graph.layouts[node]
        shape = place_of(node)[:1] if node in form.stored else layout.packed_shape
        given = recorder.new_input(node.name, values_of(shape, symbols), layout.dtype)
        with _private.tracing(fake_mode), recorder:
            if node in form.stored:
                geometry = values_of(layout.shape, symbols), values_of(layout.strides, symbols)
                inputs[node] = given.as_strided(*geometry, symbols[place_of(node)[1]])
            else:
                inputs[node] = layout.unpack(given, symbols)
    with _private.tracing(fake_mode):
        with recorder:
            computed = graph.run(inputs, symbols)
        result = [store_result(recorder, f"result[{index}]", each) for index, each in enumerate(computed)]
    recorder.graph.output(())
    return Traced(recorder.graph, fake_mode, lengths, own, recorder.inputs, result)


def power_of_two_ranges(lengths: Lengths) -> tuple[tuple[int, int], ...]:
    bounds = (1 << (length - 1).bit_length() for length in lengths.values())
    return tuple((bound // 2 + 1, min(bound, sys.maxsize)) for bound in bounds)


def capture_program(
    program: Program, arguments: Mapping[str, Buffer], lengths: Lengths, ranges: Sequence[tuple[int, int]]
) -> Graph:
    """It takes a list of flat buffers, each a whole allocation, and one of the lengths."""

    def compiled(buffers: list[Buffer], numbers: list[Any]) -> Any:
        for buffer in buffers:
            buffer._view.root.alignment = VECTOR_BYTES  # type: ignore[union-attr]
        bounded = {
            each: least if least == most else unwrap(minimum(maximum(number, least), most))
            for each, number, (least, most) in zip(variables, numbers, ranges, strict=True)
        }
        return _branches.issue([program], dict(zip(names, buffers, strict=True)), bounded)

    names, variables = list(arguments), list(lengths)
    varying = {each.name for each in program.traced.inputs if any(type(n) is not int for n in each.fake.shape)}
    dynamic = {f"buffers[{index}]": {0: _MOST_ELEMENTS} for index, name in enumerate(names) if name in varying}
    return capture(compiled, list(arguments.values()), list(lengths.values()), dynamic=dynamic)
