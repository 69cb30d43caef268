"""The note `broadcast`: a column `[N,1]` meets a vector `[N]`, and the result is `[N,N]` by accident.

One pass over the ops follows where each array's axes of length 1 came from. A model's output gets the note at once.
A column of unknown origin, such as an input, gets it only if the square is then summed whole, as a loss is.
"""

import enum
import linecache
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenzr_lab import memos
from tenzr_lab.compat import arrays, sources
from tenzr_lab.notes import Note, Wording
from tenzr_lab.program.ir import Atom, Body, Constant, Op, Value, shape_of, type_text
from tenzr_lab.program.source import Source, innermost, line_in

_BROADCAST = Wording(
    "broadcast",
    "{where}a column {column} meets a vector {row}, so the result is {result}: every element is paired with every "
    "other, which is slow and probably wrong. Drop the column's last axis first, with .squeeze(-1); if you mean all "
    "pairs, write the vector as v[None, :]",
)
_MAX_NOTES = 3
_LAYERS = ("dot_general", "conv_general_dilated")
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "convert_element_type")
_ADDS_AN_AXIS = re.compile(
    r"[\[,]\s*None\s*[\],]|:\s*1\]|newaxis|reshape\(.*,\s*1\s*\)|expand_dims|keepdims|atleast_2d|grid\b|ix_"
)


class Origin(enum.IntEnum):
    """The source of an array's shape. A result takes the highest origin among its operands."""

    UNKNOWN = 0
    ADDED = 1
    """The code added an axis of length 1, or kept one on purpose."""
    LAYER = 2
    """A matrix product or a convolution gave the shape, as for a model's output."""


class Meeting(NamedTuple):
    """An op at which a column meets a vector."""

    types: tuple[str, ...]
    """The types of the column, the vector and the result."""
    source: Source | None
    tracebacks: tuple[sources.Traceback, ...]
    """The op's traceback, and then those of the calls around it."""
    is_sure: bool


_Mark = Origin | Meeting
"""A `Meeting` marks a square that gets the note if it is summed whole."""
_Found = tuple[list[_Mark], list[Meeting]]


def meetings(ops: Sequence[Op], columns: Mapping[Value, Origin]) -> list[Meeting]:
    """The meetings among some ops that look accidental. `columns` has the origin of each input that is a column."""
    return _follow(ops, dict(columns.items()), 0)


def notes(met: Sequence[Meeting], file: str) -> list[Note]:
    """A note for each line that has a meeting. The notes point at lines of `file`."""
    found: dict[Source | None, Note] = {}
    for (column, row, result), source, tracebacks, is_sure in met:
        texts = (linecache.getline(code.co_filename, n) for each in tracebacks for code, n in sources.user_frames(each))
        if source in found or (not is_sure and any(map(_ADDS_AN_AXIS.search, texts))):  # NumPy may have added the axis.
            continue
        line = next(filter(None, (line_in(traceback, file) for traceback in tracebacks)), None)
        where = "" if source is None or source.file == file else f"in {source}, "
        text = None if source is None else source.text
        found[source] = _BROADCAST.at(line, text, where=where, column=column, row=row, result=result)
    return list(found.values())[:_MAX_NOTES]


def origin_of(data: Any) -> Origin:
    """The origin of a column that earlier code made, going by its line or by the array that it is a view of."""
    if isinstance(data, np.ndarray):
        return Origin.UNKNOWN if getattr(data.base, "shape", data.shape) == data.shape else Origin.ADDED
    is_known = arrays.is_device_array(data) and not data.is_deleted()
    source = innermost(getattr(data, "traceback", None)) if is_known else None
    text = "" if source is None else source.text
    return Origin.ADDED if _ADDS_AN_AXIS.search(text) else Origin.UNKNOWN


def _follow(ops: Sequence[Op], marks: dict[Atom, _Mark], mapped: int) -> list[Meeting]:
    """Find the accidental meetings, and add each result to `marks`. `mapped` counts the `vmap`s around the ops."""
    found: list[Meeting] = []
    makers: dict[Atom, Op] = {}
    for op in ops:
        if not op.outputs:
            continue
        depth = mapped + op.name_stack.transforms.count("vmap")
        given = [marks.get(atom, Origin.UNKNOWN) for atom in op.inputs]
        results: list[_Mark] = []
        if (pair := _column_and_row(op, makers, depth)) is not None:
            column, row = pair
            origin = marks.get(column, Origin.UNKNOWN)
            types = tuple(type_text(atom.aval) for atom in (*pair, op.outputs[0]))
            meeting = Meeting(types, op.source, (op.traceback,), is_sure=origin is Origin.LAYER)
            if meeting.is_sure:
                found.append(meeting)
            elif origin is Origin.UNKNOWN:
                # Nothing is known of an array that a function closed over, so the other must be a model's output.
                results = [meeting] if not isinstance(column, Constant) or marks.get(row) is Origin.LAYER else []
        elif op.operator.bodies:
            for body in op.operator.bodies:
                results, inside = _of_body(body, given, depth)
                found += [_called_by(op, meeting) for meeting in inside]
            results = [_called_by(op, m) if isinstance(m, Meeting) and m not in given else m for m in results]
        elif op.name == "reduce_sum" and isinstance(given[0], Meeting):
            rank = len(shape_of(op.inputs[0]))
            found += [given[0]] if {rank - 2, rank - 1} <= set(op.call.params["axes"]) else []
        else:
            results = [_mark(op, given)] * len(op.outputs)
        marks.update(zip(op.outputs, results, strict=False))
        if op.name in _VIEWS:
            makers[op.outputs[0]] = op
    return found


