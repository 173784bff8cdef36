"""Where a source declares a name. A template that is not instantiated has no symbol that would tell."""

import re

_NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|^[ \t]*\#(?:\\\n|[^\n])*""", re.DOTALL | re.MULTILINE
)
_TOKEN = re.compile(r"\bnamespace\b([\w$:\s]*)\{|\bextern\s*\{|[{}]|(?:::\s*)?[\w$]+")


def full_names(source: str, name: str) -> list[str]:
    """`a::b::sum` for `sum` or `b::sum`, if that namespace mentions it. Only the compiler can confirm one."""
    name = "".join(name.split())
    bare = name.rpartition("::")[2]
    scopes: list[list[str] | None] = []  # for each open brace its namespaces, or None if it opens a body
    found: dict[str, None] = {}
    for token in _TOKEN.finditer(_NOT_CODE.sub(" ", source)):
        if token[0] == "{":
            scopes.append(None)
        elif token[0].endswith("{"):
            scopes.append([part for part in re.findall(r"[\w$]+", token[1] or "") if part != "inline"])
        elif token[0] == "}":
            del scopes[-1:]
        elif token[0] == bare and None not in scopes:
            found["::".join([*(part for scope in scopes for part in scope or ()), bare])] = None
    return [each for each in found if each.endswith(f"::{name}")]
