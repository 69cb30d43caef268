"""Guesses at how long ops take on one CPU core. They only decide what is worth a trial, and in which order."""

import math
from collections.abc import Callable, Iterable

from tenzr_lab.advice.scopes import rounds_of, size_of
from tenzr_lab.analysis.costs import op_work
from tenzr_lab.program.evaluate import can_descend
from tenzr_lab.program.ir import Op, shape_of

_SECONDS_PER_FLOP = 2e-11
_SECONDS_PER_ELEMENT = 3e-10
_SECONDS_PER_COMPARISON = 1e-8
_SECONDS_PER_ROUND = 1e-7
_SECONDS_PER_CALL, _SECONDS_UNDER_GRAD, _SECONDS_PER_OPERAND = 1e-5, 1e-4, 1e-6
# For the ops whose arithmetic counts, how many times slower than a matrix product they do it.
_SLOWNESS = {"dot_general": 1, "conv_general_dilated": 1, "triangular_solve": 4}
_SLOWNESS |= dict.fromkeys(("svd", "eig", "eigh", "qr", "lu", "cholesky"), 8)
_USUALLY_FUSED = frozenset({"broadcast_in_dim", "iota", "reshape", "squeeze", "transpose", "convert_element_type"})


def guess_seconds(ops: Iterable[Op], of_branches: Callable[[Iterable[float]], float] = sum) -> float:
    """The time that these ops take when compiled. `of_branches` combines the times of a `cond`'s branches."""
    return sum((_seconds(op, of_branches) for op in ops), 0.0)


def guess_product(flops: float, elements: float) -> float:
    """The time of a matrix product that reads and writes so many elements."""
    return flops * _SECONDS_PER_FLOP + elements * _SECONDS_PER_ELEMENT


def guess_copy(nbytes: int) -> float:
    return nbytes * _SECONDS_PER_ELEMENT / 4


def guess_dispatch(ops: Iterable[Op]) -> float:
    """The time that Python takes to start these ops one by one."""
    return sum(
        (_SECONDS_UNDER_GRAD if op.name_stack.transforms else _SECONDS_PER_CALL) + len(op.inputs) * _SECONDS_PER_OPERAND
        for op in ops
    )


def _seconds(op: Op, of_branches: Callable[[Iterable[float]], float]) -> float:
    name = op.primitive
    if op.operator.bodies and (can_descend(op) or name == "shard_map"):
        each = (guess_seconds(body.ops, of_branches) for body in op.operator.bodies)
        return rounds_of(op) * (_SECONDS_PER_ROUND + (of_branches(each) if name == "cond" else sum(each)))
    if name in _USUALLY_FUSED or not op.outputs or not op.inputs:
        return 0.0
    if name in _SLOWNESS:
        return _SLOWNESS[name] * guess_product(op_work.of_ops([op]).flops, sum(map(size_of, (*op.inputs, *op.outputs))))
    if name == "sort":
        length = shape_of(op.inputs[0])[op.call.params["dimension"]]
        return size_of(op.outputs[0]) * math.log2(length + 1) * _SECONDS_PER_COMPARISON
    if name.startswith("scatter") or name == "dynamic_update_slice":
        return max(map(size_of, op.inputs[1:]), default=0) * _SECONDS_PER_ELEMENT
    return size_of(op.inputs[0] if name.startswith(("reduce", "arg")) else op.outputs[0]) * _SECONDS_PER_ELEMENT
