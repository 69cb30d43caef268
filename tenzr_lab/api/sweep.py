"""`tz.sweep`: timing functions over a grid. `tz.plot`: drawing the table."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from tenzr_lab.analysis.numerics import agreement, checks
from tenzr_lab.api.functions import capture
from tenzr_lab.capture.tracing import function_name
from tenzr_lab.compat import settings
from tenzr_lab.errors import StoppedShort
from tenzr_lab.notes import Note, why_not_timed
from tenzr_lab.pipeline import benchmark, grid, session
from tenzr_lab.pipeline.options import Options, parse
from tenzr_lab.pipeline.steps import Steps
from tenzr_lab.pipeline.sweep import paced_points, share, spent
from tenzr_lab.pipeline.timing_tasks import CheckedExecutable
from tenzr_lab.timing import table
from tenzr_lab.timing.table import Point, Row
from tenzr_lab.views import timings
from tenzr_lab.views.timings import point_text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Function = Callable[..., Any]


def sweep(
    fn_or_dict_of_fns: Function | Mapping[str, Function],
    make_args: Callable[..., tuple[Any, ...]],
    axes: Mapping[str, Iterable[Any]],
    *,
    static_argnums: int | Sequence[int] = (),
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Time a function, or several variants of one, at each point of a grid. Returns a row per point and variant.

    `make_args(**point)` returns the tuple of arguments. The options are `budget`, which is for the whole sweep,
    `time`, `compiler` and `options`. A point that fails is a row with its `error`. Ctrl-C returns the rows so far.

    Raises:
        LimitError: the grid has over 1,000 points.
        TypeError, ValueError: an argument is not valid.
    """
    chosen = parse(options, ("budget", "time", "compiler", "options"))
    given = fn_or_dict_of_fns
    variants = (
        {str(name): fn for name, fn in given.items()} if isinstance(given, Mapping) else {function_name(given): given}
    )
    if not variants or not all(map(callable, (*variants.values(), make_args))):
        raise TypeError("sweep takes a function or a dict of functions, then a function that makes their arguments")
    if chosen.time is False:
        raise ValueError("a sweep is for measuring, so it cannot go with time=False")
    points = grid.grid(grid.from_mapping(axes))
    each = dataclasses.replace(chosen, budget=share(chosen, len(points)))
    rows: list[Row] = []
    try:
        with paced_points(points, chosen, progress=progress) as paced:
            for point, has_time in paced:
                found: dict[tuple[str, int], Row] | Row = Row(error=spent(chosen))
                if has_time:
                    found = _measure_point(point, _widest(point, points), variants, make_args, static_argnums, each)
                named = [
                    benchmark.labelled(found if isinstance(found, Row) else found[name, index], choice, name)
                    for name in variants
                    for index, choice in enumerate(chosen.choices)
                ]
                rows += table.with_winner([dataclasses.replace(row, point=point) for row in named])
    except KeyboardInterrupt:
        done = len(rows) // len(variants) // len(chosen.compiler)
        warnings.warn(f"the sweep was interrupted after {done} of {len(points)} points", RuntimeWarning, stacklevel=2)
    if (odd := next((row for row in rows if row.variants_agree is False), None)) is not None:
        message = (
            f"the variants do not agree: see {odd.variant} at {point_text(odd.point)}, and the variants_agree column"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return timings.displayed_as_table(table.to_frame(rows))


def _widest(point: Point, points: Sequence[Point]) -> Point:
    """The same point, but with the widest of the sweep's dtypes on each axis whose values are dtypes."""

    def widest(axis: int) -> Any:
        dtypes = (other[axis][1] for other in points if grid.is_dtype(other[axis][1]))
        return max(dtypes, key=lambda dtype: jnp.dtype(grid.DTYPES.get(dtype, dtype)).itemsize)

    return tuple((name, widest(axis) if grid.is_dtype(value) else value) for axis, (name, value) in enumerate(point))


def _measure_point(
    point: Point,
    widest: Point,
    variants: Mapping[str, Function],
    make_args: Callable[..., tuple[Any, ...]],
    static_argnums: int | Sequence[int],
    options: Options,
) -> dict[tuple[str, int], Row] | Row:
    """Measure one point: a row by variant and compiler, or one failed row for all if there are no arguments."""
    try:
        args = make_args(**dict(point))
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"make_args must return a tuple of arguments, got {type(args).__name__}")
    except Exception as error:  # noqa: BLE001 (the user's code, at a point where it may not work)
        return table.failed_row(error)
    unrounded = []
    if repr(widest) != repr(point):
        with contextlib.suppress(Exception):  # The user's code. That point's own row shows the error.
            unrounded = jax.tree.leaves(make_args(**dict(widest)))
    rows: dict[tuple[str, int], Row] = {}
    executables = {}
    for name, fn in variants.items():
        notes: list[Note] = []
        try:
            record, subject = capture(fn, args, {}, static_argnums, options, notes)
        except Exception as error:  # noqa: BLE001 (the user's code again)
            rows |= {(name, index): table.failed_row(error) for index in range(len(options.compiler))}
            continue
        subject = dataclasses.replace(subject, name=name, point=point, unrounded=unrounded)
        assert record.program is not None
        found = Steps.of(session.current(), record, subject, options).compile_and_compare(notes)
        for index, (_, checked) in enumerate(found):
            if checked is None:
                rows[name, index] = Row(error=str(why_not_timed(notes)))
            else:
                executables[name, index] = checked
    # All in one measurement, so that the variants take turns and a busy moment favours none of them.
    measured = benchmark.measure_rows(list(executables.values()), options)
    for which, row, agrees in zip(executables, measured, _agreement(list(executables.values())), strict=True):
        rows[which] = dataclasses.replace(row, variants_agree=agrees)
    return rows


def _agreement(executables: Sequence[CheckedExecutable]) -> list[bool | None]:
    """Whether each variant's results match the first's. None where that cannot be decided."""
    if len(executables) < 2:
        return [None] * len(executables)
    with settings.without_recording():
        first = executables[0].run()
        return [True, *(_agrees(executables[0], first, other, other.run()) for other in executables[1:])]


def _agrees(
    first: CheckedExecutable, results: Sequence[Any], other: CheckedExecutable, got: Sequence[Any]
) -> bool | None:
    """Whether two variants agree. Neither is known to be right, so neither may be further from float64."""
    if [value.name for value in first.program.outputs] != [value.name for value in other.program.outputs]:
        return False
    differences = agreement.compare(results, got)
    if any(math.isinf(difference.largest) for difference in differences):
        return False
    suspects = [index for index, difference in enumerate(differences) if not difference.is_close]
    try:
        for checked, own, second in ((first, results, got), (other, got, results)):
            with settings.applied(checked.program.settings):
                if checks.worse(checked.program, checked.record.inputs, {i: (own[i], second[i]) for i in suspects}):
                    return False
    except StoppedShort:
        return all(difference.agrees for difference in differences) or None
    return True


def plot(timings: pd.DataFrame, x: str | None = None, y: str | None = None) -> Figure:
    """Time and speed-up against the axis `x`, from `tz.sweep`'s table or `report.timings`.

    By default `x` is the numeric axis with the most values. `y` puts `"peak_bytes"`, `"traffic_bytes"` or `"flops"`
    in the place of the speed-up.

    Raises:
        ValueError: the table has no such axis, or no measured row.
    """
    from tenzr_lab.views import plots

    if "jit_s" not in getattr(timings, "columns", ()):
        raise ValueError("plot takes the table from tz.sweep or report.timings")
    return plots.figure(table.from_frame(timings), x, y)
