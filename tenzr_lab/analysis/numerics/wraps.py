"""Whether an op, or a whole program, can overflow without a NaN or an infinity to show for it.

Signed integers wrap around. A float is clamped when it is cast to an integer, or to a float type as narrow as float4.
Unsigned integers are meant to wrap, and so is a value that goes on to a bitwise op, as in a hash.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tenzr_lab import memos
from tenzr_lab.analysis.numerics import dataflow, ops
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.analysis.numerics.loops import SearchedLoop, loop_of
from tenzr_lab.compat import arrays
from tenzr_lab.program.ir import Atom, Body, Constant, Op, all_ops
from tenzr_lab.program.program import Program

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_SCATTERS = ("scatter-add", "scatter-sub", "scatter-mul")
_GROWING = frozenset(
    {"add", "sub", "mul", "neg", "abs", "square", "integer_pow", *_PRODUCTS, *_SCATTERS}
    | {"reduce_sum", "reduce_prod", "reduce_window_sum", "cumsum", "cumprod"}
)
_KEEPING_SIZE = frozenset(
    {"round", "floor", "ceil", "neg", "abs", "convert_element_type", "slice", "squeeze", "reshape", "broadcast_in_dim"}
)
# Guesses for a value and a loop that have no bound. They decide only whether the search is worth its time,
# so a wrap that needs a larger value or more steps is missed.
_UNKNOWN = 2.0**16 - 1
_WHILE_STEPS = 10_000

_has_arithmetic = memos.Table[bool](4096)  # By an op's digest, whether its bodies have any.


def can_wrap(op: Op) -> bool:
    """Whether an op's exact result may not fit its dtype, with nothing to show for that."""
    if op.primitive != "convert_element_type":
        return op.primitive in _GROWING and ops.is_signed(op.outputs[0])
    if is_clamping(op):
        return True
    given = op.inputs[0].aval.dtype
    return (
        ops.is_signed(op.outputs[0]) and jnp.issubdtype(given, jnp.integer) and _limit_of(given) > _limit_of(op.dtype)
    )


def is_clamping(op: Op) -> bool:
    """Whether an op casts a float to a signed integer, or to a float type with neither NaN nor infinity."""
    if op.primitive != "convert_element_type" or not ops.is_float(op.inputs[0]):
        return False
    return ops.is_signed(op.outputs[0]) or (ops.is_float(op.outputs[0]) and not ops.can_hold(op.dtype, math.nan))


def _limit_of(dtype: Any) -> float:
    """The largest number of a dtype."""
    return float((jnp.finfo if ops.kind_of(dtype) == "float" else jnp.iinfo)(dtype).max)


def _clamped_past(dtype: Any) -> float:
    """The size above which a clamping cast is a fault.

    A quantiser may scale to the next power of two, such as 128 for int8, and leave the last step to the cast.
    """
    return 2.0 ** math.ceil(math.log2(_limit_of(dtype)))


def is_watched(function: Program | Body, op: Op) -> bool:
    """Whether it is a fault if an op's result does not fit.

    It is no fault in a cast of a hash or of random bits, or in a cast that clamps and is then clipped anyway.
    """
    if not can_wrap(op):
        return False
    if is_clamping(op):
        uses = {later.name for later in function.ops if op.outputs[0] in later.inputs}
        return op.outputs[0] in function.results or not uses <= {"clip", "clamp", "min", "max"}
    maker = dataflow.maker(function, op.inputs[0]) if op.primitive == "convert_element_type" else None
    if maker is not None and maker.primitive in ops.BITWISE:
        return False  # As in `(ids & 0xFF).astype(jnp.int8)`, which packs bits.
    if not _is_unsigned(op.inputs[0]):
        return True
    reached = set(op.inputs)
    for earlier in reversed(function.ops):
        if not reached.isdisjoint(earlier.outputs):
            if earlier.primitive not in ops.MOVING or is_deliberate(earlier):
                return False
            reached.update(filter(_is_unsigned, earlier.inputs))
    return True


def _is_unsigned(atom: Atom) -> bool:
    return arrays.is_array_type(atom.aval) and jnp.issubdtype(atom.aval.dtype, jnp.unsignedinteger)


def has_arithmetic(op: Op) -> bool:
    """Whether an op, or one inside it, is of a kind that can wrap."""
    if not op.operator.bodies:
        return can_wrap(op)
    if (found := _has_arithmetic.get(op.operator.digest)) is None:
        inner = (each for body in op.operator.bodies for each in body.ops)
        found = any(map(has_arithmetic, inner)) and not ops.is_random(op)
        _has_arithmetic.put(op.operator.digest, found)
    return found or can_wrap(op)


