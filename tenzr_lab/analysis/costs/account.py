"""The account of a cell's wall time, made from the spans that were timed exactly and the samples between them."""

import bisect
import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tenzr_lab.program.ir import Op
from tenzr_lab.program.source import Source

Phase = Literal["trace", "lower", "compile", "load", "run", "python", "workbench"]
"""`load` is a load from JAX's disk cache."""

RECORDING = "recording"
REPORTING = "this report"
EARLIER_WORK = "earlier work"
"""Stands for the function of what the device still had to do when the code began."""
SLOW_SECONDS = 0.2
"""A function that takes this long to trace, lower and compile has its ops counted by line."""
_CARRIED_SAMPLES = 2  # A gap between spans that has no sample of its own uses one from at most this far back.


class Key(NamedTuple):
    """The phase, function and line that some time was spent on."""

    phase: Phase
    function: str = ""
    line: int | None = None


RECORDER = Key("workbench", RECORDING)


@dataclasses.dataclass(frozen=True)
class AccountRow:
    phase: Phase
    function: str
    line: int | None
    seconds: float
    count: int | None = None
    """How many traces, compiles or calls; None where they were not counted."""
    is_after: bool = False
    """Whether this time came after the code's last line."""


def by_phase(rows: Iterable[Mapping[Any, Any]]) -> dict[str, float]:
    """From the rows of `report.account`, the code's `total` seconds and those of each phase; or nothing."""
    spent = dict.fromkeys(("total", "trace", "lower", "compile", "run", "python", "workbench"), 0.0)
    for row in rows:
        if row.get("phase") in spent and row.get("function") != REPORTING and isinstance(row.get("seconds"), float):
            spent[row["phase"]] += row["seconds"]
            spent["total"] += row["seconds"]
    return spent if spent["total"] else {}


@dataclasses.dataclass(frozen=True)
class SlowStageLines:
    """The lines that made the ops of a function that was slow to trace or compile."""

    function: str
    ops: int
    lines: Sequence[tuple[Source | None, int]]


@dataclasses.dataclass(frozen=True)
class Account:
    entries: Sequence[AccountRow]
    until: float
    """The `perf_counter` reading up to which the entries reach."""
    origins: Sequence[SlowStageLines] = ()
    subject: str = "The cell"
    is_finished: bool = True
    """False if the device was still running the code's work when the account was closed."""

    def extended(self, until: float, running: Mapping[str, float] | None = None) -> "Account":
        """The account up to a later moment. The added time is the report's, except for the device's `running`."""
        late = [AccountRow("run", name, None, seconds, is_after=True) for name, seconds in (running or {}).items()]
        others = [entry for entry in self.entries if (entry.phase, entry.function) != ("workbench", REPORTING)]
        total = sum(entry.seconds for entry in self.entries) + until - self.until
        rest = max(0.0, total - sum(entry.seconds for entry in (*others, *late)))
        entries = (*others, *late, AccountRow("workbench", REPORTING, None, rest, is_after=True))
        return dataclasses.replace(self, entries=entries, until=until)


class PhaseSpan(NamedTuple):
    """A stretch of time that was measured exactly."""

    start: float
    end: float
    key: Key
    before: Key | None = None
    """The key for the gap before this span, if no sample falls into that gap."""


class StackSample(NamedTuple):
    """A sample of the code's thread, as `samples.interpreted` reads it."""

    time: float
    key: Key
    waits_for: Mapping[str, float]
    """The functions that a wait at this moment is for, each with its share."""
    is_waiting: bool
    """Whether the thread was somewhere that can wait for the device."""
    is_device_busy: bool
    idle: float
    """The share of the time since the sample before that the thread spent off the CPU."""
    is_prompt: bool
    """Whether the thread had let go of the GIL, in a call of the device, when the sample was due."""
    can_block: bool
    """False if the functions run on the calling thread, so that time off the CPU was only a wait for a core."""


def cover(spans: list[PhaseSpan], new: PhaseSpan) -> None:
    """Add a span that has just ended. It replaces the spans inside it, except compiles and the stages in a call."""
    if not spans or spans[-1].end <= new.start:  # The usual case.
        return spans.append(new) if new.end > new.start else None
    inside = []
    while spans and (spans[-1].start + spans[-1].end) / 2 >= new.start:
        inside.append(spans.pop())
    kept = [old for old in reversed(inside) if new.key.phase == "run" or old.key.phase in ("compile", "load")]
    start = max(new.start, spans[-1].end) if spans else new.start
    for old in kept:
        # Around its stages, a first call runs JAX's own Python and nothing on the device.
        is_preparing = new.key.phase == "run" and old.key.phase in ("lower", "compile", "load")
        if old.start > start:
            spans.append(PhaseSpan(start, old.start, Key("python", "", new.key.line) if is_preparing else new.key))
        spans.append(old._replace(start=max(start, old.start)))
        start = old.end
    if new.end > start:
        spans.append(new._replace(start=start))
    return None


