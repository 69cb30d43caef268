"""Judging an executable's results against the cell's, and explaining what is wrong with either.

A cell whose outputs are finite and agree pays for the one comparison. Anything is evaluated again only if an output
is not finite, the two sides differ, the bounds of its integers allow a wrap, or that was asked for.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tenzr_lab import memos, units
from tenzr_lab.analysis.numerics import agreement, faults, ops, origin, parting, rounding, windows, wraps
from tenzr_lab.analysis.numerics.agreement import Difference
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.origin import Fault
from tenzr_lab.compat import arrays, callbacks
from tenzr_lab.errors import StoppedShort
from tenzr_lab.notes import Note, Wording, attempt
from tenzr_lab.program import text
from tenzr_lab.program.builder import with_call
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Constant, Op, all_ops, count_ops, op_at
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import line_in

NOT_SEARCHED = Wording("numerics", "{outputs}. The search for where that begins stopped short, since {why}")
NOT_CHECKED = Wording("limit", "{what} stopped short, since {why}")
DISAGREES = Wording("numerics", "compiled and {other} results disagree{compiler}: {differences:list}. {cause}{kept}")
UNDECIDED = Wording(
    "limit", "compiled, {outputs:list} came out differently. Whether that is only rounding is not known, since {why}"
)
ONLY_COMPILED = Wording("numerics", "{outputs} only when compiled, and not op by op. {cause}")
# The counters of a solver or a sampler have no bound, and showing that they did not wrap would compile it again.
_MAX_OPS_IN_LOOPS = 300
_ROUNDS = (
    "The compiler fuses and reorders arithmetic, and may skip the rounding of a product; "
    "avoid cancellation and overflow, or use a wider dtype"
)


@dataclasses.dataclass(frozen=True)
class Verdict:
    agrees: bool | None
    """None if the results differ, and the program could not be evaluated again to see whether that is rounding."""
    max_abs_diff: float
    compiled_in_both: tuple[str, ...] = ()
    """The jitted functions that ran compiled on the eager side too, so that the comparison cannot see into them."""
    has_loops: bool = False
    """Eager JAX compiles a loop as a whole."""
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
class Comparison:
    """A program that has run both ways. It holds the cell's arrays."""

    program: Program
    file: str
    inputs: Sequence[Any]
    eager: Sequence[Any]
    """A result that is gone is None, on both sides."""
    compiled: Sequence[Any]
    seconds: float = 0.0
    """How long the executable ran."""
    compiler: str = ""
    """Its name and options, unless it is XLA as JAX uses it."""
    kernel_of: Callable[[Op], str | None] = lambda _: None
    """Names the kernel that an op was fused into."""
    is_stale: bool = False
    """Whether a `stale` note says that the code ran an old executable, whose constants or settings may be others."""


def judge(both: Comparison, budget: Budget, *, op_by_op: bool = False, search: bool = True) -> Verdict:
    """`op_by_op` opens jitted functions for the comparison. `search` looks for the ops to blame."""
    program, found = both.program, list[Note]()
    differences = agreement.compare(both.eager, both.compiled)
    bad = [index for index, difference in enumerate(differences) if not difference.is_finite]
    jitted, has_loops, in_loops = _calls_and_loops(program)
    reference, is_opened, is_only_compiled, is_decided = both.eager, False, False, True
    wrong = apart = [index for index, difference in enumerate(differences) if not difference.agrees]
    may_wrap = False
    with attempt("bounding the integers", found):
        is_worth_it = bool(bad) or in_loops < _MAX_OPS_IN_LOOPS or budget.is_asked
        may_wrap = search and is_worth_it and wraps.may_wrap(program, both.inputs, both.eager)
    if (search and bad) or may_wrap or apart or (op_by_op and jitted):
        with budget.running():
            if search and (bad or may_wrap):
                with attempt("looking for where a NaN or an overflow begins", found):
                    is_only_compiled = _search(both, bad, may_wrap, budget, found)
            if op_by_op and jitted and not apart and not is_only_compiled:
                with _unless_stopped("the comparison op by op", found):
                    reference = parting.op_by_op(_repeatable(both, budget), both.inputs, budget)
                    differences, is_opened = agreement.compare(reference, both.compiled), True
                    wrong = apart = [index for index, difference in enumerate(differences) if not difference.agrees]
            if apart and both.is_stale and not is_opened:
                is_decided = False
            elif apart:
                wrong, is_decided = _worse(both, reference, differences, apart, budget, found)
            if wrong and is_decided:
                found.insert(0, _disagreement(both, differences, wrong, is_opened, budget if search else None, found))
    return Verdict(
        agrees=not wrong and not is_only_compiled if is_decided or is_only_compiled else None,
        max_abs_diff=math.inf if is_only_compiled else max((d.largest for d in differences), default=0.0),
        compiled_in_both=() if is_opened or is_only_compiled else jitted,
        has_loops=has_loops,
        is_op_by_op=is_opened or is_only_compiled,
        sensitive=tuple(program.outputs[index].name for index in apart if index not in wrong),
        differing=tuple(program.outputs[index].name for index in wrong),
        is_finite=not bad,
        notes=tuple(found),
    )


