"""Large arrays that a traced function closed over."""

import weakref
from collections.abc import Iterator
from typing import Any

from tenzr_lab.capture.names import Names
from tenzr_lab.compat import arrays, jaxprs
from tenzr_lab.program.ir import type_text
from tenzr_lab.units import listing, size

LARGE = 10**6

_has_none: weakref.WeakSet[jaxprs.Jaxpr] = weakref.WeakSet()


def complaint(function: str, jaxpr: jaxprs.Jaxpr, names: Names) -> str | None:
    """What to tell the user about a function's large constants, if it has any."""
    found = {id(data): (data, aval) for data, aval in _large(jaxpr)}.values()
    if not found:
        return None
    described = [f"{_name(data, names)} ({type_text(aval)}, {size(arrays.nbytes(aval))})" for data, aval in found]
    return (
        f"{function} closes over {listing(described)}. JAX bakes that into each executable, which can slow the "
        "compile and keeps the old values if the variable changes; pass it as an argument"
    )


def _name(data: Any, names: Names) -> str:
    # Of a NumPy array, JAX holds a view.
    return names.of(data) or names.of(getattr(data, "base", None)) or names.of(getattr(data, "val", None)) or "an array"


def _large(jaxpr: jaxprs.Jaxpr) -> list[tuple[Any, arrays.Aval]]:
    if jaxpr in _has_none:
        return []
    found = [(data, aval) for data, aval in _own(jaxpr) if arrays.is_array_type(aval) and arrays.nbytes(aval) >= LARGE]
    found += [item for equation in jaxpr.eqns for inner in jaxprs.nested(equation.params) for item in _large(inner)]
    if not found:
        _has_none.add(jaxpr)
    return found


def _own(jaxpr: jaxprs.Jaxpr) -> Iterator[tuple[Any, arrays.Aval]]:
    yield from ((data, var.aval) for var, data in jaxprs.constants(jaxpr))
    yield from ((a.val, a.aval) for equation in jaxpr.eqns for a in equation.invars if jaxprs.is_literal(a))
