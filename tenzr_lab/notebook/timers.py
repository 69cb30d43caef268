"""IPython's timers inside a recorded cell.

`%time` is recorded like any other code, and a note gives the recorder's share of its figure. Of `%timeit`'s calls only
the first is recorded, and it is kept out of the figure. `%prun` is left alone, since it would profile the recorder.
"""

import ast
import contextlib
import functools
import itertools
import linecache
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import jax
from IPython.core.magics import execution

from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.compat import arrays, monitoring, observing, sources
from tenzr_lab.notes import Wording
from tenzr_lab.program.source import current_line

_LEAST_WAIT = 300e-6  # A shorter wait may be only the device's thread waking up.

_SHARE = Wording(
    "timer",
    "of the {seconds:seconds} that {timer} measured, the recorder took at least {own:seconds} ({share:.0%}); %timeit, "
    "or a cell without %%tenzr, gives the plain time",
)
_TIMED_FROM_OUTSIDE = Wording(
    "timer",
    "%%time above %%tenzr also measures the making of this report. The cell itself took {seconds:seconds}, of which "
    "the recorder took at least {own:seconds}",
)
_ONE_CALL = Wording(
    "timer",
    "with -n1, the first of %timeit's runs is the call that was recorded. The recorder's {own:seconds} were taken off, "
    "but a recorded call also misses JAX's fast path; -n2 or more is undisturbed",
)
_DID_NOT_WAIT = Wording(
    "timer",
    "{timer} did not wait for the device: it measured {seconds:seconds}, and the true time is about {true:seconds} "
    "(one call, until its results were ready). JAX returns before they are; put jax.block_until_ready(...) around it",
)


