"""Blanking what nvcc would compile for the host alone, so that a whole program gives its kernels. Lines stay in place.

Nothing is preprocessed here. Whatever cannot be told apart is kept, and the compiler has the last word.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from hcq.compiler.declarations import Declaration, File, Macros, blanked, mentions
from hcq.compiler.unit import Unit

_HOST_HEADERS = r"""
    (c?(ctype|errno|fenv|locale|setjmp|signal|stdarg|wchar|time)|dirent|dlfcn|fcntl|getopt|glob|libgen|malloc|memory|mpi
    |nccl|netdb|nvml|nvrtc|omp|poll|pthread|sched|semaphore|strings|unistd|[wW]indows|\w+intrin|cuda_profiler_api
    |cuda_gl_interop|cuda_occupancy|cudaTypedefs|cu(blas|dnn|fft|solver|sparse|tensor)\w*|curand|npp\w*|nvToolsExt\w*)(\.h)?
    |any|atomic|barrier|bitset|charconv|condition_variable|deque|exception|execution|filesystem|format|forward_list
    |fstream|future|iomanip|ios|iosfwd|istream|iterator|list|map|mutex|numeric|optional|ostream|print|queue|random|regex
    |set|shared_mutex|sstream|stack|stdexcept|string_view|system_error|thread|typeinfo|unordered_map|unordered_set|variant
    |(sys|bits|arpa|netinet|linux|E?GL|nvtx3|cub/device|torch|ATen|c10|pybind11|gtest|opencv2|hipblas|rocblas)/.*
    |thrust/(\w+_vector|device_\w+|copy|execution_policy|fill|for_each|generate|random|reduce|scan|sequence|sort|transform)\.h
"""
_HOST_INCLUDE = re.compile(rf'^[ \t]*\#[ \t]*include[ \t]*["<](?:{_HOST_HEADERS})[">]', re.MULTILINE | re.VERBOSE)
_HOST_WORD = re.compile(
    r"<<<|(cuda|hip|cublas|cudnn|cufft|nccl|cu)[A-Z]\w*(\(|_t)|cudaDeviceProp|FILE|stderr|throw"
    r"|(main|exit|s?rand|[mc]alloc|fopen|[fs]n?printf|ato[ifl]|str(n?cmp|len|n?cpy)|getenv|time|gettimeofday|qsort)\("
    r"|std::(cout|cerr|chrono|vector|string|\w*stream|\w*map|\w+_ptr|literals|placeholders)|thrust::\w+_vector"
    r"|([io]|[io]?(f|string))stream"
)
_DEVICE_WORD = re.compile(r"__(global|device|constant|shared|managed)__|_CCCL_\w*(DEVICE|API)\w*")
_HOST_NAMESPACES = {"thrust", "torch", "at", "cv"}


MAX_LENGTH_ON_SUSPICION = 1 << 20  # a template library takes many seconds to split, which a typo should not cost

ADVICE = (
    "The source has host code, which hcq left out: what is not `__global__`, `__device__` or `constexpr`, and the "
    "headers of host libraries. Mark the functions and variables that kernels use `__device__`. Put any other line "
    "named above under `#ifndef KERNELS_ONLY` and define that, or give the kernels a file of their own."
)


def removed(unit: Unit, kernels: Iterable[str]) -> Unit:
    """The unit with its device code, and with what that or a kernel expression refers to."""
    if sum(map(len, unit.texts)) > MAX_LENGTH_ON_SUSPICION and not is_in(unit):
        return unit
    return _program(unit).device_code(kernels)


def is_in(unit: Unit) -> bool:
    """Of the source itself. A library's headers may have some that a condition hides."""
    return bool(_HOST_INCLUDE.search(unit.text)) or any(map(_HOST_WORD.fullmatch, mentions(unit.text)))


