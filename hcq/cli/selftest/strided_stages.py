"""The stages for strided views: the engines' rectangles, and the kernel that serves other pitches."""

from typing import Any

import numpy as np

import hcq
from hcq.cli.selftest.rig import Rig, Stage, expect


def rectangles(rig: Rig) -> None:
    """In a queue, where only the engine can do it. All is compared, since a wrong pitch writes elsewhere."""
    with rig.open() as (gpu,):
        for name, shape, key in (
            ("16-byte elements", (9, 64), np.s_[1:8, 16:48]),
            ("an odd start and width", (9, 64), np.s_[1:8, 3:42]),
            ("slices", (5, 6, 32), np.s_[1:4, 1:5, 4:20]),
            ("a long pitch", (3, 524292), np.s_[:, 1:8]),
        ):
            dest, src, model = _ends(gpu, shape, key)
            gpu.copy_queue().copy(dest[key], src[key]).submit()
            expect(f"a copy with {name}", dest.numpy().ravel(), model.ravel())
            gpu.copy_queue().fill(dest[key], 7).submit()
            model[key] = 7
            expect(f"a fill with {name}", dest.numpy().ravel(), model.ravel())


def other_pitches(rig: Rig) -> None:
    with rig.open() as (gpu,):
        key = np.s_[1:, ::2, 1:, 2:5]  # more slices than are worth a packet each, at odd pitches
        dest, src, model = _ends(gpu, (7, 7, 7, 7), key)
        hcq.copy(dest[key], src[key])
        expect("a copy by the kernel", dest.numpy().ravel(), model.ravel())
        hcq.fill(dest[key], 7)
        model[key] = 7
        expect("a fill by the kernel", dest.numpy().ravel(), model.ravel())


def _ends(gpu: hcq.Device, shape: tuple[int, ...], key: Any) -> tuple[hcq.Buffer, hcq.Buffer, np.ndarray]:
    """With what the destination should hold after the copy."""
    source = np.random.default_rng(0).integers(8, 256, shape, np.uint8)
    model = np.zeros_like(source)
    model[key] = source[key]
    return gpu.zeros(shape), gpu.array(source), model


STAGES = (Stage("rectangles", rectangles), Stage("strides by a kernel", other_pitches))
