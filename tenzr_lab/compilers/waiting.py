"""Waiting for a compiler in a way that Ctrl-C can end. The compiler itself cannot be stopped."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (it is raised again in each waiting thread)
            future.set_exception(error)

    threading.Thread(target=run, name="tenzr-compile").start()
    return future


def result_of(future: Future[T]) -> T:
    # Short waits, since a wait with no timeout cannot be interrupted on Windows.
    while not wait([future], timeout=0.1).done:
        pass
    return future.result()
