"""Whether a tensor has changed. No version counter sees `p.data.mul_()`, a fused optimizer or a write through numpy."""

import functools

import numpy as np
import numpy.typing as npt

_BLOCK_WORDS = 2048


def checksum(content: npt.NDArray[np.uint8]) -> bytes:
    """A sum for each block, of its 32-bit words times random 64-bit factors; and the bytes that fill no block.

    Whatever has changed in a block, its sum stays the same with a chance of at most one in 2**33.
    """
    whole = content.size - content.size % (4 * _BLOCK_WORDS)
    sums = np.einsum("ij,j->i", content[:whole].view(np.uint32).reshape(-1, _BLOCK_WORDS), _factors())
    return b"".join((sums.tobytes(), content[whole:].tobytes()))


@functools.cache
def _factors() -> npt.NDArray[np.uint64]:
    return np.random.default_rng().integers(1 << 64, size=_BLOCK_WORDS, dtype=np.uint64)
