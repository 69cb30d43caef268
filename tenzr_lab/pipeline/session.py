"""The `Session`, which owns what one run leaves for the next."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

import cachetools

from tenzr_lab import memos
from tenzr_lab.cache.cache import Cache, ledger_of
from tenzr_lab.cache.outline import Outline
from tenzr_lab.errors import first_line
from tenzr_lab.recompiles.monitor import CompileMonitor
from tenzr_lab.timing.table import Tables

_MAX_CELLS = 32


class Session:
    """The cache, the timing tables, the last reports, and the history of JAX's own compiles.

    Clearing the cache also empties the `memos.Table`s, in which the lower layers remember results.
    """

    def __init__(self) -> None:
        self.cache = Cache()
        self.compiles = CompileMonitor()
        self.tables = Tables()
        self.cells: cachetools.LRUCache[object, tuple[int, dict[object, CodeType]]] = cachetools.LRUCache(_MAX_CELLS)
        """For each cell's text, the number of its first run and its compiled statements."""
        self.misses: cachetools.LRUCache[str, list[Outline]] = cachetools.LRUCache(_MAX_CELLS)
        """For each cell's text, its latest programs, if all of them missed."""
        self.last_report: Any = None
        self.unfinished = ""
        """If a run has ended in an error since the last report, a clause that says so. That report is then outdated."""
        self.comparable_reports: collections.deque[Any] = collections.deque(maxlen=2)
        """The latest two reports that have a program, oldest first."""
        ledger_of(self.cache).on_clear = self._forget

    def note_error(self, what: str, error: BaseException) -> None:
        """Remember that `what`, such as `the last cell`, did not run to its end."""
        name = next(kind.__name__ for kind in type(error).__mro__ if not kind.__name__.startswith("_"))
        self.unfinished = f"{what} was interrupted" if name == "KeyboardInterrupt" else f"{what} raised {name}"
        if name == "UsageError":  # The line of the magic was refused, perhaps for a variable that `--only` names.
            self.unfinished += f" ({first_line(error)})"

    @contextlib.contextmanager
    def noting_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.note_error(what, error)
            raise

    def _forget(self) -> None:
        """Clearing the cache also forgets the history that was collected with it."""
        self.tables = Tables()
        self.misses.clear()
        self.compiles.clear()
        memos.clear_tables()
        if self.unfinished:
            self.last_report, self.unfinished = None, ""


_lock = threading.Lock()
_session = functools.cache(Session)


def current() -> Session:
    """The session that the whole process shares."""
    with _lock:
        return _session()


def get_cache() -> Cache:
    """The cache that the whole process shares."""
    return current().cache
