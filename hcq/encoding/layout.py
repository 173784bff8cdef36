"""Bit layouts of packets and descriptors, shared by their encoders and decoders."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    """`width` bits at bit `position` of a packet hold a value's bits from `shift` up."""

    position: int
    width: int
    shift: int = 0


class Packet(NamedTuple):
    """A decoded packet, with the vendor's names."""

    name: str
    fields: dict[str, object]
    words: tuple[int, ...]


class PacketFormat:
    """A packet or descriptor of a fixed length. A field may be scattered, like an address with its high word first."""

    def __init__(self, name: str, nwords: int, fields: Mapping[str, Piece | Sequence[Piece]], **preset: int) -> None:
        """`preset` gives the fields that every instance has, such as the opcode."""
        self.name = name
        self.nwords = nwords
        self.fields = {field: (bits,) if isinstance(bits, Piece) else tuple(bits) for field, bits in fields.items()}
        self._capacity = {
            field: sum(((1 << width) - 1) << shift for _, width, shift in pieces)
            for field, pieces in self.fields.items()
        }
        self.preset = 0
        for field, value in preset.items():
            self.preset = self.insert(self.preset, field, value)

    def with_preset(self, **preset: int) -> "PacketFormat":
        """For an encoder that always sets these fields alike, and need not encode them again for each packet."""
        layout = copy.copy(self)
        for field, value in preset.items():
            layout.preset = self.insert(layout.preset, field, value)
        return layout

    def insert(self, bits: int, field: str, value: int) -> int:
        """Set a field in `bits`, the whole packet as one little-endian integer."""
        if value & ~self._capacity[field]:
            raise ValueError(f"{value:#x} does not fit {self.name}.{field}, which holds {self._capacity[field]:#x}")
        for position, width, shift in self.fields[field]:
            mask = (1 << width) - 1
            bits = bits & ~(mask << position) | (value >> shift & mask) << position
        return bits

    def unpack(self, words: Sequence[int]) -> dict[str, int]:
        bits = sum(word << 32 * index for index, word in enumerate(words))
        return {
            field: sum((bits >> position & ((1 << width) - 1)) << shift for position, width, shift in pieces)
            for field, pieces in self.fields.items()
        }
