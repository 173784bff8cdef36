"""Reads 32-bit words from a dump: raw, pasted from source or a log, or printed by xxd, hexdump, od or gdb."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NoReturn

from hcq.api.decode import check_words
from hcq.errors import UsageError

FORMATS = ("binary", "bytes", "numbers")
MAX_FILE_BYTES = 8 << 20
MAX_BYTES = 2 << 20  # the largest of hcq's rings
MAX_LINES = 200_000
LIMITS = f"{MAX_BYTES >> 20} MiB of packets, in a file of {MAX_FILE_BYTES >> 20} MiB and {MAX_LINES:,} lines"

_CONTROL_CHARACTERS = bytes(set(range(0x20)) - set(b"\t\n\v\f\r\x1a"))
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,32}[mK]")
# An offset, with gdb's name for it, and the punctuation that sets it off.
_MARGIN = re.compile(
    r"\+?(?:0x)?([0-9a-f]{1,16})h?(?:\s{0,8}<.{0,999}>)?\s{0,8}[:|]|\[ {0,9}(?:0x)?([0-9a-f]{1,16})\]:?(?=\s+\w)", re.I
)
_XXD = re.compile(r"[0-9a-f]{7,16}: ((?:[0-9a-f]{2,32} ){0,255}?[0-9a-f]{2,32})  +(.{1,256})", re.I)
_TEXT_COLUMN = re.compile(r"(?<=[0-9a-fA-F] ) {0,99}(?:\|.{1,64}\||>.{1,64}<)$")
_COMMENT = re.compile(r"#|//|/\*")
_DECLARATION = re.compile(r"[^=]*=\s*[{\[(]")
_SEPARATORS = re.compile(r"""[\s,;{}\[\]()"'\x1a]+""")
_EMPTY_CELL = re.compile(r"\w[ \"']{0,9}([,;])[ \"']{0,9}\1[ \"',;]{0,99}\w")
_NUMBER = re.compile(r"(0x|\\x)?([0-9a-f]+)(u?l{0,2}|h)", re.I)
_LOOKS_LIKE_DATA = re.compile(r"\b(?:0x[0-9a-f]|[0-9a-f]{8}\b|[0-9a-f]{2,4} [0-9a-f]{2,4} [0-9a-f]{2,4}\b)", re.I)


@dataclass
class Line:
    number: int
    offset: str | None = None
    values: list[str] = field(default_factory=list)  # hex digits
    prefixed: bool = False  # every value that needs it is marked as hex
    text: str | None = None  # xxd's column of characters
    after_repeats: bool = False  # a `*` stands for copies of the line before, up to this one's offset
    data: bytes = b""

    def refuse(self, cause: str) -> NoReturn:
        raise UsageError(f"line {self.number} {cause}")


def read(content: bytes, form: str | None = None) -> tuple[list[int], list[int]]:
    """The words, and the numbers of the lines above them that were taken for a title."""
    _check_size(len(content), MAX_FILE_BYTES)
    titles: list[int] = []
    text = _COLOUR.sub(b"", content)
    if form == "binary" or (form is None and _is_binary(text)):
        data = content
    else:
        lines = _split(text.decode("utf-8-sig", errors="replace"), titles)
        _find_bare_margin(lines)
        _convert(lines, form)
        data = _join(lines)
    _check_size(len(data), MAX_BYTES)
    if not data:
        raise UsageError("the dump holds no words")
    return check_words(data), titles


