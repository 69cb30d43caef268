"""`(V[i] * Q).sum(-1)` → `(V @ Q.T)[i, jnp.arange(len(Q))]`: summing before the rows are gathered."""

import ast
from collections.abc import Iterator

from tenzr_lab.advice import formulas, syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope, size_of
from tenzr_lab.advice.syntax import Site
from tenzr_lab.program.ir import Atom, Op, all_ops, shape_of

_LEAST_RATIO = 2  # The gathered rows must be this many times the table, or summing it first saves nothing.
_CAVEAT = "It means the same only while the row that is picked does not depend on the axis that is summed."


@rule(
    "sum-after-gather",
    "Indexing copies a whole row for each index, and the same rows are then multiplied and summed many times over. "
    "Summing the table first leaves one number to pick for each index.",
    cause="The same rows of a table are copied and summed again for each index.",
)
def sum_after_gather(subject: SearchedProgram) -> Iterator[Proposal]:
    for scope, root in subject.written("reduce_sum", "dot_general"):
        product = scope.producer_of(root.inputs[0], "mul") if root.name == "reduce_sum" else None
        for atom in product.inputs if product else root.inputs[:1]:
            made = _made_by(scope, atom)
            gather = made and next((op for op in all_ops([made]) if op.name == "gather"), None)
            if not made or not gather or len(shape_of(table := gather.inputs[0])) != 2:
                continue
            if size_of(atom) >= _LEAST_RATIO * size_of(table) and scope.only_user(atom) is not None:
                yield from _summed_first(subject, scope, root, product, made)


def _made_by(scope: Scope, atom: Atom) -> Op | None:
    """The op that makes a value. Eager indexing ends with a broadcast that changes nothing, which is skipped."""
    broadcast = scope.producer_of(atom, "broadcast_in_dim")
    if broadcast and shape_of(broadcast.inputs[0]) == broadcast.shape:
        atom = broadcast.inputs[0]
    return scope.producer.get(atom)


def _summed_first(
    subject: SearchedProgram, scope: Scope, root: Op, product: Op | None, gather: Op
) -> Iterator[Proposal]:
    site, picked = formulas.expression_site(scope, root), syntax.site_of(gather)
    if site is None or picked is None or picked.function is not site.function:
        return
    if not isinstance(picked.node, ast.Subscript):
        return
    if not formulas.is_unchanged(picked.node, picked.statement.line, site):
        return
    first, *others = syntax.index_parts(picked)
    is_whole_row = all(other.text == ":" for other in others)
    operands = [picked.at(picked.node.value).text, first.text if is_whole_row else _without_last_axis(first)]
    last = len(shape_of(root.inputs[0])) - 1
    weights, formula = None, None
    if root.name == "dot_general":
        if isinstance(site.node, ast.BinOp):
            weights, formula = site.at(site.node.right), "(_0 @ _2)[_1]"
    elif product is None:
        by_axes = {(0,): "jnp.bincount(_1, length=len(_0)).astype(_0.dtype) @ _0", (last,): "_0.sum(-1)[_1]"}
        formula = by_axes.get(tuple(root.call.params["axes"]))
    elif tuple(root.call.params["axes"]) == (last,):
        weights, formula = _weighted(scope, product, gather)
    if formula is not None:
        text = subject.fill(site, formula, [*operands, *([weights.text] if weights else [])])
        saving = 0.8 * scope.runs * guess_seconds([gather, root, *filter(None, [product])])
        caveat, line = "" if is_whole_row else _CAVEAT, subject.line_of(scope, root)
        yield Proposal(site, (syntax.replacing(site, text),), saving=saving, caveat=caveat, line=line)


def _weighted(scope: Scope, product: Op, gather: Op) -> tuple[Site | None, str | None]:
    """For gathered rows that are multiplied and then summed, the other factor and the formula, in which it is `_2`."""
    site = syntax.site_of(product)
    if site is None or not isinstance(site.node, ast.BinOp):
        return None, None
    side = int(_made_by(scope, product.inputs[0]) is gather)
    weights = site.at((site.node.left, site.node.right)[side])
    shape, rank = shape_of(product.inputs[side]), len(product.shape or ())
    axes = [rank - len(shape) + axis for axis, size in enumerate(shape[:-1]) if size > 1]
    if isinstance(weights.node, ast.Subscript) and {*_index_texts(weights)} <= {"None", ":", "..."}:
        weights, matrix = weights.at(weights.node.value), "_2"
    else:
        matrix = "_2.reshape(-1, _0.shape[1])" if axes else "_2.reshape(-1)"
    if not axes:
        return weights, f"(_0 @ {matrix})[_1]"
    count = "len(_2)" if matrix == "_2" else f"_2.shape[{axes[0] - rank}]"
    column = f"jnp.arange({count})" + (f"[:{', None' * (rank - 2 - axes[0])}]" if axes[0] < rank - 2 else "")
    return weights, f"(_0 @ {matrix}.T)[_1, {column}]" if len(axes) == 1 else None


def _index_texts(subscript: Site) -> list[str]:
    return [ast.unparse(part.node) for part in syntax.index_parts(subscript)]


def _without_last_axis(index: Site) -> str:
    if isinstance(index.node, ast.Subscript):
        *before, last = _index_texts(index)
        if last == "None" and {*before} <= {":", "..."}:
            return index.at(index.node.value).text
    return f"{syntax.wrapped(index.text)}[..., 0]"
