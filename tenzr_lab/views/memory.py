"""The Memory view: the peak, the arrays alive at it, and a plot of memory over the program."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from tenzr_lab import units
from tenzr_lab.analysis.costs.hotspots import around
from tenzr_lab.analysis.costs.live import INPUT, KINDS, LiveArray, Moment, Peak, alike
from tenzr_lab.analysis.costs.memory import Memory
from tenzr_lab.analysis.summaries import conclusions
from tenzr_lab.program.source import Source
from tenzr_lab.views import render
from tenzr_lab.views.page import Content, Links, Table
from tenzr_lab.views.profile import outline

_MAX_ROWS = 8
_MAX_POINTS = 200
_COLOURS = dict(zip(KINDS, ("#bdbdbd", "#7f7f7f", "#009e73", "#b48ad6", "#56b4e9"), strict=True))


def content(memory: Memory, links: Links) -> Content:
    compiled, eager = memory.compiled, memory.eager
    how = "As the code ran" if memory.is_observed else "Op by op"
    ran = f"{how}: {'' if memory.is_whole else 'at least '}{units.size(eager.bytes)}"
    modules = _modules(compiled)
    tables = list(modules)
    if compiled.arrays:
        tables.append(_table(f"{_compiled(memory)}: {units.size(compiled.bytes)}", compiled, links, _MAX_ROWS))
    rule = "" if memory.is_observed else ", if each array is freed after its last use"
    caption = (
        f"{_caption(memory)} {how}, the peak is{_at(eager.source) or ' at the start'}{rule}. "
        "report.memory.at_peak and eager_at_peak list every array."
    )
    if not memory.is_asked_for and not (memory.is_whole and compiled.arrays):
        caption += " --show memory may compile again to learn more."
    if modules:
        caption += (
            " A module has the arrays at the compiled peak that it or the modules inside it made, and their weights."
        )
    shown = Content(caption, tables=[*tables, _table(ran, eager, links, _MAX_ROWS // 2)])
    if len(memory.moments) < 2:
        return shown
    return dataclasses.replace(shown, with_pictures=lambda: dataclasses.replace(shown, svg=_plot(memory.moments)))


def _compiled(memory: Memory) -> str:
    return "One round or part, compiled" if memory.is_of_a_part else "Compiled"


def _at(source: Source | None) -> str:
    return "" if source is None else f" at {source}"


def _caption(memory: Memory) -> str:
    peak = memory.compiled
    if math.isnan(peak.bytes):
        return "This compiler does not say how much memory the program needs."
    each = f" on each of {memory.devices} devices" if memory.devices > 1 else ""
    said = f"{_compiled(memory)}, one call reserves {units.size(peak.bytes)}{each}."
    if not peak.arrays:
        return f"{said} This compiler does not say which arrays that is for." if memory.is_asked_for else said
    unused = conclusions.unused_bytes(peak)
    gaps = f"; even then, {units.size(unused)} lies unused between the arrays" if unused else ""
    said += f" It is fullest{_at(peak.source) or ' with these arrays'}{gaps}."
    if (inside := memory.in_library) is not None:
        said += (
            f" That leaves out an array of {units.size(inside.bytes)}, {inside.type}{_at(inside.source)}, inside a "
            "library's kernel. The library may work through it in tiles, or allocate it whole, even twice."
        )
    return said


def _modules(peak: Peak) -> list[Table]:
    """A tree of the modules, if there are any, with their bytes of each kind."""
    if not any("/" in array.function for array in peak.arrays):
        return []
    tree: dict[str, Counter[str]] = defaultdict(Counter)
    for array in peak.arrays:
        for path in around(array.function or "(in no module)"):
            tree[path][array.kind] += array.bytes
    shares = {path: sizes.total() / (peak.bytes or 1) for path, sizes in tree.items()}
    kinds = [kind for kind in KINDS if any(sizes[kind] >= peak.bytes / 100 for sizes in tree.values())]

    def figures(path: str) -> tuple[str, ...]:
        parts = (units.size(tree[path][kind]) if tree[path][kind] else "" for kind in kinds)
        return f"{shares[path]:.0%}", units.size(tree[path].total()), *parts

    rows = [(name, *(figures(path) if path else [""] * (2 + len(kinds)))) for path, name in outline(shares)]
    return [Table(("module or function", "share", "at the peak", *kinds), rows)]


def _table(title: str, peak: Peak, links: Links, most: int) -> Table:
    groups = alike(peak.arrays)
    shown, rest = groups[:most], groups[most:]

    def figures(size: int) -> tuple[str, str]:
        return units.size(size), f"{size / (peak.bytes or 1):.0%}"

    def row(array: LiveArray, number: int) -> tuple[str, ...]:
        name, what = units.clip(array.name, 50), units.clip(array.type, 40)
        if number > 1:
            name, what = name and f"{name} and {number - 1:,} more", f"{number:,} × {what}"
        line = "" if array.source is None else f"{array.source}: {units.clip(array.source.text, 60)}"
        return what, array.kind, name if array.kind == INPUT else line or name, *figures(array.bytes * number)

    rows = [row(*pair) for pair in shown]
    tints = [[] if array.kind == INPUT else links.all([array.source]) for array, _ in shown]
    if rest:
        others = units.count(sum(number for _, number in rest), "other")
        rows, tints = [*rows, (others, "", "", *figures(sum(a.bytes * number for a, number in rest)))], [*tints, []]
    return Table((title, "kind", "from", "size", "share"), rows, 3, tints)


def _plot(moments: Sequence[Moment]) -> str:
    """An SVG of the bytes alive at each kernel, stacked by the kind of array."""

    def total(index: int) -> int:
        return sum(moments[index].by_kind)

    # A long program is cut into stretches. Each shows its fullest moment, so that no peak is lost.
    stride = math.ceil(len(moments) / _MAX_POINTS)
    edges = [*range(0, len(moments), stride), len(moments)]
    points = [max(range(start, end), key=total) for start, end in itertools.pairwise(edges)]
    top, bands = max(map(total, points)) or 1, []
    for index, kind in enumerate(KINDS):
        if max(moments[point].by_kind[index] for point in points) >= top / 500:
            heights = [sum(moments[point].by_kind[: index + 1]) / top for point in points]
            steps = zip(heights, (edge / len(moments) for edge in edges[1:]), strict=True)
            bands.append((kind, _COLOURS[kind], "".join(f"V{height:.3f}H{end:.4f}" for height, end in steps)))
    ticks = [(share, units.size(top * share)) for share in (0, 0.5, 1)]
    return render.template("memory.svg").render(bands=bands[::-1], ticks=ticks, kernels=len(moments))
