"""One domain of the cache in memory: its entries in LRU order, its bounds and its counters.

Nothing here locks; `Cache` does.
"""

import dataclasses
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Protocol

from tenzr_lab.cache.outline import Outline
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program.program import Program

_REMEMBERED_KEYS = 4096
_REMEMBERED_OUTLINES = 64
_ALIASES = 64


@dataclasses.dataclass(frozen=True)
class Stats:
    """A domain's counters since the last `clear()`, and its size now."""

    hits: int
    misses: int
    compiles: int
    evictions: int
    entries: int
    bytes: int
    compile_seconds: float
    saved_seconds: float


class Holder(Protocol):
    """Something that keeps a private reference to an entry's executable."""

    def forget(self) -> None:
        """The entry has left the cache."""


@dataclasses.dataclass(eq=False)
class Entry:
    key: str
    executable: Executable
    name: str
    reason: str
    program: Program | None = None
    outline: Callable[[], Outline] | None = None
    """Made when a miss first needs it."""
    aliases: list[str] = dataclasses.field(default_factory=list)
    """Its StableHLO's key, then the keys of other programs that lower to the same."""
    on_disk: str = "off"
    hits: int = 0
    pinned: bool = False
    last_used: float = dataclasses.field(default_factory=time.time)
    is_present: bool = False
    holders: weakref.WeakSet[Holder] = dataclasses.field(default_factory=weakref.WeakSet)

    @property
    def nbytes(self) -> int:
        return self.executable.compiled.nbytes + len(self.executable.stablehlo)


class Store:
    def __init__(self, capacity: int, max_bytes: int) -> None:
        self.capacity, self.max_bytes = capacity, max_bytes
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        self.hits = self.misses = self.compiles = self.evictions = self.bytes = 0
        self.compile_seconds = self.saved_seconds = 0.0
        self._aliases: dict[str, Entry] = {}
        self._evicted: OrderedDict[str, str] = OrderedDict()
        self._past: deque[Outline] = deque(maxlen=_REMEMBERED_OUTLINES)

    def stats(self) -> Stats:
        counts = self.hits, self.misses, self.compiles, self.evictions, len(self.entries), self.bytes
        return Stats(*counts, self.compile_seconds, self.saved_seconds)

    def find(self, key: str) -> Entry | None:
        return self.entries.get(key) or self._aliases.get(key)

    def use(self, entry: Entry) -> None:
        """Count a hit."""
        self.hits += 1
        entry.hits += 1
        entry.last_used = time.time()
        if entry.is_present:
            self.entries.move_to_end(entry.key)

    def add(self, entry: Entry) -> list[tuple[Entry, str]]:
        """Add an entry, and return those evicted, each with the cause."""
        if (old := self.entries.get(entry.key)) is not None:
            entry.pinned = old.pinned
            self._drop(old)
        self.entries[entry.key], entry.is_present = entry, True
        self.bytes += entry.nbytes
        self._aliases.update(dict.fromkeys(entry.aliases, entry))
        if entry.nbytes > self.max_bytes and not entry.pinned:
            return [self.evict(entry, "it is larger than the cache's max_bytes")]
        return self.trim()

    def alias(self, entry: Entry, key: str) -> None:
        if len(entry.aliases) >= _ALIASES:
            self._aliases.pop(entry.aliases.pop(1), None)
        entry.aliases.append(key)
        self._aliases[key] = entry

    def trim(self) -> list[tuple[Entry, str]]:
        """Evict the least recently used entries that are not pinned, until the bounds hold."""
        evicted = []
        for entry in [entry for entry in self.entries.values() if not entry.pinned]:
            if len(self.entries) > self.capacity:
                evicted.append(self.evict(entry, f"the cache was at its capacity of {self.capacity}"))
            elif self.bytes > self.max_bytes:
                evicted.append(self.evict(entry, "the cache was at its max_bytes"))
            else:
                break
        return evicted

    def evict(self, entry: Entry, cause: str) -> tuple[Entry, str]:
        self._drop(entry)
        self.evictions += 1
        for key in (entry.key, *entry.aliases):
            self._evicted[key] = cause
            self._evicted.move_to_end(key)
        while len(self._evicted) > _REMEMBERED_KEYS:
            self._evicted.popitem(last=False)
        if entry.outline is not None:
            self._past.append(entry.outline())
        return entry, cause

    def emptied(self) -> "Store":
        """Drop every entry, and return a new store with the same bounds."""
        for entry in list(self.entries.values()):
            self._drop(entry)
        return Store(self.capacity, self.max_bytes)

    def _drop(self, entry: Entry) -> None:
        del self.entries[entry.key]
        entry.is_present = False
        for holder in list(entry.holders):
            holder.forget()
        self.bytes -= entry.nbytes
        for key in entry.aliases:
            if self._aliases.get(key) is entry:
                del self._aliases[key]

    def eviction_cause(self, *keys: str | None) -> str | None:
        return next((self._evicted[key] for key in keys if key is not None and key in self._evicted), None)

    def outlines(self) -> list[Outline]:
        """Of evicted entries, then of present ones; the most recently used comes last."""
        return [*self._past, *(entry.outline() for entry in self.entries.values() if entry.outline is not None)]
