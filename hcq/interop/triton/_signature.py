"""What the user tells `kernel` about a function: types, constants and the compiler's options."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions

from hcq.compiler.signature import ParameterType
from hcq.compiler.signature import parse as parse_signature
from hcq.errors import UsageError

# Triton passes over what it does not know, which lets one set serve both vendors, and hides a misspelling.
OPTIONS = {field.name for each in (CUDAOptions, HIPOptions) for field in dataclasses.fields(each)} - {
    "arch",
    "warp_size",
}
_NUMBERS = ("i1", "i8", "i16", "i32", "i64", "u1", "u8", "u16", "u32", "u64", "fp16", "bf16", "fp32", "fp64")
_BYTE_FLOATS = ("fp8e4nv", "fp8e4b8", "fp8e4b15", "fp8e5", "fp8e5b16")
_TYPE = re.compile(r"(?P<pointer>\*k?)?(?P<element>\w+)(?::(?P<multiple>[1-9]\d{0,8}))?")
_DESCRIPTOR = re.compile(r"tensordesc<(?P<element>\w+)\[(?P<block>[1-9]\d{0,8}(?:,[1-9]\d{0,8}){0,4})\]>")

Signature = str | Sequence[str] | Mapping[str, str]


class Typed(NamedTuple):
    """A parameter that gets its value at the launch."""

    spelling: str  # Triton's
    multiple: int = 1  # of the integer or the address

    @property
    def is_descriptor(self) -> bool:
        return self.spelling.startswith("tensordesc")

    @property
    def type(self) -> ParameterType:
        is_bool = self.spelling in ("i1", "u1")
        return parse_signature("void *" if self.spelling.startswith("*") else "bool" if is_bool else self.spelling)[0]


def check_options(fn: Any, options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in OPTIONS:
            advice = "; give it among the constants" if name in fn.arg_names else ", as num_warps and num_stages are"
            raise UsageError(f"{name} is not an option of Triton's compiler{advice}")
    for name, most in (("num_warps", 32), ("num_ctas", 16)):
        count = options.get(name)
        if count is not None and (type(count) is not int or not 1 <= count <= most or count & count - 1):
            raise UsageError(f"{name} is a power of two from 1 to {most}, not {count!r}")


def check_constants(fn: Any, constants: Mapping[str, Any]) -> None:
    if not isinstance(constants, Mapping):
        raise UsageError(f'constants are given by name, like {{"BLOCK": 1024}}, not as a {type(constants).__name__}')
    _check_names(fn, constants)


def read_signature(fn: Any, signature: Signature, constants: Mapping[str, Any]) -> dict[str, Typed]:
    constant = {*constants, *(each.name for each in fn.params if each.is_constexpr)}
    names = [name for name in fn.arg_names if name not in constant]
    if isinstance(signature, str):
        signature = [each for each in re.split(r"[,;\n](?![\d\s,]*\])", signature) if each.strip()]
    if isinstance(signature, Mapping):
        _check_names(fn, signature)
        given = {name: spelling for name, spelling in signature.items() if not _is_constexpr(spelling)}
        if twice := [name for name in given if name in constant]:
            raise UsageError(f"{twice[0]} of {fn.__name__} is constant, so it has no type in the signature")
        if missing := [name for name in names if name not in given]:
            raise UsageError(f"{fn.__name__} lacks a type in the signature, or a constant, for {', '.join(missing)}")
        spellings = [given[name] for name in names]
    elif isinstance(signature, Sequence):
        spellings = [spelling for spelling in signature if not _is_constexpr(spelling)]
        if len(spellings) != len(names):
            raise UsageError(
                f"the signature has {len(spellings)} types, but {fn.__name__} has {len(names)} parameters that are "
                f"not constant: {', '.join(names)}"
            )
    else:
        raise UsageError(f'a signature is like "*fp32, i32", a list or a dict, not {type(signature).__name__}')
    return {name: _read_type(name, spelling) for name, spelling in zip(names, spellings, strict=True)}


def _is_constexpr(spelling: object) -> bool:
    return isinstance(spelling, str) and spelling.strip().lower() == "constexpr"


def _check_names(fn: Any, named: Mapping[str, Any]) -> None:
    for name in named:
        if name not in fn.arg_names:
            advice = f"; pass {name}= to kernel() itself" if name in ("num_warps", "num_stages") else ""
            raise UsageError(f"{fn.__name__} has no parameter {name!r}, only {', '.join(fn.arg_names)}{advice}")


def _read_type(name: str, spelling: object) -> Typed:
    text = "".join(spelling.split()).lower() if isinstance(spelling, str) else ""
    if (match := _DESCRIPTOR.fullmatch(text)) and match["element"] in _NUMBERS + _BYTE_FLOATS:
        return Typed(text.replace(",", ", "))
    match = _TYPE.fullmatch(text)
    if not match or match["element"] not in _NUMBERS + (_BYTE_FLOATS if match["pointer"] else ()):
        raise UsageError(
            f"{spelling!r}, the type of {name}, is not one that hcq can pass; it takes {', '.join(_NUMBERS)}, "
            "pointers such as *fp32, and descriptors such as tensordesc<fp16[64, 64]>"
        )
    typed = Typed((match["pointer"] or "") + match["element"], int(match["multiple"] or 1))
    multiple = typed.multiple
    if multiple & multiple - 1 or (multiple > 1 and typed.type.kind not in ("pointer", "signed", "unsigned")):
        raise UsageError(f"in {spelling!r}, the type of {name}: only a pointer or an integer takes a :power of two")
    return typed
