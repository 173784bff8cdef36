"""Keeping a source's `static` variables within the host's reach, as NVIDIA's compiler does.

clang sees no host code that uses them, so it would fold their first values into the kernels, or drop them. No
attribute prevents that, so their linkage is changed in LLVM's text, before it is optimised.
"""

import re

# Emits the variables that nothing uses too, and names all of them in `llvm.compiler.used`.
FRONT_END_OPTIONS = ("-fkeep-persistent-storage-variables", "-disable-llvm-passes", "-emit-llvm")

_NAME = r'@(?:[-\w$.]+|"[^"]*")'
_DEFINITION = re.compile(
    rf"^({_NAME}) = (internal|linkonce_odr) (?:\w+ )*?(addrspace\([14]\)) (?:externally_\w+ )?(global|constant) ",
    re.MULTILINE,
)
_LIST = re.compile(r"^@llvm\.(used|compiler\.used) = (appending [^\[]*)\[\d+ x ptr\] \[(.*)\](.*)$", re.MULTILINE)
_FUNCTION_SCOPE = "@_ZZ"


def expose(module: str) -> str:
    """`module` is what clang's front end makes with FRONT_END_OPTIONS."""
    lists = {match[1]: match[3] for match in _LIST.finditer(module)}
    declared_constant = set(re.findall(_NAME, lists.get("used", "")))  # the prelude has `__constant__` retained
    released: set[str] = set()

    def define(match: re.Match[str]) -> str:
        name, linkage, space, kind = match.groups()
        if name.startswith(_FUNCTION_SCOPE) or (kind == "constant" and name not in declared_constant):
            released.add(name)
        elif linkage == "internal":
            return f"{name} = protected {space} externally_initialized {kind} "
        return match[0]

    def shorten(match: re.Match[str]) -> str:
        entries = match[3].split(", ")
        kept = [entry for entry in entries if released.isdisjoint(re.findall(_NAME, entry))]
        return f"@llvm.{match[1]} = {match[2]}[{len(kept)} x ptr] [{', '.join(kept)}]{match[4]}" if kept else ""

    return _LIST.sub(shorten, _DEFINITION.sub(define, module))
