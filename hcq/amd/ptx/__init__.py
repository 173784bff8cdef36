"""Inline PTX as C++, so that CUDA's libraries compile for AMD as they are.

It is done on preprocessed text: macros put many `asm` statements together, and clang refuses their constraints.
"""

import re
from typing import NamedTuple

from hcq.amd.ptx import instructions

HEADER = "hcq_ptx.h"
KEYWORD = re.compile(r"\b(?:asm|__asm|__asm__)\b")

_STRING = r'R"(?P<delimiter>\w*)\((?P<raw>[\s\S]*?)\)(?P=delimiter)"|"(?P<escaped>(?:[^"\\\n]|\\.)*)"'
_LITERAL = rf"{_STRING}|'(?:[^'\\\n]|\\.[^'\n]{{0,8}})'"
_STATEMENT = re.compile(rf"{_LITERAL}|(?P<asm>{KEYWORD.pattern}(?:\s+(?:volatile|__volatile__|inline))*\s*\()")
_PUNCTUATION = re.compile(rf"{_LITERAL}|[():,]")
_MARKER = re.compile(r'^# (\d+) "(.*)".*$', re.MULTILINE)
_OPERAND = re.compile(r'\s*"([=+&]*)(\w+)"\s*(\(.*\))\s*', re.DOTALL)
_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
# AMD's own instructions have an underscore in their first word, and a symbol's name has no semicolon.
_PTX_START = re.compile(r"\s*(?:[{}@]|\.reg\b|\.pragma\b|[a-z][a-z\d]*(?:\s*|\.[^;]*);)")
_PTX_CONSTRAINT = re.compile(r'\s*"[=+&]*[hlfdq]"')


class _Operand(NamedTuple):
    access: str  # "=" or "+" for an output
    expression: str


def translate(source: str) -> str:
    """Keeps every line in its place."""
    pieces: list[str] = []
    done = 0
    for match in _STATEMENT.finditer(source):
        if match["asm"] and match.start() >= done:
            sections, end = _sections(source, match.end())
            if (code := _translated(sections, source, match.start())) is not None:
                line_ends = re.findall(r"\n(?:# .*)?", source[match.start() : end])
                pieces += source[done : match.start()], code, *line_ends
                done = end
    return "".join(pieces) + source[done:]


def _sections(source: str, start: int) -> tuple[list[list[str]], int]:
    """What stands between the colons of a statement, split at its commas; and where the statement ends."""
    sections: list[list[str]] = [[]]
    depth = 0
    for match in _PUNCTUATION.finditer(source, start):
        if depth == 0 and match[0] in (":", ",", ")"):
            if item := _MARKER.sub("", source[start : match.start()]).strip():
                sections[-1].append(item)
            start = match.end()
            if match[0] == ")":
                return sections, start
            if match[0] == ":":
                sections.append([])
        else:
            depth += (match[0] == "(") - (match[0] == ")")
    return [[]], start


def _translated(sections: list[list[str]], source: str, position: int) -> str | None:
    """None if the statement is not PTX."""
    template, outputs, inputs, clobbers = [*sections, [], [], []][:4]
    text = _COMMENT.sub(" ", "".join(map(_content, re.finditer(_STRING, "".join(template)))))
    if not (_PTX_START.match(text) or any(map(_PTX_CONSTRAINT.match, outputs + inputs))):
        return None
    matches = [_OPERAND.fullmatch(operand) for operand in outputs + inputs]
    operands = [_Operand(match[1].strip("&"), match[3].replace("\n", " ")) for match in matches if match]
    try:
        if len(operands) < len(matches):
            raise instructions.UnknownError("with named operands")
        body = instructions.translate(text, len(operands))
    except instructions.UnknownError as error:
        # The assembler sees it only if a kernel can reach it.
        message = re.sub(r"[^\w ./:+-]", "", f"{_place(source, position)}: AMD has no counterpart of PTX {error}")
        return f'asm volatile(".error \\"{message}\\"")'
    barrier = 'asm volatile("" ::: "memory");' if '"memory"' in clobbers else ""
    return _wrapped(f"{barrier} {{ {body} }} {barrier}", operands)


def _content(literal: re.Match[str]) -> str:
    escapes = {"n": "\n", "t": " ", "r": " "}
    return literal["raw"] or re.sub(
        r"\\(.)", lambda escape: escapes.get(escape[1], escape[1]), literal["escaped"] or ""
    )


def _wrapped(body: str, operands: list[_Operand]) -> str:
    before, after = [], []
    for index, (access, expression) in enumerate(operands):
        register = instructions.register(f"%{index}")
        if access:
            before.append(f"auto &__place{index} = {expression};")
            after.append(f"{register}.give(__place{index});")
        value = {"=": "0", "+": f"__place{index}"}.get(access, expression)
        before.append(f"::__hcq::ptx::reg {register} = {value};")
    return f"do {{ {' '.join(before)} {body} {' '.join(after)} }} while (0)"


def _place(source: str, position: int) -> str:
    start = source.rfind("\n# ", 0, position) + 1
    marker = _MARKER.match(source, start)
    lines = source.count("\n", start, position) - 1
    return f"{marker[2]}:{int(marker[1]) + lines}" if marker else "the source"
