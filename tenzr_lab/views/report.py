"""From a report's findings to its page: the first screen, and the tabs."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tenzr_lab import notes, units
from tenzr_lab.analysis.costs.counts import Counts
from tenzr_lab.analysis.numerics import checks
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages.listing import source_lines
from tenzr_lab.analysis.summaries import conclusions
from tenzr_lab.findings import Findings, places_of
from tenzr_lab.program.source import Source
from tenzr_lab.views import account, cache, render, timings
from tenzr_lab.views.page import Content, Links, NoteLine, Page, Table, View, without_line_names

_KINDS_IN_ORDER = (
    *("failed", "numerics", "broadcast", "stale", "memory", "advice", "idea", "recompile", "overhead", "timer"),
    *("churn", "constant", "host-read", "effect"),
)
_THE_REPORT = re.compile(r"\breport(?=\.[a-z])")
_THE_CELL = re.compile(r"\b([Tt]he) cell\b")
_HITS = {"program": [], "stablehlo": ["same StableHLO as another program"], "disk": ["loaded from disk"]}
_MAX_ROWS = 4  # With the bar, the header, the cache and the tabs, that is eight lines. Notes share these four.
_MAX_REASON = 70


def page(found: Findings, counts: Counts | None, views: Sequence[View]) -> Page:
    part, is_timed = found.main, any(found.new_rows)
    is_script = found.script is not None
    ranked = [_in_brief(note, is_script=is_script) for note in _shown_notes(found)]
    blamed = places_of(found, ranked) if is_script else []
    has_footnote = any(row.caveat for row in found.rows[-_MAX_ROWS:]) or not is_timed
    most_rows = max(_MAX_ROWS - bool(ranked) - has_footnote, len(found.new_rows))
    footnotes = timings.caveats(found.rows, most_rows)
    if any(other.pending_stablehlo is not None for other in found.parts if other is not part):
        footnotes.append("Another part of the cell is still compiling.")
    if found.rows and not is_timed:
        footnotes.append("This run was not timed.")
    if found.rows and part is not None and part.executable is None:
        footnotes.append(f"These rows are of {units.listing(sorted({row.compiler for row in found.rows}))}.")
    nothing = "no program" if found.notes else "no array operation ran"
    return Page(
        status="" if part is None or part.cache is None else "HIT" if part.cache.lookup.hit else "MISS",
        headline=[nothing] if part is None else _headline(part),
        summary=[] if part is None or counts is None else _summary(part, counts, found),
        timings=timings.brief(found.rows, most_rows, _scope(found)),
        footnotes=footnotes,
        notes=_note_lines(ranked, part),
        views=views,
        bar=account.bar(found.account, found.compiles or ()),
        note_places=[f"{file}:{line}" if file else "" for file, line in blamed],
    )


def _shown_notes(found: Findings) -> list[notes.Note]:
    """The first screen's notes, in order. A note that nobody would act on stays in `report.notes` only."""
    useful = (note for note in found.notes if note.kind != "no-inputs" or any(found.new_rows))
    return sorted((note for note in useful if note.fields.get("brief") != ""), key=_rank)


def _in_brief(note: notes.Note, *, is_script: bool) -> notes.Note:
    message = note.fields.get("brief", note.message)
    if is_script and notes.is_still_compiling(note):
        message = f"compiling took over {units.seconds(note.fields['budget'])}; --compile-budget waits longer"
    return dataclasses.replace(note, message=_THE_CELL.sub(r"\1 script", message) if is_script else message)


def _rank(note: notes.Note) -> tuple[int, int]:
    """A wrong result comes first, then work that the report leaves out, then a gain, and last any other remark."""
    kind = "stale" if note.fields.get("leaves_work_out") else note.kind
    rank = _KINDS_IN_ORDER.index(kind) if kind in _KINDS_IN_ORDER else len(_KINDS_IN_ORDER)
    return rank, note.fields.get("order", 0)


def _note_lines(found: Sequence[notes.Note], part: Part | None) -> list[NoteLine]:
    """The notes, each linked to the source line that it blames."""
    if part is None or not found:
        return [*map(NoteLine.of, found)]
    sources = source_lines(part)
    in_cell = {source.line: source for source in sources if source.file == part.file}
    by_text, links = {source.text: source for source in reversed(sources)}, Links(sources)

    def blamed(note: notes.Note) -> Source | None:
        own = in_cell.get(note.line or 0)
        return own if own is not None and own.text == note.source else by_text.get(note.source or "", own)

    return [NoteLine.of(note, links.of(blamed(note))) for note in found]


def _scope(found: Findings) -> str:
    """The part of the cell that the table and the counts describe; empty if that is the whole cell."""
    if found.stretch.repeats > 1:
        return f"one round of {found.stretch.label or 'the loop'}"
    return found.stretch.label if found.of_parts else ""


def parts(found: Findings) -> Content:
    """The Time tab's list of what ran before a loop, in it and after it."""
    rows = [
        (str(index), each.label, f"{each.repeats:,}", units.seconds(each.seconds))
        for index, each in enumerate(of_part.stretch for of_part in found.of_parts)
    ]
    late = [str(index) for index, part in enumerate(found.parts) if part.pending_stablehlo is not None]
    caption = f"The tabs describe part {found.main_index}, and report.parts has a report for each part."
    caption += f" Still compiling: part {units.listing(late)}." if late else ""
    return Content(caption, tables=[Table(("part", "code", "rounds", "time"), rows, 2)])


