"""Loading the modules and templates of a process's first report while XLA compiles for the cell.

XLA releases the GIL, so another thread can do this work. That thread lives only inside one compile: it has ended
before the cell's code goes on. Whatever it has not loaded by then is loaded on first use.
"""

import _thread
import collections
import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator

from tenzr_lab.compat import monitoring, settings
from tenzr_lab.pipeline import analyses
from tenzr_lab.views import glossary, render

_SHORT_COMPILE = 0.02  # Seconds. A shorter compile would have to wait for the step that had begun.
_LONGEST_WAIT = 1.0  # A step could need an import lock that the cell's thread holds.


def _call(function: str) -> None:
    analyses.resolve(function)()


_TABS = [row for row in analyses.ANALYSES.values() if row.runs == "when read" or row.preview]
_steps: collections.deque[Callable[[], object]] = collections.deque(
    [
        functools.partial(analyses.resolve, "advice.runner:Start"),
        functools.partial(analyses.resolve, "advice.search:advise"),
        functools.partial(_call, "advice.prospects:all_rules"),
        functools.partial(analyses.resolve, "views.report:page"),
        *(functools.partial(analyses.resolve, name) for row in _TABS for name in (row.compute, row.view)),
        functools.partial(importlib.import_module, "jinja2"),
        *(functools.partial(render.template, name) for name in ("parts.html", "report.html", "memory.svg")),
        functools.partial(glossary.explained, ""),
    ]
)


@contextlib.contextmanager
def during_compiles() -> Iterator[None]:
    """Whenever JAX compiles on this thread, load more of the modules and templates that are left."""
    if not _steps:
        yield
        return
    thread, running = threading.get_ident(), contextlib.ExitStack()

    def on_start() -> None:
        if _steps and threading.get_ident() == thread and not settings.is_own_work():
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                running.enter_context(_taking_steps())

    def on_end() -> None:
        if threading.get_ident() == thread:
            running.close()

    with running, monitoring.listening_around_compiles(on_start, on_end):
        yield


@contextlib.contextmanager
def _taking_steps() -> Iterator[None]:
    must_stop, has_stopped = threading.Event(), threading.Event()

    def take_steps() -> None:
        must_stop.wait(_SHORT_COMPILE)
        while _steps and not must_stop.is_set():
            with contextlib.suppress(Exception):  # The report meets the same error, and makes a note of it.
                _steps.popleft()()
        has_stopped.set()

    # Not a `threading.Thread`: the user's other threads, and a debugger, must find no thread that a plain run lacks.
    _thread.start_new_thread(take_steps, ())
    try:
        yield
    finally:
        must_stop.set()
        has_stopped.wait(_LONGEST_WAIT)
