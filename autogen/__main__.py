"""The command line: `python -m autogen amd ...` and `python -m autogen nv ...`."""

import argparse
import sys
from pathlib import Path

from autogen import allowlist, vendors
from autogen.model import GeneratorError

HERE = Path(__file__).parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m autogen", description="Regenerate hcq's tables from headers.")
    commands = parser.add_subparsers(dest="vendor", required=True)
    amd = commands.add_parser("amd", help="write hcq/amd/abi")
    amd.add_argument("linux", type=Path, help="a Linux source tree")
    amd.add_argument("--version", required=True, help="its version, which the tables will name")
    nv = commands.add_parser("nv", help="write hcq/nv/abi")
    nv.add_argument("drivers", type=Path, nargs="+", help="an open-gpu-kernel-modules tree for each driver branch")
    nv.add_argument("--docs", type=Path, required=True, help="an open-gpu-doc tree")
    nv.add_argument("--docs-version", required=True, help="its commit, which the tables will name")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    try:
        sections = allowlist.parse((HERE / f"{arguments.vendor}.txt").read_text())
        if arguments.vendor == "amd":
            modules = vendors.amd(sections, arguments.linux, arguments.version)
        else:
            modules = vendors.nv(sections, arguments.drivers, arguments.docs, arguments.docs_version)
    except (GeneratorError, OSError) as error:
        sys.exit(f"autogen: {error}")
    for name, text in modules.items():
        (HERE.parent / "hcq" / arguments.vendor / "abi" / f"{name}.py").write_text(text)


if __name__ == "__main__":
    main()
