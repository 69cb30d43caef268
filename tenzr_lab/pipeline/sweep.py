"""Sweeps: sharing a budget between points, and running a cell again at each without changing the notebook."""

import contextlib
import dataclasses
import math
import sys
import time
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tenzr_lab import notes, units
from tenzr_lab.compat import arrays, settings
from tenzr_lab.errors import LimitError
from tenzr_lab.findings import Findings
from tenzr_lab.introspect import bytecode, objects, reachable
from tenzr_lab.introspect.bytecode import assigned_names
from tenzr_lab.limits import available_memory
from tenzr_lab.notes import Note
from tenzr_lab.pipeline import benchmark, edits, grid
from tenzr_lab.pipeline.options import DEFAULT_BUDGET, Options, closest
from tenzr_lab.pipeline.run import Run
from tenzr_lab.pipeline.session import Session
from tenzr_lab.pipeline.subject import origin_of
from tenzr_lab.timing.rerun import Cell
from tenzr_lab.timing.table import Point, Row, axes_of, failed_row
from tenzr_lab.units import seconds

_LEAST = 0.05  # With fewer seconds, a point gets too few samples to have a spread.
_DEFAULT_TOTAL = 30.0  # The seconds that all points share if no budget is given.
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
def paced_points(
    points: Sequence[Point], options: Options, *, progress: bool
) -> Iterator[Iterator[tuple[Point, bool]]]:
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


