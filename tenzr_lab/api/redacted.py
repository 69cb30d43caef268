"""A saved report without the user's data, tracebacks and home folder. Every saved report goes through here."""

import dataclasses
import functools
import html
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tenzr_lab.analysis.summaries import redaction
from tenzr_lab.analysis.summaries.redaction import Redactor
from tenzr_lab.api.saved import File, SavedNote, SavedReport, SavedTable, Scalar
from tenzr_lab.views import explorer
from tenzr_lab.views.page import CodeLine, Content, Page, Table, View

_KINDS_THAT_QUOTE_NO_VALUE = ("loop", "memory", "target", "constant", "no-inputs")
_COLUMNS_OF_PROSE = ("reason", "why", "error", "remark")
_STAGE_OF_LISTINGS = {"program": "program", "stablehlo": "stablehlo", "hlo": "hlo", "passes": "hlo"}
_NODE_TITLE = re.compile(r"(?<=>)(?:#\d+\s*(?:&#160;)?)?[^\s(<]+\([^<]*(?=</text>)")
_NO_CODE = "A saved report leaves this code out, since it holds the values of constants that are not in the source."


def of_file(file: File) -> File:
    file = _without_home(file)
    entries = [file.report, *file.parts]
    programs = [entry.program for entry in entries if entry.program is not None]
    redactor = Redactor(programs, (text for entry in entries for text in _other_source(entry)))
    # A compiler is given only the StableHLO, so the machine code has a secret constant only if the StableHLO has.
    modules = (redaction.without_values(program).listings.get("stablehlo", ()) for program in programs)
    hides_code = any(map(redaction.hides_constants, modules))
    report, *parts = (_entry(entry, redactor, hides_code) for entry in entries)
    return replace(file, report=report, parts=parts)


def _other_source(entry: SavedReport) -> Iterator[str]:
    """The other text whose numbers may be shown: blamed lines, the first screen's row labels, and a sweep's points."""
    yield from (note.source or "" for note in entry.notes)
    if (shown := entry.page.timings) is not None:
        yield from (cell for row in shown.rows for cell in row[: shown.text_columns])
    if (table := entry.tables.get("timings")) is not None:
        yield from (str(row[axis]) for row in table.records() for axis in table.axes if row.get(axis) is not None)


