"""`((X[:, None] - Y[None]) ** 2).sum(-1)` → the squared norms less `2 * X @ Y.T`."""

from collections.abc import Iterator

import jax.numpy as jnp

from tenzr_lab.advice import formulas
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope, is_library_call
from tenzr_lab.program.ir import Atom, Op, shape_of

_LEAST_COORDINATES = 8  # With fewer coordinates, the matrix product is taken to be too thin to pay.
_CAVEAT = "Distances that are much smaller than the points' norms lose their digits."


@rule(
    "pairwise-distances",
    "Subtracting every point from every other does its work one number at a time. "
    "Expanding the square turns nearly all of it into one matrix product, which is many times faster per operation.",
)
def pairwise_distances(subject: SearchedProgram) -> Iterator[Proposal]:
    for scope, difference in subject.written("sub"):
        shape = difference.shape or ()
        if len(shape) == 3 and shape[2] >= _LEAST_COORDINATES and jnp.issubdtype(difference.dtype, jnp.floating):
            yield from _from_difference(subject, scope, difference)


def _from_difference(subject: SearchedProgram, scope: Scope, difference: Op) -> Iterator[Proposal]:
    points = dict(filter(None, (_points(scope, atom, difference) for atom in difference.inputs)))
    if set(points) != {0, 1} or not (ops := _length(scope, difference)):
        return
    holes = formulas.Holes()
    rows, columns = (holes.of(*points[axis]) for axis in (0, 1))
    formula = f"jnp.maximum(({rows} ** 2).sum(1)[:, None] + ({columns} ** 2).sum(1) - 2 * {rows} @ {columns}.T, 0)"
    formula = f"jnp.sqrt({formula})" if ops[-1].name == "norm" else formula
    saving = 0.8 * guess_seconds([difference, *ops])
    yield from formulas.propose(subject, scope, ops[-1], formula, holes, saving, _CAVEAT)


def _points(scope: Scope, atom: Atom, reader: Op) -> tuple[int, formulas.PatternValue] | None:
    """For a matrix of points with a new axis, the axis that counts the points, and the matrix."""
    shape = shape_of(atom)
    while len(shape_of(atom)) == 3 and (op := scope.producer_of(atom, "broadcast_in_dim", "reshape")):
        atom, reader = op.inputs[0], op
    for axis in (0, 1):
        if len(shape) == 3 and shape[1 - axis] == 1 and shape_of(atom) == (shape[axis], shape[2]):
            return axis, formulas.PatternValue(atom, reader)
    return None


def _length(scope: Scope, difference: Op) -> list[Op]:
    """The ops that take the Euclidean length along the last axis, or its square, if nothing else is done."""
    op = scope.only_user(difference.outputs[0])
    if op is not None and op.name == "norm" and is_library_call(op):
        inner = op.operator.bodies[0].ops
        is_euclidean = [step.name for step in inner] == ["mul", "reduce_sum", "sqrt"]
        return [op] if is_euclidean and tuple(inner[1].call.params["axes"]) == (2,) else []
    if op is None or not _is_square(op):
        return []
    total = scope.only_user(op.outputs[0])
    return [op, total] if total and total.name == "reduce_sum" and tuple(total.call.params["axes"]) == (2,) else []


def _is_square(op: Op) -> bool:
    if op.name == "integer_pow":
        return op.call.params["y"] == 2
    return op.name == "square" or (op.name == "mul" and op.inputs[0] is op.inputs[1])
