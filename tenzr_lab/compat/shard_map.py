"""Recording a `shard_map` that runs outside `jit`.

Staging its body would run the body's Python a second time. So its primitives are noted while JAX runs them on each
shard, and that list is staged.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tenzr_lab.compat import dispatch, jaxprs, private, sources
from tenzr_lab.compat.jaxprs import Call

_MAX_STEPS = 10_000  # Each step keeps its arrays alive. A longer body is left out of the record.


class PassingTrace(jax.core.Trace):
    """A trace that just calls a function with a custom rule, since nothing differentiates the ops that it sees."""

    def _call(self, fun: Any, args: Any) -> Any:
        with private.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **_: Any) -> Any:
        return self._call(fun, args)

    def process_custom_vjp_call(self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **_: Any) -> Any:
        return self._call(fun, args)

    def process_custom_transpose(self, primitive: Any, fun: Any, args: Any, /, **_: Any) -> Any:
        return self._call(fun, args)

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self._call(fun, args)


class _Listener(PassingTrace):
    """Notes each primitive of a body, and passes it on to `shard_map`'s own trace."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.requires_low, self.parent = False, parent
        self.steps: list[tuple[Call | None, Sequence[Any], Sequence[Any], sources.Traceback]] = []
        self.is_complete = True

    def stage_value(self, value: Any) -> Any:
        with jax.core.eval_context():
            result = self.parent.stage_value(value)
        self._note(None, [value], [result])
        return result

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: dict[str, Any], /) -> Any:
        results = self.parent.process_primitive(primitive, args, params)
        self._note(jaxprs.current_call(primitive, params), args, results if primitive.multiple_results else [results])
        return results

    def _note(self, call: Call | None, args: Sequence[Any], results: Sequence[Any]) -> None:
        self.is_complete &= len(self.steps) < _MAX_STEPS
        if self.is_complete:
            self.steps.append((call, args, results, sources.current_traceback()))

    def __getattr__(self, name: str) -> Any:
        # Any other kind of call, such as a nested `shard_map`, runs but cannot be noted.
        self.is_complete = False
        return getattr(self.parent, name)


class ObservedBody:
    """Stands in for the body of a `shard_map`, and notes the primitives that it runs."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = body

    def __call__(self, *shards: Any) -> Any:
        self._shards, self._listener = shards, _Listener(private.trace_ctx.trace)
        with private.set_current_trace(self._listener):
            self._result = self._body(*shards)
        return self._result

    def staged(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> tuple[Call, list[Any]] | None:
        """The `shard_map` that ran, as one call and its arguments; or None if JAX can run it but not stage it."""
        if not self._listener.is_complete:
            return None
        seen = [*(arg for _, given, _, _ in self._listener.steps for arg in given), *self._result]
        closed_over = list({id(value): value for value in seen if _is_outside_array(value)}.values())

        def shard_map(args: Sequence[Any], outside: Sequence[Any]) -> list[Any]:
            def body(*shards: Any) -> Any:
                return self._repeat(dict(zip(map(id, (*self._shards, *closed_over)), (*shards, *outside), strict=True)))

            return list(primitive.bind(*args, subfuns=(body,), **params))

        return dispatch.staged(jax.jit(shard_map, inline=True), list(args), closed_over)

    def _repeat(self, values: dict[int, Any]) -> Any:
        for call, args, results, traceback in self._listener.steps:
            operands = [values.get(id(arg), arg) for arg in args]
            with sources.located_at(traceback):
                values.update(zip(map(id, results), operands if call is None else call.bind(operands), strict=True))
        return self._result.map(lambda result: values.get(id(result), result))


def _is_outside_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
