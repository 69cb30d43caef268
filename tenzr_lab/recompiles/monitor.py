"""Listening to JAX's compiles, and passing each one on with its explanation."""

import collections
import contextlib
import dataclasses
import linecache
import threading
from collections.abc import Callable, Iterator, Sequence

from tenzr_lab.cache import borrowing
from tenzr_lab.capture.donations import Donations
from tenzr_lab.compat import features, monitoring, settings, sources
from tenzr_lab.errors import first_line
from tenzr_lab.introspect.tasks import CurrentTask
from tenzr_lab.notes import Note
from tenzr_lab.recompiles import findings, stale
from tenzr_lab.recompiles.findings import Compile, Tally, Total
from tenzr_lab.recompiles.history import History

_MAX_UNREPORTED = 200  # The recompiles that are kept until a report is made for their lines.


class _Stages(threading.local):
    """The stages that this thread's next compile has been through so far."""

    name = ""
    seconds = 0.0
    was_traced = False


class CompileMonitor:
    """Keeps the record of JAX's compiles. It explains each one once, and listens only while it has a subscriber."""

    def __init__(self) -> None:
        self.traces, self.donations = stale.Traces(), Donations()
        self._subscribers: list[Callable[[Compile], None]] = []
        self._lock, self._stages, self._listener = threading.RLock(), _Stages(), contextlib.ExitStack()
        self._borrowing = borrowing.Listener()
        self.clear()

    def clear(self) -> None:
        """Forget the compiles. `traces` stays, since JAX keeps its traces too, and they can still go stale."""
        self._history, self._tally = History(self.traces), Tally()
        self._unreported: collections.deque[Compile] = collections.deque(maxlen=_MAX_UNREPORTED)

    def notes_on(self, totals: Sequence[Total], text: str, file: str) -> list[Note]:
        """The `recompile` notes of a run. Recompiles that its lines made earlier, with no report, are told once too."""
        wanted = {line.strip() for line in text.splitlines()} - {""}
        numbers = {line.strip(): number for number, line in reversed(list(enumerate(linecache.getlines(file), 1)))}
        earlier, lines = Tally(), dict[str | None, int | None]()
        with self._lock:
            for found in list(self._unreported):
                frames = sources.user_frames(found.stack)
                texts = [linecache.getline(code.co_filename, line).strip() for code, line in frames]
                if (line := next((line for line in texts if line in wanted), None)) is not None:
                    self._unreported.remove(found)
                    is_alive = found.owner is not None and found.owner() is not None
                    if is_alive and all(total.function != found.function for total in totals):
                        earlier.add(found)
                        lines.setdefault(found.function, numbers.get(line))
        missed = [findings.earlier_note(t, lines[t.function]) for t in earlier.totals() if t.is_avoidable]
        return [*findings.recompile_notes(totals, file), *missed[:3]]

    def stale_note(self, function: str) -> Note | None:
        """A note if the jitted function of this name, which is being called now, uses a stale trace."""
        return None if (trace := self.traces.check_call(function)) is None else trace.note()

    def totals(self) -> list[Total]:
        """The compiles seen since the last `clear`."""
        return self._tally.totals()

    @contextlib.contextmanager
    def subscribed(self, subscriber: Callable[[Compile], None]) -> Iterator[None]:
        """Pass each compile, on any thread, to the subscriber."""
        works = features.works(features.Feature.RECOMPILES)
        with self._lock:
            if works:
                self._listener.close()  # Registered anew, since the user may have cleared JAX's listeners.
                self._listener.enter_context(monitoring.listening(self._on_stage))
            self._subscribers.append(subscriber)
        try:
            yield
        finally:
            with self._lock:
                self._subscribers.remove(subscriber)
                if not self._subscribers:
                    self._listener.close()

    def counting_into(self, tally: Tally) -> contextlib.AbstractContextManager[None]:
        """Add the compiles of this thread, or of this async task, to a tally."""
        task = CurrentTask()
        return self.subscribed(lambda found: tally.add(found) if task.is_running() else None)

    def _on_stage(self, stage: monitoring.Stage, name: str, seconds: float) -> None:
        if settings.is_own_work():
            return
        self._borrowing.on_stage(stage, name, seconds)
        stages = self._stages
        if stage == "trace" or name != stages.name:
            stages.name, stages.seconds, stages.was_traced = name, 0.0, stage == "trace"
        stages.seconds += seconds
        if stage not in ("compile", "load"):
            return
        stages.name = ""
        try:
            with settings.own_work():
                found = self._history.explain(name, call := monitoring.jit_call(), stages.seconds, stages.was_traced)
                if call is not None and call.donated and (compiled := monitoring.call_being_compiled()) is not None:
                    self.donations.add(*compiled, found.stack, is_recorded=False)
        except Exception as error:  # noqa: BLE001 (it would reach the user's call)
            why = f"cannot be explained: {type(error).__name__}: {first_line(error)}"
            found = Compile(name, stages.seconds, sources.stack_traceback(), remark=why)
        found = dataclasses.replace(found, is_loaded=stage == "load")
        with self._lock:
            if found.changes and not found.is_expected:
                self._unreported.append(found)
            for subscriber in (self._tally.add, *self._subscribers):
                subscriber(found)
