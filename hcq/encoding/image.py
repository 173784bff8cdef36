"""Relocatable images: words, the sites in them that slots fill, and the program that derives slots from others.

What is encoded again and again is recorded once, as a *template*: a section with blanks, which is then stamped out.
"""

import functools
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hcq.encoding.expression import Expr, Number, Operand, Slot, are_integers, split_addend, unvisited
from hcq.encoding.layout import PacketFormat
from hcq.errors import UsageError
from hcq.native import core

IMAGE_ALIGNMENT = 256
IMAGE_SLOT = 0  # holds the image's own address
_SITE = struct.Struct("5q")  # as the native core reads it: bit position, width, slot, addend, shift
_WORD = 0xFFFFFFFF
_Column = int | npt.NDArray[np.int64]


class ImageAddress(Expr):
    """Where a GPU finds a byte of the image itself."""

    __slots__ = ("offset",)

    def __init__(self, base: Slot, offset: int) -> None:
        super().__init__("add", base, offset)
        self.offset = offset


class Blank(Slot):
    """In a template: the operand of this number, which each stamp gives. It can only be offset and shifted."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        super().__init__(f"blank {number}")
        self.number = number


class SlotTable:
    """Numbers the slots of an image. Slot 0 is the image's own address; each later one uses only earlier ones."""

    def __init__(self) -> None:
        self.base = Slot("the image's address")
        self.rows: list[tuple[str, int, int, int]] = []  # an operation and its operands' slots, or a constant's bits
        self.nodes: list[Expr | None] = []
        # The first slot of the command being recorded. It may not derive from an earlier command's slots, because
        # patching that command recomputes only its own.
        self.scope = 1
        # For stamps, by a name or by the id of an expression: an integer, or a slot and an addend, with the expression
        # so that its id is not reused.
        self.places: dict[object, int | tuple[int, int, Expr]] = {}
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

    def locate(self, value: Expr) -> tuple[int, int, Expr]:
        """The slot and the addend with which a site follows `value`."""
        base, addend = split_addend(value)
        if abs(addend) >> 62:
            base, addend = value, 0
        place = self.places[id(value)] = ~base.number if type(base) is Blank else self.index(base), addend, value
        return place

    def name(self, keys: Iterable[Any], value_of: Callable[[Any], Operand]) -> None:
        """Let stamps take each key in place of its value."""
        for key in keys:
            value = value_of(key)
            self.places[key] = value if isinstance(value, int) else self.locate(value)

    def _intern(self, row: tuple[str, int, int, int], node: Expr | None) -> int:
        index = self._by_row.setdefault(row, len(self.rows))
        if index == len(self.rows):
            self.rows.append(row)
            self.nodes.append(node)
        return index


_NO_SLOTS = SlotTable()  # of templates that are finished


class Section(core.Section):
    """A growing run of bytes, with sites: bit fields that are filled from slots. Writing over a site keeps it."""

    def __init__(self, slots: SlotTable, piece_words: int = 0) -> None:
        super().__init__(slots.places, slots.locate, Expr, 4 * piece_words)
        self.slots = slots

    def allocate(self, nbytes: int, alignment: int = 4) -> int:
        return self.append(bytes(nbytes), alignment)

    def append(self, content: bytes, alignment: int) -> int:
        """Returns its offset. Alignments up to `IMAGE_ALIGNMENT` hold on the GPU as well."""
        if padding := -len(self.content) % alignment:
            self.content += bytes(padding)
        self.content += content
        return len(self.content) - len(content)

    def address(self, offset: int) -> ImageAddress:
        """Where a GPU finds this offset of the data section, which starts the image."""
        return ImageAddress(self.slots.base, offset)

    def write(self, offset: int, content: bytes) -> None:
        self.content[offset : offset + len(content)] = content

    def store(self, offset: int, nbytes: int, value: Operand) -> None:
        """Store an integer, in two's complement if it is negative."""
        if isinstance(value, Expr):
            self.add_site(8 * offset, 8 * nbytes, value)
        else:
            self.content[offset : offset + nbytes] = value.to_bytes(nbytes, "little", signed=value < 0)

    def put(self, offset: int, layout: PacketFormat, **fields: Operand) -> None:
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
        slot, addend, _ = self.slots.locate(value)
        self.relocate(position, width, slot, addend, shift)

    def leave_blank(self, offset: int, nbytes: int, number: int) -> None:
        """For the operand of this number, which may be of any length."""
        self.relocate(8 * offset, 8 * nbytes, ~number)

    def relocate(self, bit: int, width: int, slot: int, addend: int = 0, shift: int = 0) -> None:
        """Have `width` bits, from `bit` on, hold `(slot's value + addend) >> shift`.

        This is `add_site` for an encoder that knows the slot's number, and saves it building an expression.
        """
        self.sites += _SITE.pack(bit, width, slot, addend, shift)

    def relocate_many(self, bit: _Column, width: _Column, slot: _Column, addend: _Column, shift: _Column) -> None:
        """`relocate` for each element of the arrays. A number stands for an array that repeats it."""
        rows = np.empty((np.size(bit), 5), np.int64)
        for index, column in enumerate((bit, width, slot, addend, shift)):
            rows[:, index] = column
        self.sites += rows.tobytes()

    def extend(self, other: "Section") -> None:
        """Append another section of the same image, with its sites."""
        self._add_sites(other.sites, np.array([len(self.content)]))
        self.content += other.content

    def detached(self) -> "Section":
        """A copy of a template whose sites follow only blanks and the image, which keeps no recording alive."""
        copy = Section(_NO_SLOTS)
        copy.content += self.content
        copy.sites += self.sites
        return copy

    def _add_sites(self, sites: bytearray, distances: npt.NDArray[np.int64]) -> None:
        """These, moved on by each of these numbers of bytes."""
        rows = np.tile(np.frombuffer(sites, np.int64).reshape(-1, 5), (len(distances), 1, 1))
        rows[:, :, 0] += 8 * distances[:, np.newaxis]
        self.sites += rows.tobytes()

    def relocations(self) -> Iterator[tuple[int, int, int, int, int]]:
        """The arguments of every `relocate` so far."""
        return _SITE.iter_unpack(self.sites)


