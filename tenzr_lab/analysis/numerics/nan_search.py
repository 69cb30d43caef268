"""The search for the ops whose NaN or infinity reaches an output.

A NaN in a `custom_vjp` rule is blamed on the rule's line on jax 0.12, and on the forward call on jax 0.10 and older.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tenzr_lab.analysis.numerics import dataflow, dependence, ops
from tenzr_lab.analysis.numerics.agreement import is_finite, read
from tenzr_lab.analysis.numerics.backward import BodyRun, Cause, Fault, Search, Visit
from tenzr_lab.analysis.numerics.dependence import Mask, first_index, intersection, union
from tenzr_lab.analysis.numerics.loops import NEVER, Runner, SearchedLoop
from tenzr_lab.program.ir import Atom, Constant, Op

_STEPS_PER_LOOP = 12  # Each step that is opened runs the loop up to it again.
_HOPS_BY_ELEMENT = 4  # After so many hops to an earlier step, a carried array is followed as a whole.
_WHERE = ("where", "select", "select_n", "piecewise", "cond")


def not_finite(data: Any) -> Mask:
    """The elements that are NaN or infinite."""
    if is_finite(data):
        return None
    with np.errstate(invalid="ignore"):
        return np.asarray(~np.isfinite(read(data)))


class NanSearch(Search):
    """Follows NaN and infinities."""

    def _bad_elements(self, atom: Atom, data: Any) -> Mask:
        return not_finite(data) if ops.is_float(atom) else None

    def _keeps(self, op: Op, results: Sequence[Any]) -> bool:
        pairs = zip(op.outputs, results, strict=True)
        return any(ops.is_float(value) and not is_finite(result) for value, result in pairs)

    def _confirmed(self, mask: np.ndarray, result: Any) -> Mask:
        return intersection(mask, not_finite(result))

    def _through(self, visit: Visit) -> list[Mask]:
        function, place, op, operands, results, masks = visit
        bad = [*map(self._bad_elements, op.inputs, operands)]
        which, mask = next((which, mask) for which, mask in enumerate(masks) if mask is not None)
        result, known = read(results[which]), len(self.trail.faults)
        is_nan = intersection(mask, np.isnan(result))

        def blame(cause: Cause, elements: Mask) -> None:
            if elements is not None:
                self.trail.faults.append(Fault(cause, place, function, operands, result, first_index(elements)))

        found = self._into_body(visit)
        if found is not None and op.is_call and not ops.is_jitted(op):
            inside = self.trail.faults[known:]
            if inside and all(fault.cause == "written" for fault in inside) and not ops.names_its_fill(op):
                # One of JAX's functions returns NaN itself, as `median` does when it is given one.
                del self.trail.faults[known:]
                found = bad
                blame("computed", is_nan if all(part is None for part in bad) else None)
        elif found is None:
            self.trail.primitives.add(op.primitive)
            found = [*map(intersection, dependence.of_operands(op, operands, masks), bad)]
            nans = [
                None if part is None else intersection(part, np.isnan(read(data)))
                for part, data in zip(found, operands, strict=True)
            ]
            self.trail.computes_with_nan |= any(part is not None for part in nans) and not _only_places_nan(op)
            if op.primitive in ops.ELEMENTWISE:
                blame("computed", _without(mask, found))
                blame("from infinities", _without(is_nan, nans))
                self.trail.is_masked_gradient |= is_nan is not None and _is_zeroed(visit, is_nan)
            elif all(part is None for part in found):
                blame("written" if op.primitive == "gather" and ops.names_its_fill(op) else "computed", mask)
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
            """The last step at which `_badness` changed, for each carried element and each array as a whole."""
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
    return op.primitive in ops.MOVING or (is_written and any(np.isnan(data).all() for data in constants))


def _badness(array: Any) -> Any:
    """For each element: 0 if it is finite, 1 if it is infinite, and 2 if it is NaN."""
    return jnp.where(jnp.isnan(array), 2, jnp.where(jnp.isinf(array), 1, 0))


def _onsets(seen: Any, masks: Sequence[Mask], *, as_a_whole: bool = False) -> Iterator[tuple[int, int, np.ndarray]]:
    """The first steps at which these carried elements turned bad, each with a result's index and its mask."""
    for which, mask in enumerate(masks):
        if mask is not None and as_a_whole:
            yield int(seen[which][1]), which, dependence.everything(mask.shape)
        elif mask is not None:
            onsets = np.asarray(seen[which][0])
            # Two steps are taken, since the first may only bring an infinity that the user wrote.
            yield from ((int(step), which, mask & (onsets == step)) for step in np.unique(onsets[mask])[:2])


def _first_slices(loop: SearchedLoop, masks: Sequence[Mask]) -> Iterator[tuple[int, int, np.ndarray]]:
    """`_onsets` for a scan's stacked results: the first bad slice, and the first where other elements are bad."""
    for which, mask in itertools.islice(enumerate(masks), len(loop.carried), None):
        if mask is not None:
            rows = mask.reshape(len(mask), -1)[loop.position(np.arange(len(mask)))]
            first = int(rows.any(1).argmax())
            for step in {first, max(first, int((rows & ~rows[first]).any(1).argmax()))}:
                yield step, which, np.asarray(mask[loop.position(step)])


def _add_operand_masks(loop: SearchedLoop, step: int, of_inputs: Sequence[Mask], found: list[Mask]) -> None:
    """Add the masks of one step's inputs to `found`, which has the masks of the loop's operands."""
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


def _is_zeroed(visit: Visit, mask: np.ndarray) -> bool:
    """Whether a backward pass multiplies or divides a bad element with the zero that a `where` gave it."""
    op = visit.op
    if op.primitive not in ("mul", "div") or "transpose" not in op.name_stack.transforms:
        return False
    for atom, data in zip(op.inputs, visit.operands, strict=True):
        if ops.element(data, mask.shape, first_index(mask)) == 0:
            before = dataflow.upstream(visit.function, [atom], 6)
            backward = (near for near in before if "transpose" in near.name_stack.transforms)
            if any(near.name in ("_where", "select_n") and ops.function_called(near) in _WHERE for near in backward):
                return True
    return False
