"""A plan as Graphviz text: a box around each queue's nodes, and an arrow for each dependency."""

from collections.abc import Iterable
from typing import assert_never

from hcq.api.nodes import Copy, Fill, Launch, Node
from hcq.api.view import Placeholder, View
from hcq.encoding.expression import Expr
from hcq.graph.passes.plan import Plan

_COLOURS = {"compute": "#cfe2ff", "copy": "#ffe8bf"}


def draw(plan: Plan) -> str:
    """A box reads downwards in its queue's order. Bold arrows are waits between queues.

    A dependency that two others imply is left out.
    """
    names: dict[object, str] = {parameter.value.root: parameter.name for parameter in plan.trace.buffers}
    names |= dict.fromkeys(plan.trace.outputs, "output")
    ring_of: list[int] = plan.ring_of.tolist()
    boxes: list[list[str]] = [[] for _ in plan.rings]
    for index, (node, ring) in enumerate(zip(plan.nodes, ring_of, strict=True)):
        boxes[ring].append(f"    n{index} [label={_quoted(_label(node, plan.origins[index], names))}];")
    lines = [
        f"digraph {_quoted([plan.trace.name])} {{",
        '  graph [fontname="Helvetica", fontsize=11, style=rounded, color="#999999", newrank=true];',
        '  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled"];',
    ]
    devices = dict(zip(ring_of, (node.device for node in plan.nodes), strict=True))
    for ring, each in enumerate(plan.rings):
        lines += [
            f"  subgraph cluster_{ring} {{",
            f"    label={_quoted([f'{devices[ring]._agent} {each.engine}'])};",
            f'    node [fillcolor="{_COLOURS[each.engine]}"];',
            *boxes[ring],
            "  }",
        ]
    previous: dict[int, int] = {}
    for index, (after, ring) in enumerate(zip(plan.dependencies, ring_of, strict=True)):
        if ring in previous and previous[ring] not in after:
            lines.append(f"  n{previous[ring]} -> n{index} [style=invis];")
        previous[ring] = index
        implied = {each for earlier in after for each in plan.dependencies[earlier]}
        waits = plan.schedule.waits.get(index, ())
        for earlier in sorted(set(after) - implied):
            lines.append(f"  n{earlier} -> n{index}{' [style=bold]' if earlier in waits else ''};")
    return "\n".join([*lines, "}", ""])


def _label(node: Node, origin: int, names: dict[object, str]) -> list[str]:
    def name(view: View) -> str:
        kind = "temporary" if isinstance(view.root, Placeholder) else "closure"
        return names.get(view.root) or (f"host {kind}" if view.host else kind)

    match node:
        case Launch():
            buffers = dict.fromkeys(name(value) for value in node.arguments if isinstance(value, View))
            return [f"{origin}: {node.name}", ", ".join(buffers)] if buffers else [f"{origin}: {node.name}"]
        case Copy():
            return [f"{origin}: copy {_size(node.dest)}", f"{name(node.src)} to {name(node.dest)}"]
        case Fill():
            return [f"{origin}: fill {_size(node.dest)}", name(node.dest)]
        case _:
            assert_never(node)


def _size(view: View) -> str:
    return f"{'up to ' if isinstance(view.nbytes, Expr) else ''}{view.max_nbytes:,} bytes"


def _quoted(lines: Iterable[str]) -> str:
    """Graphviz reads escapes and HTML entities in a label, and cannot take control characters."""
    printable = ("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'
