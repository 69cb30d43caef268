"""The one deadline, and the one bound on memory, for all that a report does without being asked."""

import contextlib
import math
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

LEAST_SECONDS = 10.0
"""A report may take this long, or as long as the cell took if that is more."""
# Counting and drawing come last, and cannot be left out.
_SHARE_FOR_DRAWING, _SECONDS_TO_DRAW_AN_OP = 0.15, 0.5e-3
SECONDS_TO_COMPILE_AN_OP = 2e-3
"""About the time that XLA takes to compile one op on a CPU."""
# A report may raise the process's peak memory by the larger of these.
_LEAST_BYTES, _SHARE_OF_THE_PEAK = 256 * 10**6, 1 / 4


class Limits:
    """The time and the memory that are left. `Limits()` sets none, and is for work that was asked for."""

    def __init__(self, seconds: float = math.inf, most_bytes: float = math.inf) -> None:
        self.seconds, self._most_bytes = seconds, most_bytes
        self._end = time.perf_counter() + seconds * (1 - _SHARE_FOR_DRAWING)

    @classmethod
    def after(cls, code_seconds: float) -> "Limits":
        """The limits from now on, for the report on code that ran for `code_seconds`."""
        peak = _peak_bytes()
        return cls(max(LEAST_SECONDS, code_seconds), peak + max(_LEAST_BYTES, _SHARE_OF_THE_PEAK * peak))

    def leave_time_to_draw(self, ops: int) -> None:
        self._end -= min(ops * _SECONDS_TO_DRAW_AN_OP, self.seconds / 4)

    def seconds_left(self) -> float:
        return max(0.0, self._end - time.perf_counter())

    def bytes_left(self) -> float:
        """How much more memory the process may take than it has now."""
        return (
            math.inf
            if math.isinf(self._most_bytes)
            else max(0.0, self._most_bytes - psutil.Process().memory_info().rss)
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the deadline's clock during a step that has a budget of its own."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._end += time.perf_counter() - start


def _peak_bytes() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def available_memory(device: str | None = None) -> float:
    """The bytes that are free on a kind of device, as `Compiled.device` names it; by default, on JAX's own.

    For a CPU, that is the memory that the host can use without swapping, within the container's limit. Another device
    that reports no limit is taken to have none.
    """
    import jax

    own = [each for each in jax.local_devices() if device is None or device.endswith(each.device_kind)]
    if reports := [stats for each in own if "bytes_limit" in (stats := each.memory_stats() or {})]:
        return float(min(stats["bytes_limit"] - stats.get("bytes_in_use", 0) for stats in reports))
    if device is not None and not device.endswith("cpu"):
        return math.inf
    return float(min(psutil.virtual_memory().available, free_in_container()))


def free_in_container(root: Path = Path("/")) -> float:
    """The bytes left under the tightest limit of this process's control group and of the groups above it."""
    free, mount = math.inf, root / "sys/fs/cgroup"
    memberships = re.findall(r"(?m)^[0-9]+:((?:.*,)?memory(?:,.*)?|):/(.*)$", _text_of(root / "proc/self/cgroup"))
    for controllers, path in memberships:
        # The files with a group's limit and with its use, and the prefix of the figures that include its subgroups.
        if controllers:  # Version 1 of control groups.
            top, names, prefix = mount / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"
        else:
            top, names, prefix = mount, ("memory.max", "memory.current"), ""
        # A container often has its own group at the top, and none of the folders that the path names.
        for group in (top / each for each in (Path(path), *Path(path).parents)):
            limit, used = (_text_of(group / name).strip() for name in names)
            if limit.isdigit() and used.isdigit():
                # The kernel drops cached files before it kills a process.
                cached = re.findall(rf"(?m)^{prefix}(?:in)?active_file ([0-9]+)$", _text_of(group / "memory.stat"))
                free = min(free, max(0, int(limit) - int(used) + sum(map(int, cached))))
    return free


def _text_of(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
