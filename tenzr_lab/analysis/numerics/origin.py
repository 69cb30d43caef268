"""Finding the first op whose NaN, infinity or wrapped integer reaches an output.

The ops run forward once. Then the bad elements of the outputs are followed backward, element by element, so a fault
that a `where` or a slice discards is never met. Only a call that they pass through is opened. A loop runs compiled,
to find the step where they appear, and only that step is opened.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from tenzr_lab.analysis.numerics import dependence, ops, wraps
from tenzr_lab.analysis.numerics.agreement import is_finite, read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.dependence import Mask, intersection, union
from tenzr_lab.analysis.numerics.loops import NEVER, Runner, SearchedLoop, loop_of
from tenzr_lab.compat import arrays
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Body, Constant, Op, OpId, Value, count_ops
from tenzr_lab.program.program import Program

MASKS = 5
"""The search holds about so many masks of one array at once."""
_STEPS_PER_LOOP = 12
_HOPS_BY_ELEMENT = 4
_WHERE = ("where", "select", "select_n", "piecewise", "cond")

Cause = Literal["computed", "written", "from infinities", "compiled only"]


@dataclasses.dataclass(frozen=True)
class BodyRun:
    """One run of a body, or of an op in it."""

    op_id: OpId = ()
    order: tuple[int, ...] = ()
    """Places sort by this in the order that they ran."""
    steps: tuple[tuple[str, int], ...] = ()
    """Each loop around it, outermost first, with its step."""
    first_row: int = 0
    """If the arrays are a window onto larger ones, where that starts."""

    def at_op(self, index: int) -> "BodyRun":
        return BodyRun((*self.op_id, index), (*self.order, index), self.steps, self.first_row)

    def in_body(self, index: int) -> "BodyRun":
        return BodyRun((*self.op_id, index), self.order, self.steps)

    def in_step(self, loop: SearchedLoop, step: int) -> "BodyRun":
        named = ("while loop" if loop.length is None else "scan", loop.position(step))
        return BodyRun((*self.op_id, loop.body_index), (*self.order, step), (*self.steps, named))


@dataclasses.dataclass(frozen=True)
class Fault:
    """An op that made a bad element. It holds arrays."""

    cause: Cause
    place: BodyRun
    function: Program | Body
    """What the op is in. If it is `compiled only`, the place is this function's own, and the operands its inputs."""
    operands: Sequence[Any]
    result: Any
    """For a wrap, the result that was due. If it is `compiled only`, the index of the function's bad result."""
    index: tuple[int, ...] = ()

    @property
    def whole_index(self) -> tuple[int, ...]:
        return (self.index[0] + self.place.first_row, *self.index[1:]) if self.index else ()


@dataclasses.dataclass
class Trail:
    """What following some bad elements backward has met."""

    faults: list[Fault] = dataclasses.field(default_factory=list)
    primitives: set[str] = dataclasses.field(default_factory=set)
    """Of the ops that they passed through."""
    computes_with_nan: bool = False
    """Whether an op did more with a NaN than move it."""
    is_masked_gradient: bool = False
    """Whether a backward pass multiplied a bad element by the zero that a `where` gave it."""


def not_finite(data: Any) -> Mask:
    """The elements that are NaN or infinite."""
    if is_finite(data):
        return None
    with np.errstate(invalid="ignore"):
        return np.asarray(~np.isfinite(read(data)))


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