def _is_binary(content: bytes) -> bool:
    """Packets are full of zeros, and never nearly all printable."""
    printable = content.translate(None, _CONTROL_CHARACTERS).lstrip(b"\xff\xfe")
    if len(printable) == len(content):
        return False
    if printable.isascii() and len(printable) >= max(len(content) // 2 - 1, 8):
        raise UsageError(
            "the dump looks like UTF-16, or like text with control characters; "
            "save it as plain UTF-8, or give --format binary"
        )
    return True


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise UsageError(f"the dump is over the limit of {LIMITS}; decode it in parts")


def _split(text: str, titles: list[int]) -> list[Line]:
    lines: list[Line] = []
    in_comment = repeats = False
    count = 0
    rows = re.split(r"\r\n?|\n", text.rstrip(), maxsplit=MAX_LINES)
    _check_size(len(rows), MAX_LINES)
    for number, raw in enumerate(rows, 1):
        line, rest = Line(number, after_repeats=repeats), raw.strip()
        if not rest or rest.startswith(("(gdb)", "$ ", "```")):
            continue
        if rest == "*" and lines and not in_comment:
            repeats = True
            continue
        # A column of characters may hold anything, so it goes before comments are looked for.
        if (xxd := _XXD.fullmatch(rest)) and _is_text_column(xxd[1], xxd[2]):
            line.text, rest = xxd[2], rest[: xxd.end(1)]
        rest, in_comment = _without_comments(_TEXT_COLUMN.sub("", rest), in_comment)
        if margin := _MARGIN.match(rest):
            line.offset, rest = margin[1] or margin[2], rest[margin.end() :]
        elif declaration := _DECLARATION.match(rest):
            rest = rest[declaration.end() :]
        tokens = [token for token in _SEPARATORS.split(rest.replace("\\x", " \\x")) if token]
        _check_size(count := count + len(tokens), MAX_BYTES + MAX_LINES)
        numbers = [match for token in tokens if (match := _NUMBER.fullmatch(token))]
        if len(numbers) < len(tokens):
            if not lines and not _LOOKS_LIKE_DATA.search(rest):
                titles.append(number)
                continue
            wrong = next(token for token in tokens if not _NUMBER.fullmatch(token))
            line.refuse(f"holds {wrong[:40]!r}, which is not hex; correct it, or put # before a comment")
        if _EMPTY_CELL.search(rest):
            line.refuse("has an empty place between two values; fill it in or take it out")
        line.values = [match[2] for match in numbers]
        line.prefixed = all(match[1] or match[3].lower() == "h" or len(match[2]) == 1 for match in numbers)
        if line.values or (line.offset and repeats):
            lines.append(line)
            repeats = False
    if repeats:
        lines[-1].refuse("is followed by a `*` with no offset after it; copy the dump to its end")
    return lines


def _is_text_column(digits: str, text: str) -> bool:
    """As opposed to more values, or a comment: it has a character for each byte, less any spaces at its ends."""
    digits = digits.replace(" ", "")
    if len(digits) % 2:
        return False
    shown = _characters(bytes.fromhex(digits))
    return sorted(shown.replace(" ", "")) == sorted(text.replace(" ", ""))


def _characters(data: bytes) -> str:
    return "".join(chr(byte) if 0x20 <= byte < 0x7F else "." for byte in data)


def _without_comments(text: str, in_comment: bool) -> tuple[str, bool]:
    kept, position = [], 0
    while True:
        if in_comment and (position := text.find("*/", position) + 2) == 1:
            break
        comment = _COMMENT.search(text, position)
        kept.append(text[position : comment.start() if comment else None])
        in_comment = comment is not None and comment[0] == "/*"
        if comment is None or not in_comment:
            break
        position = comment.end()
    return " ".join(kept).strip(), in_comment


def _find_bare_margin(lines: list[Line]) -> None:
    """hexdump and od set their offsets off with nothing but space. Only their width or their steps give them away."""
    if not lines or any(line.offset for line in lines) or len(lines[0].values) < 2:
        return
    first, second, *_ = lines[0].values
    rest = {len(value) for line in lines for value in line.values[1:]}
    is_margin = any(line.after_repeats for line in lines) or (
        not lines[0].prefixed
        and len(first) > 2
        and len(first) != len(second)
        and rest in ({2}, {4}, {8}, {16})
        and len({len(line.values[0]) for line in lines}) == 1
    )
    is_margin |= len(lines) > 1 and rest == {8} and all(len(line.values[0]) < 8 for line in lines)
    if not is_margin and len(lines) > 1 and len(first) > 2:
        count, start = len(lines[0].values) - 1, int(first, 16)
        steps = [int(below.values[0], 16) - int(above.values[0], 16) for above, below in itertools.pairwise(lines)]
        is_margin = (start % 4 == 0 and 2 * steps.count(4 * count) >= len(steps)) or (
            count > 1 and start % count == 0 and 2 * steps.count(count) >= len(steps)
        )
    if is_margin:
        for line in lines:
            line.offset = line.values.pop(0)


def _convert(lines: list[Line], form: str | None) -> None:
    """Give each line its bytes."""
    filled = [line for line in lines if line.values]
    if not filled:
        return
    widths = Counter(len(value) for line in filled for value in line.values)
    width, prefixed = max(widths), all(line.prefixed for line in filled)
    if form == "bytes" or (form is None and _in_memory_order(filled, width, prefixed)):
        for line in filled:
            if odd := next((value for value in line.values if len(value) % 2), None):
                line.refuse(f"holds {odd[:40]!r}, an odd number of digits; correct it")
            line.data = bytes.fromhex("".join(line.values))
        return

    digits = width if len(widths) == 1 and width in (2, 4, 16) else 8
    for line in filled:
        for value in line.values:
            if len(value) > digits:
                line.refuse(f"holds {value[:40]!r}, which has more than 8 digits; write 32-bit words, in hex")
            if len(value) not in (1, digits) and not line.prefixed and form is None:
                line.refuse(
                    f"holds {value!r}, which may be decimal or cut short; "
                    "write it with 0x or all 8 digits, or give --format numbers if it is hex"
                )
        line.data = b"".join(int(value, 16).to_bytes(digits // 2, "little") for value in line.values)


def _in_memory_order(lines: list[Line], width: int, prefixed: bool) -> bool:
    """Whether digits spell bytes one after another, as xxd's do, rather than little-endian numbers."""
    first = lines[0]
    if prefixed or width % 2 or width == 2:
        return False
    if shown := [line for line in lines if line.text is not None]:
        if width == 4:
            return True  # xxd's own grouping
        as_bytes = all(_shows(line, 1) for line in shown)
        if as_bytes != all(_shows(line, -1) for line in shown):
            return as_bytes
    elif width > 16:
        return True
    elif width == 4 and first.offset and len(first.offset) in (6, 7):
        return False  # hexdump's and od's own grouping
    elif width not in (4, 16) or any(len(value) != width for value in first.values):
        return False
    values = [value for line in lines for value in line.values]
    if unlike := next((value for value in values if len(value) % 2 or _ordered(value, 1) != _ordered(value, -1)), None):
        raise UsageError(
            f"a group such as {unlike[:40]!r} may be bytes in memory order or one number; "
            "give --format bytes or --format numbers"
        )
    return True


def _shows(line: Line, direction: int) -> bool:
    if any(len(value) % 2 for value in line.values):
        return False
    return _characters(b"".join(_ordered(value, direction) for value in line.values)).strip() == line.text


def _ordered(digits: str, direction: int) -> bytes:
    return bytes.fromhex(digits)[::direction]


def _join(lines: list[Line]) -> bytes:
    """Offsets must account for every line, in one radix and as bytes or as words."""
    if not any(line.offset for line in lines):
        if starred := next((line for line in lines if line.after_repeats), None):
            starred.refuse("follows a `*` but has no offset; dump again with -v")
        return b"".join(line.data for line in lines)
    if bare := next((line for line in lines if line.offset is None), None):
        bare.refuse("has no offset, unlike other lines; give it one, or remove theirs")
    scales = [(16, 1), (16, 4), (10, 1), (10, 4), (8, 1)]
    if any(line.after_repeats for line in lines):  # only hexdump, od and xxd write these, and only od counts otherwise
        scales = [(16, 1), (10, 1), (8, 1)] if len(lines[0].offset or "") == 7 else [(16, 1)]
    outcomes = [_follow(lines, radix, unit) for radix, unit in scales]
    results = {outcome for outcome in outcomes if isinstance(outcome, bytes)}
    if len(results) > 1:
        raise UsageError(
            "the offsets may be octal, decimal or hex, so `*` may stand for more or fewer lines; dump again with -v"
        )
    if not results:
        line = max((outcome for outcome in outcomes if isinstance(outcome, Line)), key=lambda line: line.number)
        line.refuse(f"has the offset {line.offset}, which does not follow from the line before; is a line missing?")
    return results.pop()


def _follow(lines: list[Line], radix: int, unit: int) -> bytes | Line:
    """The bytes, or the first line whose offset does not fit."""
    data, previous, start = bytearray(), b"", None
    for line in lines:
        try:
            offset = unit * int(line.offset or "", radix)
        except ValueError:
            return line
        start = offset if start is None else start
        gap = offset - start - len(data)
        if gap and not (line.after_repeats and gap > 0 and previous and gap % len(previous) == 0):
            return line
        _check_size(len(data) + gap, MAX_BYTES)
        data += previous * (gap // len(previous) if gap else 0) + line.data
        previous = line.data
    return bytes(data)
