"""Per-kernel times from JAX's profiler. The names of its statistics are XLA's own."""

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
    spans = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # jaxlib's iterator types have no `__module__`.
        for line in (line for profile in profiles for plane in profile.planes for line in plane.lines):
            for event in line.events:
                stats = dict(event.stats)
                if "hlo_op" in stats and stats.get("hlo_module") == module:
                    spans.append((stats["hlo_op"], event.start_ns, event.start_ns + event.duration_ns))
    # One launch can give several events, nested or on several threads. Those that overlap are one.
    launches: list[list[Any]] = []
    for name, start, end in sorted(spans):
        if launches and launches[-1][0] == name and start < launches[-1][2]:
            launches[-1][2] = max(launches[-1][2], end)
        else:
            launches.append([name, start, end])
    return [(name, (end - start) / 1e9) for name, start, end in launches]
