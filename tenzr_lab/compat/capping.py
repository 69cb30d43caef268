"""Capping the rounds of `while` loops, so that what the workbench runs by itself is sure to end.

A running XLA program cannot be stopped, not even by Ctrl-C. And a loop that ended in the user's own run may never end
when it is compiled with other ops, changed by advice or widened to float64, because its condition rounds differently.

So each loop gets a counter, which is an input of the executable. If a loop uses its counter up, the executable runs
again with a higher one, for as long as there is time.

A loop in a primitive's own lowering rule, such as that of `jax.random.gamma`, is taken to end. A cap costs one more
compile, and about 2 µs a call.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.interpreters import partial_eval

from tenzr_lab.compat import arrays, callbacks, control_flow, jaxprs, monitoring, sources
from tenzr_lab.compat.jaxprs import Call, Jaxpr
from tenzr_lab.errors import StoppedShort

_MOST_ROUNDS = 2**31 - 2  # The counters are int32.
_MOST_GROWTH = 16  # A short run predicts a long one badly, so a cap rises by at most this factor at a time.
_LEAST_GROWTH = 1.5  # With less time left than this, another run would hardly get further.
_FIRST_BYTES = 2**28  # A loop's first cap lets it move this many bytes, which takes a fraction of a second.
_BYTES_OF_AN_OP = 256  # Stands for the fixed cost of an op, however small its arrays are.
_LEAST_ROUNDS = 8
_DEFAULT_SECONDS = 10.0
_ANY_STOPPED = 0

Counters = dict[int, Any]
"""The rounds left to each loop, by `_key`; negative once it is stopped. `_ANY_STOPPED` has the least of them."""


class Loop(NamedTuple):
    """A `while` loop of a traced function."""

    call: Call
    traceback: sources.Traceback


class StillRunning(StoppedShort):
    """A loop had not ended when the time was spent. `loop` is its index in `Capped.loops`."""

    def __init__(self, loop: int, rounds: int) -> None:
        super().__init__(f"a while loop was still running after {rounds:,} rounds")
        self.loop, self.rounds = loop, rounds


class CannotCap(StoppedShort):
    """A loop is in a place that no counter can be passed to."""

    def __init__(self, place: str) -> None:
        super().__init__(f"a while loop inside {place} is not known to end, and its rounds cannot be capped")


class _Limit(threading.local):
    seconds = _DEFAULT_SECONDS


_limit = _Limit()


@contextlib.contextmanager
def allowing(seconds: float) -> Iterator[None]:
    """Set how long a capped function that is called on this thread may take to find the rounds that it needs."""
    before, _limit.seconds = _limit.seconds, seconds
    try:
        yield
    finally:
        _limit.seconds = before


def allowed() -> float:
    return _limit.seconds


class Capped:
    """A traced function with a cap on each of its loops.

    Raises:
        CannotCap: one of the loops is in a `shard_map`, say.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        # XLA drops a loop whose results are not used. With a counter it would run.
        self._jaxpr = partial_eval.dce_jaxpr(jaxprs.opened(jaxpr), [True] * len(jaxpr.outvars), instantiate=True)[0]
        self._constants = dict(jaxprs.constants(jaxpr))
        self.loops = list({_key(loop.call): loop for loop in _loops_in(self._jaxpr)}.values())
        """Outer loops come before those inside them."""
        self.caps = np.array([_first_cap(loop.call) for loop in self.loops], np.int32)
        self.rounds = np.zeros_like(self.caps)
        """The rounds that each loop made in the latest run, over all the times that it was entered."""
        self.seconds = 0.0
        """How long the latest run took."""
        self._placement = None

    @functools.cached_property
    def placed_caps(self) -> Any:
        """The caps that the latest run found high enough, on its devices."""
        return jax.device_put(self.caps, self._placement)

    def stage(self, *inputs: Any) -> list[Any]:
        """Stage the function. The last input is the caps, and the last result is the rounds left to each loop."""
        *operands, caps = inputs
        left = {_ANY_STOPPED: jnp.int32(0)} | {_key(loop.call): caps[i] for i, loop in enumerate(self.loops)}
        results, left = _evaluate(self._jaxpr, operands, left, self._constants)
        return [*results, jnp.array([left[_key(loop.call)] for loop in self.loops], jnp.int32)]

    def run(self, compiled: Callable[..., Sequence[Any]], *inputs: Any) -> list[Any]:
        """Call the compiled form of `stage` with rising caps until every loop ends, and return its results.

        Raises:
            StillRunning: The time that `allowing` set is spent.
        """
        spent = 0.0
        while True:
            start = time.perf_counter()
            with monitoring.counting_compiles() as compiles:
                *results, left = jax.block_until_ready(compiled(*inputs, self.caps))
            self.seconds = max(time.perf_counter() - start - compiles.seconds, 1e-6)
            self.rounds, stopped = self.caps - np.asarray(left), np.flatnonzero(np.asarray(left) < 0)
            if not stopped.size:
                self._placement = arrays.placement(left)
                return results
            spent += self.seconds
            growth = min(_MOST_GROWTH, (_limit.seconds - spent) / self.seconds)
            has_written = any(isinstance(value, jax.Ref) for value in inputs)  # Then it cannot start again.
            if growth < _LEAST_GROWTH or self.caps[stopped].max() == _MOST_ROUNDS or has_written:
                raise StillRunning(int(stopped[0]), int(self.caps[stopped[0]]))
            vars(self).pop("placed_caps", None)
            self.caps = np.clip(self.rounds * float(growth), self.caps, _MOST_ROUNDS).astype(np.int32)


