"""The cache in memory. A `Store` has one domain's entries, counters and events; the `Ledger` has the stores.

Only the ledger has a lock. Whoever uses it or its stores holds `Ledger.lock` meanwhile.
"""

import contextlib
import dataclasses
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Literal, NamedTuple, Protocol

import cachetools

from tenzr_lab.cache.disk import Disk
from tenzr_lab.cache.outline import Outline
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program.program import Program

Domain = Literal["jit", "eager"]
Level = Literal["program", "stablehlo", "disk"]
MAX_EVENTS = 1000
# These keep a long session's memory bounded: the evicted keys and outlines that explain misses, and an entry's keys.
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
        """Drop that reference, since the entry has left the cache."""


@dataclasses.dataclass(eq=False)
class Entry:
    """An executable in the cache, with what the inspector shows of it."""

    key: str
    executable: Executable
    name: str
    reason: str
    program: Program | None = None
    outline: Callable[[], Outline] | None = None
    """Gives its outline, which is made when a miss first needs it."""
    aliases: list[str] = dataclasses.field(default_factory=list)
    """The key of the entry's StableHLO, then the keys of other programs that lower to the same."""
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
    """Entries from the least to the most recently used. Unlike a plain LRU cache, it has two bounds, and pins."""

    def __init__(self, domain: Domain, capacity: int, max_bytes: int) -> None:
        self.domain: Domain = domain
        self.capacity, self.max_bytes = capacity, max_bytes
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        self.hits = self.misses = self.compiles = self.evictions = self.bytes = 0
        self.compile_seconds = self.saved_seconds = 0.0
        self._aliases: dict[str, Entry] = {}
        self._evicted: cachetools.LRUCache[str, str] = cachetools.LRUCache(_REMEMBERED_KEYS)
        self._past: deque[Outline] = deque(maxlen=_REMEMBERED_OUTLINES)

    def stats(self) -> Stats:
        counts = self.hits, self.misses, self.compiles, self.evictions, len(self.entries), self.bytes
        return Stats(*counts, self.compile_seconds, self.saved_seconds)

    def find(self, key: str) -> Entry | None:
        return self.entries.get(key) or self._aliases.get(key)

    def add(self, entry: Entry) -> None:
        """Add an entry, and evict what no longer fits."""
        if (old := self.entries.get(entry.key)) is not None:
            entry.pinned = old.pinned
            self._drop(old)
        self.entries[entry.key], entry.is_present = entry, True
        self.bytes += entry.nbytes
        self._aliases.update(dict.fromkeys(entry.aliases, entry))
        if entry.nbytes > self.max_bytes and not entry.pinned:
            self.evict(entry, "it is larger than the cache's max_bytes")
        else:
            self.trim()

    def alias(self, entry: Entry, key: str) -> None:
        """Let one more key find the entry."""
        if len(entry.aliases) >= _ALIASES:
            self._aliases.pop(entry.aliases.pop(1), None)
        entry.aliases.append(key)
        self._aliases[key] = entry

    def trim(self) -> None:
        """Evict the least recently used entries that are not pinned, until the bounds hold."""
        for entry in [entry for entry in self.entries.values() if not entry.pinned]:
            if len(self.entries) > self.capacity:
                self.evict(entry, f"the cache was at its capacity of {self.capacity}")
            elif self.bytes > self.max_bytes:
                self.evict(entry, "the cache was at its max_bytes")
            else:
                break

    def evict(self, entry: Entry, cause: str) -> None:
        self._drop(entry)
        self.evictions += 1
        self._evicted.update(dict.fromkeys((entry.key, *entry.aliases), cause))
        if entry.outline is not None:
            self._past.append(entry.outline())
        self.events.append(Event(time.time(), self.domain, "evict", None, entry.name, entry.key, cause))

    def emptied(self) -> "Store":
        """Drop every entry, and return a new store with the same bounds."""
        for entry in list(self.entries.values()):
            self._drop(entry)
        return Store(self.domain, self.capacity, self.max_bytes)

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
        """The outlines of evicted entries, then of present ones. The most recently used comes last."""
        return [*self._past, *(entry.outline() for entry in self.entries.values() if entry.outline is not None)]


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The outcome of a lookup: whether it hit, at which level, and why."""

    hit: bool
    level: Level | None
    reason: str


@dataclasses.dataclass
class Event:
    """A row of `Cache.events()`."""

    time: float
    domain: Domain
    event: Literal["hit", "miss", "evict"]
    level: Level | None
    name: str
    key: str
    reason: str
    count: int = 1
    """Hits in a row on one entry share an event, so that a loop does not push out the history."""


_WARM = Lookup(True, "program", "a warm call")


class Ticket:
    """Tells which entry JAX's dispatcher ran. A warm call returns it as the key of a dict that holds the result."""

    __slots__ = ("entry", "event", "name")

    def __init__(self, entry: Entry, name: str) -> None:
        self.entry, self.name = weakref.ref(entry), name
        self.event: Event | None = None
        """The event that counted its latest hit."""


