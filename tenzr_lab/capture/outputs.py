"""Turning what a recorder saw into a `Record`: its outputs and their names, and notes on the other variables."""

import ast
import dataclasses
import functools
import gc
import re
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from tenzr_lab import notes
from tenzr_lab.capture import broadcasts, lifetimes
from tenzr_lab.capture.building import BuiltTape
from tenzr_lab.capture.inputs import Input
from tenzr_lab.capture.liveness import Result, watching_the_collector
from tenzr_lab.capture.loops import FOLD_FROM
from tenzr_lab.capture.parts import FoldedLoop, RecordedPart
from tenzr_lab.capture.record import Record, Replay, Stretch
from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.capture.tape import Tape
from tenzr_lab.compat import arrays, dispatch, observing, sources
from tenzr_lab.compat.describe import describe_settings
from tenzr_lab.introspect import bytecode, objects
from tenzr_lab.introspect.names import Names, every_variable, mentioned
from tenzr_lab.introspect.objects import Named
from tenzr_lab.notes import Note, Wording
from tenzr_lab.program.ir import Value, needed_for
from tenzr_lab.program.program import Program, assemble
from tenzr_lab.program.source import Source, innermost, line_in
from tenzr_lab.program.text import distinct

_Outputs = list[tuple[Result, str | None]]
"""Results with their names, in the order in which they were computed, so that a new name cannot change the key."""
_TRACER_LEFT = Wording(
    "effect",
    "a tracer was left in {names:list}. It was stored while JAX traced a function, so it is not an array, later calls "
    "do not update it, and using it will fail; return the value instead",
)
_MADE_ELSEWHERE = Wording(
    "unrecorded",
    "another thread or async task computed {names:list}, and that work is not recorded; do it in the cell to see it",
    leaves_work_out=True,
)
_ONLY_DEFINED = Wording(
    "definition",
    "the cell defines {names:list}, and a function has no program until it is called. To see one, call it in a "
    "%%tenzr cell, or run {line}{own}",
)


def finish(
    recorder: Recorder, text: str, namespace: Mapping[str, Any], only: Sequence[str], value: Any = None
) -> Record:
    """Turn a finished recording into the `Record` of its main part: the first long loop, if there is one.

    Args:
        text: The code that ran.
        namespace: The code's variables, as they are now.
        only: If not empty, the variables whose arrays are the outputs.
        value: The value of the code's last expression.
    """
    kept = Names().learn(mentioned(text, namespace))
    remarks = [*recorder.parts.notes, *recorder.pitfalls.notes(), *notes_on_tracers(kept)]
    remarks += notes_on_other_threads(_unexplained(recorder, kept), recorder.root)
    if recorder.failure is not None:
        return Record(None, [recorder.failure, *remarks])
    parts, loops, start = recorder.parts.all, recorder.parts.loops, time.perf_counter()
    main = next((loop for loop in loops if loop.repeats >= FOLD_FROM), next(iter(loops or parts), None))
    records, warm_seconds = {}, max(0.0, recorder.warm_seconds)
    histories = [lifetimes.of_tape(part.tape) for part in parts]
    recorder.last_run.tapes = [built for part in parts if (built := part.tape.built()).can_be_reused]
    with notes.attempt("looking for broadcasts", remarks):
        remarks += _broadcast_notes([part.tape for part in parts], recorder.file)
    for part in parts:
        record = _of_part(part, part is main, kept, namespace, only, value)
        if record.program is None:
            remarks += record.notes
        else:
            records[part] = dataclasses.replace(
                record, stretch=Stretch(part.label, part.repeats, part.seconds), lifetimes=histories
            )
    if not records:
        is_idle = not remarks and not any(part.tape.entries for part in parts)
        return Record(None, notes_on_definitions(text, namespace) if is_idle else remarks)
    assigned_later: set[str] = set()
    for part, record in reversed(records.items()):
        assert record.program is not None
        if record.is_iteration:
            records[part] = dataclasses.replace(record, ended_with=_ended_with(record.program, kept, assigned_later))
        assigned_later.update(value.name for value in record.program.outputs)
    index, ordered = list(records).index(main) if main in records else 0, list(records.values())
    return dataclasses.replace(
        ordered[index],
        notes=[*ordered[index].notes, *remarks],
        warm_seconds=warm_seconds + time.perf_counter() - start,
        before=ordered[:index],
        after=ordered[index + 1 :],
    )