@memos.by_identity
def _calls_and_loops(program: Program) -> tuple[tuple[str, ...], bool, int]:
    """The jitted functions that it calls, whether it has a loop outside them, and how many ops all its loops have."""
    jitted = tuple(dict.fromkeys(text.title(op.operator.bodies[0]) for op in program.ops if ops.is_jitted(op)))
    in_loops = count_ops(op for op in all_ops(program.ops) if ops.primitive(op) in ops.LOOPS)
    return jitted, any(ops.primitive(op) in ops.LOOPS for op in program.ops), in_loops


def _worse(
    both: Comparison,
    reference: Sequence[Any],
    differences: Sequence[Difference],
    apart: list[int],
    budget: Budget,
    found: list[Note],
) -> tuple[list[int], bool]:
    """The outputs that differ by more than rounding, and whether that could be decided."""
    with attempt("telling rounding from a real difference", found):
        try:
            pairs = {index: (reference[index], both.compiled[index]) for index in apart}
            return rounding.worse(_repeatable(both, budget), both.inputs, pairs, budget), True
        except StoppedShort as stopped:
            if certain := [index for index in apart if math.isinf(differences[index].largest)]:
                return certain, True
            names = [both.program.outputs[index].name for index in apart]
            line = _line_of_output(both.program, apart[0], both.file)
            found.append(UNDECIDED.at(line, outputs=names, why=str(stopped)))
    return apart, False


def unsearched(
    program: Program, inputs: Sequence[Any], outputs: Sequence[Any | None], file: str, why: str
) -> list[Note]:
    """The note on outputs that are not finite, if the program cannot be evaluated again. One that is gone is None."""
    bad = [index for index, data in enumerate(outputs) if data is not None and not agreement.is_finite(data)]
    return _not_searched(program, inputs, outputs, faults.to_explain(program, outputs, bad), file, why)


def _not_searched(
    program: Program, inputs: Sequence[Any], outputs: Sequence[Any], bad: Sequence[int], file: str, why: str
) -> list[Note]:
    if not bad:
        return []
    said = faults.describe_outputs([program.outputs[index].name for index in bad], [outputs[index] for index in bad])
    if said.endswith(("has infinity", "have infinity")) and faults.has_written_infinity(program, inputs):
        return []  # It is likely to be a mask.
    return [NOT_SEARCHED.at(_line_of_output(program, bad[0], file), outputs=said, why=why)]


