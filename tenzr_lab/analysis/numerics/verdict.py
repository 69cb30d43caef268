"""Judging an executable's results against the cell's, and explaining what is wrong with either.

A cell whose outputs are finite and agree pays for the one comparison. Anything is evaluated again only if an output
is not finite, the two sides differ, the bounds of its integers allow a wrap, or that was asked for.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tenzr_lab import memos, units
from tenzr_lab.analysis.explorer import fusion
from tenzr_lab.analysis.numerics import agreement, faults, ops, parting, rounding, windows, wrap_search, wraps
from tenzr_lab.analysis.numerics.agreement import Difference
from tenzr_lab.analysis.numerics.backward import Fault
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.part import Part
from tenzr_lab.compat import arrays, callbacks
from tenzr_lab.errors import StoppedShort
from tenzr_lab.notes import Note, Wording, attempt
from tenzr_lab.program import text
from tenzr_lab.program.builder import with_call
from tenzr_lab.program.ir import Constant, Op, all_ops, count_ops
from tenzr_lab.program.program import Program

NOT_CHECKED = Wording("limit", "{what} stopped short, since {why}")
DISAGREES = Wording("numerics", "compiled and {other} results disagree{compiler}: {differences:list}. {cause}{kept}")
UNDECIDED = Wording(
    "limit", "compiled, {outputs:list} came out differently. Whether that is only rounding is not known, since {why}"
)
# The counters of a solver or a sampler have no bound, and showing that they did not wrap would compile it again.
# So from this many ops in loops, a wrap is looked for only if that was asked for, or if there is a NaN.
_MAX_OPS_IN_LOOPS = 300


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether an executable's results agree with the cell's, and what was compared."""

    agrees: bool | None
    """None if the results differ, and the program could not be evaluated again to see whether that is rounding."""
    max_abs_diff: float
    compiled_in_both: tuple[str, ...] = ()
    """The jitted functions that ran compiled on the eager side too, so that the comparison cannot see into them."""
    has_loops: bool = False
    """Whether the program has a loop. Eager JAX compiles a loop as a whole, so it ran compiled on both sides."""
    is_op_by_op: bool = False
    """Whether jitted functions were opened, and evaluated op by op."""
    sensitive: tuple[str, ...] = ()
    """The outputs that differ, but are no further from float64 when compiled."""
    differing: tuple[str, ...] = ()
    """The other outputs that differ."""
    is_finite: bool = True
    is_compared: bool = True
    """False if the executable did not run, or is the very one that the code ran."""
    notes: tuple[Note, ...] = ()


@dataclasses.dataclass(frozen=True)
class Comparison(faults.Evaluated):
    """A part's program that has run both ways. Its `outputs` are the eager results."""

    part: Part
    compiled: Sequence[Any]
    seconds: float
    """How long the executable ran."""
    is_stale: bool
    """Whether a `stale` note says that the code ran an old executable, whose constants or settings may be others."""

    @functools.cached_property
    def _kernels(self) -> Sequence[fusion.Kernel]:
        return fusion.analyse(self.part).kernels if self.part.hlo else ()

    def kernel_of(self, op: Op) -> str | None:
        """The name of the kernel that an op was fused into."""
        near = [kernel for kernel in self._kernels if op.source in kernel.sources]
        named = [kernel for kernel in near if op.name in kernel.ops] or (near if len(near) == 1 else [])
        return named[0].name if named else None


