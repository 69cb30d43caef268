"""A clock that the machine's load cannot affect, for tests of what gets timed and how."""

import dataclasses
import threading
import time

import pytest

from tenzr_lab.advice import checking
from tenzr_lab.timing import machine, measure


class Clock:
    """Stands in for `time.perf_counter` on the main thread. It moves only when it is read, or by `sleep`."""

    def __init__(self):
        self._now, self._real = 0.0, time.perf_counter
        self.per_sample = 0.004
        """How long the calls of each sample seem to take together."""
        self.per_other_read = 1e-6

    def __call__(self):
        if threading.current_thread() is not threading.main_thread():
            return self._real()
        self._now += self.per_other_read
        return self._now

    def sleep(self, seconds):
        self._now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Use it with budgets of at most a second: the sampler would make a longer sample by adding calls without end."""
    fake, sample = Clock(), measure.sample

    def slowed(task, *given):
        def settle():
            if task.settle is not None:
                task.settle()
            fake.sleep(fake.per_sample - fake.per_other_read)  # The read that ends the sample adds the rest.

        return sample(dataclasses.replace(task, settle=settle), *given)

    monkeypatch.setattr(time, "perf_counter", fake)
    for module in (measure, machine, checking):  # Each has the function under a name of its own.
        monkeypatch.setattr(module, "sample", slowed)
    return fake
