"""Several graphs and buffers in one file."""

import base64
from pathlib import Path

import numpy as np
import pytest

import hcq
from hcq.graph.storage import envelope
from tests.graph.kernels import count, mix, plus, read, twice, words
from tests.graph.storage.test_files import join, load_mutations, split


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.hcq"


def model(gpu):
    cache = words(gpu, 1, 2, 3, 4)
    prefill = hcq.capture(lambda x: mix[1, 4](cache, x, 1, 4), words(gpu, 0, 0, 0, 0))
    decode = hcq.capture(lambda n: (plus(cache, n), cache), 0)
    return {"prefill": prefill, "cache": cache, "decode": decode, "rows": cache[1:].reshape(3, 1)}


def test_graphs_and_buffers_still_share_their_memory_after_loading(gpu, path):
    original = model(gpu)
    hcq.save(path, original)
    first, second = hcq.load(path, gpu), hcq.load(path, gpu)
    assert list(first) == list(original)
    first["prefill"](words(gpu, 1, 1, 1, 1))
    hcq.fill(first["rows"][2], 0)
    result, cache = first["decode"](100)
    assert (read(result), read(first["rows"])) == ([104, 107, 110, 100], [[7], [10], [0]])
    assert cache is first["cache"]
    assert read(second["cache"]) == read(original["cache"]) == [1, 2, 3, 4]


def test_what_is_shared_is_stored_once(any_gpu, path):
    weights = any_gpu.zeros(1 << 16, np.uint32)
    graphs = {f"first {n}": hcq.capture(lambda n=n: plus(weights[:n], 1)) for n in (1, 2, 3)}
    hcq.save(path, {**graphs, "again": graphs["first 1"], "weights": weights, "half": weights[1 << 15 :]})
    manifest, data = split(path)
    assert [len(manifest[table]) for table in ("graphs", "kernels", "modules", "binaries")] == [3, 1, 1, 1]
    assert len(data) == weights.nbytes + manifest["binaries"][0][1]
    loaded = hcq.load(path, any_gpu)
    assert loaded["again"] is loaded["first 1"]


def test_graphs_and_a_named_variable_share_one_module(gpu, path):
    out = words(gpu, 0)
    graphs = {each.name: hcq.capture(lambda out, each=each: each[1, 1](out), out) for each in (count, twice)}
    graphs["count"](out)
    hcq.save(path, graphs | {"counter": count.variable(gpu, "counter", np.uint32)})
    loaded = hcq.load(path, gpu)
    loaded["twice"](out)
    loaded["count"](out)
    assert read(out) == read(loaded["counter"]) == [203]


def test_buffers_keep_their_places_types_and_strides(gpus, path):
    table = gpus[1].array(np.arange(12, dtype=np.int16).reshape(3, 4))
    entries = {
        "column": table[:, 1],
        "": table,
        "é\n": gpus[0].array(np.float32(1.5), host=True),
        "nothing": gpus[0].empty((0, 3)),
        "nothing either": gpus[1].empty(0),
    }
    hcq.save(path, entries)
    loaded = hcq.load(path, gpus)
    for name, buffer in entries.items():
        assert (repr(loaded[name]), loaded[name].strides) == (repr(buffer), buffer.strides)
    assert (read(loaded[""]), read(loaded["é\n"])) == (read(table), 1.5)
    assert loaded["column"].address == loaded[""].address + 2
    hcq.save(path, {})
    assert hcq.load(path, []) == {}


def test_bad_entries_leave_the_old_file(any_gpu, path):
    hcq.save(path, good := model(any_gpu))
    before, freed = path.read_bytes(), words(any_gpu, 1)
    stale = hcq.capture(lambda: plus(freed, 1))
    freed.free()
    with hcq.open("mock:gfx1100") as (other,):
        for entries, message in [
            (good["prefill"], "by name"),
            (list(good.items()), "by name"),
            (good | {1: good["cache"]}, "strings, not 1"),
            (good | {"x": np.zeros(3)}, "'x' must be a graph or a buffer"),
            (good | {"x": hcq.jit(lambda: 1)}, "hcq.capture"),
            (good | {"x": freed}, "'x' has been freed"),
            (good | {"x": stale}, "cannot save 'x': .* freed"),
            (good | {"x": other.empty(1)}, r"two hcq.open\(\) calls"),
        ]:
            with pytest.raises(hcq.UsageError, match=message):
                hcq.save(path, entries)
    with pytest.raises(hcq.UsageError, match="path"):
        hcq.save(good, path)
    with pytest.raises(hcq.UsageError, match="during a capture"):
        hcq.capture(lambda: hcq.save(path, good))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_limits_hold_for_all_graphs_together(any_gpu, path, monkeypatch):
    hcq.save(path, entries := model(any_gpu))
    monkeypatch.setattr(envelope, "MAX_NODES", 1)
    for attempt in (lambda: hcq.load(path, any_gpu), lambda: hcq.save(path, entries)):
        with pytest.raises(hcq.UsageError, match="at most 1 nodes"):
            attempt()


def test_a_named_buffer_stays_inside_its_memory(any_gpu, path):
    hcq.save(path, {"column": any_gpu.zeros((3, 4), np.uint32)[:, 1]})
    manifest, data = split(path)
    for manifest["views"][0][5], message in [
        ([24], "leaves"),
        ([2], "overlap"),
        ([-4], "stride"),
        ([4, 4], "manifest"),
    ]:
        join(path, manifest, data)
        with pytest.raises(hcq.UsageError, match=message):
            hcq.load(path, any_gpu)


@pytest.mark.slow
def test_any_manifest_is_loaded_or_refused(any_gpu, path):
    hcq.save(path, model(any_gpu))
    assert load_mutations(path, any_gpu, 200) >= {dict, hcq.UsageError}


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1100,sm_90"])
def test_a_file_of_version_2_opens(gpus, path):
    """tools/make_graph_fixture.py has its functions."""
    path.write_bytes(base64.decodebytes(Path(__file__).with_name("version_2_entries.hcq.base64").read_bytes()))
    loaded = hcq.load(path, gpus)
    for flag, row in [(1, [6, 10]), (0, [0, 0])]:
        loaded["accumulate"](gpus[0].array(np.int32([flag])))
        assert (read(loaded["fetch"]()), read(loaded["column"])) == ([[1, 2], row], [2, row[1]])
