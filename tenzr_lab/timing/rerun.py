"""Running the user's own Python again, muted, and putting every binding back."""

import abc
import ast
import collections
import contextlib
import copy
import dataclasses
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from tenzr_lab.timing import purity
from tenzr_lab.timing.measure import Task, wait

_WAIT = "__tenzr_wait__"
_MISSING: Any = object()


class Rerun(abc.ABC):
    """Some code, and whether it may run again."""

    _proof: purity.Proof | None = None
    _objection: str | None = None
    is_impossible = False
    """Whether the objection holds even with `force`."""

    def objection(self) -> str | None:
        """Why the code must not run again, as the end of "The code …". Ask after its real run."""
        if self._proof is not None and not self._proof.still_holds():
            return "changes a list, dict or NumPy array in place"
        return self._objection

    @abc.abstractmethod
    def prepared(self, results: Sequence[str]) -> contextlib.AbstractContextManager[Task]:
        """The task of running it. `results` are the variables that hold its outputs."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """A cell's code, and the namespaces that it runs in."""

    tree: ast.Module
    file: str
    globals: dict[str, Any]
    locals: dict[str, Any]
    compile: Callable[[ast.Module, str, str], types.CodeType]
    muted: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Hides whatever else than `print` the cell may show."""


class CellRerun(Rerun):
    """Make it before the cell runs. With `force`, the cell may run again whatever it does."""

    def __init__(self, cell: Cell, *, force: bool) -> None:
        self._cell, self._force = cell, force
        self._before: dict[str, Any] = {}
        statements, imported = _without_imports(cell.tree.body)
        try:
            self._code = cell.compile(_module(map(_waiting, statements)), cell.file, "exec")
        except SyntaxError:
            # Any other syntax error stops the cell, and then nobody asks.
            self._objection, self.is_impossible = "awaits", True
            return
        self._assigned = purity.assigned_names(self._code)
        if self._assigned & imported.keys():
            self._objection, self.is_impossible = "rebinds a name that it imports", True
        elif force:
            self._before = dict(cell.locals)
        else:
            self._prove(collections.ChainMap(imported, {_WAIT: None}, cell.locals, cell.globals))
        self._imported = imported.keys()

    def _prove(self, namespace: Mapping[str, Any]) -> None:
        try:
            self._proof = purity.prove_cell(self._code, namespace)
        except purity.Impure as reason:
            self._objection = str(reason)
            return
        # An old value that the cell never reads is not kept: the cell may be replacing it to free memory.
        for name in self._assigned & self._cell.locals.keys():
            self._before[name] = self._cell.locals[name] if name in self._proof.read else None

    @contextlib.contextmanager
    def prepared(self, results: Sequence[str]) -> Iterator[Task]:
        code, scope, namespace, before = self._code, self._cell.globals, self._cell.locals, self._before
        names = set(self._assigned)
        if self._force:
            names |= {n for n in (*before, *namespace) if before.get(n, _MISSING) is not namespace.get(n, _MISSING)}
        start = {name: before.get(name, _MISSING) for name in names - self._imported}
        # A variable that the cell leaves alone holds no new result, so there is nothing in it to wait for.
        results = [name for name in results if name in start]

        def run() -> None:
            _bind(namespace, start)
            exec(code, scope, namespace)
            for name in results:
                wait(namespace.get(name))

        printers = [scope, *(self._proof.printers if self._proof else ())]
        with contextlib.ExitStack() as stack:
            stack.callback(_bind, namespace, {name: namespace.get(name, _MISSING) for name in (*start, _WAIT)})
            namespace[_WAIT] = wait
            stack.enter_context(_muted_print(printers))
            if self._force:
                stack.enter_context(self._cell.muted())
            yield Task(run, settle=_wait_for_everything if self._force else None)


class CallRerun(Rerun):
    """A function on fixed arguments. Make it before the function is traced."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, force: bool) -> None:
        self._fn, self._args, self._kwargs, self._force = fn, args, kwargs, force
        try:
            self._proof = None if force else purity.prove_call(fn, (*args, *kwargs.values()))
        except purity.Impure as reason:
            self._objection = str(reason)

    @contextlib.contextmanager
    def prepared(self, results: Sequence[str]) -> Iterator[Task]:
        fn, args, kwargs = self._fn, self._args, self._kwargs

        def run() -> Any:
            result = fn(*args, **kwargs)
            wait(result)
            return result

        printers = self._proof.printers if self._proof else [getattr(fn, "__globals__", {})]
        with _muted_print(printers):
            yield Task(run, settle=_wait_for_everything if self._force else None)


def _bind(namespace: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = value


@contextlib.contextmanager
def _muted_print(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    # Redirecting stdout would still format the arrays, which can take longer than computing them.
    def silent(*values: Any, **_: Any) -> None:
        wait(values)

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for namespace in namespaces:
            if namespace.get("print", print) is print:
                stack.callback(_bind, namespace, {"print": namespace.get("print", _MISSING)})
                namespace["print"] = silent
        yield


def _wait_for_everything() -> None:
    # Code with effects can leave its results anywhere.
    wait(jax.live_arrays())


def _module(statements: Iterable[ast.stmt]) -> ast.Module:
    return ast.fix_missing_locations(ast.Module(list(statements), []))


def _waiting(statement: ast.stmt) -> ast.stmt:
    """An expression on a line of its own is a result too, and must be waited for."""
    if isinstance(statement, ast.Expr):
        statement = copy.copy(statement)
        statement.value = ast.Call(ast.Name(_WAIT, ast.Load()), [statement.value], [])
    return statement


def _without_imports(statements: Sequence[ast.stmt]) -> tuple[list[ast.stmt], dict[str, Any]]:
    """Split off the leading imports of modules that are loaded already, and find what they will bind."""
    imported: dict[str, Any] = {}
    for index, statement in enumerate(statements):
        bound = _bindings(statement)
        if not bound or any(value is _MISSING for value in bound.values()):
            return list(statements[index:]), imported
        imported |= bound
    return [], imported


def _bindings(statement: ast.stmt) -> dict[str, Any]:
    bound = {}
    if isinstance(statement, ast.Import):
        for alias in statement.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            bound[alias.asname or module] = sys.modules[module] if alias.name in sys.modules else _MISSING
    elif isinstance(statement, ast.ImportFrom) and not statement.level:
        members = getattr(sys.modules.get(statement.module or ""), "__dict__", {})
        bound = {alias.asname or alias.name: members.get(alias.name, _MISSING) for alias in statement.names}
    return bound
