"""Arguments and results, in whatever containers users keep them."""

import collections
import dataclasses
import enum
import functools
import gc
import math
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import hcq
from hcq.graph.jit import MAX_GRAPHS
from tests.graph.kernels import SOURCE, add, plus, read, scale, words


class Pair(NamedTuple):
    x: object
    a: object


class OwnPair(tuple):
    def __new__(cls, x, a):
        return super().__new__(cls, (x, a))


class OwnList(list):
    pass


class OwnDict(dict):
    pass


@dataclasses.dataclass
class State:
    x: object
    a: object

    def __post_init__(self):
        assert not isinstance(self.a, int) or self.a >= 0


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Frozen:
    x: object
    a: object


def by_index(value):
    return value[0], value[1]


def by_key(value):
    return value["x"], value["a"]


def by_attribute(value):
    return value.x, value.a


CONTAINERS = {
    "list": (lambda x, a: [x, a], by_index),
    "nested": (lambda x, a: ([(x,)], {1: [a]}), lambda value: (value[0][0][0], value[1][1][0])),
    "namedtuple": (Pair, by_attribute),
    "own tuple": (OwnPair, by_index),
    "own list": (lambda x, a: OwnList([x, a]), by_index),
    "dict": (dict, by_key),
    "own dict": (OwnDict, by_key),
    "ordered dict": (collections.OrderedDict, by_key),
    "default dict": (functools.partial(collections.defaultdict, list), by_key),
    "dataclass": (State, by_attribute),
    "frozen dataclass": (Frozen, by_attribute),
    "namespace": (types.SimpleNamespace, by_attribute),
}


def counted(function, **options):
    """Jitted, with a list that grows at each capture."""
    captures = []

    @functools.wraps(function)
    def counting(*args, **kwargs):
        captures.append(None)
        return function(*args, **kwargs)

    return hcq.jit(counting, **options), captures


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_are_rebound_and_returned_in_their_own_type(any_gpu, kind):
    make, split = CONTAINERS[kind]

    def step(value):
        assert type(value) is type(make(x=0, a=0))
        x, a = split(value)
        return make(x=plus(x, a), a=a * 2)

    jitted, captures = counted(step)
    first = jitted(make(x=words(any_gpu, 1), a=1))
    second = jitted(first)
    assert type(second) is type(make(x=0, a=0)) and len(captures) == 1
    assert [(read(x), a) for x, a in map(split, (first, second))] == [([2], 2), ([4], 4)]


def test_results_may_be_arguments_views_closures_and_numbers(gpu):
    closure = words(gpu, 7, 8, 9)

    def step(x, n):
        fresh = plus(x, n)
        return x, x[n:], closure, closure[:n], fresh, fresh, fresh[n].view(np.uint8), n / 2, None

    graph = hcq.capture(step, words(gpu, 0, 0, 0), 0)
    x = words(gpu, 0, 1, 2, 3)[1:]
    same, tail, whole, head, fresh, again, part, half, nothing = graph(x, 1)
    assert same is x and whole is closure and fresh is again and (half, nothing) == (0.5, None)
    assert [read(each) for each in (tail, head, fresh, part)] == [[2, 3], [7], [2, 3, 4], [3, 0, 0, 0]]
    assert tail.address == x.address + 4 and part.address == fresh.address + 4
    assert hcq.capture(lambda a, b: b, x, x)(x, closure) is closure


def test_a_returned_list_is_new_each_time():
    graph = hcq.capture(lambda: [[], {}])
    graph()[0].append(1)
    assert graph() == [[], {}]


class Box:
    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize(
    "wrap", [Box, lambda x: {x}, lambda x: collections.deque([x]), lambda x: Box([Box(x)]), lambda x: (x for _ in "a")]
)
def test_a_result_that_cannot_be_made_anew_is_refused(any_gpu, wrap):
    with pytest.raises(hcq.UsageError, match="returns"):
        hcq.capture(lambda x: wrap(plus(x, 1)), words(any_gpu, 1))


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda x: [x, x], lambda xs: xs.reverse()),
        (lambda x: [[x]], lambda xs: xs[0].append(None)),
        (lambda x: {"x": x}, lambda state: state.update(x=plus(state["x"], 1))),
        (lambda x: State(x, 1), lambda state: setattr(state, "a", state.a + 1)),
    ],
)
def test_changing_an_arguments_container_is_refused(any_gpu, make, change):
    with pytest.raises(hcq.UsageError, match="changes the"):
        hcq.capture(change, make(words(any_gpu, 1)))


