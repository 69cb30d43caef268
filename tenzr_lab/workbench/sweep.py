"""`tz.sweep`: timing functions over a grid. `tz.plot`: drawing the table."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tenzr_lab.analysis import agreement
from tenzr_lab.analysis.notes import Note, blocking
from tenzr_lab.capture.tracing import function_name
from tenzr_lab.compat import settings
from tenzr_lab.timing import table
from tenzr_lab.timing.table import Point, Row
from tenzr_lab.views import frames
from tenzr_lab.views.timings import point_text
from tenzr_lab.workbench import axes as axis_rules
from tenzr_lab.workbench import benchmark, pacing
from tenzr_lab.workbench import options as option_rules
from tenzr_lab.workbench.examine import assess
from tenzr_lab.workbench.functions import capture
from tenzr_lab.workbench.options import Options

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
    chosen = option_rules.parse(options, ("budget", "time", "compiler", "options"))
    given = fn_or_dict_of_fns
    variants = (
        {str(name): fn for name, fn in given.items()} if isinstance(given, Mapping) else {function_name(given): given}
    )
    if not variants or not all(map(callable, (*variants.values(), make_args))):
        raise TypeError("sweep takes a function or a dict of functions, then a function that makes their arguments")
    if chosen.time is False:
        raise ValueError("a sweep is for measuring, so it cannot go with time=False")
    points = axis_rules.grid(axis_rules.from_mapping(axes))
    each = dataclasses.replace(chosen, budget=pacing.share(chosen, len(points)))
    rows: list[Row] = []
    try:
        with pacing.paced(points, chosen, progress=progress) as paced:
            for point, has_time in paced:
                found = (
                    _at(point, variants, make_args, static_argnums, each)
                    if has_time
                    else Row(error=pacing.spent(chosen))
                )
                named = [
                    target.labelled(found if isinstance(found, Row) else found[name, index], name)
                    for name in variants
                    for index, target in enumerate(chosen.targets)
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
    return frames.displayable(rows)


def _at(
    point: Point,
    variants: Mapping[str, Function],
    make_args: Callable[..., tuple[Any, ...]],
    static_argnums: int | Sequence[int],
    options: Options,
) -> dict[tuple[str, int], Row] | Row:
    """A row by variant and compiler, or one that stands for all."""
    try:
        args = make_args(**dict(point))
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"make_args must return a tuple of arguments, got {type(args).__name__}")
    except Exception as error:  # noqa: BLE001 (the user's code, at a point where it may not work)
        return table.failed_row(error)
    rows: dict[tuple[str, int], Row] = {}
    contenders = {}
    for name, fn in variants.items():
        notes: list[Note] = []
        try:
            record, subject = capture(fn, args, {}, static_argnums, options, notes)
        except Exception as error:  # noqa: BLE001 (the same)
            rows |= {(name, index): table.failed_row(error) for index in range(len(options.compiler))}
            continue
        subject = dataclasses.replace(subject, name=name)
        for index, target in enumerate(options.targets):
            if (contender := assess(record, subject, options, target, notes)[1]) is None:
                rows[name, index] = Row(error=str(blocking(notes)))
            else:
                contenders[name, index] = contender
    # All in one measurement, so that the variants take turns and a busy moment favours none of them.
    measured = benchmark.measure_rows(list(contenders.values()), options)
    for which, row, agrees in zip(contenders, measured, _agreement(list(contenders.values())), strict=True):
        rows[which] = dataclasses.replace(row, variants_agree=agrees)
    return rows


def _agreement(contenders: Sequence[benchmark.Contender]) -> list[bool | None]:
    """Whether each variant's results match the first's."""

    def paths(contender: benchmark.Contender) -> list[str]:
        return [value.name for value in contender.program.outputs]

    if len(contenders) < 2:
        return [None] * len(contenders)
    with settings.backstage():
        first = contenders[0].run()
        return [
            True,
            *(paths(c) == paths(contenders[0]) and agreement.interchangeable(first, c.run()) for c in contenders[1:]),
        ]


def plot(timings: pd.DataFrame, x: str | None = None) -> Figure:
    """Time and speed-up against the axis `x`, from `tz.sweep`'s table or `report.timings`.

    By default `x` is the numeric axis with the most values.

    Raises:
        ValueError: the table has no such axis, or no measured row.
    """
    from tenzr_lab.views import plots

    if "jit_s" not in getattr(timings, "columns", ()):
        raise ValueError("plot takes the table from tz.sweep or report.timings")
    return plots.figure(table.from_frame(timings), x)
