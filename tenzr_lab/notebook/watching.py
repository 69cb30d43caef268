"""`%tenzr watch` and `%tenzr why`: explaining JAX's own compiles in plain cells."""

import contextlib
import dataclasses
import functools
import inspect
import re
from typing import Any

from tenzr_lab.compat import dispatch
from tenzr_lab.introspect import names, objects
from tenzr_lab.notebook.flags import refuse, show
from tenzr_lab.pipeline import session
from tenzr_lab.pipeline.options import suggestion
from tenzr_lab.recompiles.findings import RUN_AGAIN, Compile, Tally, Total, needed_notes, recompile_notes, stale_notes
from tenzr_lab.views import compiles

_SINCE = "since %load_ext, or since the cache was cleared"


class CellWatcher:
    """While watching is on, a cell with no magic is followed by its `recompile` and `stale` notes, if it has any."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._monitor = shell, session.current().compiles
        self._switch: contextlib.ExitStack | None = None
        self._cell = contextlib.ExitStack()
        self._tally, self._text = Tally(), ""

    def turn_on(self) -> None:
        if self._switch is None:
            self._switch = contextlib.ExitStack()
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
        self._cell.enter_context(self._monitor.counting_into(self._tally))

    def _after(self, _: Any) -> None:
        self._cell.close()
        source, self._text = self._text, ""
        if source and not source.lstrip().startswith(("%%tenzr", "%tenzr")):
            called = [value for name, value in names.mentioned(source, self._shell.user_ns) if f"{name}(" in source]
            stale = self._monitor.traces.check_reachable(called)
            totals = self._tally.totals()
            if notes := [*recompile_notes(totals, None), *needed_notes(totals), *stale_notes(stale)]:
                show(compiles.Explanation(notes))

    def why(self, function: str | None) -> str | compiles.Explanation:
        """The compiles seen so far, of one function or of all, as notes and a table."""
        totals = self._monitor.totals()
        variables = [value for _, value in names.every_variable(self._shell.user_ns)]
        if function is not None:
            value = _value_at(function, self._shell.user_ns)
            call = inspect.getattr_static(type(value), "__call__", None)
            variables = [call if dispatch.keeps_its_trace(call) else value]
            own = [total for total in totals if total.function is not None]
            totals = _compiles_of(variables[0], function, own)
            if not totals and dispatch.keeps_its_trace(variables[0]):
                return f"JAX has not compiled {function} by itself {_SINCE}. {RUN_AGAIN}"
            if not totals and own:
                choices = suggestion(function, [str(total.function) for total in own])
                refuse(
                    f"no compile of {function} was seen; {choices}"
                    + (f"{'' if choices.endswith('?') else '.'} {RUN_AGAIN}" if callable(variables[0]) else "")
                )
        if not totals:
            return f"No compile has been seen {_SINCE}. {RUN_AGAIN}"
        # The compiles come from many cells, so a line number would mean nothing.
        notes = [dataclasses.replace(note, line=None) for note in recompile_notes(totals, None)]
        notes += stale_notes(self._monitor.traces.check_reachable(variables))
        table = compiles.in_detail(totals, 3 if function is None else 20)
        return compiles.Explanation(notes, dataclasses.replace(table, caption=f"{table.caption} {RUN_AGAIN}"))


def _value_at(path: str, variables: dict[str, Any]) -> Any:
    """The value of `f`, `trainer.step` or `steps[0]`, found without running any of the user's code.

    For a method it is the function in the class.
    """
    unquoted = functools.partial(re.sub, "['\"]", "")  # The line's words have lost their quotes.
    path, root = unquoted(path), re.split(r"[.\[]", path)[0]

    def on_the_way(at: str, value: Any) -> list[objects.Named]:
        return [(step, child) for step, child in objects.children(value, at) if path.startswith(unquoted(step))]

    found = objects.walk([(root, variables.get(root))], on_the_way, max_depth=8)
    value = next((value for at, value in found if unquoted(at) == path), None)
    holder, _, attribute = path.rpartition(".")
    if value is None and holder and attribute.isidentifier():
        value = inspect.getattr_static(_value_at(holder, variables), attribute, None)
    return value.__func__ if isinstance(value, (staticmethod, classmethod)) else value


def _compiles_of(value: Any, name: str, totals: list[Total]) -> list[Total]:
    """The compiles of the function that a variable holds, or else of the functions that have the variable's name."""
    inner, code = dispatch.wrapped_functions(value) or (), objects.user_code(value)
    # The function given to this `jit` comes first: two methods of different objects wrap the same function.
    for layer in (*inner, *objects.unwrapped(value)) if callable(value) else ():
        if found := [t for t in totals if any(c.owner is not None and c.owner() is layer for c in t.latest)]:
            found = [total for total in found if total.function == name] or found
            break
    else:
        method = name.rpartition(".")[2] if dispatch.keeps_its_trace(value) else None
        found = [total for total in totals if total.function in (name, code.co_name if code else method)]

    def is_namesake(compile: Compile) -> bool:
        """Whether the compile was for a method of the same name in another class."""
        other = compile.owner and objects.user_code(compile.owner())
        return bool(code and other and other.co_qualname != code.co_qualname)

    if not any(is_namesake(compile) for total in found for compile in total.latest):
        return found
    own = Tally()
    for compile in (compile for total in found for compile in total.latest if not is_namesake(compile)):
        own.add(compile)
    return own.totals()
