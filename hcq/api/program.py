"""A kernel as loaded on one GPU: checking a launch of it, and encoding one."""

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hcq.api.buffer import Buffer, refuse_other_than_buffer
from hcq.api.scalars import element_type, is_floating, to_bits, to_number
from hcq.api.work import Argument
from hcq.compiler.binary import KernelCode, Module
from hcq.compiler.signature import ParameterType
from hcq.encoding.expression import Expr, Operand, Slot, are_integers, bounded, less, maximum, require
from hcq.errors import UsageError
from hcq.hal.backend import Dimensions, Launch, are_constant
from hcq.hal.system import PAGE, align_up
from hcq.native import core
from hcq.runtime.allocator import Allocation
from hcq.runtime.executable import CommandBuffer, Linker, Resource
from hcq.runtime.runtime import Agent, Runtime, refuse_unreachable

_POINTER_BYTES = 8
_REMEMBERED_GEOMETRIES = 1024
_UNSIGNED_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel compiled for one architecture. Without `types`, only the sizes of its parameters are known."""

    name: str
    binary: bytes
    module: Module
    code: KernelCode
    types: tuple[ParameterType, ...] | None
    # What a compiler such as Triton settles, and CUDA C++ leaves to the launch:
    block: int | None = None  # the only number of threads that it works with
    shared: int = 0  # the least dynamic shared memory
    trailing_zeros: int = 0  # the number of last parameters that are always zero
    multiples: tuple[int, ...] = ()  # by parameter: what the code takes an address or an integer to be a multiple of


class KernelParameter:
    def __init__(self, what: str, offset: int, size: int, type_: ParameterType | None) -> None:
        self.what = what
        self.offset = offset
        self.size = size
        self.type = type_
        self.is_pointer = type_ is not None and type_.kind == "pointer"
        self.may_be_buffer = self.is_pointer or (type_ is None and size == _POINTER_BYTES)
        self.is_written = type_ is None or not type_.const


Geometry = tuple[Dimensions, Dimensions, Operand, Sequence[Operand]]


class Program:
    def __init__(self, runtime: Runtime, agent: Agent, variant: Variant, memory: Allocation) -> None:
        """`memory` holds the variant's module, and is shared by the programs of all its kernels."""
        self.runtime = runtime
        self.agent = agent
        self.variant = variant
        self.name = variant.name
        self.memory = memory
        self.address = align_up(memory.address, PAGE)
        self.parameters = [
            KernelParameter(
                f"argument {index} of {self.name}",
                each.offset,
                each.size,
                (variant.types and variant.types[index]) or None,
            )
            for index, each in enumerate(variant.code.parameters)
        ]
        self._given = self.parameters[: len(self.parameters) - variant.trailing_zeros]
        self._buffer_types = tuple(Buffer if parameter.may_be_buffer else None for parameter in self._given)
        self.has_state = variant.module.has_state
        self.buffer_positions = [  # each with whether it may be written
            (index, parameter.is_written) for index, parameter in enumerate(self.parameters) if parameter.may_be_buffer
        ]
        self.may_hide_addresses = any(
            parameter.size >= _POINTER_BYTES and not parameter.is_pointer for parameter in self.parameters
        )
        self._numbers = [
            (index, parameter.type, parameter.what)
            for index, parameter in enumerate(self.parameters)
            if parameter.type and _is_number(parameter.type)
        ]
        self._packing = _packing(self.parameters)
        self._geometries: dict[tuple[Dimensions, Dimensions, Operand], Geometry] = {}  # that have passed

    def check_geometry(self, grid: Any, block: Any, shared: Any = 0) -> Geometry:
        """Returns the three, and the conditions on them that could not be settled yet."""
        is_flat = int is type(grid) is type(block) is type(shared)
        if is_flat and (known := self._geometries.get(((grid, 1, 1), (block, 1, 1), shared))):
            return known
        block = self.variant.block if block is None else block
        sizes = _dimensions(grid, "grid"), _dimensions(block, "block"), _count(shared, "shared_bytes")
        if not are_constant(*sizes):
            return self._check_limits(*sizes)
        if (known := self._geometries.get(sizes)) is None:
            if len(self._geometries) >= _REMEMBERED_GEOMETRIES:
                self._geometries.clear()
            known = self._geometries[sizes] = self._check_limits(*sizes)
        return known

    def _check_limits(self, grid: Dimensions, block: Dimensions, shared: Operand) -> Geometry:
        limits, code, name = self.agent.gpu.limits, self.variant.code, self.name
        fixed = self.variant.block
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
        return grid, block, shared, [condition for condition in conditions if isinstance(condition, Expr)]

    def normalize(self, arguments: Sequence[object]) -> tuple[Any, ...]:
        """The arguments as the native core takes them: buffers within reach, Python numbers and bytes."""
        if not isinstance(arguments, (tuple, list)):
            raise UsageError(f"the arguments of {self.name} come in a list or tuple, not {type(arguments).__name__}")
        if len(arguments) != len(self._given):
            listed = ", ".join(str(parameter.type or f"{parameter.size} bytes") for parameter in self._given)
            raise UsageError(f"{self.name}({listed}) takes {len(self._given)} arguments, not {len(arguments)}")
        normalized = list(given := tuple(arguments))
        for index in self.runtime.context.doubtful(given, self._buffer_types, self.agent.bit):
            normalized[index] = self._normalize(self._given[index], given[index])
        return tuple(normalized)

    def to_bits(self, normalized: tuple[Any, ...]) -> tuple[Argument, ...]:
        """One for every parameter, the trailing zeros too."""
        if not self._numbers and not self.variant.trailing_zeros:
            return normalized
        bits = [*normalized, *[0] * self.variant.trailing_zeros]
        for index, type_, what in self._numbers:
            bits[index] = to_bits(bits[index], type_, what)
        return tuple(bits)

    def encode(
        self,
        commands: CommandBuffer,
        label: str,
        grid: Dimensions,
        block: Dimensions,
        shared: Operand,
        bits: Sequence[Operand | bytes],
    ) -> int:
        """Buffers are given by address. Returns the offset of the arguments in the image."""
        data = commands.out.data
        start = commands.compute.launch(Launch(self.variant.code, self.address, grid, block, shared))
        commands.launches.append(label)
        for condition in self._check_multiples(bits) if self.variant.multiples else ():
            data.slots.index(condition)
        if self._packing and are_integers(bits):
            self._packing.pack_into(data.content, start, *bits)
            return start
        for parameter, value in zip(self.parameters, bits, strict=True):
            if isinstance(value, bytes):
                data.write(start + parameter.offset, value)
            else:
                data.store(start + parameter.offset, parameter.size, value)
        return start

    def record(self, linker: Linker, commands: CommandBuffer, label: str, suffix: str = "") -> None:
        """Encode a launch that is all slots, for the parameters (grid, block, shared, arguments)."""
        geometry = linker.dimensions("grid"), linker.dimensions("block"), linker.integer("shared")
        linker.declare(core.SEQUENCE, size=len(self._given))
        slots = [self._declare(linker, commands, parameter, parameter.what + suffix) for parameter in self._given]
        grid, block, shared, conditions = self.check_geometry(*geometry)
        for condition in (*conditions, *self._check_multiples([chunks[0] for chunks in slots])):
            linker.slots.index(condition)
        bits = [
            to_bits(chunks[0], parameter.type, parameter.what) if parameter.type and _is_number(parameter.type) else b""
            for parameter, chunks in zip(self._given, slots, strict=True)
        ]
        start = self.encode(commands, label, grid, block, shared, [*bits, *[0] * self.variant.trailing_zeros])
        for parameter, chunks, value in zip(self._given, slots, bits, strict=True):
            if isinstance(value, bytes):
                for offset, chunk in zip(range(0, parameter.size, 8), chunks, strict=True):
                    linker.data.store(start + parameter.offset + offset, min(8, parameter.size - offset), chunk)
        linker.kept.add(self)

    def _check_multiples(self, bits: Sequence[Operand | bytes]) -> list[Expr]:
        """Returns the conditions that could not be settled yet."""
        conditions = [
            require(less(value % multiple, 1), f"{parameter.what} must be a multiple of {multiple}{_advice(parameter)}")
            for parameter, multiple, value in zip(self.parameters, self.variant.multiples, bits, strict=False)
            if multiple > 1 and not isinstance(value, bytes)
        ]
        return [condition for condition in conditions if isinstance(condition, Expr)]

    def _declare(self, linker: Linker, commands: CommandBuffer, parameter: KernelParameter, what: str) -> list[Slot]:
        type_ = parameter.type
        if type_ and _is_number(type_):
            slots = [Slot(what, is_float=is_floating(type_))]
            linker.declare(core.REAL if is_floating(type_) else core.INTEGER, *slots)
            return slots
        slots = [Slot(what) for _ in range(0, parameter.size, 8)]
        linker.declare(
            core.ADDRESS if parameter.is_pointer else core.BYTES,
            *slots,
            size=parameter.size,
            resource=Resource(what, commands.bit, parameter.is_pointer) if parameter.may_be_buffer else None,
            needs=self.agent.bit,
            exact_type=Buffer,
        )
        return slots

    def _normalize(self, parameter: KernelParameter, value: Any) -> Any:
        what = parameter.what
        if parameter.may_be_buffer and isinstance(value, Buffer):
            value._check(what, self.runtime)
            root, agent = value._root, self.agent
            if isinstance(root, Allocation):
                if not root.reach & agent.bit:
                    self.runtime.map_for(root, agent, what)
            elif not root.host and not agent.reaches(root.device._agent):
                refuse_unreachable(what, root.device._agent, agent)
            return value
        if parameter.is_pointer:
            refuse_other_than_buffer(value, what)
        return (
            to_number(value, parameter.type, what)
            if parameter.type and _is_number(parameter.type)
            else _untyped(parameter, value)
        )


