"""How many digits of each output are right, and how many each line loses, against the same program in float64."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tenzr_lab.analysis.numerics import agreement, dataflow, float64, ops, paired
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.float64 import Error, error_of
from tenzr_lab.analysis.numerics.paired import Culprit, Pair
from tenzr_lab.notes import Note
from tenzr_lab.program.ir import Atom, Constant, Value, all_ops, type_text
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import Source, place

_Losses = dict[Source | None, tuple[float, str]]
"""For each line, the most digits that it costs any output, and the op that loses most of them."""


@dataclasses.dataclass(frozen=True)
class LineDigits:
    source: Source
    error: float
    """The largest relative error among the results that the line passes on."""
    digits_lost: float
    """The most digits that the line costs any output."""
    op: str


@dataclasses.dataclass(frozen=True)
class Output:
    name: str
    type: str
    dtype: Any
    error: Error
    eps: float
    """The epsilon of the coarsest dtype on the way to the output."""
    culprit: Culprit | None
    culprit_lost: float
    cut_inputs: Sequence[str] = ()
    """The names of the float64 inputs, if narrowing them is enough to spoil the output. A number's is empty."""
    loses_update: bool = False

    @property
    def digits(self) -> float:
        """How many decimal digits the output's dtype holds."""
        return -math.log10(agreement.epsilon(self.dtype))

    @property
    def is_float64(self) -> bool:
        """Whether the output was computed in float64 all along, so that there is nothing wider to compare with."""
        return self.eps <= agreement.epsilon(np.float64)

    @property
    def digits_right(self) -> float:
        """How many digits are right. NaN if there is nothing to measure against."""
        if self.error.is_only_rounding or self.is_float64:
            return math.nan
        return min(self.digits, max(0.0, -math.log10(self.error.relative))) if self.error.relative else self.digits

    @property
    def is_spoilt(self) -> bool:
        """Whether over half of the output's digits are wrong. NaN and infinities have notes of their own."""
        return math.sqrt(self.eps) < self.error.relative < math.inf and not self.error.is_only_rounding


@dataclasses.dataclass(frozen=True)
class Digits:
    lines: Sequence[LineDigits] = ()
    """The lines, in the order that they ran."""
    outputs: Sequence[Output] = ()
    narrow_ops: Sequence[str] = ()
    """The ops that have no float64 form."""
    stopped: str = ""
    """The reason why there are no figures, or empty."""
    notes: Sequence[Note] = ()
    is_iteration: bool = False
    """Whether the figures are those of one iteration of a long loop."""


def measure(program: Program, inputs: Sequence[Any], outputs: Sequence[Any], budget: Budget) -> Digits:
    """Count the right digits of `outputs`, which the cell computed, and the digits that each line loses.

    An input that the user passed in float64, and that JAX cut to a narrower dtype, must be given in float64.
    """
    budget.check_memory(8 * dataflow.working_bytes(program) + 3 * sum(value.nbytes for value in program.inputs))
    run = paired.PairedRun(budget, dict(zip(program.results, outputs, strict=True)))
    given = [*map(paired.as_given, program.inputs, inputs)]
    pairs = run.results(program, given, None)
    cut = {value for value, pair in zip(program.inputs, given, strict=True) if pair.error.relative}
    from_cut = functools.cache(lambda: float64.Widener(budget).results(program, [pair.actual for pair in given]))
    counted, lost = [], _Losses()
    for index, (value, pair) in enumerate(zip(program.outputs, pairs, strict=True)):
        if not ops.is_float(value):
            continue
        output = _output(value, pair, outputs[index], lost)
        names = _cut_inputs(program, program.results[index], cut) if output.is_spoilt else []
        # The cutting of the inputs is to blame if float64 arithmetic on the cut values spoils the output too.
        if names and error_of(from_cut()[index], pair.exact, value.dtype).relative > math.sqrt(output.eps):
            output = dataclasses.replace(output, cut_inputs=names)
        counted.append(output)
    errors = dict.fromkeys(run.errors, math.nan) if all(output.is_float64 for output in counted) else run.errors
    return Digits(_lines(errors, lost), counted, sorted(run.widener.narrow))


def _output(value: Value, pair: Pair, actual: Any, lost: _Losses) -> Output:
    """The figures of one output. The digits that each line costs it are entered in `lost`."""
    error = error_of(actual, pair.exact, value.dtype)
    losses = {} if error.is_only_rounding else pair.losses
    by_line = defaultdict[Source | None, float](float)
    for culprit, digits in losses.items():
        by_line[culprit.source] += digits
    ranked = sorted(losses, key=lambda culprit: (by_line[culprit.source], losses[culprit]))
    for culprit in ranked:
        if by_line[culprit.source] >= lost.get(culprit.source, (0.0,))[0]:
            lost[culprit.source] = by_line[culprit.source], culprit.op.name
    worst, worst_lost = (ranked[-1], by_line[ranked[-1].source]) if ranked else (None, 0.0)
    if worst is not None and not worst.steps and losses[worst] < worst_lost / 2:
        worst = worst._replace(piles_up=True)  # No one op did it: the line ran many times, as in a Python loop.
    eps = max(pair.eps, agreement.epsilon(value.dtype))
    return Output(value.name, type_text(value.aval), value.dtype, error, eps, worst, worst_lost)


def _cut_inputs(program: Program, result: Atom, cut: Collection[Value]) -> list[str]:
    """The names of the cut inputs that a result is computed from, and an empty name if a number was cut too."""
    needed = all_ops(dataflow.computing(program, [result]).ops)
    used = dict.fromkeys(atom for op in needed for atom in op.inputs)
    names = [atom.name for atom in used if isinstance(atom, Value) and atom in cut]
    if any(isinstance(atom, Constant) and paired.as_pair(atom, atom.data).error.relative for atom in used):
        names.append("")
    return names


def _lines(errors: Mapping[Source | None, float], lost: _Losses) -> list[LineDigits]:
    """A line with a lambda in it is two sources. It keeps the place of the first, and the figures of the worse."""
    lines: dict[tuple[str, int], LineDigits] = {}
    for source in filter(None, errors):
        line = LineDigits(source, errors[source], *lost.get(source, (0.0, "")))
        earlier = lines.get(place(source), line)
        lines[place(source)] = max(line, earlier, key=lambda each: (each.digits_lost, each.error))
    return list(lines.values())
