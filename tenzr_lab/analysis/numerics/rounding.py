"""Whether a second result that is not close to a program's own is worse, or the program is sensitive to rounding.

The gradient of attention's key bias is 0 in exact arithmetic, a residual is what rounding left over, and a chaotic
chain forgets where it began. Each way of computing such a result gives other digits, and none of them is wrong. So
the second result is held against the program in float64: it is worse only if it is much further off than the first.

Either result may be close to float64 by luck. So before they are said to disagree, the program is evaluated a few
more times with other last bits, which shows how far off rounding can take it.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tenzr_lab import memos
from tenzr_lab.analysis.numerics import agreement, dataflow, float64, ops
from tenzr_lab.analysis.numerics.agreement import read, widened
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.program.evaluate import Hook, capped, evaluate, run
from tenzr_lab.program.ir import Op, OpId, all_ops
from tenzr_lab.program.program import Program

_MARGIN, _MARGIN_OF_COUNTS = 16, 4
"""How many times further from float64 a result may be: in floats, and in the number of integers that differ."""
_BY_CHANCE = 0.25
"""The share of elements that may be over the margin only because the other result is very close there."""
_LEAST_TRIES, _MOST_TRIES = 4, 24
"""Several tries are needed: where a sign or a comparison is about to flip, each has an even chance of flipping it."""
_NUDGE = 4
"""How far a try moves a float, in units of the last place. One unit would often be rounded away again."""
_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Multiplying by it hashes an integer.

# Digests of pairs of results that differ only by rounding, so that running a cell again evaluates nothing.
_excused = memos.Table[bool](1024)


def worse(program: Program, inputs: Sequence[Any], pairs: Mapping[int, tuple[Any, Any]], budget: Budget) -> list[int]:
    """The outputs whose second result is further from float64 than rounding takes the first.

    Args:
        pairs: By the index of an output, the program's own result and the second one.

    Raises:
        StoppedShort: The program cannot be evaluated within the budget.
    """
    has_loops = any(op.primitive in ops.LOOPS for op in all_ops(program.ops))
    suspects = {index: _Suspect(read(first), read(second), has_loops) for index, (first, second) in pairs.items()}
    certain = [index for index, suspect in suspects.items() if suspect.is_beyond_rounding]
    keys = {i: f"{program.key} {i} {suspect.digest()}" for i, suspect in suspects.items() if i not in certain}
    left = [index for index, key in keys.items() if suspects[index].at.size and not _excused.get(key)]
    if not left:
        return certain
    budget.check_memory(4 * dataflow.working_bytes(program))
    flat, judged = dataflow.flattened(program), {index: suspects[index] for index in left}
    needed, key = dataflow.computing(flat, [flat.results[index] for index in left]), (program.key, *left)
    # Both are compiled whole: op by op, they would compile for longer and hold every intermediate result.
    in_float64 = capped((*key, "float64"), lambda *given: float64.Widener(budget).results(needed, given))
    with float64.enabled():
        for suspect, result in zip(judged.values(), in_float64(*inputs), strict=True):
            suspect.hold_against(read(result))
    eps = max(suspect.coarser_by for suspect in judged.values())
    with_nudges = capped((*key, "nudged", eps), lambda seed, *given: evaluate(needed, given, _nudging(seed, eps)))
    for tried, seed in enumerate(np.random.default_rng(0).integers(2**32, size=_MOST_TRIES, dtype=np.uint32)):
        is_out_of_time = tried >= _LEAST_TRIES and budget.is_half_spent
        if is_out_of_time or not any(suspect.is_worse() for suspect in judged.values()):
            break
        budget.check()
        for suspect, result in zip(judged.values(), with_nudges(seed, *inputs), strict=True):
            suspect.allow_for(read(result))
    found = sorted([*certain, *(index for index in left if suspects[index].is_worse())])
    for index in keys.keys() - found:
        _excused.put(keys[index], True)
    return found


def worse_than_reruns(pairs: Mapping[str, tuple[Any, Any]], reruns: Iterator[Mapping[str, Any]]) -> list[str]:
    """`worse` for Python code, which cannot be evaluated in float64. Reruns show how far rounding moves its results.

    Args:
        reruns: The first results again, each time from a run in which the arrays were `nudged`.
    """
    suspects = {name: _Suspect(read(first), read(second), False) for name, (first, second) in pairs.items()}
    if certain := [name for name, suspect in suspects.items() if suspect.is_beyond_rounding]:
        return certain
    for results in itertools.islice(reruns, _MOST_TRIES // 3):
        for name in suspects.keys() & results.keys():
            if np.shape(results[name]) == np.shape(pairs[name][0]):
                suspects[name].allow_for(read(results[name]))
        if not any(suspect.is_worse() for suspect in suspects.values()):
            break
    return [name for name, suspect in suspects.items() if suspect.is_worse()]


class _Suspect:
    """Two results for one output, and how far from float64 rounding is known to take the first."""

    def __init__(self, first: np.ndarray, second: np.ndarray, has_loops: bool) -> None:
        self._first, self._second, self._has_loops = first.reshape(-1), second.reshape(-1), has_loops
        self.at = agreement.not_close(first, second) if first.shape == second.shape else np.empty(0, int)
        self._is_float = ops.kind_of(first.dtype) == "float"
        self.coarser_by = agreement.epsilon(first.dtype, second.dtype) if first.dtype != second.dtype else 0.0
        """If the second result has another dtype, the epsilon of the coarser one."""
        differing = (widened(side[self.at]) for side in (self._first, self._second))
        self.is_beyond_rounding = first.shape != second.shape or not all(np.isfinite(d).all() for d in differing)
        self._exact, self._noise = self._first, np.zeros(())

    def digest(self) -> str:
        parts = self.at, self._first[self.at], self._second[self.at]
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def hold_against(self, exact: np.ndarray) -> None:
        self._exact = exact.reshape(-1)

    def allow_for(self, moved: np.ndarray) -> None:
        """Widen the allowance for rounding by the error of a result that was computed with other last bits."""
        error = self._error(moved.reshape(-1)) / (_NUDGE if self._is_float else 1)
        self._noise = np.maximum(self._noise, np.where(np.isfinite(error), error, 0))

    def _error(self, result: np.ndarray) -> np.ndarray:
        """Each suspect element's error. Rounding flips integers and bools at random, so those are only counted."""
        if not self._is_float:
            return np.asarray(np.count_nonzero(result != self._exact))
        with np.errstate(all="ignore"):
            return np.abs(widened(result[self.at]) - widened(self._exact[self.at]))

    def is_worse(self) -> bool:
        """Whether either result is much further from float64 than the other, and than rounding explains.

        The first is tested too, since a fault of the compiler's is in the float64 evaluation as well.
        """
        first, second = self._error(self._first), self._error(self._second)
        return not (self._is_as_near(second, first) and self._is_as_near(first, second))

    def _is_as_near(self, error: np.ndarray, other: np.ndarray) -> bool:
        allowed = np.maximum(other, self._noise) * (_MARGIN if self._is_float else _MARGIN_OF_COUNTS)
        # Noisy elements must not excuse a wrong one that no rounding has moved. But a chain in a loop can part from
        # its other runs at any step.
        if self._is_float and not self._has_loops:
            is_settled = allowed < np.abs(self._exact[self.at]) / _MARGIN
            if (is_settled & (error > _MARGIN * allowed)).any():
                return False
        return bool(error.max() <= allowed.max() and np.mean(error > allowed) <= _BY_CHANCE)


