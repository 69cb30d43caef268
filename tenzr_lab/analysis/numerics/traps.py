"""The known ways to get a NaN or an infinity, and what to write instead."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tenzr_lab.analysis.numerics import ops

_LOGS = ("log", "log2", "log10", "log1p")
_POWERS = (ops.OPERATOR, "sqrt", "rsqrt", "cbrt", "pow", "power", "float_power", "integer_pow")
_DIVISIONS = (*_POWERS, "div", "divide", "true_divide", "floor_divide", "reciprocal", "rem", "remainder", "mod", "fmod")
_ARCS = ("acos", "arccos", "asin", "arcsin")
_EXPS = ("exp", "expm1", "sinh", "cosh")
_PRODUCTS = (ops.OPERATOR, "mul", "multiply", "dot", "matmul", "einsum", "dot_general")
_RECOMMENDED = re.compile(r"\b(?:jax|jnp)[\w.]*\.(\w+)\b(?![(.])")


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The facts about the op where a fault begins."""

    primitive: str
    operands: Sequence[Any]
    """The operands' values at one bad index. Empty unless the op is elementwise."""
    dtype: Any
    is_nan: bool
    """Whether the op made a true NaN. In a dtype that has no infinity, an overflow gives a NaN too."""
    text: str
    """The text of the op's source line."""
    function: str
    """The function that the line calls to get the op, as `ops.function_called` gives it."""
    before: Sequence[str]
    """The ops that the operands came from, nearest first."""
    after: Collection[str]
    """The primitives that the bad elements passed through."""
    in_gradient: bool
    in_loop: bool
    is_masked_gradient: bool
    is_from_infinities: bool

    @property
    def is_at_zero(self) -> bool:
        """Whether the op divides by zero, or takes zero's logarithm. XLA takes a subnormal number for zero."""
        position = {"div": 1, "rem": 1, "log": 0, "log2": 0, "rsqrt": 0, "pow": 0, "integer_pow": 0}.get(self.primitive)
        if position is None or not self.operands:
            return self.primitive == "log1p" and self.operands[0] == -1
        return abs(complex(self.operands[position])) < min(float(jnp.finfo(self.dtype).tiny), 2.0**-126)

    @property
    def is_at_pole(self) -> bool:
        """Whether the op is a special function at a point where the exact value is infinite too."""
        if self.primitive in ("atanh", "erf_inv"):
            return abs(self.operands[0]) == 1
        if self.primitive not in ("lgamma", "digamma", "polygamma", "zeta"):
            return False
        point = float(self.operands[-1])
        return (point <= 0 and point.is_integer()) or (self.primitive == "zeta" and self.operands[0] == 1)

    @property
    def is_overflow(self) -> bool:
        return not (self.is_nan or self.is_at_zero or self.is_at_pole or self.primitive == "triangular_solve")


class Trap(NamedTuple):
    """A known way to get a NaN or an infinity. Its changes are suggestions, and are not tried on the program."""

    name: str
    applies: Callable[[Evidence], bool]
    cause: str
    fixes: tuple[str, ...] = ()
    """Changes that the user can make wherever the op is."""
    rewrites: tuple[str, ...] = ()
    """Changes to the op itself."""
    written_with: Collection[str] = ()
    """The functions that the user writes this op with. Inside any other function, the op cannot be rewritten."""
    from_outside: str = "check the values that this line gives it"
    """The change to suggest if the op is inside another function."""

    def advice(self, e: Evidence) -> str:
        """The cause, and the changes that the user can make and has not made yet."""
        cause = self.cause.format(dtype=e.dtype, largest=f"{float(jnp.finfo(e.dtype).max):,.6g}")
        if self.written_with and e.function not in self.written_with:
            cause += f". That happens inside {e.function or 'a library'}"
            changes = list(self.fixes) or [self.from_outside]
        else:
            used = set(re.findall(r"\w+", e.text))
            changes = [text for text in (*self.fixes, *self.rewrites) if used.isdisjoint(_RECOMMENDED.findall(text))]
        said = "; or ".join(changes)
        return f"{cause}. {said[0].upper()}{said[1:]}" if said else cause


def _is_root_at_zero(e: Evidence) -> bool:
    is_root = e.primitive == "pow" or "sqrt" in e.before[:2] or e.function in ("norm", "sqrt", "rsqrt")
    return e.in_gradient and e.is_at_zero and is_root


def _is_softmax_by_hand(e: Evidence) -> bool:
    if e.primitive == "exp":
        return e.function == "exp" and "reduce_sum" in e.after and "log1p" not in e.after
    is_written = e.function in (ops.OPERATOR, "divide", *_LOGS)
    return is_written and e.is_at_zero and {"exp", "reduce_sum"} <= set(e.before[:4]) and "div" not in e.before[:1]


def _is_degenerate(e: Evidence) -> bool:
    is_decomposition = e.function in ("svd", "eigh", "eig") or not {"svd", "eigh", "eig"}.isdisjoint(e.before)
    return e.in_gradient and e.is_at_zero and is_decomposition and e.function not in (*_DIVISIONS, *_LOGS)


_FINITE_MASK = "mask with jnp.finfo(x.dtype).min in place of -inf"

