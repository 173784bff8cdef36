import collections
import functools
import gc
import threading

import numpy as np
import pytest

import hcq

accumulate = hcq.Kernel("__global__ void accumulate(int *total, int *x) { *x = *total += *x; }", "accumulate")


class Optimizer:
    def __init__(self):
        self.state = {}

    def update(self, x):
        if not self.state:
            self.state["totals"] = [x.device.zeros(1, np.int32)]
        accumulate[1, 1](self.state["totals"][0], x)

    step = hcq.jit(update)


def test_state_made_on_first_use_is_refused_not_reset(gpu):
    in_closure = Optimizer()
    for step in (Optimizer().step, Optimizer().step, hcq.jit(lambda x: in_closure.update(x))):
        step(x := gpu.array(np.int32([3])))
        with pytest.raises(hcq.UsageError, match="before the first call"):
            step(x)
        assert x.numpy().tolist() == [3]


def behind_a_cache(make):
    return functools.cache(make)


def in_a_thread_local(make):
    local = threading.local()
    return lambda: vars(local).setdefault("state", make())


def as_a_view_in_a_generator(make):
    def forever():
        view = make().reshape(1, 1)[0]
        while True:
            yield view

    return forever().__next__


def on_a_class(make):
    class Holder:
        state = None

    def get():
        Holder.state = Holder.state or make()
        return Holder.state

    return get


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("keep", [behind_a_cache, in_a_thread_local, as_a_view_in_a_generator, on_a_class])
def test_state_is_noticed_wherever_it_is_kept(gpu, keep, returned):
    state = keep(lambda: gpu.zeros(1, np.int32))

    @hcq.jit
    def step(x):
        accumulate[1, 1](state(), x)
        return state() if returned else None

    step(x := gpu.array(np.int32([3])))
    with pytest.raises(hcq.UsageError, match="before the first call"):
        step(x)


def test_temporaries_that_nobody_keeps_cost_no_second_capture_and_no_collection(gpu, monkeypatch):
    captures = []
    inner = hcq.capture(lambda x: accumulate[1, 1](gpu.zeros(1, np.int32), x), gpu.empty(1, np.int32))

    @hcq.jit
    def step(x, n):
        captures.append(None)
        first, second = gpu.zeros(4, np.int32), gpu.array(np.int32([1, 2, 3, 4]))
        hcq.copy(first[:n], second[:n])
        hcq.copy(second[n : n + 1], second[:1])
        hcq.allreduce([first])
        inner(second[:1])
        accumulate[1, 1](first, x)
        return first, {"again": [first, second[1:]]}

    monkeypatch.setattr(gc, "collect", lambda: pytest.fail("the trace holds a stand-in"))
    x = gpu.zeros(1, np.int32)
    for _ in range(3):
        step(x, 2)
    assert (x.numpy().tolist(), len(captures)) == ([3], 1)


def test_a_temporary_in_a_dead_cycle_is_no_state(gpu):
    captures = []

    @hcq.jit
    def step(x):
        captures.append(None)
        cycle = [gpu.array(np.int32([1]))]
        cycle.append(cycle)
        accumulate[1, 1](cycle[0], x)

    x = gpu.zeros(1, np.int32)
    step(x), step(x)
    assert (x.numpy().tolist(), len(captures)) == ([2], 1)


def test_a_function_that_only_notes_a_temporary_goes_on_working(gpu):
    noted = []

    @hcq.jit
    def step(x):
        noted.append(x.device.array(np.int32([1])))
        accumulate[1, 1](noted[-1], x)

    x = gpu.zeros(1, np.int32)
    for _ in range(5):
        step(x)
    assert (x.numpy().tolist(), len(noted)) == ([5], 5)


def jitted(function, *examples):
    return hcq.jit(function)


both_ways = pytest.mark.parametrize("make", [jitted, hcq.capture], ids=["jit", "capture"])


def test_a_bare_graph_does_not_reset_state_made_on_first_use(any_gpu, tmp_path):
    x = any_gpu.array(np.int32([3]))
    graph = hcq.capture(Optimizer().update, x)
    graph(x)
    for use in (lambda: graph(x), lambda: graph(x), lambda: graph.save(tmp_path / "g"), lambda: hcq.capture(graph, x)):
        with pytest.raises(hcq.UsageError, match="before the first call"):
            use()
    assert x.numpy().tolist() == [3]


@both_ways
@pytest.mark.parametrize("delay", [1, 2, 5])
@pytest.mark.parametrize("bounded", [False, True])
def test_a_delay_line_is_right_until_it_is_refused(any_gpu, make, delay, bounded):
    line = collections.deque([any_gpu.zeros(1, np.int32)] * delay, delay if bounded else None)

    def step(out, x):
        hcq.copy(out, line[-delay])
        line.append(x)

    out, x = any_gpu.array(np.int32([9])), any_gpu.array(np.int32([1]))
    replay = make(step, out, x)
    for _ in range(delay):
        replay(out, x)
        assert out.numpy().tolist() == [0]
    with pytest.raises(hcq.UsageError, match="has kept it"):
        replay(out, x)


