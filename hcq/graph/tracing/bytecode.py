"""Reading in a function's own code the questions that Python answers without asking the object.

A stand-in notices most of what a function asks of it. It cannot notice `type(n) is int` or `x is other`, nor that a
decorator looks at how an argument was passed.
"""

import contextlib
import dis
import functools
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from hcq.native import core

Path = tuple[Any, ...]  # a variable, then attributes and [items] of it, as in `self.layers[0].weights`

_NUMBER_TYPES = re.compile(r"u?int\d*|b?float\d*|complex\d*")


class Questions(NamedTuple):
    typed: frozenset[str]  # the variables in `type(variable...) is int` and the like
    compared: tuple[Path, ...]  # either side of any `is`


@functools.lru_cache(maxsize=256)
def find_questions(code: CodeType) -> Questions:
    steps = [step for step in _steps(code) if step != "PRECALL"]
    typed, compared = set(), []
    for end, step in enumerate(steps):
        match steps[max(end - 4, 0) : end] if step == "IS_OP" else None:
            case [("type",), (variable, *_), "CALL", (*_, str(name))] if _NUMBER_TYPES.fullmatch(name):
                typed.add(variable)
            case [*_, left, right] if "LOAD_CONST" not in (left, right):
                compared += [side for side in (left, right) if isinstance(side, tuple)]
    nested = [find_questions(each) for each in code.co_consts if isinstance(each, CodeType)]
    return Questions(
        frozenset(typed.union(*(each.typed for each in nested))),
        (*compared, *(path for each in nested for path in each.compared)),
    )


def resolve(path: Path, function: FunctionType, receiver: object) -> object:
    """What the path leads to before a call, or None; a parameter stands for its default. Runs no code of the user's."""
    code, (root, *steps) = function.__code__, path
    value = None
    if root in code.co_freevars:
        with contextlib.suppress(ValueError):  # it has no value yet
            value = (function.__closure__ or ())[code.co_freevars.index(root)].cell_contents
    elif root not in code.co_varnames + code.co_cellvars:
        value = function.__globals__.get(root)
    elif root == code.co_varnames[0] and receiver is not None:
        value = receiver
    else:
        parameter = inspect.signature(function).parameters.get(root)
        value = parameter and parameter.default
    for step in steps:
        if isinstance(step, str):
            value = inspect.getattr_static(value, step, None)
        elif type(value) in (list, tuple, dict):
            value = dict(value.items() if type(value) is dict else enumerate(value)).get(step[0])  # type: ignore[arg-type]
        else:
            return None
    return value


def innermost(function: Any) -> tuple[FunctionType | None, object]:
    """The function behind decorators, partials and callable objects, and the object that it is bound to."""
    receiver = None
    while not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        if isinstance(function, MethodType):
            function, receiver = function.__func__, function.__self__
        elif inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
            function = inner
        elif isinstance(method := inspect.getattr_static(type(function), "__call__", None), FunctionType):
            function, receiver = method, function
        else:
            return None, None
    return function, receiver


def is_transparent(function: Any) -> bool:
    """Whether every decorator around it only hands on its `*args` and `**kwargs`."""
    while wrapped := getattr(function, "__wrapped__", None):
        wrapper = getattr(function, "__func__", function)
        if not isinstance(wrapper, core.Jit) and not (
            isinstance(wrapper, FunctionType) and _only_forwards(wrapper.__code__)
        ):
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
    """The instructions by name, with the loads that make up a path folded into one step."""
    steps: list[Path | str] = []
    constant = None
    for opname, name in _instructions(code):
        if opname == "LOAD_ATTR" and steps and isinstance(steps[-1], tuple):
            steps[-1] += (name,)
        elif opname == "BINARY_SUBSCR" and steps[-1] == "LOAD_CONST" and isinstance(steps[-2], tuple):
            steps[-2:] = [(*steps[-2], (constant,))]
        elif opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CLOSURE")):
            steps.append((name,))
        elif opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            steps.append(opname)
            constant = name
    return steps


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        if instruction.opname.count("_FAST") == 2:  # from Python 3.13 on, one instruction may stand for two
            first, second = instruction.argval
            yield from ((instruction.opname, first), ("LOAD_FAST", second))
        else:
            yield instruction.opname, instruction.argval
