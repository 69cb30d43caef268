"""The timing table: in brief for the first screen, and with its spreads and its method for the Time tab."""

from __future__ import annotations

import functools
import inspect
import math
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tenzr_lab import units
from tenzr_lab.analysis.summaries.conclusions import break_even, speed_against_best
from tenzr_lab.timing.interval import Interval
from tenzr_lab.timing.table import Point, Row, axes_of, from_frame
from tenzr_lab.views import render
from tenzr_lab.views.page import Content, Table, without_line_names

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 12
_MAX_SWEPT_ROWS = 40
UNCLEAR = "no clear difference"
_ONE_CALL = "time per call"
_NONE = "–"
_WIDE_SPREAD = 0.25  # A time is only "about" so much if half its interquartile range is over this share of it.
Column = tuple[str, Callable[[Row], str]]


def sides(rows: Sequence[Row]) -> tuple[str, str]:
    """The titles of `eager_s` and `jit_s`. Code that calls jitted functions is not eager."""
    return ("as written", "compiled whole") if any(row.jitted for row in rows) else ("eager", "jit")


def _latest(rows: Sequence[Row], most: int) -> Sequence[Row]:
    return _shown(rows) if axes_of(rows) or any(row.variant for row in rows) else rows[-most:]


def brief(rows: Sequence[Row], most: int, scope: str) -> Table | None:
    """The first screen's table: a whole sweep, or else the last `most` rows. `scope` says which code was timed."""
    shown = _latest(rows, most)
    eager, jit = sides(shown)
    compared = [row for row in shown if not row.is_one_compiled_call and not row.error]
    is_replay = all(row.eager_method == "replay" for row in compared if not math.isnan(row.eager_s))

    def eager_time(row: Row) -> str:
        mark = "" if is_replay else _replay_mark(row)
        return _NONE if row.is_one_compiled_call else _rough_time(row.eager_s, row.eager_iqr_s) + mark

    columns: list[Column] = [
        ("replayed" if is_replay else eager, eager_time),
        (jit if compared else _ONE_CALL, lambda row: _rough_time(row.jit_s, row.jit_iqr_s)),
        ("speed-up", _speedup),
        *_costs_and_checks(rows, has_difference=any(row.agrees is False for row in shown)),
    ]
    some = f"last {len(shown)} of {len(rows):,} rows" if len(shown) < len(rows) else ""
    about = ", ".join(filter(None, [scope, some]))
    return _table(shown, columns, f"inputs ({about})" if about else "inputs") if rows else None


def table(rows: Sequence[Row]) -> Table:
    """The Time tab's table, which has every figure with its spread."""
    shown = _shown(rows)
    eager, jit = sides(shown)
    jit = _ONE_CALL if all(row.is_one_compiled_call for row in shown) else jit
    columns: list[Column] = [
        ("op by op", lambda row: _time(row.op_by_op_s, row.op_by_op_iqr_s, row.op_by_op_runs)),
        (eager, lambda row: _time(row.eager_s, row.eager_iqr_s, row.eager_runs) + _replay_mark(row)),
        (jit, lambda row: _time(row.jit_s, row.jit_iqr_s, row.jit_runs) + (" †" if row.dispatch_bound else "")),
        ("speed-up", _speedup),
        *_costs_and_checks(rows, has_difference=True),
    ]
    return _table(shown, columns)


def _replay_mark(row: Row) -> str:
    return " replayed" if row.eager_method == "replay" and not math.isnan(row.eager_s) else ""


def _costs_and_checks(rows: Sequence[Row], *, has_difference: bool) -> list[Column]:
    def max_diff(row: Row) -> str:
        return difference(row.max_abs_diff) + (" (DISAGREES)" if row.agrees is False else "")

    return [
        ("compile", lambda row: units.seconds(row.compile_s)),
        ("pays off after", _break_even),
        ("max diff", max_diff if has_difference else lambda row: _NONE),
        ("error vs float64", lambda row: difference(row.float64_error)),
        ("variants", lambda row: _standing(row, rows)),
    ]


def content(rows: Sequence[Row]) -> Content:
    """The Time tab's section: the whole table if anything was timed, then the costs, which need no timing."""
    counted = costs(rows)
    if not any(row.key or row.error for row in rows):
        return counted
    return Content(" ".join([*footnotes(rows), counted.caption]), tables=(table(rows), *counted.tables))


