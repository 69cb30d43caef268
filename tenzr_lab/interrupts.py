"""Keeping Ctrl-C, and the end of a trial's time, from getting lost.

Python drops an exception that is raised in a callback of a weak reference or of the collector. The recorder runs
one for every array that dies, and JAX one for every collection. About one Ctrl-C in twenty would land there.
"""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_DELAY = 0.01  # Sent at once, the exception would be raised inside the hook, and dropped again.


@contextlib.contextmanager
def redelivering(kind: type[BaseException], send: Callable[[], None]) -> Iterator[None]:
    """If Python drops an exception of this kind, call `send` from another thread."""
    previous = sys.unraisablehook
    timers: list[threading.Timer] = []

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type is not kind:
            return previous(unraisable)
        timers.append(threading.Timer(_DELAY, send))
        return timers[-1].start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        if sys.unraisablehook is hook:
            sys.unraisablehook = previous
        for timer in timers:
            timer.join()  # The exception is meant for this block, and must not hit the code after it.


def redelivering_interrupts() -> contextlib.AbstractContextManager[None]:
    """Send a `KeyboardInterrupt` again if Python drops it."""
    is_main = threading.current_thread() is threading.main_thread()
    return redelivering(KeyboardInterrupt, _interrupt) if is_main else contextlib.nullcontext()


def _interrupt() -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)  # This also ends a `sleep`.
    else:
        _thread.interrupt_main()
