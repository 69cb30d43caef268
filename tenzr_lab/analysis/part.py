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
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.job import CompilerChoice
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
    """One program of a cell, with its executable and the results of its analyses. It holds no array."""

    program: Program
    choice: CompilerChoice
    file: str = ""
    """The cell's file. Notes point at its lines."""
    executable: Executable | None = None
    cache: CacheState | None = None
    pending_stablehlo: str | None = None
    """The program's StableHLO, while its compile is still running."""
    agrees: bool | None = None
    """Whether the executable's results match those of the code. None if they were not compared."""
    row: Row | None = None
    """This run's timings."""
    shardings: Sequence[Any] = ()
    """On several devices, the shardings of the code's own inputs and then its outputs; None for a freed array."""
    lifetimes: Sequence[Lifetimes] = ()
    """For each part of a recorded cell, when its arrays were made and freed. Empty if the code was only traced."""
    made: Sequence[weakref.ref[Any]] = ()
    """Weak references to the outputs that the code computed, by which `tz.check` recognises an answer."""
    donating_program: Program | None = None
    """The program with the code's donations, if the code donates inputs. `executable` never consumes its inputs."""
    is_compiled_donating: bool = False
    """Whether `executable` was compiled from `donating_program`, and donates copies of the inputs."""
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
    """The arrays and limits with which an analysis can run a part's program again. A report does not keep them."""

    record: Record
    """The program's inputs, and the outputs that the cell computed."""
    first_seconds: float
    """How long the executable's first run took."""
    budget: float
    cache: Cache
    has_budget: bool = False
    """Whether the user set the budget."""
    may_run: bool = True
    """False if the executable must not run. The record's inputs and outputs may then be gone."""
    profiled: ProfiledCalls | None = None
    """The profile of the code's own calls, if the executable must not run and the program is one jitted call."""
