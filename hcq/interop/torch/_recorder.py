"""Running a function on tensors that have no values, and noting each of ATen's operators that it reaches."""

import gc
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from hcq.errors import UsageError
from hcq.interop.torch import _private
from hcq.interop.torch._group import FOREIGN
from hcq.interop.torch._memo import Memo
from hcq.interop.torch._memory import check_tensor
from hcq.interop.torch._objects import Snapshot
from hcq.interop.torch._operators import REDIRECTS
from hcq.interop.torch._questions import Questions
from hcq.interop.torch._seeds import Seeds

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_DEVICE = torch.ops.prim.device.default
_LITERALS = aten.lift_fresh.default, aten.lift_fresh_copy.default
_READING = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__}
_FUSED_OPTIMIZERS = "_fused_adam", "_fused_adagrad", "_fused_sgd"
_ON_THE_GPU = "a graph's values stay on the GPU"


@dataclass
class Input:
    """An argument, a parameter, state, or memory for a result."""

    name: str
    fake: torch.Tensor
    real: torch.Tensor | None  # of what the function reaches by itself
    node: torch.fx.Node
    is_written: bool = False
    is_result: bool = False
    is_literal: bool = False  # made anew by each call


class Recorder(_private.TorchDispatchMode):  # type: ignore[misc]
    """It sits below autograd, so a backward pass is recorded like anything else."""

    supports_higher_order_operators = True  # so that they get here, to be refused by name

    def __init__(self, fake_mode: Any, symbols: list[torch.SymInt], objects: Snapshot, questions: Questions) -> None:
        super().__init__()
        self.graph = torch.fx.Graph()
        self.inputs: list[Input] = []
        self.seeds = Seeds()
        self._memo = Memo()
        self._made: list[weakref.ref[torch.Tensor]] = []
        self._fake_mode, self._objects, self._questions = fake_mode, objects, questions
        self._last_placeholder: torch.fx.Node | None = None
        tracer = torch.fx.proxy.GraphAppendingTracer(self.graph)
        self._symbols = {_private.expression(each): torch.fx.Proxy(self._placeholder(), tracer) for each in symbols}
        self._numbers: dict[Any, Any] = {}  # nodes, by expression
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # a real tensor and its fake, by id
        self._by_storage: dict[torch.UntypedStorage, Input] = {}
        self._by_fake_storage: dict[torch.UntypedStorage, Input] = {}

    def new_input(self, name: str, shape: Any, dtype: torch.dtype, real: torch.Tensor | None = None) -> torch.Tensor:
        """Call it while this mode is not active."""
        with self._fake_mode, torch.inference_mode(False):  # or autograd refuses a view of a parameter
            fake: torch.Tensor = (
                torch.empty(shape, dtype=dtype) if real is None else _private.fake_like(self._fake_mode, real)
            )
        self.inputs.append(new := Input(name, fake, real, self._placeholder()))
        self._by_fake_storage[fake.untyped_storage()] = new
        self._track(fake, new.node)
        return fake

    def has_survivors(self) -> bool:
        """Whether the function has kept a tensor that it made."""
        own = {id(each.fake) for each in self.inputs} | {id(fake) for _, fake in self._stand_ins.values()}
        for collect in (bool, gc.collect):  # the second takes long
            collect()
            if all((tensor := each()) is None or id(tensor) in own for each in self._made):
                return False
        return True

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _DEVICE:  # C++ asks this several times for each operator
            return args[0].device
        if function in _LITERALS:
            return self._literal(args[0])
        if function.namespace == "c10d":  # the bridge's own group never gets here
            raise UsageError(FOREIGN)
        if function.namespace == "higher_order":
            raise UsageError(f"hcq has no GPU kernel for {function}; for a condition, see torch.where and hcq.cond")
        if function.__name__.startswith(_FUSED_OPTIMIZERS):
            raise UsageError("make the optimizer without fused=True; a graph's arithmetic is fused anyway")
        if function.namespace == "profiler":
            return function(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in function.tags:
            self.seeds.note_draw()
        given, (args, kwargs) = args, _map(self._fake, (args, kwargs or {}))
        if function.namespace == "_c10d_functional" and getattr(args[0], "constant", None) is not None:
            # torch would run it on the literal's value, and take that for the result.
            unknown = self.__torch_dispatch__(aten.empty.memory_format, (), (args[0].shape,), {"dtype": args[0].dtype})
            args = self._apply(aten.copy_.default, unknown, args[0]), *args[1:]
        with self._questions.from_function():
            _ask_what_torch_assumes(function, *args)
        written = [*_tensors(_private.written_arguments(function, args, kwargs))]
        try:
            with self._questions.from_function(False):
                result = function(*args, **kwargs) if written else self._memo.call(function, args, kwargs)
        except _private.DataDependentOutputException:
            raise UsageError(
                f"the function reads a tensor's value, as `if` and item() do ({function}), but {_ON_THE_GPU}; "
                'use torch.where, or torch.compile(backend="hcq"), which returns to the host there'
            ) from None
        except _private.UnsupportedOperatorException:
            raise UsageError(f"hcq has no GPU kernel for {function}, and runs nothing on the CPU") from None
        except _private.DynamicOutputShapeException:
            raise UsageError(f"the shape of what {function} gives depends on values, but {_ON_THE_GPU}") from None
        if not written and next(_tensors(result), None) is None and "assert" not in str(function):
            return result  # of a question about a shape, or about a literal
        for tensor in written:
            self._note_write(function, tensor)
        node = self.graph.call_function(function, *_map(self._operand, (args, kwargs)))
        self._track(result, node)
        return given[0] if args and result is args[0] else result

    def _note_write(self, function: Any, tensor: torch.Tensor) -> None:
        self._memo.forget(tensor)
        if (target := self._by_fake_storage.get(tensor.untyped_storage())) is None:
            return
        if torch.Tag.inplace_view not in function.tags:
            target.is_written = True
        elif tensor is target.fake and function is not aten.detach_.default:
            raise UsageError(f"{function} changes the shape or the strides of {target.name}, which a buffer keeps")

    def _literal(self, real: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor` makes. Its fake keeps the value, so `item()` of it works."""
        source = self.new_input("a literal", real.shape, real.dtype, _private.real_copy(real))
        self.inputs[-1].is_literal = True
        fake: torch.Tensor = aten.lift_fresh.default(real)
        self._track(fake, self.graph.call_function(aten.clone.default, (self._operand(source),)))
        return fake

    def _fake(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if isinstance(value, _private.FakeTensor):
            self._operand(value)
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, self._lift(value)
        return self._stand_ins[id(value)][1]

    def _lift(self, real: torch.Tensor) -> torch.Tensor:
        """A storage is one input, and every other tensor in it a view of that: so no two inputs share memory."""
        name = self._objects.name(real)
        if type(real).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or real.is_conj() or real.is_neg():
            raise UsageError(f"{name} is a {type(real).__name__} with operators of its own; make it a plain tensor")
        storage = check_tensor(real, name).untyped_storage()
        self._objects.note(real)
        if storage not in self._by_storage:
            whole = _private.whole_storage(real)
            self.new_input(name, whole.shape, whole.dtype, whole)
            self._by_storage[storage] = self.inputs[-1]
        base = self._by_storage[storage]
        geometry = real.shape, real.stride(), real.storage_offset()
        fake = base.fake
        if real.dtype != fake.dtype:
            fake = self._apply(
                aten.view.dtype, self._apply(aten.as_strided.default, fake, [fake.numel()], [1]), real.dtype
            )
        if geometry != (fake.shape, fake.stride(), 0):
            fake = self._apply(aten.as_strided.default, fake, *geometry)
        return fake

    def _apply(self, function: Any, *args: Any) -> Any:
        return self.__torch_dispatch__(function, (), args)

    def _placeholder(self) -> torch.fx.Node:
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            self._last_placeholder = self.graph.placeholder("input_")
        self._last_placeholder.target = self._last_placeholder.name
        return self._last_placeholder

    def _track(self, result: Any, node: torch.fx.Node) -> None:
        if isinstance(result, torch.Tensor):
            vars(result)["hcq_node"] = node
            self._made.append(weakref.ref(result))
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None:
                    self._track(item, self.graph.call_function(operator.getitem, (node, index)))

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            node = vars(value).get("hcq_node")
            if node is None or node.graph is not self.graph:
                raise KeptTensorError(value)
            return node
        if isinstance(value, _SYMBOLIC):
            if (expression := _private.expression(value)) not in self._numbers:
                number = _private.interpret(expression, self._symbols)
                self._numbers[expression] = number.node if isinstance(number, torch.fx.Proxy) else number
            return self._numbers[expression]
        if isinstance(value, torch.Generator):
            raise UsageError("random numbers come from the GPU's own generator; leave out `generator`")
        if isinstance(value, torch.device) and value.type != "cpu":
            raise UsageError(f"the function makes a tensor on {value}; keep it on the CPU, which hcq maps to its GPU")
        return value


class KeptTensorError(Exception):
    """The function has used a tensor that an earlier trace made."""


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    """For the calls that never reach an operator, and those that torch would send down a path for the CPU."""

    def __init__(self, objects: Snapshot, questions: Questions) -> None:
        super().__init__()
        self._objects, self._questions = objects, questions

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READING and getattr(args[0], "constant", None) is None:
            self._refuse(f"reads the values of {self._objects.name(args[0])} with {function.__name__}()")
        if getattr(function, "__name__", "") == "__set__":
            if function.__self__ is torch.Tensor.data:
                if vars(args[1]).get("hcq_data_of") == _identity(args[0], args[1]):
                    return None  # the end of `p.data -= step`, which was done in place
                self._refuse(f"assigns to the `data` of {self._objects.name(args[0])}, where copy_() would do")
            if function.__self__ is torch.Tensor.grad:
                self._objects.note(args[0])
        if function in REDIRECTS:  # a flag such as `is_causal` may be a question that the function has left open
            kwargs = {
                name: bool(each) if type(each) is torch.SymBool else each for name, each in (kwargs or {}).items()
            }
        with self._questions.from_function(False):
            result = REDIRECTS.get(function, function)(*args, **kwargs or {})
        if getattr(function, "__self__", None) is torch.Tensor.data:
            vars(result)["hcq_data_of"] = _identity(args[0], result)
        return result

    def _refuse(self, deed: str) -> NoReturn:
        raise UsageError(f"the function {deed}, but {_ON_THE_GPU}")


def _identity(owner: torch.Tensor, data: torch.Tensor) -> tuple[Any, ...]:
    return id(owner), data.shape, data.stride(), data.storage_offset()


def _ask_what_torch_assumes(function: Any, *args: Any) -> None:
    """It would take it that no symbolic length is 1, and that an index from the end is in range."""
    if function.overloadpacket in (aten.squeeze, aten.squeeze_):
        shape, axes = args[0].shape, args[1] if args[1:] else range(args[0].dim())
        for axis in [axes] if isinstance(axes, int) else axes:
            bool(-len(shape) <= axis < len(shape) and shape[axis] == 1)
    elif function is aten.select.int and args[0].dim() and args[2] < -args[0].size(args[1]):
        raise IndexError(f"index {args[2]} is out of range for axis {args[1]}")


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return tuple(items) if type(value) is tuple else items
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    return function(value)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
