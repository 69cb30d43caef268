"""The view of a program on each of its targets, side by side."""

from collections import Counter

from tenzr_lab import units
from tenzr_lab.analysis.explorer.targets import DEFAULT_SHARE, TargetRow, Targets
from tenzr_lab.views.page import Content, Table

_HEADER = ("target", "device", "library calls", "kernels", "collectives", "peak per device", "fits", "lower bound")
_CAPTION = (
    "Compiled only: nothing ran on a GPU target, and nothing was timed. The kernels were not autotuned, so a real card "
    "may get others, and its libraries may need more memory. The lower bound is a time that these kernels cannot beat "
    f"at the card's published rates, not an estimate. A program fits within the {DEFAULT_SHARE:.0%} of a card's memory "
    "that JAX reserves by default."
)


def content(found: Targets) -> Content:
    has_card = any(row.part.choice.compiler.platform for row in found.rows)
    caption = _CAPTION if has_card else "Add a card to compare with, as in --target cpu,a100."
    return Content(caption, tables=[Table(_HEADER, [*map(_cells, found.rows)], 3)])


def _cells(row: TargetRow) -> list[str]:
    if row.device is None:
        return [row.target, "not compiled", *["–"] * (len(_HEADER) - 2)]
    libraries = [f"{name} ×{count}" for name, count in Counter(row.libraries).items()]
    return [
        row.target,
        row.device,
        units.listing(libraries) or "none",
        units.UNKNOWN if row.kernels is None else f"{row.kernels:,}",
        f"{row.collectives or 0:,}",
        units.UNKNOWN if row.peak_bytes is None else units.size(row.peak_bytes),
        "–" if row.memory_bytes is None else f"{'yes' if row.fits else 'no'} ({units.size(row.memory_bytes)} card)",
        f"≥ {units.seconds(row.bound_s)}" if row.bound_s else "–",
    ]
