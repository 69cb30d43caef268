"""The kernel's side of the JupyterLab extension: the cache's counts for its status bar, and its side bar.

The page sends `{"request": "watch"}`, `"show"` or `"hide"`, or puts `"tenzr_lab.status": true` in a cell's metadata.
The kernel sends `{"counts": {"text", "details"}}`, with null after `%unload_ext`, and `{"asked", "dropped"}` to find
out which pages are still open.
"""

import importlib
import sys
import threading
from typing import Any

from IPython.display import display

from tenzr_lab.cache.cache import ledger_of
from tenzr_lab.notebook.throttle import Throttle
from tenzr_lab.pipeline.session import get_cache

NAME = "tenzr_lab.status"
_INTERVAL = 0.25  # The seconds between two updates.


class Status:
    """Sends the cache's counts while a front end watches. Until one does, it sends nothing and costs nothing."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._throttle = Throttle(self._send_counts, _INTERVAL)
        # Keeps counts from the throttle's thread from arriving after newer ones, or after `close`.
        self._lock = threading.RLock()
        # Front ends, by session id: which watch the counts, which show the inspector, and which have yet to answer
        # the question whether they are still there.
        self._watchers: set[str] = set()
        self._viewers: set[str] = set()
        self._asked: set[str] = set()
        self._inspector: Any = None
        self._comm = _find_comm(shell)
        if self._comm is not None:
            self._comm.on_msg(self._receive)
            shell.events.register("pre_run_cell", self._before_cell)
            self._notice_sender()

    def close(self) -> None:
        """Tell the front ends that tenzr-lab is gone, and let go of the shell and the cache."""
        with self._lock:
            if self._comm is None:
                return
            self._shell.events.unregister("pre_run_cell", self._before_cell)
            self._comm.on_msg(None)
            if self._watchers:
                self._comm.send({"counts": None})
            for session in self._watchers | self._viewers:
                self._drop(session)
            self._comm = None

    def _notice_sender(self) -> str | None:
        # After "Run All", a `watch` message would wait behind every cell, so each cell's request says it too.
        request = getattr(self._shell, "parent_header", None) or {}
        if not request.get("metadata", {}).get(NAME):
            return None
        session = request["header"]["session"]
        if session not in self._watchers:
            self._watch(session)
        return session

    def _before_cell(self, _: object = None) -> None:
        # A page that closes cannot say so reliably. It is dropped if it has not answered by the next cell.
        present = {self._notice_sender()}
        dropped = self._asked - present
        for session in dropped:
            self._drop(session)
        self._asked = (self._watchers | self._viewers) - present
        if self._asked or dropped:
            self._comm.send({"asked": sorted(self._asked), "dropped": sorted(dropped)})

    def _receive(self, message: dict[str, Any]) -> None:
        session = message["header"]["session"]
        match message["content"].get("data"):
            case {"request": "watch"}:
                self._watch(session)
            case {"request": "show"}:
                self._show(session)
            case {"request": "hide"}:
                self._hide(session)

    def _watch(self, session: str) -> None:
        with self._lock:
            self._watchers.add(session)
            self._asked.discard(session)
            self._listen()
            self._send_counts()

    def _drop(self, session: str) -> None:
        with self._lock:
            self._watchers.discard(session)
            self._listen()
        self._hide(session)

    def _listen(self) -> None:
        ledger_of(get_cache()).listen(self._throttle.poke, wanted=bool(self._watchers))
        if not self._watchers:
            self._throttle.cancel()

    def _send_counts(self) -> None:
        from tenzr_lab.views import cache as cache_views

        with self._lock:
            if self._watchers:
                cache = get_cache()
                with ledger_of(cache).lock:
                    stats, lines = cache.stats(), cache_views.overview(cache)
                self._comm.send({"counts": {"text": cache_views.lookups(stats), "details": lines}})

    def _show(self, session: str) -> None:
        try:
            from tenzr_lab.notebook.inspector import CacheInspector

            if self._inspector is None or self._inspector.comm is None:
                self._inspector = CacheInspector()
            self._viewers.add(session)
            display(self._inspector)
        except Exception:  # noqa: BLE001  The kernel would only log it, and leave the side bar empty.
            self._shell.showtraceback()

    def _hide(self, session: str) -> None:
        self._viewers.discard(session)
        if self._inspector is not None and not self._viewers:
            self._inspector.close()
            self._inspector = None


def _find_comm(shell: Any) -> Any:
    """The kernel's one status comm, or None outside ipykernel.

    It is never opened or closed, because a front end logs an error for either if it does not know the comm.
    It outlives `%unload_ext`, because the kernel logs a warning for a message to a comm that has gone.
    """
    manager: Any = getattr(getattr(shell, "kernel", None), "comm_manager", None)
    if "ipykernel" not in sys.modules or not hasattr(manager, "comms"):
        return None
    if NAME not in manager.comms:
        # Newer ipykernels deprecate their own class for the package `comm`, of which older ones know nothing.
        package = sys.modules.get("comm")
        if package is not None and package.get_comm_manager() is manager:
            create = package.create_comm
        else:
            create = importlib.import_module("ipykernel.comm").Comm
        manager.register_comm(create(target_name=NAME, comm_id=NAME, primary=False))
    return manager.comms[NAME]
