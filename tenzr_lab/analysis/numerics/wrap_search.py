"""The search for the ops whose wrapped integer reaches an output."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tenzr_lab.analysis.numerics import dataflow, dependence, ops, wraps
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.backward import BodyRun, Fault, Search, Visit
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.dependence import Mask, first_index, intersection
from tenzr_lab.analysis.numerics.loops import NEVER, Runner, SearchedLoop, loop_of
from tenzr_lab.program.evaluate import evaluate, run
from tenzr_lab.program.ir import Atom, Body, Op, OpId
from tenzr_lab.program.program import Program


class WrapSearch(Search):
    """Follows every element that the masked ones were computed from, since a wrapped integer looks like any other."""

    def _forward(self, function: Program | Body, inputs: Sequence[Any]) -> tuple[dict[int, Any], list[Any]]:
        self._suspects = _after_arithmetic(function, function.inputs if isinstance(function, Body) else ())
        return super()._forward(function, inputs)

    def _keeps(self, op: Op, results: Sequence[Any]) -> bool:
        return not self._suspects.isdisjoint(op.outputs)

    def _through(self, visit: Visit) -> list[Mask]:
        function, place, op, operands, results, masks = visit
        if wraps.is_deliberate(op) or not ops.has_only_arrays(op):
            return [None] * len(operands)
        if wraps.is_watched(function, op):
            exact = np.asarray(wraps.exact_result(op, operands))
            if (wrapped := intersection(masks[0], wraps.wrapped(op, exact, read(results[0])))) is not None:
                self.trail.faults.append(Fault("computed", place, function, operands, exact, first_index(wrapped)))
        is_worth_opening = op.name == "_where" or wraps.has_arithmetic(op) or any(map(ops.is_signed, op.outputs))
        found = self._into_body(visit) if is_worth_opening else None
        return dependence.of_operands(op, operands, masks) if found is None else found

    def _through_loop(self, loop: SearchedLoop, operands: list[Any], masks: list[Mask], place: BodyRun) -> list[Mask]:
        # The body's results that the masked ones depend on, in this step or through the carry in a later one.
        reaching = {which for which, mask in enumerate(masks) if mask is not None}
        for _ in loop.carried:
            part = dataflow.computing(loop.body, [loop.body.results[which] for which in reaching])
            used = {*part.results, *(atom for op in part.ops for atom in op.inputs)}
            if reaching >= (more := {i for i, value in enumerate(loop.body.inputs[loop.carry]) if value in used}):
                break
            reaching |= more

        def watch(first: Any, step: Any, inputs: list[Any], _: list[Any]) -> Any:
            """The first step in which a wrapped integer reaches one of those results."""
            return jnp.where(_is_any_tainted(loop.body, inputs, reaching), jnp.minimum(first, step), first)

        if wraps.has_arithmetic(loop.op):
            runner = Runner(loop, operands, self._budget, watch=watch, purpose=frozenset(reaching))
            if (step := int(runner.until(NEVER, np.int32(NEVER))[2])) != NEVER:
                inputs = loop.inputs_at(operands, step, runner.until(step, np.int32(NEVER))[1])
                shapes = enumerate(atom.aval.shape for atom in loop.body.results)
                whole = [dependence.everything(shape) if which in reaching else None for which, shape in shapes]
                self.follow(loop.body, inputs, whole, place.in_step(loop, step))
        return [dependence.everything(atom.aval.shape) for atom in loop.op.inputs]


def _after_arithmetic(function: Program | Body, inputs: Sequence[Atom] = ()) -> set[Atom]:
    """The values that come from integer arithmetic, or from these inputs."""
    computed = (value for op in function.ops if wraps.has_arithmetic(op) for value in op.outputs)
    return dataflow.downstream(function, (*inputs, *computed))


def has_wrapped(program: Program, inputs: Sequence[Any], budget: Budget) -> bool:
    """Whether a wrapped integer gets as far as a float or an output. Only what the integers need is evaluated."""
    flat = dataflow.flattened(program)
    is_integer = {op: wraps.has_arithmetic(op) or all(map(ops.is_signed, op.outputs)) for op in flat.ops}
    leaving = {*flat.results, *(atom for op in flat.ops if not is_integer[op] for atom in op.inputs)}
    leaving &= _after_arithmetic(flat)
    last = [value for op in flat.ops if is_integer[op] for value in op.outputs if value in leaving]
    search, masks = WrapSearch(budget), [dependence.everything(value.shape) for value in last]
    search.follow(dataflow.computing(flat, last), inputs, masks, BodyRun())
    return bool(search.trail.faults)


def _is_any_tainted(body: Body, inputs: Sequence[Any], among: Collection[int] | None = None) -> Any:
    """Whether any result of a body, or any with these indices, comes from an integer that wraps in the body.

    Unlike the search, this can be staged, so it can watch every step of a compiled loop.
    """
    taints = _tainted(body, inputs, [False] * len(inputs))
    chosen = taints if among is None else [taints[which] for which in among]
    return jnp.any(jnp.array([*map(jnp.any, chosen)], bool))


def _tainted(body: Body, inputs: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """The taint of each result of a body: which elements come from a wrap. `given` has the inputs' taints."""
    taints: dict[Atom, Any] = dict(zip(body.inputs, given, strict=True))

    def hook(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
        results = run(op_id, op, operands)
        found = _taints_of(op, operands, [taints.get(atom, False) for atom in op.inputs])
        if wraps.is_watched(body, op):
            found = [found[0] | wraps.wrapped(op, wraps.exact_result(op, operands), results[0])]
        taints.update(zip(op.outputs, found, strict=True))
        return results

    evaluate(body, inputs, hook)
    return [taints.get(atom, False) for atom in body.results]


def _taints_of(op: Op, operands: list[Any], taints: list[Any]) -> list[Any]:
    """The taints that an op passes on. Each is False, or an array of bools that broadcasts to its value's shape."""
    name = op.primitive
    wraps_inside = bool(op.operator.bodies) and wraps.has_arithmetic(op)
    if wraps.is_deliberate(op) or (all(taint is False for taint in taints) and not wraps_inside):
        return [False] * len(op.outputs)
    if name in ("jit", "remat2"):
        return _tainted(op.operator.bodies[0], operands, taints)
    if name == "select_n":
        return [taints[0] | lax.select_n(operands[0], *(jnp.broadcast_to(t, op.shape or ()) for t in taints[1:]))]
    if name in ops.ELEMENTWISE:
        return [functools.reduce(jnp.logical_or, taints)]
    found = [jnp.any(taint) for taint in taints]
    if name == "cond":
        branches = [functools.partial(_is_any_tainted, body) for body in op.operator.bodies]
        found.append(lax.switch(operands[0], branches, operands[1:]))
    elif name in ops.LOOPS:
        loop = loop_of(op)

        def watch(seen: Any, _: Any, inputs: list[Any], __: list[Any]) -> Any:
            return seen | _is_any_tainted(loop.body, inputs)

        found.append(loop.advance(operands, loop.start(operands, np.False_), NEVER, watch=watch)[2])
    return [jnp.any(jnp.array(found, bool))] * len(op.outputs)
