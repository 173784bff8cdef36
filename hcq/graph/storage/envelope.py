"""The outside of a graph file: a header, a JSON manifest, raw data, and a checksum of them all."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from hcq.errors import UsageError

MAGIC = b"\x89hcq\r\n\x1a\n"  # as in PNG: a transfer that treats the file as text changes it
VERSION = 2  # which only adds to version 1
HEADER = struct.Struct("<8sIIQ")  # the magic, the version, and the bytes of the manifest and of the data
CHECKSUM_BYTES = 32
CHUNK_BYTES = 16 << 20

MAX_MANIFEST_BYTES = 256 << 20
MAX_DATA_BYTES = 1 << 40
MAX_NODES = 1_000_000
MAX_BUFFER_BYTES = 1 << 38
MAX_MOVED_BYTES = 1 << 42  # by all copies and fills, whose packets and bounce buffers grow with their length


def check_limit(value: int, limit: int, what: str) -> int:
    if value > limit:
        raise UsageError(f"a graph file holds at most {limit:,} {what}, and this has {value:,}")
    return value


class Totals:
    """Holds all graphs of a file together to the limits."""

    def __init__(self) -> None:
        self._nodes = self._moved = 0

    def add_nodes(self, count: int) -> None:
        self._nodes = check_limit(self._nodes + count, MAX_NODES, "nodes")

    def add_moved(self, nbytes: int) -> None:
        self._moved = check_limit(self._moved + nbytes, MAX_MOVED_BYTES, "bytes of copies and fills")


def write_envelope(file: BinaryIO, manifest: dict[str, Any], data_bytes: int, data: Iterable[bytes]) -> None:
    import hashlib  # these two would be a tenth of `import hcq`
    import json

    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode()
    check_limit(len(text), MAX_MANIFEST_BYTES, "bytes of manifest")
    check_limit(data_bytes, MAX_DATA_BYTES, "bytes of data")
    checksum = hashlib.sha256()
    for pieces in ((HEADER.pack(MAGIC, VERSION, len(text), data_bytes), text), data):
        for piece in pieces:
            checksum.update(piece)
            file.write(piece)
    file.write(checksum.digest())


class Envelope:
    """An open file whose header, length and checksum are right."""

    def __init__(self, file: BinaryIO) -> None:
        import hashlib
        import json

        self._file = file
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise UsageError("it is not a regular file")
        header = file.read(HEADER.size)
        manifest_bytes, self._data_bytes = _read_header(header)
        self._data_start = HEADER.size + manifest_bytes
        expected = self._data_start + self._data_bytes + CHECKSUM_BYTES
        if status.st_size != expected:
            problem = "cut short" if status.st_size < expected else "damaged"
            raise UsageError(f"it is {problem}: it has {status.st_size:,} bytes instead of {expected:,}; copy it again")
        text = file.read(manifest_bytes)
        checksum = hashlib.sha256(header + text)
        for _, chunk in self.chunks(0, self._data_bytes):
            checksum.update(chunk)
        if checksum.digest() != file.read(CHECKSUM_BYTES):
            raise UsageError("it is damaged: its checksum does not match; copy or save it again")
        self.manifest = json.loads(text)

    def chunks(self, start: int, nbytes: int) -> Iterator[tuple[int, bytes]]:
        """Pieces of a range of the data, each with its offset in that range."""
        if start + nbytes > self._data_bytes:
            raise ValueError(f"it refers to byte {start + nbytes:,} of {self._data_bytes:,}")
        self._file.seek(self._data_start + start)
        for offset in range(0, nbytes, CHUNK_BYTES):
            yield offset, self._file.read(min(CHUNK_BYTES, nbytes - offset))


def _read_header(header: bytes) -> tuple[int, int]:
    if not header:
        raise UsageError("it is empty")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        if b"hcq" in header[:10]:
            raise UsageError("it is damaged: it was copied or saved as text; copy it again as binary")
        raise UsageError(
            f"it is not a graph file (it starts with {header[:8]!r}); make one with graph.save or hcq.save"
        )
    if len(header) < HEADER.size:
        raise UsageError("it is cut short within its header; copy it again")
    _, version, manifest_bytes, data_bytes = HEADER.unpack(header)
    if not 1 <= version <= VERSION:
        remedy = "it is from a newer hcq, so upgrade" if version > VERSION else "it is damaged"
        raise UsageError(f"its format has version {version}, and this hcq reads up to version {VERSION}; {remedy}")
    check_limit(manifest_bytes, MAX_MANIFEST_BYTES, "bytes of manifest")
    return manifest_bytes, check_limit(data_bytes, MAX_DATA_BYTES, "bytes of data")
