"""What kind of call JAX is making, and so how much the recorder has to do for it."""

import weakref
from typing import NamedTuple

from tenzr_lab import memos
from tenzr_lab.compat import arrays, describe, jaxprs, sources
from tenzr_lab.compat.jaxprs import Call

LARGE_OPS = 400
"""XLA takes about a second for a function of this many ops. Unlike a time, a count decides alike on every run."""


class CallKind(NamedTuple):
    is_plain: bool
    """True if the call surely has no effect, donates nothing, takes no ref and closes over nothing."""
    is_jitted_by_user: bool = False
    """The answer of `jaxprs.is_jitted_by_user`, which is true of a library's jitted function too."""
    is_in_user_file: bool = False
    """True if the call is of a jitted function that is defined in a cell or in one of the user's modules."""
    ops: int = 1
    """About how many ops the compiler would get for the call."""
    most_ops: int = 1
    """For a plain call, an upper bound on the ops that it adds to a program."""
    needs_copy: bool = False
    """True if the call must be copied before the code goes on, because it may hold the user's function or arrays."""


_PLAIN, _OTHER = CallKind(True), CallKind(False)
# `kind_of` runs for every recorded call, and these tables are faster than `memos.by_identity`.
_of_primitive: dict[object, CallKind] = {}
_of_jaxpr: weakref.WeakKeyDictionary[jaxprs.Jaxpr, CallKind] = weakref.WeakKeyDictionary()


def kind_of(call: Call) -> CallKind:
    if call.primitive.name != "jit":
        if (known := _of_primitive.get(call.primitive)) is None:
            known = _PLAIN if jaxprs.is_simple(call) else _OTHER
            if describe.is_jax_primitive(call.primitive):  # A library may make a new primitive for each call.
                _of_primitive[call.primitive] = known
        return known
    jaxpr = call.params["jaxpr"]
    if (known := _of_jaxpr.get(jaxpr)) is None:
        by_user, in_user_file = jaxprs.is_jitted_by_user(call), sources.is_user_file(jaxprs.function_file(jaxpr))
        needs_copy = by_user or jaxprs.holds(jaxpr, _is_array)
        known = CallKind(jaxprs.is_self_contained(jaxpr), by_user, in_user_file, *_sizes_of(jaxpr), needs_copy)
        _of_jaxpr[jaxpr] = known
    return known._replace(is_plain=False) if True in call.params["donated_invars"] else known


def _is_array(value: object) -> bool:
    return arrays.is_host_array(value) or arrays.is_device_array(value)


@memos.by_identity
def _sizes_of(jaxpr: jaxprs.Jaxpr) -> tuple[int, int]:
    """Two counts of a jaxpr's equations at any depth: those that have no body, and all of them (at least 1)."""
    inner = [[*map(_sizes_of, jaxprs.nested(equation.params))] for equation in jaxpr.eqns]
    without_body = sum(sum(size for size, _ in bodies) or 1 for bodies in inner)
    total = sum(1 + sum(size for _, size in bodies) for bodies in inner)
    return without_body, max(1, total)
