"""A timing table as it is shown: with units, and with how each figure was measured."""

import math
from collections.abc import Sequence

from tenzr_lab import units
from tenzr_lab.timing.table import Row
from tenzr_lab.views.page import Table

_MAX_ROWS = 12
_HEADER = ("signature", "eager", "jit", "speed-up", "compile", "break-even", "max diff")


def table(rows: Sequence[Row]) -> Table | None:
    return Table(_HEADER, [_cells(row) for row in rows[-_MAX_ROWS:]]) if rows else None


def footnotes(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    shown = rows[-_MAX_ROWS:]
    lines = ["Median per call ± half the interquartile range, warm and waiting for the device; ? is unknown."]
    if len(rows) > len(shown):
        lines.append(f"report.timings also has the {units.count(len(rows) - len(shown), 'earlier row')}.")
    for remark in list(dict.fromkeys(row.remark for row in shown if row.remark)):
        numbers = [str(number) for number, row in enumerate(shown, 1) if row.remark == remark]
        lines.append(remark if len(numbers) == len(shown) else f"Row {', '.join(numbers)}: {remark}")
    return lines


def difference(value: float) -> str:
    return units.UNKNOWN if math.isnan(value) else "0" if value == 0 else f"{value:.1e}"


def _cells(row: Row) -> list[str]:
    return [
        units.clip(row.signature, 70) or "(no inputs)",
        _time(row.eager_s, row.eager_iqr_s, row.eager_runs),
        _time(row.jit_s, row.jit_iqr_s, row.jit_runs),
        _speedup(row),
        units.seconds(row.compile_s),
        _break_even(row),
        difference(row.max_abs_diff),
    ]


def _time(median: float, iqr: float, runs: int) -> str:
    if math.isnan(median):
        return units.UNKNOWN
    spread = f"({units.count(runs, 'run')})" if math.isnan(iqr) else f"±{max(0.01, iqr / 2 / median):.0%}"
    return f"{units.seconds(median)} {spread}"


def _speedup(row: Row) -> str:
    if math.isnan(row.speedup):
        return units.UNKNOWN
    figure = "within noise" if row.is_within_noise else f"{units.significant(row.speedup, 2)}×"
    return figure + (" vs replay" if row.eager_method == "replay" else "")


def _break_even(row: Row) -> str:
    if math.isnan(row.break_even) or row.is_within_noise:
        return units.UNKNOWN
    return "never" if math.isinf(row.break_even) else units.count(int(float(f"{row.break_even:.1e}")), "call")
