"""From a call's arguments to the code that is compiled for them."""

from collections.abc import Hashable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from hcq.api.device import Device
from hcq.errors import CompileError, UsageError
from hcq.interop.triton._arguments import Call, Form, buffers_in, check_descriptor, constant, fingerprint, infer
from hcq.interop.triton._captured import pinned
from hcq.interop.triton._compiler import Compiled, Ready
from hcq.interop.triton._signature import OPTIONS, Signature, Typed, check_options, read_signature


class Function:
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
        kinds = [fn.signature.parameters[name].kind for name in self.positional]
        self._variadic = kinds.index(Parameter.VAR_POSITIONAL) if Parameter.VAR_POSITIONAL in kinds else None
        self._compiled: dict[Hashable, Compiled | CompileError | UsageError] = {}

    def bind(self, device: Device | None, grid: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        if (start := self._variadic) is not None:
            args = (*args[:start], tuple(args[start:])) if len(args) >= start else args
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
                forms.append(typed := self.types[name])
                values.append(check_descriptor(value, typed, what) if typed.is_descriptor else value)
        return tuple(forms)

    def declared_forms(self, types: Mapping[str, Typed]) -> tuple[Form, ...]:
        """From the signature and the constants alone."""
        named = self.defaults | self.options | self.constants | dict(types)
        if any(name not in named for name in self.fn.arg_names):
            raise self._lacking(named)
        return tuple(types.get(name) or constant(named[name], name) for name in self.fn.arg_names)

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