def are_exact(some: Sequence[Op]) -> bool:
    """Whether these ops round nothing.

    Such ops are not nudged: the gradient of a maximum, say, looks for the operand that equals the result.
    """
    return all(op.is_call or op.primitive in ops.EXACT for op in all_ops(some))


@jax.jit
def nudged(data: Any, seed: Any) -> Any:
    """An array of floats with other last bits."""
    return _nudged(data, seed, 0.0, is_term=data.ndim > 0)


def _nudging(seed: Any, least_eps: float) -> Hook:
    """A hook that changes the last bits of each op's float operands."""

    def hook(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
        if are_exact([op]) or ops.is_random(op):
            return run(op_id, op, operands)
        nudge = functools.partial(_nudged, seed=seed, least_eps=least_eps, is_term=op.primitive in ops.SUMS)
        given = zip(op.inputs, operands, strict=True)
        return run(op_id, op, [nudge(jnp.asarray(data)) if ops.is_float(atom) else data for atom, data in given])

    return hook


def _nudged(data: Any, seed: Any, least_eps: float, *, is_term: bool) -> Any:
    """Floats with other last bits. As in rounding, equal numbers move alike, so that `a * a - a * a` stays 0.

    A whole number stays unless it is a term of a sum: it may be an exponent, or count the rounds of a loop.
    """
    if jnp.iscomplexobj(data):
        return lax.complex(*(_nudged(part, seed, least_eps, is_term=is_term) for part in (data.real, data.imag)))
    if (width := jnp.finfo(data.dtype).bits) < 16:
        return data
    bits = lax.bitcast_convert_type(jnp.abs(data), np.dtype(f"uint{width}"))
    mixed = (bits.astype(np.uint32) ^ seed) * _GOLDEN_RATIO
    mixed = (mixed ^ (mixed >> 15)) * _GOLDEN_RATIO
    unit = round(max(1, least_eps / agreement.epsilon(data.dtype))) * _NUDGE // 2
    step = ((mixed >> 31) + 1).astype(bits.dtype) * unit
    moved = jnp.copysign(lax.bitcast_convert_type(jnp.where(mixed & 2**30, bits + step, bits - step), data.dtype), data)
    stays = (data == (0 if is_term else jnp.round(data))) | ~jnp.isfinite(data) | ~jnp.isfinite(moved)
    return jnp.where(stays, data, moved)
