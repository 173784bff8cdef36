"""`@triton.jit` functions as hcq kernels, compiled ahead of time with neither torch nor a vendor's runtime."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from hcq.api import compiler
from hcq.api.device import Device
from hcq.api.kernel import Kernel
from hcq.api.program import Variant
from hcq.compiler.signature import ParameterType
from hcq.compiler.signature import parse as parse_signature
from hcq.errors import CompileError, UsageError
from hcq.hal.vendor import NVIDIA, vendor_of
from hcq.interop._triton_access import find_read_only
from hcq.native import core

__all__ = ["kernel"]

_WARP = 32
_SCRATCH_PARAMETERS = (ParameterType("unsigned", 8),) * 2  # where global scratch and the profiler's would be
_NUMBERS = ("i1", "i8", "i16", "i32", "i64", "u1", "u8", "u16", "u32", "u64", "fp16", "bf16", "fp32", "fp64")
_BYTE_FLOATS = ("fp8e4nv", "fp8e4b8", "fp8e4b15", "fp8e5", "fp8e5b16")
_TYPE = re.compile(r"(?P<pointer>\*k?)?(?P<element>\w+)(?::(?P<multiple>[1-9]\d{0,8}))?")
_UNSUPPORTED = {  # by Triton's metadata: each asks for more than a plain launch
    "global_scratch_size": "global scratch memory, as tensor descriptors do; use pointers",
    "profile_scratch_size": "memory for Triton's profiler; use hcq.profile",
    "tmem_size": 'tensor memory; give tl.dot input_precision="ieee" and float32 operands',
    "launch_cooperative_grid": "a cooperative launch",
    "launch_pdl": "a programmatic dependent launch",
    "clc": "cluster launch control",
}

Signature = str | Sequence[str] | Mapping[str, str]


def kernel(fn: Any, signature: Signature, constants: Mapping[str, Any] | None = None, **options: Any) -> "TritonKernel":
    """An `hcq.Kernel` that is launched as in Triton, `k[grid](*args)`, and compiled for each device on first use.

    `signature` has Triton's type for each parameter that is not constant, by name or in order: `"*fp32, *fp32, i32"`.
    `constants` has the values of the others. `options` are Triton's, such as `num_warps`.
    """
    if not isinstance(fn, triton.JITFunction):
        is_wrapped = isinstance(getattr(fn, "fn", None), triton.KernelInterface)
        advice = "; pass its `.fn`, with the constants and options of one configuration" if is_wrapped else ""
        raise UsageError(f"kernel takes a @triton.jit function, not {type(fn).__name__}{advice}")
    values = _read_constants(fn, {} if constants is None else constants)
    return TritonKernel(fn, _read_signature(fn, signature, values), values, _check_options(fn, options))


class _Parameter(NamedTuple):
    spelling: str  # Triton's
    type: ParameterType
    multiple: int


class TritonKernel(Kernel):
    """Triton chooses the block and the shared memory, so `k[a, b]` is a grid of two dimensions."""

    def __init__(
        self, fn: Any, parameters: dict[str, _Parameter], constants: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self._set_up(fn.__name__, None, None)
        self._function = fn
        self._parameters = parameters
        self._constants = constants
        self._options = options
        self._block: int = _WARP * options["num_warps"]
        self._variants: dict[str, Variant] = {}

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if callable(grid):
            return lambda *args, **keywords: self[self._compute_grid(grid, args)](*args, **keywords)
        return core.Kernel.__getitem__(self, (grid, self._block))

    def on(self, device: Device) -> "_PlacedTritonKernel":  # type: ignore[override]
        """Name the device, as in `k.on(device)[grid](*args)`."""
        return _PlacedTritonKernel(self, super().on(device))

    def _compute_grid(self, grid: Callable[[dict[str, Any]], Any], args: Sequence[Any]) -> Any:
        """As in Triton, the function gets all arguments by name."""
        if len(args) != len(self._parameters):
            names = ", ".join(self._parameters)
            raise UsageError(f"{self.name}({names}) takes {len(self._parameters)} arguments, not {len(args)}")
        return grid(self._constants | dict(zip(self._parameters, args, strict=True)))

    def _variant_for(self, arch: str) -> Variant:
        if arch not in self._variants:
            compiled = self._compile(arch)
            module = compiler.parse(compiled.kernel)
            code = module.kernel(compiled.metadata.name)
            parameters = self._parameters.values()
            types = tuple(
                dataclasses.replace(each.type, const=is_read_only and each.type.kind == "pointer")
                for each, is_read_only in zip(parameters, find_read_only(compiled), strict=True)
            )
            if [each.size for each in code.parameters] != [each.size for each in types + _SCRATCH_PARAMETERS]:
                raise CompileError(f"Triton {triton.__version__} gave {self.name} parameters that hcq does not know")
            self._variants[arch] = Variant(
                self.name,
                compiled.kernel,
                module,
                code,
                types + _SCRATCH_PARAMETERS,
                block=self._block,
                shared=compiled.metadata.shared,
                trailing_zeros=len(_SCRATCH_PARAMETERS),
                multiples=tuple(each.multiple for each in parameters),
            )
        return self._variants[arch]

    def _compile(self, arch: str) -> Any:
        names = self._function.arg_names
        spellings = {name: each.spelling for name, each in self._parameters.items()}
        promises = {
            (names.index(name),): [["tt.divisibility", each.multiple]]
            for name, each in self._parameters.items()
            if each.multiple > 1
        }
        signature = {name: spellings.get(name, "constexpr") for name in names}
        try:
            source = ASTSource(self._function, signature, self._constants, promises)
            compiled = triton.compile(source, target=_target(arch), options=self._options)
        except Exception as error:  # Triton's passes raise all kinds
            causes = [error]
            while isinstance(cause := causes[-1].__cause__, Exception):
                causes.append(cause)
            log = "\n".join(map(str, causes))
            raise CompileError(f"Triton cannot compile {self.name} for {arch}:\n{log}") from error
        needs = [need for field, need in _UNSUPPORTED.items() if getattr(compiled.metadata, field, None)]
        if compiled.metadata.num_ctas > 1:
            needs.append("clusters; leave num_ctas at 1")
        if compiled.metadata.num_warps != self._options["num_warps"]:
            needs.append("specialized warps; leave warp_specialize off")
        if needs:
            raise UsageError(f"hcq cannot launch {self.name} on {arch}, where it needs {needs[0]}")
        return compiled


class _PlacedTritonKernel:
    def __init__(self, kernel: TritonKernel, placed: core.Kernel) -> None:
        self._kernel = kernel
        self._placed = placed

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if callable(grid):
            return lambda *args, **keywords: self[self._kernel._compute_grid(grid, args)](*args, **keywords)
        return self._placed[grid, self._kernel._block]


def _target(arch: str) -> Any:
    if vendor_of(arch) is NVIDIA:
        return GPUTarget("cuda", int(arch.removeprefix("sm_")), _WARP)
    return GPUTarget("hip", arch, _WARP)


def _check_options(fn: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Triton passes over what it does not know, which lets one set serve both vendors, and hides a misspelling."""
    defaults = [make_backend(_target(arch)).parse_options({"enable_fp_fusion": True}) for arch in ("sm_80", "gfx1100")]
    known = {field.name for each in defaults for field in dataclasses.fields(each)} - {"arch", "warp_size"}
    for name in options:
        if name not in known:
            advice = "; give it among the constants" if name in fn.arg_names else ", as num_warps and num_stages are"
            raise UsageError(f"{name} is not an option of Triton's compiler{advice}")
    options = {"num_warps": defaults[0].num_warps} | options
    if type(options["num_warps"]) is not int or options["num_warps"] not in (1, 2, 4, 8, 16, 32):
        raise UsageError(f"num_warps is a power of two from 1 to 32, not {options['num_warps']!r}")
    return options


