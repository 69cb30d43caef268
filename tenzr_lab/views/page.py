"""The page: the one model that a report's text and HTML are rendered from, and that a saved report stores.

So the classes from `Table` to `Page` are part of the saved format (`docs/saving.md`), and a new field needs a default.
The limits in their annotations are checked only when a file is loaded, and `untrusted.py` has the other checks.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from tenzr_lab.notes import Note
from tenzr_lab.program.source import Source, place
from tenzr_lab.units import clip

TITLES = {"program": "Program", "stablehlo": "StableHLO", "hlo": "Optimised HLO"}
TABS = {
    "Explorer": ("source", "program", "stablehlo", "hlo", "fusion", "code", "passes"),
    "Graph": ("graph",),
    "Time": ("account", "parts", "timings", "profile"),
    "Memory": ("memory",),
    "Numerics": ("agreement", "numerics"),
    "Cache": ("cache", "eager", "compiles"),
}
"""The views in each tab. Any other view has a tab of its own, after these."""

_MAX_LINKS = 2000
_MAX_NAMED_SHARES = 4  # More labels would not fit on the bar's one line.
# Blue, amber, violet, cyan, grey and orchid. Red and green would read as a diff.
_TINTS = ((59, 130, 246), (245, 180, 11), (139, 92, 246), (6, 182, 212), (130, 130, 140), (217, 70, 239))

Link = Annotated[int, Meta(ge=0, lt=_MAX_LINKS)]
"""The number that marks one source line wherever the page shows it, and that chooses its tint. 0 is a link too."""
Name = Annotated[str, Meta(pattern=r"\A[a-z0-9_]*\Z")]
"""A word that goes into an HTML attribute."""
PieceKind = Literal["", "op", "type", "added", "removed"]
Piece = tuple[PieceKind, str, str]
"""A piece of a line of code: its kind, its text and its tooltip."""
DIFF_KINDS: dict[str, PieceKind] = {"+": "added", "-": "removed"}


class Links:
    """Gives a link to each of the first source lines that the ops come from."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources[:_MAX_LINKS]
        self._links = {place(source): link for link, source in enumerate(self.sources)}

    def of(self, source: Source | None) -> Link | None:
        return self._links.get(place(source))

    def all(self, sources: Iterable[Source | None]) -> list[Link]:
        return [link for source in sources if (link := self.of(source)) is not None]


def tint(link: Link) -> tuple[int, int, int]:
    """The red, green and blue of a source line's colour."""
    return _TINTS[link % len(_TINTS)]


def label(source: Source) -> str:
    """`line 3` for a line of the cell, and `loss:3` for a line in a function."""
    return f"line {source.line}" if source.function.startswith("<") else f"{clip(source.function, 10)}:{source.line}"


def without_line_names(text: str, prefix: str) -> str:
    """Replace `<line 3 #2>`, which is the program's name for an unnamed array, with the prefix and `line 3`."""
    return re.sub(r"<((?:\S+ )?line \d+)(?: #\d+)?>", lambda name: prefix + name[1], text)


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """How many of the leading columns are text. The others are figures, aligned right."""
    links: Sequence[Sequence[Link]] = ()
    """If given, the source lines of each row."""


class CodeLine(NamedTuple):
    pieces: Sequence[Piece]
    gutter: str = ""
    links: Sequence[Link] = ()


@dataclasses.dataclass(frozen=True)
class Content:
    """The inside of a view. Every field is optional."""

    caption: str = ""
    code: str = ""
    tables: Sequence[Table] = ()
    svg: str = ""
    is_graph: bool = False
    listing: Sequence[CodeLine] | None = None
    sections: Sequence[Section] = ()
    is_failure: bool = False
    is_copyable: bool = False
    """Whether `code` has a button that copies it. Only files from an earlier release have this."""
    to_copy: str = ""
    """A whole cell or file, for a button to copy. It is never saved."""
    with_pictures: Callable[[], Content] | None = None
    """Makes the content that HTML shows instead, so that text never waits for a picture. It is never saved."""

    @property
    def has_failure(self) -> bool:
        return self.is_failure or any(section.content.has_failure for section in self.sections)


