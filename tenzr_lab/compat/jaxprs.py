"""Reading, rewriting and re-binding jaxprs.

In jax 0.10 a `ClosedJaxpr` pairs a `Jaxpr` with its constants; in 0.12 they are one class.
"""

import contextlib
import enum
import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, Mesh, Sharding

from tenzr_lab import memos
from tenzr_lab.compat import private
from tenzr_lab.compat.arrays import is_array_type
from tenzr_lab.compat.sources import JAX_FOLDER, is_jax_file

Jaxpr = Any
ClosedJaxpr = getattr(core, "ClosedJaxpr", core.Jaxpr)
_JAXPRS = (core.Jaxpr, ClosedJaxpr)

PRINTS = frozenset({"debug_print", "debug_callback", "inspect_sharding"})
_CALLBACKS = PRINTS | {"pure_callback", "io_callback", "buffer_callback"}
# Effects that stay inside a program, and so may be repeated.
_INTERNAL_EFFECTS = {
    "AccumEffect",
    "InternalMutableArrayEffect",
    "NamedAxisEffect",
    "NoDCEEffect",
    "ReadEffect",
    "WriteEffect",
}
_TRANSPARENT = {"custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"}


class Call(NamedTuple):
    """A primitive with its parameters, and the per-equation settings that it was bound under."""

    primitive: Any
    params: Mapping[str, Any]
    context: Any
    was_in_context: bool = False
    """In 0.10, being inside an equation's context, even one with the usual settings, is part of the key of
    JAX's caches. A replay must do as the real call did, or warm ops compile again."""
    donated_before: tuple[bool, ...] = ()
    """If `without_donation` made this call of `jit`: for each of its last operands, whether the original donated it."""

    def bind(self, args: Sequence[Any]) -> Sequence[Any]:
        """Run the primitive, or stage it if a trace is current."""
        given = self.params
        if given.get("compiler_options_kvs") and private.trace_ctx.trace is not private.eval_trace:
            given = {**given, "compiler_options_kvs": ()}  # Only the outermost `jit` can have them.
        params = self.primitive.get_bind_params(given)
        if type(params) is tuple:  # In 0.7, with the functions that go before the arguments.
            args, params = [*params[0], *args], params[1]
        is_needed = self.was_in_context or self.context != current_context()
        with self.context.manager if is_needed else contextlib.nullcontext():
            results = self.primitive.bind(*args, **params)
        return results if self.primitive.multiple_results else (results,)

    def on(self, *args: Any) -> list[Any]:
        """Like `bind`, but with one argument per operand, so that it can be given to `jax.jit`."""
        return list(self.bind(args))


def current_context() -> Any:
    """The per-equation settings now in force."""
    if _context_reads_settings():
        return private.JaxprEqnContext()
    return private.JaxprEqnContext(
        private.compute_type.value, jax.config.jax_threefry_partitionable, private.current_xla_metadata()
    )


@functools.cache
def _context_reads_settings() -> bool:
    """Whether a new context reads the settings by itself. Older releases must be handed them."""
    return not inspect.signature(private.JaxprEqnContext).parameters


def current_call(primitive: Any, params: Mapping[str, Any]) -> Call:
    """A call under the settings now in force."""
    mesh = private.mesh_of_context
    return Call(primitive, params, current_context(), mesh is not None and mesh.value is not None)


def call_of(equation: Any) -> Call:
    return Call(equation.primitive, equation.params, equation.ctx)


def traceback_of(equation: Any) -> Any:
    return equation.source_info.traceback


def context_settings(context: Any) -> dict[str, Any]:
    """The per-equation settings, by name."""
    names = [name for name in context.__slots__ if name not in ("configs", "__weakref__")]
    settings = {name: getattr(context, name) for name in names}
    if hasattr(context, "configs"):
        settings.update(zip(private.context_setting_names(), context.configs, strict=True))
    return settings


def is_jaxpr(value: object) -> bool:
    return isinstance(value, _JAXPRS)


def is_literal(atom: object) -> bool:
    return type(atom) is core.Literal


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """The plain jaxpr inside a `ClosedJaxpr`. Any other jaxpr is returned as it is."""
    return jaxpr if type(jaxpr) is core.Jaxpr else jaxpr.jaxpr


