"""Watching every round of a loop for the call that first makes a NaN or an infinity, and keeping its operands.

The recorder sees only the first rounds of a long loop. This observer stays, waits for each call and reads its results.
"""

import collections
import dataclasses
import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tenzr_lab.capture import building, loops
from tenzr_lab.capture.inputs import MAX_COPIED_BYTES
from tenzr_lab.capture.kinds import kind_of
from tenzr_lab.capture.liveness import WeakIdentityMap
from tenzr_lab.capture.loops import Loop, LoopFinder
from tenzr_lab.compat import arrays, jaxprs, observing, settings, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.introspect import names
from tenzr_lab.introspect.names import Names
from tenzr_lab.program.source import Place, here

_SHARE = 0.1
"""Without `--show numerics`, the watch ends once it has cost this share of the loop's time."""
_SECONDS_PER_CALL, _SECONDS_PER_OPERAND = 100e-6, 5e-6  # What JAX's slow path adds to a call that is observed.
_MAX_UNWATCHED = 500  # The watch also ends after slowing down this many calls in a row that it does not check.
_LEAST_CHECKED = 3  # The cost of fewer checks is too noisy to judge.
_MAX_KEPT, _MAX_RESULTS = 4, 2  # Each bad call that is kept holds copies of its operands and of these few results.
_INFINITY, _NAN = 1, 2

Range = tuple[float, float]


class Growth(NamedTuple):
    """The largest magnitude in one result, from call to call."""

    least: float = math.inf
    calls: int = 0
    """The number of calls since the magnitude was last within a factor of two of the least."""
    before: float = 0.0
    latest: float = 0.0

    def then(self, size: float) -> "Growth":
        least = min(self.least, size) if size > 0 else self.least
        return Growth(least, self.calls + 1 if size > 2 * least else 0, self.latest, size)


@dataclasses.dataclass(eq=False)
class _Site:
    """The history of the calls that were made from one stack."""

    is_in_loop: bool
    name: str | None
    calls: int = 0
    growth: dict[int, Growth] = dataclasses.field(default_factory=dict)
    ranges: dict[int, Range] = dataclasses.field(default_factory=dict)
    worst: dict[int, int] = dataclasses.field(default_factory=dict)
    """For each result that has not always been finite, whether it has had an infinity or a NaN."""


@dataclasses.dataclass(frozen=True, eq=False)
class BadCall:
    """A call that made a value that is not finite. It holds copies of arrays."""

    call: Call
    operands: Sequence[Any]
    types: Sequence[arrays.Aval]
    results: dict[int, Any]
    """The smallest of the results that turned bad, by position."""
    level: int
    """`_INFINITY` or `_NAN`."""
    is_jitted: bool
    place: Place
    order: int
    step: int
    """How many rounds of its loop, or calls from its line, came before."""
    counters: Mapping[str, object]
    """The numbers that the `for` loops around it had reached, outermost first."""
    names: Sequence[str | None]
    """The variable that holds each operand, if one does."""
    growth: Mapping[int, Growth]
    """How each result grew in the calls before this one."""
    ranges: dict[int, Range]
    """For each operand that is new in every call, as a batch is, the range of its values in the earlier calls."""

    @property
    def may_be_a_mask(self) -> bool:
        return self.level == _INFINITY and not self.step


