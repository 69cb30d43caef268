"""Running the user's own Python again, to time it.

Code that provably has no effect runs on a private copy of the notebook's variables, so no other thread can tell.
Code that `--time` forces to run again uses the notebook's own variables, which are put back afterwards.
"""

import ast
import collections
import contextlib
import copy
import dataclasses
import functools
import math
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from tenzr_lab.introspect import bytecode
from tenzr_lab.introspect.names import Names
from tenzr_lab.timing import isolation, purity
from tenzr_lab.timing.copies import Copies
from tenzr_lab.timing.measure import Task, wait
from tenzr_lab.timing.originals import Originals

WAIT = "__tenzr_wait__"
_MISSING: Any = object()


@dataclasses.dataclass(frozen=True)
class Cell:
    """A cell's code, and the namespaces that it runs in."""

    tree: ast.Module
    file: str
    globals: dict[str, Any]
    locals: dict[str, Any]
    compile: Callable[[ast.Module, str, str], types.CodeType]
    muted: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Hides all that the cell shows: its output streams, its displays and its figures."""
    read: Callable[[str], object] | None = None
    """Transforms and parses a cell's text, as the notebook does before each run. None for a function."""


class Rerun:
    """A cell that may be allowed to run again for timing. Create this before the cell's real run.

    Args:
        force: Allow the cell to run again even if it has effects.
        most_kept: Without `force`, the most bytes to keep of the arrays that the cell replaces.
    """

    def __init__(self, cell: Cell, *, force: bool, most_kept: float = math.inf) -> None:
        self._cell, self._force, self._most_kept = cell, force, most_kept
        self._before: dict[str, Any] = {}
        self._proof: purity.Proof | None = None
        self._objection: str | None = None
        self.is_impossible = False
        """Whether the cell cannot run again even with `force`."""
        statements, imported = _without_imports(cell.tree.body)
        try:
            self._code = cell.compile(_module(map(waiting, statements)), cell.file, "exec")
        except SyntaxError:
            # It must be a top-level `await`: after any other syntax error, the cell does not run at all.
            self._objection, self.is_impossible = "awaits", True
            return
        self._assigned = bytecode.assigned_names(self._code)
        if self._assigned & imported.keys():
            self._objection, self.is_impossible = "rebinds a name that it imports", True
        elif force:
            self._before = dict(cell.locals)
        else:
            self._prove(collections.ChainMap(imported, {WAIT: None}, cell.locals, cell.globals))
        self._imported = imported.keys()

    def _prove(self, namespace: Mapping[str, Any]) -> None:
        try:
            self._proof = purity.prove_cell(self._code, namespace, self._cell.globals)
        except purity.Impure as reason:
            self._objection = str(reason)
            return
        old = self._assigned & self._cell.locals.keys()
        replaced = Names().learn((name, namespace[name]) for name in self._proof.read if name in old)
        if sum(array.nbytes for array in replaced.arrays().values()) > self._most_kept:
            self._proof, self._objection = None, "replaces more arrays than are kept unasked"
            return
        # An old value that the cell never reads is not kept: the cell may be replacing it to free memory.
        self._before = dict.fromkeys(old)
        self._before |= {name: namespace[name] for name in self._proof.read if name in namespace and name != WAIT}

    def objection(self) -> str | None:
        """The reason why the code must not run again, as the end of "The code …". Ask after its real run."""
        if self._proof is not None and not self._proof.still_holds():
            return "changes a list, dict or NumPy array in place"
        return self._objection

    @property
    def is_proved(self) -> bool:
        """Whether the code is proved to have no effect."""
        return self._proof is not None and self.objection() is None

    @property
    def copies_helpers(self) -> bool:
        """Whether another run would call copies of some of the user's functions, which JAX has no traces of."""
        return self._proof is not None and any(map(callable, self._proof.to_copy.values()))

    def prepared(self, results: Sequence[str]) -> contextlib.AbstractContextManager[Task]:
        """Set up a task that runs the code once and waits for `results`, the variables that hold its outputs."""
        return self._in_the_notebook(results) if self._force else self._on_a_copy(results)

    def as_it_began(self) -> tuple[Cell, dict[str, Any]]:
        """The code as a cell, and the variables that it began with. Only for code that is proved to have no effect."""
        now = {**self._cell.globals, **self._cell.locals}
        return self._cell, {name: value for name, value in now.items() if name not in self._assigned} | self._before

    @contextlib.contextmanager
    def _on_a_copy(self, results: Sequence[str]) -> Iterator[Task]:
        assert self._proof is not None
        with contextlib.ExitStack() as stack:
            copies = Copies(Originals(self._proof.to_copy), {"print": isolation.silent_print})
            stack.callback(copies.release)
            stack.enter_context(isolation.without_warnings())
            scope, namespace = copies.of_namespace(self._cell.globals), copies.of_namespace(self._cell.locals)
            before = {name: copies.of(value) for name, value in self._before.items() if value is not print}
            namespace.update(before, **{WAIT: wait})
            start = {name: before.get(name, _MISSING) for name in self._assigned}
            yield Task(self._runner(scope, namespace, start, results))

    @contextlib.contextmanager
    def _in_the_notebook(self, results: Sequence[str]) -> Iterator[Task]:
        scope, namespace, before = self._cell.globals, self._cell.locals, self._before
        rebound = {n for n in (*before, *namespace) if before.get(n, _MISSING) is not namespace.get(n, _MISSING)}
        start = {name: before.get(name, _MISSING) for name in (self._assigned | rebound) - self._imported}
        with contextlib.ExitStack() as stack:
            stack.callback(_bind, namespace, {name: namespace.get(name, _MISSING) for name in (*start, WAIT)})
            namespace[WAIT] = wait
            stack.enter_context(_muted_print(scope))
            stack.enter_context(self._cell.muted())
            yield Task(self._runner(scope, namespace, start, results), settle=_wait_for_everything)

    def _runner(
        self, scope: dict[str, Any], namespace: dict[str, Any], start: Mapping[str, Any], results: Sequence[str]
    ) -> Callable[[], Any]:
        """A function that runs the cell once, from the bindings in `start`."""
        # A variable that the cell leaves alone holds no new result, so there is nothing in it to wait for.
        code, results = self._code, [name for name in results if name in start]

        def run() -> None:
            _bind(namespace, start)
            exec(code, scope, namespace)
            for name in results:
                wait(namespace.get(name))

        return run


