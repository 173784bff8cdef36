"""The versions of NVIDIA's kernel driver that hcq knows, and the structs that it uses with each."""

from hcq.encoding.structs import U32, Struct
from hcq.errors import DriverError
from hcq.nv.abi import branches
from hcq.nv.abi.branches import Branch

UNLIKE_THEIR_BRANCH = ("550.40.07",)  # UVM's struct for mappings grew after it


def _with_second_address_space(channel: Struct) -> Struct:
    """A handle goes in before `hUserdMemory`, and padding keeps the fields after that array aligned to 8 bytes."""
    place, handles = channel.fields["hUserdMemory"]
    before = {name: field for name, field in channel.fields.items() if field[0] < place}
    after = {name: (offset + 8, kind) for name, (offset, kind) in channel.fields.items() if offset > place}
    changed = {"hHandleVASpace": (place, U32), "hUserdMemory": (place + 4, handles)}
    return Struct(channel.name, channel.size + 8, **before, **changed, **after)


class R610(branches.R595):
    """What driver 610 changes, according to gVisor's nvproxy, which finds no more of hcq's structs changed up to 620.

    Tables generated from NVIDIA's headers for these branches should replace this class.
    """

    NV_CHANNEL_ALLOC_PARAMS = _with_second_address_space(branches.R595.NV_CHANNEL_ALLOC_PARAMS)


BRANCHES: dict[int, type[Branch]] = branches.BRANCHES | dict.fromkeys((610, 615, 620), R610)
NEWEST = max(BRANCHES)


def branch_of(version: str) -> int:
    """0 for a version that does not start with a number."""
    number = version.partition(".")[0]
    return int(number) if number.isdecimal() else 0


def layouts_for(version: str) -> type[Branch]:
    """A driver newer than all known ones gets the newest layouts, since most branches change none that hcq uses."""
    branch = min(branch_of(version), NEWEST)
    if branch not in BRANCHES:
        raise DriverError(
            f"NVIDIA driver {version} is not one whose calls hcq knows; install one of {', '.join(map(str, BRANCHES))}"
        )
    if version in UNLIKE_THEIR_BRANCH:
        raise DriverError(f"NVIDIA driver {version} is a beta with other calls; install a later {branch}")
    return BRANCHES[branch]
