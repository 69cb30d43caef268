"""Updating a front end no more often than it needs."""

import threading
from collections.abc import Callable


class Throttle:
    """Calls `action` on a timer thread, at most once per `interval`, and always after the last `poke`."""

    def __init__(self, action: Callable[[], None], interval: float) -> None:
        self._action, self._interval = action, interval
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def poke(self) -> None:
        if self._timer is None:
            with self._lock:
                if self._timer is None:
                    self._timer = threading.Timer(self._interval, self._fire)
                    self._timer.name, self._timer.daemon = "tenzr-inspector", True
                    self._timer.start()

    def _fire(self) -> None:
        with self._lock:
            self._timer = None
        self._action()

    def cancel(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
