"""Watching the compiles of plain `jax.jit`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Self

from tenzr_lab.api import tables
from tenzr_lab.compat import features
from tenzr_lab.notes import NOT_WATCHED, Note
from tenzr_lab.pipeline import session
from tenzr_lab.recompiles import findings
from tenzr_lab.recompiles.findings import Tally
from tenzr_lab.views import compiles, render
from tenzr_lab.views.page import NoteLine, Page, View

if TYPE_CHECKING:
    import pandas as pd


class Watch:
    """Counts JAX's compiles until it is stopped. `tz.watch` returns one."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._subscription: contextlib.ExitStack | None = None

    def __enter__(self) -> Self:
        if self._subscription is None:
            self._subscription = contextlib.ExitStack()
            self._subscription.enter_context(session.current().compiles.subscribed(self._tally.add))
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Stop watching. What was seen stays."""
        subscription, self._subscription = self._subscription, None
        if subscription is not None:
            subscription.close()

    def table(self) -> pd.DataFrame:
        """A row per function, with its compiles, the seconds lost to recompiles, and what changed."""
        return tables.of_compiles(self._tally.totals())

    @property
    def notes(self) -> list[Note]:
        """A `recompile` note, with a fix, for each function that was compiled again."""
        if (off := features.explain(features.Feature.RECOMPILES)) is not None:
            return [NOT_WATCHED.at(None, why=off)]
        return findings.recompile_notes(self._tally.totals(), None)

    def _page(self) -> Page:
        totals, notes = self._tally.totals(), [*map(NoteLine.of, self.notes)]
        if not features.works(features.Feature.RECOMPILES):
            return Page("", ["JAX's compiles are unknown"], notes=notes)
        view = View("compiles", "JAX's compiles", compiles.content(totals), is_open=True)
        return Page("", [compiles.summary(totals) or "JAX compiled none of your functions"], notes=notes, views=[view])

    def _repr_html_(self) -> str:
        return render.as_html(self._page())

    def __repr__(self) -> str:
        return render.as_text(self._page())


def watch() -> Watch:
    """Watch JAX's own compiles, on every thread, until the `with` block ends or `stop()` is called.

    Warm calls cost nothing more, and cannot be seen.
    """
    return Watch().__enter__()
