"""`jnp.sort(s)[-5:]` → `lax.top_k(s, 5)[0][::-1]`, and `jnp.argsort(s)[0]` → `jnp.argmin(s)`.

On jax 0.7 the rule can miss a single negative index, as in `[:, -1]`, inside a traced function.
"""

import ast
from collections.abc import Iterator

import jax.numpy as jnp

from tenzr_lab.advice import formulas, syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope, is_library_call
from tenzr_lab.advice.selections import Selection, selection_of, subscript
from tenzr_lab.program.ir import Op, shape_of

_LARGEST_SHARE = 0.25  # For a larger share of the array, `top_k` gains little over a sort.


@rule(
    "top-k",
    "Sorting puts every element in its place, though only a few at one end are used. "
    "Finding just those takes a single pass over the array.",
    cause="A whole array is sorted, and only a few elements at one end are used.",
)
def top_k(subject: SearchedProgram) -> Iterator[Proposal]:
    for scope, op in subject.written("sort", "argsort"):
        inner = op.operator.bodies[0].ops if is_library_call(op) else [op]
        sorts = [step for step in inner if step.call.primitive.name == "sort"]
        is_plain = len(op.inputs) == len(op.outputs) == len(sorts) == 1
        if is_plain and (selection := selection_of(scope, op.outputs[0])) is not None:
            is_descending = any(step.name == "rev" for step in inner)
            axis = sorts[0].call.params["dimension"]
            # Under `vmap`, the user's code does not see the leading axes.
            for hidden in range(min(scope.transforms(op).count("vmap"), axis), -1, -1):
                yield from _few(subject, scope, op, selection, axis, is_descending, hidden)


def _few(
    subject: SearchedProgram, scope: Scope, op: Op, selection: Selection, axis: int, is_descending: bool, hidden: int
) -> Iterator[Proposal]:
    array, reader, wants_indices = op.inputs[0], op, op.name == "argsort"
    dtype = array.aval.dtype
    if shape_of(array) != op.shape or not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer)):
        return
    if wants_indices and (negation := scope.producer_of(array, "neg")) and jnp.issubdtype(dtype, jnp.floating):
        array, reader, is_descending = negation.inputs[0], negation, not is_descending
    shape, indices, axis = list(shape_of(array)[hidden:]), list(selection.indices[hidden:]), axis - hidden
    kept, size = indices[axis], shape[axis]
    positions = kept if isinstance(kept, range) else range(kept, kept + 1)
    if not positions:
        return
    # Count from the nearer end of the sorted array.
    is_from_end = size - min(positions) < max(positions) + 1
    ranks = range(size - 1 - positions.start, size - 1 - positions.stop, -positions.step) if is_from_end else positions
    count, is_largest, holes = max(ranks) + 1, is_from_end != is_descending, formulas.Holes()
    others_are_whole = all(indices[at] == range(length) for at, length in enumerate(shape) if at != axis)
    if count > _LARGEST_SHARE * size or not others_are_whole or (how_many := _count(selection, count)) is None:
        return
    values = holes.of(array, reader)
    if how_many == "1" and isinstance(kept, int):
        over = "" if len(shape) == 1 else f", axis={axis}"
        formula = f"jnp.{'arg' if wants_indices else ''}{'max' if is_largest else 'min'}({values}{over})"
        del shape[axis], indices[axis]
    elif is_largest or not jnp.issubdtype(dtype, jnp.unsignedinteger):
        sign, turn = "" if is_largest else "-", ""
        if axis != len(shape) - 1:  # `top_k` works along the last axis.
            turn = ".T" if len(shape) == 2 else f".swapaxes({axis}, -1)"
        formula = f"lax.top_k({sign}{values}{turn}, {how_many})[{int(wants_indices)}]{turn}"
        formula = formula if wants_indices else sign + formula
        shape[axis], indices[axis] = count, ranks if isinstance(kept, range) else ranks[0]
    else:
        return
    index = subscript(indices, shape)
    formula = (formula if formula.startswith("-") else syntax.wrapped(formula)) + index
    if wants_indices and op.dtype != jnp.int32 and "top_k" in formula:
        formula += f".astype('{op.dtype}')"
    caveat = "Among equal values it may pick other indices." if wants_indices else "It may treat NaN differently."
    yield from formulas.propose(subject, scope, selection.ops[-1], formula, holes, guess_seconds([op]), caveat)


def _count(selection: Selection, count: int) -> str | None:
    """How many elements are needed, in the user's terms: their own number, or their bound in `[:k]` or `[-k:]`."""
    sites = filter(None, dict.fromkeys(map(syntax.site_of, selection.ops)))
    parts = [part.node for site in sites for part in syntax.index_parts(site)]
    match [part for part in parts if syntax.variables(part)]:
        case []:
            numbers = (node.value for part in parts for node in ast.walk(part) if isinstance(node, ast.Constant))
            return str(count) if all(not isinstance(number, int) or number <= count + 1 for number in numbers) else None
        case [ast.Slice(None | ast.Constant(), upper, None)] if upper and not isinstance(upper, ast.UnaryOp):
            return ast.unparse(upper) if _is_only_cut(selection) else None
        case [ast.Slice(ast.UnaryOp(ast.USub(), bound), None, None)]:
            return ast.unparse(bound) if _is_only_cut(selection) else None
    return None


def _is_only_cut(selection: Selection) -> bool:
    """Whether the array is sliced just once. A second slice would have to be written with this run's numbers."""
    return sum(op.name in ("slice", "dynamic_slice") for op in selection.ops) == 1
