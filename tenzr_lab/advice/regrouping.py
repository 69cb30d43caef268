"""Writing a product that `products.Reader` has read as a formula, with its factors in the cheapest order."""

import itertools
import math
import string
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import opt_einsum

from tenzr_lab.advice import formulas
from tenzr_lab.advice.formulas import Holes
from tenzr_lab.advice.guesses import guess_product, guess_seconds
from tenzr_lab.advice.products import UNIT, Kind, Labels, Reader, Term
from tenzr_lab.advice.proposal import Proposal, SearchedProgram
from tenzr_lab.advice.scopes import Scope
from tenzr_lab.advice.syntax import wrapped
from tenzr_lab.program.ir import Op

_MAX_FACTORS = 8  # The search for the cheapest order grows quickly with their number.
_LEAST_SECONDS = 2e-6  # A quicker product is not worth that search.
_MOST_SHARE_LEFT = 0.8  # A formula that keeps a larger share of the time cannot gain enough.


class Expression(NamedTuple):
    """Part of a formula, with the labels of its value's axes."""

    text: str
    labels: Labels


def product_roots(subject: SearchedProgram, beside: Sequence[str] = ()) -> Iterator[tuple[Scope, Op]]:
    """The last op of each product that has an operand which the program computes."""
    for scope, op in subject.written("dot_general", beside=beside):
        if any(atom in scope.producer for atom in op.inputs):
            yield scope, formulas.last_of_expression(scope, op)


def regrouped(
    subject: SearchedProgram, scope: Scope, root: Op, kinds: Collection[Kind], wanted: Kind, least: int = 1
) -> Iterator[Proposal]:
    """Read an op through ops of these kinds, and propose a cheaper formula if `least` of them are the wanted kind."""
    reader = Reader(scope, root, kinds)
    terms = reader.read(root)
    if reader.found.count(wanted) >= least:
        yield from proposals(subject, reader, terms)


def proposals(subject: SearchedProgram, reader: Reader, terms: Sequence[Term]) -> Iterator[Proposal]:
    """The proposals to compute the root's result from these terms, if that is cheaper."""
    before = guess_seconds(reader.scope.freed(reader.root, reader.opened))
    if not terms or before <= _LEAST_SECONDS:
        return
    found = []
    for batch in batch_guesses(reader):
        holes = Holes()
        written = [part for term in terms if (part := _write(reader, term, holes, batch))]
        after = sum(seconds for _, seconds in written)
        if len(written) == len(terms) and after < _MOST_SHARE_LEFT * before:
            found.append((signed_sum(terms, [text for text, _ in written]), holes, before - after))
    # A wrong guess at the batch's axis can work too, with needless transpositions. So the shortest formula goes first.
    saving = max((saving for _, _, saving in found), default=0.0)
    for formula, holes, _ in sorted(found, key=lambda each: len(each[0])):
        yield from formulas.propose(subject, reader.scope, reader.root, formula, holes, saving)


def signed_sum(terms: Sequence[Term], texts: Sequence[str]) -> str:
    """One text for each term, added or subtracted as that term is."""
    signed = (f"{'-' if term.is_negative else '+'} {text}" for term, text in zip(terms, texts, strict=True))
    return " ".join(signed).removeprefix("+ ")


def batch_guesses(reader: Reader) -> list[Labels]:
    """Each set of labels that may be those which `vmap` has added, and which the user's code does not see."""
    depth = reader.scope.transforms(reader.root).count("vmap")
    return [chosen for count in range(depth, -1, -1) for chosen in itertools.combinations(reader.labels, count)]


def _write(reader: Reader, term: Term, holes: Holes, batch: Labels) -> tuple[str, float] | None:
    """A term as a formula in the cheapest order, and a guess at its seconds. None if it is not a plain product."""
    same = {label: label for label in range(len(reader.sizes))}
    for pair in term.equal:
        old, new = (same[label] for label in pair)
        same = {label: new if value == old else value for label, value in same.items()}
    dropped = {*batch, *(label for label, kept in reader.positions.items() if isinstance(kept, int))}
    output = tuple(same[label] for label in reader.labels if label not in dropped)
    factors, visible = [], [label for label in reader.labels if label not in batch]
    if reader.positions and len(visible) != len(reader.index):
        return None
    written = dict(zip(visible, reader.index, strict=False))
    for (atom, op), labels in term.factors:
        seen = [label for label in labels if label not in batch]
        parts = ["0" if label == UNIT else written.get(label, ":") for label in seen]
        while parts and parts[-1] == ":":
            parts.pop()
        index = f"[{', '.join(parts)}]" if parts else ""
        kept = tuple(same[label] for label in seen if label != UNIT and label not in dropped)
        is_diagonal = len(kept) == 2 and kept[0] == kept[1]
        text = holes.of(atom, op) + index
        factors.append(Expression(f"jnp.diagonal({text})", kept[:1]) if is_diagonal else Expression(text, kept))
    present = {label for factor in factors for label in factor.labels}
    needed = {*output, *(same[label] for label in term.summed)}
    if not 0 < len(factors) <= _MAX_FACTORS or len(set(output)) < len(output) or not needed <= present:
        return None
    text, seconds = contract(reader, factors, output)
    for operator, (atom, op) in term.scalars:
        text = f"{wrapped(text)} {operator} {holes.of(atom, op)}"
    return text, seconds * math.prod(reader.sizes[label] for label in batch)


