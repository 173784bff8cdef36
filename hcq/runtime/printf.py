"""C's formats, applied to the arguments that a kernel has sent. No format is trusted."""

import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

WORD_BYTES = 8
MAX_FIELD = 4096  # of a width, and of a number's precision

# As `put_message` in hcq_console.h finds a conversion, well formed or not.
_CONVERSION = re.compile(rb"%([-+ #0-9.*hlLjzt]*)(.?)", re.DOTALL)
_MODIFIERS = re.compile(rb"([-+ #0]*+)(\*|\d*+)(?:\.(\*|\d*+))?(hh?|ll?|[Ljzt]|)")
_INTEGER_BYTES = {b"hh": 1, b"h": 2, b"": 4, b"L": 4}  # the others have 8
_SIGNED, _UNSIGNED, _REAL = b"di", b"ouxX", b"aAeEfFgG"
_WITH_ARGUMENT = _SIGNED + _UNSIGNED + _REAL + b"cspn"


class Arguments:
    """Words for numbers, and strings that end with a zero and are padded to words. Those past the end are empty."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._next = 0

    def word(self) -> bytes:
        self._next += WORD_BYTES
        return self._data[self._next - WORD_BYTES : self._next].ljust(WORD_BYTES, b"\0")

    def text(self) -> bytes:
        end = self._data.find(0, self._next)
        text = self._data[self._next : end if end >= 0 else None]
        self._next += len(text) // WORD_BYTES * WORD_BYTES + WORD_BYTES
        return text


def render(template: bytes, arguments: Arguments) -> Iterator[bytes]:
    """The pieces of the output. A conversion that C does not define, and `%n`, are copied as they stand."""
    position = 0
    for match in _CONVERSION.finditer(template):
        yield template[position : match.start()]
        position, (modifiers, kind) = match.end(), match.groups()
        stars = [_integer(arguments.word(), 4, signed=True) for _ in range(modifiers.count(b"*"))]
        if not kind or kind not in _WITH_ARGUMENT:
            yield b"%" if match[0] == b"%%" else match[0]
            continue
        value = arguments.text() if kind == b"s" else arguments.word()
        parts = _MODIFIERS.fullmatch(modifiers)
        yield _convert(parts, kind, stars, value) if parts and kind != b"n" else match[0]
    yield template[position:]


def _convert(modifiers: re.Match[bytes], kind: bytes, stars: list[int], value: bytes) -> bytes:
    flags, width_text, precision_text, length = modifiers.groups()
    width = stars[0] if width_text == b"*" else _decimal(width_text)
    precision = -1 if precision_text is None else stars[-1] if precision_text == b"*" else _decimal(precision_text)
    flags, width = bytes(set(flags)) + (b"-" if width < 0 else b""), min(abs(width), MAX_FIELD)
    if kind in b"cs":
        text = value[:1] if kind == b"c" else value[:precision] if precision >= 0 else value
        return text.ljust(width) if b"-" in flags else text.rjust(width)

    ffi, libc = _libc()
    if kind in _REAL:
        number = ffi.cast("double", struct.unpack("<d", value)[0])
    elif kind == b"p":
        number = ffi.cast("void *", _integer(value, WORD_BYTES, signed=False))
    else:
        number = ffi.cast("long long", _integer(value, _INTEGER_BYTES.get(length, WORD_BYTES), signed=kind in _SIGNED))
        kind = b"ll" + kind
    room = ffi.new("char[]", MAX_FIELD + 512)  # a double has up to 309 digits before its point
    sizes = ffi.cast("int", width), ffi.cast("int", min(precision, MAX_FIELD))
    libc.snprintf(room, len(room), b"%" + flags + b"*.*" + kind, *sizes, number)
    return bytes(ffi.string(room))


def _integer(word: bytes, nbytes: int, *, signed: bool) -> int:
    return int.from_bytes(word[:nbytes], "little", signed=signed)


def _decimal(digits: bytes) -> int:
    return int(digits.lstrip(b"0")[:10] or 0)


@cache
def _libc() -> tuple[Any, Any]:
    import cffi

    ffi = cffi.FFI()
    ffi.cdef("int snprintf(char *room, size_t nbytes, const char *format, ...);")
    return ffi, ffi.dlopen(None)
