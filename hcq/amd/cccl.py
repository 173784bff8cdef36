"""NVIDIA's CCCL (CUB, `cuda::std`, `cuda::barrier`...) under clang. `hcq_cccl.h` and `ptx` do most of the work."""

import re
from collections.abc import Iterable
from pathlib import Path

from hcq.compiler import toolchain
from hcq.compiler.mends import mended

HEADER = "hcq_cccl.h"

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]((?:cub|cuda|thrust|nv)/[^">\n]*)', re.MULTILINE)
_STANDARD_INCLUDE = re.compile(r"include[ \t]*<([a-z_]+)>")
_LACKS_STD = re.compile(r"error: .*(?:namespace 'std'|'[a-z_]+' file not found)")
_NULL_OFFSET = re.compile(r"static_assert\(!\(&\(\(\((\S+)\*\) 0\)->(\w+)\)\)")
_IDLE_DESTRUCTOR = re.compile(r"(~barrier\(\)\s*\{)((?:\s|\{\}|\n# .*)*)")


def included(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in _INCLUDE.findall(text)}


def standard_headers(texts: Iterable[str], folder: Path, complaint: str) -> dict[str, str]:
    """What makes CCCL the source's `std`, if the complaint is that hcq's own lacks something."""
    if not _LACKS_STD.search(complaint):
        return {}
    names = {name for text in texts for name in _STANDARD_INCLUDE.findall(text)}
    return {
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in names
        if toolchain.STANDARD_HEADERS.get(name) != "" and (folder / "cuda" / "std" / name).is_file()
    }


def adapt(preprocessed: str) -> str:
    """Besides what NVRTC needs mended, `cuda::barrier` has two things that only NVIDIA's compiler takes.

    It asserts an offset through a null pointer; and its destructor holds empty blocks, for which clang would keep it
    out of shared memory.
    """
    text = _NULL_OFFSET.sub(r"static_assert(!__builtin_offsetof(\1, \2)", mended(preprocessed))
    return _IDLE_DESTRUCTOR.sub(lambda match: match[1] + match[2].replace("{}", ""), text)
