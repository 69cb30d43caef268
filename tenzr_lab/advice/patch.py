"""The patch: all the advice that pays, as the whole text of each cell or file before and after."""

import ast
import dataclasses
import difflib
import re
import sys
from typing import Literal

from tenzr_lab import units

Measure = Literal["run", "compile", "memory", "cell"]

_MAGIC_CALL = re.compile(r"get_ipython\(\)\.(run_line_magic|system|getoutput)(\(.*\))$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Change:
    """One cell or file that a patch changes."""

    where: str
    """A path, or a cell's name, such as `In[3]`."""
    before: str = dataclasses.field(repr=False)
    after: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        before, after = self.before.splitlines(), self.after.splitlines()
        return "\n".join(difflib.unified_diff(before, after, self.where, self.where, lineterm=""))


@dataclasses.dataclass(frozen=True, repr=False)
class Patch:
    """Changes that were run together, exactly as they are given here. `print` shows a unified diff."""

    gain: float
    """Before ÷ after, as measured with all of the changes applied."""
    measure: Measure
    changes: list[Change]

    def __str__(self) -> str:
        return "".join(f"{change}\n" for change in self.changes)

    def __repr__(self) -> str:
        where = units.listing([change.where for change in self.changes])
        return f"<Patch of {where}: {units.significant(self.gain, 2)}× in {self.measure}>\n{self}"


def cell_name(source: str) -> str:
    """The name that tracebacks give the latest run of a cell, such as `In[3]`."""
    history = vars(sys.modules["__main__"]).get("_ih", ())
    for number in range(len(history) - 1, 0, -1):
        if as_typed(source).strip() == as_typed(_body_of_magic(history[number])).strip():
            return f"In[{number}]"
    return "a cell"


def _body_of_magic(source: str) -> str:
    """The body of a cell magic, from the call that IPython has made of it. Any other source stays as it is."""
    match = re.fullmatch(r"(?s).*\.(?:run_cell_magic|tenzr_async)(\(.*\))\s*", source)
    try:
        return str(ast.literal_eval(match[1])[-1]) if match else source
    except (SyntaxError, ValueError):
        return source


def as_typed(source: str) -> str:
    """A cell as the user typed it, with the `%` and `!` lines that IPython has turned into calls."""

    def typed(call: re.Match[str]) -> str:
        try:
            given = ast.literal_eval(call[2])
        except (SyntaxError, ValueError):
            return call[0]
        return f"%{' '.join(given)}".rstrip() if call[1] == "run_line_magic" else f"!{given}"

    return _MAGIC_CALL.sub(typed, source)
