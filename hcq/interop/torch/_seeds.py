"""Noticing that a function sets torch's generator to get certain numbers, which the GPU's generator would not give."""

import contextlib
from collections.abc import Iterator

import torch

from hcq.errors import UsageError


class Seeds:
    """While a function is traced, each draw leaves a new seed in torch's generator, which the next one must find."""

    def __init__(self) -> None:
        self._left: int | None = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        state = torch.default_generator.get_state()
        try:
            self._leave(torch.Generator().seed() >> 1)
            yield
        finally:
            self._left = None
            torch.default_generator.set_state(state)

    def note_draw(self) -> None:
        if self._left is None:
            return
        if torch.default_generator.initial_seed() != self._left:
            raise UsageError(
                "the function seeds or rewinds torch's generator and then draws, as checkpoint() does around dropout, "
                "but the GPU's generator only goes forward; call manual_seed before the capture, and keep random "
                "numbers out of checkpoint()"
            )
        self._leave(self._left + 1)

    def _leave(self, seed: int) -> None:
        self._left = seed
        torch.default_generator.manual_seed(seed)