@dataclasses.dataclass(frozen=True)
class Section:
    """A part of a view that the reader can fold."""

    title: str
    content: Content
    link: Link | None = None
    """For a drawing of one source line, that line. Only files from an earlier release have this."""
    stage: Name = ""
    """For the graph or the listing of a stage, the stage's name. The explorer offers such a listing as a pane."""
    is_open: bool = False

    @property
    def is_pane(self) -> bool:
        return bool(self.stage) and self.content.listing is not None


@dataclasses.dataclass(frozen=True)
class View:
    name: Name
    """The view's name in `--show`."""
    title: str
    content: Content
    is_open: bool = False
    as_text: Content | None = None
    """The content for text, if it differs from that for HTML."""
    make: Callable[[bool], Content] | None = None
    """If given, it makes the content only when the view is rendered, with or without pictures. It is never saved."""
    appearance: Callable[[], str] | None = None
    """If given, it returns a key that changes whenever the content does. It is never saved."""

    def shown(self, *, has_pictures: bool) -> Content:
        """The content for HTML, or without pictures, for text."""
        if self.make is not None:
            return self.make(has_pictures)
        return self.content if has_pictures else self.as_text or self.content

    def finished(self) -> View:
        """The same view as plain data, which can be saved. This draws its pictures."""
        content = self.shown(has_pictures=True)
        as_text = self.shown(has_pictures=False) if self.is_open else content
        return View(self.name, self.title, content, self.is_open, None if as_text == content else as_text)


class Share(NamedTuple):
    label: str
    fraction: Annotated[float, Meta(ge=0, le=1)]
    rgb: Annotated[str, Meta(pattern=r"\A[0-9]{1,3}, [0-9]{1,3}, [0-9]{1,3}\Z")]


class Bar(NamedTuple):
    """A line that shows the shares of a whole, largest first."""

    title: str
    shares: Sequence[Share]
    remark: str
    """The title's tooltip."""

    @property
    def named(self) -> Sequence[Share]:
        """The shares whose labels fit on the line."""
        return self.shares[:_MAX_NAMED_SHARES]


class NoteLine(NamedTuple):
    """A note as the first screen shows it."""

    kind: str
    line: int | None
    message: str
    traceback: str
    link: Link | None
    """The source line that the note blames."""

    @classmethod
    def of(cls, note: Note, link: Link | None = None) -> NoteLine:
        return cls(note.kind, note.line, note.message, note.traceback, link)


@dataclasses.dataclass(frozen=True)
class Page:
    status: Literal["HIT", "MISS", ""]
    """Empty if nothing was compiled."""
    headline: Sequence[str]
    """Phrases that say what the cache did. After a miss, the reason comes first."""
    bar: Bar | None = None
    parts: str = ""
    """A first footnote, which only files from an earlier release have. Loading moves it to `footnotes`."""
    summary: Sequence[str] = ()
    """The figures, which go on the headline's line."""
    notes: Sequence[NoteLine] = ()
    timings: Table | None = None
    footnotes: Sequence[str] = ()
    views: Sequence[View] = ()
    note_places: Sequence[str] = ()
    """For a script, the `file:line` of each note, to be shown in place of its line."""

    def place_of_note(self, index: int) -> str:
        if self.note_places:
            return self.note_places[index]
        return "" if (line := self.notes[index].line) is None else f"line {line}"

    @property
    def tabs(self) -> dict[str, list[View]]:
        """The views of each tab, by the tab's title."""
        by_name = {view.name: view for view in self.views}
        tabs = {title: [by_name.pop(name) for name in names if name in by_name] for title, names in TABS.items()}
        for view in by_name.values():
            tabs.setdefault(view.title, []).append(view)
        return {title: views for title, views in tabs.items() if views}


_other_work: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar("other work")


@contextlib.contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Within this block, a view that has to wait for another process does `work` first."""
    token = _other_work.set(work)
    try:
        yield
    finally:
        _other_work.reset(token)


def do_other_work() -> None:
    """Do the work that `meanwhile` has offered, if any. While it runs, no work is on offer."""
    work = _other_work.get(lambda: None)
    with meanwhile(lambda: None):
        work()
