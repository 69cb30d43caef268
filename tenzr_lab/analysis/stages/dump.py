"""XLA's dump for a part: its machine code, and its buffer assignment where the executable does not tell that.

Getting it takes another compile. That happens at most once for each executable, and is no lookup in the cache.
"""

import dataclasses
import functools

from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, recompiling
from tenzr_lab.compat import settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.files import DumpFiles
from tenzr_lab.compilers.protocol import CompilerChoice
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator, Sites


@dataclasses.dataclass(frozen=True, eq=False)
class Dump:
    """The files, with the module that they speak of. Its names can differ from those in the part's own HLO."""

    files: DumpFiles
    sites: Sites
    locator: Locator
    """From the locations in `module` to the part's ops and source lines."""

    @functools.cached_property
    def module(self) -> hlo.HloModule:
        return hlo.parse_once(self.files.hlo)


def of_part(part: Part) -> Dump | None:
    """None if nothing was compiled, or the compiler dumps nothing. Ctrl-C ends the wait, and the compile goes on."""
    if (executable := part.executable) is None:
        return None
    compiled = executable.compiled
    files, sites = compiled.files, executable.sites
    if files is None:
        future = recompiling.once(compiled, "dump", functools.partial(of_program, part.program, part.choice))
        files, sites = waiting.result_of(future)
    return None if files is None else Dump(files, sites, Locator(sites, part.program.ops))


def of_program(program: Program, choice: CompilerChoice) -> tuple[DumpFiles | None, Sites]:
    """Compile with a dump, on this thread."""
    with settings.without_recording(), settings.applied(program.settings):
        job, module = choice.start(program)
        return job.files(), module.sites()
