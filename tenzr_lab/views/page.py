"""The one model that a report's text and HTML are rendered from, with a tint for each source line."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tenzr_lab.notes import Note
from tenzr_lab.program.source import Source, place
from tenzr_lab.units import clip

MAX_LINKS = 2000
_MAX_NAMED_SHARES = 4
# Blue, amber, violet, cyan, grey and orchid. Red and green would read as a diff.
_TINTS = ((59, 130, 246), (245, 180, 11), (139, 92, 246), (6, 182, 212), (130, 130, 140), (217, 70, 239))


class Link(NamedTuple):
    """The number and the colour that mark one source line."""

    number: int
    rgba: str
    """Translucent, for any background."""
    hex: str
    """Opaque, for a graph."""


class Links:
    """Gives a link to each of the first `MAX_LINKS` source lines that the ops come from."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources[:MAX_LINKS]
        self._links = {place(source): link(number) for number, source in enumerate(self.sources)}

    def of(self, source: Source | None) -> Link | None:
        return self._links.get(place(source))

    def all(self, sources: Iterable[Source | None]) -> list[Link]:
        return [found for source in sources if (found := self.of(source))]


def label(source: Source) -> str:
    return f"line {source.line}" if source.function.startswith("<") else f"{clip(source.function, 10)}:{source.line}"


def without_line_names(text: str, prefix: str) -> str:
    """An array that has no name is called `<line 3 #2>` in the program. This writes the prefix and `line 3`."""
    return re.sub(r"<((?:\S+ )?line \d+)(?: #\d+)?>", lambda name: prefix + name[1], text)


def link(number: int) -> Link:
    rgb = _TINTS[number % len(_TINTS)]
    on_white = "".join(f"{round(255 - (255 - part) * 0.26):02x}" for part in rgb)
    return Link(number, "rgba({},{},{},0.14)".format(*rgb), f"#{on_white}")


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


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """How many of the leading columns are text. The others are figures, aligned right."""
    links: Sequence[Sequence[Link]] = ()
    """If given, the source lines of each row."""


class CodeLine(NamedTuple):
    parts: Sequence[tuple[str, str, str]]
    """Each piece's kind (`op`, `type`, `added`, `removed` or none), text and explanation."""
    gutter: str = ""
    links: Sequence[Link] = ()


@dataclasses.dataclass(frozen=True)
class Code:
    lines: Sequence[CodeLine]

    @property
    def gutter_width(self) -> int:
        return max((len(line.gutter) for line in self.lines), default=0)


@dataclasses.dataclass(frozen=True)
class Content:
    """What is inside a view. Each piece is optional."""

    caption: str = ""
    code: str = ""
    tables: Sequence[Table] = ()
    svg: str = ""
    is_graph: bool = False
    listing: Code | None = None
    parts: Sequence[Section] = ()
    is_failure: bool = False
    is_copyable: bool = False
    """Whether `code` has a button that copies it."""
    to_copy: str = ""
    """A whole cell or file, for a button to copy. Saved reports leave it out."""
    with_pictures: Callable[[], Content] | None = None
    """What HTML shows instead, so that text never waits for a picture to be drawn."""

    @property
    def is_whole(self) -> bool:
        return not self.is_failure and all(part.content.is_whole for part in self.parts)


class Section(NamedTuple):
    """Something folded inside a view."""

    title: str
    content: Content
    link: Link | None = None
    """For a drawing of one source line, that line."""
    stage: str = ""
    """For the graph or the listing of a stage, its name. The explorer offers such a listing as a pane."""
    is_open: bool = False

    @property
    def is_pane(self) -> bool:
        return bool(self.stage) and self.content.listing is not None


@dataclasses.dataclass(frozen=True)
class View:
    name: str
    """What `--show` calls it."""
    title: str
    is_open: bool
    content: Callable[[], Content]
    """Called only if the view is rendered."""
    as_text: Callable[[], Content] | None = None
    """What text shows in place of a picture."""
    appearance: Callable[[], str] | None = None
    """If given, the content is the same whenever this is."""


_other_work: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar("other work")


@contextlib.contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Offer work to any view in here that has to wait for another process."""
    token = _other_work.set(work)
    try:
        yield
    finally:
        _other_work.reset(token)


def do_other_work() -> None:
    """Do what `meanwhile` has offered, if anything."""
    work = _other_work.get(tuple)
    with meanwhile(tuple):
        work()


class Share(NamedTuple):
    label: str
    fraction: float
    rgb: str


class Bar(NamedTuple):
    """A line that shows the shares of a whole, largest first."""

    title: str
    shares: Sequence[Share]
    remark: str
    """The tooltip of its title."""

    @property
    def named(self) -> Sequence[Share]:
        """The shares whose labels fit on the line."""
        return self.shares[:_MAX_NAMED_SHARES]


@dataclasses.dataclass(frozen=True)
class Page:
    status: str
    """`HIT`, `MISS`, or empty if nothing was compiled."""
    headline: Sequence[str]
    """What happened. After a miss, the reason comes first."""
    summary: Sequence[str] = ()
    """The figures, on the same line."""
    timings: Table | None = None
    footnotes: Sequence[str] = ()
    notes: Sequence[Note] = ()
    views: Sequence[View] = ()
    note_links: Sequence[Link | None] = ()
    """If given, the line that each note blames."""
    bar: Bar | None = None
    note_places: Sequence[str] = ()
    """For a script, the `file:line` of each note, to be shown in place of its line."""

    def place_of_note(self, index: int) -> str:
        line = self.notes[index].line
        return self.note_places[index] if self.note_places else "" if line is None else f"line {line}"

    @property
    def tabs(self) -> dict[str, list[View]]:
        """The views of each tab, by its title."""
        by_name = {view.name: view for view in self.views}
        tabs = {title: [by_name.pop(name) for name in names if name in by_name] for title, names in TABS.items()}
        for view in by_name.values():
            tabs.setdefault(view.title, []).append(view)
        return {title: views for title, views in tabs.items() if views}
