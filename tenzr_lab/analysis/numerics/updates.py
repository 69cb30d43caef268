"""Updates that are too small to land, as when 0.002 is added to a bfloat16 1.

One such step is right to the last digit, so counting digits does not show it. But the value never moves.
"""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tenzr_lab.analysis.numerics import agreement, dataflow, float64, ops
from tenzr_lab.analysis.numerics.agreement import read, widened
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Body, Constant, Op, Value
from tenzr_lab.program.program import Program

# Rounding drops a part of most updates. It is a fault when it drops nearly all.
_LOST_SHARE = 0.9
_STILL_SHARE = 0.75  # A variable is reported if this share of it loses its update. A few arrays may stand still.
_SAMPLE = 256  # The elements that are compared to find the input that an output updates.


@dataclasses.dataclass(frozen=True)
class LostUpdate:
    output: Value
    op: Op
    """The op that applies the update, with the line that it is on."""
    outermost: Op
    relative: float
    """The size of the update in float64, as a share of the value."""


def in_one_step(program: Program, inputs: Sequence[Any], outputs: Sequence[Any], budget: Budget) -> list[LostUpdate]:
    """The lost updates outside a long loop. With no loop to show the harm, only floats of 16 bits or fewer count."""
    if not any(ops.is_float(value) and value.dtype.itemsize <= 2 for value in program.outputs):
        return []
    paired = _updated_inputs(program, inputs, outputs)
    pairs = {new: old for new, old in paired if program.outputs[new].dtype.itemsize <= 2}
    names = {value.name for value in program.inputs}
    found = [
        update
        for _, update, _ in _lost_updates(program, inputs, outputs, pairs, budget)
        # In `safe = x + 1e-8`, the constant is meant to vanish.
        if update.output.name in names or not any(_is_an_epsilon(atom, update.op) for atom in update.op.inputs)
    ]
    return _of_whole_variables(program, found)


def _is_an_epsilon(atom: Atom, op: Op) -> bool:
    return isinstance(atom, Constant) or (atom.aval.shape == () != op.shape)


def in_a_loop(program: Program, inputs: Sequence[Any], rounds: int, budget: Budget) -> list[LostUpdate]:
    """For one iteration of a loop, the lost updates that would have added up to over half of a value's digits."""
    outputs = evaluate(program, inputs, ops.run_eagerly)
    paired = _updated_inputs(program, inputs, outputs)
    pairs = {new: old for new, old in paired if program.outputs[new].name == program.inputs[old].name}
    found = [
        (new, update, change, needed)
        for new, update, change in _lost_updates(program, inputs, outputs, pairs, budget)
        if (needed := math.sqrt(agreement.epsilon(update.output.dtype)) / update.relative) < rounds
    ]
    if not found:
        return []
    # A value that has converged stops moving too. So step far along its update, and see if that still points on.
    ahead = list(inputs)
    for new, _, change, needed in found:
        ahead[pairs[new]] = widened(read(inputs[pairs[new]])) + change * max(needed, 1)
    after = float64.Widener(budget).results(program, ahead)
    going_on = [u for new, u, change, _ in found if np.vdot(change, read(after[new]) - ahead[pairs[new]]).real > 0]
    return _of_whole_variables(program, going_on)


def _of_whole_variables(program: Program, found: Sequence[LostUpdate]) -> list[LostUpdate]:
    """The lost updates that together make up most of their variable."""

    def variable(value: Value) -> str:
        """`params` for `params['w']`, and `state.params` for `state.params['w']`."""
        return re.sub(r"^(\w+(\.\w+(?=[.\[]))?)[.\[].*", r"\1", value.name)

    whole, lost = Counter[str](), Counter[str]()
    for value in filter(ops.is_float, program.outputs):
        whole[variable(value)] += value.nbytes
    for update in found:
        lost[variable(update.output)] += update.output.nbytes
    return [update for update in found if lost[name := variable(update.output)] > _STILL_SHARE * whole[name]]


def _updated_inputs(program: Program, inputs: Sequence[Any], outputs: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The index of each output that mostly equals an input, and that input's: the one of its name, if there is one."""
    named = {value.name: index for index, value in enumerate(program.inputs)}
    samples: dict[object, dict[int, np.ndarray]] = defaultdict(dict)
    for index, value in enumerate(program.inputs):
        if ops.is_float(value) and value.nbytes:
            samples[value.shape, value.dtype][index] = read(inputs[index]).flat[:_SAMPLE]
    stacked = {kind: (list(alike), np.stack(list(alike.values()))) for kind, alike in samples.items()}
    for new, value in enumerate(program.outputs):
        if (value.shape, value.dtype) in stacked:
            indices, rows = stacked[value.shape, value.dtype]
            same = (indices[row] for row in np.flatnonzero((rows == read(outputs[new]).flat[:_SAMPLE]).mean(1) > 0.5))
            if (old := next((old for old in same if named.get(value.name, old) == old), None)) is not None:
                yield new, old


def _lost_updates(
    program: Program, inputs: Sequence[Any], outputs: Sequence[Any], pairs: dict[int, int], budget: Budget
) -> Iterator[tuple[int, LostUpdate, np.ndarray]]:
    """The index of each paired output that did not take its update, and the change that it has in float64."""
    flat = dataflow.flattened(program)
    applying = {new: op for new in pairs if (op := _last_sum(flat, new)) is not None}
    exact = float64.Widener(budget).results(program, inputs) if applying else ()
    for new, op in applying.items():
        old = widened(read(inputs[pairs[new]]))
        if not (np.isfinite(old).all() and np.isfinite(change := read(exact[new]) - old).all()):
            continue
        lost = np.where(widened(read(outputs[new])) == old, change, 0)
        if np.abs(lost).sum() > _LOST_SHARE * np.abs(change).sum() and old.any():
            relative = float(np.linalg.norm(lost) / np.linalg.norm(old))
            (outermost,) = dataflow.upstream(program, [program.results[new]], 1)
            yield new, LostUpdate(program.outputs[new], op, outermost, relative), lost


def _last_sum(flat: Body, index: int) -> Op | None:
    """The last op that computes a result, if that is a sum."""
    nearest = dataflow.upstream(flat, [flat.results[index]], 4)
    floats = (op for op in nearest if ops.is_float(op.outputs[0]) and op.name != "_where")
    op = next((op for op in floats if op.primitive not in ops.MOVING), None)
    return op if op is not None and op.primitive in (*ops.ADDITIONS, "scatter-add") else None
