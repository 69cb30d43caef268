"""The cache inspector's HTML and texts, and how it filters and sorts its entries."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.cache.cache import Cache, event_rows
from tenzr_lab.views import render
from tenzr_lab.views.cache import overview
from tenzr_lab.views.page import Content, Table

COLUMNS = {
    "name": "name",
    "signature": "signature",
    "domain": "domain",
    "hits": "hits",
    "compile_s": "compile",
    "bytes": "bytes",
    "last_used": "last used",
}
"""The title of each field of `Cache.entries()` that is shown. inspector.css has the widths."""
TEXT_COLUMNS = ("name", "signature", "domain")

Row = Mapping[str, Any]
_SHORT_SIGNATURE = 60
_MAX_INPUTS = 3
_TIMELINE = 120


def _macros() -> Any:
    return render.template("inspector.html").module


def style() -> str:
    return str(_macros().style())


def summary(cache: Cache) -> str:
    """The counters, and a timeline of the latest events."""
    return str(_macros().summary(overview(cache), event_rows(cache)[-_TIMELINE:]))


def matching(rows: Sequence[Row], words: Sequence[str]) -> list[Row]:
    """The entries that show each of the lower-case words. A short word may be a size, so it never matches a key."""

    def has(row: Row, word: str) -> bool:
        is_key = len(word) >= 12 and row["key"].startswith(word)
        return is_key or any(word in row[column].casefold() for column in TEXT_COLUMNS)

    return [row for row in rows if all(has(row, word) for word in words)]


def sort_key(value: Any) -> Any:
    """A key for sorting in which numbers inside text compare as numbers, so that `f32[11]` comes before `f32[109]`."""
    if not isinstance(value, str):
        return value
    pieces = re.split(r"(\d{1,18})", value.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def short_signature(row: Row, rows: Sequence[Row], words: Sequence[str]) -> str:
    """A signature, cut to the inputs that the filter found and those that differ among entries of this name."""
    inputs = row["signature"].split(", ")
    if len(row["signature"]) <= _SHORT_SIGNATURE:
        return row["signature"]
    namesakes = [other["signature"] for other in rows if other["name"] == row["name"]]
    common = set(inputs).intersection(*(signature.split(", ") for signature in namesakes))
    found = [next((item for item in inputs if word in item.casefold()), "") for word in words]
    differing = [item for item in inputs if item not in common]
    chosen = [item for item in dict.fromkeys([*found, *(differing or inputs)]) if item][:_MAX_INPUTS]
    rest = f" and {len(inputs) - len(chosen):,} more" if len(inputs) > len(chosen) else ""
    return ", ".join(item for item in inputs if item in chosen) + rest


def cells(row: Row, signature: str) -> str:
    """The HTML of an entry's row, without its first cell, the name."""
    texts = [
        row["domain"],
        f"{row['hits']:,}",
        units.seconds(row["compile_s"]),
        units.size(row["bytes"]),
        f"{row['last_used']:%H:%M:%S}",
    ]
    return str(_macros().cells(units.clip(signature, 300), units.clip(row["signature"], 1000), texts))


def sentence(text: str) -> str:
    return str(_macros().sentence(text))


def clear_question(rows: Sequence[Row]) -> str:
    """The question before the cache is cleared, which lists all that would be lost."""
    pinned = sum(row["pinned"] for row in rows)
    executables = units.count(len(rows), "executable") + (f" ({pinned:,} pinned)" if pinned else "")
    return f"Forget {executables}, the counters, the timing tables and the history of recompiles? Files on disk stay."


def facts(row: Row) -> Content:
    """A table of why an entry was compiled, and of what identifies it."""
    names: Sequence[str] = ("reason", "signature", "compiler", "disk", "key")
    return Content(tables=[Table(("entry", row["name"]), [(name, units.clip(row[name], 1000)) for name in names], 2)])


def panel(inside: Content, title: str) -> str:
    return str(_macros().panel(inside, title))
