"""How many digits of each output are right, and how many each line loses, against the same program in float64.

Each op runs twice: in its own dtype, and in float64 on operands that were computed in float64 all along. An op
loses digits if its result has a larger relative error than the operand that the error came from. Each value carries
the digits that each op has cost it. So an op that inherits an error is not blamed, and neither is one whose error
reaches no output.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenzr_lab.analysis.numerics import agreement, dataflow, float64, ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.float64 import Error, error_of
from tenzr_lab.analysis.numerics.loops import NEVER, Runner, SearchedLoop, loop_of
from tenzr_lab.compat import arrays
from tenzr_lab.notes import Note
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Body, Constant, Op, OpId, Value, all_ops, type_text
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import Source, place

# Primitives that pass an operand's relative error on, but cannot magnify it.
_WELL_CONDITIONED = ops.MOVING | {"mul", "div", "neg", "abs", "sqrt", "rsqrt", "square", "max", "min"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NO_ERROR = Error()
_Losses = dict[Source | None, tuple[float, str]]
"""For each line, the most digits that it costs any output, and the op that loses most of them."""


class Culprit(NamedTuple):
    """An op that loses digits."""

    source: Source | None
    op: Op
    outermost: Op
    """The program's top-level op that is or contains this op."""
    piles_up: bool = False
    steps: int = 0
    """The number of steps over which its rounding piles up, if that is in a loop of JAX's."""


@dataclasses.dataclass(frozen=True)
class Pair:
    """A value in both precisions, and where its error came from."""

    actual: Any
    exact: Any
    error: Error = _NO_ERROR
    losses: Mapping[Culprit, float] = dataclasses.field(default_factory=dict)
    """The digits that each op has cost this value."""
    last: Culprit | None = None
    """The last op on the way to this value that can magnify an error."""
    eps: float = 0.0
    """The epsilon of the coarsest dtype that the error passed through."""
    source: Source | None = None

    @property
    def digits_wrong(self) -> float:
        """How many of the digits that the dtype holds are wrong."""
        return math.log10(min(max(self.error.relative, self.eps), 1.0) / self.eps) if self.eps else 0.0


def as_given(atom: Atom, data: Any) -> Pair:
    """The pair for an input or a constant. Data that is wider than its type starts with the error of that rounding."""
    if not ops.is_float(atom) or arrays.is_device_array(data) or np.asarray(data).dtype == atom.aval.dtype:
        return _exactly(data)
    with np.errstate(all="ignore"):
        actual = arrays.host_copy(data, atom.aval)
        # A number such as 0.1, which float32 prints as it was written, is taken as exact.
        if not atom.aval.shape and np.isrealobj(data) and float(str(np.float32(data))) == data:
            return _exactly(actual)
    exact = np.asarray(data, ops.wide_dtype(atom.aval.dtype))
    return Pair(actual, exact, error_of(actual, exact, atom.aval.dtype), eps=agreement.epsilon(atom.aval.dtype))


def as_pair(atom: Atom, item: Any) -> Pair:
    if isinstance(atom, Constant) and atom.unrounded is not None and atom.aval.dtype != np.float64:
        return as_given(atom, atom.unrounded)
    return item if isinstance(item, Pair) else _exactly(item)


def _exactly(data: Any) -> Pair:
    with float64.enabled():
        return Pair(data, float64.widened(data))


