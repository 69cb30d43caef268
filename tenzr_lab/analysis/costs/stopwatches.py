"""The note `timer`: the user's code stops a stopwatch while the device is still running the timed call.

No clock is replaced. The readings are found in the source, and the samples show whether the device went on after them.
"""

import ast
import collections
import functools
import linecache
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenzr_lab.analysis.costs.samples import Frames, innermost_line
from tenzr_lab.compat import sources
from tenzr_lab.introspect.parsing import FUNCTIONS, Site, file_named, span_of
from tenzr_lab.notes import Note, Wording

_LEAST_LEFT = 0.002  # Seconds. A miss gets no note if it is under this, or under a tenth of what was measured.
_MAX_NOTES = 3
_STOPPED_EARLY = Wording(
    "timer",
    "the stopwatch{where} did not wait for the device, which ran {function} for {about} {left:seconds} more. JAX "
    "returns before its results are ready; call jax.block_until_ready(...) on them before the stopwatch stops",
)
_CLOCK_NAMES = ("perf_counter", "perf_counter_ns", "time", "time_ns", "monotonic", "monotonic_ns")
_READS_A_RESULT = re.compile(r"block_until_ready|device_get|\bfloat\(|\.item\(|\bnp\.(as)?array\(")
_TIMER_BLOCK = re.compile("timer|timed|timing|timeit|stopwatch", re.IGNORECASE)


class Moment(NamedTuple):
    """Where the cell's thread was at one sample, and which call the device was running."""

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
        return _end(self.start) <= sources.span_at(*frames[depth])[2:] <= _end(self.stop)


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
                stop.line if is_here else innermost_line(watch.callers, file),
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
    """The innermost stopwatch around a call. If it is read several times, only its last reading counts."""
    for depth, frame in enumerate(frames):
        if (file := file_named(frame[0].co_filename)) and (node := file.node_at(sources.span_at(*frame))):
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
        match node:
            case ast.BinOp(left, ast.Sub(), right) if (stop := reading(left)) and (start := reading(right)):
                # A reading that only some turns of a loop make is a log of progress.
                blocks = (site for site in stop.outwards() if isinstance(site.node, (ast.If, ast.For, ast.While)))
                if all(block.contains(start) for block in blocks):
                    pairs.append((start, stop))
    return pairs


def _timer_blocks(call: Site) -> Iterator[tuple[Site, Site]]:
    """The blocks like `with timer():` around a call. Such a block reads the clock at both of its ends."""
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
    """The line and column at which a site ends. Python evaluates expressions in that order."""
    return span_of(site.node)[2:]
