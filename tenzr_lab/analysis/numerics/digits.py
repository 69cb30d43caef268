"""How many digits each line loses, against the same program in float64.

Each op runs twice: in its own dtype, and in float64 on operands that were computed in float64 all along. A line
loses digits if its result has a larger relative error than the operand that the error came from. Each value keeps
an account of the lines that lost its digits, and only the accounts of the outputs are reported. So a line that
inherits an error is not blamed, and neither is one whose error comes to nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tenzr_lab.analysis.numerics import agreement, float64, ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.loops import NEVER, Runner, SearchedLoop, loop_of
from tenzr_lab.compat import arrays
from tenzr_lab.notes import Note
from tenzr_lab.program.evaluate import Evaluator
from tenzr_lab.program.ir import Atom, Body, Constant, Op, OpId, Value, all_ops, type_text
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import Source

if TYPE_CHECKING:
    import pandas as pd

# An operand's relative error passes through these, but they cannot magnify it.
_WELL_CONDITIONED = ops.MOVING | {"mul", "div", "neg", "abs", "sqrt", "rsqrt", "square", "max", "min"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SAMPLE = 2**16


class Error(NamedTuple):
    """How far an array is from its float64 value."""

    relative: float = 0.0
    """Of the array as a whole, or of the worst quarter of its elements if that is more."""
    absolute: float = 0.0
    """The root mean square."""
    is_only_rounding: bool = False
    """Whether the true value is 0, so that the array is nothing but rounding."""


_NO_ERROR = Error()


def error_of(actual: Any, exact: Any, dtype: Any) -> Error:
    got, want = (read(side).astype(ops.wide_dtype(dtype), copy=False).ravel() for side in (actual, exact))
    if not (finite := np.isfinite(want)).all():
        got, want = got[finite], want[finite]
    if not want.size:
        return Error()
    if not np.isfinite(got).all():
        return Error(math.inf, math.inf)
    with np.errstate(all="ignore"):
        gaps, sizes = np.abs(got - want), np.abs(want)
        gap, size, eps = _root_mean_square(gaps), _root_mean_square(sizes), agreement.epsilon(dtype)
        if gap == 0:
            return Error()
        if size <= gap * 1000 * agreement.epsilon(np.float64) / eps:
            return Error(1.0, gap, is_only_rounding=True)
        # Elements as small as the rounding of the largest are taken to be zeros, as off the diagonal of `Q.T @ Q`.
        stride = 1 + len(sizes) // _SAMPLE
        counted = sizes[::stride] > 30 * eps * sizes.max()
        each = gaps[::stride][counted] / sizes[::stride][counted]
        return Error(max(gap / size, float(np.quantile(each, 0.75)) if each.size else 0.0), gap)


def _root_mean_square(sizes: np.ndarray) -> float:
    largest = float(sizes.max())
    return largest and largest * math.sqrt(np.square(sizes / largest).mean())


class Culprit(NamedTuple):
    """An op that digits were lost at."""

    source: Source | None
    op: Op
    outermost: Op
    """The op of the program itself that it is, or is in."""
    piles_up: bool = False
    steps: int = 0
    """If its rounding piles up in a loop of JAX's, over how many steps."""


@dataclasses.dataclass(frozen=True)
class _Pair:
    """A value in both precisions, and where its error came from."""

    actual: Any
    exact: Any
    error: Error = _NO_ERROR
    losses: Mapping[Culprit, float] = dataclasses.field(default_factory=dict)
    last: Culprit | None = None
    """The last op behind it that can magnify an error."""
    eps: float = 0.0
    """That of the coarsest dtype that its error passed through."""
    source: Source | None = None

    @property
    def digits_wrong(self) -> float:
        """How many digits it lacks, of those that its dtype has."""
        return math.log10(min(max(self.error.relative, self.eps), 1.0) / self.eps) if self.eps else 0.0


@dataclasses.dataclass(frozen=True)
class LineDigits:
    source: Source
    error: float
    """The largest relative error among the results that it passes on."""
    digits_lost: float
    """The most that it costs any output."""
    op: str


@dataclasses.dataclass(frozen=True)
class Output:
    name: str
    type: str
    dtype: Any
    error: Error
    eps: float
    """That of the coarsest dtype on the way to it."""
    culprit: Culprit | None
    culprit_lost: float
    cut_inputs: Sequence[str] = ()
    """If it is spoilt just by cutting float64 inputs to a narrower dtype, their names. A number has an empty one."""
    loses_update: bool = False

    @property
    def digits(self) -> float:
        """How many its dtype has."""
        return -math.log10(agreement.epsilon(self.dtype))

    @property
    def is_float64(self) -> bool:
        """If so, there is nothing wider to hold it against."""
        return self.eps <= agreement.epsilon(np.float64)

    @property
    def digits_right(self) -> float:
        """NaN if there is nothing to measure against."""
        if self.error.is_only_rounding or self.is_float64:
            return math.nan
        return min(self.digits, max(0.0, -math.log10(self.error.relative))) if self.error.relative else self.digits

    @property
    def is_spoilt(self) -> bool:
        """Whether over half of the digits that it could have are wrong. NaN and infinities have notes of their own."""
        return math.sqrt(self.eps) < self.error.relative < math.inf and not self.error.is_only_rounding


