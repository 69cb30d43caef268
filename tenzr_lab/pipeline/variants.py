"""Which variant of a program is compiled and run: with donation, with stubs for callbacks, or with capped loops."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tenzr_lab import notes
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import recompiling
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, callbacks, capping, settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.compilers.pjrt import Xla
from tenzr_lab.notes import Note, Wording
from tenzr_lab.pipeline import calls
from tenzr_lab.pipeline.options import Options
from tenzr_lab.program import endless
from tenzr_lab.program.builder import with_call
from tenzr_lab.program.ir import Op, first_line_of
from tenzr_lab.program.program import Program
from tenzr_lab.timing import donation
from tenzr_lab.timing.measure import wait

NOT_RUN = "so the program was compiled but neither compared nor timed"
_RAISES = Wording("effect", f"equinox.error_if raises on these inputs, {NOT_RUN}")
_STILL_COMPILING = Wording(
    "limit",
    f"a copy that is safe to run is still compiling, {NOT_RUN}; run the cell again, or raise --compile-budget",
)


def donated_inputs(record: Record) -> list[int]:
    """The positions of the program's inputs that the code donates."""
    if record.replay is None or record.spans_processes:
        return []
    donated = donation.donated_operands(record.replay.steps)
    given = {id(data) for value, data in record.replay.inputs.items() if value in donated}
    return [index for index, data in enumerate(record.inputs) if id(data) in given and arrays.is_device_array(data)]


def reusable_inputs(record: Record) -> tuple[int, ...]:
    """The donated inputs whose memory an output can take."""
    assert record.program is not None
    donated = donated_inputs(record)
    return record.program.donating(donated).convention.donated if donated else ()


def as_donated(record: Record) -> Program:
    """The program, donating what the code donates, also where the inputs are only shapes."""
    assert record.program is not None
    operands = donation.donated_operands(record.replay.steps) if record.replay and not record.spans_processes else ()
    shapes = [index for index, value in enumerate(record.program.inputs) if value in operands]
    return record.program.donating(sorted({*donated_inputs(record), *shapes})) if operands else record.program


def to_look_up(record: Record, choice: CompilerChoice) -> Program:
    """The program to compile. For one jitted call it donates as the call does, to match JAX's executable."""
    assert record.program is not None
    is_jaxs = type(choice.compiler) is Xla and not choice.options and calls.only_call(record) is not None
    return as_donated(record) if is_jaxs else record.program


def with_donation(part: Part, record: Record) -> Part:
    """The part, with the program that donates what the code donates."""
    if record.replay is None or part.executable is None or part.executable.compiled.resident is not None:
        return part
    executable, program = part.executable, as_donated(record)
    if not (donated := program.convention.donated):
        return part
    if is_donating := bool(to_look_up(record, part.choice).convention.donated):
        executable = recompiling.on_copies(executable, donated)
    return dataclasses.replace(part, executable=executable, donating_program=program, is_compiled_donating=is_donating)


def safe_to_run(part: Part, record: Record, options: Options) -> tuple[Part, Record] | Note:
    """A part and a record that give the same results, repeat no effect and are sure to end; or why there are none.

    A callback without results is stubbed. One with results must be in a branch or a loop, and a run must show that
    these inputs never reach it.

    With `--time`, effects may be repeated.

    Raises:
        StoppedShort: A `while` loop cannot be capped, or does not end.
    """
    program, executable, may_repeat = part.program, part.executable, options.time is True
    assert executable is not None and record.replay is not None
    line = first_line_of([op for op in program.ops if op.operator.effects] or program.ops, part.file)
    refusal = notes.WOULD_REPEAT_EFFECT.at(line, effects=sorted(program.effects))
    answering = [] if may_repeat else [is_conditional for op, is_conditional in _effects(program.ops) if op.outputs]
    needs_stubs = not may_repeat and repeats_an_effect(program)
    if not may_repeat and not (program.effects <= callbacks.STUBBABLE and all(answering)):
        return refusal
    # If the code has run on these inputs, `equinox.error_if` did not raise.
    may_be_reached = bool(answering) and (needs_stubs or not record.outputs)
    if may_be_reached and executable.compiled.shardings is not None:
        return refusal  # If one device stopped, the others would wait for it.

    if needs_stubs:
        program = dataclasses.replace(program, ops=tuple(with_call(op, callbacks.stubbed) for op in program.ops))
        steps = [step._replace(call=callbacks.stubbed(step.call)) for step in record.replay.steps]
        record = dataclasses.replace(record, program=program, replay=dataclasses.replace(record.replay, steps=steps))
    variant: Executable | None = executable
    if needs_caps(part, record):
        if record.spans_processes:
            raise capping.CannotCap("a program that spans processes")
        with options.compiling() as budget:
            variant = recompiling.variant(
                executable, ("capped", needs_stubs), endless.capped(program), part.choice, budget
            )
    elif needs_stubs:
        with options.compiling() as budget:
            variant = recompiling.variant(executable, "stubs", program, part.choice, budget)
    if variant is None:
        return _STILL_COMPILING.at(line)
    if may_be_reached and _reaches_a_callback(variant, record.inputs):
        return refusal if needs_stubs else _RAISES.at(line)
    return dataclasses.replace(part, program=program, executable=variant), record


def needs_caps(part: Part, record: Record) -> bool:
    """Whether a `while` loop of the part's executable is not known to end on the record's inputs."""
    assert part.executable is not None
    if not part.program.has_while:
        return False
    if not record.has_run or type(part.choice.compiler) is not Xla:
        return True
    # A borrowed executable is the very one that the code ran.
    return part.executable.compiled.borrowed_at is None and endless.depends_on_rounding(part.program)


def has_stubs(program: Program) -> bool:
    return any(callbacks.is_stub(op.call) for op, _ in _effects(program.ops))


def repeats_an_effect(program: Program) -> bool:
    """Whether running the program would have an effect. A stub has none, nor has a callback that can only raise."""
    return not all(callbacks.only_raises(op.call) or callbacks.is_stub(op.call) for op, _ in _effects(program.ops))


def _effects(ops: Sequence[Op], *, is_conditional: bool = False) -> Iterator[tuple[Op, bool]]:
    """The innermost ops that have an effect, and for each whether values decide if it runs."""
    for op in ops:
        if op.operator.effects and not op.operator.bodies:
            yield op, is_conditional
        for body in op.operator.bodies if op.operator.effects else ():
            yield from _effects(body.ops, is_conditional=is_conditional or op.name in ("cond", "while"))


def _reaches_a_callback(executable: Executable, inputs: Sequence[Any]) -> bool:
    def run(seconds: float = capping.allowed()) -> bool:
        try:
            with settings.without_recording(), callbacks.without_logging(), capping.allowing(seconds):
                wait(executable(*inputs))
        except Exception as error:  # The error's type depends on the version of JAX and on asynchronous dispatch.
            if callbacks.was_reached(error) or callbacks.was_reached(error.__cause__):
                return True
            raise
        return False

    # JAX keeps a run's error for the thread that started it, and would raise it again in `jax.effects_barrier`.
    return waiting.result_of(waiting.in_background(run))
