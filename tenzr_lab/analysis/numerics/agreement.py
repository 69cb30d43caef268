"""The quick comparison of two results, element by element. `rounding.py` judges the elements that are not close.

An element is close if half of its digits are the same on both sides. NaN and infinities must be in the same places,
and integers must be equal. No element is measured against the array's largest, since one mask of `finfo.min` would
then hide every error.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tenzr_lab.compat import arrays

_CHUNK = 2**20  # Elements at a time, so that comparing a large array takes little memory.
_SAMPLE = 2**10  # Elements that are enough to tell an array's typical size.
# So many arrays of up to so many elements are compared in one pass, since each NumPy call costs more than its work.
_MANY, _SMALL = 8, 2**10
# Where terms cancel, an element is near zero and has few digits on either side. Such an element may be off by as much
# as the smallest twentieth of the differing elements may, or by some roundings of a typical element.
_SMALL_SHARE, _ROUNDINGS = 0.05, 16
# Elements count as masks from the first one that is this large, and this many times the next smaller one.
_LEAST_MASK, _JUMP_TO_A_MASK = 1e3, 100


@dataclasses.dataclass(frozen=True)
class Difference:
    """How the second of two arrays differs from the first."""

    largest: float = 0.0
    """The largest absolute difference. Infinite if the shapes differ, or NaN or infinity are in different places."""
    relative: float = 0.0
    """The largest difference of any element, as a share of that element."""
    apart: int = 0
    """How many elements are not close, not counting those in `near_zero`."""
    near_zero: int = 0
    """How many elements are not close, but differ by no more than the rounding of the array's other elements."""
    is_finite: bool = True
    """Whether the first array has no NaN and no infinity."""
    example: tuple[tuple[int, ...], Any, Any] | None = None
    """The index of the first element that is apart, and its two values."""

    @property
    def agrees(self) -> bool:
        """Whether the arrays are close, apart from elements near zero.

        That is enough for one program, compiled and not. Two programs must be `is_close`, or be held against float64.
        """
        return not self.apart

    @property
    def is_close(self) -> bool:
        return not self.apart and not self.near_zero


_OTHER_SHAPE = Difference(math.inf, math.inf, apart=1)
_SAME = Difference()
_NO_INDICES = np.empty(0, int)


def compare(first: Sequence[Any], second: Sequence[Any]) -> list[Difference]:
    found = _close_pairs(first, second) if len(first) >= _MANY else {}
    return [found.get(index) or difference(*pair) for index, pair in enumerate(zip(first, second, strict=True))]


def _close_pairs(first: Sequence[Any], second: Sequence[Any]) -> dict[int, Difference]:
    """The differences of the small float32 arrays that are finite and close, by index, all found in one pass."""
    indices, sides = [], (list[np.ndarray](), list[np.ndarray]())
    for index, (a, b) in enumerate(zip(first, second, strict=True)):
        if arrays.is_on_one_cpu(a) and arrays.is_on_one_cpu(b) and a.aval is b.aval and _is_small_float32(a.aval):
            indices.append(index)
            sides[0].append(np.asarray(a.block_until_ready()))
            sides[1].append(np.asarray(b.block_until_ready()))
    if not indices:
        return {}
    with np.errstate(all="ignore"):
        a, b = (np.concatenate(side, axis=None) for side in sides)
        gaps, shares, is_finite = _gaps(a, b)
    starts = np.cumsum([0, *(array.size for array in sides[0][:-1])])
    largest, relative = (np.maximum.reduceat(values, starts).tolist() for values in (gaps, shares))
    most = math.sqrt(epsilon(a.dtype)) if is_finite and gaps.dtype == a.dtype else -1.0
    rows = zip(indices, largest, relative, strict=True)
    return {index: Difference(gap, share) if gap else _SAME for index, gap, share in rows if share <= most}


@functools.lru_cache(maxsize=1024)
def _is_small_float32(aval: arrays.Aval) -> bool:
    return aval.dtype == np.float32 and 0 < aval.size <= _SMALL


