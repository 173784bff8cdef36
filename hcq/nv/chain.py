"""Links between QMDs: when one launch completes, the GPU itself notes the progress and schedules the next."""

import functools

import numpy as np

from hcq.layout import Layout
from hcq.nv import qmd
from hcq.patch import Section

ONE_WORD = qmd.TABLES[4]["RELEASE_STRUCTURE_SIZE"].values["SEMAPHORE_ONE_WORD"]


class Links(list[int]):
    """Those of one recording. Written all together, they cost a tenth of what each would by itself."""

    def add(self, first: int, second: int, base: int, count: int) -> None:
        """The QMD at offset `first` is to store `count` and schedule the one at `second`, as found from slot `base`."""
        self += first, second, base, count

    def write(self, data: Section, layout: Layout, action: int, progress: int) -> None:
        first, second, base, count = np.array(self, np.int64).reshape(-1, 4).T
        words, start = np.frombuffer(data.content, np.uint32, len(data.content) // 4), first // 4
        for index, kept, bits in _changes(layout, action, progress):
            words[start + index] = words[start + index] & kept | bits
        words[start + layout.fields["RELEASE_SEMAPHORE0_PAYLOAD_LOWER"][0].position // 32] = count
        ((position, width, shift),) = layout.fields["DEPENDENT_QMD0_POINTER"]
        data.add_sites(8 * first + position, width, base, second, shift)


@functools.lru_cache(maxsize=64)
def _changes(layout: Layout, action: int, progress: int) -> list[tuple[int, int, int]]:
    """For each word of a QMD that a link changes: its index, a mask of the bits that stay, and the new ones."""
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
    return [(index, masks[index], values[index]) for index in np.flatnonzero(~masks).tolist()]
