"""What an error calls the launch at which a graph's ring stands."""

from array import array
from collections.abc import Iterable

from hcq.graph.passes.accesses import Column


class LaunchNames:
    """By a ring's launches, in its order. A name is worded only when an error needs it."""

    def __init__(self) -> None:
        self._origins = array("q")
        self._kernels: list[str] = []
        self._barriers: list[int] = []

    def __len__(self) -> int:
        return len(self._origins)

    def __getitem__(self, launch: int) -> str:
        """A ring's progress does not tell apart launches that no barrier separates."""
        name = f"node {self._origins[launch]} (kernel {self._kernels[launch]})"
        is_alone = all(self._barriers[launch : launch + 2])
        return name if is_alone else f"{name} or one that runs beside it"

    def extend(self, origins: Column, kernels: Iterable[str], barriers: list[int]) -> None:
        """Launches of which the first starts on an idle engine."""
        self._origins.frombytes(origins.tobytes())
        self._kernels += kernels
        self._barriers += [1, *barriers[1:]]
