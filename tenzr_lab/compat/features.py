"""Which features work on this JAX: those whose private names are all there, and that pass a self-test.

A name can stay and change its meaning, so the self-test records tiny known programs and checks the answers. It runs
once in a process, with functions of its own, so that it warms no cache that the user's code could hit. It never starts
JAX's backend, since the user's first cell may be about to configure that.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from tenzr_lab.compat import dispatch, jaxprs, monitoring, observing, private, settings, versions
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.compat.private import Feature, UnsupportedJaxError
from tenzr_lab.errors import first_line, warn_without_raising
from tenzr_lab.units import listing

__all__ = ["OF_A_CELL", "Feature", "explain", "require", "turn_off", "warn_once", "works"]

OF_A_CELL = (Feature.RECORDING, Feature.READS, Feature.RECOMPILES)
"""The features that every recorded cell or block uses."""
_BUILT_ON = {
    Feature.RECORDING: Feature.PROGRAMS,
    Feature.JIT: Feature.PROGRAMS,
    Feature.RECOMPILES: Feature.PROGRAMS,
}

_lock = threading.RLock()
_faults: dict[Feature, str] = {}
_tests_done: set[Callable[[], None]] = set()
_warned: set[Feature] = set()


def works(feature: Feature) -> bool:
    return _fault(feature) is None


def explain(*features: Feature) -> str | None:
    """One sentence on which of these features are off, and why; or None if all work."""
    faults = {feature: fault for feature in features if (fault := _fault(feature)) is not None}
    if not faults:
        return None
    off = ", ".join(feature.value for feature in faults)
    why = "; ".join(dict.fromkeys(faults.values()))
    fix = f"Update tenzr-lab, or install {versions.TESTED}"
    return f"tenzr-lab has turned off {off} on jax {jax.__version__}: {why}. {fix}"


def require(feature: Feature) -> None:
    """Raise `UnsupportedJaxError` if a feature is off. This is for a request that cannot fall back on plain JAX."""
    if (message := explain(feature)) is not None:
        raise UnsupportedJaxError(message)


def warn_once(feature: Feature, consequence: str) -> None:
    """Warn that a feature is off, the first time only. This is for where there is no report to hold a note."""
    with _lock:
        is_due = feature not in _warned
        _warned.add(feature)
    if is_due:
        warn_without_raising(f"{consequence}, because {explain(feature)}.", stacklevel=3)


def turn_off(feature: Feature, error: BaseException) -> None:
    """Turn off a feature that has failed in use, through no fault of the user's."""
    _faults.setdefault(feature, f"it failed with {type(error).__name__}: {first_line(error, 200)}")


def _fault(feature: Feature) -> str | None:
    """Why a feature is off, or None if it works. This runs any of its self-tests that are due."""
    if feature in _BUILT_ON and (fault := _fault(_BUILT_ON[feature])) is not None:
        return fault
    with _lock:
        if (lacking := _lacking(feature)) is not None:
            return lacking
        for test, needs_backend in _SELF_TESTS.get(feature, ()):
            if feature not in _faults and test not in _tests_done and (not needs_backend or settings.has_started()):
                _run(feature, test)
        return _faults.get(feature)


@functools.cache
def _lacking(feature: Feature) -> str | None:
    return f"this JAX has no {listing(names)}" if (names := private.missing(feature)) else None


def _run(feature: Feature, test: Callable[[], None]) -> None:
    """Run a self-test on a thread of its own, which has none of the caller's traces, meshes and settings."""

    def run() -> None:
        try:
            with (
                settings.without_recording(),
                settings.applied((("jax_persistent_cache_min_compile_time_secs", np.inf),)),
            ):
                test()
        except Exception as error:  # noqa: BLE001 (finding out how this JAX fails is the point)
            _faults[feature] = f"its self-test failed with {type(error).__name__}: {first_line(error, 200)}"
        _tests_done.add(test)

    thread = threading.Thread(target=run, name="tenzr-self-test")
    thread.start()
    thread.join()


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what} should be {expected}, and not {found}")


class _Stop(Exception):
    """Ends a call before JAX compiles it."""


