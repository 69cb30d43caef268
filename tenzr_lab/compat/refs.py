"""Work on mutable refs, restated as pure calls on the arrays that they hold."""

from collections.abc import Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, dispatch, jaxprs, private
from tenzr_lab.compat.jaxprs import Call

Ref = jax.Ref
NEW = private.ref_p


def involved(call: Call, args: Sequence[Any]) -> list[Any]:
    """The refs that a call is given, or that its function closes over."""
    found = [arg for arg in args if type(arg) is Ref]
    if call.primitive.name == "jit" and call.params["jaxpr"].effects:
        found += [value for value in call.params["jaxpr"].consts if type(value) is Ref]
    return list({id(ref): ref for ref in found}.values())


def holds_an_array(ref: Any, most_bytes: int) -> bool:
    """Whether `content` can copy what a ref holds: a plain array of at most this size."""
    held = ref.aval.inner_aval
    is_small_array = arrays.is_array_type(held) and arrays.nbytes(held) <= most_bytes
    return is_small_array and not private.missing(private.Feature.REFS)


def starts_as(value: Any) -> bool:
    """Whether a new ref made from this value holds exactly that array, with no change of type."""
    return arrays.is_device_array(value) and not value.aval.weak_type


def content(ref: Any) -> Any:
    """A copy of what a ref holds now."""
    return arrays.device_copy(ref._refs._buf)


def writes(call: Call) -> bool:
    """Whether the refs may hold something else after the call."""
    if call.primitive.name == "jit":
        return any(type(effect).__name__ != "ReadEffect" for effect in call.params["jaxpr"].effects)
    return call.primitive.name not in ("get", "freeze")


def as_pure(
    call: Call, args: Sequence[Any], refs: Sequence[Any], contents: Sequence[Any]
) -> tuple[Call, list[Any]] | None:
    """The same work as a call without refs, and that call's arguments; None if JAX cannot stage it.

    It takes the refs' contents as well. If the call `writes`, it returns their new contents after its results.
    """

    def pure(held: list[Any], given: list[Any]) -> list[Any]:
        local = {id(ref): jax.new_ref(array) for ref, array in zip(refs, held, strict=True)}
        rest = iter(given)
        operands = [local[id(arg)] if type(arg) is Ref else next(rest) for arg in args]
        if call.primitive.name == "jit":
            jaxpr = call.params["jaxpr"]
            results = jaxprs.evaluate(jaxpr, [local.get(id(value), value) for value in jaxpr.consts], operands)
        else:
            results = call.bind(operands)
        return [*results, *(map(jax.ref.freeze, local.values()) if writes(call) else ())]

    pure.__name__ = pure.__qualname__ = call.params.get("name", f"ref_{call.primitive.name}")
    return dispatch.staged(jax.jit(pure), list(contents), [arg for arg in args if type(arg) is not Ref])
