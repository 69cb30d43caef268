"""JAX's compiles as they happen: the stages that it reports, and the call that each is for, read from its frames."""

import contextlib
import dataclasses
import functools
import inspect
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from types import FrameType, SimpleNamespace
from typing import Any, Literal

import jax
from jax.extend.core import primitives

from tenzr_lab.compat import arrays, jaxprs, observing, private, sources

Stage = Literal["trace", "lower", "compile", "load"]
"""A `load` from JAX's disk cache takes the place of a compile."""
_LOAD_EVENT = "/jax/compilation_cache/cache_retrieval_time_sec"
_STAGES: dict[str, Stage] = {
    private.TRACE_EVENT: "trace",
    private.LOWER_EVENT: "lower",
    private.COMPILE_EVENT: "compile",
}


class _Loading(threading.local):
    """JAX reports a load from disk, and then reports it again as a compile."""

    is_loading = False

    def stage_of(self, event: str) -> Stage | None:
        was_loading, self.is_loading = self.is_loading, event == _LOAD_EVENT
        return "load" if was_loading and _STAGES.get(event) == "compile" else _STAGES.get(event)


def _function_name(module: object) -> str:
    return re.sub(r"^(?:jit|pmap)\((.*)\)$", r"\1", str(module))


@contextlib.contextmanager
def _registered(listener: Callable[..., None], register: str, unregister: Any) -> Iterator[None]:
    """Register a listener with this function of `jax.monitoring`, unless this JAX could not remove it again."""
    if not private.has(unregister):
        yield
        return
    getattr(jax.monitoring, register)(listener)
    try:
        yield
    finally:
        # The code being watched may have called `clear_event_listeners`.
        with contextlib.suppress(AssertionError, ValueError):
            unregister(listener)


def listening(on_stage: Callable[[Stage, str, float], None]) -> contextlib.AbstractContextManager[None]:
    """When a stage ends on any thread, pass it on with the function's name and seconds. `on_stage` must not raise."""
    loading = _Loading()

    def listen(event: str, duration: float, fun_name: object = "", **_: object) -> None:
        if (stage := loading.stage_of(event)) is not None:
            on_stage(stage, _function_name(fun_name), duration)

    return _registered(listen, "register_event_duration_secs_listener", private.unregister_listener)


@contextlib.contextmanager
def listening_for_spans(on_stage: Callable[[Stage, str, float, float], None]) -> Iterator[None]:
    """Like `listening`, but with the stage's start and end by `perf_counter`, whatever time other listeners took."""
    latest = threading.local()

    def listen(event: str, start: float, end: float, fun_name: object = "", **_: object) -> None:
        if event in _STAGES and (stage := vars(latest).pop("stage", None)) is not None:
            ended = perf_counter() - max(0.0, time.time() - end)
            on_stage(stage, _function_name(fun_name), ended - (end - start), ended)

    with (
        _registered(listen, "register_event_time_span_listener", private.unregister_span_listener),
        listening(lambda stage, *_: setattr(latest, "stage", stage)),
    ):
        yield


@contextlib.contextmanager
def listening_around_compiles(on_start: Callable[[], None], on_end: Callable[[], None]) -> Iterator[None]:
    """Call these on any thread that gives XLA a module, just before and after, even if XLA fails. They must not raise.

    An old JAX cannot remove such a listener, so there neither is called.
    """

    def listen(event: str, value: float, **_: object) -> None:
        if event == private.COMPILE_EVENT:
            on_start()

    if private.unregister_scalar_listener is None:
        yield
        return
    with (
        _registered(listen, "register_scalar_listener", private.unregister_scalar_listener),
        listening(lambda stage, *_: on_end() if stage in ("compile", "load") else None),
    ):
        yield


@dataclasses.dataclass
class Compiles:
    """A running total of JAX's compiles, and of the seconds spent tracing, lowering and compiling."""

    count: int = 0
    seconds: float = 0.0

    def without(self, elapsed: float) -> float:
        """A guess at what a run of `elapsed` seconds would take when warm.

        A first run also fills caches that report no event. That work is taken to be as much again.
        """
        return max(0.0, elapsed - 2 * self.seconds)


@contextlib.contextmanager
def counting_compiles() -> Iterator[Compiles]:
    """Count the compiles that JAX makes on this thread."""
    total, thread = Compiles(), threading.get_ident()

    def count(stage: Stage, _: str, seconds: float) -> None:
        if threading.get_ident() == thread:
            total.count += stage in ("compile", "load")
            total.seconds += seconds

    with listening(count):
        yield total


class CallCounter:
    """Counts the executables that JAX runs from now until `stop`, and leaves them on its fast path.

    The dispatcher calls a hook after each warm call, and a cold call compiles. The hook is there for `jax_debug_nans`,
    which must win: so the counter takes the hook of the whole process, and only if that is free.
    """

    def __init__(self) -> None:
        self._stack, self._thread = contextlib.ExitStack(), threading.get_ident()
        self._earlier = observing.executables_called()
        # This takes any arguments, keeps none, and counts its calls without running any Python.
        self.hook = functools.lru_cache(maxsize=0)("".format)
        self.checked_hook: Callable[..., None] | None = None
        """A function that may replace `hook` for a while, and must call it. It is also called for each compile."""
        self._stack.enter_context(listening(self._on_stage))
        self.get_hook, self.set_hook = _post_hook()
        if self.get_hook() is None:
            self.set_hook(self.hook)

    def _on_stage(self, stage: Stage, *_: object) -> None:
        # A compile counts twice, so that a call on new shapes differs from the usual one in its place.
        if stage in ("compile", "load") and threading.get_ident() == self._thread:
            (self.checked_hook or self.hook)()
            self.hook()

    def count(self) -> int:
        return self.hook.cache_info().misses + observing.executables_called() - self._earlier

    def stop(self) -> None:
        if self.get_hook() in (self.hook, self.checked_hook):
            self.set_hook(None)
        self.checked_hook = None
        self._stack.close()


