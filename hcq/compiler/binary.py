"""What hcq knows about compiled code, whichever vendor it is for. The ELF loaders subclass these."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

CONSOLE_SYMBOL = "__hcq_console"  # see hcq_console.h


@dataclass(frozen=True)
class ParameterLayout:
    """Where a kernel reads one explicit argument, in bytes from the first."""

    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class KernelCode:
    """One kernel of a module, and what it asks of a launch."""

    name: str
    entry: int  # an offset into the module's image, aligned to 256
    parameters: tuple[ParameterLayout, ...]
    max_threads: int  # in a block, after launch bounds and register use
    static_shared: int  # bytes that the kernel declares, without any that the chip reserves
    scratch: int  # bytes of private memory for each thread
    required_block: tuple[int, ...] = field(default=(), kw_only=True)  # if it was compiled for one shape alone
    required_cluster: tuple[int, ...] = field(default=(), kw_only=True)  # likewise, in blocks
    needs_cluster: bool = field(default=False, kw_only=True)  # of some shape
    syncs_grid: bool = field(default=False, kw_only=True)  # so it needs a cooperative launch
    tensor_maps: tuple[int, ...] = field(default=(), kw_only=True)  # the parameters that TMA could read as one


class Module(ABC):
    """A parsed cubin or AMD code object."""

    arch: str
    symbols: tuple[str, ...]  # of its kernels
    nbytes: int  # of `image`, including what instruction prefetch may run into
    has_state: bool  # its kernels share writable globals, so their launches must not overlap
    variables: Mapping[str, range]  # by symbol: the bytes of the image that hold `__device__` and `__constant__` data
    uses_console: bool  # it prints or asserts
    printf_formats: Mapping[int, bytes] = MappingProxyType({})  # by hash, if it uses clang's buffered printf

    @property
    def has_data(self) -> bool:
        """Whether its kernels or the host can change its image."""
        return self.has_state or bool(self.variables)

    @abstractmethod
    def runs_on(self, arch: str) -> bool:
        """Whether a GPU of that architecture can execute this code."""

    @abstractmethod
    def kernel(self, name: str) -> KernelCode:
        """Find a kernel by symbol or source name. Refuses one that is absent or needs what hcq lacks."""

    @abstractmethod
    def image(self, address: int, console: int = 0) -> bytes:
        """Code and data, relocated for upload to `address`, which is aligned to 4 KiB, and for the GPU's console."""
