"""Profiling the calls that the code itself makes, for a function that the workbench may be unable to call again."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, jaxprs, observing, profiling
from tenzr_lab.compat.jaxprs import Call, Jaxpr
from tenzr_lab.compat.profiling import ProfiledCalls

_MAX_FUNCTIONS, _MAX_CALLS = 8, 3  # The user's code has to wait for each call that is profiled.
_MAX_OPS_RUN = 50_000  # The profiler keeps about 1 kB for each kernel that is launched.
_MAX_COPIED_BYTES = 64 * 10**6
WINDOW_SECONDS, _MAX_WINDOWS = 1e-3, 48


class CallProfiler:
    """An observer that runs the first few calls of each of the user's jitted functions under XLA's profiler."""

    def __init__(self) -> None:
        self.found: dict[Jaxpr, ProfiledCalls] = {}
        self._current: Call | None = None
        self._running = contextlib.ExitStack()

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        if jaxprs.is_jitted_by_user(call):
            self.stop()  # This call may come from a callback of the one before.
            with contextlib.suppress(Exception):  # The user's code is on the stack. The report says what is missing.
                self._start(call, args)

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        if call is self._current:
            with contextlib.suppress(Exception):  # An error of the call is raised where its result is read.
                jax.block_until_ready([*filter(arrays.is_device_array, results)])
            self.stop()

    def raised(self) -> None:
        self.stop()

    def missed(self, what: str, fix: str, args: Sequence[Any]) -> None:
        pass

    def read(self, array: Any) -> None:
        pass

    def held(self) -> list[Any]:
        return [array for own in self.found.values() for array in own.operands]

    def stop(self) -> None:
        self._current = None
        with contextlib.suppress(Exception):  # As when the user's own profiler is running.
            self._running.close()

    def _start(self, call: Call, args: Sequence[Any]) -> None:
        if (own := self.found.get(jaxpr := call.params["jaxpr"])) is None:
            if len(self.found) == _MAX_FUNCTIONS:
                observing.detach(self)
                return
            is_small = sum(map(arrays.nbytes, jaxpr.in_avals)) <= _MAX_COPIED_BYTES
            own = self.found[jaxpr] = ProfiledCalls(call, [*map(arrays.copy, args)] if is_small else [], [], [])
        if own.windows or len(own.whole) == _MAX_CALLS:
            if all(each.windows or len(each.whole) > 1 for each in self.found.values()):
                observing.detach(self)  # Staying would keep the rest of a loop on JAX's slow path.
            return
        jax.block_until_ready([*filter(arrays.is_device_array, args)])
        self._current = call
        if _ops_run(jaxpr) <= _MAX_OPS_RUN:
            self._running.enter_context(profiling.session(own.whole.append))
            self._running.enter_context(profiling.sample())
            return
        is_over = threading.Event()
        thread = threading.Thread(target=_take_windows, args=(own.windows, is_over), name="tenzr-profile", daemon=True)
        thread.start()
        self._running.callback(thread.join)
        self._running.callback(is_over.set)


def capture_window() -> bytes:
    """Profile whatever runs during the next moment."""
    return profiling.capture(functools.partial(time.sleep, WINDOW_SECONDS))


def _take_windows(windows: list[bytes], is_over: threading.Event) -> None:
    """Profile short windows at even steps, until the call is over.

    Its length is not known, so whenever there are enough windows, every second one is dropped and the step doubles.
    """
    step = 10 * WINDOW_SECONDS
    with contextlib.suppress(Exception):  # Python would print it among the user's output.
        while not is_over.wait(step):
            windows.append(capture_window())
            if len(windows) == _MAX_WINDOWS:
                windows[:], step = windows[1::2], 2 * step


def _ops_run(jaxpr: Jaxpr) -> float:
    """The most ops that one call can run. It is infinite with a `while` loop."""
    total = 0.0
    for equation in jaxpr.eqns:
        rounds = {"while": math.inf, "scan": equation.params.get("length", 1)}.get(equation.primitive.name, 1)
        total += rounds * (1 + sum(map(_ops_run, jaxprs.nested(equation.params))))
    return total
