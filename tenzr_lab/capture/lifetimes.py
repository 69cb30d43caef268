"""When each array was made and when it was freed, while code ran one call at a time."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tenzr_lab.capture.building import BuiltTape
from tenzr_lab.capture.tape import Tape
from tenzr_lab.compat import arrays
from tenzr_lab.program.ir import Atom, Op
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import Place


class Lifetime(NamedTuple):
    """An array that was alive from the moment `start` to the moment `end`, both included. An input starts at 0."""

    aval: arrays.Aval
    start: int
    end: float
    origin: Place | Op | None = None
    """The call or the op that made the array."""
    name: str = ""


@dataclasses.dataclass(frozen=True)
class Lifetimes:
    """The lifetime of each array of some code. This holds only their types and places, and no data."""

    arrays: Sequence[Lifetime]
    calls: Mapping[int, Op]
    """The calls and loops, which have temporaries of their own, by the moment at which they ran."""
    is_whole: bool = True
    """False if the lifetimes cover only a part of the code."""


def of_tape(tape: Tape) -> Lifetimes:
    """The lifetimes that the recorder saw. A moment is the number of results so far."""
    built = tape.built()
    results = [(result.number, result.freed, result.is_storage) for result in tape.liveness.results]
    inputs = [(item.operand, item.name, arrays.is_deleted(item.data)) for item in tape.inputs.all]
    return built.once("lifetimes", (results, inputs, tape.partial), lambda: _of_tape(tape, built))


def _of_tape(tape: Tape, built: BuiltTape) -> Lifetimes:
    with_bodies: dict[Atom | None, Op] = {value: op for op in built.ops if op.operator.bodies for value in op.outputs}
    found, calls, moments, now = [], {}, dict[Atom, int](), 0
    for _, group in itertools.groupby(tape.liveness.results, lambda result: result.entry.first):
        results = list(group)
        now += len(results)
        for result in results:
            moments[value := built.values[result.number]] = now
            if not result.is_storage:
                found.append(Lifetime(value.aval, now, result.freed, result.entry.place))
            if (op := with_bodies.get(built.atoms.get(value))) is not None:
                calls[now] = op
    # A donated input gives way to the results of the call that took it.
    donated = {item.operand for item in tape.inputs.all if arrays.is_deleted(item.data)}
    ends: dict[object, float] = {}
    for entry, (_, _, made) in zip(tape.entries, built.steps, strict=True) if donated else ():
        if made and made[0] in moments:
            ends.update((operand, moments[made[0]] - 1) for operand in donated.intersection(entry.operands))
    inputs = [Lifetime(i.operand.aval, 0, ends.get(i.operand, math.inf), None, i.name or "") for i in tape.inputs.all]
    return Lifetimes((*inputs, *found), calls, is_whole=tape.partial is None)


def held_for(tape: Tape) -> Iterable[Any]:
    """The arrays that may be alive only because the tape holds them."""
    yield from (array for item in tape.inputs.all for array in (item.data, tape.inputs.usable(item.data)))
    yield from (result.kept for result in tape.liveness.results)
    yield from (array for _, array in tape.ref_contents.items())


def of_one_moment(avals: Iterable[arrays.Aval]) -> Lifetimes:
    """Arrays that the code had made and still held at some moment, such as those that a folded loop piled up."""
    return Lifetimes([Lifetime(aval, 1, math.inf) for aval in avals], {}, is_whole=False)


def of_program(program: Program) -> Lifetimes:
    """The lifetimes if the ops ran one by one, and each array died after its last use. A moment is an op's number."""
    numbered = list(enumerate(program.ops, 1))
    ends: dict[Atom, float] = {atom: moment for moment, op in numbered for atom in op.inputs}
    ends.update((atom, math.inf) for atom in program.results)
    # A donated input gives way to the results of the last op that reads it.
    freed = {index: max(0, ends.get(program.inputs[index], 1) - 1) for index in program.convention.donated}
    inputs = [Lifetime(v.aval, 0, freed.get(index, math.inf), None, v.name) for index, v in enumerate(program.inputs)]
    made = [Lifetime(value.aval, now, ends.get(value, now), op) for now, op in numbered for value in op.outputs]
    return Lifetimes((*inputs, *made), {now: op for now, op in numbered if op.operator.bodies})