def is_deliberate(op: Op) -> bool:
    """Whether an op shows that its operands were meant to be modular."""
    if op.primitive == "convert_element_type":
        return ops.is_signed(op.inputs[0]) and jnp.issubdtype(op.dtype, jnp.unsignedinteger)
    if op.name in ("rem", "remainder") and isinstance(divisor := op.inputs[-1], Constant) and ops.is_signed(divisor):
        return not divisor.aval.shape and int(read(divisor.data)).bit_count() == 1
    return (op.primitive in ops.BITWISE and ops.is_signed(op.inputs[0])) or ops.is_random(op)


def exact_result(op: Op, operands: Sequence[Any]) -> Any:
    """Roughly what an op that `can_wrap` would give if its dtype had no limit."""
    indices = {"ragged_dot_general": 2, **dict.fromkeys(_SCATTERS, 1)}.get(op.primitive)
    floats = [data if i == indices else lax.convert_element_type(data, np.float32) for i, data in enumerate(operands)]
    return ops.run_retyped(op, floats, lambda _: np.dtype(np.float32))[0]


def wrapped(op: Op, exact: Any, result: Any) -> Any:
    """The mask of the elements that did not fit. A wrap is off by the type's whole range, which rounding never is."""
    if is_clamping(op):
        return (abs(exact) > _clamped_past(op.dtype)) & (abs(exact) < math.inf)
    return abs(exact - result.astype(np.float32)) > _limit_of(op.dtype)


# A wrap leaves no trace in its result. So the search for one starts only if a bound on each integer's magnitude,
# which takes no run, allows it.


@memos.by_identity
def _has_arithmetic_anywhere(program: Program) -> bool:
    return any(map(has_arithmetic, program.ops))


