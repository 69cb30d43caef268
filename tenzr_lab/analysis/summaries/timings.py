"""The conclusions that the rows of a timing table support."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tenzr_lab.timing.interval import Interval
from tenzr_lab.timing.table import Row


class BreakEven(NamedTuple):
    calls: float
    """Infinite if compiling never pays off."""
    is_upper_bound: bool = False


def break_even(row: Row) -> BreakEven | None:
    """After how many calls compiling has paid off; None unless the two times clearly differ.

    If the speed-up is known only roughly, the calls are counted for the low end of its range.
    """
    if math.isnan(row.break_even) or not row.ratio.is_clear:
        return None
    if math.isinf(row.break_even) or row.ratio.is_firm:
        return BreakEven(row.break_even)
    most = math.ceil(row.break_even * (row.speedup - 1) / (row.ratio.low - 1))
    return BreakEven(max(most, 1), is_upper_bound=True)


def speed_against_best(row: Row, variants: Sequence[Row]) -> Interval | None:
    """A variant's speed as a share of the fastest at its point. None if the variants give different results."""
    timed = [other for other in variants if not math.isnan(other.jit_s)]
    if any(other.variants_agree is False for other in timed):
        return None
    return min(timed, key=lambda other: other.jit_s, default=row).jit / row.jit