def constants(jaxpr: Jaxpr) -> list[tuple[Any, Any]]:
    """Each constant's variable and value."""
    return list(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))


def holds(jaxpr: Jaxpr, test: Callable[[Any], bool]) -> bool:
    """Whether a test is true of any constant or literal, at any depth."""
    for body in _walk(jaxpr):
        atoms = itertools.chain(body.outvars, *(equation.invars for equation in body.eqns))
        values = [*(value for _, value in constants(body)), *(atom.val for atom in atoms if is_literal(atom))]
        if any(map(test, values)):
            return True
    return False


def all_equations(*jaxprs: Jaxpr) -> Iterator[Any]:
    """The equations of these jaxprs and of those inside them, at any depth and in no fixed order."""
    return (equation for body in _walk(*jaxprs) for equation in body.eqns)


def _walk(*jaxprs: Jaxpr) -> Iterator[Jaxpr]:
    """These jaxprs and all those inside them, each once."""
    pending, seen = list(jaxprs), set()
    while pending:
        if (body := pending.pop()) not in seen:
            seen.add(body)
            yield body
            for equation in body.eqns:
                pending += nested(equation.params)


def parameters(jaxpr: Jaxpr) -> list[Any]:
    """The variables that a caller supplies."""
    return [*jaxpr.constvars[len(getattr(jaxpr, "consts", ())) :], *jaxpr.invars]


def function_name(jaxpr: Jaxpr) -> str:
    return jaxpr.debug_info.func_name or "body"


def argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    return jaxpr.debug_info.arg_names or ()


def result_names(jaxpr: Jaxpr) -> Sequence[str]:
    return jaxpr.debug_info.result_paths or ()


def function_file(jaxpr: Jaxpr) -> str:
    """The file that defines the traced function; JAX's folder if that is not known."""
    return jaxpr.debug_info.func_filename or JAX_FOLDER


def is_jitted_by_user(call: Call) -> bool:
    """Whether this calls a function that the user or a library jitted, and not one of JAX's such as `jnp.sort`."""
    return call.primitive.name == "jit" and not is_jax_file(function_file(call.params["jaxpr"]))


def evaluate(jaxpr: Jaxpr, consts: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
    """Bind a closed jaxpr's equations, with other constants."""
    return jax.core.eval_jaxpr(opened(jaxpr), consts, *args)


def nested(params: Mapping[str, Any]) -> list[Jaxpr]:
    """The jaxprs among a primitive's parameters."""
    if "in_layouts" in params and "jaxpr" in params:  # A `jit`, whose other parameters are long tuples.
        return [params["jaxpr"]]
    found = []
    for value in params.values():
        if isinstance(value, _JAXPRS):
            found.append(value)
        elif isinstance(value, tuple):
            found += [item for item in value if isinstance(item, _JAXPRS)]
    return found


def map_nested(params: Mapping[str, Any], change: Callable[[Jaxpr], Jaxpr]) -> Mapping[str, Any]:
    """The parameters with `change` applied to each jaxpr in turn. If none changes, the same object comes back."""
    old = nested(params)
    new = [*map(change, old)]
    if all(map(operator.is_, old, new)):
        return params
    if old == [params.get("jaxpr")]:  # The usual case, which needs no search.
        return {**params, "jaxpr": new[0]}
    remaining, changed = iter(new), dict(params)
    for name, value in params.items():
        if is_jaxpr(value):
            changed[name] = next(remaining)
        elif isinstance(value, tuple) and any(map(is_jaxpr, value)):
            make = getattr(value, "_make", tuple)  # A linear solve keeps its jaxprs in a named tuple.
            changed[name] = make(next(remaining) if is_jaxpr(item) else item for item in value)
    return changed


def map_bodies(call: Call, change: Callable[[Jaxpr], Jaxpr]) -> Call:
    """The call with `change` applied to each of its bodies. If none changes, the same object comes back."""
    params = map_nested(call.params, change)
    return call if params is call.params else Call(call.primitive, params, *call[2:])


def rebuilt(old: Jaxpr, consts: Sequence[Any], **parts: Any) -> Jaxpr:
    """A new jaxpr like `old`, with these values for its constants and with other parts, such as `eqns`."""
    parts.setdefault("debug_info", old.debug_info)
    if ClosedJaxpr is core.Jaxpr:
        return old.replace(consts=consts, **parts)
    new = opened(old).replace(**parts)
    return ClosedJaxpr(new, list(consts)) if isinstance(old, ClosedJaxpr) else new


def inlined(call: Call) -> Jaxpr | None:
    """The body of a call that `jax.jit` would inline, as it does most of `jnp`'s functions; None for any other call."""
    name, params = call.primitive.name, call.params
    if name in _TRANSPARENT:
        return params["call_jaxpr"]
    if name != "jit":
        return None
    # A bool in 0.10, an enum in 0.12.
    early = params["inline"] is True or getattr(params["inline"], "name", "") == "JAX_EARLY"
    return params["jaxpr"] if early and asks_for_nothing(call) else None


def asks_for_nothing(call: Call) -> bool:
    """Whether a call of `jit` leaves shardings, layouts and the compiler's options to JAX."""
    params = call.params
    placed = any(s is not private.UNSPECIFIED for s in (*params["in_shardings"], *params["out_shardings"]))
    laid_out = any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    return not (placed or laid_out or params["compiler_options_kvs"])


def compiler_options(call: Call) -> dict[str, Any]:
    """The compiler options that a call of `jit` asks for."""
    return dict(call.params.get("compiler_options_kvs", ()))


def is_simple(call: Call) -> bool:
    """Whether every call of this primitive surely has no body and no effect, and leaves its operands alone."""
    may_have_body = nested(call.params) or any("jaxpr" in name for name in call.params)
    return _has_no_effect(call.primitive) and not may_have_body and call.primitive.name != "device_put"


_FIXED = (type(None), int, str, np.integer, np.dtype, enum.Enum, Sharding, Mesh, AbstractMesh, *_JAXPRS)


def has_fixed_params(call: Call) -> bool:
    """Whether a call's parameters are immutable and safe to compare by `==`. Floats are not: `0.0 == -0.0`."""

    def is_fixed(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_fixed, value))
        return isinstance(value, _FIXED) or value is private.UNSPECIFIED

    return not compiler_options(call) and all(map(is_fixed, call.params.values()))