def repeatable(program: Program, inputs: Sequence[Any], seconds: float, budget: Budget) -> Program:
    """The program to evaluate again, without the checks of `equinox.error_if`, which passed in the code's own run.

    Raises:
        StoppedShort: A program that takes this long may not be evaluated again.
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
    return repeatable(both.program, (*both.inputs, *both.eager), both.seconds, budget)


@contextlib.contextmanager
def _unless_stopped(what: str, found: list[Note]) -> Iterator[None]:
    with attempt(what, found):
        try:
            yield
        except StoppedShort as stopped:
            found.append(NOT_CHECKED.at(None, what=what, why=str(stopped)))


def _search(both: Comparison, bad: list[int], may_wrap: bool, budget: Budget, found: list[Note]) -> bool:
    """Adds the notes on NaN, infinities and wraps. Returns whether a NaN is there only because of compiling."""
    program, is_only_compiled = both.program, False
    left = faults.to_explain(program, both.eager, bad)
    try:
        both = dataclasses.replace(both, program=(program := _repeatable(both, budget)))
        if (in_a_window := _search_by_rows(both, left, may_wrap, budget)) is not None:
            found += in_a_window
            return False
        if may_wrap and origin.has_wrapped(program, both.inputs, budget):
            arguments = program, both.inputs, both.eager
            if left and (note := faults.explain_wrap(*arguments, left, both.file, budget)) is not None:
                found.append(note)
                return False
            found += filter(None, [faults.explain_wrap(*arguments, [], both.file, budget)])
        for group, cause in faults.explain(program, both.inputs, both.eager, left, both.file, budget) if left else ():
            if isinstance(cause, Fault):
                is_only_compiled, cause = True, only_compiled(both, group, cause, budget)
            found += filter(None, [cause])
            left = [index for index in left if index not in group]
    except StoppedShort as stopped:
        found += _not_searched(program, both.inputs, both.eager, left, both.file, str(stopped))
    return is_only_compiled


def _search_by_rows(both: Comparison, bad: list[int], may_wrap: bool, budget: Budget) -> list[Note] | None:
    """The note on the first fault in a huge array. None if the program must be searched as a whole."""
    whole, wanted = both.program, bad or list(range(len(both.program.outputs)))
    for program, inputs, first_row in windows.of(whole, both.inputs, wanted) if bad or may_wrap else ():
        budget.check()
        outputs = evaluate(program, inputs, ops.run_eagerly)
        spoilt = [index for index, data in enumerate(outputs) if not agreement.is_finite(data)] if bad else []
        arguments = program, inputs, outputs, spoilt, both.file, budget, first_row
        is_wrapped = may_wrap and (spoilt or not bad) and origin.has_wrapped(program, inputs, budget)
        if is_wrapped and (note := faults.explain_wrap(*arguments)) is not None:
            return [note]
        for _, cause in faults.explain(*arguments) if spoilt else ():
            if isinstance(cause, Note) and "name" in cause.fields:  # Its count is of the whole input.
                index = [value.name for value in whole.inputs].index(cause.fields["name"])
                return [faults.came_in(whole, index, both.inputs[index], cause.fields["outputs"], both.file)]
            if isinstance(cause, Note):
                return [cause]
    return None


def only_compiled(both: Comparison, group: Sequence[int], fault: Fault, budget: Budget) -> Note:
    program, place = both.program, fault.place
    said = faults.describe_outputs([program.outputs[index].name for index in group], [both.eager[i] for i in group])
    around = op_at(program.ops, place.op_id[:-1]) if place.op_id else _maker(program, group[0])
    outermost = program.ops[place.op_id[0]] if place.op_id else around
    assert around is not None and outermost is not None
    parted = None
    with contextlib.suppress(StoppedShort):
        parted = parting.locate(fault.function, fault.operands, fault.result, budget)
    if parted is None:
        cause = f"It comes out of {faults.where(around.source, around, place.steps)}. {_ROUNDS}"
        return faults.at(ONLY_COMPILED, around.source, outermost, both.file, outputs=said, cause=cause)
    source = parted.op.source or around.source
    cause = _parting_text(
        both, dataclasses.replace(parted, op=dataclasses.replace(parted.op, source=source)), place.steps
    )
    return faults.at(ONLY_COMPILED, source, outermost, both.file, outputs=said, cause=cause, op=parted.op.name)


def _parting_text(both: Comparison, parted: parting.Parting, steps: Sequence[tuple[str, int]] = ()) -> str:
    op, kernel = parted.op, both.kernel_of(parted.op)
    said = f"They part at {faults.where(op.source, op, steps)}: {parted.compiled} "
    said += f"{'compiled' if kernel is None else f'in the kernel {kernel}'}, but {parted.op_by_op} op by op"
    if (before := parted.origin) is not None:
        line = "" if before.source in (None, op.source) else f" of {before.source}"
        said += f"; the operand comes from the {before.name}{line}"
    return f"{said}. {_ROUNDS}"


def _disagreement(
    both: Comparison,
    differences: Sequence[Difference],
    wrong: list[int],
    is_opened: bool,
    budget: Budget | None,
    found: list[Note],
) -> Note:
    """With a budget, the note names the op where the two sides part."""
    program, parted = both.program, None

    def says(index: int) -> str:
        name, difference = program.outputs[index].name, differences[index]
        if math.isinf(difference.largest):
            return f"{name} has NaN or infinity in other places"
        assert difference.example is not None
        at, own, compiled = difference.example
        element = f"{name}[{', '.join(map(str, at))}]" if at else name
        others = f" (and {units.count(difference.apart - 1, 'more element')})" if difference.apart > 1 else ""
        return f"{element} is {ops.number(compiled, 6)} compiled, and {ops.number(own, 6)} otherwise{others}"

    if budget is not None and not both.compiler and not found:
        with _unless_stopped("the search for the op where they part", found):
            parted = parting.locate(_repeatable(both, budget), both.inputs, wrong[0], budget)
    cause, every = _ROUNDS if parted is None else _parting_text(both, parted), all_ops(program.ops)
    if len(program.ops) > 200 or any(ops.primitive(op) in ops.LOOPS for op in every):
        cause += ". An iteration can amplify such rounding, or stop at another step"
    constants = (atom for op in every for atom in op.inputs if isinstance(atom, Constant))
    if parted is None and any(atom.aval.shape and arrays.is_host_array(atom.data) for atom in constants):
        cause += ". Or a NumPy array that a jitted function closes over has changed since JAX compiled that"
    fields = {
        "other": "op-by-op" if is_opened else "the cell's own" if any(map(ops.is_jitted, program.ops)) else "eager",
        "compiler": both.compiler and f" with {both.compiler}",
        "differences": [*map(says, wrong)],
        "cause": cause,
        "kept": "" if is_opened else ". Your variables keep the results of your own run",
    }
    if parted is None or (outermost := _maker(program, wrong[0])) is None:
        return DISAGREES.at(_line_of_output(program, wrong[0], both.file), **fields)
    return faults.at(DISAGREES, parted.op.source, outermost, both.file, op=parted.op.name, **fields)


def _maker(program: Program, index: int) -> Op | None:
    return next((op for op in program.ops if program.results[index] in op.outputs), None)


def _line_of_output(program: Program, index: int, file: str) -> int | None:
    return None if (op := _maker(program, index)) is None else line_in(op.traceback, file)
