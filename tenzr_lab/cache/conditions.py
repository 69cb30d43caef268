"""What an executable depends on besides its program and its options: the state of the process that compiles it.

A key covers what was changed in this process. Another process may have started out differently, so each file also
records the conditions that it was compiled under, and is used only where they are the same.

On a TPU, a process shares no file if `LIBTPU_INIT_ARGS` may have been set after JAX started.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Mapping
from typing import Any

import jax
import psutil

from tenzr_lab.compat import describe, lowering_rules, settings
from tenzr_lab.program.ir import all_ops
from tenzr_lab.program.program import Program

RULE = "lowering rule of "
OPTIONS = "compile options"
TPU_FLAGS = "LIBTPU_INIT_ARGS"
_TPU_FLAGS_BEFORE_START = None if settings.has_started() else os.environ.get(TPU_FLAGS, "")
_THIS_PROCESS = uuid.uuid4().hex
_first_options: dict[int, str] = {}
"""For each combination of settings, the digest of the compile options that this process first saw with it."""


def changes(program: Program) -> dict[str, Any]:
    """The process-wide settings and lowering rules that differ from JAX's own, and could affect this program."""
    process_wide = settings.process_wide()
    found = dict(process_wide)
    for primitive, number in lowering_rules.replaced().items():
        # Any rule may use one of JAX's own primitives, so replacing the rule of one can affect every program.
        if describe.is_jax_primitive(primitive) or primitive in _primitives(program):
            name = RULE + primitive.name
            found[name] = f"{found[name]}, {number}" if name in found else f"replacement {number}"
    # The options could also change for a reason that is no setting, or through one that was taken to be harmless.
    if settings.has_started():  # Asking any earlier would make XLA read its flags too soon.
        options, causes = options_digest(), hash((settings.current(), repr(process_wide)))
        if _first_options.setdefault(causes, options) != options:
            found[OPTIONS] = options[:16]
    return found


def still_hold(earlier: Mapping[str, Any], program: Program) -> bool:
    """Whether `changes` would give the same as `earlier`. Another thread can make a change during a compile."""
    return {**earlier, OPTIONS: None} == {**changes(program), OPTIONS: None}


def options_digest() -> str:
    """A digest of all that JAX would now pass to XLA besides a module, which includes the `XLA_FLAGS` in force."""
    return hashlib.sha256(settings.compile_options()).hexdigest()


def _primitives(program: Program) -> set[Any]:
    return {op.call.primitive for op in all_ops(program.ops)}


def of_compile(program: Program) -> dict[str, str]:
    """The conditions that a file records, as digests by name. Call it with the program's settings applied."""
    found = {name: repr(value) for name, value in settings.without_known_default().items()}
    for primitive in _primitives(program):
        found[RULE + primitive.name] = lowering_rules.describe(primitive)
    found |= {OPTIONS: options_digest(), TPU_FLAGS: _tpu_flags()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in sorted(found.items())}


def agree(recorded: Mapping[str, str], present: Mapping[str, str]) -> bool:
    """Whether two sets of conditions agree. A setting on one side only is of a module that the other did not need."""
    return all(recorded[name] == present[name] for name in recorded.keys() & present.keys())


def identity(present: Mapping[str, str]) -> list[str]:
    """The conditions that every process records for a program, whichever modules it has imported."""
    return [value for name, value in present.items() if name in (OPTIONS, TPU_FLAGS) or name.startswith(RULE)]


def _tpu_flags() -> str:
    """The flags that libtpu read when JAX started. It cannot be asked, so in doubt this matches no other process."""
    flags = os.environ.get(TPU_FLAGS, "")
    if jax.default_backend() != "tpu" or flags == _TPU_FLAGS_BEFORE_START:
        return flags
    with contextlib.suppress(psutil.Error):
        if flags == psutil.Process().environ().get(TPU_FLAGS, ""):  # As the process was started.
            return flags
    return _THIS_PROCESS