def test_what_cannot_be_rebound_is_refused_by_name(any_gpu):
    freed, endless, tagged = words(any_gpu, 1), [], OwnList()
    freed.free()
    endless.append(endless)
    tagged.scale = 2
    for value, message in [
        ([np.ones(2)], r"x\[0\] is a ndarray.*device.array"),
        (State(object(), 1), "x.x is a object.*static="),
        ({1}, "set.*use a closure"),
        (freed, "x has been freed"),
        (endless, "nested deeper"),
        (tagged, "attributes"),
    ]:
        with pytest.raises(hcq.UsageError, match=message):
            hcq.capture(lambda x: None, value)
    with pytest.raises(hcq.UsageError, match="only a function"):
        hcq.capture(3)


def test_a_bare_graph_refuses_another_signature(gpus):
    x = words(gpus[0], 1, 2)
    graph = hcq.capture(lambda xs, n, mode: plus(xs[0], n), [x], 1, "fast")
    for args, message in [
        (([x[:1]], 1, "fast"), r"xs\[0\] is <Buffer uint32\[1\].*uint32\[2\]"),
        (([x.view(np.int32)], 1, "fast"), "int32"),
        (([words(gpus[1], 1, 2)], 1, "fast"), "GPU 1"),
        (([words(gpus[0], 1, 2, host=True)], 1, "fast"), "pinned"),
        (([x, x], 1, "fast"), "a sequence of 2"),
        (([x], 1.0, "fast"), "n is a float"),
        (([x], True, "fast"), "n is True"),
        (([x], 1, "slow"), "'slow'.*'fast'"),
        (([x], 1 << 64, "fast"), "64 bits"),
        (([x], 1), "missing.*mode"),
    ]:
        with pytest.raises(hcq.UsageError, match=message):
            graph(*args)
    assert read(graph((x,), np.uint8(3), mode="fast")) == [4, 5]


def test_a_bare_graph_takes_an_int_for_a_float(gpu):
    y = gpu.array(np.float32([1.5]))
    graph = hcq.capture(lambda y, a: scale[1, 1](y, a), y, 1.0)
    for a in (2, np.int64(3), np.float16(0.5)):
        graph(y, a)
    assert read(y) == [4.5]


def test_an_argument_left_to_its_default_is_a_constant(any_gpu):
    def step(xs, a=1, *, b=2):
        return plus(xs[0], a + b)

    x = words(any_gpu, 0)
    graph = hcq.capture(step, [x], b=5)
    assert read(graph([x], b=7)) == [8]
    with pytest.raises(hcq.UsageError, match=r"\(xs, b\), not \(xs, a, b\)"):
        graph([x], 3, b=7)
    with pytest.raises(hcq.UsageError, match=r"\(xs, b\), not \(xs, a\)"):
        graph([x], 3)


def test_keywords_mean_what_positions_do_and_keep_their_order(any_gpu):
    jitted, captures = counted(lambda x, a, *rest, b=0, **more: (plus(x, a + b + sum(rest)), list(more.items())))
    x = words(any_gpu, 0)
    assert [read(result[0]) for result in (jitted(x, 1), jitted(x, a=2), jitted(a=3, x=x))] == [[1], [2], [3]]
    assert len(captures) == 1
    assert read(jitted(x, 1, 2, 3, b=4)[0]) == [10]
    assert jitted(x, 0, z=1, c=2)[1] == [("z", 1), ("c", 2)]
    assert jitted(x, 0, c=3, z=4)[1] == [("c", 3), ("z", 4)]


def test_jit_captures_once_for_each_signature(gpus):
    jitted, captures = counted(lambda x, a, flag=None: (hcq.fill(x, 1), a)[1])
    x = words(gpus[0], 0, 0)
    calls = [(x, 1), (x, 1.0), (x[:1], 1), (x.view(np.int32), 1), (words(gpus[1], 0, 0), 1), ([x][0].reshape(1, 2), 1)]
    calls += [(x, 1, flag) for flag in (True, False, "a", "b", None)]
    for _ in range(2):
        for call in calls:
            assert type(jitted(*call)) is type(call[1])
    assert (jitted(words(gpus[0], 5, 5), np.int16(9)), len(captures)) == (9, len(calls))


class Mode(enum.IntEnum):
    FAST, SLOW = 1, 2


def test_static_values_are_told_apart_exactly():
    jitted, captures = counted(lambda k, n: repr(k), static=("k",))
    values = [1, 1.0, True, 0.0, -0.0, math.nan, np.float32(1), (1, 2), (1, 2.0), Mode.FAST, State(1, 2), int, Box(1)]
    for _ in range(2):
        assert [jitted(value, 0) for value in values] == list(map(repr, values))
    assert len(captures) == len(values)
    with pytest.raises(hcq.UsageError, match="cannot be hashed"):
        jitted(np.ones(2), 0)