class Mark(NamedTuple):
    """A place in a recording, by the lengths of its parts."""

    content: int
    sites: int
    cuts: int


class Recording(Section):
    """The commands for one ring. What they point to (kernel arguments, QMDs) goes in `data`."""

    def __init__(self, data: Section, piece_words: int = 256) -> None:
        super().__init__(data.slots, piece_words)
        self.data = data
        self.ends: set[int] = set()  # the `cuts` at which it must be split
        self.shared: dict[int, tuple[bytes, int]] = {}  # by where each is called: see `call_shared`

    def __len__(self) -> int:
        return len(self.content) // 4

    def end_piece(self) -> None:
        """Have the ring call what follows by itself."""
        self.cuts.append(len(self))
        self.ends.add(len(self))

    def call_shared(self, content: bytes, nwords: int) -> None:
        """Have the ring call the first words of `content`, of which all images share one copy. It must run in place."""
        self.end_piece()
        self.shared[len(self)] = content, nwords
        self.content += bytes(4)  # no piece is empty
        self.end_piece()

    def settle(self, since: Mark) -> bool:
        """Fill in the sites since then whose slots are constants. Tells whether that leaves none."""
        sites = list(_SITE.iter_unpack(self.sites[since.sites :]))
        del self.sites[since.sites :]
        for bit, width, slot, addend, shift in sites:
            op, low_bits, high_bits, _ = self.slots.rows[slot]
            if op != "constant":
                self.relocate(bit, width, slot, addend, shift)
                continue
            start, end, mask = bit // 8, (bit + width + 7) // 8, (1 << width) - 1 << bit % 8
            value = (low_bits | high_bits << 64) + addend >> shift << bit % 8
            merged = int.from_bytes(self.content[start:end], "little") & ~mask | value & mask
            self.write(start, merged.to_bytes(end - start, "little"))
        return len(self.sites) == since.sites

    def mark(self) -> Mark:
        return Mark(len(self.content), len(self.sites), len(self.cuts))

    def repeat(self, since: Mark, times: int) -> None:
        """Append all that was recorded since then, so many more times."""
        distances = (len(self.content) - since.content) * np.arange(1, times + 1)
        cuts = np.array([since.content // 4, *self.cuts[since.cuts :]])
        self._add_sites(self.sites[since.sites :], distances)
        self.cuts.extend((cuts + distances[:, np.newaxis] // 4).ravel().tolist())
        self.content += self.content[since.content :] * times

    def emit(self, *words: Operand) -> None:
        """Append one packet given as words. A slot fills its word with its low 32 bits."""
        if are_integers(words):
            self.append_packet(_words(len(words)).pack(*words))
            return
        start = self.append_packet(constant_part(words))
        for index, word in enumerate(words):
            if isinstance(word, Expr):
                self.add_site(8 * start + 32 * index, 32, word)

    def packet(self, layout: PacketFormat, **fields: Operand) -> None:
        """Append one packet given as fields."""
        self.put(self.append_packet(bytes(4 * layout.nwords)), layout, **fields)

    def raw(self, words: Sequence[int]) -> None:
        """The user's own packets, which are never split."""
        self.append_packet(array("I", words).tobytes())


def words_template(words: Callable[..., Sequence[Operand]]) -> Section:
    """Of the words that a function returns, with a blank for each of its parameters."""
    template = Recording(Section(SlotTable()))
    template.emit(*words(*map(Blank, range(words.__code__.co_argcount))))
    return template


def packet_template(layout: PacketFormat, *fields: str) -> Section:
    """Of a packet that is all preset, but for these fields."""
    template = Section(SlotTable())
    template.put(0, layout, **{field: Blank(number) for number, field in enumerate(fields)})
    return template


@functools.lru_cache(maxsize=64)
def _words(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}I")


def column(numbers: Sequence[int]) -> npt.NDArray[np.int64]:
    """Read-only. numpy's own conversions take three times as long."""
    return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64)


def constant_part(words: Sequence[Operand]) -> bytes:
    """With zeros for the words that follow slots."""
    return _words(len(words)).pack(*[0 if isinstance(word, Expr) else word for word in words])


def low(value: Operand) -> Operand:
    """The low word of an address, for `emit`. It costs no derived slot."""
    return value if isinstance(value, Expr) else value & _WORD


def high(value: Operand) -> Operand:
    return Expr("rshift", value, 32) if isinstance(value, Expr) else value >> 32