def _broadcast_notes(tapes: Sequence[Tape], file: str) -> list[notes.Note]:
    """Search every op that ran. A program, such as that of a gradient, may not need the op that is to blame."""
    found = []
    for tape in tapes:
        built = tape.built()
        columns = (item for item in tape.inputs.all if broadcasts.is_column(item.operand.aval))
        origins = {item.operand.number: broadcasts.origin_of(item.original and item.original()) for item in columns}
        marks = {built.values[number]: origin for number, origin in origins.items() if number in built.values}
        found += built.once("broadcasts", origins, functools.partial(broadcasts.meetings, built.ops, marks))
    return broadcasts.notes(found, file)


def _unexplained(recorder: Recorder, kept: Names) -> list[tuple[str, Any]]:
    """The arrays that the code kept or used, and that were neither in its variables before nor made by its ops."""
    tapes = [part.tape for part in recorder.parts.all]
    made = {id(array) for tape in tapes for _, array in tape.liveness.alive()}
    found = [*kept.arrays().items(), *((None, i.data) for tape in tapes for i in tape.inputs.all)]
    new = ((name, array) for name, array in found if id(array) not in made and recorder.known.of(array) is None)
    return [(name or kept.of(array) or "an input", array) for name, array in new]


def _of_part(
    part: RecordedPart, is_main: bool, kept: Names, namespace: Mapping[str, Any], only: Sequence[str], value: Any
) -> Record:
    tape, remarks = part.tape, part.notes()
    if not tape.entries:
        return Record(None, remarks)
    if (carried := tape.final_names) is None:
        everything = _all_outputs(tape, kept, namespace, value)
        chosen = _outputs_in(tape, namespace, only, remarks if is_main else []) if only else everything
    else:  # The code went on after this part, so its variables may hold other arrays by now.
        shown = [result for result in tape.liveness.results if result.shown]
        everything = [(r, carried.get(r.number) or kept.of(r()) or _assigned_to(r, tape)) for r in shown]
        chosen = [(result, name) for result, name in everything if re.split(r"\W", name or "")[0] in only]
        if only and is_main and not chosen:
            remarks.append(notes.ONLY_IS_OUTSIDE_LOOP.at(remarks[0].line))
        chosen = chosen or (everything if is_main or not only else [])
    if is_main and not everything and not only:  # All that the code did was to call a helper for nothing.
        everything = chosen = [(result, None) for result in tape.liveness.results if result.is_discarded]
    if not chosen:
        if is_main and not remarks:
            line = next((line_in(result.entry.stack, None) for result in tape.liveness.results), None)
            remarks.append(notes.NOTHING_KEPT.at(line))
        return Record(None, remarks)

    built, numbers = tape.built(), [result.number for result, _ in chosen]
    needed = built.once("needed", numbers, lambda: _needed(built, numbers))
    inputs = [item for item in tape.inputs.all if item.operand.number in needed.inputs]
    others = [item for item in tape.inputs.all if item.operand.number in needed.only_replayed]
    by_line = _LineNames()
    input_names = _input_names(inputs, kept, namespace, by_line)
    output_names = [name or by_line(result.entry.place.source) for result, name in chosen]
    given, under = [item.operand.number for item in inputs], tuple(tape.settings.items())

    def assembled() -> Program:
        old = [built.values[number] for number in given]
        public = {v: Value(name, v.aval, v.placement) for v, name in zip(old, distinct(input_names), strict=True)}
        atoms = [built.atoms[built.values[number]] for number in numbers]
        return assemble(public, built.ops, list(zip(distinct(output_names), atoms, strict=True)), under)

    program = built.once("program", (numbers, given, input_names, output_names, describe_settings(under)), assembled)
    partial = tape.partial
    if chosen is not everything and needed.entries != _needed(built, [r.number for r, _ in everything]).entries:
        partial = partial or "--only keeps part of the work"

    eager = [result.data() for result, _ in chosen]
    for array in eager:
        if array is not None:
            array.block_until_ready()
    data = {built.values[item.operand.number]: tape.inputs.usable(item.data) for item in (*inputs, *others)}
    named = zip(program.inputs, inputs, strict=True)
    return Record(
        program=program,
        notes=remarks,
        inputs=list(data.values())[: len(inputs)],
        outputs=eager,
        unrounded={value.name: item.unrounded for value, item in named if item.unrounded is not None},
        replay=Replay(data, tape.steps(built, needed.entries), [built.values[number] for number in numbers]),
        partial=partial,
        is_iteration=isinstance(part, FoldedLoop),
        acted=tape.acted,
        makes_host_inputs=any(item.name is None and arrays.is_host_array(item.data) for item in inputs),
    )