def _without_home(value: Any) -> Any:
    if isinstance(value, str):
        return redaction.without_home(value) if "/" in value or "\\" in value else value
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(map(_without_home, value))  # A NamedTuple has `_make`.
    if isinstance(value, dict):
        return dict(map(_without_home, value.items()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_without_home(vars(value)))
    return value


def _entry(entry: SavedReport, redactor: Redactor, hides_code: bool) -> SavedReport:
    lookup = entry.lookup
    return replace(
        entry,
        program=entry.program and redaction.without_values(entry.program),
        patch=re.sub(r"(?m)^\+(?!\+\+ ).*", lambda added: redactor.op(added[0]), entry.patch),
        incomplete=redactor.prose(entry.incomplete),
        lookup=None if lookup is None else replace(lookup, reason=redactor.prose(lookup.reason)),
        notes=[_note(note, redactor) for note in entry.notes],
        tables={name: _frame(table, redactor) for name, table in entry.tables.items()},
        page=_page(entry.page, redactor, [note.fields.get("fix") for note in entry.notes], hides_code),
    )


def _message(kind: str, text: str, redactor: Redactor, fixes: Sequence[object]) -> str:
    """A note's text without the user's values. It may end with one of the `fixes`, whose numbers are not data."""
    if kind in _KINDS_THAT_QUOTE_NO_VALUE:
        return text
    if kind == "advice":
        return _in_backticks(text, redactor)
    fix = next((fix for fix in fixes if isinstance(fix, str) and fix and text.endswith(fix)), "")
    return redactor.prose(text.removesuffix(fix)) + fix


def _in_backticks(text: str, redactor: Redactor) -> str:
    return re.sub(r"`[^`]*`", lambda code: redactor.op(code[0]), text)


def _note(note: SavedNote, redactor: Redactor) -> SavedNote:
    hide = functools.partial(_message, note.kind, redactor=redactor, fixes=[note.fields.get("fix")])
    message, fields = hide(note.message), dict[str, Scalar]()
    for name, value in note.fields.items():
        if isinstance(value, str):
            fields[name] = redactor.op(value) if name == "change" else hide(value)
        elif note.kind == "advice" or message == note.message or isinstance(value, bool):
            fields[name] = value
    return replace(note, message=message, traceback="", fields=fields)


def _in_columns(
    header: Sequence[str], rows: Sequence[Sequence[Any]], names: Sequence[str], hide: Callable[[str], str]
) -> Any:
    """The rows, with `hide` applied to the text in the named columns."""
    return [
        [
            hide(cell) if name in names and isinstance(cell, str) else cell
            for name, cell in zip(header, row, strict=True)
        ]
        for row in rows
    ]


def _frame(table: SavedTable, redactor: Redactor) -> SavedTable:
    header = [name for name, _ in table.columns]
    return replace(table, rows=_in_columns(header, table.rows, _COLUMNS_OF_PROSE, redactor.prose))


def _page(page: Page, redactor: Redactor, fixes: Sequence[object], hides_code: bool) -> Page:
    def view(each: View) -> View:
        if each.name == "code" and hides_code:
            return replace(each, content=Content(_NO_CODE, tables=each.content.tables), as_text=None)
        as_text = each.as_text and _content(each.as_text, each.name, redactor)
        return replace(each, content=_content(each.content, each.name, redactor), as_text=as_text)

    return replace(
        page,
        headline=[*map(redactor.prose, page.headline[:1]), *page.headline[1:]],  # The reason for a miss comes first.
        notes=[
            note._replace(message=_message(note.kind, note.message, redactor, fixes), traceback="")
            for note in page.notes
        ],
        footnotes=[*map(redactor.prose, page.footnotes)],
        views=[*map(view, page.views)],
    )


def _content(content: Content, view: str, redactor: Redactor) -> Content:
    if content.is_failure:
        return Content(redactor.prose(content.caption), is_failure=True)  # Its code is a traceback.
    caption, code, listing = content.caption, content.code, content.listing
    if view == "advice":
        caption, code = _in_backticks(caption, redactor), redactor.op(code)
    elif view == "timings":
        caption = redactor.prose(caption)
    elif view == "cache":
        reason, newline, rest = code.partition("\n")
        code = redactor.prose(reason) + newline + rest
    if listing is not None and (stage := _STAGE_OF_LISTINGS.get(view)):
        listing = [_line(line, stage, redactor) for line in listing]
    return replace(
        content,
        caption=caption,
        code=code,
        listing=listing,
        tables=[_table(table, view, redactor) for table in content.tables],
        svg=_graph(content.svg, redactor) if view == "graph" else content.svg,
        to_copy="",
        sections=[replace(each, content=_content(each.content, view, redactor)) for each in content.sections],
    )


def _table(table: Table, view: str, redactor: Redactor) -> Table:
    # An entry of the cache is named after a line of its cell, which may be another than this report's.
    prose = {"cache": ("name",), "compiles": _COLUMNS_OF_PROSE, "advice": _COLUMNS_OF_PROSE}.get(view, ())
    rows = _in_columns(table.header, table.rows, prose, redactor.prose)
    return replace(table, rows=_in_columns(table.header, rows, ("change",), redactor.op))


def _line(line: CodeLine, stage: str, redactor: Redactor) -> CodeLine:
    text = "".join(text for _, text, _ in line.pieces)
    if (hidden := redactor.line(stage, text)) == text:
        return line
    return line._replace(pieces=[(line.pieces[0][0], hidden, "")] if len(line.pieces) == 1 else explorer.pieces(hidden))


def _graph(svg: str, redactor: Redactor) -> str:
    """A graph without the constants in the titles of its nodes, as in `mul(·, 2.5)`."""

    def title(match: re.Match[str]) -> str:
        text = html.unescape(match[0])
        return match[0] if (hidden := redactor.op(text)) == text else html.escape(hidden)

    return _NODE_TITLE.sub(title, svg)