def test_a_static_dataclass_is_compared_by_its_present_fields():
    jitted, settings = hcq.jit(lambda settings: len(range(settings.a)), static="settings"), State(None, 1)
    assert jitted(settings) == 1
    settings.a = 5
    assert jitted(settings) == 5


def test_an_enum_is_static_though_it_is_an_integer():
    jitted = hcq.jit(lambda mode: mode is Mode.FAST)
    assert [jitted(Mode.FAST), jitted(Mode.SLOW), jitted(1), jitted(Mode.FAST)] == [True, False, False, True]


def test_capturing_a_jitted_function_keeps_its_static_names(any_gpu):
    @hcq.jit(static=["times"])
    def repeat(x, times):
        """Documented."""
        for _ in range(times):
            add[1, 1](x, x, 1)

    assert (repeat.__name__, repeat.__doc__) == ("repeat", "Documented.")
    assert len(hcq.capture(repeat, words(any_gpu, 0), 3)) == 3
    for static in ("k", [1]):
        with pytest.raises(hcq.UsageError, match="static"):
            hcq.jit(lambda x: x, static=static)


def test_a_kernel_without_a_signature_keeps_its_numpy_types(gpu):
    untyped, y = hcq.Kernel.from_binary(hcq.compile(SOURCE, gpu.arch), "scale"), gpu.array(np.float32([3]))
    graph = hcq.capture(lambda y, a: untyped[1, 1](y, a), y, np.float32(1))
    nested = hcq.capture(graph, y, np.float32(1))
    for each in (graph, nested):
        each(y, np.float32(2))
        with pytest.raises(hcq.UsageError, match=r"numpy.float32"):
            each(y, 2.0)
    assert read(y) == [12]
    untyped, x = hcq.Kernel.from_binary(hcq.compile(SOURCE, gpu.arch), "add"), words(gpu, 10)
    jitted = hcq.jit(lambda x, a: untyped[1, 1](x, x, a))
    for a in (np.uint32(1), np.int32(-3), np.uint32(2)):
        jitted(x, a)
    assert read(x) == [10]


@dataclasses.dataclass
class Counter:
    total: object

    @hcq.jit
    def bump(self, amount):
        add[1, 1](self.total, self.total, amount)
        return self

    @hcq.jit
    def both(this, amount):
        return this.bump(amount), plus(this.total, 0)


def test_each_object_has_its_own_graphs_and_they_die_with_it(any_gpu):
    for start in range(5):  # new objects soon get the ids of old ones
        first, second = Counter(words(any_gpu, start)), Counter(words(any_gpu, 100))
        assert first.bump(1).bump(amount=2) is first and Counter.bump(second, 5) is second
        same, total = first.both(4)
        assert same is first and (read(total), read(second.total)) == ([start + 7], [105])
        watcher = weakref.ref(first.total._view.root)
        del first, second, same
        assert watcher() is None


def test_a_parameter_that_is_only_named_like_a_receiver_is_rebound():
    jitted, labels = hcq.jit(lambda cls: cls[0] + 1), [1]
    assert jitted(labels) == 2
    labels[0] = 5
    assert jitted(labels) == 6


def test_a_method_can_be_captured(any_gpu):
    counter = Counter(words(any_gpu, 0))
    hcq.capture(counter.bump, 0)(3)
    assert hcq.capture(Counter.bump, counter, 0)(counter, 4) is counter
    assert read(counter.total) == [7]


def test_an_object_that_jits_its_own_method_is_collected(any_gpu):
    class Layer:
        def __init__(self):
            self.total, self.step = words(any_gpu, 0), hcq.jit(self._step)

        def _step(self):
            add[1, 1](self.total, self.total, 1)
            return self

    layer = Layer()
    assert layer.step().step() is layer
    watcher = weakref.ref(layer)
    del layer
    gc.collect()
    assert watcher() is None


def test_the_cache_of_a_jitted_function_is_bounded(any_gpu):
    tables = []

    @hcq.jit(static="k")
    def step(k):
        return read_table(tables[-1])

    def read_table(watcher):
        return plus(watcher(), 0)

    for k in range(MAX_GRAPHS + 10):
        table = words(any_gpu, k)
        tables.append(weakref.ref(table))
        step(k)
    gc.collect()
    assert [watcher() is not None for watcher in tables] == [False] * 10 + [True] * MAX_GRAPHS
    assert read(step(20)) == [20]


