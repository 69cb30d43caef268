"""Which elements of an op's operands were used to compute given elements of its results.

A mask is a NumPy array of bools in its value's shape, or None for no element.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tenzr_lab import memos
from tenzr_lab.analysis.numerics import ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.program.ir import Op

Mask = np.ndarray | None

# Ops that are linear in each of their leading operands, and how many those are (None for all). The rest are indices.
_LINEAR: dict[str, int | None] = {
    **dict.fromkeys((*ops.REARRANGING, "pad", "slice", "cumsum", "reduce_window_sum")),
    **{"conv_general_dilated": None, "dynamic_slice": 1, "gather": 1, "dynamic_update_slice": 2},
}
_SCATTERS = ("scatter", "scatter-add", "scatter_add")

_pull_backs = memos.Table[Callable[..., Any]](256)


def union(first: Mask, second: Mask) -> Mask:
    return second if first is None else first if second is None else first | second


def intersection(first: Mask, second: Mask) -> Mask:
    if first is None or second is None:
        return None
    both = np.asarray(first & second)
    return both if both.any() else None


def everything(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(True, shape)


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def of_operands(op: Op, operands: Sequence[Any], masks: Sequence[Mask]) -> list[Mask]:
    """For each operand, the elements behind the masked results. For an unknown op, that is all of them."""
    name, shapes, mask = op.primitive, [atom.aval.shape for atom in op.inputs], masks[0]
    if name == "select_n" and mask is not None:
        which = read(operands[0])
        chosen = [mask, *(mask & (which == case) for case in range(len(operands) - 1))]
        return [_collapsed(part, shape) for part, shape in zip(chosen, shapes, strict=True)]
    if name in ops.ELEMENTWISE and mask is not None:
        return [_collapsed(mask, shape) for shape in shapes]
    if name in ops.REDUCTIONS and mask is not None:
        return [np.broadcast_to(np.expand_dims(mask, tuple(map(int, op.call.params["axes"]))), shapes[0])]
    if name == "dot_general" and mask is not None:
        return _of_product(op, mask)
    if name in ("device_put", "optimization_barrier", "name", "sharding_constraint", "reshard"):
        return list(masks)
    found: list[Mask] = [everything(shape) for shape in shapes]
    is_whole = name in ops.REARRANGING and all(mask is not None and mask.all() for mask in masks)
    if (name in _LINEAR or name in _SCATTERS) and not is_whole:
        data = [0, 2] if name in _SCATTERS else list(range(len(operands)))[: _LINEAR[name]]
        indices = {i: operand for i, operand in enumerate(operands) if i not in data}
        weights = [
            np.zeros(value.shape, np.float32) if mask is None else mask.astype(np.float32)
            for value, mask in zip(op.outputs, masks, strict=True)
        ]
        for position, weight in zip(data, _transposed(op, tuple(data))(indices, weights), strict=True):
            found[position] = np.asarray(weight) != 0
    return found


def _collapsed(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The mask of an operand that the op broadcast."""
    if not shape:
        return np.asarray(mask.any())
    return np.asarray(mask.any(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True))


def _of_product(op: Op, mask: np.ndarray) -> list[Mask]:
    """The masks of a `dot_general`'s operands: the whole rows and columns behind the masked results."""
    contracted, batch = op.call.params["dimension_numbers"]
    found: list[Mask] = []
    start = len(batch[0])
    for atom, summed, shared in zip(op.inputs, contracted, batch, strict=True):
        free = [axis for axis in range(atom.aval.ndim) if axis not in (*summed, *shared)]
        own = [*range(len(shared)), *range(start, start + len(free))]
        kept = np.asarray(mask.any(tuple(axis for axis in range(mask.ndim) if axis not in own)))
        spread = kept.reshape(kept.shape + (1,) * len(summed)).transpose(np.argsort([*shared, *free, *summed]))
        found.append(np.broadcast_to(spread, atom.aval.shape))
        start += len(free)
    return found


def _transposed(op: Op, data: tuple[int, ...]) -> Callable[..., Any]:
    """JAX's derivative of an op for the operands at `data`. It takes each result's weight back to its source."""

    def pull_back(indices: dict[int, Any], weights: list[Any]) -> Any:
        def apply(*values: Any) -> list[Any]:
            operands = indices | dict(zip(data, values, strict=True))
            return list(ops.run_retyped(op, [operands[i] for i in sorted(operands)], lambda _: np.dtype(np.float32)))

        ones = [jax.numpy.ones(op.inputs[position].aval.shape, np.float32) for position in data]
        return jax.vjp(apply, *ones)[1](weights)

    key = op.operator.digest, data, *(atom.aval.shape for atom in op.inputs)
    return _pull_backs.setdefault(key, jax.jit(pull_back))
