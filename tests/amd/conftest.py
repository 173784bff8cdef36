from array import array

import pytest

from hcq.amd.chips import CHIPS
from hcq.amd.pm4 import Pm4Encoder
from hcq.amd.sdma import SdmaEncoder
from hcq.amd.target import Target
from hcq.encoding.image import Recording, Section, SlotTable
from hcq.hal.backend import RingWords


@pytest.fixture(autouse=True)
def all_gpus_visible(monkeypatch):
    for name in ("HCQ_AMD", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def encode():
    """The words that `record(encoder)` emits for a GPU whose event is number 5. Words that slots fill are zero."""

    def words(engine, record, generation=11, **changes):
        target = Target(
            chip=CHIPS[{9: "gfx942", 11: "gfx1100", 12: "gfx1200"}[generation]],
            privileged_waves=generation == 11,
            event_id=5,
            event_slot=0x7F00_0010_0028,
            queue_descriptor=0x7F00_0020_0000,
            shared_base=1 << 16,
            private_base=2 << 16,
            **changes,
        )
        out = Recording(Section(SlotTable()))
        own = RingWords(progress=0x10_0000_0040, dummy=0x10_0000_0080)
        record(Pm4Encoder(out, target, own, {}) if engine == "pm4" else SdmaEncoder(out, target, own.dummy))
        return array("I", out.content).tolist()

    return words
