"""A long loop that ends in NaN. Only one of its iterations is recorded, so the variables that it left are read."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tenzr_lab import units
from tenzr_lab.analysis.numerics import faults, ops
from tenzr_lab.analysis.numerics.agreement import has, read
from tenzr_lab.analysis.numerics.verdict import Verdict
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, settings
from tenzr_lab.introspect import names, objects
from tenzr_lab.notes import Note, Wording

ENDS_BADLY = Wording("numerics", "the cell ends with NaN or infinity in {names}. {known}. {next}")
_ADD_THE_FLAG = "Run it from a finite state with --show numerics, which checks every step and names the first bad op"
_NO_STEP = (
    "No call in the loop made that from finite values, so look at what the cell starts with, and at its NumPy code"
)
_MAX_VALUES = 10_000  # The most values that are looked at, so that a huge container costs little.
_LONG = 32  # A longer list is taken for a history, and only its last entry is opened.
_ARRAYS = (np.ndarray, arrays.TypedArray, *arrays.DEVICE_ARRAYS)
_AND_LATER = " and, after finite values,"


def not_finite(record: Record, text: str, variables: Mapping[str, Any], before: names.Names) -> list[str]:
    """The paths of the values that the code left with NaN or infinity. Empty if the code was all recorded.

    `before` has the arrays that were there before the code ran, which are not its fault.
    """
    if (program := record.program) is None or not any(note.kind in ("loop", "limit") for note in record.notes):
        return []
    given = {value.name: data for value, data in zip(program.inputs, record.inputs, strict=True)}
    made = {value.name: index for index, value in enumerate(program.outputs)}
    # What an earlier part of the cell made has been searched with that part.
    searched = {id(data) for part in record.before for data in part.outputs}
    histories: list[str] = []

    @functools.cache
    def may_pad() -> bool:
        """Whether the cell writes a NaN or fills an array, or its loop is given a value that is not finite."""
        return re.search(r"\bnan\b|\.at\[", text) is not None or faults.has_written_infinity(program, record.inputs)

    def is_bad(path: str, value: Any) -> bool:
        if type(value) is float:  # An infinity may be a start value, as in `best = math.inf`.
            return math.isnan(value) and not _is_named(value)
        if (data := _floats(value)) is None or before.of(value) is not None or id(value) in searched:
            return False
        if not data.ndim:
            return not np.isfinite(data)
        # An infinity in a larger array may be a mask.
        if not has(np.isnan, data) or (_looks_padded(data, _floats(given.get(path))) and may_pad()):
            return False
        is_temporary = path in made and path not in given  # The loop may go on to clean it.
        return not is_temporary or bool(faults.to_explain(program, {made[path]: data}))

    def expand(path: str, value: Any) -> Iterable[tuple[str, Any]]:
        if type(value) is list and (len(value) > _LONG or _is_short_history(value)):
            if entry := _first_bad_entry(path, value):
                histories.append(entry)
            if entry or type(value[-1]) is float:
                return ()
            if len(value) > _LONG:
                return [(f"{path}[{len(value) - 1}]", value[-1])]
        if callable(value) and not hasattr(type(value), "__dataclass_fields__"):
            return ()
        return objects.children(value, path, scalars=True)

    with settings.without_recording():
        found = itertools.islice(objects.walk(names.mentioned(text, variables), expand, max_depth=8), _MAX_VALUES)
        others = [path for path, value in found if is_bad(path, value)]
    return [*histories, *others]


def _floats(value: Any) -> np.ndarray | None:
    """The data of a float, or of an array of floats that can still be read."""
    if type(value) is float:
        return np.asarray(value)
    is_array = type(value) in _ARRAYS or issubclass(type(value), np.floating)
    if not is_array or ops.kind_of(value.dtype) != "float" or arrays.is_deleted(value) or arrays.spans_processes(value):
        return None
    return read(value)


def _is_short_history(items: list[Any]) -> bool:
    """Whether a list is a history of numbers, such as every tenth loss. Bounds such as `[0.0, math.inf]` are not."""
    return len(items) > 2 and all(type(item) is float or getattr(_floats(item), "ndim", 1) == 0 for item in items)


def _is_named(value: Any) -> bool:
    """Whether a value is `np.nan`, `math.inf` or the like itself, so that the user wrote it and nothing computed it."""
    return any(value is named for named in (np.nan, math.nan, np.inf, math.inf))


def _looks_padded(data: np.ndarray, earlier: np.ndarray | None) -> bool:
    """Whether an array is NaN padding, partly filled. `earlier` is the array that the recorded iteration was given.

    A computed NaN that happens to have the bits of `np.nan` is taken for padding too.
    """
    nans = np.isnan(data)
    if nans.all() or np.isinf(data).any() or (earlier is not None and not np.isnan(earlier).any()):
        return False
    # Padding has the bits of `np.nan`. Most arithmetic on x86 makes a NaN with other bits.
    return data[nans].tobytes() == np.full(nans.sum(), np.nan, data.dtype).tobytes()


def _first_bad_entry(path: str, history: list[Any]) -> str:
    """The path of the first entry that is not finite, for a history that ends badly. Otherwise empty."""

    def is_bad(index: int) -> bool:
        entry = history[index]
        is_repeated = any(entry is history[i] for i in (index - 1, index + 1) if 0 <= i < len(history))
        if type(entry) is float and is_repeated:
            return False  # It was written, as in `[float("nan")] * steps`.
        items = [entry] if _floats(entry) is not None else [item for _, item in objects.children(entry, scalars=True)]
        found = [data for item in items if not _is_named(item) and (data := _floats(item)) is not None]
        return any(np.isnan(data).any() if data.ndim else not np.isfinite(data) for data in found)

    end = len(history)
    if type(history[-1]) is float and history[-1] is history[-2]:
        end = next((index + 1 for index in reversed(range(end)) if history[index] is not history[-1]), 1)
    if not is_bad(end - 1):
        return ""
    bad = [index for index in range(end) if is_bad(index)]
    if bad[0] == 0 and len(bad) > 1 and bad[1] > 1 and type(history[0]) is float and math.isinf(history[0]):
        del bad[0]  # A start value, as in `losses = [math.inf]`.
    later = " onwards" if len(bad) == end - bad[0] else f"{_AND_LATER} {len(bad) - 1:,} more"
    return f"{path}[{bad[0]}]{later if len(bad) > 1 else ''}"


def with_step(found: Sequence[Note], ending: Sequence[str], step: Note) -> list[Note]:
    """The notes, with the note on the first bad step in place of those on a later step's NaN."""
    said = f". The cell ends with NaN or infinity in {units.listing(list(ending))}" if ending else ""
    others = (note for note in found if not faults.is_on_nan(note))
    return [dataclasses.replace(step, message=step.message + said), *others]