@memos.by_identity
def _found_in(body: Body) -> dict[object, _Found]:
    """The table of the answers of `_of_body`. A warm function has the same body each time, and so is read once."""
    return {}


def _of_body(body: Body, given: Sequence[_Mark], mapped: int) -> _Found:
    """The marks of a body's results, and the meetings inside it. A body takes the last operands of its op."""
    known, key = _found_in(body), (mapped, *given)
    if key not in known:
        marks: dict[Atom, _Mark] = dict(zip(reversed(body.inputs), reversed(given), strict=False))
        found = list(dict.fromkeys(_follow(body.ops, marks, mapped)))
        known[key] = [marks.get(atom, Origin.UNKNOWN) for atom in body.results], found
    return known[key]


def _called_by(op: Op, meeting: Meeting) -> Meeting:
    return meeting._replace(source=meeting.source or op.source, tracebacks=(*meeting.tracebacks, op.traceback))


def _mark(op: Op, given: Sequence[_Mark]) -> _Mark:
    """The mark for the results of an op that has no body."""
    shape, name = shape_of(op.outputs[0]), op.name
    if name in _LAYERS:  # In `A @ v[:, None]`, the axis is the user's, and may still have been forgotten.
        return Origin.UNKNOWN if given[1] is Origin.ADDED and is_column(op.inputs[1].aval) else Origin.LAYER
    if name == "iota":
        return Origin.ADDED
    if 1 in shape and op.inputs and (first := shape_of(op.inputs[0])) and name != "split":
        keeps_column = first[-1] == shape[-1] == 1
        if shape.count(1) > first.count(1) and not keeps_column:
            # One column of a model's output, such as a mean beside a variance, may be either.
            return Origin.UNKNOWN if name == "slice" and given[0] is Origin.LAYER else Origin.ADDED
    mark, size = Origin.UNKNOWN, math.prod(shape)
    for atom, its in zip(op.inputs[:1] if name == "gather" else op.inputs, given, strict=False):
        if isinstance(its, Meeting):
            if shape_of(atom) == shape:
                return its
        elif its > mark and math.prod(shape_of(atom)) >= size:  # A bias says nothing of the shape.
            mark = its
    return mark


def _column_and_row(op: Op, makers: Mapping[Atom, Op], mapped: int) -> tuple[Atom, Atom] | None:
    """The operands of an op that makes a square of a column and of a vector, to which JAX itself adds the axis."""
    shape = shape_of(op.outputs[0])
    if len(shape) < 2 + mapped or not 1 < shape[-1] == shape[-2] or len(op.inputs) < 2:
        return None
    column = next((atom for atom in op.inputs if shape_of(atom)[-2:] == (shape[-1], 1)), None)
    if column is None or op.name in _LAYERS or "transpose" in op.name_stack.transforms:
        return None
    for atom in op.inputs:
        row, maker = None, makers.get(atom)
        if op.name == "_where" and shape_of(atom) == shape[-1:]:  # `jnp.where` broadcasts in its own way.
            row = atom
        elif shape_of(atom)[-2:] == (1, shape[-1]):
            while maker is not None and maker.name == "broadcast_in_dim" and _caller(maker) == _caller(op):
                row, maker = maker.inputs[0], makers.get(maker.inputs[0])
        # In `s - s.ravel()`, the code has both forms of one array at hand, and means all pairs.
        if row is not None and shape_of(row)[-2:] != (1, shape[-1]) and _base(row, makers) is not _base(column, makers):
            return column, row
    return None


def _caller(op: Op) -> object:
    """The call into JAX that made an op."""
    frames = sources.frames_of(op.traceback)
    return next((frame for frame in frames if not sources.is_internal(frame[0].co_filename)), None)


def _base(atom: Atom, makers: Mapping[Atom, Op]) -> Atom:
    """The array from which `atom` was made by reshapes and other views of the same size."""
    while atom in makers and math.prod(shape_of(makers[atom].inputs[0])) == math.prod(shape_of(atom)):
        atom = makers[atom].inputs[0]
    return atom


def is_column(aval: arrays.Aval) -> bool:
    shape: tuple[int, ...] = getattr(aval, "shape", ())
    return len(shape) > 1 and shape[-1] == 1
