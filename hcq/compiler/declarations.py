"""Splitting C++ into its declarations, by brackets and semicolons alone."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from typing import Literal, NamedTuple

Kind = Literal["function", "variable", "class", "type", "other"]

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_LITERAL = r"""(?:u8|[uUL])?R"(?P<fence>\w*)\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+'|\d[\w.']*"""
_DIRECTIVE = rf"""^[ \t]*\#(?:\\\n|{_COMMENT}|"(?:\\.|[^"\\\n])*"|[^\n])*"""
_TOKEN = re.compile(
    rf"{_COMMENT}|(?P<directive>{_DIRECTIVE})|(?P<code>{_LITERAL}|[\w$]+|<<<|::|->|[<=!]=|\S)", re.DOTALL | re.MULTILINE
)
_DEFINITION = re.compile(r"^[ \t]*\#[ \t]*define[ \t]+([\w$]+)(?:\([^)]*\))?((?:\\\n|[^\n])*)", re.MULTILINE)
_INCLUDED = re.compile(r"\s*\#\s*include\s*<([^>]*)>")
_CONDITION = re.compile(r"\s*\#\s*(if(?:\s+0\b)?|el|endif)")
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
_CLASS_KEYS = {"struct", "class", "union"}
_ATTRIBUTE = re.compile(r"alignas|decltype|noexcept|requires|explicit|__declspec|__\w+__")
_AFTER_PARAMETERS = {"(", "const", "noexcept", "override"}


class Token(NamedTuple):
    text: str
    start: int
    end: int


@dataclass(eq=False)
class Declaration:
    kind: Kind
    start: int
    end: int
    names: Set[str]  # mentioning one of them needs it. Empty where that cannot be told
    head: Set[str]  # the words before its body
    words: Set[str]  # all that it mentions, apart from its members
    is_instance: bool  # an explicit instantiation or specialization
    parent: "Declaration | None"
    members: list["Declaration"] = field(default_factory=list)


