"""The conclusions that measured figures support: on peak memory, on a profile, and on the rows of a timing table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tenzr_lab.analysis.costs.counts import Counts
from tenzr_lab.analysis.costs.eager_peak import peak_as_it_ran, ran_as_compiled
from tenzr_lab.analysis.costs.hotspots import Hotspot, Profile
from tenzr_lab.analysis.costs.live import Peak
from tenzr_lab.analysis.part import Part
from tenzr_lab.timing.interval import Interval
from tenzr_lab.timing.table import Row

_SAME_SHARE, _SAME_BYTES = 0.05, 100_000  # Two peaks that differ by less than either count as one.
_FULL = 0.98  # Aligning the arrays leaves small gaps in any buffer.
TINY_SECONDS = 1e-5
"""A launch that is shorter than this is mostly overhead."""
_MANY_LAUNCHES = 2000  # With fewer, a program is merely small, and there is nothing to advise.
_FAR = 0.05  # Under this share of every limit, something else holds a kernel back, as in a sort.
_BUSY = 1.25  # On a quiet machine, a median is closer than this factor to the lower quartile.


class Size(NamedTuple):
    bytes: float
    is_lower_bound: bool


class Peaks(NamedTuple):
    as_it_ran: Size | None
    """None if it is unknown, or if the code ran nothing but the compiled program."""
    compiled: Size | None
    """None if it is unknown, or cannot be set against the peak as the code ran."""
    are_alike: bool = False


def compared_peaks(part: Part, counts: Counts, *, is_whole_cell: bool) -> Peaks:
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


def tiny_launches(profile: Profile) -> tuple[float, float] | None:
    """If many launches of tiny kernels take most of the time, their number and their share of the time."""
    tiny = [kernel for kernel in profile.kernels if 0 < kernel.launch_seconds < TINY_SECONDS]
    launches = sum(k.launches if k.launches >= 0 else k.seconds / k.launch_seconds for k in tiny)
    share = sum(kernel.seconds for kernel in tiny) / profile.seconds
    return (launches, share) if launches >= _MANY_LAUNCHES and share > 0.5 else None


def is_first_place_unclear(spots: Sequence[Hotspot]) -> bool:
    """Whether the shares of the two costliest hotspots differ by less than their spread."""
    return len(spots) > 1 and spots[0].share - spots[1].share < (spots[0].spread + spots[1].spread) / 2


def is_far_from_limits(spot: Hotspot) -> bool:
    return spot.of_peak < _FAR


def was_machine_busy(profile: Profile) -> bool:
    """Whether the timing table's median is clearly above the profile's time for one call."""
    return profile.jit_seconds > _BUSY * profile.call_seconds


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
