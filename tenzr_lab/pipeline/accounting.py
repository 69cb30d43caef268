"""Measuring where a run's time goes, without waiting for the device.

JAX's events time its stages, and the recorder's hooks time each call that it sees. The rest of the time, which
includes waits and loops on JAX's fast path, is sampled from another thread.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter, sleep
from typing import Any, NamedTuple

from tenzr_lab.analysis.costs import account, samples, waits
from tenzr_lab.analysis.costs.account import EARLIER_WORK, RECORDING, Account, AccountRow, Key, Phase, PhaseSpan
from tenzr_lab.analysis.costs.samples import LOOP_BACKLOG, Observation, SeenCall, SeenLoop, Step
from tenzr_lab.capture import lifetimes, turns
from tenzr_lab.capture.loops import Loop, jitted_functions, kind_of
from tenzr_lab.capture.parts import CellSection, FoldedLoop
from tenzr_lab.capture.pitfalls import Donations
from tenzr_lab.capture.record import Record
from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.compat import activity, arrays, jaxprs, monitoring, private, settings, sources
from tenzr_lab.compat.jaxprs import Call, Jaxpr
from tenzr_lab.findings import Findings, Outcome
from tenzr_lab.introspect import objects, sampling
from tenzr_lab.introspect.names import Names
from tenzr_lab.introspect.tasks import CurrentTask
from tenzr_lab.notes import Note, attempt
from tenzr_lab.pipeline import calls, stacks
from tenzr_lab.pipeline.device_queue import CallOrigin, DeviceQueue, JittedFunction
from tenzr_lab.program.builder import body_of

_SLOW = 0.2  # Seconds of tracing, lowering and compiling, from which a function's ops are counted by line.
_MAX_SLOW = 3
_MAX_POLLED = 8
_MAX_NEWEST = 64
_LEAST_ELEMENTS = 100  # A list of losses is long, and fills nothing.
_POLL_SHARE = 0.01  # Of the time, the most that listing all arrays after loops may take.
_MAX_DISPATCH = 100e-6
_SLOW_PATH_SHARE = 2 / 3  # Of the quickest observed call of a jitted function, what a plain call does not spend.
_NEAR = 0.02  # JAX's slow path, within so many seconds of an observed call, was taken for the recorder's sake.
_MAX_PROBES = 5
_SHORT_TURN = 0.04  # Samples cannot tell how much of a shorter turn the device works for.
_WAITS = ("block_until_ready", "asarray", "array", "asanyarray")  # These wait in C++, and leave no frame.
_LEAVE_CALLS_OUT = {"loop", "limit", "unrecorded", "failed"}
_RECORDING = Key("workbench", RECORDING)
_BATCHED = Key("run", "<calls between two samples>")
# Reading a stack between JAX's calls takes ten times as long as in one go, but a long run's would delay its report.
_READ_LATER = 100
_LOGGED = 10  # The items that one call adds to the log.
_FOLDED_TICKS, _FOLDED_SLOWDOWN = 16, 3  # A folded loop's turns are alike, so after some samples fewer will do.


class _Tick(NamedTuple):
    time: float
    idle: float
    is_prompt: bool
    sample: stacks.Sample
    device: str | None
    loop: SeenLoop | None
    turns: int
    unfinished: "CallOrigin | None"


class Meter:
    """Keeps the account of one run. Make it first, run the code inside `measuring`, then `settle` and `close`."""

    def __init__(self, file: str) -> None:
        self._file, self._created = file, perf_counter()
        self._start, self._end = self._created, float("inf")
        self._spans: list[PhaseSpan] = []
        self._ticks: list[_Tick] = []
        self._calls: list[SeenCall] = []
        self._counts = collections.Counter[Key]()
        self._stages: list[tuple[float, Key]] = []
        self._called_at: dict[object, str] = {}
        self._traced_at: dict[int | None, str] = {}
        self._account: Account | None = None
        self._slow: list[tuple[float, str, Jaxpr]] = []
        self._device, self._task = DeviceQueue(), CurrentTask()
        self._sampler: sampling.Sampler | None = None
        self._last: stacks.Sample | None = None
        self._call: tuple[Call, str, sources.Traceback, bool, bool, float, float] | None = None
        self._functions: weakref.WeakKeyDictionary[Jaxpr, JittedFunction] = weakref.WeakKeyDictionary()
        self._steps: dict[sources.Traceback, Step] = {}
        self._notes: list[Note] = []
        self._log: list[Any] = []
        """A few items for each call that has returned. Tuples would be more work for the garbage collector."""
        self._batched = collections.defaultdict[Key, float](float)
        """The seconds that the spans with the key `_BATCHED` stand for."""
        self._jit_calls = collections.Counter[Key]()
        """Those that a plain run makes on JAX's fast path."""
        self._shortest_gap = self._shortest_call = _MAX_DISPATCH
        self._old_arrays: set[int] = set()
        self._fullest: tuple[int, list[arrays.Aval]] = 0, []
        self.held_if_partial: Callable[[], Iterable[Any] | None] = lambda: None
        """The arrays that the recorder holds; None as long as it has seen every call."""
        self._watched: tuple[SeenLoop | None, turns.TurnCounter | None] = None, None
        self._next_poll = self._hook_seconds = 0.0
        self._ticks_at_fold = 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        with contextlib.suppress(Exception):  # It would fail the user's cell.
            self._note_what_is_older()
        self._start, self._task = perf_counter(), CurrentTask()
        try:
            with contextlib.suppress(RuntimeError):  # No thread can be started, so what is not timed counts as Python.
                self._sampler = sampling.Sampler(self._on_tick)
            with monitoring.listening_for_spans(self._on_stage):
                yield
            since = perf_counter()
            with contextlib.suppress(Exception):  # It would fail the user's cell. The samples then cover its calls.
                with objects.collector_paused():
                    self._read_log()
                self._poll("")
            self._spans.append(PhaseSpan(since, perf_counter(), _RECORDING, Key("python")))
        except BaseException:
            self.stop()
            raise
        finally:
            self._end = perf_counter()

    def stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
        self._device, self._slow, self._call, self._sampler = DeviceQueue(), [], None, None
        self._watched, self.held_if_partial = (None, None), lambda: None
        self._functions.clear()

    def _note_what_is_older(self) -> None:
        self._old_arrays = set(map(id, alive := activity.live_arrays()))
        if (pending := activity.first_unfinished(alive[:_MAX_NEWEST])) is not None:
            self._device.add(EARLIER_WORK, pending)

    def _poll(self, function: str) -> None:
        """Look for the results of calls that were not seen: what the device has left of them, and what they fill."""
        alive, queued = activity.live_arrays(), {id(each.array()) for each in self._device.queue.copy()}
        # The device runs calls in order, so the newest unfinished result stands for all of them.
        if (pending := activity.first_unfinished(alive[:_MAX_NEWEST])) is not None and id(pending) not in queued:
            self._device.add(function, pending)
        if (held := self.held_if_partial()) is not None:
            others = {*self._old_arrays, *map(id, held), *queued}
            new = [array for array in alive if id(array) not in others and array.size >= _LEAST_ELEMENTS]
            made = [array.aval for array in activity.without_views(new)]
            self._fullest = max(self._fullest, (sum(map(arrays.nbytes, made)), made), key=lambda found: found[0])

    # What the code's own thread reports.

    def starting(self, call: Call, args: Sequence[Any], stack: sources.Traceback, since: float) -> None:
        """The recorder has been at work `since` then, and now lets the call run."""
        if not self._task.is_running():
            return
        params = call.params
        is_jit = "jaxpr" in params and "name" in params
        if is_users := is_jit and call.primitive.name == "jit" and not kind_of(call).is_jaxs:
            self._look_for_unseen_work(args)
        name = params["name"] if is_jit else call.primitive.name
        self._call = call, name, stack, is_jit, is_users, since, perf_counter()

    def returned(self, call: Call, args: Sequence[Any], results: Sequence[Any], since: float) -> list[Any] | None:
        """The call returned at `since`. Tell this before the recorder's own work.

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
            begun = max(start, self._spans[-1].end if self._spans else 0.0)  # After any compile inside the call.
            if pending is None:
                device.finished.append((jitted, since - max(begun, min(since, device.free_since))))
            else:
                device.add(name, pending, stack, jitted, begun)
            step = self._probe(call, results, stack, start, since)
        # No sample would find a brief call running, so it is queued only to show that the device has work.
        elif pending is not None and not (self._device.queue and activity.is_brief(call, (*args, *results))):
            self._look_for_unseen_work(args)
            self._device.add(name, pending, stack)
        self._log += (
            stack,
            name,
            is_jit,
            pending is not None,
            step,
            len(args) + len(results),
            hooked,
            start,
            since,
            since,
        )
        return self._log

    def raised(self) -> None:
        if self._task.is_running():
            self._call = None

    def _look_for_unseen_work(self, args: Sequence[Any]) -> None:
        if not self._device.queue and (pending := activity.first_unfinished(args[:_MAX_POLLED])) is not None:
            self._device.add("", pending)

    def _function_of(self, call: Call) -> JittedFunction:
        if (found := self._functions.get(call.params["jaxpr"])) is None:
            found = self._functions[call.params["jaxpr"]] = JittedFunction(calls.recorded_body(call))
        return found

    def finished_calls(self) -> list[tuple[Jaxpr, float]]:
        """The bodies of the observed calls of jitted functions that are over, with the seconds that each call took."""
        device = self._device
        done, left = device.finished[:], list(device.queue.copy())
        if left and activity.is_finished(left[-1].array()):  # The sampler has yet to see that.
            done += device.times_of(left, perf_counter())
        return [(function.body, seconds) for function, seconds in done if function.body is not None]

    def _probe(self, call: Call, results: Sequence[Any], stack: sources.Traceback, start: float, now: float) -> Step:
        """In a few short turns of a loop, wait to see how long the device goes on, for at most one turn."""
        if (step := self._steps.get(stack)) is None:
            library = stacks.library_called(list(zip(*stack.raw_frames(), strict=True)))
            step = self._steps[stack] = Step(stacks.place_of(stack, self._file).frames, library, kind_of(call).ops)
        elif len(step.probes) < _MAX_PROBES and (turn := now - step.latest) < _SHORT_TURN:
            while activity.unfinished(results[-1:]) is not None and perf_counter() < now + turn:
                sleep(50e-6)
            step.probes.append((now - start, perf_counter() - now))
        step.latest = now
        return step

    def latest_calls(self, count: int) -> list[SeenCall]:
        self._read_log()
        return self._calls[-count:]

    def folded(self, loop: SeenLoop, watch: turns.TurnCounter) -> None:
        """A loop goes on unobserved."""
        self._watched, self._ticks_at_fold = (loop, watch), len(self._ticks)

    def unfolded(self) -> None:
        """The loop is over, or its calls are observed again."""
        if (since := perf_counter()) >= self._next_poll:
            self._poll(LOOP_BACKLOG)
            self._read_log()
            self._spans.append(PhaseSpan(since, until := perf_counter(), _RECORDING))
            self._next_poll = until + (until - since) / _POLL_SHARE
        self._watched = self._watched[0], None

    def _read_log(self) -> None:
        """Turn the logged calls into spans.

        Between two samples the order of calls changes nothing, so those from one line share three spans: the gaps
        before them, the calls themselves, and the hooks.
        """
        log, self._log, spans, seen, batched = self._log, [], self._spans, self._calls, self._batched
        last, ticks = spans[-1].end if spans else self._start, self._ticks
        times = (ticks[index].time for index in range(bisect.bisect(ticks, (last,)), len(ticks)))
        next_tick, sites = next(times, math.inf), dict[tuple[sources.Traceback, str], tuple[Key, Key]]()
        keys, jit_keys, batch, running, hooks = list[Key](), list[Key](), None, 0.0, 0.0
        for stack, name, is_jit, is_async, step, size, hooked, start, end, until in zip(
            *[iter(log)] * _LOGGED, strict=True
        ):
            if (site := sites.get((stack, name))) is None:
                place = stacks.place_of(stack, self._file)
                site = sites[stack, name] = Key("run", name, place.key.line), place.key
                self._called_at[place.site] = name
            key, before = site
            keys.append(key)
            seen.append(SeenCall(start, end, name, is_async, self._hook_seconds + start - hooked, step, size))
            self._hook_seconds += (hook := start - hooked + until - end)
            if is_jit and before.phase != "trace" and last > self._start:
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
                spans.append(PhaseSpan(end, until, _RECORDING))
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
        """Add the recorder's work before a call, unless a stage inside the call has seen to that."""
        if not self._spans or self._spans[-1].end <= start:
            self._spans.append(PhaseSpan(start, end, _RECORDING, before))

    def _on_stage(self, stage: Phase, name: str, start: float, end: float) -> None:
        if self._task.is_running() and not settings.is_own_work():
            with contextlib.suppress(Exception):  # It would reach the user's call. The samples then cover this stage.
                self._add_stage(stage, name, start, end)

    def _add_stage(self, stage: Phase, name: str, start: float, end: float) -> None:
        self._read_log()
        if self._call is not None:
            self._add_hook(*self._call[-2:], stacks.place_of(self._call[2], self._file).key)
        place = stacks.place_of(sources.stack_traceback(), self._file)
        key = Key(stage, place.name_for(name), place.key.line)
        while self._stages and self._stages[-1][0] >= start and self._stages[-1][1].phase in ("trace", "lower"):
            self._stages.pop()  # A nested jit is part of the outer one's trace.
        self._stages.append(((start + end) / 2, key))
        account.cover(self._spans, PhaseSpan(start, end, key, place.key))
        if stage == "compile":
            self._called_at[place.site] = key.function
            file = None if place.key.function else monitoring.compiled_function_file()
            if file is not None and sources.is_user_file(file):
                self._traced_at[key.line] = key.function
            seconds = sum(span.end - span.start for span in self._spans[-12:] if span.key[1:] == key[1:])
            is_slow = seconds >= _SLOW and not private.missing(private.Feature.PROGRAMS)
            if is_slow and (compiled := monitoring.call_being_compiled()) is not None:
                with settings.without_recording():
                    body = calls.recorded_body(compiled[0])
                found = [] if body is None else [(seconds, key.function, body)]
                self._slow = sorted([*self._slow, *found], key=lambda slow: -slow[0])[:_MAX_SLOW]
        self._spans.append(PhaseSpan(max(end, self._spans[-1].end), perf_counter(), _RECORDING))

    def _named(self, key: Key) -> Key:
        """A backward pass shows none of the user's frames, so it goes by the function that its line traced."""
        if key.phase not in ("trace", "lower", "compile"):
            return key
        return key._replace(function=key.function or self._traced_at.get(key.line, ""))

    # What the sampler's thread reports.

    def _on_tick(self, tick: sampling.Tick) -> int:
        if (sample := self._last) is None or (tick.time < self._end and sample.stack != tick.stack):
            sample = self._last = stacks.Sample(tick.stack, self._file)
        if len(self._ticks) > _READ_LATER:
            sample.place()
        (device, unfinished), (loop, watch) = self._device.running(), self._watched
        if tick.time >= self._end and self._device.has_only_earlier_work():
            device = None  # The code has left nothing of its own to wait for.
        turned = 0 if watch is None else watch.new_turns()
        loop = loop if watch is not None or device == LOOP_BACKLOG else None
        self._ticks.append(_Tick(tick.time, tick.idle, tick.is_prompt, sample, device, loop, turned, unfinished))
        if tick.time >= self._end and device is None:
            return 0
        is_steady = watch is not None and device is None and len(self._ticks) > self._ticks_at_fold + _FOLDED_TICKS
        return _FOLDED_SLOWDOWN if is_steady else 1

    def _observations(self) -> list[Observation]:
        found, seen = [], [call.end for call in self._calls]
        ticks = self._ticks[:]
        for key in (tick.sample.place().key for tick in ticks):
            if key.phase == "trace" and key.function:
                self._traced_at.setdefault(key.line, key.function)
        for time, idle, is_prompt, sample, device, loop, turned, _ in ticks:
            place = sample.place()
            key, is_busy = self._named(place.key), device is not None or loop is not None
            if place.is_on_slow_path and bisect.bisect(seen, time - _NEAR) < bisect.bisect(seen, time + _NEAR):
                key = _RECORDING
            elif key.phase == "python" and place.site in self._called_at:
                key = Key("run", self._called_at[place.site], key.line)
            elif key.phase == "python" and loop is not None and place.callee in loop.jitted:
                key = Key("run", loop.jitted[place.callee], key.line)
            elif key.phase == "python" and (place.callee in _WAITS or (place.is_in_numpy and is_busy)):
                # NumPy's own work lets go of the GIL too, so there only time off the CPU is a wait.
                key, is_prompt = Key("run", "", key.line), is_prompt and place.callee == "block_until_ready"
            found.append(Observation(time, key, idle, is_prompt, device, place.is_in_jax, loop, turned, place.frames))
        return found

    # The result.

    def settle(self, record: Record) -> Record:
        """Make the account up to the code's last line, and add to the record what its unseen calls held."""
        parts = (*record.before, record, *record.after)
        kinds = {note.kind for part in parts for note in part.notes}
        is_whole = all(part.stretch.repeats == 1 for part in parts) and not kinds & _LEAVE_CALLS_OUT
        self._account = self._of_the_code(saw_every_call=is_whole)
        if not self._fullest[0] or record.program is None:
            return record
        histories = (*record.lifetimes, lifetimes.of_one_moment(self._fullest[1]))
        before, after = (
            [dataclasses.replace(r, lifetimes=histories) for r in rs] for rs in (record.before, record.after)
        )
        return dataclasses.replace(record, lifetimes=histories, before=before, after=after)

    def _of_the_code(self, *, saw_every_call: bool) -> Account:
        observed = self._observations()
        during = [s for s in samples.interpreted(self._start, observed, self._calls) if s.time <= self._end]
        named = functools.cache(self._named)
        spans = [span if span.before is None else PhaseSpan(*span[:3], named(span.before)) for span in self._spans]
        spent = account.apportion(self._start, self._end, spans, during)
        spent[_RECORDING] += self._start - self._created
        batched, total = spent.pop(_BATCHED, 0.0), sum(self._batched.values())
        for key, seconds in self._batched.items() if total else ():
            spent[key] += batched * seconds / total
        with attempt("looking for an idle device", self._notes):
            self._notes += waits.overhead_notes(self._calls, spans, observed, during, self._file)
        if self._jit_calls.total() > 1:
            # Observed calls take JAX's slow path. The shortest gap and the shortest call tell what that costs.
            python = {key: seconds for key, seconds in spent.items() if key.phase == "python" and seconds > 0}
            gaps = self._shortest_gap * self._jit_calls.total()
            added = {key: gaps * seconds / sum(python.values()) for key, seconds in python.items()}
            added |= {key: n * self._shortest_call * _SLOW_PATH_SHARE for key, n in self._jit_calls.items()}
            for key, seconds in added.items():
                moved = min(seconds, spent[key])
                spent[key], spent[_RECORDING] = spent[key] - moved, spent[_RECORDING] + moved
        counts = collections.Counter(key for _, key in self._stages)
        counts.update(self._counts if saw_every_call else {})
        entries = [AccountRow(*key, seconds, counts.get(key)) for key, seconds in spent.items() if seconds > 0]
        return Account(entries, self._end, [_origins(name, body) for _, name, body in self._slow])

    def close(self, outcome: Outcome) -> Outcome:
        """Add the time since the last line, with that of the work that the code left the device."""
        is_finished = self._device.is_finished()
        self.stop()
        if self._account is None:
            return outcome
        running, last = collections.defaultdict[str, float](float), self._end
        observed = self._observations() if any(t.device is not None and t.time > last for t in self._ticks) else []
        for sample in samples.interpreted(self._start, observed, self._calls) if observed else ():
            if sample.time > last and sample.is_device_busy:
                for function, share in sample.waits_for.items():
                    running[function] += (sample.time - last) * share
                last = sample.time
        made = dataclasses.replace(self._account, is_finished=is_finished)
        with attempt("looking for stopwatches", self._notes):
            moments = list(self._moments()) if any(tick.unfinished for tick in self._ticks) else []
            self._notes += waits.timer_notes(moments, self._file, is_finished=is_finished)
        return outcome.with_account(made.extended(perf_counter(), running), self._notes)

    def _moments(self) -> Iterator[waits.Moment]:
        before = self._start
        for tick in self._ticks[:]:
            frames = tick.sample.place().frames if tick.time < self._end else ()
            # A call that was made after the stack was read says nothing of that stack.
            if (call := tick.unfinished) is None or call.stack is None or call.seen_at > tick.time:
                yield waits.Moment(tick.time - before, frames, "", ())
            elif call.function != EARLIER_WORK:
                name = "" if call.function == LOOP_BACKLOG else call.function
                yield waits.Moment(
                    tick.time - max(before, call.seen_at), frames, name, stacks.place_of(call.stack, self._file).frames
                )
            before = tick.time


