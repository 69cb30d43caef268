"""Making a program's calls again without the user's Python: as they were recorded, or with no function jitted."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, capping, jaxprs, settings
from tenzr_lab.errors import StoppedShort
from tenzr_lab.program.evaluate import Evaluator, capped
from tenzr_lab.program.ir import Atom, Constant, Op, Operation, OpId, Step, Value, count_ops
from tenzr_lab.program.program import Program
from tenzr_lab.timing.measure import Task, wait

_MAX_OPS = 20_000  # Merely listing the ops of a larger program would take much of the budget.
_COMPILE_SECONDS = 0.02  # The time to compile one op on a CPU.
_LARGEST_ALIVE = 8  # Room is needed for this many of the largest result, which fusion may never have made.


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


def unjitted_task(
    program: Program, inputs: Sequence[Any], compile_seconds: float, budget: float, memory: float
) -> Task | None:
    """A task that runs the program op by op.

    It is None if compiling the ops one by one would take over `budget`, or their results more than `memory` bytes.

    Args:
        compile_seconds: The time that compiling the whole program took. Its loops would be compiled again.
    """
    if (total := program.op_count) > _MAX_OPS:
        return None
    ops: list[Op] = []
    results = _inlined(program.ops, program.results, {}, ops)
    distinct = {_identity(op): op for op in ops}
    in_bodies = sum(count_ops([op]) for op in distinct.values() if op.operator.bodies)
    if len(distinct) * _COMPILE_SECONDS + compile_seconds * in_bodies / max(total, 1) > budget:
        return None
    values = [value for op in ops for value in op.outputs]
    if not all(arrays.is_array_type(value.aval) and value.nbytes * _LARGEST_ALIVE < memory for value in values):
        return None
    # Each op is a jitted function, as those of `jnp` are. Binding a primitive would take half as long again.
    functions = {identity: _jitted(op) for identity, op in distinct.items()}
    calls = [functions[_identity(op)] for op in ops]
    with settings.without_recording(), settings.applied(program.settings):
        ops = [dataclasses.replace(op, inputs=tuple(map(_on_device, op.inputs))) for op in ops]
    evaluator = Evaluator(program.inputs, ops, results)
    needed = () if settings.current() == program.settings else program.settings

    def run() -> None:
        with settings.applied(needed):
            wait(evaluator.run(inputs, lambda op_id, _, operands: calls[op_id[0]](*operands)))

    def first(deadline: float) -> None:
        def call(op_id: OpId, _: Op, operands: list[Any]) -> Sequence[Any]:
            with capping.allowing(deadline - time.perf_counter()):
                return calls[op_id[0]](*operands)

        try:
            with settings.applied(needed):
                run_until(deadline, evaluator, inputs, call)
        except Exception as error:  # An op may be valid only inside `jit`, and that must not cost the other times.
            raise StoppedShort("it cannot run op by op") from error

    return Task(run, first)


def _inlined(ops: Sequence[Op], results: Sequence[Atom], atoms: dict[Atom, Atom], found: list[Op]) -> list[Atom]:
    """Add the ops to `found`, with the bodies of the user's jitted functions inlined. Returns the renamed results."""
    for op in ops:
        operands = tuple(atoms.get(atom, atom) for atom in op.inputs)
        outputs: Sequence[Atom]
        if jaxprs.is_jitted_by_user(op.call) or op.primitive == "remat2":
            body = op.operator.bodies[0]
            outputs = _inlined(body.ops, body.results, dict(zip(body.inputs, operands, strict=True)), found)
        else:
            outputs = new = tuple(Value("", value.aval) for value in op.outputs)
            found.append(dataclasses.replace(op, inputs=operands, outputs=new))
        atoms.update(zip(op.outputs, outputs, strict=True))
    return [atoms.get(atom, atom) for atom in results]


def _identity(op: Op) -> object:
    return op.operator.digest, *(atom.aval for atom in op.inputs)


def _jitted(op: Op) -> Callable[..., Sequence[Any]]:
    return capping.Jitted(op.call.on) if op.operator.has_while else jax.jit(op.call.on)


def _on_device(atom: Atom) -> Atom:
    if isinstance(atom, Constant) and not arrays.is_device_array(atom.data):
        return Constant(jax.device_put(atom.data), atom.aval)
    return atom
