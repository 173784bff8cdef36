"""One source compiled for one architecture: its binaries, and the types of its kernels' parameters."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import get_args

from hcq.compiler import mangling, namespaces
from hcq.compiler.binary import Module
from hcq.compiler.cache import Cache, digest
from hcq.compiler.signature import Kind, ParameterType
from hcq.compiler.toolchain import RejectedError, Toolchain
from hcq.errors import CompileError, UsageError

MAX_SOURCE_LENGTH = 16 << 20
_KERNEL_NAME = re.compile(r"(?:::)?[\w$]+(?:\s*::\s*[\w$]+)*\s*(<[^;{}#\"\n\\\0]*>)?")
# A cubin keeps constant tables among its variables, so only the source tells whether any can change.
_VARIABLE = re.compile(r"(?<!const )__device__(?:(?!const)[^;=\[({]){1,200}[;=\[]")
_OUTSIDE_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]((?:/|\.\./)[^">\n]*)', re.MULTILINE)
# Sources written for NVRTC, which has no stdint.h, define these themselves, and not as the prelude's `long`.
_OWN_INT64 = re.compile(
    r"^[ \t]*typedef +(?:(?:signed +)?long +long(?: +int)? +(int64_t)|unsigned +long +long(?: +int)? +(uint64_t)) *;"
    r"(?=[ \t]*(?://|$))",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Built:
    binary: bytes
    symbol: str
    types: tuple[ParameterType, ...]


class Source:
    """One source for one architecture: one compile for the code, and a pass of the front end for all the types."""

    def __init__(
        self, source: str, arch: str, toolchain: Toolchain, parse: Callable[[bytes], Module], cache: Cache
    ) -> None:
        self._toolchain = toolchain
        self._parse = parse
        self._source = _cleaned(source)
        self._arch = arch
        self._cache = cache
        self._answers: dict[tuple[str, ...], bytes] = {}

    @property
    def binary(self) -> bytes:
        return self._compile()

    def build(self, name: str) -> Built:
        match = _KERNEL_NAME.fullmatch(name.strip()) if isinstance(name, str) else None
        if not match:
            raise UsageError(f"{name!r} is not a kernel's name; write it as in the source, like `add` or `sum<float>`")
        if match[1]:
            return self._instantiate(match[0], match[1])
        module = self._parse(self.binary)
        if not mangling.matching(name, module.symbols):
            hint = f"; a template is named with its arguments, like `{match[0]}<float>`"
            raise UsageError(mangling.absence(name, module.symbols) + hint * ("template" in self._source))
        symbol = module.kernel(name).name
        types = self._all_types.get(symbol)
        return Built(self.binary, symbol, self._types_alone(symbol, match[0]) if types is None else types)

    def without_const(self, variables: Collection[str]) -> list[str]:
        """Of these symbols. A binary may keep a const variable, although the code no longer reads it."""
        names = {symbol: name for symbol in variables if "<" not in (name := mangling.source_name(symbol))}
        flags = self._fetch(("const", *names.values()), lambda: bytes(self._are_const(list(names.values()))))
        const = {symbol for symbol, is_const in zip(names, flags, strict=True) if is_const}
        return [symbol for symbol in variables if symbol not in const]

    def _are_const(self, names: Sequence[str]) -> list[bool]:
        """One that its name does not reach, such as a private member, is taken not to be."""
        types = ", ".join(f"decltype(::{name})" for name in names)
        try:
            (probe,) = self._toolchain.symbols(self._source, self._arch, [f"__hcq::probe<__hcq::constness<{types}>>"])
        except RejectedError:
            half = len(names) // 2
            return self._are_const(names[:half]) + self._are_const(names[half:]) if half else [False for _ in names]
        return list(map(bool, _codes(probe)))

    def _full_name(self, name: str, arguments: str) -> str:
        """Of a template's instance. The name as it is given wins over those in namespaces."""
        longer = [each + arguments for each in namespaces.full_names(self._source, name.removesuffix(arguments))]

        def symbol_of(candidate: str) -> str | None:
            try:
                return self._symbols([candidate, _probe(candidate)])[0]
            except RejectedError:
                return None

        def choose() -> bytes:
            if symbol_of(name):
                return name.encode()
            found = {symbol: each for each in longer if (symbol := symbol_of(each))}
            if len(found) > 1:
                raise UsageError(f"{name!r} could be any of {', '.join(sorted(found.values()))}; give the namespace")
            return next(iter(found.values()), longer[0]).encode()

        return self._fetch(("full name", name), choose).decode() if longer else name

    def _instantiate(self, name: str, arguments: str) -> Built:
        binary = self.binary  # first, so that a fault of the source is reported as one
        name = self._full_name(name, arguments)
        try:
            symbol, probe = self._symbols([name, _probe(name)])
        except RejectedError as error:
            raise CompileError(f"cannot instantiate {name}: {error}") from None
        if symbol not in self._parse(binary).symbols:
            binary = self._compile(name)
            if (
                self._parse(binary).has_state
                and self._source.count("__global__") > 1
                and _VARIABLE.search(self._source)
            ):
                raise UsageError(
                    f"{name} would get its own copy of the __device__ variables that the source's kernels share; "
                    f"instantiate it in the source, with `template __global__ void {name}(its parameter types);`"
                )
        module = self._parse(binary)
        # The symbol of a kernel with internal linkage can differ between two compiles.
        found = module.kernel(symbol if symbol in module.symbols else mangling.source_name(symbol))
        return Built(binary, found.name, _decode(probe))

    @cached_property
    def _all_types(self) -> dict[str, tuple[ParameterType, ...]]:
        """By symbol. Empty if some kernel cannot be reached by the name in its symbol."""
        names = {symbol: mangling.source_name(symbol) for symbol in self._parse(self.binary).symbols}
        spelt = list(names.values())
        names = {symbol: name for symbol, name in names.items() if spelt.count(name) == 1 and "<" not in name}
        probes = [_probe(name) for name in names.values()]

        def ask() -> bytes:
            try:
                return " ".join(self._toolchain.symbols(self._source, self._arch, probes)).encode()
            except RejectedError:
                return b""

        answers = self._fetch(("all types", *probes), ask).decode().split()
        return {symbol: _decode(answer) for symbol, answer in zip(names, answers, strict=False)}

    def _types_alone(self, symbol: str, given_name: str) -> tuple[ParameterType, ...]:
        name = mangling.source_name(symbol) if symbol.startswith("_Z") else given_name
        try:
            return _decode(self._symbols([_probe(name.removesuffix("<...>"))])[0])
        except RejectedError as error:
            raise UsageError(
                f"the compiler cannot tell which kernel {given_name!r} means, so its types are unknown; give its "
                "namespace and template arguments, and rename it if it is overloaded"
            ) from error

    def _compile(self, *kernels: str) -> bytes:
        return self._fetch(("binary", *kernels), lambda: self._toolchain.compile(self._source, self._arch, kernels))

    def _symbols(self, kernels: Sequence[str]) -> list[str]:
        def ask() -> bytes:
            return " ".join(self._toolchain.symbols(self._source, self._arch, kernels)).encode()

        return self._fetch(("symbols", *kernels), ask).decode().split()

    def _fetch(self, question: tuple[str, ...], make: Callable[[], bytes]) -> bytes:
        if question not in self._answers:
            key = digest(question, self._source, self._arch, _recipe(self._toolchain))
            self._answers[question] = self._cache.fetch(key, self._toolchain.version, make)
        return self._answers[question]


