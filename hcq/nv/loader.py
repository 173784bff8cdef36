"""Cubins of CUDA 12 and 13."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from hcq.compiler import mangling
from hcq.compiler.binary import KernelCode, Module, ParameterLayout
from hcq.compiler.elf import Elf, ElfSection, Field, Image, Relocation, Symbol, refusing_damage, round_up
from hcq.encoding import tensor_map
from hcq.errors import UsageError
from hcq.nv import stand_ins
from hcq.nv.attributes import Attribute, by_function, records, to_number
from hcq.nv.constant_reads import constant_reads, reads_grid_barrier
from hcq.nv.stand_ins import StandIn

TENSOR_MEMORY_MARKS = (Attribute.ENTRY_FRAGMENTS, Attribute.TCGEN05_ONE_BLOCK, Attribute.TCGEN05_TWO_BLOCKS)


RELOCATIONS: dict[int, tuple[Field, ...]] = {
    0x02: (Field(64),),  # R_CUDA_64
    0x04: (Field(64),),  # R_CUDA_G64
    0x38: (Field(32, position=32),),  # R_CUDA_ABS32_LO_32
    0x39: (Field(32, drop=32, position=32),),  # R_CUDA_ABS32_HI_32
    0x3A: (Field(47, drop=2, position=34),),  # R_CUDA_ABS47_34: a call before sm_90
    0x44: (),  # R_CUDA_YIELD_OPCODE9_0, and below its predicate: where a driver may turn YIELD into NOP
    0x45: (),
    0x4B: (Field(8, drop=2, position=16), Field(47, drop=10, position=34)),  # R_CUDA_ABS55_16_34: a call from sm_90 on
}

# Functions that libcuda links in and hcq has no stand-in for, by what the source did to need them.
RUNTIME_SERVICES = {
    re.compile("malloc|free"): "device malloc",
    re.compile(r"__cuda_syscall_cp_async_bulk\w*multicast\w*"): "this chip's routine for a multicast",
}

# The low 12 bits of TEX, TLD4, TLD, TXD, TXQ, SULD, SUST and SURED, for each place where the handle can be.
TEXTURE_OPCODES = {
    *(0xB60, 0xB63, 0xB66, 0xB6C, 0xB6F, 0xB99, 0xB9D, 0x59F),  # a constant bank
    *(0x361, 0x364, 0x367, 0x36D, 0x370, 0x99A, 0x99E, 0x3A0),  # a register
    *(0xF60, 0xF63, 0xF66, 0xF6C, 0xF6F, 0xF99, 0xF9D, 0xF9F),  # a uniform register
}

# Each kernel has its own copy of what it calls, named `$kernel$callee`. The math library's never recurse.
USER_CALLEE = re.compile(r"\$([^$]+)\$(?!__internal_|__cuda_)")

# What lies among the variables: the strings of NVIDIA's compilers, the math library's tables, and Triton's strings.
NEVER_WRITTEN = re.compile(r"\$str|__unnamed_\d|__cudart_|(printfFormat|assert(Message|File|Func))_\d+$")
CONSTANTS_BANK = 3  # holds `__constant__` data
ADDRESS_BANK = 4

OLD_ABI = 7  # CUDA 12 up to sm_90
# How the old and the new ABI mark code for one chip only, such as sm_90a: a flag, and a record of `.nv.compat`.
OLD_ABI_ONE_CHIP = 1 << 11
COMPAT_ONE_CHIP = 9
UNKNOWN_STACK = 0xFFFFFFFF
DYNAMIC_STACK_BYTES = 1024  # for recursion, whose depth no compiler knows; CUDA's default
MAX_STACK_BYTES = 511 << 10  # a thread has 512 KiB, the top of which the ABI reserves
MAX_BARRIERS = 16
RESERVED_SHARED_BYTES = 1024
REGISTERS_PER_QUARTER = 16384  # a warp lives in one of an SM's four register files
ALIGNMENT = 256  # of a constant bank, and of code that is to be prefetched
PREFETCH_BYTES = 4096
MAX_BANK_BYTES = 1 << 16


@dataclass(frozen=True)
class Bank:
    """A constant bank that is part of the image."""

    offset: int  # a multiple of 256
    size: int  # a multiple of 16


@dataclass(frozen=True, eq=False)
class NvKernel(KernelCode):
    """`name` is the symbol and `scratch` the stack. The offsets of parameters count from `parameter_base`."""

    code_size: int
    registers: int
    barriers: int
    shared_section: int  # bytes of `.nv.shared`, which from sm_90 on include the reserved KiB
    parameter_base: int  # in bank 0
    bank0_size: int  # the driver's area and the parameters
    banks: Mapping[int, Bank]  # the other banks, by number


class Cubin(Module):
    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        self._sections = {section.name: section for section in elf.sections}
        self._old_abi = elf.abi_version <= OLD_ABI
        flags = elf.header.e_flags
        self._sm: int = (flags if self._old_abi else flags >> 8) & 0xFF
        self.arch = f"sm_{self._sm}"
        if self._old_abi:
            self._one_chip = bool(flags & OLD_ABI_ONE_CHIP)
        else:
            self._one_chip = any(to_number(value) for value in self._attributes(".nv.compat")[COMPAT_ONE_CHIP])
        if elf.header.e_type == "ET_REL":
            raise UsageError("this cubin is relocatable device code; compile it without -rdc, or link it with nvlink")

        self._symbols = elf.symbols(self._sections[".symtab"])
        self._image = Image()
        self._variable_slots: set[int | None] = set()  # offsets in the address bank; None for an address elsewhere
        self._stand_ins: dict[StandIn, int] = {}  # with the offset of each
        self._lay_out()
        self.uses_console = self._image.uses_console
        self.nbytes = round_up(self._image.nbytes, ALIGNMENT) + PREFETCH_BYTES
        self.has_state = self._reaches_variables()
        self.variables = dict(self._find_variables())

        self._by_function = by_function(self._sections.get(".nv.info"))
        self._callers = {match[1] for symbol in self._symbols if (match := USER_CALLEE.match(symbol.name))}
        self._kernels: dict[str, NvKernel] = {}
        self._refusals: dict[str, str | None] = {}
        for index, symbol in enumerate(self._symbols):
            if symbol.type == "STT_FUNC" and f".nv.constant0.{symbol.name}" in self._sections:
                attributes = self._attributes(f".nv.info.{symbol.name}")
                self._kernels[symbol.name] = self._read_kernel(index, symbol, attributes)
                self._refusals[symbol.name] = self._lacking(symbol.name, attributes)
        self.symbols = tuple(self._kernels)

    def runs_on(self, arch: str) -> bool:
        if self._one_chip or not arch.startswith("sm_"):
            return arch == self.arch
        sm = int(arch.removeprefix("sm_"))
        return sm // 10 == self._sm // 10 and sm >= self._sm

    def kernel(self, name: str) -> NvKernel:
        symbol = mangling.find(name, self._kernels)
        if need := self._refusals[symbol]:
            raise UsageError(
                f"kernel {mangling.source_name(symbol)!r} needs {need}, which hcq does not provide; "
                "take it out of the kernel"
            )
        if (stack := self._kernels[symbol].scratch) > MAX_STACK_BYTES:
            raise UsageError(
                f"kernel {mangling.source_name(symbol)!r} needs {stack} bytes of local memory for each thread, over "
                f"the limit of {MAX_STACK_BYTES}; move its large arrays into a buffer"
            )
        return self._kernels[symbol]

    def image(self, address: int, console: int = 0) -> bytes:
        return bytes(self._image.relocated(address, self.nbytes, console))

    def _lay_out(self) -> None:
        # By name, because sections that only libcuda's recompiler reads are flagged allocatable too.
        for section in self._elf.sections:
            if section.name == ".nv.global":
                self._image.append(replace(section, data=section.data[:0]), ALIGNMENT)
            elif section.name.startswith((".text.", ".nv.global.init")) or _bank_number(section):
                self._image.append(section, ALIGNMENT)
        for table in self._elf.of_type("SHT_REL", "SHT_RELA"):
            if table.info in self._image.offsets and not table.name.startswith(".nv.merc"):
                for relocation in self._elf.relocations(table):
                    self._relocate(self._elf.sections[table.info], relocation)

    def _relocate(self, section: ElfSection, relocation: Relocation) -> None:
        symbol = relocation.symbol
        if symbol.section is not None:
            start = self._image.offsets[symbol.section] + symbol.value
        elif stand_in := stand_ins.find(symbol.name, self._sm):
            start = self._link(stand_in)
        else:
            return  # a function of libcuda's: the kernels that call it are refused
        if self._is_variable(symbol):
            self._variable_slots.add(relocation.offset if _bank_number(section) == ADDRESS_BANK else None)
        fields, addend = _fields(section, relocation), relocation.addend
        if addend is None:
            addend = sum(_stored(section.data[relocation.offset :], field) for field in fields)
        for field in fields:
            self._image.point(self._image.offsets[section.index] + relocation.offset, field, start + addend)

    def _link(self, stand_in: StandIn) -> int:
        """After all of the cubin's own sections, whose offsets saved graphs rely on."""
        if stand_in not in self._stand_ins:
            code = replace(stand_in.code, index=-1)
            self._image.append(code, ALIGNMENT)
            self._stand_ins[stand_in] = start = self._image.offsets[code.index]
            for relocation in stand_in.relocations:
                for field in _fields(code, relocation):
                    self._image.point(start + relocation.offset, field, None)
        return self._stand_ins[stand_in]

    def _is_variable(self, symbol: Symbol) -> bool:
        if symbol.section is None or NEVER_WRITTEN.match(symbol.name):
            return False
        return self._elf.sections[symbol.section].name.startswith(".nv.global")

    def _find_variables(self) -> Iterator[tuple[str, range]]:
        for symbol in self._symbols:
            if symbol.type == "STT_OBJECT" and symbol.size and symbol.section in self._image.offsets:
                section = self._elf.sections[symbol.section]
                is_data = self._is_variable(symbol) or _bank_number(section) == CONSTANTS_BANK
                if is_data and mangling.is_users_variable(symbol.name):
                    yield symbol.name, self._image.bytes_of(symbol, self._image.offsets[section.index] + symbol.value)

    def _reaches_variables(self) -> bool:
        """NVRTC makes a variable of every constant too, so only those count whose address some instruction reads."""
        if not self._variable_slots or None in self._variable_slots:
            return bool(self._variable_slots)
        texts = (section.data for section in self._elf.sections if section.name.startswith(".text."))
        offsets = {offset for text in texts for offset in constant_reads(text, ADDRESS_BANK)}
        return any(offset & ~7 in self._variable_slots for offset in offsets)

    def _attributes(self, section_name: str) -> dict[int, list[memoryview]]:
        attributes = defaultdict(list)
        for attribute, value in records(self._sections.get(section_name)):
            attributes[attribute].append(value)
        return attributes

    def _read_kernel(self, index: int, symbol: Symbol, attributes: dict[int, list[memoryview]]) -> NvKernel:
        text = self._sections[f".text.{symbol.name}"]
        bank0 = self._sections[f".nv.constant0.{symbol.name}"]
        shared = section.size if (section := self._sections.get(f".nv.shared.{symbol.name}")) else 0
        callees = [each for name in self._externs(attributes) if (each := stand_ins.find(name, self._sm))]
        registers = max([self._by_function[Attribute.REGCOUNT, index], *(each.registers for each in callees)])
        barriers = max(map(to_number, attributes[Attribute.NUM_BARRIERS]), default=0)
        barriers = max(barriers, text.flags >> 20 & 0x1F if self._old_abi else 0)
        if barriers > MAX_BARRIERS:
            raise ValueError(f"{symbol.name} has {barriers} barriers")
        parameters = _parameters(attributes)
        base = next((to_number(value[4:6]) for value in attributes[Attribute.PARAM_CBANK]), bank0.size)
        end = base + max((parameter.offset + parameter.size for parameter in parameters), default=0)
        if not end <= bank0.size <= MAX_BANK_BYTES or not 0 < registers <= 255:
            raise ValueError(f"{symbol.name} has {registers} registers, and {end} of {bank0.size} bytes in bank 0")
        bounds = attributes[Attribute.MAX_THREADS] + attributes[Attribute.REQNTID]
        return NvKernel(
            name=symbol.name,
            parameters=parameters,
            max_threads=min(
                1024, 32 * warps_that_fit(registers), *(prod(struct.unpack("<III", value)) for value in bounds)
            ),
            static_shared=max(shared - RESERVED_SHARED_BYTES, 0) if self._sm >= 90 else shared,
            scratch=self._stack(index, symbol.name) + max((each.stack for each in callees), default=0),
            required_block=next((struct.unpack("<III", value) for value in attributes[Attribute.REQNTID]), ()),
            required_cluster=next((struct.unpack("<III", each) for each in attributes[Attribute.CTA_PER_CLUSTER]), ()),
            needs_cluster=bool(attributes[Attribute.EXPLICIT_CLUSTER]),
            syncs_grid=reads_grid_barrier(text.data, self._sm),
            tensor_maps=tuple(
                number
                for number, each in enumerate(parameters)
                if self._sm >= 90 and each.size == tensor_map.NBYTES and not (base + each.offset) % tensor_map.ALIGNMENT
            ),
            entry=self._image.offsets[text.index],
            code_size=text.size,
            registers=registers,
            barriers=barriers,
            shared_section=shared,
            parameter_base=base,
            bank0_size=bank0.size,
            banks=self._banks(symbol.name),
        )

    def _stack(self, index: int, kernel: str) -> int:
        frame = self._by_function.get((Attribute.FRAME_SIZE, index), 0)
        stack = self._by_function.get((Attribute.MIN_STACK_SIZE, index), 0)
        if stack == UNKNOWN_STACK:
            return frame + DYNAMIC_STACK_BYTES
        # CUDA 13 marks recursion in no way, so any call that was not inlined may be one.
        return max(frame, stack) + (DYNAMIC_STACK_BYTES if kernel in self._callers else 0)

    def _banks(self, kernel: str) -> dict[int, Bank]:
        banks = {}
        for number in range(1, 8):
            name = f".nv.constant{number}"
            section = self._sections.get(f"{name}.{kernel}") or self._sections.get(name)
            if section and section.size > MAX_BANK_BYTES:
                raise ValueError(f"{section.name} is larger than a constant bank")
            if section and section.size:
                banks[number] = Bank(self._image.offsets[section.index], round_up(section.size, 16))
        return banks

    def _lacking(self, kernel: str, attributes: dict[int, list[memoryview]]) -> str | None:
        resources = map(to_number, attributes[Attribute.VIRTUAL_RESOURCES])
        if any(resources) or any(attributes[mark] for mark in TENSOR_MEMORY_MARKS):
            return "tensor memory (tcgen05)"
        opcodes = np.frombuffer(self._sections[f".text.{kernel}"].data, np.uint16)[::8] & 0xFFF
        if not TEXTURE_OPCODES.isdisjoint(opcodes.tolist()):
            return "textures or surfaces"
        for name in self._externs(attributes):
            if not name.startswith(".nv.reservedSmem") and not stand_ins.find(name, self._sm):
                services = (service for pattern, service in RUNTIME_SERVICES.items() if pattern.fullmatch(name))
                return next(services, f"the undefined function {name}")
        return None

    def _externs(self, attributes: dict[int, list[memoryview]]) -> list[str]:
        indices = (index for value in attributes[Attribute.EXTERNS] for (index,) in struct.iter_unpack("<I", value))
        return [self._symbols[index].name for index in indices]


