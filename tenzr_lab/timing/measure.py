"""Timing calls: warmed up, calibrated, interleaved, and within a budget."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tenzr_lab.compat import arrays, monitoring, settings
from tenzr_lab.errors import StoppedShort

# Few turns and long ones: after the other side's turn, a call takes about 15 ms to get back to its speed.
_TURNS = 4
_SAMPLES_PER_TURN = 5
_RANK_TURNS = 12  # With several processes, a turn is one sample.
_COLD_START = 0.1  # An executable's first call can be 100 times its second, but only by about this many seconds.
_SHARE = 0.5  # The share of the budget that is planned for samples. The rest absorbs warming up and a busy machine.
_DISPATCH_SAMPLES = 51


@dataclasses.dataclass(frozen=True)
class Task:
    """Something to time."""

    run: Callable[[], object]
    """Makes one call, and waits for the device."""
    first: Callable[[float], object] | None = None
    """Makes the first call instead, given a deadline on `time.perf_counter`. It raises `StoppedShort` to give up."""
    first_seconds: float | None = None
    """If the first call has been made already, how long it took."""
    settle: Callable[[], object] | None = None
    """Ends each sample, for work that `run` cannot wait for."""
    prepare: Callable[[], object] | None = None
    """Comes before each call, and is not timed."""


class Sample(NamedTuple):
    """Some calls in a row, timed together."""

    seconds: float
    """Per call."""
    calls: int = 1
    compiles: int = 0


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The seconds that one call takes, from several samples."""

    median: float
    iqr: float
    """The interquartile range of the samples; NaN if there were fewer than four."""
    runs: int
    compiles: float
    """JAX compiles per timed call."""


def wait(value: Any) -> None:
    """Wait for the arrays in a value."""
    kind = type(value)
    if kind in arrays.DEVICE_ARRAYS:
        if not value.is_deleted():
            value.block_until_ready()
    elif kind in (list, tuple, dict):
        for item in value.values() if kind is dict else value:
            wait(item)
    elif kind not in (int, float, str, bool) and value is not None:
        # One level at a time, since flattening a dict sorts its keys, which may fail.
        children = dict(value) if isinstance(value, dict) else jax.tree.leaves(value, is_leaf=lambda x: x is not value)
        if isinstance(children, dict) or not any(child is value for child in children):
            wait(children)


def measure(tasks: Sequence[Task], budget: float) -> list[Measurement | None]:
    """Time each task. They take turns, so that a change in the machine's load affects them alike.

    Every task gets its first call, even past the budget. The result is None if that call gave up, or if it
    compiled and left no time for another.
    """
    deadline = time.perf_counter() + budget
    target = budget * _SHARE / (_TURNS * _SAMPLES_PER_TURN * len(tasks))
    with monitoring.counting_compiles() as compiles:
        samplers = [_Sampler(task, compiles) for task in tasks]
        for sampler in samplers:
            sampler.warm_up(time.perf_counter() + budget)
        # One task's slow first call must not leave the others with only their cold ones.
        deadline = max(deadline, time.perf_counter() + budget * _SHARE)
        for sampler in samplers:
            sampler.calibrate(target, budget, deadline)
        turns = samplers * _TURNS
        for index, sampler in enumerate(turns):
            sampler.take_turn((deadline - time.perf_counter()) / (len(turns) - index), deadline)
    return [sampler.result() for sampler in samplers]


