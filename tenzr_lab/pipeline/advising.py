"""The last step of a run: the search for advice. For `--tune`, the variables are saved before the code runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tenzr_lab.advice.notes import CANNOT_TUNE
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import arrays
from tenzr_lab.errors import StoppedShort
from tenzr_lab.findings import Outcome
from tenzr_lab.limits import Limits
from tenzr_lab.notes import Note, attempt
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.subject import Subject
from tenzr_lab.timing.rerun import Cell


class Adviser:
    """Finds the advice for one run. Make it just before the run. `flag` is how the user would ask for tuning."""

    def __init__(self, options: Options, file: str, cell: Cell | None, found: list[Note], flag: str = "--tune") -> None:
        self._options, self._file, self._flag = options, file, flag
        self._start: runner.Start | None = None
        if options.tune and cell is not None:
            from tenzr_lab.advice import runner

            with attempt("copying the variables", found):
                try:
                    self._start = runner.Start.saved(cell)
                except StoppedShort as stopped:
                    found.append(CANNOT_TUNE.at(None, why=str(stopped)))

    def advised(
        self, outcome: Outcome, record: Record, subject: Subject, variables: Mapping[str, Any], limits: Limits
    ) -> Outcome:
        """The outcome with its advice."""
        from tenzr_lab.advice import search  # It is slow to import, so `notebook.preloading` does that if it can.

        options, remarks, advised = self._options, list[Note](), None
        if options.tune and self._start is None:
            return outcome
        if options.tune and any(map(arrays.is_abstract, record.inputs)):
            remarks.append(CANNOT_TUNE.at(None, why="a change is checked on values, and some inputs are only shapes"))
        else:
            targets = zip(options.target, options.choices, strict=False)
            request = search.Request(
                record,
                self._file,
                variables,
                options.tune or options.budget,
                # A compile in the background would distort the trials.
                subject.rerun if options.time is not False and outcome.finish is None else None,
                self._start,
                next((pair for pair in targets if pair[1].compiler.platform), None),
                self._flag,
                dataclasses.replace(options, limits=limits).limits_on_running,
            )
            with attempt("looking for advice", remarks):
                advised = search.advise(request)
        if advised is None and not remarks:
            return outcome
        remarks += advised.notes if advised else ()
        return outcome.changed(lambda found: dataclasses.replace(found, advice=advised).with_notes(*remarks))
