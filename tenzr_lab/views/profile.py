"""The profile as it is shown: a bar beside each source line, a tree of the modules, and a roofline."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.analysis.costs.hotspots import GROUPS, NO_SCOPE, Cost, Hotspot, Loop, Profile, around, beat_the_limits
from tenzr_lab.analysis.stages.origins import Origin
from tenzr_lab.analysis.summaries import conclusions
from tenzr_lab.program.source import place
from tenzr_lab.timing.kernels import MIN_SAMPLES
from tenzr_lab.views import render
from tenzr_lab.views.page import Content, Links, Section, Table

_MAX_ROWS, _MAX_LINES, _MAX_POINTS, _MAX_DEPTH = 8, 20, 8, 7
_LEAST_SHARE = 0.005  # A smaller share would print as 0%.
_MAX_MODULES, _LEAST_OPENED = 20, 0.1  # The rows of the tree, and the share from which a module shows its inside.
_BAR = 16  # The characters of the longest bar.
_PIXELS = 760  # The width of the icicle chart.
_TOO_SHORT = "The calls have too many launches to trace, and no sample of them succeeded; give it a larger --budget."
_MODULES = (
    "A module's figures include the modules inside it. Memory traffic is the bytes that its kernels read and write in "
    "one call, and weights is the size of its parameters; --show memory has its part of the peak."
)
_RULE = (
    "Kernels that run at once share that time. A fused kernel's time and bytes go to its lines in proportion to their "
    "FLOPs, or to the elements that they make if those are more. A copy belongs to the line that needs it."
)


def content(profile: Profile, links: Links) -> Content:
    if not profile.seconds:
        return Content("The profiler saw no kernel run." if profile.samples else _TOO_SHORT)
    lines = profile.totals(GROUPS["line"])
    sections = [Section("By kernel", Content(_RULE, tables=(_kernels(profile),)))]
    tables = [_table("costliest lines", [_where(spot.origin) for spot in lines], lines, links)]
    tree, scopes = profile.tree(), profile.totals(GROUPS["scope"])
    if len(scopes) > 1 and any(spot.origin.scope not in ("", *tree) for spot in scopes):
        names = [spot.origin.scope or NO_SCOPE for spot in scopes]
        sections.insert(0, Section("By scope", Content(tables=(_table("scope", names, scopes),))))
    said = [*_causes(profile), *_caption(profile, lines)]
    if has_modules := any("/" in path for path in tree):
        tables.insert(0, _modules(profile, tree))
        said.append(_MODULES)
    elif len(tree) > 1:
        sections.insert(0, Section("By function", Content(tables=(_modules(profile, tree),))))
    if profile.loops:
        tables.append(_loops(profile.loops))
    text = Content(" ".join(said), code=_source(profile), tables=tables, sections=sections)

    def with_pictures() -> Content:
        drawn = [Section("Roofline", _roofline(profile, lines), is_open=True)]
        return dataclasses.replace(text, svg="" if has_modules else _icicle(profile), sections=(*drawn, *sections))

    return dataclasses.replace(text, with_pictures=with_pictures)


def outline(shares: Mapping[str, float]) -> list[tuple[str, str]]:
    """The paths to show of a tree of modules, each with an indented name. Only the costliest modules are opened."""
    inside = defaultdict(list)
    for path in sorted(shares, key=lambda path: -shares[path]):
        if shares[path] >= _LEAST_SHARE:
            inside[path.rpartition("/")[0]].append(path)
    opened, room = set(), _MAX_MODULES
    for path in ("", *sorted(filter(None, inside), key=lambda path: (-shares[path], len(path)))):
        is_due = not path or (path.rpartition("/")[0] in opened and shares[path] >= _LEAST_OPENED)
        if is_due and (room := room - min(len(inside[path]), _MAX_ROWS)) >= 0:
            opened.add(path)

    def rows(outer: str, depth: int) -> Iterator[tuple[str, str]]:
        for path in inside[outer][:_MAX_ROWS] if outer in opened else ():
            yield path, "· " * depth + units.clip(path.rpartition("/")[2], 40)
            yield from rows(path, depth + 1)
        if outer in opened and (rest := len(inside[outer]) - _MAX_ROWS) > 0:
            yield "", "· " * depth + f"and {rest:,} more"

    return list(rows("", 0))


def _modules(profile: Profile, tree: Mapping[str, Hotspot]) -> Table:
    weights: Counter[str] = Counter()
    for owner, size in profile.weights:
        weights.update(dict.fromkeys(around(owner), size))
    columns: dict[str, Callable[[str], str]] = {
        "share": lambda path: f"{tree[path].share:.0%}",
        "time": lambda path: units.seconds(tree[path].seconds),
        "backward": lambda path: units.seconds(tree[path].backward_s) if tree[path].backward_s else "",
        "FLOPs": lambda path: units.quantity(tree[path].flops),
        "memory traffic": lambda path: units.size(tree[path].bytes),
        "weights": lambda path: units.size(weights[path]) if weights[path] else "",
    }
    shown = outline({path: spot.share for path, spot in tree.items()})
    columns = {title: cell for title, cell in columns.items() if any(cell(path) for path, _ in shown if path)}
    rows = [(name, *(path and cell(path) for cell in columns.values())) for path, name in shown]
    return Table(("module or function", *columns), rows)


def _loops(loops: Sequence[Loop]) -> Table:
    rows = [
        (_where(origin), f"{rounds:,.0f}" if rounds >= 0 else "not counted")
        for origin, rounds in sorted(loops, key=lambda loop: -loop.rounds if loop.rounds >= 0 else 0)[:_MAX_ROWS]
    ]
    return Table(("while loop", "rounds in one call"), rows)


def _causes(profile: Profile) -> Iterator[str]:
    """Sentences on known causes of a slow program."""
    if profile.interpreted:
        lines = units.listing(list(dict.fromkeys(str(origin.source or "a library") for origin in profile.interpreted)))
        yield (
            f"The Pallas kernel ({lines}) is only interpreted: it ran as ordinary XLA ops, "
            "so its time says nothing about its speed on a GPU or TPU."
        )
    if (tiny := conclusions.tiny_launches(profile)) is not None:
        launches, share = tiny
        yield (
            f"{share:.0%} of the time is about {units.significant(launches, 2)} launches of tiny kernels, each under "
            f"{units.seconds(conclusions.TINY_SECONDS, 1)}. "
            "Take fewer rounds, or do more in each, as with vmap over a batch."
        )


def _caption(profile: Profile, lines: Sequence[Hotspot]) -> Iterator[str]:
    call, rest = units.seconds(profile.call_seconds), profile.call_seconds - profile.seconds
    modules = [spot for spot in profile.totals(GROUPS["scope"]) if spot.origin.scope]
    if profile.is_of_own_calls:
        more = " Call it three times in the cell to see how the shares vary." if profile.samples < MIN_SAMPLES else ""
        yield f"This profile was taken while your own code ran.{more}"
    elif profile.samples < MIN_SAMPLES:
        yield (
            f"With only {units.count(profile.samples, 'sample')}, this order cannot be trusted; "
            f"give it --budget {math.ceil(profile.call_seconds * 8)}s or more."
        )
    elif conclusions.is_first_place_unclear(lines):
        yield "The first two lines are too close to rank."
    if modules and profile.samples >= MIN_SAMPLES:
        yield f"The costliest module or scope is {modules[0].origin.scope}, with {modules[0].share:.0%} of its own."
    if profile.windows:
        yield (
            f"A call takes {call}, and has too many launches to trace them all. The shares are estimates from "
            f"{units.count(profile.windows, 'short window')} spread over it, and include the time between kernels."
        )
    else:
        how = "" if profile.is_of_own_calls else " without the profiler"
        kernels = f"{units.seconds(profile.seconds)} in {units.count(len(profile.kernels), 'kernel')}"
        gaps = f", and {units.seconds(rest)} in dispatch and between them" if rest > profile.call_seconds / 100 else ""
        yield f"A call takes {call}{how}: {kernels}{gaps}."
        if profile.samples >= MIN_SAMPLES:
            yield f"Times are lower quartiles of {profile.samples} calls, and ± is half the spread of a share."
    if conclusions.was_machine_busy(profile):
        yield f"The JIT time above, {units.seconds(profile.jit_seconds)}, is a median, which a busy machine raises."
    if beat_the_limits(profile.kernels):
        yield "Some kernels beat the measured limits, so those are too low; run tenzr_lab.machine(again=True)."
    if profile.is_recompiled:
        yield "The profile is of a copy compiled without command buffers, which would hide the kernels."
    if profile.has_hidden_kernels:
        yield "Kernels that the GPU launched together in a command buffer are missing."


def _where(origin: Origin) -> str:
    if origin.source is None:
        return origin.library or "(added by XLA)"
    if origin.library:
        return f"{origin.source} → {origin.library}"
    return f"{origin.source}: {units.clip(origin.source.text, 44)}"


def _source(profile: Profile) -> str:
    """The lines that take time, function by function in the order that they were written."""
    spots = profile.totals(lambda origin: place(origin.source))
    shown = [(s.origin.source, s) for s in spots[:_MAX_LINES] if s.origin.source and s.share >= _LEAST_SHARE]
    files = [source.file for source, _ in shown]
    lines, width = [], max((len(units.clip(str(source), 32)) for source, _ in shown), default=0)
    for source, spot in sorted(shown, key=lambda pair: (files.index(pair[0].file), pair[0].line)):
        forward, whole = (round(_BAR * seconds / spots[0].seconds) for seconds in (spot.forward_s, spot.seconds))
        bar = ("█" * forward).ljust(whole, "▒").ljust(_BAR)
        figures = f"{spot.share:4.0%} {units.seconds(spot.seconds):>7}"
        lines.append(f"{bar} {figures}  {units.clip(str(source), 32):<{width}} │ {units.clip(source.text, 90)}")
    if any(spot.backward_s for _, spot in shown):
        lines.append("█ forward  ▒ backward")
    return "\n".join(lines)


def _table(title: str, names: Sequence[str], spots: Sequence[Hotspot], links: Links | None = None) -> Table:
    has_backward = any(spot.backward_s for spot in spots)
    rows = [
        (
            name,
            f"{spot.share:.0%}" + ("" if math.isnan(spot.spread) else f" ± {spot.spread / 2:.0%}"),
            units.seconds(spot.seconds),
            *([units.seconds(spot.backward_s) if spot.backward_s else ""] if has_backward else []),
            units.quantity(spot.flops),
            units.size(spot.bytes),
            f"none; nearest is {spot.bound}" if conclusions.is_far_from_limits(spot) else spot.bound or units.UNKNOWN,
            units.UNKNOWN if math.isnan(spot.of_peak) else f"{spot.of_peak:.0%}",
        )
        for name, spot in zip(names[:_MAX_ROWS], spots, strict=False)
        if spot.share >= _LEAST_SHARE or spot is spots[0]
    ]
    header = (
        title,
        "share",
        "time",
        *(["backward"] if has_backward else []),
        "FLOPs",
        "bytes",
        "bound by",
        "of that limit",
    )
    return Table(header, rows, links=[links.all([spot.origin.source]) for spot in spots[: len(rows)]] if links else ())


def _kernels(profile: Profile) -> Table:
    rows = [
        (
            kernel.name,
            units.listing(list(dict.fromkeys(map(str, kernel.sources))), 3, "; "),
            units.seconds(kernel.seconds),
            f"{kernel.seconds / profile.seconds:.0%}",
            units.UNKNOWN if math.isnan(kernel.launches) else f"{kernel.launches:,.0f}",
        )
        for kernel in profile.kernels[:_MAX_ROWS]
    ]
    return Table(("kernel", "source", "time", "share", "launches"), rows, 2)


def _icicle(profile: Profile) -> str:
    """An SVG in which each scope or function is a box under the one around it, as wide as its time."""
    boxes: list[dict[str, Any]] = []

    def add(name: str, costs: Sequence[tuple[float, Cost]], depth: int, x: float) -> float:
        share = sum(share for share, _ in costs)
        if share * _PIXELS >= 2 and depth <= _MAX_DEPTH:
            backward = sum(share for share, cost in costs if cost.origin.is_backward)
            room, label = int(share * _PIXELS - 6) // 7, f"{name} {share:.0%}"
            label = label if len(label) <= room else units.clip(name, room) if room > 2 else ""
            boxes.append(
                {
                    "x": x,
                    "depth": depth,
                    "width": share * _PIXELS,
                    "backward": backward * _PIXELS,
                    "label": label,
                }
            )
            inner, left = defaultdict(list), x
            for pair in costs:
                if len(pair[1].origin.path) > depth:
                    inner[pair[1].origin.path[depth]].append(pair)
            for child, group in sorted(inner.items(), key=lambda item: -sum(share for share, _ in item[1])):
                left += add(child, group, depth + 1, left)
        return share * _PIXELS

    add("all kernels", [(k.seconds * c.fraction / profile.seconds, c) for k in profile.kernels for c in k.costs], 0, 0)
    if len(boxes) < 3:
        return ""
    return render.template("icicle.svg").render(boxes=boxes, width=_PIXELS, rows=max(box["depth"] for box in boxes) + 1)


def _roofline(profile: Profile, lines: Sequence[Hotspot]) -> Content:
    machine = profile.machine
    spots = [s for s in lines if s.share >= _LEAST_SHARE and s.flops >= 1 and s.bytes >= 1][:_MAX_POINTS]
    peaks = {dtype: rate for dtype, rate in machine.flops.items() if rate > 0}
    if not spots or not peaks or not machine.bandwidth > 0:
        return Content("No costly line has a known count of FLOPs and bytes, so there is nothing to draw.")
    points, top = [(spot.flops / spot.bytes, spot.flops / spot.seconds) for spot in spots], max(peaks.values())
    xs = _decades([x for x, _ in points] + [top / machine.bandwidth, top / machine.cache_bandwidth / 4])
    ys = _decades([y for _, y in points] + [top, machine.bandwidth * 10 ** xs[0]])

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = ((math.log10(value) - axis[0]) / (axis[-1] - axis[0]) for value, axis in ((x, xs), (y, ys)))
        return round(60 + 380 * across, 1), round(240 - 228 * up, 1)

    left, right = 10.0 ** xs[0], 10.0 ** xs[-1]
    roofs = [
        (f"{name} {units.size(rate)}/s", at(left, left * rate), at(top / rate, top))
        for name, rate in (("cache", machine.cache_bandwidth), ("memory", machine.bandwidth))
    ]
    roofs += [
        (f"{dtype} {units.quantity(rate)}FLOP/s", at(max(left, rate / machine.cache_bandwidth), rate), at(right, rate))
        for dtype, rate in peaks.items()
    ]
    svg = render.template("roofline.svg").render(
        roofs=roofs,
        x_ticks=[(at(10**power, top)[0], f"{10.0**power:g}") for power in xs],
        y_ticks=[(at(left, 10**power)[1], units.quantity(10.0**power)) for power in ys],
        points=[
            (*at(*point), round(7 + 7 * math.sqrt(spot.share), 1), units.clip(_where(spot.origin), 47))
            for point, spot in zip(points, spots, strict=True)
        ],
    )
    return Content(
        f"The limits are those that tz.machine() measured on {machine.device}. A line far below them is slowed by "
        "something else, such as launches, new memory, a sort, a gather or exp.",
        svg=svg,
    )


def _decades(values: Sequence[float]) -> range:
    """The powers of ten of an axis that has room for the values, with a margin."""
    return range(math.floor(math.log10(min(values) / 1.3)), math.ceil(math.log10(max(values) * 1.5)) + 1)
