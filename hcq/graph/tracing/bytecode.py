"""Reading in a function's own code the questions that Python answers without asking the object.

A stand-in notices most of what a function asks of it. It cannot notice `type(n)` or `x is other`, nor that a
decorator looks at how an argument was passed.
"""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

Path = tuple[str, ...]  # a variable and attributes of it, as in `self.layer.weights`


class Questions(NamedTuple):
    typed: frozenset[str]  # the variables in `type(variable)`
    compared: frozenset[tuple[Path, Path]]  # the two sides of each `is`, both ways round


@functools.lru_cache(maxsize=256)
def find_questions(code: CodeType) -> Questions:
    steps = _steps(code)
    typed = {step[0] for before, step in pairwise(steps) if before == ("type",) and _is_variable(step)}
    triples = zip(steps, steps[1:], steps[2:], strict=False)
    compared = {(a, b) for a, b, op in triples if op == "IS_OP" and isinstance(a, tuple) and isinstance(b, tuple)}
    return Questions(frozenset(typed), frozenset(compared | {(b, a) for a, b in compared}))


def resolve(path: Path, function: FunctionType, arguments: Mapping[str, Any]) -> object:
    """What the path leads to at the start of a call, or None. Runs no code of the user's."""
    scopes = inspect.getclosurevars(function)
    value = {**scopes.globals, **scopes.nonlocals, **arguments}.get(path[0])
    for name in path[1:]:
        value = inspect.getattr_static(value, name, None)
    return value


def is_transparent(function: Any) -> bool:
    """Whether every decorator around it only hands on its `*args` and `**kwargs`."""
    while wrapped := getattr(function, "__wrapped__", None):
        function = getattr(function, "__func__", function)
        if isinstance(function, FunctionType) and not _only_forwards(function.__code__):
            return False
        function = wrapped
    return True


@functools.lru_cache(maxsize=256)
def _only_forwards(code: CodeType) -> bool:
    if not code.co_flags & inspect.CO_VARARGS or not code.co_flags & inspect.CO_VARKEYWORDS:
        return False
    steps, first = _steps(code), code.co_argcount + code.co_kwonlyargcount
    args, kwargs = code.co_varnames[first : first + 2]
    call = [(args,), "BUILD_MAP", (kwargs,), "DICT_MERGE", "CALL_FUNCTION_EX"]
    calls = sum(steps[start : start + len(call)] == call for start in range(len(steps)))
    uses = Counter(step[0] for step in steps if isinstance(step, tuple))
    return not first and uses[args] == uses[kwargs] == calls


def _steps(code: CodeType) -> list[Path | str]:
    """The instructions by name, with each load of a variable and its attributes folded into a path."""
    steps: list[Path | str] = []
    for opname, name in _instructions(code):
        if opname == "LOAD_ATTR" and steps and isinstance(steps[-1], tuple):
            steps[-1] += (name,)
        elif opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CLOSURE")):
            steps.append((name,))
        elif opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            steps.append(opname)
    return steps


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        if instruction.opname.count("_FAST") == 2:  # from Python 3.13 on, one instruction may stand for two
            first, second = instruction.argval
            yield from ((instruction.opname, first), ("LOAD_FAST", second))
        else:
            yield instruction.opname, instruction.argval


def _is_variable(step: Path | str) -> bool:
    return isinstance(step, tuple) and len(step) == 1