def _post_hook() -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """The getter and the setter of the hook that JAX's dispatcher calls after each warm call."""
    if (hook := private.post_hook) is not None:
        # Once a thread has left `with jax.debug_nans()`, its own None hides the hook of the process.
        return (hook.get_local, hook.set_local) if hook.get_local() is None else (hook.get_global, hook.set_global)
    state = private.old_dispatcher_state() if private.old_dispatcher_state else SimpleNamespace(post_hook=None)
    return functools.partial(getattr, state, "post_hook"), functools.partial(setattr, state, "post_hook")


@dataclasses.dataclass(frozen=True)
class JitCall:
    """A call of a jitted function that is in progress."""

    function: Any
    """The Python function that was given to `jax.jit`."""
    jaxpr: jaxprs.Jaxpr
    """The function's trace, before any transformation."""
    names: Sequence[str]
    leaves: Sequence[Any]
    types: Sequence[arrays.Aval]
    tree: Any
    """The pytree structure of the `(args, kwargs)` that are not static."""
    static: Mapping[str, Any]
    arguments: Mapping[str, Any]
    """All arguments, static or not, by name."""
    caller: FrameType | None
    """The nearest frame that is not JAX's."""
    donated: tuple[object, ...] = ()
    """The arguments that this `jit` donates."""

    @property
    def transformations(self) -> tuple[str, ...]:
        """The names of the kinds of tracer among the arguments, such as that of `vmap`."""
        return tuple(sorted({type(leaf).__name__ for leaf in self.leaves if isinstance(leaf, jax.core.Tracer)}))

    @property
    def is_one_primitive(self) -> bool:
        """Whether the function is the one that JAX makes to run a single primitive eagerly."""
        return getattr(self.function, "_apply_primitive", False)


def jit_call() -> JitCall | None:
    """The innermost call of a jitted function, unless other code than JAX's lies between it and here."""
    runner, caller, mapped, is_nested = None, None, None, False
    runners = private.frame_names(private.call_frame)
    for frame in sources.stack():
        if not sources.is_internal(frame.f_code.co_filename):
            caller = frame
            break
        if frame.f_code.co_name in runners:
            runner = runner or frame
            is_nested = frame.f_locals["fun"] is not runner.f_locals["fun"]  # An observed call has two such frames.
        elif private.pmap_frame and frame.f_code.co_qualname == "pmap.<locals>.wrapped" and not is_nested:
            mapped = _mapped_function(frame)
    if runner is None or runner.f_back is None or "args_flat" not in (local := runner.f_locals):
        return None
    traced, info = local["p"], runner.f_back.f_locals["jit_info"]
    args, kwargs = local["args"], local["kwargs"]
    parameters = list(info.fun_signature.parameters) if info.fun_signature else []
    labels = [parameters[i] if i < len(parameters) else f"args[{i}]" for i in range(len(args))]
    static = {labels[number]: args[number] for number in info.static_argnums if -len(args) <= number < len(args)}
    static |= {name: kwargs[name] for name in info.static_argnames if name in kwargs}
    arguments = dict(zip(labels, args, strict=True)) | kwargs
    function, names = local["fun"], traced.arg_names
    if mapped is not None:
        function, names = mapped, [name.replace("flat_args", "args") for name in names]
    # Constants may come before the named arguments.
    leaves, types = (list(values)[len(values) - len(names) :] for values in (local["args_flat"], traced.in_avals))
    jaxpr, donated = traced.params["jaxpr"], (*info.donate_argnums, *info.donate_argnames)
    return JitCall(function, jaxpr, names, leaves, types, traced.in_tree, static, arguments, caller, donated)


def _mapped_function(frame: FrameType) -> Any:
    """The function given to the `pmap` that runs in this frame. Each release keeps it under another name."""
    held = inspect.getclosurevars(frame.f_locals["infer_params"]).nonlocals
    return held["wrapped_fun"].f if "wrapped_fun" in held else held.get("fun", held.get("f"))


def compiled_function_file() -> str | None:
    """The file of the function that JAX is now compiling. This works without a `jit_call`, as in a backward pass."""
    if (frame := _frame_of(private.compile_frame)) is None:
        return None
    match = re.search(r" at (.*):[0-9]+$", frame.f_locals["jaxpr"].debug_info.func_src_info or "")
    return match[1] if match else sources.JAX_FOLDER


def call_being_compiled() -> tuple[jaxprs.Call, Sequence[Any]] | None:
    """The jitted call that JAX is now lowering or compiling, and its arguments. None for a compile ahead of time."""
    if (frame := _frame_of(private.compile_frame)) is None:
        return None
    code, local = frame.f_code, frame.f_locals
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return jaxprs.current_call(primitives.jit_p, {name: local[name] for name in names}), local["args"]


def lowering_being_compiled() -> Any | None:
    """JAX's lowered module, which will hold the executable once the compile that is being reported has returned."""
    frame = _frame_of(private.compile_lowering)
    return None if frame is None else frame.f_locals["self"]


def _frame_of(function: Any) -> FrameType | None:
    """The innermost frame of one of JAX's functions, unless other code than JAX's lies between it and here."""
    code = inspect.unwrap(function).__code__ if private.has(function) else None
    for frame in sources.stack():
        if frame.f_code is code:
            return frame
        if not sources.is_internal(frame.f_code.co_filename):
            break
    return None