def judge(both: Comparison, budget: Budget, *, op_by_op: bool, search: bool) -> Verdict:
    """The verdict on a comparison. `op_by_op` opens jitted functions for it, and `search` looks for ops to blame."""
    program, found = both.program, list[Note]()
    differences = agreement.compare(both.outputs, both.compiled)
    bad = [index for index, difference in enumerate(differences) if not difference.is_finite]
    jitted, has_loops, in_loops = _calls_and_loops(program)
    reference, is_opened, is_only_compiled, is_decided = both.outputs, False, False, True
    wrong = apart = _apart(differences)
    may_wrap = False
    with attempt("bounding the integers", found):
        is_worth_it = bool(bad) or in_loops < _MAX_OPS_IN_LOOPS or budget.is_asked
        may_wrap = search and is_worth_it and wraps.may_wrap(program, both.inputs, both.outputs)
    if (search and bad) or may_wrap or apart or (op_by_op and jitted):
        with budget.running():
            if search and (bad or may_wrap):
                with attempt("looking for where a NaN or an overflow begins", found):
                    is_only_compiled = _search(both, bad, may_wrap, budget, found)
            if op_by_op and jitted and not apart and not is_only_compiled:
                with _unless_stopped("the comparison op by op", found):
                    reference = parting.op_by_op(_repeatable(both, budget), both.inputs, budget)
                    differences, is_opened = agreement.compare(reference, both.compiled), True
                    wrong = apart = _apart(differences)
            if apart and both.is_stale and not is_opened:
                is_decided = False
            elif apart:
                wrong, is_decided = _worse(both, reference, differences, budget, found)
            if wrong and is_decided:
                found.insert(0, _disagreement(both, differences, wrong, is_opened, budget if search else None, found))
    agrees = not wrong if is_decided else None
    return Verdict(
        agrees=False if is_only_compiled else agrees,
        max_abs_diff=math.inf if is_only_compiled else max((d.largest for d in differences), default=0.0),
        compiled_in_both=() if is_opened or is_only_compiled else jitted,
        has_loops=has_loops,
        is_op_by_op=is_opened or is_only_compiled,
        sensitive=tuple(both.names(index for index in apart if index not in wrong)),
        differing=tuple(both.names(wrong)),
        is_finite=not bad,
        notes=tuple(found),
    )


def _apart(differences: Sequence[Difference]) -> list[int]:
    return [index for index, difference in enumerate(differences) if not difference.agrees]


@memos.by_identity
def _calls_and_loops(program: Program) -> tuple[tuple[str, ...], bool, int]:
    """A program's jitted functions, whether it has a loop outside them, and how many ops all its loops have."""
    jitted = tuple(dict.fromkeys(text.title(op.operator.bodies[0]) for op in program.ops if ops.is_jitted(op)))
    in_loops = count_ops(op for op in all_ops(program.ops) if op.primitive in ops.LOOPS)
    return jitted, any(op.primitive in ops.LOOPS for op in program.ops), in_loops


def _worse(
    both: Comparison, reference: Sequence[Any], differences: Sequence[Difference], budget: Budget, found: list[Note]
) -> tuple[list[int], bool]:
    """The outputs that differ by more than rounding, and whether that could be decided."""
    apart = _apart(differences)
    with attempt("telling rounding from a real difference", found):
        try:
            pairs = {index: (reference[index], both.compiled[index]) for index in apart}
            return rounding.worse(_repeatable(both, budget), both.inputs, pairs, budget), True
        except StoppedShort as stopped:
            if certain := [index for index in apart if math.isinf(differences[index].largest)]:
                return certain, True
            found.append(UNDECIDED.at(both.line_of(apart[0]), outputs=both.names(apart), why=str(stopped)))
    return apart, False


def repeatable(program: Program, inputs: Sequence[Any], budget: Budget, seconds: float = 0.0) -> Program:
    """The program to evaluate again, without the checks of `equinox.error_if`, which passed in the code's own run.

    Raises:
        StoppedShort: The program has effects, its inputs are out of reach, or `seconds` do not fit in the budget.
    """
    if program.effects:
        program = dataclasses.replace(program, ops=tuple(with_call(op, callbacks.without_checks) for op in program.ops))
    if effects := sorted(program.effects):
        raise StoppedShort(f"evaluating it again would repeat {units.listing(effects)}")
    if any(map(arrays.is_deleted, inputs)):
        raise StoppedShort("its inputs were too large to keep; --show numerics keeps a copy of them")
    if any(map(arrays.spans_processes, inputs)):
        raise StoppedShort("its arrays are spread over several processes")
    budget.check(seconds)
    return program


