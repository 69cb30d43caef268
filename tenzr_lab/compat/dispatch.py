"""Jitted functions: what they wrap, and JAX's C++ dispatcher with the workbench's executables behind it.

Working out an argument signature in Python costs several times a warm `jax.jit` call. The dispatcher does it
natively, and asks a callback only for a signature that it has not seen.
"""

import contextlib
import copy
import dataclasses
import gc
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.extend.core import primitives

from tenzr_lab import memos
from tenzr_lab.compat import arrays, jaxprs, private, settings
from tenzr_lab.compat.sources import is_internal, is_jax_file, is_own_file, stack


@dataclasses.dataclass(frozen=True)
class Invocation:
    """One call of a jitted function, traced but not run."""

    call: jaxprs.Call
    arguments: Sequence[Any]
    names: Sequence[str]
    out_tree: Any

    @property
    def jaxpr(self) -> jaxprs.Jaxpr:
        return self.call.params["jaxpr"]

    @property
    def keeps_unused(self) -> bool:
        return self.call.params["keep_unused"]

    @property
    def donated(self) -> Sequence[bool]:
        return self.call.params["donated_invars"]

    @property
    def compiler_options(self) -> dict[str, Any]:
        return jaxprs.compiler_options(self.call)

    @property
    def has_only_arrays(self) -> bool:
        """Whether the call involves no ref, no tracer and no type that a library defines, not even by closure."""
        values = (*self.arguments, *(value for _, value in jaxprs.constants(self.jaxpr)))
        if any(isinstance(value, (jax.core.Tracer, jax.Ref)) for value in values):
            return False
        return all(map(arrays.is_array_type, (*self.jaxpr.in_avals, *self.jaxpr.out_avals)))

    def formats(self, side: str) -> list[Any]:
        """The sharding and layout that the call asks for on each leaf. `side` is `"in"` or `"out"`."""
        shardings = [None if s is private.UNSPECIFIED else s for s in self.call.params[f"{side}_shardings"]]
        pairs = zip(self.call.params[f"{side}_layouts"], shardings, strict=True)
        return [sharding if layout is None else Format(layout, sharding) for layout, sharding in pairs]


