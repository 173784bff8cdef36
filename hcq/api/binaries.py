"""A kernel in a file of compiled code, which may hold it for several architectures."""

import os
from collections.abc import Iterator
from pathlib import Path

from hcq.api import compiler
from hcq.api.program import Variant
from hcq.compiler import formats, mangling
from hcq.compiler.signature import parse as parse_signature
from hcq.errors import UsageError
from hcq.hal.vendor import NVIDIA, VENDORS, architectures

MAX_BINARY_BYTES = 1 << 30


class CompiledKernel:
    def __init__(self, binary: object, name: str, signature: str | None) -> None:
        """Checks the name and the signature against one member, so that a mistake shows before any device is known."""
        self._name = name
        self._types = None if signature is None else parse_signature(signature)
        content = _read(binary)
        self.only: Variant | None = None  # of a plain cubin or code object
        if any(formats.elf_machine(content) == vendor.elf_machine for vendor in VENDORS.values()):
            self.only = self._variant(content)
            return
        from hcq.compiler import containers  # it would slow down `import hcq`

        self._members = sorted(containers.members(content), key=lambda each: each.preference, reverse=True)
        self._check()

    def _check(self) -> None:
        """It is enough that one device could run the kernel."""
        archs = [next(filter(each.suits, architectures()), None) for each in self._members]
        refusals = []
        for arch in dict.fromkeys(filter(None, archs)) or ["any GPU that hcq supports"]:
            try:
                self.variant_for(arch)
                return
            except UsageError as error:
                refusals.append(error)
        raise refusals[0]

    def variant_for(self, arch: str) -> Variant:
        """From the best member that has the kernel: a library has one for each of its sources."""
        absence = None
        for binary in self._binaries(arch):
            module = compiler.parse(binary)
            if module.runs_on(arch):
                if mangling.matching(self._name, module.symbols):
                    return self._variant(binary)
                absence = absence or mangling.absence(self._name, module.symbols)
        targets = ", ".join(dict.fromkeys(map(str, self._members)))
        raise UsageError(absence or f"{self._name} was compiled for {targets}, and cannot run on {arch}")

    def _binaries(self, arch: str) -> Iterator[bytes]:
        suitable = [each for each in self._members if each.suits(arch)]
        word = self._name.partition("<")[0].rpartition(":")[2].strip().encode(errors="replace")
        for member in [each for each in suitable if word in each.content] or suitable[:1]:
            suffix = member.target.lstrip("sm_0123456789")
            yield NVIDIA.assemble(member.content, arch + suffix) if member.is_ptx else member.content

    def _variant(self, binary: bytes) -> Variant:
        module = compiler.parse(binary)
        code = module.kernel(self._name)
        sizes = [parameter.size for parameter in code.parameters]
        if self._types is not None and (
            len(self._types) != len(sizes)
            or any(each.size not in (0, size) for each, size in zip(self._types, sizes, strict=True))
        ):
            given = ", ".join(map(str, self._types))
            raise UsageError(f"the signature ({given}) does not fit {self._name}, whose parameters have {sizes} bytes")
        return Variant(self._name, binary, module, code, self._types)


def _read(binary: object) -> bytes:
    if isinstance(binary, bytes | bytearray | memoryview):
        return bytes(binary)
    if not isinstance(binary, str | os.PathLike):
        raise UsageError(f"a binary is given as bytes or as a path, not {type(binary).__name__}")
    if isinstance(binary, str) and "\n" in binary:
        return binary.encode(errors="replace")  # PTX, or source, which the error names
    try:
        with Path(binary).expanduser().open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BINARY_BYTES:
                raise UsageError(f"it is larger than the limit of {MAX_BINARY_BYTES:,} bytes")
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_BINARY_BYTES) or 1 << 24)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the binary {os.fspath(binary)[:200]!r}: {error}") from None
