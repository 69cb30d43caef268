"""The HTML inside the cache inspector."""

from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.cache.cache import Cache, event_rows
from tenzr_lab.views import cache as cache_views
from tenzr_lab.views import html
from tenzr_lab.views.page import Content, Table

# Each column's title, its field in `Cache.entries()`, and its share of the width.
COLUMNS = (
    ("name", "name", 24),
    ("domain", "domain", 9),
    ("signature", "signature", 29),
    ("hits", "hits", 7),
    ("compile", "compile_s", 10),
    ("bytes", "bytes", 10),
    ("last used", "last_used", 11),
)
_TIMELINE = 120


def _parts() -> Any:
    return html.template("inspector.html").module


def style() -> str:
    return str(_parts().style())


def summary(cache: Cache) -> str:
    """The counters, and a timeline of the latest events."""
    return str(_parts().summary(cache_views.overview(cache), event_rows(cache)[-_TIMELINE:]))


def cells(row: Mapping[str, Any]) -> str:
    """An entry's row, after its name."""
    texts = [
        row["domain"],
        units.clip(row["signature"], 300),
        f"{row['hits']:,}",
        units.seconds(row["compile_s"]),
        units.size(row["bytes"]),
        f"{row['last_used']:%H:%M:%S}",
    ]
    return str(_parts().cells(zip(texts, (share for _, _, share in COLUMNS[1:]), strict=True)))


def facts(row: Mapping[str, Any]) -> Content:
    names: Sequence[str] = ("reason", "signature", "compiler", "disk", "key")
    return Content(tables=[Table(("entry", row["name"]), [(name, units.clip(row[name], 1000)) for name in names], 2)])


def content(inside: Content, title: str) -> str:
    return str(_parts().panel(inside, title))
