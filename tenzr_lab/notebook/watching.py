"""`%tenzr watch` and `%tenzr why`."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from tenzr_lab.analysis import recompiles
from tenzr_lab.analysis.notes import Note
from tenzr_lab.capture import names, stale
from tenzr_lab.capture.tally import Tally
from tenzr_lab.notebook.usage import refuse
from tenzr_lab.views import compiles, text
from tenzr_lab.workbench import watching
from tenzr_lab.workbench.choices import suggestion


class CellWatcher:
    """While it is on, a cell with no magic is followed by its `recompile` and `stale` notes, if it has any."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._switch: contextlib.ExitStack | None = None
        self._cell = contextlib.ExitStack()
        self._tally, self._text = Tally(), ""

    def turn_on(self) -> None:
        if self._switch is None:
            self._switch = contextlib.ExitStack()
            self._switch.enter_context(watching.watch())
            self._switch.callback(self._cell.close)
            for event, callback in (("pre_run_cell", self._before), ("post_run_cell", self._after)):
                self._shell.events.register(event, callback)
                self._switch.callback(self._shell.events.unregister, event, callback)

    def turn_off(self) -> None:
        switch, self._switch = self._switch, None
        if switch is not None:
            switch.close()

    def _before(self, info: Any) -> None:
        self._cell.close()
        self._tally, self._text = Tally(), info.raw_cell or ""
        self._cell.enter_context(watching.counting_into(self._tally))

    def _after(self, _: Any) -> None:
        self._cell.close()
        source, self._text = self._text, ""
        if source and not source.lstrip().startswith(("%%tenzr", "%tenzr")):
            called = [value for name, value in names.mentioned(source, self._shell.user_ns) if f"{name}(" in source]
            for note in (*recompiles.recompiled(self._tally.totals(), None), *_stale(called)):
                print(f"tenzr · {note}", file=sys.stderr)

    def why(self, function: str | None) -> str:
        totals, variables = (
            watching.everything_seen().totals(),
            [v for _, v in names.every_variable(self._shell.user_ns)],
        )
        if function is not None:
            variables = [self._shell.user_ns.get(function)]
            own = [total for total in totals if total.function is not None]
            code = names.user_code(variables[0])
            totals = [total for total in own if total.function in (function, code and code.co_name)]
            if not totals and own:
                refuse(f"no compile of {function} was seen; {suggestion(function, [str(t.function) for t in own])}")
        if not totals:
            return "No compile has been seen. Run the cell with %%tenzr, or after %tenzr watch."
        notes = [*(Note(n.kind, None, n.message) for n in recompiles.recompiled(totals, None)), *_stale(variables)]
        table = text.content_lines(compiles.content(totals, 3 if function is None else 20))
        return "\n".join([*table, *(f"! {note}" for note in notes)])


def _stale(values: Sequence[Any]) -> list[Note]:
    return [Note("stale", None, message) for message in stale.complaints_about(values)[:5]]
