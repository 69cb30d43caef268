"""What changed between two runs, and whether a change in a time is more than noise."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tenzr_lab.analysis.stages import diffs, listing
from tenzr_lab.analysis.stages.diffs import DiffLine
from tenzr_lab.analysis.summaries import redaction, totals
from tenzr_lab.analysis.summaries.summary import LineTime, Summary
from tenzr_lab.analysis.summaries.totals import Figures
from tenzr_lab.timing.table import is_apart

# A wall time comes from a single run. So two differ clearly only if they do so by this factor, by these seconds, and by
# this share of the longer run's whole time.
_CLEAR_FACTOR, _CLEAR_SECONDS, _CLEAR_SHARE = 1.25, 0.1, 0.05
_CLEAR_LINE_SHARE = 0.1  # A profile's spread misses the drift between runs, so a line must also change by this share.


@dataclasses.dataclass(frozen=True)
class Side:
    """One of the two runs."""

    name: str
    figures: Figures
    seconds: Mapping[str, float]
    """The wall time by phase; empty unless the code ran."""

    @property
    def program(self) -> Summary:
        """The main part's program, which is the one that was timed."""
        return self.figures.main.program

    @property
    def keys(self) -> list[str]:
        return [part.program.key for part in self.figures.parts]

    @property
    def repeats(self) -> list[int]:
        return [part.repeats for part in self.figures.parts]


class Change(NamedTuple):
    """A figure before and after. A side that lacks it has None."""

    name: str
    old: float | None
    new: float | None
    is_clear: bool = True


def has_baseline(old: Side, new: Side) -> bool:
    """Whether one side is a baseline, which has figures but no listings."""
    return not (old.program.listings and new.program.listings)


def is_one_machine(old: Side, new: Side) -> bool:
    return old.figures.environment.machine == new.figures.environment.machine


def of_listings(stage: str, old: Side, new: Side) -> list[DiffLine]:
    """The lines that differ, part by part. If the sides differ in their number of parts, only the main parts'."""
    if has_baseline(old, new):
        return []
    olds, news = ([part.program for part in side.figures.parts] for side in (old, new))
    lines: list[DiffLine] = []
    for before, after in zip(olds, news, strict=True) if len(olds) == len(news) else [(old.program, new.program)]:
        found = between_programs(stage, before, after) if before.listings and after.listings else []
        lines += [DiffLine("skipped", None, None), *found] if lines and found else found
    return lines


def differ_beyond_listings(stage: str, old: Side, new: Side) -> bool:
    """Whether the runs differ in a way that their listings at this stage cannot show."""
    if old.repeats != new.repeats:
        return True
    if has_baseline(old, new):
        olds, news = ([part.program.figures for part in side.figures.parts] for side in (old, new))
        return olds != news
    lines = (line for part in new.figures.parts for line in part.program.listings[stage])
    return old.keys != new.keys and (stage == "program" or redaction.hides_constants(lines))


def of_loops(old: Side, new: Side) -> list[Change]:
    """The loops whose rounds changed."""
    if old.keys == new.keys and old.repeats == new.repeats:
        return []  # Even if one side is a file that lists no loops.
    found = []
    for before, after in totals.paired_loops(old.figures.parts, new.figures.parts):
        rounds = [None if loop is None else loop.rounds for loop in (before, after)]
        if rounds[0] != rounds[1] and (loop := after or before) is not None:
            found.append(Change(loop.name, rounds[0], rounds[1]))
    return found


def of_compiles(old: Side, new: Side) -> list[tuple[str, int, int]]:
    """Each function whose number of compiles changed, with both numbers."""
    before, after = old.figures.compiles, new.figures.compiles
    if before is None or after is None or has_baseline(old, new):
        return []
    names = (name for name in {**before, **after} if before.get(name) != after.get(name))
    return [(name, before.get(name, 0), after.get(name, 0)) for name in names]


def are_jit_times_alike(old: Summary, new: Summary) -> bool:
    """Whether both programs were timed, and the difference is within the noise."""
    old_iqr, new_iqr = (math.nan if side.jit_iqr_s is None else side.jit_iqr_s for side in (old, new))
    return bool(old.jit_s and new.jit_s and not is_apart(old.jit_s, old_iqr, new.jit_s, new_iqr))


def of_wall_time(old: Side, new: Side, phases: Sequence[str]) -> tuple[float, float, bool]:
    """The seconds that each side spent in these phases, and whether they clearly differ. Both sides must have run."""
    before, after = (sum(side.seconds[phase] for phase in phases) for side in (old, new))
    least = max(_CLEAR_SECONDS, _CLEAR_SHARE * max(old.seconds["total"], new.seconds["total"]))
    return before, after, abs(after - before) >= least and max(before, after) >= _CLEAR_FACTOR * min(before, after)


def of_line_times(old: Summary, new: Summary) -> list[Change]:
    """If both were profiled, each line's time, the largest change first. Lines are matched by their text."""
    if old.line_times is None or new.line_times is None:
        return []
    olds, news = ({time.source: time for time in times} for times in (old.line_times, new.line_times))
    found = [_of_line(text, olds.get(text), news.get(text)) for text in {**olds, **news}]
    return sorted(found, key=lambda change: -abs((change.new or 0) - (change.old or 0)))


def _of_line(text: str, old: LineTime | None, new: LineTime | None) -> Change:
    is_clear = False
    if old and new and old.seconds and old.spread_s is not None and new.spread_s is not None:
        noise = max((old.spread_s + new.spread_s) / 2, _CLEAR_LINE_SHARE * old.seconds)
        is_clear = abs(new.seconds - old.seconds) > noise
    return Change(text, old.seconds if old else None, new.seconds if new else None, is_clear)


def between_programs(stage: str, old: Summary, new: Summary) -> list[diffs.DiffLine]:
    """The differences between two programs at one stage. Renaming a variable makes no difference."""
    old_inputs, new_inputs = _input_names(stage, old), _input_names(stage, new)
    # An input that only one side has stands for the first such input of the other.
    only_old = [name for name in old_inputs if name not in new_inputs]
    only_new = [name for name in new_inputs if name not in old_inputs]
    new_to_old = dict(zip(only_new, only_old, strict=True)) if len(only_old) == len(only_new) else {}
    shown = old.listings[stage], new.listings[stage]
    return diffs.of_listings(_renamed(stage, old, {}), _renamed(stage, new, new_to_old), shown)


def _input_names(stage: str, summary: Summary) -> Sequence[str]:
    if stage == "program":
        return summary.input_names
    return [f"%{name}" for name in listing.identifiers(summary.input_names)]


def _renamed(stage: str, summary: Summary, inputs: Mapping[str, str]) -> list[str]:
    """A listing with these new names for its inputs, and with numbers for the results that the user named."""
    lines, names = summary.listings[stage], dict(inputs)
    if stage == "program":
        names |= {name: f"%named.{n}" for n, name in enumerate(summary.result_names) if not name.startswith("%")}
    if not names:
        return list(lines)
    variable = re.compile(rf"(?<![\w%.=])(?:{'|'.join(map(re.escape, names))})(?![\w.'\[(=])")
    # The functions after a program's own have variables of their own.
    end = lines.index("") if stage == "program" and "" in lines else len(lines)
    return [*(variable.sub(lambda match: names[match[0]], line) for line in lines[:end]), *lines[end:]]