def costs(rows: Sequence[Row]) -> Content:
    columns: list[Column] = [
        ("trace", lambda row: units.seconds(row.trace_s)),
        ("lower", lambda row: units.seconds(row.lower_s)),
        ("backend compile", lambda row: units.seconds(row.backend_s)),
        ("FLOPs", lambda row: units.quantity(row.flops)),
        ("GFLOP/s", lambda row: _figure(row.gflops, _digits(row.jit_s, row.jit_iqr_s))),
        ("traffic", lambda row: units.size(row.traffic_bytes)),
        ("peak memory", lambda row: units.size(row.peak_bytes)),
    ]
    caption = (
        "The three stages add up to the compile time, and were timed once. FLOPs and traffic are counted from the "
        "compiled kernels; peak memory is what the compiler reserves."
    )
    return Content(caption, tables=(_table(_shown(rows), columns),))


def _shown(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[-(_MAX_SWEPT_ROWS if axes_of(rows) else _MAX_ROWS) :]


def _table(shown: Sequence[Row], figures: Sequence[Column], inputs: str = "inputs") -> Table:
    """The columns that tell the rows apart, and then each column of figures that is not empty."""
    labels: list[Column] = [(axis, functools.partial(_axis_cell, axis)) for axis in axes_of(shown)]
    if len({row.variant for row in shown if row.variant}) > 1:
        labels.append(("variant", lambda row: units.clip(row.variant, 30)))
    if len({row.target for row in shown}) > 1 or shown[0].target not in ("", "xla"):
        labels.append(("compiler", lambda row: units.clip(row.target, 60)))
    width, signatures = 40 if labels else 56, tuple(row.signature for row in shown if row.signature)

    def inputs_of(row: Row) -> str:
        if row.error:
            return "not run" if row.error.startswith("not run") else "failed"
        return (_signature(row.signature, signatures, width) or "(no inputs)") + _mark(row)

    labels.append((inputs, inputs_of))
    columns = [[title, *map(cell, shown)] for title, cell in (*labels, *figures)]
    filled = [cells for cells in columns[len(labels) :] if not {units.UNKNOWN, _NONE}.issuperset(cells[1:])]
    header, *body = zip(*columns[: len(labels)], *filled, strict=True)
    return Table(header, body, len(labels))


def _mark(row: Row) -> str:
    return " (outdated)" if row.outdated else " (timed earlier)" if row.reused else ""


@functools.lru_cache(maxsize=64)  # A signature can have thousands of inputs, and every report shows it in two tables.
def _signature(signature: str, every: tuple[str, ...], width: int) -> str:
    """A signature within `width`. If it must be cut, it starts with the inputs that tell it from the others."""
    signature, *others = (without_line_names(each, "from ") for each in (signature, *every))
    if len(signature) <= width:
        return signature
    inputs = signature.split(", ")
    common = set(inputs).intersection(*(other.split(", ") for other in others))
    telling, trees = [item for item in inputs if item not in common], defaultdict(list)
    for item in (item for item in inputs if item in common):
        trees[re.split(r"[\[.:]", item)[0]].append(item)
    # The leaves of a pytree go by its name.
    rest = [found[0] if len(found) == 1 else f"{name}: {len(found)} arrays" for name, found in trees.items()]
    return units.clip(", ".join([*telling, *rest]), width)


def _axis_cell(axis: str, row: Row) -> str:
    if axis in (point := dict(row.point)):
        return value_text(point[axis])
    return "not swept" if point else "own run"


def value_text(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return units.clip(str(int(value) if is_whole else getattr(value, "__name__", value)), 24)


def point_text(point: Point) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in point)


def footnotes(rows: Sequence[Row]) -> list[str]:
    shown = _shown(rows)
    lines = ["Each time is the median of one call ± half the interquartile range, warm and waiting for the device."]
    if any(row.dispatch_bound for row in shown):
        lines[0] += " † is mostly the cost of making a call."
    if len(rows) > len(shown):
        lines.append(f"The DataFrame also has the {units.count(len(rows) - len(shown), 'earlier row')}.")
    return [*lines, *_by_row(shown, lambda row: row.error or row.remark)]


def caveats(rows: Sequence[Row], most: int) -> list[str]:
    """The footnotes of the brief table: why points of a sweep failed, and why two times cannot be compared."""
    return _by_row(_latest(rows, most), lambda row: row.error or row.caveat)


def _by_row(shown: Sequence[Row], remark_of: Callable[[Row], str]) -> list[str]:
    """Each distinct remark once, after the names of the rows that it is about."""
    lines = []
    for remark in dict.fromkeys(filter(None, map(remark_of, shown))):
        about = [_row_name(row, number) for number, row in enumerate(shown, 1) if remark_of(row) == remark]
        lines.append(remark if len(about) == len(shown) else f"{units.listing(about, 4, '; ')}: {remark}")
    return lines


def _row_name(row: Row, number: int) -> str:
    variant = f" ({units.clip(row.variant, 30)})" if row.variant not in ("", "cell") else ""
    variant += f" ({row.compiler})" if row.compiler not in ("", "xla") else ""
    return point_text(row.point) + variant if row.point else f"Row {number}"


def difference(value: float) -> str:
    return units.UNKNOWN if math.isnan(value) else "0" if value == 0 else f"{value:.1e}"


def _digits(value: float, iqr: float) -> int:
    """How many digits of a time are worth showing: those down to the place of the spread's first digit."""
    if math.isnan(value) or math.isnan(iqr):
        return 1 if math.isnan(value) else 2
    spread = max(iqr / 2, value / 100)
    return max(1, min(3, math.floor(math.log10(value)) - math.floor(math.log10(spread)) + 1))


def _figure(value: float, digits: int) -> str:
    return units.UNKNOWN if math.isnan(value) else units.significant(value, digits)


def _time(median: float, iqr: float, runs: int) -> str:
    if math.isnan(median):
        return units.UNKNOWN
    spread = f"({units.count(runs, 'run')})" if math.isnan(iqr) else f"±{max(0.01, iqr / 2 / median):.0%}"
    return f"{units.seconds(median, _digits(median, iqr))} {spread}"


def _rough_time(median: float, iqr: float) -> str:
    if math.isnan(median):
        return units.UNKNOWN
    time = units.seconds(median, min(2, _digits(median, iqr)))
    return time if iqr / 2 <= median * _WIDE_SPREAD else f"about {time}"


def ratio_text(ratio: Interval) -> str:
    """`18×`, `at least 5×` or `no clear difference`."""
    if not ratio.is_clear:
        return UNCLEAR
    if ratio.value < 1:
        inverse = ratio_text(Interval(1 / ratio.value, ratio.factor))
        return inverse if inverse == UNCLEAR else f"{inverse} slower"
    if ratio.is_firm:
        return f"{units.significant(ratio.value, 2 if ratio.value >= 1.1 else 3)}×"
    if ratio.low < 1.01:  # This would read "at least 1.00×".
        return UNCLEAR
    digits = 1 if ratio.low >= 2 else 2 if ratio.low >= 1.1 else 3
    return f"at least {units.significant(_rounded(ratio.low, digits, math.floor), digits)}×"


def _rounded(value: float, digits: int, direction: Callable[[float], int]) -> float:
    """A bound, rounded with `math.floor` or `math.ceil` so that it stays true."""
    unit = 10.0 ** (math.floor(math.log10(value)) - digits + 1)
    return direction(value / unit) * unit


def _speedup(row: Row) -> str:
    if row.eager_compiles:
        return "none: it recompiles"
    if row.is_one_compiled_call:
        return _NONE
    if math.isnan(row.speedup):
        return units.UNKNOWN
    return ratio_text(row.ratio)


def _break_even(row: Row) -> str:
    if row.is_one_compiled_call:
        return _NONE
    if (found := break_even(row)) is None:
        return units.UNKNOWN
    if math.isinf(found.calls):
        return "never"
    if found.is_upper_bound:
        return f"at most {units.count(round(_rounded(found.calls, 2, math.ceil)), 'call')}"
    return units.count(int(float(f"{found.calls:.1e}")), "call")


def _standing(row: Row, rows: Sequence[Row]) -> str:
    """How a variant compares with the others at its point of a sweep."""
    if row.variants_agree is None:
        return units.UNKNOWN
    variants = [other for other in rows if point_text(other.point) == point_text(row.point)]
    if (speed := speed_against_best(row, variants)) is None:
        return "reference" if row.variants_agree else "DISAGREES"
    return "fastest" if row.fastest else ratio_text(speed)


def displayed_as_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Make a DataFrame display as the timing table. With other columns, or once copied, it displays as any other."""
    reference, columns = weakref.ref(frame), list(frame.columns)
    plain = inspect.getattr_static(frame, "_repr_html_")

    def as_html() -> str | None:
        if (current := reference()) is None:
            return None
        if current.empty or list(current.columns) != columns:
            return plain(current)
        shown = from_frame(current)
        parts = {"timings": table(shown), "costs": costs(shown), "footnotes": footnotes(shown)}
        return render.template("table.html").render(parts)

    object.__setattr__(frame, "_repr_html_", as_html)
    return frame
