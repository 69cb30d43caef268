"""Two runs side by side."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

from tenzr_lab import units
from tenzr_lab.analysis.summaries import compare, redaction, totals
from tenzr_lab.analysis.summaries.summary import Environment, Summary
from tenzr_lab.analysis.summaries.totals import CountedPart
from tenzr_lab.timing.table import is_apart
from tenzr_lab.views import render
from tenzr_lab.views.page import TITLES, Table
from tenzr_lab.views.timings import UNCLEAR

_MAX_LINES = 400
_MAX_SOURCE = 40
_WHOLE_SOURCE = 8  # As many lines as are in view without scrolling.
_MAX_HOTSPOTS = 4
_PHASES = {
    "wall time": ("total",),
    "  compiling": ("trace", "lower", "compile"),
    "  running": ("run",),
    "  Python": ("python",),
    "  recording": ("workbench",),
}
_CLEAR_FACTOR, _CLEAR_SECONDS = 1.25, 0.1  # Two single runs differ clearly if they do so by both.
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "ops": ("ops", "{:,.0f}".format),
    "kernels": ("kernels", "{:,.0f}".format),
    "traffic_bytes": ("memory traffic", units.size),
    "flops": ("FLOPs", units.quantity),
    "peak_bytes": ("peak memory", units.size),
}


@dataclasses.dataclass(frozen=True)
class Side:
    name: str
    parts: Sequence[CountedPart]
    main: CountedPart
    """The part that the report describes. The times are its own."""
    incomplete: str
    environment: Environment
    seconds: Mapping[str, float]
    """The wall time by phase, if the code ran."""
    compiles: Mapping[str, int] | None

    @property
    def is_baseline(self) -> bool:
        return not self.program.listings

    @property
    def program(self) -> Summary:
        return self.main.program

    @property
    def keys(self) -> list[str]:
        return [part.program.key for part in self.parts]

    @property
    def figures(self) -> list[object]:
        return [part.program.figures for part in self.parts]

    @property
    def repeats(self) -> list[int]:
        return [part.repeats for part in self.parts]


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """What `tz.diff` returns. It displays as HTML, and prints as text."""

    stage: str
    _old: Side
    _new: Side
    _changes: Sequence[compare.DiffLine]

    @property
    def changed(self) -> bool:
        """Whether the listings differ by more than renumbering, or the rounds do.

        Different keys count too, for the program, and wherever a listing leaves out the value of a constant.
        """
        if self._has_baseline:
            return self._old.figures != self._new.figures or self._old.repeats != self._new.repeats
        lines = (line for part in self._new.parts for line in part.program.listings[self.stage])
        has_other_keys = self._old.keys != self._new.keys and (
            self.stage == "program" or redaction.hides_constants(lines)
        )
        return bool(self._changes) or self._old.repeats != self._new.repeats or has_other_keys

    @property
    def _has_baseline(self) -> bool:
        return self._old.is_baseline or self._new.is_baseline

    def _wall_times(self) -> list[list[str]]:
        """The whole, and its phases if any of them clearly changed."""
        rows, longest = [], max(side.seconds.get("total", 0) for side in (self._old, self._new))
        for title, phases in _PHASES.items() if self._old.seconds and self._new.seconds else ():
            old, new = (sum(side.seconds[phase] for phase in phases) for side in (self._old, self._new))
            rows.append(_row(title, old, new, units.seconds))
            if abs(new - old) < max(_CLEAR_SECONDS, longest / 20) or max(old, new) < _CLEAR_FACTOR * min(old, new):
                rows[-1][-1] = UNCLEAR
            elif min(old, new) < _CLEAR_SECONDS / 10:  # A ratio would have no right digit.
                rows[-1][-1] = f"{'+' if new > old else '−'}{units.seconds(abs(new - old))}"
        return rows if any(row[-1] != UNCLEAR for row in rows) else rows[:1]

    def _changed_compiles(self) -> list[list[str]]:
        old, new = self._old.compiles, self._new.compiles
        if old is None or new is None or self._has_baseline:
            return []
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)][:_MAX_HOTSPOTS]
        counts = [(f"compiles of {units.clip(name, 40)}", old.get(name, 0), new.get(name, 0)) for name in names]
        return [[title, f"{before:,}", f"{after:,}", f"{after - before:+,}"] for title, before, after in counts]

    @property
    def _names(self) -> tuple[str, str]:
        return self._old.name, self._new.name

    @property
    def _is_one_machine(self) -> bool:
        return self._old.environment.machine == self._new.environment.machine

    def _figures(self) -> Table:
        old, new = self._old.program, self._new.program
        sides, rows = (self._old.parts, self._new.parts), [*self._changed_loops(), *self._changed_compiles()]
        is_in_pieces = any(map(totals.is_in_pieces, sides))
        for name, (title, show) in _FIGURES.items():
            in_all = " in all" if is_in_pieces and name != "peak_bytes" else ""
            rows.append(_row(title + in_all, totals.total(sides[0], name), totals.total(sides[1], name), show))
        times = [
            _row("jit time of one call" if is_in_pieces else "jit time", old.jit_s, new.jit_s, units.seconds),
            *_changed_lines(old, new),
        ]
        if old.jit_s and new.jit_s and not is_apart(old.jit_s, _spread(old), new.jit_s, _spread(new)):
            times[0][-1] = UNCLEAR
        times += self._wall_times()
        for row in () if self._is_one_machine else times:
            row[-1] = row[-1] if units.UNKNOWN in row or "" in row else "not comparable"
        rows = [row for row in (*rows, *times) if set(row[1:]) != {units.UNKNOWN}]
        return Table(("", *self._names, "change"), rows)

    def _changed_loops(self) -> list[list[str]]:
        if self._old.keys == self._new.keys and self._old.repeats == self._new.repeats:
            return []  # Even if one side is a file that lists no loops.
        rows = []
        for old, new in totals.paired_loops(self._old.parts, self._new.parts):
            before, after = (None if loop is None else loop.rounds for loop in (old, new))
            if before != after and (loop := new or old) is not None:
                rows.append(_row(f"rounds of {loop.name}", before, after, "{:,.0f}".format))
        return rows

    def _caption(self) -> str:
        old, new = self._old, self._new
        are_timed = bool(
            (old.program.jit_s and new.program.jit_s) or _changed_lines(old.program, new.program) or self._wall_times()
        )
        if len(self._changes) > _MAX_LINES:
            said = [f"The last {len(self._changes) - _MAX_LINES:,} lines are left out; print the diff to see all."]
        elif self._changes:
            said = ["Renaming and renumbering are ignored."]
            said += ["The two times come from separate runs."] * (are_timed and self._is_one_machine)
        elif self._has_baseline:
            said = ["A baseline has no listing, so only the figures are compared."]
        elif len(old.parts) != len(new.parts):
            said = ["The main parts read alike."]
        elif old.repeats != new.repeats:
            said = ["The listings read alike, but the number of rounds differs."]
        elif old.keys == new.keys and (others := self._other_differences()):
            said = [f"The program is the same, but {others} changed."]
        elif old.keys == new.keys:
            said = ["No difference in what was recorded." if old.incomplete or new.incomplete else "No difference."]
        else:
            said = [
                "The listings read alike, but the programs' keys differ, as they do if a constant has other values."
            ]
        return " ".join([*said, *self._circumstances(are_timed=are_timed)])

    def _other_differences(self) -> str:
        is_slower = self._is_one_machine and any(row[-1] != UNCLEAR for row in self._wall_times()[:1])
        found = {"the wall time": is_slower, "the number of compiles": self._changed_compiles()}
        return " and ".join(name for name, differs in found.items() if differs)

    def _circumstances(self, *, are_timed: bool) -> list[str]:
        """What differs besides the code, and what the comparison leaves out."""
        old, new, said = self._old, self._new, []
        if len(old.parts) != len(new.parts):
            counts = f"The first has {units.count(len(old.parts), 'part')} and the second {len(new.parts)}"
            said.append(f"{counts}, so only the listings of their main parts are compared.")
        for why in dict.fromkeys(filter(None, (old.incomplete, new.incomplete))):
            names = " and ".join(side.name for side in (old, new) if side.incomplete == why)
            said.append(f"The figures of {names} leave work out ({why}).")
        if are_timed and not self._is_one_machine:
            machines = "; ".join(dict.fromkeys((old.environment.processor, new.environment.processor)))
            said.append(f"The times come from different machines ({machines}), so they cannot be compared.")
        if versions := old.environment.differences(new.environment):
            said.append(f"The first was made with {' and '.join(versions)}, which can itself change the figures.")
        if old.program.device and new.program.device and old.program.device != new.program.device:
            said.append(f"The first was compiled for {old.program.device}, and the second for {new.program.device}.")
        return said

    def _sources(self) -> list[list[tuple[bool, str]]]:
        """For each side, its lines of source and whether each changed. Long code is cut down to its changes."""
        if self._has_baseline:
            return [[], []]
        rows = compare.of_sources(self._old.program.source, self._new.program.source)
        gap = compare.DiffLine("skipped", None, None)
        if len(rows) > _WHOLE_SOURCE and (near := compare.near_changes(rows)):
            rows = [*([] if near[0] is rows[0] else [gap]), *near, *([] if near[-1] is rows[-1] else [gap])]
        rows = [*rows[:_MAX_SOURCE], gap] if len(rows) > _MAX_SOURCE else rows
        sides = ([(row.kind, "…" if row == gap else row[side]) for row in rows] for side in (1, 2))
        return [[(kind == "changed", line) for kind, line in side if line is not None] for side in sides]

    def to_html(self) -> str:
        shown = [
            (kind, *(line and units.clip(line, 200) for line in pair)) for kind, *pair in self._changes[:_MAX_LINES]
        ]
        parts = {"title": TITLES[self.stage], "figures": self._figures(), "changes": shown, "caption": self._caption()}
        return render.template("diff.html").render(parts, names=self._names, sources=self._sources())

    def _repr_html_(self) -> str:
        return self.to_html()

    def _text(self, most: int | None) -> str:
        sources = []
        for name, mark, side in zip(self._names, "-+", self._sources(), strict=True):
            sources += [f"{name}:", *(f"  {mark if is_changed else '│'} {line}".rstrip() for is_changed, line in side)]
        lines = compare.unified(self._changes[:most])
        is_whole = most is None and len(self._changes) > _MAX_LINES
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


def _spread(program: Summary) -> float:
    return math.nan if program.jit_iqr_s is None else program.jit_iqr_s


def _changed_lines(old: Summary, new: Summary) -> list[list[str]]:
    """The lines whose time changed most, if both were profiled. Their text matches them, wherever they now are."""
    if old.line_times is None or new.line_times is None:
        return []
    olds, news = ({time.source: time for time in times} for times in (old.line_times, new.line_times))

    def growth(text: str) -> float:
        return (news[text].seconds if text in news else 0) - (olds[text].seconds if text in olds else 0)

    rows = []
    for text in sorted({**olds, **news}, key=lambda text: -abs(growth(text)))[:_MAX_HOTSPOTS]:
        before, after = olds.get(text), news.get(text)
        change = "new" if before is None else "gone" if after is None else UNCLEAR
        if before and after and before.seconds and before.spread_s is not None and after.spread_s is not None:
            is_clear = abs(growth(text)) > max((before.spread_s + after.spread_s) / 2, before.seconds / 10)
            change = f"{units.significant(after.seconds / before.seconds, 2)}×" if is_clear else change
        times = ["" if time is None else units.seconds(time.seconds) for time in (before, after)]
        rows.append([f"  {units.clip(text, 48)}", *times, change])
    return rows
