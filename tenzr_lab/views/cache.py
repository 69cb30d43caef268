"""The cache as it is shown."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.analysis.opbyop import OpByOp
from tenzr_lab.cache.cache import Cache, entry_rows
from tenzr_lab.cache.ledger import Lookup
from tenzr_lab.cache.store import Stats
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.views.page import Content, Table
from tenzr_lab.views.text import table_lines

_MAX_OPS = 30
_MAX_ENTRIES = 30


def lookups(stats: Stats) -> str:
    return f"{units.count(stats.hits, 'hit')}, {units.count(stats.misses, 'miss')}"


def counters(stats: Stats, capacity: int) -> str:
    total = stats.hits + stats.misses
    return " · ".join(
        [
            lookups(stats) + (f" ({math.floor(100 * stats.hits / total)}% hit rate)" if total else ""),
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


def op_by_op(ran: OpByOp, fused: Executable, lookup: Lookup) -> Content:
    """The eager domain's lookups, beside the one for the whole program."""
    rows = ran.rows()

    def figures(hits: int, misses: int, seconds: float) -> tuple[str, ...]:
        return f"{hits:,}", f"{misses:,}", units.seconds(seconds)

    totals = [sum(row[column] for row in rows) for column in ("hits", "misses", "compile_s")]
    cells = [
        (
            "fused",
            "1 executable",
            *figures(lookup.hit + 0, 1 - lookup.hit, 0.0 if lookup.hit else fused.compile_seconds),
        ),
        ("op by op", units.count(len(rows), "executable"), *figures(*totals)),
        *(
            (f"· {row['op']}", units.clip(row["operands"], 60), *figures(row["hits"], row["misses"], row["compile_s"]))
            for row in rows[:_MAX_OPS]
        ),
    ]
    caption = f"Op by op, the results {'agree' if ran.agrees else 'DISAGREE'} with eager."
    if len(rows) > _MAX_OPS:
        caption += f" report.op_by_op has the other {units.count(len(rows) - _MAX_OPS, 'op')}."
    return Content(caption, tables=[Table(("op", "operands", "hits", "misses", "compiling"), cells, text_columns=2)])


def overview(cache: Cache) -> list[str]:
    """A line for each domain that is in use, and one for the disk level."""
    lines = [f"jit: {counters(cache.stats(), cache.capacity)}"]
    if (eager := cache.stats("eager")).hits or eager.misses:
        lines.append(f"eager: {counters(eager, cache.eager_capacity)}")
    return [*lines, f"disk: {cache.directory or 'off'}"]


def as_text(cache: Cache) -> str:
    """The counters and the most recently used entries."""
    rows = entry_rows(cache)[::-1]
    lines = [*overview(cache), *(("", *table_lines(entries(rows[:_MAX_ENTRIES]))) if rows else ())]
    if len(rows) > _MAX_ENTRIES:
        lines.append(f"tz.get_cache().entries() has the other {len(rows) - _MAX_ENTRIES:,}.")
    return "\n".join(lines)
