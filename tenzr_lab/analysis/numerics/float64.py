"""Evaluating ops in float64, on this thread only, and with the random numbers that they drew before."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tenzr_lab.analysis.numerics import ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.loops import NEVER, Runner, loop_of
from tenzr_lab.compat import arrays, observing, settings
from tenzr_lab.errors import StoppedShort
from tenzr_lab.program.evaluate import evaluate, run
from tenzr_lab.program.ir import Body, Op, OpId
from tenzr_lab.program.program import Program

# These read or set a float's bits, so they mean something else in another dtype.
_OF_ONE_DTYPE = frozenset({"bitcast_convert_type", "nextafter", "rng_uniform", "ffi_call"})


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


class Widener:
    """A hook that evaluates each op in float64. Use it while that is `enabled`."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.narrow: set[str] = set()
        """The ops that could only run in their own dtype. Their rounding is not seen."""

    def results(self, function: Program | Body, inputs: Sequence[Any]) -> list[Any]:
        with enabled():
            found = evaluate(ops.computing(function, function.results), [*map(widened, inputs)], self)
            return [*map(widened, found)]

    def __call__(self, op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
        self._budget.check()
        name, operands = ops.primitive(op), [*map(widened, operands)]
        if not ops.has_only_arrays(op):
            raise StoppedShort(f"{op.name} uses a ref, which cannot be held in two dtypes")
        if op.operator.effects or not (op.operator.bodies or any(map(ops.is_float, (*op.inputs, *op.outputs)))):
            return run(op_id, op, operands)
        if name in _OF_ONE_DTYPE or ops.is_random(op):
            return self._as_it_is(op, operands)
        if name in ops.LOOPS:
            return self._loop(op, operands)
        if name == "cond" and arrays.is_abstract(operands[0]):
            return lax.switch(
                operands[0], [functools.partial(self.results, b) for b in op.operator.bodies], operands[1:]
            )
        if (opened := ops.body_run_by(op, operands)) is not None:
            return self.results(op.operator.bodies[opened[0]], [operands[i] for i in opened[1]])
        if name == "reduce_precision":
            return operands
        if not op.operator.bodies or name.startswith("scatter"):
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                return ops.run_retyped(op, operands, ops.wide_dtype)
        self.narrow.add(op.name)
        return self._as_it_is(op, operands)

    def _as_it_is(self, op: Op, operands: list[Any]) -> list[Any]:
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
