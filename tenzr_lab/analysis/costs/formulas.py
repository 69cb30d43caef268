"""The rules for counting work that a JAX primitive and its HLO opcode share.

XLA's own analysis counts a loop's body once, a LAPACK call as nothing and a gather as its whole table, and other PJRT
clients do not offer it. So FLOPs and bytes are counted from the shapes: in `op_work` for a program's ops, and in
`kernel_work` for its optimised HLO.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from tenzr_lab.analysis.stages.hlo import Array


@dataclasses.dataclass(frozen=True)
class Work:
    """Floating-point operations, and bytes read and written. NaN means unknown."""

    flops: float = 0.0
    bytes: float = 0.0

    def __add__(self, other: Work) -> Work:
        return Work(self.flops + other.flops, self.bytes + other.bytes)

    def __mul__(self, times: float) -> Work:
        # No work is no work, even if it is done an unknown number of times.
        return Work(self.flops and self.flops * times, self.bytes and self.bytes * times)


def either(branches: Sequence[Work]) -> Work:
    """The work of a conditional. A figure is known only if all branches agree on it."""
    flops, moved = {branch.flops for branch in branches}, {branch.bytes for branch in branches}
    return Work(*(values.pop() if len(values) == 1 else math.nan for values in (flops, moved)))


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# One FLOP for each element of the result. Integer arithmetic, comparisons, casts and moves are free.
ELEMENTWISE = words(
    """
    abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp cos cosh cosine
    cumlogsumexp cummax cummin cumprod cumsum digamma div divide erf erf_inv erfc exp exp2 expm1 exponential
    exponential-minus-one floor igamma igammac integer_pow lgamma log log-plus-one log1p log2 logistic max maximum min
    minimum mul multiply neg negate nextafter one_minus_square polygamma pow power regularized_incomplete_beta rem
    remainder round round-nearest-afz round-nearest-even rsqrt sign sin sine sinh sqrt square sub subtract tan tanh zeta
    """
)
REDUCTIONS = words("argmax argmin reduce reduce_max reduce_min reduce_prod reduce_sum")
# These count in any dtype, since a quantised model does most of its work in them.
PRODUCTS = words("dot_general ragged_dot_general conv_general_dilated dot ragged-dot scaled-dot convolution")


def is_float(array: Array) -> bool:
    return array.dtype.startswith(("f", "bf", "c"))


def real_operations(name: str, operands: Sequence[Array]) -> int:
    """The real operations in one operation on these operands: more than one if they are complex."""
    if not any(array.dtype.startswith("c") for array in operands):
        return 1
    if name in ELEMENTWISE or name in REDUCTIONS:
        return 6 if name in ("mul", "multiply", "div", "divide", "square") else 2
    return 4


def dot(left: Array, result: Array, contracted: Sequence[int], ragged: Sequence[int] = ()) -> float:
    """The FLOPs of a matrix product: two for each multiply-add."""
    # If the ragged axis is summed over, the result has a slice for each group, and each sums only its own terms.
    groups = max(result.shape[0], 1) if set(ragged) & set(contracted) else 1
    return 2 * result.size * math.prod(size for axis, size in enumerate(left.shape) if axis in contracted) / groups


def window_reads(*fields: Sequence[int]) -> int:
    """The elements that a window with several axes reads. The arguments are those of `_axis_reads`, for each axis."""
    return math.prod(_axis_reads(*axis) for axis in zip(*fields, strict=True))


@functools.lru_cache(maxsize=1024)
def _axis_reads(
    length: int, positions: int, window: int, stride: int, padding: int, input_dilation: int, window_dilation: int
) -> int:
    """How many elements of its input a sliding window covers in all its positions, without padding and holes.

    In position i, element j of the window lies at `i * stride + j * window_dilation - padding`. For each value of the
    index with the shorter range, this counts the values of the other that land on an element of the input.
    """
    (few, outer_step), (many, step) = sorted([(positions, stride), (window, window_dilation)])
    starts, common = np.arange(few) * outer_step - padding, math.gcd(step, input_dilation)
    starts, period = starts[starts % common == 0], input_dilation // common
    first = np.maximum(-(starts // step), 0)
    last = np.minimum(((length - 1) * input_dilation - starts) // step, many - 1)
    first += (-starts // common * pow(step // common, -1, period) - first) % period  # The first that is not in a hole.
    return int(np.maximum((last - first) // period + 1, 0).sum())


def attention(operands: Sequence[Array], axis: int, window: int, *, is_causal: bool, is_backward: bool) -> float:
    """The FLOPs of the two products in cuDNN's attention, or of the four in its gradient.

    Only the pairs that a causal mask or a sliding window leaves are counted. `axis` is the axis of the sequence.
    """
    query, key, value = (operand.shape for operand in operands[:3])
    # Paged keys have a row for each page, and not for each sequence.
    queries, keys = query[axis], key[0] * key[axis] // max(query[0], 1)
    reach = window or queries
    pairs = _axis_reads(keys, queries, reach, 1, reach - 1, 1, 1) if is_causal or window else queries * keys
    return (4 if is_backward else 2) * query[0] * query[3 - axis] * pairs * (query[3] + value[3])


def _elimination(m: int, n: int, k: int) -> float:
    """The FLOPs of `k` steps of Gaussian elimination on an m × n matrix. Householder's method takes twice as many."""
    return 2 * m * n * k - (m + n) * k**2 + 2 * k**3 / 3