class Jitted:
    """Like `jax.jit(function)`, but with its loops capped. A call may raise `CannotCap` or `StillRunning`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._known: dict[object, tuple[Capped, Callable[..., Any], Any]] = {}
        self.rounds = 0
        """The rounds that all loops together made in the latest call."""

    def __call__(self, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        if (key := (tree, *map(jax.typeof, leaves))) not in self._known:
            traced = jax.jit(self._function).trace(*args)
            capped = Capped(jaxprs.lowered_form(traced.jaxpr))
            self._known[key] = capped, jax.jit(capped.stage), jax.tree.structure(traced.out_info)
        capped, compiled, structure = self._known[key]
        results = capped.run(compiled, *leaves)
        self.rounds = int(capped.rounds.sum())
        return structure.unflatten(results)


def is_loop(call: Call) -> bool:
    """Whether a call is a `while` loop, or calls an exported function that has one in its StableHLO.

    The loops in a primitive's own lowering rule, such as that of `jax.random.gamma`, are taken to end.
    """
    if call.primitive.name == "call_exported":
        return b"while" in call.params["exported"].mlir_module_serialized
    return call.primitive.name == "while"


def has_loop(call: Call) -> bool:
    """Whether a call is a loop or has one at any depth. A program's ops know this already, as `has_while`."""
    inner = jaxprs.all_equations(*jaxprs.nested(call.params))
    return is_loop(call) or any(is_loop(jaxprs.call_of(equation)) for equation in inner)


def _key(call: Call) -> int:
    return id(call.params["body_jaxpr"])


def _loops_in(jaxpr: Jaxpr) -> Iterator[Loop]:
    for equation in jaxpr.eqns:
        call = jaxprs.call_of(equation)
        inner = [loop for body in _bodies(call) for loop in _loops_in(body)]
        if call.primitive.name == "while":
            if any(_loops_in(call.params["cond_jaxpr"])):
                raise CannotCap("another loop's condition")
            yield Loop(call, jaxprs.traceback_of(equation))
        elif is_loop(call):
            raise CannotCap("an exported function")
        elif inner and call.primitive.name not in _RULES and jaxprs.inlined(call) is None:
            raise CannotCap(call.primitive.name)
        yield from inner


def _bodies(call: Call) -> list[Jaxpr]:
    """The bodies that a call can run. A linear solve has others for its derivatives."""
    bodies = jaxprs.nested(call.params)
    if call.primitive.name == "custom_linear_solve":
        solver, _ = control_flow.solve_layout(call, 0)
        return [bodies[solver]]
    return bodies


