"""What a bug report should say of the computer around the GPUs."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress

import hcq
from hcq.amd.topology import NODES
from hcq.cli.doctor import VARIABLES
from hcq.cli.inventory import Selection
from hcq.hal.system import System
from hcq.hal.vendor import VENDORS

KERNEL_LOG_LINES = 30
BOOT_OPTIONS = ("amdgpu.", "nvidia", "iommu", "amd_iommu", "intel_iommu", "pci=", "pcie_")


def versions(target: Selection) -> Iterator[str]:
    for vendor in target.vendors:
        try:
            yield f"compiler for {vendor}: {VENDORS[vendor].toolchain.describe()}"
        except hcq.Error as error:
            yield f"compiler for {vendor}: {error}"
    for module in ("amdgpu", "nvidia"):
        with suppress(OSError):  # the amdgpu that comes with Linux has no version of its own
            yield f"module {module}: {target.system.read_text(f'/sys/module/{module}/version').strip()}"
    with suppress(OSError):
        words = target.system.read_text("/proc/cmdline").split()
        yield f"boot options: {' '.join(word for word in words if word.startswith(BOOT_OPTIONS))}"
    yield from (f"{name}={os.environ[name]}" for name in VARIABLES if os.environ.get(name))


def links(system: System) -> Iterator[str]:
    """KFD's view of what joins the CPUs and AMD's GPUs."""
    for node in _listed(system, NODES):
        for kind in ("io_links", "p2p_links"):
            for link in _listed(system, f"{NODES}/{node}/{kind}"):
                with suppress(OSError):
                    properties = system.read_text(f"{NODES}/{node}/{kind}/{link}/properties")
                    yield f"KFD node {node}, {kind}/{link}: {' '.join(properties.split())}"


def kernel_log() -> str:
    """The GPU drivers' latest lines, where this user may read them."""
    lines = []
    with suppress(OSError, subprocess.TimeoutExpired):
        log = subprocess.run(["dmesg"], capture_output=True, text=True, errors="replace", timeout=5).stdout
        lines = [line for line in log.splitlines() if any(name in line for name in ("NVRM", "nvidia", "amdgpu", "kfd"))]
    return "\n".join(["kernel log:", *(lines[-KERNEL_LOG_LINES:] or ["nothing from a GPU driver, or not readable"])])


def _listed(system: System, folder: str) -> list[str]:
    try:
        return sorted(system.list_directory(folder))
    except OSError:
        return []
