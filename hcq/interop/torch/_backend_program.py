"""A functional graph as the core's programs, each for all lengths, and as hcq graphs, each up to powers of two."""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from hcq.api.buffer import Buffer
from hcq.api.symbol import maximum, minimum, unwrap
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


class Form(NamedTuple):
    """What a program is lowered for, besides its guards."""

    signs: tuple[tuple[int, bool], ...]  # of each number, and whether it is a variable: all but -1, 0 and 1 are
    stored: tuple[torch.fx.Node, ...]  # the inputs that come with their whole storage


def place_of(node: torch.fx.Node) -> tuple[Any, Any]:
    """The symbols for the length of an input's storage, and for its offset in that."""
    return sympy.Symbol(f"{node.name}_storage"), sympy.Symbol(f"{node.name}_offset")


def read_numbers(numbers: Symbols, stored: Sequence[torch.fx.Node]) -> tuple[Form, Lengths]:
    signs = tuple(((value > 0) - (value < 0), abs(value) > 1) for value in numbers.values())
    lengths = {_variable(symbol): abs(value) for symbol, value in numbers.items() if abs(value) > 1}
    return Form(signs, tuple(stored)), lengths


def _variable(symbol: Any) -> Variable:
    return Variable(str(symbol), 2, sys.maxsize)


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
    symbols = {each: sign * own.get(_variable(each), 1) for each, (sign, _) in zip(numbers, form.signs, strict=True)}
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
