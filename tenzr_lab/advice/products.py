"""Reading products of arrays in index notation, as `einsum` sees them.

A `Reader` follows an expression back through products, transpositions and broadcasts, and gives every axis a label.
What it finds no longer depends on whether the user wrote `@`, `dot`, `tensordot` or `einsum`.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp

from tenzr_lab.advice import syntax
from tenzr_lab.advice.formulas import PatternValue
from tenzr_lab.advice.scopes import Scope, is_library_call, size_of
from tenzr_lab.program.ir import Atom, Constant, Op, shape_of

Kind = Literal["product", "diagonal", "outer", "sum"]
"""The kinds of op that a reader may open. It always opens transpositions, broadcasts and scalings."""
Labels = tuple[int, ...]

_MAX_OPS = 40  # A reader starts at every product, so a long chain must not take quadratic time.
_MAX_TERMS = 4  # A longer sum is too long to read as advice.
UNIT = -1  # The label of an axis of length 1 that is broadcast.


class Factor(NamedTuple):
    operand: PatternValue
    labels: Labels


@dataclasses.dataclass(frozen=True)
class Term:
    """A product of factors, summed over every label that the result lacks."""

    factors: tuple[Factor, ...] = ()
    scalars: tuple[tuple[str, PatternValue], ...] = ()
    """The numbers that the term is multiplied or divided by, each after its operator."""
    equal: tuple[tuple[int, int], ...] = ()
    """Pairs of labels that a diagonal matrix ties together."""
    summed: Labels = ()
    is_negative: bool = False

    def times(self, other: "Term") -> "Term":
        return Term(
            self.factors + other.factors,
            self.scalars + other.scalars,
            self.equal + other.equal,
            self.summed + other.summed,
            self.is_negative != other.is_negative,
        )


class Reader:
    """Reads the result of one op as a sum of terms."""

    def __init__(self, scope: Scope, root: Op, kinds: Collection[Kind]) -> None:
        self.scope, self.root, self._kinds = scope, root, kinds
        self.sizes: list[int] = []
        """For each label, the length of its axis."""
        self.opened: list[Op] = []
        self.found: list[Kind] = []
        """The kinds of the `opened` ops, apart from those that are always opened."""
        self.labels = self.new_labels(root.shape or ())
        self.positions: dict[int, range | int] = {}
        """For labels of which only a part is wanted, that part."""
        self.index: Sequence[str] = ()
        """The index that the user wrote to take those parts, for each of the result's axes that their code sees."""

    def new_labels(self, shape: Sequence[int]) -> Labels:
        self.sizes += shape
        return tuple(range(len(self.sizes) - len(shape), len(self.sizes)))

    def read(self, op: Op) -> list[Term]:
        """The terms of an op's result, whose axes have the reader's `labels`. Empty if the op is not a product."""
        return self._open(op, self.labels, is_forced=True) or []

    def _terms(self, atom: Atom, labels: Labels, reader: Op, is_forced: bool = False) -> list[Term]:
        op = self.scope.producer.get(atom)
        if op is not None and shape_of(atom) and len(self.opened) < _MAX_OPS and op.dtype == self.root.dtype:
            opened, found = len(self.opened), len(self.found)
            terms = self._open(op, labels, is_forced)
            # A scaled array is simpler by its own name, unless there is a product behind it.
            is_idle = len(self.found) == found and op.name in ("mul", "div")
            if terms is not None and len(terms) <= _MAX_TERMS and not is_idle:
                return terms
            del self.opened[opened:], self.found[found:]
        if not shape_of(atom):
            return [Term(scalars=(("*", PatternValue(atom, reader)),))]
        return [Term((Factor(PatternValue(atom, reader), labels),))]

    def _open(self, op: Op, labels: Labels, is_forced: bool) -> list[Term] | None:
        """The terms of an op's result, or None if the op must stay whole.

        An op whose result is also needed elsewhere stays whole, unless it `is_forced` open as the one to replace.
        """
        self.opened.append(op)
        name, params = op.name, op.call.params
        if op.is_call and not is_library_call(op):
            return None
        is_private = is_forced or self.scope.only_user(op.outputs[0]) is not None
        if name == "transpose":
            order = list(params["permutation"])
            turned = tuple(labels[order.index(axis)] for axis in range(len(order)))
            return self._terms(op.inputs[0], turned, op, is_forced)
        if name == "broadcast_in_dim":
            inner = [labels[axis] for axis in params["broadcast_dimensions"]]
            if any(label not in (*inner, UNIT) and self.sizes[label] == 1 for label in labels):
                return None  # A column, such as `v[:, None]`, keeps its new axis in the result.
            return self._terms(op.inputs[0], self._broadcast(op.inputs[0], inner), op)
        if name == "dot_general" and is_private and "product" in self._kinds:
            return self._product(op, labels)
        if name in ("mul", "div"):
            return self._multiplication(op, labels, is_private)
        if name in ("add", "sub") and is_private and "sum" in self._kinds:
            return self._sum(op, labels)
        if name == "reduce_sum" and is_forced:
            shape, kept = shape_of(op.inputs[0]), iter(labels)
            summed = dict(zip(params["axes"], self.new_labels([shape[axis] for axis in params["axes"]]), strict=True))
            inner = [summed[axis] if axis in summed else next(kept) for axis in range(len(shape))]
            return _times([Term(summed=tuple(summed.values()))], self._terms(op.inputs[0], tuple(inner), op))
        return self._diagonal(op, labels, is_forced)

    def _broadcast(self, atom: Atom, labels: Sequence[int]) -> Labels:
        pairs = zip(shape_of(atom), labels, strict=False)
        return tuple(label if label != UNIT and size == self.sizes[label] else UNIT for size, label in pairs)

    def _product(self, op: Op, labels: Labels) -> list[Term] | None:
        if op.call.params["precision"] is not None or any(atom.aval.dtype != op.dtype for atom in op.inputs):
            return None
        self.found.append("product")
        contracted, batch = op.call.params["dimension_numbers"]
        summed = self.new_labels([shape_of(op.inputs[0])[axis] for axis in contracted[0]])
        free, sides = iter(labels[len(batch[0]) :]), []
        for side, atom in enumerate(op.inputs):
            known = {**dict(zip(batch[side], labels, strict=False)), **dict(zip(contracted[side], summed, strict=True))}
            sides.append(tuple(known[axis] if axis in known else next(free) for axis in range(len(shape_of(atom)))))
        operands = (self._terms(atom, side, op) for atom, side in zip(op.inputs, sides, strict=True))
        return _times([Term(summed=summed)], *operands)

    def _multiplication(self, op: Op, labels: Labels, is_private: bool) -> list[Term] | None:
        left, right = op.inputs
        if not shape_of(right) or (op.name == "mul" and not shape_of(left)):
            array, number = (left, right) if shape_of(left) else (right, left)
            if not is_private or (op.name == "div" and not jnp.issubdtype(op.dtype, jnp.inexact)):
                return None
            scaling = Term(scalars=(("*" if op.name == "mul" else "/", PatternValue(number, op)),))
            return _times(self._terms(array, labels, op), [scaling])
        if op.name == "div":
            return None
        if "outer" in self._kinds and size_of(op.outputs[0]) > max(size_of(left), size_of(right)):
            self.found.append("outer")
        elif "diagonal" not in self._kinds or not any(is_identity(self.scope, atom) for atom in op.inputs):
            return None
        return _times(*(self._terms(atom, self._broadcast(atom, labels), op) for atom in op.inputs))

    def _sum(self, op: Op, labels: Labels) -> list[Term] | None:
        if any(shape_of(atom) != op.shape for atom in op.inputs):
            return None
        before = len(self.found)
        left, right = (self._terms(atom, labels, op) for atom in op.inputs)
        if len(self.found) == before:
            return None
        self.found.append("sum")
        return left + _times(right, [Term(is_negative=op.name == "sub")])

    def _diagonal(self, op: Op, labels: Labels, is_forced: bool) -> list[Term] | None:
        if "diagonal" in self._kinds and len(labels) == 2 and UNIT not in labels:
            tie = [Term(equal=((labels[0], labels[1]),))]
            if is_identity(self.scope, op.outputs[0]):
                self.found.append("diagonal")
                return tie
            if op.is_call and op.name == "_diag" and shape_of(op.inputs[0]) == (op.outputs[0].shape[0],):
                self.found.append("diagonal")
                return _times(tie, self._terms(op.inputs[0], labels[:1], op))
        if is_forced and op.is_call and op.name in ("_diag", "diagonal", "trace") and _is_on_main_diagonal(op):
            size = shape_of(op.inputs[0])[-1]
            (label,) = labels[-1:] if op.name != "trace" else self.new_labels([size])
            batch = labels if op.name == "trace" else labels[:-1]
            return self._terms(op.inputs[0], (*batch, label, label), op)
        return None

    def length(self, label: int) -> int:
        """The length of a label's axis, or of the part of it that is wanted."""
        kept = self.positions.get(label, range(self.sizes[label]))
        return len(kept) if isinstance(kept, range) else 1


