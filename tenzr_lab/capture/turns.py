"""Counting the turns of a loop, and noticing its end, while JAX runs unobserved at its plain speed.

A turn is one iteration. Only the loop's own frame is watched: through `sys.monitoring`, or on Python 3.11 through a
trace function. Neither replaces the hook of a debugger, a profiler or a coverage tool. Where no hook is free, the
recorder counts the loop's calls instead, which keeps them on JAX's slow path.
"""

import ctypes
import inspect
import math
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any

from tenzr_lab.compat import monitoring
from tenzr_lab.introspect import bytecode, names

_monitoring: Any = getattr(sys, "monitoring", None)
_FREE_TOOLS = (4, 3)  # The other ids are reserved for debuggers, coverage tools, profilers and optimisers.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAX_KEPT_FRAMES = 2  # A loop that keeps more frames might keep that of its last call, which would hide its end.
_EVENTS_PER_PAUSE = 4  # What a pause in tracing costs, in calls of a trace function.


class TurnSizes:
    """Finds out whether some turns of a loop make more calls than others."""

    def __init__(self) -> None:
        self._so_far, self._fewest, self._most = 0, math.inf, 0

    def end(self, calls_so_far: int, *, is_whole: bool = True) -> None:
        """Note the end of a turn. `is_whole` is False if only some of its calls were counted."""
        size, self._so_far = calls_so_far - self._so_far, calls_so_far
        if size > self._most:
            self._most = size
        if is_whole and size < self._fewest:
            self._fewest = size

    @property
    def differ(self) -> bool:
        return self._most > self._fewest


class TurnCounter:
    """Counts the turns that get from `head` to any of `anchors`, until the frame leaves `span`. All are offsets.

    Args:
        on_end: Is called at most once, with True if the frame left the loop, and False if the watch had to give up.
            It may run inside a trace function, so it must not read the frame's variables.
    """

    def __init__(
        self, frame: FrameType, span: range, head: int, anchors: Collection[int], on_end: Callable[[bool], None]
    ) -> None:
        self.turns = self._reported = 0
        self.why_lost = "a debugger or another tracer took over inside it"
        """Why the loop's end was missed. It is shown if the code ends before `on_end` has been called."""
        self.is_exact = True
        """False if turns that made no call of JAX may have gone by unseen."""
        self._frame: FrameType | None = frame
        self._span, self._head, self._anchors, self._on_end = span, head, frozenset(anchors), on_end
        self._is_counted = True
        self._calls = monitoring.CallCounter()
        self.sizes = TurnSizes()
        steps = [s for s in bytecode.instructions(frame.f_code) if s.offset >= head and s.opname != "EXTENDED_ARG"]
        self._body = steps[1].offset if steps[0].opname == "FOR_ITER" else None
        """In a `for` loop, the offset at which the iterator has given its item."""
        self._calls_at_head: int | None = None
        self._left_out = 0
        """How many JAX calls that iterator made. Iterating over an array slices it, which is not a turn's work."""

    def stop(self) -> None:
        """Remove the hooks, and let go of the frame."""
        self._frame = None
        self._calls.stop()
        self.sizes.end(self._calls.count() - self._left_out, is_whole=False)

    def new_turns(self) -> int:
        """The number of turns since the last call of this method."""
        before, self._reported = self._reported, self.turns
        return self._reported - before

    def _end(self, has_left: bool) -> None:
        if self._frame is not None:
            self.stop()
            self._on_end(has_left)

    def _reached(self, offset: int) -> None:
        calls = None
        if self._calls_at_head is not None:
            self._left_out += (calls := self._calls.count()) - self._calls_at_head
            self._calls_at_head = None
        if offset == self._head:
            self._is_counted = False
            self._calls_at_head = None if self._body is None else self._calls.count()
        if offset in self._anchors:
            if not self._is_counted:
                calls = self._calls.count() if calls is None else calls
                self.sizes.end(calls - self._left_out, is_whole=self.turns > 0)
                self.turns += 1
            self._is_counted = True
        elif offset not in self._span:
            self._end(True)


def watch(
    frame: FrameType, span: range, head: int, calls: Collection[int], affordable: int, on_end: Callable[[bool], None]
) -> TurnCounter | None:
    """Start to count the turns after the current one, if that can be done.

    Args:
        calls: The offsets from which the loop calls JAX. A turn that reaches none of them is not counted.
        affordable: How many calls of a trace function in each turn cost less than observing JAX would.
    """
    code = frame.f_code
    # A generator may never be resumed, and a loop in C has no bytecode.
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR) or len(span) == 1:
        return None
    steps = bytecode.instructions(code)
    # A frame's offset may be in an instruction's cache. An iterator is also called once more than there are turns.
    indices = {max(index for index, step in enumerate(steps) if step.offset <= call) for call in calls}
    anchors = {steps[index + (steps[index].opname == "FOR_ITER")].offset for index in indices}
    if _monitoring is not None:
        tool = next((tool for tool in _FREE_TOOLS if _monitoring.get_tool(tool) is None), None)
        return None if tool is None else _Monitored(frame, span, head, anchors, on_end).start(tool)
    # A debugger may have replaced `settrace` itself, to complain of any other caller.
    if sys.gettrace() is not None or frame.f_trace is not None or type(sys.settrace) is not types.BuiltinFunctionType:
        return None
    return _Traced(frame, span, head, anchors, on_end).start(affordable)


