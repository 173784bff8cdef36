"""A kernel as loaded on one GPU: checking a launch of it, and encoding one."""

import operator
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from hcq.api import work
from hcq.api.buffer import Buffer, check_buffer
from hcq.api.buffer_type import remember
from hcq.api.grouping import UNGROUPED, Grouping, choose_cluster, grouping_conditions
from hcq.api.nodes import Argument, Launch, MapWords, Mode
from hcq.api.scalars import element_type, from_bits, is_floating, to_bits, to_bytes, to_number, to_struct, to_wide_bits
from hcq.api.symbol import StandIn, Symbol, is_a, type_name, unwrap
from hcq.api.tensor_map import LAYOUT_BYTES, TensorMap
from hcq.api.view import View
from hcq.compiler.binary import KernelCode, Module
from hcq.compiler.signature import ParameterType
from hcq.encoding import tensor_map
from hcq.encoding.expression import Expr, Operand, Slot, bounded, less, maximum, require, where
from hcq.encoding.image import SlotTable
from hcq.errors import UsageError
from hcq.hal.backend import Dimensions, Dispatch, LaunchConfig, are_constant, constant_dispatch
from hcq.hal.system import PAGE, align_up
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import CommandBuffer, Executable, Linker, Resource
from hcq.runtime.runtime import refuse_unreachable

if TYPE_CHECKING:
    from hcq.api.device import Device

