"""What an error calls the launch at which a graph's ring stands."""

from collections.abc import Sequence
from dataclasses import dataclass

from hcq.graph.passes.accesses import Column


@dataclass(frozen=True, eq=False)
class LaunchNames:
    """By a ring's launches, in its order. A name is worded only when an error needs it."""

    origins: Sequence[int]
    kernels: Sequence[str]
    barriers: Column

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, launch: int) -> str:
        """A ring's progress does not tell apart launches that no barrier separates."""
        name = f"node {self.origins[launch]} (kernel {self.kernels[launch]})"
        is_alone = all(self.barriers[max(launch, 1) : launch + 2])
        return name if is_alone else f"{name} or one that runs beside it"
