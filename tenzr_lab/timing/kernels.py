"""Timing the kernels of a call with XLA's profiler, within a budget of time and of events."""

import collections
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from tenzr_lab.compat import profiling
from tenzr_lab.compat.profiling import Span
from tenzr_lab.timing import measure
from tenzr_lab.timing.own_calls import WINDOW_SECONDS, capture_window

# The most launches in all profiled calls together, since the profiler keeps about 1 kB for each.
_MAX_LAUNCHES_ON_HOST, _MAX_LAUNCHES_ON_DEVICE = 20_000, 100_000
# The seconds of the fastest launch. They bound the launches of a call in which values decide how many there are.
_FASTEST_ON_HOST, _FASTEST_ON_DEVICE = 1e-7, 2e-6
_READING_SECONDS = 30e-6  # The time to read one launch from a profile.
MIN_SAMPLES = 3  # With fewer, the order of the kernels cannot be trusted.
_MAX_SAMPLES = 20
# A call with too many launches is profiled in short windows, which are dealt out into a few samples.
_WINDOWS, _SAMPLES_OF_WINDOWS = 24, 4
_EVENTS_PER_WINDOW = 2000
_NO_WORK_SECONDS = 1e-8  # A kernel whose estimate is less has nothing to do.
_PROFILER_SECONDS_PER_LAUNCH = 2e-6  # The most that the profiler adds to a launch.


@dataclasses.dataclass(frozen=True)
class ProfiledModule:
    """A compiled module to profile."""

    run: Callable[[], object]
    """Makes one call, and waits for the device. It may be called on another thread."""
    module: str
    seconds: float
    """The time of one call without the profiler."""
    estimates: Mapping[str, float]
    """For each instruction that may have events, the least seconds that one launch could take."""
    launches: Mapping[str, float]
    """How often each kernel is launched in one call; NaN where that depends on values."""
    inside: Mapping[str, frozenset[str]]
    """For each loop, branch and call, the instructions under it."""
    is_on_host: bool
    """Whether the module runs on the CPU, where an event includes the cost of recording it."""


@dataclasses.dataclass(frozen=True)
class Samples:
    """Several measurements of each kernel's seconds in one call."""

    seconds: Sequence[Mapping[str, float]]
    launches: Mapping[str, float]
    call_seconds: float
    """The time of a call without the profiler, or that of the profiled calls if they were faster."""
    has_hidden_kernels: bool
    """Whether a GPU launched some kernels together, so that their events have no names."""
    windows: int = 0
    """If whole calls had too many events, the number of short windows that the samples are made of."""
    per_launch: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The seconds of one launch, as the windows saw it."""


def sample(subject: ProfiledModule, budget: float, *, in_step: bool = False) -> Samples:
    """Profile whole calls, or if their events would fill the memory, windows spread over them.

    Args:
        in_step: Make a number of calls that depends on the arguments alone, as the ranks of one program must.
    """
    deadline = time.perf_counter() + budget
    most = _MAX_LAUNCHES_ON_HOST if subject.is_on_host else _MAX_LAUNCHES_ON_DEVICE
    fastest = _FASTEST_ON_HOST if subject.is_on_host else _FASTEST_ON_DEVICE
    known = sum(subject.launches.values())
    at_most = known if known >= 0 else subject.seconds / fastest
    if at_most > (most / MIN_SAMPLES if known >= 0 else 5 * most):
        found, rate = _in_windows(subject, budget / 2)
        is_sparse = math.isnan(known) and rate * subject.seconds <= most / MIN_SAMPLES
        # On a GPU, starting the profiler can take longer than the call.
        is_missed = not found.seconds and at_most <= 5 * most
        if in_step or found.has_hidden_kernels or not (is_sparse or is_missed):
            return found

    left = deadline - time.perf_counter()
    calls = profiling.read(profiling.capture(subject.run), subject.module, subject.estimates)
    launches = max(len(calls[0].spans), 1)
    if launches > most / MIN_SAMPLES and subject.is_on_host and not in_step:
        found = _in_windows(subject, budget / 2)[0]
        if len(found.seconds) >= MIN_SAMPLES:
            counts = collections.Counter(_launched(_innermost(subject, [calls[0].spans])[0]))
            return dataclasses.replace(found, launches=counts)
    each = calls[0].nanoseconds / 1e9 + launches * _READING_SECONDS
    fitting = min(_MAX_SAMPLES, most / launches, left / each - 1)
    more = int(min(MIN_SAMPLES, budget / subject.seconds - 1) if in_step else fitting)
    if more > 0 and (in_step or not _has_hidden([calls[0].spans])):
        later = profiling.read(profiling.capture(subject.run, more), subject.module, subject.estimates)
        calls = later if more >= MIN_SAMPLES else calls + later  # The first pays for starting the profiler.
    return _of_calls(subject, calls)


def of_own_calls(subject: ProfiledModule, profiled: profiling.ProfiledCalls) -> Samples:
    """The samples from the profile that was taken while the user's code ran. `subject.run` is not called."""
    if profiled.whole:
        calls = [profiling.read(data, subject.module, subject.estimates)[0] for data in profiled.whole]
        return _of_calls(subject, calls)
    windows = (profiling.read(data, subject.module, subject.estimates, _EVENTS_PER_WINDOW) for data in profiled.windows)
    # The first windows are empty if the call began by compiling.
    running = itertools.dropwhile(lambda window: not window.spans, (window for (window,) in windows))
    return _of_windows(subject, list(running), subject.seconds)[0]


