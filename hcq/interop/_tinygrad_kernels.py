"""tinygrad's kernels as hcq's: its code generator writes CUDA C++, which hcq compiles for either vendor."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tinygrad import Context, UOp, dtypes
from tinygrad.codegen import to_program
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import CStyleLanguage, CUDARenderer
from tinygrad.uop.ops import Ops

from hcq.api import compiler
from hcq.api.kernel import Kernel
from hcq.api.program import Variant
from hcq.compiler.signature import ParameterType
from hcq.encoding.expression import Operand, less, maximum, where
from hcq.errors import UsageError


class _Renderer(CUDARenderer):  # type: ignore[misc]
    """Keeps to what both vendors have, so it uses no tensor cores. It compiles nothing itself."""

    global_prod_max = (0xFFFFFFFF,) * 3

    def __init__(self, target: Target) -> None:
        CStyleLanguage.__init__(self, target)

    def supported_dtypes(self) -> set[DType]:
        """tinygrad emulates the others."""
        return set(super().supported_dtypes()) - set(dtypes.fp8s)


_RENDERER = _Renderer(Target("CUDA", arch="sm_80"))


class Lowered(NamedTuple):
    """A kernel, with its launch in terms of tinygrad's variables."""

    kernel: Kernel
    grid: tuple[Any, ...]
    block: tuple[Any, ...]
    parameters: tuple[UOp, ...]
    written: frozenset[int]  # the slots of buffers


class _Generated(Kernel):
    def __init__(self, source: str, name: str, types: tuple[ParameterType, ...], multiples: tuple[int, ...]) -> None:
        super().__init__(source, name)
        self._types = types
        self._multiples = multiples

    def _variant_for(self, arch: str) -> Variant:
        assert self._source is not None
        binary = compiler.binary(self._source, arch)
        module = compiler.parse(binary)
        return Variant(self.name, binary, module, module.kernel(self.name), self._types, multiples=self._multiples)


def lower(ast: UOp) -> Lowered:
    if ast.op is Ops.PROGRAM:
        raise UsageError(
            "the function has a custom kernel that is source or machine code for one of tinygrad's devices"
        )
    with Context(NOLOCALS=0, IMAGE=0):
        program = to_program(ast, _RENDERER)
    info, (_, linear, source, *_) = program.arg, program.src
    parameters = tuple(each for each in linear.src if each.op is Ops.PARAM)
    written = set(info.globals) - set(info.ins) | set(info.outs)
    if any(each.op in (Ops.CUSTOM, Ops.CUSTOMI) for each in linear.src):  # text, which may store anywhere
        written = set(info.globals)
    types = tuple(_type_of(each, written) for each in parameters)
    widest = _widest_accesses(linear.src)
    kernel = _Generated(source.arg, info.function_name, types, tuple(widest.get(each, 1) for each in parameters))
    return Lowered(kernel, info.global_size, info.local_size, parameters, frozenset(written))


def is_variable(parameter: UOp) -> bool:
    return parameter.addrspace is AddrSpace.ALU


def _type_of(parameter: UOp, written: set[int]) -> ParameterType:
    if not is_variable(parameter):
        return ParameterType("pointer", 8, const=parameter.arg.slot not in written)
    if not dtypes.is_int(parameter.dtype):
        raise UsageError(f"the variable {parameter.expr} is of {parameter.dtype}, and only integers can be rebound")
    return ParameterType("unsigned" if dtypes.is_unsigned(parameter.dtype) else "signed", parameter.dtype.itemsize)


def _widest_accesses(operations: tuple[UOp, ...]) -> dict[UOp, int]:
    """In bytes, by buffer. A vector is loaded only from an address that is a multiple of its size."""
    widest: dict[UOp, int] = {}
    for place in (each.src[0] for each in operations if each.op in (Ops.LOAD, Ops.STORE)):
        widest[place.buf_uop] = max(widest.get(place.buf_uop, 1), place.max_numel() * place.dtype.itemsize)
    return widest


def _differs(left: Operand, right: Operand) -> Operand:
    return less(left, right) | less(right, left)


def _truncated_quotient(dividend: Operand, divisor: Operand) -> Operand:
    quotient = maximum(dividend, -dividend) // maximum(divisor, -divisor)
    return where(less(dividend, 0) ^ less(divisor, 0), -quotient, quotient)


_ARITHMETIC: dict[Ops, Callable[..., Operand]] = {
    Ops.ADD: operator.add,
    Ops.SUB: operator.sub,
    Ops.MUL: operator.mul,
    Ops.NEG: operator.neg,
    Ops.MULACC: lambda left, right, addend: left * right + addend,
    Ops.FLOORDIV: operator.floordiv,
    Ops.FLOORMOD: operator.mod,
    Ops.CDIV: _truncated_quotient,
    Ops.CMOD: lambda dividend, divisor: dividend - _truncated_quotient(dividend, divisor) * divisor,
    Ops.SHL: operator.lshift,
    Ops.SHR: operator.rshift,
    Ops.AND: operator.and_,
    Ops.OR: operator.or_,
    Ops.XOR: operator.xor,
    Ops.MAX: maximum,
    Ops.CMPLT: less,
    Ops.CMPNE: _differs,
    Ops.CMPEQ: lambda left, right: 1 - _differs(left, right),
    Ops.WHERE: where,
}


def evaluate(size: UOp | int, variables: Mapping[str, Operand]) -> Operand:
    """One of tinygrad's symbolic integers as one of hcq's."""
    if isinstance(size, int):
        return size
    if size.is_bound_var:
        return evaluate(size.src[0], variables)
    if size.op is Ops.PARAM or size.is_variable:
        if size.expr not in variables:
            raise UsageError(f"the variable {size.expr} is no argument of the function; pass it as one of its own")
        return variables[size.expr]
    if not dtypes.is_float(size.dtype):
        if size.op is Ops.CONST:
            return int(size.val)
        operands = [evaluate(each, variables) for each in size.src]
        if size.op is Ops.CAST:
            return _differs(operands[0], 0) if size.dtype == dtypes.bool else operands[0]
        if size.op in _ARITHMETIC:
            return _ARITHMETIC[size.op](*operands)
    raise UsageError(f"a size in the function is computed with {size.op} of {size.dtype}, which a graph cannot do")
