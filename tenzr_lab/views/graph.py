"""Drawing graphs. Graphviz runs in a subprocess, because it can take minutes and in-process it ignores Ctrl-C."""

import dataclasses
import functools
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import graphviz

from tenzr_lab import files, memos
from tenzr_lab.analysis.explorer.boxes import Node
from tenzr_lab.analysis.explorer.graph import LineCosts, StageGraph
from tenzr_lab.analysis.explorer.nesting import BACKWARD, FORWARD, Groups
from tenzr_lab.errors import LimitError, TenzrError
from tenzr_lab.program.source import place
from tenzr_lab.units import clip
from tenzr_lab.views.page import TITLES, Content, Links, Section, do_other_work, label, tint

TIMEOUT = 5.0
"""The seconds that a report waits for the layout of each stage's graph."""
# The earliest retry of each graph that timed out. A hit must not wait again, but the machine may have been busy.
_not_before = memos.Table[float](1024)
_SECONDS_UNTIL_RETRY = 120
# Turns DOT graphs on stdin, separated by NUL, into SVG, with the Graphviz that pygraphviz bundles.
_WORKER = r"""
import sys, pygraphviz
for source in sys.stdin.buffer.read().decode().split("\0"):
    sys.stdout.buffer.write(pygraphviz.AGraph(string=source).draw(format="svg", prog="dot"))
"""
# Half of Graphviz's SVG is of no use here, and its ids would clash between two graphs on one page.
_SURPLUS = re.compile(
    r'<!--.*?-->|<title>[\w&#;]*</title>| id="\w+"| class="(?:edge|cluster)"| xml:space="preserve"|\n'
)
_SECOND_DECIMAL = re.compile(r"(?<=\.[0-9])[0-9]")
_FONT = re.compile(r' font-family="[^"]*"')


def svg(source: str, timeout: float = TIMEOUT) -> str:
    return svgs([source], timeout)[0]


def svgs(sources: Sequence[str], timeout: float = TIMEOUT) -> Sequence[str]:
    """DOT graphs as SVG, by the system's `dot` or else the bundled one.

    Raises:
        LimitError: it took longer than `timeout` seconds.
        TenzrError: Graphviz failed.
    """
    key = hash((*sources, timeout))
    if time.monotonic() >= (_not_before.get(key) or 0.0):
        try:
            return _svgs(tuple(sources), timeout)
        except subprocess.TimeoutExpired:
            _not_before.put(key, time.monotonic() + _SECONDS_UNTIL_RETRY)
    raise LimitError(f"laying out the graph took over {timeout:g} s")


@functools.lru_cache(maxsize=48)
def _svgs(sources: tuple[str, ...], timeout: float) -> list[str]:
    # -P keeps the working folder off the path, where the user's modules could shadow Python's own.
    commands = [([sys.executable, "-P", "-c", _WORKER], "\0")]
    if (dot := shutil.which("dot")) is not None:
        commands.insert(0, ([dot, "-Tsvg"], "\n"))
    problem = ""
    for command, separator in commands:
        try:
            done = _run(command, separator.join(sources).encode(), timeout)
        except OSError as error:
            problem = str(error)
            continue
        pictures = re.findall(r"<svg.*?</svg>", done.stdout.decode(errors="replace"), re.DOTALL)
        if done.returncode == 0 and len(pictures) == len(sources):
            return [*map(_compact, pictures)]
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise TenzrError(f"Graphviz could not lay out the graph: {clip(problem, 300)}")


def _run(command: list[str], given: bytes, timeout: float) -> subprocess.CompletedProcess[bytes]:
    """As `subprocess.run`, but this thread does other work before it waits."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process, ThreadPoolExecutor(1) as pool:
        try:
            streams = pool.submit(process.communicate, given, timeout)
            do_other_work()
            output, errors = streams.result()
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _compact(picture: str) -> str:
    """Graphviz's SVG without the surplus, with one decimal in each coordinate, and with the font named once."""
    font = _FONT.search(picture)
    picture = _SURPLUS.sub("", _FONT.sub("", picture))
    # Only inside tags, so that a number in a label stays as it is.
    picture = re.sub(r"<(?:path|polygon|text)[^>]*>", lambda tag: _SECOND_DECIMAL.sub("", tag[0]), picture)
    return picture.replace("<svg", f"<svg{font[0]}", 1) if font else picture


