"""Recording the array operations of code while it runs once, as ordinary JAX."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tenzr_lab.capture.inputs import MAX_RETAINED_BYTES, Inputs, TooMuchRetained
from tenzr_lab.capture.interrupts import redelivering_interrupts
from tenzr_lab.capture.liveness import Liveness
from tenzr_lab.capture.names import Names
from tenzr_lab.capture.record import Gap
from tenzr_lab.compat import arrays, jaxprs, monitoring, observing, settings, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.program.builder import Builder, constant
from tenzr_lab.program.ir import Atom, Op, Step, Value, count_ops
from tenzr_lab.program.source import Source, innermost

_MAX_GAPS = 20


class Recorder:
    """Observes JAX. `capture.outputs.finish` turns what it saw into a `Record`.

    Args:
        names: The names that arrays had before the code ran.
        file: The code's file. Notes point at its lines.
    """

    def __init__(self, names: Names, file: str, max_ops: int) -> None:
        self.names, self.file, self.max_ops = names, file, max_ops
        self.inputs, self.liveness, self.builder = Inputs(), Liveness(), Builder()
        self.steps: list[Step] = []
        self.atoms: dict[Atom, Atom] = {}
        """What each step's result is in the program."""
        self.gaps: dict[str, Gap] = {}
        self.settings: dict[str, Any] = {}
        self.partial: str | None = None
        self.acted = False
        self._op_count = 0
        self._called: set[str] = set()
        self.warm_seconds = 0.0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if observing.under_transformation():
            self._leave_out("unrecorded", "nothing can be recorded inside jit, grad or vmap; use tz.explore")
            yield
            return
        start = time.perf_counter()
        with (
            redelivering_interrupts(),
            monitoring.counting_compiles() as compiles,
            self.liveness,
            observing.observing(self),
        ):
            yield
        self.warm_seconds += compiles.without(time.perf_counter() - start)

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        start = time.perf_counter()
        try:
            self._record(call, args, results)
        except TooMuchRetained:
            megabytes = MAX_RETAINED_BYTES // 2**20
            self._stop(
                f"the record would keep over {megabytes} MB of inputs alive; "
                "pass data as JAX arrays that the notebook keeps, or record less"
            )
        except Exception as error:  # noqa: BLE001 (the user's code is on the stack, and must go on)
            self.gaps["failed"] = Gap("failed", self._line(), "recording", error)
            observing.detach(self)
        self.warm_seconds -= time.perf_counter() - start

    def missed(self, what: str, args: Sequence[Any]) -> None:
        self.partial = f"the program leaves out {what}"
        self._leave_out("unrecorded", f"{what} is not recorded; any result of it counts as an input", args)

    def read(self, array: Any) -> None:
        self.liveness.show(array)

    def _record(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        types = [jax.typeof(value) for value in (*args, *results)]
        if not all(map(arrays.is_array_type, types)) or jaxprs.closes_over_ref(call):
            return self._leave_out_effect("work on a ref", args)
        if jaxprs.reaches_outside(call, types[: len(args)]):
            return self._leave_out_effect(call.primitive.name, args)
        if jaxprs.donates(call):
            self.acted, call = True, jaxprs.without_donation(call)
        # A result that a jitted function closes over is data flow, and must not be baked into the key.
        call, captured = jaxprs.hoist_constants(call, lambda array: self.liveness.find(array) is not None)
        frozen = jaxprs.freeze_call(call, mute=True)
        if jaxprs.prints(call):
            self.acted, call = True, frozen
            self._leave_out("effect", "debug prints and callbacks ran once, and are left out of the program")

        traceback = sources.current_traceback()
        source = innermost(traceback) or innermost(sources.stack_traceback())
        taken: list[Any] = []
        operands = tuple(self._atom(arg, source, taken) for arg in (*captured, *args))
        before, result_types = len(self.builder.ops), types[len(args) :]
        atoms = self.builder.add(frozen, [self.atoms.get(a, a) for a in operands], result_types, source, traceback)
        # A step may fold to no op at all, so steps have a bound of their own.
        if self._count(self.builder.ops[before:]) > self.max_ops or len(self.steps) >= 4 * self.max_ops + 100:
            del self.builder.ops[before:]
            return self._stop(f"it reached {self.max_ops:,} ops; raise --max-ops to see more")

        self.settings = (self.settings or dict(settings.current())) | settings.whole_program()
        values = tuple(Value("", aval) for aval in result_types)
        self.steps.append(Step(call, operands, values))
        self.atoms.update(zip(values, atoms, strict=True))
        self._follow(call, (*captured, *args), results, values, source)
        return None

    def _count(self, new: Sequence[Op]) -> int:
        """The ops so far. A function's first call is one op, so that a large model can be recorded.

        Later calls count in full, since XLA compiles each copy: a training loop would take it minutes.
        """
        for op in new:
            self._op_count += max(1, count_ops([op])) if op.operator.digest in self._called else 1
            self._called.add(op.operator.digest)
        return self._op_count

    def _follow(
        self,
        call: Call,
        args: Sequence[Any],
        results: Sequence[Any],
        values: Sequence[Value],
        source: Source | None,
    ) -> None:
        name = call.primitive.name
        for arg in args:
            # A call that hands its argument back has not used it up.
            if (known := self.liveness.find(arg)) is not None and not any(arg is result for result in results):
                known.consumed = True
                known.is_storage |= name == "random_wrap"
        for array, value in zip(results, values, strict=True):
            is_new = self.liveness.find(array) is None and not any(array is arg for arg in args)
            if is_new and arrays.is_device_array(array):
                self.liveness.track(array, value, source)
                self.liveness.results[-1].is_storage = name == "random_unwrap"

    def _atom(self, arg: Any, source: Source | None, taken: list[Any]) -> Atom:
        if (result := self.liveness.find(arg)) is not None:
            return result.value
        if arrays.is_device_array(arg):
            found = self.inputs.of_device_array(arg, source)
        elif np.ndim(arg) and arg.dtype != jax.dtypes.float0:
            found = self.inputs.of_host_array(arg, source, taken)
        else:
            # As under `jax.jit`. As inputs, Python's numbers would split one fused kernel into several.
            return constant(arg, jax.typeof(arg))
        if found.name is None and found.original is not None:
            found.name = self.names.of(found.original())
        return found.value

    def _leave_out_effect(self, what: str, args: Sequence[Any]) -> None:
        self.acted = True
        message = f"{what} ran once and is left out of the program"
        if what not in jaxprs.PRINTS:
            self.partial = f"the program leaves out {what}"
            message += "; what it was given counts as an output, and what it returned as an input"
        self._leave_out("effect", message, args)

    def _leave_out(self, kind: Any, message: str, args: Sequence[Any] = ()) -> None:
        for arg in args:
            self.liveness.show(arg)
        if message not in self.gaps and len(self.gaps) < _MAX_GAPS:
            self.gaps[message] = Gap(kind, self._line(), message)

    def _stop(self, why: str) -> None:
        message = f"recording stopped here, and the report covers only what came before: {why}"
        self.gaps[message] = Gap("limit", self._line(), message)
        self.partial = "recording stopped at a limit"
        self.liveness.freeze()
        observing.detach(self)

    def _line(self) -> int | None:
        source = innermost(sources.stack_traceback(), self.file)
        return None if source is None else source.line

    def release(self) -> None:
        """Let go of every array."""
        self.inputs.release()
        self.liveness.release()
