"""Timing a program that spans processes. A rank that ran it once more than the others would wait for ever."""

import math
from collections.abc import Sequence

import numpy as np

from tenzr_lab.compat import monitoring, settings
from tenzr_lab.timing.measure import Measurement, Task, sample, summarise

_TURNS = 12


def largest(value: float) -> float:
    """The largest of all ranks' values. Every rank must call it."""
    from jax.experimental import multihost_utils

    with settings.backstage(), settings.applied((("mesh", None),)):
        return float(np.max(multihost_utils.process_allgather(np.float32(value))))


def measure(tasks: Sequence[Task], budget: float) -> list[Measurement | None]:
    """Like `measure.measure`, but each count is decided by the slowest rank's clock."""
    with monitoring.counting_compiles() as compiles:
        for task in tasks:
            if task.first_seconds is None:
                sample(task, 1, compiles)
        seconds = [largest(sample(task, 1, compiles)[0]) for task in tasks]
        share = budget / 2 / len(tasks)
        turns = max(1, min(_TURNS, math.floor(budget / 2 / sum(seconds))))
        samples: list[list[tuple[float, int, int]]] = [[] for _ in tasks]
        for _ in range(turns):
            for task, each, found in zip(tasks, seconds, samples, strict=True):
                largest(0.0)  # Or a rank's wait for the others to arrive would count as the program's time.
                found.append(sample(task, max(1, math.floor(share / turns / each)), compiles))
    return [summarise(found) for found in samples]