def parse(binary: bytes) -> Cubin:
    with refusing_damage("cubin"):
        return Cubin(Elf(binary))


def warps_that_fit(registers: int) -> int:
    """In an SM's register files, if each thread has so many registers."""
    return 4 * (REGISTERS_PER_QUARTER // (32 * round_up(registers, 8)))


def _fields(section: ElfSection, relocation: Relocation) -> tuple[Field, ...]:
    if relocation.type not in RELOCATIONS:
        raise UsageError(
            f"this cubin has a relocation of type {relocation.type:#x} in {section.name}, "
            "which hcq cannot apply; compile it without -G"
        )
    return RELOCATIONS[relocation.type]


def _stored(place: memoryview, field: Field) -> int:
    return (to_number(place[: field.nbytes]) >> field.position & (1 << field.width) - 1) << field.drop


def _parameters(attributes: dict[int, list[memoryview]]) -> tuple[ParameterLayout, ...]:
    found = {}
    for attribute, shift in ((Attribute.KPARAM_INFO, 18), (Attribute.KPARAM_INFO_V2, 0)):
        for value in attributes[attribute]:
            _, ordinal, offset, size = struct.unpack("<IHHI", value)
            found[ordinal] = ParameterLayout(offset, size >> shift & 0xFFFF)
    return tuple(found[ordinal] for ordinal in range(len(found)))


def _bank_number(section: ElfSection) -> int:
    number = section.name.removeprefix(".nv.constant").partition(".")[0]
    return int(number) if number.isdecimal() else 0
