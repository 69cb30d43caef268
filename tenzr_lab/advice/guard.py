"""Watching a trial's first run: stopping it before it can hang or fill the memory, and noting what it holds."""

import contextlib
import ctypes
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from tenzr_lab import interrupts, units
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.analysis.numerics import ops, rounding
from tenzr_lab.compat import arrays, bodies, capping, jaxprs, observing, settings
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.errors import StoppedShort
from tenzr_lab.limits import SECONDS_TO_COMPILE_AN_OP, available_memory
from tenzr_lab.program.builder import Builder
from tenzr_lab.program.ir import Value, all_ops
from tenzr_lab.program.program import Convention, Program, assemble
from tenzr_lab.timing.measure import wait

_MOST_SLOWING, _ALWAYS_ALLOWED = 10, 1.0
"""A new call may be guessed to take this many times the original's slowest call, or this many seconds."""
_LEAST_BYTES = 2**16  # Smaller arrays are not counted.
_MAX_READS = 1000  # Each read keeps its array alive until it is compared.
_MAX_CALLS_OF_THE_ORIGINAL = 2000  # Watching is slow, so code that is known to end runs on unwatched after these.
_GRACE = 1.0  # The seconds that a trial gets to stop by itself, before it is interrupted.


class OutOfBudget(BaseException):
    """Ends a trial at its deadline. Unlike `StoppedShort`, it passes through the user's `except Exception`."""


@contextlib.contextmanager
def stopping_at(deadline: float) -> Iterator[None]:
    """Interrupt this thread's Python if it is still in the block a little after a deadline, as in a very long trace."""
    thread, lock, is_inside = ctypes.c_ulong(threading.get_ident()), threading.Lock(), True

    def interrupt() -> None:
        with lock:
            if is_inside:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(OutOfBudget))

    timer = threading.Timer(max(0.0, deadline - time.perf_counter()) + _GRACE, interrupt)
    timer.daemon = True
    with interrupts.redelivering(OutOfBudget, interrupt):
        timer.start()
        try:
            yield
        finally:
            with lock:
                is_inside = False
            timer.cancel()  # An interrupt that was sent is raised by now. Clearing one hangs Python 3.11's tracing.


def capping_loops(deadline: float) -> contextlib.AbstractContextManager[object]:
    """Give each `while` loop a quarter of the time that is left, to show that it ends."""
    return capping.allowing((deadline - time.perf_counter()) / 4)


@dataclasses.dataclass
class CompiledCall:
    """A call that runs several ops as one executable."""

    program: Program
    others_held: int = 0
    """The most bytes that other arrays than the call's operands held while it ran."""
    footprint: Future[float] | None = None
    """The bytes of its inputs, outputs and temporaries, once the compiler has been asked."""
    capped: capping.Jitted | None = None
    """The same call with a cap on its `while` loops, once that has been needed."""

    @functools.cached_property
    def seconds(self) -> float:
        """A guess at the call's time, if each branch goes the cheapest way."""
        return guess_seconds(self.program.ops, min)

    @functools.cached_property
    def largest(self) -> int:
        """The bytes of the largest array that the call makes."""
        return max((value.nbytes for op in all_ops(self.program.ops) for value in op.outputs), default=0)

    @functools.cached_property
    def is_exact(self) -> bool:
        return rounding.are_exact(self.program.ops)


