"""Making a program of exactly one jitted call, so that JAX's executable serves it and nothing is compiled again.

A small cell is compiled whole, since comparing that with the code as written is the point of the report. Compiling a
model's step again takes seconds, and tells nothing that JAX's own executable does not.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tenzr_lab.cache import borrowing
from tenzr_lab.capture import building
from tenzr_lab.capture.kinds import LARGE_OPS
from tenzr_lab.capture.record import Record, Replay, SeenCalls, Stretch
from tenzr_lab.compat import arrays, jaxprs, settings
from tenzr_lab.compat.jaxprs import Call, Jaxpr
from tenzr_lab.compat.profiling import ProfiledCalls
from tenzr_lab.notes import Wording
from tenzr_lab.program import text
from tenzr_lab.program.builder import body_of
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Body, Constant, Op, Step, Value, count_ops, needed_for
from tenzr_lab.program.source import line_in

_MAX_CALLS = 3  # Each call that is taken out of the code becomes a part of the report.
_MAX_NUMBERS = 32  # In JAX's form each number is an input, so a small call with more numbers is compiled anew.
_MAX_BYTES = 64 * 10**6  # The most memory to spend on computing a call's dropped operands again.

_NOT_WHOLE = Wording(
    "limit",
    "JAX has compiled {functions:list} already, so the report is of that code alone. To compile it again as one "
    "program with the rest of {what}, add --compile-budget 60s",
    leaves_work_out=True,
)


def only_call(record: Record) -> Op | None:
    """The call of a jitted function, if the record's program is that and nothing else."""
    found = () if record.program is None else record.program.ops
    return found[0] if len(found) == 1 and jaxprs.is_jitted_by_user(found[0].call) else None


def is_large(op: Op) -> bool:
    return jaxprs.is_jitted_by_user(op.call) and count_ops([op]) >= LARGE_OPS


def as_jax_compiled(record: Record, file: str, *, may_split: bool) -> list[Record]:
    """The record, with its one call in the form that JAX compiled; or a record for each of its large calls.

    With `may_split` off, a record of several ops stays as it is.
    """
    if (program := record.program) is None or record.spans_processes or record.is_stale:
        return [record]
    data: dict[Atom, Any] = dict(zip(program.inputs, record.inputs, strict=True))
    data.update(zip(program.results, record.outputs, strict=False))

    def is_costly(op: Op) -> bool:
        """Whether compiling a call with the other ops would be slow, or useless since its inputs are gone."""
        if not jaxprs.is_jitted_by_user(op.call):
            return False
        return is_large(op) or any(arrays.is_deleted(data.get(atom)) for atom in op.inputs)

    if (op := only_call(record)) is not None:
        numbers = sum(isinstance(atom, Constant) for atom in op.inputs)
        is_all_kept = set(op.outputs) == set(program.results)
        if is_all_kept and (numbers < _MAX_NUMBERS or is_large(op)):
            return [_of_call(record, op, data)]
        if may_split and is_costly(op):
            return [_taken_out(record, op, data)]
    costly = [op for op in program.ops if may_split and is_costly(op)]
    if not costly:
        return [record]
    repeats = collections.Counter(op.operator.digest for op in costly)
    first = list({op.operator.digest: op for op in reversed(costly)}.values())
    chosen = sorted(first, key=lambda op: -count_ops([op]) * repeats[op.operator.digest])[:_MAX_CALLS]
    functions = list(dict.fromkeys(op.name for op in chosen))
    what = "the iteration" if record.is_iteration else "the code"
    note = _NOT_WHOLE.at(line_in(chosen[0].traceback, file), functions=functions, what=what)
    found = []
    for op in sorted(chosen, key=program.ops.index):
        times, line = record.stretch.repeats * repeats[op.operator.digest], line_in(op.traceback, file)
        label = op.name + (" (backward)" if "transpose" in op.name_stack.transforms else "")
        seconds = record.stretch.seconds * count_ops([op]) * repeats[op.operator.digest] / count_ops(costly)
        if times_seen := seen_of(record, op).seconds:
            seconds = times * sum(times_seen) / len(times_seen)
        found.append(
            dataclasses.replace(
                _taken_out(record, op, data),
                notes=(*record.notes, note) if op is chosen[0] else (),
                partial="the program is one call of the code",
                stretch=Stretch(label if line is None else f"{label} at line {line}", times, seconds),
                whole=record if op is chosen[0] else Record(None),
            )
        )
    return found


def _taken_out(record: Record, op: Op, data: Mapping[Atom, Any]) -> Record:
    """The record of one call of longer code. The code's own calls are not made again for it."""
    alone = _of_call(record, op, {**data, **_recomputed(record, op, data)})
    assert alone.program is not None
    steps = [Step(each.call, each.inputs, each.outputs) for each in alone.program.ops]
    inputs = dict(zip(alone.program.inputs, alone.inputs, strict=True))
    return dataclasses.replace(alone, replay=Replay(inputs, steps, alone.program.results, is_traced=True), whole=record)


