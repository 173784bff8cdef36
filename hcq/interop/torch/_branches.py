"""A function whose work depends on its lengths, as with `if length == 1`, has a program for each case.

One graph holds them all, and each call runs the first whose conditions hold.
"""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.symbol import wrap
from hcq.api.transfer import fill
from hcq.encoding.expression import Operand, require, where
from hcq.errors import UsageError
from hcq.graph.control import cond
from hcq.graph.tracing.containers import leaves, map_leaves
from hcq.interop.torch._program import Program
from hcq.interop.torch._ranks import Ranks, form
from hcq.interop.torch._shapes import Formula, Lengths, Variable
from hcq.interop.torch._tensors import numpy_dtype
from hcq.interop.torch._tracing import Number, Output

MOST_TRACES = 8
_MOST_LENGTHS = 1024  # of one variable, that are held against the conditions

log = logging.getLogger("hcq")


def explore(build: Callable[[Lengths], Ranks], example: Lengths) -> list[Ranks]:
    """Lengths that no program serves are refused at a call, as are those for which the function raises."""
    usual = {each: max(length, min(2, each.most)) for each, length in example.items()}
    programs: list[Ranks] = []
    unserved = (each for each in _points(example, usual) if not any(program.serves(each) for program in programs))
    for point in itertools.islice(unserved, MOST_TRACES):
        try:
            program = build(point)
            if programs and form(program.results[0]) != form(programs[0].results[0]):
                raise UsageError("the kinds, dtypes or dimensions of the function's results depend on its lengths")
            programs.append(program)
        except Exception as error:
            if not any(each.serves(example) for each in programs):
                raise
            log.info("the graph does not serve %s: %s", {each.name: length for each, length in point.items()}, error)
        _refuse_fixed(programs, in_at_least=2)
    _refuse_fixed(programs, in_at_least=1)
    return programs


def _points(example: Lengths, usual: Lengths) -> Iterator[Lengths]:
    """A trace for 1 serves only that, so the general case comes first, unless the example fails in it."""
    yield from (usual, example)
    corners = [dict.fromkeys((length, min(max(each.least, 1), each.most), each.most)) for each, length in usual.items()]
    for lengths in itertools.islice(itertools.product(*corners), _MOST_LENGTHS):
        yield dict(zip(usual, lengths, strict=True))
    for each in usual:
        for length in range(max(each.least, 1), each.most)[:_MOST_LENGTHS]:
            yield {**usual, each: length}


def _refuse_fixed(programs: Sequence[Ranks], *, in_at_least: int) -> None:
    """A variable that no trace has left open. One for a length of 1 has no symbol, and tells nothing."""
    for variable in sorted({variable for each in programs for variable in each.fixed}):
        are_fixed = [variable in each.fixed for each in programs if each.lengths[variable] > 1]
        if len(are_fixed) >= in_at_least and all(are_fixed):
            raise UsageError(
                f"the function needs the value of {variable.name}, as int(), len(), range(), math's functions or "
                "a tensor of fixed shape do; compute with shape[...] itself, or leave it out of dynamic_shapes"
            )


def issue(programs: Sequence[Program], arguments: Mapping[str, Buffer], lengths: Mapping[Variable, Operand]) -> Any:
    """On one GPU."""
    return issue_ranks([Ranks([each]) for each in programs], [arguments], lengths)[0]


def issue_ranks(
    programs: Sequence[Ranks], arguments: Sequence[Mapping[str, Buffer]], lengths: Mapping[Variable, Operand]
) -> list[Any]:
    """Takes each rank's arguments, and returns each rank's result, with buffers for tensors."""
    chosen: list[Operand] = []
    for program in programs:
        chosen.append(program.serves(lengths) & (functools.reduce(operator.or_, chosen, 0) ^ 1))
    cases = "; or ".join(program.describe_conditions() for program in programs)
    problem = f"the function's work depends on its lengths, and this graph serves only those with {cases}"
    work.check(require(functools.reduce(operator.or_, chosen), problem))

    by_rank = zip(*(each.programs for each in programs), strict=True)
    results, outputs = zip(*(_new_result(own, chosen, lengths) for own in by_rank), strict=True)
    if len(programs) == 1:
        programs[0].issue(arguments, outputs, lengths)
        return [*results]
    for program, is_chosen in zip(programs, chosen, strict=True):
        # A call checks the numbers of every body, so those that do not run keep lengths that suit them.
        own = {each: where(is_chosen, lengths[each], usual) for each, usual in program.lengths.items()}
        fill(flag := program.programs[0].device.empty(1, np.int32), wrap(is_chosen))
        cond(flag, functools.partial(program.issue, arguments, outputs, own))
    return [*results]


def _new_result(
    programs: Sequence[Program], chosen: Sequence[Operand], lengths: Mapping[Variable, Operand]
) -> tuple[Any, list[Buffer]]:
    """Of one rank, with the shapes of the case that is chosen; and the buffers in it."""

    def choose(formulas: Sequence[Formula]) -> Any:
        value = programs[0].evaluate(formulas[0], lengths)
        for program, is_chosen, formula in zip(programs[1:], chosen[1:], formulas[1:], strict=True):
            value = where(is_chosen, program.evaluate(formula, lengths), value) if formula != formulas[0] else value
        return wrap(value)

    device, outputs = programs[0].device, []
    alternatives = zip(*([leaf for _, leaf in leaves(each.traced.result)] for each in programs), strict=True)

    def make(leaf: Any) -> Any:
        same = next(alternatives)
        if type(leaf) is Output:
            shape = [choose(each) for each in zip(*(output.shape for output in same), strict=True)]
            outputs.append(device.empty(shape, numpy_dtype(leaf.dtype)))
            return outputs[-1]
        return choose([each.value for each in same]) if type(leaf) is Number else leaf

    return map_leaves(make, programs[0].traced.result), outputs
