"""Compiling on another thread, so that Ctrl-C or a time limit can end the wait. A compiler cannot be stopped."""

import atexit
import ctypes
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")
_SECONDS_AT_EXIT = 1.0  # Long enough for a small compile to end. Python's exit waits this long twice at most.
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_lock = threading.Lock()


def in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    thread = threading.Thread(target=_settle, args=(future, work), name="tenzr-compile", daemon=True)
    with _lock:
        _threads.add(thread)
    thread.start()
    return future


def finished(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def chain(source: Future[T], target: Future[U], convert: Callable[[T], U]) -> None:
    """When `source` is done, give `target` its converted result, or its error."""
    source.add_done_callback(lambda done: _settle(target, lambda: convert(done.result())))


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        result = work()
    except BaseException as error:  # noqa: BLE001 (it is raised again in each waiting thread)
        future.set_exception(error)
    else:
        future.set_result(result)


def result_of(future: Future[T]) -> T:
    """The result of a future. Ctrl-C can end the wait."""
    wait_for(future, time.perf_counter(), None)
    return future.result()


def wait_for(future: Future[Any], start: float, budget: float | None) -> bool:
    """Wait until `budget` seconds after `start`, or with None for good. Returns whether the future is done."""
    deadline = math.inf if budget is None else start + budget
    # Short waits, since a wait with no timeout cannot be interrupted on Windows.
    while not wait([future], timeout=min(0.1, max(0.0, deadline - time.perf_counter()))).done:
        if time.perf_counter() >= deadline:
            return False
    return True


def _still_running(seconds: float) -> list[threading.Thread]:
    """Wait this long for the compiling threads, and return those that have not ended."""
    with _lock:
        threads = [thread for thread in _threads if thread.is_alive()]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return [thread for thread in threads if thread.is_alive()]


@atexit.register
def _abandon_compiles() -> None:
    """Let the process end soon, with its own exit status, though a compile is under way."""
    # A thread that is still lowering would be killed inside native code when Python shuts down, which aborts.
    for thread in _still_running(_SECONDS_AT_EXIT):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    if not (compiling := _still_running(_SECONDS_AT_EXIT)) or sys.platform == "win32":
        return  # Windows stops the other threads before it runs any destructor.
    try:
        libc = ctypes.CDLL(None)
        on_exit, at_thread_exit = libc.on_exit, libc.__cxa_thread_atexit_impl
        set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
    except (AttributeError, OSError):
        for thread in compiling:
            thread.join()
        return
    # Before 3.14, Python kills a thread that returns during shutdown, and C++ then aborts. Make it sleep instead.
    set_terminate(libc.pause)
    # Once Python has shut down, skip the C++ destructors, which would free what the compiler is using.
    # The newest exit handler runs first, and the compiler keeps adding its own. So `on_exit(_exit)` is called as late
    # as it can be: among this thread's destructors, which `exit` runs just before the handlers.
    at_thread_exit(on_exit, libc._exit, on_exit)
