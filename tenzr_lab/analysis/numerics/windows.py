"""Searching a huge array a few rows at a time, so that finding one bad element takes no second copy of it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tenzr_lab.analysis.numerics import ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.compat import arrays
from tenzr_lab.program.builder import Builder
from tenzr_lab.program.ir import Atom, Op, Value
from tenzr_lab.program.program import Program, assemble

_LEAST_BYTES = 32 * 10**6
_ELEMENTS = 2**20
_SUMS = ("reduce_sum", "dot_general")


class Window(NamedTuple):
    """The elementwise ops of a program, on some rows of its arrays."""

    program: Program
    inputs: Sequence[Any]
    first_row: int


def of(program: Program, inputs: Sequence[Any], outputs: Sequence[int]) -> Iterator[Window]:
    """Windows onto what these outputs are made from. There are none unless that is large and elementwise.

    A window's outputs are those outputs, or the terms of a sum that leads to the first of them.
    """
    largest = max((v for v in program.inputs if arrays.is_array_type(v.aval)), key=lambda v: v.nbytes, default=None)
    if largest is None or largest.nbytes < _LEAST_BYTES or not outputs:
        return
    rows, flat = largest.shape[0], ops.flattened(program, opens_all=True)
    if (count := _ELEMENTS // math.prod(largest.shape[1:])) == 0 or count >= rows:
        return

    def narrowed(aval: arrays.Aval) -> arrays.Aval:
        return aval.update(shape=(count, *aval.shape[1:])) if aval.shape[:1] == (rows,) else aval

    given = [Value(value.name, narrowed(value.aval)) for value in program.inputs]
    atoms: dict[Atom, Atom] = dict(zip(program.inputs, given, strict=True))
    names, builder = {flat.results[index]: program.outputs[index].name for index in outputs}, Builder()
    for op in ops.computing(flat, list(names)).ops:
        operands = [atoms.get(a) if isinstance(a, Value) or a.aval.shape[:1] == (rows,) else a for a in op.inputs]
        if (present := list(filter(None, operands))) == operands and _works_by_row(op):
            types = [narrowed(value.aval) for value in op.outputs]
            call = op.call._replace(params={**op.call.params, "shape": types[0].shape})
            call = call if "shape" in op.call.params else op.call
            made = builder.add(call, present, types, op.source, op.traceback, op.name_stack)
            atoms.update(zip(op.outputs, made, strict=True))
        elif ops.primitive(op) in _SUMS:
            names |= {atom: program.outputs[outputs[0]].name for atom in op.inputs if atom not in names}
    results = [(name, atoms[atom]) for atom, name in names.items() if atom in atoms and atoms[atom].aval != atom.aval]
    narrow = assemble({value: value for value in given}, builder.ops, results, program.settings)
    data = [
        read(each) if value.shape[:1] == (rows,) else each for value, each in zip(program.inputs, inputs, strict=True)
    ]
    for start in range(0, rows, count) if results else ():
        first = min(start, rows - count)
        pairs = zip(program.inputs, data, strict=True)
        yield Window(narrow, [a[first : first + count] if v.shape[:1] == (rows,) else a for v, a in pairs], first)


def _works_by_row(op: Op) -> bool:
    """Whether each row of its result comes from the same row of its operands alone."""
    if ops.primitive(op) == "broadcast_in_dim":
        return math.prod(op.inputs[0].aval.shape) == 1
    return ops.primitive(op) in ops.ELEMENTWISE
