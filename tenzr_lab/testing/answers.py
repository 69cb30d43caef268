"""The code that answers an exercise: a cell without the lines in which the student checks the result."""

from __future__ import annotations

import ast
import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tenzr_lab.analysis.costs import eager_peak
from tenzr_lab.analysis.costs.live import Peak
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.summaries import summary
from tenzr_lab.analysis.summaries.totals import CountedPart, Figures
from tenzr_lab.cache.cache import Cache
from tenzr_lab.cache.lookup import Request, look_up
from tenzr_lab.capture.lifetimes import Lifetimes
from tenzr_lab.compat import sources
from tenzr_lab.compat.sources import Span
from tenzr_lab.findings import Findings
from tenzr_lab.introspect import parsing
from tenzr_lab.notes import Note
from tenzr_lab.program.ir import Op
from tenzr_lab.program.program import assemble
from tenzr_lab.program.source import Place

_SHOWING = ("print", "display", "pprint", "assert_allclose", "assert_array_equal")

Position = tuple[int, int]
"""A line and a column."""


def source_of(found: Findings) -> parsing.File | None:
    """The parsed cell or file that a report recorded; None if it explored a function, or has no program."""
    return parsing.file_named(found.parts[0].file) if found.parts and found.stretch.label else None


def assigned_in(node: ast.AST) -> list[str]:
    """The variables that some code assigns."""
    stored = (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return list(dict.fromkeys(stored))


@dataclasses.dataclass(frozen=True)
class Checks:
    """The statements of a cell that cannot have helped to make its result."""

    file: parsing.File
    showing: Sequence[Span]
    """Where each `print` and `assert` is."""
    end: Position | None
    """Where the last statement that assigns the result ends, if that is known."""

    def is_later(self, stack: sources.Traceback) -> bool:
        """Whether the call with this stack was made after the result had been assigned."""
        return self.end is not None and any(at >= self.end for is_top, at in self._positions(stack) if is_top)

    def made(self, origin: Place | Op | None) -> bool:
        """Whether an op or an array belongs to a check."""
        if origin is None:
            return False
        stack = origin.stack if isinstance(origin, Place) else origin.traceback
        positions = [at for _, at in self._positions(stack)]
        return self.is_later(stack) or any(s[:2] <= at < s[2:] for at in positions for s in self.showing)

    def caused(self, note: Note) -> bool:
        """Whether all of a note's line belongs to a check."""
        if note.line is None or not 0 < note.line <= len(self.file.lines):
            return False
        text = self.file.lines[note.line - 1]
        start = note.line, len(text) - len(text.lstrip())
        is_shown = ";" not in text and any(span[:2] <= start < span[2:] for span in self.showing)
        return is_shown or (self.end is not None and note.line > self.end[0])

    def _positions(self, stack: sources.Traceback) -> Iterator[tuple[bool, Position]]:
        """For each of a stack's frames in the cell, whether it is the top level, and where its call starts."""
        for code, offset in () if stack is None else sources.user_calls(stack):
            if code.co_filename == self.file.name:
                line, _, column, _ = list(code.co_positions())[offset // 2]
                yield sources.is_top_level(code), (line or 0, column or 0)


def checks_in(file: parsing.File, variables: Collection[str]) -> Checks:
    """Find a cell's checks. `variables` names the result's arrays, or is empty if some array has no name."""

    def only_shows(node: ast.AST) -> bool:
        is_call = isinstance(node, ast.Expr) and parsing.Site(file, node.value).callee in _SHOWING
        is_showing = is_call or isinstance(node, ast.Assert)
        return is_showing and not any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))

    ends = [parsing.span_of(node)[2:] for node in file.tree.body if not set(variables).isdisjoint(assigned_in(node))]
    is_known = ends and not any(isinstance(node, ast.Global) for node in file.parents)
    showing = [parsing.span_of(node) for node in file.parents if only_shows(node)]
    return Checks(file, showing, ends[-1] if is_known else None)


def without_checks(figures: Figures, found: Findings, checks: Checks) -> Figures:
    """A report's figures as they would be without the checks. A program that loses an output is compiled again."""
    programs = [kept for counted in figures.parts if (kept := _pruned(counted, checks)) is not None]
    read = {value.name for counted in programs if counted.live for value in counted.live.program.inputs}
    unread = {value.name for part in found.parts for value in part.program.inputs} - read
    histories = [_pruned_history(history, checks, unread) for history in found.parts[0].lifetimes]
    for index, counted in enumerate(programs):
        if counted.live is not None:
            live = dataclasses.replace(counted.live, lifetimes=histories, results={})
            programs[index] = dataclasses.replace(counted, live=live)
    # An earlier `print` may have compiled what the answer then used, so only later compiles are left out.
    own = [each for total in found.compiles or () if total.function for each in total.latest]
    later = Counter(each.function for each in own if each.function and checks.is_later(each.stack))
    compiles = figures.compiles and dict(Counter(figures.compiles) - later)
    notes = [note for note in figures.notes if not checks.caused(note)]
    return Figures(programs, 0, compiles, summary.why_incomplete(notes), notes, figures.environment)


def _pruned(counted: CountedPart, checks: Checks) -> CountedPart | None:
    """A part without the outputs that checks made; None if it has no others."""
    part = counted.live
    assert part is not None
    program = part.program
    dropped = {value for op in program.ops if checks.made(op) for value in op.outputs}
    kept = [(out.name, atom) for out, atom in zip(program.outputs, program.results, strict=True) if atom not in dropped]
    if len(kept) == len(program.outputs) or not kept:
        return counted if kept else None
    program = assemble({value: value for value in program.inputs}, program.ops, kept, program.settings)
    used = {*program.results, *(atom for op in program.ops for atom in op.inputs)}
    program = dataclasses.replace(program, inputs=tuple(value for value in program.inputs if value in used))
    # In a cache of its own, so that a check changes none of the counts that a lesson speaks of.
    request = Request(program, part.choice.compiler, part.choice.options, "answer")
    part = Part(program, part.choice, part.file, part.executable and look_up(Cache(), request)[0])
    return CountedPart.of(part, counted.label, counted.repeats)


def _pruned_history(history: Lifetimes, checks: Checks, unread: Collection[str]) -> Lifetimes:
    arrays = [array for array in history.arrays if not checks.made(array.origin) and array.name not in unread]
    moments = {array.start for array in arrays}
    return dataclasses.replace(history, arrays=arrays, calls={t: op for t, op in history.calls.items() if t in moments})


def peak_as_it_ran(figures: Figures) -> Peak | None:
    """The memory that the code itself needed; None where the compiled peak has to stand for it.

    The compiled peak is that of a program which the code never ran: XLA may hold all rounds of a Python loop at once.
    On several devices, though, only the compiled peak says what one device holds.
    """
    part = figures.parts[0].live if figures.parts else None
    if part is None or not part.lifetimes or any(counted.program.is_spread for counted in figures.parts):
        return None
    peak, is_settled = eager_peak.of_lifetimes(part.lifetimes, eager_peak.Calls(part.program.settings, part=part))
    return peak if is_settled or peak.bytes >= figures.total("peak_bytes") else None