_POINTER_BYTES = 8
MISALIGNED = "in its address; copy this view to a new buffer"  # in the message of a call with such a view
_MAP_FIELDS = ["buffer", "_layout"]  # what the native core reads of a `TensorMap`


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel compiled for one architecture. Without `types`, only the sizes of its parameters are known."""

    name: str
    binary: bytes
    module: Module
    code: KernelCode
    types: tuple[ParameterType, ...] | None
    # What a compiler such as Triton settles, and CUDA C++ leaves to the launch:
    block: int | None = None  # the only number of threads that it works with, for which a launch may say 0
    shared: int = 0  # the least dynamic shared memory
    trailing_zeros: int = 0  # the number of last parameters that are always zero
    multiples: tuple[int, ...] = ()  # by parameter: what the code takes an address or an integer to be a multiple of
    grouping: Grouping = UNGROUPED


class KernelParameter:
    def __init__(self, what: str, offset: int, size: int, type_: ParameterType | None, may_be_map: bool) -> None:
        self.what = what
        self.offset = offset
        self.size = size
        self.type = type_
        self.is_pointer = type_ is not None and type_.kind == "pointer"
        self.may_be_buffer = self.is_pointer or (type_ is None and size == _POINTER_BYTES)
        self.may_be_map = may_be_map
        self.wide_integer = type_ if type_ and type_.kind in ("signed", "unsigned") and size > 8 else None
        self.number = type_ if type_ and type_.kind not in ("pointer", "bytes") and not self.wide_integer else None
        self.mode = Mode.READ if type_ and type_.const else Mode.WRITTEN


class Program:
    is_indirect = False
    meets_processes = False
    is_fenced = False  # it orders work with other processes, so a graph writes caches back and drops them around it

    def __init__(self, device: "Device", variant: Variant, memory: Allocation) -> None:
        """`memory` holds the variant's module, and is shared by the programs of all its kernels."""
        self.runtime = device._runtime
        self.agent = device._agent
        self.variant = variant
        self.name = variant.name
        self.memory = memory
        self.address = align_up(memory.address, PAGE)
        self.executables: dict[Hashable, Executable] = {}  # of eager launches, by device; its kernel shares this
        self.parameters = [
            KernelParameter(
                f"argument {index} of {self.name}", each.offset, each.size, type_, index in variant.code.tensor_maps
            )
            for index, (each, type_) in enumerate(zip_longest(variant.code.parameters, variant.types or ()))
        ]
        self.given = self.parameters[: len(self.parameters) - variant.trailing_zeros]
        self.has_data = variant.module.has_data
        self.modes = bytes(each.mode if each.may_be_buffer else Mode.UNUSED for each in self.parameters)
        self.map_positions = variant.code.tensor_maps
        cluster, cooperative = variant.grouping
        self.grouping = Grouping(choose_cluster(cluster, variant.code, self.agent, self.name), cooperative)
        self.grid_barrier = device._grid_barrier if cooperative else None
        self.uses_only_buffers = not (self.map_positions or self.grid_barrier or self.has_data)
        self.may_hide_addresses = any(each.size >= _POINTER_BYTES and not each.is_pointer for each in self.parameters)
        self.has_multiples = bool(variant.multiples)
        self.indirect: Program | None = None  # the same with its grid in a buffer, once a launch has asked for that
        self._zeros = (0,) * variant.trailing_zeros
        self._configs: dict[Hashable, LaunchConfig] = {}  # that have passed
        self._dispatches: dict[Hashable, Dispatch] = {}  # by the id of their config

    def check_launch(self, device: "Device", configuration: tuple[Any, ...], values: Any) -> Launch:
        return Launch(device, self, self.check_config(*configuration), self.check_arguments(values))

    def check_config(self, grid: Any, block: Any, shared: Any = 0) -> LaunchConfig:
        """Conditions on symbolic sizes go to the capture."""
        if core.is_plain_key(given := (grid, block, shared)) and (known := self._configs.get(given)):
            return known
        block = self.variant.block if block is None else block
        sizes = _dimensions(grid, "grid"), _dimensions(block, "block"), _count(shared, "shared_bytes")
        if are_constant(*sizes):
            config = self._configs.get(sizes) or self._check_limits(*sizes)[0]
            remember(self._configs, given if core.is_plain_key(given) else sizes, config)
            return config
        config, conditions = self._check_limits(*sizes)
        for condition in conditions:
            work.check(condition)
        return config

    def _check_limits(self, grid: Dimensions, block: Dimensions, shared: Operand) -> tuple[LaunchConfig, list[Expr]]:
        """Also returns the conditions that could not be settled yet."""
        limits, code, name = self.agent.gpu.limits, self.variant.code, self.name
        if fixed := self.variant.block:
            block = where(block[0], block[0], fixed), block[1], block[2]
        shared = maximum(shared, self.variant.shared) if self.variant.shared else shared
        conditions = [
            bounded(shared, 0, limits.shared_bytes - code.static_shared, f"the dynamic shared memory of {name}")
        ]
        for axis, blocks, threads, most_blocks, most_threads in zip(
            "xyz", grid, block, limits.grid, limits.block, strict=True
        ):
            conditions += (
                bounded(blocks, 0, most_blocks, f"grid.{axis} of {name}"),
                bounded(threads, 1, most_threads, f"block.{axis} of {name}"),
                bounded(blocks * threads, 0, limits.threads_in_dimension, f"grid.{axis} times block.{axis} of {name}"),
            )
        for axis, threads, required in zip("xyz", block, code.required_block, strict=False):
            conditions.append(bounded(threads, required, required, f"block.{axis} of {name}"))
        if fixed:
            conditions.append(bounded(block[0], fixed, fixed, f"block.x of {name}"))
        threads = block[0] * block[1] * block[2]
        conditions.append(bounded(threads, 1, code.max_threads, f"the number of threads in a block of {name}"))
        config = LaunchConfig(grid, block, shared)
        conditions += grouping_conditions(self.grouping, config, code, self.agent, name)
        return config, [each for each in conditions if isinstance(each, Expr)]

    def check_arguments(self, values: Sequence[object]) -> tuple[Argument, ...]:
        """One for every parameter, the trailing zeros too."""
        if not isinstance(values, (tuple, list)):
            raise UsageError(f"the arguments of {self.name} come in a list or tuple, not {type_name(values)}")
        if len(values) != len(self.given):
            listed = ", ".join(str(parameter.type or f"{parameter.size} bytes") for parameter in self.given)
            raise UsageError(f"{self.name}({listed}) takes {len(self.given)} arguments, not {len(values)}")
        arguments: list[Argument] = []
        runtime, bit = self.runtime, self.agent.bit
        for position, (parameter, value) in enumerate(zip(self.given, values, strict=True)):
            if type(value) is Buffer and parameter.may_be_buffer:
                view = value._check(parameter.what, runtime)
                arguments.append(view if view.root.reach & bit else self.check_reach(parameter, view))
            else:
                arguments.append(self.check_value(position, value))
        return tuple(arguments) + self._zeros

    def check_reach(self, parameter: KernelParameter, view: View) -> View:
        root, agent = view.root, self.agent
        if isinstance(root, Allocation):
            self.runtime.map_for(root, agent, parameter.what)
        elif root.host or agent.reaches(root.device._agent):
            root.reach |= agent.bit
        else:
            refuse_unreachable(parameter.what, root.device._agent, agent)
        return view

    def to_native(self, arguments: Sequence[Argument]) -> tuple[object, ...]:
        """Concrete arguments as the executable of `record` takes them."""
        return tuple(map(_to_native, self.given, arguments))

    def native_grid(self, grid: Any) -> object:
        """Likewise, and checked, the grid of a patch."""
        if type(grid) is Buffer:
            raise UsageError(f"{self.name} was recorded with a grid of numbers; record it with a buffer as its grid")
        return _dimensions(grid, "grid")

    def native_call(self, node: Launch) -> tuple[object, ...]:
        return *node.config, self.to_native(node.arguments)

    def encode(self, commands: CommandBuffer, config: LaunchConfig, arguments: tuple[object, ...]) -> None:
        """Views are given by address, unless the slot table has names for them. See also `require_multiples`."""
        commands.compute.launch(self.dispatch(config), arguments)

    def require_multiples(self, slots: SlotTable, arguments: Sequence[Any]) -> None:
        """Refuse what the code was not compiled for: now, or else whenever it is given. Views are given by address."""
        for parameter, multiple, value in zip(self.parameters, self.variant.multiples, arguments, strict=False):
            if multiple > 1 and not isinstance(value, bytes | tuple):
                message = f"{parameter.what} must be a multiple of {multiple}{_advice(parameter)}"
                if isinstance(condition := require(less(value % multiple, 1), message), Expr):
                    slots.index(condition)

    def record(self, linker: Linker, commands: CommandBuffer, label: str, suffix: str = "") -> None:
        """Encode a launch that is all slots. It binds the fields of a `LaunchConfig`, and then the arguments."""
        grid, last = self._declare_grid(linker, commands)
        config, conditions = self._check_limits(grid, linker.dimensions("block"), linker.integer("shared"))
        linker.declare(core.SEQUENCE, size=len(self.given))
        slots = [self._declare(linker, commands, parameter, parameter.what + suffix) for parameter in self.given]
        for condition in conditions:
            linker.slots.index(condition)
        arguments = [
            tuple(words) if len(words) > 1 else to_bits(words[0], each.number, each.what) if each.number else words[0]
            for each, words in zip(self.given, slots, strict=True)
        ]
        self.encode(commands, config, (*arguments, *self._zeros, *last))
        self.require_multiples(linker.slots, (*arguments, *self._zeros, *last))
        commands.name_launch(label)
        linker.kept.add(self.memory)

    def dispatch(self, config: LaunchConfig) -> Dispatch:
        if known := self._dispatches.get(id(config)):
            return known
        barrier = self.grid_barrier.address if self.grid_barrier else 0
        make = constant_dispatch if are_constant(*config) else Dispatch
        dispatch = make(self.variant.code, self.address, config, self.grouping.cluster, barrier)
        remember(self._dispatches, id(dispatch.config), dispatch)
        return dispatch

    def _declare_grid(self, linker: Linker, commands: CommandBuffer) -> tuple[Dimensions, tuple[Argument, ...]]:
        """Also returns the arguments that follow the kernel's own."""
        return linker.dimensions("grid"), ()

    def _declare(self, linker: Linker, commands: CommandBuffer, parameter: KernelParameter, what: str) -> list[Slot]:
        if type_ := parameter.number:
            slots = [Slot(what, is_float=is_floating(type_))]
            linker.declare(core.REAL if is_floating(type_) else core.INTEGER, *slots)
            return slots
        slots = [Slot(what) for _ in range(0, parameter.size, 8)]
        if parameter.may_be_map:
            linker.declare(core.SLOTS, size=len(_MAP_FIELDS), exact_type=TensorMap, expected=_MAP_FIELDS)
            buffer = Resource(what, commands.bit)
            linker.declare(core.BYTES, slots[0], size=8, resource=buffer, needs=self.agent.bit, exact_type=Buffer)
            linker.declare(core.BYTES, *slots[1:], size=LAYOUT_BYTES)
            return slots
        linker.declare(
            core.POINTER if parameter.is_pointer else core.BYTES,
            *slots,
            size=parameter.size,
            resource=Resource(what, commands.bit) if parameter.may_be_buffer else None,
            needs=self.agent.bit,
            exact_type=Buffer,
        )
        return slots

    def check_value(self, position: int, value: Any) -> Argument:
        """An argument that is not a buffer."""
        parameter = self.given[position]
        what = parameter.what
        if parameter.may_be_buffer:
            if type(value) is View:  # from hcq's own algorithms
                return self.check_reach(parameter, value)
            if value is None:
                return 0
            if parameter.is_pointer:
                check_buffer(value, what)
        if type(value) is TensorMap:
            return self._check_map(parameter, value)
        if type_ := parameter.number:
            return to_bits(to_number(value, type_, what), type_, what)
        if type_ := parameter.wide_integer:
            return to_wide_bits(to_number(value, type_, what), type_, what)
        return _untyped(parameter, value)

    def _check_map(self, parameter: KernelParameter, value: TensorMap) -> Argument:
        if not self.agent.gpu.limits.has_tensor_maps:
            raise UsageError(f"{self.agent} cannot use the tensor map in {parameter.what}; TMA needs sm_90 or later")
        if not parameter.may_be_map:
            raise UsageError(
                f"{parameter.what} cannot take a tensor map; declare it as `const __grid_constant__ CUtensorMap`, "
                f"which has {tensor_map.NBYTES} bytes and is aligned to {tensor_map.ALIGNMENT}"
            )
        view = check_buffer(value.buffer, f"the tensor map's buffer in {parameter.what}", self.runtime)
        words: MapWords = self.check_reach(parameter, view), *value._words()
        return words


