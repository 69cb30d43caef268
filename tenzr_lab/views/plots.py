"""Time and speed-up against size. No pyplot: the user's own figures and backend are left alone."""

import io
import math
import numbers
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tenzr_lab import units
from tenzr_lab.timing.interval import Interval
from tenzr_lab.timing.table import Row, axes_of
from tenzr_lab.views.page import Content
from tenzr_lab.views.timings import point_text, sides, value_text

_MAX_SERIES = 8
_MARKERS = "osD^vP*X"  # So that colour is not the only way to tell lines apart.
_COUNTS = {
    "peak_bytes": ("peak memory, compiled", units.size),
    "traffic_bytes": ("memory traffic, compiled", units.size),
    "flops": ("FLOPs per call", units.quantity),
}


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        # IPython knows how to show a figure only once pyplot has been imported.
        self.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()


def figure(rows: Sequence[Row], x: str | None = None, y: str | None = None) -> Figure:
    if y is not None and y not in _COUNTS:
        raise ValueError(f"cannot plot {y}; leave y out for the times, or choose from {', '.join(_COUNTS)}")
    rows = [row for row in rows if row.point and not row.outdated and not math.isnan(row.jit_s)]
    choices = axes_of(rows)
    if not choices or (x is not None and x not in choices):
        have = (
            f"its axes are {', '.join(choices)}"
            if choices
            else "it has no measured point of a sweep that is up to date"
        )
        raise ValueError(f"cannot plot this table{f' against {x}' if x else ''}: {have}")
    axis = x or max(
        choices, key=lambda name: (_is_size(_values(rows, name)), len({*map(value_text, _values(rows, name))}))
    )
    rows = [row for row in rows if axis in dict(row.point)]
    values = _values(rows, axis)
    labels = list(dict.fromkeys(map(value_text, values)))
    is_size = _is_size(values)

    def place(row: Row) -> float:
        value = dict(row.point)[axis]
        return float(value) if is_size else labels.index(value_text(value))

    picture = _Figure(figsize=(8.6, 3.5), layout="constrained", facecolor="white")
    times, gains = picture.subplots(1, 2)  # With `y`, that figure takes the place of the speed-up.
    series = _series(rows, axis)
    handles = [Line2D([], [], color="0.3", linestyle=style) for style in ("-", "--")]
    eager, jit = sides(rows)
    names = [jit, eager if all(row.eager_method == "python" for row in rows) else f"{eager} (replay)"]
    for index, (name, members) in enumerate(list(series.items())[:_MAX_SERIES]):
        members.sort(key=place)
        style: dict[str, Any] = {"color": f"C{index}", "marker": _MARKERS[index], "markersize": 4}
        xs = [place(row) for row in members]
        line = _curve(times, xs, [row.jit for row in members], style)
        _curve(times, xs, [row.eager for row in members], {**style, "linestyle": "--", "markerfacecolor": "white"})
        if y is None:
            _curve(gains, xs, [row.ratio for row in members], style)
        else:
            gains.plot(xs, [getattr(row, y) for row in members], **style)
        if name:
            handles.append(line)
            names.append(name)

    if y is None:
        gains.axhline(1, color="0.5", linewidth=0.8)
    elif not any(getattr(row, y) > 0 for row in rows):
        raise ValueError(f"cannot plot {y}: it is unknown or zero in every row")
    for axes, title, text in (
        (times, "time per call", units.seconds),
        (gains, *(_COUNTS[y] if y else (f"speed-up of {jit} over {names[1]}", "{:g}×".format))),
    ):
        _style(axes, axis, title, text)
        if is_size:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_locator(ticker.LogLocator(base=2, numticks=6))  # More would run together.
            axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.10g}"))
        else:
            axes.set_xticks(range(len(labels)), labels, parse_math=False)
    left_out = f"the first {_MAX_SERIES} of {len(series)} series; " if len(series) > _MAX_SERIES else ""
    legend = picture.legend(
        handles,
        names,
        loc="outside lower center",
        ncols=5,
        frameon=False,
        title=f"{left_out}bands are the likely range; one that includes 1× is no clear difference",
        title_fontsize="small",
    )
    for label in legend.get_texts():
        label.set_parse_math(False)
    return picture


def svg(rows: Sequence[Row]) -> str:
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "path", "svg.hashsalt": "tenzr"}):
        figure(rows).savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]


def _values(rows: Sequence[Row], axis: str) -> list[Any]:
    return [value for row in rows for name, value in row.point if name == axis]


def _is_size(values: Sequence[Any]) -> bool:
    """Whether the values are positive numbers, which fit on a logarithmic axis."""
    return all(isinstance(v, numbers.Real) and not isinstance(v, bool) and 0 < float(v) < math.inf for v in values)


def _series(rows: Sequence[Row], axis: str) -> dict[str, list[Row]]:
    """The rows of each curve, by its name in the legend."""
    has_variants, has_targets = len({row.variant for row in rows}) > 1, len({row.target for row in rows}) > 1
    series = defaultdict(list)
    for row in rows:
        variant = units.clip(row.variant, 30) if has_variants else ""
        target = units.clip(row.target, 40) if has_targets else ""
        rest = point_text(tuple(item for item in row.point if item[0] != axis))
        series[", ".join(filter(None, (variant, target, rest)))].append(row)
    return series


def _curve(axes: Any, xs: Sequence[float], ys: Sequence[Interval], style: dict[str, Any]) -> Line2D:
    axes.fill_between(xs, [y.low for y in ys], [y.high for y in ys], color=style["color"], alpha=0.2, linewidth=0)
    return axes.plot(xs, [y.value for y in ys], **style)[0]


def _style(axes: Any, x: str, title: str, text: Any) -> None:
    axes.set_yscale("log")
    axes.set_title(title, fontsize="medium")
    axes.set_xlabel(x, parse_math=False)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(
        ticker.LogLocator(subs=(1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else "all")
    )
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: text(value)))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def tab(rows: Sequence[Row]) -> Content:
    return Content("tz.plot(report.timings) draws it.", with_pictures=lambda: Content(svg=svg(rows)))
