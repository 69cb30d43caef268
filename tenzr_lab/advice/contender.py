"""A version of the code that has had its first run, with its results and what is known of its speed."""

import dataclasses
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab.advice.guard import Guard, OutOfBudget
from tenzr_lab.advice.results import Results
from tenzr_lab.advice.runner import Runner, Start
from tenzr_lab.advice.versions import Version
from tenzr_lab.compat import monitoring
from tenzr_lab.timing.measure import Measurement, Task, sample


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
