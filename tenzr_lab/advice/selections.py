"""The part of an array that indexing keeps, as read from the ops that JAX made of the indexing."""

import dataclasses
from collections.abc import Sequence

from tenzr_lab.advice.scopes import Scope, is_library_call
from tenzr_lab.program.ir import Atom, Constant, Op, shape_of


@dataclasses.dataclass(frozen=True)
class Selection:
    """The part of an array that a chain of slices, reversals and squeezes keeps."""

    ops: tuple[Op, ...]
    indices: tuple[range | int, ...]
    """For each axis of the array, the positions that are kept; a number if the axis is gone."""


def selection_of(scope: Scope, array: Atom) -> Selection | None:
    """The part that is taken from an array, if the array has no other use."""
    indices: list[range | int] = [range(size) for size in shape_of(array)]
    ops: list[Op] = []
    while (op := scope.only_user(array)) is not None and op.inputs[0] is array and (steps := _index_of(op)) is not None:
        axes = [(axis, kept) for axis, kept in enumerate(indices) if isinstance(kept, range)]
        for (axis, kept), step in zip(axes, steps, strict=True):
            indices[axis] = kept[step]
        ops.append(op)
        array = op.outputs[0]
    return Selection(tuple(ops), tuple(indices)) if ops else None


def _index_of(op: Op) -> Sequence[slice | int] | None:
    """An op written as a NumPy index with one entry per axis. None if the op does not just index."""
    params, axes = op.call.params, range(len(shape_of(op.inputs[0])))
    match op.primitive:
        case "slice":
            strides = params["strides"] or [1 for _ in axes]
            return [*map(slice, params["start_indices"], params["limit_indices"], strides)]
        case "dynamic_slice" if all(isinstance(start, Constant) for start in op.inputs[1:]):
            starts = [int(start.data) for start in op.inputs[1:] if isinstance(start, Constant)]
            return [slice(start, start + size) for start, size in zip(starts, params["slice_sizes"], strict=True)]
        case "rev":
            return [slice(None, None, -1 if axis in params["dimensions"] else 1) for axis in axes]
        case "squeeze":
            return [0 if axis in params["dimensions"] else slice(None) for axis in axes]
    if op.name == "_flip" and is_library_call(op) and len(inner := op.operator.bodies[0].ops) == 1:
        return _index_of(inner[0])
    return None


def subscript(indices: Sequence[range | int], shape: Sequence[int]) -> str:
    """Positions as the text of an index, such as `[:, 2:5]`; empty if they keep everything."""

    def written(kept: range | int, size: int) -> str:
        if isinstance(kept, int):
            return str(kept)
        first, end = (0, size) if kept.step > 0 else (size - 1, -1)
        stop = kept[-1] + (1 if kept.step > 0 else -1) if kept else kept.start
        text = f"{'' if kept.start == first else kept.start}:{'' if stop == end else stop}"
        return text if kept.step == 1 else f"{text}:{kept.step}"

    parts = [written(kept, size) for kept, size in zip(indices, shape, strict=True)]
    while parts and parts[-1] == ":":
        parts.pop()
    return f"[{', '.join(parts)}]" if parts else ""
