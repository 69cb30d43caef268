"""The figures of all of a cell, with every round of its loops, and how its loops differ from another run's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tenzr_lab import units
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.summaries.summary import CompiledLoop, Environment, Summary, compiled_loops, of_part, place_text
from tenzr_lab.notes import Note

_HELD_AT_ONCE = ("peak_bytes", "library_bytes")


@dataclasses.dataclass(frozen=True)
class CountedPart:
    """One program of a live or a loaded report, and how often it ran."""

    program: Summary
    label: str = ""
    repeats: int = 1
    loops: Sequence[CompiledLoop] = ()
    live: Part | None = None
    """None in a loaded report."""

    @classmethod
    def of(cls, part: Part, label: str = "", repeats: int = 1) -> "CountedPart":
        """A live part with its figures. The summary has no listings and no lines, which are slow to make."""
        return cls(of_part(part), label, repeats, compiled_loops(part), part)


@dataclasses.dataclass(frozen=True)
class Figures:
    """All of a live or a loaded report that diffs and budgets compare."""

    parts: Sequence[CountedPart]
    main_index: int
    compiles: Mapping[str, int] | None
    """How often each of the user's functions was compiled; None if that was not counted."""
    incomplete: str
    """The note that says which array work is in none of the parts; empty if there is none."""
    notes: Sequence[Note]
    environment: Environment

    @property
    def main(self) -> CountedPart:
        """The part that the report describes. There must be one."""
        return self.parts[self.main_index]

    def total(self, figure: str) -> float:
        """A figure over all parts and rounds; 0 if it is unknown."""
        return total(self.parts, figure) or 0


def weight(part: CountedPart, figure: str) -> int:
    """How often a part's figure counts. Work adds up over the rounds of a loop, and memory does not."""
    return 1 if figure in _HELD_AT_ONCE else part.repeats


def total(parts: Sequence[CountedPart], figure: str) -> float | None:
    """The sum over all parts and rounds, or for memory the largest part's. None if any part's figure is unknown."""
    known = [value * weight(part, figure) for part in parts if (value := part.program.figures.get(figure)) is not None]
    if not parts or len(known) < len(parts):
        return None
    return max(known) if figure in _HELD_AT_ONCE else sum(known)


def is_in_pieces(parts: Sequence[CountedPart]) -> bool:
    """Whether the totals add up several parts or rounds, and so are not the figures of a single call."""
    return sum(part.repeats for part in parts) > 1


class Loop(NamedTuple):
    """A folded Python loop, or a loop inside a program."""

    name: str
    """Such as `the loop at line 4`."""
    source: str
    """The line of a loop inside a program; empty for a Python loop."""
    rounds: int | None
    """None if it depends on values."""
    identity: str
    """A text that stays the same if the loop only moves to another line."""

    def __str__(self) -> str:
        return f"{self.name} ({units.clip(self.source, 80)})" if self.source else self.name


def loops_of(parts: Sequence[CountedPart]) -> list[Loop]:
    # The calls between two visits to a loop are repeated too, but they are no loop themselves.
    folded = [Loop(p.label, "", p.repeats, p.program.key) for p in parts if p.label.startswith("the loop")]
    compiled = (
        Loop(f"the loop at {place_text(loop.file, loop.line)}", loop.source, loop.rounds, loop.source)
        for part in parts
        for loop in part.loops
    )
    return [*folded, *dict.fromkeys(compiled)]


def paired_loops(old: Sequence[CountedPart], new: Sequence[CountedPart]) -> list[tuple[Loop | None, Loop | None]]:
    """Each loop before and after, with None on the side that lacks it."""
    pairs: list[tuple[Loop | None, Loop | None]] = []
    for is_compiled in (False, True):
        before, after = ([loop for loop in loops_of(side) if bool(loop.source) == is_compiled] for side in (old, new))
        for loop in list(after):
            alike = [other for other in before if other.identity == loop.identity]
            if same := next((other for other in alike if other.rounds == loop.rounds), next(iter(alike), None)):
                pairs.append((same, loop))
                before.remove(same)
                after.remove(loop)
        if len(before) == len(after):  # As many are left on each side, so they were probably edited.
            pairs += zip(before, after, strict=True)
        else:
            pairs += [*((loop, None) for loop in before), *((None, loop) for loop in after)]
    return pairs
