"""The environment variables that hide and reorder AMD GPUs, read as ROCm reads them.

ROCR_VISIBLE_DEVICES picks from the machine's GPUs. HIP_VISIBLE_DEVICES, or CUDA_VISIBLE_DEVICES in its absence, then
picks from those. An entry that names no GPU ends its list, so an empty list hides them all.
"""

from collections.abc import Mapping, Sequence

from hcq.amd.topology import Node

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
CUDA = "CUDA_VISIBLE_DEVICES"


def variables_in_force(environment: Mapping[str, str]) -> list[str]:
    return [name for name in (ROCR, HIP if HIP in environment else CUDA) if name in environment]


def visible_nodes(nodes: Sequence[Node], environment: Mapping[str, str]) -> list[Node]:
    visible = list(nodes)
    for name in variables_in_force(environment):
        chosen: list[Node] = []
        for entry in environment[name].split(","):
            node = _find(visible, entry.strip().lower())
            if node is None or (node in chosen and name == ROCR):  # HIP passes over a repeat
                break
            if node not in chosen:
                chosen.append(node)
        visible = chosen
    return visible


def _find(nodes: Sequence[Node], entry: str) -> Node | None:
    """By index, or by the start of a UUID if only one GPU has it."""
    if entry.startswith("gpu-") and entry != "gpu-":
        matches = [node for node in nodes if node.uuid and node.uuid.lower().startswith(entry)]
    else:
        matches = [node for index, node in enumerate(nodes) if entry == str(index)]
    return matches[0] if len(matches) == 1 else None
