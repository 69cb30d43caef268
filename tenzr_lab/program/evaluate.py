"""Evaluating a program one op at a time, with a hook that decides what each op does.

On arrays the ops run eagerly. Under `jax.jit` or another trace they are staged, which is how a program is lowered.
A hook that wants to see inside a call or a loop evaluates that op's bodies itself.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol

from tenzr_lab import memos
from tenzr_lab.compat import capping, jaxprs, observing, settings
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.ir import Atom, Constant, Op, Operation, OpId, Value

Hook = Callable[[OpId, Op, list[Any]], Sequence[Any]]
"""Takes an op's id, the op and its operands, and returns its results."""

# A cell whose loop returns a mask is searched for NaN on every run, and must not compile the loop each time.
_capped = memos.Table[capping.Jitted](16)

_CALLS_AND_CONTROL_FLOW = frozenset({"jit", "remat2", "scan", "while", "cond", "custom_linear_solve"})


class Function(Protocol):
    """A `Program` or a `Body`."""

    @property
    def inputs(self) -> Sequence[Value]: ...
    @property
    def ops(self) -> Sequence[Op]: ...
    @property
    def results(self) -> Sequence[Atom]: ...


class Evaluator(Generic[Operation]):
    """Calls a hook for each operation in turn, and lets go of each result after its last use."""

    def __init__(self, inputs: Sequence[Value], operations: Sequence[Operation], results: Sequence[Atom]) -> None:
        self._inputs: Sequence[Value] = inputs
        self._results: Sequence[Atom] = results
        self._plan: list[tuple[OpId, Operation, list[Value]]] = []
        needed_later = set(results)
        index: int
        for index in reversed(range(len(operations))):
            touched = {*operations[index].inputs, *operations[index].outputs}
            finished = [atom for atom in touched - needed_later if isinstance(atom, Value)]
            self._plan.append(((index,), operations[index], finished))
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
    # Under a trace nothing runs, and the code that compiles the trace caps its loops.
    # JAX cannot bind a staged `shard_map` eagerly, so that is compiled too.
    if (op.operator.has_while or call.primitive.name == "shard_map") and not observing.under_transformation():
        return capped(op.operator.digest, call.on)(*operands)
    return call.bind(operands)


def capped(key: Hashable, function: Callable[..., Any]) -> capping.Jitted:
    """A function, jitted with its loops capped. Functions with the same key share a compile, so they must be equal."""
    return _capped.setdefault(key, capping.Jitted(function))


def evaluate(function: Function, inputs: Sequence[Any], hook: Hook = run) -> list[Any]:
    """The results of a program, under the JAX settings that it was recorded with, or those of one body."""
    with settings.applied(getattr(function, "settings", ())):
        return Evaluator(function.inputs, function.ops, function.results).run(inputs, hook)


def can_descend(op: Op) -> bool:
    """Whether an op is a call, a checkpoint, a loop, a branch or a linear solve. A `shard_map` is not opened."""
    return op.primitive in _CALLS_AND_CONTROL_FLOW
