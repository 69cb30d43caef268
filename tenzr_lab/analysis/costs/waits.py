"""The notes on who waits for whom: a device that waits for a loop's Python, and a stopwatch that does not wait."""

import ast
import collections
import functools
import itertools
import linecache
import re
import statistics
import sys
import time
import timeit
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from tenzr_lab import units
from tenzr_lab.analysis.costs.account import PhaseSpan, StackSample, apportion
from tenzr_lab.analysis.costs.samples import Frames, Observation, SeenCall, SeenLoop, Step, sampled_on_device
from tenzr_lab.compat import private, sources
from tenzr_lab.introspect import sampling
from tenzr_lab.introspect.parsing import FUNCTIONS, Site, file_named, span_of
from tenzr_lab.notes import Note, Wording

_LEAST_IDLE = 0.1  # Seconds. A loop that loses less is not worth a note.
_LEAST_TURNS, _MANY_CALLS, _MANY_ARRAYS = 3, 10_000, 400
_LEAST_LEFT = 0.002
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
_STOPPED_EARLY = Wording(
    "timer",
    "the stopwatch{where} did not wait for the device, which ran {function} for {about} {left:seconds} more. JAX "
    "returns before its results are ready; call jax.block_until_ready(...) on them before the stopwatch stops",
)
_CLOCK_NAMES = ("perf_counter", "perf_counter_ns", "time", "time_ns", "monotonic", "monotonic_ns")
_READS_A_RESULT = re.compile(r"block_until_ready|device_get|\bfloat\(|\.item\(|\bnp\.(as)?array\(")
_TIMER_BLOCK = re.compile("timer|timed|timing|timeit|stopwatch", re.IGNORECASE)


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
            found.append(_AT_A_LINE.at(_line_in(frames, file), text, text=units.clip(text, 60), where=where, **facts))
        elif fix := _fix(step, own, count, idle / count / unit):
            found.append(_AROUND_THE_CALL.at(_line_in(step.frames, file), _text(step.frames[0]), fix=fix, **facts))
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
    """For a call of each function. Python lets go of the GIL when it calls the device, so samples miss short work."""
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
    """Storing a call's results frees the old arrays, which belongs to the call."""
    is_on_its_line = frame[0] is call[0] and _line(frame) == _line(call)
    return is_on_its_line and (_span(frame) == _span(call) or not sampling.callee(*frame))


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


class Moment(NamedTuple):
    """What one sample shows of the cell's thread and of the device."""

    seconds: float
    frames: Frames
    """Empty once the code is over."""
    function: str
    called_from: Frames
    """Where the call that the device is running was made. Empty if it is idle."""


class _Stopwatch(NamedTuple):
    start: Site
    stop: Site
    callers: Frames
    """The frames outside the one that reads the clock."""

    def is_running(self, frames: Frames) -> bool:
        depth = len(frames) - len(self.callers) - 1
        if depth < 0 or frames[depth + 1 :] != self.callers or frames[depth][0].co_filename != self.start.file.name:
            return False
        return _end(self.start) <= _span(frames[depth])[2:] <= _end(self.stop)


