"""Inductor's kernels and their launches for a traced function, cached on disk."""

import ast
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from hcq.compiler import cache
from hcq.errors import CompileError, UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._corrections import WRAPPERS, read_before_writing
from hcq.interop.torch._operators import DECOMPOSITIONS, IMPLEMENTATIONS
from hcq.interop.torch._operators.assertions import with_checks
from hcq.interop.torch._shapes import Formula, formula
from hcq.interop.torch._tracing import Traced

_OPERATOR = re.compile(r"(?:torch\.ops\.|(?=aten\.|extern_kernels\.))([\w.]+)")


class Lowered(NamedTuple):
    """It suits every GPU, and holds only what JSON can."""

    call: str  # the source of a function that takes a list of the symbols and the inputs
    kernels: dict[str, dict[str, Any]]  # see `_read_kernel`
    constants: dict[str, tuple[str, list[int], list[int], str]]  # dtype, shape, strides and the storage in hex
    guards: list[tuple[Formula, str]]  # what the code assumes of the symbols, and that in words


def lower(traced: Traced) -> Lowered:
    key = cache.digest("torch", traced.text)
    return Lowered(*json.loads(cache.Cache().fetch(key, _version, lambda: json.dumps(_generate(traced)).encode())))


@functools.cache
def _version() -> str:
    sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return cache.digest(torch.__version__, triton.__version__, sources)


def _generate(traced: Traced) -> Lowered:
    module = torch.fx.GraphModule(torch.nn.Module(), with_checks(traced.graph))
    with traced.fake_mode, _private.for_every_length():
        examples = [*traced.symbols.values(), *(each.fake.detach() for each in traced.inputs)]
    try:
        with _private.for_every_length():
            source, constants = _private.generate_code(
                module, examples, _decompositions(), read_before_writing, WRAPPERS
            )
    except Exception as error:  # Inductor raises all kinds, and wraps ours
        cause: BaseException | None = error
        while cause and not isinstance(cause, UsageError):
            cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__
        if cause:  # torch appends the node that it was running
            cause.args = (str(cause).partition("\n\nWhile executing")[0],)
        raise cause or CompileError(f"Inductor cannot lower this function: {error}") from (None if cause else error)
    call, kernels = _read_module(source)
    guards = [(formula(each), traced.describe(each)) for each in dict.fromkeys(_private.guards(traced.fake_mode))]
    return Lowered(call, kernels, {name: _pack(value) for name, value in constants.items()}, guards)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """One of ours that returns `NotImplemented` leaves the case to Inductor's."""
    theirs = _private.select_decomp_table()

    def either(first: Callable[..., Any], second: Callable[..., Any] | None) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            result = first(*args, **kwargs)
            return second(*args, **kwargs) if result is NotImplemented and second else result

        return decompose

    return {**theirs, **{target: either(ours, theirs.get(target)) for target, ours in DECOMPOSITIONS.items()}}


def _read_module(source: str) -> tuple[str, dict[str, dict[str, Any]]]:
    call, kernels = "def call(args): pass", {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.FunctionDef(name="call"):
                _check_operators(statement)
                call = ast.unparse(statement)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), kind), arguments)):
                if kind != "triton":
                    raise UsageError(f"hcq has no GPU kernel for {name}, which Inductor could write only for the CPU")
                kernels[name] = _read_kernel(ast.literal_eval(arguments[1]))
    return call, kernels


def _check_operators(call: ast.FunctionDef) -> None:
    called = (ast.unparse(node.func) for node in ast.walk(call) if isinstance(node, ast.Call))
    names = {match[1] for each in called if (match := _OPERATOR.fullmatch(each))}
    if missing := sorted(name.replace("extern_kernels", "aten") for name in names - IMPLEMENTATIONS.keys()):
        raise UsageError(
            f"hcq has no GPU kernel for {', '.join(missing)} with these types and shapes, and runs nothing on the CPU"
        )


def _read_kernel(source: str) -> dict[str, Any]:
    """Without Inductor's decorator, which would tune it on a vendor's runtime; and what that decorator was told."""
    module = ast.parse(source)
    module.body = [each for each in module.body if not isinstance(each, ast.Expr)]  # such as choosing a driver
    function = module.body[-1]
    assert isinstance(function, ast.FunctionDef)
    decorator = function.decorator_list.pop(0)
    assert isinstance(decorator, ast.Call)
    told = {each.arg: each.value for each in decorator.keywords}
    meta = {**_entries(told["triton_meta"]), **_entries(told["inductor_meta"])}
    if (grid := ast.literal_eval(meta["grid_type"])) != "Grid1D":
        raise CompileError(f"Inductor has given {function.name} a {grid}, which hcq does not know")
    (promises,) = ast.literal_eval(meta["configs"])
    return {
        "name": function.name,
        "source": ast.unparse(module),
        "signature": ast.literal_eval(meta["signature"]),
        "constants": ast.literal_eval(meta["constants"]),
        "multiples": [index for (index,), each in promises.items() if ["tt.divisibility", 16] in each],
        "reduces_rows": "reduction_hint" in told and ast.unparse(told["reduction_hint"]).endswith("INNER"),
    }


def _entries(literal: ast.expr) -> dict[str, ast.expr]:
    assert isinstance(literal, ast.Dict)
    return {ast.literal_eval(key): value for key, value in zip(literal.keys, literal.values, strict=True) if key}


def _pack(tensor: torch.Tensor) -> tuple[str, list[int], list[int], str]:
    dense = tensor.clone()
    return (
        str(dense.dtype).removeprefix("torch."),
        [*dense.shape],
        [*dense.stride()],
        bytes(dense.untyped_storage()).hex(),
    )
