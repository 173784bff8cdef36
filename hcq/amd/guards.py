"""Finding the kernels that do nothing because their code stands under a condition on `__CUDA_ARCH__`.

Macros and helpers can put any distance between the two, so the evidence is the compiled kernel: it has no effect, and
has one when the macro is defined.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from hcq.compiler import mangling
from hcq.compiler.toolchain import RejectedError

MACRO = "__CUDA_ARCH__"
SUFFIX = ".emptied"  # of the symbol by which the loader knows such a kernel
MAX_TRIALS = 6

_KERNEL = re.compile(r'^define [^@\n]*amdgpu_kernel [^@\n]*@"?([\w$.]+)[^\n]*\n(.*?)^}', re.MULTILINE | re.DOTALL)
_OWN_MEMORY = r"(?![^\n]*ptr addrspace\([35]\) )"  # shared memory and the stack
_EFFECT = re.compile(
    rf"^ +(?:%\S+ = )?(?:(?:store|atomicrmw|cmpxchg) {_OWN_MEMORY}|(?:\w+ )?call (?:[^@\n]*$|[^@\n]*@(?!llvm\.)"
    r"|[^@\n]*@llvm\.(?:mem\w+\.(?:inline\.)?p[01]\b|[\w.]*(?:store|atomic|trap|sendmsg))))",
    re.MULTILINE,
)


def may_be_in(texts: Iterable[str]) -> bool:
    return any(MACRO in text or "NV_PROVIDES_SM" in text for text in texts)  # the latter is CCCL's way to test it


def mark(module: str, texts: Sequence[str], optimised_for: Callable[[int], str]) -> str:
    """`module` is LLVM's optimised text. `optimised_for` makes it again, with a value for the macro."""
    suspects = {kernel for kernel in _idle(module) if not _is_written_empty(kernel, texts)}
    emptied: set[str] = set()
    for value in _values(texts):
        if emptied == suspects:
            break
        try:
            emptied |= suspects - _idle(optimised_for(value))
        except RejectedError:  # what the guards hold is for NVIDIA alone
            emptied = suspects
    names = "".join(f'module asm ".globl {kernel}{SUFFIX}; .set {kernel}{SUFFIX}, 0"\n' for kernel in sorted(emptied))
    return module + names


def _idle(module: str) -> set[str]:
    return {name for name, body in _KERNEL.findall(module) if not _EFFECT.search(body)}


def _is_written_empty(kernel: str, texts: Iterable[str]) -> bool:
    name = mangling.source_name(kernel).partition("<")[0].rpartition("::")[2]
    definition = re.compile(rf"\b{re.escape(name)}\s*\([^;{{}}#]*\)\s*{{(\s*}})?")
    return set(map(bool, (ending for text in texts for ending in definition.findall(text)))) == {True}


def _values(texts: Iterable[str]) -> list[int]:
    """Enough to meet each comparison in the source, the usual one first."""
    lines = (line for text in texts for line in text.splitlines() if MACRO in line)
    compared = {int(number) for line in lines for number in re.findall(r"\b\d{2,3}0\b", line)}
    return [max(compared | {1210}) + 10, *sorted(compared, reverse=True)][:MAX_TRIALS]