class _Log:
    """An observer that lists the calls. With `stops`, it ends the first call before that runs."""

    def __init__(self, *, stops: bool = False) -> None:
        self.calls: list[tuple[Call, Sequence[Any], Sequence[Any]]] = []
        self._stops = stops

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        if self._stops:
            self.calls.append((call, args, ()))
            raise _Stop

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        self.calls.append((call, args, results))

    def raised(self) -> None:
        pass

    def missed(self, what: str, fix: str, args: Sequence[Any]) -> None:
        raise AssertionError(f"{what} was not recorded")

    def read(self, array: Any) -> None:
        pass

    def names(self) -> list[str]:
        return [call.primitive.name for call, _, _ in self.calls]


def _known_function() -> tuple[Any, np.ndarray]:
    def tenzr_self_test(v: Any) -> Any:
        return jax.lax.add(jax.lax.mul(v, v), v)

    return jax.jit(tenzr_self_test), np.arange(1, 4, dtype=np.int32)


def _expect_known_ops(jaxpr: Any) -> None:
    _expect("the ops of v * v + v", [equation.primitive.name for equation in jaxpr.eqns], ["mul", "add"])


def _test_staging() -> None:
    """A traced function's ops can be read, and bound again as another program."""
    jitted, data = _known_function()
    multiply, add = map(jaxprs.call_of, jitted.trace(data).jaxpr.eqns)
    _expect_known_ops(jax.make_jaxpr(lambda v: add.bind([*multiply.bind([v, v]), v]))(data))


def _test_binding() -> None:
    """Primitives reach the recorder, also from functions with custom rules, and a jitted call arrives as one."""
    double, (jitted, data) = Primitive("double"), _known_function()
    double.def_impl(lambda v: np.asarray(v) * 2)
    with_jvp, with_vjp = jax.custom_jvp(lambda v: double.bind(v)), jax.custom_vjp(lambda v: double.bind(v))
    with_jvp.defjvp(lambda primals, tangents: (*primals, *tangents))
    with_vjp.defvjp(lambda v: (v, None), lambda _, cotangent: (cotangent,))
    with observing.observing(log := _Log()):
        result = with_vjp(with_jvp(double.bind(data)))
    _expect("the record of three calls", log.names(), ["double"] * 3)
    _expect("their result", np.asarray(result).tolist(), [8, 16, 24])
    _expect("a replayed result", np.asarray(log.calls[0][0].bind([data])[0]).tolist(), [2, 4, 6])
    with observing.observing(log := _Log(stops=True)), contextlib.suppress(_Stop):
        jitted(data)
    _expect("the record of a jitted call", log.names(), ["jit"])
    _expect_known_ops(log.calls[0][0].params["jaxpr"])


def _test_warm_calls() -> None:
    """JAX's C++ dispatcher lets no warm call past the recorder. This compiles once."""
    jitted, data = _known_function()
    start = jitted(jitted(jax.device_put(data - 1)))
    with observing.observing(log := _Log()):
        result = jitted(middle := jitted(start))
    _expect("the record of two warm calls", log.names(), ["jit", "jit"])
    _expect("whether the first feeds the second", log.calls[0][2][0] is log.calls[1][1][0] is middle, True)
    _expect("their result", np.asarray(result).tolist(), [0, 1806, 3263442])


def _test_dispatcher() -> None:
    jitted, data = _known_function()
    dispatcher = dispatch.dispatcher(jitted, lambda *args: (dispatch.invocation(jitted, args, {}), None))
    invocation = dispatcher(data)
    dispatch.forget_signatures(dispatcher)
    _expect_known_ops(invocation.jaxpr)
    found = invocation.has_only_arrays, list(invocation.names), list(invocation.donated), invocation.formats("in")
    _expect("a traced call", found, (True, ["v"], [False], [None]))


def _test_events() -> None:
    (jitted, data), seen, thread = _known_function(), [], threading.get_ident()

    def note(stage: str, name: str, _: float) -> None:
        if threading.get_ident() == thread:
            seen.append((stage, name))

    with monitoring.listening(note):
        jitted.trace(data)
    _expect("the events of a trace", seen, [("trace", "tenzr_self_test")])


_SELF_TESTS = {
    Feature.PROGRAMS: ((_test_staging, False),),
    Feature.RECORDING: ((_test_binding, False), (_test_warm_calls, True)),
    Feature.JIT: ((_test_dispatcher, False),),
    Feature.RECOMPILES: ((_test_events, False),),
}
"""Each feature's self-tests, and for each test whether it needs JAX's backend."""
