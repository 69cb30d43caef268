"""A cell of several parts: each takes the steps of a run, within one compile budget, and their findings are joined."""

import dataclasses
import math
from collections.abc import Sequence

from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays
from tenzr_lab.findings import Findings, Outcome
from tenzr_lab.notes import Note, attempt, is_still_compiling
from tenzr_lab.pipeline import calls
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.session import Session
from tenzr_lab.pipeline.steps import examine
from tenzr_lab.pipeline.subject import Subject

# Notes of these kinds qualify one part's figures. For a part that only sets up a loop, they would be noise.
_KINDS_LEFT_TO_THEIR_PART = ("no-inputs", "unrecorded")


def examine_each(session: Session, record: Record, subject: Subject, options: Options, begun: Findings) -> Outcome:
    """Take each part of a record through the steps: the main part first, and then the others, longest first."""
    main, records = len(record.before), [*record.before, dataclasses.replace(record, before=(), after=())]
    records += record.after
    if len(records) == 1 or subject.point:  # A point of a sweep has a row for one program.
        records, main = [records[main]], 0
    records, main = _as_jax_compiled(records, main, subject, options, begun_notes := list(begun.notes))
    begun = dataclasses.replace(begun, notes=begun_notes)
    options.limits.leave_time_to_draw(max(one.program.op_count if one.program else 0 for one in records))
    outcomes: dict[int, Outcome] = {}
    for index in sorted(range(len(records)), key=lambda i: (i != main, -records[i].stretch.seconds)):
        if index == main:
            outcomes[index] = examine(session, records[index], subject, options, begun)
        else:
            name = f"{subject.name} ({records[index].stretch.label})"
            other = dataclasses.replace(subject, name=name, origin=f"{subject.origin} part {index}", text=None)
            left = _options_of_other_part(options, list(outcomes.values()), len(records) - 1)
            outcomes[index] = examine(session, records[index], other, left, Findings())
    each = [outcomes[index] for index in range(len(records))]
    # Only these are kept for later, since a record holds arrays.
    stretches = [Findings(notes=one.notes, stretch=one.stretch) for one in records]

    def finish() -> Findings:
        return _joined([one.findings if one.finish is None else one.finish() for one in each], stretches, main)

    so_far = _joined([outcome.findings for outcome in each], stretches, main)
    is_late = any(outcome.finish is not None for outcome in each)
    return dataclasses.replace(each[main], findings=so_far, finish=finish if is_late else None)


def _as_jax_compiled(
    records: list[Record], main: int, subject: Subject, options: Options, found: list[Note]
) -> tuple[list[Record], int]:
    """The parts and the main part's index. A large jitted call becomes a part, unless a flag needs the whole."""
    is_usual = [choice.label for choice in options.choices] == [("xla", "")] and not options.target
    if not is_usual or subject.point or options.only:
        return records, main
    wants_whole = (
        options.has_compile_budget or options.compile_budget is None or options.time or "eager" in options.show
    )
    # Without its inputs the whole cannot be profiled, but the code's own calls have been.
    is_gone = any(arrays.is_deleted(data) for record in records for data in record.inputs)
    may_split = not wants_whole or (is_gone and "profile" in options.show)
    with attempt("finding JAX's own executables", found):
        groups = [calls.as_jax_compiled(record, subject.file, may_split=may_split) for record in records]
        longest = max(range(len(groups[main])), key=lambda index: groups[main][index].stretch.seconds)
        return [record for group in groups for record in group], sum(map(len, groups[:main])) + longest
    return records, main


def _options_of_other_part(options: Options, earlier: Sequence[Outcome], others: int) -> Options:
    """The options of a part other than the main one: the rest of the compile budget, and a share of the timing's."""
    budget, is_late = options.compile_budget, any(outcome.finish is not None for outcome in earlier)
    if budget is not None:
        parts = [part for outcome in earlier for part in outcome.findings.parts]
        compiled = [p.executable for p in parts if p.executable and p.cache and not p.cache.lookup.hit]
        spent = sum(executable.compile_seconds for executable in compiled if executable.compiled.borrowed_at is None)
        budget = 0.0 if is_late else max(0.0, budget - spent)
    # `--time` repeats the whole cell, which is done once. A compile in the background would distort any timing.
    time = False if is_late or options.time is False else None
    return dataclasses.replace(options, compile_budget=budget, budget=options.budget / others, time=time)


def _joined(each: Sequence[Findings], recorded: Sequence[Findings], main: int) -> Findings:
    """The findings of the whole cell, from those of each part. All parts show the cache as the last one left it."""
    each = [dataclasses.replace(found, stretch=one.stretch) for found, one in zip(each, recorded, strict=True)]
    if len(each) == 1:
        return each[0]
    states = [part.cache for found in each for part in found.parts if part.cache is not None]
    latest = max(states, key=lambda state: state.stats.hits + state.stats.misses, default=None)
    joined: list[Note] = []
    for index, (found, seconds) in enumerate(zip(each, _seconds(each), strict=True)):
        (part,) = found.parts
        if part.cache is not None and latest is not None:
            cache = dataclasses.replace(part.cache, stats=latest.stats, recent=latest.recent)
            part = dataclasses.replace(part, cache=cache)
        stretch = dataclasses.replace(found.stretch, seconds=seconds)
        each[index] = dataclasses.replace(found, parts=(part,), stretch=stretch)
        joined += [
            note
            for note in found.notes
            if index == main or note.kind not in _KINDS_LEFT_TO_THEIR_PART or _is_among(note, recorded[index].notes)
        ]
    late = [note for note in joined if is_still_compiling(note)]
    first_late = max(late, key=lambda note: note.fields["budget"], default=None)
    notes = tuple(note for note in dict.fromkeys(joined) if note not in late or note == first_late)
    parts = [found.parts[0] for found in each]
    return dataclasses.replace(each[main], parts=tuple(parts), main_index=main, of_parts=tuple(each), notes=notes)


def _is_among(note: Note, others: Sequence[Note]) -> bool:
    return any(note.message == other.message for other in others)


def _seconds(each: Sequence[Findings]) -> list[float]:
    """How long each part took. If a later part waited for an earlier part's device work, that time is moved back."""
    seconds = [found.stretch.seconds for found in each]
    for index, found in enumerate(each):
        row = found.parts[0].row
        running = 0.0 if row is None or math.isnan(row.jit_s) else row.jit_s * found.stretch.repeats
        for later in range(index + 1, len(each)):
            moved = min(seconds[later], max(0.0, running - seconds[index]))
            seconds[index], seconds[later] = seconds[index] + moved, seconds[later] - moved
        seconds[index] = max(seconds[index], running)  # The rest ran after the cell's last line.
    return seconds
