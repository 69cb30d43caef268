"""Timing the calls that the recorder sees, and JAX's traces, lowerings and compiles, on the code's own thread."""

import bisect
import collections
import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter, sleep
from typing import Any, NamedTuple

from tenzr_lab.analysis.costs import account
from tenzr_lab.analysis.costs.account import EARLIER_WORK, RECORDER, SLOW_SECONDS, Key, Phase, PhaseSpan
from tenzr_lab.analysis.costs.samples import SeenCall, Step
from tenzr_lab.capture.kinds import CallKind, kind_of
from tenzr_lab.compat import activity, monitoring, private, settings, sources
from tenzr_lab.compat.jaxprs import Call, Jaxpr
from tenzr_lab.introspect.tasks import CurrentTask
from tenzr_lab.pipeline import stacks
from tenzr_lab.pipeline.calls import recorded_body

_MAX_HELD_BYTES = 64 * 10**6  # To ask if a call is over, a result is held. Past this it is held only weakly.
_MAX_SLOW = 3  # How many slow functions have their ops counted by line.
_MAX_POLLED = 8  # A call may have thousands of arrays, and a few are enough to tell whether it is over.
_MAX_DISPATCH = 100e-6  # The most seconds that a call, or the gap before it, is put down to JAX's slow path.
_SLOW_PATH_SHARE = 2 / 3  # The share of the quickest observed jitted call that a plain call would not spend.
_MAX_PROBES = 5  # A probe makes the loop wait for the device, so there are few.
_SHORT_TURN = 0.04  # Samples cannot tell how much of a shorter turn the device works for.
_BATCHED = Key("run", "<calls between two samples>")
_ITEMS_PER_CALL = 10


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


