"""What several subcommands share."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import hcq
from hcq.api.open import survey
from hcq.hal.system import linux


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        metavar="SPEC",
        help='such as "nv:0,1" or "mock:gfx1100*2,sm_90" (default: $HCQ_DEVICES, else all GPUs)',
    )


@contextmanager
def spec_or_mock(spec: str | None, mock: str) -> Iterator[str | None]:
    """For commands that can do without a GPU: `mock` if no spec is given and there is none, which it then says.

    Open the GPUs inside the block, where those that the survey has booted are still up.
    """
    spec = spec or os.environ.get("HCQ_DEVICES", "").strip() or None
    with ExitStack() as awake:
        if spec is None and all(candidate.problem for candidate in survey(linux(), awake=awake)[0]):
            print(f"No usable GPU found (`hcq doctor` says why), so this uses {mock}", file=sys.stderr)
            spec = mock
        yield spec


def describe(devices: hcq.Devices) -> str:
    kind = "real" if devices.machine is None else "mock"
    noun = "GPUs" if len(devices) > 1 else "GPU"
    return f"{len(devices)} {kind} {noun} ({', '.join(device.arch for device in devices)})"
