"""What a table holds, between parsing and printing. Entries compare by value, so driver branches can share them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias


class GeneratorError(Exception):
    """The headers and the allow-list do not make a table."""


@dataclass
class Array:
    element: CType
    length: int


@dataclass
class Struct:
    name: str
    size: int
    fields: dict[str, tuple[int, CType]]
    anonymous: bool = False


@dataclass
class BitField:
    high: int
    low: int
    stride: int = 0
    values: dict[str, int] = field(default_factory=dict)


@dataclass
class Register:
    name: str
    number: int = 0
    stride: int = 0
    fields: dict[str, BitField] = field(default_factory=dict)


class ByNumber:
    """Stands for a dict of all the layouts above it in its table."""


CType: TypeAlias = str | Array | Struct  # A string names an integer type of hcq.encoding.structs.
Entry: TypeAlias = int | dict[int, str] | Struct | BitField | Register | ByNumber
Table: TypeAlias = dict[str, Entry]
