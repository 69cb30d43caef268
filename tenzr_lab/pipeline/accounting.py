"""Measuring where a run's time goes, without waiting for the device.

JAX's events time its stages, and the recorder's hooks time each call that it sees (`call_log.py`). The rest of the
time, which includes waits and loops on JAX's fast path, is sampled from another thread (`sample_log.py`).
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from tenzr_lab.analysis.costs import account, samples, stopwatches, waits
from tenzr_lab.analysis.costs.account import EARLIER_WORK, RECORDER, SLOW_SECONDS, Account, AccountRow, Key, PhaseSpan
from tenzr_lab.analysis.costs.samples import SeenLoop
from tenzr_lab.capture import lifetimes
from tenzr_lab.capture.loops import Loop, jitted_functions
from tenzr_lab.capture.parts import CellSection, FoldedLoop
from tenzr_lab.capture.record import Record
from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.compat import activity, arrays, jaxprs, monitoring, settings, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.findings import Findings, Outcome
from tenzr_lab.introspect import collector, sampling
from tenzr_lab.introspect.names import Names
from tenzr_lab.notes import Note, attempt
from tenzr_lab.pipeline.call_log import CallLog, DeviceQueue
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.sample_log import SampleLog
from tenzr_lab.program.builder import body_of
from tenzr_lab.recompiles.monitor import CompileMonitor

_MAX_NEWEST = 64  # The device runs calls in order, so only the newest arrays can be unfinished.
_LEAST_ELEMENTS = 100  # Smaller arrays, such as those in a long list of losses, do not fill the memory.
_POLL_SHARE = 0.01  # Listing all live arrays after loops may take at most this share of the time.
_KINDS_THAT_MISS_CALLS = {"loop", "limit", "unrecorded", "failed"}

HeldArrays = Callable[[], Iterable[Any] | None]
"""Returns the arrays that the workbench holds, or None if the code's own arrays need not be counted."""


class Meter:
    """Keeps the account of one run. Make it first, run the code inside `measuring`, then `settle` and `close`."""

    def __init__(self, file: str) -> None:
        self._file, self._created = file, perf_counter()
        self.device = DeviceQueue()
        self.log = CallLog(file, self.device)
        self.samples = SampleLog(file, self.device, self.log)
        self._sampler: sampling.Sampler | None = None
        self._account: Account | None = None
        self._notes: list[Note] = []
        self._old_arrays: set[int] = set()
        self._fullest: tuple[int, list[arrays.Aval]] = 0, []
        """The bytes and the types of the code's live arrays, at the poll that found the most."""
        self._next_poll = 0.0

    @contextlib.contextmanager
    def measuring(self, held: HeldArrays) -> Iterator[None]:
        with contextlib.suppress(Exception):  # An error here would fail the user's cell.
            self._note_what_is_older()
        self.log.begin()
        try:
            with contextlib.suppress(RuntimeError):  # No thread can be started, so what is not timed counts as Python.
                self._sampler = sampling.Sampler(self.samples.on_tick)
            with monitoring.listening_for_spans(self.log.on_stage):
                yield
            since = perf_counter()
            with contextlib.suppress(Exception):  # As above. The samples then cover the cell's calls.
                with collector.collector_paused():
                    self.log.read()
                self._poll("", held)
            self.log.spans.append(PhaseSpan(since, perf_counter(), RECORDER, Key("python")))
        except BaseException:
            self.stop()
            raise
        finally:
            self.samples.end = perf_counter()

    def stop(self) -> None:
        """Stop sampling, and let go of every array, frame and jaxpr."""
        if self._sampler is not None:
            self._sampler.stop()
        self.device.clear()
        self.samples.unfolded()
        self.log.release()

    def unfolded(self, held: HeldArrays) -> None:
        """Note that a folded loop is over, or that its calls are observed again."""
        if (since := perf_counter()) >= self._next_poll:
            self._poll(samples.LOOP_BACKLOG, held)
            self.log.read()
            self.log.spans.append(PhaseSpan(since, until := perf_counter(), RECORDER))
            self._next_poll = until + (until - since) / _POLL_SHARE
        self.samples.unfolded()

    def _note_what_is_older(self) -> None:
        self._old_arrays = set(map(id, alive := activity.live_arrays()))
        if (pending := activity.first_unfinished(alive[:_MAX_NEWEST])) is not None:
            self.device.add(EARLIER_WORK, pending)

    def _poll(self, function: str, held: HeldArrays) -> None:
        """Find the results of calls that were not seen: queue any that is unfinished, and add up their memory."""
        alive, queued = activity.live_arrays(), {id(each.array()) for each in self.device.queue.copy()}
        # The newest unfinished result stands for all of them.
        if (pending := activity.first_unfinished(alive[:_MAX_NEWEST])) is not None and id(pending) not in queued:
            self.device.add(function, pending)
        if (ours := held()) is not None:
            others = {*self._old_arrays, *map(id, ours), *queued}
            new = [array for array in alive if id(array) not in others and array.size >= _LEAST_ELEMENTS]
            made = [array.aval for array in activity.without_views(new)]
            self._fullest = max(self._fullest, (sum(map(arrays.nbytes, made)), made), key=lambda found: found[0])

    def settle(self, record: Record) -> Record:
        """Make the account up to the code's last line, and add to the record the arrays that unseen calls made."""
        parts = (*record.before, record, *record.after)
        kinds = {note.kind for part in parts for note in part.notes}
        is_whole = all(part.stretch.repeats == 1 for part in parts) and not kinds & _KINDS_THAT_MISS_CALLS
        self._account = self._of_the_code(saw_every_call=is_whole)
        if not self._fullest[0] or record.program is None:
            return record
        return record.with_each_part(lifetimes=(*record.lifetimes, lifetimes.of_one_moment(self._fullest[1])))

    def _of_the_code(self, *, saw_every_call: bool) -> Account:
        log, end, observed = self.log, self.samples.end, self.samples.observations()
        during = [sample for sample in samples.interpreted(log.start, observed, log.calls) if sample.time <= end]
        named = functools.cache(log.named)
        spans = [span if span.before is None else PhaseSpan(*span[:3], named(span.before)) for span in log.spans]
        spent = account.apportion(log.start, end, spans, during)
        spent[RECORDER] += log.start - self._created
        log.adjust(spent)
        with attempt("looking for an idle device", self._notes):
            self._notes += waits.overhead_notes(log.calls, spans, observed, during, self._file)
        counts = log.counts(saw_every_call=saw_every_call)
        entries = [AccountRow(*key, seconds, counts.get(key)) for key, seconds in spent.items() if seconds > 0]
        origins = []
        for _, name, body in log.slow:
            with settings.without_recording():
                origins.append(account.origins(name, body_of(body).ops))
        return Account(entries, end, origins)

    def close(self, outcome: Outcome) -> Outcome:
        """Add the time since the code's last line: the report's, and that of any work left on the device."""
        is_finished = self.device.is_finished()
        self.stop()
        if self._account is None:
            return outcome
        running, last = collections.defaultdict[str, float](float), self.samples.end
        if self.samples.found_work_left():
            for sample in samples.interpreted(self.log.start, self.samples.observations(), self.log.calls):
                if sample.time > last and sample.is_device_busy:
                    for function, share in sample.waits_for.items():
                        running[function] += (sample.time - last) * share
                    last = sample.time
        made = dataclasses.replace(self._account, is_finished=is_finished)
        with attempt("looking for stopwatches", self._notes):
            self._notes += stopwatches.timer_notes(list(self.samples.moments()), self._file, is_finished=is_finished)
        return outcome.with_account(made.extended(perf_counter(), running), self._notes)


