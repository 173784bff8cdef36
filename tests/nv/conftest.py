import operator
from array import array
from dataclasses import dataclass

import pytest

from hcq.encoding.expression import Slot
from hcq.encoding.image import Recording, Section, SlotTable
from hcq.hal.backend import Dispatch, LaunchConfig
from hcq.nv.chips import CHIPS, Geometry
from hcq.nv.compute import NvComputeEncoder
from hcq.nv.copy import NvCopyEncoder
from hcq.nv.decode import decode
from hcq.nv.launch import ComputeContext
from hcq.nv.loader import NvKernel
from hcq.nv.options import Options

IMAGE, MIRROR = 0x12_3456_0000, 0x20_0000_0000
OPERATIONS = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "rshift": operator.rshift,
    "and": operator.and_,
    "less": operator.lt,
    "min": min,
    "max": max,
}


@pytest.fixture(autouse=True)
def all_gpus_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@dataclass
class Image:
    arch: str
    words: list[int]
    data: bytes  # at IMAGE

    def read(self, address, nbytes):
        return self.data[address - IMAGE :][:nbytes] if 0 <= address - IMAGE < len(self.data) else None

    def packets(self):
        return decode(self.words, "nv", self.arch, self.read)

    def bits(self, high, low, offset=0):
        return int.from_bytes(self.data[offset:], "little") >> low & (1 << high - low + 1) - 1


def patched(section, values):
    bits = int.from_bytes(section.content, "little")
    for position, width, slot, addend, shift in section.relocations():
        bits |= (values[slot] + addend >> shift & (1 << width) - 1) << position
    return bits.to_bytes(len(section.content), "little")


def evaluate(table, inputs):
    inputs, values = iter(inputs), []
    for operation, first, second, third in table.rows:
        if operation == "input":
            values.append(next(inputs))
        elif operation == "constant":
            values.append(second << 64 | first)
        elif operation == "where":
            values.append(values[second] if values[first] else values[third])
        else:
            values.append(OPERATIONS[operation](values[first], values[second]))
    return values


@pytest.fixture(scope="session")
def context():
    """A GPU of 72 TPCs, 66 of them enabled, each with two SMs of 64 warps."""

    def build(arch, **options):
        geometry = Geometry(sm_version=CHIPS[arch].sm_versions[0], warps_per_sm=64, sms_per_tpc=2, tpcs=72, gpcs=8)
        return ComputeContext(CHIPS[arch], geometry, Options(**options), 0x7294_0000_0000, 0x7293_0000_0000, 66)

    return build


@pytest.fixture(scope="session")
def encode(context):
    """What `record(encoder, *slots)` emits, with the slots patched to `values`. Progress is at 0x10_0000_0040."""

    def build(engine, record, *values, arch="sm_90", local_memory=None, **options):
        table, slots = SlotTable(), [Slot("a slot") for _ in values]
        for slot in slots:
            table.add_input(slot)
        out = Recording(Section(table))
        shared = context(arch, **options)
        shared.local_memory = local_memory
        encoder = NvCopyEncoder(out) if engine == "copy" else NvComputeEncoder(out, shared, 0x10_0000_0040, MIRROR)
        record(encoder, *slots)
        encoder.close()
        results = evaluate(table, [IMAGE, *values])
        return Image(arch, array("I", patched(out, results)).tolist(), patched(out.data, results))

    return build


@pytest.fixture(scope="session")
def launch():
    """A launch of a kernel whose code is at 0x3456_789A_0100 and whose parameters start where the chip's do."""

    def build(grid=(1, 1, 1), block=(1, 1, 1), shared=0, arch="sm_90", **changes):
        base = CHIPS[arch].driver_area.nbytes
        facts = {
            "parameters": (),
            "registers": 40,
            "static_shared": 0,
            "scratch": 0,
            "banks": {},
            "parameter_base": base,
            "bank0_size": base + 20,
        }
        code = NvKernel(
            name="kernel",
            max_threads=1024,
            entry=0x100,
            code_size=0x200,
            barriers=3,
            shared_section=0,
            **facts | changes,
        )
        return Dispatch(code, 0x3456_789A_0000, LaunchConfig(grid, block, shared))

    return build