@both_ways
def test_a_number_that_is_accumulated_is_refused(any_gpu, make):
    elapsed = 0.0

    def step(out, dt):
        nonlocal elapsed
        elapsed += dt
        hcq.fill(out, elapsed)

    out = any_gpu.zeros(1, np.float32)
    replay = make(step, out, 1.0)
    replay(out, 1.0)
    with pytest.raises(hcq.UsageError, match=r"dt.*has kept it"):
        replay(out, 1.0)


@both_ways
def test_a_function_that_overwrites_what_it_stored_is_soon_replayed_natively(any_gpu, make, through_python):
    last, traces = {}, []

    def step(out, x, n):
        traces.append(None)
        last.update(x=x, n=n + 1, part=out[n:])
        hcq.fill(out, n)

    out, x = any_gpu.zeros(4, np.int32), any_gpu.zeros(1)
    replay = make(step, out, x, 0)
    for n in range(5):
        through_python.clear()
        replay(out, x, n)
        assert out.numpy().tolist() == [n] * 4
    assert len(traces) == 2 and not through_python


class Ring:
    def __init__(self, gpu):
        self.position, self.front, self.back = 0, gpu.zeros(4, np.int32), gpu.zeros(4, np.int32)

    def push(self, value):
        hcq.copy(self.back, self.front)
        hcq.fill(self.back[self.position % 4], value)
        self.position, self.front, self.back = self.position + 1, self.back, self.front

    jitted_push = hcq.jit(push)


def test_a_method_that_advances_its_object_is_traced_at_every_call(any_gpu, caplog):
    ring = Ring(any_gpu)
    for value in range(22):
        ring.jitted_push(value)
    assert (ring.front.numpy().tolist(), ring.position) == ([20, 21, 18, 19], 22)
    assert [record.getMessage().count("attribute position") for record in caplog.records] == [1]

    graph = hcq.capture(Ring(any_gpu).push, 0)
    graph(1)
    with pytest.raises(hcq.UsageError, match=r"attribute position.*node 0"):
        graph(2)


def test_state_that_is_keyed_by_an_argument_is_found(any_gpu):
    first, second = any_gpu.array(np.int32([1])), any_gpu.array(np.int32([10]))
    totals = {first: any_gpu.zeros(1, np.int32), second: any_gpu.zeros(1, np.int32)}
    step = hcq.jit(lambda x: accumulate[1, 1](totals[x], x))
    for x in (first, first, second, first):
        step(x)
    assert [total.numpy().tolist() for total in totals.values()] == [[4], [10]]


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_checked_function_names_the_node_that_a_global_has_changed(any_gpu, monkeypatch, by_variable):
    settings = {"value": 1, "again": False}

    def step(out, n):
        out.write(np.int32([5, 6]))
        hcq.fill(out[n:], settings["value"])
        if settings["again"]:
            accumulate[1, 1](out, out)

    monkeypatch.setenv("HCQ_CHECK", " True" if by_variable else "")
    checked, out = hcq.jit(step, check=not by_variable), any_gpu.zeros(2, np.int32)
    for n in (0, 1, 1):
        checked(out, n)
    for change, message in [({"again": True}, "node 2 was absent.*accumulate"), ({"value": 2}, r"node 1 \(a fill\)")]:
        settings |= change
        with pytest.raises(hcq.UsageError, match=message):
            checked(out, 0)
    assert out.numpy().tolist() == [5, 1]


def test_a_switch_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setenv("HCQ_CHECK", "maybe")
    with pytest.raises(hcq.UsageError, match="HCQ_CHECK is 'maybe'"):
        hcq.capture(lambda: None)


def test_a_function_that_hashes_its_arguments_replays_natively_while_they_stay(any_gpu, through_python):
    totals, x, y = (any_gpu.array(np.int32([value])) for value in (0, 1, 10))
    frozen = {y}
    step = hcq.jit(lambda x: None if x in frozen else accumulate[1, 1](totals, x))
    step(x)
    any_gpu.synchronize()
    through_python.clear()
    step(x)
    assert not through_python
    step(y)
    assert totals.numpy().tolist() == [2]


def test_state_in_an_objects_slots_and_containers_is_seen(any_gpu):
    class Schedule:
        __slots__ = ("state",)

        @hcq.jit
        def step(self, out):
            self.state["steps"][0] += 1
            hcq.fill(out, self.state["steps"][0])

    schedule, out = Schedule(), any_gpu.zeros(1, np.int32)
    schedule.state = {"steps": [0]}
    for _ in range(3):
        schedule.step(out)
    assert out.numpy().tolist() == [3]