def timer_notes(moments: Sequence[Moment], file: str, *, is_finished: bool) -> list[Note]:
    """A note for each pair of clock readings around a call that the device was still running after the second."""
    around = {frames: _stopwatch_around(frames) for frames in {moment.called_from for moment in moments}}
    left: dict[_Stopwatch, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for moment in moments:
        if (watch := around[moment.called_from]) is not None and not watch.is_running(moment.frames):
            left[watch][moment.function] += moment.seconds  # type: ignore[assignment]
    found = []
    for watch, functions in left.items():
        measured = sum(moment.seconds for moment in moments if watch.is_running(moment.frames))
        if functions.total() > max(_LEAST_LEFT, measured / 10):
            stop, is_here = watch.stop, watch.stop.file.name == file
            note = _STOPPED_EARLY.at(
                stop.line if is_here else _line_in(watch.callers, file),
                stop.line_text,
                where=f" that starts on line {watch.start.line}" if is_here else f" at `{stop.line_text}`",
                function=functions.most_common(1)[0][0] or "the timed calls",
                about="about" if is_finished else "at least",
                left=functions.total(),
            )
            found.append(note)
    return found[:_MAX_NOTES]


def would_mend_a_stopwatch(stack: sources.Traceback) -> bool:
    """Whether a call is timed by a stopwatch that seems not to wait. Waiting for the call would change its reading."""
    if (watch := _stopwatch_around(tuple(sources.user_calls(stack)))) is None:
        return False
    lines = linecache.getlines(watch.stop.file.name)[watch.start.line - 1 : _end(watch.stop)[0]]
    return not _READS_A_RESULT.search("".join(lines))


def _stopwatch_around(frames: Frames) -> _Stopwatch | None:
    """The innermost one. If it is read several times, as for the dispatch and then the whole, the last one counts."""
    for depth, frame in enumerate(frames):
        if (file := file_named(frame[0].co_filename)) and (node := file.node_at(_span(frame))):
            call = Site(file, node)
            pairs = [*_readings(call.at(call.function)), *_timer_blocks(call)]
            if pairs := [pair for pair in pairs if _end(pair[0]) < _end(call) <= _end(pair[1])]:
                return _Stopwatch(*max(pairs, key=lambda pair: (_end(pair[0]), _end(pair[1]))), frames[depth + 1 :])
    return None


@functools.lru_cache(maxsize=32)
def _readings(scope: Site) -> list[tuple[Site, Site]]:
    """The pairs of clock readings whose difference a function, or a cell, takes."""
    nodes, pairs = list(_own_nodes(scope.node)), []
    assigned = collections.defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Assign) and _is_reading(node.value):
            assigned[ast.unparse(node.targets[0])].append(scope.at(node.value))

    def reading(node: ast.expr) -> Site | None:
        if not isinstance(node, (ast.Name, ast.Attribute)):
            return scope.at(node) if _is_reading(node) else None
        earlier = (site for site in assigned[ast.unparse(node)] if _end(site) < _end(scope.at(node)))
        return max(earlier, key=_end, default=None)

    for node in nodes if assigned else ():
        is_difference = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)
        if is_difference and (stop := reading(node.left)) and (start := reading(node.right)):  # type: ignore[attr-defined]
            # A reading that only some turns of a loop make is a log of progress.
            blocks = (site for site in stop.outwards() if isinstance(site.node, (ast.If, ast.For, ast.While)))
            if all(block.contains(start) for block in blocks):
                pairs.append((start, stop))
    return pairs


def _timer_blocks(call: Site) -> Iterator[tuple[Site, Site]]:
    """`with timer():` reads the clock at both of its ends."""
    for site in call.outwards():
        for item in site.node.items if isinstance(site.node, ast.With) else ():
            if _TIMER_BLOCK.search(site.at(item.context_expr).callee):
                yield site.at(item.context_expr), site


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    waiting = [scope]
    while waiting:
        yield (node := waiting.pop())
        waiting += [child for child in ast.iter_child_nodes(node) if not isinstance(child, FUNCTIONS)]


def _is_reading(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [], []):
            value = vars(sys.modules["__main__"]).get(name)  # After `from time import perf_counter as clock`.
            is_alias = any(value is getattr(time, clock) for clock in _CLOCK_NAMES)
            return is_alias or name in (*_CLOCK_NAMES, "default_timer", "timer", "now")
    return False


def _end(site: Site) -> tuple[int, int]:
    """Python evaluates expressions in the order in which they end."""
    return span_of(site.node)[2:]


def _span(frame: tuple[CodeType, int]) -> tuple[int, int, int, int]:
    return tuple(private.Traceback.code_addr2location(*frame))


def _line(frame: tuple[CodeType, int]) -> int:
    return _span(frame)[0]


def _text(frame: tuple[CodeType, int]) -> str:
    return linecache.getline(frame[0].co_filename, _line(frame)).strip()


def _line_in(frames: Frames, file: str) -> int | None:
    return next((_line(frame) for frame in frames if frame[0].co_filename == file), None)
