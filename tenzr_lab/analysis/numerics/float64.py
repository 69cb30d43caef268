"""Evaluating ops in float64, and measuring a result's error against that.

float64 is enabled on this thread only, and samplers draw the same random numbers as they did before.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from tenzr_lab.analysis.numerics import agreement, dataflow, ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.loops import NEVER, Runner, loop_of
from tenzr_lab.compat import arrays, observing, settings
from tenzr_lab.errors import StoppedShort
from tenzr_lab.program.evaluate import evaluate, run
from tenzr_lab.program.ir import Body, Op, OpId
from tenzr_lab.program.program import Program

# Primitives that read or set a float's bits, so they mean something else in another dtype.
_OF_ONE_DTYPE = frozenset({"bitcast_convert_type", "nextafter", "rng_uniform", "ffi_call"})
_SAMPLE = 2**16  # Elements that are enough for a quartile.


def enabled() -> contextlib.AbstractContextManager[None]:
    return settings.applied((("jax_enable_x64", True),))


def widened(data: Any) -> Any:
    """Floats as float64, and anything else as it is. JAX keeps float64 only while it is `enabled`."""
    dtype = getattr(data, "dtype", np.dtype(type(data)))
    if ops.kind_of(dtype) != "float" or (dtype == ops.wide_dtype(dtype) and hasattr(data, "dtype")):
        return data
    if arrays.is_abstract(data) or arrays.placement(data) is not None:
        return lax.convert_element_type(data, ops.wide_dtype(dtype))
    return read(data).astype(ops.wide_dtype(dtype))  # On the host, this compiles nothing.


class Error(NamedTuple):
    """How far an array is from its float64 value."""

    relative: float = 0.0
    """The relative error of the array as a whole, or of the worst quarter of its elements if that is more."""
    absolute: float = 0.0
    """The root mean square of the elements' errors."""
    is_only_rounding: bool = False
    """Whether the true value is 0, so that the array is nothing but rounding."""


def error_of(actual: Any, exact: Any, dtype: Any) -> Error:
    got, want = (read(side).astype(ops.wide_dtype(dtype), copy=False).ravel() for side in (actual, exact))
    if not (finite := np.isfinite(want)).all():
        got, want = got[finite], want[finite]
    if not want.size:
        return Error()
    if not np.isfinite(got).all():
        return Error(math.inf, math.inf)
    with np.errstate(all="ignore"):
        gaps, sizes = np.abs(got - want), np.abs(want)
        gap, size, eps = _root_mean_square(gaps), _root_mean_square(sizes), agreement.epsilon(dtype)
        if gap == 0:
            return Error()
        if size <= gap * 1000 * agreement.epsilon(np.float64) / eps:
            return Error(1.0, gap, is_only_rounding=True)
        # Elements as small as the rounding of the largest are taken to be zeros, as off the diagonal of `Q.T @ Q`.
        stride = 1 + len(sizes) // _SAMPLE
        counted = sizes[::stride] > 30 * eps * sizes.max()
        each = gaps[::stride][counted] / sizes[::stride][counted]
        return Error(max(gap / size, float(np.quantile(each, 0.75)) if each.size else 0.0), gap)


def _root_mean_square(sizes: np.ndarray) -> float:
    largest = float(sizes.max())
    return largest and largest * math.sqrt(np.square(sizes / largest).mean())


class Widener:
    """A hook that evaluates each op in float64. It must be called inside `enabled()`."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.narrow: set[str] = set()
        """The ops that could only run in their own dtype. Their rounding is not seen."""

    def results(self, function: Program | Body, inputs: Sequence[Any]) -> list[Any]:
        with enabled():
            found = evaluate(dataflow.computing(function, function.results), [*map(widened, inputs)], self)
            return [*map(widened, found)]

    def __call__(self, op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
        self._budget.check()
        name, operands = op.primitive, [*map(widened, operands)]
        if not ops.has_only_arrays(op):
            raise StoppedShort(f"{op.name} uses a ref, which cannot be held in two dtypes")
        if op.operator.effects or not (op.operator.bodies or any(map(ops.is_float, (*op.inputs, *op.outputs)))):
            return run(op_id, op, operands)
        if name in _OF_ONE_DTYPE or ops.is_random(op):
            return self._in_own_dtype(op, operands)
        if name in ops.LOOPS:
            return self._loop(op, operands)
        if name == "cond" and arrays.is_abstract(operands[0]):
            branches = [functools.partial(self.results, body) for body in op.operator.bodies]
            return lax.switch(operands[0], branches, operands[1:])
        if (opened := ops.body_run_by(op, operands)) is not None:
            return self.results(op.operator.bodies[opened[0]], [operands[i] for i in opened[1]])
        if name == "reduce_precision":
            return operands
        if not op.operator.bodies or name.startswith("scatter"):
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                return ops.run_retyped(op, operands, ops.wide_dtype)
        self.narrow.add(op.name)
        return self._in_own_dtype(op, operands)

    def _in_own_dtype(self, op: Op, operands: list[Any]) -> list[Any]:
        narrowed = [
            lax.convert_element_type(data, atom.aval.dtype) if ops.is_float(atom) else data
            for atom, data in zip(op.inputs, operands, strict=True)
        ]
        return [*map(widened, run((), op, narrowed))]

    def _loop(self, op: Op, operands: list[Any]) -> list[Any]:
        loop = loop_of(op)
        count = len(loop.carried)
        stacks = [jnp.zeros(value.shape, ops.wide_dtype(value.dtype)) for value in op.outputs[count:]]

        def stack(stacks: Any, step: Any, _: list[Any], results: list[Any]) -> Any:
            pairs = zip(stacks, results[count:], strict=True)
            return [
                lax.dynamic_update_index_in_dim(whole, widened(new), loop.position(step), 0) for whole, new in pairs
            ]

        if observing.under_transformation():
            _, carry, stacks = loop.advance(operands, loop.start(operands, stacks), NEVER, self, stack)
        else:
            _, carry, stacks = Runner(loop, operands, self._budget, self, stack).until(NEVER, stacks)
        return [*carry, *stacks]
