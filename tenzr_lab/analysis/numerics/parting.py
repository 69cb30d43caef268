"""Finding the op where compiled results part from op-by-op ones, and the kernel that it was fused into.

Returning an op's result from the whole program would change what is fused. So the program is cut off after the op
and compiled, and the cut is moved by bisection.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tenzr_lab.analysis.numerics import agreement, dataflow, faults, ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.backward import Fault
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.compat import capping
from tenzr_lab.errors import StoppedShort
from tenzr_lab.notes import Note, Wording
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Body, Op, OpId, op_at
from tenzr_lab.program.program import Program

ONLY_COMPILED = Wording("numerics", "{outputs} only when compiled, and not op by op. {cause}")
USUAL_CAUSE = (
    "The compiler fuses and reorders arithmetic, and may skip the rounding of a product; "
    "avoid cancellation and overflow, or use a wider dtype"
)
_ALL_DIGITS = 9  # Enough to tell any two float32 numbers apart.

KernelOf = Callable[[Op], str | None]


@dataclasses.dataclass(frozen=True)
class Parting:
    """The first op whose compiled result differs from its result op by op."""

    op: Op
    compiled: str
    """The op's equation at the index where the two differ most, such as `sqrt(-3.7e-09) = NaN`."""
    op_by_op: str
    origin: Op | None
    """The op that made an operand, if that differs already."""

    def describe(self, kernel_of: KernelOf, steps: Sequence[tuple[str, int]] = ()) -> str:
        op, kernel = self.op, kernel_of(self.op)
        said = f"They part at {faults.where(op.source, op, steps)}: {self.compiled} "
        said += f"{'compiled' if kernel is None else f'in the kernel {kernel}'}, but {self.op_by_op} op by op"
        if (before := self.origin) is not None:
            line = "" if before.source in (None, op.source) else f" of {before.source}"
            said += f"; the operand comes from the {before.name}{line}"
        return f"{said}. {USUAL_CAUSE}"


def only_compiled(
    run: faults.Evaluated, group: Sequence[int], fault: Fault, budget: Budget, kernel_of: KernelOf = lambda _: None
) -> Note:
    """The note on a group of outputs whose NaN or infinity is not there when the program runs op by op."""
    program, place, said = run.program, fault.place, run.describe(group)
    around = op_at(program.ops, place.op_id[:-1]) if place.op_id else run.maker_of(group[0])
    outermost = program.ops[place.op_id[0]] if place.op_id else around
    assert around is not None and outermost is not None
    parted = None
    with contextlib.suppress(StoppedShort):
        parted = locate(fault.function, fault.operands, fault.result, budget)
    if parted is None:
        cause = f"It comes out of {faults.where(around.source, around, place.steps)}. {USUAL_CAUSE}"
        return faults.at(ONLY_COMPILED, around.source, outermost, run.file, outputs=said, cause=cause)
    op = dataclasses.replace(parted.op, source=parted.op.source or around.source)
    cause = dataclasses.replace(parted, op=op).describe(kernel_of, place.steps)
    return faults.at(ONLY_COMPILED, op.source, outermost, run.file, outputs=said, cause=cause, op=op.name)


def op_by_op(function: Program | Body, inputs: Sequence[Any], budget: Budget) -> list[Any]:
    """The results as if nothing had been jitted. A loop is still compiled as a whole, as it is in eager JAX."""

    def hook(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
        budget.check()
        return ops.run_eagerly(op_id, op, operands)

    flat = dataflow.flattened(function)
    budget.check_memory(2 * dataflow.working_bytes(flat))
    return evaluate(flat, inputs, hook)


def locate(function: Program | Body, inputs: Sequence[Any], which: int, budget: Budget) -> Parting | None:
    """The op where the result with this index begins to differ. None if it does not differ under `jax.jit`."""
    flat = dataflow.flattened(function)

    def both(atoms: Sequence[Atom]) -> tuple[list[Any], list[Any]]:
        """These values computed op by op, and computed by one compiled program."""
        part = dataflow.computing(flat, atoms)
        jit = capping.Jitted if any(op.operator.has_while for op in part.ops) else jax.jit
        return op_by_op(part, inputs, budget), jit(lambda *given: evaluate(part, given))(*inputs)

    def differences(atoms: Sequence[Atom]) -> list[agreement.Difference]:
        return agreement.compare(*both(atoms))

    suspects = list(dataflow.computing(flat, [flat.results[which]]).ops)
    if not suspects or (whole := differences([flat.results[which]])[0]).agrees:
        return None
    used = {flat.results[which], *(atom for op in suspects for atom in op.inputs)}
    target, value = suspects.pop(), flat.results[which]
    while suspects := [op for op in suspects if ops.has_only_arrays(op)]:
        probe = suspects[len(suspects) // 2]
        values = [output for output in probe.outputs if output in used]
        # A NaN is followed to where it appears. The small difference that leads to it is shown as its operand.
        parted = [
            output
            for output, difference in zip(values, differences(values), strict=True)
            if (math.isinf(difference.largest) if math.isinf(whole.largest) else not difference.agrees)
        ]
        needed = set(dataflow.computing(flat, values).ops)
        suspects = [op for op in suspects if op is not probe and (op in needed) == bool(parted)]
        if parted:
            target, value = probe, parted[0]

    plain, fused = (read(side[0]) for side in both([value]))
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(plain.astype(complex) - fused.astype(complex)), nan=0.0)
        gaps = np.where(np.isnan(plain.astype(complex)) != np.isnan(fused.astype(complex)), np.inf, gaps)
    index = np.unravel_index(gaps.argmax(), gaps.shape)
    if target.primitive not in ops.ELEMENTWISE:
        said = [f"{target.name} gives {ops.number(side[index])}" for side in (fused, plain)]
        return Parting(target, said[0], said[1], None)
    before, after = ([ops.element(data, plain.shape, index) for data in side] for side in both(target.inputs))
    pairs = zip(target.inputs, before, after, strict=True)
    changed = [atom for atom, a, b in pairs if ops.number(a, _ALL_DIGITS) != ops.number(b, _ALL_DIGITS)]
    origin = dataflow.maker(flat, changed[0]) if changed else None
    return Parting(target, _equation(target, after, fused[index]), _equation(target, before, plain[index]), origin)


def _equation(op: Op, operands: Sequence[Any], result: Any) -> str:
    """An op's equation, such as `sqrt(-3.7e-09) = NaN`, with enough digits for it to be true.

    Inside a kernel an op may get operands that were never rounded. Then no printed operands give its result.
    """
    for digits in (4, _ALL_DIGITS, 17):
        shown = [np.asarray(_printed(operand, digits), operand.dtype) for operand in operands]
        if ops.number(read(op.call.bind(shown)[0])[()]) == ops.number(result):
            return ops.equation(op, operands, result, digits)
    return f"{op.name} of operands that were not rounded gives {ops.number(result)}"


def _printed(operand: Any, digits: int) -> Any:
    if ops.kind_of(operand.dtype) != "float":
        return operand
    return (complex if np.iscomplexobj(operand) else float)(ops.number(operand, digits))
