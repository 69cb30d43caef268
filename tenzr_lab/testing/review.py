"""Holding a report's figures against limits and a baseline, and saying which lines are to blame."""

import difflib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenzr_lab import units
from tenzr_lab.analysis.costs.live import Peak, alike
from tenzr_lab.analysis.summaries import summary, totals
from tenzr_lab.analysis.summaries.summary import LineFigures
from tenzr_lab.analysis.summaries.totals import CountedPart, Figures
from tenzr_lab.notes import Note, attempt
from tenzr_lab.pipeline import analyses
from tenzr_lab.testing.limits import FIGURES, Limits

_MAX_LINES = 4
_MAX_LOOPS = 2
_LEAST_GROWTH = 0.02  # An unchanged line that grew by less than this share of the largest growth is not blamed.
_EDITED_LIKENESS = 0.5  # A line that is more like an old one than this counts as edited, and not as new.
_MAX_COMPARED = 50  # The most lines on each side whose likeness is measured, since every pair is tried.
_WHY_UNKNOWN = {
    "flops": "a loop's length or a branch depends on values, or an op has no textbook count",
    "traffic_bytes": "a loop's length or a branch depends on values, or the compiler has no HLO",
}


def lines_of(part: CountedPart, *, with_peak: bool) -> Sequence[LineFigures]:
    """Each source line's share of a part's figures. The shares of the peak take one more compile."""
    if part.live is None:
        return part.program.lines
    return summary.of_part(analyses.analysed("memory", part.live) if with_peak else part.live, by_line=True).lines


def _shares(figures: Figures, figure: str) -> list[LineFigures]:
    """Each line's share of one total. Only a failure needs these."""
    parts = figures.parts
    if figure == "peak_bytes":
        parts = [max(parts, key=lambda part: part.program.figures[figure] or 0)]
    shares: dict[tuple[str, int, str], dict[str, float]] = {}
    for part in parts:
        with attempt("finding the lines", list[Note]()):  # The budget has failed, even if no line can be blamed.
            for line in lines_of(part, with_peak=figure == "peak_bytes"):
                share = shares.setdefault((line.file, line.line, line.source), {})
                if figure in line.figures:
                    share[figure] = share.get(figure, 0) + line.figures[figure] * totals.weight(part, figure)
    return [LineFigures(*place, share) for place, share in shares.items()]


def over_limits(figures: Figures, limits: Limits, ran: Peak | None = None) -> Iterator[str]:
    """A paragraph for each limit that does not hold. A limit is for all of the code, with every round of its loops.

    `ran` is the peak as the code ran, to be judged in place of the compiled peak.
    """
    for name, limit in limits.items():
        if limit is None:
            continue
        label = FIGURES[name].label
        if why := why_unknown(figures, name):
            yield f"{label}: unknown, so the limit of {FIGURES[name].show(limit)} cannot be checked; {why}"
        elif name == "compiles":
            if (count := sum((figures.compiles or {}).values())) > limit:
                yield _paragraph(f"compiles: {count:,}, over the limit of {limit:,.0f}", _compiled(figures))
        elif (value := ran.bytes if ran and name == "peak_bytes" else figures.total(name)) > limit:
            now, most = _told_apart(name, value, limit)
            if ran and name == "peak_bytes":
                yield _paragraph(f"{label}: {now} as the code ran, over the limit of {most}", list(_largest(ran)))
                continue
            details = [*_loops_behind(figures, name), *_blamed(name, _shares(figures, name), None)]
            yield _paragraph(f"{label}: {now}{_in_all(name, figures)}, over the limit of {most}", details)
        elif name == "peak_bytes" and (inside := figures.total("library_bytes")) > limit:
            yield (
                f"{label}: may be over the limit of {units.size(limit)}; besides "
                f"{units.size(value)}, a library's kernel may allocate an array of {units.size(inside)}"
            )


def _largest(peak: Peak) -> Iterator[str]:
    """A line for each of the arrays that fill a good share of a peak."""
    for array, number in alike(peak.arrays)[:_MAX_LINES]:
        if number * array.bytes >= peak.bytes / 10:
            line = f"{array.source}: {units.clip(array.source.text, 100)}" if array.source else "kept by a loop"
            types = array.type if number == 1 else f"{number:,} × {array.type}"
            yield f"{array.name or line}   ({types}, {units.size(number * array.bytes)})"


def _in_all(name: str, *sides: Figures) -> str:
    return " in all" if name != "peak_bytes" and any(totals.is_in_pieces(side.parts) for side in sides) else ""


def _loops_behind(figures: Figures, name: str) -> list[str]:
    """The longest of the loops whose rounds multiply a figure. A compiled loop's ops and kernels count once."""
    loops = [
        loop
        for loop in totals.loops_of(figures.parts)
        if loop.rounds and name != "peak_bytes" and (not loop.source or name in _WHY_UNKNOWN)
    ]
    longest = sorted(loops, key=lambda loop: -(loop.rounds or 0))[:_MAX_LOOPS]
    return [f"{loop} has {units.count(loop.rounds or 0, 'round')}" for loop in longest]