def _times(*sums: list[Term]) -> list[Term]:
    product = [Term()]
    for terms in sums:
        product = [left.times(right) for left in product for right in terms]
    return product


def is_identity(scope: Scope, atom: Atom) -> bool:
    """Whether a value is `jnp.eye(n)`: a comparison of the row's number with the column's, cast to numbers."""

    def axis_counted(index: Atom) -> int | None:
        if (op := scope.producer_of(index, "add")) and isinstance(offset := op.inputs[1], Constant):
            return None if shape_of(offset) or offset.data != 0 else axis_counted(op.inputs[0])
        return op.call.params["dimension"] if (op := scope.producer_of(index, "iota")) else None

    op, shape = scope.producer_of(atom, "convert_element_type"), shape_of(atom)
    if op is None or len(shape) != 2 or shape[0] != shape[1]:
        return False
    test = scope.producer_of(op.inputs[0], "eq")
    return test is not None and {*map(axis_counted, test.inputs)} == {0, 1}


def _is_on_main_diagonal(op: Op) -> bool:
    """Whether `diag`, `diagonal` or `trace` reads the main diagonal of square matrices in the last two axes."""
    shape, site = shape_of(op.inputs[0]), syntax.site_of(op)
    wanted = shape[:-2] if op.name == "trace" else shape[:-1]
    if len(shape) < 2 or shape[-1] != shape[-2] or op.shape != wanted or site is None:
        return False
    # An offset leaves no mark on a trace's shape.
    added = (atom for inner in op.operator.bodies[0].ops if inner.name == "add" for atom in inner.inputs)
    return op.name != "trace" or (len(op.inputs) == 1 and all(a.data == 0 for a in added if isinstance(a, Constant)))