def may_wrap(program: Program, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Whether the bounds allow a wrap, or an output sits at its dtype's limit as if a cast had clamped it."""
    if not _has_arithmetic_anywhere(program):
        return False
    given = dict(zip((*program.inputs, *program.results), (*inputs, *outputs), strict=True))
    given = {atom: data for atom, data in given.items() if data is not None and not arrays.is_deleted(data)}
    known = {atom: _largest(data) for atom, data in given.items() if ops.is_signed(atom)}
    is_at_limit = any(known[atom] >= _limit_of(atom.aval.dtype) > _UNKNOWN for atom in program.results if atom in known)
    if is_at_limit and any(map(is_clamping, all_ops(program.ops))):
        return True
    try:
        _bounds(program, [known.get(value, 0.0) for value in program.inputs], known, given)
    except OverflowError:
        return True
    return False


def _largest(data: Any) -> float:
    values = read(data)
    return max(float(values.real.max()), -float(values.real.min())) if values.size else 0.0


def _bounds_before_casts(function: Program | Body, given: Mapping[Atom, Any]) -> dict[Atom, float]:
    """Bounds on the floats and unsigned integers that are cast, if a few simple ops make them from known values."""
    cast = [op.inputs[0] for op in function.ops if can_wrap(op) and not ops.is_signed(op.inputs[0])]
    makers: dict[Atom, Op] = {value: op for op in function.ops for value in op.outputs}

    @functools.cache
    def bound(atom: Atom, depth: int = 8) -> float:
        """A bound on a value, from at most `depth` ops back. NaN if there is none."""
        if isinstance(atom, Constant) or atom in given:
            return _largest(atom.data if isinstance(atom, Constant) else given[atom])
        if (op := makers.get(atom)) is None:
            return math.nan
        name, operands = op.name, (bound(operand, depth - 1) if depth else math.nan for operand in op.inputs)
        if name in ("clip", "clamp") and len(op.inputs) == 3:
            return float(np.max([bound(op.inputs[1 if name == "clip" else 0], 0), bound(op.inputs[2], 0)]))
        if name in ("add", "sub", "mul"):
            return math.prod(operands) if name == "mul" else sum(operands)
        if name == "div" and not (divisor := op.inputs[1]).aval.shape and bound(divisor, 0) > 0:
            return next(operands) / bound(divisor, 0)
        return next(operands) if name in _KEEPING_SIZE else math.nan

    return {atom: found for atom in cast if not math.isnan(found := bound(atom))}


def _bounds(
    function: Program | Body, inputs: Sequence[float], known: Mapping[Atom, float], given: Mapping[Atom, Any]
) -> list[float]:
    """A bound for each result, or 0 if it is no signed integer. Raises `OverflowError` if an op may wrap.

    `known` has the bounds of some integers, and `given` the data of some values.
    """
    before_casts = functools.cache(lambda: _bounds_before_casts(function, given))
    bounds: dict[Atom, float] = dict(zip(function.inputs, inputs, strict=True))

    def bound_of(atom: Atom) -> float:
        if not ops.is_signed(atom):
            return 0.0
        return _largest(atom.data) if isinstance(atom, Constant) else bounds.get(atom, 0.0)

    for op in function.ops:
        if can_wrap(op) and not ops.is_signed(op.inputs[0]):
            found: Sequence[float] = [_bound_of_cast(function, op, before_casts().get(op.inputs[0]))]
        elif any(map(ops.is_signed, op.outputs)) or (op.operator.bodies and has_arithmetic(op)):
            found = _bounds_of(op, [bound_of(atom) for atom in op.inputs], given)
        else:
            continue
        bounds.update((value, known.get(value, bound)) for value, bound in zip(op.outputs, found, strict=True))
    return [bound_of(atom) for atom in function.results]


def _bound_of_cast(function: Program | Body, op: Op, operand: float | None) -> float:
    """A bound on a cast of a float or an unsigned integer. `operand` is the operand's bound, if that is known."""
    bound, limit = _UNKNOWN if operand is None else operand, _limit_of(op.dtype)
    if bound > (_clamped_past(op.dtype) if is_clamping(op) else limit) and is_watched(function, op):
        raise OverflowError
    return min(_UNKNOWN / 2 if operand is None else operand, limit)


def _bounds_of(op: Op, operands: list[float], given: Mapping[Atom, Any]) -> Sequence[float]:
    name = op.primitive
    if name in ops.LOOPS:
        return _bounds_of_loop(loop_of(op), operands)
    if name in ("jit", "remat2", "cond") and not ops.is_random(op):
        first, branches = int(name == "cond"), []
        for body in op.operator.bodies:
            pairs = zip(body.inputs, op.inputs[first:], strict=True)
            inner: dict[Atom, Any] = {new: given[old] for new, old in pairs if old in given}
            branches.append(_bounds(body, operands[first:], {}, inner))
        return [max(bounds) for bounds in zip(*branches, strict=True)]
    if can_wrap(op):
        if (bound := _grown(op, operands)) > _limit_of(op.dtype):
            raise OverflowError
        return [bound]
    if name == "convert_element_type" and not ops.is_signed(op.inputs[0]):
        return [1.0 if (dtype := op.inputs[0].aval.dtype) == np.bool_ else min(_limit_of(dtype), _UNKNOWN / 2)]
    if name in ("rem", "and"):
        return [min(operands)]
    if name == "shift_left":
        return [operands[0] * 2.0 ** min(operands[1], 64)]
    if name in ("gather", "dynamic_slice", "slice", "squeeze", "reshape", "transpose", "rev"):
        return operands[:1]
    # The largest integer of a type stands for "none", or caps a counter, and is not computed with.
    largest = max((bound for bound in operands if bound not in (2**31 - 1, 2**31, 2.0**63)), default=0.0)
    if name not in ops.MOVING and name not in ops.ELEMENTWISE:  # It may give indices, as `iota` and `argmax` do.
        largest = max(largest, *(size for atom in (*op.inputs, *op.outputs) for size in atom.aval.shape), 1)
    return [largest] * len(op.outputs)


def _grown(op: Op, operands: list[float]) -> float:
    """A bound on the exact result of an op that can wrap, given the bounds of its operands."""
    name, params, shapes = op.primitive, op.call.params, [atom.aval.shape for atom in op.inputs]
    if name in ("add", "sub", "neg", "abs", "convert_element_type"):
        return sum(operands)
    if name in ("square", "integer_pow"):
        return operands[0] ** params.get("y", 2)
    if name == "mul":
        return math.prod(operands)
    if name in _SCATTERS:
        updates = math.prod(shapes[1][:-1])
        return operands[0] * max(operands[2], 1) ** updates if "mul" in name else operands[0] + operands[2] * updates
    if name == "conv_general_dilated":
        terms = math.prod(shapes[1][axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    elif name in _PRODUCTS:
        numbers = params.get("dimension_numbers") or params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        terms = math.prod(shapes[0][axis] for axis in numbers[0][0])
    elif name == "reduce_window_sum":
        terms = math.prod(params["window_dimensions"])
    else:
        terms = math.prod(shapes[0][axis] for axis in params.get("axes", [params.get("axis")]))
    if name in _PRODUCTS:
        return operands[0] * operands[1] * terms
    return operands[0] * terms if name.endswith("sum") else operands[0] ** terms


def _bounds_of_loop(loop: SearchedLoop, operands: list[float]) -> list[float]:
    constants, carry, scanned = ([operands[i] for i in part] for part in (loop.constants, loop.carried, loop.scanned))
    steps = _WHILE_STEPS if loop.length is None else loop.length

    def after(carry: list[float]) -> list[float]:
        return _bounds(loop.body, [*constants, *carry, *scanned], {}, {})

    def growth(carry: list[float]) -> list[float]:
        return [max(new - old, 0.0) for old, new in zip(carry, after(carry), strict=False)]

    # If no step adds more than the one from the far end does, the far end is a bound. A counter settles in one
    # round, a sum of counters in two, and a product never.
    first = end = [old + more for old, more in zip(carry, growth(carry), strict=True)]
    for _ in range(5):
        further = [old + steps * more for old, more in zip(first, growth(end), strict=True)]
        if all(new <= old for old, new in zip(end, further, strict=True)):
            return [*end, *after(end)[len(end) :]]
        end = list(map(max, end, further))
    raise OverflowError