def packed(end: float, running: float, recording: float, key: Key, before: Key) -> list[PhaseSpan]:
    """Two spans up to `end`, for the seconds that several calls took in all, and for those of their hooks."""
    middle = end - recording
    return [PhaseSpan(middle - running, middle, key, before), PhaseSpan(middle, end, RECORDER)]


def apportion(start: float, end: float, spans: Sequence[PhaseSpan], samples: Sequence[StackSample]) -> dict[Key, float]:
    """Give each moment from `start` to `end` to one key."""
    spent: dict[Key, float] = collections.defaultdict(float)
    waits: dict[tuple[Key, Key, bool], list[float]] = collections.defaultdict(lambda: [0.0] * 3)
    times = [sample.time for sample in samples]
    for seconds, until, key, sample, is_exact in _pieces(start, end, spans, samples):
        if key.phase == "workbench":
            # Recording adds no time while the device has work to go on with.
            index = bisect.bisect_left(times, until)
            if 0 < index < len(samples) and samples[index - 1].is_device_busy and samples[index].is_device_busy:
                key, sample = Key("run"), samples[index]
        if sample is None:
            spent[key] += seconds
        elif is_exact:
            is_held_up = sample.is_device_busy and "run" in (key.phase, sample.key.phase)
            for function, share in sample.waits_for.items():
                spent[Key("run", function, key.line) if is_held_up else key] += seconds * share
        elif not sample.is_waiting:
            spent[sample.key] += seconds
        else:
            otherwise = Key("python") if sample.key.phase == "run" else sample.key  # Python's line is unknown.
            for function, share in sample.waits_for.items():
                total = waits[Key("run", function, sample.key.line), otherwise, sample.can_block]
                for index, part in enumerate((1.0, sample.idle, sample.is_prompt * (1 - sample.idle))):
                    total[index] += seconds * share * part
    for (key, otherwise, can_block), (seconds, idle, prompt) in waits.items():
        # Samples gather where the GIL is let go, so Python's time must be taken out. A wait is time off the CPU.
        # A small program runs on the calling thread instead, and its share is that of the prompt samples.
        on_this_thread = seconds * min(1.0, prompt / (seconds - idle)) if seconds > idle else seconds
        running = max(idle, on_this_thread) if can_block else on_this_thread
        spent[key] += running
        spent[otherwise] += seconds - running
    return spent


def _pieces(
    start: float, end: float, spans: Sequence[PhaseSpan], samples: Sequence[StackSample]
) -> Iterator[tuple[float, float, Key, StackSample | None, bool]]:
    """Cut the time at each sample and span. Each piece is its length, end, key, sample, and whether it is in a span."""
    times, starts = [sample.time for sample in samples], [span.start for span in spans]

    def is_between_spans(index: int) -> bool:
        place = bisect.bisect(starts, times[index])
        return place == 0 or spans[place - 1].end < times[index]

    @functools.cache
    def carried(last: int) -> StackSample | None:
        near = (index for index in range(last, last - 1 - _CARRIED_SAMPLES, -1) if 0 <= index < len(samples))
        return next((samples[index] for index in near if is_between_spans(index)), None)

    last, limits = bisect.bisect(times, start), [*times, math.inf]
    for left, right, key, is_exact in _stretches(start, end, spans):
        rest = None
        while limits[last] <= right:
            rest, last = samples[last], last + 1
            yield rest.time - left, rest.time, key, rest, is_exact
            left = rest.time
        yield right - left, right, key, rest if rest is not None or is_exact else carried(last), is_exact


def _stretches(start: float, end: float, spans: Sequence[PhaseSpan]) -> Iterator[tuple[float, float, Key, bool]]:
    """The spans and the gaps between them: the start, end and key of each, and whether it is a span."""
    for span in spans:
        if span.start > start:
            yield start, span.start, span.before or Key("python", "", span.key.line), False
        if span.end > start:
            yield max(start, span.start), span.end, span.key, True
            start = span.end
    if end > start:
        yield start, end, Key("python"), False


def origins(function: str, ops: Iterable[Op]) -> SlowStageLines:
    """Count ops by the user's line, at any depth. A body counts each time that it is called, and a loop's once."""
    known: dict[int, collections.Counter[Source | None]] = {}

    def count(ops: Iterable[Op]) -> collections.Counter[Source | None]:
        found = collections.Counter[Source | None]()
        for op in ops:
            found[op.source] += not op.operator.bodies
            for body in op.operator.bodies:
                if id(body) not in known:
                    known[id(body)] = count(body.ops)
                for source, number in known[id(body)].items():
                    found[source or op.source] += number
        return +found

    counts = count(ops)
    return SlowStageLines(function, counts.total(), tuple(counts.most_common(5)))
