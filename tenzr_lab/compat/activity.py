"""What JAX is doing at a moment, as its frames show it, and whether the device has finished an array."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, Literal

import jax
from jax.extend.core import Primitive

from tenzr_lab import memos
from tenzr_lab.compat import arrays, jaxprs, private, settings, sources

Work = Literal["trace", "lower", "compile", "wait"]

_INTERPRETERS = tuple(os.path.join("interpreters", f"{name}.py") for name in ("partial_eval", "ad", "batching"))
_BY_NAME: dict[str, Work] = {
    **dict.fromkeys(("_create_pjit_jaxpr", "_trace_for_jit", "_infer_params_impl"), "trace"),
    **dict.fromkeys(("Traced.lower", "_resolve_and_lower", "lower_sharding_computation"), "lower"),
    **dict.fromkeys(("Lowered.compile", "from_hlo", "compile_or_get_cached"), "compile"),
    **dict.fromkeys(("_value", "_item", "block_until_ready", "device_get", "effects_barrier", "__array__"), "wait"),
}
_BRIEF_ELEMENTS = 2**14
# On so few elements, these primitives take well under a millisecond. Factorisations are not among them.
_BRIEF = {value.name for value in vars(jax.lax).values() if isinstance(value, Primitive)} | {"add_any", "jit"}
_BRIEF -= {"while", "scan", "cond", "custom_linear_solve", "conv_general_dilated", "sort"}


@functools.lru_cache(maxsize=4096)
def work_of(file: str, name: str) -> Work | None:
    """The kind of work that one of JAX's functions does, if known. No event reports the tracing of `grad` or `vmap`."""
    if not sources.is_jax_file(file):
        return None
    if file.endswith(_INTERPRETERS):
        return "trace"
    return _BY_NAME.get(name) or _BY_NAME.get(name.rpartition(".")[2])


def runs_an_executable(code: CodeType) -> bool:
    """Whether this code is the `__call__` of an executable that was compiled ahead of time."""
    return code.co_qualname == "Compiled.__call__" and sources.is_jax_file(code.co_filename)


def dispatches(code: CodeType) -> bool:
    """Whether this function of JAX's hands a call to the device, and so blocks while the device's queue is full."""
    return code.co_qualname in ("apply_primitive", "_pjit_call_impl", "ExecuteReplicated.__call__")


def is_slow_path(code: CodeType) -> bool:
    """Whether this code dispatches a jitted call in Python, as for a first call and for any that is observed."""
    return code.co_name == "cache_miss" and sources.is_jax_file(code.co_filename)


def live_arrays() -> list[Any]:
    """All live arrays, newest first. This must not start JAX's backend, which the code may still want to configure."""
    return jax.live_arrays() if settings.has_started() else []


def without_views(alive: Sequence[Any]) -> list[Any]:
    """The arrays, less those that share another's memory. A shard is an array too, and `device_put` may not copy."""
    if spread := [array for array in alive if array.sharding.num_devices > 1]:
        return spread
    # Asking an unfinished array for its address would wait.
    return list({array.unsafe_buffer_pointer() if is_finished(array) else id(array): array for array in alive}.values())


def unfinished(results: Sequence[Any]) -> Any | None:
    """The smallest of these results of one call, if the device is still computing them; otherwise None."""
    for result in results:
        if (first := _storage(result)) is not None:
            if is_finished(first) is not False:
                return None
            if len(results) == 1:
                return first
            return min((array for each in results if (array := _storage(each)) is not None), key=lambda a: a.size)
    return None


def first_unfinished(values: Sequence[Any]) -> Any | None:
    for value in values:
        if is_finished(array := _storage(value)) is False:
            return array
    return None


def _storage(value: Any) -> Any | None:
    """The array that holds a value's data: the value itself, or the integers of a typed key. Otherwise None."""
    return value if type(value) is private.ArrayImpl else arrays.key_storage(value)


def is_finished(array: Any | None) -> bool | None:
    """Whether the device has computed an array, without waiting. None if the array is gone or was donated."""
    try:
        return None if array is None or array.is_deleted() else bool(array.is_ready())
    except RuntimeError:  # It was donated just now, or its computation failed.
        return None


def is_brief(call: jaxprs.Call, values: Sequence[Any]) -> bool:
    """Whether the device surely takes next to no time for a call. `values` are its operands and results."""
    if call.primitive.name != "jit":
        return _is_brief_op(call.primitive, values)
    return _is_brief_body(call.params["jaxpr"])


@memos.by_identity
def _is_brief_body(jaxpr: jaxprs.Jaxpr) -> bool:
    return all(
        _is_brief_op(equation.primitive, [atom.aval for atom in (*equation.invars, *equation.outvars)])
        for equation in jaxprs.all_equations(jaxpr)
    )


def _is_brief_op(primitive: Primitive, values: Sequence[Any]) -> bool:
    sizes = [math.prod(getattr(value, "shape", ())) for value in values]
    return primitive.name in _BRIEF and max(sizes, default=0) <= _BRIEF_ELEMENTS


def handle(array: Any, most_bytes: int) -> tuple[Callable[[], Any | None], int]:
    """A function that gives an array to ask `is_finished` about later, and the bytes that it keeps alive.

    The array itself dies when it would have, and can be donated.
    """
    size = arrays.nbytes(array.aval)
    if not 0 < size <= most_bytes or not private.has(private.array_parts):
        return weakref.ref(array), 0
    twin = arrays.twin(array)
    return (lambda: twin), size
