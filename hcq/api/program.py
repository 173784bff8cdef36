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
from hcq.runtime.executable import Cell, Linker, Stream
from hcq.runtime.runtime import Runtime, Unit, refuse_unreachable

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
    hidden: int = 0  # the number of last parameters that are always zero
    multiples: tuple[int, ...] = ()  # by parameter: what the code takes an address or an integer to be a multiple of


class Formal:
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
    def __init__(self, runtime: Runtime, unit: Unit, variant: Variant, memory: Allocation) -> None:
        """`memory` holds the variant's module, and is shared by the programs of all its kernels."""
        self.runtime = runtime
        self.unit = unit
        self.variant = variant
        self.name = variant.name
        self.memory = memory
        self.address = align_up(memory.address, PAGE)
        self.formals = [
            Formal(
                f"argument {index} of {self.name}",
                each.offset,
                each.size,
                (variant.types and variant.types[index]) or None,
            )
            for index, each in enumerate(variant.code.parameters)
        ]
        self._given = self.formals[: len(self.formals) - variant.hidden]
        self._buffer_types = tuple(Buffer if formal.may_be_buffer else None for formal in self._given)
        self.has_state = variant.module.has_state
        self.buffer_positions = [  # each with whether it may be written
            (index, formal.is_written) for index, formal in enumerate(self.formals) if formal.may_be_buffer
        ]
        self.may_hide_addresses = any(
            formal.size >= _POINTER_BYTES and not formal.is_pointer for formal in self.formals
        )
        self._numbers = [
            (index, formal.type, formal.what)
            for index, formal in enumerate(self.formals)
            if formal.type and _is_number(formal.type)
        ]
        self._packing = _packing(self.formals)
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
        limits, code, name = self.unit.gpu.limits, self.variant.code, self.name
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
            listed = ", ".join(str(formal.type or f"{formal.size} bytes") for formal in self._given)
            raise UsageError(f"{self.name}({listed}) takes {len(self._given)} arguments, not {len(arguments)}")
        normalized = list(given := tuple(arguments))
        for index in self.runtime.context.doubtful(given, self._buffer_types, self.unit.bit):
            normalized[index] = self._normalize(self._given[index], given[index])
        return tuple(normalized)

    def to_bits(self, normalized: tuple[Any, ...]) -> tuple[Argument, ...]:
        """One for every parameter, the hidden ones too."""
        if not self._numbers and not self.variant.hidden:
            return normalized
        bits = [*normalized, *[0] * self.variant.hidden]
        for index, type_, what in self._numbers:
            bits[index] = to_bits(bits[index], type_, what)
        return tuple(bits)

    def encode(
        self,
        stream: Stream,
        label: str,
        grid: Dimensions,
        block: Dimensions,
        shared: Operand,
        bits: Sequence[Operand | bytes],
    ) -> int:
        """Buffers are given by address. Returns the offset of the arguments in the image."""
        data = stream.out.data
        start = stream.compute.launch(Launch(self.variant.code, self.address, grid, block, shared))
        stream.launches.append(label)
        for condition in self._check_multiples(bits) if self.variant.multiples else ():
            data.slots.index(condition)
        if self._packing and are_integers(bits):
            self._packing.pack_into(data.content, start, *bits)
            return start
        for formal, value in zip(self.formals, bits, strict=True):
            if isinstance(value, bytes):
                data.write(start + formal.offset, value)
            else:
                data.store(start + formal.offset, formal.size, value)
        return start

    def record(self, linker: Linker, stream: Stream, label: str, suffix: str = "") -> None:
        """Encode a launch that is all slots, for the parameters (grid, block, shared, arguments)."""
        geometry = linker.dimensions("grid"), linker.dimensions("block"), linker.integer("shared")
        linker.declare(core.SEQUENCE, size=len(self._given))
        slots = [self._declare(linker, stream, formal, formal.what + suffix) for formal in self._given]
        grid, block, shared, conditions = self.check_geometry(*geometry)
        for condition in (*conditions, *self._check_multiples([chunks[0] for chunks in slots])):
            linker.slots.index(condition)
        bits = [
            to_bits(chunks[0], formal.type, formal.what) if formal.type and _is_number(formal.type) else b""
            for formal, chunks in zip(self._given, slots, strict=True)
        ]
        start = self.encode(stream, label, grid, block, shared, [*bits, *[0] * self.variant.hidden])
        for formal, chunks, value in zip(self._given, slots, bits, strict=True):
            if isinstance(value, bytes):
                for offset, chunk in zip(range(0, formal.size, 8), chunks, strict=True):
                    linker.data.store(start + formal.offset + offset, min(8, formal.size - offset), chunk)
        linker.kept.add(self)

    def _check_multiples(self, bits: Sequence[Operand | bytes]) -> list[Expr]:
        """Returns the conditions that could not be settled yet."""
        conditions = [
            require(less(value % multiple, 1), f"{formal.what} must be a multiple of {multiple}{_advice(formal)}")
            for formal, multiple, value in zip(self.formals, self.variant.multiples, bits, strict=False)
            if multiple > 1 and not isinstance(value, bytes)
        ]
        return [condition for condition in conditions if isinstance(condition, Expr)]

    def _declare(self, linker: Linker, stream: Stream, formal: Formal, what: str) -> list[Slot]:
        type_ = formal.type
        if type_ and _is_number(type_):
            slots = [Slot(what, is_float=is_floating(type_))]
            linker.declare(core.REAL if is_floating(type_) else core.INTEGER, *slots)
            return slots
        slots = [Slot(what) for _ in range(0, formal.size, 8)]
        linker.declare(
            core.ADDRESS if formal.is_pointer else core.BYTES,
            *slots,
            size=formal.size,
            cell=Cell(what, stream.bit, formal.is_pointer) if formal.may_be_buffer else None,
            needs=self.unit.bit,
            exact_type=Buffer,
        )
        return slots

    def _normalize(self, formal: Formal, value: Any) -> Any:
        what = formal.what
        if formal.may_be_buffer and isinstance(value, Buffer):
            value._check(what, self.runtime)
            root, unit = value._root, self.unit
            if isinstance(root, Allocation):
                if not root.reach & unit.bit:
                    self.runtime.expose(root, unit, what)
            elif not root.host and not unit.reaches(root.device._unit):
                refuse_unreachable(what, root.device._unit, unit)
            return value
        if formal.is_pointer:
            refuse_other_than_buffer(value, what)
        return (
            to_number(value, formal.type, what) if formal.type and _is_number(formal.type) else _untyped(formal, value)
        )