class CallRerun(Rerun):
    """A function on fixed arguments, as a cell of one call. Create this before the function is traced."""

    # An objection quotes the variable that it is about, so these are named for the user to read.
    _NAMES = ("the function", "an argument", "a keyword argument")

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, force: bool) -> None:
        self._variables = {"function": fn, "args": tuple(args), "kwargs": dict(kwargs)}
        variables = dict(zip(self._NAMES, self._variables.values(), strict=True))
        function, positional, keywords = (ast.Name(name, ast.Load()) for name in variables)
        call = ast.Call(function, [ast.Starred(positional, ast.Load())], [ast.keyword(None, keywords)])
        muted = functools.partial(_muted_print, getattr(fn, "__globals__", {}))
        super().__init__(Cell(_module([ast.Expr(call)]), "<call>", variables, variables, compile, muted), force=force)

    def as_it_began(self) -> tuple[Cell, dict[str, Any]]:
        tree = ast.parse("result = function(*args, **kwargs)")
        return Cell(tree, "<call>", self._variables, self._variables, compile), self._variables

    def _runner(self, scope: dict[str, Any], namespace: dict[str, Any], *_: Any) -> Callable[[], Any]:
        """A function that makes the call and returns its value, which the compiled results are compared with."""
        fn, args, kwargs = (namespace[name] for name in self._NAMES)

        def run() -> Any:
            result = fn(*args, **kwargs)
            wait(result)
            return result

        return run


def _bind(namespace: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = value


@contextlib.contextmanager
def _muted_print(namespace: dict[str, Any]) -> Iterator[None]:
    """Hide this thread's warnings, and the prints of code in this namespace, except on threads that already run."""
    others = isolation.other_threads()

    def print_on_other_threads(*values: Any, **options: Any) -> None:
        (print if threading.current_thread() in others else isolation.silent_print)(*values, **options)

    with contextlib.ExitStack() as stack, isolation.without_warnings():
        if namespace.get("print", print) is print:
            stack.callback(_bind, namespace, {"print": namespace.get("print", _MISSING)})
            namespace["print"] = print_on_other_threads
        yield


def _wait_for_everything() -> None:
    # Code with effects can leave its results anywhere.
    wait(jax.live_arrays())


def _module(statements: Iterable[ast.stmt]) -> ast.Module:
    return ast.fix_missing_locations(ast.Module(list(statements), []))


def waiting(statement: ast.stmt) -> ast.stmt:
    """A statement that also waits for its value, if it is an expression on a line of its own."""
    if isinstance(statement, ast.Expr):
        statement = copy.copy(statement)
        statement.value = ast.Call(ast.Name(WAIT, ast.Load()), [statement.value], [])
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
    """The variables that an import statement will bind, with `_MISSING` for whatever is not loaded yet."""
    bound = {}
    if isinstance(statement, ast.Import):
        for alias in statement.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            bound[alias.asname or module] = sys.modules[module] if alias.name in sys.modules else _MISSING
    elif isinstance(statement, ast.ImportFrom) and not statement.level:
        members = getattr(sys.modules.get(statement.module or ""), "__dict__", {})
        bound = {alias.asname or alias.name: members.get(alias.name, _MISSING) for alias in statement.names}
    return bound