def factorisation(name: str, operands: Sequence[Array], results: Sequence[Array] = (), *, has_vectors: bool) -> float:
    """The textbook FLOPs (Golub and Van Loan, Matrix Computations) of the JAX primitive of this name."""
    if name == "tridiagonal_solve":
        return 8.0 * operands[-1].size
    *batch, m, n = (1, 1, *operands[0].shape)
    short, long = sorted((m, n))
    if name == "triangular_solve":
        return float(n * operands[-1].size)
    reflectors = (1, *operands[-1].shape)[-1]
    # A full SVD also forms the vectors beyond the short side.
    completing = 4 * long * short * (long - short) if any(r.shape[-2:] == (long, long) for r in results) else 0
    with_vectors = 14 * long * short**2 + 8 * short**3 + completing
    flops = {
        "cholesky": n**3 / 3,
        "lu": _elimination(m, n, short),
        "geqrf": 2 * _elimination(m, n, short),
        "householder_product": 2 * _elimination(m, n, reflectors),
        "eigh": 9 * n**3,
        "eig": (25 if has_vectors else 10) * n**3,
        "schur": (25 if has_vectors else 10) * n**3,
        "svd": with_vectors if has_vectors else 4 * long * short**2 - 4 * short**3 / 3,
        "hessenberg": 10 * n**3 / 3,
        "tridiagonal": 4 * n**3 / 3,
    }
    return math.prod(batch) * flops[name]


# Each of those primitives, and how the routines behind it are named in LAPACK, cuSOLVER and HLO.
ROUTINES = {
    "cholesky": "potrf|cholesky",
    "lu": "getrf",
    "geqrf": "geqrf|geqp3",
    "householder_product": "orgqr|ungqr",
    "triangular_solve": "trsm|triangular-?solve",
    "eigh": "syev|heev",
    "eig": "geev",
    "schur": "gees",
    "svd": "gesdd|gesvd",
    "hessenberg": "gehrd",
    "tridiagonal": "sytrd|hetrd",
    "tridiagonal_solve": "gtsv",
}


def fft(lengths: Sequence[int], operand: Array, result: Array) -> float:
    """The FLOPs of an FFT: 5 N log2 N, or half of that if one side is real."""
    each = 5.0 if operand.dtype == result.dtype else 2.5
    return each * max(operand.size, result.size) * math.log2(max(math.prod(lengths), 1))
