"""Hiding a user's short macros from the library's headers, whose own `T` and `N` they would replace."""

import re
from collections import defaultdict
from collections.abc import Iterable

_FOLDER = "hcq.shielded"
_SHORT_MACRO = re.compile(r"\#[ \t]*define[ \t]+([A-Za-z][A-Z\d]?)\b(?:\\\n|.)*")
_LIBRARY_INCLUDE = re.compile(
    r"""^([ \t]*\#[ \t]*include[ \t]*)["<](
        cuda_(?:[bf][fp]\d+|pipeline\w*)\.h|mma\.h|cuComplex\.h|cooperative_groups[\w/]*\.h|hip/hip_\w+\.h
        |cuda/[\w/]+|cub/(?!device)[\w/]+\.cuh
        |algorithm|array|bit|concepts|functional|limits|numbers|tuple|type_traits|utility
    )[">]""",
    re.MULTILINE | re.VERBOSE,
)


def shielded(text: str, headers: dict[str, str], given: Iterable[str]) -> tuple[str, dict[str, str]]:
    """Each such header is included through one that sets the macros aside. `given` are the lines of `defines`."""
    macros = _definitions([text, *headers.values()], given)
    # NVRTC ignores `#pragma push_macro`.
    hide = "".join(f"#ifdef {name}\n#undef {name}\n#define __HCQ_HID_{name}\n#endif\n" for name in macros)
    restore = "".join(
        f"#ifdef __HCQ_HID_{name}\n#undef __HCQ_HID_{name}\n{line}\n#endif\n" for name, line in macros.items()
    )
    shields = {}

    def redirect(include: re.Match[str]) -> str:
        name = f"{_FOLDER}/{include[2]}"
        shields[name] = f"{hide}#include <{include[2]}>\n{restore}"
        return f"{include[1]}<{name}>"

    if macros:
        text = _LIBRARY_INCLUDE.sub(redirect, text)
        headers = {name: _LIBRARY_INCLUDE.sub(redirect, each) for name, each in headers.items()}
    return text, headers | shields


def _definitions(texts: list[str], given: Iterable[str]) -> dict[str, str]:
    """Of the macros that can have only one. A default under `#ifndef` gives way to `defines`."""
    settled = {match[1] for match in map(_SHORT_MACRO.match, given) if match}
    settled = {name for name in settled if not any(re.search(rf"undef\s+{name}\b", text) for text in texts)}
    lines = defaultdict(set)
    for text in texts:
        for match in _SHORT_MACRO.finditer(text):
            name, before = match[1], text[max(match.start() - 40, 0) : match.start()]
            if name not in settled or not re.search(rf"\n[ \t]*\#[ \t]*ifndef[ \t]+{name}\s+$", before):
                lines[name].add(match[0])
    return {
        name: line for name, (line, *others) in lines.items() if not others and line.count("/*") == line.count("*/")
    }