def difference(first: Any, second: Any, eps: float | None = None, *, is_first_right: bool = False) -> Difference:
    """Compare to the precision `eps`, by default that of the coarser of the two dtypes.

    Args:
        is_first_right: Whether the first is a known answer. Its tiny elements are then meant, and no rounding noise.
    """
    if first is second:
        return Difference(is_finite=is_finite(first))
    a, b = read(first), read(second)
    if a.shape != b.shape:
        return _OTHER_SHAPE
    if not a.size or not b.dtype.itemsize:
        return Difference()
    eps, shape = epsilon(a.dtype, b.dtype) if eps is None else eps, a.shape
    a, b = a.reshape(-1), b.reshape(-1)
    with np.errstate(all="ignore"):
        largest, relative, finite, suspects = _scan(a, b, eps)
        if not suspects.size:
            return Difference(largest, relative, is_finite=finite)
        apart = suspects[~_is_near_zero(a, b, suspects, eps, is_first_right)] if eps else suspects
    if not apart.size:
        return Difference(largest, relative, 0, suspects.size, finite)
    example = tuple(map(int, np.unravel_index(apart[0], shape))), a[apart[0]], b[apart[0]]
    return Difference(largest, relative, apart.size, suspects.size - apart.size, finite, example)


def wrong_elements(
    got: np.ndarray, right: np.ndarray, rtol: float | None, atol: float | None
) -> tuple[int, tuple[int, ...]]:
    """How many elements of an answer differ from the right ones, and the index of the first.

    With `rtol` or `atol`, the elements are compared as in `numpy.isclose`.
    """
    if rtol is not None or atol is not None:
        is_wrong = ~np.isclose(widened(got), widened(right), rtol or 0, atol or 0, equal_nan=True)
        return int(is_wrong.sum()), tuple(map(int, next(iter(np.argwhere(is_wrong)), ())))
    # A float32 answer cannot have more digits than float32, but a coarser answer is a worse one.
    precision = got.dtype if got.dtype in (np.float64, np.complex128) else np.dtype(np.float32)
    if epsilon(right.dtype):
        eps = epsilon(right.dtype, precision)
    else:  # A float stands for an integer only if just its last bits are off.
        eps = epsilon(got.dtype) and (4 * epsilon(precision)) ** 2
    found = difference(right, got, eps, is_first_right=True)
    return found.apart, found.example[0] if found.example else ()


def is_finite(array: Any) -> bool:
    return not has(lambda chunk: ~np.isfinite(chunk), array)


def has(test: Callable[[np.ndarray], np.ndarray], array: Any) -> bool:
    """Whether a test such as `np.isnan` holds for any element of an array of floats. It takes little memory."""
    if not isinstance(dtype := getattr(array, "dtype", np.dtype(type(array))), np.dtype) or not epsilon(dtype):
        return False
    flat = read(array).reshape(-1)
    with np.errstate(invalid="ignore"):
        return any(test(flat[start : start + _CHUNK]).any() for start in range(0, flat.size, _CHUNK))


def not_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The flat indices of the elements that are not close, including those near zero."""
    with np.errstate(all="ignore"):
        return _scan(first.reshape(-1), second.reshape(-1), epsilon(first.dtype, second.dtype))[3]


def typical_error(first: np.ndarray, second: np.ndarray) -> float:
    """The median of the elements' relative differences."""
    with np.errstate(all="ignore"):
        return float(np.median(_gaps(_sample(first), _sample(second))[1])) if first.size else 0.0


@functools.cache
def epsilon(*dtypes: Any) -> float:
    """The largest epsilon of these dtypes, and 0 if none of them is a float."""
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)), default=0.0)


def widened(data: np.ndarray) -> np.ndarray:
    return data.astype(np.complex128 if np.iscomplexobj(data) else np.float64, copy=False)


