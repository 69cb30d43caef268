"""A measured profile, and its totals by line, by function and by scope."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

from tenzr_lab.analysis.stages.listing import sorted_lines
from tenzr_lab.analysis.stages.origins import Origin
from tenzr_lab.program.source import Source, place
from tenzr_lab.timing.kernels import MIN_SAMPLES
from tenzr_lab.timing.machine import Machine

if TYPE_CHECKING:
    import pandas as pd

Bound = Literal["compute", "memory", "overhead"]
Key = TypeVar("Key", bound=Hashable)
BEATS = 1.15
"""A kernel has beaten a limit if it is this many times as fast."""
NO_SCOPE = "(no scope)"
GROUPS: dict[str, Callable[[Origin], Hashable]] = {
    "line": lambda origin: (place(origin.source), origin.library),
    "function": lambda origin: origin.function,
    "scope": lambda origin: origin.scope,
}


@dataclasses.dataclass(frozen=True)
class Cost:
    """One origin's part of a kernel, per call of the executable."""

    origin: Origin
    fraction: float
    flops: float
    bytes: float


@dataclasses.dataclass(frozen=True)
class KernelTime:
    """The measured time of one kernel. NaN and None mean unknown."""

    name: str
    seconds: float
    """Per call of the executable, over all of this kernel's launches."""
    samples: tuple[float, ...]
    """The seconds in each sample, including the profiler's own cost."""
    launches: float
    bound: Bound | None
    """The tightest of the machine's limits for this kernel."""
    of_peak: float
    """The share of that limit that the kernel reached in its best sample."""
    costs: tuple[Cost, ...]
    launch_seconds: float = math.nan
    """The time of one launch."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return sorted_lines(cost.origin.source for cost in self.costs)


class Loop(NamedTuple):
    """A `while` loop."""

    origin: Origin
    rounds: float
    """The loop's rounds in one call, summed over all the times that it is entered; NaN if they were not counted."""


@dataclasses.dataclass(frozen=True)
class Hotspot:
    """The total of some costs: a row of `report.hotspots()`."""

    origin: Origin
    """The costliest line among them, with the function and the scope that they have in common."""
    seconds: float
    share: float
    spread: float
    """The interquartile range of `share` over the samples; NaN if there are too few."""
    flops: float
    bytes: float
    bound: Bound | None
    """The tightest limit for most of its time."""
    of_peak: float
    forward_s: float
    backward_s: float
    """The seconds in a gradient's backward pass, including what a checkpoint recomputes."""


@dataclasses.dataclass(frozen=True)
class Profile:
    """The kernels' times in one call of an executable."""

    kernels: Sequence[KernelTime]
    """The slowest first."""
    samples: int
    windows: int
    """The number of short windows that the samples are made of, or 0 if each is a whole call."""
    call_seconds: float
    """The time of a call without the profiler. The kernels' total is no more than this."""
    jit_seconds: float
    """The JIT time in the report's table; NaN if it was not timed."""
    machine: Machine
    has_hidden_kernels: bool = False
    """Whether some kernels ran in a GPU's command buffer, where the profiler does not see their names."""
    is_recompiled: bool = False
    """Whether a copy of the executable was profiled, which launches each kernel by itself."""
    is_of_own_calls: bool = False
    """Whether the calls are those that the code made. `call_seconds` then includes the profiler's cost."""
    loops: Sequence[Loop] = ()
    weights: Sequence[tuple[str, int]] = ()
    """For each weight of a model, the path of its module and its bytes."""
    interpreted: Sequence[Origin] = ()
    """The Pallas kernels that ran in the interpreter."""

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def totals(self, key: Callable[[Origin], Hashable]) -> list[Hotspot]:
        """A hotspot for each value of the key, the costliest first."""
        return sorted(self._totals(lambda origin: [key(origin)]).values(), key=lambda spot: -spot.seconds)

    def tree(self, by: str = "function") -> dict[str, Hotspot]:
        """A hotspot for each function or scope by its path, including all that is inside it."""
        return self._totals(lambda origin: around(getattr(origin, by)))

    def _totals(self, keys: Callable[[Origin], Iterable[Key]]) -> dict[Key, Hotspot]:
        groups: dict[Key, list[tuple[KernelTime, Cost]]] = defaultdict(list)
        for kernel in self.kernels:
            for cost in kernel.costs:
                for key in keys(cost.origin):
                    groups[key].append((kernel, cost))
        wholes = [sum(column) or 1.0 for column in zip(*(kernel.samples for kernel in self.kernels), strict=True)]
        total = self.seconds or 1.0
        return {key: _total(group, total, wholes) for key, group in groups.items()}

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        total = self.seconds or 1.0
        rows = [
            (k.name, k.seconds, k.seconds / total, k.launches, tuple(s.line for s in lines), "; ".join(map(str, lines)))
            for k, lines in ((kernel, kernel.sources) for kernel in self.kernels)
        ]
        return pd.DataFrame(rows, columns=["kernel", "time_s", "share", "launches", "lines", "source"])

    def hotspots(self, by: str) -> pd.DataFrame:
        import pandas as pd

        figures = [field.name for field in dataclasses.fields(Hotspot)][1:]
        spots, rows = self.totals(GROUPS[by := group_named(by)]), []
        tree = {} if by == "line" else self.tree(by)
        own = {GROUPS[by](spot.origin) for spot in spots}
        # A module that only calls others has a row for the sake of its total.
        spots += [
            Hotspot(dataclasses.replace(spot.origin, function=path), 0.0, 0.0, 0.0, 0.0, 0.0, None, math.nan, 0.0, 0.0)
            for path, spot in tree.items()
            if by == "function" and path not in own
        ]
        for spot in spots:
            origin, source = spot.origin, spot.origin.source
            text, line, file = ("", None, "") if source is None else (source.text, source.line, source.file)
            where = (text, line, origin.function, origin.scope)
            total = (tree[getattr(origin, by)] if tree else spot).seconds
            rows.append((*where, *(getattr(spot, name) for name in figures), total, origin.library, file))
        columns = ["source", "line", "function", "scope", *figures, "total_s", "library", "file"]
        return pd.DataFrame(rows, columns=columns).astype({"line": "Int64"})


