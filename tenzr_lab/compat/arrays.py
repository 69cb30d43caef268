"""Arrays and their types, where JAX's public interface stops short."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec

from tenzr_lab.compat import private
from tenzr_lab.compat.sources import is_jax_file, is_own_file

Aval = Any
"""JAX's abstract value: shape, dtype, weak type and sharding."""

DEVICE_ARRAYS = (private.ArrayImpl, private.PRNGKeyArray)
_ARRAY, _ON_ONE_DEVICE = private.ArrayImpl, private.SingleDeviceSharding  # The recorder reads these for each operand.
TypedArray = private.TypedArray
"""Host data with a JAX type. In 0.7 it is no subclass of NumPy's array."""
TRACER_FIELDS = ("primal", "val")
"""Where the tracers of `grad` and `vmap` keep their array."""


def nbytes(aval: Aval) -> int:
    return aval.size * aval.dtype.itemsize


def is_device_array(value: object) -> bool:
    # `isinstance` would ask a proxy object for its `__class__`, and accepts tracers.
    return type(value) in DEVICE_ARRAYS


def is_on_one_cpu(value: Any) -> bool:
    """Whether a value is an ordinary JAX array on one local CPU, which NumPy can read without a copy."""
    if type(value) is not private.ArrayImpl or type(value.sharding) is not private.SingleDeviceSharding:
        return False
    return _is_local_cpu(value.sharding)


@functools.lru_cache(maxsize=64)
def _is_local_cpu(sharding: Any) -> bool:
    return sharding.is_fully_addressable and all(device.platform == "cpu" for device in sharding.device_set)


def is_host_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, TypedArray))


def canonical(value: Any) -> Any:
    """An argument with the dtype that JAX will give it. In 0.7, `bind` leaves that to the primitive."""
    return value if is_device_array(value) or isinstance(value, jax.Ref) else private.canonicalize_value(value)


def is_abstract(value: object) -> bool:
    """Whether a value has a type but no data."""
    return isinstance(value, (jax.ShapeDtypeStruct, jax.core.AbstractValue, jax.core.Tracer))


def is_array_type(aval: Aval) -> bool:
    """Whether this is the type of an array, and not of a ref, a token or something that a library defines."""
    return type(aval) is jax.core.ShapedArray


def abstract(value: Any) -> Aval:
    """The type that JAX gives to an array, a scalar or a `ShapeDtypeStruct`."""
    return private.shaped_abstractify(value)


def type_of(value: Any) -> Aval:
    """`jax.typeof`, without running JAX's Python for an array on one device."""
    return value.aval if type(value) is _ARRAY and type(value.sharding) is _ON_ONE_DEVICE else jax.typeof(value)


def short_dtype(dtype: Any) -> str:
    return private.short_dtype_name(dtype)


def key_storage(value: object) -> Any | None:
    """The integer array inside a typed PRNG key, without running an op."""
    return value._base_array if type(value) is private.PRNGKeyArray else None  # type: ignore[attr-defined]


def to_host(value: Any) -> np.ndarray:
    """Any array's data as NumPy; a typed key gives its integers."""
    storage = key_storage(value)
    whole = _whole(value if storage is None else storage)
    # If the array's op has failed, waiting raises its error, where reading would abort the process on old versions.
    return np.asarray(whole.block_until_ready() if is_device_array(whole) else whole)


def _whole(array: Any) -> Any:
    """An array with its other processes' shards gathered and any pending sum done. All processes must call this."""
    if type(array) is not private.ArrayImpl or not isinstance(sharding := array.sharding, NamedSharding):
        return array
    if array.is_fully_addressable and not sharding.spec.unreduced:
        return array
    with jax.core.eval_context():
        return jax.jit(_identity, out_shardings=NamedSharding(sharding.mesh, PartitionSpec()))(array)


def _identity(array: Any) -> Any:
    return array


def reduced(sharding: Any) -> Any:
    """A sharding without its pending sums, so that it can say which device has which part."""
    if not is_partial(sharding):
        return sharding
    return NamedSharding(sharding.mesh, sharding.spec.update(unreduced=frozenset(), reduced=frozenset()))