def _of_calls(subject: ProfiledModule, calls: Sequence[profiling.Sample]) -> Samples:
    spans = _innermost(subject, [call.spans for call in calls])
    counts = collections.Counter(name for call in spans for name in _launched(call))
    return Samples(
        [_divide(call, subject.estimates) for call in spans],
        {name: count / len(calls) for name, count in counts.items()},
        min(subject.seconds, typical([call.nanoseconds for call in calls]) / 1e9),
        _has_hidden(spans),
    )


def _in_windows(subject: ProfiledModule, budget: float) -> tuple[Samples, float]:
    """Profile windows at even steps through a call, spread over several calls. Returns what `_of_windows` does."""
    calls, seconds = max(1, min(_WINDOWS, int(budget / subject.seconds))), subject.seconds
    windows, task = {}, measure.Task(subject.run)
    with ThreadPoolExecutor(1, "tenzr-profile") as pool:
        for call in range(calls):
            running, start, captured = pool.submit(measure.sample, task), time.perf_counter(), []
            for index in range(call, 3 * _WINDOWS, calls):  # This call may be slower than the others.
                if wait([running], max(0.0, start + (index + 0.5) / _WINDOWS * seconds - time.perf_counter())).done:
                    break
                captured.append((index, capture_window(), running.done()))
            seconds = min(seconds, running.result().seconds)
            for index, data, is_past_end in captured:
                (window,) = profiling.read(data, subject.module, subject.estimates, _EVENTS_PER_WINDOW)
                if window.spans or not is_past_end:
                    windows[index] = window
    return _of_windows(subject, [windows[index] for index in sorted(windows)], seconds)


def _of_windows(
    subject: ProfiledModule, windows: Sequence[profiling.Sample], call_seconds: float
) -> tuple[Samples, float]:
    """The samples that some windows give, and the most launches per second that any window saw."""
    spans = _innermost(subject, [window.spans for window in windows])
    cost = _cost_of_an_event(subject, spans) if subject.is_on_host else 0.0
    shares, per_launch = [], collections.defaultdict(list)
    for inside in spans:
        counts, divided = collections.Counter(_launched(inside)), _divide(inside, subject.estimates)
        own = {name: max(each - counts[name] * cost, each / 10) for name, each in divided.items()}
        shares.append(_shares(own))
        for name, each in own.items():
            per_launch[name].append(each / counts[name])
    shares = _with_long_kernels(subject, shares)
    seconds = []
    for group in filter(None, (shares[index::_SAMPLES_OF_WINDOWS] for index in range(_SAMPLES_OF_WINDOWS))):
        names = {name for share in group for name in share}
        seconds.append({name: call_seconds * sum(s.get(name, 0) for s in group) / len(group) for name in names})
    typical_launch = {name: typical(times) for name, times in per_launch.items()}
    found = Samples(seconds, subject.launches, call_seconds, _has_hidden(spans), len(shares), typical_launch)
    return found, max((len(window) / WINDOW_SECONDS for window in spans), default=0.0)


def _cost_of_an_event(subject: ProfiledModule, windows: Sequence[Sequence[Span]]) -> float:
    """The seconds that the profiler adds to a launch, as shown by a kernel with no work, such as a loop's counter."""
    idle = [s.end - s.start for spans in windows for s in spans if subject.estimates.get(s.name, 1) < _NO_WORK_SECONDS]
    return min(statistics.median(idle) / 1e9, _PROFILER_SECONDS_PER_LAUNCH) if idle else 0.0


