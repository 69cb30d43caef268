"""Watching JAX execute, without changing what it computes.

A `Trace` with no tracers is made current. It runs each primitive as the top level would, tells its
observers, and returns the real arrays. While it is current, a few patches keep the rest of JAX, and flax,
believing that they are at top level.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import Primitive, primitives

from tenzr_lab.compat import dispatch, private
from tenzr_lab.compat.arrays import canonical, is_device_array, is_partial
from tenzr_lab.compat.jaxprs import Call, current_call
from tenzr_lab.compat.shard_map import ObservedBody, PassingTrace
from tenzr_lab.compat.sources import INDEXING

# Whether `bind` gives its arguments their JAX dtypes. Where that cannot be told, doing it again does no harm.
_BIND_IS_CANONICAL = {"dtypes", "canonicalize_value"} <= set(Primitive.bind.__code__.co_names)


class Observer(Protocol):
    """Is told what JAX does on one thread. What its methods raise reaches the code that is observed."""

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        """A primitive is about to run."""

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> Sequence[Any] | None:
        """The primitive has run. If this returns arrays, the observed code gets those in place of the results."""

    def raised(self) -> None:
        """The primitive has raised an error."""

    def missed(self, what: str, fix: str, args: Sequence[Any]) -> None:
        """Array work ran that cannot be seen op by op."""

    def read(self, array: Any) -> None:
        """Python is about to look at an array's data."""


class _Recorder(PassingTrace):
    """The trace that is current while a thread is observed."""

    def __init__(self) -> None:
        super().__init__()
        self.observers: tuple[Observer, ...] = ()
        self._weakref: Any
        self.own_key = self._weakref
        self.to_restore: list[Any] = []
        """For each recording in progress, oldest first, the trace that was current before it."""

    def attach(self, observers: tuple[Observer, ...]) -> None:
        # `jit` keys its C++ fast path on this reference. Borrowing the top level's lets warm calls bypass
        # a recorder that has nobody to tell; it cannot simply leave, because `bind` puts it back.
        self.observers = observers
        self._weakref = self.own_key if observers else private.eval_trace._weakref
        if private.trace_ctx.trace is self:
            private.trace_ctx.set_trace(self)

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, jax.Array) else self.process_primitive(private.stage_p, [value], {})

    def process_primitive(self, primitive: Any, args: Sequence[Any], params: dict[str, Any], /) -> Any:
        if private.trace_ctx.trace is not private.eval_trace:  # `bind` has usually seen to that.
            with jax.core.eval_context():
                return self.process_primitive(primitive, args, params)
        if not self.observers and primitive is not primitives.jit_p:
            return private.eval_trace.process_primitive(primitive, args, params)
        call = current_call(primitive, params)
        seen = args if _BIND_IS_CANONICAL else [*map(canonical, args)]
        for observer in self.observers:
            observer.starting(call, seen)
        try:
            if primitive is primitives.jit_p and (again := dispatch.as_called(sys._getframe(1))) is not None:
                results: Any = again()
            else:
                results = private.eval_trace.process_primitive(primitive, args, params)
        except BaseException:
            for observer in self.observers:
                observer.raised()
            raise
        for observer in reversed(self.observers):  # The latest goes first, so it times no other observer's work.
            if others := observer.executed(call, seen, results if primitive.multiple_results else [results]):
                results = others if primitive.multiple_results else others[0]
        return results

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, /, **params: Any) -> Any:
        with jax.core.eval_context():
            body = ObservedBody(fun) if self.observers and private.run_shard_map else None
            results = private.eval_trace.process_shard_map(primitive, body or fun, args, **params)
            if body is not None and (staged := body.staged(primitive, args, params)) is not None:
                _tell(self.observers, *staged, list(results))
            else:
                fix = "put it under jax.jit, or use a newer JAX" if body is None else "put it under jax.jit"
                for observer in self.observers:
                    observer.missed("this shard_map", fix, args)
        return results

    def cur_qdd(self, value: Any) -> Any:
        return private.eval_trace.cur_qdd(value)