def _repeatable(both: Comparison, budget: Budget) -> Program:
    return repeatable(both.program, (*both.inputs, *both.outputs), budget, both.seconds)


@contextlib.contextmanager
def _unless_stopped(what: str, found: list[Note]) -> Iterator[None]:
    """`attempt`, with a note of its own if the budget runs out."""
    with attempt(what, found):
        try:
            yield
        except StoppedShort as stopped:
            found.append(NOT_CHECKED.at(None, what=what, why=str(stopped)))


def _search(both: Comparison, bad: list[int], may_wrap: bool, budget: Budget, found: list[Note]) -> bool:
    """Adds the notes on NaN, infinities and wraps. Returns whether a NaN is there only because of compiling."""
    left, is_only_compiled = faults.to_explain(both.program, {index: both.outputs[index] for index in bad}), False
    try:
        both = dataclasses.replace(both, program=_repeatable(both, budget))
        if (left or may_wrap) and (note := windows.search(both, left, may_wrap, budget)) is not None:
            found.append(note)
            return False
        if may_wrap and wrap_search.has_wrapped(both.program, both.inputs, budget):
            if left and (note := faults.explain_wrap(both, left, budget)) is not None:
                found.append(note)
                return False
            found += filter(None, [faults.explain_wrap(both, [], budget)])
        for group, cause in faults.explain(both, left, budget):
            if isinstance(cause, Fault):
                is_only_compiled, cause = True, parting.only_compiled(both, group, cause, budget, both.kernel_of)
            found += filter(None, [cause])
            left = [index for index in left if index not in group]
    except StoppedShort as stopped:
        found += faults.not_searched(both, str(stopped), left)
    return is_only_compiled


def _disagreement(
    both: Comparison,
    differences: Sequence[Difference],
    wrong: list[int],
    is_opened: bool,
    budget: Budget | None,
    found: list[Note],
) -> Note:
    """The note on the outputs that are `wrong`. With a budget, it names the op where the two sides part."""
    program, parted = both.program, None
    compiler = " ".join(both.part.choice.label).strip()
    is_plain_xla = compiler in ("", "xla")

    def describe(index: int) -> str:
        name, difference = program.outputs[index].name, differences[index]
        if math.isinf(difference.largest):
            return f"{name} has NaN or infinity in other places"
        assert difference.example is not None
        at, own, compiled = difference.example
        element = f"{name}[{', '.join(map(str, at))}]" if at else name
        others = f" (and {units.count(difference.apart - 1, 'more element')})" if difference.apart > 1 else ""
        return f"{element} is {ops.number(compiled, 6)} compiled, and {ops.number(own, 6)} otherwise{others}"

    if budget is not None and is_plain_xla and not found:
        with _unless_stopped("the search for the op where they part", found):
            parted = parting.locate(_repeatable(both, budget), both.inputs, wrong[0], budget)
    cause = parting.USUAL_CAUSE if parted is None else parted.describe(both.kernel_of)
    every = all_ops(program.ops)
    if len(program.ops) > 200 or any(op.primitive in ops.LOOPS for op in every):
        cause += ". An iteration can amplify such rounding, or stop at another step"
    constants = (atom for op in every for atom in op.inputs if isinstance(atom, Constant))
    if parted is None and any(atom.aval.shape and arrays.is_host_array(atom.data) for atom in constants):
        cause += ". Or a NumPy array that a jitted function closes over has changed since JAX compiled that"
    fields = {
        "other": "op-by-op" if is_opened else "the cell's own" if any(map(ops.is_jitted, program.ops)) else "eager",
        "compiler": "" if is_plain_xla else f" with {compiler}",
        "differences": [*map(describe, wrong)],
        "cause": cause,
        "kept": "" if is_opened else ". Your variables keep the results of your own run",
    }
    if parted is None or (outermost := both.maker_of(wrong[0])) is None:
        return DISAGREES.at(both.line_of(wrong[0]), **fields)
    return faults.at(DISAGREES, parted.op.source, outermost, both.file, op=parted.op.name, **fields)
