"""Copies and fills in a copy queue, where no kernel can help with the pitches that its engine cannot take."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from hcq.api import indexing
from hcq.api.boxes import copy_boxes, fill_boxes
from hcq.api.lattice import Lattice
from hcq.api.nodes import Copy, Fill
from hcq.api.transfer import encode_transfer
from hcq.errors import UsageError
from hcq.hal.box import Box
from hcq.runtime.executable import CommandBuffer

if TYPE_CHECKING:
    from hcq.api.device import Device

MAX_PACKETS = 1 << 16  # in one command


class Packets(NamedTuple):
    """A concrete node as either rectangles or contiguous runs."""

    node: Copy | Fill
    boxes: list[Box]
    runs: list[Copy | Fill]

    def encode(self, commands: CommandBuffer) -> None:
        node = self.node
        commands.encoder.barrier()
        if isinstance(node, Copy):
            copy_boxes(commands, self.boxes, node.dest.address, node.src.address)
        else:
            fill_boxes(commands, self.boxes, node.dest.address, node.pattern, node.itemsize)
        for run in self.runs:
            encode_transfer(commands, run, lambda view: view.address)


def packets_for(nodes: Iterable[Copy | Fill], device: "Device") -> list[Packets]:
    """Steps that follow each other on this device's engine."""
    engine, steps, total = device._agent.gpu.box_limits, [], 0
    for node in nodes:
        for step in (node,) if engine.can_fill or isinstance(node, Copy) else _by_doubling(node):
            lattice = Lattice(step)
            tiling = lattice.tiling(engine) if step.is_strided else None
            tiling = tiling if tiling and tiling.count <= lattice.max_runs else None
            total += tiling.count if tiling else lattice.max_runs
            if total > MAX_PACKETS:
                raise UsageError(
                    f"the copy engine of {device._agent} needs more than {MAX_PACKETS:,} packets for these strides; "
                    "use hcq.copy or hcq.fill, which launch a kernel for them"
                )
            steps.append(Packets(step, list(tiling.boxes()), []) if tiling else Packets(step, [], list(lattice.runs())))
    return steps


def _by_doubling(fill: Fill) -> Iterator[Copy | Fill]:
    """Fill the first row, and then copy the rows that are done onto as many more."""
    dest, done = fill.dest, 1
    if not dest.strides:
        yield fill
        return
    yield from _by_doubling(replace(fill, dest=indexing.index(dest, 0)))
    while done < dest.shape[0]:
        rest = indexing.index(dest, slice(done, 2 * done))
        yield Copy(dest.device, rest, indexing.index(dest, slice(rest.shape[0])))
        done *= 2
