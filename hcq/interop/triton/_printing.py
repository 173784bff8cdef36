"""`device_print` and `device_assert` on AMD, where Triton would link ROCm's host calls. On NVIDIA they need nothing."""

import re
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import triton

from hcq.amd.compiler import llvm_text

_SOURCE = "#include <hcq_triton_printf.h>\n"
# Triton has its own version of LLVM, so all that it can do without is taken out of clang's text.
_DISPENSABLE = re.compile(r"^(!|target |@llvm\.|@__hip_cuid).*|,? ![\w.]+ !\d+", re.MULTILINE)
_ATTRIBUTES = re.compile(r"^(attributes #\d+ = ).*", re.MULTILINE)


def compile_with_console(source: Any, target: Any, options: Mapping[str, Any]) -> Any:
    """`triton.compile`. Only a kernel that prints or asserts is compiled again, and needs clang."""
    compiled = triton.compile(source, target=target, options=options)
    if target.backend != "hip" or "hidden_hostcall_buffer" not in compiled.asm["amdgcn"]:
        return compiled
    with tempfile.TemporaryDirectory(prefix="hcq-") as folder:
        (path := Path(folder, "printf.ll")).write_text(_library(target.arch), encoding="utf-8")
        # Triton links a library if its name is part of an undefined function's, and ROCm's own after the others.
        libraries = {"printf": str(path), **dict(options.get("extern_libs") or {})}
        return triton.compile(source, target=target, options={**options, "extern_libs": libraries})


@cache
def _library(arch: str) -> str:
    return _ATTRIBUTES.sub(r"\1{ convergent noinline nounwind }", _DISPENSABLE.sub("", llvm_text(_SOURCE, arch)))