def around(path: str) -> list[str]:
    """A module's path and those of the modules around it: `Net`, `Net/layers[1]` and `Net/layers[1]/mlp`."""
    return list(itertools.accumulate(path.split("/"), "{}/{}".format))


def group_named(by: str) -> str:
    """The key of `GROUPS` that the user means, in any letter case, plural or not. Raises `ValueError`."""
    if (name := str(by).strip().lower().removesuffix("s").replace("module", "function")) not in GROUPS:
        raise ValueError(f"hotspots go by 'line', 'function' or 'scope', not by {by!r}")
    return name


def beat_the_limits(kernels: Sequence[KernelTime]) -> bool:
    """Whether a tenth of the time went at more than the machine's measured best, which must then be too low."""
    return sum(k.seconds for k in kernels if k.of_peak > BEATS) > sum(k.seconds for k in kernels) / 10


def _total(group: Sequence[tuple[KernelTime, Cost]], total: float, wholes: Sequence[float]) -> Hotspot:
    """The hotspot for some costs. `total` is the time of all kernels, and `wholes` has that for each sample."""

    def costliest(key: Callable[[KernelTime, Cost], Hashable]) -> list[tuple[KernelTime, Cost]]:
        parts = defaultdict(list)
        for pair in group:
            parts[key(*pair)].append(pair)
        return max(parts.values(), key=_seconds)

    seconds, origins = _seconds(group), [cost.origin for _, cost in group]
    top = costliest(lambda _, cost: GROUPS["line"](cost.origin))[0][1].origin
    function = _common([origin.function for origin in origins]) or top.function
    limited = costliest(lambda kernel, _: kernel.bound)
    least = sum(min(kernel.of_peak, 1.0) * kernel.seconds * cost.fraction for kernel, cost in limited)
    shares = [sum(k.samples[index] * cost.fraction for k, cost in group) / whole for index, whole in enumerate(wholes)]
    low, _, high = statistics.quantiles(shares, method="inclusive") if len(shares) >= MIN_SAMPLES else [math.nan] * 3
    return Hotspot(
        origin=dataclasses.replace(top, function=function, scope=_common([origin.scope for origin in origins])),
        seconds=seconds,
        share=seconds / total,
        spread=high - low,
        flops=sum(cost.flops for _, cost in group),
        bytes=sum(cost.bytes for _, cost in group),
        bound=limited[0][0].bound,
        of_peak=least / (_seconds(limited) or math.nan),
        forward_s=_seconds([pair for pair in group if not pair[1].origin.is_backward]),
        backward_s=_seconds([pair for pair in group if pair[1].origin.is_backward]),
    )


def _seconds(group: Sequence[tuple[KernelTime, Cost]]) -> float:
    return sum((kernel.seconds * cost.fraction for kernel, cost in group), 0.0)


def _common(paths: Sequence[str]) -> str:
    """The longest path that all of these start with."""
    levels = zip(*(path.split("/") for path in set(paths)), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
