"""NVIDIA's machine code, SASS, from sm_80 to sm_121."""

from collections.abc import Sequence

from hcq.mock.shader.dispatch import Dispatch, Region
from hcq.mock.shader.pages import PageTable
from hcq.mock.shader.sass.target import SassTarget

__all__ = ["dispatch"]

WINDOW_BYTES = 1 << 24
HOPPER_SHARED_WINDOW_BYTES = 1 << 32
REGISTER_GRANULE = 8


def dispatch(
    pages: PageTable,
    arch: str,
    *,
    entry: int,
    grid: Sequence[int],
    block: Sequence[int],
    register_count: int,
    barrier_count: int,
    constant_banks: Sequence[Region],
    shared_bytes: int,
    local_bytes: int,
    shared_window: int,
    local_window: int,
    local_backing: Region,
    cluster: Sequence[int] = (1, 1, 1),
) -> Dispatch:
    """Start the grid that a QMD describes.

    The windows are base addresses. A constant bank that is not valid is (0, 0). Each thread's `local_bytes` lie at the
    top of the local window. The `grid` counts blocks, not clusters.
    """
    target = SassTarget(arch, register_count + -register_count % REGISTER_GRANULE)
    return Dispatch(
        pages,
        target,
        entry=entry,
        grid=grid,
        block=block,
        cluster=cluster,
        shared_bytes=shared_bytes,
        local_bytes=local_bytes,
        local_origin=WINDOW_BYTES - local_bytes,
        barrier_count=barrier_count,
        shared_window=(shared_window, HOPPER_SHARED_WINDOW_BYTES if target.sm >= 90 else WINDOW_BYTES),
        local_window=(local_window, WINDOW_BYTES),
        local_backing=local_backing,
        constant_banks=constant_banks,
        values=(target.register_count,),
    )
