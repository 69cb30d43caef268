"""The base of the traces that observe JAX."""

from typing import Any

from jax._src import core


class PassingTrace(core.Trace):
    """Nothing differentiates what it sees, so a function with a custom rule is just called, with this trace current."""

    def _call(self, fun: Any, args: Any) -> Any:
        with core.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **_: Any) -> Any:
        return self._call(fun, args)

    def process_custom_vjp_call(self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **_: Any) -> Any:
        return self._call(fun, args)

    def process_custom_transpose(self, primitive: Any, fun: Any, args: Any, /, **_: Any) -> Any:
        return self._call(fun, args)

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self._call(fun, args)
