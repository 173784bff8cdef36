"""Finding a kernel or a variable by the name that it has in the source, among C++ symbols."""

import re
from collections.abc import Collection

from hcq.errors import UsageError

_COMPONENT = re.compile(r"L?(\d{1,4})")  # the L marks internal linkage
_INSTANCE = re.compile(r"([^<]+)<([^.]+)>\s*")
_UNNAMED_NAMESPACES = ("_GLOBAL__N_", "_INTERNAL_")
# The compilers' and hcq's own data. `_Z` is left on what has no plain name: vtables, and a function's static variables.
_NOT_USERS = ("_Z", "$", ".", "__hip_cuid_", "__hcq", "__nv_", "__const.", "__unnamed_")
_TYPE_CODES = {
    "bool": "b", "char": "c", "short": "s", "int": "i", "long": "l", "long long": "x", "float": "f", "double": "d",
    "unsigned char": "h", "unsigned short": "t", "unsigned int": "j", "unsigned long": "m", "unsigned long long": "y",
    "int8_t": "a", "int16_t": "s", "int32_t": "i", "int64_t": "l", "signed char": "a", "unsigned": "j",
    "uint8_t": "h", "uint16_t": "t", "uint32_t": "j", "uint64_t": "m", "size_t": "m", "true": "Lb1E", "false": "Lb0E",
    "half": "6__half", "half2": "7__half2", "nv_bfloat16": "13__nv_bfloat16",
}  # fmt: skip


def source_name(symbol: str) -> str:
    """`ns::add` for `_ZN2ns3addEPf`, and `sum<...>` for an instance of a template. Other symbols stay as they are."""
    name, rest = _split(symbol)
    return name + "<...>" * rest.startswith("I") if name else symbol


def _split(symbol: str) -> tuple[str, str]:
    """The name that it starts with, if any, and what follows."""
    if not symbol.startswith("_Z"):
        return "", symbol
    nested = symbol.startswith("_ZN")
    position = 3 if nested else 2
    parts: list[str] = []
    while (nested or not parts) and (component := _COMPONENT.match(symbol, position)):
        position = component.end() + int(component[1])
        parts.append(symbol[component.end() : position])
    return "::".join(part for part in parts if not part.startswith(_UNNAMED_NAMESPACES)), symbol[position:]


def matching(name: str, symbols: Collection[str]) -> list[str]:
    """The kernels that `name` can mean."""
    if instance := _INSTANCE.fullmatch(name):
        arguments = f"I{''.join(map(_argument_pattern, instance[2].split(',')))}E"
        return [symbol for symbol in _named(f"{instance[1]}<...>", symbols) if re.match(arguments, _split(symbol)[1])]
    bare = name.rpartition("::")[2].strip()  # an extern "C" kernel leaves its namespace out of its symbol
    return _named(name, symbols) or ([bare] if bare in symbols else [])


def _argument_pattern(argument: str) -> str:
    """For a number, or a type with a plain name. Any other template argument matches nothing."""
    argument = " ".join(argument.split())
    if number := re.fullmatch(r"(-?)(0|[1-9]\d*)[uUlL]*", argument):
        return f"L[a-z]{'n' * len(number[1])}{number[2]}E"
    return _TYPE_CODES.get(argument) or re.escape(f"{len(argument)}{argument}")


def _named(name: str, symbols: Collection[str]) -> list[str]:
    """Namespaces may be left out, and a full name wins over a shortened one."""
    name = "".join(name.split()).removeprefix("::")
    if name in symbols:
        return [name]
    names = {symbol: source_name(symbol) for symbol in symbols}
    for wanted in (name, name + "<...>"):
        found = [symbol for symbol, known in names.items() if known == wanted]
        found = found or [symbol for symbol, known in names.items() if known.endswith("::" + wanted)]
        if found:
            return found
    return []


def find(name: str, symbols: Collection[str]) -> str:
    """The one symbol that `name` means."""
    if found := matching(name, symbols):
        return _only(name, found)
    raise UsageError(absence(name, symbols))


def find_variable(name: str, symbols: Collection[str]) -> str:
    if found := _named(name, symbols):
        return _only(name, found)
    present = f"the variables are {_listed(symbols)}" if symbols else "there is no __device__ or __constant__ variable"
    raise UsageError(
        f"no variable is named {name!r}: {present}. One that is const does not count, since its value is folded "
        "into the code; declare it without const"
    )


def is_users_variable(symbol: str) -> bool:
    return not source_name(symbol).startswith(_NOT_USERS)


def _only(name: str, found: list[str]) -> str:
    if len(found) > 1:
        raise UsageError(f"{name!r} could be any of {_listed(found)}; give the namespace or the symbol, or rename one")
    return found[0]


def absence(name: str, symbols: Collection[str]) -> str:
    present = f"the kernels are {_listed(symbols)}" if symbols else "no __global__ function was compiled"
    return f"no kernel is named {name!r}: {present}"


def _listed(symbols: Collection[str]) -> str:
    names = ((source_name(symbol), symbol) for symbol in symbols)
    return ", ".join(name if name == symbol else f"{name} ({symbol})" for name, symbol in sorted(names))
