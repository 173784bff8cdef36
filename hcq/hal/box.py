"""Boxes: the strided bytes that one packet of a copy engine moves."""

from typing import NamedTuple

from hcq.encoding.expression import Operand


class Axis(NamedTuple):
    """Pitches are in bytes."""

    length: Operand = 1
    dest_pitch: Operand = 0
    src_pitch: Operand = 0


class Box(NamedTuple):
    """`slices` of `rows` of `width` bytes, any of which may be none. An axis that is not needed is `Axis()`."""

    dest: Operand
    src: Operand
    width: Operand
    rows: Axis
    slices: Axis

    @property
    def nbytes(self) -> Operand:
        return self.width * self.rows.length * self.slices.length


class AxisLimits(NamedTuple):
    length: int
    pitch: int  # in elements


class BoxLimits(NamedTuple):
    """The most that one packet holds.

    It counts in elements: the largest power of two, up to `element_bytes`, that divides the width, the pitches,
    and what the addresses have beyond a multiple of `alignment`. Pitches are multiples of `alignment` bytes.
    """

    width: int  # in elements
    rows: AxisLimits
    slices: AxisLimits = AxisLimits(0, 0)
    element_bytes: int = 1
    alignment: int = 1
    can_fill: bool = False
