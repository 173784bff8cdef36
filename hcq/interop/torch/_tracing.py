"""A function's work as one graph of ATen's operators, with all that it reads and writes as inputs."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sympy
import torch

from hcq.errors import UsageError
from hcq.graph.tracing.containers import attributes, leaves, member_name, members, rebuild
from hcq.interop.torch import _private
from hcq.interop.torch._objects import ABSENT, Change, Snapshot
from hcq.interop.torch._questions import Questions
from hcq.interop.torch._recorder import Input, KeptTensorError, Recorder, Watcher
from hcq.interop.torch._shapes import Axes, Formula, Lengths, Variable, formula

_Value = TypeVar("_Value")

log = logging.getLogger("hcq")


class Fields(dict[Any, Any]):
    """For a result whose items are attributes too, as in `transformers`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


class Output:
    """In a result, for a tensor. As a dataclass it would be taken for a container."""

    def __init__(self, shape: list[Formula], dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype


class Number:
    """In a result, for an integer."""

    def __init__(self, value: Formula) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Number({self.value})"


_UNSEEN = "in a place such as an lru_cache, which now holds a stand-in and must be cleared"
_COMPARED = Number, float, bool, str, type(None)


@dataclass
class Traced:
    graph: torch.fx.Graph  # takes the symbols and then the inputs, and returns nothing
    fake_mode: Any
    lengths: Lengths  # that it was traced with
    symbols: dict[Variable, torch.SymInt]  # for those above 1. The trace serves no other value of the rest
    inputs: list[Input]
    result: Any
    replaced: dict[str, torch.Tensor] = field(default_factory=dict)  # by path; no replay does that to them

    @property
    def fixed(self) -> set[Variable]:
        return {each for each, symbol in self.symbols.items() if _private.is_fixed(symbol) and each.least < each.most}

    def at(self, values: Mapping[Variable, _Value]) -> dict[Any, _Value]:
        """By sympy's symbols."""
        return {_private.expression(symbol): values[each] for each, symbol in self.symbols.items()}

    def describe(self, condition: Any) -> str:
        """In the user's names."""
        return str(condition.xreplace(self.at({each: sympy.Symbol(each.name) for each in self.symbols})))

    @property
    def text(self) -> str:
        """Equal for equal work."""
        symbols = [(each, self.lengths[each], symbol) for each, symbol in self.symbols.items()]
        inputs = [(each.fake.shape, each.fake.stride(), each.fake.dtype) for each in self.inputs]
        nodes = [(each.name, _name(each.target), each.args, each.kwargs) for each in self.graph.nodes]
        return repr((symbols, inputs, nodes, _private.guards(self.fake_mode)))


def named_leaves(bound: inspect.BoundArguments) -> dict[str, Any]:
    return dict(leaf for name, value in bound.arguments.items() for leaf in leaves(value, name))


def trace(function: Callable[..., Any], examples: inspect.BoundArguments, axes: Axes, lengths: Lengths) -> Traced:
    """Leaves the function's objects as they were."""
    objects = Snapshot(function)
    changes: list[Change] = []
    try:
        with _private.for_every_length(), _without_autocast_cache():
            traced, keeps_tensors = _run(function, examples, axes, lengths, objects)
            changes = objects.changes() + objects.changed_gradients()
            traced.replaced = {path: old for path, old, _ in changes if _has_storage(old)}
            # A replay runs none of its Python, so the next call has to do the same as this one.
            if changes or keeps_tensors:
                _check_repeat(traced, _run(function, examples, axes, lengths, objects)[0], changes)
                _warn_of_numbers(changes, objects.changes())
            return traced
    except KeptTensorError as error:
        place = next((each.path for each in changes if _holds(each.after, error.args[0])), _UNSEEN)
        raise UsageError(
            f"the function uses a tensor that its last call made and kept ({place}), and a replay would start afresh; "
            "make such state before the capture and with a fixed shape, as a static cache has, or an optimizer after "
            "its first step, and have a training step call zero_grad()"
        ) from None
    finally:
        objects.restore()


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """It would keep stand-ins for the casts of parameters, or serve casts that a replay never repeats."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _run(
    function: Callable[..., Any], examples: inspect.BoundArguments, axes: Axes, lengths: Lengths, objects: Snapshot
) -> tuple[Traced, bool]:
    """Also returns whether the function has kept a tensor that it made."""
    questions = Questions()
    fake_mode = _private.new_fake_mode(questions.answer)
    symbols = {
        each: _private.new_symbol(fake_mode, f"length{index}", length, each.least, each.most)
        for index, (each, length) in enumerate(lengths.items())
        if length > 1
    }
    recorder = Recorder(fake_mode, list(symbols.values()), objects, questions)

    def stand_in(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        shape = list(leaf.shape)
        for index, (variable, scale, shift) in axes.get(name, {}).items():
            shape[index] = scale * symbols.get(variable, lengths[variable]) + shift
        return recorder.new_input(name, shape, leaf.dtype).requires_grad_(leaf.requires_grad)

    arguments = {name: _map_named(stand_in, value, name) for name, value in examples.arguments.items()}
    call = inspect.BoundArguments(examples.signature, arguments)
    given = named_leaves(call)
    watcher = Watcher(objects, questions)
    with recorder.seeds.watched(), _private.tracing(fake_mode), recorder, watcher, questions.from_function():
        result = _plain(function(*call.args, **call.kwargs))
    if [*map(id, named_leaves(call).values())] != [*map(id, given.values())]:
        raise UsageError("the function changes a container among its arguments; return a new one instead")
    with _private.tracing(fake_mode), torch.no_grad():
        result = _map_named(lambda name, leaf: store_result(recorder, name, leaf), result, "result")
        with recorder:
            _keep_state_in_place(objects)
    recorder.graph.output(())
    objects.forget_history()
    traced = Traced(recorder.graph, fake_mode, lengths, symbols, recorder.inputs, result)
    return traced, recorder.has_survivors()


def store_result(recorder: Recorder, name: str, leaf: Any) -> Any:
    """A result is copied to an input of its own. Inductor fuses that, and it is always new and contiguous."""
    if isinstance(leaf, torch.Tensor):
        memory = recorder.new_input(name, leaf.shape, leaf.dtype)
        recorder.inputs[-1].is_result = True
        with recorder:
            memory.copy_(leaf)
        return Output([*map(formula, leaf.shape)], leaf.dtype)
    if type(leaf) in (int, torch.SymInt):
        return Number(formula(leaf))
    if isinstance(leaf, torch.SymFloat | torch.SymBool) or Snapshot(leaf).paths:
        raise UsageError(
            f"{name} is a {type(leaf).__name__}, which a graph cannot make; return tensors and integers, in tuples, "
            "lists, dicts or dataclasses (for a model of transformers, set config.use_cache = False)"
        )
    return leaf


def _keep_state_in_place(objects: Snapshot) -> None:
    """`self.state = new` becomes a copy into the tensor that was there."""
    moves = []
    for path, old, new in objects.changes():
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and _is_like(old, new):
            if not objects.is_alone(old):
                raise UsageError(f"the function assigns to {path}, whose memory has other names too; use copy_()")
            moves.append((old, new.clone()))
    for old, new in moves:
        old.copy_(new)
        objects.restore(only=old)


def _is_like(old: torch.Tensor, new: torch.Tensor) -> bool:
    is_static = all(type(length) is int for length in new.shape)
    return is_static and old.shape == new.shape and old.dtype == new.dtype


def _check_repeat(first: Traced, second: Traced, changes: list[Change]) -> None:
    places = ", ".join(each.path for each in changes[:3]) or "something that it keeps"
    if not _is_same_work(first, second):
        raise UsageError(
            f"the function changes {places}, and its next call does other work; "
            "a replay runs no Python, so keep what changes in a tensor"
        )


def _warn_of_numbers(first: list[Change], both: list[Change]) -> None:
    """Takes the changes of the first call, and of two. A counter may start as an attribute of its class."""
    last = {each.path: each.after for each in both}
    values = {path: (before, after, last.get(path, before)) for path, before, after in first}
    distinct = {path: {each for each in seen if isinstance(each, int | float)} for path, seen in values.items()}
    if numbers := [path for path, seen in distinct.items() if len(seen) > 1]:
        log.warning("the function changes %s, which replays of its graph will not do", ", ".join(numbers[:3]))


def _is_same_work(first: Traced, second: Traced) -> bool:
    results = [[repr(leaf) for leaf in leaves(each.result) if type(leaf[1]) in _COMPARED] for each in (first, second)]
    return first.text == second.text and results[0] == results[1] and all(map(_is_same, first.inputs, second.inputs))


def _is_same(first: Input, second: Input) -> bool:
    if first.real is None or second.real is None:
        return first.real is second.real
    storages = first.real.untyped_storage(), second.real.untyped_storage()
    return storages[0] is storages[1] or (first.is_literal and bytes(storages[0]) == bytes(storages[1]))


def _has_storage(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _holds(value: Any, tensor: torch.Tensor) -> bool:
    return value is not ABSENT and id(tensor) in Snapshot(value).paths


def _plain(value: Any) -> Any:
    if isinstance(value, dict) and attributes(value):
        return Fields({key: _plain(item) for key, item in value.items()})
    items = members(value)
    return value if items is None else rebuild(value, list(items), [*map(_plain, items.values())])


def _map_named(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    if (items := members(tree)) is None:
        return function(name, tree)
    mapped = [_map_named(function, item, member_name(name, tree, key)) for key, item in items.items()]
    return rebuild(tree, list(items), mapped)


def _name(target: Any) -> str:
    return str(target) if hasattr(target, "overloadpacket") else getattr(target, "__name__", target)
