"""How long JAX itself spends compiling. The names of its monitoring events are private."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from jax._src import dispatch, monitoring

_STAGES = (dispatch.JAXPR_TRACE_EVENT, dispatch.JAXPR_TO_MLIR_MODULE_EVENT, dispatch.BACKEND_COMPILE_EVENT)


@dataclasses.dataclass
class Compiles:
    """A running total of JAX's compiles, and of the seconds spent tracing, lowering and compiling."""

    count: int = 0
    seconds: float = 0.0

    def without(self, elapsed: float) -> float:
        """A guess at what a run of `elapsed` seconds would take when warm.

        A first run also fills caches that report no event. That work is taken to be as much again.
        """
        return max(0.0, elapsed - 2 * self.seconds)


@contextlib.contextmanager
def counting_compiles() -> Iterator[Compiles]:
    """Count the compiles that JAX makes on this thread."""
    total, thread = Compiles(), threading.get_ident()

    def listen(event: str, duration: float, **_: object) -> None:
        if event in _STAGES and threading.get_ident() == thread:
            total.count += event == dispatch.BACKEND_COMPILE_EVENT
            total.seconds += duration

    monitoring.register_event_duration_secs_listener(listen)
    try:
        yield total
    finally:
        # The code being counted may have called `clear_event_listeners`.
        if listen in monitoring.get_event_duration_listeners():
            monitoring.unregister_event_duration_listener(listen)