def over_baseline(figures: Figures, baseline: Figures, tolerance: float, left_out: Sequence[str]) -> list[str]:
    """A paragraph for each loop and each total that grew. More ops are no fault if the compiler removes them."""
    sides = ((figures, ""), (baseline, " in the baseline"))
    for side, where in sides:
        if why := _why_no_figures(side):
            return [f"the figures are unknown{where}, so they cannot be compared; {why}"]
    grown: list[str] = []
    for name in (name for name in FIGURES if name != "ops" and name not in left_out):
        label = FIGURES[name].label
        for side, where in sides:
            if why := why_unknown(side, name):
                grown.append(f"{label}: unknown{where}, so it cannot be compared; {why}. {name}=None leaves it out")
                break
        else:
            grown += _grown(name, figures, baseline, tolerance)
    loops = []
    for old, new in totals.paired_loops(baseline.parts, figures.parts):
        if new is None or new.rounds is None:
            continue
        if old is None or old.rounds is None:
            # The loop is new, or was too short to be folded, or the file lists no loops. So only the totals can tell.
            loops += [f"{new} now has {units.count(new.rounds, 'round')}"] if grown else []
        elif new.rounds > old.rounds * (1 + tolerance):
            loops.append(f"{new} grew from {old.rounds:,} to {units.count(new.rounds, 'round')}")
    return [*loops, *grown]


def _grown(name: str, figures: Figures, baseline: Figures, tolerance: float) -> Iterator[str]:
    if name == "compiles":
        now, before = (side.compiles or {} for side in (figures, baseline))
        # Whether a function's first compile falls into this run depends on what ran earlier.
        if sum(now.values()) > (allowed := sum(max(before.get(function, 0), 1) for function in now)) * (1 + tolerance):
            said = f"compiles grew to {sum(now.values()):,}, where the baseline allows {allowed:,}"
            yield _paragraph(said, _compiled(figures))
    elif (value := figures.total(name)) > (earlier := baseline.total(name)) * (1 + tolerance):
        after, at_first = _told_apart(name, value, earlier)
        growth = _growth(value / earlier) if earlier else ""
        said = f"{FIGURES[name].label} grew from {at_first} to {after}{_in_all(name, figures, baseline)}{growth}"
        yield _paragraph(said, _blamed(name, _shares(figures, name), _shares(baseline, name)))


def _growth(ratio: float) -> str:
    return f" ({units.significant(ratio, 2)}×)" if ratio >= 2 else f" (+{units.significant(100 * (ratio - 1), 2)}%)"


def other_circumstances(figures: Figures, baseline: Figures) -> list[str]:
    """How the baseline was made differently, in phrases such as `with jax 0.10.2, not 0.12.2`."""
    said = [f"with {difference}" for difference in baseline.environment.differences(figures.environment)]
    for new, old in zip(figures.parts[:1], baseline.parts[:1], strict=False):
        before, now = (f"{side.program.device} by {side.program.compiler}" for side in (old, new))
        if before != now and old.program.device and new.program.device:
            said.append(f"for {before}, not {now}")
    return said


def likely_causes(figures: Figures, baseline: Figures) -> Iterator[str]:
    """Sentences on the Python loops and the inputs that have changed. No op comes from them, so no line shows them."""
    sides = (baseline.parts, figures.parts)
    removed, added = _not_in_both(*([line for part in side for line in part.program.loop_headers] for side in sides))
    for old, new in list(zip(removed, added, strict=False))[:_MAX_LOOPS]:
        yield f"A loop changed too: `{units.clip(old, 80)}` → `{units.clip(new, 80)}`."
    inputs = [[item for part in side for item in part.program.signature.split(", ")] for side in sides]
    if [part.repeats > 1 for part in sides[0]] != [part.repeats > 1 for part in sides[1]]:
        # Folding a loop makes inputs of the values that it carries.
        common = set.intersection(*({item.rpartition(": ")[0] for item in side} for side in inputs))
        inputs = [[item for item in side if item.rpartition(": ")[0] in common] for side in inputs]
    removed, added = _not_in_both(*inputs)
    if removed or added:
        yield f"The inputs changed too: {units.listing(removed) or 'none'} → {units.listing(added) or 'none'}."


def _not_in_both(old: Sequence[str], new: Sequence[str]) -> tuple[list[str], list[str]]:
    removed, added = set(old).difference(new), set(new).difference(old)
    return sorted(removed, key=old.index), sorted(added, key=new.index)


def why_unknown(figures: Figures, name: str) -> str:
    """The reason why a figure is unknown; empty if it is known."""
    if name == "compiles" and not figures.incomplete:
        return "JAX's compiles were not counted for this report" if figures.compiles is None else ""
    if why := _why_no_figures(figures):
        return why
    for each in figures.parts:
        if each.program.figures.get(name) is None:
            if not each.program.compiler:
                return "the program was not compiled" + _blocking_note(figures)
            if name in _WHY_UNKNOWN and (loops := [loop for loop in totals.loops_of([each]) if loop.rounds is None]):
                return f"the rounds of {loops[0]} depend on values"
            return _WHY_UNKNOWN.get(name, f"{each.program.compiler} does not give this figure")
    return ""


