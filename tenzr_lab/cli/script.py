"""Running a script or a module as `python` does, with a recording that starts once it has imported JAX."""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tenzr_lab.cli.request import REFUSED, Request, refuse, say
from tenzr_lab.errors import first_line

if TYPE_CHECKING:
    from tenzr_lab.cli.reporting import ScriptRecording

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep  # As in `compat.sources`, which imports JAX.


class _AfterImportingJax:
    """An import hook that calls a function once, after JAX and any of our modules that import it have loaded."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback, self._depth = callback, 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != "jax" and not name.startswith("tenzr_lab."):
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        found = (finder.find_spec(name, path, target) for finder in others)
        if (spec := next(filter(None, found), None)) is not None:
            loader: Any = spec.loader

            def exec_module(module: types.ModuleType) -> None:
                del loader.exec_module
                self._depth += 1
                try:
                    loader.exec_module(module)
                finally:
                    self._depth -= 1
                # The module has loaded, but this thread still holds its import lock. Unless Python is told so,
                # the self-test's thread would wait for that lock, and this thread for the self-test.
                vars(spec)["_initializing"] = False
                self.check()

            loader.exec_module = exec_module
        return spec

    def check(self) -> None:
        if not self._depth and "jax" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._callback()


class _WithoutFolder:
    """An import hook for the workbench's own imports, which never mean a file of the user's, such as `html.py`."""

    def __init__(self, folder: str) -> None:
        self._folder, self._thread = folder, threading.current_thread()

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if path is not None or threading.current_thread() is not self._thread:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [entry for entry in sys.path if entry != self._folder])


@contextlib.contextmanager
def _own_imports(folder: str) -> Iterator[None]:
    """Keep the workbench's imports and the modules in the script's folder apart, where they have the same names."""
    hook, before = _WithoutFolder(folder), set(sys.modules)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), hook)
    try:
        yield
    finally:
        sys.meta_path.remove(hook)
        new = set(sys.modules) - before
        for name in {name for name in new if "." not in name} - set(sys.builtin_module_names):
            own = importlib.machinery.PathFinder.find_spec(name, [folder])
            if own is not None and own.origin not in (None, getattr(sys.modules[name], "__file__", own.origin)):
                for each in (each for each in new if each.partition(".")[0] == name):
                    del sys.modules[each]


def run(words: Sequence[str], request: Request, *, is_module: bool) -> None:
    """Run the script, report on it, and end as it did. `words` are its name and its arguments."""
    began, process, thread = time.perf_counter(), os.getpid(), threading.get_ident()
    start_folder, main, file = os.getcwd(), _new_main(), ""
    folder = start_folder if is_module else _folder_of(words[0])
    sys.argv[:] = ["-m" if is_module else words[0], *words[1:]]
    if not sys.flags.safe_path:
        sys.path[0] = folder
    recording: ScriptRecording | None = None
    why_not = "the script did not import JAX"

    def start() -> None:
        nonlocal recording, why_not
        if threading.get_ident() != thread:
            why_not = "another thread than the main one imported JAX first"
            return
        try:
            imported = time.perf_counter()
            with _own_imports(folder):
                from tenzr_lab.cli.reporting import ScriptRecording

                recording = ScriptRecording(file, start_folder, vars(main), request, began, imported)
        except Exception as error:  # noqa: BLE001 (the script's import of JAX must not fail)
            why_not = f"recording failed with {type(error).__name__}: {first_line(error)}"

    ending: BaseException | None = None
    hook = _AfterImportingJax(start)
    try:
        file, execute = _module(words[0]) if is_module else _script(words[0], main)
        sys.meta_path.insert(0, hook)
        hook.check()  # The package around a module may have imported JAX.
        execute()
    except BaseException as error:  # noqa: BLE001 (it is raised again below)
        ending = error
    if hook in sys.meta_path:
        sys.meta_path.remove(hook)
    if recording is not None:
        recording.stop(ending)
    if ending is not None and not isinstance(ending, SystemExit):
        sys.excepthook(type(ending), _without_own_frames(ending), ending.__traceback__)
        sys.excepthook = lambda *_: None  # Python still has to end with the exit code, or the signal, of this error.
    is_saved = True
    if os.getpid() == process and file:  # A forked child that runs to the script's end has no report.
        with contextlib.suppress(KeyboardInterrupt), _own_imports(folder):
            if recording is None:
                say(f"tenzr: there is no report, since {why_not}")
                is_saved = not (request.save or request.summary)
            else:
                is_saved = recording.report()
    if not is_saved and (ending is None or (isinstance(ending, SystemExit) and not ending.code)):
        sys.exit(REFUSED)
    if ending is not None:
        raise ending


_own_main = sys.modules["__main__"]  # Its globals must outlive its place in `sys.modules`.


def _new_main() -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, **({"__annotations__": {}} if sys.version_info < (3, 14) else {}))
    return main


def _folder_of(name: str) -> str:
    """The first entry of `sys.path` for a script: a folder or an archive itself, or else the real file's folder."""
    path = os.path.join(os.getcwd(), name)
    return path if pkgutil.get_importer(path) is not None else os.path.dirname(os.path.realpath(name))


def _script(name: str, main: types.ModuleType) -> tuple[str, Callable[[], object]]:
    """The file that runs as `__main__`, and a function that runs it."""
    path = os.path.join(os.getcwd(), name)
    if (importer := pkgutil.get_importer(path)) is not None:
        if (spec := importer.find_spec("__main__")) is None:
            refuse(f"{name} has no __main__.py to run")
        return str(spec.origin), lambda: runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        refuse(f"cannot read {name}: {error.strerror}")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    code = compile(source, path, "exec", dont_inherit=True)
    return path, lambda: exec(code, vars(main))


def _module(name: str) -> tuple[str, Callable[[], object]]:
    """The file and the function for `-m`. As under `python`, the packages around the module are imported first."""
    try:
        spec = importlib.util.find_spec(name) if name.strip(".") == name else None
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        refuse(f"there is no module {name} to run")
    # This is the function that `python -m` itself calls, so a traceback has the same frames.
    return str(spec.origin), lambda: runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _without_own_frames(error: BaseException) -> BaseException:
    """The error, with none of the workbench's frames in its traceback or in those of its causes."""
    seen, errors = set(), [error]
    while errors:
        if id(each := errors.pop()) in seen:
            continue
        seen.add(id(each))
        errors += filter(lambda cause: cause is not None, (each.__cause__, each.__context__))  # type: ignore[arg-type]
        entries, entry = [], each.__traceback__
        while entry is not None:
            entries += [] if entry.tb_frame.f_code.co_filename.startswith(_PACKAGE) else [entry]
            entry = entry.tb_next
        for outer in reversed(entries):
            entry = types.TracebackType(entry, outer.tb_frame, outer.tb_lasti, outer.tb_lineno)
        each.__traceback__ = entry
    return error
