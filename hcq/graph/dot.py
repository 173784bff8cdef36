"""A plan as Graphviz text: a box around each queue's nodes, and an arrow for each dependency."""

from collections.abc import Iterable

from hcq.api.buffer import Buffer, Placeholder
from hcq.api.work import CopyWork, LaunchWork
from hcq.encoding.expression import Expr
from hcq.graph.passes.plan import Plan
from hcq.graph.passes.routing import Routed

_COLOURS = {"compute": "#cfe2ff", "copy": "#ffe8bf"}


def draw(plan: Plan) -> str:
    """A box reads downwards in its queue's order. Bold arrows are waits between queues.

    A dependency that two others imply is left out.
    """
    names = {
        parameter.value._root: parameter.name for parameter in plan.trace.parameters if parameter.token.kind == "buffer"
    }
    names |= dict.fromkeys(plan.outputs, "output")
    boxes: list[list[str]] = [[] for _ in plan.rings]
    for index, (node, ring) in enumerate(zip(plan.nodes, plan.ring_of, strict=True)):
        boxes[ring].append(f"    n{index} [label={_quoted(_label(node, names))}];")
    lines = [
        f"digraph {_quoted([plan.trace.name])} {{",
        '  graph [fontname="Helvetica", fontsize=11, style=rounded, color="#999999", newrank=true];',
        '  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled"];',
    ]
    devices = dict(zip(plan.ring_of, (node.device for node in plan.nodes), strict=True))
    for ring, each in enumerate(plan.rings):
        lines += [
            f"  subgraph cluster_{ring} {{",
            f"    label={_quoted([f'{devices[ring]._agent} {each.engine}'])};",
            f'    node [fillcolor="{_COLOURS[each.engine]}"];',
            *boxes[ring],
            "  }",
        ]
    previous: dict[int, int] = {}
    for index, (after, step, ring) in enumerate(zip(plan.dependencies, plan.steps, plan.ring_of, strict=True)):
        if ring in previous and previous[ring] not in after:
            lines.append(f"  n{previous[ring]} -> n{index} [style=invis];")
        previous[ring] = index
        implied = {each for earlier in after for each in plan.dependencies[earlier]}
        for earlier in sorted(set(after) - implied):
            lines.append(f"  n{earlier} -> n{index}{' [style=bold]' * (earlier in step.waits)};")
    return "\n".join([*lines, "}", ""])


def _label(node: Routed, names: dict[object, str]) -> list[str]:
    def name(buffer: Buffer) -> str:
        root = buffer._root
        return names.get(root) or "host " * root.host + ("temporary" if isinstance(root, Placeholder) else "closure")

    work = node.work
    if isinstance(work, LaunchWork):
        buffers = dict.fromkeys(name(value) for value in work.arguments if isinstance(value, Buffer))
        return [f"{node.origin}: {work.program.name}", *[", ".join(buffers)] * bool(buffers)]
    size = f"{'up to ' * isinstance(work.dest.nbytes, Expr)}{work.dest._most:,} bytes"
    if isinstance(work, CopyWork):
        return [f"{node.origin}: copy {size}", f"{name(work.src)} to {name(work.dest)}"]
    return [f"{node.origin}: fill {size}", name(work.dest)]


def _quoted(lines: Iterable[str]) -> str:
    """Graphviz reads escapes and HTML entities in a label, and cannot take control characters."""
    printable = ("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'
