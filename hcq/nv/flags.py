"""A user's options for NVRTC. One kernel serves both vendors, so nvcc's and clang's usual spellings are taken too."""

import re
from collections.abc import Sequence

from hcq.errors import CompileError

_TAKES_VALUE = re.compile(
    r"--?(arch|gpu-architecture|gencode|generate-code|std|maxrregcount|Xptxas|ptxas-options|Xcompiler)"
)
_TRANSLATED = {
    "-ffast-math": "--use_fast_math",
    "-ffp-contract=off": "--fmad=false",
    "-fgpu-flush-denormals-to-zero": "--ftz=true",
}
_ARCHITECTURE = re.compile(r"--?(arch|gpu-architecture|gencode|generate-code|offload-arch)=.*")
# NVRTC always optimises, the prelude needs C++20, and nothing is compiled for the host.
_NO_EFFECT = re.compile(
    r"-O[0-3]?|--?std=c\+\+(11|14|17|20)|--?(expt-[\w-]+|extended-lambda|Xcompiler=.*)|-ffp-contract=(on|fast)|-W.*|-g"
    r"|-munsafe-fp-atomics"
)
_NOT_A_CUBIN = re.compile(r"--?(dlto|dlink-time-opt|optix-ir|ptx)")


def for_nvrtc(options: Sequence[str]) -> list[str]:
    kept = [each for each in _joined(options) if not (_NO_EFFECT.fullmatch(each) or _ARCHITECTURE.fullmatch(each))]
    if refused := next(filter(_NOT_A_CUBIN.fullmatch, kept), None):
        raise CompileError(f"with the option {refused} the compiler makes no cubin that can run; leave it out")
    return [_TRANSLATED.get(each, each) for each in kept]


def ask_for_one_chip(options: Sequence[str], arch: str) -> bool:
    """As `-arch=sm_90a` does on sm_90. The device chooses the architecture itself."""
    return any(_ARCHITECTURE.fullmatch(each) and re.search(rf"{arch[2:]}[af]\b", each) for each in _joined(options))


def _joined(options: Sequence[str]) -> list[str]:
    words = iter(word for option in options for word in option.split())
    return [f"{word}={next(words, '')}" if _TAKES_VALUE.fullmatch(word) else word for word in words]