def with_note(
    found: Sequence[Note], ending: Sequence[str], verdict: Verdict | None, *, was_watched: bool
) -> list[Note]:
    """The notes, with one on how the loop ended. It replaces any that blames a carried value as an input."""
    cut = next((note for note in found if note.kind in ("loop", "limit")), None)
    what = "What was recorded"
    if cut is not None and "iteration" in cut.fields:
        what = f"The recorded iteration ({cut.fields['iteration']})"
    carried = {path.partition("[")[0].partition(".")[0] for path in ending}
    inherited = [note for note in found if note.kind == "numerics" and "name" in note.fields]
    inherited = [note for note in inherited if note.fields["name"].partition("[")[0].partition(".")[0] in carried]
    others = [note for note in found if note not in inherited]
    if verdict is None:
        known = f"{what} could not be checked"
    elif verdict.is_finite and not any(_AND_LATER in path for path in ending):
        known = f"{what} is still finite, so it begins later"
    elif verdict.is_finite or not any(note.kind == "numerics" for note in found):
        known = f"{what} is not where it begins"
    elif inherited and not any(note.kind == "numerics" and "op" in note.fields for note in others):
        known = f"{what} is given NaN in {inherited[0].fields['name']}, so it begins earlier"
    else:
        return others  # The search has found the origin in the recorded iteration.
    fields = {"names": units.listing(list(ending)), "known": known, "next": _NO_STEP if was_watched else _ADD_THE_FLAG}
    return [*others, ENDS_BADLY.at(None if cut is None else cut.line, **fields)]
