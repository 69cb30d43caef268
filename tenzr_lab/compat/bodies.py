"""Rebuilding jaxprs: tracing new bodies, freezing their constants, and copying them apart from JAX's caches."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from tenzr_lab import memos
from tenzr_lab.compat import arrays, jaxprs
from tenzr_lab.compat.jaxprs import Call, Jaxpr


def trace(function: Callable[..., Any], types: Sequence[arrays.Aval], name: str) -> Jaxpr:
    """Trace a function of arrays afresh. JAX would otherwise answer from its cache."""

    def fresh(*inputs: Any) -> Any:
        return function(*inputs)

    fresh.__name__ = fresh.__qualname__ = name
    return jaxprs.lowered_form(jax.jit(fresh).trace(*(arrays.specification(aval, None) for aval in types)).jaxpr)


class _Frozen(NamedTuple):
    jaxpr: Jaxpr | None
    """None if nothing changed, since a remembered result must not keep its own jaxpr alive."""
    copies: dict[int, tuple[np.ndarray, np.ndarray]]
    """Each NumPy constant with its copy. Comparing the two tells whether the constant has changed since."""


@memos.by_identity
def _frozen_forms(jaxpr: Jaxpr) -> dict[bool, _Frozen]:
    """The latest results of `_freeze` for a jaxpr, by `mute`."""
    return {}


def freeze(jaxpr: Jaxpr, *, mute: bool) -> Jaxpr:
    """A jaxpr that owns its NumPy constants at every depth, and without its debug prints if `mute`.

    JAX captures NumPy arrays by reference. One that changed between making a key and lowering would
    put the wrong executable under that key.
    """
    return _freeze(jaxpr, mute).jaxpr or jaxpr


def freeze_call(call: Call, *, mute: bool) -> Call:
    return jaxprs.map_bodies(call, lambda jaxpr: freeze(jaxpr, mute=mute))


def _freeze(jaxpr: Jaxpr, mute: bool) -> _Frozen:
    forms = _frozen_forms(jaxpr)
    known = forms.get(mute)
    if known is not None and all(live.tobytes() == copy.tobytes() for live, copy in known.copies.values()):
        return known
    copies: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def own(value: Any, aval: Any) -> Any:
        if not arrays.is_host_array(value):
            return value
        is_plain = isinstance(value, np.ndarray) and value.dtype == aval.dtype
        copies[id(value)] = (value, value.copy()) if is_plain else (np.asarray(value), np.array(value))
        return copies[id(value)][1] if is_plain else arrays.host_copy(value, aval)

    def atom(old: Any) -> Any:
        is_mutable = jaxprs.is_literal(old) and arrays.is_host_array(old.val)
        return core.Literal(own(old.val, old.aval), old.aval) if is_mutable else old

    def inner(child: Jaxpr) -> Jaxpr:
        frozen = _freeze(child, mute)
        copies.update(frozen.copies)
        return frozen.jaxpr or child

    def effects(old: Any) -> Any:
        return {effect for effect in old if not jaxprs.is_print_effect(effect)} if mute else old

    equations = [
        e.replace(invars=[*map(atom, e.invars)], params=jaxprs.map_nested(e.params, inner), effects=effects(e.effects))
        for e in jaxpr.eqns
        if not (mute and e.primitive.name in jaxprs.PRINTS)
    ]
    outvars = [*map(atom, jaxpr.outvars)]
    values = [own(value, var.aval) for var, value in jaxprs.constants(jaxpr)]
    result = None
    if copies or (mute and jaxprs.has_prints(jaxpr)):
        result = jaxprs.rebuilt(jaxpr, values, eqns=equations, outvars=outvars, effects=effects(jaxpr.effects))
    forms[mute] = _Frozen(result, copies)
    return forms[mute]


# Copies of JAX's jaxprs, for a program to keep.
#
# JAX frees a function's executable when its jaxpr is freed, and a jaxpr holds the arrays that the function closed over.
# A report or a cache entry that held the jaxpr itself would keep both alive after the user had let go of them.


MAX_COPIED_BYTES = 2**28
"""The limit for the copies of all arrays that are still alive. Past it, a program shares the user's array."""

_array_copies: dict[int, Any] = {}  # By the `id` of the original, for as long as that lives.


def copy_of(call: Call) -> Call:
    """An equal call that shares no jaxpr with JAX's caches. A warm function gives the same copy each time."""
    return jaxprs.map_bodies(call, copy_of_jaxpr)


@memos.by_identity
def copy_of_jaxpr(old: Jaxpr) -> Jaxpr:
    values = [copy_of_array(value, variable.aval) for variable, value in jaxprs.constants(old)]
    equations = [
        e.replace(invars=[*map(_copy_of_atom, e.invars)], params=jaxprs.map_nested(e.params, copy_of_jaxpr))
        for e in old.eqns
    ]
    new = jaxprs.rebuilt(old, values, eqns=equations, outvars=[*map(_copy_of_atom, old.outvars)])
    return jaxprs.as_copy_of(old, new)


def _copy_of_atom(atom: Any) -> Any:
    if jaxprs.is_literal(atom) and arrays.is_device_array(atom.val):
        return type(atom)(copy_of_array(atom.val, atom.aval), atom.aval)
    return atom


def kept_for(array: Any) -> Any:
    """The copy that programs have of an array that a function closes over; or the array, if none was made."""
    return _array_copies.get(id(array), array)


def copy_of_array(value: Any, aval: arrays.Aval) -> Any:
    """The copy that programs keep of a JAX array that a function closes over. Each array is copied once."""
    if not arrays.is_device_array(value) or value.is_deleted() or not value.is_fully_addressable:
        return value
    if id(value) not in _array_copies:
        taken = sum(copy.size * copy.dtype.itemsize for copy in list(_array_copies.values()))
        if taken + arrays.nbytes(aval) > MAX_COPIED_BYTES:
            return value
        # A NumPy copy takes no room on the device. But for these kinds of array, it would change the program's key.
        needs_device = not aval.shape or value.committed or arrays.key_storage(value) is not None
        copy = arrays.device_copy(value) if needs_device else arrays.host_copy(arrays.peek(value), aval)
        _array_copies[id(value)] = copy
        weakref.finalize(value, _array_copies.pop, id(value), None)
    return _array_copies[id(value)]
