"""Hiding the output and the figures of a cell that the workbench runs again."""

import collections
import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from typing import Any

from IPython.core.displaypub import CapturingDisplayPublisher

from tenzr_lab.timing import isolation


class _OutputByThread:
    """Stands in for an output stream. Some threads reach the real one, and all others a hidden one."""

    def __init__(self, real: Any, hidden: Any, threads: frozenset[threading.Thread]) -> None:
        self._real, self._hidden, self._threads = real, hidden, threads

    def __getattr__(self, name: str) -> Any:
        is_hidden = self._hidden is not None and threading.current_thread() not in self._threads
        return getattr(self._hidden if is_hidden else self._real, name)

    def stop_hiding(self) -> None:
        """Drop what was hidden. A logger or progress bar that has kept this object now reaches the real stream."""
        self._hidden = None


# `print` holds no reference to `sys.stdout` as it writes, so freeing a stand-in at once could crash another thread.
_recent_stand_ins: collections.deque[_OutputByThread] = collections.deque(maxlen=30)


@contextlib.contextmanager
def _output_hidden(shell: Any) -> Iterator[None]:
    """Like IPython's `capture_output`, but the threads that were already running keep their output."""
    others = isolation.other_threads()
    with contextlib.ExitStack() as stack:
        for owner, name, hidden in (
            (sys, "stdout", io.StringIO()),
            (sys, "stderr", io.StringIO()),
            (shell, "display_pub", CapturingDisplayPublisher()),
        ):
            stack.callback(setattr, owner, name, real := getattr(owner, name))
            _recent_stand_ins.append(stand_in := _OutputByThread(real, hidden, others))
            stack.callback(stand_in.stop_hiding)
            setattr(owner, name, stand_in)
        stack.callback(setattr, sys, "displayhook", sys.displayhook)
        sys.displayhook = lambda value: None
        yield


@contextlib.contextmanager
def muted(shell: Any) -> Iterator[None]:
    """Hide what a cell shows when `--time` or `--sweep` runs it again, and close the figures that it opens."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    figures = set(pyplot.get_fignums()) if pyplot else set()
    try:
        with _output_hidden(shell):
            if pyplot and figures:
                pyplot.figure()  # Or the cell would draw on the current one again.
            yield
    finally:
        for number in set(pyplot.get_fignums()) - figures if pyplot else ():
            pyplot.close(number)  # type: ignore[union-attr]
