"""`@triton.jit` functions as hcq kernels, compiled with neither torch nor a vendor's runtime."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import triton
from triton.runtime import autotuner

from hcq.api.device import Device
from hcq.api.grouping import check_grouping
from hcq.api.kernel import Kernel, Placed, _check_device
from hcq.api.program import Program, Variant
from hcq.errors import CompileError, UsageError
from hcq.interop.triton._arguments import Call, Form, buffers_in, constant, fingerprint, infer
from hcq.interop.triton._captured import pinned
from hcq.interop.triton._compiler import WARP, Compiled, Ready
from hcq.interop.triton._decorators import Autotuner, Heuristics, Prepare
from hcq.interop.triton._descriptors import TensorDescriptor
from hcq.interop.triton._signature import OPTIONS, Signature, check_constants, check_options, read_signature
from hcq.native import core

__all__ = ["TensorDescriptor", "kernel"]

_DEFAULT_WARPS = 4


def kernel(
    fn: Any, signature: Signature | None = None, constants: Mapping[str, Any] | None = None, **options: Any
) -> "TritonKernel":
    """An `hcq.Kernel` that is launched as in Triton, `k[grid](*args, **keywords)`, and compiled on first use.

    `signature` has Triton's type for each parameter that is not constant, by name or in order: `"*fp32, *fp32, i32"`.
    Without one, types come from each call. `constants` and Triton's `options` serve all launches.
    """
    decorators = []
    while isinstance(fn, autotuner.Autotuner | autotuner.Heuristics):
        decorators.append(fn)
        fn = fn.fn
    if not isinstance(fn, triton.JITFunction) or fn.is_gluon():
        raise UsageError(f"kernel takes a @triton.jit function, not {type(fn).__name__}")
    constants = {} if constants is None else constants
    check_constants(fn, constants)
    check_options(fn, options)
    return TritonKernel(_Function(fn, signature, constants, options), decorators)


class _Function:
    """A function without its decorators, and all that has been compiled of it."""

    def __init__(
        self, fn: Any, signature: Signature | None, constants: Mapping[str, Any], options: dict[str, Any]
    ) -> None:
        self.fn = fn
        self.name: str = fn.__name__
        self.types = None if signature is None else read_signature(fn, signature, constants)
        self.constants = dict(constants)
        self.options = options
        self.defaults = {each.name: each.default for each in fn.params if each.has_default}
        self.positional = (
            [name for name in fn.arg_names if name not in constants] if self.types is None else [*self.types]
        )
        self._compiled: dict[Hashable, Compiled | CompileError | UsageError] = {}

    def bind(self, device: Device | None, grid: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        if len(args) > len(self.positional):
            raise UsageError(f"{self._heading()} takes {len(self.positional)} arguments, not {len(args)}")
        given = dict(zip(self.positional, args, strict=False))
        if twice := given.keys() & keywords.keys():
            raise UsageError(f"{self._heading()} got {min(twice)} both by position and by name")
        if device is None:
            buffer = next(buffers_in((*args, *map(keywords.get, self.positional[len(args) :]))), None)
            if buffer is None:
                raise UsageError(
                    f"no argument of {self.name} is a buffer, so upload arrays with device.array(), or name the "
                    "device: kernel.on(device)[grid](...)"
                )
            device = buffer.device
        call = Call(self.fn, device, grid, self.defaults, self.options | self.constants | given, self.options)
        return call.with_keywords(keywords) if keywords else call

    def prepare(self, call: Call) -> Ready:
        named, values = call.named, list[Any]()
        compiled = self.compiled(self.forms(named, values), call.keywords, call.device.arch)
        return compiled.prepare(call.device, call.grid(named) if callable(call.grid) else call.grid, values)

    def forms(self, named: Mapping[str, Any], values: list[Any], *, specialize: bool = True) -> tuple[Form, ...]:
        """Adds to `values` those that the launch passes."""
        forms: list[Form] = []
        for parameter in self.fn.params:
            name = parameter.name
            if name not in named:
                raise self._lacking(named)
            value, what = named[name], f"{name} of {self.name}"
            if parameter.is_constexpr or name in self.constants:
                forms.append(constant(value, what))
            elif self.types is None:
                forms.append(infer(parameter, value, what, values, specialize=specialize))
            else:
                forms.append(self.types[name])
                values.append(value)
        return tuple(forms)

    def compiled(self, forms: tuple[Form, ...], keywords: Mapping[str, Any], arch: str) -> Compiled:
        """A failure is remembered too, since the autotuner meets it again for each key."""
        options = {name: pinned(value, name) for name, value in keywords.items() if name in OPTIONS}
        key = arch, forms, *options, *map(fingerprint, options.values())
        if key not in self._compiled:
            check_options(self.fn, options)
            try:
                self._compiled[key] = Compiled(self.fn, forms, options, arch)
            except (CompileError, UsageError) as error:
                self._compiled[key] = type(error)(*error.args)  # without the traceback, which holds the call's buffers
                raise
        known = self._compiled[key]
        if not isinstance(known, Compiled):
            raise type(known)(*known.args)
        for (name, _), (value, scope) in self.fn.used_global_vals.items():
            if scope.get(name) is not value and scope.get(name) != value:
                raise UsageError(f"the global {name} has changed since {self.name} was compiled; make it a parameter")
        return known

    def _heading(self) -> str:
        return f"{self.name}({', '.join(self.positional)})"

    def _lacking(self, named: Mapping[str, Any]) -> UsageError:
        missing = ", ".join(name for name in self.fn.arg_names if name not in named)
        count, given = len(self.positional), sum(name in named for name in self.positional)
        if given < count:
            return UsageError(f"{self._heading()} takes {count} arguments, not {given}: it lacks {missing}")
        return UsageError(f"the constants of {self.name} lack a value for {missing}")


class TritonKernel(Kernel):
    """Triton chooses the block and the shared memory, so `k[a, b]` is a grid of two dimensions.

    With a signature and all constants it has one form, which is a kernel like any other and launches natively. Every
    other call goes through Python, to the kernel that was compiled for it.
    """

    def __init__(self, function: _Function, decorators: Sequence[Any]) -> None:
        self._set_up(function.name, None, None)
        self._function = function
        self._decorators = decorators
        self._block: int = WARP * (function.options.get("num_warps") or _DEFAULT_WARPS)
        self._prepare: Prepare = function.prepare
        for each in reversed(decorators):
            self._prepare = (Heuristics if isinstance(each, autotuner.Heuristics) else Autotuner)(each, self._prepare)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return core.Kernel.__getitem__(self, (grid, self._block))

    @property
    def best_config(self) -> Any:
        """The `triton.Config` of the last launch, under `@triton.autotune`; None before that."""
        return next((each.best_config for each in self._decorators if hasattr(each, "best_config")), None)

    def on(self, device: Device, *, cluster: Any = None, cooperative: bool = False) -> "_Placed":
        """Name the device, as in `k.on(device)[grid](*args)`."""
        if cluster is not None:
            raise UsageError(f"Triton compiles a kernel for its cluster; give {self.name} the option num_ctas")
        return _Placed(
            self._cooperative if check_grouping(None, cooperative).cooperative else self, _check_device(device)
        )

    @functools.cached_property
    def _cooperative(self) -> "TritonKernel":
        function = copy.copy(self._function)
        function.options = function.options | {"launch_cooperative_grid": True}
        return TritonKernel(function, self._decorators)

    def _launch(
        self, configuration: Any, args: tuple[Any, ...], keywords: dict[str, Any] | None, device: Device | None = None
    ) -> None:
        if configuration is None:
            raise UsageError(f"launch a Triton kernel as {self.name}[grid](...)")
        function = self._function
        ready = self._prepare(function.bind(device, configuration[0], args, keywords or {}))
        is_fixed = function.types is not None and not self._decorators and not keywords
        if is_fixed and ready.compiled.is_plain:
            Kernel._launch(self, (ready.grid, None), tuple(ready.arguments), None, ready.device)
        else:
            ready.run()

    def load(self, device: Device) -> "TritonKernel":
        self._fixed(_check_device(device).arch).kernel.load(device)
        return self

    def _program_for(self, device: Device, args: Sequence[Any]) -> Program:
        """Compiled for the types of the arguments alone, since `update_exec` may bring other values."""
        function = self._function
        if function.types is not None or self._decorators or not isinstance(args, tuple | list):
            return self._program(device)
        values: list[Any] = []
        forms = function.forms(function.bind(device, None, args, {}).named, values, specialize=False)
        compiled = function.compiled(forms, function.options, device.arch)
        if len(values) != len(args) or any(isinstance(each, tuple) for each in args):
            raise UsageError(f"a queue passes all arguments of {self.name} as they are; put the rest in `constants`")
        return self._plain(compiled).kernel._program(device)

    def _variant_for(self, arch: str) -> Variant:
        return self._plain(self._fixed(arch)).variant

    def _fixed(self, arch: str) -> Compiled:
        function = self._function
        if function.types is None or self._decorators:
            raise UsageError(
                f"{self.name} is compiled for each call's arguments; launch or capture it, or else give kernel() a "
                "function without autotune and heuristics, a signature and all constants"
            )
        named = function.defaults | function.options | function.constants | dict.fromkeys(function.types)
        return function.compiled(function.forms(named, []), function.options, arch)

    def _plain(self, compiled: Compiled) -> Compiled:
        if not compiled.is_plain:
            raise UsageError(
                f"a queue cannot record {self.name}, which has tensor descriptors or num_ctas; capture it in a graph"
            )
        return compiled


class _Placed(Placed):
    __slots__ = ()
    _kernel: TritonKernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return super().__getitem__((grid, self._kernel._block))
