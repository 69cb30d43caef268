"""Per-kernel times from JAX's profiler. The names of its statistics are XLA's own."""

import bisect
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def kernel_events(run: Callable[[], object], module: str) -> list[tuple[str, float]]:
    """The HLO instruction and the seconds of each launch that `run` causes in the module of this name."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory(prefix="tenzr-profile-") as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        profiles = [jax.profiler.ProfileData.from_file(str(path)) for path in Path(folder).rglob("*.xplane.pb")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # jaxlib's iterator types have no `__module__`.
        spans = _spans([line for profile in profiles for plane in profile.planes for line in plane.lines], module)
    # One launch can give several events, nested or on several threads. Those that overlap are one.
    launches: list[list[Any]] = []
    for name, start, end in sorted(spans):
        if launches and launches[-1][0] == name and start < launches[-1][2]:
            launches[-1][2] = max(launches[-1][2], end)
        else:
            launches.append([name, start, end])
    return [(name, (end - start) / 1e9) for name, start, end in launches]


def _spans(threads: list[Any], module: str) -> list[tuple[str, float, float]]:
    """The name, start and end of each kernel's events.

    On CPU, a kernel that hands its work to other threads has an event that ends early, and a later mark for
    its real end. The thread that makes the mark first runs the kernels that were waiting, so the work was
    done by the start of the first of those.
    """
    started, marks = [], {}
    for thread in threads:
        here: list[tuple[float, str]] = []
        for event in thread.events:
            stats = dict(event.stats)
            if "hlo_op" in stats and stats.get("hlo_module") == module:
                here.append((event.start_ns, stats["hlo_op"]))
                started.append((stats["hlo_op"], event.start_ns, event.start_ns + event.duration_ns, stats.get("_p")))
            elif event.name.startswith("end: ") and "_c" in stats:
                marks[stats["_c"]] = event.start_ns, here
        here.sort()
    spans = []
    for name, start, end, link in started:
        mark, kernels = marks.get(link, (end, []))
        later = (kernels[index] for index in range(bisect.bisect(kernels, (start, name)), len(kernels)))
        following = next((time for time, other in later if other != name or time > mark), mark)
        spans.append((name, start, max(end, min(mark, following))))
    return spans
