"""Notes: the findings of a report. Each has a kind, a place and fields, and a `Wording` makes its sentence."""

import contextlib
import dataclasses
import linecache
import string
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.errors import TenzrError, first_line


@dataclasses.dataclass(frozen=True)
class Note:
    """A finding about a cell or function."""

    kind: str
    line: int | None
    """A line of the cell, counted from the one after the magic; None if no one line is the cause."""
    message: str
    traceback: str = dataclasses.field(default="", repr=False)
    """For a `failed` note, the workbench's own traceback."""
    source: str | None = dataclasses.field(default=None, repr=False)
    """The text of the line that the note blames, which may be in a helper."""
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    """The facts that the message was made from. The first screen shows the field `brief` in place of the message, and
    leaves the note out if `brief` is empty. The field `place` is the file and the line of a cause outside the cell."""

    def with_source(self, file: str) -> "Note":
        """The note with the text of its line of the cell as its `source`, unless it blames a helper's line."""
        if self.source is not None or self.line is None:
            return self
        return dataclasses.replace(self, source=linecache.getline(file, self.line).strip() or None)

    def __str__(self) -> str:
        return f"{self.kind}{'' if self.line is None else f', line {self.line}'}: {self.message}"


_FORMATS: dict[str, Callable[[Any], str]] = {
    "seconds": units.seconds,
    "size": units.size,
    "list": units.listing,
    "clauses": lambda items: units.listing([*map(str, items)], 3, "; "),
    "alternatives": lambda items: units.listing(items, 3, " | "),
    "steps": " → ".join,
    "times": lambda number: "" if number == 1 else f" {number:,} times",
}


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("count "):
            return units.count(value, format_spec.removeprefix("count "))
        return _FORMATS[format_spec](value) if format_spec in _FORMATS else format(value, format_spec)


@dataclasses.dataclass(frozen=True)
class Wording:
    """A kind of note and its sentence. A field can be formatted as `{bytes:size}`, `{names:list}` or `{n:count op}`."""

    kind: str
    sentence: str
    leaves_work_out: bool = False
    """Whether the note says that some of the code's array work is in no program. It then has a field of this name."""

    def at(self, line: int | None, source: str | None = None, /, **fields: Any) -> Note:
        """The note about this line of the cell. `source` is given if the line to blame is in a helper."""
        fields |= {"leaves_work_out": True} if self.leaves_work_out else {}
        return Note(self.kind, line, _Formatter().format(self.sentence, **fields), source=source, fields=fields)


# The notes of a run. An analysis keeps the wording of its own notes in its module.

CANNOT_RECORD_HERE = Wording("unrecorded", "nothing can be recorded inside jit, grad or vmap; use tz.explore")
NOT_RECORDED = Wording(
    "unrecorded", "{what} is not recorded, and any result of it counts as an input; {fix}", leaves_work_out=True
)
NOTHING_KEPT = Wording("unrecorded", "array operations ran, but none of their results was kept or shown; assign one")
ONLY_HAS_NO_RESULT = Wording("unrecorded", "--only {variable}: it holds no result of a recorded op")
ONLY_IS_OUTSIDE_LOOP = Wording(
    "unrecorded", "--only names no result of the loop's iteration, so the program has all; name one of those"
)
RECORDING_STOPPED = Wording(
    "limit", "recording stopped here, and the report covers only what came before: {why}", leaves_work_out=True
)
_MOVE_IT = ". Move it out of the cell to time the cell's own Python"
PRINT_LEFT_OUT = Wording("effect", "{what} ran once and is left out of the program" + _MOVE_IT)
EFFECT_LEFT_OUT = Wording(
    "effect",
    "{what} ran once and is left out of the program; what it was given counts as an output, and what it returned "
    "as an input" + _MOVE_IT,
)
_RETURN_THEM = "are left out of the program; return the values to keep them"
PRINTS_RAN_ONCE = Wording("effect", f"debug prints and callbacks ran once, and {_RETURN_THEM}")
PRINTS_NOT_TRACED = Wording("effect", f"debug prints and callbacks {_RETURN_THEM}")
HOST_READ = Wording("host-read", "jax.jit would refuse this line, since {who} {what}")
LARGE_CONSTANT = Wording(
    "constant",
    "{function} closes over {arrays:list}. JAX bakes that into each executable, which can slow the compile and keeps "
    "the old values if the variable changes; pass it as an argument",
)

