"""One source compiled for one architecture: its binaries, and the types of its kernels' parameters."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar, get_args

from hcq.compiler import mangling, namespaces
from hcq.compiler.binary import Module
from hcq.compiler.cache import Cache, digest
from hcq.compiler.signature import Kind, ParameterType
from hcq.compiler.toolchain import RejectedError, Toolchain
from hcq.compiler.unit import MAX_SOURCE_LENGTH as MAX_SOURCE_LENGTH
from hcq.compiler.unit import Unit
from hcq.errors import CompileError, UsageError

_KERNEL_NAME = re.compile(r"(?:::)?[\w$]+(?:\s*::\s*[\w$]+)*\s*(<[^;{}#\"\n\\\0]*>)?")
# A cubin keeps constant tables among its variables, so only the source tells whether any can change.
_VARIABLE = re.compile(r"(?<!const )__device__(?:(?!const)[^;=\[({]){1,200}[;=\[]")
_MISSING_HEADER = re.compile(r"cannot open source file|' file not found")

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Built:
    binary: bytes
    symbol: str
    types: tuple[ParameterType, ...]


class Source:
    """One source for one architecture: one compile for the code, and a pass of the front end for all the types."""

    def __init__(
        self, unit: Unit, arch: str, toolchain: Toolchain, parse: Callable[[bytes], Module], cache: Cache
    ) -> None:
        self._toolchain = toolchain
        self._parse = parse
        self._unit = unit
        self._arch = arch
        self._cache = cache
        self._answers: dict[tuple[str, ...], bytes] = {}
        self._compiles_whole: bool | None = None  # without its host code taken out; None until a compiler has run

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
            raise UsageError(mangling.absence(name, module.symbols) + (hint if self._count("template") else ""))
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
            (probe,) = self._run(self._toolchain.symbols, [f"__hcq::probe<__hcq::constness<{types}>>"])
        except RejectedError:
            half = len(names) // 2
            return self._are_const(names[:half]) + self._are_const(names[half:]) if half else [False for _ in names]
        return list(map(bool, _codes(probe)))

    def _full_name(self, name: str, arguments: str) -> str:
        """Of a template's instance. The name as it is given wins over those in namespaces."""
        template = name.removesuffix(arguments)
        mentioning = "".join(text for text in self._unit.texts if template.rpartition("::")[2].strip() in text)
        longer = [each + arguments for each in namespaces.full_names(mentioning, template)]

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
                and self._count("__global__") > 1
                and any(map(_VARIABLE.search, self._unit.texts))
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
                return " ".join(self._run(self._toolchain.symbols, probes)).encode()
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
        return self._fetch(("binary", *kernels), lambda: self._run(self._toolchain.compile, kernels))

    def _symbols(self, kernels: Sequence[str]) -> list[str]:
        def ask() -> bytes:
            return " ".join(self._run(self._toolchain.symbols, kernels)).encode()

        return self._fetch(("symbols", *kernels), ask).decode().split()

    def _run(
        self,
        step: Callable[[str, str, Sequence[str], Mapping[str, str], Sequence[str]], Answer],
        kernels: Sequence[str],
    ) -> Answer:
        """On the source as it is, and if the compiler rejects that, on its device code alone."""
        from hcq.compiler import host_code  # a cache hit does without it

        def run(unit: Unit) -> Answer:
            answer = step(unit.text, self._arch, kernels, dict(unit.headers), unit.options)
            self._compiles_whole = unit is self._unit
            return answer

        rejection = None
        if self._compiles_whole is not False:
            try:
                return run(self._unit)
            except RejectedError as error:
                rejection = error
        if not self._compiles_whole and (device_code := host_code.removed(self._unit, kernels)) != self._unit:
            try:
                return run(device_code)
            except RejectedError as error:
                if rejection is None or host_code.is_in(self._unit):
                    rejection = RejectedError(f"{error}\n{host_code.ADVICE}")
        advice = "\nIf a header of yours is missing, name its folder in include_dirs, or use Kernel.from_file."
        raise RejectedError(f"{rejection}{advice if _MISSING_HEADER.search(str(rejection)) else ''}")

    def _count(self, word: str) -> int:
        return sum(text.count(word) for text in self._unit.texts)

    def _fetch(self, question: tuple[str, ...], make: Callable[[], bytes]) -> bytes:
        if question not in self._answers:
            key = digest(question, self._unit.digest, self._arch, _recipe(self._toolchain))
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


def _probe(kernel: str) -> str:
    return f"__hcq::probe<decltype(__hcq::parameters(&::{kernel.removeprefix('::')}))>"


def _decode(symbol: str) -> tuple[ParameterType, ...]:
    return tuple(ParameterType(get_args(Kind)[code & 7], code >> 4, bool(code & 8)) for code in _codes(symbol))


def _codes(symbol: str) -> list[int]:
    """What `hcq_probe.h` puts into a symbol as template arguments."""
    return list(map(int, re.findall(r"Lm(\d+)E", symbol)))
