"""`tz.trace`, `tz.explore` and `tz.compile`."""

from __future__ import annotations

import dataclasses
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tenzr_lab import compilers
from tenzr_lab.api.report import Report, publish
from tenzr_lab.cache import borrowing
from tenzr_lab.cache.cache import Cache
from tenzr_lab.cache.lookup import Request, look_up
from tenzr_lab.cache.store import uncounted
from tenzr_lab.capture import broadcasts, pitfalls, tracing
from tenzr_lab.capture.record import Record, Replay
from tenzr_lab.compat import arrays, features, jaxprs, monitoring, settings
from tenzr_lab.compilers import job, module
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.job import Compiler
from tenzr_lab.compilers.job import CompilerOptions as CompilerOptions
from tenzr_lab.compilers.target import NO_CUDNN, lacks_cudnn
from tenzr_lab.errors import InvalidProgramError, UnsupportedOpError
from tenzr_lab.findings import Findings
from tenzr_lab.introspect import objects
from tenzr_lab.introspect.names import Names
from tenzr_lab.notes import PRINTS_NOT_TRACED, Note, attempt
from tenzr_lab.pipeline import accounting, advising, edits, options, session, variants
from tenzr_lab.pipeline.options import FUNCTION_OPTIONS, parse
from tenzr_lab.pipeline.session import get_cache
from tenzr_lab.pipeline.steps import examine
from tenzr_lab.pipeline.subject import Subject
from tenzr_lab.program.ir import Step
from tenzr_lab.program.program import Program
from tenzr_lab.timing.rerun import CallRerun


