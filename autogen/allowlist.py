"""Reads the allow-lists, which say what goes into each table.

    [table] Its docstring.      starts a table
    include HEADER...           the headers to parse
    GLOB...                     integer macros, enumerators and structs; a struct brings those inside it
    !GLOB...                    names to leave out of everything
    names DICT GLOB...          a dict from value to name
    shift MACRO:WIDTH...        bit fields, from macros such as ((x) << 8), which do not give their width
    layout PREFIX...            the `high:low` macros under a prefix, with their named values
    methods GLOB...             NVIDIA class methods
    registers GLOB...           AMD compute registers
    packets GLOB...             SDMA packets
    opcodes GLOB...             PM4 opcodes, as the dict OPCODE_NAMES

`#` starts a comment. A pattern that matches nothing is an error.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import filter as matching

from autogen.model import GeneratorError

KEYWORDS = {"include", "shift", "layout", "methods", "registers", "packets", "opcodes"}


@dataclass
class Section:
    name: str
    summary: str
    patterns: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    dicts: dict[str, list[str]] = field(default_factory=dict)
    arguments: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    matched: set[str] = field(default_factory=set)

    def select(self, patterns: Iterable[str], names: Iterable[str]) -> list[str]:
        """Those of `names` that match a pattern and are not excluded, in their own order."""
        candidates = list(names)
        chosen: set[str] = set()
        for pattern in patterns:
            if matches := matching(candidates, pattern):
                self.matched.add(pattern)
                chosen.update(matches)
        for pattern in self.excluded:
            chosen.difference_update(matching(chosen, pattern))
        return [name for name in candidates if name in chosen]

    def check_all_matched(self) -> None:
        """Call this after the last set of headers: a name need not exist in every driver branch."""
        groups = [self.patterns, *self.dicts.values()]
        groups += [words for keyword, words in self.arguments.items() if keyword != "include"]
        if unmatched := [pattern for group in groups for pattern in group if pattern not in self.matched]:
            raise GeneratorError(f"[{self.name}]: nothing in the headers matches {', '.join(unmatched)}")


def parse(text: str) -> dict[str, Section]:
    sections: list[Section] = []
    for line in text.splitlines():
        match line.partition("#")[0].split():
            case []:
                pass
            case [title, *summary] if title.startswith("["):
                sections.append(Section(title.strip("[]"), " ".join(summary)))
            case _ if not sections:
                raise GeneratorError(f"{line!r} comes before the first [table] of the allow-list")
            case ["names", name, *patterns]:
                sections[-1].dicts.setdefault(name, []).extend(patterns)
            case [keyword, *words] if keyword in KEYWORDS:
                sections[-1].arguments[keyword] += words
            case words:
                sections[-1].excluded += [word[1:] for word in words if word.startswith("!")]
                sections[-1].patterns += [word for word in words if not word.startswith("!")]
    return {section.name: section for section in sections}
