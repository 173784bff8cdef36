"""One block for the temporaries of all graphs on a GPU, as large as the largest of them needs.

A replay waits for all earlier work on the block's domain, so no two use it at once. The block's address is a slot of
each executable. It grows and shrinks by being replaced: queued work keeps the old one, and later work gets the new one.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import NamedTuple

from hcq.errors import OutOfMemoryError
from hcq.native import core
from hcq.runtime.allocator import Allocation, Pool, exclusive, keep_out_of_cache

_User = weakref.ref[core.Executable]


class Claim(NamedTuple):
    """What an executable needs, and where it keeps the block."""

    nbytes: int
    gpus: int  # a bit for each that must reach it
    slot: int
    resource: int


class Workspace:
    def __init__(
        self,
        pool: Pool,
        allocate: Callable[[int], Allocation],
        try_allocate: Callable[[int], Allocation | None],
        map_for: Callable[[Allocation, int], None],
    ) -> None:
        self.owner = pool.owner
        self._allocate = allocate
        self._try_allocate = try_allocate
        self._map_for = map_for
        self._claims: dict[_User, Claim] = {}
        self._block: Callable[[], Allocation | None] = _nothing  # held by its users alone, so it goes with the last
        self._largest: Callable[[], core.Executable | None] = _nothing  # the user that it was sized for

    def provide(self, executable: core.Executable, claim: Claim) -> None:
        """Give the executable the block, now and whenever that is replaced."""
        try:
            while not self._join(executable, claim):
                self._replace(executable, claim)
        except OutOfMemoryError:
            self._refit()  # older graphs get back what they have given up
            raise

    def trim(self) -> None:
        """Shrink if the largest user has gone, and if that takes no waiting."""
        if self._largest() is None and self._block() and (largest := self._find_largest()):
            self._try_move(*largest)

    def _evict(self, pool: Pool) -> bool:
        before = self._nbytes()
        if before and pool.owner == self.owner and self._largest() is None:
            self._refit()
        return self._nbytes() < before

    def _nbytes(self) -> int:
        return block.nbytes if (block := self._block()) else 0

    def _refit(self) -> None:
        """If this fails, the next call of a graph tries again."""
        if largest := self._find_largest():
            with contextlib.suppress(OutOfMemoryError):
                self._replace(*largest)

    def _replace(self, executable: core.Executable, claim: Claim) -> None:
        """Where the old block and the new one do not fit together, the old one goes first."""
        if (largest := self._find_largest()) and largest[1].nbytes > claim.nbytes:
            executable, claim = largest
        if not self._try_move(executable, claim):
            self._move(None)
            self._adopt(self._allocate(claim.nbytes), executable, claim)

    def _try_move(self, executable: core.Executable, claim: Claim) -> bool:
        block = self._block() if self._nbytes() == claim.nbytes else self._try_allocate(claim.nbytes)
        if block:
            self._adopt(block, executable, claim)
        return block is not None

    def _find_largest(self) -> tuple[core.Executable, Claim] | None:
        return max(reversed(self._users()), key=lambda user: user[1].nbytes, default=None)

    def _users(self) -> list[tuple[core.Executable, Claim]]:
        return [(executable, claim) for user, claim in self._claims.copy().items() if (executable := user())]

    @exclusive
    def _join(self, executable: core.Executable, claim: Claim) -> bool:
        block = self._block()
        if block is None or block.nbytes < claim.nbytes:
            return False
        self._map_for(block, claim.gpus)
        self._claims[weakref.ref(executable, self._claims.pop)] = claim
        executable.relocate(claim.slot, claim.resource, block)
        return True

    @exclusive
    def _adopt(self, block: Allocation, executable: core.Executable, claim: Claim) -> None:
        """The block has the size of this claim."""
        keep_out_of_cache(block)
        users = [(executable, claim), *self._users()]
        if any(each.nbytes > block.nbytes for _, each in users):  # another thread has been first, with more
            return
        for gpus in {each.gpus for _, each in users}:
            self._map_for(block, gpus)
        self._move(block)
        self._largest = weakref.ref(executable)
        self._join(executable, claim)

    @exclusive
    def _move(self, block: Allocation | None) -> None:
        """Each executable changes in one step, and is right before and after it. One without a block asks for one."""
        self._block = weakref.ref(block) if block else _nothing
        for executable, claim in self._users():
            executable.relocate(claim.slot, claim.resource, block)


def _nothing() -> None:
    return None