class _Needed(NamedTuple):
    """The indices of the entries, and the numbers of the inputs, that some results depend on."""

    entries: list[int]
    inputs: set[int]
    only_replayed: set[int]
    """A call may ignore an input, which the program then does not need. A replay still has to pass it."""


def _needed(built: BuiltTape, results: Sequence[int]) -> _Needed:
    values = [built.values[number] for number in results]
    atoms = [built.atoms[value] for value in values]
    steps = needed_for(values, built.steps)
    in_program = {*atoms, *(atom for op in needed_for(atoms, built.ops) for atom in op.inputs)}
    in_replay = {atom for step in steps for atom in step.inputs}
    inputs = {number for number, value in built.values.items() if number < 0 and value in in_program}
    replayed = {number for number, value in built.values.items() if number < 0 and value in in_replay}
    kept = set(map(id, steps))
    return _Needed([index for index, step in enumerate(built.steps) if id(step) in kept], inputs, replayed - inputs)


def _ended_with(program: Program, kept: Names, assigned_later: set[str]) -> dict[str, Any]:
    """The final values of the variables that a loop carries, where those have the types of the iteration's inputs."""
    final, carried = kept.arrays(), {value.name for value in program.outputs} - assigned_later
    return {
        value.name: final[value.name]
        for value in program.inputs
        if value.name in carried and getattr(final.get(value.name), "aval", None) == value.aval
    }


def _assigned_to(result: Result, tape: Tape) -> str | None:
    """The variable that a result went to, which a loop may have assigned again since."""
    calls = sources.user_calls(result.entry.stack)
    is_alone = sum(other.entry is result.entry for other in tape.liveness.results) == 1
    return bytecode.variable_assigned(*calls[0]) if calls and result.consumed and is_alone else None


def _all_outputs(tape: Tape, kept: Names, namespace: Mapping[str, Any], value: Any) -> _Outputs:
    """The results that were shown or are still alive, for a tape that ran to the end of the code."""
    liveness = tape.liveness
    for ref, array in tape.ref_contents.items():
        kept.alias(array, ref)
    displayed = Names().learn([("", value)], follow_functions=False)

    def has_unnamed_arrays() -> bool:
        return any(
            not (result.shown or result.is_storage) and kept.of(array) is None and displayed.of(array) is None
            for result, array in liveness.alive()
        )

    if has_unnamed_arrays():
        kept.learn(every_variable(namespace))
        # What is left is held somewhere that has no name, or is garbage in a cycle. Garbage must not become an
        # output, or the key would depend on when the collector last ran.
        for generation in (1, 2):
            if has_unnamed_arrays():
                with watching_the_collector():
                    gc.collect(generation)
    alive = {result: kept.of(array) for result, array in liveness.alive()}
    return [
        (result, alive.get(result))
        for result in liveness.results
        if result.shown or (result in alive and (alive[result] is not None or not result.is_storage))
    ]


