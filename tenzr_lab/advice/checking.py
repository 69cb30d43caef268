"""Checking that edited code does what the original does. Only the original is the yardstick, so errors never add up."""

import contextlib
import dataclasses
import itertools
import threading
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tenzr_lab.advice import flow, results, syntax
from tenzr_lab.advice.guard import Guard, OutOfBudget, capping_loops
from tenzr_lab.advice.results import Comparison, Differs, Results
from tenzr_lab.advice.runner import Runner, Start
from tenzr_lab.advice.versions import Version
from tenzr_lab.analysis.numerics import rounding
from tenzr_lab.compat import arrays, monitoring
from tenzr_lab.errors import StoppedShort
from tenzr_lab.introspect import names
from tenzr_lab.timing.measure import Measurement, Task, sample

_WARM_RERUNS = 2  # Each rerun after these compiles again.


@dataclasses.dataclass(eq=False)
class Contender:
    runner: Runner
    results: Results
    guard: Guard
    compile_seconds: float
    """The time that JAX spent lowering and compiling in the first run."""
    seconds: float
    """The best estimate so far of the time of a warm run."""
    timing: Measurement | None = None
    has_run_warm: bool = False
    dropped: Sequence[str] = ()
    """The variables that the original sets, and this version does not."""
    stacked: Sequence[str] = ()
    """The variables that are lists in the original, and arrays in this version."""

    @classmethod
    def run_first(cls, start: Start, version: Version, guard: Guard, own_builtins: Mapping[str, Any]) -> "Contender":
        version.register()
        runner, compiling, begun, thread = None, list[float](), time.perf_counter(), threading.get_ident()

        def count(stage: str, _: str, seconds: float) -> None:
            if stage != "trace" and threading.get_ident() == thread:
                compiling.append(seconds)

        try:
            runner = Runner(start, version, own_builtins)
            with monitoring.listening(count):
                found = runner.watched(guard)
        except BaseException:
            version.unregister()
            if runner is not None:
                runner.release()
            raise
        return cls(runner, found, guard, sum(compiling), max(0.0, time.perf_counter() - begun - sum(compiling)))

    def run_warm(self, deadline: float) -> None:
        if time.perf_counter() > deadline:
            raise OutOfBudget
        self.seconds = sample(Task(self.runner.run, prepare=self.runner.reset))[0]
        self.has_run_warm = True

    def release(self) -> None:
        self.runner.release()
        self.runner.version.unregister()


class Checker:
    """Checks changes. It raises `Differs` for one that is wrong, and `StoppedShort` for one that cannot be checked."""

    def __init__(self, original: Contender, deadline: float) -> None:
        self._original, self._start, self._deadline = original, original.runner.start, deadline
        self._unsteady: set[str] | None = set() if self._start.is_pure else None
        self._warm_results: Results | None = None

    def compare(self, new: Contender) -> Comparison:
        """Check all but the digits of the numbers. It notes in `new` which variables are dropped or stacked."""
        new.dropped = sorted(self._original.runner.assigned - new.runner.assigned)
        self._check_variables(new)
        comparison = self._compare_steady_results(new)
        if not comparison.pairs:
            raise StoppedShort("the code leaves no result to check it by; assign one to a variable")
        new.stacked = comparison.stacked
        return comparison

    def _check_variables(self, new: Contender) -> None:
        old, cell = self._original.runner, syntax.file_named(self._start.cell.file)
        for name in new.dropped:
            is_temporary = cell is not None and (name.startswith("_") or flow.is_temporary(name, cell))
            if cell is None or not is_temporary or flow.is_read_in_another_cell(name, cell):
                raise Differs(f"{name} would no longer be set")
        if clashes := (new.runner.assigned - old.assigned) & self._start.variables.keys():
            raise Differs(f"it would overwrite {min(clashes)}")
        if deleted := new.runner.deleted_arrays() - old.deleted_arrays():
            held = names.Names().learn(names.every_variable(old.version.notebook)).arrays()
            if needed := [name for name, array in held.items() if id(array) in deleted]:
                raise Differs(f"{needed[0]} would be deleted")

    def _compare_steady_results(self, new: Contender) -> Comparison:
        """It takes another run to find the unsteady results, so that is put off until some result differs."""
        if self._unsteady is None:
            with contextlib.suppress(Differs):
                comparison = results.compare(self._original.results, new.results, new.dropped)
                if all(pair.difference.is_close for pair in comparison.pairs.values()):
                    return comparison
            self._unsteady = self._find_unsteady_results()
        return results.compare(self._original.results, new.results, {*new.dropped, *self._unsteady})

    def _find_unsteady_results(self) -> set[str]:
        """The paths that the original itself leaves different each time, such as a time that it measures."""
        self._original.run_warm(self._deadline)
        found = results.unsteady(self._original.results, self._original.runner.results())
        leaves = (leaf for each in self._original.results.values() for leaf in each.items())
        if paths := [path for path, leaf in leaves if path in found and arrays.is_device_array(leaf)]:
            raise StoppedShort(f"{paths[0]} is different in every run, so no change can be checked; give it a seed")
        return found

    def compare_warm_runs(self, new: Contender) -> None:
        """Check a second run too: a newly jitted function draws random numbers, or counts calls, only in its first."""
        if self._warm_results is None:
            self._original.run_warm(self._deadline)
            self._warm_results = self._original.runner.results()
        new.run_warm(self._deadline)
        ignored = results.unsteady(self._original.results, self._warm_results)
        try:
            results.compare(self._warm_results, new.runner.results(), {*new.dropped, *ignored})
        except Differs as difference:
            raise Differs(f"from the second run on, {difference}") from None

    def check_rounding(self, comparison: Comparison) -> None:
        """Check that the numbers differ by no more than rounding moves the original's own."""
        suspects = {
            path: (pair.old, pair.new) for path, pair in comparison.pairs.items() if not pair.difference.is_close
        }
        if suspects and (worse := rounding.worse_than_reruns(suspects, self._nudged_reruns(comparison.stacked))):
            raise Differs(f"{worse[0]} differs by more than rounding")

    def _nudged_reruns(self, stacked: Collection[str]) -> Iterator[Mapping[str, Any]]:
        """The original's numbers from further runs, in each of which its floats get other last bits."""
        original = self._original
        for number in itertools.count(1):
            # A warm function has the arrays that it closes over built in, so only a new copy can nudge those.
            is_warm = number <= _WARM_RERUNS
            runner = original.runner if is_warm else Runner(self._start, original.runner.version, {})
            try:
                with capping_loops(self._deadline):
                    found = runner.watched(Guard(self._deadline, original.guard, seed=zlib.crc32(bytes([number]))))
            except Exception:  # noqa: BLE001 (with other bits, a loop may not end or an assertion may fail)
                return
            finally:
                if not is_warm:
                    runner.release()
            yield results.numbers(found, stacked)
