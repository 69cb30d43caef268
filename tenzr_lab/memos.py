"""The two ways to remember a result: for as long as some objects live, or in a table until the cache is cleared."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, TypeVarTuple

import cachetools

Result = TypeVar("Result")
Objects = TypeVarTuple("Objects")


def by_identity(function: Callable[[*Objects], Result]) -> Callable[[*Objects], Result]:
    """Call the function once for the very same objects. Its result must not refer to them, or they would never die.

    A `WeakKeyDictionary` goes by `==`, and two programs are equal even if their names and lines differ.
    """
    known: dict[tuple[int, ...], tuple[Result, list[weakref.ref[Any]]]] = {}

    @functools.wraps(function)
    def remembered(*objects: *Objects) -> Result:
        key = tuple(map(id, objects))
        if (found := known.get(key)) is None:
            # An entry goes as soon as one of its objects does, which is before another object can get that id.
            watchers = [weakref.ref(each, lambda _: known.pop(key, None)) for each in objects]
            found = known[key] = function(*objects), watchers
        return found[0]

    return remembered


class Table(Generic[Result]):
    """Results by key, for any thread. It drops the least recently used ones, and the `Session` empties it.

    Args:
        capacity: The most results, or with `size_of`, the most that their sizes may add up to.
    """

    def __init__(self, capacity: int, size_of: Callable[[Result], int] | None = None) -> None:
        self._results: cachetools.LRUCache[Hashable, Result] = cachetools.LRUCache(capacity, size_of)
        self._lock = threading.RLock()
        _tables.append(self)

    def get(self, key: Hashable) -> Result | None:
        with self._lock:
            return self._results.get(key)

    def put(self, key: Hashable, result: Result) -> None:
        with self._lock:
            self._results[key] = result

    def setdefault(self, key: Hashable, result: Result) -> Result:
        with self._lock:
            return self._results.setdefault(key, result)

    def clear(self) -> None:
        with self._lock:
            self._results.clear()


_tables: list[Table[Any]] = []


def clear_tables() -> None:
    for table in _tables:
        table.clear()