def invocation(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
    """Trace through JAX's own caches, so that the function is traced exactly when `jax.jit` would trace it."""
    traced, arguments = private.infer_params(jitted._fun, jitted._jit_info, args, kwargs)
    call = jaxprs.current_call(primitives.jit_p, traced.params)
    return Invocation(call, arguments, traced.arg_names or ("",) * len(arguments), traced.out_tree)


def staged(jitted: Any, *args: Any) -> tuple[jaxprs.Call, list[Any]] | None:
    """The call that `jitted(*args)` would make, and its arguments; or None if JAX cannot stage it."""
    try:
        with settings.without_recording():
            found = invocation(jitted, args, {})
    except Exception:  # noqa: BLE001 (JAX's refusals have no common type)
        return None
    return (found.call, list(found.arguments)) if found.has_only_arrays else None


def dispatcher(jitted: Any, on_miss: Callable[..., tuple[Any, Any]]) -> Any:
    """A callable that treats arguments as `jitted` does. `on_miss` returns the result and a `shortcut` or None."""
    info = jitted._jit_info

    def cache_miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        return *on_miss(*args, **kwargs), False

    def without_jit(*args: Any, **kwargs: Any) -> Any:
        return on_miss(*args, **kwargs)[0]

    keys = private.DispatchKeys(donate_argnums=info.donate_argnums, donate_argnames=info.donate_argnames)
    # JAX's shared cache, so that `jax.clear_caches()` reaches it. Entries are keyed on `without_jit`.
    cache = private.dispatch_cache(keys.contains_explicit_attributes)
    static = info.static_argnums, info.static_argnames
    return private.make_dispatcher(
        "tz.jit", without_jit, cache_miss, *static, keys, private.dispatch_registry, private.shard_argument, cache
    )


def shortcut(compiled: Any, kept: Sequence[bool], outputs: Sequence[Any], result: Any) -> Any | None:
    """The data that lets the dispatcher run `compiled` by itself next time, and return a pytree like `result`."""
    is_at_top_level = private.dispatch_trace_key.value is private.eval_trace._weakref
    if not isinstance(compiled, jax.stages.Compiled) or not is_at_top_level:
        return None
    executable = compiled._executable
    hidden = compiled._params.const_args
    constants = executable.shard_const_args(hidden) if hasattr(executable, "shard_const_args") else hidden
    # Releases differ in which of these arguments `fastpath_data` takes.
    known = {
        "executable": executable,
        "out_tree": jax.tree.structure([0] * len(outputs)),
        "out_flat": outputs,
        "const_args": constants,
        **dict.fromkeys(("args_flat", "effects", "consts_for_constvars"), ()),
        **dict.fromkeys(("abstracted_axes", "pgle_profiler")),
    }
    code = private.fastpath_data.__code__
    data = private.fastpath_data(*(known[name] for name in code.co_varnames[: code.co_argcount]))
    leaves, result_tree = private.dispatch_registry.flatten(result)
    if data is None or len(leaves) != len(outputs):
        return None
    return data._replace(out_pytree_def=result_tree, kept_var_bitvec=[*[True] * len(constants), *kept])


def forget_signatures(dispatch: Any) -> None:
    dispatch._clear_cache()


def wants_plain_jit() -> bool:
    """Whether a debugging mode is on that only `jax.jit` itself can serve."""
    config = jax.config
    return bool(config.jax_disable_jit or config.jax_debug_key_reuse or config.jax_debug_nans or config.jax_debug_infs)


_JITTED = type(jax.jit(abs))
_JITTING_PACKAGES = ("tenzr_lab", "flax", "equinox")  # For `tz.jit`, `nnx.jit` and `equinox.filter_jit`.
# The closures that `grad`, `vmap`, `jacfwd`, `checkpoint` and similar transformations return.
_TRANSFORMED = frozenset(
    {"reraise_with_filtered_traceback", "grad_f", "grad_f_aux", "value_and_grad_f", "vmap_f", "jacfun", "fun_remat"}
)


def wrapped_functions(value: Any) -> list[Any] | None:
    """Every function that a transformed function can call, or None if `value` is not one."""
    kind = type(value)
    if kind is _JITTED and hasattr(value, "_fun"):
        return [value._fun]
    if kind is jax.custom_jvp:
        return [value.fun, value.jvp]
    if kind is jax.custom_vjp:
        return [value.fun, value.fwd, value.bwd]
    if kind is types.FunctionType and is_jax_file(value.__code__.co_filename):
        if value.__code__.co_name not in _TRANSFORMED:
            return None
        functions = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # An empty cell.
                if callable(cell.cell_contents):
                    functions.append(cell.cell_contents)
        return functions
    return None


def is_jitted(value: Any) -> bool:
    """Whether a value is what `jax.jit` returns."""
    return type(value) is _JITTED


def jitted_like(jitted: Any, function: Callable[..., Any]) -> Any:
    """Another function, jitted with a copy of the same options. `as_called` knows a function by its options."""
    return remember(private.pjit._cpp_pjit(function, copy.copy(jitted._jit_info)))


# An observed call misses the dispatcher, which keys on the current trace. Behind it are JAX's other caches, and those
# can answer differently: the dispatcher ignores some settings, and holds on to closed-over NumPy data as it first was.
# So the observer makes the call again at top level, through the very function that the user called.

_functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By the `id` of their options.
_not_found = memos.Table[object](1024)  # The options whose function a search of the heap did not find, by `id`.
# Not `memos.by_identity`: the recorder reads this on each call, and the answer needs more than the jaxpr.
_is_plain_tree: weakref.WeakKeyDictionary[jaxprs.Jaxpr, bool] = weakref.WeakKeyDictionary()
_RUNNERS = private.frame_names(private.run_jit)
_BINDING = frozenset({"bind", "_true_bind", "bind_with_trace"})


def remember(jitted: Any) -> Any:
    """Note a new jitted function, which saves searching the heap for it."""
    _functions[id(jitted._jit_info)] = jitted
    return jitted


def as_called(frame: types.FrameType | None) -> Callable[[], list[Any]] | None:
    """If this frame binds `jit` for a direct call of a jitted function, a function that repeats that call.

    Its results are flat. For any other frame, None.
    """
    while frame is not None and (frame.f_code.co_name in _BINDING or is_own_file(frame.f_code.co_filename)):
        frame = frame.f_back
    if frame is None or frame.f_back is None or frame.f_code.co_name not in _RUNNERS:
        return None
    local, jitted = frame.f_locals, _function_with(frame.f_back.f_locals["jit_info"])
    args, kwargs, traced = local["args"], local["kwargs"], local["p"]
    if jitted is None or not (traced.out_tree.num_nodes == 1 or _survives_flattening(traced)):
        return None
    return lambda: jax.tree.leaves(jitted(*args, **kwargs))


def function_being_called() -> Any | None:
    """The jitted function whose call is being observed, if the call came straight from one."""
    for frame in stack():
        if not is_internal(frame.f_code.co_filename):
            break
        if frame.f_back is not None and frame.f_code.co_name in _RUNNERS:
            return _function_with(frame.f_back.f_locals["jit_info"])
    return None


def _function_with(options: object) -> Any | None:
    """The jitted function with these very options. No frame holds it, and a new one need not share its cache."""
    if id(options) not in _functions and _not_found.get(id(options)) is None:
        for found in gc.get_referrers(_JITTED):
            if is_jitted(found) and hasattr(found, "_jit_info"):
                remember(found)
        if id(options) not in _functions:  # `gc.freeze` hides it.
            _not_found.put(id(options), options)
    return _functions.get(id(options))


def _survives_flattening(traced: Any) -> bool:
    """Whether the result's leaves are the call's outputs. A pytree class may compute something in its constructor."""
    if (known := _is_plain_tree.get(jaxpr := traced.params["jaxpr"])) is None:
        marks = [object() for _ in range(traced.out_tree.num_leaves)]
        try:
            known = [*map(id, jax.tree.leaves(traced.out_tree.unflatten(marks)))] == [*map(id, marks)]
        except Exception:  # noqa: BLE001 (the user's class, given leaves that are no arrays)
            known = False
        _is_plain_tree[jaxpr] = known
    return known


def has_static_arguments(jitted: Any) -> bool:
    """Whether a jitted function takes static arguments. True if this JAX does not say."""
    info = getattr(jitted, "_jit_info", None)
    return bool(getattr(info, "static_argnums", True) or getattr(info, "static_argnames", True))


def keeps_its_trace(value: Any) -> bool:
    """Whether a function is traced once and then no longer looks at its globals."""
    if type(value) is types.FunctionType:
        return value.__code__.co_name == "fun_remat" and is_jax_file(value.__code__.co_filename)
    if not callable(value):
        return False
    # These packages cannot be imported here, so their classes are known by name. A user's `ColorJitter` is not one.
    return is_jitted(value) or any(
        "Jit" in kind.__name__ and str(kind.__module__).partition(".")[0] in _JITTING_PACKAGES
        for kind in type(value).__mro__
    )
