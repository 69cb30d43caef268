"""Running operations one at a time: eagerly at top level, or staging them under a trace."""

from collections.abc import Callable, Sequence
from typing import Any, Generic

from tenzr_lab.program.ir import Atom, Constant, Operation, Value


class Evaluator(Generic[Operation]):
    """Calls `apply` for each operation in turn, and lets go of each result after its last use."""

    def __init__(self, inputs: Sequence[Value], operations: Sequence[Operation], results: Sequence[Atom]) -> None:
        self._inputs: Sequence[Value] = inputs
        self._results: Sequence[Atom] = results
        needed_later = set(results)
        self._plan: list[tuple[Operation, list[Value]]] = []
        operation: Operation
        for operation in reversed(operations):
            touched = {*operation.inputs, *operation.outputs}
            self._plan.append((operation, [atom for atom in touched - needed_later if isinstance(atom, Value)]))
            needed_later |= touched
        self._plan.reverse()

    def run(self, arrays: Sequence[Any], apply: Callable[[Operation, list[Any]], Sequence[Any]]) -> list[Any]:
        live: dict[Atom, Any] = dict(zip(self._inputs, arrays, strict=True))
        for operation, finished in self._plan:
            operands = [atom.data if type(atom) is Constant else live[atom] for atom in operation.inputs]
            live.update(zip(operation.outputs, apply(operation, operands), strict=True))
            for value in finished:
                del live[value]
        return [atom.data if type(atom) is Constant else live[atom] for atom in self._results]
