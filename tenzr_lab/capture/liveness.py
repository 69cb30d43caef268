"""Following the results of recorded calls through Python, to tell the outputs from the intermediates.

An output is a result that is alive at the end, that Python read, or that the cell's own code dropped unused.
A value that JAX or a helper discards, such as the primal under `grad`, is not an output.
"""

import contextlib
import gc
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Container, Iterator
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, Generic, TypeVar

from tenzr_lab.capture.building import Entry
from tenzr_lab.compat import arrays, sources
from tenzr_lab.introspect import bytecode, reachable

_Item = TypeVar("_Item")
# Small results that Python read are kept, to compare with. The rest are computed again by a replay.
_MAX_KEPT_BYTES = 2**24


class Result(weakref.ref[Any]):
    """A weak reference to an array that a call returned, with what has become of the array."""

    __slots__ = ("consumed", "entry", "freed", "identity", "is_discarded", "is_storage", "kept", "number", "shown")
    number: int
    """The result's position among all the results of its tape."""
    identity: int
    entry: Entry
    consumed: bool
    """True if a later call took the array as an operand."""
    shown: bool
    """True if the array is an output even if it dies: Python read it, or the code after the tape needs it."""
    is_storage: bool
    """True for the integer array inside a typed PRNG key."""
    is_discarded: bool
    """True if a helper computed the array and dropped it unused."""
    kept: Any
    """If Python read the array, another array with the same buffer."""
    freed: float
    """How many results there were when the array died or was donated."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def data(self) -> Any | None:
        """The array, or else the one in `kept`. None if the data is gone."""
        array = self.kept if (array := self()) is None else array
        return None if array is None or array.is_deleted() else array


_collector = SimpleNamespace(is_running=False)


@contextlib.contextmanager
def watching_the_collector() -> Iterator[None]:
    """Inside this context, `Liveness` can tell when the garbage collector frees a result."""

    def on_collection(phase: str, _: object) -> None:
        _collector.is_running = phase == "start"

    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)
        _collector.is_running = False


class Liveness:
    """Knows which live array is which result, and keeps no intermediate alive. `root` is as for `Tape`."""

    def __init__(self, root: CodeType | None = None) -> None:
        self.results: list[Result] = []
        self._root = root
        self._may_read: dict[CodeType, bool] = {}
        self.by_identity: dict[int, Result] = {}
        self._kept_bytes = 0
        self._on_death: Callable[[Result], None] | None = self._died  # One bound method for all the results.

    def find(self, array: object) -> Result | None:
        result = self.by_identity.get(id(array))
        return result if result is not None and result() is array else None

    def track(self, array: Any, number: int, entry: Entry, *, is_storage: bool) -> None:
        """Follow a call's result, unless an earlier call has returned the same array."""
        if (known := self.by_identity.get(id(array))) is not None and known() is array:
            return
        result = self.by_identity[id(array)] = Result(array, self._on_death)
        result.number, result.identity, result.entry, result.is_storage = number, id(array), entry, is_storage
        result.consumed = result.shown = result.is_discarded = False
        result.kept, result.freed = None, math.inf
        self.results.append(result)

    def show(self, array: Any) -> None:
        """Note that code outside JAX has read an array, which makes it an output."""
        if (result := self.find(array)) is not None and not result.shown:
            result.shown = True
            if self._kept_bytes + arrays.nbytes(array.aval) <= _MAX_KEPT_BYTES and not arrays.is_deleted(array):
                self._kept_bytes += arrays.nbytes(array.aval)
                result.kept = arrays.twin(array)

    def donate(self, result: Result) -> None:
        result.freed = min(result.freed, len(self.results))

    def freeze(self) -> None:
        """Make every live result an output. The tape ends here, and the code that goes on may need any of them."""
        for result in list(self.by_identity.values()):
            result.shown |= not result.is_storage
        self.by_identity.clear()

    def keep_only(self, count: int, taken: Container[object]) -> None:
        """Drop the results from the number `count` on. The results numbered in `taken` become outputs."""
        self.results = [result for result in self.results if result.number < count]
        for result in self.results:
            result.shown |= result.number in taken

    def alive(self) -> Iterator[tuple[Result, Any]]:
        for result in self.results:
            if (array := result()) is not None and not array.is_deleted():
                yield result, array

    def release(self) -> None:
        self.by_identity.clear()
        self.results.clear()
        self._on_death = None

    def _died(self, result: Result) -> None:
        if self.by_identity.pop(result.identity, None) is None:
            return
        if result.freed == math.inf:
            result.freed = len(self.results)
        # The collector runs at arbitrary moments, so the stack says nothing about whose garbage this is.
        if not result.consumed and not _collector.is_running:
            frame = sys._getframe().f_back
            if frame is None:
                result.shown = True
            elif not (sources.never_returned(result.entry.stack, frame) or sources.is_library_at_work(frame)):
                result.is_discarded = self._is_discarded(result, frame)
                result.shown |= not result.is_discarded

    def _is_discarded(self, result: Result, frame: FrameType) -> bool:
        """Whether a result that dies unused in `frame` never got out of the user's helpers, and none of them read it.

        NumPy reads an array without JAX knowing, so that has to be ruled out from the helpers' code.
        """
        calls = sources.user_calls(result.entry.stack)
        helpers = list(itertools.takewhile(lambda call: self._is_helper(call[0]), calls))
        is_returning = any(code is frame.f_code and offset == frame.f_lasti for code, offset in calls[1:])
        if not helpers or not (is_returning or self._is_helper(frame.f_code)):
            return False
        for code, offset in helpers:
            if (fate := bytecode.fate_of_result(code, offset)) != "returned":
                if fate == "ignored":
                    return True
                break
        codes = {code for code, _ in helpers} | ({frame.f_code} if self._is_helper(frame.f_code) else set())
        for code in codes - self._may_read.keys():
            self._may_read[code] = reachable.may_read_arrays(code, frame.f_globals)
        return not any(self._may_read[code] for code in codes)

    def _is_helper(self, code: CodeType) -> bool:
        is_of_the_cell = code is self._root or sources.is_top_level(code) or sources.is_timed_statement(code)
        return not is_of_the_cell and sources.is_user_file(code.co_filename)


class WeakIdentityMap(Generic[_Item]):
    """Like a `WeakKeyDictionary`, for keys such as arrays and refs, which have no hash."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], _Item]] = {}

    def get(self, key: object) -> _Item | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def set(self, key: object, item: _Item) -> None:
        identity, entries = id(key), self._entries
        entries[identity] = weakref.ref(key, lambda _: entries.pop(identity, None)), item

    def items(self) -> Iterator[tuple[Any, _Item]]:
        for reference, item in list(self._entries.values()):
            if (key := reference()) is not None:
                yield key, item

    def drop(self, key: object) -> None:
        self._entries.pop(id(key), None)

    def clear(self) -> None:
        self._entries.clear()