def contract(reader: Reader, factors: Sequence[Expression], output: Labels) -> tuple[str, float]:
    """A formula for the product of some factors, with `einsum` if operators cannot say it, and its guessed time."""
    letters = dict(zip(dict.fromkeys(a for f in factors for a in f.labels), string.ascii_letters[8:], strict=False))
    spelled = ["".join(map(letters.__getitem__, labels)) for labels in (*(f.labels for f in factors), output)]
    equation = f"{','.join(spelled[:-1])}->{spelled[-1]}"
    shapes = [tuple(map(reader.length, factor.labels)) for factor in factors]
    path = [(0, 1)] * (len(factors) - 1)
    if len(factors) > 2:
        path = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="auto")[0]

    def size(labels: Collection[int]) -> int:
        return math.prod(map(reader.length, set(labels)))

    pending, seconds, is_plain = list(enumerate(factors)), 0.0, True
    for step in path:
        (place, left), *others = sorted(pending[index] for index in step)
        pending = [item for index, item in enumerate(pending) if index not in step]
        for number, (_, right) in enumerate(others):
            kept = {*output, *(label for _, f in (*pending, *others[number + 1 :]) for label in f.labels)}
            both = tuple(dict.fromkeys(left.labels + right.labels))
            labels = tuple(label for label in both if label in kept) if pending else output
            seconds += guess_product(2 * size(both), size(left.labels) + size(right.labels) + size(labels))
            pair = _pair(left, right, labels)
            left, is_plain = pair or Expression("_", labels), is_plain and pair is not None
        pending.append((place, left))
    result = _arranged(pending[0][1], output) if is_plain else None
    return result or f"jnp.einsum({equation!r}, {', '.join(factor.text for factor in factors)})", seconds


def _arranged(expression: Expression, labels: Labels) -> str | None:
    """An expression with its axes in this order, if at most its last two have to be swapped."""
    if len(expression.labels) == 1 and not labels:
        return f"{wrapped(expression.text)}.sum()"
    return next((form.text for form in _forms(expression) if form.labels == labels), None)


def _forms(expression: Expression) -> Iterator[Expression]:
    """An expression as it is, and with its last two axes swapped."""
    text, labels = expression
    yield expression
    if len(labels) >= 2:
        yield Expression(wrapped(text) + (".T" if len(labels) == 2 else ".mT"), (*labels[:-2], labels[-1], labels[-2]))


def _pair(left: Expression, right: Expression, wanted: Labels) -> Expression | None:
    """The product of two factors with `*` or `@`. It has the wanted axes, in the wanted order if that is possible."""
    if any(len(set(side.labels)) < len(side.labels) for side in (left, right)):
        return None
    summed = {*left.labels, *right.labels} - set(wanted)
    if not summed <= set(left.labels) & set(right.labels):
        return None
    if not summed:
        orders = (wanted, *(side.labels for side in (left, right) if set(side.labels) == set(wanted)))
        spread = ((order, _spread(left, order), _spread(right, order)) for order in orders)
        return next((Expression(f"{a} * {b}", order) for order, a, b in spread if a and b), None)
    if len(left.labels) > 1 and (aligned := _arranged(right, left.labels)) is not None:
        axes = tuple(axis for axis, label in enumerate(left.labels) if label in summed)
        over = "" if len(axes) == len(left.labels) else f"axis={axes[0] if len(axes) == 1 else axes}"
        kept = tuple(label for label in left.labels if label not in summed)
        return Expression(f"({wrapped(left.text)} * {wrapped(aligned)}).sum({over})", kept)
    # The fewer transpositions the better, and the user's order of the factors is worth one.
    found = []
    for is_swapped, (first, second) in enumerate(((left, right), (right, left))):
        for a, b in itertools.product(_forms(first), _forms(second)):
            labels = _matmul_labels(a.labels, b.labels)
            if labels is not None and sorted(labels) == sorted(wanted):
                penalty = 1.1 * is_swapped + (a != first) + (b != second) + (labels != wanted)
                found.append((penalty, f"{wrapped(a.text)} @ {wrapped(b.text)}", labels))
    return Expression(*min(found)[1:]) if found else None


def _spread(expression: Expression, labels: Labels) -> str | None:
    """An expression with new axes, so that it broadcasts against one with these labels."""
    text = _arranged(expression, tuple(label for label in labels if label in expression.labels))
    if text is None:
        return None
    index = [":" if label in expression.labels else "None" for label in labels]
    index = list(itertools.dropwhile(lambda part: part == "None", index))  # Broadcasting adds leading axes itself.
    return f"{wrapped(text)}[{', '.join(index)}]" if "None" in index else wrapped(text)


def _matmul_labels(left: Labels, right: Labels) -> Labels | None:
    """The labels of `left @ right`, or None if `@` would pair the wrong axes."""
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else -1]:
        return None
    shorter, longer = sorted((left[:-2], right[:-2]), key=len)
    if shorter != longer[len(longer) - len(shorter) :]:
        return None
    return (*longer, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))
