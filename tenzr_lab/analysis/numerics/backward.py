"""Following bad elements of a program's outputs backward, to the ops that made them.

The ops run forward once. Then the bad elements are followed backward, element by element, so a fault that a `where`
or a slice discards is never met. Only a call that they pass through is opened. A loop runs compiled, to find the step
where they appear, and only that step is opened.
"""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tenzr_lab.analysis.numerics import ops
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.dependence import Mask, union
from tenzr_lab.analysis.numerics.loops import SearchedLoop, loop_of
from tenzr_lab.compat import arrays
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Body, Op, OpId, count_ops
from tenzr_lab.program.program import Program

_MASKS_AT_ONCE = 5  # About how many masks of one array the search holds.

Cause = Literal["computed", "written", "from infinities", "compiled only"]
"""How an op came by a bad element: it computed one from finite operands, was given one as a constant, or made a NaN
from infinities. With `compiled only`, no op did: the function's result is finite when it runs op by op.
"""


@dataclasses.dataclass(frozen=True)
class BodyRun:
    """A point in the evaluation: one run of a body, or of an op in it."""

    op_id: OpId = ()
    order: tuple[int, ...] = ()
    """A key that sorts such points in the order that they ran."""
    steps: tuple[tuple[str, int], ...] = ()
    """Each loop around the point, outermost first, with its step."""
    first_row: int = 0
    """The first row of the window, if the arrays are a window onto larger ones."""

    def at_op(self, index: int) -> "BodyRun":
        return BodyRun((*self.op_id, index), (*self.order, index), self.steps, self.first_row)

    def in_body(self, index: int) -> "BodyRun":
        return BodyRun((*self.op_id, index), self.order, self.steps)

    def in_step(self, loop: SearchedLoop, step: int) -> "BodyRun":
        named = ("while loop" if loop.length is None else "scan", loop.position(step))
        return BodyRun((*self.op_id, loop.body_index), (*self.order, step), (*self.steps, named))


@dataclasses.dataclass(frozen=True)
class Fault:
    """An op that made a bad element. It holds arrays, so no report may keep it."""

    cause: Cause
    place: BodyRun
    function: Program | Body
    """The function that the op is in. For `compiled only`, the place and the operands are this function's own."""
    operands: Sequence[Any]
    result: Any
    """The op's result. For a wrap, the exact result; for `compiled only`, the index of the function's bad result."""
    index: tuple[int, ...] = ()

    @property
    def whole_index(self) -> tuple[int, ...]:
        """The bad element's index in the whole array, and not in a window onto it."""
        return (self.index[0] + self.place.first_row, *self.index[1:]) if self.index else ()


@dataclasses.dataclass
class Trail:
    """The faults and ops that the search has met on its way back."""

    faults: list[Fault] = dataclasses.field(default_factory=list)
    primitives: set[str] = dataclasses.field(default_factory=set)
    """The primitives of the ops that the bad elements passed through."""
    computes_with_nan: bool = False
    """Whether an op did more with a NaN than move it."""
    is_masked_gradient: bool = False
    """Whether a backward pass multiplied a bad element by the zero that a `where` gave it."""


class Visit(NamedTuple):
    """An op that the search has come to, with its arrays and the elements of its results to follow."""

    function: Program | Body
    place: BodyRun
    op: Op
    operands: list[Any]
    results: list[Any]
    masks: list[Mask]