class CallLog:
    """The exactly timed spans of one run. A call only adds a few items to a list, which `read` turns into spans."""

    def __init__(self, file: str, device: DeviceQueue) -> None:
        self._file, self._device, self._task = file, device, CurrentTask()
        self.start = perf_counter()
        self.spans: list[PhaseSpan] = []
        self.calls: list[SeenCall] = []
        self.sample_times: list[float] = []
        """The sampler's thread appends to this."""
        self.called_at: dict[object, str] = {}
        """The function that each site in the source was seen to call."""
        self.traced_at: dict[int | None, str] = {}
        """The user's function that each line was seen to trace."""
        self.slow: list[tuple[float, str, Jaxpr]] = []
        """The seconds, name and body of the functions that were slowest to compile."""
        self._counts = collections.Counter[Key]()
        self._stages: list[tuple[float, Key]] = []
        self._call: tuple[Call, str, sources.Traceback, bool, bool, float, float] | None = None
        self._functions: weakref.WeakKeyDictionary[Jaxpr, JittedFunction] = weakref.WeakKeyDictionary()
        self._steps: dict[sources.Traceback, Step] = {}
        self._log: list[Any] = []
        """A few items for each call that has returned. Tuples would be more work for the garbage collector."""
        self._batched = collections.defaultdict[Key, float](float)
        """The seconds that the spans with the key `_BATCHED` stand for."""
        self._jit_calls = collections.Counter[Key]()
        """The calls that a plain run makes on JAX's fast path."""
        self._shortest_gap = self._shortest_call = _MAX_DISPATCH
        self._hook_seconds = 0.0

    def begin(self) -> None:
        """Call this from the code's own task, just before the code starts."""
        self.start, self._task = perf_counter(), CurrentTask()

    def release(self) -> None:
        self.slow, self._call = [], None
        self._functions.clear()

    def starting(self, call: Call, kind: CallKind, args: Sequence[Any], stack: sources.Traceback, since: float) -> None:
        """Note that a call is about to run. The recorder's own work for it began at `since`."""
        if not self._task.is_running():
            return
        params = call.params
        is_jit = "jaxpr" in params and "name" in params
        if is_users := kind.is_jitted_by_user:
            self._look_for_unseen_work(args)
        name = params["name"] if is_jit else call.primitive.name
        self._call = call, name, stack, is_jit, is_users, since, perf_counter()

    def returned(self, call: Call, args: Sequence[Any], results: Sequence[Any], since: float) -> list[Any] | None:
        """Note that a call returned at `since`. Call this before the recorder's own work.

        Returns:
            The log, whose last item must be set to the time when that work is over; None for another task's call.
        """
        if self._call is None or self._call[0] is not call:
            return None
        (_, name, stack, is_jit, is_users, hooked, start), self._call = self._call, None
        pending, step = activity.unfinished(results[-_MAX_POLLED:]), None
        if name in stacks.NAMELESS:
            name = stacks.place_of(stack, self._file).name_for(name)
        if is_users:
            device, jitted = self._device, self._function_of(call)
            begun = max(start, self.spans[-1].end if self.spans else 0.0)  # After any compile inside the call.
            if pending is None:
                device.finished.append((jitted, since - max(begun, min(since, device.free_since))))
            else:
                device.add(name, pending, stack, jitted, begun)
            step = self._probe(call, results, stack, start, since)
        # No sample would find a brief call running, so it is queued only to show that the device has work.
        elif pending is not None and not (self._device.queue and activity.is_brief(call, (*args, *results))):
            self._look_for_unseen_work(args)
            self._device.add(name, pending, stack)
        size = len(args) + len(results)
        self._log += stack, name, is_jit, pending is not None, step, size, hooked, start, since, since
        return self._log

    def raised(self) -> None:
        if self._task.is_running():
            self._call = None

    def _look_for_unseen_work(self, args: Sequence[Any]) -> None:
        """If an operand is unfinished while the queue is empty, a call that was not seen is computing it."""
        if not self._device.queue and (pending := activity.first_unfinished(args[:_MAX_POLLED])) is not None:
            self._device.add("", pending)

    def _function_of(self, call: Call) -> JittedFunction:
        if (found := self._functions.get(call.params["jaxpr"])) is None:
            found = self._functions[call.params["jaxpr"]] = JittedFunction(recorded_body(call))
        return found

    def _probe(self, call: Call, results: Sequence[Any], stack: sources.Traceback, start: float, now: float) -> Step:
        """In a few short turns of a loop, wait to see how long the device goes on, for at most one turn."""
        if (step := self._steps.get(stack)) is None:
            library = stacks.library_called(list(sources.frames_of(stack)))
            step = self._steps[stack] = Step(stacks.place_of(stack, self._file).frames, library, kind_of(call).ops)
        elif len(step.probes) < _MAX_PROBES and (turn := now - step.latest) < _SHORT_TURN:
            while activity.unfinished(results[-1:]) is not None and perf_counter() < now + turn:
                sleep(50e-6)
            step.probes.append((now - start, perf_counter() - now))
        step.latest = now
        return step

    def read(self) -> None:
        """Turn the logged calls into spans.

        Between two samples the order of calls changes nothing, so those from one line share three spans: the gaps
        before them, the calls themselves, and the hooks.
        """
        log, self._log, spans, seen, batched = self._log, [], self.spans, self.calls, self._batched
        last = spans[-1].end if spans else self.start
        times = iter(self.sample_times[bisect.bisect_left(self.sample_times, last) :])
        next_tick, sites = next(times, math.inf), dict[tuple[sources.Traceback, str], tuple[Key, Key]]()
        keys, jit_keys, batch, running, hooks = list[Key](), list[Key](), None, 0.0, 0.0
        logged = zip(*[iter(log)] * _ITEMS_PER_CALL, strict=True)
        for stack, name, is_jit, is_async, step, size, hooked, start, end, until in logged:
            if (site := sites.get((stack, name))) is None:
                place = stacks.place_of(stack, self._file)
                site = sites[stack, name] = Key("run", name, place.key.line), place.key
                self.called_at[place.site] = name
            key, before = site
            keys.append(key)
            seen.append(SeenCall(start, end, name, is_async, self._hook_seconds + start - hooked, step, size))
            self._hook_seconds += (hook := start - hooked + until - end)
            if is_jit and before.phase != "trace" and last > self.start:
                jit_keys.append(key)
                if 0 <= hooked - last < self._shortest_gap:
                    self._shortest_gap = hooked - last
                if end - start < self._shortest_call:
                    self._shortest_call = end - start
            is_alone = next_tick <= until or hooked < last or step is not None
            if batch is not None and (is_alone or before != batch):
                spans += account.packed(last, running, hooks, _BATCHED, batch)
                batch, running, hooks = None, 0.0, 0.0
            if is_alone:
                self._add_hook(hooked, start, before)
                account.cover(spans, PhaseSpan(start, end, key))
                spans.append(PhaseSpan(end, until, RECORDER))
                while next_tick <= until:
                    next_tick = next(times, math.inf)
            else:
                batch, running, hooks = before, running + end - start, hooks + hook
                batched[key] += end - start
            last = until
        if batch is not None:
            spans += account.packed(last, running, hooks, _BATCHED, batch)
        self._counts.update(keys)
        self._jit_calls.update(jit_keys)

    def _add_hook(self, start: float, end: float, before: Key) -> None:
        """Add the recorder's work before a call, unless a stage inside the call has added it already."""
        if not self.spans or self.spans[-1].end <= start:
            self.spans.append(PhaseSpan(start, end, RECORDER, before))

    def on_stage(self, stage: Phase, name: str, start: float, end: float) -> None:
        if self._task.is_running() and not settings.is_own_work():
            with contextlib.suppress(Exception):  # It would reach the user's call. The samples then cover this stage.
                self._add_stage(stage, name, start, end)

    def _add_stage(self, stage: Phase, name: str, start: float, end: float) -> None:
        self.read()
        if self._call is not None:
            self._add_hook(*self._call[-2:], stacks.place_of(self._call[2], self._file).key)
        place = stacks.place_of(sources.stack_traceback(), self._file)
        key = Key(stage, place.name_for(name), place.key.line)
        while self._stages and self._stages[-1][0] >= start and self._stages[-1][1].phase in ("trace", "lower"):
            self._stages.pop()  # A nested jit is part of the outer one's trace.
        self._stages.append(((start + end) / 2, key))
        account.cover(self.spans, PhaseSpan(start, end, key, place.key))
        if stage == "compile":
            self.called_at[place.site] = key.function
            file = None if place.key.function else monitoring.compiled_function_file()
            if file is not None and sources.is_user_file(file):
                self.traced_at[key.line] = key.function
            seconds = sum(span.end - span.start for span in self.spans[-12:] if span.key[1:] == key[1:])
            is_slow = seconds >= SLOW_SECONDS and not private.missing(private.Feature.PROGRAMS)
            if is_slow and (compiled := monitoring.call_being_compiled()) is not None:
                with settings.without_recording():
                    body = recorded_body(compiled[0])
                found = [] if body is None else [(seconds, key.function, body)]
                self.slow = sorted([*self.slow, *found], key=lambda slow: -slow[0])[:_MAX_SLOW]
        self.spans.append(PhaseSpan(max(end, self.spans[-1].end), perf_counter(), RECORDER))

    def named(self, key: Key) -> Key:
        """Give a stage with no function the one that its line traced. A backward pass has none of the user's frames."""
        if key.phase not in ("trace", "lower", "compile"):
            return key
        return key._replace(function=key.function or self.traced_at.get(key.line, ""))

    def counts(self, *, saw_every_call: bool) -> collections.Counter[Key]:
        """How often each stage ran, and if no call was missed, each call."""
        stages = collections.Counter(key for _, key in self._stages)
        return stages + self._counts if saw_every_call else stages

    def adjust(self, spent: dict[Key, float]) -> None:
        """Give the batches' seconds to their calls, and the cost of JAX's slow path to the recorder."""
        batched, total = spent.pop(_BATCHED, 0.0), sum(self._batched.values())
        for key, seconds in self._batched.items() if total else ():
            spent[key] += batched * seconds / total
        if self._jit_calls.total() > 1:
            # Observed calls take JAX's slow path. The shortest gap and the shortest call tell what that costs.
            python = {key: seconds for key, seconds in spent.items() if key.phase == "python" and seconds > 0}
            gaps = self._shortest_gap * self._jit_calls.total()
            added = {key: gaps * seconds / sum(python.values()) for key, seconds in python.items()}
            added |= {key: n * self._shortest_call * _SLOW_PATH_SHARE for key, n in self._jit_calls.items()}
            for key, seconds in added.items():
                moved = min(seconds, spent[key])
                spent[key], spent[RECORDER] = spent[key] - moved, spent[RECORDER] + moved