def _why_no_figures(figures: Figures) -> str:
    if figures.incomplete:
        return f"not all of the code was recorded ({figures.incomplete})"
    if not figures.parts:
        return "the report has no program" + (_blocking_note(figures) or ", since no array operation ran")
    return ""


def _blocking_note(figures: Figures) -> str:
    return next((f" ({note})" for note in figures.notes if note.kind in ("failed", "unrecorded", "limit")), "")


def _told_apart(name: str, value: float, other: float) -> tuple[str, str]:
    """Two amounts as text. They are rounded, unless they would then read alike."""
    show = FIGURES[name].show
    unit = " B" if name.endswith("_bytes") else ""
    return (show(value), show(other)) if show(value) != show(other) else (f"{value:,.0f}{unit}", f"{other:,.0f}{unit}")


def _paragraph(sentence: str, details: Sequence[str]) -> str:
    return "\n    ".join([sentence, *details])


def _compiled(figures: Figures) -> list[str]:
    """Lines that say which functions were compiled, and where and why they were compiled again."""
    counts = sorted((figures.compiles or {}).items(), key=lambda item: -item[1])
    reasons = [f"{note}" for note in figures.notes if note.kind == "recompile"]
    sources = [f"line {n.line}: {n.source}" for n in figures.notes if n.kind == "recompile" and n.source]
    return [units.listing([f"{function} ×{count:,}" for function, count in counts], 5), *sources[:2], *reasons[:2]]


class _Suspect(NamedTuple):
    line: LineFigures
    status: str
    """`new line`, `edited line` or empty."""
    old: LineFigures | None
    growth: float


def _blamed(name: str, lines: Sequence[LineFigures], earlier: Sequence[LineFigures] | None) -> list[str]:
    """The lines to blame: against a baseline, the new, the edited and the grown ones; otherwise the largest."""
    has_shares = earlier is not None and any(name in line.figures for line in earlier)
    suspects = []
    for line, (status, was) in zip(lines, _matched(lines, earlier), strict=True):
        old = was if has_shares else None
        suspects.append(
            _Suspect(line, status, old, line.figures.get(name, 0) - (old.figures.get(name, 0) if old else 0))
        )
    changed = [each for each in suspects if each.status and each.growth >= 0]
    least = max((each.growth for each in suspects), default=0) * _LEAST_GROWTH
    # Without the baseline's shares, an unchanged line cannot be said to have grown.
    others = [each for each in suspects if not each.status and each.growth > least and (has_shares or not changed)]
    ranked = sorted([*changed, *others], key=lambda each: (each.status != "new line", not each.status, -each.growth))
    rest = [f"and {units.count(len(ranked) - _MAX_LINES, 'more line')}"] if len(ranked) > _MAX_LINES else []
    return [*(_described(name, each) for each in ranked[:_MAX_LINES]), *rest]


def _described(name: str, suspect: _Suspect) -> str:
    line, lead = suspect.line, "kernels that it is in:" if name == "kernels" else "its share:"
    amounts = dict.fromkeys(FIGURES[name].show(each.figures.get(name, 0)) for each in (suspect.old, line) if each)
    remarks = filter(None, (suspect.status, f"{lead} {' → '.join(amounts)}" if line.figures.get(name) else ""))
    return f"{summary.place_text(line.file, line.line)}: {units.clip(line.source, 100)}   ({'; '.join(remarks)})"


def _matched(
    lines: Sequence[LineFigures], earlier: Sequence[LineFigures] | None
) -> Iterator[tuple[str, LineFigures | None]]:
    """For each line, whether it is `new` or `edited`, and what it was. Lines match by text, wherever they now are."""
    if earlier is None:
        yield from itertools.repeat(("", None), len(lines))
        return
    left = list(earlier)
    same: list[LineFigures | None] = []
    for line in lines:
        same.append(next((old for old in left if old.source.split() == line.source.split()), None))
        left = [old for old in left if old is not same[-1]]
    # The most alike pairs first, so that a new line does not take the place of an edited one.
    pairs = itertools.product(
        [index for index, old in enumerate(same) if old is None][:_MAX_COMPARED], left[:_MAX_COMPARED]
    )
    scored = [
        (difflib.SequenceMatcher(None, lines[i].source[:200], old.source[:200]).ratio(), i, old) for i, old in pairs
    ]
    edited: dict[int, LineFigures] = {}
    for likeness, index, old in sorted(scored, key=lambda each: -each[0]):
        if likeness > _EDITED_LIKENESS and index not in edited and not any(old is taken for taken in edited.values()):
            edited[index] = old
    for index, found in enumerate(same):
        yield ("", found) if found else ("edited line", edited[index]) if index in edited else ("new line", None)
