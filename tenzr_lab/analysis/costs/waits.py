"""The note `overhead`: in a loop around a jitted function, the device spends most of its time waiting for Python."""

import collections
import itertools
import linecache
import statistics
import timeit
from collections.abc import Sequence
from types import CodeType

from tenzr_lab import units
from tenzr_lab.analysis.costs.account import PhaseSpan, StackSample, apportion
from tenzr_lab.analysis.costs.samples import (
    Frames,
    Observation,
    SeenCall,
    SeenLoop,
    Step,
    innermost_line,
    sampled_on_device,
)
from tenzr_lab.compat import sources
from tenzr_lab.introspect import bytecode
from tenzr_lab.notes import Note, Wording

_LEAST_IDLE = 0.1  # Seconds. A loop that loses less is not worth a note.
_LEAST_TURNS = 3  # Not counting the first two, which may compile.
# From this many calls, or this many arrays in a call, JAX's own dispatch is worth a note.
_MANY_CALLS, _MANY_ARRAYS = 10_000, 400
_MAX_NOTES = 3

_IDLE = "the device is idle for about {share:.0%} of the loop around {function}: each call "
_IDLE += "waits {each:seconds} for Python"
_AT_A_LINE = Wording(
    "overhead",
    _IDLE + ", mostly in `{text}`{where}. Do that work once before the loop, or less often, or prepare the next "
    "batches on another thread",
)
_AROUND_THE_CALL = Wording("overhead", _IDLE + ". {fix}")
_SCAN = "run several steps in each call with lax.scan"
_FIXES = {
    "flax.nnx": "nnx.jit walks the graph of its modules on every call; call nnx.split once before the loop and give "
    f"the state to a jax.jit step, or {_SCAN}",
    "equinox": "eqx.filter_jit sorts the leaves of its arguments on every call; call jax.tree.flatten once before the "
    f"loop and pass the list of leaves, or {_SCAN}",
}


def overhead_notes(
    calls: Sequence[SeenCall],
    spans: Sequence[PhaseSpan],
    observed: Sequence[Observation],
    sampled: Sequence[StackSample],
    file: str,
) -> list[Note]:
    """A note for each loop around a compiled step in which the device waited for Python most of the time."""
    by_step: dict[Step, list[SeenCall]] = collections.defaultdict(list)
    for call in calls:
        if call.step is not None:
            by_step[call.step].append(call)
    turns, ends = collections.Counter[SeenLoop](), dict[SeenLoop, float]()
    for now in observed:
        if now.loop is not None and now.turns:
            turns[now.loop], ends[now.loop] = turns[now.loop] + now.turns, now.time
    unseen = [(call, turns[loop] / loop.turns, ends[loop]) for loop in turns for call in loop.calls]
    found, taken = [], list[tuple[float, float]]()
    for step, own in sorted(by_step.items(), key=lambda pair: -pair[0].ops * len(pair[1])):
        # A loop reaches from the second call of its largest step, when all is warm, to the last call.
        later = [(times, until) for call, times, until in unseen if call.step is step]
        start, end = own[:2][-1].end, max([own[-1].end, *(until for _, until in later)])
        count = len(own) - 2 + sum(times for times, _ in later)
        if count < _LEAST_TURNS or end - start < _LEAST_IDLE or any(a < end and start < b for a, b in taken):
            continue
        taken.append((start, end))
        seen = [call for call in calls if start < call.end <= end]
        (python, running, compiling), unit = _spent(start, end, spans, sampled), _empty_call_seconds()
        python -= sum(map(_slow_path, seen)) * unit
        costs = _device_seconds(calls, observed, unit)
        device = sum(costs[call.function] for call in seen)
        device += sum(costs[call.function] * times for call, times, until in unseen if start < until <= end)
        idle = min(python, python + running - device)
        if idle < max(_LEAST_IDLE, compiling, (python + running) / 2):
            continue
        frames = _python_at(start, end, observed, sampled, idle)
        facts = {"function": own[0].function, "share": idle / (python + running), "each": idle / count}
        if frames and not _is_the_call(frames[0], step.frames[0]):
            text, (code, _) = _text(frames[0]), frames[0]
            where = "" if code.co_filename == file else f" ({code.co_name}, line {_line(frames[0])})"
            found.append(
                _AT_A_LINE.at(innermost_line(frames, file), text, text=units.clip(text, 60), where=where, **facts)
            )
        elif fix := _fix(step, own, count, idle / count / unit):
            found.append(
                _AROUND_THE_CALL.at(innermost_line(step.frames, file), _text(step.frames[0]), fix=fix, **facts)
            )
    return found[:_MAX_NOTES]


