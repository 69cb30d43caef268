"""`tz.Cache`, and the rows that its tables and the inspector show."""

from __future__ import annotations

import dataclasses
import datetime
import heapq
import operator
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenzr_lab.cache.disk import Disk
from tenzr_lab.cache.outline import Outline
from tenzr_lab.cache.store import Domain, Entry, Event, Ledger, Lookup, Stats, Store
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.errors import warn_without_raising
from tenzr_lab.units import count, size

if TYPE_CHECKING:
    import pandas as pd

_BY_KEY = Lookup(True, "program", "asked for by its key")
_ENTRY_COLUMNS = "key name domain signature compiler hits compile_s bytes last_used pinned reason disk"


class Cache:
    """Executables by key, least recently used out first. Safe to share between threads.

    Whole programs live in the `jit` domain. Single ops, compiled for `--eager`, live in the `eager` domain,
    which has its own capacity and counters. `max_bytes` bounds each domain, and the folder. With `directory`, or
    else `TENZR_CACHE_DIR`, executables are also kept on disk for other processes.
    """

    def __init__(
        self,
        capacity: int = 256,
        max_bytes: int = 2**30,
        directory: str | os.PathLike[str] | None = None,
        *,
        eager_capacity: int = 1024,
    ) -> None:
        max_bytes = _at_least_one("max_bytes", max_bytes)
        jit = Store("jit", _at_least_one("capacity", capacity), max_bytes)
        eager = Store("eager", _at_least_one("eager_capacity", eager_capacity), max_bytes)
        self._ledger = Ledger({"jit": jit, "eager": eager}, Disk(directory or None))

    @property
    def directory(self) -> Path | None:
        """The folder of the disk level, or None if that is off."""
        return self._ledger.disk.directory

    @property
    def capacity(self) -> int:
        """The most entries in the `jit` domain. Lowering it evicts at once."""
        return self._ledger.stores["jit"].capacity

    @capacity.setter
    def capacity(self, value: int) -> None:
        self._resize("jit", capacity=_at_least_one("capacity", value))

    @property
    def eager_capacity(self) -> int:
        """The most entries in the `eager` domain."""
        return self._ledger.stores["eager"].capacity

    @eager_capacity.setter
    def eager_capacity(self, value: int) -> None:
        self._resize("eager", capacity=_at_least_one("eager_capacity", value))

    @property
    def max_bytes(self) -> int:
        """The most bytes in each domain, and in the folder."""
        return self._ledger.stores["jit"].max_bytes

    @max_bytes.setter
    def max_bytes(self, value: int) -> None:
        for domain in self._ledger.stores:
            self._resize(domain, max_bytes=_at_least_one("max_bytes", value))

    def _resize(self, domain: Domain, **bounds: int) -> None:
        with self._ledger.lock:
            store = self._ledger.stores[domain]
            vars(store).update(bounds)
            store.trim()
            self._ledger.changed()

    def get(self, key: str) -> Executable | None:
        """The executable in memory under this key, or None. It counts as a hit or a miss."""
        with self._ledger.lock:
            if (found := self._ledger.locate(key)) is None:
                self._ledger.miss("jit", key, "get", "no entry has this key")
                return None
            domain, entry = found
            self._ledger.hit(domain, entry, entry.name, _BY_KEY, saved=0.0)
            return entry.executable

    def put(self, key: str, executable: Executable) -> None:
        """Keep an executable in memory. Programs find it only if `key` is `executable.key`."""
        if not isinstance(key, str) or not isinstance(executable, Executable):
            given = f"{type(key).__name__} and {type(executable).__name__}"
            raise TypeError(f"put takes a str and an Executable, got {given}")
        entry = Entry(key, executable, "put", "added with put()", on_disk="memory only: it was added with put()")
        with self._ledger.lock:
            self._ledger.add("jit", entry)

    def evict(self, key: str) -> bool:
        """Remove an entry from memory, even a pinned one. Returns whether there was one."""
        with self._ledger.lock:
            if (found := self._ledger.locate(key)) is None:
                return False
            domain, entry = found
            self._ledger.stores[domain].evict(entry, "on request")
            self._ledger.changed()
            return True

    def pin(self, key: str, pinned: bool = True) -> None:
        """Keep an entry whatever the bounds, or with `pinned=False` stop doing so.

        Raises:
            KeyError: no entry has this key.
        """
        with self._ledger.lock:
            if (found := self._ledger.locate(key)) is None:
                raise KeyError(f"no entry has the key {key!r}; see entries()")
            domain, entry = found
            entry.pinned = bool(pinned)
            self._resize(domain)

    def clear(self, *, disk: bool = False) -> None:
        """Forget every entry, counter, event and timing table in memory. With `disk`, remove the files too.

        A file that cannot be removed gives a `RuntimeWarning`.
        """
        with self._ledger.lock:
            self._ledger.clear()
        if disk and (problem := self._ledger.disk.clear()) is not None:
            warn_without_raising(f"tenzr-lab {problem}", stacklevel=5)

    def stats(self, domain: Domain = "jit") -> Stats:
        """The counters of one domain, `"jit"` or `"eager"`."""
        with self._ledger.lock:
            if domain not in self._ledger.stores:
                raise ValueError(f"domain must be 'jit' or 'eager', got {domain!r}")
            return self._ledger.stores[domain].stats()

    def entries(self) -> pd.DataFrame:
        """A row per entry in either domain, from the least to the most recently used."""
        import pandas as pd

        return pd.DataFrame(entry_rows(self), columns=_ENTRY_COLUMNS.split())

    def events(self) -> pd.DataFrame:
        """The latest 1,000 hits, misses and evictions of each domain, oldest first."""
        import pandas as pd

        return pd.DataFrame(event_rows(self), columns=[field.name for field in dataclasses.fields(Event)])

    def __contains__(self, key: object) -> bool:
        with self._ledger.lock:
            return isinstance(key, str) and self._ledger.locate(key) is not None

    def __len__(self) -> int:
        """The number of entries in the `jit` domain."""
        return len(self._ledger.stores["jit"].entries)

    def __bool__(self) -> bool:
        # Or else `cache or default` would pass over an empty cache.
        return True

    def __repr__(self) -> str:
        stats = self.stats()
        lookups = f"{count(stats.hits, 'hit')}, {count(stats.misses, 'miss')}"
        return f"<Cache: {stats.entries} of {self.capacity} entries, {size(stats.bytes)}, {lookups}>"