class PairedRun:
    """Evaluates ops on pairs. `computed` has the cell's own outputs, and `errors` gets each line's largest error."""

    def __init__(self, budget: Budget, computed: Mapping[Atom, Any]) -> None:
        self._computed = computed
        self._budget, self.widener = budget, float64.Widener(budget)
        self.errors: dict[Source | None, float] = {}

    def results(self, function: Program | Body, inputs: Sequence[Pair], around: Culprit | None) -> list[Pair]:
        """The results of a program, or of a body of the op `around`."""

        def hook(_: OpId, op: Op, operands: list[Any]) -> Sequence[Pair]:
            here = Culprit(op.source, op, op)
            if around is not None:
                here = Culprit(op.source or around.source, op, around.outermost)
            pairs = self._apply(here, [*map(as_pair, op.inputs, operands)])
            return pairs if around is not None else [*map(self._as_in_the_cell, op.outputs, pairs)]

        pairs = [*map(as_pair, function.results, evaluate(function, inputs, hook))]
        self._note_errors(pairs)
        return pairs

    def _as_in_the_cell(self, value: Value, pair: Pair) -> Pair:
        """An output with the cell's own rounding, which may differ from that of its ops one by one."""
        if value not in self._computed or not ops.is_float(value) or not arrays.is_device_array(self._computed[value]):
            return pair
        actual = self._computed[value]
        error = error_of(actual, pair.exact, value.dtype)
        culprit = max(pair.losses, key=pair.losses.__getitem__) if pair.digits_wrong > 1 and pair.losses else pair.last
        return _with_losses(dataclasses.replace(pair, actual=actual, error=error), culprit)

    def _note_errors(self, pairs: Sequence[Pair]) -> None:
        for pair in pairs:
            if pair.eps and not pair.error.is_only_rounding:
                self.errors[pair.source] = max(self.errors.get(pair.source, 0.0), pair.error.relative)

    def _apply(self, here: Culprit, operands: list[Pair]) -> list[Pair]:
        op, actual = here.op, [pair.actual for pair in operands]
        self._note_errors([pair for pair in operands if pair.source != here.source])
        if any(map(ops.is_float, op.outputs)):
            self.errors.setdefault(here.source, 0.0)
        opened = None if op.is_call and not ops.is_jitted(op) else ops.body_run_by(op, actual)
        if opened is not None:
            return self.results(op.operator.bodies[opened[0]], [operands[i] for i in opened[1]], here)
        with float64.enabled():
            exact = self.widener((), op, [pair.exact for pair in operands])
        if op.primitive in _COMPARISONS and any(isinstance(atom, Constant) for atom in op.inputs):
            # A value that equals a threshold such as 0.3 in its own dtype is meant to be on it.
            is_on_it = read(actual[0]) == read(actual[1])
            exact = [np.where(is_on_it, op.primitive in ("eq", "le", "ge"), read(exact[0]))]
        results = [
            _result(here, operands, got, want, value)
            for value, got, want in zip(op.outputs, ops.run_eagerly((), op, actual), exact, strict=True)
        ]
        for pair in results:
            if pair.last not in (None, here) and pair.digits_wrong > 1 + max(given.digits_wrong for given in operands):
                self._note_errors([dataclasses.replace(pair, source=pair.last and pair.last.source)])
        if op.primitive in ops.LOOPS and (loop := loop_of(op)).length != 0:
            return self._inside_loop(here, loop, operands, results)
        return results

    def _inside_loop(self, here: Culprit, loop: SearchedLoop, operands: list[Pair], results: list[Pair]) -> list[Pair]:
        """The loop's results again, with their losses moved from the loop to the lines in it. One step is opened."""
        count = len(loop.carried)
        actual, exact = [pair.actual for pair in operands], [pair.exact for pair in operands]
        runner = Runner(loop, actual, self._budget)
        steps = runner.until(NEVER)[0] if loop.length is None else loop.length
        if steps == 0:
            return results
        step = steps - 1
        if any(pair.digits_wrong > 1 for pair in results[count:]):
            step = _worst_step(loop, results[count:])
        actual_inputs = loop.inputs_at(actual, step, runner.until(step)[1])
        with float64.enabled():
            exact_carry = Runner(loop, exact, self._budget, self.widener).until(step)[1]
            exact_inputs = loop.inputs_at(exact, step, exact_carry)
        origins = [operands[i] for i in (*loop.constants, *loop.carried, *loop.scanned)]
        inputs = [
            dataclasses.replace(pair, actual=a, exact=e, error=error_of(a, e, v.dtype) if ops.is_float(v) else Error())
            for pair, a, e, v in zip(origins, actual_inputs, exact_inputs, loop.body.inputs, strict=True)
        ]
        # A step from an exact carry shows what one step loses by itself. The rest has piled up.
        fresh = list(inputs)
        fresh[loop.carry] = [_exactly(pair.actual) for pair in inputs[loop.carry]]
        alone = self.results(loop.body, fresh, here)
        inputs[loop.carry] = [
            _piled_up(pair, start, one, step) if step else pair
            for pair, start, one in zip(inputs[loop.carry], origins[loop.carry], alone, strict=False)
        ]
        inside = self.results(loop.body, inputs, here)
        return [
            _with_losses(dataclasses.replace(one, actual=whole.actual, exact=whole.exact, error=whole.error), one.last)
            for whole, one in zip(results, inside, strict=True)
        ]