@dataclasses.dataclass(frozen=True)
class Digits:
    lines: Sequence[LineDigits] = ()
    """In the order that they ran."""
    outputs: Sequence[Output] = ()
    narrow_ops: Sequence[str] = ()
    """The ops that have no float64 form."""
    stopped: str = ""
    """Why there are no figures, if so."""
    notes: Sequence[Note] = ()
    is_iteration: bool = False
    """Whether the figures are those of one iteration of a long loop."""

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        worst_first = sorted(self.lines, key=lambda line: (-line.digits_lost, -line.error))
        rows = [(w.source.text, w.digits_lost, w.error, w.op, w.source.function, w.source.line) for w in worst_first]
        return pd.DataFrame(rows, columns=["source", "digits_lost", "error", "op", "function", "line"])


def measure(program: Program, inputs: Sequence[Any], outputs: Sequence[Any], budget: Budget) -> Digits:
    """`outputs` are what the cell computed, and it is their digits that are counted.

    An input that the user passed in float64, and that JAX cut to a narrower dtype, is to be given in float64.
    """
    budget.check_memory(8 * ops.working_bytes(program) + 3 * sum(value.nbytes for value in program.inputs))
    comparison = _Comparison(budget, dict(zip(program.results, outputs, strict=True)))
    given = [*map(_as_given, program.inputs, inputs)]
    pairs = comparison.results(program, given, None)
    counted, lost = [], dict[Source | None, tuple[float, str]]()
    for value, pair, actual in zip(program.outputs, pairs, outputs, strict=True):
        if not ops.is_float(value):
            continue
        error, by_line = error_of(actual, pair.exact, value.dtype), dict[Source | None, float]()
        losses = {} if error.is_only_rounding else pair.losses
        for culprit, digits in losses.items():
            by_line[culprit.source] = by_line.get(culprit.source, 0.0) + digits
        ranked = sorted(losses, key=lambda culprit: (by_line[culprit.source], losses[culprit]))
        for culprit in ranked:
            if by_line[culprit.source] >= lost.get(culprit.source, (0.0,))[0]:
                lost[culprit.source] = by_line[culprit.source], culprit.op.name
        worst, eps = ranked[-1] if ranked else None, max(pair.eps, agreement.epsilon(value.dtype))
        if worst is not None and not worst.steps and losses[worst] < by_line[worst.source] / 2:
            # No one op did it: the line ran many times, as in a Python loop.
            worst = worst._replace(piles_up=True)
        counted.append(
            Output(
                value.name,
                type_text(value.aval),
                value.dtype,
                error,
                eps,
                worst,
                by_line[worst.source] if worst else 0.0,
            )
        )
    counted = _with_cut_inputs(program, given, pairs, counted, budget)
    errors = comparison.errors
    if all(output.is_float64 for output in counted):
        errors = dict.fromkeys(errors, math.nan)
    lines = [LineDigits(source, error, *lost.get(source, (0.0, ""))) for source, error in errors.items() if source]
    # A line with a lambda in it is two sources. It keeps the place of the first, and the figures of the worse.
    merged = dict.fromkeys((line.source.file, line.source.line) for line in lines)
    worse = {(e.source.file, e.source.line): e for e in sorted(lines, key=lambda e: (e.digits_lost, e.error))}
    lines = [worse[place] for place in merged]
    return Digits(lines, counted, sorted(comparison.widener.narrow))


def _with_cut_inputs(
    program: Program, given: Sequence[_Pair], results: Sequence[_Pair], outputs: list[Output], budget: Budget
) -> list[Output]:
    """An output is put down to the cutting of inputs if float64 arithmetic on the cut values spoils it too."""
    cut = {value for value, pair in zip(program.inputs, given, strict=True) if pair.error.relative}
    indices, found = [index for index, value in enumerate(program.outputs) if ops.is_float(value)], list(outputs)
    from_cut = functools.cache(lambda: float64.Widener(budget).results(program, [pair.actual for pair in given]))
    for position, (index, output) in enumerate(zip(indices, outputs, strict=True)):
        needed = all_ops(ops.computing(program, [program.results[index]]).ops) if output.is_spoilt else ()
        used = dict.fromkeys(atom for op in needed for atom in op.inputs)
        names = [atom.name for atom in used if atom in cut]
        names += (
            [""]
            if any(isinstance(atom, Constant) and _operand(atom, atom.data).error.relative for atom in used)
            else []
        )
        if names and error_of(from_cut()[index], results[index].exact, output.dtype).relative > math.sqrt(output.eps):
            found[position] = dataclasses.replace(output, cut_inputs=names)
    return found