def _is_number(type_: ParameterType) -> bool:
    return type_.kind not in ("pointer", "bytes")


def _packing(parameters: Sequence[KernelParameter]) -> struct.Struct | None:
    """Stores all arguments in one step, if each is a pointer or a number of a known type."""
    codes, end = "<", 0
    for parameter in parameters:
        offset, size, type_ = parameter.offset, parameter.size, parameter.type
        if type_ is None or size not in _UNSIGNED_CODES or offset != align_up(end, size):
            return None
        code = _UNSIGNED_CODES[size]
        codes += "x" * (offset - end) + (code.lower() if type_.kind == "signed" else code)
        end = offset + size
    return struct.Struct(codes)


def _advice(parameter: KernelParameter) -> str:
    if parameter.is_pointer:
        return " in its address; copy this view to a new buffer"
    return ", since it was compiled for those"


def _untyped(parameter: KernelParameter, value: Any) -> bytes | Operand:
    """A struct, or a scalar whose type only the caller knows."""
    if isinstance(value, Slot) and value.numpy_type and parameter.type is None:
        type_ = element_type(np.dtype(value.numpy_type))
        if type_ and type_.size == parameter.size:
            value.needs_numpy_type = True
            return to_bits(value, type_, parameter.what)
    is_plain = isinstance(value, np.generic) or (
        isinstance(value, np.ndarray) and (parameter.type or value.dtype.names)
    )
    if is_plain and not value.dtype.hasobject:
        value = value.astype(value.dtype.newbyteorder("=")).tobytes()
    if isinstance(value, bytes | bytearray) and len(value) == parameter.size:
        return bytes(value)
    given = f"{len(value)} bytes" if isinstance(value, bytes | bytearray) else type(value).__name__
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
    if type(value) is int or (isinstance(value, Expr) and not value.is_float):
        return value
    if not isinstance(value, int | np.integer):
        raise UsageError(f"{what} takes integers, not {value!r}")
    return operator.index(value)


def _dimensions(value: Any, what: str) -> Dimensions:
    if type(value) is int:
        return value, 1, 1
    if not isinstance(value, list | tuple):
        return _count(value, what), 1, 1
    if not 1 <= len(value) <= 3:
        raise UsageError(f"{what} has one to three dimensions, not {len(value)}")
    x, y, z, *_ = *[_count(each, what) for each in value], 1, 1
    return x, y, z
