"""C structs and hardware bit fields: the types that the generated tables are made of.

Unlike ctypes, they refuse a misspelt field and a value that does not fit, since either would reach a GPU unnoticed.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from hcq.errors import UsageError

Memory: TypeAlias = bytearray | memoryview


class Integer(NamedTuple):
    """A little-endian C integer, enum or pointer of `size` bytes."""

    size: int
    signed: bool

    def read(self, memory: memoryview, name: str) -> int:
        return int.from_bytes(memory, "little", signed=self.signed)

    def write(self, memory: memoryview, name: str, value: Any) -> None:
        try:
            memory[:] = operator.index(value).to_bytes(self.size, "little", signed=self.signed)
        except (OverflowError, TypeError):
            kind = "a signed" if self.signed else "an unsigned"
            raise UsageError(f"{name} holds {kind} {8 * self.size}-bit integer, not {value!r}") from None


U8, U16, U32, U64 = (Integer(size, signed=False) for size in (1, 2, 4, 8))
I8, I16, I32, I64 = (Integer(size, signed=True) for size in (1, 2, 4, 8))


class Array:
    """A C array. Byte arrays read as `bytes`, others as live `Elements`. A short value is padded with zeros."""

    def __init__(self, element: CType, length: int) -> None:
        self.element = element
        self.length = length
        self.size: int = element.size * length

    def read(self, memory: memoryview, name: str) -> bytes | Elements:
        return bytes(memory) if self.element == U8 else Elements(self, memory, name)

    def write(self, memory: memoryview, name: str, value: Any) -> None:
        if len(value) > self.length:
            raise UsageError(f"{name} holds {self.length} elements, not {len(value)}")
        staged = memoryview(bytearray(self.size))
        elements = Elements(self, staged, name)
        for index, element in enumerate(value):
            elements[index] = element
        memory[:] = staged


class Elements:
    """The elements of an array, read and written in place."""

    def __init__(self, array: Array, memory: memoryview, name: str) -> None:
        self._array = array
        self._memory = memory
        self._name = name

    def __len__(self) -> int:
        return self._array.length

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        return self._array.element.read(*self._locate(index))

    def __setitem__(self, index: int, value: Any) -> None:
        self._array.element.write(*self._locate(index), value)

    def __repr__(self) -> str:
        return repr(list(self))

    def _locate(self, index: int) -> tuple[memoryview, str]:
        if not 0 <= index < len(self):
            raise IndexError(f"{self._name} has {len(self)} elements, so none at {index}")
        size = self._array.element.size
        return self._memory[index * size : (index + 1) * size], f"{self._name}[{index}]"


class Struct:
    """A C struct or union whose fields are (byte offset, type). Call it to build a `Record`."""

    def __init__(self, name: str, size: int, /, **fields: tuple[int, CType]) -> None:
        self.name = name
        self.size = size
        self.fields = fields

    def __call__(self, /, **values: Any) -> Record:
        """A record in a new bytearray. Fields that are not given are zero."""
        record = Record(self, bytearray(self.size))
        for field, value in values.items():
            setattr(record, field, value)
        return record

    def view(self, memory: bytes | Memory, offset: int = 0) -> Record:
        """A record that reads and writes `memory` in place, from byte `offset` on."""
        window = memoryview(memory).cast("B")
        if not 0 <= offset <= len(window) - self.size:
            raise UsageError(f"{self.name} takes {self.size} bytes, which {len(window)} bytes lack at offset {offset}")
        return Record(self, window[offset : offset + self.size])

    def offset(self, field: str) -> int:
        return self.fields[field][0]

    def read(self, memory: memoryview, name: str) -> Record:
        return Record(self, memory)

    def write(self, memory: memoryview, name: str, value: Any) -> None:
        record = self(**value) if isinstance(value, Mapping) else value
        if not isinstance(record, Record) or record.struct is not self:
            raise UsageError(f"{name} holds a {self.name} or a dict of its fields, not {value!r}")
        memory[:] = record.raw

    def __repr__(self) -> str:
        return f"<struct {self.name}, {self.size} bytes>"


CType: TypeAlias = Integer | Array | Struct


class Record:
    """One value of a `Struct`. Its fields are attributes, and `raw` is the memory that holds them."""

    __slots__ = ("raw", "struct")
    raw: Memory
    struct: Struct

    def __init__(self, struct: Struct, raw: Memory) -> None:
        object.__setattr__(self, "struct", struct)
        object.__setattr__(self, "raw", raw)

    def __getattr__(self, field: str) -> Any:
        ctype, memory = self._locate(field)
        return ctype.read(memory, f"{self.struct.name}.{field}")

    def __setattr__(self, field: str, value: Any) -> None:
        ctype, memory = self._locate(field)
        ctype.write(memory, f"{self.struct.name}.{field}", value)

    def __repr__(self) -> str:
        fields = ", ".join(f"{field}={getattr(self, field)!r}" for field in self.struct.fields)
        return f"{self.struct.name}({fields})"

    def _locate(self, field: str) -> tuple[CType, memoryview]:
        if field not in self.struct.fields:
            raise AttributeError(f"{self.struct.name} has no field {field!r}; it has {', '.join(self.struct.fields)}")
        offset, ctype = self.struct.fields[field]
        return ctype, memoryview(self.raw)[offset : offset + ctype.size]


class BitField:
    """Bits `high` down to `low` of a run of little-endian dwords, with the vendor's names for their values.

    An indexed field repeats every `stride` bits: `field[2]` is its third copy.
    """

    def __init__(self, high: int, low: int, stride: int = 0, /, **values: int) -> None:
        self.high = high
        self.low = low
        self.stride = stride
        self.values = values
        self.width = high - low + 1
        self.word, self.shift = divmod(low, 32)
        self.mask = (1 << self.width) - 1  # Not shifted.

    def __getitem__(self, index: int) -> BitField:
        if index < 0 or not self.stride:
            raise IndexError(f"{self} have no copy {index}")
        return BitField(self.high + index * self.stride, self.low + index * self.stride, **self.values)

    def encode(self, value: SupportsIndex | str) -> int:
        """A number, or the name of a value, shifted up to bit `low`."""
        if isinstance(value, str):
            if value not in self.values:
                raise UsageError(f"{self} have no value {value!r}; they have {', '.join(self.values) or 'no names'}")
            value = self.values[value]
        number = operator.index(value)
        if not 0 <= number <= self.mask:
            raise UsageError(f"{number:#x} does not fit in {self}")
        return number << self.low

    def decode(self, packed: int) -> int:
        """This field of `packed`, the whole run as one integer."""
        return packed >> self.low & self.mask

    def describe(self, value: int) -> str:
        """The name of a decoded value, or else its hexadecimal digits."""
        return next((name for name, named in self.values.items() if named == value), hex(value))

    def __repr__(self) -> str:
        return f"bits {self.high}:{self.low}"


class Register:
    """The bit fields of a register, method, packet, descriptor or flags word.

    `number` is what selects it, if anything does: a register's offset, a method's address or a packet's opcode.
    The methods of an array lie `stride` bytes apart.
    """

    def __init__(self, name: str, number: int = 0, stride: int = 0, /, **fields: BitField) -> None:
        self.name = name
        self.number = number
        self.stride = stride
        self.fields = fields

    def __getitem__(self, field: str) -> BitField:
        if field not in self.fields:
            raise UsageError(f"{self.name} has no field {field!r}; it has {', '.join(self.fields) or 'none'}")
        return self.fields[field]

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    @property
    def dwords(self) -> int:
        """How many dwords the fields reach into."""
        return max((bits.high for bits in self.fields.values()), default=0) // 32 + 1

    def encode(self, /, **values: SupportsIndex | str) -> int:
        """All dwords as one integer, the first lowest. Fields that are not given are zero."""
        packed = 0
        for field, value in values.items():
            bits = self[field]
            try:
                packed |= bits.encode(value)
            except UsageError as error:
                raise UsageError(f"{self.name}.{field}: {error}") from None
        return packed

    def decode(self, packed: int) -> dict[str, int]:
        return {field: bits.decode(packed) for field, bits in self.fields.items()}

    def __repr__(self) -> str:
        return f"<layout {self.name}>"


def by_number(table: Mapping[str, object]) -> dict[int, Register]:
    """The layouts among a table's names, for a decoder to look up."""
    return {entry.number: entry for entry in table.values() if isinstance(entry, Register)}
