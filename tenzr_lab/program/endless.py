"""Whether a program's `while` loops may run forever, and the form of the program in which they cannot."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenzr_lab.compat import arrays, bodies, capping, control_flow, settings
from tenzr_lab.program.ir import Atom, Body, Constant, Op, Value
from tenzr_lab.program.program import Program


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CappedProgram(Program):
    """A program with one more input, the cap of each `while` loop, and one more output, what is left of the caps."""

    loops: capping.Capped

    def stage(self, *inputs: Any) -> list[Any]:
        return self.loops.stage(*inputs)


def capped(program: Program) -> CappedProgram:
    """The program with a cap on each `while` loop. Raises `capping.CannotCap` if a loop cannot have one."""
    with settings.without_recording(), settings.applied(program.settings):
        loops = capping.Capped(bodies.trace(program.stage, program.types[0], "main"))
        caps = (Value("caps", jax.typeof(np.zeros_like(loops.caps))),)
    same = program.results, program.settings, program.convention
    return CappedProgram(program.inputs + caps, program.ops, program.outputs + caps, *same, loops=loops)


def depends_on_rounding(program: Program) -> bool:
    """Whether float arithmetic affects how many rounds any `while` loop makes, or whether it runs.

    If not, the loops make the same rounds however they are compiled, so they end if they ended in the user's run.
    """
    try:
        _rounded(program, [False] * len(program.inputs), always_runs=True)
    except _DependsOnRounding:
        return True
    return False


class _DependsOnRounding(Exception):
    """Ends the walk at the first loop whose rounds can change with rounding."""


def _rounded(function: Program | Body, inputs: Sequence[bool], *, always_runs: bool) -> list[bool]:
    """For each result, whether rounding can change it. `inputs` says the same of each input.

    `always_runs` is False inside a branch that rounding can choose.
    """
    rounded: set[Atom] = {value for value, is_rounded in zip(function.inputs, inputs, strict=True) if is_rounded}
    for op in function.ops:
        operands = [atom in rounded or _may_have_changed(atom) for atom in op.inputs]
        results = _rounded_results(op, operands, always_runs)
        rounded.update(value for value, is_rounded in zip(op.outputs, results, strict=True) if is_rounded)
    return [atom in rounded or _may_have_changed(atom) for atom in function.results]


def _may_have_changed(atom: Atom) -> bool:
    """Whether an atom is a closed-over NumPy array, which the user's executable may hold an older form of."""
    return isinstance(atom, Constant) and bool(atom.aval.shape) and arrays.is_host_array(atom.data)


def _rounded_results(op: Op, operands: list[bool], always_runs: bool) -> list[bool]:
    name, inner = op.primitive, op.operator.bodies
    if not op.operator.has_while:
        return [any(operands) or _may_differ(op)] * len(op.outputs)
    if not inner:  # An exported function.
        raise _DependsOnRounding
    if name == "cond":
        branches = [_rounded(b, operands[1:], always_runs=always_runs and not operands[0]) for b in inner]
        return [operands[0] or any(results) for results in zip(*branches, strict=True)]
    if name in ("scan", "while"):
        return _rounded_by_loop(op, operands, always_runs)
    if len(inner) == 1 and len(inner[0].inputs) == len(operands) and len(inner[0].results) == len(op.outputs):
        return _rounded(inner[0], operands, always_runs=always_runs)
    for body in inner:
        _rounded(body, [any(operands)] * len(body.inputs), always_runs=always_runs)
    return [True] * len(op.outputs)


def _rounded_by_loop(op: Op, operands: list[bool], always_runs: bool) -> list[bool]:
    """`_rounded` for a loop. Its body is walked until no more of the carried values become rounded."""
    if is_scan := op.primitive == "scan":
        of_condition, (of_body, count) = 0, control_flow.scan_layout(op.call, len(operands))
    else:
        (of_condition, of_body), count = control_flow.while_layout(op.call), len(op.outputs)
    inputs, carry = operands[of_condition:], slice(of_body, of_body + count)
    while True:
        results = _rounded(op.operator.bodies[-1], inputs, always_runs=always_runs)
        if (carried := [old or new for old, new in zip(inputs[carry], results, strict=False)]) == inputs[carry]:
            break
        inputs[carry] = carried
    if not is_scan:
        (is_rounded,) = _rounded(op.operator.bodies[0], operands[:of_condition] + carried, always_runs=True)
        if is_rounded or not always_runs:
            raise _DependsOnRounding
    return carried + results[count:]


def _may_differ(op: Op) -> bool:
    """Whether an op, or one inside it, makes floats, reads a ref, or has a constant that may have changed."""
    if any(arrays.is_ref_type(atom.aval) or _may_have_changed(atom) for atom in op.inputs):
        return True
    if any(arrays.is_array_type(value.aval) and jnp.issubdtype(value.dtype, jnp.inexact) for value in op.outputs):
        return True
    return any(_may_differ(inner) for body in op.operator.bodies for inner in body.ops)
