"""Single ops: their kinds as far as numerics go, how to run one in other types, and how a note shows one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenzr_lab.analysis.costs.formulas import words
from tenzr_lab.analysis.numerics.agreement import read
from tenzr_lab.compat import arrays, control_flow, jaxprs, sources
from tenzr_lab.introspect import bytecode
from tenzr_lab.program.evaluate import run
from tenzr_lab.program.ir import Atom, Constant, Op, OpId, all_ops

BITWISE = words("and or xor not shift_left shift_right_logical shift_right_arithmetic bitcast_convert_type")
ELEMENTWISE = (BITWISE - {"bitcast_convert_type"}) | words(
    """abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag
    integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter one_minus_square polygamma
    pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n sign sin sinh sqrt square sub tan
    tanh zeta"""
)
REDUCTIONS = words("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin")
REARRANGING = words("broadcast_in_dim concatenate reshape rev split squeeze stack tile transpose unstack")
"""Primitives that move elements, and drop none."""
MOVING = REARRANGING | words(
    """convert_element_type copy device_put dynamic_slice dynamic_update_slice gather name optimization_barrier pad
    reshard scatter select_n sharding_constraint slice"""
)
"""Primitives that compute nothing."""
EXACT = MOVING | words(
    """abs argmax argmin ceil clamp cummax cummin eq floor ge gt is_finite le lt max min ne neg reduce_max reduce_min
    reduce_window_max reduce_window_min round sign sort top_k"""
)
"""Primitives that move, pick or compare elements, and round none."""
ADDITIONS = words("add add_any sub")
SUMS = ADDITIONS | words("reduce_sum cumsum dot_general conv_general_dilated reduce_window_sum scatter-add")
_DRAWS = words("random_bits random_gamma")
LOOPS = words("scan while")
OPERATOR = "an operator"
_TYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type", "out_dtype")


@functools.cache
def kind_of(dtype: Any) -> str:
    """A dtype's kind: `float` (also for complex numbers), `signed`, or `other`."""
    if not isinstance(dtype, np.dtype):
        return "other"
    if jnp.issubdtype(dtype, jnp.inexact):
        return "float"
    return "signed" if jnp.issubdtype(dtype, jnp.signedinteger) else "other"


def is_float(atom: Atom) -> bool:
    return arrays.is_array_type(atom.aval) and kind_of(atom.aval.dtype) == "float"


def is_signed(atom: Atom) -> bool:
    return arrays.is_array_type(atom.aval) and kind_of(atom.aval.dtype) == "signed"


@functools.cache
def can_hold(dtype: Any, special: float) -> bool:
    """Whether a dtype has an infinity, or a NaN. Most 8-bit floats have no infinity, and narrower ones have neither."""
    with np.errstate(all="ignore"):
        return kind_of(dtype) == "float" and np.array_equal(np.array(special).astype(dtype), special, equal_nan=True)


def wide_dtype(dtype: Any) -> Any:
    if kind_of(dtype) != "float":
        return dtype
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


def is_jitted(op: Op) -> bool:
    """Whether an op calls a function that the user jitted, or one of JAX's own that has the user's code inside."""
    return op.is_call and (
        jaxprs.is_jitted_by_user(op.call) or any(inner.source for inner in op.operator.bodies[0].ops)
    )


def is_random(op: Op) -> bool:
    """Whether an op is one of `jax.random`'s samplers."""
    return op.is_call and not is_jitted(op) and any(inner.primitive in _DRAWS for inner in all_ops([op]))


def has_only_arrays(op: Op) -> bool:
    """Whether an op has no ref or token. An op that takes a ref may write to it, so it must run exactly once."""
    return all(arrays.is_array_type(atom.aval) for atom in (*op.inputs, *op.outputs))


def body_run_by(op: Op, operands: Sequence[Any]) -> tuple[int, list[int]] | None:
    """For a call, a branch or a linear solve: the index of the body that runs, and the positions of its operands."""
    name, count = op.primitive, len(op.inputs)
    if name in ("jit", "remat2"):
        return 0, list(range(count))
    if name == "cond":
        return min(max(int(read(operands[0])), 0), len(op.operator.bodies) - 1), list(range(1, count))
    return control_flow.solve_layout(op.call, count) if name == "custom_linear_solve" else None


def run_eagerly(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
    """The hook that rounds as eager JAX does.

    `jnp.mean` is two ops in a program, but eager JAX compiles it as one, and XLA then multiplies by the reciprocal of
    the count. That last bit can decide whether a variance by hand is negative.
    """
    count = op.inputs[1] if op.primitive == "div" else None
    if isinstance(count, Constant) and not count.aval.shape and _is_in_mean(op):
        return [_divider(float(np.asarray(count.data).real), count.aval.dtype)(operands[0])]
    return run(op_id, op, operands)


def _is_in_mean(op: Op) -> bool:
    codes = () if op.traceback is None or not is_float(op.outputs[0]) else op.traceback.raw_frames()[0]
    inside = itertools.takewhile(lambda code: not sources.is_user_file(code.co_filename), codes)
    return any(code.co_name in ("mean", "_mean") and sources.is_jax_file(code.co_filename) for code in inside)


@functools.lru_cache(maxsize=64)
def _divider(count: float, dtype: Any) -> Callable[[Any], Any]:
    return jax.jit(lambda total: jax.lax.div(total, np.asarray(count, dtype)))


def run_retyped(op: Op, operands: Sequence[Any], retype: Callable[[Any], Any]) -> Sequence[Any]:
    """Run an op on operands of other dtypes. `retype` gives the new form of each dtype among its parameters."""
    params = dict(op.call.params)
    if op.primitive.startswith("scatter") and op.operator.bodies:
        # A scatter traces its combining function again, if it is not given one.
        options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        return [getattr(jax.lax, op.primitive.replace("-", "_"))(*operands, params["dimension_numbers"], **options)]
    params.update({name: retype(params[name]) for name in _TYPE_PARAMETERS if params.get(name) is not None})
    return op.call._replace(params=params).bind(operands)


def function_called(op: Op) -> str:
    """The function that the user's line calls to get an op, such as `xlogy`. Else `OPERATOR`, or empty if unknown."""
    calls = [] if op.traceback is None else sources.user_calls(op.traceback)
    name = bytecode.function_called(*calls[0]) if calls else ""
    return OPERATOR if name is None else name


def names_its_fill(op: Op) -> bool:
    """Whether an op's line asks for a fill value. JAX's default is NaN too, so the op itself does not tell."""
    return op.source is not None and "fill_value" in op.source.text


def number(value: Any, digits: int = 4) -> str:
    """One element, as a note shows it."""
    if kind_of(np.asarray(value).dtype) != "float":
        return str(value)
    if np.iscomplexobj(value):
        return f"{complex(value):.{digits}g}"
    return f"{float(value):.{digits}g}".replace("nan", "NaN")


def element(data: Any, shape: tuple[int, ...], index: tuple[Any, ...]) -> Any:
    """The element that an operand of an elementwise op gives to one index of its result."""
    return np.broadcast_to(read(data), shape)[index]


def equation(op: Op, operands: Sequence[Any], result: Any, digits: int = 4) -> str:
    """An elementwise op at one index as text, such as `div(0.5, 0) = inf`."""
    name, shown = op.name.removesuffix("_any"), [number(operand, digits) for operand in operands]
    if name == "integer_pow":
        name, shown = "pow", [*shown, str(op.call.params["y"])]
    elif name == "convert_element_type":
        name = str(op.dtype)
    return f"{name}({', '.join(shown)}) = {number(result)}"
