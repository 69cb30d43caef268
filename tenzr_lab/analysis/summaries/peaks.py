"""Which figures of peak memory are known for a part, and whether they differ."""

import math
from typing import NamedTuple

from tenzr_lab.analysis.costs.counts import Counts
from tenzr_lab.analysis.costs.eager_peak import peak_as_it_ran, ran_as_compiled
from tenzr_lab.analysis.costs.live import Peak
from tenzr_lab.analysis.part import Part

_SAME_SHARE, _SAME_BYTES = 0.05, 100_000  # Two peaks that differ by less than either count as one.
_FULL = 0.98  # Aligning the arrays leaves small gaps in any buffer.


class Size(NamedTuple):
    bytes: float
    is_lower_bound: bool


class Peaks(NamedTuple):
    as_it_ran: Size | None
    """None if it is unknown, or if the code ran nothing but the compiled program."""
    compiled: Size | None
    """None if it is unknown, or cannot be set against the peak as the code ran."""
    are_alike: bool = False


def compared(part: Part, counts: Counts, *, is_whole_cell: bool) -> Peaks:
    """The peak of the code as it ran, and the peak of the part's compiled program."""
    has_hidden_array = bool(counts.library_bytes)
    compiled = None if math.isnan(counts.peak) else Size(counts.peak, has_hidden_array)
    ran = peak_as_it_ran(part)
    if ran is None or (compiled is not None and ran_as_compiled(part)):
        return Peaks(None, compiled)
    nbytes, is_whole = ran
    if not is_whole and part.executable and part.executable.compiled.borrowed_at is not None and counts.peak > nbytes:
        nbytes = counts.peak  # The code ran this very executable, so it needed that much.
    as_it_ran = Size(nbytes, has_hidden_array or not is_whole)
    if not is_whole_cell:  # The peak as it ran is that of the whole cell.
        return Peaks(as_it_ran, None)
    is_close = math.isclose(nbytes, counts.peak, rel_tol=_SAME_SHARE, abs_tol=_SAME_BYTES)
    return Peaks(as_it_ran, compiled, is_close and counts.collectives is None)  # On several devices, one is per device.


def unused_bytes(peak: Peak) -> float:
    """The bytes that are reserved but hold no array at the peak; 0 if they are negligible."""
    alive = sum(array.bytes for array in peak.arrays)
    return peak.bytes - alive if alive < _FULL * peak.bytes else 0