def _recomputed(record: Record, op: Op, data: Mapping[Atom, Any]) -> dict[Atom, Any]:
    """The operands that the code dropped, such as a slice of its data, if a few small ops make them again."""
    program = record.program
    assert program is not None
    gone = [atom for atom in op.inputs if isinstance(atom, Value) and data.get(atom) is None]
    if (profiled := seen_of(record, op).profiled) is not None and profiled.operands and not record.is_iteration:
        return {atom: copy for atom, copy in zip(op.inputs, profiled.operands, strict=True) if atom in gone}
    small = [each for each in program.ops if not (each.operator.effects or each.operator.has_while or is_large(each))]
    making = Body("", program.inputs, tuple(needed_for(gone, small)), tuple(gone), "", 0)
    known = {*program.inputs, *(value for each in making.ops for value in each.outputs)}
    needed = {*gone, *(atom for each in making.ops for atom in each.inputs if isinstance(atom, Value))}
    if not gone or not needed <= known:
        return {}
    given = (data.get(atom) for each in making.ops for atom in each.inputs)
    if any(map(arrays.is_deleted, given)) or sum(v.nbytes for each in making.ops for v in each.outputs) > _MAX_BYTES:
        return {}
    with settings.without_recording(), settings.applied(program.settings):
        return dict(zip(gone, evaluate(making, record.inputs), strict=True))


def _of_call(record: Record, op: Op, data: Mapping[Atom, Any]) -> Record:
    """A record whose inputs are the operands that the call reads, and whose outputs are all of its results."""
    program = record.program
    assert program is not None
    call, is_read = jaxprs.without_unused(op.call)
    if call is op.call and (program.inputs, program.ops, program.results) == (op.inputs, (op,), op.outputs):
        return record
    parameters = op.operator.bodies[0].inputs
    names = text.distinct([_name(atom, inner.name) for atom, inner in zip(op.inputs, parameters, strict=True)])
    operands = [atom.data if isinstance(atom, Constant) else data.get(atom) for atom in op.inputs]
    inputs = [
        Value(name, atom.aval, _placement(atom, array, program.inputs))
        for name, atom, array in zip(names, op.inputs, operands, strict=True)
    ]
    outputs = text.distinct([_name(value, f"{op.name}(…)[{index}]") for index, value in enumerate(op.outputs)])
    alone = borrowing.program_of_call(op, inputs, outputs, program.settings)
    return dataclasses.replace(
        record,
        program=alone,
        inputs=[arrays.deleted() if array is None else array for array in itertools.compress(operands, is_read)],
        outputs=[data.get(value) for value in op.outputs] if record.outputs else (),
        seen_calls={alone.ops[0].operator.bodies[0].digest: seen_of(record, op)},
    )


def seen_of(record: Record, op: Op) -> SeenCalls:
    """The times and the profile of the code's own calls of this op's function."""
    return record.seen_calls.get(op.operator.bodies[0].digest) or SeenCalls()


def recorded_body(call: Call) -> Jaxpr | None:
    """The copy that programs have of a jitted call's jaxpr. None if it closes over a ref, which must not be read."""
    return None if jaxprs.closes_over_ref(call) else building.for_the_program(call).params["jaxpr"]


def with_own_calls(
    record: Record, finished: Sequence[tuple[Jaxpr, float]], profiled: Iterable[ProfiledCalls]
) -> Record:
    """The record and its other parts, with the seconds and the profiles of the code's jitted calls."""
    seen = collections.defaultdict[str, SeenCalls](SeenCalls)
    for body, seconds in finished:
        seen[body_of(body).digest].seconds.append(seconds)
    for own in profiled:
        if (body := recorded_body(own.call)) is not None:
            seen[body_of(body).digest].profiled = own
    return record.with_each_part(seen_calls=seen)


def _name(atom: Atom, otherwise: str) -> str:
    """The atom's name, unless it has only a number such as `%3`, as an intermediate result does."""
    return atom.name if isinstance(atom, Value) and not atom.name.startswith("%") else otherwise


def _placement(atom: Atom, array: Any | None, inputs: Sequence[Value]) -> Any | None:
    """Where an operand is. One that is gone is assumed to be with the code's inputs, if those are on one device."""
    if isinstance(atom, Value) and (atom.placement is not None or atom in inputs):
        return atom.placement
    if array is not None:
        return arrays.placement(array)
    placed = {value.placement for value in inputs if value.placement is not None}
    return placed.pop() if [getattr(each, "num_devices", None) for each in placed] == [1] else None