class _Monitored(TurnCounter):
    """Counts turns with `sys.monitoring`."""

    def start(self, tool: int) -> TurnCounter:
        assert self._frame is not None
        self._tool, self._code, events = tool, self._frame.f_code, _monitoring.events
        self._returns = {step.offset for step in bytecode.instructions(self._code) if step.opname.startswith("RETURN_")}
        self._marked = {self._head, self._body, *self._anchors, *self._returns}
        _monitoring.use_tool_id(tool, "tenzr-lab")
        _monitoring.register_callback(tool, events.INSTRUCTION, self._on_instruction)
        _monitoring.register_callback(tool, events.PY_UNWIND, self._on_unwind)
        _monitoring.set_events(tool, events.PY_UNWIND)  # It cannot be asked for in one function alone.
        _monitoring.set_local_events(tool, self._code, events.INSTRUCTION)
        return self

    def stop(self) -> None:
        if self._frame is not None:
            super().stop()
            _monitoring.set_local_events(self._tool, self._code, 0)
            _monitoring.set_events(self._tool, 0)
            for event in (_monitoring.events.INSTRUCTION, _monitoring.events.PY_UNWIND):
                _monitoring.register_callback(self._tool, event, None)
            _monitoring.free_tool_id(self._tool)

    def _on_instruction(self, _: CodeType, offset: int) -> Any:
        if offset in self._span and offset not in self._marked:
            return _monitoring.DISABLE
        if sys._getframe(1) is self._frame:
            self._reached(-1 if offset in self._returns else offset)
        return None

    def _on_unwind(self, *_: object) -> None:
        if sys._getframe(1) is self._frame:
            self._end(True)


class _Pause:
    """The `f_trace` of a frame that runs untraced. It is freed with that frame, and then turns tracing on again."""

    __slots__ = ("number", "watch")
    number: int
    watch: "_Traced"

    def __call__(self, *_: object) -> None:
        """A tracer that starts inside the frame sends the frame's events here."""

    def __del__(self) -> None:
        self.watch.on_freed(self.number, sys._getframe().f_back)


