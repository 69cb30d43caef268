"""JAX's settings: those that a program depends on, and those that the workbench's own work ignores.

JAX has no public way to list the settings that reach the compiler, or to set one by name for one thread.

Every setting counts towards a key, unless it is known to be harmless. Those in JAX's own key for traces are always
there. The others are there only when they are changed, so a new one needs no work here and changes no existing key.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import operator
import re
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from tenzr_lab.compat import private

Settings = tuple[tuple[str, Any], ...]

# Changing either set would change the keys of existing cache files. A setting need not be in one to be covered.
_COMPILE_TIME = {
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_use_shardy_partitioner",
}
_LATE = {"jax_default_device", "jax_enable_pgle", "jax_enable_x64", "jax_xla_profile_version", "mesh"}
# Debugging aids. They are for the user's code, and would make the workbench's print, raise or run eagerly.
_DEBUGGING = {
    "eager_constant_folding": False,
    "jax_debug_infs": False,
    "jax_debug_key_reuse": False,
    "jax_debug_nans": False,
    "jax_disable_jit": False,
    "jax_explain_cache_misses": False,
    "jax_log_compiles": False,
    "jax_no_tracing": False,
}
# These change messages, checks, source locations or JAX's own cache; or only which devices there are.
_HARMLESS = re.compile(
    r"jax_(log_|logging_|debug_|dump_|transfer_guard|persistent_cache_|cross_host_|mtls_|export_"
    r"|captured_constants_|traceback_|tracer_error_|pprint_|distributed_|cpu_get_|\w+_visible_devices"
    r"|(enable_compilation_cache|raise_persistent_cache_errors|enable_checks|check_tracer_leaks|thread_guard"
    r"|array_garbage_collection_guard|include_full_tracebacks_in_locations|include_debug_info_in_dumps"
    r"|source_url_schema|send_traceback_to_runtime|compiler_detailed_logging_min_ops|pallas_verbose_errors"
    r"|pgle_profiling_runs|legacy_prng_key|platforms|platform_name|num_cpu_devices|pjrt_client_create_options"
    r"|share_binary_between_hosts(_timeout_ms)?|remove_custom_partitioning_ptr_from_cache_key"
    r"|cpu_collectives_implementation"
    r"|cpu_enable_async_dispatch|compilation_cache_(dir|max_size|include_metadata_in_key|check_contents))$)"
)
# As in `bool_state(name='jax_a', default=True` and `bool_flag('jax_b', bool_env('JAX_B', False)`.
_DEFINITION = re.compile(
    r"""_(?:state|flag)\(\s*(?:name=)?['"](\w+)['"],\s*(?:enum_values=[^\])]*[\])],\s*)?(?:default=)?"""
    r"""(?:[\w.]+_env\(\s*['"]\w+['"],\s*)?(True|False|None|-?\d+|'\w*'|"\w*")\s*[,)]"""
)

config, compiler, mesh_lib = private.config, private.compiler, private.mesh
_IS_SUPPORTED = not private.missing(private.Feature.PROGRAMS)
"""Whether this JAX has the names that this module reads. If not, nothing asks for a key, and it only has to import."""

# Only the settings that `config` itself defines: importing Pallas adds more, and must not change a key.
_STATES = {
    getattr(s, "name", None) or s._name: s
    for s in vars(config).values()
    if _IS_SUPPORTED and isinstance(s, private.State)
}


def _is_in_trace_key(state: Any) -> bool:
    """Whether a setting is in JAX's key for traces. Not every JAX lists those, so set a marker and look for it."""
    before, marker = state.get_local(), object()
    state.set_local(marker)
    try:
        return any(part is marker for part in config.trace_context())
    finally:
        state.set_local(before)


_IN_TRACE_KEY = {name for name, state in _STATES.items() if _is_in_trace_key(state)}
if private.dispatch_cache_setting is None:
    _IN_TRACE_KEY.discard("jax_pgle_profiling_runs")  # `fresh_traces` borrows it.
_RELEVANT = sorted((_STATES.keys() & {*_IN_TRACE_KEY, *_COMPILE_TIME}) - _DEBUGGING.keys())
_fresh_numbers = itertools.count(10**6)


_REGISTERED: dict[str, Any] = private.all_settings if _IS_SUPPORTED else {}
"""Every setting by name. A `State` can be set for one thread, and a `Flag` only for the whole process."""


def _counts(name: str) -> bool:
    """Whether a setting counts towards a key."""
    return name not in _DEBUGGING and not _HARMLESS.match(name)


def _process_getter(setting: Any) -> Callable[[], Any]:
    """A function that reads a setting's value for the whole process."""
    return setting.get_global if isinstance(setting, private.State) else functools.partial(getattr, setting, "value")


@functools.cache
def _declared_defaults() -> dict[str, Any]:
    """The defaults in JAX's source. JAX itself forgets one once the environment or `config.update` replaces it."""
    return {name: ast.literal_eval(value) for name, value in _DEFINITION.findall(_source())}


def _source() -> str:
    try:
        return inspect.getsource(config) + inspect.getsource(compiler)
    except OSError:
        return ""


@functools.cache
def default(name: str) -> Any:
    """A setting's declared default, or failing that its value when first seen. None if there is no such setting."""
    return _declared_defaults().get(name, _process_getter(_REGISTERED[name])()) if name in _REGISTERED else None


_value_of = operator.attrgetter("value")


class _OtherSettings:
    """The settings that count only when they are changed. Each lookup checks them, so that takes no Python loop."""

    def __init__(self) -> None:
        names = filter(_counts, sorted(_REGISTERED.keys() - set(_RELEVANT)))
        self.all = [(name, _REGISTERED[name], default(name)) for name in names]
        """The name, object and default of each."""
        self._defaults = [usual for _, _, usual in self.all]
        self._process_getters = [_process_getter(setting) for _, setting, _ in self.all]
        self._states = [setting for _, setting, _ in self.all if isinstance(setting, private.State)]
        self._state_defaults = [usual for _, setting, usual in self.all if isinstance(setting, private.State)]

    def are_usual_in_process(self) -> bool:
        return [*map(operator.call, self._process_getters)] == self._defaults

    def are_usual_in_thread(self) -> bool:
        return [*map(_value_of, self._states)] == self._state_defaults


@functools.lru_cache(maxsize=1)
def _other_settings(registered: int) -> _OtherSettings:
    """`registered` is the number of settings, which an import can raise."""
    return _OtherSettings()


_RELEVANT_STATES = [_STATES[name] for name in _RELEVANT]


def current() -> Settings:
    """The settings of this thread that can change an executable. `process_wide` has the rest."""
    always = (*zip(_RELEVANT, map(_value_of, _RELEVANT_STATES), strict=True), ("mesh", current_mesh()))
    others = _other_settings(len(_REGISTERED))
    if others.are_usual_in_thread() and others.are_usual_in_process():
        return always
    changed = (
        (name, value)
        for name, state, usual in others.all
        if isinstance(state, private.State)
        and isinstance(value := state.value, Hashable)
        and not value == usual == state.get_global()
    )
    return (*always, *changed)


def process_wide() -> dict[str, Any]:
    """The settings that were changed for the whole process, and so apply to any compile that starts now."""
    others = _other_settings(len(_REGISTERED))
    if others.are_usual_in_process():
        return {}
    return {name: value for name, setting, usual in others.all if (value := _process_getter(setting)()) != usual}


def without_known_default() -> dict[str, Any]:
    """The settings that a key takes to be at their default, though another process may have another default."""
    others = _other_settings(len(_REGISTERED))
    return {name: usual for name, _, usual in others.all if name not in _declared_defaults()}


@functools.cache
def _only_in_trace_key() -> list[str]:
    """The settings that JAX's tracing keys on and its dispatcher does not. Only their definitions say which."""
    statements = re.split(r"\n(?=\w)", _source())
    definitions = (text for text in statements if not re.search("include_in_jit_key=True|_hook=", text))
    names = {name for text in definitions for name, _ in _DEFINITION.findall(text)}
    return sorted(names & _IN_TRACE_KEY - _DEBUGGING.keys())


def ignored_when_warm() -> dict[str, Any]:
    """The settings that change a function's trace, but that a warm call of the function does not look at."""
    return {name: _STATES[name].value for name in _only_in_trace_key()}


def compile_options() -> bytes:
    """The serialised options that JAX would now give to XLA. They include the `XLA_FLAGS` that are in force."""
    with private.enable_compilation_cache(False):  # Or they would have the path of JAX's own cache.
        return compiler.get_compile_options(1, 1, detailed_logging=False).SerializeAsString()


def read_by_compiler() -> dict[str, Any]:
    """The changed settings that JAX looks at between lowering and compiling, some of them after `compile_options`."""
    values = {name: _REGISTERED[name].value for name in sorted(_READ_BY_COMPILER - set(_RELEVANT))}
    return {name: value for name, value in values.items() if value != default(name)}


def has_started() -> bool:
    """Whether JAX has made its clients, which read their environment variables then."""
    return private.backends_are_initialised()


def after_lowering(settings: Settings) -> Settings:
    """The settings among these that still matter once a program is StableHLO."""
    return tuple((name, value) for name, value in settings if name in _COMPILE_TIME or name in _LATE)


def when_calling(settings: Settings) -> Settings:
    """The settings among these that decide how an executable reads its arguments."""
    return tuple((name, value) for name, value in settings if name == "jax_enable_x64")


def _read_by(function: Any) -> list[Any]:
    """The settings that a function's code refers to."""
    scope = {**vars(config), **function.__globals__}
    found = (scope.get(name) for name in function.__code__.co_names)
    return [item for item in found if isinstance(item, (private.State, config.Flag)) and _counts(item._name)]


_READ_BY_COMPILER = {
    setting._name
    for function in vars(compiler).values()
    if _IS_SUPPORTED and inspect.isfunction(function) and function.__module__ == compiler.__name__
    for setting in _read_by(inspect.unwrap(function))
} & _REGISTERED.keys()
_UNSEEN = sorted({*_READ_BY_COMPILER, "jax_debug_nans", "jax_debug_infs"} - _IN_TRACE_KEY)

unseen_by_dispatch: Callable[[], object] = (
    functools.partial(
        operator.attrgetter(*(f"{name}.value" for name in _UNSEEN)),
        types.SimpleNamespace(**{name: _REGISTERED[name] for name in _UNSEEN}),
    )
    if _IS_SUPPORTED and _UNSEEN
    else tuple
)
"""The values of the settings that matter to a call, and that JAX's dispatcher ignores. Each warm call reads them."""


def current_mesh() -> Any | None:
    mesh = mesh_lib.get_concrete_mesh()
    return None if mesh.empty else mesh


def whole_program() -> dict[str, Any]:
    """The settings now in force that a whole program needs as soon as one of its ops ran under them."""
    needed: dict[str, Any] = {"jax_enable_x64": True} if config.enable_x64.value else {}
    if private.concrete_mesh_setting.value is not None and (mesh := current_mesh()) is not None:
        needed["mesh"] = mesh
    return needed


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Put settings in force for this thread."""
    with contextlib.ExitStack() as stack:
        for name, value in settings:
            if name == "mesh":
                if value != current_mesh():
                    concrete = mesh_lib.empty_concrete_mesh if value is None else value
                    abstract = mesh_lib.empty_abstract_mesh if value is None else value.abstract_mesh
                    _swap(stack, private.concrete_mesh_setting, concrete)
                    _swap(stack, private.abstract_mesh_setting, abstract)
            elif (state := _STATES[name] if name in _STATES else _REGISTERED[name]).value != value:
                _swap(stack, state, value)
        yield


def _swap(stack: contextlib.ExitStack, state: Any, value: Any) -> None:
    if getattr(state, "_update_thread_local_hook", None) is not None:
        stack.enter_context(state(value))  # In 0.7, the dispatcher has a copy of some settings.
    else:
        stack.callback(state.set_local, state.get_local())
        state.set_local(value)


def fresh_traces() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A function that gives a context in which JAX has caches of its own, empty at first and used nowhere else.

    It changes a setting that is in every cache's key. Clearing the caches would change what the notebook computes.
    """
    if private.dispatch_cache_setting is None:
        return functools.partial(config.pgle_profiling_runs, next(_fresh_numbers))
    return functools.partial(private.dispatch_cache_setting, private.DispatchCache(capacity=1024))


class _Work(threading.local):
    is_own = False


_work = _Work()


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Mark what JAX compiles on this thread as the workbench's work, and not the user's."""
    was_own, _work.is_own = _work.is_own, True
    try:
        yield
    finally:
        _work.is_own = was_own


def is_own_work() -> bool:
    return _work.is_own


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A context for running the user's code again, unseen by any recorder or watch."""
    with jax.core.eval_context(), own_work():
        yield


def traceable() -> contextlib.AbstractContextManager[None]:
    """A context for tracing the user's function: `disable_jit` would unroll its loops, or refuse its branches."""
    return applied((("jax_disable_jit", False),))


@contextlib.contextmanager
def without_recording() -> Iterator[None]:
    """A context for the workbench's own JAX work, unseen by any recorder, transformation or debugging aid."""
    with unobserved(), applied(tuple(_DEBUGGING.items())), jax.transfer_guard("allow"):
        yield
