"""`one_hot(ids, n) @ table` → `table[ids]`."""

from collections.abc import Iterator

import jax.numpy as jnp

from tenzr_lab.advice import formulas, products, regrouping, syntax
from tenzr_lab.advice.formulas import PatternValue
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope, is_library_call
from tenzr_lab.program.ir import Atom, Op, shape_of

_CAVEAT = "An index that is negative or out of range gave zeros, and would no longer."


@rule(
    "one-hot-factor",
    "A product with a one-hot matrix multiplies every row of the other factor, nearly always by zero. "
    "Indexing touches only the rows that are wanted.",
    cause="A product with a one-hot matrix multiplies a whole table to pick a few rows.",
)
def one_hot_factor(subject: SearchedProgram) -> Iterator[Proposal]:
    for scope, root in regrouping.product_roots(subject, beside=["_one_hot", "iota"]):
        if root.name == "dot_general":
            for side in (0, 1):
                yield from _lookup(subject, scope, root, side)


def _lookup(subject: SearchedProgram, scope: Scope, root: Op, side: int) -> Iterator[Proposal]:
    contracted, batch = root.call.params["dimension_numbers"]
    hot, table = root.inputs[side], root.inputs[1 - side]
    if batch[0] or len(contracted[0]) != 1:
        return
    (axis,), (table_axis,) = contracted[side], contracted[1 - side]
    if (turned := scope.producer_of(hot, "transpose")) and len(shape_of(hot)) == 2:
        hot, axis = turned.inputs[0], 1 - axis
    if (ids := _indices(scope, hot)) is None or not jnp.issubdtype(ids.atom.aval.dtype, jnp.integer):
        return
    holes, rank = formulas.Holes(), len(shape_of(table))
    index, rows = holes.of(*ids), holes.of(table, root)
    classes = _classes(ids, root)
    if axis == len(shape_of(hot)) - 1 and (side, table_axis) in ((0, 0), (1, rank - 1)):
        formula = f"{rows}[{index}]" if table_axis == 0 else f"{rows}[{':' if rank == 2 else '...'}, {index}]"
    elif axis == len(shape_of(hot)) - 1 and (side, table_axis, rank) == (0, 1, 2):
        formula = f"{rows}.T[{index}]"
    elif (side, axis, table_axis, len(shape_of(hot))) == (0, 0, 0, 2) and classes:
        formula = f"jax.ops.segment_sum({rows}, {index}, {classes})"
    else:
        return
    saving = 0.9 * guess_seconds([root])
    yield from formulas.propose(subject, scope, root, formula, holes, saving, _CAVEAT if axis > 0 else "")


def _classes(ids: PatternValue, root: Op) -> str:
    """The user's expression for the number of classes, if it still holds at the product; otherwise empty."""
    made, used = syntax.site_of(ids.reader), syntax.site_of(root)
    if made is None or used is None or made.callee != "one_hot" or made.function is not used.function:
        return ""
    count = made.argument(1, "num_classes")
    return made.file.text_of(count) if count and formulas.is_unchanged(count, made.statement.line, used) else ""


def _indices(scope: Scope, hot: Atom) -> PatternValue | None:
    """The indices that a value is the one-hot encoding of, along its last axis."""
    if (op := scope.producer.get(hot)) is None:
        return None
    if op.name in ("convert_element_type", "broadcast_in_dim") and shape_of(op.inputs[0]) == op.shape:
        return _indices(scope, op.inputs[0])
    if op.name == "_one_hot" and is_library_call(op):
        return PatternValue(op.inputs[0], op) if shape_of(op.inputs[0]) == shape_of(hot)[:-1] else None
    if op.name == "eq":  # ids[:, None] == jnp.arange(n)
        sides = [_unbroadcast(scope, PatternValue(atom, op)) for atom in op.inputs]
        for ids, classes in (sides, sides[::-1]):
            shape = (*shape_of(ids.atom), *shape_of(classes.atom))
            if scope.producer_of(classes.atom, "iota") and shape == shape_of(hot):
                return ids
    if op.name == "gather" and products.is_identity(scope, op.inputs[0]):  # jnp.eye(n)[ids]
        ids = _unbroadcast(scope, PatternValue(op.inputs[1], op))
        if wrapping := scope.producer_of(ids.atom, "select_n"):  # It wraps negative indices around.
            ids = PatternValue(wrapping.inputs[1], op)
        site = syntax.site_of(op)
        is_plain = site is not None and len(syntax.index_parts(site)) == 1
        return ids if is_plain and shape_of(ids.atom) == shape_of(hot)[:-1] else None
    return None


def _unbroadcast(scope: Scope, operand: PatternValue) -> PatternValue:
    while op := scope.producer_of(operand.atom, "broadcast_in_dim", "reshape"):
        operand = PatternValue(op.inputs[0], op)
    return operand
