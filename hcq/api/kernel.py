"""Kernels: from source or a binary, loaded on each GPU at first use."""

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy.typing as npt

from hcq.api import compiler, work
from hcq.api.binaries import CompiledKernel
from hcq.api.buffer import Buffer, check_dtype
from hcq.api.grouping import Grouping, check_grouping
from hcq.api.program import Program, Variant
from hcq.api.tensor_map import TensorMap
from hcq.compiler import mangling, unit
from hcq.compiler.unit import AnyPath, Defines, Unit
from hcq.errors import UsageError
from hcq.native import core
from hcq.runtime.executable import Executable

if TYPE_CHECKING:
    from hcq.api.device import Device


class Kernel(core.Kernel):
    """Launch it as `kernel[grid, block](*args)` or `kernel[grid, block, shared_bytes](*args)`."""

    def __init__(
        self,
        source: str,
        name: str,
        *,
        include_dirs: Iterable[AnyPath] = (),
        defines: Defines | None = None,
        options: Iterable[str] = (),
    ) -> None:
        """`source` is CUDA C++ device code, compiled for each architecture on first use, AMD too.

        Its headers are read now. `options` go to the compiler.
        """
        if not isinstance(source, str) or not isinstance(name, str):
            raise UsageError("Kernel takes source and a name as text; for compiled code use Kernel.from_binary")
        self._set_up(name, unit.from_text(source, include_dirs, defines, options), None)

    @classmethod
    def from_file(
        cls,
        path: AnyPath,
        name: str,
        *,
        include_dirs: Iterable[AnyPath] = (),
        defines: Defines | None = None,
        options: Iterable[str] = (),
    ) -> Self:
        """As `Kernel`, from a file, whose folder is searched for its headers. Host code in it is left out."""
        kernel = cls.__new__(cls)
        kernel._set_up(_check_name(name), unit.from_file(path, include_dirs, defines, options), None)
        return kernel

    @classmethod
    def from_binary(cls, binary: bytes | str | os.PathLike[str], name: str, signature: str | None = None) -> Self:
        """Load a cubin, PTX, a fat binary, an AMD code object or an offload bundle; each device gets what suits it.

        `signature` reads like `"float*, const float*, int"`.
        """
        compiled = CompiledKernel(binary, _check_name(name), signature)
        kernel = cls.__new__(cls)
        kernel._set_up(name, None, compiled.only or compiled)
        return kernel

    @classmethod
    def _from_variant(cls, variant: Variant) -> Self:
        kernel = cls.__new__(cls)
        kernel._set_up(variant.name, None, variant)
        return kernel

    def _set_up(self, name: str, source: Unit | None, variant: Variant | CompiledKernel | None) -> None:
        self.name = name
        self._source = source
        self._variant = variant
        self._programs: dict[int, Program] = {}
        self._executables: dict[Hashable, Executable] = {}
        self._grouped: dict[Grouping, _Grouped] = {}
        super().__init__(self._executables, None)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(f"a launch needs its grid and block: {self.name}[grid, block](...)")

    def on(self, device: "Device", *, cluster: Any = None, cooperative: bool = False) -> core.Kernel:
        """Name the device, as in `kernel.on(device)[grid, block](*args)`.

        `cluster` groups the grid's blocks, on sm_90 and later. A `cooperative` launch may use `grid.sync()`.
        """
        if cluster is None and cooperative is False:
            return Placed(self, _check_device(device))
        if (grouping := check_grouping(cluster, cooperative)) not in self._grouped:
            self._grouped[grouping] = _Grouped(self, grouping)
        return Placed(self._grouped[grouping], _check_device(device))

    def load(self, device: "Device") -> Self:
        """Compile and upload now what the first launch on this device would."""
        self._program(_check_device(device))
        return self

    def variable(self, device: "Device", name: str, dtype: npt.DTypeLike) -> Buffer:
        """A one-dimensional buffer over a `__device__` or `__constant__` variable of this kernel's source or binary."""
        if not isinstance(name, str):
            raise UsageError(f"a variable's name is text, not {type(name).__name__}")
        element, program = check_dtype(dtype), self._program(_check_device(device))
        program.runtime.monitor.check()
        variables = program.variant.module.variables
        symbols = list(variables)
        if self._source and symbols:
            symbols = compiler.without_const(self._source, device.arch, symbols)
        place = variables[mangling.find_variable(name, symbols)]
        length, rest = divmod(len(place), element.itemsize)
        if rest:
            raise UsageError(
                f"the variable {name} has {len(place):,} bytes, which is no whole number of {element} "
                f"({element.itemsize} bytes); give the type of its elements, or uint8"
            )
        image = device._modules.reach(program.memory, program.variant, self._source.digest if self._source else None)
        return Buffer(image.reinterpret((length,), element, place.start))

    def _program(self, device: "Device") -> Program:
        runtime, agent = device._runtime, device._agent
        if program := self._programs.get(agent.device_id):
            return program
        runtime.monitor.check()
        program = self._load(device)
        program.executables = self._executables
        runtime.dependents.add(self)
        return self._programs.setdefault(agent.device_id, program)

    def _program_for(self, device: "Device", args: Sequence[Any]) -> Program:
        """For a queue's command with these arguments."""
        return self._program(device)

    def _load(self, device: "Device") -> Program:
        variant = self._variant_for(device.arch)
        device._runtime.provide_scratch(device._agent, variant.code, self.name)
        program = Program(device, variant, device._modules.load(variant, self._source.digest if self._source else None))
        device._runtime.system.name_code(program.address + variant.code.entry, self.name)
        return program

    def _variant_for(self, arch: str) -> Variant:
        if self._source is not None:
            built = compiler.build(self._source, self.name, arch)
            module = compiler.parse(built.binary)
            return Variant(self.name, built.binary, module, module.kernel(built.symbol), built.types)
        if isinstance(self._variant, CompiledKernel):
            return self._variant.variant_for(arch)
        assert self._variant is not None
        if not self._variant.module.runs_on(arch):
            raise UsageError(f"{self.name} was compiled for {self._variant.module.arch}, and cannot run on {arch}")
        return self._variant

    def _forget(self, device_id: int) -> None:
        self._programs.pop(device_id, None)
        self._executables.pop(device_id, None)

    def _launch(
        self, configuration: Any, args: tuple[Any, ...], keywords: dict[str, Any] | None, device: "Device | None" = None
    ) -> None:
        """All that the native launcher leaves: first use, captures, conversions, a full ring, and errors."""
        if type(configuration) is not tuple or len(configuration) not in (2, 3):
            raise UsageError(f"launch a kernel as {self.name}[grid, block](...) or [grid, block, shared_bytes](...)")
        if keywords:
            raise UsageError(f"the arguments of {self.name} go by position, not by name ({', '.join(keywords)})")
        if device is None:
            for each in args:
                if type(each) is Buffer:
                    device = each._view.device
                    break
            else:
                device = self._device_of_others((*args, configuration[0]))
        program = self._programs.get(device._agent.device_id) or self._program(device)
        if type(configuration[0]) is Buffer:
            program = device._preparer.program_for(program)
        work.submit(node := program.check_launch(device, configuration, args))
        if capture := work.current.capture:
            capture.remember(node, configuration, args)

    def _device_of_others(self, values: tuple[Any, ...]) -> "Device":
        """Of a tensor map, or else of the grid."""
        for each in values:
            if type(buffer := each.buffer if type(each) is TensorMap else each) is Buffer:
                return buffer.device
        raise UsageError(f"no argument of {self.name} is a buffer, so name the device: kernel.on(device)[...](...)")


