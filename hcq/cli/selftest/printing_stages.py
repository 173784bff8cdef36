"""Device printf and assert. Neither faults the GPU."""

import io
from contextlib import redirect_stdout

import numpy as np

import hcq
from hcq.cli.selftest.rig import WORD, Rig, Stage, WrongResultError, expect, kernel

FILE = "printing.cu"
THREADS = 64


def printf(rig: Rig) -> None:
    blocks = rig.scaled(120)
    threads = np.arange(blocks * THREADS, dtype=WORD)
    with rig.open() as (gpu,), redirect_stdout(io.StringIO()) as output:
        values = gpu.array(3 * threads)
        kernel("tell", FILE)[blocks, THREADS](values)
        expect("values kept across printf", values.numpy(), 4 * threads)
    wanted = [f"{thread} {'odd' if thread % 2 else 'even'} {1.5 * thread:.1f}" for thread in threads.tolist()]
    if sorted(lines := output.getvalue().splitlines()) != sorted(wanted):
        wrong = sorted(set(lines) ^ set(wanted))
        raise WrongResultError(f"printf gave {len(lines):,} lines for {len(wanted):,}; missing or wrong: {wrong[:3]}")


def failed_assert(rig: Rig) -> None:
    try:
        with rig.open() as (gpu,):
            kernel("refuse", FILE).on(gpu)[4, THREADS](2, 37)
    except hcq.DeviceAssertionError as error:
        expect("the block and thread of a failed assert", [*error.block, *error.thread], [2, 0, 0, 37, 0, 0])
    else:
        raise WrongResultError("a failed assert was not reported")


STAGES = (Stage("printf", printf, ("local_count=tpcs",)), Stage("assert", failed_assert))