def _as_given(atom: Atom, data: Any) -> _Pair:
    """An input or a constant. If the data is wider than its type, it has the error of that rounding from the start."""
    if not ops.is_float(atom) or arrays.is_device_array(data) or np.asarray(data).dtype == atom.aval.dtype:
        return _exactly(data)
    with np.errstate(all="ignore"):
        actual = arrays.host_copy(data, atom.aval)
        # A number such as 0.1, which float32 prints as it was written, is taken as exact.
        if not atom.aval.shape and np.isrealobj(data) and float(str(np.float32(data))) == data:
            return _exactly(actual)
    exact = np.asarray(data, ops.wide_dtype(atom.aval.dtype))
    return _Pair(actual, exact, error_of(actual, exact, atom.aval.dtype), eps=agreement.epsilon(atom.aval.dtype))


def _operand(atom: Atom, item: Any) -> _Pair:
    if isinstance(atom, Constant) and atom.unrounded is not None and atom.aval.dtype != np.float64:
        return _as_given(atom, atom.unrounded)
    return item if isinstance(item, _Pair) else _exactly(item)


def _exactly(data: Any) -> _Pair:
    with float64.enabled():
        return _Pair(data, float64.widened(data))


class _Comparison:
    def __init__(self, budget: Budget, computed: Mapping[Atom, Any]) -> None:
        self._computed = computed
        self._budget, self.widener = budget, float64.Widener(budget)
        self.errors: dict[Source | None, float] = {}

    def results(self, function: Program | Body, inputs: Sequence[_Pair], around: Culprit | None) -> list[_Pair]:
        def hook(_: OpId, op: Op, operands: list[Any]) -> Sequence[_Pair]:
            here = (
                Culprit(op.source, op, op)
                if around is None
                else Culprit(op.source or around.source, op, around.outermost)
            )
            pairs = self._apply(here, [*map(_operand, op.inputs, operands)])
            return pairs if around is not None else [*map(self._as_in_the_cell, op.outputs, pairs)]

        found = Evaluator(function.inputs, function.ops, function.results).run(inputs, hook)
        pairs = [*map(_operand, function.results, found)]
        self._passed_on(pairs)
        return pairs

    def _as_in_the_cell(self, value: Value, pair: _Pair) -> _Pair:
        """An output with the cell's own rounding, which may differ from that of its ops one by one."""
        if value not in self._computed or not ops.is_float(value) or not arrays.is_device_array(self._computed[value]):
            return pair
        actual = self._computed[value]
        error = error_of(actual, pair.exact, value.dtype)
        culprit = max(pair.losses, key=pair.losses.__getitem__) if pair.digits_wrong > 1 and pair.losses else pair.last
        return _credited(dataclasses.replace(pair, actual=actual, error=error), culprit)

    def _passed_on(self, pairs: Sequence[_Pair]) -> None:
        for pair in pairs:
            if pair.eps and not pair.error.is_only_rounding:
                self.errors[pair.source] = max(self.errors.get(pair.source, 0.0), pair.error.relative)

    def _apply(self, here: Culprit, operands: list[_Pair]) -> list[_Pair]:
        op, actual = here.op, [pair.actual for pair in operands]
        self._passed_on([pair for pair in operands if pair.source != here.source])
        if any(map(ops.is_float, op.outputs)):
            self.errors.setdefault(here.source, 0.0)
        opened = None if op.is_call and not ops.is_jitted(op) else ops.body_run_by(op, actual)
        if opened is not None:
            return self.results(op.operator.bodies[opened[0]], [operands[i] for i in opened[1]], here)
        with float64.enabled():
            exact = self.widener((), op, [pair.exact for pair in operands])
        if ops.primitive(op) in _COMPARISONS and any(isinstance(atom, Constant) for atom in op.inputs):
            # A value that equals a threshold such as 0.3 in its own dtype is meant to be on it.
            exact = [
                np.where(read(actual[0]) == read(actual[1]), ops.primitive(op) in ("eq", "le", "ge"), read(exact[0]))
            ]
        results = [
            _after(here, operands, got, want, value.dtype) if ops.is_float(value) else _decided(operands, got, want)
            for value, got, want in zip(op.outputs, ops.run_eagerly((), op, actual), exact, strict=True)
        ]
        for pair in results:
            if pair.last not in (None, here) and pair.digits_wrong > 1 + max(given.digits_wrong for given in operands):
                self._passed_on([dataclasses.replace(pair, source=pair.last and pair.last.source)])
        if ops.primitive(op) in ops.LOOPS and (loop := loop_of(op)).length != 0:
            return self._inside_loop(here, loop, operands, results)
        return results

    def _inside_loop(
        self, here: Culprit, loop: SearchedLoop, operands: list[_Pair], results: list[_Pair]
    ) -> list[_Pair]:
        """The loop's results again, with their losses moved from the loop to the lines in it. One step is opened."""
        count, (actual, exact) = len(loop.carried), zip(*((pair.actual, pair.exact) for pair in operands), strict=True)
        runner = Runner(loop, actual, self._budget)
        steps = runner.until(NEVER)[0] if loop.length is None else loop.length
        if steps == 0:
            return results
        step = (
            _worst_step(loop, results[count:]) if any(pair.digits_wrong > 1 for pair in results[count:]) else steps - 1
        )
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
            _credited(dataclasses.replace(one, actual=whole.actual, exact=whole.exact, error=whole.error), one.last)
            for whole, one in zip(results, inside, strict=True)
        ]


