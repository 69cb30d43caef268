"""`tz.jit`: `jax.jit` through the visible cache."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax

from tenzr_lab import compilers
from tenzr_lab.cache.cache import Cache, ledger_of
from tenzr_lab.cache.lookup import Request, find_or_compile
from tenzr_lab.cache.store import Ticket
from tenzr_lab.capture import tracing
from tenzr_lab.compat import arrays, dispatch, features, observing, settings
from tenzr_lab.compat.private import UnsupportedJaxError
from tenzr_lab.compat.settings import unseen_by_dispatch
from tenzr_lab.compilers import job
from tenzr_lab.compilers.job import CompilerOptions
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.pipeline.session import get_cache

_FALLBACK = "tz.jit is plain jax.jit"


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    compiler: str = "xla",
    options: CompilerOptions | None = None,
    cache: Cache | None = None,
    **jax_jit_kwargs: Any,
) -> Any:
    """`jax.jit`, with its executables in the workbench's cache. Without `fn`, it returns a decorator.

    Each call is one lookup. Under `grad`, `vmap` or another `jit`, with a ref, or in a debugging mode such as
    `jax_debug_nans`, the call goes to `jax.jit` instead. So does every call on a JAX whose dispatcher the workbench
    cannot use, after one warning.

    Raises:
        CompileError: the compiler is unknown; or, on a call, it refuses the program or an option.
    """
    if fn is None:
        return functools.partial(jit, compiler=compiler, options=options, cache=cache, **jax_jit_kwargs)
    if not features.works(features.Feature.JIT):
        features.warn_once(features.Feature.JIT, _FALLBACK)
        return jax.jit(fn, **jax_jit_kwargs)
    return Jitted(fn, compiler, job.checked(options or {}), cache or get_cache(), jax_jit_kwargs)


class Jitted:
    """A function that `tz.jit` has wrapped. JAX's own fast dispatcher makes its warm calls."""

    # In slots, so that `functools.wraps` does not copy them to whatever wraps this function next.
    __slots__ = (
        *("_cache", "_compiler", "_dispatch", "_ledger", "_modes", "_name", "_options", "_plain", "_requests"),
        *("__dict__", "__weakref__"),
    )

    def __init__(
        self,
        fn: Callable[..., Any],
        compiler: str,
        options: CompilerOptions,
        cache: Cache,
        jax_jit_kwargs: dict[str, Any],
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._plain = jax.jit(fn, **jax_jit_kwargs)
        self._compiler, self._options, self._name = compilers.find(compiler), options, tracing.function_name(fn)
        self._cache, self._ledger = cache, ledger_of(cache)
        self._requests: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Request, list[bool]]]] = (
            weakref.WeakKeyDictionary()
        )
        self._dispatch = dispatch.dispatcher(self._plain, self._call_slowly)
        self._modes = unseen_by_dispatch()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if unseen_by_dispatch() != self._modes:
            self._modes = unseen_by_dispatch()
            self.forget()
        ticket, result = self._dispatch(*args, **kwargs).popitem()
        if ticket is not None and not self._ledger.warm_hit(ticket):
            self.forget()  # Another thread evicted the entry just as the dispatcher took it on.
        return result

    def _call_slowly(self, /, *args: Any, **kwargs: Any) -> tuple[dict[None, Any], Any]:
        """Make a call that the dispatcher does not know yet. Returns its result, and a shortcut for later calls.

        A result is wrapped in a dict. Its key is None here, and on a warm call the ticket of the cache's entry.
        """
        if observing.under_transformation() or dispatch.wants_plain_jit() or not features.works(features.Feature.JIT):
            return {None: self._plain(*args, **kwargs)}, None
        invocation = dispatch.invocation(self._plain, args, kwargs)
        if not invocation.has_only_arrays:
            return {None: self._plain(*args, **kwargs)}, None
        try:
            request, kept = self._request(invocation)
            entry, _ = find_or_compile(self._cache, request)
        except InvalidProgramError as error:
            # JAX's own error names the user's function and arguments, and is the one that callers catch.
            self._plain.lower(*args, **kwargs)
            if not isinstance(error.__cause__, AttributeError):
                raise
            return self._fall_back(self._plain(*args, **kwargs), error.__cause__)
        except (AttributeError, LookupError, TypeError, UnsupportedJaxError) as error:
            # A change inside JAX raises one of these. If the fault is the user's, `jax.jit` raises too.
            return self._fall_back(self._plain(*args, **kwargs), error)
        run = entry.executable.compiled.run
        with settings.unobserved():
            outputs = run(*(argument for argument, keep in zip(invocation.arguments, kept, strict=True) if keep))
        observing.announce(invocation.call, invocation.arguments, outputs)
        result = invocation.out_tree.unflatten(outputs)
        with self._ledger.lock:
            if not entry.is_present:
                return {None: result}, None
            entry.holders.add(self)
        try:
            return {None: result}, dispatch.shortcut(run, kept, outputs, {Ticket(entry, self._name): result})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            return self._fall_back(result, error)

    def _fall_back(self, result: Any, error: Exception) -> tuple[dict[None, Any], None]:
        features.turn_off(features.Feature.JIT, error)
        features.warn_once(features.Feature.JIT, _FALLBACK)
        return {None: result}, None

    def _request(self, invocation: dispatch.Invocation) -> tuple[Request, list[bool]]:
        """The request to the cache for a call, and for each argument whether the program takes it."""
        known = self._requests.setdefault(invocation.jaxpr, {})
        circumstances = (*map(arrays.placement, invocation.arguments), settings.current())
        if circumstances not in known:
            program, kept = tracing.program_of_invocation(invocation)
            options = {**invocation.compiler_options, **self._options}
            origin = tracing.origin(self.__wrapped__)
            known[circumstances] = Request(program, self._compiler, options, self._name, origin), kept
        return known[circumstances]

    def forget(self) -> None:
        """Let go of every executable, so that one that the cache evicts is really freed."""
        dispatch.forget_signatures(self._dispatch)

    def clear_cache(self) -> None:
        """Trace again on the next call, as with `jax.jit`. Executables stay in the workbench's cache."""
        self._plain.clear_cache()
        self.forget()

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        return self._plain.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        return self._plain.trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`."""
        return self._plain.eval_shape(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: object) -> "Jitted":
        return self  # As for any function.

    def __repr__(self) -> str:
        return f"<tz.jit of {self._name}>"

    __wrapped__: Callable[..., Any]
