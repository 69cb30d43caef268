"""What the recorder needs to know of a call at once. A warm function has the same jaxpr each time, so it is kept."""

import weakref
from typing import NamedTuple

from tenzr_lab.compat import jaxprs, sources
from tenzr_lab.compat.jaxprs import Call


class CallKind(NamedTuple):
    is_plain: bool
    """Whether it surely has no effect, donates nothing, takes no ref and closes over nothing."""
    is_users: bool = False
    """Whether it calls a jitted function of the user's."""
    is_jaxs: bool = True
    shapes: int = 0
    """A hash of its results' shapes, where its operands' do not say them."""


_PLAIN, _OTHER = CallKind(True), CallKind(False)
_of_jaxpr: weakref.WeakKeyDictionary[jaxprs.Jaxpr, CallKind] = weakref.WeakKeyDictionary()


def kind_of(call: Call) -> CallKind:
    if call.primitive.name != "jit":
        kind = _PLAIN if jaxprs.is_simple(call) else _OTHER
        return kind._replace(shapes=hash(call.params["shape"])) if type(call.params.get("shape")) is tuple else kind
    jaxpr = call.params["jaxpr"]
    if (known := _of_jaxpr.get(jaxpr)) is None:
        file, shapes = jaxprs.function_file(jaxpr), tuple(getattr(aval, "shape", ()) for aval in jaxpr.out_avals)
        known = _of_jaxpr[jaxpr] = CallKind(
            jaxprs.is_self_contained(jaxpr), sources.is_user_file(file), sources.is_jax_file(file), hash(shapes)
        )
    return known._replace(is_plain=False) if jaxprs.donates(call) else known