# Long edges, not many nodes, are what stalls `dot`. Past this many ranks an edge becomes a named stub.
_MAX_SPAN = 8
_HOT = (249, 140, 40)
_TINT_STRENGTH = 0.26
_STANDALONE_TIMEOUT = 60.0  # The user has asked for this one graph, and will wait longer than for a report's tab.
_TEXT = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": "11"}
_CLUSTER = {**_TEXT, "style": "dashed", "color": "#a1a1aa", "labeljust": "l", "margin": "6"}
_PASSES = {FORWARD: {"style": "filled", "color": "#eff6ff"}, BACKWARD: {"style": "filled", "color": "#faf0ff"}}
_OPERANDS = re.compile(r'(?<=label=")(?:#\d+  )?[^\s("]+\([^"\\]*')  # As in `mul(·, 2.5)`.
_STYLES = {
    "input": {"fillcolor": "white", "color": "#3b82f6", "style": "filled,rounded"},
    "op": {},
    "call": {"peripheries": "2"},
    "box": {"fillcolor": "white", "color": "#52525b", "margin": "0.19,0.03"},
    "repeat": {"shape": "box3d", "fillcolor": "white", "color": "#52525b", "margin": "0.19,0.07"},
    "output": {"fillcolor": "white", "color": "#16a34a", "style": "filled,rounded,bold"},
    "stub": {"style": "dashed,rounded", "fontcolor": "#52525b", "height": "0.2", "width": "0.4"},
}


class Graph(graphviz.Digraph):
    """A `graphviz.Digraph` that displays, and pipes to SVG, without a system `dot`."""

    source_lines: Sequence[str] = ()
    """The user's code. An exported graph shows only the constants that are written there."""

    def pipe(self, format: str | None = None, *args: Any, encoding: str | None = None, **kwargs: Any) -> Any:
        if (format or self.format) != "svg" or args or any(kwargs.values()) or self.engine != "dot":
            return super().pipe(format, *args, encoding=encoding, **kwargs)
        picture = svg(self.source, _STANDALONE_TIMEOUT)
        return picture if encoding else picture.encode()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as SVG or DOT, as the file's suffix says. Like a saved report, it has no values of data."""
        from tenzr_lab.analysis.summaries import redaction

        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".dot", ".gv"):
            raise ValueError(f"export writes .svg, .dot or .gv, got {os.fspath(path)!r}")
        redactor = redaction.Redactor(other_text=self.source_lines)
        source = redaction.without_home(_OPERANDS.sub(lambda title: redactor.op(title[0]), self.source))
        files.save(path, (svg(source, _STANDALONE_TIMEOUT) if suffix == ".svg" else source).encode())


def draw(nodes: Sequence[Node], links: Links, costs: LineCosts | None = None) -> Graph:
    graph = Graph(
        graph_attr={"bgcolor": "white", "ranksep": "0.2", "nodesep": "0.15", "pad": "0.08"},
        node_attr={
            **_TEXT,
            "shape": "box",
            "style": "filled",
            "fillcolor": "#f4f4f5",
            "color": "#a1a1aa",
            "height": "0.25",
            "margin": "0.12,0.03",
        },
        edge_attr={**_TEXT, "color": "#71717a", "fontcolor": "#52525b", "arrowsize": "0.6"},
    )
    graph.source_lines = [source.text for source in links.sources]
    ranks = _ranks(nodes)
    # A drawing with boxes is small. To stay so, it leaves out the lines of its ops and the types on its edges.
    has_boxes = any(node.kind in ("box", "repeat") for node in nodes)
    is_part = has_boxes or any(node.kind == "stub" for node in nodes)
    span = len(nodes) if is_part else _MAX_SPAN
    far = {source for i, node in enumerate(nodes) for source, _ in node.operands if ranks[i] - ranks[source] > span}
    tags = {index: f"#{number}" for number, index in enumerate(sorted(i for i in far if nodes[i].kind != "input"), 1)}
    clusters: dict[Groups, graphviz.Digraph] = {(): graph}
    for index, node in enumerate(nodes):
        for depth, group in enumerate(node.groups, 1):
            if node.groups[:depth] not in clusters:
                look = {**_CLUSTER, **_PASSES.get(group.title, {}), "label": _label(group.title)}
                clusters[node.groups[:depth]] = graphviz.Digraph(f"cluster_{len(clusters)}", graph_attr=look)
        inside, style = clusters[node.groups], _STYLES[node.kind]
        style = {**style, **_marks(node, links, costs)}
        title = f"{tags[index]}  {node.title}" if index in tags else node.title
        detail = node.detail or (label(node.source) if node.source and not is_part else "")
        inside.node(
            f"n{index}",
            _label(f"{title}: {detail}") if node.kind == "stub" and detail else _label(title, detail),
            **style,
        )
        for position, (source, type_) in enumerate(dict.fromkeys(node.operands)):
            tail, origin = f"n{source}", nodes[source]
            if ranks[index] - ranks[source] > span:
                tail = f"n{index}_{position}"
                if origin.kind == "input":
                    inside.node(tail, _label(origin.title, origin.detail), **_STYLES["input"])
                else:
                    inside.node(tail, _label(f"from {tags[source]}"), **_STYLES["stub"])
            hides_type = origin.kind == "input" or node.kind == "output" or not type_ or has_boxes
            graph.edge(tail, f"n{index}", None if hides_type else _label(f" {type_} "))
    # Nothing joins the passes of a gradient, so an invisible node above them keeps them in their order.
    if any(group.kind == "pass" for groups in clusters for group in groups) and has_boxes:
        graph.node("top", "", style="invis", height="0", margin="0", ordering="out")
        tops = {tuple(g for g in n.groups if g.kind == "pass"): i for i, n in enumerate(nodes) if not n.operands}
        for _, index in sorted(tops.items(), key=lambda top: [g.title != FORWARD for g in top[0]] or [2]):
            graph.edge("top", f"n{index}", style="invis")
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


