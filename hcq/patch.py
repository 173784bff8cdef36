"""Relocatable images: words, the sites in them that slots fill, and the program that derives slots from others."""

import struct
from array import array
from collections.abc import Sequence

from hcq.errors import UsageError
from hcq.expression import Expr, Number, Operand, Slot, split_addend, unvisited
from hcq.layout import Layout

IMAGE_ALIGNMENT = 256
SITE_FIELDS = 5  # bit position, width, slot, addend, shift
_WORD = 0xFFFFFFFF


class SlotTable:
    """Numbers the slots of an image. Slot 0 is the image's own address; each later one uses only earlier ones."""

    def __init__(self) -> None:
        self.base = Slot("the image's address")
        self.rows: list[tuple[str, int, int, int]] = []  # an operation and its operands' slots, or a constant's bits
        self.nodes: list[Expr | None] = []
        self.scope = 1  # slots before this one belong to finished commands, whose patches would not reach later ones
        self._by_identity: dict[int, tuple[int, Expr]] = {}
        self._by_row: dict[tuple[str, int, int, int], int] = {}
        self.add_input(self.base)

    def add_input(self, slot: Slot) -> int:
        self._by_identity[id(slot)] = len(self.rows), slot
        self.rows.append(("input", 0, 0, 0))
        self.nodes.append(slot)
        return len(self.rows) - 1

    def index(self, value: Number) -> int:
        """The slot that holds `value`, added with all it needs if it is new."""
        if not isinstance(value, Expr):
            bits = struct.unpack("<Q", struct.pack("<d", value))[0] if isinstance(value, float) else value
            return self._intern(("constant", bits & (1 << 64) - 1, bits >> 64, 0), None)
        known = self._by_identity
        if id(value) in known:
            return known[id(value)][0]
        for node in unvisited(value, known):
            operands = [self.index(operand) for operand in node.operands]
            if not operands:
                raise UsageError(f"{node!r} exists only in the capture that made it")
            if any(slot < self.scope and self.rows[slot][0] != "constant" for slot in operands):
                raise ValueError(f"{node!r} is derived from a slot that is not this command's")
            first, second, third, *_ = *operands, 0, 0
            known[id(node)] = self._intern((node.op, first, second, third), node), node
        return known[id(value)][0]

    def _intern(self, row: tuple[str, int, int, int], node: Expr | None) -> int:
        index = self._by_row.setdefault(row, len(self.rows))
        if index == len(self.rows):
            self.rows.append(row)
            self.nodes.append(node)
        return index


class Section:
    """A growing run of bytes with sites. A bit is set once: a later write does not remove a site."""

    def __init__(self, slots: SlotTable) -> None:
        self.slots = slots
        self.content = bytearray()
        self.sites = array("q")

    def allocate(self, nbytes: int, alignment: int = 4) -> int:
        """Append zeros and return their offset. Alignments up to `IMAGE_ALIGNMENT` hold on the GPU as well."""
        end = len(self.content)
        padding = -end % alignment
        self.content += bytes(padding + nbytes)
        return end + padding

    def address(self, offset: int) -> Expr:
        """Where a GPU finds this offset of the data section, which starts the image."""
        return self.slots.base + offset

    def write(self, offset: int, content: bytes) -> None:
        self.content[offset : offset + len(content)] = content

    def store(self, offset: int, nbytes: int, value: Operand) -> None:
        """Store an integer, in two's complement if it is negative."""
        if isinstance(value, Expr):
            self.add_site(8 * offset, 8 * nbytes, value)
        else:
            self.content[offset : offset + nbytes] = value.to_bytes(nbytes, "little", signed=value < 0)

    def put(self, offset: int, layout: Layout, **fields: Operand) -> None:
        """Set fields of the descriptor at `offset`, and the layout's preset ones; the rest stay as they are."""
        end = offset + 4 * layout.nwords
        bits = int.from_bytes(self.content[offset:end], "little") | layout.preset
        for field, value in fields.items():
            if isinstance(value, Expr):
                for position, width, shift in layout.fields[field]:
                    self.add_site(8 * offset + position, width, value, shift)
            else:
                bits = layout.insert(bits, field, value)
        self.content[offset:end] = bits.to_bytes(end - offset, "little")

    def add_site(self, position: int, width: int, value: Expr, shift: int = 0) -> None:
        """Have `width` bits (at most 64) at bit `position` follow `value >> shift`. Higher bits are dropped."""
        if value.op == "rshift":
            inner, amount = value.operands
            if isinstance(inner, Expr) and isinstance(amount, int) and 0 <= amount < 64:
                value, shift = inner, shift + amount
        base, addend = split_addend(value)
        if abs(addend) >> 63:
            base, addend = value, 0
        self.sites.extend((position, width, self.slots.index(base), addend, shift))


class Recording(Section):
    """The commands for one ring. What they point to (kernel arguments, QMDs) goes in `data`."""

    def __init__(self, data: Section, piece_words: int = 256) -> None:
        super().__init__(data.slots)
        self.data = data
        self.cuts = [0]  # in words: where the stream may be split, at the ring's end or between indirect buffers
        self._piece_words = piece_words

    def __len__(self) -> int:
        return len(self.content) // 4

    def emit(self, *words: Operand) -> None:
        """Append one packet given as words. A slot fills its word with its low 32 bits."""
        position = 8 * self._begin_packet(len(words))
        constants = array("I")
        for word in words:
            if isinstance(word, Expr):
                self.add_site(position + 32 * len(constants), 32, word)
                constants.append(0)
            else:
                constants.append(word)
        self.content += constants

    def packet(self, layout: Layout, **fields: Operand) -> None:
        """Append one packet given as fields."""
        self.put(self._begin_packet(layout.nwords), layout, **fields)

    def raw(self, words: Sequence[int] | bytes) -> None:
        """Append constant words, which are never split."""
        content = array("I", words)
        self._begin_packet(len(content))
        self.content += content

    def _begin_packet(self, nwords: int) -> int:
        start = len(self.content) // 4
        if start + nwords - self.cuts[-1] > self._piece_words and start > self.cuts[-1]:
            self.cuts.append(start)
        return 4 * start


def low(value: Operand) -> Operand:
    """The low word of an address, for `emit`. It costs no derived slot."""
    return value if isinstance(value, Expr) else value & _WORD


def high(value: Operand) -> Operand:
    return Expr("rshift", value, 32) if isinstance(value, Expr) else value >> 32
