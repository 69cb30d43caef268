"""Sampling a running thread's stack from another thread."""

import _thread
import contextlib
import functools
import gc
import itertools
import operator
import sys
import threading
import time
from collections.abc import Callable
from time import perf_counter
from types import CodeType
from typing import NamedTuple

Stack = list[tuple[CodeType, int]]
"""Each frame's code and bytecode offset, innermost first."""

_INTERVAL = 0.004  # Seconds between samples.
_SLOWER_AFTER = 1000  # The interval grows by `_INTERVAL` over this many samples, so that a long run keeps few.
_PROMPT = 200e-6  # A sample that is later than this has had to wait for the GIL.


class Tick(NamedTuple):
    """One sample of the stack."""

    time: float
    stack: Stack
    idle: float
    """The share of the time since the last tick that the thread did not spend on a CPU."""
    is_prompt: bool
    """False if the thread held the GIL when the sample was due. Then `stack` is only where it next released it."""


class Sampler:
    """Samples the thread that creates it until `stop`, and passes each tick to `on_tick` on another thread.

    `on_tick` returns how many intervals to wait for the next tick, or 0 for no more ticks.
    """

    def __init__(self, on_tick: Callable[[Tick], int]) -> None:
        self._on_tick, self._thread = on_tick, threading.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread) if hasattr(time, "pthread_getcpuclockid") else None
        self._asleep, self._is_stopped = threading.Lock(), False
        self._asleep.acquire()
        # Not a `threading.Thread`: the user's code, and its debugger, must find no thread that a plain run lacks.
        _thread.start_new_thread(self._run, (perf_counter(), self._cpu_seconds()))

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self._asleep.release()

    def _cpu_seconds(self) -> float:
        return perf_counter() if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)

    def _run(self, last: float, last_cpu: float) -> None:
        with contextlib.suppress(Exception):  # Python would print it among the user's output. The samples just end.
            self._sample(last, last_cpu)

    def _sample(self, last: float, last_cpu: float) -> None:
        intervals = 1
        for count in itertools.count():
            interval = intervals * _INTERVAL * (1 + count / _SLOWER_AFTER)
            due = perf_counter() + interval
            if self._asleep.acquire(timeout=interval) or self._is_stopped:
                return
            now = perf_counter()
            if not (stack := _stack_of(self._thread)):
                return
            cpu = self._cpu_seconds()
            idle = max(0.0, 1 - (cpu - last_cpu) / (now - last))
            if not (intervals := self._on_tick(Tick(now, stack, idle, now - due < _PROMPT))):
                return
            last, last_cpu = now, cpu


def _stack_of(thread: int) -> Stack:
    """A thread's stack, read with native functions only.

    Running bytecode could release the GIL while a frame is held. If the thread then went on, its arrays would be freed
    here, and not where a plain run frees them.
    """
    top = map(operator.methodcaller("get", thread), map(operator.call, [sys._current_frames]))
    frames = itertools.takewhile(bool, itertools.accumulate(itertools.chain(top, itertools.repeat("f_back")), getattr))
    walk: Callable[[], Stack] = functools.partial(list, map(operator.attrgetter("f_code", "f_lasti"), frames))
    # Python 3.11 may collect garbage inside `_current_frames`, and can deadlock if it does.
    if sys.version_info < (3, 12) and gc.isenabled():
        return list(map(operator.call, (gc.disable, walk, gc.enable)))[1]  # type: ignore[return-value]
    return walk()
