"""The cache as it is shown."""

from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.cache.store import Stats
from tenzr_lab.views.page import Table


def lookups(stats: Stats) -> str:
    return f"{units.count(stats.hits, 'hit')}, {units.count(stats.misses, 'miss')}"


def counters(stats: Stats, capacity: int) -> str:
    return " · ".join(
        [
            lookups(stats),
            units.count(stats.evictions, "eviction"),
            f"{stats.entries:,} of {capacity:,} entries, {units.size(stats.bytes)}",
            f"{units.seconds(stats.compile_seconds)} spent compiling, {units.seconds(stats.saved_seconds)} saved",
        ]
    )


def entries(rows: Sequence[Mapping[str, Any]]) -> Table:
    return Table(
        ("key", "name", "signature", "hits", "compile", "size"),
        [
            (
                row["key"][:12] + (" (pinned)" if row["pinned"] else ""),
                units.clip(row["name"], 40),
                units.clip(row["signature"], 60),
                f"{row['hits']:,}",
                units.seconds(row["compile_s"]),
                units.size(row["bytes"]),
            )
            for row in rows
        ],
        text_columns=3,
    )