class Macros:
    """What each macro may stand for, under any of its definitions."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.words: dict[str, set[str]] = defaultdict(set)
        self.depths: dict[str, int] = {}  # of those that open or close a bracket
        for name, body in (each for text in texts for each in _DEFINITION.findall(text)):
            tokens = _code(body)
            self.words[name] |= _mentions(tokens)
            if (depth := sum(_DEPTH.get(each, 0) for each in tokens)) and not {"namespace", "extern"} & {*tokens}:
                self.depths[name] = depth

    def expanded(self, words: Set[str]) -> set[str]:
        found, pending = set(words), list(words & self.words.keys())
        while pending:
            new = self.words[pending.pop()] - found
            found |= new
            pending += new & self.words.keys()
        return found


class File:
    def __init__(self, text: str, macros: Macros) -> None:
        self.declarations: list[Declaration] = []  # members too
        self._text = text
        self._macros = macros
        self._depths = _DEPTH | macros.depths
        self._skipped: list[Token] = []
        includes: list[Token] = []
        self._tokens = list(self._read(includes))
        self._words = [token.text for token in self._tokens]
        self._scope(0, len(self._tokens), None)
        inner = {each for each in includes for outer in self.declarations if outer.start < each.start < outer.end}
        self.inner_includes = [each.text for each in inner]
        self.includes = [each.text for each in includes if each not in inner]

    def _read(self, includes: list[Token]) -> Iterator[Token]:
        """Skips `#if 0`, and the later branches of a condition whose first leaves a bracket open."""
        depth = 0
        conditions: list[tuple[int, bool]] = []  # of each that is open: the depth at its start, and whether to skip
        for match in _TOKEN.finditer(self._text):
            if match["code"] and any(skips for _, skips in conditions):
                self._skipped.append(Token(match[0], *match.span()))
            elif match["code"]:
                depth += self._depths.get(match[0], 0)
                yield Token(match[0], *match.span())
            elif include := _INCLUDED.match(match[0]):
                includes.append(Token(include[1], *match.span()))
            elif condition := _CONDITION.match(match[0]):
                if condition[1].startswith("if"):
                    conditions.append((depth, condition[1] != "if"))
                elif conditions:
                    start, _ = conditions.pop()
                    if condition[1] == "el":
                        conditions.append((start, depth != start))

    def _scope(self, index: int, end: int, parent: Declaration | None) -> None:
        while index < end:
            word = self._words[index]
            if word in ("}", ";", ":", "public", "private", "protected") or self._depths.get(word, 0) < 0:
                index += 1
            else:
                index = self._declaration(index, end, parent)

    def _declaration(self, first: int, end: int, parent: Declaration | None) -> int:
        """Returns the index behind it."""
        outline: list[str] = []  # its words outside brackets, with `(`, `[` or `{` for each pair of them
        index, body = first, None
        while index < end and (word := self._words[index]) != "}":
            start, index = index, self._skip(index, end, outline)
            if word == "{" and ("namespace" in outline or (outline[:1] == ["extern"] and outline[-1][0] == '"')):
                return start + 1
            if word == "{" and body is None and (_opens_function(outline) or _opens_class(outline)):
                body = range(start, index)
                if _opens_function(outline):
                    break
            if word == "(" and self._words[start + 1 : start + 2] in (["*"], ["&"]) and "(" not in outline:
                outline += [self._words[index - 2], "["]  # as in `void (*name)(int)`
            elif word == "(" and outline and _ATTRIBUTE.fullmatch(outline[-1]):
                outline[-1] = "&"
            elif word != "<" or index == start + 1:
                outline.append(word)
            if word == ";" or self._is_macro_alone(outline, index, end):
                break
        self._add(range(first, index), outline, body, parent)
        return index

    def _skip(self, index: int, end: int, outline: list[str]) -> int:
        """Over one token, or over all up to the bracket that closes it."""
        if self._words[index] == "<" and outline and outline[-1] != "operator" and _is_name(outline[-1]):
            angles, at = 0, index
            while at < end and self._words[at] not in (";", "{", "}"):
                angles += {"<": 1, ">": -1}.get(self._words[at], 0)
                at = self._skip(at, end, [])
                if not angles:
                    return at
        depth = 0
        for at in range(index, end):
            if (depth := depth + self._depths.get(self._words[at], 0)) <= 0:
                return at + 1
        return end

    def _is_macro_alone(self, outline: list[str], index: int, end: int) -> bool:
        """Like `DEFINE_KERNEL(float)` on a line of its own, which needs no semicolon."""
        if not outline or outline[0] not in self._macros.words or outline[1:] not in ([], ["("]) or index == end:
            return False
        words = self._macros.expanded({outline[0]})
        ends_line = "\n" in self._text[self._tokens[index - 1].end : self._tokens[index].start]
        return ends_line and self._words[index] not in ("{", "(") and bool({";", "{", "}"} & words)

    def _add(self, span: range, outline: list[str], body: range | None, parent: Declaration | None) -> None:
        kind, names = _classify(outline, self._words[span.start : span.stop])
        if outline and outline[0] in self._macros.words and outline[1:2] in ([], ["("], [";"]) and not body:
            kind, names = "other", set()
        is_method = kind == "function" and body and not {"virtual", "override"} & {*outline}
        if (parent and not is_method) or (kind == "function" and _is_constructor_or_destructor(outline, parent)):
            names = set()  # it belongs to the class, and may count for its layout
        start, end = self._tokens[span.start].start, self._tokens[span.stop - 1].end
        head = _mentions(self._words[span.start : body.start if body else span.stop])
        inside = range(body.start + 1, body.stop - 1) if body and kind == "class" else range(span.stop, span.stop)
        words = self._words[span.start : inside.start] + self._words[inside.stop : span.stop]
        if skipped := [token.text for token in self._skipped if start < token.start < end]:
            head |= _mentions(skipped)
        is_instance = "template" in outline and (
            words[words.index("template") + 1 :][:1] != ["<"] or words[2:3] == [">"]
        )
        declaration = Declaration(kind, start, end, names, head, _mentions(words) | head, is_instance, parent)
        self.declarations.append(declaration)
        if parent:
            parent.members.append(declaration)
        self._scope(inside.start, inside.stop, declaration)


def mentions(text: str) -> set[str]:
    return _mentions(_code(text))


def blanked(text: str, declarations: Sequence[Declaration]) -> str:
    """Keeps the line breaks, and the directives other than `#include`."""

    def blank(match: re.Match[str]) -> str:
        is_kept = match["directive"] and not re.match(r"\s*\#\s*(include|pragma)", match[0])
        return match[0] if is_kept else "\n" * match[0].count("\n")

    pieces, done = [], 0
    for each in sorted(declarations, key=lambda each: each.start):
        if each.start >= done:
            pieces += [text[done : each.start], _TOKEN.sub(blank, text[each.start : each.end])]
            done = each.end
    return "".join(pieces) + text[done:]


def _code(text: str) -> list[str]:
    return [match[0] for match in _TOKEN.finditer(text) if match["code"]]


def _mentions(words: Sequence[str]) -> set[str]:
    """The words; also `name(` for what may be called, and `scope::name`."""
    calls = {f"{word}(" for word, following in pairwise(words) if following in ("(", "<")}
    scoped = {"".join(words[index - 1 : index + 2]) for index, word in enumerate(words) if word == "::"}
    return {*words, *calls, *scoped}


def _is_name(word: str) -> bool:
    return word.replace("$", "_").isidentifier()


def _is_function(outline: list[str]) -> bool:
    if "operator" in outline or "(" not in outline:
        return "operator" in outline
    before = dropwhile(lambda word: word in ("template", "["), outline[: outline.index("(")])  # as in `[[nodiscard]]`
    return {"=", "[", "{"}.isdisjoint(before)


def _opens_class(outline: list[str]) -> bool:
    return bool(_CLASS_KEYS & {*outline}) and not {"=", "enum"} & {*outline} and outline[-1] not in _AFTER_PARAMETERS


def _opens_function(outline: list[str]) -> bool:
    if not _is_function(outline) or _opens_class(outline):
        return False
    return not (":" in outline and _is_name(outline[-1]))  # as in `Point() : x{0} {}`


def _is_constructor_or_destructor(outline: list[str], parent: Declaration | None) -> bool:
    if "~" in outline:
        return True
    before = outline[: outline.index("(")] if "(" in outline else []
    if parent:
        return bool({*before[-1:]} & parent.head)
    return len(before) > 2 and before[-1] == before[-3]


def _classify(outline: list[str], words: list[str]) -> tuple[Kind, set[str]]:
    ends = ("(", "[", "{", "=", ",", ";", ":")
    names = {word for word, following in pairwise([*outline, ";"]) if following in ends and _is_name(word)}
    if "static_assert" in outline or outline[:2] == ["using", "namespace"] or not names:
        return ("function" if "operator" in outline else "other"), set()
    if "enum" in outline and "{" in outline:
        return "type", set(filter(_is_name, words)) - {"enum", "typedef", "class", "int", "unsigned"}
    if "{" in outline and _opens_class(outline[: outline.index("{")]):
        before = outline[: outline.index(":")] if ":" in outline else outline
        own = {word for word in before if _is_name(word)} - _CLASS_KEYS - {"template", "typedef", "final"}
        return "class", own | {word for word in outline[outline.index("{") :] if _is_name(word)}
    is_forward = len(outline) > 2 and outline[-3] in _CLASS_KEYS
    if is_forward or {"typedef", "using", "namespace", "concept"} & {*outline}:
        return "type", names
    if "operator" in outline:
        return "function", set()
    if _is_function(outline):
        return "function", {f"{outline[outline.index('(') - 1]}("}
    return ("variable", names) if len(outline) > 2 and outline[1] not in ends else ("other", set())
