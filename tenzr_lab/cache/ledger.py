"""The cache's shared state, and the only changes that can be made to it."""

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Literal

from tenzr_lab.cache.disk import Disk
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


class Ledger:
    """Hold `lock` to call any method. It is never held while lowering, compiling or using the disk."""

    def __init__(self, stores: dict[Domain, Store], disk: Disk) -> None:
        self.lock = threading.RLock()
        self.stores, self.disk = stores, disk
        self.events: dict[Domain, deque[Event]] = {domain: deque(maxlen=MAX_EVENTS) for domain in stores}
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
        if not _counting.is_on:
            return
        store, events = self.stores[domain], self.events[domain]
        store.use(entry)
        store.saved_seconds += saved
        last = events[-1] if events else None
        if last is not None and last.key == entry.key and last.level == lookup.level and last.name == name:
            last.count += 1
            last.time = entry.last_used
        else:
            events.append(Event(entry.last_used, domain, "hit", lookup.level, name, entry.key, lookup.reason))
        self.changed()

    def miss(self, domain: Domain, key: str, name: str, reason: str) -> None:
        self.stores[domain].misses += 1
        self.events[domain].append(Event(time.time(), domain, "miss", None, name, key, reason))
        self.changed()

    def add(self, domain: Domain, entry: Entry) -> None:
        self.evicted(domain, self.stores[domain].add(entry))

    def evicted(self, domain: Domain, entries: Iterable[tuple[Entry, str]]) -> None:
        for entry, cause in entries:
            self.events[domain].append(Event(time.time(), domain, "evict", None, entry.name, entry.key, cause))
        self.changed()

    def clear(self) -> None:
        self.stores = {domain: store.emptied() for domain, store in self.stores.items()}
        for events in self.events.values():
            events.clear()
        self.history.clear()
        self.changed()

    def listen(self, listener: Callable[[], None], *, wanted: bool = True) -> None:
        """Add a listener once, or remove it. It takes the lock itself."""
        with self.lock:
            others = tuple(other for other in self.listeners if other != listener)
            self.listeners = (*others, listener) if wanted else others

    def changed(self) -> None:
        for listener in self.listeners:
            listener()
