"""The words of conditions and loops, and the mocks' rules for them."""

import numpy as np
import pytest

import hcq
from hcq.amd import pm4
from hcq.nv import compute, methods


def decoded(graph, section, engine, arch):
    executable = graph._executable
    place = executable.sections[section]
    return hcq.decode(np.frombuffer(executable.snapshot()[place.start : place.stop], np.uint32), engine, arch)


def a_cond(gpu, kernels):
    flag = gpu.array(np.int32([1]))
    return hcq.capture(lambda: hcq.cond(flag, lambda: kernels.add[1, 1](flag, 1, 1)))


@pytest.mark.parametrize("hcq_spec", ["mock:gfx1201"])
def test_a_branch_has_pal_s_words_and_ends_its_block(gpu, kernels):
    packets = decoded(a_cond(gpu, kernels), 1, "pm4", gpu.arch)
    (place,) = (index for index, each in enumerate(packets) if each.name == "COND_INDIRECT_BUFFER")
    branch = packets[place]
    assert branch.words[:2] == (0xC00C3F02, 2 | 4 << 8)
    assert branch.words[4:8] == (0xFFFFFFFF, 0, 0, 0)
    assert branch.fields["ib_base2"] == branch.fields["ib_base1"] + 4 * branch.fields["ib_size1"]
    assert branch.fields["ib_size2"] == 8
    assert sum(len(each.words) for each in packets[: place + 1]) % 8 == 0


@pytest.mark.parametrize("hcq_spec", ["mock:sm_90"])
def test_a_gate_has_nvk_s_methods_and_is_lifted(gpu, kernels):
    packets = decoded(a_cond(gpu, kernels), 1, "nv", gpu.arch)
    gate, lifted = (each.fields for each in packets if each.name == "SET_RENDER_ENABLE_C")
    assert (gate["MODE"], gate["address"] % 32) == ("RENDER_IF_NOT_EQUAL", 0)
    assert lifted == {"MODE": "TRUE", "address": 0}


def test_cond_exec_is_decoded():
    (packet,) = hcq.decode([0xC0032200, 0x1000, 0x20, 0, 5], "pm4", "gfx1100")
    assert (packet.name, packet.fields) == ("COND_EXEC", {"addr": 0x20_0000_1000, "exec_count": 5})


@pytest.mark.parametrize(
    ("arch", "module", "name", "weaker", "message"),
    [
        ("gfx1201", pm4, "ACQUIRE", pm4.BARRIER, "missing cache maintenance: COND_INDIRECT_BUFFER"),
        ("gfx1201", pm4, "DRAIN", b"", "COND_INDIRECT_BUFFER .* nothing orders"),
        ("sm_90", methods, "WAIT_FOR_ENGINE", compute.DROP_DATA, "SET_RENDER_ENABLE .* nothing orders"),
    ],
    ids=["write-back", "drain", "wait for idle"],
)
def test_the_mock_refuses_a_gate_that_may_be_stale(kernels, monkeypatch, arch, module, name, weaker, message):
    gpus = hcq.open(f"mock:{arch}")
    with monkeypatch.context() as patch:
        patch.setattr(module, name, weaker)
        graph = a_cond(gpus[0], kernels)
    graph()
    with pytest.raises(hcq.Error, match=message), gpus:
        gpus.synchronize()


def test_the_mock_refuses_a_jump_that_is_not_last():
    gpus = hcq.open("mock:gfx1100")
    gpus[0].compute_queue().raw([0xC0023F00, 0x1000, 0, 8 | 1 << 20 | 1 << 23]).submit()
    with pytest.raises(hcq.Error, match="must be the last packet of an indirect buffer"), gpus:
        gpus.synchronize()