def _first_cap(call: Call) -> int:
    return max(_LEAST_ROUNDS, _FIRST_BYTES // (_BYTES_OF_AN_OP + _bytes_moved(call)))


def _bytes_moved(call: Call) -> int:
    """A rough measure of the work in a call's bodies. A `while` loop counts once, since it has a cap of its own."""
    total = 0
    for equation in (equation for body in _bodies(call) for equation in body.eqns):
        types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
        total += _BYTES_OF_AN_OP + sum(map(arrays.nbytes, filter(arrays.is_array_type, types)))
        total += _bytes_moved(jaxprs.call_of(equation))
    return total * (call.params["length"] if call.primitive.name == "scan" else 1)


# Staging a jaxpr again, with the counters passed through every call, branch and loop on the way to a `while`.


def _evaluate(
    jaxpr: Jaxpr, operands: Sequence[Any], left: Counters, constants: dict[Any, Any] | None = None
) -> tuple[list[Any], Counters]:
    values = dict(jaxprs.constants(jaxpr)) | (constants or {})
    variables = [variable for variable in jaxprs.parameters(jaxpr) if variable not in values]
    values.update(zip(variables, operands, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if jaxprs.is_literal(atom) else values[atom]

    for equation in jaxpr.eqns:
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        with source_info_util.user_context(jaxprs.traceback_of(equation), name_stack=names):
            results, left = _bind(jaxprs.call_of(equation), [*map(read, equation.invars)], left)
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)], left


def _bind(call: Call, operands: list[Any], left: Counters) -> tuple[Sequence[Any], Counters]:
    name, bodies = call.primitive.name, _bodies(call)
    keys = {_key(loop.call) for body in bodies for loop in _loops_in(body)}
    if name == "while":
        keys.add(_key(call))
    is_known = name in _RULES or jaxprs.inlined(call) is not None
    if not is_known or not (keys or any(map(callbacks.has_callback, bodies))):
        return call.bind(operands), left
    with call.context.manager:
        results, new = _RULES.get(name, _call)(call, operands, {key: left[key] for key in (_ANY_STOPPED, *keys)})
    return results, left | new


def _call(call: Call, operands: list[Any], left: Counters) -> tuple[Sequence[Any], Counters]:
    if call.primitive.name == "custom_linear_solve":
        operands = [operands[position] for position in control_flow.solve_layout(call, len(operands))[1]]
    return _evaluate(_bodies(call)[0], operands, left)


def _cond(call: Call, operands: list[Any], left: Counters) -> tuple[Sequence[Any], Counters]:
    index, *operands = operands
    bodies = _bodies(call)
    branches: list[Callable[..., Any]] = [functools.partial(_evaluate, body) for body in bodies]
    if any(map(callbacks.has_callback, bodies)):
        # A loop that was stopped leaves wrong values, on which a check such as `equinox.error_if` would raise.
        branches.append(lambda _, left: ([jnp.zeros(t.shape, t.dtype) for t in bodies[0].out_avals], left))
        index = jnp.where(left[_ANY_STOPPED] < 0, len(bodies), jnp.clip(index, 0, len(bodies) - 1))
    return lax.switch(index, branches, operands, left)


def _scan(call: Call, operands: list[Any], left: Counters) -> tuple[Sequence[Any], Counters]:
    start, count = control_flow.scan_layout(call, len(operands))

    def step(state: Any, slices: list[Any]) -> Any:
        results, left = _evaluate(call.params["jaxpr"], [*operands[:start], *state[0], *slices], state[1])
        return (results[:count], left), results[count:]

    options = {name: call.params[name] for name in ("length", "reverse", "unroll")}
    (carry, left), stacks = lax.scan(step, (operands[start:][:count], left), operands[start + count :], **options)
    return [*carry, *stacks], left


def _while(call: Call, operands: list[Any], left: Counters) -> tuple[Sequence[Any], Counters]:
    of_condition, of_body = control_flow.while_layout(call)  # How many constants each has.
    key, start = _key(call), of_condition + of_body

    def goes_on(carry: list[Any], left: Counters) -> Any:
        """The loop's condition. Under `vmap`, it has an answer for each member of the batch."""
        return _evaluate(call.params["cond_jaxpr"], [*operands[:of_condition], *carry], left)[0][0]

    def step(state: Any) -> Any:
        carry, left = state
        results, left = _evaluate(call.params["body_jaxpr"], [*operands[of_condition:start], *carry], left)
        if call.params["cond_jaxpr"].out_avals[0].shape:
            results = control_flow.where_active(goes_on(carry, left), results, carry)
        return results, left | {key: left[key] - 1}

    def condition(state: Any) -> Any:
        return jnp.any(goes_on(*state)) & (state[1][key] >= 0)

    results, left = lax.while_loop(condition, step, (operands[start:], left))
    return results, left | {_ANY_STOPPED: jnp.minimum(left[_ANY_STOPPED], left[key])}


_RULES = {"cond": _cond, "scan": _scan, "while": _while, "jit": _call, "remat2": _call, "custom_linear_solve": _call}
