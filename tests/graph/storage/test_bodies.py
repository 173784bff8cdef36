"""Conditions and loops in files."""

import pytest

import hcq
from tests.graph.kernels import add, mix, plus, read, words
from tests.graph.storage.test_files import join, load_mutations, split


def nested(y, rounds, odd):
    def step():
        mix[1, 1](y, plus(y, 1), 1, 1)
        hcq.cond(odd, lambda: (add[1, 1](y, y, 1), hcq.fill(odd, 0)), lambda: hcq.fill(odd, 1))
        add[1, 1](rounds, rounds, 2**32 - 1)

    hcq.while_loop(rounds, step, at_most=3)
    return plus(y, 1)


def save(gpu, path):
    graph = hcq.capture(nested, *(words(gpu, 0) for _ in range(3)))
    graph.save(path)
    return graph


def test_conditions_and_loops_are_saved(gpu, tmp_path):
    graph = save(gpu, tmp_path / "graph.hcq")
    loaded = hcq.load(tmp_path / "graph.hcq", gpu)
    assert (len(loaded), loaded.dot(), loaded.stats) == (9, graph.dot(), graph.stats)
    for rounds, expected in [(0, 2), (2, 23), (9, 90)]:
        assert read(loaded(words(gpu, 1), words(gpu, rounds), words(gpu, 0))) == [expected]


def test_a_body_is_checked_as_a_users_would_be(any_gpu, tmp_path):
    save(any_gpu, path := tmp_path / "graph.hcq")
    manifest, data = split(path)
    (_, flag, (length, own), bound), *rest = manifest["nodes"]
    manifest["views"].append([0, "float32", [1], 0, [0, 4]])
    for loop, message in [
        ([len(manifest["views"]) - 1, [length, own], bound], "a flag is"),
        ([flag, [length, own], -1], "at_most"),
        ([flag, [1, own], bound], "used outside"),
        ([flag, [99, own], bound], "longer than its graph"),
        ([flag, [length, [flag]], bound], "not its own"),
        ([flag, [length + 1, [*own, manifest["result"]["view"]]], bound], "is returned"),
    ]:
        join(path, manifest | {"nodes": [["while_loop", *loop], *rest]}, data)
        with pytest.raises(hcq.UsageError, match=message):
            hcq.load(path, any_gpu)
    deep = [["cond", flag, [1, []], [0, []]]] * 33
    join(path, manifest | {"nodes": [*deep, ["copy", flag, flag]], "repeats": []}, data)
    with pytest.raises(hcq.UsageError, match="deeper than 32"):
        hcq.load(path, any_gpu)


@pytest.mark.slow
def test_any_manifest_is_loaded_or_refused(any_gpu, tmp_path):
    save(any_gpu, tmp_path / "graph.hcq")
    assert load_mutations(tmp_path / "graph.hcq", any_gpu, 200) >= {hcq.Graph, hcq.UsageError}