def _after(here: Culprit, operands: Sequence[_Pair], actual: Any, exact: Any, dtype: Any) -> _Pair:
    name = ops.primitive(here.op)
    is_absolute = name in ("add", "add_any", "sub", "concatenate", "select_n", "max", "min")
    chief = max(operands, key=lambda pair: pair.error.absolute if is_absolute else pair.error.relative, default=None)
    chief = chief or _Pair(None, None)
    # Such an op can only bring out an error in the small elements, which an earlier op made.
    is_passive = (name in _WELL_CONDITIONED or here.op.name == "_where") and chief.last is not None
    last, error = chief.last if is_passive else here, error_of(actual, exact, dtype)
    if name in ("add", "sub", "reduce_sum") and 0.5 < error.relative < math.inf and _is_noise(exact, operands):
        exact = np.zeros_like(read(exact))
        error = error_of(actual, exact, dtype)
    if error.relative == math.inf and chief.error.relative < math.inf:
        last = here
    eps = max(agreement.epsilon(dtype), chief.eps if chief.error.relative else 0.0)
    return _credited(_Pair(actual, exact, error, chief.losses, last, eps, here.source), last)


def _is_noise(exact: Any, terms: Sequence[_Pair]) -> bool:
    """Whether a sum is only float64's own rounding, as in `0.1 * 3 - 0.3`, so that its true value is 0."""
    smallest_term = min(np.abs(read(pair.exact)).max() for pair in terms)
    return bool(np.abs(read(exact)).max() < 100 * agreement.epsilon(np.float64) * smallest_term)


def _decided(operands: Sequence[_Pair], actual: Any, exact: Any) -> _Pair:
    """A result that is no float. If rounding has changed it, it carries on the account of its worst operand."""
    got, want = read(actual), read(exact)
    if np.array_equal(got, want):
        return _Pair(actual, exact)
    chief = max(operands, key=lambda pair: pair.error.relative)
    return dataclasses.replace(chief, actual=actual, exact=exact)


def _credited(pair: _Pair, culprit: Culprit | None) -> _Pair:
    """The pair with losses that add up to the digits that it lacks. Any new loss is the culprit's."""
    wrong, known = pair.digits_wrong, sum(pair.losses.values())
    if wrong > known and culprit is not None:
        losses = {**pair.losses, culprit: pair.losses.get(culprit, 0.0) + wrong - known}
    else:
        losses = {who: digits * wrong / known for who, digits in pair.losses.items() if digits * wrong > 0.01 * known}
    return dataclasses.replace(pair, losses=losses)


def _piled_up(carried: _Pair, start: _Pair, one_step: _Pair, steps: int) -> _Pair:
    """A carried value after many steps, given what it started as, and what one step makes of an exact one."""
    is_inherited = start.error.relative > one_step.error.relative
    losses = start.losses if is_inherited else one_step.losses
    culprit = one_step.last and one_step.last._replace(piles_up=True, steps=steps + 1)
    if one_step.digits_wrong > 0.5 and one_step.losses and not is_inherited:
        culprit = max(one_step.losses, key=one_step.losses.__getitem__)
    eps = max(start.eps, one_step.eps)
    return _credited(
        _Pair(carried.actual, carried.exact, carried.error, losses, culprit, eps, one_step.source), culprit
    )


def _worst_step(loop: SearchedLoop, stacked: Sequence[_Pair]) -> int:
    pair = max(stacked, key=lambda pair: pair.digits_wrong)
    want = read(pair.exact)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(read(pair.actual).astype(want.dtype) - want))
    return int(loop.position(int(gaps.reshape(len(gaps), -1).max(1).argmax())))