def with_body(call: Call, jaxpr: Jaxpr) -> Call:
    """A call of `jit` with another jaxpr of the same types."""
    return Call(call.primitive, {**call.params, "jaxpr": jaxpr}, *call[2:])


def is_self_contained(jaxpr: Jaxpr) -> bool:
    """Whether a function has no effect and no constants of its own, and takes only arrays."""
    return not jaxpr.effects and not jaxpr.consts and all(map(is_array_type, jaxpr.in_avals))


def _has_no_effect(primitive: Any) -> bool:
    return primitive.name not in _CALLBACKS and "_effect_free" in getattr(primitive.abstract_eval, "__qualname__", "")


def reaches_outside(call: Call, avals: Sequence[Any]) -> bool:
    """Whether the primitive itself, not one nested in it, calls Python or has an effect."""
    if call.primitive.name in _CALLBACKS:
        return True
    if _has_no_effect(call.primitive) or nested(call.params):
        return False
    try:
        return has_outside_effect(call.primitive.abstract_eval(*avals, **call.params)[1])
    except NotImplementedError:
        return False  # Without the rule it cannot be staged either, so it is never run again.


def equation_reaches_outside(equation: Any) -> bool:
    """Like `reaches_outside`, for an equation of a jaxpr, which knows its effects."""
    if equation.primitive.name in _CALLBACKS:
        return True
    return has_outside_effect(equation.effects) and not nested(equation.params)


def has_outside_effect(effects: Any) -> bool:
    return any(type(effect).__name__ not in _INTERNAL_EFFECTS for effect in effects)


def has_prints(jaxpr: Jaxpr) -> bool:
    return any(map(is_print_effect, jaxpr.effects))


def prints(call: Call) -> bool:
    """Whether there is a debug print or callback anywhere inside a call."""
    return any(map(has_prints, nested(call.params)))


def is_print_effect(effect: Any) -> bool:
    return type(effect).__name__.endswith("DebugEffect")


def closes_over_ref(call: Call) -> bool:
    return any(isinstance(value, jax.Ref) for jaxpr in nested(call.params) for _, value in constants(jaxpr))


def donates(call: Call) -> bool:
    if call.primitive.name == "device_put":
        return any(semantics.name == "DONATE_INPUT" for semantics in call.params["copy_semantics"])
    return any(call.params.get("donated_invars", ()))


