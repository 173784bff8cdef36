"""The records in which a cubin describes its functions."""

import struct
from collections.abc import Iterator
from enum import IntEnum

from hcq.compiler.elf import ElfSection

SIZED_RECORD = 4  # the form of a record whose value follows its length


class Attribute(IntEnum):
    """The records of `.nv.info` that a launch depends on."""

    MAX_THREADS = 0x05
    PARAM_CBANK = 0x0A
    EXTERNS = 0x0F
    REQNTID = 0x10
    FRAME_SIZE = 0x11
    MIN_STACK_SIZE = 0x12
    KPARAM_INFO = 0x17
    REGCOUNT = 0x2F
    CTA_PER_CLUSTER = 0x3D
    EXPLICIT_CLUSTER = 0x3E
    KPARAM_INFO_V2 = 0x45
    VIRTUAL_RESOURCES = 0x4A  # 0 unless the kernel touches tensor memory
    NUM_BARRIERS = 0x4C
    ENTRY_FRAGMENTS = 0x4F  # code that libcuda runs before the kernel, to set up the allocator of tensor memory
    TCGEN05_ONE_BLOCK = 0x51
    TCGEN05_TWO_BLOCKS = 0x52


def records(section: ElfSection | None) -> Iterator[tuple[int, memoryview]]:
    """Each attribute with its value, which is either two bytes or follows them."""
    data = section.data if section else memoryview(b"")
    while data:
        form, attribute, size = struct.unpack_from("<BBH", data)
        end = 4 + size if form == SIZED_RECORD else 4
        yield attribute, data[4:end] if form == SIZED_RECORD else data[2:4]
        data = data[end:]


def by_function(section: ElfSection | None) -> dict[tuple[int, int], int]:
    """The numbers of `.nv.info`, by attribute and by the index of the function's symbol."""
    return {(attribute, to_number(value[:4])): to_number(value[4:8]) for attribute, value in records(section)}


def to_number(data: memoryview) -> int:
    return int.from_bytes(data, "little")