def test_every_cached_signature_replays_without_python_and_the_least_used_goes(any_gpu, through_python):
    out, x, captured = words(any_gpu, 0), words(any_gpu, 1000), []

    @hcq.jit(static="k")
    def step(k):
        captured.append(k)
        add[1, 1](out, x, k)

    for k in range(MAX_GRAPHS):
        step(k)
    any_gpu.synchronize()
    through_python.clear()
    for k in (*range(1, MAX_GRAPHS, 2), *reversed(range(0, MAX_GRAPHS, 2))):
        step(k)
        assert read(out) == [1000 + k]
    assert not through_python
    for k in (MAX_GRAPHS, 0, 3, 1):
        step(k)
    assert captured[MAX_GRAPHS:] == [MAX_GRAPHS, 1]


def test_a_jitted_function_outlives_its_devices():
    current = []
    step = hcq.jit(lambda: plus(current[-1], 1))
    for value in (1, 2):
        with hcq.open("mock:gfx1100") as (gpu,):
            current.append(words(gpu, value))
            assert read(step()) == [value + 1]


@pytest.mark.parametrize("make", [lambda step, *args: hcq.jit(step), hcq.capture], ids=["jit", "capture"])
def test_keywords_dicts_and_named_tuples_replay_without_python(any_gpu, through_python, make):
    def step(out, /, table, pair, a=0):
        add[1, 1](out, table["x"], table[7] + pair.a + a)
        return table["x"], pair.x

    out, x, y = (words(any_gpu, value) for value in (0, 1000, 2000))
    replay = make(step, out, {"x": x, 7: 0}, Pair(y, 0), 0)
    replay(out, {"x": x, 7: 0}, Pair(y, 0), 0)
    any_gpu.synchronize()
    through_python.clear()
    assert replay(out, {"x": y, 7: 1}, Pair(x, 20), a=300) == (y, x) and read(out) == [2321]
    assert replay(out, a=100, pair=Pair(y, 30), table={"x": x, 7: 2}) == (x, y) and read(out) == [1132]
    assert not through_python


Other = collections.namedtuple("Other", "x a")


@pytest.mark.parametrize(
    "call",
    [
        lambda graph, x: graph({"b": 2, "a": 1}, Pair(x, 0)),
        lambda graph, x: graph({"a": 1, "c": 2}, Pair(x, 0)),
        lambda graph, x: graph({"a": 1}, Pair(x, 0)),
        lambda graph, x: graph({"a": 1, "b": 2, "c": 3}, Pair(x, 0)),
        lambda graph, x: graph(collections.OrderedDict(a=1, b=2), Pair(x, 0)),
        lambda graph, x: graph({"a": 1, "b": 2}, Other(x, 0)),
        lambda graph, x: graph({"a": 1, "b": 2}, (x, 0)),
        lambda graph, x: graph({"a": 1, "b": 2}, tuple.__new__(Pair, [x])),
        lambda graph, x: graph({"a": 1, "b": 2}, other=Pair(x, 0)),
        lambda graph, x: graph({"a": 1, "b": 2}, table=Pair(x, 0)),
        lambda graph, x: graph({"a": 1, "b": 2}, Pair(x, 0), pair=Pair(x, 0)),
        lambda graph, x: graph(table={"a": 1, "b": 2}, pair=Pair(x, 0)),
    ],
)
def test_a_record_or_a_keyword_that_is_nearly_right_is_refused(any_gpu, call):
    def step(table, /, pair):
        add[1, 1](pair.x, pair.x, table["a"] - table["b"] + 2)

    x = words(any_gpu, 0)
    graph = hcq.capture(step, {"a": 1, "b": 2}, Pair(x, 0))
    with pytest.raises(hcq.UsageError):
        call(graph, x)
    assert read(x) == [0]


@pytest.mark.parametrize("kind", ["dataclass", "frozen dataclass", "namespace"])
def test_objects_and_any_keywords_replay_without_python(any_gpu, through_python, kind):
    make, _ = CONTAINERS[kind]

    @hcq.jit
    def step(out, skipped=0, late=0, *, state, **more):
        add[1, 1](out, state.x, state.a + late + more["extra"])

    out, x = words(any_gpu, 0), words(any_gpu, 1000)
    step(out, late=0, state=make(x=x, a=0), extra=0)
    any_gpu.synchronize()
    through_python.clear()
    step(extra=3, state=make(x=x, a=20), late=100, out=out)
    assert read(out) == [1123] and not through_python


def test_an_attribute_that_is_added_later_is_seen(any_gpu):
    step, state = hcq.jit(lambda state: getattr(state, "extra", state.a)), State(None, 1)
    assert [step(state), step(state)] == [1, 1]
    state.extra = 5
    assert step(state) == 5
