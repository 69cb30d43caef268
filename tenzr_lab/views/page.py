"""The one model that both the text and the HTML of a report are rendered from."""

import dataclasses
from collections.abc import Callable, Sequence

from tenzr_lab.analysis.notes import Note
from tenzr_lab.units import clip, count

_MAX_LINES = 1000
_MAX_CHARACTERS = 40_000
_MAX_WIDTH = 240


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """How many of the leading columns are text. The others are figures, aligned right."""


@dataclasses.dataclass(frozen=True)
class Content:
    """What is inside a view. Each part is optional."""

    caption: str = ""
    code: str = ""
    tables: Sequence[Table] = ()
    svg: str = ""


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


@dataclasses.dataclass(frozen=True)
class Page:
    status: str
    """`HIT`, `MISS`, or empty if nothing was compiled."""
    headline: Sequence[str]
    summary: Sequence[str]
    timings: Table | None
    footnotes: Sequence[str]
    notes: Sequence[Note]
    views: Sequence[View]


def excerpt(text: str, whole: str) -> Content:
    """As much of a listing as a report has room for. `whole` is the expression that gives all of it."""
    lines = text.rstrip().splitlines()
    shown, size = [], 0
    for line in lines[:_MAX_LINES]:
        size += min(len(line), _MAX_WIDTH) + 1
        if size > _MAX_CHARACTERS:
            break
        shown.append(clip(line, _MAX_WIDTH))
    cuts = [f"the last {count(len(lines) - len(shown), 'line')}"] if len(shown) < len(lines) else []
    cuts += ["the ends of long lines"] if shown != lines[: len(shown)] else []
    return Content(f"Left out: {' and '.join(cuts)}. print({whole}) shows all." if cuts else "", "\n".join(shown))