class _Grouped(Kernel):
    """Another kernel's code and variables, launched in clusters or cooperatively."""

    def __init__(self, kernel: Kernel, grouping: Grouping) -> None:
        self._set_up(kernel.name, None, None)
        self._kernel = kernel
        self._grouping = grouping

    def _load(self, device: "Device") -> Program:
        plain = self._kernel._program(device)
        return Program(device, replace(plain.variant, grouping=self._grouping), plain.memory)


class Placed(core.Kernel):
    __slots__ = ("_device", "_kernel")

    def __init__(self, kernel: Kernel, device: "Device") -> None:
        super().__init__(kernel._executables, device._agent.device_id)
        self._kernel = kernel
        self._device = device

    def __call__(self, *_: object, **__: object) -> NoReturn:
        self._kernel()

    def _launch(self, configuration: Any, args: tuple[Any, ...], keywords: dict[str, Any] | None) -> None:
        self._kernel._launch(configuration, args, keywords, self._device)


def _check_name(name: object) -> str:
    if not isinstance(name, str):
        raise UsageError(f"a kernel's name is text, not {type(name).__name__}")
    return name


def _check_device(device: Any) -> "Device":
    if not hasattr(device, "_eager"):
        raise UsageError(f"expected one device, such as devices[0], not {type(device).__name__}")
    return device  # type: ignore[no-any-return]
