"""What a `Report` reads. A live report gets it from a run (`live.py`), and a loaded one from its file (`load.py`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from tenzr_lab.advice.patch import Patch
    from tenzr_lab.analysis.costs.counts import Counts
    from tenzr_lab.analysis.summaries.totals import Figures
    from tenzr_lab.api.saved import File
    from tenzr_lab.cache.store import Lookup
    from tenzr_lab.compilers.executable import Executable
    from tenzr_lab.notes import Note
    from tenzr_lab.views.page import Page


class Facts(NamedTuple):
    """The members of a `Report` that take no work to get."""

    notes: Sequence[Note]
    repeats: int
    program: Any = None
    lookup: Lookup | None = None
    agrees: bool | None = None
    name: str = ""
    """The label that `--name` gave the run."""
    executable: Executable | None = None


class Contents(Protocol):
    """With `waits`, a method waits for a compile that is still running. `Report` says what each result means."""

    def facts(self, *, waits: bool) -> Facts: ...

    def parts(self) -> Sequence[Contents]:
        """The contents of each part, if there are several."""

    def table(self, name: str) -> Any:
        """The DataFrame with this name in `tables.TABLES`."""

    def counts(self) -> Counts | None: ...

    def memory(self) -> Any: ...

    def listing(self, stage: str) -> str | None: ...

    def patch(self) -> Patch | None: ...

    def figures(self) -> Figures:
        """The figures that diffs and budgets compare."""

    def page(self, *, waits: bool) -> Page: ...

    def file(self, *, is_brief: bool = False) -> File:
        """The file to save, before the user's data is taken out. A brief one need have only what a summary reads."""
