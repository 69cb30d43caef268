"""The one trial for every rule: run the edited text as the user would, check what it leaves, and measure it."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tenzr_lab import units
from tenzr_lab.advice import results, verdicts
from tenzr_lab.advice.checking import Checker, Contender
from tenzr_lab.advice.guard import CompiledCall, Guard, OutOfBudget, capping_loops
from tenzr_lab.advice.proposal import Aim
from tenzr_lab.advice.results import Differs
from tenzr_lab.advice.runner import Start, place_of
from tenzr_lab.advice.verdicts import LEAST_SAVING, NOTABLE_COST, Bar, Figures, Outcome, Verdict
from tenzr_lab.advice.versions import Version
from tenzr_lab.analysis.stages import recompiling
from tenzr_lab.compat import arrays
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.errors import StoppedShort, TenzrError, first_line
from tenzr_lab.program.program import Program
from tenzr_lab.timing import interval
from tenzr_lab.timing.measure import measure

_OBVIOUS_GAIN = 3.0  # A smaller gain is measured in turns with the code before the change.
_LEAST_SECONDS_TIMED, _RUNS_TIMED = 0.2, 6
_MOST_TIMINGS = 3  # A noisy timing is repeated, each time for twice as long.
_MOST_SLOWING = 3.0  # A change that saves memory or compile time is not advised if it slows the run by more.
_PATIENCE, _LEAST_PATIENCE = 10, 15.0  # A change's first run may take this many times the original's, or these seconds.
_OPS_OF_A_MODEL = 200  # A larger call compiles for so long that it pays to start early.
_CALLS_COMPILED = 3  # Each costs a compile, so only the calls with the largest arrays are looked at.


class Trials:
    """Tries versions of one cell until a deadline on `time.perf_counter`. Use it inside `Start.isolated`.

    Args:
        choice: The compiler that says how much memory a call takes. For a target, time is not judged against memory.
    """

    def __init__(self, start: Start, version: Version, deadline: float, choice: CompilerChoice) -> None:
        self.start, self._version, self._deadline, self.choice = start, version, deadline, choice
        self.kept: list[Contender] = []
        """The original, once it has run, and then the best version so far, if there is one."""

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.perf_counter()

    @property
    def _patience(self) -> float:
        """How long the first run of a change may take. One that compiles in every round must not use up the budget."""
        usual = self.kept[0].seconds + self.kept[0].compile_seconds if self.kept else math.inf
        return max(_LEAST_PATIENCE, _PATIENCE * usual)

    @property
    def _bar(self) -> Bar:
        return Bar(
            verdicts.LEAST_GAIN if self.start.is_pure else verdicts.LEAST_GAIN_WHEN_TUNING, self.original.seconds
        )

    @functools.cached_property
    def _checker(self) -> Checker:
        return Checker(self.original, self._deadline)

    def close(self) -> None:
        for contender in self.kept:
            contender.release()

    @property
    def original(self) -> Contender:
        """The code as the user wrote it, after its first run. Raises `StoppedShort` if it cannot run again."""
        if not self.kept:
            try:
                self.kept.append(self.first_run(self._version))
            except StoppedShort:
                raise
            except Exception as error:  # noqa: BLE001 (the user's code, which may work only once)
                if self._version.texts and self.start.expected_error is None:  # A loop has been cut short.
                    self._version.register()
                    self.start.expected_error = place_of(error)
                    return self.original
                raise StoppedShort(f"run again, the code raised {type(error).__name__}: {first_line(error)}") from None
        return self.kept[0]

    def first_run(self, version: Version, **own_builtins: Any) -> Contender:
        """Run a version under a guard. Any other version than the original is held to what the original needed."""

        def compile_early(call: CompiledCall) -> None:
            """Let the card's compiler work while JAX compiles the call for this machine."""
            if call.program.op_count > _OPS_OF_A_MODEL:
                footprint(call, self.choice)

        original = None if version is self._version else self.original.guard
        guard = Guard(min(self._deadline, time.perf_counter() + self._patience), original)
        if self.choice.compiler.platform is not None and not own_builtins:
            guard.on_new_call = compile_early
        with capping_loops(self._deadline):
            return Contender.run_first(self.start, version, guard, own_builtins)

    def attempt(
        self, version: Version, aims: Sequence[Aim], known: Verdict | None = None
    ) -> tuple[Verdict, Contender | None]:
        """The verdict on a version against the best one so far, and the version's contender if it pays.

        Args:
            known: An earlier verdict on the same text and programs. Its figures are reused, but no comparison is.
        """
        best, new = self.best, None
        if aims == ("time",) and best.seconds < self._bar.least_saving("time"):
            return Verdict("does not fit", "too little time is left to save"), None
        try:
            if self.seconds_left < 0 or (known is None and self.seconds_left < best.seconds):
                raise OutOfBudget
            if "memory" in aims:
                start_compiling(best.guard, self.choice)
            try:
                new = self.first_run(version)
            except StoppedShort:
                raise
            except OutOfBudget:
                if self.seconds_left < 0:
                    raise
                return Verdict("does not pay", f"its first run was stopped after {units.seconds(self._patience)}"), None
            except Exception as error:  # noqa: BLE001 (the edit is a guess about the user's code)
                return Verdict("does not fit", f"{type(error).__name__}: {first_line(error)}"), None
            if "memory" in aims:
                start_compiling(new.guard, self.choice)
            comparison = self._checker.compare(new)
            verdict = known or self.judged(new, aims)
            if verdict.outcome != "pays":
                return verdict, None
            if verdict.aim == "time" and not self.start.is_pure:
                self._checker.compare_warm_runs(new)
            self._checker.check_rounding(comparison)
            remark, costs = results.digits(list(comparison.pairs.values()))
            kept, new = new, None
            return dataclasses.replace(verdict, remark=remark, digit_costs=costs), kept
        except Differs as difference:
            return Verdict("differs", str(difference)), None
        except StoppedShort as stopped:
            return Verdict("not measured", str(stopped)), None
        finally:
            if new is not None:
                new.release()

    @property
    def best(self) -> Contender:
        return self.kept[-1] if self.kept else self.original

    def keep(self, contender: Contender) -> None:
        """Make a contender the best one so far."""
        for earlier in self.kept[1:]:
            earlier.release()
        self.kept[1:] = [contender]

    def judged(self, new: Contender, aims: Sequence[Aim]) -> Verdict:
        """Measure a contender against the best one. The verdict is on the first aim that gains, or the first of all."""
        old, is_here = self.best, self.choice.compiler.platform is None
        found: dict[Aim, Figures] = {"compile": Figures.exact(old.compile_seconds, new.compile_seconds)}
        if "memory" in aims:
            found["memory"] = Figures.exact(*(peak_of_run(c.guard, self.choice, self._deadline) for c in (old, new)))
        elif not large_calls(old.guard) and not large_calls(new.guard):
            found["memory"] = Figures.exact(old.guard.peak, new.guard.peak)
        gains_otherwise = any(aim != "time" and self._bar.is_cleared(aim, found[aim]) for aim in aims)
        if ("time" in aims or gains_otherwise) and (is_here or "memory" not in aims):
            found["time"] = self._times(old, new, is_cost=gains_otherwise and "time" not in aims)
        aims = [aim for aim in aims if aim in found]
        paying = [aim for aim in aims if self._bar.is_cleared(aim, found[aim])]
        aim = (paying or aims)[0]
        outcome: Outcome = "pays" if paying else "does not pay"
        if (times := found.get("time")) is not None:
            # Once time has been gained, the patch's gain is in time, and nothing may spoil that.
            has_gained_time = old.seconds * NOTABLE_COST < self.original.seconds
            slowing = NOTABLE_COST if has_gained_time else _MOST_SLOWING
            if times.ratio.high < 1 / slowing and times.after - times.before > LEAST_SAVING["time"]:
                outcome = "does not pay"
            elif not paying and "time" in aims and self._bar.is_undecided(times):
                outcome, aim = "too noisy to tell", "time"
        return Verdict(outcome, "", aim, found[aim].before, found[aim].after, tuple(verdicts.costs(found, aim)))

    def in_all(self, steps: Sequence[Verdict]) -> Verdict:
        """The figures of the original against those of the best version, to which these verdicts have led."""
        first, latest = self.original, self.best
        aim: Aim = "time" if any(step.aim == "time" for step in steps) else steps[-1].aim
        same = [step for step in steps if step.aim == aim]
        before, after = same[0].before, same[-1].after
        if len(steps) > 1 and aim == "time" and first.timing is not None and latest.timing is not None:
            before, after = first.timing.median, latest.timing.median
        elif len(steps) > 1 and aim == "compile":
            before, after = first.compile_seconds, latest.compile_seconds
        return Verdict("pays", aim=aim, before=before, after=after)

    def _times(self, old: Contender, new: Contender, *, is_cost: bool) -> Figures:
        """The times of two contenders. The old one may be slow, so it is timed again only if the two are close."""
        for contender in (old, new):
            if contender.timing is None:
                self._time([contender], 1)
        found = _timed(old, new)
        for attempt in range(_MOST_TIMINGS):
            is_obvious = found.ratio.value > _OBVIOUS_GAIN and found.ratio.low > _OBVIOUS_GAIN / 2
            is_settled = is_obvious or is_cost or found.ratio.value < 1 / NOTABLE_COST
            is_short_of_time = self.seconds_left < 4 * _RUNS_TIMED * (old.seconds + new.seconds)
            if is_settled or is_short_of_time or (attempt and not self._bar.is_undecided(found)):
                break
            self._time([old, new], 2 ** (attempt + 1))
            found = _timed(old, new)
        return found

    def _time(self, contenders: Sequence[Contender], times_as_long: int) -> None:
        for contender in contenders:
            if not contender.has_run_warm:
                contender.run_warm(self._deadline)
        seconds = sum(contender.seconds for contender in contenders)
        budget = min(times_as_long * max(_LEAST_SECONDS_TIMED, _RUNS_TIMED * seconds), self.seconds_left / 5)
        tasks = [dataclasses.replace(each.runner.task, first_seconds=each.seconds) for each in contenders]
        for contender, found in zip(contenders, measure(tasks, budget), strict=True):
            assert found is not None
            contender.timing, contender.seconds = found, found.median


