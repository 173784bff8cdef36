"""A launch whose grid is in GPU memory.

A small kernel copies the launch's data to VRAM and writes the grid into every place that holds it; then the launch runs
from there. The image is only read, so the same commands serve every replay and every round of a loop.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hcq.encoding.expression import Operand
from hcq.encoding.image import IMAGE_ALIGNMENT, Section
from hcq.hal.system import align_up

AREA_BYTES = 2 << 20  # the least that a driver gives
_MAX_PLACES = 16  # as in prepare_launch.cu


class GridPlace(NamedTuple):
    """Bytes of a launch's data that hold `grid[axis] * multiplier // divisor`."""

    offset: int
    nbytes: int  # 2 or 4
    axis: int
    multiplier: Operand = 1
    divisor: int = 1


class GridSource(NamedTuple):
    grid: object  # an operand of a stamp: the address of its three words
    most: Sequence[Operand]  # a grid that is larger along an axis, or no multiple, runs as an empty one
    multiple: Sequence[int]
    area: int  # the address of `AREA_BYTES` of VRAM, which all such launches of a GPU use in turn
    refused: int  # the address of three words that get such a grid

    def stage(
        self, data: Section, template: Section, arguments: tuple[object, ...], places: Sequence[GridPlace]
    ) -> tuple[object, ...]:
        """Append the launch's data as it will be in the area. Returns the arguments of the kernel that copies it."""
        assert len(places) <= _MAX_PLACES and len(template.content) <= AREA_BYTES
        start = align_up(len(data.content), IMAGE_ALIGNMENT)
        data.place(template, arguments, IMAGE_ALIGNMENT, data.slots.index(self.area - start))
        words = [len(template.content) // 4, len(places), *self.most, *self.multiple]
        words += [word for place in places for word in place]
        table = data.allocate(4 * len(words))
        for index, word in enumerate(words):
            data.store(table + 4 * index, 4, word)
        return self.area, data.address(start), self.grid, data.address(table), self.refused