def _unrecorded(method: str) -> Any:
    def process(recorder: _Recorder, primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Old releases' `process_map` takes the function, and then its operands.
        what, operands = ("pmap", args[1]) if method == "process_map" else (f"this {primitive}", ())
        with jax.core.eval_context():
            for observer in recorder.observers:
                observer.missed(what, "another release of JAX may allow that", operands)
            return getattr(private.eval_trace, method)(primitive, *args, **kwargs)

    return process


# A kind of call that the recorder does not know runs as at top level, and is reported as left out.
for _method in vars(type(private.eval_trace)):
    if _method.startswith("process_") and _method not in (*vars(_Recorder), *vars(PassingTrace)):
        setattr(_Recorder, _method, _unrecorded(_method))


class _Thread(threading.local):
    executables = 0

    # One recorder for a thread's life: each new trace would add entries to the fast-path cache of every function.
    @functools.cached_property
    def recorder(self) -> _Recorder:
        return _Recorder()


_thread = _Thread()


def under_transformation() -> bool:
    """Whether this code is being traced, by `jit`, `grad` or the like."""
    trace = private.trace_ctx.trace
    return trace not in (private.eval_trace, None) and type(trace) is not _Recorder


def is_observed() -> bool:
    """Whether ops bound now reach an observer."""
    recorder = vars(_thread).get("recorder")  # There is none where recording is off.
    return recorder is not None and private.trace_ctx.trace is recorder and bool(recorder.observers)


@contextlib.contextmanager
def observing(observer: Observer, *, alone: bool = False) -> Iterator[None]:
    """Tell `observer` about this thread's array operations. With `alone`, tell no earlier observer meanwhile."""
    recorder, axes = _thread.recorder, private.trace_ctx.axis_env
    earlier = recorder.observers
    recorder.to_restore.append(private.trace_ctx.trace)
    try:
        _patches.acquire(observer)
        recorder.attach((observer,) if alone else (*earlier, observer))
        private.trace_ctx.set_trace(recorder)
        yield
    finally:
        # Both are set outright, since Ctrl-C may have cut short the clean-up of a transformation inside.
        # Async tasks can end their recordings in any order; the last to end restores what the first found.
        private.trace_ctx.set_trace(recorder.to_restore.pop())
        private.trace_ctx.set_axis_env(axes)
        if alone:
            recorder.attach(earlier)
        else:
            detach(observer)
        _patches.release(observer)


def announce(call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
    """Tell the observers of a call that the workbench ran with its own executable."""
    if is_observed():
        with jax.core.eval_context():
            _tell(_thread.recorder.observers, call, args, results)


def announce_executable(args: Sequence[Any]) -> None:
    """Tell the observers of a call of something that was compiled ahead of time, whose ops cannot be seen."""
    if private.trace_ctx.trace is not private.eval_trace:
        _thread.executables += 1
        for observer in _thread.recorder.observers:
            what = "this call of an ahead-of-time executable"
            observer.missed(what, "call the jitted function itself to see it", jax.tree.leaves(args))


def executables_called() -> int:
    """How many ahead-of-time executables this thread has called while recorded, with or without an observer."""
    return _thread.executables


def _tell(observers: Sequence[Observer], call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
    args = [*map(canonical, args)]
    for observer in observers:
        observer.starting(call, args)
        observer.executed(call, args, results)


def attach(observer: Observer) -> None:
    """Tell `observer` again, after a `detach` inside its `observing` block."""
    recorder = _thread.recorder
    recorder.attach((*(other for other in recorder.observers if other is not observer), observer))


def is_alone(observer: Observer) -> bool:
    """Whether only this observer keeps JAX off its fast path."""
    return _thread.recorder.observers == (observer,)


def detach(observer: Observer) -> None:
    """Stop telling `observer`. With none left, JAX runs at its plain speed."""
    recorder = _thread.recorder
    recorder.attach(tuple(other for other in recorder.observers if other is not observer))


@contextlib.contextmanager
def stepping_aside(what: str) -> Iterator[None]:
    """Let code that measures time run unobserved."""
    if not is_observed():
        yield
        return
    for observer in _thread.recorder.observers:
        observer.missed(what, "run it outside the timer to see it", ())
    with jax.core.eval_context():
        yield


@contextlib.contextmanager
def looking_away() -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Run unobserved. This yields a function that gives a context in which the observers see the ops again."""
    trace = private.trace_ctx.trace
    with jax.core.eval_context():
        yield lambda: private.set_current_trace(trace)


# At top level these two run their operation directly, and the recorder would never see it.
_DISPATCHERS = private.frame_names(private.run_jit) | {"device_put"}
_originals: dict[str, Any] = {}
"""The attribute that each patch replaces, by its name."""


def _patched_is_top_level(context: Any) -> bool:
    # `set_mesh` refuses to run under a trace, and `pmap` shards its results differently.
    if type(context.trace) is not _Recorder:
        return _originals["is_top_level"](context)
    caller: Any = sys._getframe(1)
    if caller.f_code.co_name == "trace_state_clean":
        caller = caller.f_back
    if caller.f_code.co_name in _DISPATCHERS and private.trace_key.value is context.trace.own_key:
        # JAX cannot bind a transfer to or from a pending sum, and would recurse for ever.
        local = caller.f_locals if caller.f_code.co_name == "device_put" else {}
        return any(map(is_partial, (*local.get("device_flat", ()), *local.get("src_flat", ()))))
    return context.axis_env is private.top_axis_env


def _patched_init_opaque_state(state: Any, trace: Any) -> None:
    # flax refuses to change a module under any trace but the one that it was made under.
    _originals["__init__"](state, private.eval_trace._weakref if type(trace()) is _Recorder else trace)


def _announce_read(array: Any) -> None:
    # A read under `grad` or `jit` counts too; one by the workbench, at the top level, does not.
    if private.trace_ctx.trace is not private.eval_trace:
        for observer in _thread.recorder.observers:
            observer.read(array)


def _patched_value(array: Any) -> Any:
    _announce_read(array)
    return _originals["_value"].__get__(array)


def _patched_item(array: Any, *index: int) -> Any:
    _announce_read(array)
    return _originals["item"](array, *index)


# After these two checks JAX reads the array by the buffer protocol, as NumPy does, and that cannot be patched.
def _patched_concrete_or_error(force: Any, value: Any, context: str = "") -> Any:
    if is_device_array(value):
        _announce_read(value)
    return _originals["concrete_or_error"](force, value, context)


def _patched_is_concrete(value: Any) -> bool:
    if is_device_array(value) and sys._getframe(1).f_code.co_name in INDEXING:
        _announce_read(value)
    return _originals["is_concrete"](value)


def _patched_call_compiled(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    announce_executable((*args, *kwargs.values()))
    return _originals["__call__"](compiled, *args, **kwargs)


def _patched_make_jitted(*args: Any, **kwargs: Any) -> Any:
    return dispatch.remember(_originals["_cpp_pjit"](*args, **kwargs))


def _patched_iterate_keys(keys: Any) -> Iterator[Any]:
    # JAX unwraps and wraps here without primitives, so `a, b = split(key)` would cut the data flow.
    if not is_observed() or not keys.shape or jax.config.jax_debug_key_reuse:
        return _originals["__iter__"](keys)
    return _keys_in(keys)


def _keys_in(keys: Any) -> Iterator[Any]:
    # All in one frame, or `a, b = split(key)` would look like two rounds of a loop.
    for row in private.random_unwrap(keys):
        yield private.random_wrap(row, impl=keys._impl)


class _NoTracing:
    """Stands in for the `no_tracing` setting where JAX reads it.

    Under that setting, `jit` refuses any call that misses its C++ cache, and every observed call does. So that check is
    skipped, and made when the call is repeated at top level.
    """

    @property
    def value(self) -> bool:
        if not _originals["no_tracing"].value:
            return False
        return type(private.trace_ctx.trace) is not _Recorder or sys._getframe(1).f_code.co_name != "cache_miss"

    def __call__(self, *value: bool) -> Any:
        return _originals["no_tracing"](*value)

    def __getattr__(self, name: str) -> Any:
        return getattr(_originals["no_tracing"], name)


@functools.cache
def _wanted_patches() -> list[tuple[Any, str, Any]]:
    patches: list[tuple[Any, str, Any]] = [
        (private.TracingContext, "is_top_level", _patched_is_top_level),
        (private.OpaqueTraceState, "__init__", _patched_init_opaque_state),
        (private.PRNGKeyArray, "__iter__", _patched_iterate_keys),
        (jax.stages.Compiled, "__call__", _patched_call_compiled),
        (private.pjit, "_cpp_pjit", _patched_make_jitted),
    ]
    if not private.missing(private.Feature.READS):
        patches += [
            (private.ArrayImpl, "_value", property(_patched_value)),
            (private.ArrayImpl, "item", _patched_item),
            (private.core, "concrete_or_error", _patched_concrete_or_error),
            (private.core, "is_concrete", _patched_is_concrete),
        ]
    settings = sys.modules[type(jax.no_tracing).__module__]
    if vars(settings).get("no_tracing") is jax.no_tracing:
        patches.append((settings, "no_tracing", _NoTracing()))
    _originals.update({name: vars(owner)[name] for owner, name, _ in patches})
    return patches


class _Patches:
    """Keeps the patches in place while any thread is observed. They do nothing on other threads."""

    def __init__(self) -> None:
        self._holders: set[int] = set()
        self._lock = threading.RLock()

    def acquire(self, holder: object) -> None:
        with self._lock:
            self._holders.add(id(holder))
            for owner, name, new in _wanted_patches():
                setattr(owner, name, new)

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(id(holder))
            if not self._holders:
                for owner, name, _ in _wanted_patches():
                    setattr(owner, name, _originals[name])


_patches = _Patches()