def _gaps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each element's absolute and relative difference, and whether all of `a` is finite."""
    if not epsilon(a.dtype, b.dtype):
        # Two 64-bit integers can differ and round to one float.
        return np.where(a != b, np.maximum(np.abs(widened(a) - widened(b)), 1), 0), a != b, True
    if not a.dtype == b.dtype == np.float32:
        a, b = widened(a), widened(b)
    gaps = np.abs(a - b)
    if math.isfinite(gaps.max()):  # Then every element of both arrays is finite.
        return gaps, gaps / np.maximum(np.abs(a), np.finfo(gaps.dtype).smallest_subnormal), True
    is_finite = np.isfinite(a) & np.isfinite(b)
    is_same = _is_same(a.real, b.real) & (_is_same(a.imag, b.imag) if np.iscomplexobj(a - b) else True)
    gaps = np.where(is_finite, np.abs(widened(a) - widened(b)), np.where(is_same, 0, np.inf))
    return gaps, np.where(is_finite & (gaps > 0), gaps / np.abs(a), gaps), bool(np.isfinite(a).all())


def _is_same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a == b) | (np.isnan(a) & np.isnan(b)) | (np.isfinite(a) & np.isfinite(b))


def _scan(a: np.ndarray, b: np.ndarray, eps: float) -> tuple[float, float, bool, np.ndarray]:
    """The largest absolute and relative difference, whether `a` is finite, and the elements that are not close."""
    largest, relative, is_finite, found = 0.0, 0.0, True, []
    for start in range(0, a.size, _CHUNK):
        gaps, shares, finite = _gaps(a[start : start + _CHUNK], b[start : start + _CHUNK])
        largest, worst, is_finite = max(largest, float(gaps.max())), float(shares.max()), is_finite and finite
        relative = max(relative, worst)
        if worst > math.sqrt(eps):
            found.append(start + np.flatnonzero(shares > math.sqrt(eps)))
    return largest, relative, is_finite, np.concatenate(found) if found else _NO_INDICES


def _is_near_zero(a: np.ndarray, b: np.ndarray, suspects: np.ndarray, eps: float, is_first_right: bool) -> np.ndarray:
    """For each element that is not close, whether the rounding of the other elements, masks aside, explains that."""
    own, gaps = np.abs(widened(a[suspects])), _gaps(a[suspects], b[suspects])[0]
    sample = _sample(a)
    sizes, differs = np.abs(widened(sample)), sample != _sample(b)
    ordered = np.sort(np.append(sizes, own.min()))
    masks = ordered[1:][(ordered[1:] >= _LEAST_MASK) & (ordered[1:] > _JUMP_TO_A_MASK * ordered[:-1])]
    is_ordinary = sizes < (masks[0] if masks.size else math.inf)
    nonzero = sizes[is_ordinary & (sizes > 0)]
    allowed = math.sqrt(eps) * _quantile(sizes[is_ordinary & differs], _SMALL_SHARE)
    if not is_first_right:
        return gaps <= max(allowed, _ROUNDINGS * eps * _quantile(nonzero, 0.5))
    # An answer of 0 has no digits of its own, and may have been computed in float64.
    is_zero = own <= _ROUNDINGS * np.finfo(float).eps * _quantile(nonzero, 0.5)
    small = _quantile(nonzero[nonzero > own[is_zero].max(initial=0)], _SMALL_SHARE)
    return gaps <= np.where(is_zero, max(allowed, math.sqrt(eps) * small), allowed)


def _quantile(values: np.ndarray, share: float) -> float:
    return float(np.sort(values)[int(share * (values.size - 1))]) if values.size else 0.0


def _sample(data: np.ndarray) -> np.ndarray:
    flat = data.reshape(-1)
    return flat if flat.size <= _SAMPLE else flat[(_sample_points() * flat.size).astype(int)]


@functools.cache
def _sample_points() -> np.ndarray:
    return np.random.default_rng(0).random(_SAMPLE)


def read(array: Any) -> np.ndarray:
    """An array's data on the host. An array that the user keeps is left without a host copy attached to it."""
    if arrays.is_on_one_cpu(array):
        return np.asarray(array.block_until_ready())
    if not arrays.is_device_array(array) or not array.is_fully_addressable:
        return arrays.to_host(array)
    return arrays.peek(array)
