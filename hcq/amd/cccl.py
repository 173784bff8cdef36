"""NVIDIA's CCCL (CUB, `cuda::std`, `cuda::barrier`...) under clang. `hcq_cccl.h` and `ptx` do most of the work."""

import re
from collections.abc import Iterable

HEADER = "hcq_cccl.h"

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]((?:cub|cuda|thrust|nv)/[^">\n]*)', re.MULTILINE)
_NULL_OFFSET = re.compile(r"static_assert\(!\(&\(\(\((\S+)\*\) 0\)->(\w+)\)\)")
_IDLE_DESTRUCTOR = re.compile(r"(~barrier\(\)\s*\{)((?:\s|\{\}|\n# .*)*)")


def included(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in _INCLUDE.findall(text)}


def adapt(preprocessed: str) -> str:
    """`cuda::barrier` has two things that only NVIDIA's compiler takes.

    It asserts an offset through a null pointer; and its destructor holds empty blocks, for which clang would keep it
    out of shared memory.
    """
    text = _NULL_OFFSET.sub(r"static_assert(!__builtin_offsetof(\1, \2)", preprocessed)
    return _IDLE_DESTRUCTOR.sub(lambda match: match[1] + match[2].replace("{}", ""), text)
