"""Compiling outside the cache: a variant of an executable, or its program again with a dump.

Such a compile is no entry of the cache, and counts as no lookup. Its result lasts as long as the executable.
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
from tenzr_lab.cache import borrowing
from tenzr_lab.compat import arrays, settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.pjrt import Xla
from tenzr_lab.compilers.protocol import CappedForm, Compiled, CompilerChoice, Executable
from tenzr_lab.program.endless import CappedProgram
from tenzr_lab.program.program import Program
from tenzr_lab.timing import isolation

T = TypeVar("T")
_lock = threading.Lock()


@memos.by_identity
def _compiles_of(compiled: Compiled) -> dict[Hashable, Future[Any]]:
    return {}


def once(compiled: Compiled, kind: Hashable, compile: Callable[[], T]) -> Future[T]:
    """Start a compile on another thread, unless one of this kind has been started for `compiled` and has not failed."""
    with _lock:
        known = _compiles_of(compiled)
        if kind not in known or (known[kind].done() and known[kind].exception()):
            known[kind] = waiting.in_background(compile)
        return known[kind]


def variant(
    executable: Executable, kind: Hashable, program: Program, choice: CompilerChoice, budget: float | None
) -> Executable | None:
    """`executable`, with its key and compile times, but running `program`. None if that is still compiling."""
    fields = once(executable.compiled, kind, functools.partial(_compile, program, choice, executable.compiled))
    if not waiting.wait_for(fields, time.perf_counter(), budget):
        return None
    return dataclasses.replace(executable, **fields.result())


def _compile(program: Program, choice: CompilerChoice, original: Compiled) -> dict[str, Any]:
    is_capped = isinstance(program, CappedProgram)
    # JAX warns of a donated buffer that it cannot use, and has told the user so already.
    with settings.without_recording(), settings.applied(program.settings), isolation.without_warnings():
        is_usual = type(choice.compiler) is Xla and not choice.options and not is_capped
        module, compiled = (is_usual and borrowing.borrow(program)) or choice.compile(program)
    if isinstance(program, CappedProgram):
        return {"compiled": original.through(CappedForm(program, compiled, module.sites))}
    return {
        "compiled": dataclasses.replace(compiled, seconds=original.seconds),
        "stablehlo": module.text,
        "sites": module.sites(),
    }


def on_copies(executable: Executable, donated: tuple[int, ...]) -> Executable:
    """An executable that donates these inputs, as one that leaves them alone. `donating` gives the original back."""
    compiled = executable.compiled

    def run(*inputs: Any, donate: Callable[..., list[Any]] = compiled.run) -> list[Any]:
        is_copied = (index in donated and arrays.is_device_array(data) for index, data in enumerate(inputs))
        return donate(
            *(arrays.device_copy(data) if copy else data for data, copy in zip(inputs, is_copied, strict=True))
        )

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
