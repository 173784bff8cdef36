"""Every use of PyTorch's private interfaces. The other modules take them from here, and only when they need them."""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import walk_stack
from typing import Any
from unittest import mock

import torch

from hcq.errors import CompileError

NAMES = {
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "DataDependentOutputException": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DeviceProperties": "torch._inductor.runtime.hints:DeviceProperties",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "DynamicOutputShapeException": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "GraphLowering": "torch._inductor.graph:GraphLowering",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "ReductionHint": "torch._inductor.runtime.hints:ReductionHint",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "TracingContext": "torch._guards:TracingContext",
    "UnsupportedOperatorException": "torch._subclasses.fake_tensor:UnsupportedOperatorException",
    "V": "torch._inductor.virtualized:V",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "collectives": "torch:ops._c10d_functional",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "count_storage_users": "torch._C:_storage_Use_Count",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "disable_proxy_modes_tracing": "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "errors_that_fall_back": "torch._dynamo.exc:exceptions_allowed_to_be_fallback",
    "free_unbacked_symbols": "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "get_static_address_type": "torch._dynamo.utils:get_static_address_type",
    "make_subclass": "torch:Tensor._make_subclass",
    "min_cut": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "patch_autograd": "torch._functorch.config:patch",
    "register_backend": "torch._dynamo.backends.registry:register_backend",
    "join_by_stores": "torch._inductor.ir:ConcatKernel.create",
    "join_by_loads": "torch._inductor.lowering:pointwise_cat",
    "propagate_formula": "torch._inductor.index_propagation:IndexPropagation.propagate_sympy",
    "patch_inductor": "torch._inductor.config:patch",
    "no_dispatch": "torch.utils._mode_utils:no_dispatch",
    "select_decomp_table": "torch._inductor.decomposition:select_decomp_table",
    "patch_shapes": "torch.fx.experimental._config:patch",
    "set_version_counter": "torch._C:_autograd._unsafe_set_version_counter",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "suggest_memory_format": "torch._subclasses.fake_tensor:suggest_memory_format",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    "world": "torch.distributed.distributed_c10d:_world",
}
PATCHED = {
    "torch.compiler:_is_compiling_flag": True,  # so that libraries avoid reading values, as under torch.export
    "torch.compiler:_is_exporting_flag": True,
    "torch._subclasses.fake_tensor:log.disabled": True,  # it prints each error that it raises, also for a trial length
}
PATCHED_TO_LOWER: dict[str, Any] = {
    "torch.utils._triton:triton_hash_with_backend": lambda: "hcq",  # it would ask for a vendor's runtime
    "torch._inductor.graph:GraphLowering.is_unspec_arg": lambda *_: False,  # or the host would read 0-d tensors
    # A scan in several blocks has them wait for each other, and needs a grid of its own kind.
    "torch._inductor.ir:Scan.num_splits": lambda **_: (find(NAMES["ReductionHint"]).INNER, 1),
    # Only the heuristics look at this, such as when to split a reduction.
    "torch._inductor.runtime.hints:DeviceProperties.create": lambda _device: find(NAMES["DeviceProperties"])(
        "cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32
    ),
}
SETTINGS = {
    "cpu_backend": "triton",
    "compile_threads": 1,
    "fx_graph_cache": False,
    "pattern_matcher": False,  # it would bring in the CPU's own operators
    "joint_graph_constant_folding": False,  # which computes on the CPU
    "emulate_precision_casts": True,  # or x.half().float() would be x
    "eager_numerics.division_rounding": True,  # or (x / x).long() could be 0
    "layout_optimization": False,
    "comprehensive_padding": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "graph_partition": False,
    "assert_indirect_indexing": True,
    "triton.max_tiles": 1,  # every grid has one dimension
    "triton.coalesce_tiling_analysis": False,
    "triton.mix_order_reduction": False,
    "cpp.fallback_scatter_reduce_sum": False,
}
_own: Any = sys.modules[__name__]  # for names that are needed often, which `__getattr__` looks up only once


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    globals()[name] = found = find(NAMES[name])
    return found


def find(place: str) -> Any:
    module, _, path = place.partition(":")
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (ImportError, AttributeError):
        raise CompileError(f"hcq needs {module}.{path}, which torch {torch.__version__} does not have") from None


