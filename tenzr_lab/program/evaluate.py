"""Evaluating a program one op at a time, with a hook that decides what each op does.

On arrays the ops run eagerly. Under `jax.jit` or another trace they are staged, which is how a program is lowered.
A hook that records the largest result of every op, also inside jitted helpers, looks like this:

    def hook(op_id, op, operands):
        if op.is_call:
            return descend(op_id, op, operands, hook)
        results = run(op_id, op, operands)
        largest[op_id] = results[0].max()
        return results

    outputs = evaluate(program, inputs, hook)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol

from tenzr_lab import memos
from tenzr_lab.compat import bodies, capping, jaxprs, observing, settings, sources
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.ir import Atom, Body, Constant, Op, Operation, OpId, Value

Hook = Callable[[OpId, Op, list[Any]], Sequence[Any]]
"""Takes an op's id, the op and its operands, and returns its results."""

# A cell whose loop returns a mask is searched for NaN on every run, and must not compile the loop each time.
_capped = memos.Table[capping.Jitted](16)

_CALLS = frozenset({"jit", "remat2"})
_CONTROL_FLOW = frozenset({"scan", "while", "cond", "custom_linear_solve"})


class Function(Protocol):
    """A `Program` or a `Body`."""

    @property
    def inputs(self) -> Sequence[Value]: ...
    @property
    def ops(self) -> Sequence[Op]: ...
    @property
    def results(self) -> Sequence[Atom]: ...


class Evaluator(Generic[Operation]):
    """Calls a hook for each operation in turn, and lets go of each result after its last use.

    `within` is the start of the operations' ids: for a body, the id of its op and then the body's index.
    """

    def __init__(
        self, inputs: Sequence[Value], operations: Sequence[Operation], results: Sequence[Atom], within: OpId = ()
    ) -> None:
        self._inputs: Sequence[Value] = inputs
        self._results: Sequence[Atom] = results
        self._plan: list[tuple[OpId, Operation, list[Value]]] = []
        needed_later = set(results)
        index: int
        for index in reversed(range(len(operations))):
            touched = {*operations[index].inputs, *operations[index].outputs}
            finished = [atom for atom in touched - needed_later if isinstance(atom, Value)]
            self._plan.append(((*within, index), operations[index], finished))
            needed_later |= touched
        self._plan.reverse()

    def run(self, arrays: Sequence[Any], hook: Callable[[OpId, Operation, list[Any]], Sequence[Any]]) -> list[Any]:
        live: dict[Atom, Any] = dict(zip(self._inputs, arrays, strict=True))
        for op_id, operation, finished in self._plan:
            operands = [atom.data if type(atom) is Constant else live[atom] for atom in operation.inputs]
            live.update(zip(operation.outputs, hook(op_id, operation, operands), strict=True))
            for value in finished:
                del live[value]
        return [atom.data if type(atom) is Constant else live[atom] for atom in self._results]


def run(_: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
    """The default hook. It computes an op's results, and never donates an operand or repeats a side effect.

    Raises:
        StoppedShort: A `while` loop in the op does not end in time.
        InvalidProgramError: The op, or one inside it, prints or calls Python.
    """
    if op.operator.effects:
        effects = ", ".join(sorted(op.operator.effects))
        raise InvalidProgramError(f"{op.name} cannot be evaluated again, since that would repeat its {effects}")
    call = jaxprs.without_donation(op.call)
    # Under a trace nothing runs, and it is for whoever compiles the trace to cap its loops.
    # JAX cannot bind a staged `shard_map` eagerly, so that is compiled too.
    if (op.operator.has_while or call.primitive.name == "shard_map") and not observing.under_transformation():
        return capped(op.operator.digest, call.on)(*operands)
    return call.bind(operands)


def capped(key: Hashable, function: Callable[..., Any]) -> capping.Jitted:
    """The function, jitted with its loops capped. Functions with one key must be alike, and share their compiles."""
    return _capped.setdefault(key, capping.Jitted(function))


def stage(_: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
    """The hook for use under a trace. It stages an op as it is, with its effects, source line and name stack."""
    with sources.located_at(op.traceback), bodies.named(op.name_stack):
        return op.call.bind(operands)


def evaluate(function: Function, inputs: Sequence[Any], hook: Hook = run, within: OpId = ()) -> list[Any]:
    """The results of a program, under the JAX settings that it was recorded with, or those of one body."""
    with settings.applied(getattr(function, "settings", ())):
        return Evaluator(function.inputs, function.ops, function.results, within).run(inputs, hook)


def can_descend(op: Op) -> bool:
    """Whether an op is a call, a checkpoint, a loop, a branch or a linear solve. A `shard_map` stays closed."""
    return op.call.primitive.name in _CALLS or op.call.primitive.name in _CONTROL_FLOW


def descend(op_id: OpId, op: Op, operands: list[Any], hook: Hook) -> Sequence[Any]:
    """An op's results, with `hook` called for each op of its bodies.

    A call or a checkpoint is evaluated in place, so the hook sees arrays if the operands are arrays. The bodies of a
    loop or a branch are traced once, so there the hook sees tracers, and must keep each body's result types.
    """
    if not can_descend(op):
        raise InvalidProgramError(f"the evaluator cannot descend into {op.name}")

    def as_function(index: int, body: Body) -> Callable[..., list[Any]]:
        return lambda *inputs: evaluate(body, inputs, hook, (*op_id, index))

    functions = [as_function(index, body) for index, body in enumerate(op.operator.bodies)]
    if op.call.primitive.name in _CALLS:
        return functions[0](*operands)
    with sources.located_at(op.traceback):
        return bodies.with_bodies(op.call, functions).bind(operands)
