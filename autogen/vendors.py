"""Where each vendor keeps its headers, and which modules come out of them."""

import re
from collections.abc import Sequence
from pathlib import Path

from autogen import branches, render
from autogen.allowlist import Section
from autogen.extract import extract
from autogen.headers import Headers
from autogen.model import GeneratorError, Table

LINUX_ROOTS = ("include/uapi", "drivers/gpu/drm/amd/amdgpu", "drivers/gpu/drm/amd/include")
DRIVER_ROOTS = (
    "src/common/sdk/nvidia/inc",
    "src/nvidia/arch/nvalloc/unix/include",
    "src/nvidia/generated",
    "kernel-open/nvidia-uvm",
    "kernel-open/common/inc",
)
PER_BRANCH = ("rm", "uvm")  # The other NVIDIA tables describe hardware, which no driver changes.


def read(section: Section, roots: Sequence[Path]) -> tuple[Table, set[Path]]:
    headers = Headers(section.arguments["include"], roots)
    return extract(section, headers), headers.used_files


def table_module(section: Section, table: Table, source: str, files: set[Path]) -> str:
    section.check_all_matched()
    return render.module(render.provenance(source, files), section.summary, render.assignments(table, {}))


def amd(sections: dict[str, Section], linux: Path, version: str) -> dict[str, str]:
    """The text of each module of hcq.amd.abi."""
    modules = {}
    for name, section in sections.items():
        table, files = read(section, [linux / root for root in LINUX_ROOTS])
        modules[name] = table_module(section, table, f"Linux {version}", files)
    modules["__init__"] = render.package("AMD's numbers and layouts, under AMD's names.", files)
    return modules


def driver_version(tree: Path) -> str:
    if match := re.search(r"^NVIDIA_VERSION = (\S+)", (tree / "version.mk").read_text(), re.MULTILINE):
        return match[1]
    raise GeneratorError(f"{tree / 'version.mk'} does not set NVIDIA_VERSION")


def nv(sections: dict[str, Section], drivers: Sequence[Path], docs: Path, docs_version: str) -> dict[str, str]:
    """The text of each module of hcq.nv.abi."""
    trees = dict(sorted((int(driver_version(tree).partition(".")[0]), tree) for tree in drivers))
    if len(trees) != len(drivers):
        raise GeneratorError("two of the driver folders hold the same branch; give one release of each")
    roots = {branch: [tree / root for root in DRIVER_ROOTS] for branch, tree in trees.items()}
    source = f"open-gpu-kernel-modules {', '.join(map(driver_version, trees.values()))}"
    modules = {}
    homes: dict[str, str] = {}
    changes: dict[int, Table] = {branch: {} for branch in trees}
    all_files: set[Path] = set()
    for name in PER_BRANCH:
        results = {branch: read(sections[name], roots[branch]) for branch in trees}
        shared, changed = branches.split({branch: table for branch, (table, _) in results.items()})
        files = {file for _, used in results.values() for file in used}
        modules[name] = table_module(sections[name], shared, source, files)
        homes |= dict.fromkeys(shared, f"{name}.")
        changes = {branch: changes[branch] | changed[branch] for branch in trees}
        all_files |= files
    code = render.branch_classes(changes, homes)
    imported = ", ".join(name for name in PER_BRANCH if f" {name}." in code or f"({name}." in code)
    modules["branches"] = render.module(
        render.provenance(source, all_files),
        "What differs between driver branches. `BRANCHES[580]` has all of it for driver 580.",
        code,
        f"from hcq.nv.abi import {imported}\n" if imported else "",
    )
    newest = max(trees)
    for name, section in sections.items():
        if name not in PER_BRANCH:
            table, files = read(section, [docs / "classes", *roots[newest]])
            in_docs = all(file.is_relative_to(docs) for file in files)
            driver = f"open-gpu-kernel-modules {driver_version(trees[newest])}"
            modules[name] = table_module(section, table, f"open-gpu-doc {docs_version}" if in_docs else driver, files)
    modules["__init__"] = render.package("NVIDIA's numbers and layouts, under NVIDIA's names.", all_files)
    return modules