class Guard:
    """Watches one run, as an `observing.Observer`.

    Args:
        original: The guard that watched the code as the user wrote it. That code is known to end.
        seed: If given, each result that was rounded gets other last bits.
    """

    def __init__(self, deadline: float, original: "Guard | None", seed: int | None = None) -> None:
        self._deadline, self._original, self.seed = deadline, original, seed
        self._sizes: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._started = self._held = self.peak = 0
        """`peak` is the most bytes that arrays took between calls."""
        self.calls: dict[object, CompiledCall] = {}
        self.reads: list[Any] | None = []
        """The arrays that Python looked at; None if they were too many."""
        self.on_new_call: Callable[[CompiledCall], object] = lambda _: None

    @property
    def _is_known_to_end(self) -> bool:
        """Whether the run is the original's. A nudged one counts too, unless it has a `while` loop that may not end."""
        has_loops = any(call.program.has_while for call in self.calls.values())
        return self._original is None or (self.seed is not None and not has_loops)

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        if time.perf_counter() > self._deadline:
            raise OutOfBudget
        self._started += 1
        if self._started > _MAX_CALLS_OF_THE_ORIGINAL and self._is_known_to_end:
            self.reads = None
            observing.detach(self)
        if (compiled := self._compiled(call, args)) is None:
            return
        operands = sum(self._sizes[key][1] for key in {*map(id, args)} if key in self._sizes)
        compiled.others_held = max(compiled.others_held, self._held - operands)
        # The code must run as the user would run it, so each `while` loop first runs with a cap, to show that it ends.
        if self._original is not None and compiled.program.has_while:
            compiled.capped = compiled.capped or capping.Jitted(jaxprs.without_donation(call).on)
            compiled.capped(*args)

    def _compiled(self, call: Call, args: Sequence[Any]) -> CompiledCall | None:
        if not (nested := jaxprs.nested(call.params)):
            return None
        if (key := (call.primitive, call.params.get("length"), *nested)) not in self.calls:
            self.calls[key] = CompiledCall(_program_of(call, args))
            if self._original is not None:
                self._check(self.calls[key], self._original)
            self.on_new_call(self.calls[key])
        return self.calls[key]

    def _check(self, new: CompiledCall, original: "Guard") -> None:
        """Neither compiling nor running a call can be stopped, so it is started only if it is likely to end in time."""
        olds, left = original.calls.values(), self._deadline - time.perf_counter()
        known_ops = max((old.program.op_count for old in olds), default=0)
        if (new.program.op_count - known_ops) * SECONDS_TO_COMPILE_AN_OP > left:
            raise StoppedShort(f"compiling {new.program.op_count:,} ops would not fit in the budget")
        known = max((old.seconds for old in olds), default=0.0)
        if new.seconds > max(_ALWAYS_ALLOWED, _MOST_SLOWING * known) and new.seconds > left / 4:
            raise StoppedShort("one call would do far more work than any did before")
        if new.largest > max((old.largest for old in olds), default=_LEAST_BYTES):
            need_memory(2 * new.largest)

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> Sequence[Any] | None:
        wait(list(results))  # Or a Python loop could queue more work than there is time for.
        self.hold(results)
        if self.seed is None:
            return None
        compiled = self._compiled(call, args)
        if call.primitive.name in ops.EXACT or (compiled is not None and compiled.is_exact):
            return None
        return [nudged(result, self.seed) for result in results]

    def raised(self) -> None:
        pass

    def missed(self, what: str, fix: str, args: Sequence[Any]) -> None:
        self.reads = None

    def read(self, array: Any) -> None:
        if self.reads is not None and array.dtype != bool and not any(array is other for other in self.reads[-1:]):
            self.reads = [*self.reads, array] if len(self.reads) < _MAX_READS else None

    def hold(self, values: Sequence[Any]) -> None:
        """Count the arrays among these values, for as long as they live."""
        for array in filter(arrays.is_device_array, values):
            if id(array) not in self._sizes and array.nbytes >= _LEAST_BYTES:
                self._sizes[id(array)] = weakref.ref(array), array.nbytes
        self._sizes = {key: entry for key, entry in self._sizes.items() if _is_alive(entry[0]())}
        self._held = sum(size for _, size in self._sizes.values())
        self.peak = max(self.peak, self._held)


def _is_alive(array: Any) -> bool:
    return array is not None and not array.is_deleted()


def nudged(value: Any, seed: int) -> Any:
    """A JAX array of floats with other last bits. Anything else stays as it is."""
    if not arrays.is_device_array(value) or value.is_deleted() or ops.kind_of(value.dtype) != "float":
        return value
    return value if value.weak_type else rounding.nudged(value, np.uint32(seed))


def _program_of(call: Call, args: Sequence[Any]) -> Program:
    builder, inputs = Builder(), [Value("", jax.typeof(data), arrays.placement(data)) for data in args]
    plain = jaxprs.without_donation(call)
    types = jax.make_jaxpr(plain.on)(*args).out_avals
    results = builder.add(bodies.freeze_call(plain, mute=True), inputs, types, None, None)
    whole = assemble({value: value for value in inputs}, builder.ops, [("", r) for r in results], settings.current())
    donated = tuple(index for index, is_donated in enumerate(call.params.get("donated_invars", ())) if is_donated)
    return dataclasses.replace(whole, convention=Convention(donated))


def need_memory(nbytes: float) -> None:
    """Raises `StoppedShort` unless so many bytes can be spared."""
    # Asking a device starts JAX's backend, which a cell that has no arrays yet may be about to configure.
    if nbytes > _LEAST_BYTES and nbytes > min(available_memory(), available_memory("cpu")) / 2:
        raise StoppedShort(f"it needs {units.size(nbytes)}, over half of the memory available")
