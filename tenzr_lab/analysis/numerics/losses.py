"""`--show numerics`: the digits that each output has lost, and the notes that say where."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tenzr_lab import units
from tenzr_lab.analysis.numerics import checks, digits, faults, ops, updates, verdict
from tenzr_lab.analysis.numerics.digits import Digits, Output
from tenzr_lab.analysis.numerics.updates import LostUpdate
from tenzr_lab.analysis.part import Part, Values
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, settings
from tenzr_lab.errors import StoppedShort, TenzrError
from tenzr_lab.notes import Note, Wording

if TYPE_CHECKING:
    import pandas as pd

LOSES_DIGITS = Wording("numerics", "{outputs} against float64. {lost:.1f} are lost at {where}, {how}")
CUT_ON_THE_WAY_IN = Wording(
    "numerics",
    "{outputs} against float64. The rest are lost on the way in, where JAX rounds {names:list} from float64, and that "
    "shows at {where}. Set jax_enable_x64, or first subtract or rescale in NumPy",
)
UPDATE_LOST = Wording(
    "numerics",
    "the update of {names:list} is too small to land at {where}. In float64 it changes the value by {percent:.2g}%"
    "{rounds}, but in {dtype} it is rounded away. Keep the value in a wider dtype, or take larger steps",
)
_PILES_UP = "where rounding piles up {rounds}. Carry this value in a wider dtype, or add the terms with jnp.sum"
_CANCELS = (
    "where nearly equal terms cancel. Rearrange it so that they are never formed: subtract the mean first as jnp.var "
    "does, use jnp.expm1 or jnp.log1p for an exp or a log, or compute the terms in a wider dtype"
)
_SUMS = "where the terms of a sum cancel, or their rounding piles up. Centre them first, or sum in a wider dtype"
_MAGNIFIES = "where {op} magnifies the rounding of its operands. Use a better conditioned form, or a wider dtype"

_MAX_NOTES = 3


def lost_digits(part: Part, values: Values) -> Digits:
    record = values.record.whole if values.record.whole and values.record.whole.program else values.record
    program = record.program or part.program
    if record.is_explained:
        return Digits(stopped="the loop makes a NaN, as the note says; mend that, and run it again to count digits")
    budget = checks.budget_when_asked(part, values)
    try:
        with settings.without_recording(), settings.applied(program.settings), budget.running():
            program = verdict.repeatable(program, record.inputs, budget, 2 * values.first_seconds)
            own = part.executable if record is values.record and not part.program.effects else None
            is_own = own is not None and own.compiled.borrowed_at is not None and record.is_iteration
            # The results of an iteration are gone, and a replay without donation would compile its call again.
            outputs = own(*record.inputs) if own and is_own else checks.eager_results(record)
            found = digits.measure(program, _inputs(record, record.unrounded), outputs, budget)
            if record.is_iteration:
                stuck = updates.in_a_loop(program, _inputs(record, record.ended_with), record.stretch.repeats, budget)
            else:
                stuck = updates.in_one_step(program, record.inputs, outputs, budget)
    except StoppedShort as stopped:
        note = verdict.NOT_CHECKED.at(None, what="the evaluation in float64", why=str(stopped))
        return Digits(stopped=note.message, notes=(note,))
    spoilt: dict[object, list[Output]] = {}
    for output in sorted(found.outputs, key=lambda output: -output.error.relative):
        # If there is no culprit, the loss appears only when compiled, and the verdict has the note on that.
        if output.is_spoilt and output.culprit is not None and output.culprit_lost >= 0.5:
            spoilt.setdefault(output.culprit.source, []).append(output)
    told = {output.name for group in spoilt.values() for output in group}
    stuck = [update for update in stuck if update.output.name not in told]
    notes = [_update_lost(stuck, record.is_iteration, part.file)] if stuck else []
    notes += [_loss(group, part.file) for group in spoilt.values()]
    names = {update.output.name for update in stuck}
    marked = [dataclasses.replace(output, loses_update=output.name in names) for output in found.outputs]
    return dataclasses.replace(found, outputs=marked, notes=notes[:_MAX_NOTES], is_iteration=record.is_iteration)


def _inputs(record: Record, instead: Mapping[str, Any]) -> list[Any]:
    """A record's inputs, with the data in `instead` in place of those that it names."""
    assert record.program is not None
    usable = {name: data for name, data in instead.items() if not arrays.is_deleted(data)}
    return [usable.get(value.name, data) for value, data in zip(record.program.inputs, record.inputs, strict=True)]


def _update_lost(stuck: Sequence[LostUpdate], is_iteration: bool, file: str) -> Note:
    first = stuck[0]
    fields = {
        "names": [update.output.name for update in stuck],
        "where": faults.where(first.op.source, first.op),
        "percent": 100 * first.relative,
        "dtype": str(first.output.dtype),
        "rounds": " in one iteration" if is_iteration else "",
    }
    return faults.at(UPDATE_LOST, first.op.source, first.outermost, file, op=first.op.name, **fields)


def _loss(outputs: Sequence[Output], file: str) -> Note:
    """The note on the outputs that one line spoils. The first of them is the worst."""
    worst, others = outputs[0], [output.name for output in outputs[1:]]
    culprit = worst.culprit
    assert culprit is not None
    name = culprit.op.primitive
    how = _CANCELS if name in ops.ADDITIONS else _SUMS if name in ops.SUMS else _MAGNIFIES
    rounds = f"over {culprit.steps:,} steps" if culprit.steps else "as the line runs again and again"
    said = f"{worst.name} has {worst.digits_right:.1f} of {worst.digits:.1f} digits right"
    fields = {
        "outputs": said + (f" (and {units.listing(others)} under half)" if others else ""),
        "lost": worst.culprit_lost,
        "where": faults.where(culprit.source, culprit.op),
        "how": (_PILES_UP if culprit.piles_up else how).format(rounds=rounds, op=culprit.op.name),
        "names": [*dict.fromkeys(map(_input_name, worst.cut_inputs))],
    }
    wording = CUT_ON_THE_WAY_IN if worst.cut_inputs else LOSES_DIGITS
    return faults.at(wording, culprit.source, culprit.outermost, file, op=culprit.op.name, **fields)


def _input_name(name: str) -> str:
    """An input's name for a note. An array that has no name is called `<line 3>` or `<line 3 #2>` in the program."""
    return f"an array at {name[1:-1].partition(' #')[0]}" if name.startswith("<") else name or "a number"


def to_frame(found: Digits | None, *, was_asked: bool) -> pd.DataFrame:
    """The table of `report.numerics`. Raises `TenzrError` if there are no figures."""
    if found is None and was_asked:
        raise TenzrError("no program was run again, so no digits were counted; the first screen says why")
    if found is None:
        raise TenzrError('a report keeps no values to count digits with; add --show numerics, or show="numerics"')
    if found.stopped:
        raise TenzrError(found.stopped)
    import pandas as pd

    worst_first = sorted(found.lines, key=lambda line: (-line.digits_lost, -line.error))
    rows = [(w.source.text, w.digits_lost, w.error, w.op, w.source.function, w.source.line) for w in worst_first]
    return pd.DataFrame(rows, columns=["source", "digits_lost", "error", "op", "function", "line"])
