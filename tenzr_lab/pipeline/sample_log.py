"""Sampling the code's stack and the device from another thread, for the time that no exact span covers."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from tenzr_lab.analysis.costs.account import EARLIER_WORK, RECORDER, Key
from tenzr_lab.analysis.costs.samples import LOOP_BACKLOG, Observation, SeenLoop
from tenzr_lab.analysis.costs.stopwatches import Moment
from tenzr_lab.capture.turns import TurnCounter
from tenzr_lab.introspect import sampling
from tenzr_lab.pipeline import stacks
from tenzr_lab.pipeline.call_log import CallLog, CallOrigin, DeviceQueue

_NEAR = 0.02  # JAX's slow path, within this many seconds of an observed call, was taken for the recorder's sake.
_WAITS = ("block_until_ready", "asarray", "array", "asanyarray")  # These wait in C++, and leave no frame.
# This many stacks are read after the run, which is ten times faster. Later ones are read at once, or the report waits.
_READ_LATER = 100
_FOLDED_TICKS, _FOLDED_SLOWDOWN = 16, 3  # A folded loop's turns are alike, so after some samples fewer will do.


class _Tick(NamedTuple):
    time: float
    idle: float
    is_prompt: bool
    sample: stacks.Sample
    device: str | None
    loop: SeenLoop | None
    turns: int
    unfinished: CallOrigin | None


class SampleLog:
    """The samples of one run. `on_tick` runs on the sampler's thread, and the rest on the code's."""

    def __init__(self, file: str, device: DeviceQueue, log: CallLog) -> None:
        self._file, self._device, self._log = file, device, log
        self.end = float("inf")
        """When the code's last line was over."""
        self._ticks: list[_Tick] = []
        self._last: stacks.Sample | None = None
        self._watched: tuple[SeenLoop | None, TurnCounter | None] = None, None
        self._ticks_at_fold = 0

    def folded(self, loop: SeenLoop, watch: TurnCounter) -> None:
        """Note that a loop goes on unobserved."""
        self._watched, self._ticks_at_fold = (loop, watch), len(self._ticks)

    def unfolded(self) -> None:
        """Let go of the loop's watch. The loop itself is kept, since the device may still be running its calls."""
        self._watched = self._watched[0], None

    def on_tick(self, tick: sampling.Tick) -> int:
        """Keep a sample. Returns how many intervals to wait for the next, or 0 to stop."""
        if (sample := self._last) is None or (tick.time < self.end and sample.stack != tick.stack):
            sample = self._last = stacks.Sample(tick.stack, self._file)
        if len(self._ticks) > _READ_LATER:
            sample.place()
        (device, unfinished), (loop, watch) = self._device.running(), self._watched
        if tick.time >= self.end and self._device.has_only_earlier_work():
            device = None  # The code has left nothing of its own to wait for.
        turned = 0 if watch is None else watch.new_turns()
        loop = loop if watch is not None or device == LOOP_BACKLOG else None
        self._log.sample_times.append(tick.time)
        self._ticks.append(_Tick(tick.time, tick.idle, tick.is_prompt, sample, device, loop, turned, unfinished))
        if tick.time >= self.end and device is None:
            return 0
        is_steady = watch is not None and device is None and len(self._ticks) > self._ticks_at_fold + _FOLDED_TICKS
        return _FOLDED_SLOWDOWN if is_steady else 1

    def observations(self) -> list[Observation]:
        """The samples so far, with what the call log knows of the places that they point to."""
        found, seen = [], [call.end for call in self._log.calls]
        ticks = self._ticks[:]
        for key in (tick.sample.place().key for tick in ticks):
            if key.phase == "trace" and key.function:
                self._log.traced_at.setdefault(key.line, key.function)
        for time, idle, is_prompt, sample, device, loop, turned, _ in ticks:
            place = sample.place()
            key, is_busy = self._log.named(place.key), device is not None or loop is not None
            if place.is_on_slow_path and bisect.bisect(seen, time - _NEAR) < bisect.bisect(seen, time + _NEAR):
                key = RECORDER
            elif key.phase == "python" and place.site in self._log.called_at:
                key = Key("run", self._log.called_at[place.site], key.line)
            elif key.phase == "python" and loop is not None and place.callee in loop.jitted:
                key = Key("run", loop.jitted[place.callee], key.line)
            elif key.phase == "python" and (place.callee in _WAITS or (place.is_in_numpy and is_busy)):
                # NumPy's own work lets go of the GIL too, so there only time off the CPU is a wait.
                key, is_prompt = Key("run", "", key.line), is_prompt and place.callee == "block_until_ready"
            found.append(Observation(time, key, idle, is_prompt, device, place.is_in_jax, loop, turned, place.frames))
        return found

    def found_work_left(self) -> bool:
        """Whether the device was still running after the code's last line."""
        return any(tick.device is not None and tick.time > self.end for tick in self._ticks)

    def moments(self) -> Iterator[Moment]:
        """The samples as the search for stopwatches needs them. There are none if the device was always idle."""
        if not any(tick.unfinished for tick in self._ticks):
            return
        before = self._log.start
        for tick in self._ticks[:]:
            frames = tick.sample.place().frames if tick.time < self.end else ()
            # A call that was made after the stack was read says nothing of that stack.
            if (call := tick.unfinished) is None or call.stack is None or call.seen_at > tick.time:
                yield Moment(tick.time - before, frames, "", ())
            elif call.function != EARLIER_WORK:
                name = "" if call.function == LOOP_BACKLOG else call.function
                called_from = stacks.place_of(call.stack, self._file).frames
                yield Moment(tick.time - max(before, call.seen_at), frames, name, called_from)
            before = tick.time
