"""The tasks that time an executable, a replay of its recorded calls, and its ops one by one."""

import dataclasses
import math
from typing import Any

from tenzr_lab.analysis.numerics import checks
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays, jaxprs, settings
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.limits import Limits
from tenzr_lab.pipeline import variants
from tenzr_lab.program.ir import Step
from tenzr_lab.program.program import Program
from tenzr_lab.timing import donation, replay
from tenzr_lab.timing.measure import (
    Task,
    wait,
)
from tenzr_lab.timing.rerun import Rerun

_DATA_DEPENDENT = frozenset({"while", "cond", "sort", "top_k", "eig", "eigh", "svd"})


@dataclasses.dataclass(frozen=True)
class CheckedExecutable:
    """An executable that has run once and been compared, and the code that it came from."""

    program: Program
    record: Record
    executable: Executable
    rerun: Rerun | None
    first_seconds: float
    max_abs_diff: float
    agrees: bool | None
    choice: CompilerChoice
    float64_error: float = math.nan

    def run(self) -> list[Any]:
        return self.executable(*self.record.inputs)


def jit_task(checked: CheckedExecutable, donating: Executable | None) -> Task:
    executable, inputs = donating or checked.executable, checked.record.inputs
    if (resident := executable.compiled.resident) is not None:
        return Task(resident(inputs), first_seconds=checked.first_seconds)

    def with_settings(*given: Any) -> list[Any]:
        with settings.applied(executable.settings):
            return executable.compiled.run(*given)

    # The user's Python runs under the notebook's settings, and the executable may need others.
    is_same = settings.when_calling(settings.current()) == executable.settings
    run = executable.compiled.run if is_same else with_settings
    if donating is None:
        return Task(lambda: wait(run(*inputs)), first_seconds=checked.first_seconds)
    reusable = range(len(executable.outputs) if _may_feed_back(checked.program) else 0)
    return donation.task(run, inputs, variants.reusable_inputs(checked.record), reusable)


def replay_task(checked: CheckedExecutable, budget: float) -> Task:
    record, replay = checked.record, checked.record.replay
    assert replay is not None
    # A replay is no faster than the executable, and one with stubs compiles as long. Then it gives up at once.
    compiling = checked.executable.compile_seconds if variants.has_stubs(checked.program) else 0.0
    is_hopeless = checked.first_seconds + compiling > budget
    if is_hopeless or record.spans_processes or not (donated := donation.donated_operands(replay.steps)):
        return checks.replayer(record).task(is_hopeless=is_hopeless)
    copied = {
        value: index
        for index, (value, data) in enumerate(replay.inputs.items())
        if value in donated and arrays.is_device_array(data)
    }
    own = donation.own_results(replay.steps) if _may_feed_back(checked.program) else set()
    as_written = dataclasses.replace(replay, steps=donation.as_written(replay.steps, copied))
    replayer = checks.replayer(dataclasses.replace(record, replay=as_written))
    reusable = [index for index, result in enumerate(replay.results) if result in own]
    return donation.task(replayer.start, list(replay.inputs.values()), copied.values(), reusable)


def op_by_op_task(checked: CheckedExecutable, budget: float, limits: Limits) -> Task | None:
    if not has_op_by_op(checked) or checked.first_seconds > budget / 4:
        return None
    seconds, memory = checked.executable.compile_seconds, 2 * checks.spare_memory(None, limits)
    return replay.unjitted_task(checked.program, checked.record.inputs, seconds, budget, memory)


def has_op_by_op(checked: CheckedExecutable) -> bool:
    """Whether the program can run op by op, and that differs from running it as written."""
    program, record = checked.program, checked.record
    is_possible = program.op_count > 1 and not program.effects and not record.spans_processes
    return (
        is_possible
        and record.whole is None
        and any(jaxprs.is_jitted_by_user(step.call) for step in recorded_steps(record))
    )


def _may_feed_back(program: Program) -> bool:
    """Whether a program does the same work, and no harm, if its outputs become its inputs."""
    return not program.effects and not depends_on_values(program)


def depends_on_values(program: Program) -> bool:
    """Whether the values of the inputs decide how much work a program does."""
    return not _DATA_DEPENDENT.isdisjoint(program.primitives)


def recorded_steps(record: Record) -> list[Step]:
    """The recorded calls, without those that only turn a Python or NumPy value into an array."""
    return [step for step in (record.replay.steps if record.replay else ()) if step.call.primitive.name != "stage"]
