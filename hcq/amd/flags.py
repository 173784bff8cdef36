"""A user's options in the words of clang's front end. One `Kernel` serves both vendors, so nvcc's count too."""

import re
from collections.abc import Iterator, Sequence

from hcq.errors import CompileError

# By pattern, with one leading dash left out. An option without words has no bearing on AMD's code, or only permits
# less accuracy, which hcq's math library could not bear.
_MEANINGS: dict[str, tuple[str, ...]] = {
    r"-?use[_-]fast[_-]math|-?ftz=true|fgpu-flush-denormals-to-zero": ("-fdenormal-fp-math-f32=preserve-sign",),
    r"-?fmad=false|ffp-contract=off": ("-ffp-contract=off", "-D__HCQ_UNFUSED"),
    r"-?ftz=false|-?fmad=true|ffp-contract=(on|fast)|-?prec-(div|sqrt)=(true|false)|f(no-)?fast-math": (),
    r"-?std=c\+\+(11|14|17|20)": (),  # hcq's headers need C++20
    r"O[0-3]|-?dopt=on|g|G|lineinfo|-generate-line-info|w|W[\w=+-]+|-?diag-(suppress|warn)=.+|-disable-warnings": (),
    r"-?expt-[\w-]+|-?extended-lambda|-?restrict|-?extra-device-vectorization|-?device-int128": (),
    r"default-device|-device-as-default-execution-space|-?maxrregcount=\d+|(Xptxas|-ptxas-options)=.+": (),
    r"(-?arch|-gpu-architecture|-offload-arch|-?gencode|-generate-code|Xcompiler|-compiler-options)=.+": (),
    r"m(no-)?unsafe-fp-atomics|mno-wavefrontsize64": (),
}
_WITH_VALUE = re.compile(
    r"--?(std|ftz|fmad|prec-div|prec-sqrt|arch|gpu-architecture|maxrregcount|diag-suppress|Xptxas|ptxas-options"
    r"|offload-arch|gencode|generate-code|Xcompiler|compiler-options)"
)


def translate(options: Sequence[str]) -> list[str]:
    return [word for option in _joined(options) for word in _meaning(option)]


def _joined(options: Sequence[str]) -> Iterator[str]:
    words = iter(options)
    for word in words:
        yield f"{word}={next(words, '')}" if _WITH_VALUE.fullmatch(word) else word


def _meaning(option: str) -> tuple[str, ...]:
    for pattern, words in _MEANINGS.items():
        if re.fullmatch(f"-(?:{pattern})", option):
            return words
    raise CompileError(f"hcq does not know what the option {option!r} means for AMD; leave it out there")
