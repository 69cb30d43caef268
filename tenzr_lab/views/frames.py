"""A timing table as a plain DataFrame that still displays with units."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tenzr_lab.timing import table
from tenzr_lab.views import html, timings

if TYPE_CHECKING:
    import pandas as pd


def displayable(rows: Sequence[table.Row]) -> pd.DataFrame:
    """Only this one object displays so. What is derived from it, or it with other columns, displays as pandas would."""
    frame = table.to_frame(rows)
    reference, columns = weakref.ref(frame), list(frame.columns)

    plain = inspect.getattr_static(frame, "_repr_html_")

    def as_html() -> str | None:
        current = reference()
        if current is None or current.empty or list(current.columns) != columns:
            return None if current is None else plain(current)
        shown = table.from_frame(current)
        parts = {"timings": timings.table(shown), "costs": timings.costs(shown), "footnotes": timings.footnotes(shown)}
        return html.template("table.html").render(parts)

    object.__setattr__(frame, "_repr_html_", as_html)
    return frame
