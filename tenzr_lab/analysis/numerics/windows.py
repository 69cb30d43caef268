"""Searching a huge array a few rows at a time, so that finding one bad element takes no second copy of it."""

import math
from collections.abc import Iterator, Sequence

from tenzr_lab.analysis.numerics import dataflow, faults, ops, wrap_search
from tenzr_lab.analysis.numerics.agreement import is_finite, read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.faults import Evaluated
from tenzr_lab.compat import arrays
from tenzr_lab.notes import Note
from tenzr_lab.program.builder import Builder
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Op, Value
from tenzr_lab.program.program import assemble

_LEAST_BYTES = 32 * 10**6  # A smaller input is searched whole.
_ELEMENTS = 2**20  # The elements that are searched at a time.
_SUMS = ("reduce_sum", "dot_general")


def search(whole: Evaluated, bad: list[int], may_wrap: bool, budget: Budget) -> Note | None:
    """The note on the first fault in a huge array. None if the program must be searched as a whole."""
    for window in _windows(whole, bad or range(len(whole.outputs)), budget):
        spoilt = [index for index, data in enumerate(window.outputs) if not is_finite(data)] if bad else []
        is_wrapped = may_wrap and (spoilt or not bad) and wrap_search.has_wrapped(window.program, window.inputs, budget)
        if is_wrapped and (note := faults.explain_wrap(window, spoilt, budget)) is not None:
            return note
        for _, cause in faults.explain(window, spoilt, budget):
            if isinstance(cause, Note) and "name" in cause.fields:  # It blames an input: count the NaN in all of it.
                index = [value.name for value in whole.program.inputs].index(cause.fields["name"])
                return faults.came_in(whole, index, cause.fields["outputs"])
            if isinstance(cause, Note):
                return cause
    return None


def _windows(whole: Evaluated, outputs: Sequence[int], budget: Budget) -> Iterator[Evaluated]:
    """The elementwise ops behind these outputs, run on a few rows at a time. There are none for small inputs.

    A window's outputs are those outputs, or the terms of a sum that leads to the first of them.
    """
    program = whole.program
    largest = max((v for v in program.inputs if arrays.is_array_type(v.aval)), key=lambda v: v.nbytes, default=None)
    if largest is None or largest.nbytes < _LEAST_BYTES or not outputs:
        return
    rows, flat = largest.shape[0], dataflow.flattened(program, opens_all=True)
    if (count := _ELEMENTS // math.prod(largest.shape[1:])) == 0 or count >= rows:
        return

    def narrowed(aval: arrays.Aval) -> arrays.Aval:
        return aval.update(shape=(count, *aval.shape[1:])) if aval.shape[:1] == (rows,) else aval

    given = [Value(value.name, narrowed(value.aval)) for value in program.inputs]
    atoms: dict[Atom, Atom] = dict(zip(program.inputs, given, strict=True))
    names, builder = {flat.results[index]: program.outputs[index].name for index in outputs}, Builder()
    for op in dataflow.computing(flat, list(names)).ops:
        operands = [atoms.get(a) if isinstance(a, Value) or a.aval.shape[:1] == (rows,) else a for a in op.inputs]
        if (present := list(filter(None, operands))) == operands and _works_by_row(op):
            types = [narrowed(value.aval) for value in op.outputs]
            call = op.call._replace(params={**op.call.params, "shape": types[0].shape})
            call = call if "shape" in op.call.params else op.call
            made = builder.add(call, present, types, op.source, op.traceback, op.name_stack)
            atoms.update(zip(op.outputs, made, strict=True))
        elif op.primitive in _SUMS:
            names |= {atom: program.outputs[outputs[0]].name for atom in op.inputs if atom not in names}
    results = [(name, atoms[atom]) for atom, name in names.items() if atom in atoms and atoms[atom].aval != atom.aval]
    narrow = assemble({value: value for value in given}, builder.ops, results, program.settings)
    pairs = zip(program.inputs, whole.inputs, strict=True)
    by_row = {index: read(data) for index, (value, data) in enumerate(pairs) if value.shape[:1] == (rows,)}
    for start in range(0, rows, count) if results else ():
        budget.check()
        first = min(start, rows - count)
        inputs = [by_row[i][first : first + count] if i in by_row else data for i, data in enumerate(whole.inputs)]
        yield Evaluated(narrow, whole.file, inputs, evaluate(narrow, inputs, ops.run_eagerly), first_row=first)


def _works_by_row(op: Op) -> bool:
    """Whether each row of an op's result comes from the same row of its operands alone."""
    if op.primitive == "broadcast_in_dim":
        return math.prod(op.inputs[0].aval.shape) == 1
    return op.primitive in ops.ELEMENTWISE
