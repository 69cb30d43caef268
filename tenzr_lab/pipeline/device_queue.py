"""Following the calls that the device has not finished, without waiting for them."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from tenzr_lab.analysis.costs.account import EARLIER_WORK
from tenzr_lab.compat import activity, sources
from tenzr_lab.compat.jaxprs import Jaxpr

_MAX_HELD_BYTES = 64 * 10**6  # To ask if a call is over, a result is held. Past this it is held only weakly.


class CallOrigin(NamedTuple):
    """The call that an unfinished array is a result of."""

    function: str
    stack: sources.Traceback
    seen_at: float


@dataclasses.dataclass(eq=False)
class JittedFunction:
    """Stands for a function that the user jitted. Holding the function's own jaxpr would keep its executable alive."""

    body: Jaxpr | None
    """The copy that programs have; None if the function cannot be recorded."""


class _Queued(NamedTuple):
    function: str
    array: Callable[[], Any | None]
    held_bytes: int
    stack: sources.Traceback
    seen_at: float
    jitted: JittedFunction | None
    since: float


class DeviceQueue:
    """The calls that the device has not finished, oldest first. The device is assumed to run them in order."""

    def __init__(self) -> None:
        self.queue: collections.deque[_Queued] = collections.deque()
        self._added_bytes = self._freed_bytes = 0  # Two counters, so that each has only one thread that writes it.
        self.finished: list[tuple[JittedFunction, float]] = []
        """The jitted calls whose end was seen, with their seconds."""
        self.free_since = 0.0

    def add(
        self,
        function: str,
        array: Any,
        stack: sources.Traceback = None,
        jitted: JittedFunction | None = None,
        since: float = 0.0,
    ) -> None:
        handle, held = activity.handle(array, _MAX_HELD_BYTES - self._added_bytes + self._freed_bytes)
        self._added_bytes += held
        stack = stack or getattr(array, "traceback", None)
        self.queue.append(_Queued(function, handle, held, stack, perf_counter(), jitted, since))

    def clear(self) -> None:
        self.queue, self.finished = collections.deque(), []  # The sampler may be reading the old queue.

    def has_only_earlier_work(self) -> bool:
        return all(queued.function == EARLIER_WORK for queued in self.queue.copy())

    def is_finished(self) -> bool:
        """Whether the code's own calls are over."""
        own = (queued for queued in self.queue.copy() if queued.function != EARLIER_WORK)
        return all(activity.is_finished(queued.array()) is not False for queued in own)

    def finished_calls(self) -> list[tuple[Jaxpr, float]]:
        """The body and the seconds of each observed call of a jitted function that is over."""
        done, left = self.finished[:], list(self.queue.copy())
        if left and activity.is_finished(left[-1].array()):  # The sampler has yet to see that.
            done += self._times_of(left, perf_counter())
        return [(function.body, seconds) for function, seconds in done if function.body is not None]

    def _times_of(self, done: Sequence[_Queued], now: float) -> list[tuple[JittedFunction, float]]:
        """Split the time evenly among finished jitted calls, if all are of one function. Other ops count as brief."""
        jitted = [(queued.jitted, queued.since) for queued in done if queued.jitted is not None]
        if len({function for function, _ in jitted}) != 1:
            return []
        return [(jitted[0][0], (now - max(self.free_since, jitted[0][1])) / len(jitted))] * len(jitted)

    def running(self) -> tuple[str | None, CallOrigin | None]:
        """The function that is running, and the first call that is surely not over. Only the sampler calls this."""
        queue, index = self.queue, 0
        while index < len(queue):
            is_finished = activity.is_finished((queued := queue[index]).array())
            if is_finished is False:
                return queue[0].function, CallOrigin(queued.function, queued.stack, queued.seen_at)
            index += 1
            if is_finished or index == len(queue):
                now = perf_counter()
                if is_finished and (index > 1 or queued.jitted is not None):
                    self.finished += self._times_of([queue[each] for each in range(index)], now)
                for _ in range(index):
                    self._freed_bytes += queue.popleft().held_bytes
                self.free_since, index = now, 0
        return None, None
