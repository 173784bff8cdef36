"""The kernels of a file, and the checks of what its launches give them."""

from typing import Any, NamedTuple, get_args

from hcq.api import compiler
from hcq.api.device import Device
from hcq.api.grouping import check_grouping
from hcq.api.indirect import IndirectProgram
from hcq.api.nodes import Argument
from hcq.api.program import Program, Variant
from hcq.api.view import View
from hcq.compiler.signature import Kind, ParameterType
from hcq.encoding.expression import bounded, same
from hcq.errors import UsageError
from hcq.graph.storage.values import decode_operand, expect, natural
from hcq.hal.backend import LaunchConfig


class Launcher(NamedTuple):
    device: Device
    program: Program
    configs: dict[tuple[Any, ...], LaunchConfig]  # that have passed, by their row


def make_launcher(row: Any, device: Device, binary: bytes, image: View) -> Launcher:
    module = compiler.parse(binary)
    code, types = module.kernel(expect(row["symbol"], str)), None
    if row["types"] is not None:
        types = tuple(ParameterType(kind, natural(size), expect(const, bool)) for kind, size, const in row["types"])
        for type_, parameter in zip(types, code.parameters, strict=True):
            sizes = {"pointer": [8] * (parameter.size == 8), "bytes": [0, parameter.size]}
            if type_.kind not in get_args(Kind) or type_.size not in sizes.get(type_.kind, [parameter.size]):
                raise ValueError(f"{type_} does not fit a parameter of {parameter.size} bytes")
    device._runtime.provide_scratch(device._agent, code, expect(row["name"], str))
    zeros = natural(row["hidden"], len(code.parameters) + 1)
    multiples = tuple(natural(each) for each in row["multiples"])
    grouping = check_grouping(row.get("cluster"), row.get("cooperative", False))
    variant = Variant(
        row["name"], binary, module, code, types, trailing_zeros=zeros, multiples=multiples, grouping=grouping
    )
    device._runtime.system.name_code(image.address + code.entry, variant.name)
    program = (IndirectProgram if expect(row.get("indirect", False), bool) else Program)(
        device, variant, image.allocation
    )
    return Launcher(device, program, {})


def _check_link(device: Device, program: Program, value: Any) -> None:
    if isinstance(value, View) and not value.host and not device.can_reach(value.device):
        raise UsageError(
            f"its kernel {program.name} on {device._agent} uses the memory of {value.device._agent}, and these two "
            "have no peer link; give it linked GPUs, or capture and save it on these"
        )


def check_argument(device: Device, program: Program, position: int, value: Any) -> Argument:
    """A number is stored as its bits, and a symbolic struct as its words."""
    parameter = program.parameters[position]
    if isinstance(program, IndirectProgram) and parameter is program.parameters[-1]:
        _check_link(device, program, value)
        program.check_grid(expect(value, View))
    elif position >= len(program.given):
        if value is not None and not same(value, 0):
            raise ValueError(f"{program.name} has the wrong arguments")
    elif isinstance(value, View) and parameter.may_be_buffer:
        _check_link(device, program, value)
        program.check_reach(parameter, value)
    elif parameter.is_pointer:
        if value is not None:
            raise ValueError(f"{parameter.what} is not a {parameter.type}")
    elif isinstance(value, bytes | tuple):
        if parameter.number or len(value) != (parameter.size if isinstance(value, bytes) else -(-parameter.size // 8)):
            raise ValueError(f"{parameter.what} is not a {parameter.type or 'struct'} of this size")
        for index, word in enumerate(value if isinstance(value, tuple) else ()):
            if parameter.may_be_map and not index and isinstance(word, View):
                _check_link(device, program, word)
                program.check_reach(parameter, word)
            else:
                _check_bits(word, min(8, parameter.size - 8 * index), parameter.what)
    elif isinstance(value, View):
        raise ValueError(f"{parameter.what} is not a {parameter.type or 'buffer'}")
    elif parameter.wide_integer:  # in version 1
        return program.check_value(position, expect(value, int))
    else:
        _check_bits(value, natural(parameter.size, 9), parameter.what)
    return 0 if value is None else value


def _check_bits(value: Any, nbytes: int, what: str) -> None:
    if isinstance(decode_operand(value), int):
        bounded(value, -(1 << 8 * nbytes >> 1), (1 << 8 * nbytes) - 1, what)
