"""Telling the recorded code from the other tasks that run on its thread while it awaits."""

import inspect
import sys
import threading
from types import FrameType

_COROUTINE = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR


class CurrentTask:
    """The async task that creates this object, or outside any coroutine its thread. It works with any event loop."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        # A task is a chain of coroutines that await each other. Only the outermost is sure to last as long as the task.
        self._outermost: FrameType | None = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_flags & _COROUTINE:
                self._outermost = frame
            elif self._outermost is not None and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                break
            frame = frame.f_back

    def is_running(self) -> bool:
        """Whether the calling code runs in that task."""
        # The frame of a suspended coroutine has no caller.
        return threading.get_ident() == self._thread and (self._outermost is None or self._outermost.f_back is not None)
