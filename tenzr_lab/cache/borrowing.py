"""Borrowing JAX's executable for a program that is one call of a jitted function, instead of compiling it again.

When JAX compiles for a call, the executable is noted under the key of the program that consists of that call, with the
conditions then in force. So only a program that could hit on it can borrow it. It is borrowed only if XLA was given
the same computation as it would get from the workbench, so a report's figures do not depend on who compiled.
"""

import contextlib
import dataclasses
import itertools
import re
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenzr_lab.cache import conditions
from tenzr_lab.compat import arrays, bodies, jaxprs, monitoring, pjrt, serialise, settings
from tenzr_lab.compat.describe import describe, describe_context, relevant_params
from tenzr_lab.compilers import module
from tenzr_lab.compilers.executable import Compiled
from tenzr_lab.compilers.module import Module
from tenzr_lab.compilers.pjrt import of_stage
from tenzr_lab.program.builder import Builder
from tenzr_lab.program.ir import Atom, Op, Value, digest
from tenzr_lab.program.program import Lowering, Program, assemble


class _Noted(NamedTuple):
    """One of JAX's compiles, whose executable can be borrowed."""

    lowering: weakref.ref[Any]
    """JAX's lowered module, which holds the executable. It lives as long as the user's function."""
    trace_seconds: float
    lower_seconds: float
    compile_seconds: float
    time: float
    """When the compile ended, by `perf_counter`."""


_noted: dict[str, _Noted] = {}


class Listener(threading.local):
    """Notes JAX's compiles. `on_stage` must be told of each stage, on the thread that ran it."""

    _previous: tuple[monitoring.Stage, str] | None = None
    """The stage that ended last on this thread, and its function's name."""
    _key: str | None = None
    _trace_seconds = _lower_seconds = 0.0

    def on_stage(self, stage: monitoring.Stage, name: str, seconds: float) -> None:
        previous, key = self._previous, self._key
        self._previous, self._key = (stage, name), None
        # An error would reach the user's call. Without a note, the workbench compiles for itself.
        with contextlib.suppress(Exception):
            if stage == "trace":
                self._trace_seconds = seconds
            elif stage == "lower":
                trace_seconds = self._trace_seconds if previous == ("trace", name) else 0.0
                self._key, self._trace_seconds, self._lower_seconds = _key_of_call(), trace_seconds, seconds
            elif stage == "compile" and key is not None:
                times = self._trace_seconds, self._lower_seconds, seconds
                # Another thread can change a setting, or a NumPy array that is closed over, during a compile.
                if key == _key_of_call():
                    lowering = weakref.ref(monitoring.lowering_being_compiled(), lambda dead: _forget(key, dead))
                    _noted[key] = _Noted(lowering, *times, time.perf_counter())


def _forget(key: str, lowering: weakref.ref[Any]) -> None:
    if (noted := _noted.get(key)) is not None and noted.lowering is lowering:
        _noted.pop(key, None)


def _key_of_call() -> str | None:
    """The key of the jitted call that JAX is now lowering or compiling. None if its executable cannot be borrowed."""
    if (found := monitoring.call_being_compiled()) is None:
        return None
    call, arguments = found
    jaxpr = call.params["jaxpr"]
    # The module of a function called `main` would be taken for one that the workbench had lowered.
    if not jaxprs.is_jitted_by_user(call) or re.fullmatch(r"main[\W_]*", call.params["name"]):
        return None
    # A program has no debug prints and no refs, so an executable that has any computes something else.
    if jaxprs.has_prints(jaxpr) or not all(map(arrays.is_array_type, jaxpr.in_avals)) or jaxprs.closes_over_ref(call):
        return None
    if jaxprs.inlined(call) is not None:
        return None
    builder, under = Builder(), settings.current()
    inputs = [Value("", arrays.abstract(data), arrays.placement(data)) for data in arguments]
    with settings.own_work():
        frozen = jaxprs.with_body(call, frozen_for_reading(jaxpr))
        builder.add(frozen, inputs, jaxpr.out_avals, None, None)
        program = program_of_call(builder.ops[0], inputs, [""] * len(jaxpr.out_avals), under)
        donated = jaxprs.donated_positions(program.ops[0].call)
        return _key(program.donating(donated)) if program.settings == under else None


def frozen_for_reading(jaxpr: jaxprs.Jaxpr) -> jaxprs.Jaxpr:
    """A frozen jaxpr to read ops from. As a rule it is the copy that a recording keeps, so its ops are read once.

    A jaxpr that holds arrays is not copied, since no recording may follow, and the arrays would be copied with it.
    """
    frozen = bodies.freeze(jaxpr, mute=True)
    if jaxprs.holds(frozen, arrays.is_device_array):
        return frozen
    return bodies.copy_of_jaxpr(frozen)


def program_of_call(op: Op, inputs: Sequence[Value], outputs: Sequence[str], under: settings.Settings) -> Program:
    """One jitted call in the form that JAX compiles: each operand that it reads is an input, and each result an output.

    Args:
        inputs: One for each of the op's operands.
        outputs: A name for each of its results.
    """
    builder, (call, is_read) = Builder(), jaxprs.without_unused(op.call)
    read, types = list(itertools.compress(inputs, is_read)), [value.aval for value in op.outputs]
    results = builder.add(call, read, types, op.source, op.traceback, op.name_stack)
    return assemble({value: value for value in read}, builder.ops, list(zip(outputs, results, strict=True)), under)


def _key(program: Program) -> str:
    """The key in `_noted` of a program that is one call, under the present conditions."""
    (op,), changes = program.ops, describe(conditions.changes(program))
    if not program.is_portable:
        # A library's own primitive, as in diffrax, has another digest in each copy of one trace.
        params = describe(relevant_params(op.call), lambda jaxpr: f"trace {jaxprs.original_number(jaxpr)}")
        operator = dataclasses.replace(op.operator, digest=digest(params, describe_context(op.call.context)))
        op = dataclasses.replace(op, operator=operator)
    # With `out_shardings`, a result's type has a mesh that it did not have in the trace.
    types = op.call.params["jaxpr"].out_avals
    traced: dict[Atom, Value] = {old: Value("", aval) for old, aval in zip(op.outputs, types, strict=True)}
    op = dataclasses.replace(op, outputs=tuple(traced.values()))
    results = tuple(traced.get(atom, atom) for atom in program.results)
    key = dataclasses.replace(program, ops=(op,), results=results).key
    return digest(key, changes, conditions.options_digest())


def borrow(program: Program, *, must_serialise: bool = False) -> tuple[Module, Compiled] | None:
    """JAX's module and executable for this program, with JAX's times. Call it with the program's settings applied."""
    if len(program.ops) != 1 or not program.ops[0].is_call or (noted := _noted.get(_key(program))) is None:
        return None
    if (lowered := pjrt.as_lowered(noted.lowering(), *program.types, program.convention.donated)) is None:
        return None
    compiled = dataclasses.replace(of_stage(lowered.compile(), noted.compile_seconds), borrowed_at=noted.time)
    if must_serialise:
        try:
            compiled.dump()
        except serialise.NotSerialisable:  # An executable that sorts serialises only before its first run.
            return None
    lowering = Lowering(lowered, noted.trace_seconds, noted.trace_seconds + noted.lower_seconds)
    return module.of_lowering(program, lowering, is_direct=True), compiled
