"""The part of ELF that both loaders need: checked tables, and an image that can be relocated to any address."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from struct import error as StructError
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from hcq.errors import UsageError

MAX_IMAGE_BYTES = 1 << 30
MAX_ALIGNMENT = 4096  # of the address that an image is uploaded to
MAX_NAME_BYTES = 16384


@dataclass(frozen=True)
class ElfSection:
    index: int
    name: str
    type: str | int
    flags: int
    address: int
    size: int
    alignment: int
    link: int
    info: int
    data: memoryview  # empty where the file holds no contents


@dataclass(frozen=True)
class Symbol:
    name: str
    type: str | int
    section: int | None  # None for an undefined or absolute symbol
    value: int
    size: int
    is_local: bool


@dataclass(frozen=True)
class Relocation:
    offset: int
    type: int
    symbol: Symbol
    addend: int | None  # None where it is stored in the place itself


@contextmanager
def refusing_damage(kind: str) -> Iterator[None]:
    """Turn whatever reading a malformed file raises into one error."""
    try:
        yield
    except UsageError:
        raise
    except (ELFError, ConstructError, StructError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"this {kind} is damaged or cut short ({error}); compile or copy it again") from error


class Elf:
    """Sections are views of the file, so no size that a header claims is ever allocated."""

    def __init__(self, binary: bytes) -> None:
        file = ELFFile(io.BytesIO(binary))
        self.header = file.header
        self.os_abi, self.abi_version = binary[7:9]
        self._binary = memoryview(binary)
        self._structs = file.structs
        self._symbols: dict[int, list[Symbol]] = {}
        table = self._span(file["e_shoff"], file.num_sections() * file.structs.Elf_Shdr.sizeof())
        headers = list(_records(file.structs.Elf_Shdr, table))
        names = bytes(self._contents(headers[file.get_shstrndx()]))
        self.sections = [self._section(index, header, names) for index, header in enumerate(headers)]

    def symbols(self, table: ElfSection) -> list[Symbol]:
        if table.index not in self._symbols:
            names = bytes(self.sections[table.link].data)
            self._symbols[table.index] = [
                Symbol(
                    name=_string(names, entry.st_name),
                    type=entry.st_info.type,
                    section=entry.st_shndx if isinstance(entry.st_shndx, int) else None,
                    value=entry.st_value,
                    size=entry.st_size,
                    is_local=entry.st_info.bind == "STB_LOCAL",
                )
                for entry in _records(self._structs.Elf_Sym, table.data)
            ]
        return self._symbols[table.index]

    def relocations(self, table: ElfSection) -> Iterator[Relocation]:
        symbols = self.symbols(self.sections[table.link])
        layout = self._structs.Elf_Rela if table.type == "SHT_RELA" else self._structs.Elf_Rel
        for entry in _records(layout, table.data):
            yield Relocation(entry.r_offset, entry.r_info_type, symbols[entry.r_info_sym], entry.get("r_addend"))

    def of_type(self, *types: str) -> list[ElfSection]:
        return [section for section in self.sections if section.type in types]

    def _section(self, index: int, header: Any, names: bytes) -> ElfSection:
        return ElfSection(
            index=index,
            name=_string(names, header.sh_name),
            type=header.sh_type,
            flags=header.sh_flags,
            address=header.sh_addr,
            size=header.sh_size,
            alignment=header.sh_addralign,
            link=header.sh_link,
            info=header.sh_info,
            data=self._contents(header),
        )

    def _contents(self, header: Any) -> memoryview:
        if header.sh_type in ("SHT_NOBITS", "SHT_NULL"):
            return self._span(0, 0)
        if isinstance(header.sh_type, int):  # some of a vendor's own types have a size but no contents
            return self._binary[header.sh_offset : header.sh_offset + header.sh_size]
        return self._span(header.sh_offset, header.sh_size)

    def _span(self, offset: int, size: int) -> memoryview:
        if offset + size > len(self._binary):
            raise ValueError(f"it refers to byte {offset + size} of {len(self._binary)}")
        return self._binary[offset : offset + size]


def _records(layout: Any, table: memoryview) -> Iterator[Any]:
    stream = io.BytesIO(table)
    return (layout.parse_stream(stream) for _ in range(len(table) // layout.sizeof()))


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(0, start, start + MAX_NAME_BYTES)].decode()


@dataclass(frozen=True)
class Field:
    """Where a relocation type puts an address: `width` bits of it from bit `drop`, at bit `position` of the place."""

    width: int
    drop: int = 0
    position: int = 0
    relative: bool = False  # to the place itself

    @property
    def nbytes(self) -> int:
        return (self.position + self.width + 7) // 8


class Image:
    """Sections at their offsets, and the places in them that hold addresses."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.offsets: dict[int, int] = {}  # by section index
        self._contents: list[tuple[int, memoryview]] = []
        self._fixups: list[tuple[int, Field, int | None]] = []

    def place(self, section: ElfSection, offset: int) -> None:
        if offset + section.size > MAX_IMAGE_BYTES:
            raise UsageError(
                f"code and globals take over {MAX_IMAGE_BYTES >> 20} MiB (section {section.name}); "
                "pass large arrays to kernels as buffers"
            )
        self.offsets[section.index] = offset
        self._contents.append((offset, section.data))
        self.nbytes = max(self.nbytes, offset + section.size)

    def append(self, section: ElfSection, alignment: int) -> None:
        if section.alignment > MAX_ALIGNMENT:
            raise UsageError(
                f"section {section.name} is aligned to {section.alignment} bytes; use {MAX_ALIGNMENT} or less"
            )
        self.place(section, round_up(self.nbytes, max(alignment, section.alignment)))

    def point(self, place: int, field: Field, target: int | None) -> None:
        """Have the field at offset `place` hold the address of offset `target`, or with None the console's."""
        if place + field.nbytes > self.nbytes:
            raise ValueError(f"a relocation at {place:#x} lies outside it")
        self._fixups.append((place, field, target))

    @property
    def uses_console(self) -> bool:
        return any(target is None for _, _, target in self._fixups)

    def bytes_of(self, symbol: Symbol, offset: int) -> range:
        if not 0 <= offset <= self.nbytes - symbol.size:
            raise ValueError(f"{symbol.name} lies outside it")
        return range(offset, offset + symbol.size)

    def relocated(self, address: int, nbytes: int, console: int) -> bytearray:
        image = bytearray(nbytes)
        for offset, data in self._contents:
            image[offset : offset + len(data)] = data
        for place, field, target in self._fixups:
            value = (console if target is None else address + target) - (address + place if field.relative else 0)
            mask = (1 << field.width) - 1
            span = slice(place, place + field.nbytes)
            kept = int.from_bytes(image[span], "little") & ~(mask << field.position)
            image[span] = (kept | (value >> field.drop & mask) << field.position).to_bytes(field.nbytes, "little")
        return image


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