class CellSweep:
    """Runs a cell again at each point of a sweep. Make it before the cell's real run.

    Raises:
        ValueError, LimitError: the sweep cannot work.
    """

    def __init__(
        self,
        session: Session,
        cell: Cell,
        text: str,
        swept: Sequence[grid.Axis],
        inputs: Sequence[grid.InputSpec],
        options: Options,
    ) -> None:
        if options.time is False:
            raise ValueError("a sweep is for measuring, so it cannot go with --no-time")
        self._cell, self._text, self._inputs, self._options = cell, text, inputs, options
        self._session = session
        self._before = dict(cell.locals)
        self._code = cell.compile(cell.tree, cell.file, "exec")
        self._points = grid.grid(swept)
        self._variables = [axis.name for axis in swept if axis.name in self._before]
        read = bytecode.read_before_assigned(self._code)
        self._roots = [(name, self._before[name]) for name in sorted(read) if name in self._before]
        self._check_axes([axis.name for axis in swept])
        for point in self._points:
            for name, value in point:
                grid.bound(value, self._before.get(name))
        for spec in inputs:
            self._check_input(spec, {axis.name for axis in swept})
        self._check_helpers()
        # `jit`, `scan` and the like cache a function's trace, with the values that its globals had at the time.
        reads = reachable.variables_read([value for _, value in self._roots], cell.globals, self._changed())
        self._isolated = (lambda: settings.fresh_traces()()) if reads else contextlib.nullcontext
        self._gone_before = reachable.deleted_array(self._roots, cell.globals)
        self.interrupted = False
        self.first_options = dataclasses.replace(
            options, budget=share(options, len(self._points) + 1), compile_budget=None
        )
        """The options for the real run, which gets the same share of the budget as a point."""
        session.tables.mark_as_earlier(origin_of(text, options))

    def _changed(self) -> list[str]:
        return [*self._variables, *(spec.name for spec in self._inputs)]

    def _check_axes(self, names: Sequence[str]) -> None:
        in_shapes = {name for spec in self._inputs for name in spec.names()}
        overwritten = assigned_names(self._code) - bytecode.read_before_assigned(self._code)
        for name in (*(name for name in names if name not in in_shapes), *(spec.name for spec in self._inputs)):
            if name in overwritten:
                raise ValueError(f"the cell sets {name} itself, which would undo the sweep; set it in an earlier cell")
            if name not in self._before:
                use = " and no --input uses it" if name in names else ""
                raise ValueError(f"{name} is not a notebook variable{use}; {self._advice(name, is_axis=bool(use))}")

    def _advice(self, name: str, *, is_axis: bool) -> str:
        """A suggestion for an unknown name, from the variables that could be swept or resized."""
        fitting = [key for key, value in self._before.items() if (_is_setting if is_axis else _is_array)(value)]
        read = {key for key, _ in self._roots} | reachable.variables_read(self._roots, self._cell.globals, fitting)
        if close := closest(name, [key for key in fitting if key.isidentifier() and not key.startswith("_")]):
            return f"did you mean {close}?"
        if usable := sorted(read.intersection(fitting)):
            return f"the cell reads {units.listing(usable, 8)}"
        if not is_axis:
            return "make the array in an earlier cell"
        array = next((key for key, value in self._roots if _is_array(value)), "x")
        return f"set it in an earlier cell, or size an array with it, as in --input {array}=[{name}]"

    def _check_input(self, spec: grid.InputSpec, swept: set[str]) -> None:
        array = self._before[spec.name]
        if not (arrays.is_device_array(array) and not array.is_deleted()) and not isinstance(array, np.ndarray):
            raise ValueError(f"--input resizes arrays, and {spec.name} is a {type(array).__name__}")
        if array.size == 0:
            raise ValueError(f"{spec.name} is empty, so there are no values to resize it with")
        if self._changed().count(spec.name) > 1:
            raise ValueError(f"{spec.name} is given twice; use one --input for it")
        if unknown := spec.names() - swept - self._before.keys():
            raise ValueError(f"--input {spec.name} uses {min(unknown)}, which is not a dtype, an axis or a variable")
        available = available_memory()
        for point in self._points:
            shape, dtype = spec.resolve(ChainMap(dict(point), self._before), array.dtype)
            if (needed := math.prod(shape) * dtype.itemsize) > available:
                sizes = f"{units.size(needed)}, over the limit of {units.size(available)} of memory available"
                raise LimitError(f"{spec.name} with the shape {list(shape)} would take {sizes}")

    def _check_helpers(self) -> None:
        if (found := reachable.jitted_reader(self._roots, self._cell.globals, self._changed())) is not None:
            helper, name = found
            raise ValueError(
                f"{helper} is jitted and reads {name}, so it would keep the value that it was first traced with; "
                f"pass {name} to it as an argument (static, if it is a size)"
            )

    def run(self, real: Findings, *, progress: bool) -> Findings:
        """Add the sweep's rows to the real run's findings. On Ctrl-C, `interrupted` is set and the rows so far stay."""
        gone = reachable.deleted_array(self._roots, self._cell.globals)
        if gone is not None and gone != self._gone_before:
            return real.with_notes(notes.CANNOT_SWEEP.at(None, name=gone))
        namespace, after = self._cell.locals, dict(self._cell.locals)
        origin, rows = origin_of(self._text, self._options), list[Row]()
        try:
            try:
                with paced_points(self._points, self._options, progress=progress) as points:
                    for point, has_time in points:
                        found = self._rows(point) if has_time else Row(error=spent(self._options), point=point)
                        for index, choice in enumerate(self._options.choices):
                            row = found if isinstance(found, Row) else found[index]
                            rows.append(benchmark.labelled(row, choice, self._options.name or "cell"))
                            self._session.tables.put(origin, rows[-1])
            finally:
                _replace_all(namespace, after)
        except KeyboardInterrupt:
            _replace_all(namespace, after)  # Again, in case it came during the first time.
            self.interrupted = True
        tables, inputs = (
            self._session.tables,
            hash((frozenset(self._inputs), real.main and real.main.program.signature)),
        )
        tables.change(origin, lambda row: edits.in_sweep(row, inputs))
        table, has_plot = tables.rows(origin), sum(not math.isnan(row.jit_s) for row in rows) > 1
        tables.mark_as_earlier(origin)
        return dataclasses.replace(real, rows=table, plotted=rows if has_plot else ()).with_notes(*self._notes(rows))

    def _notes(self, rows: Sequence[Row]) -> list[Note]:
        found = []
        if self.interrupted:
            done = len(rows) // len(self._options.compiler)
            found.append(notes.SWEEP_INTERRUPTED.at(None, done=done, points=len(self._points)))
        if wrong := [row for row in rows if row.agrees is False]:
            found.append(notes.SWEEP_DISAGREES.at(None, points=len(wrong)))
        for axis in axes_of(rows):
            keys = defaultdict(list)
            for row in rows:
                keys[row.target + repr([item for item in row.point if item[0] != axis])].append(row.key)
            if all(len(same) > 1 and len(set(same)) == 1 and same[0] for same in keys.values()):
                found.append(notes.AXIS_IS_IDLE.at(None, axis=axis))
        return found

    def _rows(self, point: Point) -> list[Row] | Row:
        """Run the cell at one point. Returns a row for each compiler, or a single row if the cell failed."""
        cell = self._cell
        try:
            with cell.muted(), settings.unobserved(), self._isolated():
                _replace_all(cell.locals, self._before | self._bindings(point))
                variables = ChainMap(cell.locals, cell.globals)
                options = dataclasses.replace(self.first_options, show=())
                run = Run(
                    self._session,
                    self._text,
                    cell.file,
                    lambda: variables,
                    options,
                    cell,
                    point,
                    self._unrounded(point),
                )
                with run.recording():
                    exec(self._code, cell.globals, cell.locals)
                found = run.outcome().findings
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's code, at a point where it may not work)
            return failed_row(error, point)
        problem = str(notes.why_not_timed(found.notes)) if found.notes else "no array operation ran"
        failed = Row(signature=found.main.program.signature if found.main else "", error=problem, point=point)
        return [row or failed for row in found.new_rows] or failed

    def _unrounded(self, point: Point) -> list[Any]:
        """The resized inputs in their own dtypes, so that the error of a narrower one includes their rounding."""
        found, variables = [], ChainMap(dict(point), self._before)
        for spec in self._inputs:
            array = self._before[spec.name]
            shape, dtype = spec.resolve(variables, array.dtype)
            found += [grid.resample(array, shape, array.dtype)] if dtype != array.dtype else []
        return found

    def _bindings(self, point: Point) -> dict[str, Any]:
        bindings = {name: grid.bound(value, self._before[name]) for name, value in point if name in self._variables}
        for spec in self._inputs:
            array = self._before[spec.name]
            bindings[spec.name] = grid.resample(array, *spec.resolve(ChainMap(dict(point), self._before), array.dtype))
        return bindings


def _is_array(value: Any) -> bool:
    return arrays.is_device_array(value) or type(value) is np.ndarray


def _is_setting(value: Any) -> bool:
    """Whether a value is a number, a word or a dtype, as the values of an axis are."""
    is_dtype = issubclass(type(value), np.dtype) or any(value is dtype for dtype in grid.DTYPES.values())
    return is_dtype or objects.is_scalar(value)


def _replace_all(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    namespace.update(values)
    for name in namespace.keys() - values.keys():
        del namespace[name]
