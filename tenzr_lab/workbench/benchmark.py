"""Timing an executable against eager code, and choosing what may stand for that code."""

import re
from collections.abc import Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.cache.ledger import uncounted
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import settings
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.errors import first_line
from tenzr_lab.timing.measure import Measurement, Task, measure, wait
from tenzr_lab.timing.replay import Replayer
from tenzr_lab.timing.rerun import Rerun
from tenzr_lab.timing.table import Method, Row, make_row
from tenzr_lab.workbench.options import Options


def eager_results(record: Record) -> Sequence[Any]:
    """The eager result for each output. Those that are gone come from a replay, which makes the same calls."""
    if record.outputs and all(result is not None for result in record.outputs):
        return record.outputs
    replayed = _replayer(record).run()
    kept = record.outputs or [None] * len(replayed)
    return [new if old is None else old for old, new in zip(kept, replayed, strict=True)]


def _replayer(record: Record) -> Replayer:
    assert record.replay is not None
    return Replayer(record.replay.inputs, record.replay.steps, record.replay.results)


def measure_row(
    record: Record,
    executable: Executable,
    rerun: Rerun | None,
    options: Options,
    first_seconds: float,
    largest: float,
) -> Row:
    """Measure one row. The executable has run once already, in `first_seconds`."""
    program, run, inputs = record.program, executable.compiled.run, record.inputs
    assert program is not None
    jit_task = Task(lambda: wait(run(*inputs)), first_seconds=first_seconds)
    objection = _objection(record, rerun, options)
    method: Method = "python"
    eager: Measurement | None = None
    if rerun is not None and objection is None:
        variables = dict.fromkeys(re.split(r"\W", value.name)[0] for value in program.outputs)
        try:
            with settings.unobserved(), uncounted(), rerun.prepared(list(variables)) as task:
                jit, eager = measure([_under(executable, jit_task), task], options.budget)
        except Exception as error:  # noqa: BLE001 (this is the user's code, which may work only once)
            objection = f"the code raised {type(error).__name__} when run again ({first_line(error, 80)})"
    if objection is not None:
        method = "replay"
        with settings.backstage(), settings.applied(program.settings):
            tasks = [jit_task] if first_seconds > options.budget else [jit_task, _replayer(record).task()]
            jit, eager, *_ = *measure(tasks, options.budget), None

    is_comparable = method == "replay" or record.partial is None
    return make_row(
        signature=program.signature,
        compiler=executable.compiler,
        key=executable.key,
        compile_s=executable.compile_seconds,
        max_abs_diff=largest,
        eager=eager,
        jit=jit,
        method=method,
        is_comparable=is_comparable,
        remark=" ".join(_remarks(record, options, objection, eager, is_comparable)),
    )


def _under(executable: Executable, task: Task) -> Task:
    """The user's Python runs under the notebook's settings, and the executable may need others."""
    if settings.when_calling(settings.current()) == executable.settings:
        return task

    def run() -> None:
        with settings.applied(executable.settings):
            task.run()

    return Task(run, first_seconds=task.first_seconds)


def _objection(record: Record, rerun: Rerun | None, options: Options) -> str | None:
    """Why the user's Python is not run again, if it is not."""
    if rerun is None:
        return "a block cannot run again"
    if (reason := rerun.objection()) is not None:
        return f"the code {reason}" + ("" if options.time else "; --time runs it anyway")
    if options.time:
        return None
    if record.partial is not None:
        return record.partial
    if record.acted:
        return "the code has an effect or donates an array; --time runs it anyway"
    if record.warm_seconds > options.budget:
        return f"the code takes about {units.seconds(record.warm_seconds, 1)}, which is over the budget"
    return None


def _remarks(
    record: Record, options: Options, objection: str | None, eager: Measurement | None, is_comparable: bool
) -> list[str]:
    if eager is None:
        return [f"Eager did not fit in {units.seconds(options.budget)}; raise --budget."]
    remarks = []
    if objection is not None:
        remarks.append(
            f"Eager is a replay of the recorded ops, which can be slower or faster than your code: {objection}."
        )
    elif options.time:
        remarks.append("Eager is all of your Python, with any work that is not array operations.")
    if not is_comparable:
        remarks.append(f"There is no speed-up, since {record.partial}.")
    if eager.compiles:
        remarks.append(
            f"Eager includes {units.significant(eager.compiles, 2)} JAX compiles per call; define jitted functions "
            "and loop bodies once, in an earlier cell."
        )
    return remarks
