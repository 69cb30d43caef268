"""The conclusions that a profile supports."""

from collections.abc import Sequence

from tenzr_lab.analysis.costs.hotspots import Hotspot, Profile

TINY_SECONDS = 1e-5
"""A launch that is shorter than this is mostly overhead."""
_MANY_LAUNCHES = 2000  # With fewer, a program is merely small, and there is nothing to advise.
_FAR = 0.05  # Under this share of every limit, something else holds a kernel back, as in a sort.
_BUSY = 1.25  # On a quiet machine, a median is closer than this factor to the lower quartile.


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
