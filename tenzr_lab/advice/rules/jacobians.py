"""Rules that compute a Jacobian, or its product with a vector, in fewer passes."""

import ast
from collections.abc import Iterator

from tenzr_lab.advice import formulas, syntax
from tenzr_lab.advice.formulas import PatternValue
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope, size_of
from tenzr_lab.advice.syntax import Edit, Site, Transformation
from tenzr_lab.program.ir import Atom, Op, shape_of

_OTHER = {"jacfwd": "jacrev", "jacrev": "jacfwd", "jacobian": "jacfwd"}
_LEAST_RATIO = 3  # A pass does not cost the same in both modes, so the other must need this many times fewer.
_JACOBIANS = ("hessian", "jacfwd", "jacrev", "jacobian")


@rule(
    "jacobian-mode",
    "jacfwd makes one pass through the function for each input, and jacrev one for each output. "
    "The mode that goes with the smaller of the two numbers does less work.",
    may_need_jit=True,
)
def jacobian_mode(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jax.jacfwd` ↔ `jax.jacrev`, whichever needs fewer passes."""
    # Both modes push an identity matrix through the function: a pass for each of its rows.
    for scope, basis in subject.written("iota"):
        shape = basis.shape or ()
        if len(shape) == 2 and shape[0] == shape[1] >= _LEAST_RATIO and basis.call.params["dimension"] == 0:
            use = next(syntax.transformations(scope, basis, _OTHER), None)
            if use is not None and syntax.site_of(basis) in (use.applied, None):
                yield from _switched(subject, scope, basis, use)


def _switched(subject: SearchedProgram, scope: Scope, basis: Op, use: Transformation) -> Iterator[Proposal]:
    reached: set[Atom] = set(basis.outputs)
    passes: list[Op] = []
    jacobian = {*scope.function.results}
    for op in scope.ops[scope.position[basis] :]:
        if not reached.isdisjoint(op.inputs):
            if op.name_stack.transforms != basis.name_stack.transforms or use.applied in syntax.all_sites(scope, op):
                passes.append(op)
                reached.update(op.outputs)
            else:
                jacobian.update(op.inputs)
    now = basis.outputs[0].shape[0]
    then = sum(map(size_of, jacobian & reached)) / now
    if then * _LEAST_RATIO > now and "vmap" not in scope.transforms(basis):
        return
    called, other = syntax.called(use.made), _OTHER[use.made.callee]
    is_qualified = isinstance(called.node, ast.Attribute)
    module = called.text.rpartition(".")[0] if is_qualified else subject.module("jax", called)
    saving, line, cause = 0.8 * scope.runs * guess_seconds(passes), subject.line_of(scope, basis), ""
    if 0 < then * _LEAST_RATIO <= now:
        cause = f"{use.made.callee} makes {now:,} passes through the function, where {other} would make {then:,.0f}."
    yield Proposal(use.made, (Edit(called, f"{module}.{other}"),), ("time", "memory"), saving, line=line, cause=cause)


@rule(
    "jacobian-product",
    "Building a Jacobian or a Hessian takes one pass through the function for each of its rows or columns. "
    "Its product with one vector is what jvp and vjp compute, in a single pass.",
    cause="A whole Jacobian or Hessian is built, only to be multiplied by one vector.",
    may_need_jit=True,
)
def jacobian_product(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jax.hessian(f)(x) @ v` → `jax.jvp(jax.grad(f), (x,), (v,))[1]`, and likewise for a Jacobian."""
    if not any(subject.having("iota")):  # A Jacobian starts from an identity matrix.
        return
    for scope, root in subject.written("dot_general"):
        ranks = [len(shape_of(atom)) for atom in root.inputs]
        if sorted(ranks) == [1, 2] and not scope.transforms(root):
            yield from _without_matrix(subject, scope, root, ranks.index(2))


def _without_matrix(subject: SearchedProgram, scope: Scope, root: Op, side: int) -> Iterator[Proposal]:
    matrix, axis = root.inputs[side], tuple(root.call.params["dimension_numbers"][0][side])
    site = formulas.expression_site(scope, root)
    while site is not None and (op := scope.producer.get(matrix)) is not None and scope.only_user(matrix) is not None:
        uses = [use for use in syntax.transformations(scope, op, _JACOBIANS) if use.applied.function is site.function]
        vector = formulas.spell(scope, PatternValue(root.inputs[1 - side], root), root) if uses and axis else None
        if vector is not None:
            if (formula := _product_formula(subject, site, uses[-1], vector, is_forward=axis == (1,))) is not None:
                edits = (syntax.replacing(site, formula),)
                line = subject.line_of(scope, root)
                yield Proposal(site, edits, ("time", "memory"), subject.seconds / 2, line=line)
            return
        if op.name != "transpose":
            return
        matrix, axis = op.inputs[0], tuple(1 - number for number in axis)


def _product_formula(
    subject: SearchedProgram, site: Site, use: Transformation, vector: str, *, is_forward: bool
) -> str | None:
    functions, arguments = syntax.positional(use.made), syntax.positional(use.applied)
    if len(functions) != 1 or syntax.keywords(use.made) or not arguments or functions[0].startswith("*"):
        return None
    function, (point, *others) = functions[0], (*arguments, *syntax.keywords(use.applied))
    if others:
        name = syntax.unused_name(site, "p", "point")
        function = f"lambda {name}: {syntax.wrapped(function)}({', '.join([name, *others])})"
    if use.made.callee == "hessian":
        formula = "jax.jvp(jax.grad(_0), (_1,), (_2,))[1]"
    else:
        formula = "jax.jvp(_0, (_1,), (_2,))[1]" if is_forward else "jax.vjp(_0, _1)[1](_2)[0]"
    return subject.fill(site, formula, [function, point, vector])