def _to_native(parameter: KernelParameter, value: Argument) -> object:
    if isinstance(value, View):
        return value.span()
    if isinstance(value, tuple):
        view, *layout = value
        assert isinstance(view, View)
        return _MAP_FIELDS, view.span(), struct.pack(f"<{len(layout)}Q", *layout)
    if isinstance(value, bytes):
        return (_MAP_FIELDS, value[:8], value[8:]) if parameter.may_be_map else value
    assert isinstance(value, int)
    return from_bits(value, parameter.number) if parameter.number else None


def _advice(parameter: KernelParameter) -> str:
    if parameter.is_pointer:
        return f" {MISALIGNED}"
    return ", since it was compiled for those"


def _untyped(parameter: KernelParameter, value: Any) -> Argument:
    """A struct, or a scalar whose type only the caller knows."""
    sample = value._sample if is_a(value, StandIn) else value
    if is_a(value, Symbol):
        number, type_ = unwrap(value), element_type(sample.dtype) if hasattr(sample, "dtype") else None
        if type_ and type_.size == parameter.size:
            if isinstance(number, Slot) and number.numpy_type:
                number.needs_numpy_type = True
            value._capture.ask_types()
            return to_bits(number, type_, parameter.what)
        if type_ is None and isinstance(sample, np.generic):
            value._refuse()
    else:
        is_ambiguous = type(sample) is complex or (isinstance(sample, np.ndarray) and not sample.dtype.names)
        if (parameter.type or not is_ambiguous) and (struct := to_struct(value, parameter.size)) is not None:
            return struct
    is_sized = isinstance(sample, bytes | bytearray | np.generic) or (parameter.type and isinstance(sample, np.ndarray))
    given = f"{len(to_bytes(sample))} bytes" if is_sized else type_name(sample)
    if parameter.type is not None:
        raise UsageError(
            f"{parameter.what} is a struct of {parameter.size} bytes: give bytes or a numpy record, not {given}"
        )
    buffer_or = "a buffer or " if parameter.size == _POINTER_BYTES else ""
    raise UsageError(
        f"{parameter.what} has {parameter.size} bytes and no known type: give {buffer_or}a numpy "
        f"scalar of that size, not {given}; or give Kernel.from_binary a signature"
    )


def _count(value: Any, what: str) -> Operand:
    if type(value) is int or (isinstance(value := unwrap(value), Expr) and not value.is_float):
        return value
    if not isinstance(value, int | np.integer):
        raise UsageError(f"{what} takes integers, not {value!r}")
    return operator.index(value)


def _dimensions(value: Any, what: str) -> Dimensions:
    if type(value) is int:
        return value, 1, 1
    if not isinstance(value := unwrap(value), list | tuple):
        return _count(value, what), 1, 1
    if not 1 <= len(value) <= 3:
        raise UsageError(f"{what} has one to three dimensions, not {len(value)}")
    x, y, z, *_ = *[_count(each, what) for each in value], 1, 1
    return x, y, z
