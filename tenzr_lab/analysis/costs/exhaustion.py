"""The note that follows an out-of-memory error: which line asked for the memory, and what filled it."""

import dataclasses
import linecache
import math
import re
import traceback
from collections.abc import Mapping
from typing import Any

import jax

from tenzr_lab import units
from tenzr_lab.analysis.costs import eager_peak, live
from tenzr_lab.capture import lifetimes, tracing
from tenzr_lab.capture.lifetimes import Lifetime, Lifetimes
from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.compat import arrays, settings, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.introspect import names
from tenzr_lab.notes import Note, Wording
from tenzr_lab.program.ir import Op
from tenzr_lab.program.source import Source, line_in

RAN_OUT = Wording(
    "memory",
    "the memory ran out{asked}. This needed {bytes:size} at once: {arrays:clauses}. To size up a change without "
    'running it, give tz.explore jax.ShapeDtypeStructs and show="memory"',
)
# On a CPU, an allocation that fails in the background is reported later, as an internal error.
_IS_OUT = re.compile("RESOURCE_EXHAUSTED|Out of memory allocating")
_ASKED = re.compile(r"allocat\w+ (?:of )?([0-9]+(?:\.[0-9]+)?) ?(bytes|B|[KMGT]iB)")
_SECONDS_TO_COMPILE = 20.0
"""The time for finding the temporaries of the calls that may have asked for the memory."""
_SAME_SIZE = 0.02
"""Sizes within this share of each other count as equal, since XLA rounds the size in its message."""


def explain(error: Exception, recorder: Recorder, variables: Mapping[str, Any], file: str) -> list[Note]:
    """The note for an out-of-memory error; none for any other error."""
    if not _IS_OUT.search(message := str(error)):
        return []
    found = _ASKED.search(message)
    asked = math.nan if found is None else float(found[1]) * 1024 ** ("KMGT".find(found[2][0]) + 1)
    stack = _user_stack(error)
    history, last = _history(recorder, variables, stack[-1] if stack else None)
    calls = eager_peak.Calls(settings.current(), _SECONDS_TO_COMPILE)

    def is_asked_size(nbytes: float) -> bool:
        return math.isclose(nbytes, asked, rel_tol=_SAME_SIZE)

    def temporaries(now: int) -> live.Peak | None:
        op = history.calls.get(now)
        # XLA may add copies, so a call is ruled out only if its bound is far too small.
        return None if op is None or 4 * eager_peak.most_temporaries(op) < asked else calls.temporaries(op)

    def did_ask(now: int) -> bool:
        return now in exact or ((inside := temporaries(now)) is not None and is_asked_size(inside.bytes))

    exact = {each.start for each in history.arrays if is_asked_size(arrays.nbytes(each.aval))}
    made = {each.start: each.origin for each in history.arrays if each.start}
    # After a call that failed in the background, later calls were still made, so look for the one that asked.
    is_prompt = message.startswith("RESOURCE_EXHAUSTED") and last in made
    now = last if is_prompt else next(filter(did_ask, sorted(made)), last)
    peak = eager_peak.peak_at(history, now, temporaries(now))
    if not peak.arrays:
        return []
    if now != last and (origin := made[now]) is not None:
        line, source = line_in(origin.traceback, file), origin.source
    else:
        line, source = next((s.line for s in stack[::-1] if s.file == file), None), stack[-1] if stack else None
    note = RAN_OUT.at(
        line,
        None if source is None else source.text,
        asked="" if math.isnan(asked) else f" when JAX asked for {units.size(asked)}",
        bytes=peak.bytes + (0 if now in made or exact or math.isnan(asked) else asked),
        arrays=[_mention(*pair) for pair in live.alike(peak.arrays)],
    )
    return [note]


def _user_stack(error: Exception) -> list[Source]:
    places = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    return [
        Source(code.co_filename, line, code.co_name, linecache.getline(code.co_filename, line).strip())
        for code, line in places
        if sources.is_user_file(code.co_filename)
    ]


def _history(recorder: Recorder, variables: Mapping[str, Any], source: Source | None) -> tuple[Lifetimes, int]:
    """The lifetimes of all arrays in the process and of the results of the call that raised; and that call's moment."""
    tape = recorder.tape
    recorded = Lifetimes((), {}) if tape.is_stopped else lifetimes.of_tape(tape)
    known = names.Names().learn(names.every_variable(variables))
    found = [
        Lifetime(array.aval, 0, math.inf, None, known.of(array) or "")
        for array in jax.live_arrays()
        if tape.is_stopped or not tape.follows(array)
    ]
    last, calls = len(tape.liveness.results) + 1, dict(recorded.calls)
    # Once the tape has stopped, the recorder may not have seen the last call.
    unfinished = None if tape.is_stopped else recorder.unfinished
    if unfinished is not None and all(map(arrays.is_array_type, unfinished[1])):
        for op in _ops_of(*unfinished)[-1:]:
            placed = dataclasses.replace(op, source=source)
            found += [Lifetime(value.aval, last, last, placed) for value in op.outputs]
            if op.operator.bodies:
                calls[last] = placed
    return dataclasses.replace(recorded, arrays=(*recorded.arrays, *found), calls=calls), last


def _ops_of(call: Call, types: list[arrays.Aval]) -> tuple[Op, ...]:
    shapes = [arrays.specification(aval, None) for aval in types]
    with settings.without_recording():
        return tracing.trace(lambda *args: call.bind(list(args)), shapes, {}, (), mute=True).program.ops


def _mention(array: live.LiveArray, number: int) -> str:
    times = f"{number:,} × " if number > 1 else ""
    what = f"{times}{array.type} ({units.size(array.bytes * number)})"
    if array.kind != live.INPUT and array.source is not None:
        return f"{what} from {array.source}, `{units.clip(array.source.text, 50)}`"
    return f"{what} {'such as' if number > 1 else 'in'} {units.clip(array.name, 40)}" if array.name else what
