"""Keeping Ctrl-C from getting lost.

Python drops an exception that is raised in a weak reference's callback, and the recorder runs one for every array
that dies. About one Ctrl-C in twenty would land there.
"""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_DELAY = 0.01  # Sent at once, it would be raised inside the hook, and dropped again.


@contextlib.contextmanager
def redelivering_interrupts() -> Iterator[None]:
    """Send a `KeyboardInterrupt` again if Python drops it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = sys.unraisablehook
    timers: list[threading.Timer] = []

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            return previous(unraisable)
        timers.append(threading.Timer(_DELAY, _interrupt))
        return timers[-1].start()

    sys.unraisablehook = hook
    try:
        yield
    finally:
        if sys.unraisablehook is hook:
            sys.unraisablehook = previous
        for timer in timers:
            timer.join()  # It belongs to this code, and must not hit what runs next.


def _interrupt() -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)  # This also ends a `sleep`.
    else:
        _thread.interrupt_main()
