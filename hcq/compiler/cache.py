"""Compiler output on disk: first what shipped with the package, then the user's own cache."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

PREBUILT = Path(__file__).parent / "prebuilt"
CHECKSUM_BYTES = 32
MAX_BYTES = 2 << 30

log = logging.getLogger("hcq")

_sizes: dict[tuple[Path, int], int] = {}  # of a folder as this process left it, by its time of change


def digest(*parts: object) -> str:
    import json  # this and hashlib would be a tenth of `import hcq`

    return _sha256(json.dumps(parts).encode()).hex()


class Cache:
    def fetch(self, key: str, compiler_version: Callable[[], str], make: Callable[[], bytes]) -> bytes:
        """Prebuilt entries serve whatever the compiler, so that they are found where none is installed."""
        if (payload := read(PREBUILT / key)) is not None:
            return payload
        path = user_folder() / digest(key, compiler_version())
        if (payload := read(path)) is not None:
            with suppress(OSError):
                os.utime(path)  # so that it is evicted late
            return payload
        payload = make()
        try:
            _store(path, payload)
        except OSError as error:
            log.info("compiled code is not cached: %s", error)
        return payload


class Prefill(Cache):
    """Puts all that it is asked for among the prebuilt entries."""

    def __init__(self) -> None:
        self.keys: set[str] = set()

    def fetch(self, key: str, compiler_version: Callable[[], str], make: Callable[[], bytes]) -> bytes:
        self.keys.add(key)
        if (payload := read(PREBUILT / key)) is None:
            write(PREBUILT / key, payload := make(), 0o644)
        return payload


def user_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache")) / "hcq"


def read(path: Path) -> bytes | None:
    """None for an entry that is absent, unreadable or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:CHECKSUM_BYTES], entry[CHECKSUM_BYTES:]
    return payload if checksum == _checksum(path, payload) else None


def write(path: Path, payload: bytes, mode: int) -> None:
    """Renames a finished file into place, so that readers and other writers never meet half of one."""
    import tempfile  # slow to import, and a hit does without it

    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(_checksum(path, payload) + payload)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _store(path: Path, payload: bytes) -> None:
    """Measuring a full folder takes longer than a compile, so that waits until others change it or it overflows."""
    folder = path.parent
    before = _sizes.pop((folder, folder.stat().st_mtime_ns), None) if folder.exists() else None
    write(path, payload, 0o600)
    if before is None or (size := before + CHECKSUM_BYTES + len(payload)) > MAX_BYTES:
        size = _evict(folder)
    _sizes[folder, folder.stat().st_mtime_ns] = size


def _evict(folder: Path) -> int:
    """Delete the entries that were used longest ago, and return the size of the rest. Others may be doing the same."""
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if entry.is_file():
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in entries)
    goal = MAX_BYTES - MAX_BYTES // 128 if total > MAX_BYTES else total  # with room for the next few
    for _, size, path in sorted(entries):
        if total <= goal:
            break
        total -= size
        with suppress(FileNotFoundError):
            os.unlink(path)
    return total


def _checksum(path: Path, payload: bytes) -> bytes:
    return _sha256(path.name.encode() + payload)


def _sha256(content: bytes) -> bytes:
    import hashlib

    return hashlib.sha256(content).digest()
