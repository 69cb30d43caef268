"""What an analysis is given: a `Part`, and while the run lasts, the `Values` that its program ran on."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab.cache.cache import Cache
from tenzr_lab.cache.store import Lookup, Stats
from tenzr_lab.capture.lifetimes import Lifetimes
from tenzr_lab.capture.record import Record
from tenzr_lab.compat.profiling import ProfiledCalls
from tenzr_lab.compilers.protocol import CompilerChoice, Executable
from tenzr_lab.program.program import Program
from tenzr_lab.timing.table import Row


@dataclasses.dataclass(frozen=True)
class CacheState:
    """A lookup, and the cache as it was just after it."""

    lookup: Lookup
    key: str
    stats: Stats
    capacity: int
    recent: Sequence[Mapping[str, Any]]
    device: str


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One program of a cell, and what it compiled to. It holds none of the cell's values."""

    program: Program
    choice: CompilerChoice
    file: str = ""
    """The cell's file. Notes point at its lines."""
    executable: Executable | None = None
    cache: CacheState | None = None
    pending_stablehlo: str | None = None
    """The program's StableHLO, while its compile is still running."""
    agrees: bool | None = None
    row: Row | None = None
    """This run's timings."""
    shardings: Sequence[Any] = ()
    """On several devices, how the code's own inputs and then its outputs were spread; None for one that is gone."""
    lifetimes: Sequence[Lifetimes] = ()
    """If the code was recorded, when the arrays of each of its parts were made and freed."""
    made: Sequence[weakref.ref[Any]] = ()
    """Weak references to the outputs that the code computed, by which `tz.check` recognises an answer."""
    donating_program: Program | None = None
    """If the code donates inputs, which `executable` never does, the program that donates them."""
    is_compiled_donating: bool = False
    """Whether `executable` was compiled from `donating_program`, and only hands it copies of the inputs."""
    name: str = ""
    """The label that `--name` gave the run."""
    results: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The frozen result of each analysis that has run, by its name in `pipeline.analyses.TABLE`."""

    def with_result(self, name: str, result: Any) -> "Part":
        return dataclasses.replace(self, results={**self.results, name: result})

    @property
    def hlo(self) -> str:
        """The optimised HLO; empty if nothing was compiled, or the compiler has none."""
        return "" if self.executable is None else self.executable.compiled.optimised_text()


@dataclasses.dataclass(frozen=True)
class Values:
    """What an analysis needs to run a part's program again. It is gone once the report is made."""

    record: Record
    """The program's inputs, and the outputs that the cell computed."""
    first_seconds: float
    """How long the executable's first run took."""
    budget: float
    cache: Cache
    has_budget: bool = False
    """Whether the budget was asked for."""
    may_run: bool = True
    """False if the executable must not run. The record's inputs and outputs may then be gone."""
    profiled: ProfiledCalls | None = None
    """In that case, what the profiler captured of the code's own calls, if the program is one call."""
