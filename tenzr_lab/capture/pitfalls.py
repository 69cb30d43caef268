"""The pitfalls of `jit` that show only while code runs: values that Python reads, large constants and stale traces."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from tenzr_lab import memos
from tenzr_lab.capture import reads
from tenzr_lab.compat import arrays, jaxprs, sources
from tenzr_lab.introspect.names import Names
from tenzr_lab.introspect.parsing import sites_of
from tenzr_lab.notes import HOST_READ, LARGE_CONSTANT, Note
from tenzr_lab.program.ir import type_text
from tenzr_lab.program.source import innermost, line_in
from tenzr_lab.units import size

_MOST_OF_A_KIND = 5
_LARGE_BYTES = 10**6  # A smaller constant adds too little to a compile to be worth a note.
_READS = {
    "bool": "branches on an array's value; use jnp.where or lax.cond, or lax.while_loop for a loop",
    "index": (
        "takes a size, a slice or a mask from an array's values; keep shapes fixed with jnp.where, "
        "lax.dynamic_slice or a size= argument, and hold sizes as Python numbers"
    ),
}
_OTHER_READ = "reads an array's value with {}; keep it an array, or read it outside the part that you would jit"


StaleCheck = Callable[[str], Note | None]
"""Takes the name of the jitted function being called, and returns a note if its trace is stale."""


class Pitfalls:
    """Collects the notes `host-read`, `constant` and `stale`, for lines of `file`."""

    def __init__(self, names: Names, file: str, check_stale: StaleCheck | None) -> None:
        self._names, self._file, self._check_stale = names, file, check_stale
        self._found: dict[tuple[str, object], Note] = {}
        self._reads: dict[sources.Traceback, str] = {}
        self._seen: weakref.WeakSet[jaxprs.Jaxpr] = weakref.WeakSet()

    def notes(self) -> list[Note]:
        for stack, how in self._reads.items():
            if not reads.is_harmless(sites_of(stack), how):
                source = innermost(stack)
                who = "it" if source is None or source.file == self._file else f"{source},"
                what = _READS.get(how) or _OTHER_READ.format(how)
                text = None if source is None else source.text
                self._add(source, HOST_READ.at(None, text, who=who, what=what), stack)
        return list(self._found.values())

    def starting(self, call: jaxprs.Call) -> None:
        """Check a function that the user jitted, just before it runs."""
        name, jaxpr = call.params["name"], call.params["jaxpr"]
        if jaxpr not in self._seen:
            self._seen.add(jaxpr)
            self._add(name, large_constants(name, jaxpr, self._names))
        if ("stale", name) not in self._found and self._check_stale:
            self._add(name, self._check_stale(name))

    def read(self) -> bool:
        """Note that Python is reading an array. Returns whether `jax.jit` would refuse that read."""
        if (how := sources.refused_read()) is None:
            return False
        self._reads[sources.stack_traceback()] = how
        return True

    def _add(self, about: object, note: Note | None, stack: sources.Traceback = None) -> None:
        """Keep the first note about each thing. It points at the line in `stack`, or else at the current line."""
        if note is not None and sum(kind == note.kind for kind, _ in self._found) < _MOST_OF_A_KIND:
            line = line_in(stack or sources.stack_traceback(), self._file)
            self._found.setdefault((note.kind, about), dataclasses.replace(note, line=line))


def large_constants(function: str, jaxpr: jaxprs.Jaxpr, names: Names) -> Note | None:
    """The note on the large arrays that a traced function closed over, if there are any."""
    found = {id(data): (data, aval) for data, aval in _large(jaxpr)}.values()
    if not found:
        return None
    described = [f"{_name(data, names)} ({type_text(aval)}, {size(arrays.nbytes(aval))})" for data, aval in found]
    return LARGE_CONSTANT.at(None, function=function, arrays=described)


def _name(data: Any, names: Names) -> str:
    # JAX holds a view of a NumPy array, and not the array itself.
    return names.of(data) or names.of(getattr(data, "base", None)) or names.of(getattr(data, "val", None)) or "an array"


@memos.by_identity
def _large(jaxpr: jaxprs.Jaxpr) -> list[tuple[Any, arrays.Aval]]:
    """The data and the type of each large constant or literal, at any depth."""
    own = [(data, var.aval) for var, data in jaxprs.constants(jaxpr)]
    own += [(a.val, a.aval) for equation in jaxpr.eqns for a in equation.invars if jaxprs.is_literal(a)]
    inner = [item for equation in jaxpr.eqns for body in jaxprs.nested(equation.params) for item in _large(body)]
    large = [(data, aval) for data, aval in own if arrays.is_array_type(aval) and arrays.nbytes(aval) >= _LARGE_BYTES]
    return large + inner