def trace(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Program:
    """The program of `fn(*args, **kwargs)`. Nothing is executed or compiled; `ShapeDtypeStruct`s will do.

    Raises:
        InvalidProgramError: an argument that is not static is no array, or `fn` closes over a tracer or a ref.
        NonStaticShapeError: an argument has a symbolic dimension.
    """
    return tracing.trace(fn, args, kwargs or {}, static_argnums).program


def compile(
    program: Program | str | bytes,
    /,
    *,
    compiler: str = "xla",
    options: CompilerOptions | None = None,
    cache: Cache | None = None,
    target: str | None = None,
) -> Executable:
    """The executable for a program, or for StableHLO as text or bytecode; from the cache, or else newly compiled.

    With a `target` such as `"a100"`, it is for a GPU that is not here, and calling it raises `ExecuteError`.

    Raises:
        InvalidProgramError, NonStaticShapeError: JAX cannot lower the program, or the StableHLO is not valid.
        CompileError, PluginError: the compiler is not there, or refuses the program or an option.
        UnsupportedOpError, UnsupportedDTypeError: the compiler cannot do a part of the program.
    """
    features.require(features.Feature.PROGRAMS)
    if isinstance(program, (str, bytes)):
        program, name = module.handwritten(program), "StableHLO"
    elif isinstance(program, Program):
        last = next((op.source.function for op in reversed(program.ops) if op.source is not None), "<")
        name = "program" if last.startswith("<") else last
    else:
        raise InvalidProgramError(f"expected a Program or StableHLO, got {type(program).__name__}; tz.trace makes one")
    request = Request(program, _one_compiler(compiler, target), job.checked(options or {}), name)
    return look_up(cache or get_cache(), request)[0]


def _one_compiler(compiler: str, target: str | None) -> Compiler:
    if target is None:
        return compilers.find(compiler)
    first, *others = parse({"compiler": compiler, "target": target}, FUNCTION_OPTIONS).compiler
    if others:
        raise ValueError(f"an executable has one target, got {target!r}; tz.explore compares several")
    return first


def explore(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    **options: Any,
) -> Report:
    """The report for `fn(*args, **kwargs)`, which is traced as `jax.jit` would trace it.

    The options are the magic's: `name`, `show`, `time`, `no_time`, `tune`, `budget`, `eager`, `compiler`, `options`
    and `target`.
    It raises what `trace` raises, and whatever `fn` raises while it is traced.
    """
    with session.current().noting_errors("the last tz.explore"):
        start, chosen = time.perf_counter(), parse(options, FUNCTION_OPTIONS)
        notes: list[Note] = []
        call = CallRerun(fn, args, kwargs or {}, force=True).as_it_began()[0]
        adviser = advising.Adviser(chosen, call.file, call, notes, flag="tune=True")
        record, subject = capture(fn, args, kwargs or {}, static_argnums, chosen, notes)
        outcome = examine(session.current(), record, subject, chosen, Findings(notes=notes))
        outcome = adviser.advised(outcome, record, subject, vars(sys.modules["__main__"]), chosen.limits)
        line = None if (code := objects.user_code(fn)) is None else code.co_firstlineno
        account = accounting.of_function(outcome.findings, record, tracing.function_name(fn), line, start)
        return publish(outcome.with_account(account))


def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static_argnums: int | Sequence[int],
    chosen: options.Options,
    notes: list[Note],
) -> tuple[Record, Subject]:
    """Trace a function, and where that has no effect, call it for its eager results."""
    features.require(features.Feature.PROGRAMS)
    static = tracing.static_positions(static_argnums, len(args))
    given = jax.tree.leaves(([arg for index, arg in enumerate(args) if index not in static], dict(kwargs)))
    # Private copies of the containers, with JAX arrays in them: eager NumPy would compute something else.
    with settings.without_recording():
        args = tuple(arg if index in static else jax.tree.map(_on_device, arg) for index, arg in enumerate(args))
        kwargs = jax.tree.map(_on_device, dict(kwargs))
    rerun = CallRerun(fn, args, kwargs, force=chosen.time is True)
    try:
        traced = tracing.trace(fn, args, kwargs, static_argnums, mute=True)
    except RuntimeError as error:
        if chosen.target and lacks_cudnn(error):
            raise UnsupportedOpError(NO_CUDNN) from error
        raise
    program = traced.program
    steps = [Step(jaxprs.without_donation(op.call), op.inputs, op.outputs) for op in program.ops]
    code = objects.user_code(fn)
    line, known = code and code.co_firstlineno, Names().learn([("", fn)])
    remarks = [PRINTS_NOT_TRACED.at(line)] if traced.muted else []
    if (note := pitfalls.large_constants(tracing.function_name(fn), traced.jaxpr, known)) is not None:
        remarks.append(dataclasses.replace(note, line=line))
    inputs = zip(program.inputs, given, strict=True)
    columns = {value: broadcasts.origin_of(data) for value, data in inputs if broadcasts.is_column(value.aval)}
    remarks += broadcasts.notes(broadcasts.meetings(program.ops, columns), code.co_filename if code else "")
    record = Record(
        program,
        notes=remarks,
        inputs=traced.inputs,
        unrounded={
            value.name: data
            for value, data in zip(program.inputs, given, strict=True)
            if arrays.is_host_array(data) and data.dtype.kind in "fc" and data.dtype != value.dtype
        },
        replay=Replay(dict(zip(program.inputs, traced.inputs, strict=True)), steps, program.results, is_traced=True),
        trace_seconds=traced.seconds,
        acted=traced.acts or bool(program.effects),
    )
    may_call = rerun.objection() is None and (chosen.time or not record.acted) and not variants.donated_inputs(record)
    if may_call and not any(map(arrays.is_abstract, traced.inputs)):
        with attempt("running the function eagerly", notes):
            record = _with_eager_results(record, rerun)
    name, origin = chosen.name or tracing.function_name(fn), chosen.origin or tracing.origin(fn)
    return record, Subject(name, origin, code.co_filename if code else "", rerun, code=edits.of_function(fn, name))


def _on_device(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind not in "OSUMm"
    return jax.numpy.array(leaf) if is_numeric else leaf


def _with_eager_results(record: Record, rerun: CallRerun) -> Record:
    with (
        settings.unobserved(),
        uncounted(),
        rerun.prepared(()) as task,
        monitoring.counting_compiles() as compiles,
        monitoring.listening(borrowing.Listener().on_stage),
    ):
        start = time.perf_counter()
        results = jax.tree.leaves(task.run())
        seconds = compiles.without(time.perf_counter() - start)
    return dataclasses.replace(record, outputs=results, warm_seconds=seconds)
