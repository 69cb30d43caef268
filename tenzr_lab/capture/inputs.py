"""The arrays that recorded code reads and did not compute, kept so that its program can run again."""

import dataclasses
import sys
import weakref
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import psutil

from tenzr_lab.capture.building import InputOperand
from tenzr_lab.compat import arrays, sources

MAX_RETAINED_BYTES = 256 * 2**20
"""A tape stops before it alone keeps more inputs alive than this, as it would under a stream of batches."""
MAX_COPIED_BYTES = 128 * 10**6
"""How much a tape keeps of a state that jitted calls replace or donate. A loop has two tapes, so twice this is kept."""


class TooMuchRetained(Exception):
    """The tape alone would keep more than `MAX_RETAINED_BYTES` of inputs alive."""


@dataclasses.dataclass(eq=False, slots=True)
class Input:
    operand: InputOperand
    data: Any
    """The array, or a copy of a NumPy array as it was when JAX read it."""
    original: weakref.ref[Any] | None
    """The object that the user may have a name for."""
    stack: sources.Traceback
    """The stack of the first call that read the array."""
    name: str | None = None
    unrounded: np.ndarray | None = None
    """A copy of a NumPy array of floats as it was before JAX rounded it, kept only for `--show numerics`."""

    @property
    def nbytes(self) -> int:
        return arrays.nbytes(self.operand.aval)

    def is_retained(self) -> bool:
        """Whether only the tape keeps the data alive. Its two references are then `self.data` and the argument."""
        return arrays.is_host_array(self.data) or (sys.getrefcount(self.data) <= 2 and not self.data.is_deleted())


class Inputs:
    """Inputs in order of first use. They are numbered down from -1, and results up from 0."""

    def __init__(self, for_numerics: bool = False) -> None:
        self.for_numerics = for_numerics
        self.all: list[Input] = []
        self._by_identity: dict[int, Input] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._bytes = self._copied_bytes = 0

    def __contains__(self, array: object) -> bool:
        known = self._by_identity.get(id(array))
        return known is not None and known.data is array

    def keep_copies(self, donated: Sequence[Any]) -> None:
        """Copy the arrays that a call is about to donate, if there is room for them all."""
        present = [array for array in donated if not array.is_deleted() and array.is_fully_addressable]
        self._copied_bytes += sum(arrays.nbytes(array.aval) for array in present)
        if self._copied_bytes <= self._most_kept():
            self._copies.update({id(array): (array, arrays.device_copy(array)) for array in present})

    def let_go_of_old_state(self) -> None:
        """Release a large state that only the tape keeps alive, as after `state = step(state)`."""
        if self._bytes > MAX_COPIED_BYTES:
            old = [item for item in self.all if arrays.is_device_array(item.data) and item.is_retained()]
            if sum(item.nbytes for item in old) > self._most_kept():
                for item in old:
                    item.data = arrays.deleted()

    def _most_kept(self) -> float:
        return psutil.virtual_memory().available / 4 if self.for_numerics else MAX_COPIED_BYTES

    def usable(self, array: Any) -> Any:
        """The copy that was made before an array was donated, or else the array itself."""
        return self._copies.get(id(array), (None, array))[1]

    def of_device_array(self, array: Any, stack: sources.Traceback) -> Input:
        if (known := self._by_identity.get(id(array))) is not None and known.data is array:
            return known
        self._check_room(0)
        # An array that has been donated no longer knows its layout, but its copy does.
        placement = arrays.placement(self.usable(array))
        operand = InputOperand(~len(self.all), arrays.type_of(array), placement)
        return self._add(Input(operand, array, weakref.ref(array), stack), id(array))

    def of_host_array(self, array: np.ndarray, stack: sources.Traceback, taken: list[Any]) -> Input:
        """The input for NumPy data, which JAX passes on as a view or a cast of the user's original array.

        `taken` collects the originals of one call's arguments, since two of them may hold equal data.
        """
        aval, array = arrays.abstract(array), np.asarray(array)
        candidates = {id(candidate): candidate for candidate in arrays.host_arguments()}
        matches = [candidate for candidate in candidates.values() if _is_origin(candidate, array)]
        unclaimed = (match for match in matches if not any(match is other for other in taken))
        original = next(unclaimed, matches[0] if matches else None)
        taken.append(original)
        is_rounded = original is not None and original.dtype.kind in "fc" and original.itemsize > array.itemsize
        unrounded = np.array(original) if self.for_numerics and is_rounded else None
        known = self._by_identity.get(id(original))
        if (
            known is not None
            and known.original is not None
            and known.original() is original
            and known.operand.aval == aval
            and _same_bits(np.asarray(known.data), array)
            and (known.unrounded is None or unrounded is None or _same_bits(known.unrounded, unrounded))
        ):
            return known
        self._check_room(array.nbytes)
        reference = None if original is None else weakref.ref(original)
        operand = InputOperand(~len(self.all), aval, None)
        new = Input(operand, arrays.host_copy(array, aval), reference, stack, unrounded=unrounded)
        return self._add(new, id(original))

    def _add(self, new: Input, identity: int) -> Input:
        self.all.append(new)
        self._by_identity[identity] = new
        self._bytes += new.nbytes
        return new

    def _check_room(self, more: int) -> None:
        if self._bytes + more > MAX_RETAINED_BYTES:
            retained = sum(item.nbytes for item in self.all if item.is_retained())
            if retained + more > MAX_RETAINED_BYTES:
                raise TooMuchRetained

    def keep_only(self, used: Container[object]) -> None:
        self.all = [item for item in self.all if item.operand.number in used]
        self._copies = {
            id(item.data): self._copies[id(item.data)] for item in self.all if id(item.data) in self._copies
        }
        self._by_identity.clear()

    def release(self) -> None:
        self.all.clear()
        self._by_identity.clear()
        self._copies.clear()


def _is_origin(candidate: np.ndarray, array: np.ndarray) -> bool:
    """Whether the data that a primitive got is `candidate`, a view of it, or a cast of it."""
    if candidate.shape != array.shape or candidate.dtype.kind in "OSUMm":
        return False
    if candidate.dtype == array.dtype:
        return np.may_share_memory(candidate, array) or _same_bits(candidate, array)
    if candidate.dtype.kind == "c" and array.dtype.kind != "c":
        return False
    # A sample is enough to tell which argument JAX cast. To decide if an input has changed, all of it is compared.
    stride = slice(None, None, max(1, array.size // 1024))
    with np.errstate(all="ignore"):
        return _same_bits(candidate.flat[stride].astype(array.dtype), np.asarray(array).flat[stride])


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    first, second = (np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (a, b))
    return np.array_equal(first, second)
