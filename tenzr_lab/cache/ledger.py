"""The cache's shared state, and the only changes that can be made to it."""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Literal

from tenzr_lab.cache.store import Entry, Store

Domain = Literal["jit", "eager"]
Level = Literal["program", "stablehlo", "disk"]
MAX_EVENTS = 1000


@dataclasses.dataclass(frozen=True)
class Lookup:
    """What the cache did: whether it hit, at which level, and why."""

    hit: bool
    level: Level | None
    reason: str


@dataclasses.dataclass
class Event:
    time: float
    domain: Domain
    event: Literal["hit", "miss", "evict"]
    level: Level | None
    name: str
    key: str
    reason: str
    count: int = 1
    """Hits in a row on one entry share an event, so that a loop does not push out the history."""


class Ledger:
    """Hold `lock` to call any method. It is never held while lowering, compiling or reading the disk."""

    def __init__(self, stores: dict[Domain, Store]) -> None:
        self.lock = threading.RLock()
        self.stores = stores
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.in_flight: dict[str, Future[Any]] = {}
        self.listeners: tuple[Callable[[], None], ...] = ()
        """Called with the lock held after each change, so each may only take note that there was one."""
        self.history: dict[str, Any] = {}
        """Whatever the layers above want forgotten when the cache is cleared."""

    def locate(self, key: str) -> tuple[Domain, Entry] | None:
        for domain, store in self.stores.items():
            if (entry := store.find(key)) is not None:
                return domain, entry
        return None

    def hit(self, domain: Domain, entry: Entry, name: str, lookup: Lookup, saved: float) -> None:
        store = self.stores[domain]
        store.use(entry)
        store.saved_seconds += saved
        last = self.events[-1] if self.events else None
        if last is not None and last.key == entry.key and last.level == lookup.level and last.name == name:
            last.count += 1
            last.time = entry.last_used
        else:
            self.events.append(Event(entry.last_used, domain, "hit", lookup.level, name, entry.key, lookup.reason))
        self.changed()

    def miss(self, domain: Domain, key: str, name: str, reason: str) -> None:
        self.stores[domain].misses += 1
        self.events.append(Event(time.time(), domain, "miss", None, name, key, reason))
        self.changed()

    def add(self, domain: Domain, entry: Entry) -> None:
        self.evicted(domain, self.stores[domain].add(entry))

    def evicted(self, domain: Domain, entries: Iterable[tuple[Entry, str]]) -> None:
        for entry, cause in entries:
            self.events.append(Event(time.time(), domain, "evict", None, entry.name, entry.key, cause))
        self.changed()

    def clear(self) -> None:
        self.stores = {domain: Store(store.capacity, store.max_bytes) for domain, store in self.stores.items()}
        self.events.clear()
        self.history.clear()
        self.changed()

    def changed(self) -> None:
        for listener in self.listeners:
            listener()
