"""The one model that both the text and the HTML of a report are rendered from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenzr_lab.analysis.notes import Note
from tenzr_lab.views.links import Link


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
    link: Link | None = None


@dataclasses.dataclass(frozen=True)
class Code:
    lines: Sequence[CodeLine]
    is_source: bool = False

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
    parts: Sequence[Part] = ()
    is_failure: bool = False

    @property
    def is_whole(self) -> bool:
        return not self.is_failure and all(part.content.is_whole for part in self.parts)


class Part(NamedTuple):
    """Something folded inside a view."""

    title: str
    content: Content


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


@dataclasses.dataclass(frozen=True)
class Page:
    status: str
    """`HIT`, `MISS`, or empty if nothing was compiled."""
    headline: Sequence[str]
    summary: Sequence[str] = ()
    timings: Table | None = None
    footnotes: Sequence[str] = ()
    notes: Sequence[Note] = ()
    views: Sequence[View] = ()
    link_count: int = 0
