"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from hcq.errors import UsageError

PathLike = str | os.PathLike[str]


def check_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise UsageError(f"expected a file's path, not {path!r}")
    return os.path.expanduser(os.fsdecode(path))


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Follows links and keeps the old file's permissions. A pipe or a device is written as it is."""
    given = check_path(path)
    in_place = os.path.exists(given) and not os.path.isfile(given)
    target = given if in_place else os.path.realpath(given)
    draft = target if in_place else os.path.join(os.path.dirname(target), f".hcq-{os.urandom(8).hex()}")
    try:
        file = open(draft, "wb" if in_place else "xb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot write {given}: {error.strerror}") from None
    if in_place:
        with file:
            yield file
        return
    try:
        with file:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
