"""Finding a kernel or a variable by the name that it has in the source, among C++ symbols."""

import re
from collections.abc import Collection

from hcq.errors import UsageError

_COMPONENT = re.compile(r"L?(\d{1,4})")  # the L marks internal linkage
_UNNAMED_NAMESPACES = ("_GLOBAL__N_", "_INTERNAL_")
# The compilers' and hcq's own data. `_Z` is left on what has no plain name: vtables, and a function's static variables.
_NOT_USERS = ("_Z", "$", ".", "__hip_cuid_", "__hcq", "__nv_", "__const.", "__unnamed_")


def source_name(symbol: str) -> str:
    """`ns::add` for `_ZN2ns3addEPf`, and `sum<...>` for an instance of a template. Other symbols stay as they are."""
    if not symbol.startswith("_Z"):
        return symbol
    nested = symbol.startswith("_ZN")
    position = 3 if nested else 2
    parts: list[str] = []
    while (nested or not parts) and (component := _COMPONENT.match(symbol, position)):
        position = component.end() + int(component[1])
        parts.append(symbol[component.end() : position])
    name = "::".join(part for part in parts if not part.startswith(_UNNAMED_NAMESPACES))
    return name + "<...>" * symbol.startswith("I", position) if name else symbol


def matching(name: str, symbols: Collection[str]) -> list[str]:
    """The kernels that `name` can mean."""
    bare = name.rpartition("::")[2].strip()  # an extern "C" kernel leaves its namespace out of its symbol
    return _named(name, symbols) or ([bare] if bare in symbols else [])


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
