"""The note on the first step of a loop that makes a NaN or an infinity: the op, the batch, and how the values grew."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tenzr_lab.analysis.numerics import dependence, faults, ops, parting, verdict
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.backward import Fault
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.capture.nonfinite import BadCall
from tenzr_lab.compat import jaxprs, settings, sources
from tenzr_lab.errors import StoppedShort
from tenzr_lab.notes import Note, Wording
from tenzr_lab.program.builder import Builder
from tenzr_lab.program.ir import Value, needed_for, type_text
from tenzr_lab.program.program import Program, assemble
from tenzr_lab.program.source import line_in

FIRST_BAD_STEP = Wording("numerics", "{step} is the first to make a value that is not finite: {found}. {more}")
_STEADY = "The values had not been growing before"
_GROWN = (
    "Before that, {name} grew from {first} to {last} in {steps} steps, which points to a learning rate or a step size "
    "that is too large"
)
# Sums and moving averages grow too, from 0, but slowly and not far.
_LEAST_STEPS, _LEAST_GROWTH, _LEAST_SIZE = 2, 1e3, 1e4


def note_on(calls: Sequence[BadCall], under: settings.Settings, file: str, budget: Budget) -> Note | None:
    """The note on the first of these calls whose bad values are a fault, and no mask or padding."""
    with settings.without_recording(), settings.applied(under), budget.running():
        for bad in calls:
            program = _program_of(bad, under)
            if (found := _search(program, bad, file, budget)) is not None:
                more = ". ".join(filter(None, [_odd_element(program, bad, found), _growth(program, bad)]))
                fields = {**found.fields, "step": _step(bad), "found": found.message.removesuffix("."), "more": more}
                note = FIRST_BAD_STEP.at(found.line or line_in(bad.place.stack, file), found.source, **fields)
                return dataclasses.replace(note, message=note.message.removesuffix(". "))
    return None


def _program_of(bad: BadCall, under: settings.Settings) -> Program:
    """A program of one bad call. Its values are named as in the user's function, and by type in a library's."""
    call, place, types = bad.call, bad.place, [jax.typeof(data) for data in bad.operands]
    name, jaxpr = call.params.get("name", call.primitive.name).strip("<>"), call.params.get("jaxpr")
    given = [known or type_text(aval) for known, aval in zip(bad.names, types, strict=True)]
    outputs = [f"the {type_text(aval)} result of {name}" for aval in bad.types]
    outside = (code.co_filename for code in place.stack.raw_frames()[0] if not sources.is_internal(code.co_filename))
    if bad.is_jitted and sources.is_user_file(next(outside, "")):
        given = list(own) if len(own := jaxprs.argument_names(jaxpr)) == len(given) and all(own) else given
        paths = [f"{name}(…){path.removeprefix('result')}" for path in jaxprs.result_names(jaxpr)]
        outputs = paths if len(paths) == len(outputs) else outputs
    builder, inputs = Builder(), [*map(Value, given, types)]
    results = builder.add(call, inputs, bad.types, place.source, place.traceback, place.name_stack)
    return assemble({value: value for value in inputs}, builder.ops, list(zip(outputs, results, strict=True)), under)


def _search(program: Program, bad: BadCall, file: str, budget: Budget) -> Note | None:
    outputs = [bad.results.get(index) for index in range(len(program.outputs))]
    run = faults.Evaluated(program, file, bad.operands, outputs)
    try:
        run = dataclasses.replace(run, program=verdict.repeatable(program, bad.operands, budget))
        for group, cause in faults.explain(run, list(bad.results), budget):
            if cause is not None:
                return parting.only_compiled(run, group, cause, budget) if isinstance(cause, Fault) else cause
    except StoppedShort as stopped:
        return next(iter(faults.not_searched(run, str(stopped))), None)
    return None


def _step(bad: BadCall) -> str:
    """The words for the bad step. They give the loops' own counters, if those say more than the number of steps."""
    if list(bad.counters.values()) in ([], [bad.step]):
        return f"step {bad.step} (from 0)"
    counters = ", ".join(f"{name} = {value}" for name, value in bad.counters.items())
    return f"the step with {counters}"


def _reaches(program: Program, index: int, fault: Note) -> bool:
    """Whether the op at fault computes with an input of a jitted call."""
    if len(op_id := fault.fields.get("op_id", ())) < 3 or not program.ops[0].is_call:
        return False
    body = program.ops[0].operator.bodies[0]
    read_on_the_way = {atom for op in needed_for(body.ops[op_id[2]].outputs, body.ops) for atom in op.inputs}
    return body.inputs[index] in read_on_the_way


def _odd_element(program: Program, bad: BadCall, fault: Note) -> str:
    """A sentence on an element of the batch that is far outside the range of all earlier batches, or has a new sign.

    If an index is out of bounds, that element is the integer that is furthest outside their range.
    """
    for index, (low, high) in bad.ranges.items() if bad.step > 1 else ():
        text: Callable[[Any], str]
        value, margin = program.inputs[index], 3 * (high - low)
        if fault.fields.get("trap") == "index" and getattr(value.dtype, "kind", "") in ("i", "u"):
            data, text = read(bad.operands[index]), "{:.0f}".format
            is_odd = (data == data.max()) & (data > high) | (data == data.min()) & (data < min(low, 0))
        elif ops.is_float(value) and value.dtype.kind != "c" and math.isfinite(margin):
            data, text = read(bad.operands[index]), ops.number
            has_new_sign = data <= 0 if low > 0 else (data < 0) & (low == 0)
            is_odd = (data < low - margin) | (data > high + margin) | has_new_sign
        else:
            continue
        if (count := int(is_odd.sum())) and _reaches(program, index, fault):
            at, usual = dependence.first_index(is_odd), " to ".join(dict.fromkeys(map(text, (low, high))))
            others = f" (and {count - 1:,} more of its elements are as odd)" if count > 1 else ""
            return f"In that step {value.name}{list(at)} is {text(data[at])}{others}; earlier steps had {usual}"
    return ""


def _growth(program: Program, bad: BadCall) -> str:
    """A sentence on whether a result had grown steeply. Of several, it names the smallest array, such as the loss."""
    if bad.step <= _LEAST_STEPS:
        return ""
    for index in sorted(bad.growth, key=lambda index: math.prod(program.outputs[index].shape)):
        least, steps, before, latest = bad.growth[index]
        # A sum grows with the number of steps, and one jump is no growth.
        is_steep = steps >= _LEAST_STEPS and latest > max(_LEAST_SIZE, least * max(_LEAST_GROWTH, steps**2))
        if is_steep and math.isfinite(latest) and before > 10 * least:
            name = program.outputs[index].name
            return _GROWN.format(name=name, first=ops.number(least, 2), last=ops.number(latest, 2), steps=steps)
    return _STEADY
