"""Finding out whether a capture's symbolic buffers and numbers have got into the user's own objects."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType

from hcq.api.buffer import Buffer, Placeholder
from hcq.api.device import Device, Devices
from hcq.api.kernel import Kernel
from hcq.encoding.expression import Expr
from hcq.native import core

_DEPTH = 6
_WIDTH = 20_000
_OPAQUE = type | ModuleType | FunctionType | Buffer | Expr | Device | Devices | Kernel | core.Replay | core.Jit


def symbols_in(values: Sequence[object]) -> Iterator[Buffer | Expr]:
    """The search is bounded."""
    level = list(values)
    for _ in range(_DEPTH):
        level = gc.get_referents(*{id(each): each for each in level if not isinstance(each, _OPAQUE)}.values())[:_WIDTH]
        for each in level:
            if isinstance(each, Expr) or (isinstance(each, Buffer) and isinstance(each._root, Placeholder)):
                yield each


def is_any_held(objects: list[Buffer], known: Iterable[object]) -> bool:
    """Whether something refers to one of `objects` beside that list and the references that `known` stands for.

    Counting, as Python's collector does, finds a holder wherever it is, which no search from the function could.
    """
    counts = Counter(map(id, known))
    listed = next(map(sys.getrefcount, [object()]))
    expected = [listed + counts[key] for key in map(id, objects)]
    if list(map(sys.getrefcount, objects)) == expected:
        return False
    gc.collect()  # the holder may be garbage in a cycle
    return list(map(sys.getrefcount, objects)) != expected
