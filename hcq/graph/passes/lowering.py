"""Contiguous copies and fills as launches."""

from hcq.api.copy_kernel import THREADS, TILE_BYTES, _kernel
from hcq.api.kernel import Kernel
from hcq.api.nodes import Argument, Copy, Fill, Launch
from hcq.errors import UsageError
from hcq.hal.backend import LaunchConfig

_FILL = Kernel(
    """extern "C" __global__ void fill_bytes(char *dest, unsigned long long pattern, unsigned itemsize, size_t nbytes) {
      size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
      if (at < nbytes) dest[at] = pattern >> 8 * (at & (itemsize - 1));
    }""",
    "fill_bytes",
)


def as_launches(node: Copy | Fill) -> list[Launch]:
    if node.dest.strides or (isinstance(node, Copy) and node.src.strides):
        raise UsageError("a body cannot copy or fill a strided view")
    arguments: tuple[Argument, ...]
    if isinstance(node, Copy):
        kernel, tile, nbytes, arguments = _kernel(), TILE_BYTES, node.nbytes, (node.dest, node.src)
    else:
        kernel, tile, nbytes, arguments = _FILL, THREADS, node.dest.nbytes, (node.dest, node.pattern, node.itemsize)
    config = LaunchConfig(((nbytes + (tile - 1)) // tile, 1, 1), (THREADS, 1, 1), 0)
    return [Launch(node.device, kernel._program(node.device), config, (*arguments, nbytes))]
