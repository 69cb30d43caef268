"""What each stack sample means: whether the thread was waiting, and for which function.

The recorder sees only the first turns of a folded loop. Those turns tell what a turn costs the device and Python, and
the samples of the later turns are read against that.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

from tenzr_lab.analysis.costs.account import Key, StackSample
from tenzr_lab.compat import sources

LOOP_BACKLOG = "<loop>"
"""Stands for the function of the calls that a folded loop left on the device."""
_MAX_IN_FLIGHT = 32  # PJRT makes Python wait once a device has so many unfinished calls.
_MAX_NAMED = 3  # If more functions could explain a long wait, naming them all would say nothing.
_MARGIN = 1.5  # A cost that was measured in a few turns is trusted to within this factor.

Frames = tuple[tuple[CodeType, int], ...]
"""The code and bytecode offset of each of the user's frames, innermost first."""


def innermost_line(frames: Frames, file: str) -> int | None:
    return next((sources.span_at(*frame)[0] for frame in frames if frame[0].co_filename == file), None)


@dataclasses.dataclass(eq=False)
class Step:
    """A place that calls a jitted function which is not JAX's own."""

    frames: Frames
    library: str
    """The module through which the user's code makes the call, if there is one."""
    ops: int
    latest: float = 0.0
    """When its latest call returned."""
    probes: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    """For a few of its calls, how long the call took, and how long the device then went on."""


class SeenCall(NamedTuple):
    """A call that the recorder observed."""

    start: float
    end: float
    function: str
    is_async: bool
    recording: float
    """The seconds that the recorder's hooks had taken, up to this call's end."""
    step: Step | None = None
    arrays: int = 0
    """How many operands and results the call has."""


@dataclasses.dataclass(frozen=True, eq=False)
class SeenLoop:
    """A loop, as it was known when it was folded."""

    calls: Sequence[SeenCall]
    turns: int
    jitted: Mapping[str, str]
    """The jitted functions that its code can call: the name of each, by its variable."""


class Observation(NamedTuple):
    """What the sampler found at one moment. Amounts are for the time since the observation before."""

    time: float
    key: Key
    """The phase is `run` in a wait, and in a call of a known function, which the key then names."""
    idle: float
    is_prompt: bool
    device: str | None
    """The function that the device was running: empty for one whose call was not seen, and None if none is known."""
    may_wait: bool = False
    """Whether the thread was in a call that blocks while the device's queue is full, whatever `key` says."""
    loop: SeenLoop | None = None
    """The folded loop that was running unobserved, or whose backlog the device was running."""
    turns: int = 0
    frames: Frames = ()


@dataclasses.dataclass(frozen=True)
class _Turn:
    """What one turn of a loop is expected to do."""

    length: float
    """How long Python takes for the turn."""
    device_seconds: float
    """The device's time for the calls that most turns make."""
    calls: int
    shares: Mapping[str, float]
    """Each function's share of the device's time."""
    is_async: bool
    rare: str
    """The functions that can explain a turn that takes much longer."""