class _Sampler:
    """Collects one task's samples."""

    def __init__(self, task: Task, compiles: monitoring.Compiles) -> None:
        self._task, self._compiles = task, compiles
        self._seconds = math.inf  # The latest estimate for one call.
        self._calls, self._is_quick = 1, False
        self._samples: list[Sample] = []
        self._fallback: list[Sample] = []  # A call that only warmed up. It counts if there is no time for a sample.

    def warm_up(self, deadline: float) -> None:
        task = self._task
        if task.prepare is not None:
            task.prepare()
        compiling = self._compiles.seconds
        run = task.run if task.first is None else functools.partial(task.first, deadline)
        try:
            if task.first_seconds is None:
                first = sample(Task(run, settle=task.settle), 1, self._compiles)
            else:
                first = Sample(task.first_seconds)
        except StoppedShort:
            return
        self._seconds = max(first.seconds - (self._compiles.seconds - compiling), 1e-9)
        self._fallback = [] if first.compiles else [first]

    def calibrate(self, target: float, budget: float, deadline: float) -> None:
        """Find how many calls fill a sample, so that the clock's resolution does not matter."""
        if self._task.first_seconds is not None and self._seconds <= max(budget, _COLD_START):
            self._fallback = [self._time()]
        while self._seconds < target and self._fits(deadline):
            self._fallback = [self._time()]
            if self._seconds * self._calls >= target / 4:
                break
            self._calls *= 4
        self._calls = max(1, round(target / self._seconds))
        self._is_quick = self._seconds < 3 * target

    def take_turn(self, share: float, deadline: float) -> None:
        """Take one sample if the deadline allows, and more while they fit in `share` seconds."""
        end = time.perf_counter() + share
        if self._is_quick and self._fits(end):
            self._time()  # The other side's turn has left the CPU's caches and XLA's threads cold.
        for index in range(_SAMPLES_PER_TURN):
            if self._fits(end if index else deadline):
                self._samples.append(self._time())

    def _fits(self, deadline: float) -> bool:
        return time.perf_counter() + self._seconds * self._calls <= deadline

    def _time(self) -> Sample:
        start = time.perf_counter()
        found = sample(self._task, self._calls, self._compiles)
        # Preparing is not timed, but it uses up the budget.
        self._seconds = found.seconds if self._task.prepare is None else (time.perf_counter() - start) / self._calls
        return found

    def result(self) -> Measurement | None:
        return summarise(samples) if (samples := self._samples or self._fallback) else None


def sample(task: Task, calls: int = 1, compiles: monitoring.Compiles | None = None) -> Sample:
    """Time some calls in a row. Their compiles are counted only if a running count is given."""
    compiles = compiles or monitoring.Compiles()
    run, prepare, count, start = task.run, task.prepare, compiles.count, time.perf_counter()
    for _ in range(calls):
        if prepare is not None:
            paused = time.perf_counter()
            prepare()
            start += time.perf_counter() - paused
        run()
    if task.settle is not None:
        task.settle()
    return Sample(max((time.perf_counter() - start) / calls, 1e-9), calls, compiles.count - count)


def contradicts(task: Task, low: float, high: float, budget: float) -> bool:
    """Whether a task's time is outside this range. Single calls are cold and noisy, so the quickest of a few counts."""
    deadline = time.perf_counter() + budget
    for _ in range(_SAMPLES_PER_TURN * 2):
        if (seconds := sample(task).seconds) <= high or time.perf_counter() > deadline:
            break
    return not low <= seconds <= high


def summarise(samples: Sequence[Sample]) -> Measurement:
    seconds, calls, compiles = zip(*samples, strict=True)
    low, _, high = statistics.quantiles(seconds, method="inclusive") if len(seconds) >= 4 else [math.nan] * 3
    return Measurement(statistics.median(seconds), high - low, sum(calls), sum(compiles) / sum(calls))


def largest_of_all_ranks(value: float) -> float:
    """The largest of all ranks' values. Every rank must call it."""
    from jax.experimental import multihost_utils

    with settings.without_recording(), settings.applied((("mesh", None),)):
        return float(np.max(multihost_utils.process_allgather(np.float32(value))))


def measure_on_all_ranks(tasks: Sequence[Task], budget: float) -> list[Measurement | None]:
    """Like `measure`, but the slowest rank's clock decides each count, since all ranks must make the same calls."""
    with monitoring.counting_compiles() as compiles:
        for task in tasks:
            if task.first_seconds is None:
                sample(task)
        seconds = [largest_of_all_ranks(sample(task).seconds) for task in tasks]
        share = budget * _SHARE / len(tasks)
        turns = max(1, min(_RANK_TURNS, math.floor(budget * _SHARE / sum(seconds))))
        samples: list[list[Sample]] = [[] for _ in tasks]
        for _ in range(turns):
            for task, each, found in zip(tasks, seconds, samples, strict=True):
                largest_of_all_ranks(0.0)  # A barrier, or the wait for the other ranks would be timed too.
                found.append(sample(task, max(1, math.floor(share / turns / each)), compiles))
    return [summarise(found) for found in samples]


def dispatch_seconds() -> float:
    """The time of a compiled call that has no work to do. It is measured anew, since it changes with the load."""
    with settings.without_recording(), settings.applied((("mesh", None), ("jax_default_device", None))):
        task = _trivial_task()
        return statistics.median(sample(task).seconds for _ in range(_DISPATCH_SAMPLES))


@functools.cache
def _trivial_task() -> Task:
    scalar = jax.device_put(np.float32(1))
    compiled = jax.jit(lambda value: value + value).lower(scalar).compile()
    return Task(lambda: compiled(scalar).block_until_ready())
