"""The remarks on a row of timings: why a figure is missing, or needs care."""

import dataclasses
import re

from tenzr_lab import units
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import jaxprs
from tenzr_lab.pipeline import timing_tasks, variants
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.timing_tasks import CheckedExecutable
from tenzr_lab.program.ir import Constant
from tenzr_lab.timing.table import Row

# The names of the two sides if the code calls jitted functions.
_AS_JITTED = {"Eager": "“As written”", "eager": "“as written”", "JIT": "“Compiled whole”"}
_LONG_LIST = 32  # Passing this many Python numbers to a jitted function is much of a call's cost.
# The most that eager code can lose to fusion, and to JAX's dispatch of one op, even under `grad`.
_MOST_GAIN_FROM_FUSION, _MOST_SECONDS_PER_OP = 20, 2e-3


def explained(row: Row, checked: CheckedExecutable, options: Options, objection: str | None) -> Row:
    """The row with its remark and its caveat. `objection` is the reason why eager is a replay, if it is one."""

    def reworded(text: str) -> str:
        return re.sub(r"\b(Eager|eager|JIT)\b", lambda word: _AS_JITTED[word[0]], text) if row.jitted else text

    remark = " ".join([*_remarks_on_eager(row, checked.record, options, objection), *_remarks_on_jit(row, checked)])
    return dataclasses.replace(row, remark=reworded(remark), caveat=reworded(_caveat(row, checked.record, options)))


def different_work(record: Record, objection: str | None) -> str | None:
    """The reason why the two sides do different work, so that they have no speed-up. None if they do the same."""
    if _has_list_built_in(record):
        return "the compiled program has a long list's numbers built in, which a real call would have to pass"
    return record.partial if objection is None else None


def _caveat(row: Row, record: Record, options: Options) -> str:
    """A short reason why the two times cannot simply be compared, if they cannot."""
    if row.is_one_compiled_call or record.whole is not None:
        return ""
    if not row.eager_runs:
        return _over_budget(options)
    if row.eager_method == "python" and (record.is_iteration or record.partial is not None):
        return f"Eager is the whole cell, and JIT only {'one round' if record.is_iteration else 'a part'} of it."
    if row.eager_method == "python" and (record.makes_host_inputs or _is_mostly_python(row, record)):
        return "Eager includes work in Python or NumPy that JIT leaves out, and that jax.jit may not save."
    return ""


def _remarks_on_eager(row: Row, record: Record, options: Options, objection: str | None) -> list[str]:
    if record.whole is not None:
        return []
    remarks = ["Both times are for one iteration of the loop."] if record.is_iteration else []
    if not row.eager_runs:
        remarks.append(_over_budget(options))
        return remarks if objection is None else [*remarks, f"It would be a replay of the recorded ops: {objection}."]
    if record.is_iteration and objection is None:
        return ["JIT is one iteration of the loop, and eager is the whole cell, so there is no speed-up."]
    if objection is not None:
        remarks.append(
            f"Eager is a replay of the recorded ops, which can be slower or faster than your code: {objection}."
        )
    elif record.makes_host_inputs:
        remarks.append("Eager includes making the NumPy inputs, and JIT does not.")
    elif options.time or _is_mostly_python(row, record):
        remarks.append("Eager is all of your Python, with any work that is not array operations.")
    if (reason := different_work(record, objection)) is not None:
        remarks.append(f"There is no speed-up, since {reason}.")
    if row.eager_compiles:
        remarks.append(
            f"Eager includes JAX compiles, {row.eager_compiles:.2g} per call; define jitted functions "
            "and loop bodies once, in an earlier cell."
        )
    return remarks


def _remarks_on_jit(row: Row, checked: CheckedExecutable) -> list[str]:
    remarks = []
    if row.is_one_compiled_call:
        is_slower = row.eager_method == "python" and row.ratio.low > 2
        rest = "; the rest is Python around it" if is_slower else ""
        remarks.append(f"The code is one compiled call already{rest}.")
    if timing_tasks.has_op_by_op(checked) and not row.op_by_op_runs:
        remarks.append("Running it op by op did not fit in the budget or the memory.")
    if row.donates:
        remarks.append("Time and peak memory are with donation, as in the code; report.executable does not donate.")
    elif variants.reusable_inputs(checked.record):
        why = "the donating variant is still compiling" if row.compiler == "xla" else "only xla is asked to donate"
        remarks.append(f"JIT may include a copy that the code avoids by donating: {why}.")
    if variants.has_stubs(checked.program):
        remarks.append("Callbacks did not run again, and their own time is left out.")
    if checked.executable.compiled.resident:
        remarks.append("JIT leaves out copying to and from this compiler's runtime.")
    return remarks


def _has_list_built_in(record: Record) -> bool:
    """Whether a jitted function was given so many Python numbers that passing them is much of its cost."""
    long = (step for step in timing_tasks.recorded_steps(record) if len(step.inputs) >= _LONG_LIST)
    jitted = (step for step in long if jaxprs.is_jitted_by_user(step.call))
    return any(sum(isinstance(atom, Constant) for atom in step.inputs) >= _LONG_LIST for step in jitted)


def _over_budget(options: Options) -> str:
    return f"Eager did not fit in {units.seconds(options.budget)}; raise --budget."


def _is_mostly_python(row: Row, record: Record) -> bool:
    """Whether eager took longer than fusion and JAX's dispatch could explain."""
    steps = len(record.replay.steps) if record.replay is not None else 0
    most = _MOST_GAIN_FROM_FUSION * row.jit_s + _MOST_SECONDS_PER_OP * (steps + 1)
    return not row.eager_compiles and row.eager_s > most
