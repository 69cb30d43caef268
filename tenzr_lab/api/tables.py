"""The DataFrames of a report. `TABLES` is the one list of them, for a live report and for its file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tenzr_lab.errors import TenzrError
from tenzr_lab.findings import Findings
from tenzr_lab.pipeline import analyses
from tenzr_lab.recompiles.findings import Total
from tenzr_lab.timing import table
from tenzr_lab.views import account, compiles

if TYPE_CHECKING:
    import pandas as pd


class TableRecipe(NamedTuple):
    make: Callable[[Findings], pd.DataFrame | None]
    """If the analysis has not run, it returns None or raises a `TenzrError`, as the member of `Report` does."""
    flag: str = ""
    """The word after `--show` that the error of a saved report without this table suggests."""
    is_optional: bool = False
    """Whether a saved report without this table gives None, and no error."""
    waits: bool = True
    """Whether the table needs the result of a compile that may still be running."""


def _frame(rows: Sequence[Sequence[Any]], *columns: str) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=list(columns))


def _account(found: Findings) -> pd.DataFrame:
    entries = [] if found.account is None else sorted(found.account.entries, key=lambda entry: -entry.seconds)
    rows = [(account.phase_of(e), account.function_of(e), e.line, e.seconds, e.count) for e in entries]
    frame = _frame(rows, "phase", "function", "line", "seconds", "count")
    return frame.astype({"line": "Int64", "seconds": float, "count": "Int64"})


def of_compiles(totals: Sequence[Total]) -> pd.DataFrame:
    rows = [
        (t.function or compiles.FOLDED, t.compiles, t.recompiles, t.seconds, t.lost_seconds, " | ".join(t.reasons))
        for t in totals
    ]
    return _frame(rows, "function", "compiles", "recompiles", "seconds", "lost_s", "reason")


def _collectives(found: Findings) -> pd.DataFrame:
    sharding = None if found.main is None else analyses.result("sharding", found.main)
    rows = [
        (c.kind, c.type, c.bytes, c.inserted, c.source and c.source.line, c.source and c.source.text)
        for c in (() if sharding is None else sharding.collectives)
    ]
    return _frame(rows, "kind", "type", "bytes", "inserted", "line", "source")


def _targets(found: Findings) -> pd.DataFrame:
    names = ("target", "device", "kernels", "collectives", "peak_bytes", "memory_bytes", "fits", "bound_s")
    rows = [(*(getattr(row, name) for name in names), len(row.libraries)) for row in found.target_rows]
    return _frame(rows, *names, "library_calls")


def _of_memory(name: str, found: Findings) -> pd.DataFrame | None:
    return None if (memory := found.result("memory")) is None else getattr(memory, name)


def _of_analysis(name: str, found: Findings) -> pd.DataFrame | None:
    return None if (result := found.result(name)) is None else result.to_frame()


def _hotspots(by: str, found: Findings) -> pd.DataFrame:
    if (profile := found.led_by_longest_part().result("profile")) is not None:
        return profile.hotspots(by)
    if "profile" in found.show:
        raise TenzrError("the executable was not profiled; the report's notes say why")
    raise TenzrError('hotspots are measured while the cell runs; add --show profile, or show="profile"')


def _numerics(found: Findings) -> pd.DataFrame:
    from tenzr_lab.analysis.numerics import losses

    return losses.to_frame(found.result("numerics"), was_asked="numerics" in found.show)


OF_MEMORY = ("at_peak", "eager_at_peak", "timeline")
TABLES = {
    "timings": TableRecipe(lambda found: table.to_frame(found.rows)),
    "account": TableRecipe(_account, waits=False),
    "compiles": TableRecipe(lambda found: of_compiles(found.compiles or ()), waits=False),
    "collectives": TableRecipe(_collectives),
    "targets": TableRecipe(_targets),
    **{name: TableRecipe(functools.partial(_of_memory, name), "memory") for name in OF_MEMORY},
    "profile": TableRecipe(functools.partial(_of_analysis, "profile"), is_optional=True),
    "op_by_op": TableRecipe(functools.partial(_of_analysis, "eager"), is_optional=True),
    **{
        f"hotspots_by_{by}": TableRecipe(functools.partial(_hotspots, by), "profile")
        for by in ("line", "function", "scope")
    },
    "numerics": TableRecipe(_numerics, "numerics"),
}
"""By the name that each has in a file."""
