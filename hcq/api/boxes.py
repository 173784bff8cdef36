"""Strided copies and fills as packets: given outright, or as slots that serve any with as many packets."""

from collections.abc import Iterable

from hcq.api.lattice import Lattice
from hcq.api.nodes import Copy, Fill
from hcq.encoding.expression import Operand, same
from hcq.hal.box import Axis, Box
from hcq.runtime.executable import CommandBuffer, Linker

_NUMBERS = 9  # in a box


def boxes_of(node: Copy | Fill) -> list[Box]:
    """Of a node that routing has left to its engine."""
    tiling = Lattice(node).tiling(node.device._agent.gpu.box_limits)
    assert tiling is not None
    return list(tiling.boxes())


def copy_boxes(commands: CommandBuffer, boxes: Iterable[Box], dest: Operand, src: Operand) -> None:
    for box in boxes:
        if not same(box.nbytes, 0):
            commands.copy.copy_box(box._replace(dest=dest + box.dest, src=src + box.src))


def fill_boxes(commands: CommandBuffer, boxes: Iterable[Box], dest: Operand, pattern: Operand, itemsize: int) -> None:
    for box in boxes:
        if not same(box.nbytes, 0):
            commands.copy.fill_box(box._replace(dest=dest + box.dest), pattern, itemsize)


def declare_boxes(linker: Linker, count: int) -> list[Box]:
    """They are given as `box_arguments`."""
    numbers = [[linker.integer("a rectangle's size") for _ in range(_NUMBERS)] for _ in range(count)]
    return [Box(each[0], each[1], each[2], Axis(*each[3:6]), Axis(*each[6:])) for each in numbers]


def box_arguments(boxes: Iterable[Box]) -> list[Operand]:
    return [number for box in boxes for number in (*box[:3], *box.rows, *box.slices)]
