"""The report on a script: its recording, its text and its files."""

import contextlib
import dataclasses
import json
import linecache
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab import files, notes, units
from tenzr_lab.analysis.costs.account import RECORDING, AccountRow
from tenzr_lab.api.load import load
from tenzr_lab.api.report import Report, publish
from tenzr_lab.cli.request import REFUSED, Request, say
from tenzr_lab.errors import TenzrError, first_line
from tenzr_lab.findings import Outcome, Script
from tenzr_lab.pipeline import options, session
from tenzr_lab.pipeline.run import Run
from tenzr_lab.views import render


def _options(given: Mapping[str, Any]) -> options.Options:
    return options.parse({"compile_budget": options.DEFAULT_COMPILE_BUDGET, **given}, options.MAGIC_OPTIONS)


def check_options() -> None:
    """Runs in a subprocess. It reads options as JSON on standard input, and prints what is wrong with them."""
    try:
        _options(json.load(sys.stdin))
    except (ValueError, TenzrError) as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(REFUSED)


class ScriptRecording:
    """Starts to record when it is made.

    Args:
        folder: The working folder at the start. Notes give paths from there.
        began: When the script began, on `perf_counter`.
        imported: When it had imported JAX.
    """

    def __init__(
        self, file: str, folder: str, variables: Mapping[str, Any], request: Request, began: float, imported: float
    ) -> None:
        self._request, self._context = request, contextlib.ExitStack()
        text, script = "".join(linecache.getlines(file)), Script(file, folder)
        chosen, loaded = _options(request.options), time.perf_counter()
        self._run = Run(session.current(), text, file, lambda: variables, chosen, script=script)
        self._earlier = [
            AccountRow("python", "until JAX was imported", None, imported - began),
            AccountRow("workbench", RECORDING, None, loaded - imported),
        ]
        self._has_failed = False
        self._context.enter_context(self._run.recording())

    def stop(self, ending: BaseException | None) -> None:
        """`sys.exit` and Ctrl-C are ordinary ways to end a script, so they get the whole report."""
        self._has_failed = isinstance(ending, Exception)
        if isinstance(ending, Exception):
            traceback = ending.__traceback__
            self._context.__exit__(type(ending), ending, traceback)
            ending.__traceback__ = traceback
        else:
            self._context.close()

    def report(self) -> bool:
        """Print the report, and write its files. Returns False if one that was asked for could not be written."""
        request, problems = self._request, list[notes.Note]()
        logging.getLogger("jax").setLevel(logging.WARNING)  # Or absl would log each of the workbench's compiles.
        with notes.attempt("making the report", problems):
            outcome = self._run.after_error if self._has_failed else self._with_the_start(self._run.outcome())
            if outcome is None:
                if request.save or request.summary:
                    say("tenzr: nothing was saved, since the script raised an error")
                return True
            report = publish(outcome)
            if not request.is_quiet:
                say("\n" + units.without_controls(str(report)))
            return all(
                [_write(report, request.save, is_summary=False), _write(report, request.summary, is_summary=True)]
            )
        say(f"tenzr: {problems[0].message}")
        return not (request.save or request.summary)

    def _with_the_start(self, outcome: Outcome) -> Outcome:
        if (account := outcome.findings.account) is None:
            return outcome
        whole = dataclasses.replace(account, entries=(*self._earlier, *account.entries), subject="The script")
        return outcome.with_account(whole)


def _write(report: Report, path: str | None, *, is_summary: bool) -> bool:
    try:
        if path is not None and is_summary:
            files.save(path, f"{json.dumps(report.summary(), indent=1)}\n".encode())
        elif path is not None:
            report.save(path)
    except (OSError, TenzrError) as error:
        say(f"tenzr: {path} was not written: {first_line(error)}")
        return False
    return True


def saved_as_text(path: str, show: Sequence[str] | None) -> str:
    """A saved report, with the views of `show` open in place of those that were."""
    page = load(path)._as_page(waits=False)
    if show is not None:
        wanted = _options({"show": show}).show
        page = dataclasses.replace(page, views=[dataclasses.replace(v, is_open=v.name in wanted) for v in page.views])
    return render.printable(units.without_controls(render.as_text(page)))
