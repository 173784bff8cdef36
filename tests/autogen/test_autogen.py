"""The generator on small headers, and the committed tables against figures measured with a C compiler."""

import pytest

from autogen import allowlist, branches, render
from autogen.extract import extract
from autogen.headers import Headers
from autogen.model import GeneratorError
from hcq.amd.abi import drm, gfx11, gfx12, kfd, pm4, sdma
from hcq.encoding import structs
from hcq.nv.abi import clc8b5, clc56f, clcbc0, qmd, rm, uvm
from hcq.nv.abi.branches import BRANCHES


@pytest.fixture
def table_of(tmp_path):
    def table_of(header, wanted):
        (tmp_path / "toy.h").write_text(header)
        section = allowlist.parse(f"[toy]\n{wanted}")["toy"]
        table = extract(section, Headers(["toy.h"], [tmp_path]))
        section.check_all_matched()
        return table

    return table_of


def load(table, more_code=""):
    names = {}
    exec(render.module("", "A toy.", render.assignments(table, {}) + more_code), names)
    return names


def test_structs_keep_the_compilers_padding(table_of):
    header = """
        typedef struct { short low; char tag[3]; } inner_t;
        struct outer { char flag; void *pointer; union { int fd; unsigned handle; }; inner_t pair[2]; };
    """
    outer = load(table_of(header, "outer"))["outer"]
    offsets = {field: outer.offset(field) for field in outer.fields}
    assert (outer.size, offsets) == (32, {"flag": 0, "pointer": 8, "fd": 16, "handle": 16, "pair": 20})
    record = outer(fd=-1, pair=[{}, {"low": -2, "tag": b"abc"}])
    assert (record.handle, record.raw[26:31]) == (0xFFFFFFFF, b"\xfe\xffabc")


def test_only_listed_integers_are_kept(table_of):
    header = """
        #define TOY_TOP (1 << 31)
        #define TOY_NONE (-1)
        #define TOY_TEXT "text"
        #define TOY_WIDE (sizeof(long) << 40)
        #define TOY_SECRET 1
        #define OTHER 2
        enum { TOY_FIRST = 7, TOY_SECOND };
    """
    expected = {"TOY_TOP": 1 << 31, "TOY_NONE": -1, "TOY_WIDE": 8 << 40, "TOY_FIRST": 7, "TOY_SECOND": 8}
    assert table_of(header, "TOY_* !*_SECRET") == expected


def test_methods_gather_their_fields_and_values(table_of):
    header = """
        #define NVC000_RUN            0x10
        #define NVC000_RUN_SIZE       5:4
        #define NVC000_RUN_SIZE_64BIT 1
        #define NVC000_RUN_AGAIN      0x14
        #define NVC000_DATA(i)        (0x20+(i)*4)
        #define NVC000_QMD_VALID(i)   MW((65+(i)*8):(64+(i)*8))
    """
    toy = load(table_of(header, "methods NVC000_*\nlayout NVC000_QMD"))
    assert {at: method.name for at, method in toy["METHODS"].items()} == {0x10: "RUN", 0x14: "RUN_AGAIN", 0x20: "DATA"}
    assert (toy["RUN"].encode(SIZE="64BIT"), toy["DATA"].stride, toy["QMD"]["VALID"][2].low) == (0x10, 4, 80)


@pytest.mark.parametrize(
    ("header", "wanted", "message"),
    [
        ("#define TOY 1", "TYO", "nothing in the headers matches TYO"),
        ("#include <absent.h>", "TOY", "'absent.h' file not found"),
        ("struct toy { int bit : 1; };", "toy", "toy.bit is a C bit-field"),
        ("struct toy { float ratio; };", "toy", "toy.ratio has the type float"),
    ],
)
def test_what_cannot_be_described_is_refused(table_of, header, wanted, message):
    with pytest.raises(GeneratorError, match=message):
        table_of(header, wanted)


def test_a_header_under_another_licence_is_refused(tmp_path):
    (tmp_path / "toy.h").write_text("/* Copyright 2020 A vendor. All rights reserved. */")
    with pytest.raises(GeneratorError, match="does not carry the MIT notice"):
        render.provenance("toy 1.0", {tmp_path / "toy.h"})


