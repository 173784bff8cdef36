"""The 128 bytes from which NVIDIA's tensor memory accelerator (TMA) learns the layout of an array.

They are what PTX's `tensormap.replace` builds from zeros. Axes count from the innermost.
"""

from collections.abc import Sequence

from hcq.encoding.expression import Operand

NBYTES, ALIGNMENT = 128, 64
ADDRESS_BYTES = 8  # the address comes first, and the layout is all the rest
MAX_RANK, MAX_BOX, MAX_LENGTH, MAX_STRIDE = 5, 256, 1 << 32, (1 << 40) - 1
GRANULE = 16  # of the address, the strides and a row of the box
SWIZZLES = {None: 0, 32: 1, 64: 2, 128: 3}
# Copies go by an element's size. Its type matters only to reductions and to filling with NaN.
FLOAT_TYPES = {"float16": 6, "float32": 7, "float64": 9, "bfloat16": 10}
SIGNED_TYPES = {"int32": 3, "int64": 5}
UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # by size

_FORMAT, _STRIDES, _STRIDE_TOPS, _LENGTHS, _BOX = (8 * (offset - ADDRESS_BYTES) for offset in (8, 12, 28, 32, 55))


def encode_layout(
    element_type: int,
    lengths: Sequence[Operand],
    strides: Sequence[Operand],
    box: Sequence[int],
    swizzle: int | None,
    *,
    nan_fill: bool,
    tf32: bool,
) -> list[Operand]:
    """As 64-bit words. `strides` are in bytes, and leave out the innermost axis."""
    words: list[Operand] = [0] * ((NBYTES - ADDRESS_BYTES) // 8)

    def put(position: int, value: Operand) -> None:
        words[position // 64] |= value << position % 64

    put(_FORMAT, len(lengths) - 1 << 4 | element_type << 7 | SWIZZLES[swizzle] << 13 | nan_fill << 15 | tf32 << 16)
    for axis, stride in enumerate(strides):
        put(_STRIDES + 32 * axis, stride >> 4 & 0xFFFFFFFF)
        put(_STRIDE_TOPS + 4 * axis, stride >> 36)
    for axis, (length, size) in enumerate(zip(lengths, box, strict=True)):
        put(_LENGTHS + 32 * axis, length - 1)
        put(_BOX + 8 * axis, size - 1)
    return words