class _Traced(TurnCounter):
    """Counts turns with a trace function.

    A trace function halves the speed of all Python, so tracing pauses for each function that the loop calls. A pause
    ends when the function's frame is freed. A traceback can keep that frame for longer, so during a pause each call of
    JAX checks that the frame is still on the stack.
    """

    def start(self, affordable: int) -> TurnCounter:
        frame, calls = self._frame, self._calls
        assert frame is not None
        self._affordable, self._thread = affordable, threading.get_ident()
        self._events = self._kept_frames = 0
        self._can_pause = self._has_called_jax = False
        self._pause: tuple[int, Callable[..., Any] | None, FrameType | None, int, int] | None = None
        """The pause's number, the trace function to put back, the caller, the callee's `id`, and the loop's offset."""
        self._flags = frame.f_trace_lines, frame.f_trace_opcodes
        # Python would copy the variables before each event, and that copy would keep arrays alive.
        names.in_frame(frame)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        starts = dict(_start_of_run(frame.f_code, anchor) for anchor in self._anchors)
        self._anchors, self._first_anchor = frozenset(starts), min(starts)
        self._needs_opcodes = not all(starts.values())
        frame.f_trace_lines, frame.f_trace_opcodes = True, self._needs_opcodes
        can_await, calls.checked_hook = frame.f_code.co_flags & inspect.CO_COROUTINE, self._on_jax_call

        def on_call(callee: FrameType, *_: object) -> _Pause | None:
            self._events += 1
            if (loop := self._frame) is None:  # Someone saved this function, and has put it back.
                sys.settrace(None)
                return None
            # A generator's frame outlives each call, and a loop that awaits is resumed inside some other call.
            if callee.f_code.co_flags & _RESUMABLE or (can_await and loop.f_back is None):
                return None
            # The check needs JAX's hook, which the calls of some functions never reach.
            self._can_pause = self._can_pause or (self.turns > 1 and calls.hook.cache_info().misses >= self.turns)
            if not self._can_pause or self._kept_frames >= _MAX_KEPT_FRAMES or calls.get_hook() is not calls.hook:
                return None
            self._events += _EVENTS_PER_PAUSE
            pause = _Pause()
            pause.watch, pause.number = self, self._events
            self._pause = self._events, sys.gettrace(), callee.f_back, id(callee), loop.f_lasti
            self._has_called_jax = False
            calls.set_hook(calls.checked_hook)
            sys.settrace(None)
            return pause

        # `on_call` is freed if another trace function takes its place, as on `breakpoint()`, or if Ctrl-C lands in it.
        self._on_call = weakref.ref(on_call, lambda _: self._end(False))
        frame.f_trace = self._on_event
        sys.settrace(on_call)
        return self

    def stop(self) -> None:
        if (frame := self._frame) is not None:
            super().stop()
            if frame.f_trace == self._on_event:
                frame.f_trace = None
            frame.f_trace_lines, frame.f_trace_opcodes = self._flags
            if sys.gettrace() is (self._on_call() or False):
                sys.settrace(None)
            elif self._pause is not None and sys.gettrace() is None:
                self.why_lost = "a traceback or a frame that the code kept hid its end"
            self._pause = None

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        self._events += 1
        if event == "return":
            if not frame.f_code.co_flags & inspect.CO_COROUTINE or not _yields_at(frame.f_code, frame.f_lasti):
                self._end(True)
        elif event == "line" and self._needs_opcodes:
            frame.f_trace_opcodes = True  # The same instruction now gets an event of that kind too.
        elif event != "exception":
            offset = frame.f_lasti
            # For a loop with very many lines and small calls in each turn, tracing costs more than observing.
            if offset == self._head and self._events > self._affordable * (self.turns + 4):
                self._end(False)
            else:
                self._reached(offset)
                # The rest of a counted turn needs no events. The jump back makes a line event, also within one line.
                if self._needs_opcodes and self._is_counted and self._frame and offset >= self._first_anchor:
                    frame.f_trace_opcodes = False

    def on_freed(self, number: int, current: FrameType | None) -> None:
        """End the pause with this number, whose frame was freed while the frame `current` ran."""
        if self._pause is not None and self._pause[0] == number and self._frame is not None:
            _, _, caller, callee, offset = self._pause
            if current is caller and self._frame.f_lasti == offset:
                self._resume()
            elif threading.get_ident() == self._thread:  # Otherwise JAX's next call ends the pause.
                # A debugger frees the pause early, when it takes over the frames on the stack.
                if _on_stack(callee) is None:
                    self._catch_up(offset, has_missed_a_call=False)
                self._resume()

    def _on_jax_call(self, *_: object) -> None:
        if self._pause is not None and self._frame is not None and threading.get_ident() == self._thread:
            callee, offset = self._pause[3:]
            # Most pauses are for one op, and walking the stack for that op would double their cost.
            needs_check, self._has_called_jax = self._has_called_jax or self._frame.f_lasti != offset, True
            # A later frame can have the same `id`, if Ctrl-C kept the pause from ending.
            if needs_check and ((frame := _on_stack(callee)) is None or frame.f_trace is None):
                self._kept_frames += 1
                self._catch_up(offset, has_missed_a_call=True)
                self._resume()
        self._calls.hook()

    def _catch_up(self, paused_at: int, *, has_missed_a_call: bool) -> None:
        """Count what the loop's frame did untraced. It has gone no further than to its next call of JAX."""
        assert self._frame is not None
        self.is_exact = False
        if (offset := self._frame.f_lasti) in self._span and _on_stack(id(self._frame)) is not None:
            if offset <= paused_at:
                self._reached(self._head)
            if offset >= self._first_anchor != self._head:
                self._reached(self._first_anchor)
            self._frame.f_trace_opcodes = self._needs_opcodes
        elif has_missed_a_call:
            self.stop()
        else:
            self._end(True)

    def _resume(self) -> None:
        pause, self._pause, calls = self._pause, None, self._calls
        if pause is not None:
            if calls.get_hook() is calls.checked_hook:
                calls.set_hook(calls.hook)
            if sys.gettrace() is None:
                sys.settrace(pause[1])
            else:
                self._end(False)


def _on_stack(identity: int) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != identity:
        frame = frame.f_back
    return frame


def _yields_at(code: CodeType, offset: int) -> bool:
    return any(step.offset == offset and step.opname == "YIELD_VALUE" for step in bytecode.instructions(code))


def _start_of_run(code: CodeType, offset: int) -> tuple[int, bool]:
    """The first instruction on its line that always leads to the one at `offset`, and whether it gets a line event."""
    steps = [step for step in bytecode.instructions(code) if step.offset <= offset]
    lines = [step.positions and step.positions.lineno for step in steps]
    for index in range(len(steps) - 1, 0, -1):
        if lines[index - 1] != lines[index]:
            return steps[index].offset, True
        if steps[index].is_jump_target or "JUMP" in steps[index - 1].opname or steps[index - 1].opname == "FOR_ITER":
            return steps[index].offset, False
    return offset, False
