"""Advice as it is reported: the notes, the ideas, and the list of what else was tried."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tenzr_lab.advice.patch import Change, Measure, Patch
from tenzr_lab.notes import Note, Wording

CANNOT_TUNE = Wording("limit", "nothing was tuned, since {why}")
STOPPED = Wording("limit", "tuning {why}, and the report has what was found until then")


@dataclasses.dataclass(frozen=True)
class Advice(Note):
    """A change that was run, checked on the cell's own values, and measured."""

    @property
    def rule(self) -> str:
        """The name of the rule that found it."""
        return self.fields["rule"]

    @property
    def change(self) -> str:
        """The text to write, in the user's names. It takes the place of the lines in `fields["replaces"]`."""
        return self.fields["change"]

    @property
    def measure(self) -> Measure:
        """The measure that gains: the time of the `cell` or of its one compiled `run`, `compile` time, or `memory`."""
        return self.fields["measure"]

    @property
    def gain(self) -> float:
        """Before ÷ after, as measured."""
        return self.fields["gain"]


@dataclasses.dataclass(frozen=True)
class Tried:
    """A change that was considered, and is not advised."""

    rule: str
    line: int | None
    change: str
    outcome: str
    remark: str
    changes: Sequence[Change] = ()
    """For a change of precision, the whole text of each cell or file that it changes."""


@dataclasses.dataclass(frozen=True)
class Advised:
    """The result of the search for advice."""

    notes: Sequence[Note] = ()
    """The advice in the order that it was applied, then the ideas and the limits."""
    others: Sequence[Tried] = ()
    patch: Patch | None = None
    summary: str = ""
    """The patch's gain, in words."""
    was_interrupted: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether no change was tried, so that the Advice tab would have nothing in it."""
        return self.patch is None and not self.others