class _Program:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._macros = Macros(unit.texts)
        self._files = self._split(dict(unit.headers) | {"": unit.text})
        self._declarations = [each for file in self._files.values() for each in file.declarations]
        self._classes = {name for each in self._declarations if each.kind == "class" for name in each.names}
        self._templates: dict[str, list[Declaration]] = defaultdict(list)
        for each in self._declarations:
            if "template" in each.head and not each.is_instance:
                for name in each.names:
                    self._templates[name].append(each)

    def device_code(self, kernels: Iterable[str]) -> Unit:
        fragments = [text for name, text in self._unit.headers if name not in self._files]
        kept = self._reachable({word for text in (*kernels, *fragments) for word in mentions(text)})

        def stripped(name: str, text: str) -> str:
            if name in self._files:
                text = blanked(text, [each for each in self._files[name].declarations if each not in kept])
            return _HOST_INCLUDE.sub(_stand_in, text)

        headers = tuple((name, stripped(name, text)) for name, text in self._unit.headers)
        device_code = replace(self._unit, text=stripped("", self._unit.text), headers=headers)
        if device_code == self._unit:
            return self._unit
        return replace(device_code, text=f"#define __linux__ 1\n{device_code.text}")  # programs refuse other systems

    def _split(self, texts: dict[str, str]) -> dict[str, File]:
        """Not a header that is included in the middle of a declaration: its statements would pass for variables."""
        files: dict[str, File] = {}
        pending = [""]
        while pending:
            if (name := pending.pop()) in texts and name not in files:
                files[name] = File(texts[name], self._macros)
                pending += files[name].includes
        for name in [name for file in files.values() for name in file.inner_includes]:
            files.pop(name, None)
        return files

    def _reachable(self, words: set[str]) -> set[Declaration]:
        waiting: dict[str, list[Declaration]] = defaultdict(list)
        ready = []
        for each in self._declarations:
            if self._is_device_code(each):
                ready.append(each)
            elif not self._is_host_code(each):
                for name in each.names:
                    waiting[name].append(each)
                if not each.names:
                    ready.append(each)
        kept: set[Declaration] = set()
        reached: set[str] = set()
        while True:
            words = self._macros.expanded(words) - reached
            reached |= words
            ready += [each for word in words for each in waiting.pop(word, ())]
            found = {each for each in ready if self._can_stand(each, kept, reached)}
            if not found:
                return kept
            kept |= found
            ready = [each for each in ready if each not in kept]
            words = {word for each in found for word in each.words}

    def _can_stand(self, declaration: Declaration, kept: set[Declaration], reached: set[str]) -> bool:
        """A member needs its class, as does an operator or a definition outside it. An instance needs its template."""
        if declaration.parent:
            return declaration.parent in kept
        if declaration.kind != "function" or self._is_device_code(declaration):
            return True
        if declaration.is_instance and (
            templates := [each for name in declaration.names for each in self._templates[name]]
        ):
            return not kept.isdisjoint(templates)
        return declaration.head & self._classes <= reached

    def _is_device_code(self, declaration: Declaration) -> bool:
        marked = any(map(_DEVICE_WORD.fullmatch, self._macros.expanded(declaration.head)))
        return marked or any(map(self._is_device_code, declaration.members))

    def _is_host_code(self, declaration: Declaration) -> bool:
        if declaration.parent and (declaration.kind != "function" or "virtual" in declaration.head):
            return False  # it may count for the layout
        if declaration.kind == "variable" and not {"const", "constexpr"} & self._macros.expanded(declaration.head):
            return True
        if "namespace" in declaration.head and declaration.head & _HOST_NAMESPACES:
            return True
        if declaration.kind in ("class", "type") or "constexpr" in declaration.head:
            return False
        words = self._macros.expanded(declaration.words)
        return "__host__" in declaration.head or any(map(_HOST_WORD.fullmatch, words))


@lru_cache(maxsize=2)
def _program(unit: Unit) -> _Program:
    return _Program(unit)


def _stand_in(include: re.Match[str]) -> str:
    """Device code often gets the narrow floats through cuBLAS's header."""
    return "#include <cuda_bf16.h>" if re.search("cublas|cudnn", include[0]) else ""
