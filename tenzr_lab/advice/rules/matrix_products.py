"""Rules that regroup products of matrices, so that no large intermediate matrix is built."""

from collections.abc import Iterator, Sequence

from tenzr_lab.advice import formulas, products, regrouping, syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.products import Factor, Reader, Term
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.regrouping import Expression
from tenzr_lab.advice.scopes import Scope, is_library_call
from tenzr_lab.advice.selections import Selection, selection_of
from tenzr_lab.program.ir import Op, shape_of


@rule(
    "product-order",
    "Python multiplies from left to right, and XLA keeps that order, since another one rounds differently. "
    "Starting with the pair that has the smallest result avoids building a large matrix only to shrink it again.",
    cause="A whole product of two matrices is computed, only to be multiplied by something much thinner.",
)
def product_order(subject: SearchedProgram) -> Iterator[Proposal]:
    """`A @ B @ v` → `A @ (B @ v)`."""
    for scope, root in regrouping.product_roots(subject):
        yield from regrouping.regrouped(subject, scope, root, {"product"}, "product", least=2)


@rule(
    "diagonal-factor",
    "A diagonal matrix is stored and multiplied in full, with all its zeros. "
    "The product only scales rows or columns, which broadcasting does with one multiplication per entry.",
    cause="A diagonal matrix is multiplied in full, with all its zeros.",
)
def diagonal_factor(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jnp.diag(v) @ B` → `v[:, None] * B`."""
    for scope, root in regrouping.product_roots(subject, beside=["_diag", "iota"]):
        yield from regrouping.regrouped(subject, scope, root, {"product", "diagonal"}, "diagonal")


@rule(
    "outer-factor",
    "An outer product is a whole matrix that holds no more than its two vectors. "
    "Multiplying by one vector and then by the other gives the same result without that matrix.",
    cause="An outer product is built as a whole matrix, only to be multiplied.",
)
def outer_factor(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jnp.outer(u, v) @ B` → `u[:, None] * (v @ B)`."""
    for scope, root in regrouping.product_roots(subject, beside=["broadcast_in_dim"]):
        yield from regrouping.regrouped(subject, scope, root, {"product", "outer"}, "outer")


@rule(
    "distribute",
    "The sum is built as a whole matrix, with a costly product in it, and then only applied to something thin. "
    "Applying each of its terms separately keeps every step thin.",
    cause="A large matrix is built from a sum with a product in it, only to be multiplied by something thin.",
)
def distribute(subject: SearchedProgram) -> Iterator[Proposal]:
    """`(A - H.T @ H) @ v` → `A @ v - H.T @ (H @ v)`."""
    for scope, root in regrouping.product_roots(subject, beside=["add", "sub"]):
        yield from regrouping.regrouped(subject, scope, root, {"product", "sum", "diagonal", "outer"}, "sum")


@rule(
    "broadcast-sum",
    "Multiplying with broadcasting and then summing over an axis is a matrix product, but XLA does not see that. "
    "Written as one, it runs in a library routine that makes far better use of the caches and vector units.",
)
def broadcast_sum(subject: SearchedProgram) -> Iterator[Proposal]:
    """`(A[:, :, None] * B[None]).sum(1)` → `A @ B`."""
    for scope, root in subject.written("reduce_sum"):
        if scope.producer_of(root.inputs[0], "mul"):
            yield from regrouping.regrouped(subject, scope, root, {"outer"}, "outer")


@rule(
    "common-factor",
    "A product of matrices costs far more than a sum of them, and XLA does not take out a shared factor. "
    "Adding first leaves one product in place of several.",
)
def common_factor(subject: SearchedProgram) -> Iterator[Proposal]:
    """`A @ B + A @ C` → `A @ (B + C)`."""
    for scope, root in subject.written("add", "sub", beside=["dot_general"]):
        if any(scope.producer_of(atom, "dot_general") for atom in root.inputs):
            reader = Reader(scope, root, {"product", "sum"})
            terms = reader.read(root)
            if len(terms) > 1 and all(len(term.factors) == 2 and not term.scalars for term in terms):
                yield from _factored(subject, reader, terms)


def _factored(subject: SearchedProgram, reader: Reader, terms: Sequence[Term]) -> Iterator[Proposal]:
    def form(factor: Factor, term: Term) -> tuple[int, ...]:
        """The factor's labels, with those that are summed over as in the first term."""
        first = dict(zip(term.summed, terms[0].summed, strict=False))
        return tuple(first.get(label, label) for label in factor.labels)

    for side in (0, 1):
        shared = {(term.factors[side].operand.atom, form(term.factors[side], term)) for term in terms}
        others = {form(term.factors[1 - side], term) for term in terms}
        if len(shared) > 1 or len(others) > 1 or min(min(factor.labels) for factor in terms[0].factors) < 0:
            continue
        for batch in regrouping.batch_guesses(reader):
            holes = formulas.Holes()
            summed = regrouping.signed_sum(terms, [holes.of(*term.factors[1 - side].operand) for term in terms])
            texts = {1 - side: summed, side: holes.of(*terms[0].factors[side].operand)}
            factors = [
                Expression(texts[index], tuple(label for label in factor.labels if label not in batch))
                for index, factor in enumerate(terms[0].factors)
            ]
            formula, _ = regrouping.contract(reader, factors, tuple(a for a in reader.labels if a not in batch))
            saving = guess_seconds(reader.opened) * (1 - 1 / len(terms))
            yield from formulas.propose(subject, reader.scope, reader.root, formula, holes, saving)


@rule(
    "part-of-product",
    "XLA computes the whole product, and only then takes the part that is used. "
    "Each entry needs just one row and one column, so the rest need not be computed at all.",
    cause="A whole product is computed, and only a small part of it is used.",
)
def part_of_product(subject: SearchedProgram) -> Iterator[Proposal]:
    """`(A @ B)[3]` → `A[3] @ B`, and `jnp.trace(A @ B)` → `(A * B.T).sum()`."""
    for scope, root in subject.written("_diag", "diagonal", "trace", beside=["dot_general"]):
        yield from regrouping.regrouped(subject, scope, root, {"product", "sum"}, "product")
    for scope, op in subject.written("dot_general", beside=["slice", "dynamic_slice"]):
        product = formulas.last_of_expression(scope, op)
        if (selection := selection_of(scope, product.outputs[0])) is not None:
            yield from _selected(subject, scope, product, selection)


def _selected(subject: SearchedProgram, scope: Scope, product: Op, selection: Selection) -> Iterator[Proposal]:
    site, *others = dict.fromkeys(map(syntax.site_of, selection.ops))
    written = [] if others or site is None else [part.text for part in syntax.index_parts(site)]
    if not written or "None" in written:
        return
    shape, at = product.shape or (), written.index("...") if "..." in written else len(written)
    explicit = [text for text in written if text != "..."]
    # Under `vmap`, the user's code does not see all the axes.
    for hidden in range(scope.transforms(product).count("vmap") + 1):
        reader = products.Reader(scope, selection.ops[-1], {"product"})
        reader.index = [*explicit[:at], *[":"] * (len(shape) - hidden - len(explicit)), *explicit[at:]]
        reader.labels = reader.new_labels(shape)
        reader.positions = dict(zip(reader.labels, selection.indices, strict=True))
        reader.opened += selection.ops
        yield from regrouping.proposals(subject, reader, reader.read(product))


@rule(
    "kronecker-factor",
    "A Kronecker product has an entry for every pair of entries of its two factors. "
    "Reshaping the other operand lets each small factor act on one axis of it, so the large matrix is never built.",
    cause="A Kronecker product is built as a whole matrix, only to be multiplied.",
)
def kronecker_factor(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jnp.kron(A, B) @ v` → `(A @ v.reshape(n, m) @ B.T).reshape(-1)`."""
    for scope, kron in subject.written("kron"):
        if not is_library_call(kron) or [len(shape_of(atom)) for atom in kron.inputs] != [2, 2]:
            continue
        for root in scope.users(kron.outputs[0]):
            if root.name != "dot_general" or root.inputs[0] is root.inputs[1]:
                continue
            side = root.inputs.index(kron.outputs[0])
            other, holes = root.inputs[1 - side], formulas.Holes()
            a, b, x = holes.of(kron.inputs[0], kron), holes.of(kron.inputs[1], kron), holes.of(other, root)
            axes = f"{a}.shape[{1 - side}], {b}.shape[{1 - side}]"
            # By the side that the Kronecker product is on, the other operand's rank, and the axes that are summed.
            by_form: dict[object, str] = {
                (0, 1, (1,), (0,)): f"({a} @ {x}.reshape({axes}) @ {b}.T).reshape(-1)",
                (1, 1, (0,), (0,)): f"({a}.T @ {x}.reshape({axes}) @ {b}).reshape(-1)",
                (0, 2, (1,), (0,)): f"({a} @ {x}.T.reshape(-1, {axes}) @ {b}.T).reshape({x}.shape[1], -1).T",
                (1, 2, (1,), (0,)): f"({a}.T @ {x}.reshape(-1, {axes}) @ {b}).reshape(len({x}), -1)",
            }
            contracted = map(tuple, root.call.params["dimension_numbers"][0])
            if formula := by_form.get((side, len(shape_of(other)), *contracted)):
                saving = 0.9 * guess_seconds(scope.freed(root, [kron]))
                yield from formulas.propose(subject, scope, root, formula, holes, saving)
