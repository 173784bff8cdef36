"""Links between QMDs: when one launch completes, the GPU itself notes the progress and schedules the next."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from hcq.encoding.image import Section
from hcq.encoding.layout import PacketFormat
from hcq.nv import qmd

ONE_WORD = qmd.TABLES[4]["RELEASE_STRUCTURE_SIZE"].values["SEMAPHORE_ONE_WORD"]


class Links(list[int]):
    """Those of one recording. They are written together, which makes a long chain cheap."""

    def add(self, first: int, second: int, base: int, count: int) -> None:
        """The QMD at offset `first` is to store `count` and schedule the one at `second`, as found from slot `base`."""
        self += first, second, base, count

    def write(self, data: Section, layout: PacketFormat, action: int, progress: int) -> None:
        first, second, base, count = np.array(self, np.int64).reshape(-1, 4).T
        changed, kept, bits = _changes(layout, action, progress)
        indices = first[:, np.newaxis] // 4 + changed
        # No array gets a name: a profiler that held this frame would keep the content from growing.
        words: Any = functools.partial(np.frombuffer, data.content, np.uint32, len(data.content) // 4)
        words()[indices] = words()[indices] & kept | bits
        words()[first // 4 + layout.fields["RELEASE_SEMAPHORE0_PAYLOAD_LOWER"][0].position // 32] = count
        ((position, width, shift),) = layout.fields["DEPENDENT_QMD0_POINTER"]
        data.add_sites(8 * first + position, width, base, second, shift)


@functools.lru_cache(maxsize=64)
def _changes(layout: PacketFormat, action: int, progress: int) -> tuple[npt.NDArray[np.integer], ...]:
    """Of the words in a QMD that a link changes: their indices, masks of the bits that stay, and the new bits."""
    fields = {
        "DEPENDENT_QMD_ENABLE": 1,
        "DEPENDENT_QMD_ACTION": action,
        "DEPENDENT_QMD_PREFETCH": 1,
        "RELEASE_ENABLE": 1,
        "RELEASE_STRUCTURE_SIZE": ONE_WORD,
        "RELEASE_SEMAPHORE0_ADDR": progress,
    }
    kept, bits = (1 << 32 * layout.nwords) - 1, 0
    for field, value in fields.items():
        kept, bits = layout.insert(kept, field, 0), layout.insert(bits, field, value)
    masks, values = (np.frombuffer(each.to_bytes(4 * layout.nwords, "little"), np.uint32) for each in (kept, bits))
    changed = np.flatnonzero(~masks)
    return changed, masks[changed], values[changed]
