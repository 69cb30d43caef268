"""Structural digests, in which names, line numbers and input values play no part."""

import hashlib
from collections.abc import Sequence

from tenzr_lab.compat.describe import describe, describe_type
from tenzr_lab.program.ir import Atom, Constant, Op, Value


def digest(*parts: str) -> str:
    """One hex digest of several texts."""
    return hashlib.sha256("".join(f"{len(part)}:{part}" for part in parts).encode()).hexdigest()


def structure(inputs: Sequence[Value], ops: Sequence[Op], results: Sequence[Atom]) -> str:
    """A digest of what the ops compute from inputs of these types."""
    numbers: dict[Value, str] = {}

    def define(value: Value) -> str:
        numbers[value] = str(len(numbers))
        return describe_type(value.aval)

    def use(atom: Atom) -> str:
        return atom.digest if isinstance(atom, Constant) else numbers[atom]

    lines = [f"{define(value)}@{describe(value.placement)}" for value in inputs]
    lines += [f"{op.operator.digest}({' '.join(map(use, op.inputs))}){' '.join(map(define, op.outputs))}" for op in ops]
    return digest(*lines, " ".join(map(use, results)))