def _result(here: Culprit, operands: Sequence[Pair], actual: Any, exact: Any, value: Value) -> Pair:
    """The pair for an op's result. It inherits the losses of the operand with the largest error."""
    if not ops.is_float(value):
        return _other_result(operands, actual, exact)
    name, dtype = here.op.primitive, value.dtype
    is_absolute = name in ("add", "add_any", "sub", "concatenate", "select_n", "max", "min")
    worst = max(operands, key=lambda pair: pair.error.absolute if is_absolute else pair.error.relative, default=None)
    worst = worst or Pair(None, None)
    # A well-conditioned op can only bring out an error in the small elements, which an earlier op made.
    is_passive = (name in _WELL_CONDITIONED or here.op.name == "_where") and worst.last is not None
    last, error = worst.last if is_passive else here, error_of(actual, exact, dtype)
    if name in ("add", "sub", "reduce_sum") and 0.5 < error.relative < math.inf and _is_noise(exact, operands):
        exact = np.zeros_like(read(exact))
        error = error_of(actual, exact, dtype)
    if error.relative == math.inf and worst.error.relative < math.inf:
        last = here
    eps = max(agreement.epsilon(dtype), worst.eps if worst.error.relative else 0.0)
    return _with_losses(Pair(actual, exact, error, worst.losses, last, eps, here.source), last)


def _is_noise(exact: Any, terms: Sequence[Pair]) -> bool:
    """Whether a sum is only float64's own rounding, as in `0.1 * 3 - 0.3`, so that its true value is 0."""
    smallest_term = min(np.abs(read(pair.exact)).max() for pair in terms)
    return bool(np.abs(read(exact)).max() < 100 * agreement.epsilon(np.float64) * smallest_term)


def _other_result(operands: Sequence[Pair], actual: Any, exact: Any) -> Pair:
    """The pair for a result that is no float. If rounding has changed it, it has its worst operand's losses."""
    got, want = read(actual), read(exact)
    if np.array_equal(got, want):
        return Pair(actual, exact)
    worst = max(operands, key=lambda pair: pair.error.relative)
    return dataclasses.replace(worst, actual=actual, exact=exact)


def _with_losses(pair: Pair, culprit: Culprit | None) -> Pair:
    """The pair with losses that add up to its wrong digits. Any new loss is put down to the culprit."""
    wrong, known = pair.digits_wrong, sum(pair.losses.values())
    if wrong > known and culprit is not None:
        losses = {**pair.losses, culprit: pair.losses.get(culprit, 0.0) + wrong - known}
    else:
        losses = {who: digits * wrong / known for who, digits in pair.losses.items() if digits * wrong > 0.01 * known}
    return dataclasses.replace(pair, losses=losses)


def _piled_up(carried: Pair, start: Pair, one_step: Pair, steps: int) -> Pair:
    """A carried value after many steps, given its start, and the result of one step from an exact value."""
    is_inherited = start.error.relative > one_step.error.relative
    losses = start.losses if is_inherited else one_step.losses
    culprit = one_step.last and one_step.last._replace(piles_up=True, steps=steps + 1)
    if one_step.digits_wrong > 0.5 and one_step.losses and not is_inherited:
        culprit = max(one_step.losses, key=one_step.losses.__getitem__)
    eps = max(start.eps, one_step.eps)
    piled = Pair(carried.actual, carried.exact, carried.error, losses, culprit, eps, one_step.source)
    return _with_losses(piled, culprit)


def _worst_step(loop: SearchedLoop, stacked: Sequence[Pair]) -> int:
    """The step of a scan whose slice of the stacked results has the largest error."""
    pair = max(stacked, key=lambda pair: pair.digits_wrong)
    want = read(pair.exact)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(read(pair.actual).astype(want.dtype) - want))
    return int(loop.position(int(gaps.reshape(len(gaps), -1).max(1).argmax())))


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
    run = PairedRun(budget, dict(zip(program.results, outputs, strict=True)))
    given = [*map(as_given, program.inputs, inputs)]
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
    if any(isinstance(atom, Constant) and as_pair(atom, atom.data).error.relative for atom in used):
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
