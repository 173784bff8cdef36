"""Lattices: a copy or a fill as equal runs of bytes along a few axes, and how a copy engine's packets cover one."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hcq.api.nodes import Copy, Fill
from hcq.api.view import Placeholder, View, product
from hcq.encoding.expression import Expr, Operand, less, maximum, minimum, same
from hcq.encoding.limits import limits
from hcq.hal.box import Axis, AxisLimits, Box, BoxLimits

FEW_PACKETS = 16
_WIDEST_ELEMENT = 16


class Lattice:
    """Neighbouring axes are merged wherever both ends allow it."""

    def __init__(self, node: Copy | Fill) -> None:
        self.node = node
        dest = node.dest
        self._ends = (dest, node.src) if isinstance(node, Copy) else (dest,)
        self.axes: list[Axis] = []  # the innermost first
        self.width: Operand = node.nbytes if isinstance(node, Copy) else dest.nbytes
        if node.is_strided:
            self.width = dest.dtype.itemsize
            src = self._ends[-1]
            for own, other, *pitches in reversed(
                [*zip(dest.shape, src.shape, dest.byte_strides, src.byte_strides, strict=True)]
            ):
                self._extend(Axis(own if isinstance(own, int) else other, *pitches), (own, other))
        self.max_width = self._most(self.width)
        self.max_lengths = [self._most(axis.length) for axis in self.axes]

    @property
    def nbytes(self) -> Operand:
        return product([self.width, *(axis.length for axis in self.axes)])

    @property
    def max_runs(self) -> int:
        return math.prod(self.max_lengths)

    def runs(self) -> Iterator[Copy | Fill]:
        """A contiguous node for each."""
        node = self.node
        if not node.is_strided:
            yield node
            return
        for dest, src, width, _, _ in Tiling(self, self.max_width, None, None, [1] * len(self.axes)).boxes():
            if isinstance(node, Copy):
                yield Copy(node.device, node.dest.window(dest, width), node.src.window(src, width))
            else:
                yield Fill(node.dest.window(dest, width), node.pattern, node.itemsize)

    def tiling(self, engine: BoxLimits) -> "Tiling | None":
        """The one with the fewest packets. None if it has axes, and the engine can step along none."""
        if isinstance(self.node, Fill) and not engine.can_fill:
            return None
        choices = [None, *range(len(self.axes))]
        pairs = [*((rows, None) for rows in choices[1:]), *itertools.combinations(choices, 2)]
        tilings = [tiling for rows, slices in pairs or [(None, None)] if (tiling := self._tile(engine, rows, slices))]
        return min(tilings, key=lambda tiling: tiling.count, default=None)

    def _extend(self, axis: Axis, lengths: Sequence[Operand]) -> None:
        if any(same(length, 1) for length in lengths):
            return
        inner = self.axes[-1] if self.axes else Axis(self.width, 1, 1)
        if not all(same(pitch, product((step, inner.length))) for pitch, step in zip(axis[1:], inner[1:], strict=True)):
            self.axes.append(axis)
        elif self.axes:
            self.axes[-1] = inner._replace(length=inner.length * axis.length)
        else:
            self.width = product((self.width, axis.length))

    def _tile(self, engine: BoxLimits, rows: int | None, slices: int | None) -> "Tiling | None":
        """With these two axes as a packet's rows and slices."""
        own = [self.axes[each] for each in (rows, slices) if each is not None]
        others = [axis for each, axis in enumerate(self.axes) if each not in (rows, slices)]
        pitch_multiple = _known_multiple(*(pitch for axis in own for pitch in axis[1:]))
        if pitch_multiple % engine.alignment:
            return None
        element = min(engine.element_bytes, pitch_multiple, _known_multiple(self.width))
        start = min(*map(_alignment, self._ends), _known_multiple(*(pitch for axis in others for pitch in axis[1:])))
        if start % engine.alignment:
            element = min(element, start)
        steps = [1] * len(self.axes)
        for each, most in ((rows, engine.rows), (slices, engine.slices)):
            if each is not None:
                if not _has_pitches_within(self.axes[each], most, element):
                    return None
                steps[each] = most.length
        return Tiling(self, engine.width * element, rows, slices, steps)

    def _most(self, count: Operand) -> int:
        """Of bytes or of elements."""
        return int(max(min(limits(count).high, *(end.max_nbytes for end in self._ends)), 0))


class Tiling(NamedTuple):
    lattice: Lattice
    width: int
    rows: int | None  # which axes they are
    slices: int | None
    steps: Sequence[int]  # how much of each axis a packet takes

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(map(len, self._starts()))

    def boxes(self) -> Iterator[Box]:
        """Their addresses count from the first byte of each end."""
        lattice = self.lattice
        for column, *starts in itertools.product(*self._starts()):
            dest: Operand = column
            src: Operand = column
            width, parts = _part(lattice.width, lattice.max_width, column, self.width), {}
            for each, (axis, start) in enumerate(zip(lattice.axes, starts, strict=True)):
                if start:
                    dest, src = dest + start * axis.dest_pitch, src + start * axis.src_pitch
                if each in (self.rows, self.slices):
                    parts[each] = axis._replace(
                        length=_part(axis.length, lattice.max_lengths[each], start, self.steps[each])
                    )
                elif isinstance(axis.length, Expr):
                    width *= less(start, axis.length)
            yield Box(dest, src, width, *(Axis() if each is None else parts[each] for each in (self.rows, self.slices)))

    def _starts(self) -> list[range]:
        ends = self.lattice.max_width, *self.lattice.max_lengths
        return [range(0, end, step or 1) for end, step in zip(ends, (self.width, *self.steps), strict=True)]


def share_bytes(first: View, second: View, first_start: int, second_start: int) -> bool:
    """Exactly, for views of known shapes and strides that start at these addresses."""
    return np.shares_memory(_Phantom(first, first_start).array(), _Phantom(second, second_start).array())


class _Phantom:
    """An array that is only measured, and never read."""

    def __init__(self, view: View, start: int) -> None:
        self.__array_interface__ = {
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.dtype.itemsize}",
            "data": (start + 1, True),  # numpy allocates for a null pointer
        }

    def array(self) -> np.ndarray:
        return np.asarray(self)


def _part(total: Operand, most: int, start: int, step: int) -> Operand:
    rest = maximum(total - start, 0) if start else total
    return minimum(rest, step) if most - start > step else rest


def _has_pitches_within(axis: Axis, most: AxisLimits, element: int) -> bool:
    return bool(most.length) and all(limits(pitch).high <= most.pitch * element for pitch in axis[1:])


def _alignment(view: View) -> int:
    """A graph's argument may start at any byte."""
    root = view.root
    if isinstance(root, Placeholder):
        return 1 if root.is_argument else _known_multiple(root.alignment, view.offset)
    return _known_multiple(root.address + view.offset)


def _known_multiple(*values: Operand, depth: int = 8) -> int:
    """A power of two, up to the widest element, that divides them all at every call."""
    return functools.reduce(math.gcd, (_factor(value, depth) for value in values), _WIDEST_ELEMENT)


def _factor(value: object, depth: int) -> int:
    if isinstance(value, int):
        return value
    if not isinstance(value, Expr) or not depth:
        return 1
    factors = [_factor(operand, depth - 1) for operand in value.operands]
    match value.op:
        case "mul":
            return math.prod(factors)
        case "add" | "sub" | "min" | "max":
            return math.gcd(*factors)
        case "bounded" | "identity":
            return factors[0]
    return 1