def _origins(name: str, body: Jaxpr) -> account.SlowStageLines:
    with settings.without_recording():
        return account.origins(name, body_of(body).ops)


class MeteredRecorder(Recorder):
    """A recorder that tells a meter of each call, and of the time that it takes itself."""

    meter: Meter
    other_holders: Sequence[Callable[[], Iterable[Any]]] = ()
    """Each gives the copies of arrays that another observer holds."""
    donations: Donations | None = None

    @functools.cached_property
    def _seen(self) -> dict[FoldedLoop, SeenLoop]:
        return {}

    def recording(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        self.meter.held_if_partial = self._held_if_partial
        return super().recording()

    def _held_if_partial(self) -> Iterable[Any] | None:
        tapes = [part.tape for part in (*self.parts.all, self._section, self._iteration) if part is not None]
        if all(tape.partial is None for tape in tapes):
            return None
        others = (array for held in self.other_holders for array in held())
        return [*others, *(array for tape in tapes for array in lifetimes.held_for(tape))]

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        since = perf_counter()
        super().starting(call, args)
        try:
            if self.donations is not None and jaxprs.donates(call):
                self.donations.add(call, args, sources.stack_traceback())
            if self.running_call is not None:
                self.meter.starting(call, args, self.stack, since)
        except Exception:  # noqa: BLE001 (the user's code is on the stack, and the samples then cover this call)
            pass

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        since = perf_counter()
        try:
            log = self.meter.returned(call, args, results, since)
        except Exception:  # noqa: BLE001 (as above)
            log = None
        super().executed(call, args, results)
        if log:
            log[-1] = perf_counter()

    def raised(self) -> None:
        super().raised()
        self.meter.raised()

    def _step_aside(self, section: CellSection, part: FoldedLoop, loop: Loop, names: Names, operands: int) -> None:
        if part not in self._seen:  # Once the loop is watched, its frame's variables must not be read.
            frame = next(frame for frame in self._frames() if frame.f_code is loop.site[-1][0])
            seen = self.meter.latest_calls(len(section.marks) - 1 - loop.first)  # The last mark's call is yet to run.
            self._seen[part] = SeenLoop(seen, loop.finished, jitted_functions(frame, loop.span))
        super()._step_aside(section, part, loop, names, operands)
        if self._visit is not None and self._visit.watch is not None:
            self.meter.folded(self._seen[part], self._visit.watch)

    def _watch_ended(self, has_left: bool) -> None:
        super()._watch_ended(has_left)
        with contextlib.suppress(Exception):  # The user's code is on the stack.
            self.meter.unfolded()


def of_function(findings: Findings, record: Record, name: str, line: int | None, start: float) -> Account:
    """The account of `tz.explore`, where the workbench's trace and compile are those of the function."""
    part, entries = findings.main, [AccountRow("trace", name, line, record.trace_seconds or 0.0, 1)]
    executable = part.executable if part is not None and part.cache is not None and not part.cache.lookup.hit else None
    if executable is not None and (executable.compiled.borrowed_at or start) >= start:
        backend = executable.compiled.seconds
        entries.append(AccountRow("lower", name, line, max(0.0, executable.compile_seconds - backend), 1))
        entries.append(AccountRow("compile", name, line, backend, 1))
    seconds = sum(entry.seconds for entry in entries)
    slow = [account.origins(name, record.program.ops)] if seconds >= _SLOW and record.program is not None else []
    return Account(entries, start + seconds, slow, "Preparing the function").extended(perf_counter())
