"""Finding a capture's symbolic buffers and numbers inside the user's own objects. The search is bounded."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from hcq.buffer import Buffer, Placeholder
from hcq.device import Device, Devices
from hcq.expression import Expr
from hcq.kernel import Kernel
from hcq.native import core

_DEPTH = 6
_WIDTH = 20_000
_OPAQUE = type | ModuleType | FunctionType | Buffer | Expr | Device | Devices | Kernel | core.Replay | core.Jit


def symbols_in(values: Sequence[object]) -> Iterator[Buffer | Expr]:
    level = list(values)
    for _ in range(_DEPTH):
        level = gc.get_referents(*{id(each): each for each in level if not isinstance(each, _OPAQUE)}.values())[:_WIDTH]
        for each in level:
            if isinstance(each, Expr) or (isinstance(each, Buffer) and isinstance(each._root, Placeholder)):
                yield each


def kept_by(function: Callable[..., Any], arguments: Sequence[object]) -> set[object]:
    """The placeholders that a function can find again: through its closure, its globals or these arguments."""
    places: list[object] = [*arguments, function]
    while isinstance(function, MethodType | functools.partial) or hasattr(function, "__wrapped__"):
        places.append(function)
        function = getattr(function, "__func__", None) or getattr(function, "func", None) or function.__wrapped__
    if isinstance(function, FunctionType):
        places += function.__closure__ or ()
        places += (function.__globals__.get(name) for name in function.__code__.co_names)
        places += (function.__defaults__, vars(function))
    return {each._root for each in symbols_in([places]) if isinstance(each, Buffer)}
