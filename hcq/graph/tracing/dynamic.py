"""Dynamic axes: those of a buffer argument whose lengths may change from call to call, each up to a bound."""

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from hcq.api import work
from hcq.api.buffer_type import BufferType
from hcq.api.device import MAX_BYTES
from hcq.encoding.expression import Length, Operand, bounded
from hcq.errors import UsageError

Bounds: TypeAlias = Mapping[int, int]  # by axis, as the user counts them
Dynamic: TypeAlias = Mapping[str, Bounds]  # by parameter, or by an item of one


class DynamicType(NamedTuple):
    """The buffers that are like `largest`, but may be shorter along `axes`."""

    largest: BufferType
    axes: tuple[int, ...]

    def symbolic_shape(self, name: str) -> tuple[Operand, ...]:
        return tuple(
            Length(f"{name}.shape[{axis}]", most) if axis in self.axes else most
            for axis, most in enumerate(self.largest.shape)
        )


def check_dynamic(dynamic: Any) -> dict[str, Bounds]:
    if dynamic is None:
        return {}
    if not looks_dynamic(dynamic):
        raise UsageError(
            f'dynamic takes the largest length of each axis by parameter, such as {{"x": {{0: 64}}}}, not {dynamic!r}'
        )
    for name, bounds in dynamic.items():
        for axis, most in bounds.items():
            if not _is_integer(axis):
                raise UsageError(f"an axis of {name} must be an integer, not {axis!r}")
            if not _is_integer(most) or not 0 <= most <= MAX_BYTES:
                raise UsageError(f"axis {axis} of {name} needs a bound from 0 to {MAX_BYTES:,}, not {most!r}")
    return {name: {int(axis): int(most) for axis, most in bounds.items()} for name, bounds in dynamic.items() if bounds}


def looks_dynamic(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(bounds, Mapping) for name, bounds in value.items()
    )


def parameter_of(name: str) -> str:
    """`xs` for the item `xs[0]`."""
    return re.split(r"[.[]", name)[0]


def item_path(name: str) -> str:
    """The same for a field and a key, since a loaded graph takes a dict for a dataclass."""
    return re.sub(r"""\[['"](\w+)['"]\]""", r".\1", name)


def by_axis(bounds: Bounds, rank: int, name: str) -> dict[int, int]:
    """With the axes counted from the front, in order."""
    for axis in bounds:
        if not -rank <= axis < rank:
            raise UsageError(f"dynamic names axis {axis} of {name}, which has {rank} {'axis' if rank == 1 else 'axes'}")
        if axis < 0 and axis + rank in bounds:
            raise UsageError(f"dynamic names one axis of {name} twice, as {axis + rank} and as {axis}")
    return dict(sorted((axis % rank, most) for axis, most in bounds.items()))


def require_fit(shape: Sequence[Operand], largest: Sequence[int], axes: Sequence[int], name: str) -> None:
    """Now, or for a symbolic length at each call."""
    for axis, (length, most) in enumerate(zip(shape, largest, strict=True)):
        work.check(bounded(length, 0 if axis in axes else most, most, f"the length of axis {axis} of {name}"))


def _is_integer(value: object) -> bool:
    return issubclass(type(value), numbers.Integral) and type(value) is not bool
