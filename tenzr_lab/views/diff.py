"""Two runs side by side."""

import dataclasses
from collections.abc import Callable, Sequence

from tenzr_lab import units
from tenzr_lab.analysis.stages import diffs
from tenzr_lab.analysis.stages.diffs import DiffLine
from tenzr_lab.analysis.summaries import changes, totals
from tenzr_lab.analysis.summaries.changes import Side
from tenzr_lab.views import render
from tenzr_lab.views.page import TITLES, Table
from tenzr_lab.views.timings import UNCLEAR

_MAX_LINES = 400
_MAX_SOURCE = 40
_WHOLE_SOURCE = 8  # As many lines as are in view without scrolling.
_MAX_ROWS = 4  # The most rows for compiled functions, and for profiled lines.
_PHASES = {
    "wall time": ("total",),
    "  compiling": ("trace", "lower", "compile"),
    "  running": ("run",),
    "  Python": ("python",),
    "  recording": ("workbench",),
}
_LEAST_FOR_A_RATIO = 0.01  # Seconds. A single run that is shorter has no right digit.
_WHOLE = "{:,.0f}".format
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "ops": ("ops", _WHOLE),
    "kernels": ("kernels", _WHOLE),
    "traffic_bytes": ("memory traffic", units.size),
    "flops": ("FLOPs", units.quantity),
    "peak_bytes": ("peak memory", units.size),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """What `tz.diff` returns. It displays as HTML, and prints as text."""

    stage: str
    _old: Side
    _new: Side
    _lines: Sequence[DiffLine]

    @property
    def changed(self) -> bool:
        """Whether the listings differ by more than renumbering, or the rounds do.

        Different keys count too, for the program, and wherever a listing leaves out the value of a constant.
        """
        return bool(self._lines) or changes.differ_beyond_listings(self.stage, self._old, self._new)

    def _wall_times(self) -> list[list[str]]:
        """The row of the whole time, and those of its phases if any of them clearly changed."""
        if not (self._old.seconds and self._new.seconds):
            return []
        rows = []
        for title, phases in _PHASES.items():
            old, new, is_clear = changes.of_wall_time(self._old, self._new, phases)
            rows.append(_row(title, old, new, units.seconds))
            if not is_clear:
                rows[-1][-1] = UNCLEAR
            elif min(old, new) < _LEAST_FOR_A_RATIO:
                rows[-1][-1] = f"{'+' if new > old else '−'}{units.seconds(abs(new - old))}"
        return rows if any(row[-1] != UNCLEAR for row in rows) else rows[:1]

    def _times(self, title: str) -> list[list[str]]:
        """The rows of the JIT time, of the profiled lines and of the wall time."""
        old, new = self._old.program, self._new.program
        rows = [_row(title, old.jit_s, new.jit_s, units.seconds)]
        if changes.are_jit_times_alike(old, new):
            rows[0][-1] = UNCLEAR
        rows += [*map(_line_row, changes.of_line_times(old, new)[:_MAX_ROWS]), *self._wall_times()]
        if changes.is_one_machine(self._old, self._new):
            return rows
        return [row if units.UNKNOWN in row or "" in row else [*row[:-1], "not comparable"] for row in rows]

    def _figures(self) -> Table:
        old, new = self._old, self._new
        rows = [_row(f"rounds of {loop.name}", loop.old, loop.new, _WHOLE) for loop in changes.of_loops(old, new)]
        for name, before, after in changes.of_compiles(old, new)[:_MAX_ROWS]:
            rows.append([f"compiles of {units.clip(name, 40)}", f"{before:,}", f"{after:,}", f"{after - before:+,}"])
        olds, news = old.figures.parts, new.figures.parts
        is_in_pieces = totals.is_in_pieces(olds) or totals.is_in_pieces(news)
        for name, (title, show) in _FIGURES.items():
            in_all = " in all" if is_in_pieces and name != "peak_bytes" else ""
            rows.append(_row(title + in_all, totals.total(olds, name), totals.total(news, name), show))
        rows += self._times("jit time of one call" if is_in_pieces else "jit time")
        return Table(("", old.name, new.name, "change"), [row for row in rows if set(row[1:]) != {units.UNKNOWN}])

    def _caption(self) -> str:
        old, new = self._old.program, self._new.program
        are_timed = bool((old.jit_s and new.jit_s) or changes.of_line_times(old, new) or self._wall_times())
        return " ".join([self._outcome(are_timed=are_timed), *self._circumstances(are_timed=are_timed)])

    def _outcome(self, *, are_timed: bool) -> str:
        old, new = self._old, self._new
        if len(self._lines) > _MAX_LINES:
            return f"The last {len(self._lines) - _MAX_LINES:,} lines are left out; print the diff to see all."
        if self._lines:
            runs = " The two times come from separate runs." if are_timed and changes.is_one_machine(old, new) else ""
            return f"Renaming and renumbering are ignored.{runs}"
        if changes.has_baseline(old, new):
            return "A baseline has no listing, so only the figures are compared."
        if len(old.keys) != len(new.keys):
            return "The main parts read alike."
        if old.repeats != new.repeats:
            return "The listings read alike, but the number of rounds differs."
        if old.keys != new.keys:
            return "The listings read alike, but the programs' keys differ, as they do if a constant has other values."
        others = []
        if changes.is_one_machine(old, new) and any(row[-1] != UNCLEAR for row in self._wall_times()[:1]):
            others.append("the wall time")
        if changes.of_compiles(old, new):
            others.append("the number of compiles")
        if others:
            return f"The program is the same, but {' and '.join(others)} changed."
        is_incomplete = old.figures.incomplete or new.figures.incomplete
        return "No difference in what was recorded." if is_incomplete else "No difference."

    def _circumstances(self, *, are_timed: bool) -> list[str]:
        """Sentences on what differs besides the code, and on what the comparison leaves out."""
        old, new, said = self._old.figures, self._new.figures, []
        if len(old.parts) != len(new.parts):
            counts = f"The first has {units.count(len(old.parts), 'part')} and the second {len(new.parts)}"
            said.append(f"{counts}, so only the listings of their main parts are compared.")
        for why in dict.fromkeys(filter(None, (old.incomplete, new.incomplete))):
            names = " and ".join(side.name for side in (self._old, self._new) if side.figures.incomplete == why)
            said.append(f"The figures of {names} leave work out ({why}).")
        if are_timed and not changes.is_one_machine(self._old, self._new):
            machines = "; ".join(dict.fromkeys((old.environment.processor, new.environment.processor)))
            said.append(f"The times come from different machines ({machines}), so they cannot be compared.")
        if versions := old.environment.differences(new.environment):
            said.append(f"The first was made with {' and '.join(versions)}, which can itself change the figures.")
        first, second = self._old.program.device, self._new.program.device
        if first and second and first != second:
            said.append(f"The first was compiled for {first}, and the second for {second}.")
        return said

    def _sources(self) -> list[list[tuple[bool, str]]]:
        """For each side, its lines of source and whether each changed. Long code is cut down to its changes."""
        if changes.has_baseline(self._old, self._new):
            return [[], []]
        rows = diffs.of_sources(self._old.program.source, self._new.program.source)
        gap = DiffLine("skipped", None, None)
        if len(rows) > _WHOLE_SOURCE and (near := diffs.near_changes(rows)):
            rows = [*([] if near[0] is rows[0] else [gap]), *near, *([] if near[-1] is rows[-1] else [gap])]
        rows = [*rows[:_MAX_SOURCE], gap] if len(rows) > _MAX_SOURCE else rows
        sides = ([(row.kind, "…" if row == gap else row[side]) for row in rows] for side in (1, 2))
        return [[(kind == "changed", line) for kind, line in side if line is not None] for side in sides]

    def to_html(self) -> str:
        shown = [(kind, *(line and units.clip(line, 200) for line in pair)) for kind, *pair in self._lines[:_MAX_LINES]]
        parts = {"title": TITLES[self.stage], "figures": self._figures(), "changes": shown, "caption": self._caption()}
        return render.template("diff.html").render(
            parts, names=(self._old.name, self._new.name), sources=self._sources()
        )

    def _repr_html_(self) -> str:
        return self.to_html()

    def _text(self, most: int | None) -> str:
        sources = []
        for name, mark, side in zip((self._old.name, self._new.name), "-+", self._sources(), strict=True):
            sources += [f"{name}:", *(f"  {mark if is_changed else '│'} {line}".rstrip() for is_changed, line in side)]
        lines = diffs.unified(self._lines[:most])
        is_whole = most is None and len(self._lines) > _MAX_LINES
        caption = self._circumstances(are_timed=bool(self._old.program.jit_s)) if is_whole else [self._caption()]
        heading, figures = f"tenzr · diff · {TITLES[self.stage]}", render.table_lines(self._figures())
        return units.without_controls("\n".join([heading, *sources, *figures, "", *lines, *caption]))

    def __str__(self) -> str:
        return render.printable(self._text(None))

    def __repr__(self) -> str:
        return self._text(_MAX_LINES)


def _row(title: str, old: float | None, new: float | None, show: Callable[[float], str]) -> list[str]:
    change = units.UNKNOWN
    if old is not None and new is not None:
        change = "same" if old == new else f"{units.significant(new / old, 2)}×" if old > 0 else change
    return [title, *(units.UNKNOWN if value is None else show(value) for value in (old, new)), change]


def _line_row(line: changes.Change) -> list[str]:
    if line.old is None or line.new is None:
        change = "new" if line.old is None else "gone"
    else:
        change = f"{units.significant(line.new / line.old, 2)}×" if line.is_clear else UNCLEAR
    times = ["" if seconds is None else units.seconds(seconds) for seconds in (line.old, line.new)]
    return [f"  {units.clip(line.name, 48)}", *times, change]
