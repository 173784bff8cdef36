"""Refusing a collective's arguments: at once, or for what a capture cannot know yet, at each replay."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hcq.api import work
from hcq.api.buffer import Buffer, check_buffer
from hcq.api.view import View
from hcq.collectives.reduction import DTYPES, MAX_RANKS, OPS
from hcq.encoding.expression import Operand, bounded, less, require
from hcq.errors import UsageError


def check_ranks(values: object, name: str) -> list[Buffer]:
    """One buffer for each GPU, all of one type and size."""
    if isinstance(values, Buffer | np.ndarray | str | set | frozenset | dict) or not isinstance(values, Iterable):
        raise UsageError(f"{name} is a list with one buffer for each GPU, in rank order, not a {type(values).__name__}")
    buffers = list(values)
    if not 1 <= len(buffers) <= MAX_RANKS:
        raise UsageError(
            f"{name} has {len(buffers)} buffers, but a collective takes one for each of 1 to {MAX_RANKS} GPUs"
        )
    first = check_buffer(buffers[0], f"{name}[0]")
    ranks = {first.device: 0}
    for rank, buffer in enumerate(buffers[1:], 1):
        what = f"{name}[{rank}]"
        view = check_buffer(buffer, what, first.device._runtime)
        if (other := ranks.setdefault(buffer.device, rank)) != rank:
            problem = "the same buffer" if buffer is buffers[other] else f"both on {buffer.device._agent}"
            raise UsageError(f"{name}[{other}] and {what} are {problem}; a collective takes one buffer for each GPU")
        if buffer.dtype != first.dtype:
            raise UsageError(f"{what} holds {buffer.dtype}, but {name}[0] holds {first.dtype}")
        _check_size(view.size, first.size, f"the number of elements of {what}, like that of {name}[0],")
    return buffers


def check_out(
    values: object, buffers: Sequence[Buffer], *, gathers: bool = False, scatters: bool = False
) -> list[Buffer]:
    out, ranks = check_ranks(values, "out"), len(buffers)
    if len(out) != ranks:
        raise UsageError(f"out has {len(out)} buffers, but there are {ranks} ranks")
    for rank, (output, buffer) in enumerate(zip(out, buffers, strict=True)):
        if output.device is not buffer.device:
            check_buffer(output, f"out[{rank}]", buffer.device._runtime)
            raise UsageError(f"out[{rank}] is on {output.device._agent}, but buffers[{rank}] on {buffer.device._agent}")
    if out[0].dtype != buffers[0].dtype:
        raise UsageError(f"out holds {out[0].dtype}, but buffers hold {buffers[0].dtype}")
    size = buffers[0]._view.size
    if scatters:
        work.check(
            require(less(size % ranks, 1), f"the elements of {buffers[0]._view!r} do not divide among {ranks} ranks")
        )
        size //= ranks
    _check_size(out[0]._view.size, size * ranks if gathers else size, "the number of elements of each buffer of out")
    return out


def check_op(op: object, dtype: np.dtype[Any]) -> str:
    name = check_choice(op, OPS, "op")
    if _name_of(dtype) not in DTYPES:
        raise UsageError(f"cannot reduce {dtype}; the types are {', '.join(DTYPES)}")
    if name == "mean" and dtype.kind in "iu":
        raise UsageError(f"{dtype} has no mean; take the sum and divide it")
    return name


def check_choice(value: object, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or (name := value.strip().lower()) not in choices:
        raise UsageError(f"{value!r} is no {what}; there are {', '.join(choices)}")
    return name


def check_apart(rank: int, first: View, second: View, *, or_equal: bool) -> None:
    """During a capture, for one rank's input and output. Those of different ranks are on different GPUs."""
    message = f"out[{rank}] overlaps buffers[{rank}] in a way that this collective cannot work in; keep them apart"
    work.require_disjoint(first, second, message, or_equal=or_equal)


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    """Numpy works a name out anew each time, in Python."""
    return dtype.name


def _check_size(size: Operand, expected: Operand, what: str) -> None:
    work.check(bounded(size, expected, expected, what))