def test_a_branch_stores_only_what_it_changes(table_of):
    header = "#define SAME 1\nstruct inner {{ {} value; }}; struct outer {{ struct inner inner; }};"
    kinds = {1: "int", 2: "int", 3: "long"}
    shared, changes = branches.split({key: table_of(header.format(kinds[key]), "SAME outer") for key in kinds})
    assert (shared, changes[2]) == ({"SAME": 1}, {})
    generated = load(shared, render.branch_classes(changes, {}))["BRANCHES"]
    assert [branch.outer.fields["inner"][1].fields["value"][1] for branch in generated.values()] == [
        structs.I32,
        structs.I32,
        structs.I64,
    ]


def test_amd_tables_match_measured_figures():
    assert (kfd.AMDKFD_IOC_CREATE_QUEUE, kfd.kfd_ioctl_create_queue_args.size) == (0xC0604B02, 0x60)
    assert (kfd.kfd_event_data.size, kfd.kfd_event_data.offset("event_id")) == (48, 40)
    assert kfd.KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE == 1 << 31
    assert drm.drm_amdgpu_info_device.offset("gpu_counter_freq") == 28
    assert pm4.EVENT_TYPE.encode(pm4.CS_PARTIAL_FLUSH) | pm4.EVENT_INDEX.encode(4) == 0x407
    assert pm4.OPCODE_NAMES[0x93] == "PACKET3_WAIT_REG_MEM64"
    assert sdma.SDMA_PKT_ATOMIC.encode(op=sdma.SDMA_OP_ATOMIC, atomic_op=47) == 0x5E00000A
    assert (sdma.SDMA_PKT_COPY_LINEAR.dwords, sdma.SDMA_PKT_POLL_REGMEM.dwords) == (7, 6)
    assert gfx11.COMPUTE_PGM_RSRC3.number == gfx12.COMPUTE_PGM_RSRC3.number == 0x228
    assert [chip.COMPUTE_TMPRING_SIZE["WAVESIZE"].width for chip in (gfx11, gfx12)] == [15, 18]


def test_nvidia_tables_match_measured_figures():
    assert (rm.NVOS64_PARAMETERS.size, rm.NVOS64_PARAMETERS.offset("status")) == (48, 40)
    assert (rm.nv_ioctl_card_info_t.size, rm.nv_ioctl_card_info_t.offset("minor_number")) == (72, 56)
    assert (uvm.UVM_REGISTER_CHANNEL, uvm.UVM_REGISTER_CHANNEL_PARAMS.offset("rmStatus")) == (27, 48)
    assert (rm.STATUS_NAMES[0x51], rm.XID_NAMES[13]) == ("NV_ERR_NO_MEMORY", "ROBUST_CHANNEL_GR_EXCEPTION")
    assert clc56f.SEM_EXECUTE.encode(OPERATION="RELEASE", RELEASE_WFI="EN", PAYLOAD_SIZE="64BIT") == 0x01100001
    assert (clcbc0.METHODS[0x2B4].name, clc8b5.METHODS[0x300].name) == ("SEND_PCAS_A", "LAUNCH_DMA")
    versions = (qmd.QMDV03_00, qmd.QMDV04_00, qmd.QMDV05_00)
    assert [layout["CONSTANT_BUFFER_VALID"][1].low for layout in versions] == [641, 420, 1860]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("NV_MEMORY_ALLOCATION_PARAMS", [120, 128, 128, 128, 128, 128, 128]),
        ("NV_VASPACE_ALLOCATION_PARAMETERS", [48, 48, 48, 48, 56, 56, 56]),
        ("NV_CHANNEL_ALLOC_PARAMS", [360, 360, 368, 368, 368, 368, 368]),
        ("NVA06C_CTRL_GPFIFO_SCHEDULE_PARAMS", [2, 2, 2, 3, 3, 3, 3]),
        ("UVM_MAP_EXTERNAL_ALLOCATION_PARAMS", [1200, 9264, 9264, 9264, 9264, 9264, 9264]),
        ("UVM_FREE_PARAMS", [24, 24, 24, 24, 24, 16, 16]),
        ("UVM_UNREGISTER_CHANNEL_PARAMS", [28, 28, 28, 28, 28, 12, 12]),
        ("NV2080_CTRL_FB_GET_INFO_V2_PARAMS", [436, 444, 460, 460, 1028, 1028, 1028]),
        ("NV2080_CTRL_GPU_GET_ENGINES_V2_PARAMS", [252, 260, 340, 340, 340, 340, 340]),
        ("NV2080_CTRL_GPU_GET_NAME_STRING_PARAMS", [132, 132, 132, 132, 132, 132, 68]),
    ],
)
def test_each_driver_branch_has_its_measured_sizes(name, sizes):
    assert [getattr(BRANCHES[branch], name).size for branch in (535, 550, 570, 575, 580, 590, 595)] == sizes