def _with_long_kernels(subject: ProfiledModule, shares: Sequence[dict[str, float]]) -> list[dict[str, float]]:
    """Each window's shares by kernel, with the empty windows given to long kernels.

    The profiler misses a kernel that began before it did, so a window without events may lie within a long one. The
    window goes to the kernels that no window saw, if they could outlast one at a hundredth of the machine's limit.
    In the middle of a loop only kernels that repeat can be the cause. Without any, the machine was busy elsewhere.
    """
    seen = {name for share in shares for name in share}
    long = {
        name: subject.estimates[name] * (count if count >= 0 else 1)
        for name, count in subject.launches.items()
        if name not in seen and subject.estimates[name] * 100 > WINDOW_SECONDS
    }
    filled = []
    for index, share in enumerate(shares):
        before, after = (next(filter(None, side), {}) for side in (shares[index::-1], shares[index:]))
        is_in_loop = not before.keys().isdisjoint(after)
        causes = {name: least for name, least in long.items() if not is_in_loop or subject.launches[name] != 1}
        filled.append(share or _shares(causes))
    return [share for share in filled if share]


def _shares(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {name: value / total for name, value in seconds.items() if value}


def _has_hidden(calls: Sequence[Sequence[Span]]) -> bool:
    return any(map(profiling.is_command_buffer, {span.name for spans in calls for span in spans}))


def _innermost(subject: ProfiledModule, calls: Sequence[Sequence[Span]]) -> list[list[Span]]:
    """The events without those of loops and calls, which span their kernels'. A loop that is one kernel stays."""
    seen = {span.name for spans in calls for span in spans}
    outer = {name for name, inner in subject.inside.items() if not seen.isdisjoint(inner)}
    return [[span for span in spans if span.name not in outer] for spans in calls]


def _launched(spans: Sequence[Span]) -> list[str]:
    """The kernel of each launch. One launch can give several events: overlapping, or in a row, as for a sort."""
    names: list[str] = []
    ends: dict[str, float] = {}
    for span in spans:
        if span.start >= ends.get(span.name, -math.inf) and names[-1:] != [span.name]:
            names.append(span.name)
        ends[span.name] = max(span.end, ends.get(span.name, span.end))
    return names


def _divide(spans: Sequence[Span], estimates: Mapping[str, float]) -> dict[str, float]:
    """Each kernel's seconds. Kernels that run at once share that time, so that no moment counts twice.

    A small kernel that has handed its work to a busy thread pool mostly waits, so it shares by its size.
    """
    edges = [(time, index) for index, span in enumerate(spans) for time in {span.start, span.busy_until, span.end}]
    seconds = dict.fromkeys((span.name for span in spans), 0.0)
    running: dict[int, Span] = {}
    before = 0.0
    for now, index in sorted(edges):
        if running and now > before:
            largest = max(estimates.get(span.name, 0.0) for span in running.values())
            weights = {
                span.name: 1.0 if now <= span.busy_until or not largest else estimates[span.name] / largest
                for span in running.values()
            }
            for name, share in _shares(weights).items():
                seconds[name] += share * (now - before) / 1e9
        before, running[index] = now, spans[index]
        if now >= spans[index].end:
            del running[index]
    return seconds


def typical(values: Sequence[float]) -> float:
    """The lower quartile. Other work on the machine only ever adds time, and often to most of the samples."""
    return sorted(values)[(len(values) - 1) // 4]


def reconciled(samples: Samples) -> dict[str, float]:
    """Each kernel's typical seconds, with the profiler's own cost taken off until together they fit in a call.

    That cost is the same for each launch, so it comes off by launches first, and only the rest in proportion.
    """
    names = dict.fromkeys(name for sample in samples.seconds for name in sample)
    columns = {name: [sample.get(name, 0.0) for sample in samples.seconds] for name in names}
    if samples.windows:
        return {name: sum(column) / len(column) for name, column in columns.items()}
    seconds = {name: typical(column) for name, column in columns.items()}
    spare = {name: min(0.9 * seconds[name], samples.launches[name] * _PROFILER_SECONDS_PER_LAUNCH) for name in names}
    if (excess := sum(seconds.values()) - samples.call_seconds) <= 0:
        return seconds
    taken = min(1.0, excess / sum(spare.values()))
    left = {name: seconds[name] - taken * spare[name] for name in names}
    return {name: share * samples.call_seconds for name, share in _shares(left).items()}
