"""Making a program's recorded calls again, without the user's Python."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tenzr_lab.compat import capping
from tenzr_lab.errors import StoppedShort
from tenzr_lab.program.evaluate import Evaluator, capped
from tenzr_lab.program.ir import Atom, Operation, OpId, Step, Value
from tenzr_lab.timing.measure import Task, wait


def run_until(
    deadline: float,
    evaluator: Evaluator[Operation],
    inputs: Sequence[Any],
    hook: Callable[[OpId, Operation, list[Any]], Sequence[Any]],
) -> None:
    """Run an evaluator and wait for each operation, so that it can raise `StoppedShort` soon after the deadline."""

    def in_time(op_id: OpId, operation: Operation, operands: list[Any]) -> Sequence[Any]:
        if time.perf_counter() > deadline:
            raise StoppedShort("its time is spent")
        wait(results := hook(op_id, operation, operands))
        return results

    evaluator.run(inputs, in_time)


class Replayer:
    """Makes the recorded calls again, on the recorded inputs."""

    def __init__(
        self, inputs: Mapping[Value, Any], steps: Sequence[Step], results: Sequence[Atom], *, caps_loops: bool = False
    ) -> None:
        self._evaluator = Evaluator(list(inputs), steps, results)
        self._arrays = list(inputs.values())
        looping = (step.call for step in steps if caps_loops and capping.has_loop(step.call))
        self._capped = {id(call): capped(id(call), call.on) for call in looping}
        self.rounds = 0
        """The rounds that the capped loops have made."""

    def run(self) -> list[Any]:
        results = self.start(*self._arrays)
        wait(results)
        return results

    def start(self, *arrays: Any) -> list[Any]:
        """Make the calls on these inputs, without waiting."""
        return self._evaluator.run(arrays, self._bind)

    def task(self, *, is_hopeless: bool) -> Task:
        """A task that times the replay. If it has no hope of fitting the budget, its first call gives up at once."""

        def first(deadline: float) -> None:
            run_until(-math.inf if is_hopeless else deadline, self._evaluator, self._arrays, self._bind)

        return Task(self.run, first)

    def _bind(self, _: OpId, step: Step, operands: list[Any]) -> Sequence[Any]:
        if (function := self._capped.get(id(step.call))) is None:
            return step.call.bind(operands)
        results = function(*operands)
        self.rounds += function.rounds
        return results