NOT_ONE_PROGRAM = Wording("unrecorded", "{reason}; --only can pick a part that is one program")
NO_INPUTS = Wording(
    "no-inputs",
    "the program has no inputs, so the compiler may compute its results ahead of time and the JIT time may measure "
    "only a copy; create the arrays in an earlier cell, and resize them in a sweep with --input",
)
STILL_COMPILING = Wording(
    "limit",
    "compiling {ops:count op} took over {budget:seconds}, so the cell returned and the compile goes on in the "
    "background. Once it is over, running the cell again is a hit. --compile-budget waits longer; a long chain of ops "
    "compiles sooner as a lax.scan",
)
_NOT_RUN = "so the program was compiled but neither compared nor timed"
ABSTRACT_INPUTS = Wording("unrecorded", f"some inputs are shapes with no data, {_NOT_RUN}; pass arrays")
DELETED_INPUTS = Wording("unrecorded", f"{{names:list}} was deleted or donated, {_NOT_RUN}; pass a copy instead")
WOULD_REPEAT_EFFECT = Wording(
    "effect", f"running it again would repeat {{effects:list}}, {_NOT_RUN}; --time allows that"
)
VALUES_NOT_KEPT = Wording(
    "limit", f"arrays of over {{limit:size}} are not kept during a long compile, {_NOT_RUN}; run the cell again"
)
TOO_MUCH_DROPPED = Wording(
    "limit",
    f"results that were shown and dropped come to {{bytes:size}}, over the limit of {{limit:size}}, {_NOT_RUN}; "
    "name the results that matter with --only",
)
NEEDS_TOO_MUCH_MEMORY = Wording("limit", f"it needs {{bytes:size}}, over half of the memory available, {_NOT_RUN}")

RECOMPILED = Wording(
    "recompile",
    "JAX compiled {function} again{recompiles:times}, which cost {seconds:seconds}: {reasons:alternatives}. "
    "To avoid that, {fixes:clauses}",
)
STALE = Wording(
    "stale",
    "{function}({signature}) still computes with what it read when it was traced, though that has changed "
    "({changes:clauses}); pass such a value as an argument, or define {function} again",
)
_EACH_RUN = "on each of the last {runs} runs, so each was a new compile ({seen:steps})"
INPUT_CHURNS = Wording("churn", f"{{name}} had another shape {_EACH_RUN}; pad it to a few fixed sizes")
RESULT_CHURNS = Wording("churn", f"{{op}} gave another shape {_EACH_RUN}; pad to a few fixed sizes")
LITERAL_CHURNS = Wording(
    "churn",
    f"a literal{{where}} changed {_EACH_RUN}; hold it in an array, as with jnp.asarray in an earlier cell, or pass it "
    "to a jitted function",
)

CANNOT_SWEEP = Wording(
    "unrecorded", "there was no sweep, since the cell deleted or donated {name}; pass a copy of it instead"
)
SWEEP_INTERRUPTED = Wording("limit", "the sweep was interrupted after {done} of {points} points")
SWEEP_DISAGREES = Wording("numerics", "compiled and eager results disagree at {points:count point}")
AXIS_IS_IDLE = Wording(
    "unrecorded",
    "{axis} did not change the program; make sure that the cell reads it, and resize arrays that were made earlier "
    "with --input",
)

FEATURES_OFF = Wording("failed", "the code ran as usual, but {why}")
NOT_WATCHED = Wording("failed", "nothing was watched, because {why}")
_FAILED = Wording("failed", "{doing} failed with {error}: {reason}")
_FAILED_COMPILE = Wording("failed", _FAILED.sentence + ". To reproduce: {command}")


def failure(doing: str, error: BaseException, line: int | None = None) -> Note:
    """The note for an error in the workbench itself."""
    command = error.command if isinstance(error, TenzrError) else None
    fields = {"doing": doing, "error": type(error).__name__, "reason": first_line(error, 500), "command": command}
    note = (_FAILED if command is None else _FAILED_COMPILE).at(line, **fields)
    return dataclasses.replace(note, traceback="".join(traceback.format_exception(error)))


_thread = threading.local()


def steps() -> list[tuple[str, float]]:
    """The steps that this thread is in, outermost first, each with its start. The list changes as the work goes on."""
    return vars(_thread).setdefault("steps", [])


@contextlib.contextmanager
def doing(step: str) -> Iterator[None]:
    """Name a step for the progress line."""
    (now := steps()).append((step, time.perf_counter()))
    try:
        yield
    finally:
        now.pop()


@contextlib.contextmanager
def attempt(step: str, found: list[Note]) -> Iterator[None]:
    """The boundary that keeps the workbench's failures out of the user's cell. Ctrl-C passes through."""
    try:
        with doing(step):
            yield
    except Exception as error:  # noqa: BLE001
        found.append(failure(step, error))


def is_still_compiling(note: Note) -> bool:
    """Whether this is the note that `STILL_COMPILING` makes."""
    return note.kind == "limit" and {"budget", "ops"} <= note.fields.keys()


def why_not_timed(found: Sequence[Note]) -> Note:
    """The note that best says why a run was not timed."""
    blocking = (note for note in reversed(found) if note.kind in ("failed", "limit", "unrecorded", "effect"))
    return next(blocking, found[-1])
