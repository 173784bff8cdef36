"""Random functions with Python state around their work: each call equals the eager one, until one is refused."""

import collections
import random
import types

import pytest

import hcq
from tests.graph.kernels import add, mix, plus, read, words

BUFFERS = ["a", "b", "out", "self.kept", "table['kept']", "line[0]", "line[-1]", "held", "self.own"]
NUMBERS = ["n", "n + 1", "3", "self.number", "table['number']", "total"]
STATEMENTS = [
    "add[1, 1](out, {buffer}, {number})",
    "mix[1, 1]({buffer}, {buffer}, {number}, 1)",
    "hcq.copy(out, {buffer})",
    "self.kept = {buffer}",
    "self.number += {number}",
    "self.kept, self.own = self.own, self.kept",
    "table['kept'] = plus({argument}, 1)",
    "table['kept'] = {argument}",
    "table['number'] = n * 2",
    "line.append({argument})",
    "held = {argument}",
    "total += n",
    "log.append(({argument}, n))",
    "table['lazy'] = table.get('lazy') or gpu.zeros(1, 'u4'); add[1, 1](table['lazy'], table['lazy'], 1)",
    "hcq.copy(out, table.setdefault({argument}, self.own))",
    "add[1, 1](out, out, 1 if a is b else 2)",
    "add[1, 1](out, out, len({{a, b, out}}))",
    "add[1, 1](out, out, len(str(n)))",
    "add[1, 1](out, out, int(isinstance(n, int)))",
]
TEMPLATE = """
def make(gpu, first, second, own):
    held, total, log = first, 0, []
    table, line = {{"kept": first, "number": 1}}, deque([first, second, first], maxlen=3)

    def step(self, out, a, b, n):
        nonlocal held, total
        {body}

    return MethodType(step, Owner(second, own))
"""


class Owner:
    def __init__(self, kept, own):
        self.kept, self.own, self.number = kept, own, 0


class Choices(dict):
    def __init__(self, pick):
        self.pick = pick

    def __missing__(self, key):
        return self.pick.choice({"buffer": BUFFERS, "number": NUMBERS, "argument": ["a", "b"]}[key])


def write_program(pick):
    body = [statement.format_map(Choices(pick)) for statement in pick.choices(STATEMENTS, k=pick.randint(1, 4))]
    return TEMPLATE.format(body="\n        ".join([*body, STATEMENTS[0].format_map(Choices(pick))]))


def run(gpu, source, calls, wrap):
    """All buffers' values after each call that was not refused."""
    scope = {"hcq": hcq, "add": add, "mix": mix, "plus": plus, "Owner": Owner}
    exec(source, scope := scope | {"deque": collections.deque, "MethodType": types.MethodType})
    buffers = [words(gpu, value) for value in range(1, 8)]
    step, history = scope["make"](gpu, *buffers[4:]), []
    calls = [(buffers[0], buffers[a], buffers[b], n) for a, b, n in calls]
    try:
        step = wrap(step, *calls[0])
        for call in calls:
            step(*call)
            history.append(list(map(read, buffers)))
    except hcq.UsageError:
        pass
    return history


@pytest.mark.parametrize("wrap", [lambda step, *_: hcq.jit(step), hcq.capture], ids=["jit", "capture"])
def test_a_stateful_program_gives_the_eager_result_or_is_refused(any_gpu, wrap):
    finished = 0
    for seed in range(60):
        pick = random.Random(seed)
        source = write_program(pick)
        calls = [(pick.randint(1, 3), pick.randint(1, 3), pick.choice([1, 2, 30])) for _ in range(6)]
        eager, replayed = run(any_gpu, source, calls, lambda step, *_: step), run(any_gpu, source, calls, wrap)
        assert len(eager) == len(calls)
        assert replayed == eager[: len(replayed)], (seed, source, calls)
        finished += len(replayed) == len(calls)
    assert finished >= 10
