"""Any copy or fill as one launch, for where a copy engine cannot make it."""

import struct
from functools import cache
from pathlib import Path

from hcq.api.kernel import Kernel
from hcq.api.lattice import Lattice
from hcq.api.nodes import Argument, Copy, Fill, Launch
from hcq.encoding.expression import Operand, are_integers, minimum
from hcq.hal.backend import LaunchConfig

THREADS = 256
BLOCK_BYTES = 4096
MAX_BLOCKS = 1 << 20  # beyond which each takes more bytes
_KERNELS = {3: "move_lattice", 32: "move_deep_lattice"}  # by the axes that they have room for
_AXIS_WORDS = 3


def as_launch(node: Copy | Fill) -> Launch:
    """On the node's device, which must reach its ends. Those share no byte."""
    lattice = Lattice(node)
    room = min(each for each in _KERNELS if each >= len(lattice.axes))
    words: list[Operand] = [word for axis in lattice.axes for word in axis]
    words += [0] * (_AXIS_WORDS * room - len(words))
    axes = struct.pack(f"<{len(words)}Q", *words) if are_integers(words) else tuple(words)
    source: tuple[Argument, Argument] = (node.src, 0) if isinstance(node, Copy) else (0, _eight_bytes(node))
    nbytes = lattice.nbytes
    blocks = minimum((nbytes + (BLOCK_BYTES - 1)) // BLOCK_BYTES, MAX_BLOCKS)
    arguments = node.dest, *source, nbytes, lattice.width, len(lattice.axes), axes
    program = _kernel(_KERNELS[room])._program(node.device)
    return Launch(node.device, program, LaunchConfig((blocks, 1, 1), (THREADS, 1, 1), 0), arguments)


def _eight_bytes(fill: Fill) -> Operand:
    return fill.pattern * ((1 << 64) // ((1 << 8 * fill.itemsize) - 1))


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(Path(__file__).with_suffix(".cu").read_text("utf-8"), name)
