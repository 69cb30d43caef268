"""Notes on functions that JAX compiled again, and on programs that change with every run."""

from collections.abc import Sequence

from tenzr_lab import units
from tenzr_lab.analysis.notes import Note, first_line_of
from tenzr_lab.cache.outline import Outline
from tenzr_lab.capture.signatures import Cause
from tenzr_lab.capture.tally import Total
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import line_in

CHURN_FROM = 3
_MAX_NOTES = 5
_FIXES: dict[Cause, str] = {
    "function": "create the jitted function or loop body once, outside any loop and in an earlier cell",
    "object": "create that object once and reuse it, since JAX compares it by identity",
    "shape": "pad to one shape, or drop a short last batch",
    "weak type": "start from an array with a dtype, such as jnp.zeros((), jnp.float32), not a Python number",
    "dtype": "cast to one dtype before the call",
    "placement": "jax.device_put the first input to where the later ones are",
    "static": "pass the static value as an ordinary argument, unless it decides a shape or a branch",
    "structure": "keep the arguments' structure the same from call to call",
    "setting": "keep JAX's settings and caches as they are between calls",
}


def recompiled(totals: Sequence[Total], file: str | None) -> list[Note]:
    return [note for total in totals if (note := _recompiled(total, file)) is not None][:_MAX_NOTES]


def _recompiled(total: Total, file: str | None) -> Note | None:
    again = [compile for compile in total.latest if compile.changes]
    # A function that was made once more, and is another program, had to be compiled anyway.
    if not again or (len(again) == 1 and "function" in again[0].causes and not again[0].same_program):
        return None
    causes = {cause for compile in again for cause in compile.causes}
    times = "" if total.recompiles == 1 else f" {total.recompiles:,} times"
    fixes = "; ".join([fix for cause, fix in _FIXES.items() if cause in causes][:2])
    message = (
        f"JAX compiled {total.function} again{times}, which cost {units.seconds(total.lost_seconds)}: "
        f"{units.listing(total.reasons, 3, ' | ')}. To avoid that, {fixes}"
    )
    return Note("recompile", line_in(again[0].stack, file), message)


def churn(runs: Sequence[Outline], program: Program, file: str) -> list[Note]:
    """`runs` are the latest of one cell, which all missed. The last is that of `program`."""
    if len(runs) < CHURN_FROM or len({tuple(op.name for op in run.ops) for run in runs}) > 1:
        return []
    waste = f"on each of the last {len(runs)} runs, so each was a new compile"
    for value, *inputs in zip(program.inputs, *(run.inputs for run in runs), strict=False):
        if len(set(seen := [item.type.text for item in inputs])) == len(runs):
            message = f"{value.name} had another shape {waste} ({' → '.join(seen)}); pad it to a few fixed sizes"
            return [Note("churn", first_line_of([op for op in program.ops if value in op.inputs], file), message)]
    for index, ops in enumerate(zip(*(run.ops for run in runs), strict=True)):
        line = line_in(program.ops[min(index, len(program.ops) - 1)].traceback, file)
        for constants in zip(*(op.constants for op in ops), strict=False):
            if len({fact.exact for fact in constants}) == len(runs):
                seen = list(dict.fromkeys(fact.text for fact in constants))
                fix = "hold it in an array, as with jnp.asarray in an earlier cell, or pass it to a jitted function"
                return [Note("churn", line, f"a literal{ops[-1].where} changed {waste} ({' → '.join(seen)}); {fix}")]
        if len(set(seen := [op.result for op in ops])) == len(runs):
            message = f"{ops[-1].label} gave another shape {waste} ({' → '.join(seen)}); pad to a few fixed sizes"
            return [Note("churn", line, message)]
    return []
