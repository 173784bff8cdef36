"""Launching the kernels that Inductor writes."""

import functools
import linecache
import sys
import types
from collections.abc import Mapping
from typing import Any

from hcq.compiler import cache
from hcq.interop.torch._tensors import VECTOR_BYTES, Tensor
from hcq.interop.triton import TritonKernel, kernel

_THREAD_ELEMENTS = 4  # for each thread, where there are enough
_WARP = 32


class Generated:
    """Nothing is timed: block sizes follow from the sizes that the function was traced with."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._function = getattr(_import(description["source"]), description["name"])
        signature: dict[str, str] = description["signature"]
        # Inductor passes the integers that it has made constants, too.
        self._passed = [name for name, type_ in signature.items() if not name.endswith("BLOCK")]
        self._types = {name: type_ for name, type_ in signature.items() if type_ != "constexpr"}
        self._multiples = {[*signature][index] for index in description["multiples"]}
        blocks = _blocks(description["sizes"], description["reduces_rows"], is_looped="R0_BLOCK" in signature)
        self._constants = description["constants"] | {name: size for name, size in blocks.items() if name in signature}
        elements = blocks["XBLOCK"] * blocks["R0_BLOCK"]
        self._warps = min(max(elements // (_WARP * _THREAD_ELEMENTS), 1), 8)
        self._forms: dict[tuple[str, ...], TritonKernel] = {}

    def run(self, *arguments: Any, stream: object) -> None:
        given = dict(zip(self._passed, arguments, strict=True))
        values = [given[name] for name in self._types if name not in self._constants]
        signature = tuple(self._type(name, given[name]) for name in self._types if name not in self._constants)
        if signature not in self._forms:
            options = {"num_warps": self._warps, "num_stages": 1, "debug": True, "sanitize_overflow": False}
            options["enable_fp_fusion"] = True
            self._forms[signature] = kernel(self._function, signature, self._constants, **options)
        block = self._constants.get("XBLOCK", 1)
        launch = self._forms[signature][(given["xnumel"] + block - 1) // block]
        launch(*(each.pointer if type(each) is Tensor else each for each in values))

    def _type(self, name: str, value: Any) -> str:
        is_multiple = value.is_aligned if type(value) is Tensor else name in self._multiples
        return f"{self._types[name]}:{VECTOR_BYTES}" if is_multiple else self._types[name]


def _blocks(sizes: Mapping[str, int], reduces_rows: bool, *, is_looped: bool) -> dict[str, int]:
    """`sizes` are powers of two: `x` results, each reduced from `r0_` elements."""
    results, reduced = sizes["x"], sizes.get("r0_", 1)
    if "r0_" not in sizes:
        return {"XBLOCK": min(results, 1024 if results >= 1 << 17 else 256), "R0_BLOCK": 1}
    if is_looped:
        # Neighbouring threads should read neighbouring elements, along whichever axis has those.
        reduced = min(reduced, 1024 if reduces_rows else 2048 // min(results, 64))
    return {"XBLOCK": min(results, max((1024 if reduces_rows else 2048) // reduced, 1), 64), "R0_BLOCK": reduced}


@functools.lru_cache(maxsize=1024)
def _import(source: str) -> types.ModuleType:
    """Triton asks `inspect` for a function's source, which looks in the cache of lines."""
    name = f"hcq_inductor_{cache.digest(source)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path = f"{name}.py"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), vars(module))
    return module
