"""`hcq doctor`: check drivers, permissions, chips, BARs, links and compilers, with a remedy for each problem."""

import argparse
import itertools
import os
import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple

import numpy as np

import hcq
from hcq.api import compiler
from hcq.cli import options
from hcq.cli.inventory import Inventory, Selection, label, size
from hcq.compiler import cache
from hcq.hal.backend import Candidate
from hcq.hal.system import System
from hcq.hal.vendor import VENDORS

PCI_DEVICES = "/sys/bus/pci/devices"
DISPLAY_CLASS = 0x03
VARIABLES = ("HCQ_DEVICES", "HCQ_NV", "HCQ_AMD", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
SOURCE = 'extern "C" __global__ void store(int *out) { *out = 1; }'
TIMEOUT = 5.0
LARGER_BAR = "turn on Above 4G Decoding and Resizable BAR in the firmware's set-up"


class Finding(NamedTuple):
    """A warning costs speed or one of several GPUs. A failure stops programs."""

    grade: Literal["ok", "note", "warning", "FAILED"]
    subject: str
    text: str


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_devices(parser)
    parser.epilog = "Exits with 1 if a check fails; warnings do not count."


def run(arguments: argparse.Namespace) -> int:
    grades: Counter[str] = Counter()
    for finding in examine(Selection.parse(arguments.devices)):
        grades[finding.grade] += 1
        text = finding.text.replace("\n", "\n" + " " * 19)
        print(f"{finding.grade:8} {finding.subject:9} {text}", flush=True)
    verdict = "Not ready" if grades["FAILED"] else "Ready; `hcq selftest` goes on to run kernels"
    print(f"{verdict} (failures: {grades['FAILED']}, warnings: {grades['warning']})")
    return 1 if grades["FAILED"] else 0


def examine(target: Selection) -> Iterator[Finding]:
    host = f"Python {platform.python_version()}, Linux {platform.release()} on {platform.machine()}"
    yield Finding("ok", "hcq", f"{hcq.__version__} with {host}")
    if target.is_mock:
        yield Finding("note", "GPUs", "these are mocks, which say nothing of this machine's own")
    if settings := [f"{name}={os.environ[name]!r}" for name in VARIABLES if name in os.environ]:
        yield Finding("note", "variables", ", ".join(settings))
    with ExitStack() as awake:  # so that opening does not boot them again
        inventory = target.survey(awake=awake)
        yield from _drivers(target, inventory)
        for gpu in inventory.gpus:
            yield from _chip(gpu, "warning" if inventory.usable and not target.indices else "FAILED")
        if inventory.usable:
            yield from _opening(target, inventory.usable)
        else:
            yield Finding("FAILED", "GPUs", 'none is usable; to work without one, open "mock:gfx1100,sm_90"')
    for vendor in target.vendors:
        yield _compiler(vendor, [gpu.arch for gpu in inventory.usable if gpu.vendor == vendor])
    yield _cache()


def _drivers(target: Selection, inventory: Inventory) -> Iterator[Finding]:
    for vendor in target.vendors:
        versions = {gpu.details.get("driver") for gpu in inventory.gpus if gpu.vendor == vendor} - {None}
        for version in versions:
            yield Finding("ok", vendor, f"driver {version}")
    on_the_bus = {vendor: _on_the_bus(target.system, vendor) for vendor in target.vendors}
    for problem in inventory.problems:
        vendor, _, text = problem.partition(": ")
        if target.spec is not None or not (inventory.gpus or any(on_the_bus.values())):
            yield Finding("FAILED", vendor, text)
        elif cards := on_the_bus[vendor]:
            yield Finding("warning" if inventory.usable else "FAILED", vendor, f"GPU at {', '.join(cards)}, but {text}")
        else:
            yield Finding("note", vendor, f"no GPU seen on the PCI bus; if there is one: {text}")


def _on_the_bus(system: System, vendor: str) -> list[str]:
    """The vendor's GPUs, whether or not a driver has taken them."""
    cards = []
    with suppress(OSError):  # a sandbox may hide the bus
        for address in sorted(system.list_directory(PCI_DEVICES)):
            maker, kind = (int(system.read_text(f"{PCI_DEVICES}/{address}/{name}"), 16) for name in ("vendor", "class"))
            if maker == VENDORS[vendor].pci_id and kind >> 16 == DISPLAY_CLASS:
                cards.append(address)
    return cards


def _chip(gpu: Candidate, if_unusable: Literal["warning", "FAILED"]) -> Iterator[Finding]:
    if gpu.problem:
        yield Finding(if_unusable, label(gpu), f"{gpu.name}: {gpu.problem}")
        return
    yield Finding("ok", label(gpu), f"{gpu.name} ({gpu.arch}), {size(gpu.details['vram_bytes'])}")
    if gpu.details.get("saves_waves") is False:
        text = "amdgpu has cwsr_enable=0, so a running kernel cannot be preempted, and a long one may get the GPU reset"
        yield Finding("warning", label(gpu), f"{text}; keep kernels short, or boot without that option")
    if not gpu.integrated:
        bar = f"BAR of {size(gpu.details['bar_bytes'])}" if "bar_bytes" in gpu.details else "BAR"
        if gpu.details["large_bar"]:
            yield Finding("ok", label(gpu), f"its {bar} covers all its memory")
        else:
            text = f"its {bar} covers only part of its memory, which can rule out peer links but nothing else"
            yield Finding("note", label(gpu), text)


def _opening(target: Selection, usable: Sequence[Candidate]) -> Iterator[Finding]:
    try:
        with hcq.open(target.machine or target.spec, timeout=TIMEOUT) as gpus:
            # Within a vendor, opening keeps the survey's order.
            own = {vendor: iter([each for each in usable if each.vendor == vendor]) for vendor in target.vendors}
            opened = {device: next(own[device.vendor]) for device in gpus}
            for device, gpu in opened.items():
                sent = np.frombuffer(os.urandom(4096), np.uint8)
                if np.array_equal(device.array(sent).numpy(), sent):
                    yield Finding("ok", label(gpu), "it opens, its queues run, and data makes the round trip")
                else:
                    yield Finding("FAILED", label(gpu), "data changes on a round trip; run `hcq selftest`")
            yield from _links(opened)
    except hcq.Error as error:
        yield Finding("FAILED", "opening", str(error))


def _links(opened: dict[hcq.Device, Candidate]) -> Iterator[Finding]:
    pairs = [(one, other) for one, other in itertools.combinations(opened, 2) if one.vendor == other.vendor]
    missing = [
        (opened[one], opened[other]) for one, other in pairs if not (one.can_reach(other) and other.can_reach(one))
    ]
    if len(missing) < len(pairs):
        yield Finding("ok", "links", f"data crosses directly between {len(pairs) - len(missing)} of {len(pairs)} pairs")
    if missing:
        names = ", ".join(f"{label(one)} and {label(other)}" for one, other in missing)
        remedy = "if these cards support peer access, turn off PCIe ACS or set the IOMMU to pass-through"
        if not all(gpu.details["large_bar"] for pair in missing for gpu in pair):
            remedy = LARGER_BAR
        yield Finding("warning", "links", f"no direct link between {names}, so copies go through the host; {remedy}")


def _compiler(vendor: str, archs: Sequence[str]) -> Finding:
    """Past the cache, which would hide a compiler that no longer runs."""
    toolchain = VENDORS[vendor].toolchain
    arch = (archs or VENDORS[vendor].architectures)[0]
    try:
        for each in dict.fromkeys(archs or [arch]):
            compiler.parse(toolchain.compile(SOURCE, each, ()))
        return Finding(
            "ok", "compiler", f"{toolchain.describe()} compiles for {', '.join(dict.fromkeys(archs)) or arch}"
        )
    except hcq.Error as error:
        return Finding("FAILED" if archs else "note", "compiler", f"for {arch}: {error}")


def _cache() -> Finding:
    folder = cache.user_folder()
    probe = folder / f"doctor-{os.getpid()}"
    try:
        cache.write(probe, b"", 0o600)
        probe.unlink()
    except OSError as error:
        text = f"cannot write to {folder} ({error.strerror}), so every process compiles anew"
        return Finding("warning", "cache", f"{text}; point XDG_CACHE_HOME at a writable folder")
    return Finding("ok", "cache", f"compiled kernels are kept in {folder}")
