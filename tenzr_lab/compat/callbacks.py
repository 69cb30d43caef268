"""Putting stubs in place of the Python functions that a program calls back, and leaving out checks that call one."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax

from tenzr_lab import memos
from tenzr_lab.compat import jaxprs
from tenzr_lab.compat.jaxprs import Call, Jaxpr

STUBBABLE = frozenset({"pure_callback", "io_callback"})
_REACHED = "tenzr-lab has no results for this callback"
_EQUINOX_ERROR = "_EquinoxRuntimeError"

Change = Callable[[str, Any], Any]
"""Takes a primitive's name and parameters, and returns the parameters to use."""


def only_raises(call: Call) -> bool:
    """Whether a call is the callback of `equinox.error_if`, which only raises. On a TPU it also prompts."""
    function = getattr(call.params.get("callback"), "callback_func", None)
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return name in (("equinox._errors", "raises"), ("equinox._errors", "tpu_msg")) and jax.default_backend() != "tpu"


def was_reached(error: BaseException | None) -> bool:
    """Whether a run ended because it needed the results of a stub, or because `equinox.error_if` raised."""
    return any(mark in f"{type(error).__name__}: {error}" for mark in (_REACHED, _EQUINOX_ERROR))


@contextlib.contextmanager
def without_logging() -> Iterator[None]:
    """JAX logs a traceback for each callback that raises. Hide those for which `was_reached` holds."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not (record.exc_info and was_reached(record.exc_info[1]))

    logger = logging.getLogger(jax.pure_callback.__module__)
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def stubbed(call: Call) -> Call:
    """The call with a stub for each callback, at any depth, and all else as it was.

    The stub of a callback without results does nothing. Any other raises, since made-up results could keep a loop
    from ending.
    """
    return _changed(call, _with_stub)


def without_checks(call: Call) -> Call:
    """The call as it runs when no `equinox.error_if` raises: each check takes the branch that passes."""
    return _changed(call, _without_check)


def is_stub(call: Call) -> bool:
    return any(call.params.get("callback") is stub for stub in (_do_nothing, _end_the_run))


def _do_nothing(*_: object) -> list[Any]:
    return []


def _end_the_run(*_: object) -> list[Any]:
    raise RuntimeError(_REACHED)


def _with_stub(primitive: str, params: Any) -> Any:
    if primitive not in STUBBABLE:
        return params
    return {**params, "callback": _end_the_run if params["result_avals"] else _do_nothing}


def _without_check(primitive: str, params: Any) -> Any:
    branches = params["branches"] if primitive == "cond" else ()
    passing = [b for b in branches if not any(only_raises(jaxprs.call_of(equation)) for equation in b.eqns)]
    return {**params, "branches": (passing[0],) * 2} if (len(branches), len(passing)) == (2, 1) else params


def has_callback(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive.name in STUBBABLE for equation in jaxprs.all_equations(jaxpr))


def _changed(call: Call, change: Change) -> Call:
    """The call with `change` applied to it, and to each equation of its bodies that have a callback."""
    if (params := change(call.primitive.name, call.params)) is not call.params:
        call = call._replace(params=params)
    return jaxprs.map_bodies(call, lambda body: _changed_body(body, change) if has_callback(body) else body)


@memos.by_identity  # The same copy each time, so that JAX compiles a replay once.
def _changed_body(body: Jaxpr, change: Change) -> Jaxpr:
    equations = [e.replace(params=_changed(jaxprs.call_of(e), change).params) for e in body.eqns]
    return jaxprs.rebuilt(body, [value for _, value in jaxprs.constants(body)], eqns=equations)