@lru_cache
def _recipe(toolchain: Toolchain) -> str:
    """A digest of all that hcq itself gives the compiler."""
    files = {
        f"{index}/{path.relative_to(folder)}": path.read_text("utf-8")
        for index, folder in enumerate(toolchain.FOLDERS)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    return digest(toolchain.OPTIONS, toolchain.HEADERS, files)


def _cleaned(source: str) -> str:
    if len(source) > MAX_SOURCE_LENGTH:
        raise UsageError(f"the source has {len(source)} characters, over the limit of {MAX_SOURCE_LENGTH}; split it")
    if unwanted := re.search("[\0\ud800-\udfff]", source):
        line = source.count("\n", 0, unwanted.start()) + 1
        raise UsageError(f"line {line} of the source holds {unwanted[0]!r}, which is not text; check how it was read")
    source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if include := _OUTSIDE_INCLUDE.search(source):
        raise UsageError(
            f"the source includes {include[1]}, whose changes the compile cache would miss; put its text in the source"
        )
    return _OWN_INT64.sub(r"#define \1\2 __hcq_\1\2", source)


def _probe(kernel: str) -> str:
    return f"__hcq::probe<decltype(__hcq::parameters(&::{kernel.removeprefix('::')}))>"


def _decode(symbol: str) -> tuple[ParameterType, ...]:
    return tuple(ParameterType(get_args(Kind)[code & 7], code >> 4, bool(code & 8)) for code in _codes(symbol))


def _codes(symbol: str) -> list[int]:
    """What `hcq_probe.h` puts into a symbol as template arguments."""
    return list(map(int, re.findall(r"Lm(\d+)E", symbol)))
