"""The one way to compile outside the cache, for the variants of an executable and for XLA's dump.

Such a compile makes no entry in the cache, and does not count as a lookup. An executable can keep its result.
"""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from tenzr_lab import memos
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.cache import borrowing
from tenzr_lab.compat import arrays, settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.executable import CappedForm, Compiled, Executable
from tenzr_lab.compilers.files import DumpFiles
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.compilers.pjrt import Xla
from tenzr_lab.program.endless import CappedProgram
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Sites
from tenzr_lab.timing import isolation

T = TypeVar("T")
_lock = threading.Lock()


@memos.by_identity
def _compiles_of(compiled: Compiled) -> dict[Hashable, Future[Any]]:
    return {}


def once(
    owner: Compiled | None,
    kind: Hashable,
    program: Program,
    choice: CompilerChoice,
    compile: Callable[[Program, CompilerChoice], T],
) -> Future[T]:
    """Start `compile(program, choice)` on another thread, unrecorded and under the program's settings.

    `owner` keeps one result of each kind, so a compile is started again only if it failed. The result must not refer
    to `owner`, which would then never be freed. Without an owner, nothing is kept.
    """

    def run() -> T:
        # JAX warns of a donated buffer that it cannot use, and has told the user so already.
        with settings.without_recording(), settings.applied(program.settings), isolation.without_warnings():
            return compile(program, choice)

    with _lock:
        known = {} if owner is None else _compiles_of(owner)
        if kind not in known or (known[kind].done() and known[kind].exception()):
            known[kind] = waiting.in_background(run)
        return known[kind]


def has_result(owner: Compiled, kind: Hashable) -> bool:
    """Whether `once` has finished a compile of this kind."""
    with _lock:
        future = _compiles_of(owner).get(kind)
    return future is not None and future.done() and not future.exception()


def variant(
    executable: Executable, kind: Hashable, program: Program, choice: CompilerChoice, budget: float | None
) -> Executable | None:
    """`executable`, with its key and compile times, but running `program`. None if that is still compiling."""
    original = executable.compiled
    fields = once(original, kind, program, choice, functools.partial(_compile_variant, original))
    if not waiting.wait_for(fields, time.perf_counter(), budget):
        return None
    return dataclasses.replace(executable, **fields.result())


def _compile_variant(original: Compiled, program: Program, choice: CompilerChoice) -> dict[str, Any]:
    """The fields of `Executable` in which the variant differs from the original."""
    may_borrow = type(choice.compiler) is Xla and not choice.options and not isinstance(program, CappedProgram)
    module, compiled = (may_borrow and borrowing.borrow(program)) or choice.compile(program)
    if isinstance(program, CappedProgram):
        return {"compiled": original.through(CappedForm(program, compiled, module.sites))}
    return {
        "compiled": dataclasses.replace(compiled, seconds=original.seconds),
        "stablehlo": module.text,
        "sites": module.sites(),
    }


def on_copies(executable: Executable, donated: tuple[int, ...]) -> Executable:
    """Wrap an executable that donates these inputs, so that it donates copies. `donating` gives the original back."""
    compiled = executable.compiled

    def run(*inputs: Any, donate: Callable[..., list[Any]] = compiled.run) -> list[Any]:
        given = list(inputs)
        for index in donated:
            if arrays.is_device_array(given[index]):
                given[index] = arrays.device_copy(given[index])
        return donate(*given)

    with _lock:
        if "on copies" not in (known := _compiles_of(compiled)):
            # Copies of `compiled`, since an entry that held its own key would never be freed.
            original, copying = dataclasses.replace(compiled), dataclasses.replace(compiled, run=run)
            known["on copies"] = waiting.finished({"compiled": copying})
            _compiles_of(copying)[donated] = waiting.finished({"compiled": original})
    return dataclasses.replace(executable, **known["on copies"].result())


def donating(
    program: Program, executable: Executable, donated: tuple[int, ...], choice: CompilerChoice, budget: float | None
) -> Executable | None:
    """The variant that donates these inputs. None if its compile is over the budget."""
    made = variant(executable, donated, program.donating(donated), choice, budget)
    form = executable.compiled.capped
    if made is None or form is None or made.compiled.borrowed_at is not None:
        return made
    return variant(made, "capped", form.program.donating(donated), choice, budget)


def as_donated(part: Part) -> Part:
    """The part as the code runs it. If the code donates inputs, this may compile the variant that donates them."""
    if (program := part.donating_program) is None or part.executable is None:
        return part
    executable = variant(part.executable, program.convention.donated, program, part.choice, None)
    return dataclasses.replace(part, program=program, executable=executable, donating_program=None, results={})


@dataclasses.dataclass(frozen=True, eq=False)
class Dump:
    """The files that a compile dumped, and where the ops of the compiled program were."""

    files: DumpFiles
    sites: Sites

    @property
    def module(self) -> hlo.HloModule:
        """The module that the files are about. Its names can differ from those in the part's own HLO."""
        return hlo.parse_once(self.files.hlo)


def dump_of(part: Part, *, may_compile: bool = True) -> Dump | None:
    """A part's dump. None if nothing was compiled, the compiler dumps nothing, or a compile is needed and not allowed.

    Ctrl-C ends the wait, and the compile goes on.
    """
    if (executable := part.executable) is None:
        return None
    if executable.compiled.files is not None:
        return Dump(executable.compiled.files, executable.sites)
    if not may_compile and not has_result(executable.compiled, "dump"):
        return None
    return waiting.result_of(once(executable.compiled, "dump", part.program, part.choice, dump_now))


def dump_now(program: Program, choice: CompilerChoice) -> Dump | None:
    """Compile with a dump. It is meant to run inside `once`."""
    job, module = choice.start(program)
    files = job.files()
    return None if files is None else Dump(files, module.sites())