def _timed(old: Contender, new: Contender) -> Figures:
    assert old.timing is not None and new.timing is not None
    before, after = (interval.of_time(side.median, side.iqr, side.runs) for side in (old.timing, new.timing))
    return Figures(before.value, after.value, before / after)


def peak_of_run(guard: Guard, choice: CompilerChoice, deadline: float) -> float:
    """The peak, in bytes, of the run that a guard has watched."""
    footprints = [(footprint(call, choice), call) for call in large_calls(guard)]
    if not all(waiting.wait_for(future, deadline, 0.0) for future, _ in footprints):
        raise OutOfBudget
    try:
        return max([guard.peak, *(future.result() + call.others_held for future, call in footprints)])
    except TenzrError as error:
        raise StoppedShort(f"it does not compile: {first_line(error)}") from None


def start_compiling(guard: Guard, choice: CompilerChoice) -> None:
    """Start the compiles that `peak_of_run` will wait for."""
    for call in large_calls(guard):
        footprint(call, choice)


def large_calls(guard: Guard) -> list[CompiledCall]:
    """The calls that may hold much memory of which only the compiler knows."""
    least = LEAST_SAVING["memory"] / 100
    calls = [call for call in guard.calls.values() if call.program.op_count > 1 and call.largest > least]
    return sorted(calls, key=lambda call: -call.largest)[:_CALLS_COMPILED]


def footprint(call: CompiledCall, choice: CompilerChoice) -> Future[float]:
    """The bytes that one call needs. A compile cannot be stopped, so it runs on a thread that can be left behind."""
    if call.footprint is None:
        call.footprint = recompiling.once(None, "footprint", call.program, choice, _bytes_needed)
    return call.footprint


def _bytes_needed(program: Program, choice: CompilerChoice) -> float:
    compiled = choice.compile(program)[1]
    if compiled.working_memory is None or compiled.shardings is not None:
        raise StoppedShort("the compiler does not say how much memory the code takes on one device")
    # A donated input shares the buffer of an output of its type.
    donated = collections.Counter(program.inputs[index].aval for index in program.convention.donated)
    shared = donated & collections.Counter(value.aval for value in program.outputs)
    inputs = sum(value.nbytes for value in program.inputs) - sum(map(arrays.nbytes, shared.elements()))
    return compiled.working_memory + inputs
