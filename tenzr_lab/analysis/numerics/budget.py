"""The time and the memory that evaluating a program again may take."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from tenzr_lab import units
from tenzr_lab.compat import capping, monitoring
from tenzr_lab.errors import StoppedShort
from tenzr_lab.limits import SECONDS_TO_COMPILE_AN_OP, Limits


class Budget:
    """The limits on one evaluation.

    Work that nobody asked for has the report's deadline, in `limits`. Work that was asked for has none. It may
    run for `seconds`, and compile for `compile_seconds` on top of those.
    """

    def __init__(
        self,
        seconds: float = math.inf,
        compile_seconds: float = math.inf,
        spare_bytes: Callable[[], float] = lambda: math.inf,
        limits: Limits | None = None,
    ) -> None:
        self._limits = limits or Limits()
        self._seconds, self._compile_seconds, self._spare_bytes = seconds, compile_seconds, spare_bytes
        self._start, self._compiles = time.perf_counter(), monitoring.Compiles()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Start the clock, and give capped `while` loops the same time."""
        left = self._limits.seconds_left()
        with monitoring.counting_compiles() as self._compiles, capping.allowing(min(self._seconds, left)):
            self._start = time.perf_counter()
            yield

    @property
    def is_asked(self) -> bool:
        """Whether the user asked for this work, so that it has no deadline."""
        return math.isinf(self._limits.seconds)

    @property
    def is_half_spent(self) -> bool:
        return self._spent_seconds() > self._seconds / 2

    def _spent_seconds(self) -> float:
        return self._compiles.without(time.perf_counter() - self._start)

    def check(self, expected_seconds: float = 0.0) -> None:
        """Raises `StoppedShort` if the time is spent, or would be by work that is expected to take this long."""
        self._check_deadline(expected_seconds)
        if self._spent_seconds() + expected_seconds > self._seconds:
            raise StoppedShort(f"it needs more than its budget of {units.seconds(self._seconds)}; raise --budget")
        if self._compiles.seconds > self._compile_seconds:
            limit = units.seconds(self._compile_seconds)
            raise StoppedShort(f"compiling its ops one by one took over {limit}; run the cell again to go further")

    def check_compile(self, ops: int) -> None:
        """Raises `StoppedShort` if compiling so many ops as one, which cannot be stopped, would miss the deadline."""
        self._check_deadline(ops * SECONDS_TO_COMPILE_AN_OP)

    def _check_deadline(self, expected_seconds: float) -> None:
        if expected_seconds >= self._limits.seconds_left():
            deadline = units.seconds(self._limits.seconds)
            raise StoppedShort(f"it does not fit in the report's {deadline}; add --budget 60s")

    def check_memory(self, nbytes: float) -> None:
        """Raises `StoppedShort` if this much cannot be held at once."""
        if nbytes > self._spare_bytes():
            sizes = f"{units.size(nbytes)}, and only {units.size(self._spare_bytes())} can be spared"
            fix = "try a smaller batch" if self.is_asked else "--budget 60s allows more"
            raise StoppedShort(f"it would hold {sizes}; {fix}")