def donated(call: Call, args: Sequence[Any]) -> list[Any]:
    """The arguments that a call will delete."""
    if not donates(call):
        return []
    return list(itertools.compress(args, call.params.get("donated_invars", [True] * len(args))))


def donated_positions(call: Call) -> list[int]:
    """The positions of the operands that a call of `jit` donates, or donated before `without_donation`."""
    flags = call.donated_before or call.params["donated_invars"]
    first = len(call.params["donated_invars"]) - len(flags)  # `hoist_constants` may have put operands in front.
    return [index for index, is_donated in enumerate(flags, first) if is_donated]


def without_donation(call: Call) -> Call:
    if not donates(call):
        return call
    if call.primitive.name == "device_put":
        kinds = call.params["copy_semantics"]
        change = {"copy_semantics": (type(kinds[0]).ALWAYS_COPY,) * len(kinds)}
    else:
        call = call._replace(donated_before=tuple(call.params["donated_invars"]))
        change = {"donated_invars": (False,) * len(call.donated_before)}
    return call._replace(params={**call.params, **change})


def with_donation(call: Call, donated: Sequence[bool]) -> Call:
    """A call of `jit` that donates these operands."""
    return call._replace(params={**call.params, "donated_invars": tuple(donated)})


def hoist_constants(call: Call, wanted: Callable[[Any], bool]) -> tuple[Call, list[Any]]:
    """Turn some of the arrays that a jitted function closes over into its leading arguments."""
    if call.primitive.name != "jit" or not any(map(wanted, call.params["jaxpr"].consts)):
        return call, []
    params, old = dict(call.params), call.params["jaxpr"]
    moved = [pair for pair in constants(old) if wanted(pair[1])]
    kept = [pair for pair in constants(old) if not wanted(pair[1])]
    invars = [*(var for var, _ in moved), *old.invars]
    info = old.debug_info.with_unknown_names()
    values, constvars = [value for _, value in kept], [var for var, _ in kept]
    params["jaxpr"] = rebuilt(old, values, constvars=constvars, invars=invars, debug_info=info)
    for name, filler in (("in_shardings", private.UNSPECIFIED), ("in_layouts", None), ("donated_invars", False)):
        params[name] = (filler,) * len(moved) + tuple(params[name])
    return call._replace(params=params), [value for _, value in moved]


_originals: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def original_number(jaxpr: Jaxpr) -> int:
    """A number that a jaxpr shares only with its copies."""
    return _originals.setdefault(jaxpr, next(_numbers))


def as_copy_of(old: Jaxpr, new: Jaxpr) -> Jaxpr:
    """Give `new` the `original_number` of `old`, and return it."""
    _originals[new] = original_number(old)
    return new


@memos.by_identity
def _pruned(old: Jaxpr) -> tuple[Jaxpr | None, list[bool]]:
    """The jaxpr without the inputs that it never reads, or None if it reads all; and which inputs it reads."""
    live, is_read = partial_eval.dce_jaxpr(opened(old), [True] * len(old.outvars))
    if all(is_read):
        return None, is_read
    parts = {name: getattr(live, name) for name in ("invars", "outvars", "eqns", "effects", "debug_info")}
    return as_copy_of(old, rebuilt(old, old.consts, **parts)), is_read


def without_unused(call: Call) -> tuple[Call, Sequence[bool]]:
    """A call of `jit` without the operands that it never reads, as JAX compiles it; and which operands are left."""
    jaxpr, is_read = _pruned(call.params["jaxpr"])
    if jaxpr is None or call.params["keep_unused"]:
        return call, [True] * len(is_read)
    params = {**call.params, "jaxpr": jaxpr}
    for name in ("in_shardings", "in_layouts", "donated_invars"):
        params[name] = tuple(itertools.compress(params[name], is_read))
    last_are_read = is_read[len(is_read) - len(call.donated_before) :]
    donated = tuple(itertools.compress(call.donated_before, last_are_read))
    return call._replace(params=params, donated_before=donated), is_read


def lowered_form(jaxpr: Jaxpr) -> Jaxpr:
    """A traced jaxpr with JAX's high-level primitives expanded, as they are before lowering."""
    return private.lower_jaxpr(jaxpr) if opened(jaxpr).is_high else jaxpr