class InFlight(NamedTuple):
    """The work on a key that is not in memory yet."""

    found: Future[tuple[Entry, Lookup]]
    stablehlo: Future[str]


class _Counting(threading.local):
    is_on = True


_counting = _Counting()


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave this thread's hits out of the counters: a run made for timing is not the user's lookup."""
    was_on, _counting.is_on = _counting.is_on, False
    try:
        yield
    finally:
        _counting.is_on = was_on


def is_counting() -> bool:
    return _counting.is_on


class Ledger:
    """A cache's shared state. Hold `lock` to call any method, and never while lowering, compiling or using the disk."""

    def __init__(self, stores: dict[Domain, Store], disk: Disk) -> None:
        self.lock = threading.RLock()
        self.stores, self.disk = stores, disk
        self.in_flight: dict[str, InFlight] = {}
        self.listeners: tuple[Callable[[], None], ...] = ()
        """Called with the lock held after each change, so each may only take note that there was one."""
        self.on_clear: Callable[[], None] | None = None
        """Lets the session forget the history that it keeps beside this cache."""

    def locate(self, key: str) -> tuple[Domain, Entry] | None:
        for domain, store in self.stores.items():
            if (entry := store.find(key)) is not None:
                return domain, entry
        return None

    def hit(self, domain: Domain, entry: Entry, name: str, lookup: Lookup, saved: float) -> None:
        if not _counting.is_on:
            return
        store = self.stores[domain]
        store.hits += 1
        store.saved_seconds += saved
        entry.hits += 1
        entry.last_used = time.time()
        if entry.is_present:
            store.entries.move_to_end(entry.key)
        last = store.events[-1] if store.events else None
        if last is not None and last.key == entry.key and last.level == lookup.level and last.name == name:
            last.count += 1
            last.time = entry.last_used
        else:
            store.events.append(Event(entry.last_used, domain, "hit", lookup.level, name, entry.key, lookup.reason))
        self.changed()

    def warm_hit(self, ticket: Ticket) -> bool:
        """Count a warm call, or return False if its entry has left. This is a faster `hit`, and takes the lock."""
        with self.lock:
            if (entry := ticket.entry()) is None or not entry.is_present:
                return False
            if _counting.is_on:
                store = self.stores["jit"]
                if store.events and (event := store.events[-1]) is ticket.event:
                    store.hits += 1
                    entry.hits += 1
                    event.count += 1
                    entry.last_used = event.time = time.time()
                    store.entries.move_to_end(entry.key)
                    for listener in self.listeners:
                        listener()
                else:
                    # `jax.jit` would not have compiled again either, so no time was saved.
                    self.hit("jit", entry, ticket.name, _WARM, 0.0)
                    ticket.event = store.events[-1]
            return True

    def miss(self, domain: Domain, key: str, name: str, reason: str) -> None:
        self.stores[domain].misses += 1
        self.stores[domain].events.append(Event(time.time(), domain, "miss", None, name, key, reason))
        self.changed()

    def add(self, domain: Domain, entry: Entry) -> None:
        self.stores[domain].add(entry)
        self.changed()

    def clear(self) -> None:
        self.stores = {domain: store.emptied() for domain, store in self.stores.items()}
        if self.on_clear is not None:
            self.on_clear()
        self.changed()

    def listen(self, listener: Callable[[], None], *, wanted: bool = True) -> None:
        """Add a listener once, or remove it. It takes the lock itself."""
        with self.lock:
            others = tuple(other for other in self.listeners if other != listener)
            self.listeners = (*others, listener) if wanted else others

    def changed(self) -> None:
        for listener in self.listeners:
            listener()
