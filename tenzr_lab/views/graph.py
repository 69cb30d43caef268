"""Drawing nodes and edges with Graphviz."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import graphviz

from tenzr_lab.analysis.flow import Groups, Node
from tenzr_lab.units import clip
from tenzr_lab.views import layout
from tenzr_lab.views.links import Links, label

# Long edges, not many nodes, are what stalls `dot`. Past this many ranks an edge becomes a named stub.
_MAX_SPAN = 8
_STANDALONE_TIMEOUT = 60.0
_FONT = "Helvetica,Arial,sans-serif"
_CLUSTER = {"style": "rounded,dashed", "color": "#71717a", "fontname": _FONT, "fontsize": "11", "labeljust": "l"}
_STYLES = {
    "input": {"fillcolor": "white", "color": "#3b82f6", "style": "filled,rounded"},
    "op": {},
    "call": {"peripheries": "2"},
    "folded": {"shape": "box3d", "margin": "0.16,0.08"},
    "output": {"fillcolor": "white", "color": "#16a34a", "style": "filled,rounded,bold"},
    "stub": {"style": "dashed,rounded", "fontcolor": "#52525b", "fontsize": "9", "height": "0.2"},
}


class Graph(graphviz.Digraph):
    """A `graphviz.Digraph` that displays, and pipes to SVG, without a system `dot`."""

    def pipe(self, format: str | None = None, *args: Any, encoding: str | None = None, **kwargs: Any) -> Any:
        if (format or self.format) != "svg" or args or any(kwargs.values()) or self.engine != "dot":
            return super().pipe(format, *args, encoding=encoding, **kwargs)
        picture = layout.svg(self.source, _STANDALONE_TIMEOUT)
        return picture if encoding else picture.encode()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as SVG or DOT, as the file's suffix says."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".dot", ".gv"):
            raise ValueError(f"export writes .svg, .dot or .gv, got {os.fspath(path)!r}")
        Path(path).write_text(self.pipe("svg", encoding="utf-8") if suffix == ".svg" else self.source, encoding="utf-8")


def draw(nodes: Sequence[Node], links: Links) -> Graph:
    graph = Graph(
        graph_attr={"bgcolor": "white", "ranksep": "0.22", "nodesep": "0.25", "pad": "0.15"},
        node_attr={
            "shape": "box",
            "style": "filled",
            "fillcolor": "#f4f4f5",
            "color": "#a1a1aa",
            "fontname": _FONT,
            "fontsize": "11",
            "height": "0.3",
            "margin": "0.12,0.05",
        },
        edge_attr={
            "color": "#71717a",
            "fontcolor": "#52525b",
            "fontname": _FONT,
            "fontsize": "9",
            "arrowsize": "0.6",
        },
    )
    ranks = _ranks(nodes)
    # A folded graph is small, and its cycles make ranks meaningless.
    is_folded = any(node.kind == "folded" for node in nodes)
    span = len(nodes) if is_folded else _MAX_SPAN
    if is_folded:
        graph.graph_attr.update(ranksep="0.35", nodesep="0.5")
    far = {source for i, node in enumerate(nodes) for source, _ in node.operands if ranks[i] - ranks[source] > span}
    tags = {index: f"#{number}" for number, index in enumerate(sorted(i for i in far if nodes[i].kind != "input"), 1)}
    clusters: dict[Groups, graphviz.Digraph] = {(): graph}
    for index, node in enumerate(nodes):
        for depth, (number, name) in enumerate(node.groups, 1):
            if node.groups[:depth] not in clusters:
                clusters[node.groups[:depth]] = graphviz.Digraph(
                    f"cluster_{number}", graph_attr={**_CLUSTER, "label": _label(name)}
                )
        inside, style = clusters[node.groups], _STYLES[node.kind]
        if (link := links.of(node.source)) is not None:
            style = {**style, "fillcolor": link.hex, "class": f"tz-s{link.number}"}
        title = f"{tags[index]}  {node.title}" if index in tags else node.title
        inside.node(f"n{index}", _label(title, node.detail or (label(node.source) if node.source else "")), **style)
        for place, (source, type_) in enumerate(dict.fromkeys(node.operands)):
            tail, origin = f"n{source}", nodes[source]
            # Two lines that feed each other, as a forward and a backward pass do, share one edge.
            is_mutual = is_folded and any(other == index for other, _ in origin.operands)
            if is_mutual and source > index:
                continue
            if ranks[index] - ranks[source] > span:
                tail = f"n{index}_{place}"
                if origin.kind == "input":
                    inside.node(tail, _label(origin.title, origin.detail), **_STYLES["input"])
                else:
                    inside.node(tail, _label(f"from {tags[source]}"), **_STYLES["stub"])
            is_said = origin.kind == "input" or node.kind == "output" or not type_
            graph.edge(tail, f"n{index}", None if is_said else _label(f" {type_} "), dir="both" if is_mutual else None)
    # Innermost first, since a subgraph is copied when it is added.
    for groups in sorted(filter(None, clusters), key=len, reverse=True):
        clusters[groups[:-1]].subgraph(clusters[groups])
    return graph


def _ranks(nodes: Sequence[Node]) -> list[int]:
    """Roughly the row that `dot` gives each node: below its operands, and as near its first use as it can be."""
    ranks: list[int] = []
    for node in nodes:
        ranks.append(max((ranks[source] + 1 for source, _ in node.operands if source < len(ranks)), default=0))
    latest: dict[int, int] = {}
    for index in reversed(range(len(nodes))):
        is_free = all(nodes[source].kind == "input" for source, _ in nodes[index].operands)
        ranks[index] = latest.get(index, ranks[index]) if is_free else ranks[index]
        for source, _ in nodes[index].operands:
            latest[source] = min(latest.get(source, ranks[index] - 1), ranks[index] - 1)
    return ranks


def _label(*lines: str) -> str:
    """Text that DOT reads as text: no HTML, entity, escape or control character of the user's gets through."""
    printable = ("".join(c if c.isprintable() else "?" for c in clip(line, 64)) for line in lines if line)
    return graphviz.nohtml("\\n".join(line.replace("\\", "\\\\").replace("&", "&amp;") for line in printable))
