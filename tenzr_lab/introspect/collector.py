"""Holding back Python's garbage collector while the workbench works."""

import contextlib
import gc
from collections.abc import Iterator

_YOUNG_COLLECTIONS = 200  # Python goes on to the next generation after 10.


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the collector off for work that makes many objects and no garbage, and would set off a full collection."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def collecting_only_young_objects() -> Iterator[None]:
    """Put off collections of the whole heap, which take 0.1 s or more once JAX is imported.

    A report's many short-lived objects would count as old, and set one off. Young garbage is collected as usual.
    """
    usual = gc.get_threshold()
    raised = (usual[0], max(usual[1], _YOUNG_COLLECTIONS), *usual[2:])
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        if gc.get_threshold() == raised:
            gc.set_threshold(*usual)
