"""The cache as it is shown: in a report and in a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tenzr_lab import units
from tenzr_lab.analysis.numerics.opbyop import OpByOp
from tenzr_lab.analysis.part import CacheState
from tenzr_lab.cache.cache import Cache, entry_rows
from tenzr_lab.cache.store import Stats
from tenzr_lab.views import render
from tenzr_lab.views.page import Content, Table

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
            f"{units.seconds(stats.compile_seconds)} on all compiles, {units.seconds(stats.saved_seconds)} saved",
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


def op_by_op(ran: OpByOp) -> Content:
    """The view of `--eager`: the lookups of the single ops, beside the one lookup of the whole program."""
    rows = ran.rows()

    def figures(hits: int, misses: int, seconds: float) -> tuple[str, ...]:
        return f"{hits:,}", f"{misses:,}", units.seconds(seconds)

    totals = [sum(row[column] for row in rows) for column in ("hits", "misses", "compile_s")]
    cells = [
        (
            "fused",
            "1 executable",
            *figures(int(ran.whole.hit), int(not ran.whole.hit), ran.whole.compile_seconds),
        ),
        ("op by op", units.count(len(rows), "executable"), *figures(*totals)),
        *(
            (f"· {row['op']}", units.clip(row["operands"], 60), *figures(row["hits"], row["misses"], row["compile_s"]))
            for row in rows[:_MAX_OPS]
        ),
    ]
    verdict = {True: "agree", False: "DISAGREE", None: "could not be compared"}[ran.agrees]
    caption = f"Op by op, the results {verdict} with eager."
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
    lines = [*overview(cache), *(("", *render.table_lines(entries(rows[:_MAX_ENTRIES]))) if rows else ())]
    if len(rows) > _MAX_ENTRIES:
        lines.append(f"tz.get_cache().entries() has the other {len(rows) - _MAX_ENTRIES:,}.")
    return "\n".join(lines)


def content(state: CacheState) -> Content:
    """A report's Cache tab."""
    outcome = f"hit at the {state.lookup.level} level" if state.lookup.hit else "miss"
    lines = [
        f"lookup  {outcome}: {units.clip(state.lookup.reason, 1000)}",
        f"key     {state.key}",
        f"for     {state.device}, jax {jax.__version__}",
        f"cache   {counters(state.stats, state.capacity)}",
    ]
    caption = "The most recently used entries. %tenzr cache opens the inspector, which has all."
    return Content(caption, "\n".join(lines), [entries(state.recent)])