def _read_constants(fn: Any, constants: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(constants, Mapping):
        raise UsageError(f'constants are given by name, like {{"BLOCK": 1024}}, not as a {type(constants).__name__}')
    _check_names(fn, constants)
    values = {each.name: each.default for each in fn.params if each.is_constexpr and each.has_default} | {**constants}
    if missing := [each.name for each in fn.params if each.is_constexpr and each.name not in values]:
        raise UsageError(f"the constants of {fn.__name__} lack a value for {', '.join(missing)}")
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}


def _read_signature(fn: Any, signature: Signature, constants: Mapping[str, Any]) -> dict[str, _Parameter]:
    names = [name for name in fn.arg_names if name not in constants]
    if isinstance(signature, str):
        signature = [each for each in re.split(r"[,;\n]", signature) if each.strip()]
    if isinstance(signature, Mapping):
        _check_names(fn, signature)
        given = {name: spelling for name, spelling in signature.items() if not _is_constexpr(spelling)}
        if twice := [name for name in given if name in constants]:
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


def _read_type(name: str, spelling: object) -> _Parameter:
    match = _TYPE.fullmatch("".join(spelling.split()).lower()) if isinstance(spelling, str) else None
    if not match or match["element"] not in _NUMBERS + (_BYTE_FLOATS if match["pointer"] else ()):
        raise UsageError(
            f"{spelling!r}, the type of {name}, is not one that hcq can pass; it takes {', '.join(_NUMBERS)}, "
            "and pointers such as *fp32"
        )
    pointer, element, multiple = match["pointer"] or "", match["element"], int(match["multiple"] or 1)
    (type_,) = parse_signature("void *" if pointer else "bool" if element in ("i1", "u1") else element)
    if multiple & multiple - 1 or (multiple > 1 and type_.kind not in ("pointer", "signed", "unsigned")):
        raise UsageError(f"in {spelling!r}, the type of {name}: only a pointer or an integer takes a :power of two")
    return _Parameter(pointer + element, type_, multiple)