def _is_number(type_: ParameterType) -> bool:
    return type_.kind not in ("pointer", "bytes")


def _packing(formals: Sequence[Formal]) -> struct.Struct | None:
    """Stores all arguments in one step, if each is a pointer or a number of a known type."""
    codes, end = "<", 0
    for formal in formals:
        offset, size, type_ = formal.offset, formal.size, formal.type
        if type_ is None or size not in _UNSIGNED_CODES or offset != align_up(end, size):
            return None
        code = _UNSIGNED_CODES[size]
        codes += "x" * (offset - end) + (code.lower() if type_.kind == "signed" else code)
        end = offset + size
    return struct.Struct(codes)


def _advice(formal: Formal) -> str:
    if formal.is_pointer:
        return " in its address; copy this view to a new buffer"
    return ", since it was compiled for those"


def _untyped(formal: Formal, value: Any) -> bytes | Operand:
    """A struct, or a scalar whose type only the caller knows."""
    if isinstance(value, Slot) and value.numpy_type and formal.type is None:
        type_ = element_type(np.dtype(value.numpy_type))
        if type_ and type_.size == formal.size:
            value.needs_numpy_type = True
            return to_bits(value, type_, formal.what)
    is_plain = isinstance(value, np.generic) or (isinstance(value, np.ndarray) and (formal.type or value.dtype.names))
    if is_plain and not value.dtype.hasobject:
        value = value.astype(value.dtype.newbyteorder("=")).tobytes()
    if isinstance(value, bytes | bytearray) and len(value) == formal.size:
        return bytes(value)
    given = f"{len(value)} bytes" if isinstance(value, bytes | bytearray) else type(value).__name__
    if formal.type is not None:
        raise UsageError(f"{formal.what} is a struct of {formal.size} bytes: give bytes or a numpy record, not {given}")
    raise UsageError(
        f"{formal.what} has {formal.size} bytes and no known type: give {'a buffer or ' * (formal.size == 8)}a numpy "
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
