"""The arrays that are in memory at one moment."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tenzr_lab.program.source import Source

KINDS = ("input", "constant", "output", "kept for the backward pass", "temporary")
INPUT, CONSTANT, OUTPUT, RESIDUAL, TEMPORARY = KINDS


@dataclasses.dataclass(frozen=True)
class LiveArray:
    """An array in memory."""

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    kind: str
    source: Source | None = None
    name: str = ""
    """For an input or an output, the user's name for it."""
    function: str = ""
    """The function or module that made it."""

    @property
    def type(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Moment(NamedTuple):
    """The bytes in memory while one kernel runs."""

    kernel: str
    source: Source | None
    by_kind: tuple[int, ...]
    """The bytes of each of `KINDS`."""


@dataclasses.dataclass(frozen=True)
class Peak:
    """The most memory that is in use at once, and the arrays that fill it."""

    bytes: float = math.nan
    arrays: Sequence[LiveArray] = ()
    """Largest first."""
    source: Source | None = None
    """The line that was running."""


def largest_first(found: Iterable[LiveArray]) -> list[LiveArray]:
    return sorted(found, key=lambda array: -array.bytes)


def alike(found: Sequence[LiveArray]) -> list[tuple[LiveArray, int]]:
    """Groups of arrays that differ only in their names, each as its first array and its count. Most bytes first."""
    keys = [LiveArray(a.bytes, a.shape, a.dtype, a.kind, None if a.kind == INPUT else a.source) for a in found]
    first = dict(zip(keys[::-1], found[::-1], strict=True))
    return sorted(((first[key], n) for key, n in Counter(keys).items()), key=lambda pair: -pair[0].bytes * pair[1])