class NonFiniteWatch:
    """An observer. If `is_asked`, it checks every call in a loop, whatever that costs.

    Otherwise it checks only the user's jitted functions, and only while that is cheap. It then also stops at a call
    whose stack `is_timed`: a check waits for the call, which would change the reading of the user's stopwatch.
    """

    def __init__(self, is_timed: Callable[[sources.Traceback], bool], *, is_asked: bool) -> None:
        self._is_timed, self._is_asked = is_timed, is_asked
        self.has_seen_all = is_asked
        self.root: CodeType | None = None
        """The function that has the watched block. None for a cell."""
        self._sites: dict[sources.Traceback, _Site] = {}
        self._finder, self._rounds = LoopFinder(), collections.Counter[Loop]()
        self._kept: dict[BadCall, None] = {}
        self._causes = WeakIdentityMap[tuple[BadCall, ...]]()
        """For each live array that is not finite, the calls that caused that."""
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._current: tuple[Call, sources.Traceback, list[Any]] | None = None
        self._checked = self._unchecked = 0
        self._since = self._last = self._gap = self._cost = 0.0

    def bad_calls(self) -> list[BadCall]:
        """In order, the calls whose bad values a jitted function returned, Python read, or the code still holds."""
        held = (cause for _, causes in self._causes.items() for cause in causes)
        return sorted({*self._kept, *held}, key=lambda bad: bad.order)

    def held(self) -> list[Any]:
        return [array for bad in self.bad_calls() for array in (*bad.operands, *bad.results.values())]

    def release(self) -> None:
        self._current = None
        self._kept.clear()
        self._causes.clear()

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        try:
            self._cost += _SECONDS_PER_CALL + _SECONDS_PER_OPERAND * len(args)
            # Testing the name first saves a call for each eager op.
            if self._is_asked or (call.primitive.name == "jit" and kind_of(call).is_jitted_by_user):
                self._starting(call, args)
            else:
                self._unchecked += observing.is_alone(self)
                if self._unchecked > _MAX_UNWATCHED or (self._checked and self._is_costly()):
                    self._leave()
        except Exception:  # noqa: BLE001 (the user's code is on the stack, and the note then names the flag)
            self._leave()

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        if self._current is None or self._current[0] is not call:
            return
        (_, stack, operands), self._current = self._current, None
        try:
            start = time.perf_counter()
            jax.block_until_ready([result for result in results if arrays.is_device_array(result)])
            ready = time.perf_counter()
            with settings.own_work(), jax.transfer_guard("allow"):
                self._check(call, stack, args, operands, results)
            # Without the wait, the loop's Python would have run while the device did.
            overlap, self._last = min(ready - start, self._gap), time.perf_counter()
            self._cost, self._checked = self._cost + self._last - ready + overlap, self._checked + 1
            if self._checked == 1:  # The first call may have compiled, so the loop's time starts here.
                self._since, self._cost = self._last, 0.0
        except Exception:  # noqa: BLE001 (as above; an error of the call itself is raised where its result is read)
            self._leave()

    def raised(self) -> None:
        self._current = None

    def missed(self, what: str, fix: str, args: Sequence[Any]) -> None:
        pass

    def read(self, array: Any) -> None:
        self._keep(self._causes.get(array) or ())

    def _is_costly(self) -> bool:
        return self._checked >= _LEAST_CHECKED and self._cost > _SHARE * (time.perf_counter() - self._since)

    def _leave(self) -> None:
        self.has_seen_all = False
        observing.detach(self)

    def _starting(self, call: Call, args: Sequence[Any]) -> None:
        start, stack = time.perf_counter(), sources.stack_traceback()
        if (site := self._sites.get(stack)) is None:
            frames = _frames(stack, self.root)
            in_timeit = any(
                sources.is_timed_statement(code) or code.co_filename == "<timeit-src>" for code, _ in frames
            )
            site = self._sites[stack] = _Site(loops.is_in_loop(frames) and not in_timeit, call.params.get("name"))
            if site.is_in_loop and not self._is_asked and self._is_timed(stack):
                return self._leave()
        if not site.is_in_loop:
            return None
        has_enough = sum(not bad.may_be_a_mask for bad in self._kept) >= _MAX_KEPT
        if has_enough or (not self._is_asked and (self._is_costly() or not _is_cheap_to_keep(call, args))):
            return self._leave()
        frames = _frames(stack, self.root)
        if kind_of(call).is_jitted_by_user:  # Each such call enters JAX anew.
            while sources.is_internal(frames[-1][0].co_filename):
                frames = frames[:-1]
        if (loop := self._finder.went_round(frames)) is not None:
            self._rounds = collections.Counter({o: n for o, n in self._rounds.items() if not loop.encloses(o)})
            self._rounds[loop] += 1
        donated = {*map(id, filter(arrays.is_device_array, jaxprs.donated(call, args)))}
        operands = [arrays.device_copy(data).block_until_ready() if id(data) in donated else data for data in args]
        self._current, self._unchecked = (call, stack, operands), 0
        self._cost, self._gap = self._cost + time.perf_counter() - start, start - (self._last or start)
        return None

    def _check(
        self, call: Call, stack: sources.Traceback, args: Sequence[Any], operands: list[Any], results: Sequence[Any]
    ) -> None:
        site, is_jitted = self._sites[stack], kind_of(call).is_jitted_by_user
        extremes = [_range(result) for result in results]
        bad = {index: level for index, found in enumerate(extremes) if (level := _level(found))}
        causes = tuple(dict.fromkeys(cause for data in args for cause in self._causes.get(data) or ())) if bad else ()
        if is_jitted:  # A result that has always been bad is a mask or padding, unless the first call shows a fault.
            new = {index: level for index, level in bad.items() if level > site.worst.get(index, 0)}
            site.worst |= new
        else:
            new = bad if bad and _is_new(max(bad.values()), causes, operands) else {}
        if new and all(arrays.is_array_type(jax.typeof(data)) for data in (*operands, *results)):
            causes += (self._bad_call(call, stack, args, operands, results, new),)
        for index in bad if causes else ():
            self._causes.set(results[index], (*causes[: _MAX_KEPT - 1], causes[-1]))
        if is_jitted:
            self._keep(causes)
            self._note_ranges(site, args, operands, results)
        site.calls += 1
        for index, (low, high) in enumerate(extremes):
            site.growth[index] = site.growth.get(index, Growth()).then(max(-low, high))

    def _note_ranges(self, site: _Site, args: Sequence[Any], operands: list[Any], results: Sequence[Any]) -> None:
        for index, data in enumerate(args):
            if self._known.get(id(data)) is not data and np.ndim(data):
                low, high = _range(operands[index], jnp.number)
                least, most = site.ranges.get(index, (math.inf, -math.inf))
                site.ranges[index] = min(least, low), max(most, high)
        self._known = weakref.WeakValueDictionary({id(a): a for a in (*args, *results) if arrays.is_device_array(a)})

    def _bad_call(
        self,
        call: Call,
        stack: sources.Traceback,
        args: Sequence[Any],
        operands: list[Any],
        results: Sequence[Any],
        new: dict[int, int],
    ) -> BadCall:
        site, frames = self._sites[stack], _frames(stack, self.root)
        around = [loop for loop in self._rounds if loop.contains(frames) and not loop.is_transformed]
        rounds = max((self._rounds[loop] for loop in around), default=0)
        is_jitted = kind_of(call).is_jitted_by_user
        # Going from one branch to a later one does not look like a new round, but the function's calls count it.
        alike = sum(each.calls for each in self._sites.values() if each.name == site.name)
        rounds = alike if is_jitted and rounds < alike < 1.5 * rounds else rounds
        counters, known = _variables(frames)
        smallest = sorted(new, key=lambda index: results[index].size)[:_MAX_RESULTS]
        smallest = smallest if results[smallest[0]].ndim else smallest[:1]  # A bad scalar, such as a loss, is enough.
        return BadCall(
            building.for_the_program(jaxprs.without_donation(call)),
            [copy if copy is not data else arrays.copy(data) for data, copy in zip(args, operands, strict=True)],
            [jax.typeof(result) for result in results],
            {index: arrays.copy(results[index]) for index in smallest},
            max(new.values()),
            is_jitted,
            here(stack),
            sum(each.calls for each in self._sites.values()),
            max(rounds, site.calls) if is_jitted or not around else rounds,
            counters,
            [known.of(data) or known.of(getattr(data, "base", None)) for data in args],
            dict(site.growth),
            {i: found for i, found in site.ranges.items() if self._known.get(id(args[i])) is not args[i]},
        )

    def _keep(self, causes: Sequence[BadCall]) -> None:
        for bad in causes:
            if not bad.may_be_a_mask or sum(other.may_be_a_mask for other in self._kept) < _MAX_KEPT:
                self._kept[bad] = None


