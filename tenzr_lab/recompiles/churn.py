"""The note for a cell that misses the workbench's cache on every run."""

from collections.abc import Sequence

from tenzr_lab import notes
from tenzr_lab.cache.outline import Outline
from tenzr_lab.notes import Note
from tenzr_lab.program.ir import first_line_of
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import line_in

CHURN_FROM = 3  # Two misses in a row can be a first run and an edit.


def churn_notes(runs: Sequence[Outline], program: Program, file: str) -> list[Note]:
    """A note if a cell missed the workbench's cache on every run, because one shape or literal kept changing.

    `runs` are the cell's latest runs, which all missed. The last is that of `program`.
    """
    if len(runs) < CHURN_FROM or len({tuple(op.name for op in run.ops) for run in runs}) > 1:
        return []
    for value, *inputs in zip(program.inputs, *(run.inputs for run in runs), strict=False):
        if len(set(seen := [item.type.text for item in inputs])) == len(runs):
            line = first_line_of([op for op in program.ops if value in op.inputs], file)
            return [notes.INPUT_CHURNS.at(line, name=value.name, runs=len(runs), seen=seen)]
    for index, ops in enumerate(zip(*(run.ops for run in runs), strict=True)):
        line = line_in(program.ops[min(index, len(program.ops) - 1)].traceback, file)
        for constants in zip(*(op.constants for op in ops), strict=False):
            if len({fact.exact for fact in constants}) == len(runs):
                seen = list(dict.fromkeys(fact.text for fact in constants))
                return [notes.LITERAL_CHURNS.at(line, where=ops[-1].where, runs=len(runs), seen=seen)]
        if len(set(seen := [op.result for op in ops])) == len(runs):
            return [notes.RESULT_CHURNS.at(line, op=ops[-1].label, runs=len(runs), seen=seen)]
    return []