def ledger_of(cache: Cache) -> Ledger:
    """A cache's inner state, which is not public."""
    return cache._ledger


def outline_of(cache: Cache, key: str) -> Outline | None:
    """The outline of the entry with this key, if there is one."""
    with (ledger := ledger_of(cache)).lock:
        found = ledger.locate(key)
    return None if found is None or found[1].outline is None else found[1].outline()


def remove_files(cache: Cache) -> str | None:
    """Empty the disk level. If files may remain, return a sentence that says why, and give no warning."""
    return ledger_of(cache).disk.clear()


def entry_rows(cache: Cache, only: Domain | None = None, latest: int = 0) -> list[dict[str, Any]]:
    """The rows of `entries()`; if given, only for one domain, and only its `latest` entries."""
    ledger = ledger_of(cache)
    with ledger.lock:
        stores = [(domain, store) for domain, store in ledger.stores.items() if only in (None, domain)]
        rows = [_row(domain, entry) for domain, store in stores for entry in [*store.entries.values()][-latest:]]
    return sorted(rows, key=operator.itemgetter("last_used"))


def _row(domain: Domain, entry: Entry) -> dict[str, Any]:
    executable = entry.executable
    return {
        "key": entry.key,
        "name": entry.name,
        "domain": domain,
        "signature": ", ".join(map(repr, executable.inputs)),
        "compiler": executable.compiler,
        "hits": entry.hits,
        "compile_s": executable.compile_seconds,
        "bytes": entry.nbytes,
        "last_used": datetime.datetime.fromtimestamp(entry.last_used),
        "pinned": entry.pinned,
        "reason": entry.reason,
        "disk": entry.on_disk,
    }


def misses_since(cache: Cache, before: int) -> dict[str, int]:
    """The misses since `stats().misses` was `before`, by the name of what was looked up."""
    if (count := cache.stats().misses - before) <= 0:
        return {}
    names = [row["name"] for row in event_rows(cache) if (row["domain"], row["event"]) == ("jit", "miss")][-count:]
    return dict(Counter([*names, *["other functions"] * (count - len(names))]))


def event_rows(cache: Cache) -> list[dict[str, Any]]:
    ledger = ledger_of(cache)
    with ledger.lock:
        events = heapq.merge(*(store.events for store in ledger.stores.values()), key=operator.attrgetter("time"))
        return [{**vars(event), "time": datetime.datetime.fromtimestamp(event.time)} for event in events]


def _at_least_one(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)
