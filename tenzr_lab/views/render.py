"""Rendering a page as text, or as HTML that needs no kernel and no network. A hit reuses the rendered views."""

import base64
import dataclasses
import functools
import gzip
import html
import importlib.resources
import itertools
import re
import sys
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenzr_lab import memos
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.introspect.collector import collector_paused
from tenzr_lab.program.ir import Body, digest
from tenzr_lab.program.program import Program
from tenzr_lab.views import glossary
from tenzr_lab.views.page import Bar, CodeLine, Content, Link, NoteLine, Page, Table, View, meanwhile, tint

_HEAVY = 6000  # A view with this many characters of HTML is compressed.
_PLAIN_LINES = 600  # The most lines of one listing in text, and in HTML that needs no script.
_MAX_CHARACTERS = 16 * 10**6  # The most characters of rendered views that are kept for reuse.
_BAR_WIDTH = 18
_PIECES = {
    "": "{}",
    "gutter": "<em>{} │ </em>",
    "type": "<i>{}</i>",
    "added": '<span style="background-color:rgba(34,197,94,0.2)">{}</span>',
    "removed": '<span style="background-color:rgba(239,68,68,0.18)">{}</span>',
}
_NOT_IN_A_URL = re.compile(r"""[^\w =:/,;()'"<>\[\].~-]+""", re.ASCII)

_rendered = memos.Table[str](_MAX_CHARACTERS, lambda text: len(text) + 1000)


def appearance(program: Program, executable: Executable | None) -> str:
    """A digest of all that the views of a program's stages show. A key alone leaves out the names and the lines."""
    parts = [program.key]
    if executable is not None:
        parts += [executable.key, str(hash((executable.stablehlo, executable.compiled.optimised_text())))]
    return digest(ascii(parts), _naming(program)[0])


@memos.by_identity
def _naming(code: Program | Body) -> tuple[str, list[str]]:
    """A digest of the names and lines in a program or a body, and their files in order of first use."""
    # An edit gives a cell a new file name, which is never shown. Only which lines share a file is.
    files: dict[str, int] = {}
    parts: list[object] = [value.name for value in (*code.inputs, *(code.outputs if isinstance(code, Program) else ()))]
    for op in code.ops:
        operator, source = op.operator, op.source
        parts += operator.name, operator.call.params.get("name"), [value.name for value in op.outputs]
        if source is not None:
            function = "" if source.function.startswith("<") else source.function
            parts += files.setdefault(source.file, len(files)), source.line, function, source.text
        for body in operator.bodies:
            inner = _naming(body)
            parts.append((body.name, inner[0], [files.setdefault(file, len(files)) for file in inner[1]]))
    return digest(ascii(parts)), list(files)


def _render_once(view: View, medium: str, render: Callable[[Content], str], *, has_pictures: bool) -> str:
    """Render a view, or reuse the text of one that looked the same. Only text is kept, so no executable stays alive."""
    if view.appearance is None:
        return render(view.shown(has_pictures=has_pictures))
    key = (medium, view.name, view.appearance())
    if (text := _rendered.get(key)) is None:
        text = render(content := view.shown(has_pictures=has_pictures))
        if not content.has_failure and len(text) <= _MAX_CHARACTERS // 2:  # A view that failed may work next time.
            _rendered.put(key, text)
    return text


@functools.cache
def template(name: str) -> Any:
    return _environment().get_template(name)


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tenzr_lab.views"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(image=_image, lines=_lines, rows=_rows, explained=glossary.explained)
    environment.globals["asset"] = _asset
    return environment


@functools.cache
def _asset(name: str) -> str:
    """A script or a style sheet. It goes into every report, so its comments and indentation are dropped."""
    text = importlib.resources.files("tenzr_lab.views").joinpath("templates", name).read_text("utf-8")
    return re.sub(r"(?m)^\s*(?://.*\n|/\*.*\*/\n)?\s*", "", text)