def _headline(part: Part) -> list[str]:
    if part.executable is None or part.cache is None:
        return ["not compiled" if part.pending_stablehlo is None else "still compiling"]
    if (lookup := part.cache.lookup).level is not None:
        return _HITS[lookup.level]
    reason = without_line_names(lookup.reason, "an array from ")
    if len(reason) > _MAX_REASON and "; " in reason:  # The Cache tab has all of it.
        return [f"{units.clip(reason.partition('; ')[0], _MAX_REASON)}, and more"]
    return [units.clip(reason, _MAX_REASON)]


def _summary(part: Part, counts: Counts, found: Findings) -> list[str]:
    said, work = [], units.count(counts.ops, "op")
    if part.executable is not None and part.cache is not None:
        said.append(cache.lookups(part.cache.stats))
        if part.executable.compiler != "xla":
            said.append(f"{part.executable.compiler} on {part.executable.compiled.device}")
        if not part.cache.lookup.hit and not any(found.new_rows):  # Otherwise the table has this time.
            said.append(f"compiled in {units.seconds(part.executable.compile_seconds)}")
    if counts.kernels is not None:
        work += f" → {units.count(counts.kernels, 'kernel')}"
    if counts.collectives is not None:
        work += f", {units.count(counts.collectives, 'collective')}"
    if scope := _scope(found):
        work += f" in {'one round' if found.stretch.repeats > 1 else scope}"
    said += [work, *_peak(part, counts, is_whole_cell=not scope)]
    if (verdict := checks.verdict_of(part)) is not None and verdict.sensitive:
        said.append(f"{units.listing(list(verdict.sensitive), 2)} sensitive to rounding")
    return said


def _peak(part: Part, counts: Counts, *, is_whole_cell: bool) -> list[str]:
    """The phrase on peak memory, if any peak is known."""
    ran, compiled, are_alike = conclusions.compared_peaks(part, counts, is_whole_cell=is_whole_cell)
    each = "" if counts.collectives is None else " per device"
    if ran is None:
        return [] if compiled is None else [f"peak {_size(compiled)}{each}"]
    if compiled is None:
        return [f"peak {_size(ran)} as it ran"]
    if are_alike:
        return [f"peak {_size(ran)}"]
    return [f"peak {_size(ran)} as it ran, {_size(compiled)}{each} as one program"]


def _size(peak: conclusions.Size) -> str:
    return ("at least " if peak.is_lower_bound else "") + units.size(peak.bytes)


class Views:
    """Makes the views of one part. A view's result is computed only if the view is rendered.

    Captions call the report `name`. Without one they call it `report`, and say how a cell binds that name.
    """

    def __init__(self, found: Findings, part: Part, name: str | None, *, is_of_a_part: bool) -> None:
        self._name, self._part = name, f".parts[{found.main_index}]" if is_of_a_part else ""
        self._links = functools.cache(lambda: Links(source_lines(part)))
        self._appearance = functools.cache(
            lambda: f"{render.appearance(part.program, part.executable)} {name} {self._part}"
        )
        self._has_costs = any(part.results.get(name) for name in ("profile", "memory"))  # They colour the graph.

    def of(
        self,
        name: str,
        title: str,
        result: Callable[[], Any],
        view: Callable[..., Content],
        *,
        is_open: bool,
        is_linked: bool = False,
        version: str | None = None,
    ) -> View:
        """A view of a result. With a `version` it depends only on that and on what was compiled, so a hit reuses it."""

        def make(has_pictures: bool) -> Content:
            try:
                made = view(result(), self._links()) if is_linked else view(result())
                return self._pastable(made.with_pictures() if has_pictures and made.with_pictures else made)
            except Exception as error:  # noqa: BLE001 (one view's failure must cost neither the report nor the cell)
                note = notes.failure(f"showing the {title} view", error)
                return Content(str(note), note.traceback, is_failure=True)

        is_reusable = version is not None and not self._has_costs
        appearance = (lambda: f"{self._appearance()} {version}") if is_reusable else None
        return View(name, title, Content(), is_open, make=make, appearance=appearance)

    def _pastable(self, content: Content) -> Content:
        """The content with this report's own name in its captions, so that the code in them works when pasted."""

        def name(match: re.Match[str]) -> str:
            is_of_the_cell = content.caption.startswith((".parts", ".account"), match.end())
            return (self._name or "report") + ("" if is_of_the_cell else self._part)

        caption, uses = _THE_REPORT.subn(name, content.caption)
        if uses and self._name is None:
            caption += " (Name it with -o report.)"
        sections = [dataclasses.replace(each, content=self._pastable(each.content)) for each in content.sections]
        return dataclasses.replace(content, caption=caption, sections=sections, with_pictures=None)

    @staticmethod
    def saying(name: str, title: str, sentence: str, *, is_open: bool) -> View:
        """A view with nothing but a sentence."""
        return View(name, title, Content(sentence), is_open, appearance=lambda: sentence)
