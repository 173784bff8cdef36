"""The kernels and copies that a `TinyJit` captures, as an hcq graph."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tinygrad import Context, Tensor, TinyJit, UOp, dtypes
from tinygrad.device import Buffer as TinyBuffer
from tinygrad.device import MultiBuffer
from tinygrad.dtype import DType
from tinygrad.engine.jit import JitError, prune_linear
from tinygrad.engine.realize import get_call_arg_uops, unwrap_multi
from tinygrad.uop.ops import Ops

from hcq.api import work
from hcq.api.buffer import Buffer
from hcq.api.device import Device
from hcq.api.dlpack import extended_dtype
from hcq.api.symbol import Symbol, is_a, unwrap
from hcq.api.transfer import copy
from hcq.encoding.expression import Operand, bounded, less, require
from hcq.errors import UsageError
from hcq.graph.graph import Graph, name_of
from hcq.graph.tracing.arguments import BufferSpec
from hcq.graph.tracing.containers import leaves, map_leaves, members, rebuild
from hcq.graph.tracing.signature import Signature
from hcq.graph.tracing.tracer import Tracer
from hcq.interop._tinygrad_kernels import Lowered, evaluate, is_variable, lower

__all__ = ["Bridge"]

_EXTENDED_TYPES = {
    dtypes.bfloat16: "bfloat16",
    dtypes.fp8e4m3: "float8_e4m3fn",
    dtypes.fp8e5m2: "float8_e5m2",
    dtypes.fp8e4m3fnuz: "float8_e4m3fnuz",
    dtypes.fp8e5m2fnuz: "float8_e5m2fnuz",
}


class Bridge:
    """Carries tinygrad's functions over to hcq's GPUs. A tensor on `"CPU:1"`, or on `"NV:1"`, goes to `devices[1]`.

    Weights and other state are uploaded once, and shared by all graphs of one bridge.
    """

    def __init__(self, devices: Device | Sequence[Device]) -> None:
        self._devices = list(devices) if isinstance(devices, Sequence) else [devices]
        if not self._devices or not all(isinstance(device, Device) for device in self._devices):
            raise UsageError(f"Bridge takes the devices that hcq.open returns, or some of them, not {devices!r}")
        self._uploaded: weakref.WeakKeyDictionary[TinyBuffer, Buffer] = weakref.WeakKeyDictionary()
        self._lowered: dict[UOp, Lowered] = {}

    def capture(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
        """A graph that takes a buffer for each tensor, a list of them for a sharded one, and an int for a variable.

        tinygrad runs the function twice with these examples, as a `TinyJit` does before it replays.
        """
        work.refuse_in_capture("Bridge.capture")
        function, prune = _unwrap(function)
        signature = Signature.of(function, _static_names(function, args, kwargs))
        args, kwargs = _map(_own_copy, (args, kwargs))
        flat = signature.flatten(*_map(self._example, (args, kwargs)))
        recording = _record(function, args, kwargs, prune=prune)
        replay = _Replay(self, recording, inspect.signature(function).bind(*args, **kwargs))
        return Graph(Tracer(name_of(function)).run(replay, flat), signature)

    def buffer(self, tensor: Tensor) -> Buffer | list[Buffer]:
        """The GPU's copy of a weight or other state that a captured function uses. The graphs see writes to it."""
        if not isinstance(tensor, Tensor) or not tensor.uop.is_realized:
            raise UsageError("buffer() takes a realized tensor that a captured function uses")
        if not all(part.base in self._uploaded for part in _parts(tensor.uop)):
            raise UsageError("no function that this bridge has captured uses this tensor")
        return _arrange(tensor, lambda part: _view(self._uploaded[part.base], part))

    def _device(self, name: str) -> Device:
        if _is_file(name):
            raise UsageError(f"a graph cannot use the file {name}; realize that tensor on a device beforehand")
        number = name.partition(":")[2]
        index = int(number) if number.isdigit() else 0
        if index >= len(self._devices):
            raise UsageError(f"a tensor is on {name}, so the bridge needs {index + 1} GPUs, not {len(self._devices)}")
        return self._devices[index]

    def _example(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, dtype = value.uop.max_shard_shape, _dtype(value.dtype)
            specs = [BufferSpec(self._device(part.device), False, dtype, shape) for part in _parts(value.uop)]
            return specs if isinstance(value.device, tuple) else specs[0]
        return value.unbind()[1] if isinstance(value, UOp) else value

    def _upload(self, base: TinyBuffer) -> None:
        if base not in self._uploaded:
            self._uploaded[base] = self._device(base.device).array(_content(base))

    def _lower(self, ast: UOp) -> Lowered:
        if ast not in self._lowered:
            self._lowered[ast] = lower(ast)
        return self._lowered[ast]


@dataclass
class _Recording:
    """What one call of a function asked tinygrad to do, before it was lowered for any device."""

    calls: list[UOp] = field(default_factory=list)
    result: Any = None
    lengths: dict[Tensor, UOp] = field(default_factory=dict)  # of the results whose first dimension is symbolic
    outputs: set[TinyBuffer] = field(default_factory=set)  # the part of the result that each call makes anew
    literals: dict[TinyBuffer, np.ndarray] = field(default_factory=dict)  # made from data in the call, as they began


def _record(function: Callable[..., Any], args: Any, kwargs: Any, *, prune: bool) -> _Recording:
    """Listens in on a `TinyJit` of its own, since a captured one keeps only the code for its own device."""
    recording = _Recording()
    fresh: list[Tensor] = []
    variables: set[str] = set()

    def run(*args: Any, **kwargs: Any) -> Any:
        result = _map(functools.partial(_dense, recording.lengths), function(*args, **kwargs))
        if tensors := _tensors(result):
            Tensor.realize(*tensors)
        fresh[:] = [each for each in tensors if not each.uop.is_realized]  # a capture has run nothing yet
        if unknown := variables - {
            each.unbind()[0].expr for each in (*args, *kwargs.values()) if isinstance(each, UOp)
        }:
            raise UsageError(f"the variable {min(unknown)} is no argument of the function; pass it as one of its own")
        return result

    def listen(linear: UOp, values: dict[str, int]) -> None:
        recording.calls += linear.src
        variables.update(values)
        recording.literals |= {base: _content(base) for base in _made_from_data(linear, last_older_slot)}
        add_linear(linear, values)

    twin: Any = TinyJit(run, prune=prune)
    add_linear, twin.add_linear = twin.add_linear, listen
    with Context(JIT=2, CAPTURING=1):
        try:
            twin(*args, **kwargs)  # does what no later call may repeat, such as creating the weights
            last_older_slot = next(UOp.unique_num)
            recording.result = twin(*args, **kwargs)
        except JitError as error:
            raise UsageError(f"tinygrad cannot capture {name_of(function)}: {error}") from error
    recording.outputs = {part.base for tensor in fresh for part in _parts(tensor.uop)}
    if prune:
        inputs = {each.uop.buf_uop for each in _tensors((args, kwargs))}
        kept, done = prune_linear(UOp(Ops.LINEAR, src=tuple(recording.calls)), inputs)
        recording.calls = list(kept.src)
        once = {part.base for call in done.src for each in get_call_arg_uops(call) for part in _parts(each)}
        recording.outputs -= once
        recording.literals = {base: content for base, content in recording.literals.items() if base not in once}
    return recording


def _made_from_data(linear: UOp, last_older_slot: int) -> Iterator[TinyBuffer]:
    """A capture runs nothing, so a new buffer that already has memory was given its content by the host."""
    for argument in (each for call in linear.src for each in get_call_arg_uops(call)):
        if (whole := argument.buf_uop).op is Ops.BUFFER and whole.arg.slot > last_older_slot:
            yield from (part for part in _parts(whole) if part.is_allocated() and not _is_file(part.device))


class _Replay:
    """The function that hcq captures. It issues a recording, with hcq's buffers for tinygrad's."""

    def __init__(self, bridge: Bridge, recording: _Recording, examples: inspect.BoundArguments) -> None:
        self._bridge = bridge
        self._recording = recording
        self._examples = examples
        self._steps = [step for call in recording.calls for step in self._expand(call)]
        self._variables: dict[str, Operand] = {}
        self._inputs: dict[TinyBuffer, str] = {}  # their names
        self._memory: dict[TinyBuffer, Buffer] = {}
        self._written = dict.fromkeys(
            parts[slot].base for lowered, parts, _ in self._steps for slot in (lowered.written if lowered else [0])
        )
        # Each call starts from the data again, where keeping one copy would carry the last call's writes over.
        self._restored = {base: content for base, content in recording.literals.items() if base in self._written}

        given = {part.base for tensor in _tensors(examples.arguments) for part in _parts(tensor.uop)}
        own = {*given, *recording.outputs, *self._restored}
        used = [part for _, parts, _ in self._steps for part in parts]
        used += [part for tensor in _tensors(recording.result) for part in _parts(tensor.uop)]
        for base in dict.fromkeys(part.base for part in used):
            bridge._device(base.device)
            # What tinygrad has not allocated, its memory plan has replaced: those are the temporaries.
            if base.is_allocated() and base not in own:
                bridge._upload(base)
                self._memory[base] = bridge._uploaded[base]
        self._state = set(self._memory)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for name, value in self._examples.signature.bind(*args, **kwargs).arguments.items():
            self._bind(name, self._examples.arguments[name], value)
        for base, content in self._restored.items():
            self._memory[base] = self._bridge._device(base.device).array(content)
        for lowered, parts, shard in self._steps:
            if lowered is None:
                copy(*map(self._resolve, parts))
            else:
                self._launch(lowered, parts, self._variables | shard)
        self._require_distinct([base for base in self._written if base in self._state or base in self._inputs])
        return map_leaves(self._returned, self._recording.result)

    def _returned(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        buffers = _arrange(leaf, self._resolve)
        if (length := self._recording.lengths.get(leaf)) is None:
            return buffers
        return map_leaves(lambda buffer: buffer[: evaluate(length, self._variables)], buffers)

    def _expand(self, call: UOp) -> Iterator[tuple[Lowered | None, list[TinyBuffer], dict[str, int]]]:
        """A step for each device: its kernel or None for a copy, its buffers, and the variable that tells the shard."""
        body = call.src[0]
        if body.op not in (Ops.COPY, Ops.SINK, Ops.PROGRAM):
            raise UsageError(f"the function uses tinygrad's {body.op} {body.arg!r}, which is no kernel and no copy")
        lowered = None if body.op is Ops.COPY else self._bridge._lower(body)
        for parts, shard in unwrap_multi(call, list(get_call_arg_uops(call))):
            yield lowered, parts, shard

    def _bind(self, name: str, example: Any, value: Any) -> None:
        symbols = iter(leaves(value, name))
        for leaf in _leaves(example):
            if isinstance(leaf, Tensor):
                for part in _parts(leaf.uop):
                    self._inputs[part.base], buffer = next(symbols)
                    self._memory[part.base] = buffer.reshape(-1).view(np.uint8)
            elif isinstance(leaf, UOp):
                self._bind_variable(leaf.unbind()[0], *next(symbols))
            elif is_a((symbol := next(symbols))[1], Symbol):
                raise UsageError(
                    f"{symbol[0]} is a plain number, which tinygrad builds into its kernels; "
                    "pass it as a parameter of its own, or as a bound Variable"
                )

    def _bind_variable(self, variable: UOp, name: str, value: Operand) -> None:
        """tinygrad's code is right only for the values that the variable allows."""
        value, multiple = unwrap(value), variable.arg.multiple_of or 1
        work.check(bounded(value, int(variable.vmin), int(variable.vmax), name))
        if multiple > 1:
            work.check(require(less(value % multiple, 1), f"{name} must be a multiple of {multiple}"))
        if (first := self._variables.setdefault(variable.expr, value)) is not value:
            work.check(bounded(value, first, first, f"{name}, which is the variable {variable.expr} again,"))

    def _launch(self, lowered: Lowered, parts: list[TinyBuffer], variables: dict[str, Operand]) -> None:
        grid, block = ([evaluate(size, variables) for size in sizes] for sizes in (lowered.grid, lowered.block))
        arguments = [
            evaluate(each, variables) if is_variable(each) else self._resolve(parts[each.arg.slot])
            for each in lowered.parameters
        ]
        lowered.kernel.on(self._bridge._device(parts[0].device))[grid, block](*arguments)

    def _resolve(self, part: TinyBuffer) -> Buffer:
        if part.base not in self._memory:
            self._memory[part.base] = self._bridge._device(part.device).empty(part.base.nbytes)
        return _view(self._memory[part.base], part)

    def _require_distinct(self, written: list[TinyBuffer]) -> None:
        """tinygrad has fused and ordered its kernels for tensors that share no memory."""
        for base in written:
            others = [*self._inputs, *self._state] if base in self._inputs else self._inputs
            for other in others:
                if other is not base and self._memory[other].device is self._memory[base].device:
                    first, second = (self._inputs.get(each, "the function's own state") for each in (base, other))
                    message = f"{first} is written, so it must not overlap {second}; pass a copy"
                    work.require_disjoint(self._memory[base]._view, self._memory[other]._view, message)


def _unwrap(function: Any) -> tuple[Callable[..., Any], bool]:
    """The plain function, and whether it is a `TinyJit` that prunes."""
    is_method = isinstance(function, functools.partial) and hasattr(getattr(function.func, "__self__", None), "fxn")
    jit = function.func.__self__ if is_method else function
    if not hasattr(jit, "add_linear"):
        return function, False
    if jit.fxn is None:
        raise UsageError("this TinyJit was unpickled, and has only the code for its own device; pass the function")
    if is_method and function.args[0] is not None:
        return jit.fxn.__get__(function.args[0]), jit.prune
    return jit.fxn, jit.prune


def _static_names(function: Callable[..., Any], args: Any, kwargs: Any) -> list[str]:
    """tinygrad builds everything but tensors and variables into its kernels, so a graph must refuse other values."""
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError) as error:
        raise UsageError(f"the arguments do not fit {name_of(function)}: {error}") from None
    return [name for name in given if not any(isinstance(leaf, Tensor | UOp) for leaf in _leaves(given[name]))]


def _own_copy(value: Any) -> Any:
    """Gives each example memory of its own, so that no other tensor passes for it."""
    if isinstance(value, Buffer | np.ndarray):
        raise UsageError(f"the examples are tinygrad's tensors, not a {type(value).__name__}")
    if isinstance(value, UOp) and not value.is_bound_var:
        raise UsageError("a symbolic argument is one bound variable, such as Variable('n', 1, 8).bind(3)")
    if not isinstance(value, Tensor):
        return value
    if not all(isinstance(length, int) and length for length in value.shape):
        raise UsageError(
            "an example's shape is empty or symbolic; pass the whole tensor and the variable, and slice in the function"
        )
    return value.clone().realize()


def _dense(lengths: dict[Tensor, UOp], value: Any) -> Any:
    """A result as one range of memory. A symbolic length is noted, and padded to its greatest."""
    if not isinstance(value, Tensor):
        return value
    if any(isinstance(length, UOp) for length in value.shape[1:]):
        raise UsageError("only the first dimension of a result can be symbolic; pad the others, or move that one first")
    padded = value.pad_to(value.max_shape) if value.shape else value
    dense = padded.clone() if padded.uop.is_virtual else padded.contiguous()
    if value.shape and isinstance(length := value.uop.shard_shape[0], UOp):
        lengths[dense] = length
    return dense


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like `map_leaves`, which would take a variable apart, since it is a dataclass."""
    items = None if isinstance(tree, UOp) else members(tree)
    if items is None:
        return function(tree)
    return rebuild(tree, list(items), [_map(function, item) for item in items.values()])


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, tree)
    return found


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(tree) if isinstance(leaf, Tensor)]


def _parts(tensor: UOp) -> list[TinyBuffer]:
    """One for each device."""
    try:
        buffer = tensor.buffer
    except RuntimeError as error:
        raise UsageError(f"this tensor is not one range of memory: {error}") from None
    return buffer.bufs if isinstance(buffer, MultiBuffer) else [buffer]


def _is_file(device: str) -> bool:
    return device.partition(":")[0] in ("DISK", "TINYFS")


def _content(base: TinyBuffer) -> np.ndarray:
    return np.frombuffer(base.as_memoryview(), np.uint8)


def _view(whole: Buffer, part: TinyBuffer) -> Buffer:
    return whole[part.offset : part.offset + part.nbytes]


def _arrange(tensor: Tensor, resolve: Callable[[TinyBuffer], Buffer]) -> Buffer | list[Buffer]:
    """A tensor's memory with its type and shape."""
    dtype, shape = _dtype(tensor.dtype), tensor.uop.max_shard_shape
    buffers = [resolve(part).view(dtype).reshape(shape) for part in _parts(tensor.uop)]
    return buffers if isinstance(tensor.device, tuple) else buffers[0]


def _dtype(dtype: DType) -> np.dtype[Any]:
    return extended_dtype(_EXTENDED_TYPES[dtype]) if dtype in _EXTENDED_TYPES else np.dtype(dtype.fmt)
