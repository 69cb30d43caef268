"""Timing tables: a row per shape signature and compiler, in order of their last run."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from tenzr_lab.timing.measure import Measurement

if TYPE_CHECKING:
    import pandas as pd

Method = Literal["python", "replay"]
_MAX_TABLES = 256
_MAX_ROWS = 100
_UNMEASURED = Measurement(math.nan, math.nan, 0, 0.0)


@dataclasses.dataclass(frozen=True)
class Row:
    """Seconds are per call. NaN means unknown."""

    signature: str
    eager_s: float
    jit_s: float
    speedup: float
    compile_s: float
    break_even: float
    max_abs_diff: float
    eager_method: Method
    compiler: str
    eager_iqr_s: float
    jit_iqr_s: float
    eager_runs: int
    jit_runs: int
    eager_compiles: float
    remark: str
    key: str

    @property
    def is_within_noise(self) -> bool:
        return abs(self.eager_s - self.jit_s) <= self.eager_iqr_s + self.jit_iqr_s


def make_row(
    *,
    signature: str,
    compiler: str,
    key: str,
    compile_s: float,
    max_abs_diff: float,
    eager: Measurement | None,
    jit: Measurement | None,
    method: Method,
    is_comparable: bool,
    remark: str,
) -> Row:
    """A row from two measurements. Without `is_comparable` they timed different work, and get no ratio."""
    eager, jit = eager or _UNMEASURED, jit or _UNMEASURED
    gain = eager.median - jit.median if is_comparable else math.nan
    # A replay is slower than eager code for some programs and faster for others, so it predicts nothing.
    if math.isnan(gain) or method == "replay":
        break_even = math.nan
    else:
        break_even = float(math.ceil(compile_s / gain)) if gain > 0 else math.inf
    speedup = eager.median / jit.median if is_comparable else math.nan
    return Row(
        *(
            signature,
            eager.median,
            jit.median,
            speedup,
            compile_s,
            break_even,
            max_abs_diff,
            method,
            compiler,
        ),
        *(eager.iqr, jit.iqr, eager.runs, jit.runs, eager.compiles, remark, key),
    )


class Tables:
    """Tables by label. The least recently used tables and rows are dropped past a bound."""

    def __init__(self) -> None:
        self._tables: OrderedDict[str, list[Row]] = OrderedDict()

    def rows(self, label: str) -> tuple[Row, ...]:
        return tuple(self._tables.get(label, ()))

    def take(self, label: str, signature: str, compiler: str) -> Row | None:
        """Remove and return a row."""
        rows = self._tables.get(label, [])
        found = next((row for row in rows if (row.signature, row.compiler) == (signature, compiler)), None)
        rows[:] = [row for row in rows if row is not found]
        return found

    def put(self, label: str, row: Row) -> None:
        self.take(label, row.signature, row.compiler)
        self._tables[label] = [*self._tables.pop(label, ()), row][-_MAX_ROWS:]
        while len(self._tables) > _MAX_TABLES:
            self._tables.popitem(last=False)


def to_frame(rows: Sequence[Row]) -> pd.DataFrame:
    import pandas as pd

    fields = dataclasses.fields(Row)
    frame = pd.DataFrame([dataclasses.astuple(row) for row in rows], columns=[field.name for field in fields])
    return frame.astype({field.name: field.type for field in fields if field.type in ("float", "int")})
