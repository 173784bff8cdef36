"""PTX to cubins, with ptxas from NVIDIA's wheel or from a toolkit."""

import subprocess
import tempfile
from pathlib import Path

from hcq.compiler import toolchain
from hcq.compiler.cache import Cache, digest
from hcq.errors import CompileError, UsageError
from hcq.nv import compiler


def assemble(ptx: bytes, target: str) -> bytes:
    """Cached on disk. `target` is an architecture, or one like `sm_90a`."""
    text = ptx.decode("ascii", "ignore")  # ptxas refuses other bytes, also in a comment or as a byte order mark
    return Cache().fetch(
        digest("ptx", text, target), lambda: toolchain.file_version(locate()), lambda: _run(text, target)
    )


def locate() -> Path:
    for root in (*toolchain.cuda_roots(), compiler.DEFAULT_TOOLKIT):
        if (ptxas := root / "bin" / "ptxas").is_file():
            return ptxas.absolute()
    raise toolchain.not_installed("ptxas", "nv")


def _run(ptx: str, target: str) -> bytes:
    command = [str(locate()), f"-arch={target}", "--disable-warnings", "kernel.ptx", "-o", "kernel.cubin"]
    try:
        with tempfile.TemporaryDirectory(prefix="hcq-") as folder:
            Path(folder, "kernel.ptx").write_text(ptx, "ascii")
            result = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
            if result.returncode:
                log = result.stderr.strip()[:4000] or f"ptxas ended with status {result.returncode}"
                raise UsageError(f"this PTX is damaged, or ptxas cannot assemble it for {target}:\n{log}")
            return Path(folder, "kernel.cubin").read_bytes()
    except OSError as error:
        raise CompileError(
            f"ptxas could not be run ({error}); check its installation, and that TMPDIR has room"
        ) from error