def interpreted(start: float, observations: Sequence[Observation], calls: Sequence[SeenCall]) -> Iterator[StackSample]:
    """For each observation, whether the thread was waiting for the device, and for which functions."""
    pairs = list(itertools.pairwise([Observation(start, Key("python"), 0.0, False, None), *observations]))
    costs = functools.cache(lambda: _seconds_per_call(pairs, calls))
    turn_of = functools.cache(lambda loop: _turn(loop, costs()))
    started = [call for call in calls if call.is_async]
    inline = {call.function for call in calls} - {call.function for call in started}
    due = start
    for before, now in pairs:
        key, is_busy = now.key, now.device is not None
        can_block, is_stalled = is_busy or key.function not in inline, False
        waits_for: Mapping[str, float]
        if now.loop is None:
            waits_for = {"" if is_busy else _just_finished(before, now, started): 1.0}
        else:
            turn = turn_of(now.loop)
            due = _due(due, before, now, turn)
            is_stalled = not now.turns and now.time > due
            waits_for = {turn.rare: 1.0} if is_stalled else turn.shares
            can_block = is_busy or is_stalled or turn.is_async
        if now.device and now.device != LOOP_BACKLOG:
            waits_for = {now.device: 1.0}
        elif key.phase == "run" and key.function and not (now.loop and can_block and now.idle > 0.5):
            waits_for = {key.function: 1.0}  # A call that blocks in a loop may wait for any call of the loop.
        is_blocked = is_busy or is_stalled or (now.loop is not None and can_block and now.is_prompt)
        is_waiting = key.phase == "run" or (now.may_wait and is_blocked)
        is_prompt = now.is_prompt and key.phase == "run"
        yield StackSample(now.time, key, waits_for, is_waiting, is_busy, now.idle, is_prompt, can_block)


def _just_finished(before: Observation, now: Observation, started: Sequence[SeenCall]) -> str:
    """The function that the device has finished since the observation before; empty if there is none."""
    index = bisect.bisect(started, now.time, key=lambda call: call.end) - 1
    last = started[index].function if index >= 0 and started[index].end > before.time else before.device
    return last if last and last != LOOP_BACKLOG else ""


def _due(due: float, before: Observation, now: Observation, turn: _Turn) -> float:
    """When the usual calls of a loop's turns so far should be over. A wait beyond that is for some other call."""
    if now.device and now.device != LOOP_BACKLOG:  # The device has not got to the unseen calls yet.
        due = max(due, before.time) + now.time - before.time
    elif not now.turns and before.loop is now.loop:
        return due
    elif before.key == Key("run", "", before.key.line):  # Python read a result, so the device had caught up.
        due = before.time
    due = max(due, before.time) + now.turns * turn.device_seconds * _MARGIN
    most = turn.device_seconds * (_MAX_IN_FLIGHT / turn.calls + 1)
    return max(min(due, now.time + most), now.time + _MARGIN * (turn.length + turn.device_seconds))


def sampled_on_device(pairs: Iterable[tuple[Observation, Observation]]) -> dict[str | None, float]:
    """How long the samples found the device running each function."""
    seconds: dict[str | None, float] = collections.defaultdict(float)
    for before, now in pairs:
        seconds[now.device] += now.time - before.time
    return seconds


def _seconds_per_call(pairs: Iterable[tuple[Observation, Observation]], calls: Sequence[SeenCall]) -> dict[str, float]:
    """The seconds that a call of each function takes, on the device or on the calling thread."""
    on_device, lengths = sampled_on_device(pairs), collections.defaultdict(list)
    for call in calls:
        lengths[call.function].append(call.end - call.start)
    return {name: max(statistics.median_low(each), on_device[name] / len(each)) for name, each in lengths.items()}


def _turn(loop: SeenLoop, costs: Mapping[str, float]) -> _Turn:
    counts = collections.Counter(call.function for call in loop.calls)
    usual = {name: count / loop.turns for name, count in counts.items() if 2 * count >= loop.turns}
    weights = {name: count * costs[name] for name, count in counts.items()}
    total, calls = sum(weights.values()), max(1, round(len(loop.calls) / loop.turns))
    ends = [call.end - call.recording for call in loop.calls[::calls]]
    length = statistics.median_low([later - end for end, later in itertools.pairwise(ends)] or [0.0])
    rare = sorted(set(loop.jitted.values()) - usual.keys())
    return _Turn(
        length=length,
        device_seconds=sum(count * costs[name] for name, count in usual.items()),
        calls=calls,
        shares={name: weight / total for name, weight in weights.items()} if total > 0 else {"": 1.0},
        is_async=any(call.is_async for call in loop.calls),
        rare=" or ".join(rare) if len(rare) <= _MAX_NAMED else "",
    )
