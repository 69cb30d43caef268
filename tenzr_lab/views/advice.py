"""The Advice tab: the patch as a diff, the reason for each change in it, and what else was tried."""

import textwrap

from tenzr_lab import units
from tenzr_lab.advice.notes import Advice, Advised, Tried
from tenzr_lab.advice.patch import Change
from tenzr_lab.views.page import DIFF_KINDS, CodeLine, Content, Section, Table

_WIDTH = 70
_METHOD = "Advice is a change that was run as it is shown, checked on this cell's values, and measured."
_OTHERS = {
    "does not pay": ("did not pay", "measured"),
    "too noisy to tell": ("too noisy to tell", "measured"),
    "differs": ("gave other results", "why"),
    "not measured": ("not measured", "why"),
}
"""For each outcome of a change that is not advice, the titles of the first and the last column of its table."""


def content(found: Advised) -> Content:
    sections = [] if found.patch is None else [*map(_diff, found.patch.changes)]
    sections += [_reason(note) for note in found.notes if isinstance(note, Advice)]
    sections += [_outside_the_patch(tried) for tried in found.others if tried.outcome not in _OTHERS]
    tables = [
        Table((first, "line", "change", last), [_row(tried) for tried in found.others if tried.outcome == outcome], 4)
        for outcome, (first, last) in _OTHERS.items()
    ]
    tables = [table for table in tables if table.rows]
    if found.patch is None:
        return Content(
            _METHOD if tables or sections else "No rule found a change to try.", tables=tables, sections=sections
        )
    sections += [Section("What else was tried", Content(tables=tables))] if tables else []
    return Content(f"With this patch: {found.summary} {_METHOD}", sections=sections)


def _diff(change: Change) -> Section:
    lines = str(change).split("\n")[3:]  # Without the two names of the file, and the header of the first hunk.
    listing = [CodeLine([(DIFF_KINDS.get(line[:1], ""), "…" if line[:1] == "@" else line, "")]) for line in lines]
    return Section(change.where, Content(listing=listing, to_copy=change.after), is_open=True)


def _reason(note: Advice) -> Section:
    facts, where = note.fields, "" if note.line is None else f"line {note.line}: "
    caption = f"{facts['reason']} Measured: {facts['figures']}, {facts['agreement']}{facts['but']}.{facts['caveat']}"
    return Section(f"{where}{facts['benefit']} ({note.rule})", Content(caption, code=textwrap.dedent(note.change)))


def _outside_the_patch(tried: Tried) -> Section:
    caption = "It changes the results, so it is not in the patch. It goes on top of the patch, if there is one."
    return Section(
        f"Not in the patch: {tried.rule}: {tried.remark}", Content(caption, sections=[*map(_diff, tried.changes)])
    )


def _row(tried: Tried) -> tuple[str, ...]:
    first, *more = tried.change.strip().splitlines() or [""]
    return tried.rule, str(tried.line or ""), units.clip(f"{first} …" if more else first, _WIDTH), tried.remark
