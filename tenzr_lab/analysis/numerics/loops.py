"""Running a `scan` or a `while` loop up to any step, compiled, so that only that one step is evaluated op by op."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.compat import capping, control_flow
from tenzr_lab.program.evaluate import Hook, capped, evaluate, run
from tenzr_lab.program.ir import Body, Op, count_ops

NEVER = 2**31 - 1
"""A step number that no loop reaches."""

Watch = Callable[[Any, Any, list[Any], list[Any]], Any]
"""A function of its state so far, the step, and the body's inputs and results. It returns its new state."""


@dataclasses.dataclass(frozen=True)
class SearchedLoop:
    """A `scan` or `while` loop. Its body takes `constants`, `carried` and a slice of each of `scanned`, in order."""

    op: Op
    body_index: int
    constants: range
    """The constants' positions among the op's operands. `carried` and `scanned` are positions too."""
    carried: range
    scanned: range
    length: int | None
    """The number of steps, or None for a `while` loop."""

    @property
    def body(self) -> Body:
        return self.op.operator.bodies[self.body_index]

    @property
    def carry(self) -> slice:
        """The positions of the carried values among the body's inputs."""
        return slice(len(self.constants), len(self.constants) + len(self.carried))

    def position(self, step: Any) -> Any:
        """The index of the slice that a step takes. Given a slice's index, it returns the step."""
        return self.op.call.params["length"] - 1 - step if self.op.call.params.get("reverse") else step

    def inputs_at(self, operands: Sequence[Any], step: Any, carry: Sequence[Any]) -> list[Any]:
        slices = [lax.dynamic_index_in_dim(operands[i], self.position(step), keepdims=False) for i in self.scanned]
        return [*(operands[i] for i in self.constants), *carry, *slices]

    def goes_on(self, operands: Sequence[Any], step: Any, carry: Sequence[Any], hook: Hook) -> Any:
        """Whether the loop makes this step. Under `vmap`, a `while` loop answers for each member of the batch."""
        if self.length is not None:
            return step < self.length
        return evaluate(self.op.operator.bodies[0], [*operands[: self.constants.start], *carry], hook)[0]

    def advance(
        self, operands: Sequence[Any], state: Any, stop: Any, hook: Hook = run, watch: Watch | None = None
    ) -> tuple[Any, list[Any], Any]:
        """Stage the steps before `stop`. The state is the next step, the carried values, and what `watch` has seen."""

        def condition(state: Any) -> Any:
            return (state[0] < stop) & jnp.any(self.goes_on(operands, state[0], state[1], hook))

        def one_step(state: Any) -> Any:
            step, carry, seen = state
            inputs = self.inputs_at(operands, step, carry)
            results = evaluate(self.body, inputs, hook)
            if (active := jnp.asarray(self.goes_on(operands, step, carry, hook))).ndim:
                results = control_flow.where_active(active, results, carry)
            return step + 1, results[: len(carry)], seen if watch is None else watch(seen, step, inputs, results)

        return state if self.length == 0 else lax.while_loop(condition, one_step, state)

    def start(self, operands: Sequence[Any], seen: Any = None) -> tuple[Any, list[Any], Any]:
        return np.int32(0), [operands[i] for i in self.carried], seen


def loop_of(op: Op) -> SearchedLoop:
    count = len(op.inputs)
    if op.primitive == "scan":
        constants, carried = control_flow.scan_layout(op.call, count)
        end = constants + carried
        return SearchedLoop(op, 0, range(constants), range(constants, end), range(end, count), op.call.params["length"])
    of_condition, of_body = control_flow.while_layout(op.call)
    start = of_condition + of_body
    return SearchedLoop(op, 1, range(of_condition, start), range(start, count), range(0), None)


class Runner:
    """Runs one loop on its operands, as often as needed. It is compiled once.

    Runners of equal loops with the same `purpose` share that compile, so their hooks and watches must be alike.
    """

    def __init__(
        self,
        loop: SearchedLoop,
        operands: Sequence[Any],
        budget: Budget,
        hook: Hook = run,
        watch: Watch | None = None,
        purpose: Hashable = None,
    ) -> None:
        self._loop, self._operands, self._budget = loop, list(operands), budget
        budget.check_compile(count_ops([loop.op]))
        advance = functools.partial(loop.advance, hook=hook, watch=watch)
        key = loop.op.operator.digest, purpose
        self._advance = capping.Jitted(advance) if purpose is None else capped(key, advance)

    def until(self, stop: int, seen: Any = None) -> tuple[int, list[Any], Any]:
        """The state before step `stop`, or at the loop's end. The budget is checked between stretches of steps."""
        state, reached = self._loop.start(self._operands, seen), 0
        while reached < stop and int(state[0]) == reached:
            self._budget.check()
            reached = min(stop, reached + max(16, reached // 2))
            state = self._advance(self._operands, state, np.int32(reached))
        return int(state[0]), state[1], state[2]