@contextlib.contextmanager
def _patched(patches: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for place, value in patches.items():
            find(place)
            stack.enter_context(mock.patch(place.replace(":", "."), value))
        yield


def new_fake_mode(answer: Callable[[Any, Mapping[Any, Any]], Any]) -> Any:
    """No size and no Python number comes from a tensor's values in it.

    `answer` gets each question about symbols first, with their values in the example. None leaves it to torch.
    """
    shapes = find(NAMES["ShapeEnv"])(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    evaluate = shapes.evaluate_expr

    def ask(question: Any, *args: Any, **keywords: Any) -> Any:
        answered = answer(question, shapes.backed_var_to_val)
        return evaluate(question, *args, **keywords) if answered is None else answered

    shapes.evaluate_expr = ask
    shapes._get_user_frame = lambda: None  # only for its messages, and it would import most of Inductor to tell
    return find(NAMES["FakeTensorMode"])(shape_env=shapes, allow_fallback_kernels=False)


def is_in_inductor() -> bool:
    """Past the decompositions."""
    return hasattr(sys.modules.get("torch._inductor.virtualized"), "V") and hasattr(find(NAMES["V"]).graph, "sizevars")


@contextlib.contextmanager
def for_every_length() -> Iterator[None]:
    """Without this, torch takes a symbolic length to be at least 2, and notes that in no guard.

    It would also ask about lengths to choose among the CPU's libraries, and for the keys of its fake tensors' cache.
    """
    with (
        find(NAMES["patch_shapes"])(backed_size_oblivious=True),
        torch.backends.mkldnn.flags(False, None, None, None),
        torch.backends.nnpack.flags(False),
        _patched({NAMES["suggest_memory_format"]: lambda _: torch.contiguous_format}),  # a key has the strides too
    ):
        yield


@contextlib.contextmanager
def tracing(fake_mode: Any) -> Iterator[None]:
    python_dispatcher = find(NAMES["enable_python_dispatcher"])()
    with _patched(PATCHED), fake_mode, python_dispatcher:
        yield


@contextlib.contextmanager
def default_group(group: Any, backend: str, size: int) -> Iterator[None]:
    """Unlike `init_process_group`, it can take another's place, and leaves nothing behind."""
    world = find(NAMES["world"])
    before, world.default_pg = world.default_pg, group
    world.pg_map[group], world.pg_group_ranks[group] = (backend, None), {rank: rank for rank in range(size)}
    try:
        yield
    finally:
        world.default_pg = before
        del world.pg_map[group], world.pg_group_ranks[group]


def is_logging() -> bool:
    """Whether torch's log is among the callers. It asks for the rank, to label its records."""
    return any(
        frame.f_globals.get("__name__", "").startswith("torch._logging") for frame, _ in walk_stack(sys._getframe())
    )


def new_symbol(fake_mode: Any, name: str, example: int, least: int, most: int) -> torch.SymInt:
    shapes, source = fake_mode.shape_env, find(NAMES["ConstantSource"])(name)
    symbol = shapes.create_symbol(example, source, find(NAMES["DimDynamic"]).DYNAMIC, do_not_specialize_zero_one=True)
    shapes.constrain_symbol_range(symbol, least, most)
    return shapes.create_symintnode(symbol, hint=example, source=source)


def expression(number: Any) -> Any:
    """The sympy expression of a symbolic number, in the symbols that it was computed from."""
    return number.node._expr


def interpret(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """Computes a sympy expression with Python's operators: on numbers, symbolic ones, or a graph's proxies."""
    return find(NAMES["sympy_interp"])(_python_arithmetic(), symbols, expression)


@functools.cache
def _python_arithmetic() -> type:
    """torch's own leaves these two to sympy."""
    own = {"int_truediv": operator.truediv, "trunc_to_int": lambda number, _dtype: torch.sym_int(number)}
    methods = {name: staticmethod(function) for name, function in own.items()}
    return type("Arithmetic", (find(NAMES["PythonReferenceAnalysis"]),), methods)


def simplified(number: Any) -> Any:
    """The same after all that guards have said of those symbols."""
    return number.node.expr


def example(length: Any) -> int:
    """Its value in the example, with no guard: for a choice that is right either way."""
    return length if type(length) is int else int(length.node.hint)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For a decomposition to learn the shapes and strides that its operator gave when the function was traced."""
    with find(NAMES["disable_proxy_modes_tracing"])():
        yield


def is_fixed(symbol: torch.SymInt) -> bool:
    """Whether something has needed its value."""
    return bool(symbol.node.expr.is_number)


def guards(fake_mode: Any) -> list[Any]:
    """All that torch has assumed of the symbols so far."""
    shapes = fake_mode.shape_env
    asserted = [each.expr for group in shapes.deferred_runtime_asserts.values() for each in group]
    return [guard.expr for guard in shapes.guards] + asserted


def version(tensor: torch.Tensor) -> int:
    """Counts the changes in place."""
    return 0 if tensor.is_inference() else tensor._version


def whole_storage(real: torch.Tensor) -> torch.Tensor:
    """The tensor if its elements are those of its storage, or else a flat one whose are. Also while tracing."""
    count = real.untyped_storage().nbytes() // real.dtype.itemsize
    with find(NAMES["no_dispatch"])():
        by_stride = real.permute(sorted(range(real.dim()), key=real.stride, reverse=True))
        return real if by_stride.is_contiguous() and real.numel() == count else real.as_strided((count,), (1,), 0)


def real_copy(real: torch.Tensor) -> torch.Tensor:
    """Also while tracing."""
    with find(NAMES["no_dispatch"])():
        return real.clone()


def fake_like(fake_mode: Any, real: torch.Tensor) -> Any:
    """With its shape and strides, in a storage of its own. It runs no operator."""
    with _own.no_dispatch():
        meta = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
        return _own.FakeTensor(fake_mode, meta, real.device)


def new_handle(fake: Any) -> Any:
    """Another fake tensor with the same storage and shape, and with no history. It runs no operator."""
    with _own.no_dispatch():
        handle = _own.make_subclass(type(fake), fake, dispatch_device=True, device_for_backend_keys=fake.fake_device)
    vars(handle).update(vars(fake))
    return handle


def count_tensors(storage: torch.UntypedStorage) -> int:
    """Those that have it, whether or not Python can reach them."""
    return int(_own.count_storage_users(storage._cdata)) - 1


def set_version(tensor: torch.Tensor, count: int) -> None:
    if count != version(tensor):
        find(NAMES["set_version_counter"])((tensor,), (count,))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Of a view."""
    return tensor._base


def written_arguments(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    if not function._schema.is_mutable:
        return []
    parameters = function._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(keywords)
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def differentiate(
    module: torch.fx.GraphModule, examples: Sequence[Any], compiler: Callable[[torch.fx.GraphModule], Any]
) -> Any:
    """The compiler gets functional graphs, forward and backward. What it returns is called with a list."""

    def boxed(functional: torch.fx.GraphModule, _examples: Any) -> Any:
        compiled = compiler(functional)
        compiled._boxed_call = True
        return compiled

    backend = find(NAMES["aot_autograd"])(fw_compiler=boxed, partition_fn=find(NAMES["min_cut"]))
    with find(NAMES["patch_autograd"])(donated_buffer=False):  # which would forbid retain_graph
        return backend(module, list(examples))


def written_inputs(count: int) -> set[int]:
    """Of the graph of Dynamo's that has just been differentiated; all where AOTAutograd has merged some."""
    inputs = find(NAMES["TracingContext"]).get().fw_metadata.input_info
    written = {index for index, each in enumerate(inputs) if each.mutates_data}
    return written if len(inputs) == count or not written else set(range(count))


def list_functions() -> dict[str, Any]:
    """Those that apply an operator to each of several tensors, as optimizers do. By that operator's name."""
    return {name.removeprefix("_foreach_"): each for name, each in vars(torch).items() if name.startswith("_foreach_")}


def without_out(function: Any) -> Any:
    """The overload that returns what this one writes to `out`, if there is one. Or else the argument."""

    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    if not hasattr(function, "overloadpacket") or parameters(function)[-1:] != [("out", "Tensor")]:
        return function
    overloads = (getattr(function.overloadpacket, name) for name in function.overloadpacket.overloads())
    return next((each for each in overloads if parameters(each) == parameters(function)[:-1]), function)


class _Generated(BaseException):
    """Ends Inductor's work once it has written its code, before it would load that for the CPU."""


def generate_code(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    last_pass: Callable[[torch.fx.Graph], None],
    wrappers: Mapping[str, Callable[[Any], Any]],
) -> tuple[str, dict[str, torch.Tensor]]:
    """Inductor's Python module, with Triton kernels; and the constants that it names.

    Each of `wrappers` gets what `NAMES` has under its key, and returns what takes its place.
    """

    def stop(source: str) -> None:
        raise _Generated(source, find(NAMES["V"]).graph.constants)

    patches = PATCHED_TO_LOWER | {NAMES["GraphLowering"] + ".save_output_code": staticmethod(stop)}
    patches |= {NAMES[name]: wrap(find(NAMES[name])) for name, wrap in wrappers.items()}
    settings = find(NAMES["patch_inductor"])(SETTINGS | {"post_grad_custom_post_pass": last_pass})
    try:
        with _patched(patches), settings, torch.no_grad():
            find(NAMES["compile_fx"])(module, list(examples), decompositions=dict(decompositions))
    except _Generated as generated:
        source, constants = generated.args
        return source, constants
    return "", {}  # it found nothing to compute
