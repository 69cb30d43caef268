"""Marking the rows of a timing table that were measured before the code was edited.

A program changes with its inputs' shapes, so its key cannot tell. A row is outdated if the code, or a helper or a
constant that it reads, has changed, and the program differs by more than sizes too.
"""

import ast
import dataclasses
import functools
import re
import textwrap
import types
from collections.abc import Mapping
from typing import Any

from tenzr_lab import units
from tenzr_lab.introspect import bytecode
from tenzr_lab.program import text as listing
from tenzr_lab.program.ir import Constant, all_ops
from tenzr_lab.program.program import Program
from tenzr_lab.recompiles.stale import reads_of
from tenzr_lab.timing import isolation
from tenzr_lab.timing.table import Code, Point, Row

# Names in a `Code`. A remark quotes them, except that of the program.
_CODE, _PROGRAM, _INPUTS = "the code", "", "the sweep's inputs"
_OUTDATED = re.compile(r"^Outdated: .*? changed after this was measured\. ?")
_NUMBER = re.compile(r"\b\d+(\.\d+)?\b")


def of_cell(text: str, variables: Mapping[str, Any]) -> Code:
    """A digest of a cell's code, and of each helper and constant that it can read. Ask before the cell runs."""
    if (code := _compiled(text)) is None:
        return ((_CODE, hash(text)),)
    read = {name: variables[name] for name in bytecode.read_before_assigned(code) if name in variables}
    return of_function(types.FunctionType(code, read), _CODE)


def of_function(function: Any, name: str) -> Code:
    """A digest of a function, and of each helper and constant that it can read."""
    reads = reads_of(None, {name: function})
    return tuple((path, hash((read.text, read.exact))) for path, read in reads.items() if read.array is None)


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> types.CodeType | None:
    try:
        with isolation.without_warnings():
            return compile(textwrap.dedent(text), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:  # A block may have a `return`.
        return None


def with_program(code: Code, program: Program, same: Row | None) -> Code:
    """Add a digest of the program without its sizes. `same` is an earlier row of this program, to take it from."""
    return (*code, (_PROGRAM, dict(same.code if same else ()).get(_PROGRAM) or _without_sizes(program)))


def _without_sizes(program: Program) -> int:
    ops = all_ops(program.ops)
    values = (*program.inputs, *(value for op in ops for value in op.outputs))
    sizes = {size for value in values for size in getattr(value.aval, "shape", ())}
    constants = [[atom for atom in op.inputs if isinstance(atom, Constant)] for op in ops]
    lines = "\n".join(f"{op.name} {listing.attributes(op)} {used}" for op, used in zip(ops, constants, strict=True))
    return hash(_NUMBER.sub(lambda number: "n" if float(number[0]) in sizes else number[0], lines))


def marked(row: Row, code: Code, point: Point) -> Row:
    """The row, marked as outdated or not, now that `code` has run. Undoing an edit makes a row current again."""
    before, axes = dict(row.code), {name for name, _ in (*row.point, *point)}
    changed = [name for name, digest in code if before.get(name, digest) != digest and name not in axes]
    edits = [name for name in changed if name != _PROGRAM] if _PROGRAM in changed else []
    return _outdated_by(row, edits) if edits or (row.outdated and row.code) else row


def in_sweep(row: Row, inputs: int) -> Row:
    """The row as it stands beside a new sweep. `inputs` is a digest of how that sweep sizes the cell's arrays.

    A point whose arrays were sized in another way is not on the same curve, so it is outdated until it runs again.
    """
    if not row.point or not row.code:
        return row
    if (before := dict(row.code).get(_INPUTS)) is None:
        return dataclasses.replace(row, code=(*row.code, (_INPUTS, inputs)))
    return row if before == inputs else _outdated_by(dataclasses.replace(row, code=()), [_INPUTS])


def _outdated_by(row: Row, edits: list[str]) -> Row:
    said = f"Outdated: {units.listing(edits)} changed after this was measured. " if edits else ""
    return dataclasses.replace(row, outdated=bool(edits), remark=(said + _OUTDATED.sub("", row.remark)).strip())
