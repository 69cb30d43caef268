"""What can be noticed only while code runs: values that Python reads, and what jitted functions closed over."""

import weakref

from tenzr_lab.capture import constants, stale
from tenzr_lab.capture.names import Names
from tenzr_lab.capture.record import Gap, Kind
from tenzr_lab.compat import compiles, frames, jaxprs, sources
from tenzr_lab.program.source import current_line, innermost

_MOST_OF_A_KIND = 5
_READS = {
    "bool": "branches on an array's value; use jnp.where or lax.cond, or lax.while_loop for a loop",
    "index": (
        "takes a size, a slice or a mask from an array's values; keep shapes fixed with jnp.where, "
        "lax.dynamic_slice or a size= argument, and hold sizes as Python numbers"
    ),
}
_OTHER_READ = "reads an array's value with {}; keep it an array, or read it outside the part that you would jit"


class Advice:
    def __init__(self, names: Names, file: str) -> None:
        self._names, self._file = names, file
        self._found: dict[tuple[Kind, object], Gap] = {}
        self._seen: weakref.WeakSet[jaxprs.Jaxpr] = weakref.WeakSet()

    def gaps(self) -> list[Gap]:
        return list(self._found.values())

    def starting(self, call: jaxprs.Call) -> None:
        """A jitted function that is not JAX's is about to run."""
        name, jaxpr = call.params["name"], call.params["jaxpr"]
        if jaxpr not in self._seen:
            self._seen.add(jaxpr)
            self._add("constant", name, constants.complaint(name, jaxpr, self._names))
        if ("stale", name) not in self._found and stale.knows(name) and (made := compiles.jit_call()) is not None:
            self._add("stale", name, stale.complaint(made.jaxpr))

    def read(self) -> bool:
        """Python is reading an array. Returns whether `jax.jit` would refuse that."""
        if (how := frames.refused_read()) is None:
            return False
        source = innermost(sources.stack_traceback())
        who = "it" if source is None or source.file == self._file else f"{source},"
        what = _READS.get(how) or _OTHER_READ.format(how)
        self._add("host-read", source, f"jax.jit would refuse this line, since {who} {what}")
        return True

    def _add(self, kind: Kind, about: object, message: str | None) -> None:
        if message is not None and sum(key[0] == kind for key in self._found) < _MOST_OF_A_KIND:
            self._found.setdefault((kind, about), Gap(kind, current_line(self._file), message))