def _frames(stack: sources.Traceback, root: CodeType | None) -> sources.CallSite:
    """The frames of a stack, from the recorded code inwards."""
    frames = []
    for code, offset in sources.frames_of(stack):
        frames.append((code, offset))
        if code is root or sources.is_top_level(code):
            break
    return tuple(frames[::-1])


def _variables(site: sources.CallSite) -> tuple[dict[str, object], Names]:
    """The numbers in the variables of the user's `for` loops around the current call, and the names of their arrays."""
    codes = {code for code, _ in site if sources.is_user_file(code.co_filename)}
    frames = [frame for frame in sources.stack() if frame.f_code in codes]
    counters: dict[str, object] = {}
    for frame in reversed(frames):
        variables = names.in_frame(frame)
        found = {name: variables.get(name) for name in loops.loop_variables(frame.f_code, frame.f_lasti)}
        counters |= {name: value for name, value in found.items() if isinstance(value, (int, float, np.number))}
    return counters, Names().learn((each for frame in frames for each in names.of_frame(frame)), follow_functions=False)


def _is_cheap_to_keep(call: Call, args: Sequence[Any]) -> bool:
    """Whether copies of a call's arrays are small. Waiting would also keep several devices from working at once."""
    is_placed = jax.local_device_count() > 1 and any(getattr(data, "committed", False) for data in args)
    types = (*call.params["jaxpr"].in_avals, *call.params["jaxpr"].out_avals)
    is_small = all(map(arrays.is_array_type, types)) and sum(map(arrays.nbytes, types)) <= MAX_COPIED_BYTES
    return is_small and not is_placed


def _range(data: Any, kind: Any = jnp.inexact) -> Range:
    """The least and the largest element, both NaN if any element is. Zeros unless the dtype is of this kind."""
    dtype = jax.typeof(data).dtype if arrays.is_array_type(jax.typeof(data)) else None
    if not isinstance(dtype, np.dtype) or not jnp.issubdtype(dtype, kind) or not np.size(data):
        return 0.0, 0.0
    # NumPy would leave a view on any other array, and that could then not be donated.
    if not arrays.is_device_array(data) or (arrays.is_on_one_cpu(data) and dtype.kind in "fciu"):
        data = np.asarray(data)
    values = abs(data) if dtype.kind == "c" else data
    with np.errstate(invalid="ignore"):
        return float(values.min()), float(values.max())


def _level(extremes: Range) -> int:
    return _NAN if any(map(math.isnan, extremes)) else _INFINITY if any(map(math.isinf, extremes)) else 0


def _is_new(level: int, causes: Sequence[BadCall], operands: Sequence[Any]) -> bool:
    """Whether an eager op is the first with this bad result. A mask or a NaN that the user wrote does not count."""
    if any(cause.level >= level for cause in causes):
        return False
    written = (data for data in operands if level == _INFINITY or not np.shape(data))
    return all(_level(_range(data)) < level for data in written)
