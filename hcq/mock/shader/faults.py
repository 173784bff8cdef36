"""The ways in which a dispatch fails."""

from hcq.errors import Error


class UnsupportedError(Exception):
    """Raised while lowering an instruction, with the name of what is unknown about it."""


class UnknownInstructionError(Error):
    """A kernel reached an instruction that the mock GPU cannot run."""

    def __init__(self, arch: str, offset: int, encoding: bytes, reason: str) -> None:
        words = " ".join(encoding[start : start + 4][::-1].hex() for start in range(0, len(encoding), 4))
        super().__init__(
            f"the mock cannot run the {arch} instruction at offset {offset:#x} (dwords from there: {words}): {reason}. "
            "Run this kernel on a real GPU, or write it without that instruction."
        )
        self.offset, self.encoding, self.reason = offset, encoding, reason


class KernelBugError(Error):
    """A kernel did something whose outcome is undefined, and that a GPU need not report."""

    def __init__(self, what: str, offset: int, block: tuple[int, ...], thread: int, advice: str = "") -> None:
        super().__init__(f"{what} at code offset {offset:#x} in thread {thread} of block {block}{advice}")
        self.offset, self.block, self.thread = offset, block, thread


class SharedRaceError(KernelBugError):
    """Two waves accessed the same shared memory, at least one wrote it, and nothing ordered the two."""


class ShaderFaultError(Error):
    """A kernel did something that a GPU reports as a fault.

    `kind` is "unmapped", "protected", "misaligned", "out of range", "in a block that has exited", "trap" or "deadlock".
    For the first five, `access` is "read", "write", "atomic" or "execute", and `address` lies in `space`: "global",
    "shared", "local" or "constant bank N". A trap has its code as the address. `offset` counts from the kernel's entry
    point.
    """

    def __init__(
        self, kind: str, access: str, space: str, address: int, offset: int, block: tuple[int, ...], thread: int
    ) -> None:
        action = "atomic or volatile write" if access == "atomic" else access
        what = {"trap": f"trap {address}", "deadlock": "a barrier that the other threads will never reach"}.get(
            kind, f"{action} of {space} address {address:#x}, which is {kind},"
        )
        super().__init__(f"{what} at code offset {offset:#x} in thread {thread} of block {block}")
        self.kind, self.access, self.space, self.address = kind, access, space, address
        self.offset, self.block, self.thread = offset, block, thread
