"""The recorder of a `Run`, which also tells the meter of each call and the session of each donation."""

import contextlib
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

from tenzr_lab.analysis.costs.samples import SeenLoop
from tenzr_lab.capture import lifetimes
from tenzr_lab.capture.loops import Loop, jitted_functions
from tenzr_lab.capture.parts import CellSection, FoldedLoop
from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.compat import jaxprs, sources
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.introspect.names import Names
from tenzr_lab.pipeline.accounting import HeldArrays, Meter
from tenzr_lab.pipeline.options import Options
from tenzr_lab.recompiles.monitor import CompileMonitor


class MeteredRecorder(Recorder):
    """Each of `other_holders` returns the copies of arrays that another observer holds."""

    def __init__(
        self,
        known: Names,
        file: str,
        options: Options,
        meter: Meter,
        compiles: CompileMonitor,
        other_holders: Sequence[HeldArrays],
        *,
        keeps_dropped: bool,
        is_script: bool,
    ) -> None:
        super().__init__(
            known,
            file,
            options.max_ops,
            check_stale=compiles.stale_note,
            remembers=True,
            for_numerics="numerics" in options.show,
            keeps_dropped=keeps_dropped,
            is_script=is_script,
        )
        self._meter, self._log, self._donations = meter, meter.log, compiles.donations
        self._other_holders = other_holders
        self._seen: dict[FoldedLoop, SeenLoop] = {}

    def held_if_partial(self) -> Iterable[Any] | None:
        """The arrays that the observers hold; or None, as long as the tapes have every call."""
        tapes = [part.tape for part in (*self.parts.all, self._section, self._iteration) if part is not None]
        if all(tape.partial is None for tape in tapes):
            return None
        others = (array for held in self._other_holders for array in held() or ())
        return [*others, *(array for tape in tapes for array in lifetimes.held_for(tape))]

    def starting(self, call: Call, args: Sequence[Any]) -> None:
        since = perf_counter()
        super().starting(call, args)
        try:
            if jaxprs.donates(call):
                self._donations.add(call, args, sources.stack_traceback())
            if self.running_call is not None:
                self._log.starting(call, self.running_call[1], args, self.stack, since)
        except Exception:  # noqa: BLE001 (the user's code is on the stack, and the samples then cover this call)
            pass

    def executed(self, call: Call, args: Sequence[Any], results: Sequence[Any]) -> None:
        since = perf_counter()
        try:
            log = self._log.returned(call, args, results, since)
        except Exception:  # noqa: BLE001 (as above)
            log = None
        super().executed(call, args, results)
        if log:
            log[-1] = perf_counter()

    def raised(self) -> None:
        super().raised()
        self._log.raised()

    def _step_aside(self, section: CellSection, part: FoldedLoop, loop: Loop, names: Names, operands: int) -> None:
        if part not in self._seen:  # Once the loop is watched, its frame's variables must not be read.
            frame = next(frame for frame in self._frames() if frame.f_code is loop.code)
            self._log.read()
            count = len(section.marks) - 1 - loop.first  # The last mark's call is yet to run.
            self._seen[part] = SeenLoop(self._log.calls[-count:], loop.finished, jitted_functions(frame, loop.span))
        super()._step_aside(section, part, loop, names, operands)
        if self._visit is not None and self._visit.watch is not None:
            self._meter.samples.folded(self._seen[part], self._visit.watch)

    def _watch_ended(self, has_left: bool) -> None:
        super()._watch_ended(has_left)
        with contextlib.suppress(Exception):  # The user's code is on the stack.
            self._meter.unfolded(self.held_if_partial)