class _Search:
    """The backward walk. A subclass says what is bad."""

    def __init__(self, budget: Budget, known: Mapping[Atom, Any] | None = None) -> None:
        """`known` has results of the program's ops that the code has computed. Those ops do not run again."""
        self.trail, self._budget, self._held, self._known = Trail(), budget, 0, known or {}

    def follow(
        self, function: Program | Body, inputs: Sequence[Any], masks: Sequence[Mask], place: BodyRun
    ) -> list[Mask]:
        """Follow some elements of a function's results back to its inputs, and note the faults on the way."""
        held = self._held
        kept, results = self._forward(function, inputs)
        wanted: dict[Atom, Mask] = {}
        for position, (atom, mask) in enumerate(zip(function.results, masks, strict=True)):
            if mask is not None:
                wanted[atom] = union(wanted.get(atom), self._confirm(function, inputs, results, position, mask, place))
        read_refs: set[Atom] = set()
        for index in sorted(kept, reverse=True):
            op, (operands, results) = function.ops[index], kept.pop(index)
            of_results = [wanted.pop(value, None) for value in op.outputs]
            refs = {atom for atom in (*op.inputs, *op.outputs) if not arrays.is_array_type(atom.aval)}
            is_ref_op = bool(refs) and not op.operator.bodies
            if any(mask is not None for mask in of_results) or (is_ref_op and not refs.isdisjoint(read_refs)):
                self._budget.check()
                sizes = [atom.aval.size for atom in op.inputs if arrays.is_array_type(atom.aval)]
                self._budget.check_memory(self._held + sum(sizes) + MASKS * max(sizes, default=0))
                read_refs |= refs
                if is_ref_op:  # Whatever was written to a ref may be what is read from it.
                    found = [self._written(atom, data) for atom, data in zip(op.inputs, operands, strict=True)]
                else:
                    found = self._through(function, op, operands, results, of_results, place.at_op(index))
                for atom, mask in zip(op.inputs, found, strict=True):
                    wanted[atom] = union(wanted.get(atom), mask if mask is not None and mask.any() else None)
        self._held = held
        return [wanted.get(value) for value in function.inputs]

    def _forward(self, function: Program | Body, inputs: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
        kept, read_later = {}, {atom for op in function.ops for atom in op.inputs}

        def hook(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
            self._budget.check()
            results: Sequence[Any] = [self._known.get(value) for value in op.outputs]
            missing = {value for value, data in zip(op.outputs, results, strict=True) if data is None}
            if len(missing) < len(results) and missing.isdisjoint(read_later) and ops.has_only_arrays(op):
                size = 0
            else:
                size = sum(value.nbytes for value in op.outputs if arrays.is_array_type(value.aval))
                self._budget.check_memory(self._held + 2 * size)
                self._budget.check_compile(count_ops([op]))
                results = ops.run_eagerly(op_id, op, operands)
            if self._keeps(op, results) or not ops.has_only_arrays(op):
                kept[op_id[0]] = operands, results
                self._held += 2 * size  # As much again for masks, and for operands that would have been freed.
            return results

        return kept, evaluate(function, inputs, hook)

    def _into_body(self, op: Op, operands: list[Any], masks: list[Mask], place: BodyRun) -> list[Mask] | None:
        """None if the op has no body to open."""
        if not ops.has_only_arrays(op):
            return None
        if ops.primitive(op) in ops.LOOPS:
            loop = loop_of(op)
            return self._through_loop(loop, operands, masks, place) if loop.length != 0 else None
        if (opened := ops.body_run_by(op, operands)) is None:
            return None
        number, positions = opened
        inner = self.follow(op.operator.bodies[number], [operands[i] for i in positions], masks, place.in_body(number))
        found = dict(zip(positions, inner, strict=True))
        return [found.get(position) for position in range(len(operands))]

    def _keeps(self, op: Op, results: Sequence[Any]) -> bool:
        """Whether the walk can come to this op, so that its operands and results must be held."""
        raise NotImplementedError

    def _written(self, atom: Atom, data: Any) -> Mask:
        """The elements to follow of a value that is written to a ref."""
        return None

    def _confirm(
        self,
        function: Program | Body,
        inputs: Sequence[Any],
        results: list[Any],
        which: int,
        mask: Mask,
        place: BodyRun,
    ) -> Mask:
        """The elements of one result to follow, now that the function has run op by op."""
        return mask

    def _through(
        self,
        function: Program | Body,
        op: Op,
        operands: list[Any],
        results: list[Any],
        masks: list[Mask],
        place: BodyRun,
    ) -> list[Mask]:
        """The elements to follow of an op's operands, given those of its results."""
        raise NotImplementedError

    def _through_loop(self, loop: SearchedLoop, operands: list[Any], masks: list[Mask], place: BodyRun) -> list[Mask]:
        raise NotImplementedError


class NanSearch(_Search):
    """Follows NaN and infinities."""

    def _written(self, atom: Atom, data: Any) -> Mask:
        return not_finite(data) if ops.is_float(atom) else None

    def _keeps(self, op: Op, results: Sequence[Any]) -> bool:
        pairs = zip(op.outputs, results, strict=True)
        return any(ops.is_float(value) and not is_finite(result) for value, result in pairs)

    def _confirm(
        self,
        function: Program | Body,
        inputs: Sequence[Any],
        results: list[Any],
        which: int,
        mask: Mask,
        place: BodyRun,
    ) -> Mask:
        if (confirmed := intersection(mask, not_finite(results[which]))) is None:
            self.trail.faults.append(Fault("compiled only", place, function, inputs, which))
        return confirmed

    def _through(
        self,
        function: Program | Body,
        op: Op,
        operands: list[Any],
        results: list[Any],
        masks: list[Mask],
        place: BodyRun,
    ) -> list[Mask]:
        bad = [not_finite(data) if ops.is_float(atom) else None for atom, data in zip(op.inputs, operands, strict=True)]
        which, mask = next((which, mask) for which, mask in enumerate(masks) if mask is not None)
        result, known = read(results[which]), len(self.trail.faults)
        is_nan = intersection(mask, np.isnan(result))

        def blame(cause: Cause, elements: Mask) -> None:
            if elements is not None:
                self.trail.faults.append(Fault(cause, place, function, operands, result, first_index(elements)))

        found = self._into_body(op, operands, masks, place)
        if found is not None and op.is_call and not ops.is_jitted(op):
            inside = self.trail.faults[known:]
            if inside and all(fault.cause == "written" for fault in inside) and not ops.names_its_fill(op):
                # One of JAX's functions returns NaN itself, as `median` does when it is given one.
                del self.trail.faults[known:]
                found = bad
                blame("computed", is_nan if all(part is None for part in bad) else None)
        elif found is None:
            self.trail.primitives.add(ops.primitive(op))
            found = [*map(intersection, dependence.of_operands(op, operands, masks), bad)]
            nans = [
                None if part is None else intersection(part, np.isnan(read(data)))
                for part, data in zip(found, operands, strict=True)
            ]
            self.trail.computes_with_nan |= any(part is not None for part in nans) and not _only_places_nan(op)
            if ops.primitive(op) in ops.ELEMENTWISE:
                blame("computed", _without(mask, found))
                blame("from infinities", _without(is_nan, nans))
                self.trail.is_masked_gradient |= is_nan is not None and _is_zeroed(function, op, operands, is_nan)
            elif all(part is None for part in found):
                blame("written" if ops.primitive(op) == "gather" and ops.names_its_fill(op) else "computed", mask)
            elif all(part is None for part in nans):
                blame("from infinities", is_nan)
        for atom, part in zip(op.inputs, found, strict=True):
            if isinstance(atom, Constant) and part is not None:
                blame("written", is_nan if np.isnan(read(atom.data)[part]).any() else None)
        return found

    def _through_loop(self, loop: SearchedLoop, operands: list[Any], masks: list[Mask], place: BodyRun) -> list[Mask]:
        count = len(loop.carried)
        floats = [i for i in range(count) if ops.is_float(loop.body.results[i])]

        def watch(seen: Any, step: Any, inputs: list[Any], results: list[Any]) -> Any:
            """The last step at which each carried element, and each array as a whole, changed in badness."""
            pairs = {i: (_badness(inputs[loop.carry][i]), _badness(results[i])) for i in floats}
            return {
                i: (
                    jnp.where(old == new, seen[i][0], step),
                    jnp.where(old.max(initial=0) == new.max(initial=0), seen[i][1], step),
                )
                for i, (old, new) in pairs.items()
            }

        unseen = {i: (np.zeros(loop.body.results[i].aval.shape, np.int32), np.int32(0)) for i in floats}
        runner = Runner(loop, operands, self._budget, watch=watch, purpose="NaN")
        found: list[Mask] = [None] * len(operands)
        steps, _, seen = runner.until(NEVER, unseen)
        if steps == 0:
            return [*found[: loop.carried.start], *masks]
        pending = [(*start, 0) for start in (*_onsets(seen, masks[:count]), *_first_slices(loop, masks))]
        known = len(self.trail.faults)
        for _ in range(_STEPS_PER_LOOP):
            real = [fault.place.order for fault in self.trail.faults[known:] if fault.cause == "computed"]
            pending.sort(key=lambda start: start[0])
            if not pending or (real and (*place.order, pending[0][0]) >= min(real)[: len(place.order) + 1]):
                break
            step, of_results, hops = pending[0][0], list[Mask]([None] * len(masks)), 0
            while pending and pending[0][0] == step:
                _, which, mask, depth = pending.pop(0)
                of_results[which], hops = union(of_results[which], mask), max(hops, depth + 1)
            _, carry, seen = runner.until(step, unseen)
            inputs = loop.inputs_at(operands, step, carry)
            of_inputs = self.follow(loop.body, inputs, of_results, place.in_step(loop, step))
            _add_operand_masks(loop, step, of_inputs, found)
            if step:
                # Bad elements that move at every step, as under `roll`, cannot be followed one step at a time.
                starts = _onsets(seen, of_inputs[loop.carry], as_a_whole=hops >= _HOPS_BY_ELEMENT)
                pending += [(*start, hops) for start in starts]
        return found


def _only_places_nan(op: Op) -> bool:
    """Whether an op only moves a NaN, or spreads one that its line writes, as in `jnp.ones(n) * jnp.nan`."""
    is_written = op.source is not None and re.search(r"\bnan\b", op.source.text) is not None
    constants = (read(atom.data) for atom in op.inputs if isinstance(atom, Constant) and ops.is_float(atom))
    return ops.primitive(op) in ops.MOVING or (is_written and any(np.isnan(data).all() for data in constants))


def _badness(array: Any) -> Any:
    return jnp.where(jnp.isnan(array), 2, jnp.where(jnp.isinf(array), 1, 0))


def _onsets(seen: Any, masks: Sequence[Mask], *, as_a_whole: bool = False) -> Iterator[tuple[int, int, np.ndarray]]:
    """The first steps at which these carried elements turned bad, each with a result's index and its mask."""
    for which, mask in enumerate(masks):
        if mask is not None and as_a_whole:
            yield int(seen[which][1]), which, dependence.everything(mask.shape)
        elif mask is not None:
            onsets = np.asarray(seen[which][0])
            # The very first may be an infinity that someone wrote.
            yield from ((int(step), which, mask & (onsets == step)) for step in np.unique(onsets[mask])[:2])


def _first_slices(loop: SearchedLoop, masks: Sequence[Mask]) -> Iterator[tuple[int, int, np.ndarray]]:
    """The same for a scan's stacked results: the first bad slice, and the first where other elements are bad."""
    for which, mask in itertools.islice(enumerate(masks), len(loop.carried), None):
        if mask is not None:
            rows = mask.reshape(len(mask), -1)[loop.position(np.arange(len(mask)))]
            first = int(rows.any(1).argmax())
            for step in {first, max(first, int((rows & ~rows[first]).any(1).argmax()))}:
                yield step, which, np.asarray(mask[loop.position(step)])


def _add_operand_masks(loop: SearchedLoop, step: int, of_inputs: Sequence[Mask], found: list[Mask]) -> None:
    for position, mask in zip((*loop.constants, *loop.carried, *loop.scanned), of_inputs, strict=True):
        if mask is not None and position in loop.scanned:
            whole = np.zeros(loop.op.inputs[position].aval.shape, bool)
            whole[loop.position(step)] = mask
            mask = whole
        if step == 0 or position not in loop.carried:
            found[position] = union(found[position], mask)


def _without(mask: Mask, others: Sequence[Mask]) -> Mask:
    for other in others:
        mask = mask if other is None else intersection(mask, ~other)
    return mask


def _is_zeroed(function: Program | Body, op: Op, operands: Sequence[Any], mask: np.ndarray) -> bool:
    if ops.primitive(op) not in ("mul", "div") or "transpose" not in op.name_stack.transforms:
        return False
    for atom, data in zip(op.inputs, operands, strict=True):
        if np.broadcast_to(read(data), mask.shape)[first_index(mask)] == 0:
            backward = (near for near in upstream(function, [atom], 6) if "transpose" in near.name_stack.transforms)
            if any(near.name in ("_where", "select_n") and ops.function_called(near) in _WHERE for near in backward):
                return True
    return False


def upstream(function: Program | Body, atoms: Sequence[Atom], distance: int) -> list[Op]:
    """The ops that these values come from, up to this many ops back, nearest first."""
    makers: dict[Atom, Op] = {value: op for op in function.ops for value in op.outputs}
    found: dict[Op, None] = {}
    for _ in range(distance):
        nearest = dict.fromkeys(makers[atom] for atom in atoms if atom in makers and makers[atom] not in found)
        found |= nearest
        atoms = [atom for op in nearest for atom in op.inputs]
    return list(found)


class WrapSearch(_Search):
    """Follows every element that the masked ones were computed from, since a wrapped integer looks like any other."""

    def _forward(self, function: Program | Body, inputs: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
        self._suspects = set(_after_arithmetic(function))
        return super()._forward(function, inputs)

    def _keeps(self, op: Op, results: Sequence[Any]) -> bool:
        return op in self._suspects

    def _through(
        self,
        function: Program | Body,
        op: Op,
        operands: list[Any],
        results: list[Any],
        masks: list[Mask],
        place: BodyRun,
    ) -> list[Mask]:
        if wraps.is_deliberate(op) or not ops.has_only_arrays(op):
            return [None] * len(operands)
        if wraps.is_watched(function, op):
            exact = np.asarray(wraps.exact_result(op, operands))
            if (wrapped := intersection(masks[0], wraps.wrapped(op, exact, read(results[0])))) is not None:
                self.trail.faults.append(Fault("computed", place, function, operands, exact, first_index(wrapped)))
        is_worth_opening = op.name == "_where" or wraps.has_arithmetic(op) or any(map(ops.is_signed, op.outputs))
        found = self._into_body(op, operands, masks, place) if is_worth_opening else None
        return dependence.of_operands(op, operands, masks) if found is None else found

    def _through_loop(self, loop: SearchedLoop, operands: list[Any], masks: list[Mask], place: BodyRun) -> list[Mask]:
        reaching = {which for which, mask in enumerate(masks) if mask is not None}
        for _ in loop.carried:
            part = ops.computing(loop.body, [loop.body.results[which] for which in reaching])
            used = {*part.results, *(atom for op in part.ops for atom in op.inputs)}
            if reaching >= (more := {i for i, value in enumerate(loop.body.inputs[loop.carry]) if value in used}):
                break
            reaching |= more

        def watch(first: Any, step: Any, inputs: list[Any], _: list[Any]) -> Any:
            tainted = wraps.tainted_results(loop.body, inputs)
            return jnp.where(jnp.array([tainted[which] for which in reaching]).any(), jnp.minimum(first, step), first)

        if wraps.has_arithmetic(loop.op):
            runner = Runner(loop, operands, self._budget, watch=watch, purpose=frozenset(reaching))
            if (step := int(runner.until(NEVER, np.int32(NEVER))[2])) != NEVER:
                inputs = loop.inputs_at(operands, step, runner.until(step, np.int32(NEVER))[1])
                shapes = enumerate(atom.aval.shape for atom in loop.body.results)
                whole = [dependence.everything(shape) if which in reaching else None for which, shape in shapes]
                self.follow(loop.body, inputs, whole, place.in_step(loop, step))
        return [dependence.everything(atom.aval.shape) for atom in loop.op.inputs]


def _after_arithmetic(function: Program | Body) -> Iterator[Op]:
    """The ops that do integer arithmetic, or take what such an op or the caller gave."""
    reached: set[Atom] = set(function.inputs) if isinstance(function, Body) else set()
    for op in function.ops:
        if wraps.has_arithmetic(op) or not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
            yield op


def has_wrapped(program: Program, inputs: Sequence[Any], budget: Budget) -> bool:
    """Whether a wrapped integer gets as far as a float or an output. Only what the integers need is evaluated."""
    flat = ops.flattened(program)
    is_integer = {op: wraps.has_arithmetic(op) or all(map(ops.is_signed, op.outputs)) for op in flat.ops}
    leaving = {*flat.results, *(atom for op in flat.ops if not is_integer[op] for atom in op.inputs)}
    makers = [op for op in _after_arithmetic(dataclasses.replace(flat, inputs=())) if is_integer[op]]
    last: list[Value] = [value for op in makers for value in op.outputs if value in leaving]
    search, masks = WrapSearch(budget), [dependence.everything(value.shape) for value in last]
    search.follow(ops.computing(flat, last), inputs, masks, BodyRun())
    return bool(search.trail.faults)
