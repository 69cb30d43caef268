"""Exact descriptions of the values among a primitive's parameters, for keys.

Equal descriptions mean interchangeable values. Neither `==` nor `repr` promises that: `0.0 == -0.0`,
`1 == True`, and a mesh's repr hides the order of its devices. A value of a kind that is not known here
gets a description that equals no other, so the doubt costs a miss.
"""

import dataclasses
import enum
import functools
import hashlib
import struct
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import layout
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from tenzr_lab import memos
from tenzr_lab.compat import jaxprs, private
from tenzr_lab.compat.arrays import is_host_array, to_host

# Names, derivative rules and hints, which never reach the executable.
_IGNORED = {
    "jit": {"name", "donated_invars", "keep_unused"},
    "custom_jvp_call": {"jvp_jaxpr_fun", "symbolic_zeros"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees", "symbolic_zeros"},
    "name": {"name"},
    "reduce": {"computation"},
    "remat2": {"policy"},
}
_SAID_BY_REPR = (
    PartitionSpec,
    AbstractMesh,
    type(private.UNSPECIFIED),
    layout.Layout,
    type(layout.Layout.AUTO),
    range,
    types.EllipsisType,
)


def relevant_params(call: jaxprs.Call) -> dict[str, Any]:
    """The parameters of a call that can change its executable."""
    ignored = _IGNORED.get(call.primitive.name, ())
    return {name: value for name, value in call.params.items() if name not in ignored}


def array_digest(array: Any) -> str:
    data = np.ascontiguousarray(to_host(array)).reshape(-1)
    return hashlib.sha256(data.view(np.uint8).data).hexdigest()


def describe(value: Any, of_jaxpr: Callable[[jaxprs.Jaxpr], str] | None = None) -> str:
    """A text that two values share only if either could stand for the other."""
    kind = type(value)
    if kind in (type(None), bool, int, str, bytes):
        return repr(value)

    def each(items: Any) -> list[str]:
        return [describe(item, of_jaxpr) for item in items]

    if isinstance(value, private.prng.PRNGImpl):
        is_builtin = value.seed.__module__.startswith("jax.") and private.prng.prngs.get(value.name) is value
        return f"prng({value.name if is_builtin else each(value)})"
    if isinstance(value, _SAID_BY_REPR):
        return repr(value)
    if isinstance(value, (tuple, list)):
        return f"{kind.__name__}({','.join(each(value))})"
    if jaxprs.is_jaxpr(value) and of_jaxpr is not None:
        return of_jaxpr(value)
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.integer):
        return repr(int(value))
    if kind in (float, complex):
        return f"{kind.__name__}({struct.pack('<dd', value.real, value.imag).hex()})"
    if (is_host_array(value) or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return f"array({value.dtype.name},{value.shape},{array_digest(value)})"
    if isinstance(value, (set, frozenset)):
        return f"set({','.join(sorted(each(value)))})"
    if isinstance(value, Mapping):
        return f"map({','.join(sorted(each(value.items())))})"
    if kind is slice:
        return f"slice({each((value.start, value.stop, value.step))})"
    if (parts := _parts_of_jax_object(value)) is not None:
        return f"{kind.__name__}({','.join(each(parts))})"
    if isinstance(value, type) and (issubclass(value, np.generic) or kind is type(jax.numpy.float32)):
        return f"type({value.__name__})"
    if kind is types.MethodType:
        return f"method({_identity(value.__self__)},{_identity(value.__func__)})"
    if isinstance(value, np.ufunc) and any(value is function for function in vars(np).values()):
        return repr(value)
    return _identity(value) if callable(value) else _unique()


def _parts_of_jax_object(value: Any) -> Any | None:
    """The values that make up one of JAX's own objects; None for an object of a kind that is not known."""
    kind = type(value)
    if kind is jax.core.ShapedArray:
        parts = [value.shape, value.dtype, value.weak_type, value.memory_space, repr(getattr(value, "layout", None))]
        if not (mesh := value.sharding.mesh).empty:
            manual_axes = getattr(value, "manual_axis_type", None) or sorted(value.vma, key=str)
            parts += [mesh, value.sharding.spec, repr(manual_axes)]
        return parts
    if isinstance(value, jax.core.AbstractValue):
        return (repr(value), getattr(value, "inner_aval", None)) if _is_jax_type(kind) else None
    if isinstance(value, private.ExtendedDType):
        return (value._impl,) if kind is private.prng.KeyTy else None
    if isinstance(value, jax.Device):
        return value.platform, value.id
    if kind is Mesh:
        return () if value.empty else (value.abstract_mesh, tuple(value.devices.flat))
    if kind is NamedSharding:
        return value.mesh, value.spec, value.memory_kind, value._logical_device_ids
    if kind is layout.Format:
        return value.layout, value.sharding
    if kind is private.SingleDeviceSharding:
        return tuple(value.device_set), value.memory_kind
    if isinstance(value, Sharding):
        return (repr(value), tuple(value._device_assignment)) if _is_jax_type(kind) else None
    if kind is jax.tree_util.PyTreeDef:
        node = value.node_data()
        return () if node is None else (node[0].__module__, node[0].__qualname__, node[1], value.children())
    if not _is_jax_type(kind):
        return None
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    # `scan` describes its operands with these in 0.12.
    is_tree = kind.__module__ == "jax._src.flattree" or kind.__name__ in ("RightsOnly", "Either")
    if (is_tree or isinstance(value, private.Effect)) and hasattr(value, "__dict__"):
        return [(name, field) for name, field in sorted(vars(value).items()) if name != "_hash"]
    return None


def _is_jax_type(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("jax", "jaxlib")


@functools.lru_cache(maxsize=4096)
def describe_type(aval: Any) -> str:
    return describe(aval)


@functools.lru_cache(maxsize=64)
def describe_settings(settings: tuple[tuple[str, Any], ...]) -> str:
    return hashlib.sha256(describe(settings).encode()).hexdigest()[:32]


@functools.lru_cache(maxsize=256)
def describe_context(context: Any) -> str:
    return hashlib.sha256(describe(jaxprs.context_settings(context)).encode()).hexdigest()[:32]


# Not `memos.by_identity`: one search of JAX's modules gives the answers for all of their primitives.
_is_in_jax: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def is_jax_primitive(primitive: Any) -> bool:
    """Whether a primitive is a global of one of JAX's modules."""
    if (known := _is_in_jax.get(primitive)) is not None:
        return known
    for name, module in list(sys.modules.items()):
        if name.startswith("jax."):
            for value in list(getattr(module, "__dict__", {}).values()):
                if issubclass(type(value), Primitive):
                    _is_in_jax[value] = True
    return _is_in_jax.setdefault(primitive, False)


def describe_primitive(primitive: Any) -> str:
    """The name of one of JAX's primitives. Any other gets a unique text, since its name does not identify it."""
    return primitive.name if is_jax_primitive(primitive) else _unique()


def _identity(value: object) -> str:
    return identity(value) or _unique()


def identity(value: object) -> str | None:
    """A text that no other object gets; None for one that allows no weak reference."""
    try:
        return _unique_for(value)
    except TypeError:
        return None


@memos.by_identity  # An `id` alone would be given to another object once this one is gone.
def _unique_for(value: object) -> str:
    return _unique()


def is_of_this_process(description: str) -> bool:
    """Whether a description has a part that no other process could repeat."""
    return "object(" in description


def _unique() -> str:
    return f"object({uuid.uuid4().hex})"