def _outputs_in(tape: Tape, namespace: Mapping[str, Any], only: Sequence[str], remarks: list[notes.Note]) -> _Outputs:
    """The results that the variables named by `--only` hold."""
    chosen: dict[Result, str] = {}
    for variable in only:
        inside = Names().learn([(variable, namespace.get(variable))], follow_functions=False)
        found = {result: name for result, array in tape.liveness.alive() if (name := inside.of(array))}
        if not found:
            remarks.append(notes.ONLY_HAS_NO_RESULT.at(None, variable=variable))
        chosen = found | chosen
    return [(result, chosen[result]) for result in tape.liveness.results if result in chosen]


class _LineNames:
    """Names an array that is in no variable after its line: `<line 3>`, then `<line 3 #2>`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __call__(self, source: Source | None) -> str:
        where = "unnamed" if source is None else str(source).replace(", ", " ")
        self._counts[where] += 1
        return f"<{where}>" if self._counts[where] == 1 else f"<{where} #{self._counts[where]}>"


def _input_names(inputs: Sequence[Input], kept: Names, namespace: Mapping[str, Any], by_line: _LineNames) -> list[str]:
    # A NumPy array that the code itself made has its name only now.
    late = {item: item.original() for item in inputs if item.name is None and item.original is not None}
    if any(array is not None and kept.of(array) is None for array in late.values()):
        kept.learn(every_variable(namespace))
    return [item.name or kept.of(late.get(item)) or by_line(innermost(item.stack)) for item in inputs]


def notes_on_tracers(variables: Names) -> list[Note]:
    """The note on the tracers that the code's variables lead to."""
    if not variables.tracers or observing.under_transformation():
        return []
    return [_TRACER_LEFT.at(None, names=list(variables.tracers.values()))]


def notes_on_other_threads(new: Iterable[Named], root: CodeType | None) -> list[Note]:
    """The note on any of the code's new arrays that another thread or async task computed."""
    found = [
        name for name, array in new if arrays.is_device_array(array) and sources.is_computed_elsewhere(array, root)
    ]
    return [_MADE_ELSEWHERE.at(None, names=list(dict.fromkeys(found)))] if found else []


def notes_on_definitions(text: str, namespace: Mapping[str, Any]) -> list[Note]:
    """For code that ran no array operation, the note on the functions that it defined."""
    try:
        statements = ast.parse(textwrap.dedent(text)).body
    except (SyntaxError, ValueError):  # A block's source may be missing, or not the whole of a statement.
        return []
    defined = {
        name: (statement.lineno, code)
        for statement in statements
        for name in _names_bound(statement)
        if callable(value := namespace.get(name)) and (code := objects.user_code(value)) is not None
    }
    if not defined:
        return []
    # Prefer a jitted function, and then the last one, which tends to call the others.
    name = max(reversed(defined), key=lambda name: dispatch.keeps_its_trace(namespace[name]))
    (line, code), value = defined[name], namespace[name]
    function = next((f for f in objects.unwrapped(value) if getattr(f, "__code__", None) is code), None)
    parameters = code.co_varnames[: code.co_argcount - len(getattr(function, "__defaults__", None) or ())]
    missing = [parameter for parameter in parameters if parameter not in namespace]
    own = f" with your own {', '.join(missing)}" if missing else ""
    start = "tz" if "tz" in namespace else "import tenzr_lab as tz; tz"
    explore = f"{start}.explore({', '.join((name, *parameters))})"
    return [_ONLY_DEFINED.at(line, names=list(defined), line=explore, own=own)]


def _names_bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
