"""Following a record's results through Python, to tell its outputs from its intermediates.

An output is a result that is alive at the end, that Python read, or that nothing consumed and that the
user's code dropped. What JAX drops unused, such as the primal under `grad`, is not one.
"""

import dataclasses
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tenzr_lab.compat import sources
from tenzr_lab.program.ir import Value
from tenzr_lab.program.source import Place

# Small results that Python read are kept, to compare with. The rest are computed again by a replay.
_MAX_KEPT_BYTES = 2**24


@dataclasses.dataclass(eq=False, slots=True)
class Result:
    value: Value
    reference: weakref.ref[Any]
    place: Place
    consumed: bool = False
    shown: bool = False
    is_storage: bool = False
    """It lives on as the inside of a typed PRNG key."""
    kept: Any = None


class Liveness:
    """Knows which live array is which result, and keeps no intermediate alive."""

    def __init__(self) -> None:
        self.results: list[Result] = []
        self._alive: dict[int, Result] = {}
        self._kept_bytes = 0
        self._is_collecting = False

    def __enter__(self) -> None:
        gc.callbacks.append(self._on_collection)

    def __exit__(self, *_: object) -> None:
        gc.callbacks.remove(self._on_collection)

    def find(self, array: object) -> Result | None:
        result = self._alive.get(id(array))
        return result if result is not None and result.reference() is array else None

    def track(self, array: Any, value: Value, place: Place) -> Result:
        identity = id(array)
        result = Result(value, weakref.ref(array, lambda _: self._died(identity)), place)
        self._alive[identity] = result
        self.results.append(result)
        return result

    def show(self, array: object) -> None:
        """Note that an array left JAX."""
        if (result := self.find(array)) is not None and not result.shown:
            result.shown = True
            if self._kept_bytes + result.value.nbytes <= _MAX_KEPT_BYTES:
                self._kept_bytes += result.value.nbytes
                result.kept = array

    def freeze(self) -> None:
        """The record ends here, while the code goes on: whatever is alive now is needed later."""
        for result in list(self._alive.values()):
            result.shown |= not result.is_storage
        self._alive.clear()

    def alive(self) -> Iterator[tuple[Result, Any]]:
        for result in self.results:
            if (array := result.reference()) is not None and not array.is_deleted():
                yield result, array

    def release(self) -> None:
        self._alive.clear()
        self.results.clear()

    def _on_collection(self, phase: str, _: object) -> None:
        self._is_collecting = phase == "start"

    def _died(self, identity: int) -> None:
        result = self._alive.pop(identity, None)
        # The collector runs at arbitrary moments, so the stack says nothing about whose garbage this is.
        if result is not None and not result.consumed and not self._is_collecting:
            frame = sys._getframe(1).f_back
            result.shown |= frame is None or not (_never_returned(result, frame) or _dropped_by_library(frame))


def _never_returned(result: Result, frame: FrameType) -> bool:
    """Whether the library call that computed a result is only now returning, and takes it along as a local."""
    steps = list(zip(*result.place.stack.raw_frames(), strict=True))
    return any(
        code is frame.f_code and offset == frame.f_lasti and not sources.is_user_file(callee.co_filename)
        for (callee, _), (code, offset) in itertools.pairwise(steps)
    )


def _dropped_by_library(frame: FrameType | None) -> bool:
    while frame is not None:
        file = frame.f_code.co_filename
        if not sources.is_user_file(file):
            if sources.is_jax_file(file):
                if not file.endswith(("tree.py", "tree_util.py")):
                    return True
            elif "jax" in frame.f_globals and not sources.is_own_file(file):
                return True  # A library built on JAX, with its own `grad`.
        elif sources.is_top_level(frame.f_code):
            return False
        frame = frame.f_back
    return False