# The order matters: a note names the first trap that applies.
TRAPS = (
    Trap(
        "where",
        lambda e: e.is_masked_gradient,
        "A gradient also goes through the branch that jnp.where does not take, and 0 × NaN and 0 × inf are NaN",
        ("make that branch's operand safe too: jnp.where(ok, f(jnp.where(ok, x, 1.0)), 0.0)",),
    ),
    Trap(
        "arccos",
        lambda e: e.primitive in _ARCS or (e.in_gradient and e.primitive in ("rsqrt", "div") and e.function in _ARCS),
        "arccos and arcsin have an infinite slope at ±1, and no value beyond, where rounding can put a cosine",
        rewrites=("keep the operand strictly between -1 and 1: jnp.clip(x, -1 + 1e-6, 1 - 1e-6)",),
        written_with=_ARCS,
    ),
    Trap(
        "degenerate",
        _is_degenerate,
        "Singular vectors and eigenvectors have no gradient where two singular values or eigenvalues are equal, or "
        "where a singular value is 0",
        ("add a little random noise to the matrix", "differentiate only the values, with svdvals or eigvalsh"),
    ),
    Trap(
        "root at zero",
        _is_root_at_zero,
        "A square root, and so a norm, has an infinite slope at 0",
        rewrites=("add a little under the root, as in jnp.sqrt(jnp.sum(x * x) + 1e-12)", "use the squared norm"),
        written_with=(*_POWERS, "norm"),
        from_outside="keep the values that this line gives it from being all 0 or all equal",
    ),
    Trap(
        "softmax",
        _is_softmax_by_hand,
        "A softmax or log-sum-exp written by hand overflows or underflows, unless the maximum is subtracted first",
        ("for probabilities, use jax.nn.softmax", "for the logarithm of the sum, use jax.nn.logsumexp"),
    ),
    Trap(
        "all masked",
        lambda e: (e.is_from_infinities and e.primitive == "sub") or (e.is_at_zero and e.function == "logsumexp"),
        "A row that is all -inf has no softmax and no gradient, since inf − inf is NaN",
        ("leave such rows out", _FINITE_MASK),
    ),
    Trap(
        "log of zero",
        lambda e: e.is_at_zero and (e.primitive in _LOGS or (e.in_gradient and e.function in _LOGS)),
        "The logarithm of 0 is -inf",
        rewrites=(
            "for probabilities, stay with logits (jax.nn.log_softmax, jax.nn.log_sigmoid)",
            "for p * log(p), use jax.scipy.special.xlogy",
            "add a small epsilon",
        ),
        written_with=_LOGS,
        from_outside="keep the values that this line gives it off the edge of their range, such as a probability of 0",
    ),
    Trap(
        "pole",
        lambda e: e.is_at_pole,
        "The function has a pole there, so no dtype can hold its value",
        ("keep its argument away from that point",),
    ),
    Trap(
        "cholesky",
        lambda e: e.primitive == "cholesky",
        "Cholesky needs a positive definite matrix",
        ("if it is one but for rounding, use float64 or add jitter to its diagonal, as in a + 1e-5 * jnp.eye(len(a))",),
        ("if it is not, use jnp.linalg.eigh or jnp.linalg.solve",),
        written_with=("cholesky", "cho_factor"),
    ),
    Trap(
        "singular",
        lambda e: e.primitive in ("triangular_solve", "lu"),
        "The matrix is singular",
        ("add a little to its diagonal",),
        ("use jnp.linalg.lstsq or jnp.linalg.pinv",),
        written_with=("solve", "inv", "solve_triangular", "triangular_solve", "lu", "lu_solve", "cho_solve"),
    ),
    Trap(
        "float16",
        lambda e: e.is_overflow and e.dtype == np.float16,
        "float16 overflows past {largest}",
        ("compute this in float32 or bfloat16", "scale the values down"),
    ),
    Trap(
        "float8",
        lambda e: e.is_overflow and e.dtype.itemsize == 1,
        "{dtype} overflows past {largest}",
        ("scale the values into that range first", "compute this in a wider dtype"),
    ),
    Trap(
        "exp",
        lambda e: e.is_overflow and e.primitive in _EXPS,
        "exp overflows past 88.7 in float32",
        rewrites=(
            "stay with logarithms",
            "use a stable form, such as jax.nn.softplus, jax.nn.sigmoid or jnp.logaddexp",
        ),
        written_with=_EXPS,
        from_outside="scale down the values that this line gives it",
    ),
    Trap(
        "mask",
        lambda e: e.is_from_infinities and e.primitive in ("mul", "dot_general"),
        "0 × inf is NaN",
        rewrites=("apply a mask with jnp.where, and not by multiplying", _FINITE_MASK),
        written_with=_PRODUCTS,
        from_outside=_FINITE_MASK,
    ),
    Trap(
        "negative",
        lambda e: e.is_nan and e.primitive in ("sqrt", "rsqrt", "pow", *_LOGS),
        "The operand is below the function's domain",
        rewrites=("if only rounding put it there, clamp it with jnp.maximum",),
        written_with=(*_POWERS, *_LOGS),
    ),
    Trap(
        "division",
        lambda e: e.is_at_zero,
        "It divides by zero",
        rewrites=("add a small epsilon to the divisor", "clamp the divisor"),
        written_with=_DIVISIONS,
    ),
    Trap(
        "index",
        lambda e: e.primitive == "gather",
        "An index is out of bounds, which this kind of indexing fills with NaN",
        ("check the indices",),
        ("pass mode='clip'",),
        written_with=(ops.OPERATOR, "get", "take", "take_along_axis", "gather"),
    ),
    Trap(
        "divergence",
        lambda e: e.is_overflow and e.in_loop,
        "The values have outgrown their dtype",
        ("if the loop diverges, take smaller steps",),
    ),
    Trap(
        "overflow", lambda e: e.is_overflow, "The result is too large for its dtype", ("rescale", "use a wider dtype")
    ),
)


def recognise(evidence: Evidence) -> Trap | None:
    return next((trap for trap in TRAPS if trap.applies(evidence)), None)