def is_partial(sharding: Any) -> bool:
    """Whether a sharding has `unreduced` or `reduced` axes, over which a sum is pending."""
    return isinstance(sharding, NamedSharding) and bool(sharding.spec.unreduced or sharding.spec.reduced)


def spans_processes(value: Any) -> bool:
    return is_device_array(value) and not value.is_deleted() and not value.is_fully_addressable


def from_host(data: np.ndarray, aval: Aval) -> Any:
    """The inverse of `to_host`."""
    if isinstance(aval.dtype, np.dtype):
        return jax.device_put(host_copy(data.view(aval.dtype) if data.itemsize == aval.dtype.itemsize else data, aval))
    return jax.random.wrap_key_data(data.view(np.uint32), impl=aval.dtype._impl)


def peek(array: Any) -> np.ndarray:
    """Like `to_host`, but from a copy: an array keeps its host view, and one with a view cannot be donated."""
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        return to_host(device_copy(array))


def device_copy(array: Any) -> Any:
    """The same data, type and placement in new buffers."""
    with jax.core.eval_context():
        where = placement(array)
        return jax.device_put(array, where if isinstance(where, Format) else None, may_alias=False)


def twin(array: Any) -> Any:
    """Another array with the same buffers. Holding it lets the original die when it would have, or be donated."""
    if type(array) is not private.ArrayImpl or not private.has(private.array_parts):
        return array
    return private.ArrayImpl(array.aval, array.sharding, array._arrays, committed=array._committed, _skip_checks=True)


def copy(value: Any) -> Any:
    """A copy of an operand, which lets the original die when it would have, or be donated or overwritten."""
    return device_copy(value) if is_device_array(value) else host_copy(value, jax.typeof(value))


def host_copy(value: Any, aval: Aval) -> np.ndarray:
    """A private copy of host data that JAX will read with exactly this type, weak or 64-bit as it may be."""
    data = np.array(value, dtype=aval.dtype)
    return TypedArray(data, aval=aval) if _typed_array_takes_aval() else TypedArray(data, aval.weak_type)


@functools.cache
def _typed_array_takes_aval() -> bool:
    """Whether `TypedArray` takes a whole type. In older releases it takes only `weak_type`."""
    return "aval" in inspect.signature(TypedArray).parameters


def placement(value: Any) -> Any | None:
    """The sharding that a value is committed to, or None if JAX may move it. With an unusual layout, its `Format`."""
    if not (value.committed if is_device_array(value) else isinstance(value, jax.ShapeDtypeStruct)):
        return None
    if value.ndim < 2 or key_storage(value) is not None or value.sharding is None or is_deleted(value):
        return value.sharding
    full = value.format
    return value.sharding if _has_default_layout(full, abstract(value)) else full


@functools.lru_cache(maxsize=1024)
def _has_default_layout(full: Format, aval: Aval) -> bool:
    return private.is_default_layout(full.layout, full.sharding, aval)


def specification(aval: Aval, sharding: Any | None) -> jax.ShapeDtypeStruct:
    """A stand-in for an input, to lower with."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def host_arguments(kinds: tuple[type, ...] = (np.ndarray,)) -> Iterator[Any]:
    """The NumPy arrays that the caller gave to the JAX call in progress, outermost frame first.

    A primitive sees only a view or a 32-bit copy of such an array. The original, which is the object
    that has a name, is still held by JAX's frames.
    """
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    while frame is not None and is_jax_file(frame.f_code.co_filename):
        frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        for local in list(frame.f_locals.values()):
            for value in local if type(local) in (tuple, list) else (local,):
                if type(value) in kinds:
                    yield value


def deleted() -> Any:
    """An array with no data, to stand for one that is gone."""
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        (array := jax.device_put(np.zeros((), bool))).delete()
    return array


def is_deleted(value: Any) -> bool:
    """Whether a value is an array that has been deleted or donated."""
    return is_device_array(value) and value.is_deleted()


def is_ref_type(aval: Aval) -> bool:
    return hasattr(aval, "inner_aval")


def is_ref_class(kind: type) -> bool:
    return issubclass(kind, jax.Ref)