def _image(svg: str) -> str:
    """An SVG as the source of an image, which an untrusted notebook keeps though it strips inline SVG."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()


def _rows(table: Table, has_tooltips: bool) -> str:
    """The head and the body of a table as HTML. Every hit makes several tables, and a template is slower."""
    escape = glossary.explained if has_tooltips else html.escape

    def cells(row: Sequence[str], tag: str, start: str, of_figures: str) -> str:
        styles = itertools.chain(["left"] * table.text_columns, itertools.repeat(of_figures))
        pairs = zip(row, styles, strict=False)
        return "".join([f'<{start} style="text-align: {style}">{escape(str(c))}</{tag}>\n' for c, style in pairs])

    header, body = cells(table.header, "th", 'th scope="col"', "right"), []
    for index, row in enumerate(table.rows):
        links = table.links[index] if table.links else ()
        marks = f' class="{_classes(links)}"' if links else ""
        marks += f' style="{_background(links[0])}"' if len(links) == 1 else ""
        body.append(f"<tr{marks}>\n{cells(row, 'td', 'td', 'right; white-space: nowrap')}</tr>\n")
    return f"<thead><tr>\n{header}</tr></thead>\n<tbody>\n{''.join(body)}</tbody>"


def _classes(links: Sequence[Link]) -> str:
    return " ".join([f"tz-s{link}" for link in links])


def _background(link: Link) -> str:
    """The style that tints a source line. It is translucent, so that it suits a light and a dark theme."""
    return "background-color:rgba({},{},{},0.14)".format(*tint(link))


def _gutter_width(listing: Sequence[CodeLine]) -> int:
    return max((len(line.gutter) for line in listing), default=0)


def _lines(listing: Sequence[CodeLine], most: int | None) -> str:
    """The lines of a listing as HTML. There can be thousands, and a template takes five times as long."""
    width, piece = _gutter_width(listing), functools.cache(_piece)

    @functools.cache
    def start(gutter: str, *links: Link) -> str:
        marks = f' class="{_classes(links)}" style="{_background(links[0])}"' if links else ""
        return f"<span{marks}>{_piece('gutter', gutter.ljust(width), '') if width else ''}"

    found: list[str] = []
    for pieces, gutter, links in listing[:most]:
        found += start(gutter, *links), *itertools.starmap(piece, pieces), "\n</span>"
    return "".join(found)


def _piece(kind: str, text: str, meaning: str) -> str:
    text = html.escape(text)
    if kind == "op":
        return f'<b title="{html.escape(meaning)}">{text}</b>' if meaning else f"<b>{text}</b>"
    return _PIECES[kind].format(text)


def _insides(page: Page) -> dict[str, str]:
    """The HTML in each view, by its name. The graph goes first, and the others are made while Graphviz lays it out."""
    inside = functools.cache(lambda index: _inside(page.views[index]))
    graphs = [index for index, view in enumerate(page.views) if view.name == "graph"]
    others = (index for index in range(len(page.views)) if index not in graphs)
    with meanwhile(lambda: [*map(inside, others)]):
        for index in graphs:
            inside(index)
    return {view.name: inside(index) for index, view in enumerate(page.views)}


def _inside(view: View) -> str:
    return _render_once(view, f"html {view.is_open}", functools.partial(_packed_if_heavy, view), has_pictures=True)


def _packed_if_heavy(view: View, content: Content) -> str:
    """A view's HTML. A large view is compressed, and the page's script unpacks it when the reader opens it.

    An untrusted notebook drops scripts, so the source and the views that were asked for also stay as plain HTML.
    """
    parts = template("parts.html").module
    whole = str(parts.content(content, view.title))
    if len(whole) < _HEAVY or content.has_failure or any(section.is_pane for section in content.sections):
        return whole
    is_kept = view.is_open or view.name in ("source", "graph")
    if view.name == "graph":
        content = dataclasses.replace(content, sections=())  # Without a script, only the overview is of use.
    plain = str(parts.content(content, view.title, _PLAIN_LINES) if is_kept else parts.left_out(view.name))
    if plain == whole:
        return whole
    # Base64 would hide a picture's repetition from gzip.
    whole = re.sub(r'(?<= src="data:image/svg\+xml);base64,([^"]*)', _percent_encoded, whole)
    packed = base64.b64encode(gzip.compress(whole.encode(errors="replace"), 6, mtime=0)).decode()
    return f'{plain}<script type="application/gzip">{packed}</script>'


def _percent_encoded(picture: re.Match[str]) -> str:
    text = _NOT_IN_A_URL.sub(lambda run: urllib.parse.quote(run[0], safe=""), base64.b64decode(picture[1]).decode())
    return "," + text.replace('"', "%22")


def as_html(page: Page) -> str:
    """The page as a fragment of HTML, for a notebook."""
    with collector_paused():
        return template("report.html").render(page=page, insides=_insides(page))


def as_document(page: Page) -> str:
    """The page as a whole HTML file."""
    return template("document.html").render(page=page, insides=_insides(page))


def as_text(page: Page) -> str:
    verdict = f"Cache {page.status}{': ' if page.headline else ' · '}" if page.status else ""
    status = verdict + " · ".join([*page.headline, *page.summary])
    table = [*(table_lines(page.timings) if page.timings else ()), *page.footnotes]
    blocks = [
        [_bar_line(page.bar) if page.bar else status],
        [_note_line(note, page.place_of_note(i)) for i, note in enumerate(page.notes)],
    ]
    blocks += [[*table, status] if page.bar else table, [" | ".join(page.tabs)] if len(page.tabs) > 1 else []]
    for view in page.views:
        if view.is_open:
            inside = _render_once(view, "text", lambda content: "\n".join(content_lines(content)), has_pictures=False)
            blocks.append([f"▾ {view.title}", inside])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _note_line(note: NoteLine, place: str) -> str:
    start = f"! {place}   " if place else "! "
    return start + note.message + (" (the note has a .traceback)" if note.traceback else "")


def _bar_line(bar: Bar) -> str:
    ends = itertools.accumulate((share.fraction for share in bar.named), initial=0.0)
    spans = itertools.pairwise(round(end * _BAR_WIDTH) for end in ends)
    blocks = "".join(block * (end - start) for block, (start, end) in zip("█░▒▓", spans, strict=False))
    return f"{bar.title}  [{blocks:<{_BAR_WIDTH}.{_BAR_WIDTH}}]  {' · '.join(share.label for share in bar.named)}"


def content_lines(content: Content) -> Iterator[str]:
    if content.code:
        yield content.code
    if content.listing is not None:
        width = _gutter_width(content.listing)
        for line in content.listing[:_PLAIN_LINES]:
            yield (f"{line.gutter:<{width}} │ " if width else "") + "".join(text for _, text, _ in line.pieces)
        if (rest := len(content.listing) - _PLAIN_LINES) > 0:
            yield f"… and {rest:,} more lines"
    for table in content.tables:
        yield from (*table_lines(table), "")
    for section in content.sections:
        yield from (f"· {section.title}", *content_lines(section.content))
    if content.caption:
        yield content.caption


def table_lines(table: Table) -> Iterator[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        yield "   ".join(c.ljust(w) if i < table.text_columns else c.rjust(w) for i, (c, w) in cells).rstrip()


_ASCII = {"↑": "Up", "↓": "Down", "→": "->", "←": "<-", "▾": "v", "▴": "^", "…": "...", "µ": "u"}
_ASCII |= {"≤": "<=", "≥": ">=", "≈": "~", "±": "+/-", "×": "x", "÷": "/"}
_ASCII |= {"·": "|", "│": "|", "█": "#", "▒": "=", "▓": "%", "░": "."} | dict.fromkeys("–—−─", "-")


def printable(text: str) -> str:
    """The text, with a stand-in for each character that standard output cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    missing = (character for character in set(text) if not character.encode(encoding, "ignore"))
    return text.translate({ord(character): _stand_in(character) for character in missing})


def _stand_in(character: str) -> str:
    if character in _ASCII:
        return _ASCII[character]
    if unicodedata.name(character, "").startswith("BOX DRAWINGS"):
        return "+"
    return character.encode("ascii", "backslashreplace").decode()
