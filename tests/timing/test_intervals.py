"""One interval for a speed-up, in the table, the plot and the break-even."""

import dataclasses
import math
import random

import pytest

import tenzr_lab as tz
from tenzr_lab.pipeline.benchmark import break_even
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.sweep import spent
from tenzr_lab.timing.interval import Interval
from tenzr_lab.timing.measure import summarise
from tenzr_lab.timing.table import Row, to_frame
from tenzr_lab.views import timings


def row_of(eager, jit, **fields):
    """Each side is a median, an interquartile range and a number of runs."""
    sides = dict(
        zip(["eager_s", "eager_iqr_s", "eager_runs", "jit_s", "jit_iqr_s", "jit_runs"], (*eager, *jit), strict=True)
    )
    row = Row(**sides, speedup=eager[0] / jit[0], compile_s=0.1, eager_method="python", **fields)
    return dataclasses.replace(row, break_even=break_even(row))


def noisy(rng, ratio, noise, samples):
    def side(median):
        found = summarise([(median * rng.lognormvariate(0, noise), 1, 0) for _ in range(samples)])
        return found.median, found.iqr, found.runs

    return row_of(side(ratio * 1e-4), side(1e-4))


def shown(row):
    table = timings.table([row])
    cells = dict(zip(table.header, table.rows[0], strict=True))
    return cells["speed-up"], cells.get("pays off after", "?")


@pytest.mark.parametrize(
    ("eager", "jit", "says"),
    [
        ((1.8e-3, 1e-4, 50), (1e-4, 5e-6, 50), ("18×", "59 calls")),
        ((9e-3, 9.4e-3, 20), (22e-6, 1e-6, 900), ("at least 100×", "at most 25 calls")),
        ((1.2e-4, 5e-5, 50), (1e-4, 2e-5, 50), ("no clear difference", "?")),
        ((1e-4, 5e-6, 50), (2e-4, 5e-6, 50), ("2.0× slower", "never")),
        ((1.8, math.nan, 1), (0.1, 1e-3, 9), ("at least 8×", "at most 3 calls")),
        ((0.15, math.nan, 1), (0.1, math.nan, 1), ("no clear difference", "?")),
    ],
)
def test_the_verdict_and_the_break_even_go_together(eager, jit, says):
    row = row_of(eager, jit)
    assert shown(row) == says
    assert math.isnan(row.break_even) == (says[1] == "?")


@pytest.mark.parametrize(("noise", "samples"), [(0.03, 20), (0.5, 20), (0.3, 5), (0.2, 1)])
def test_the_interval_holds_the_true_ratio_of_noisy_samples(noise, samples):
    rng = random.Random(0)
    equal, apart = ([noisy(rng, ratio, noise, samples) for _ in range(200)] for ratio in (1, 20))
    assert sum(shown(row)[0] == "no clear difference" for row in equal) >= 190
    assert sum(row.ratio.low <= 20 <= row.ratio.high for row in apart) >= 190
    assert all(row.ratio.low > 1 for row in apart)
    assert samples > 1 or all(shown(row)[0].startswith("at least") for row in apart)


def test_the_plots_band_is_the_tables_interval():
    rows = [row_of((time, 5e-5, 50), (1e-4, 2e-5, 50), point=(("n", n),)) for n, time in ((1, 1.2e-4), (2, 9e-4))]
    frame = to_frame(rows)
    band = tz.plot(frame).axes[1].collections[0].get_paths()[0].vertices
    for n, low, high in frame[["n", "speedup_low", "speedup_high"]].values:
        edges = band[band[:, 0] == n, 1]
        assert (edges.min(), edges.max()) == pytest.approx((low, high))
        assert (low < 1 < high) == (shown(rows[int(n) - 1])[0] == "no clear difference") == (n == 1)


@pytest.mark.parametrize("ratio", [Interval(1.505, 1.5), Interval(1 / 1.505, 1.5)])
def test_a_bound_that_rounds_to_one_is_no_clear_difference(ratio):
    assert ratio.is_clear and timings.ratio_text(ratio) == "no clear difference"


def test_a_point_that_the_budget_left_out_has_not_failed():
    rows = [Row(error=error, point=(("n", n),)) for n, error in enumerate([spent(Options()), "ValueError: bad"])]
    assert [row[-1] for row in timings.table(rows).rows] == ["not run", "failed"]
