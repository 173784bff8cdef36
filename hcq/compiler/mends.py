"""Small changes to code that its authors could compile, and that NVRTC with today's CCCL would refuse."""

import re

_MENDS = (
    # NVRTC takes no execution space on a lambda, which is device code anyway.
    (re.compile(r"(\[[\w \t=&*,]*\][ \t]*)(?:__(?:host|device)__[ \t]*)+(?=[({])"), r"\1"),
    # CuTe 4.2 declares these two in a form that CCCL's declarations have since outdated.
    (re.compile(r"template <(?:size_t _Ip, )?class\.\.\. _Tp>(\s*)struct tuple_(?:size|element);"), r"\1"),
    # CCCL now has this function too. A constraint lets CuTe's own win.
    (re.compile(r"\nget\(integer_sequence<T, Ints\.\.\.>\)(?= \{)"), r"\g<0> requires true"),
)


def mended(text: str) -> str:
    """Lines stay in place."""
    for pattern, replacement in _MENDS:
        text = pattern.sub(replacement, text)
    return text
