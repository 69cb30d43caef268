"""What a cell leaves in its variables besides its results: tracers, other threads' arrays, and unused functions."""

import ast
import textwrap
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from tenzr_lab.compat import arrays, dispatch, observing, sources
from tenzr_lab.introspect import objects
from tenzr_lab.introspect.names import Names
from tenzr_lab.introspect.objects import Named
from tenzr_lab.notes import Note, Wording

_TRACER_LEFT = Wording(
    "effect",
    "a tracer was left in {names:list}. It was stored while JAX traced a function, so it is not an array, later calls "
    "do not update it, and using it will fail; return the value instead",
)
_MADE_ELSEWHERE = Wording(
    "unrecorded",
    "another thread or async task computed {names:list}, and that work is not recorded; do it in the cell to see it",
    leaves_work_out=True,
)
_ONLY_DEFINED = Wording(
    "definition",
    "the cell defines {names:list}, and a function has no program until it is called. To see one, call it in a "
    "%%tenzr cell, or run {line}{own}",
)


def tracers(variables: Names) -> list[Note]:
    """The note on the tracers that the code's variables lead to."""
    if not variables.tracers or observing.under_transformation():
        return []
    return [_TRACER_LEFT.at(None, names=list(variables.tracers.values()))]


def made_elsewhere(new: Iterable[Named], root: CodeType | None) -> list[Note]:
    """The note on any of the code's new arrays that another thread or async task computed."""
    found = [
        name for name, array in new if arrays.is_device_array(array) and sources.is_computed_elsewhere(array, root)
    ]
    return [_MADE_ELSEWHERE.at(None, names=list(dict.fromkeys(found)))] if found else []


def definitions(text: str, namespace: Mapping[str, Any]) -> list[Note]:
    """For code that ran no array operation, the note on the functions that it defined."""
    try:
        statements = ast.parse(textwrap.dedent(text)).body
    except (SyntaxError, ValueError):  # A block's source may be missing, or not the whole of a statement.
        return []
    defined = {
        name: (statement.lineno, code)
        for statement in statements
        for name in _names_bound(statement)
        if callable(value := namespace.get(name)) and (code := objects.user_code(value)) is not None
    }
    if not defined:
        return []
    # Prefer a jitted function, and then the last one, which tends to call the others.
    name = max(reversed(defined), key=lambda name: dispatch.keeps_its_trace(namespace[name]))
    (line, code), value = defined[name], namespace[name]
    function = next((f for f in objects.unwrapped(value) if getattr(f, "__code__", None) is code), None)
    parameters = code.co_varnames[: code.co_argcount - len(getattr(function, "__defaults__", None) or ())]
    missing = [parameter for parameter in parameters if parameter not in namespace]
    own = f" with your own {', '.join(missing)}" if missing else ""
    start = "tz" if "tz" in namespace else "import tenzr_lab as tz; tz"
    explore = f"{start}.explore({', '.join((name, *parameters))})"
    return [_ONLY_DEFINED.at(line, names=list(defined), line=explore, own=own)]


def _names_bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
