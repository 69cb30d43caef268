"""Kernel events from XLA's profiler. The names of the events' statistics are XLA's own."""

import bisect
import contextlib
import itertools
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from tenzr_lab.compat import features, private
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.errors import ExecuteError, first_line

WITHOUT_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}
"""The compiler option that makes a GPU launch each kernel by itself, under its own name."""

_STOP_OTHER = "if jax.profiler is tracing already, stop that first"
_MARK = "tenzr sample"


class Span(NamedTuple):
    """One event of a kernel, in nanoseconds."""

    start: float
    busy_until: float
    """After this time other threads had the kernel's work, which may have been waiting its turn."""
    end: float
    name: str


class Sample(NamedTuple):
    """The events of one device while a function ran, in order."""

    nanoseconds: float
    spans: list[Span]


class ProfiledCalls(NamedTuple):
    """The profiler's captures of the calls that the user's code made of one jitted function."""

    call: Call
    operands: Sequence[Any]
    """Copies of the operands of the first call, unless they are large."""
    whole: list[bytes]
    """The captures of whole calls."""
    windows: list[bytes]
    """If a whole call could have too many events, short windows at even steps through the first call."""


def capture(work: Callable[[], object], times: int = 1) -> bytes:
    """Call a function under the profiler."""
    captured: list[bytes] = []
    with session(captured.append):
        for _ in range(times):
            with sample():
                work()
    return captured[0]


def sample() -> contextlib.AbstractContextManager[Any]:
    """A context that marks one sample of a profiler session."""
    return jax.profiler.TraceAnnotation(_MARK)


@contextlib.contextmanager
def session(keep: Callable[[bytes], object]) -> Iterator[None]:
    """Run the profiler, and pass its capture to `keep`. `jax.profiler.trace` would also write a file of JSON."""
    features.require(features.Feature.PROFILE)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with _without_complaint():
        running = private.ProfilerSession(options)
    try:
        yield
    finally:
        try:
            with _without_complaint():
                captured = running.stop()
        except jax.errors.JaxRuntimeError as error:  # Only now does it say that it could not start.
            raise ExecuteError(f"the profiler did not start ({first_line(error)}); {_STOP_OTHER}") from error
    keep(bytes(captured))


@contextlib.contextmanager
def _without_complaint() -> Iterator[None]:
    """Hide the line that old jaxlibs log about TensorFlow at each start and stop. Pass on the rest of stderr."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A process need not have a standard error.
            original = stack.enter_context(os.fdopen(os.dup(2), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())

            @stack.callback
            def pass_on() -> None:
                os.dup2(original.fileno(), 2)
                held.seek(0)
                original.writelines(line for line in held if b"Can't import tensorflow" not in line)

            os.dup2(held.fileno(), 2)
        yield


def read(captured: bytes, module: str, names: Container[str], most: int | None = None) -> list[Sample]:
    """A sample for each call that was captured, with the events of these instructions of the module.

    Args:
        most: Read no more than this many events of each thread.

    Raises:
        ExecuteError: Nothing was captured.
    """
    marks: list[tuple[float, float]] = []
    launched: dict[Any, float] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # jaxlib's iterator types have no `__module__`.
        planes = sorted(jax.profiler.ProfileData.from_serialized_xspace(captured).planes, key=lambda plane: plane.name)
        devices = [plane for plane in planes if plane.name.startswith("/device:")]
        threads = [line.events for plane in planes if plane.name.startswith("/host:") for line in plane.lines]
        on_device = next(filter(None, (_device_spans(plane, module, names, most) for plane in devices)), [])
        if not on_device:
            timed = [(span.start, span) for span in _host_spans(threads, module, names, most, marks)]
        else:
            for event in itertools.chain.from_iterable(threads):
                if event.name == _MARK:
                    marks.append((event.start_ns, event.duration_ns))
                elif (launch := dict(event.stats).get("correlation_id")) is not None:
                    launched[launch] = event.start_ns
            # A device's events do not say which call they are from, and its clock is not quite the host's.
            timed = [(launched.get(launch, span.start), span) for launch, span in on_device]
    if not marks:
        raise ExecuteError(f"the profiler recorded nothing; {_STOP_OTHER}")
    marks.sort()
    samples = [Sample(length, []) for _, length in marks]
    for time, span in sorted(timed, key=lambda pair: pair[1]):
        samples[max(0, bisect.bisect(marks, time, key=lambda mark: mark[0]) - 1)].spans.append(span)
    return samples


def is_command_buffer(name: str) -> bool:
    """Whether an event stands for several kernels that a GPU launched as one graph."""
    return name.startswith("command_buffer")


def _device_spans(plane: Any, module: str, names: Container[str], most: int | None) -> list[tuple[Any, Span]]:
    """The kernel events of one GPU or TPU, each with the id of its launch.

    A GPU's events name their instruction in a statistic. A TPU's are on one line, under the instruction's text.
    """
    spans = []
    for line in plane.lines:
        for event in itertools.islice(line.events, most):
            stats = dict(event.stats)
            name = re.split("[ =]", event.name.lstrip("%"))[0] if line.name == "XLA Ops" else stats.get("hlo_op", "")
            if stats.get("cuda_graph_id") and (name not in names or name.startswith(("call", "while", "cond"))):
                name = "command_buffer"
            if stats.get("hlo_module", module) == module and (name in names or is_command_buffer(name)):
                end = event.start_ns + event.duration_ns
                spans.append((stats.get("correlation_id"), Span(event.start_ns, end, end, name)))
    return spans


def _host_spans(
    threads: Iterable[Any], module: str, names: Container[str], most: int | None, marks: list[tuple[float, float]]
) -> Iterator[Span]:
    """The kernel events of the first CPU device. The start and length of each sample are added to `marks`.

    A kernel that hands its work to other threads has an event that ends early, and a later one for its real end.
    The thread that logs the real end first runs the kernels that were waiting, so the work ended before those.
    """
    started, ends = [], {}
    for thread in threads:
        here: list[tuple[float, str]] = []
        for event in itertools.islice(thread, most):
            if (name := event.name) == _MARK:
                marks.append((event.start_ns, event.duration_ns))
            elif name.startswith("end: "):
                ends[dict(event.stats).get("_c", "")] = event.start_ns, here
            elif name in names and (stats := dict(event.stats)).get("hlo_module") == module:
                here.append((event.start_ns, name))
                started.append((stats.get("device_ordinal", 0), stats.get("_p"), *here[-1], event.duration_ns))
        here.sort()
    first = min((device for device, *_ in started), default=0)
    for device, key, start, name, length in started:
        if device == first:
            end, kernels = ends.get(key, (start + length, []))
            later = (kernels[index] for index in range(bisect.bisect(kernels, (start, name)), len(kernels)))
            following = next((time for time, other in later if other != name or time > end), end)
            yield Span(start, start + length, max(start + length, min(end, following)), name)
