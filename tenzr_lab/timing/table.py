"""Timing tables: a row per shape signature, compiler and sweep point, in order of their last run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import cachetools

from tenzr_lab.errors import first_line
from tenzr_lab.timing.interval import Interval, of_time

if TYPE_CHECKING:
    import pandas as pd

Point = tuple[tuple[str, Any], ...]
"""Each axis of a sweep, with its value."""
Code = tuple[tuple[str, int], ...]
"""A digest of each thing that a program was made from, by name."""

# These bound the memory of a long session.
_MAX_TABLES = 256
_MAX_ROWS = 1100  # The largest sweep, and some more.
_MAX_TOTAL_ROWS = 20_000


@dataclasses.dataclass(frozen=True)
class Row:
    """One row of a table. The fields are the columns that `docs/reference.md` explains. NaN and None mean unknown."""

    signature: str = ""
    eager_s: float = math.nan
    jit_s: float = math.nan
    speedup: float = math.nan
    compile_s: float = math.nan
    break_even: float = math.nan
    max_abs_diff: float = math.nan
    eager_method: str = ""
    compiler: str = ""
    eager_iqr_s: float = math.nan
    jit_iqr_s: float = math.nan
    eager_runs: int = 0
    jit_runs: int = 0
    trace_s: float = math.nan
    lower_s: float = math.nan
    backend_s: float = math.nan
    flops: float = math.nan
    gflops: float = math.nan
    traffic_bytes: float = math.nan
    peak_bytes: float = math.nan
    agrees: bool | None = None
    eager_compiles: float = 0.0
    dispatch_bound: bool = False
    remark: str = ""
    options: str = ""
    key: str = ""
    jitted: str = ""
    op_by_op_s: float = math.nan
    op_by_op_iqr_s: float = math.nan
    op_by_op_runs: int = 0
    donates: bool = False
    outdated: bool = False
    # Only the table of a sweep has these.
    variant: str = ""
    variants_agree: bool | None = None
    fastest: bool = False
    error: str | None = None
    float64_error: float = math.nan
    reused: bool = False
    """Whether the times are from an earlier run: a hit kept them, or the last run left this row of a sweep alone."""
    # These are not columns.
    point: Point = ()
    caveat: str = ""
    """A short warning, if the times would mislead without one."""
    code: Code = dataclasses.field(default=(), repr=False)

    @property
    def target(self) -> str:
        return f"{self.compiler} {self.options}".strip()

    @property
    def eager(self) -> Interval:
        return of_time(self.eager_s, self.eager_iqr_s, self.eager_runs)

    @property
    def jit(self) -> Interval:
        return of_time(self.jit_s, self.jit_iqr_s, self.jit_runs)

    @property
    def is_one_compiled_call(self) -> bool:
        """Whether the code is one call of the executable that it is compared with."""
        return self.jitted == "wholly" and self.target in ("", "xla")

    @property
    def ratio(self) -> Interval:
        """The speed-up with its likely range. The table, the plot and the break-even all use it."""
        return Interval(self.speedup, (self.eager / self.jit).factor)


_FIELDS = tuple(field.name for field in dataclasses.fields(Row) if field.name not in ("point", "caveat", "code"))
_BOUNDS = ("speedup_low", "speedup_high")
COLUMNS = (*_FIELDS[: _FIELDS.index("variant")], *_BOUNDS, *_FIELDS[_FIELDS.index("variant") :])
_PLAIN_COLUMNS = COLUMNS[: COLUMNS.index("variant")]


def failed_row(error: BaseException, point: Point = ()) -> Row:
    """The row of a sweep point at which the user's code raised."""
    return Row(error=f"{type(error).__name__}: {first_line(error)}", point=point)


def is_apart(a: float, a_iqr: float, b: float, b_iqr: float) -> bool:
    """Whether two times clearly differ."""
    return (of_time(a, a_iqr) / of_time(b, b_iqr)).is_clear


def with_winner(rows: Sequence[Row]) -> list[Row]:
    """Mark the fastest of one point's variants, if they all agree and it beats the others by more than the noise."""
    timed = sorted((row for row in rows if not math.isnan(row.jit_s)), key=lambda row: row.jit_s)
    if len(timed) < 2 or any(row.variants_agree is False for row in rows):
        return list(rows)
    best = timed[0]
    wins = all((row.jit / best.jit).is_clear for row in timed[1:])
    return [dataclasses.replace(row, fastest=wins and row is best) for row in rows]


def _weight(rows: Sequence[Row]) -> int:
    """A table's size in the cache. A small table counts for more than its rows, which bounds the number of tables."""
    return max(len(rows), _MAX_TOTAL_ROWS // _MAX_TABLES)


class Tables:
    """Tables by label. The least recently used tables and rows are dropped past a bound."""

    def __init__(self) -> None:
        self._tables: cachetools.LRUCache[str, tuple[Row, ...]] = cachetools.LRUCache(_MAX_TOTAL_ROWS, _weight)

    def rows(self, label: str) -> tuple[Row, ...]:
        return tuple(self._tables.get(label, ()))

    def take(self, label: str, signature: str, compiler: tuple[str, str], point: Point) -> Row | None:
        """Remove and return a row. A sweep point has one row, whatever its signature was, and even if it failed."""
        rows = self.rows(label)
        same = (row for row in rows if repr(row.point) == repr(point) and (row.compiler, row.options) == compiler)
        found = next((row for row in same if point or row.signature == signature), None)
        if found is not None:
            self._tables[label] = tuple(row for row in rows if row is not found)
        return found

    def put(self, label: str, row: Row) -> None:
        self.take(label, row.signature, (row.compiler, row.options), row.point)
        self._tables[label] = (*self.rows(label), row)[-_MAX_ROWS:]

    def change(self, label: str, change: Callable[[Row], Row]) -> None:
        if rows := self.rows(label):
            self._tables[label] = tuple(map(change, rows))

    def mark_as_earlier(self, label: str) -> None:
        """Mark each row of a table as timed earlier, until it is measured again."""
        self.change(label, lambda row: dataclasses.replace(row, reused=not math.isnan(row.jit_s)))


def axes_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name, _ in row.point))


def to_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """The rows as a DataFrame. A sweep's axes are its last columns."""
    import pandas as pd

    columns = COLUMNS if any(row.variant for row in rows) else _PLAIN_COLUMNS
    if all(math.isnan(row.float64_error) for row in rows):
        columns = tuple(name for name in columns if name != "float64_error")
    records = [
        vars(row) | dict(zip(_BOUNDS, (row.ratio.low, row.ratio.high), strict=True)) | dict(row.point) for row in rows
    ]
    frame = pd.DataFrame(records, columns=[*columns, *axes_of(rows)])
    numeric = {field.name: field.type for field in dataclasses.fields(Row) if field.type in ("float", "int")}
    numeric |= dict.fromkeys(_BOUNDS, "float")
    frame = frame.astype({name: kind for name, kind in numeric.items() if name in columns})
    frame.attrs["axes"] = axes_of(rows)
    return frame


def from_frame(frame: pd.DataFrame) -> list[Row]:
    """The inverse of `to_frame`, for a table that may have been filtered or sorted since."""
    import pandas as pd

    axes = frame.attrs.get("axes") or [name for name in frame.columns if name not in COLUMNS]
    rows = []
    for record in frame.to_dict("records"):
        known = {str(name): value for name, value in record.items() if pd.isna(value) is not True}
        point = tuple((name, known[name]) for name in axes if name in known)
        rows.append(Row(**{name: known[name] for name in _FIELDS if name in known}, point=point))
    return rows