@contextlib.contextmanager
def recording_timers(shell: Any, recorder: Recorder, file: str) -> Iterator[None]:
    """Wrap `%time`, `%timeit` and `%prun` while the cell of this `file` runs."""

    def wrapped(kind: str, name: str, magic: Callable[..., Any]) -> Callable[..., Any]:
        label = f"%%{name}" if kind == "cell" else f"%{name}"

        @functools.wraps(magic)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with contextlib.ExitStack() as stack:
                if name == "prun":
                    stack.enter_context(observing.stepping_aside("work under %prun"))
                elif observing.is_observed() and name == "timeit":
                    stack.enter_context(_first_call_recorded(recorder, label, current_line(file)))
                elif observing.is_observed():
                    if kind == "cell" and current_line(file) == 1 and len(args) > 1:
                        stack.enter_context(_compiled_as_the_cell(shell, file, args[1]))
                    stack.enter_context(_share_noted(recorder, label, current_line(file)))
                return magic(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for kind, magics in shell.magics_manager.magics.items():
            for name in ("time", "timeit", "prun"):
                if (magic := shell.find_magic(name, kind)) is not None:
                    stack.callback(magics.__setitem__, name, magic)
                    magics[name] = wrapped(kind, name, magic)
        start = perf_counter()
        yield
    if any(frame.f_code.co_filename.startswith("<timed e") for frame in sources.stack()):
        recorder.parts.add_note(_TIMED_FROM_OUTSIDE.at(None, seconds=perf_counter() - start, own=recorder.own_seconds))


def _wait_for(pending: Sequence[Any]) -> float:
    """Wait for these arrays, and return the seconds that the device still needed."""
    start, waited = perf_counter(), False
    for array in pending:
        # The user's own wait would raise a failed computation's error, and so the workbench's must not.
        with contextlib.suppress(Exception):
            if not array.is_deleted() and not array.is_ready():
                waited = True
                array.block_until_ready()
    return perf_counter() - start if waited else 0.0


@contextlib.contextmanager
def _share_noted(recorder: Recorder, timer: str, line: int | None) -> Iterator[None]:
    with _last_result(recorder) as last:
        start, before = perf_counter(), recorder.own_seconds
        yield
        seconds, own = perf_counter() - start, recorder.own_seconds - before
    if own > 0:
        recorder.parts.add_note(_SHARE.at(line, timer=timer, seconds=seconds, own=own, share=own / seconds))
        # A folded loop's last calls were not seen.
        wait = _wait_for([*last, *(jax.live_arrays() if recorder.parts.loops else ())])
        if wait > max(_LEAST_WAIT, seconds / 10):
            recorder.parts.add_note(_DID_NOT_WAIT.at(line, timer=timer, seconds=seconds, true=seconds - own + wait))


@contextlib.contextmanager
def _last_result(recorder: Recorder) -> Iterator[list[Any]]:
    """Holds the buffer of the latest call's smallest result. The user's array is still freed when they drop it."""
    last: list[Any] = []

    def hold(results: Sequence[Any]) -> None:
        held = [array for array in results if type(array) in arrays.DEVICE_ARRAYS and hasattr(array, "is_ready")]
        if held and (array := min(held, key=lambda array: array.size)).is_fully_addressable:
            last[:] = [shard for shard in [array.addressable_data(0)] if shard is not array]

    previous, recorder.on_results = recorder.on_results, hold
    try:
        yield last
    finally:
        recorder.on_results = previous


@contextlib.contextmanager
def _compiled_as_the_cell(shell: Any, file: str, body: str) -> Iterator[None]:
    """Give the body of `%%time` its lines in the cell. IPython compiles it under a name that has no source."""
    compiler = shell.compile

    class Compiler:
        def __getattr__(self, name: str) -> Any:
            return getattr(compiler, name)

        def __call__(self, tree: Any, filename: str, mode: str) -> Any:
            if filename.startswith("<timed e"):
                tree, filename = ast.increment_lineno(tree), file
            return compiler(tree, filename, mode)

    lines = ["%%time\n", *shell.transform_cell(body).splitlines(keepends=True)]
    linecache.cache[file] = len(body), None, lines, file
    shell.compile = Compiler()
    try:
        yield
    finally:
        shell.compile = compiler


@contextlib.contextmanager
def _first_call_recorded(recorder: Recorder, timer: str, line: int | None) -> Iterator[None]:
    figures: list[tuple[int, float]] = []
    first = _FirstCall(recorder)
    original: Any = execution.Timer

    class Timer(original):
        def timeit(self, number: int) -> float:
            __tracebackhide__ = True
            execution.Timer = original
            inner: Any = vars(self)["inner"]
            if not figures:
                self.inner = functools.partial(first.run, inner, number)
            try:
                figures.append((number, super().timeit(number)))
            finally:
                self.inner = inner
            return figures[-1][1]

        def repeat(self, repeat: int, number: int) -> list[float]:
            __tracebackhide__ = True
            first.is_in_figure = not figures
            return super().repeat(repeat, number)

    execution.Timer = Timer
    try:
        with observing.looking_away() as first.looking:
            yield
    finally:
        execution.Timer = original
    if figures and first.own > 0:
        number = figures[-1][0]
        seconds = min(total / number for count, total in figures if count == number)
        if first.is_in_figure and number == 1:
            recorder.parts.add_note(_ONE_CALL.at(line, own=first.own))
        if first.wait > max(_LEAST_WAIT, 1.25 * seconds):
            recorder.parts.add_note(_DID_NOT_WAIT.at(line, timer=timer, seconds=seconds, true=seconds + first.wait))


class _FirstCall:
    """Runs `%timeit`'s loop with its first turn recorded. The statement runs exactly as often as it would have."""

    looking: Callable[[], contextlib.AbstractContextManager[Any]]

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_in_figure = False
        self.own = self.wait = self._seconds = self._with_wait = 0.0
        self._compiles = monitoring.Compiles()

    def run(self, inner: Callable[..., float], number: int, turns: Iterator[None], clock: Callable[[], float]) -> float:
        """Returns the loop's time, in which the recorded call counts as one of the others unless it compiled."""
        __tracebackhide__ = True
        recorded = self._turn(turns, clock)
        with contextlib.closing(recorded):
            total = inner(itertools.chain(recorded, turns), clock)
        others = max(0.0, total - self._with_wait)
        if number == 1 or self._compiles.count:
            return others + max(self._seconds - self.own, self._seconds / 100)
        return others * number / (number - 1)

    def _turn(self, turns: Iterator[None], clock: Callable[[], float]) -> Any:
        entered, before = clock(), self._recorder.own_seconds
        with _last_result(self._recorder) as last, monitoring.counting_compiles() as self._compiles, self.looking():
            start = clock()
            yield from itertools.islice(turns, 1)
            self._seconds = clock() - start
            self.wait = _wait_for(last)
        last.clear()
        self.own, self._with_wait = self._recorder.own_seconds - before, clock() - entered