class Search(abc.ABC):
    """The backward walk. A subclass says which elements are bad.

    Args:
        known: Results of the program's ops that the user's code has computed. Those ops do not run again.
    """

    def __init__(self, budget: Budget, known: Mapping[Atom, Any] | None = None) -> None:
        self.trail, self._budget, self._held_bytes, self._known = Trail(), budget, 0, known or {}

    def follow(
        self, function: Program | Body, inputs: Sequence[Any], masks: Sequence[Mask], place: BodyRun
    ) -> list[Mask]:
        """Follow some elements of a function's results back to its inputs, and note the faults on the way."""
        held = self._held_bytes
        kept, results = self._forward(function, inputs)
        wanted: dict[Atom, Mask] = {}
        for position, (atom, mask) in enumerate(zip(function.results, masks, strict=True)):
            if mask is not None:
                if (confirmed := self._confirmed(mask, results[position])) is None:
                    self.trail.faults.append(Fault("compiled only", place, function, inputs, position))
                wanted[atom] = union(wanted.get(atom), confirmed)
        read_refs: set[Atom] = set()
        for index in sorted(kept, reverse=True):
            op, (operands, results) = function.ops[index], kept.pop(index)
            of_results = [wanted.pop(value, None) for value in op.outputs]
            refs = {atom for atom in (*op.inputs, *op.outputs) if not arrays.is_array_type(atom.aval)}
            is_ref_op = bool(refs) and not op.operator.bodies
            if any(mask is not None for mask in of_results) or (is_ref_op and not refs.isdisjoint(read_refs)):
                self._budget.check()
                sizes = [atom.aval.size for atom in op.inputs if arrays.is_array_type(atom.aval)]
                self._budget.check_memory(self._held_bytes + sum(sizes) + _MASKS_AT_ONCE * max(sizes, default=0))
                read_refs |= refs
                if is_ref_op:  # Whatever was written to a ref may be what is read from it.
                    found = [*map(self._bad_elements, op.inputs, operands)]
                else:
                    found = self._through(Visit(function, place.at_op(index), op, operands, results, of_results))
                for atom, mask in zip(op.inputs, found, strict=True):
                    wanted[atom] = union(wanted.get(atom), mask if mask is not None and mask.any() else None)
        self._held_bytes = held
        return [wanted.get(value) for value in function.inputs]

    def _forward(self, function: Program | Body, inputs: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
        """Run a function. Returns the operands and results of the ops to visit, by index, and its own results."""
        kept, read_later = {}, {atom for op in function.ops for atom in op.inputs}

        def hook(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
            self._budget.check()
            results: Sequence[Any] = [self._known.get(value) for value in op.outputs]
            missing = {value for value, data in zip(op.outputs, results, strict=True) if data is None}
            if len(missing) < len(results) and missing.isdisjoint(read_later) and ops.has_only_arrays(op):
                size = 0
            else:
                size = sum(value.nbytes for value in op.outputs if arrays.is_array_type(value.aval))
                self._budget.check_memory(self._held_bytes + 2 * size)
                self._budget.check_compile(count_ops([op]))
                results = ops.run_eagerly(op_id, op, operands)
            if self._keeps(op, results) or not ops.has_only_arrays(op):
                kept[op_id[0]] = operands, results
                self._held_bytes += 2 * size  # As much again for masks, and for operands that would have been freed.
            return results

        return kept, evaluate(function, inputs, hook)

    def _into_body(self, visit: Visit) -> list[Mask] | None:
        """Follow the elements through the body of a call, a branch or a loop. None if there is no body to open."""
        op, operands = visit.op, visit.operands
        if not ops.has_only_arrays(op):
            return None
        if op.primitive in ops.LOOPS:
            loop = loop_of(op)
            return self._through_loop(loop, operands, visit.masks, visit.place) if loop.length != 0 else None
        if (opened := ops.body_run_by(op, operands)) is None:
            return None
        number, positions = opened
        inputs = [operands[i] for i in positions]
        inner = self.follow(op.operator.bodies[number], inputs, visit.masks, visit.place.in_body(number))
        found = dict(zip(positions, inner, strict=True))
        return [found.get(position) for position in range(len(operands))]

    def _bad_elements(self, atom: Atom, data: Any) -> Mask:
        """The elements of a value that can be seen to be bad without knowing where they came from."""
        return None

    def _confirmed(self, mask: np.ndarray, result: Any) -> Mask:
        """The masked elements of a result that are still bad, now that its function has run op by op."""
        return mask

    @abc.abstractmethod
    def _keeps(self, op: Op, results: Sequence[Any]) -> bool:
        """Whether the walk can come to this op, so that its operands and results must be held."""

    @abc.abstractmethod
    def _through(self, visit: Visit) -> list[Mask]:
        """The elements to follow of an op's operands. Any fault of the op is added to the trail."""

    @abc.abstractmethod
    def _through_loop(self, loop: SearchedLoop, operands: list[Any], masks: list[Mask], place: BodyRun) -> list[Mask]:
        """The elements to follow in a loop's operands, given the masks of its results."""
