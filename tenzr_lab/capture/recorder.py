"""Recording the array operations of code while it runs once, as ordinary JAX.

A cell is recorded and not traced, since tracing would repeat or lose its side effects. Compiled results differ from
eager ones in their last bits, so they never replace the user's values.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from tenzr_lab import notes
from tenzr_lab.capture import building
from tenzr_lab.capture.kinds import CallKind, kind_of
from tenzr_lab.capture.liveness import watching_the_collector
from tenzr_lab.capture.loops import FOLD_FROM, Loop
from tenzr_lab.capture.parts import MAX_PARTS, CellSection, FoldedLoop, Iteration, Parts, ScriptParts, Visit
from tenzr_lab.capture.pitfalls import Pitfalls, StaleCheck
from tenzr_lab.capture.tape import Tape
from tenzr_lab.compat import arrays, dispatch, monitoring, observing, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.compat.sources import CallSite
from tenzr_lab.interrupts import redelivering_interrupts
from tenzr_lab.introspect.names import Names, of_frame
from tenzr_lab.introspect.tasks import CurrentTask
from tenzr_lab.program.source import current_line

_LAST_TRY = 4 * FOLD_FROM  # A loop that has had no typical iteration by now is not going to have one.
_FOLD_FROM_OPS = 1000  # XLA takes seconds for this many ops, so even a short loop around a jitted function is folded.
_MAX_LOOKS = 8  # How often a tape may search the variables again. Each search delays the code.
_MAX_VISITS = 200  # After this many visits to folded loops, recording ends if it has taken a fifth of the time.


class Recorder:
    """Notes the JAX calls of one thread or async task. `capture.outputs.finish` turns its `parts` into a `Record`.

    A section's tape holds every call, up to the limits. Shortly before a loop is long enough to fold, one iteration is
    also recorded on a second tape. If the loop goes on, the first tape is cut where the loop began, the two become
    parts, and the recorder steps aside until the loop is over. The next call then opens a new section.

    Args:
        known: The names that arrays had before the code ran.
        file: The code's file. Notes point at its lines.
        remembers: Whether to use the stacks and ops of the code's last run, and to leave this run's for the next.
        is_script: Whether the code has its set-up before its loop. Then short loops are folded too, and the recorder
            goes on looking for the main loop past a limit. The other arguments are as for `Tape` and `Pitfalls`.
    """

    def __init__(
        self,
        known: Names,
        file: str,
        max_ops: int,
        *,
        check_stale: StaleCheck | None = None,
        remembers: bool = False,
        for_numerics: bool = False,
        keeps_dropped: bool = False,
        is_script: bool = False,
    ) -> None:
        self.known, self.file, self._max_ops = known, file, max_ops
        self._for_numerics, self._keeps_dropped = for_numerics, keeps_dropped
        self._remembers, self._seeks_main_loop = remembers, is_script
        self._costly_ops = 0 if is_script else max(_FOLD_FROM_OPS, max_ops // 2)
        self.parts = ScriptParts(file) if is_script else Parts(file)
        self.pitfalls, self.last_run = Pitfalls(known, file, check_stale), building.LastRun()
        self.warm_seconds = self.own_seconds = 0.0
        self.failure: notes.Note | None = None
        self.on_results: Callable[[Sequence[Any]], None] | None = None
        """If set, it is called with the results of each call."""
        self._section: CellSection | None = None
        self._iteration: Iteration | None = None
        self._visit: Visit | None = None
        self._sites = sources.CallSites((), {})
        self.root: CodeType | None = None
        self._task: CurrentTask | None = None
        self._openings: set[CallSite | None] = set()
        self._visits, self._start, self._last_call = 0, 0.0, 0.0
        self.stack: sources.Traceback = None
        """The stack of the latest call."""
        self.running_call: tuple[Call, CallKind, Sequence[Any]] | None = None
        """The observed call that has started and not returned."""
        self.unfinished: tuple[Call, list[arrays.Aval]] | None = None
        """The latest call, if it raised, with the types of its arguments."""

    @property
    def tape(self) -> Tape:
        """The tape of the calls since the last folded loop. Inside such a loop, it is empty and stopped."""
        if self._section is not None:
            return self._section.tape
        (empty := Tape(Names(), self.file, self._max_ops)).stop()
        return empty

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if observing.under_transformation():
            self.parts.notes.append(notes.CANNOT_RECORD_HERE.at(current_line(self.file)))
            yield
            return
        if self._remembers:
            self.last_run = building.last_run(self.file, current_line(self.file))
        self._sites, self._task = sources.CallSites(sources.stack(), self.last_run.stacks), CurrentTask()
        self.root = next((frame.f_code for frame in sources.stack() if frame.f_code.co_filename == self.file), None)
        self._section = CellSection(self._new_tape(self.known))
        self._start = self._last_call = self.parts.since = time.perf_counter()
        try:
            with redelivering_interrupts(), monitoring.counting_compiles() as compiles, watching_the_collector():
                with observing.observing(self):
                    try:
                        yield
                    finally:
                        self._end_visit(is_code_over=True)
                with self._own_work():
                    self._leave_iteration()
                    self.parts.end_with(self._section, self._last_call)
        finally:
            self._sites.roots.clear()
            self._task = None
        self.warm_seconds = compiles.without(time.perf_counter() - self._start) - self.own_seconds

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the user's code is on the stack, and must go on)
            self._fail(error)

    # The hooks of `observing.Observer`. They run for every JAX call of the user's, so they do as little as they can.

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        if self._task is not None and not self._task.is_running():
            return
        start = time.perf_counter()
        try:
            _, kind, _ = self.running_call = call, kind_of(call), args
            self.stack = sources.stack_traceback()
            site, inner = self._sites.new(self.stack)
            if (section := self._section) is None or self._iteration is not None:
                section = self._section_for(site)
            if section is not None:
                tape = section.tape
                section.marks.append((len(tape.entries), self._last_call, tape.is_stopped))
                section.loops.is_needed |= tape.is_stopped or kind.is_jitted_by_user
                if (loop := section.loops.advance(call, kind, args, site, inner)) is not None:
                    self._iteration_ended(section, loop, len(args))
                if tape.is_stopped or not kind.is_plain or kind.is_jitted_by_user:
                    self._prepare_for(section, call, kind, args)
        except Exception as error:  # noqa: BLE001 (as above, and too often for a context manager)
            self._fail(error)
        self.own_seconds += time.perf_counter() - start

    def _section_for(self, site: CallSite | None) -> CellSection | None:
        """The section of a call in or after a long loop. None if the call is not recorded."""
        if (self._visit is not None and self._counted(self._visit, site)) or not self._goes_on():
            return None
        if site is not None and self._iteration is not None and not self._iteration.loop.contains(site):
            self._leave_iteration()
        return self._section or self._open(site)

    def _prepare_for(self, section: CellSection, call: Call, kind: CallKind, args: Sequence[Any]) -> None:
        """Do the work that cannot wait until after the call. Most calls have none."""
        if kind.is_jitted_by_user:
            dispatch.function_being_called()  # The first time searches the heap, which must not count as the call's.
            self.pitfalls.starting(call)
            for part in filter(None, (*self.parts.all, section, self._iteration)):
                part.tape.inputs.let_go_of_old_state()
        if not kind.is_plain:
            for tape in self._running():
                tape.starting(call, args)
        if self._section is section and section.tape.is_stopped:
            # Past a limit, only a loop that folds can still change the record.
            section.calls_past_limit += 1
            is_in_no_loop = section.loops.calls_since_a_round > self._max_ops
            if (is_in_no_loop and not self._seeks_main_loop) or section.calls_past_limit > FOLD_FROM * self._max_ops:
                self._detach()

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        # Another call can run inside this one, as a callback's does.
        latest = self.running_call if self.running_call is not None and self.running_call[0] is call else None
        if latest is None and self._is_another_task():
            return
        start, self.running_call, self.unfinished = time.perf_counter(), None, None
        try:
            for tape in self._running():
                kind, stack = (latest[1], self.stack) if latest else (kind_of(call), sources.stack_traceback())
                tape.executed(call, kind, args, results, stack)
            if self.on_results is not None:
                self.on_results(results)
        except Exception as error:  # noqa: BLE001 (as above)
            self._fail(error)
        self._last_call = time.perf_counter()
        self.own_seconds += self._last_call - start

    def raised(self) -> None:
        if self.running_call is not None and not self._is_another_task():
            (call, _, args), self.running_call = self.running_call, None
            with self._own_work():
                self.unfinished = call, [*map(arrays.type_of, args)]

    def missed(self, what: str, fix: str, args: Sequence[Any]) -> None:
        if self._is_another_task():
            return
        with self._own_work():
            if self._section is None and self._visit is None and self._goes_on():
                self._open(None)
            if self._visit is not None:
                self._visit.part.is_uneven = True
            for tape in self._running():
                tape.missed(what, fix, args)

    def read(self, array: Any) -> None:
        if self._is_another_task():
            return
        following = [tape for tape in self._running() if tape.follows(array)]
        for tape in following:
            tape.liveness.show(array)
        if following and self.pitfalls.read() and self._iteration is not None:
            self._iteration.reads = True

    def _is_another_task(self) -> bool:
        return self._task is not None and not self._task.is_running()

    def _running(self) -> list[Tape]:
        """The tapes that take calls now."""
        if self._iteration is None:
            return [] if self._section is None or self._section.tape.is_stopped else [self._section.tape]
        return [part.tape for part in (self._section, self._iteration) if part is not None and not part.tape.is_stopped]

    # Starting tapes.

    def _open(self, site: CallSite | None) -> CellSection:
        # A section that starts where another did is most likely the same again, and then nobody sees its names.
        is_new = site not in self._openings
        self._openings.add(site)
        self._section = CellSection(self._tape_with_names(None) if is_new else self._new_tape(Names()))
        self._section.loops.is_needed = True  # A loop that has been folded is folded again in its second round.
        return self._section

    def _new_tape(self, names: Names, look_again: Callable[[], Names | None] = lambda: None) -> Tape:
        options = self._for_numerics, self.last_run.tapes, self._keeps_dropped
        return Tape(names, self.file, self._max_ops, self.root, look_again, *options)

    def _tape_with_names(self, loop: Loop | None) -> Tape:
        # An input with no name may be a batch that was fetched after the tape started.
        looks = iter(range(_MAX_LOOKS))

        def look_again() -> Names | None:
            return None if next(looks, None) is None else self._names_in(loop)

        return self._new_tape(self._names_in(loop), look_again)

    def _frames(self) -> Iterator[FrameType]:
        """The frames of the recorded code, innermost first."""
        for frame in sources.stack():
            yield frame
            if frame in self._sites.roots:
                break

    def _names_in(self, loop: Loop | None) -> Names:
        """The arrays' names in the function that loops, or with no loop in the code itself; then in its callees."""
        inside = []
        for frame in self._frames():
            if sources.is_user_file(frame.f_code.co_filename):
                inside.append(frame)
                if loop is not None and frame.f_code is loop.code:
                    break
        return Names().learn(variable for frame in reversed(inside) for variable in of_frame(frame))

    # Folding a loop.

    def _iteration_ended(self, section: CellSection, loop: Loop, operands: int) -> None:
        iteration = self._iteration
        if (known := self.parts.known(loop)) is not None:
            self._drop_iteration()
            return self._step_aside(section, known, loop, Names(), operands)
        if iteration is not None and iteration.loop is loop and loop.is_typical and iteration.tape.entries:
            # An iteration that is itself over a limit makes no better report than the start of the code.
            if iteration.tape.is_stopped:
                return self._drop_iteration() if self._seeks_main_loop else self._detach()
            if loop.turns >= FOLD_FROM or (self._is_costly(section, loop, 1) and loop.shapes[loop.last_shape] > 1):
                names, self._iteration = self._names_in(loop), None
                return self._step_aside(section, iteration.as_part(names, self.file), loop, names, operands)
        is_due = loop.turns <= _LAST_TRY if loop.turns >= FOLD_FROM - 1 else self._is_costly(section, loop, 2)
        if is_due and (iteration is None or iteration.loop.finished <= loop.finished):
            self._drop_iteration()
            self._iteration = Iteration(loop, self._tape_with_names(loop), loop.turns)
            section.loops.is_needed = True
        return None

    def _is_costly(self, section: CellSection, loop: Loop, more: int) -> bool:
        """Whether a loop is too large to unroll after `more` iterations. A loop under `grad` is a model's layers."""
        if loop.ops + more * loop.last_ops < self._costly_ops or loop.is_transformed:
            return False
        return loop.calls_jitted or (section.tape.is_stopped and sources.is_user_file(loop.code.co_filename))

    def _leave_iteration(self) -> None:
        """End a loop that has not been folded. If its last iteration made it too costly, fold it after all."""
        iteration, section = self._iteration, self._section
        if iteration is None or section is None:
            return
        loop, shape = iteration.loop, section.loops.shape(iteration.loop.start or 0, len(section.marks))
        is_whole = shape in loop.shapes and loop.is_typical and iteration.tape.entries and not iteration.tape.is_stopped
        if not is_whole or not self._is_costly(section, loop, 1):
            self._drop_iteration()
            return
        names, self._iteration = self._names_in(None), None
        self._end_section(section, part := iteration.as_part(names, self.file), loop, names)
        self.parts.charge(part, self._last_call)

    def _end_section(self, section: CellSection, part: FoldedLoop, loop: Loop, names: Names) -> None:
        self._section = None
        self.parts.end_before(section, loop, names)
        if part not in self.parts.all:
            self.parts.add_loop(part)
        part.repeats += loop.turns
        part.is_uneven |= loop.most_work > loop.last_work

    def _step_aside(self, section: CellSection, part: FoldedLoop, loop: Loop, names: Names, operands: int) -> None:
        """Fold a loop, and stop observing JAX until it is over, if its turns can be counted in another way."""
        # An outer loop that does nothing but come back to this one is watched as a whole.
        span = loop.outer_span if part.repeats and not loop.first else loop.span
        self._end_section(section, part, loop, names)
        self._visit = visit = Visit(part, loop, section.loops)
        self._visits += 1
        visit.start_watch(self._frames(), span, operands, self._watch_ended)
        if visit.watch is not None:
            self._detach()

    def _watch_ended(self, has_left: bool) -> None:
        with self._own_work():
            assert self._visit is not None and self._visit.watch is not None
            observing.attach(self)
            if has_left:
                self._last_call = time.perf_counter()
                self._end_visit()
            else:
                # The next call is taken to start a turn, which is so unless a debugger came in halfway through one.
                self._visit.part.add(self._visit.watch)
                self._visit.watch = None

    def _counted(self, visit: Visit, site: CallSite | None) -> bool:
        """Count a call if it is inside the folded loop, and return whether it is. If it is not, the loop is over."""
        code = visit.loop.code
        if visit.loop.contains(site) if site is not None else any(frame.f_code is code for frame in self._frames()):
            visit.count_call(site)
            return True
        self._end_visit()
        return False

    def _end_visit(self, *, is_code_over: bool = False) -> None:
        visit, self._visit = self._visit, None
        if visit is None:
            return
        visit.end()
        if is_code_over and visit.watch is not None:  # The watch did not see the loop end.
            self._last_call, visit.part.is_count_whole = time.perf_counter(), False
            visit.part.ends_the_record(visit.watch.why_lost)
        self.parts.charge(visit.part, self._last_call)

    def _goes_on(self) -> bool:
        """Whether to record a call outside a folded loop. After such a loop, recording may have to stop for good."""
        if self._section is not None:
            return True
        if not self.parts.has_room():
            why = f"a report has at most {MAX_PARTS} parts"
        elif self._visits >= _MAX_VISITS and 5 * self.own_seconds > self._last_call - self._start:
            why = f"following its {self._visits:,} short runs was slowing the cell down"
        else:
            return True
        for part in self.parts.loops:
            part.is_count_whole &= not part.loop.is_nested
        self.parts.loops[-1].ends_the_record(why)
        self._detach()
        return False

    def _detach(self) -> None:
        """Stop observing. The end of the current call will not be seen, so its arguments are released now."""
        self.running_call = None
        observing.detach(self)

    def _drop_iteration(self) -> None:
        if self._iteration is not None:
            self._iteration.tape.release()
            self._iteration = None

    def _fail(self, error: Exception) -> None:
        """Give up on recording, and let the user's code go on. The error becomes a `failed` note."""
        self.failure = notes.failure("recording", error, current_line(self.file))
        if self._visit is not None and self._visit.watch is not None:
            self._visit.watch.stop()
        self._visit = None
        self.release()
        self._detach()

    def release(self) -> None:
        """Let go of every array."""
        self.unfinished = self.running_call = None
        self._drop_iteration()
        for part in (self._section, *self.parts.all):
            if part is not None:
                part.tape.release()
        self._section = None
