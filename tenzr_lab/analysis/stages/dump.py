"""XLA's dump for a part: its machine code, and its buffer assignment if the executable does not give that.

Getting a dump takes another compile, at most once for each executable.
"""

import dataclasses

from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, recompiling
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.files import DumpFiles
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Sites


@dataclasses.dataclass(frozen=True, eq=False)
class Dump:
    """The files that a compile dumped, and where the ops of the compiled program were."""

    files: DumpFiles
    sites: Sites

    @property
    def module(self) -> hlo.HloModule:
        """The module that the files are about. Its names can differ from those in the part's own HLO."""
        return hlo.parse_once(self.files.hlo)


def of_part(part: Part, *, may_compile: bool = True) -> Dump | None:
    """A part's dump. None if nothing was compiled, the compiler dumps nothing, or a compile is needed and not allowed.

    Ctrl-C ends the wait, and the compile goes on.
    """
    if (executable := part.executable) is None:
        return None
    if executable.compiled.files is not None:
        return Dump(executable.compiled.files, executable.sites)
    if not may_compile and not recompiling.has_result(executable.compiled, "dump"):
        return None
    return waiting.result_of(recompiling.once(executable.compiled, "dump", part.program, part.choice, compile_now))


def compile_now(program: Program, choice: CompilerChoice) -> Dump | None:
    """Compile with a dump. It is meant to run inside `recompiling.once`."""
    job, module = choice.start(program)
    files = job.files()
    return None if files is None else Dump(files, module.sites())
