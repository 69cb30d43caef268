"""JAX's own compiles, as a table."""

import dataclasses
import textwrap
from collections.abc import Sequence

from tenzr_lab import units
from tenzr_lab.notes import Note
from tenzr_lab.recompiles.findings import Total
from tenzr_lab.views import render
from tenzr_lab.views.page import Content, Table

FOLDED = "(jnp and libraries)"
"""The name of the one row for all the functions that are not the user's."""
_CAPTION = (
    "These are JAX's compiles, not the workbench's. Times cover tracing, lowering and compiling. JAX reports nothing "
    "for a hit in its memory, and nothing is known from before %load_ext tenzr_lab or tz.watch."
)
_MAX_ROWS, _MAX_REASONS = 30, 3


def content(totals: Sequence[Total]) -> Content:
    rows = []
    for total in totals[:_MAX_ROWS]:
        lost = units.seconds(total.lost_seconds) if total.recompiles else ""
        figures = (f"{total.compiles:,}", units.seconds(total.seconds), lost)
        for reason in total.reasons[-_MAX_REASONS:] or ["mostly one op each"]:
            rows.append((units.clip(total.function or FOLDED, 40), units.clip(reason, 200), *figures))
            figures = ("", "", "")
    return Content(_CAPTION, tables=[Table(("function", "why", "compiles", "time", "lost"), rows, 2)] if rows else [])


def in_detail(totals: Sequence[Total], most_compiles: int) -> Content:
    """Each function's totals, and under them its latest compiles with their signatures."""
    rows = []
    for total in totals[:_MAX_ROWS]:
        name, figures = units.clip(total.function or FOLDED, 60), (f"{total.compiles:,}", units.seconds(total.seconds))
        latest = total.latest[-most_compiles:] if total.function is not None else ()
        if len(total.latest) > 1 or not latest:
            lost = f"{units.seconds(total.lost_seconds)} lost to recompiles" if total.recompiles else ""
            rows.append((name, "", lost if latest else "mostly one op each", *figures))
            name, figures = "", ("", "")
        for found in latest:
            said = (units.clip(found.signature, 120), units.clip(found.reason, 200))
            rows.append((name, *said, figures[0], units.seconds(found.seconds)))
    more = f" {units.count(len(totals) - _MAX_ROWS, 'more function')} left out." if len(totals) > _MAX_ROWS else ""
    return Content(_CAPTION + more, tables=[Table(("function", "signature", "why", "compiles", "time"), rows, 3)])


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Notes that are shown outside a report, as by `%tenzr why`, with a table of the compiles that they are about."""

    notes: Sequence[Note]
    compiles: Content | None = None

    def _repr_html_(self) -> str:
        return render.template("explanation.html").render(notes=self.notes, compiles=self.compiles)

    def __repr__(self) -> str:
        if self.compiles is None:
            return "\n".join(f"tenzr · {note}" for note in self.notes)
        notes = [_wrapped(f"! {note}") for note in self.notes]
        table = "\n".join(line for table in self.compiles.tables for line in render.table_lines(table))
        return "\n\n".join([*notes, table, _wrapped(self.compiles.caption)])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def summary(totals: Sequence[Total]) -> str:
    """A phrase on the compiles of the user's own functions; empty if none was compiled."""
    own = [total for total in totals if total.function is not None and total.compiles]
    names = [units.clip(str(t.function), 30) + (f" ×{t.compiles:,}" if t.compiles > 1 else "") for t in own]
    took = units.seconds(sum(total.seconds for total in own))
    return f"JAX compiled {units.listing(names)} in {took}" if own else ""