def _spent(
    start: float, end: float, spans: Sequence[PhaseSpan], sampled: Sequence[StackSample]
) -> tuple[float, float, float]:
    """The seconds of Python, of running and of JAX's stages."""
    inside = [span for span in spans if start < span.end <= end]
    spent: dict[str, float] = collections.defaultdict(float)
    for key, seconds in apportion(start, end, inside, sampled).items():
        spent[key.phase if key.phase in ("python", "run", "workbench") else "stages"] += seconds
    return spent["python"], spent["run"], spent["stages"]


def _device_seconds(calls: Sequence[SeenCall], observed: Sequence[Observation], unit: float) -> dict[str, float]:
    """The device's time for one call of each function. Samples miss short work, so the probes count too."""
    times = collections.defaultdict(list)
    for call in calls:
        probes = call.step.probes if call.step is not None else []
        each = probes or [(call.end - call.start, 0.0)]
        times[call.function].append(min(max(0.0, length - _slow_path(call) * unit) + wait for length, wait in each))
    sampled = sampled_on_device(itertools.pairwise(observed))
    return {name: max(statistics.median_low(each), sampled[name] / len(each)) for name, each in times.items()}


def _slow_path(call: SeenCall) -> int:
    """The most that JAX's slow path costs an observed call, in calls of an empty function."""
    return 4500 + 216 * call.arrays


def _empty_call_seconds() -> float:
    """A unit of time that follows the speed of this machine's Python."""
    return min(timeit.repeat(lambda: None, number=500, repeat=3)) / 500


def _python_at(
    start: float, end: float, observed: Sequence[Observation], sampled: Sequence[StackSample], idle: float
) -> Frames:
    """The user's line at which the samples found much of the idle time, if there is one."""
    seconds, frames = collections.defaultdict[object, float](float), dict[object, Frames]()
    for (before, now), sample in zip(itertools.pairwise(observed), sampled[1:], strict=False):
        if start < now.time <= end and now.frames and now.key.phase == "python" and not sample.is_waiting:
            line = now.frames[0][0], _line(now.frames[0])
            seconds[line], frames[line] = seconds[line] + now.time - before.time, now.frames
    top = max(seconds, key=seconds.__getitem__, default=None)
    return frames[top] if 3 * seconds[top] >= idle else ()


def _is_the_call(frame: tuple[CodeType, int], call: tuple[CodeType, int]) -> bool:
    """Whether a frame is making the call or storing its results. Storing frees the old arrays, a cost of the call."""
    is_on_its_line = frame[0] is call[0] and _line(frame) == _line(call)
    return is_on_its_line and (sources.span_at(*frame) == sources.span_at(*call) or not bytecode.callee(*frame))


def _fix(step: Step, seen: Sequence[SeenCall], count: float, each: float) -> str | None:
    """The fix for idle time that no sample placed, or None if the recorder could be its cause.

    Short stretches of pure Python hold the GIL, so no sample finds them. `each` is a turn's idle time, in calls of an
    empty function.
    """
    for library, fix in _FIXES.items():
        if step.library.startswith(library):
            return fix
    if each > 2 * _slow_path(seen[0]):
        return f"Move the Python between the calls into the jitted function or out of the loop, or {_SCAN}"
    if seen[0].arrays >= _MANY_ARRAYS and count > 2 * len(seen):
        return f"JAX's dispatch handles each array that goes in or out; stack those of one shape, or {_SCAN}"
    return f"A call is smaller than JAX's dispatch; give it more work, or {_SCAN}" if count >= _MANY_CALLS else None


def _line(frame: tuple[CodeType, int]) -> int:
    return sources.span_at(*frame)[0]


def _text(frame: tuple[CodeType, int]) -> str:
    return linecache.getline(frame[0].co_filename, _line(frame)).strip()