def content(graphs: Sequence[StageGraph], links: Links) -> Content:
    """The program's graph, with those of any later stages folded under it."""
    return Content("report.graph() draws it.", with_pictures=lambda: drawn(graphs, links))


def drawn(graphs: Sequence[StageGraph], links: Links) -> Content:
    """The graphs as pictures, which one Graphviz process lays out."""
    every = [(nodes, graph.costs) for graph in graphs for _, nodes in graph.drawings]
    try:
        pictures = iter(svgs([draw(nodes, links, costs).source for nodes, costs in every], TIMEOUT * len(graphs)))
    except TenzrError as error:
        return Content(f"Not drawn: {error}. report.graph().source has the DOT text.", is_failure=True)
    first, *rest = (_stage(graph, links, pictures) for graph in graphs)
    later = [
        Section(TITLES[graph.stage], inside, stage=graph.stage) for graph, inside in zip(graphs[1:], rest, strict=True)
    ]
    return dataclasses.replace(first, sections=[*first.sections, *later])


def _stage(graph: StageGraph, links: Links, pictures: Iterator[str]) -> Content:
    whole, call = next(pictures), f"report.graph({graph.stage!r}"
    # The script takes these sections out of the page, and shows each inside its box.
    sections = [
        Section(path, Content(svg=next(pictures), is_graph=True), stage=f"box{number}")
        for number, (path, _) in enumerate(graph.drawings[1:], 1)
    ]
    kinds = {node.kind for node in graph.drawings[0][1]}
    caption = "A box marked ×N stands for N with the same ops and shapes. " if "repeat" in kinds else ""
    caption += f"{call}).export('graph.svg') saves the graph."
    if kinds & {"box", "repeat"}:
        caption += f" {call}, fold=False) draws all ops."
    if graph.undrawn:
        caption += f" {' and '.join(f'report.graph({stage!r})' for stage in graph.undrawn)} can draw the later stages."
    if graph.costs is not None:
        caption += f" The darker a node, the larger its lines' share of the {graph.costs.of}."
    return Content(caption, svg=whole, is_graph=True, sections=sections)


def _marks(node: Node, links: Links, costs: LineCosts | None) -> dict[str, str]:
    """The classes that link a node to its lines, and its colour: its cost where that is known, or else its tint."""
    sources = node.lines or (node.source,)
    found = links.all(sources)
    is_box = node.kind in ("box", "repeat")
    opens = [f"tz-box{node.inside}" if node.inside else "tz-folded"] if is_box else []
    if not (classes := " ".join([*(f"tz-s{link}" for link in found), *opens])):
        return {}
    if costs is not None:
        heat = min(1.0, sum(costs.shares.get(place(source), 0.0) for source in sources)) ** 0.5
        return {"class": classes, "fillcolor": _on_white(_HOT, heat)}
    return {"class": classes} if is_box else {"class": classes, "fillcolor": _on_white(tint(found[0]), _TINT_STRENGTH)}


def _on_white(rgb: Sequence[int], strength: float) -> str:
    """The opaque colour that `rgb` gives when it is laid over white with this opacity."""
    return "#" + "".join(f"{round(255 - (255 - part) * strength):02x}" for part in rgb)
