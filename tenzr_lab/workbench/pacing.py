"""Sharing a budget between the points of a sweep, and showing progress."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Sequence

from tenzr_lab.timing.table import Point
from tenzr_lab.units import seconds
from tenzr_lab.workbench.choices import DEFAULT_BUDGET
from tenzr_lab.workbench.options import Options

_LEAST = 0.05  # Below this, a point gets too few samples to have a spread.
_DEFAULT_TOTAL = 30.0
# Running and compiling a point is not measuring, but a sweep that is given a budget must still end.
_GRACE = 5.0


def share(options: Options, points: int) -> float:
    """The time for measuring one of this many points."""
    if options.has_budget:
        return min(options.budget, max(_LEAST, options.budget / points))
    return max(_LEAST, min(DEFAULT_BUDGET, _DEFAULT_TOTAL / points))


def spent(options: Options) -> str:
    return f"not run: the budget of {seconds(options.budget)} was spent; raise it, or use fewer points"


@contextlib.contextmanager
def paced(points: Sequence[Point], options: Options, *, progress: bool) -> Iterator[Iterator[tuple[Point, bool]]]:
    """Each point, and whether there is still time for it. A progress bar appears if the sweep is long."""
    from tqdm.std import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # Or it would leave a thread running for good.

    start, affordable, limit = time.perf_counter(), len(points), math.inf
    if options.has_budget:
        affordable, limit = max(1, int(options.budget / _LEAST)), options.budget + max(options.budget, _GRACE)
    # JupyterLab would leave an empty red band where the bar was, if that was on stderr.
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    with Bar(
        points, "sweep", file=stream, unit="point", delay=2.0, miniters=1, leave=False, disable=not progress
    ) as bar:
        yield ((point, i < affordable and time.perf_counter() - start < limit) for i, point in enumerate(bar))