def of_function(findings: Findings, record: Record, name: str, line: int | None, start: float) -> Account:
    """The account of `tz.explore`, where the workbench's trace and compile are those of the function."""
    part, entries = findings.main, [AccountRow("trace", name, line, record.trace_seconds or 0.0, 1)]
    executable = part.executable if part is not None and part.cache is not None and not part.cache.lookup.hit else None
    if executable is not None and (executable.compiled.borrowed_at or start) >= start:
        backend = executable.compiled.seconds
        entries.append(AccountRow("lower", name, line, max(0.0, executable.compile_seconds - backend), 1))
        entries.append(AccountRow("compile", name, line, backend, 1))
    seconds = sum(entry.seconds for entry in entries)
    program = record.program
    slow = [account.origins(name, program.ops)] if seconds >= SLOW_SECONDS and program is not None else []
    return Account(entries, start + seconds, slow, "Preparing the function").extended(perf_counter())


class MeteredRecorder(Recorder):
    """Each of `other_holders` returns the copies of arrays that another observer holds."""

    def __init__(
        self,
        known: Names,
        file: str,
        options: Options,
        meter: Meter,
        compiles: CompileMonitor,
        other_holders: Sequence[HeldArrays],
        *,
        keeps_dropped: bool,
        is_script: bool,
    ) -> None:
        super().__init__(
            known,
            file,
            options.max_ops,
            check_stale=compiles.stale_note,
            remembers=True,
            for_numerics="numerics" in options.show,
            keeps_dropped=keeps_dropped,
            is_script=is_script,
        )
        self._meter, self._log, self._donations = meter, meter.log, compiles.donations
        self._other_holders = other_holders
        self._seen: dict[FoldedLoop, SeenLoop] = {}

    def held_if_partial(self) -> Iterable[Any] | None:
        """The arrays that the observers hold; or None, as long as the tapes have every call."""
        tapes = [part.tape for part in (*self.parts.all, self._section, self._iteration) if part is not None]
        if all(tape.partial is None for tape in tapes):
            return None
        others = (array for held in self._other_holders for array in held() or ())
        return [*others, *(array for tape in tapes for array in lifetimes.held_for(tape))]

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        since = perf_counter()
        super().starting(call, args)
        try:
            if jaxprs.donates(call):
                self._donations.add(call, args, sources.stack_traceback())
            if self.running_call is not None:
                self._log.starting(call, self.running_call[1], args, self.stack, since)
        except Exception:  # noqa: BLE001 (the user's code is on the stack, and the samples then cover this call)
            pass

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        since = perf_counter()
        try:
            log = self._log.returned(call, args, results, since)
        except Exception:  # noqa: BLE001 (as above)
            log = None
        super().executed(call, args, results)
        if log:
            log[-1] = perf_counter()

    def raised(self) -> None:
        super().raised()
        self._log.raised()

    def _step_aside(self, section: CellSection, part: FoldedLoop, loop: Loop, names: Names, operands: int) -> None:
        if part not in self._seen:  # Once the loop is watched, its frame's variables must not be read.
            frame = next(frame for frame in self._frames() if frame.f_code is loop.code)
            self._log.read()
            count = len(section.marks) - 1 - loop.first  # The last mark's call is yet to run.
            self._seen[part] = SeenLoop(self._log.calls[-count:], loop.finished, jitted_functions(frame, loop.span))
        super()._step_aside(section, part, loop, names, operands)
        if self._visit is not None and self._visit.watch is not None:
            self._meter.samples.folded(self._seen[part], self._visit.watch)

    def _watch_ended(self, has_left: bool) -> None:
        super()._watch_ended(has_left)
        with contextlib.suppress(Exception):  # The user's code is on the stack.
            self._meter.unfolded(self.held_if_partial)
