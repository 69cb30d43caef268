"""A tensor-compiler workbench for JAX notebooks. Start with `%load_ext tenzr_lab`, or `import tenzr_lab as tz`."""

import importlib as _importlib
import typing as _typing

from tenzr_lab import compat as _compat  # noqa: F401 (it warns of a JAX that is too new)
from tenzr_lab.errors import (
    CompileError,
    ExecuteError,
    InputMismatchError,
    InvalidProgramError,
    LimitError,
    NonStaticShapeError,
    PluginError,
    TenzrError,
    UnsupportedDTypeError,
    UnsupportedOpError,
)

if _typing.TYPE_CHECKING:
    from tenzr_lab.cache.cache import Cache, get_cache
    from tenzr_lab.compilers.executable import Executable
    from tenzr_lab.notebook.inspector import CacheInspector
    from tenzr_lab.program.program import Program
    from tenzr_lab.workbench.diff import diff
    from tenzr_lab.workbench.functions import compile, explore, trace
    from tenzr_lab.workbench.info import info
    from tenzr_lab.workbench.jit import jit
    from tenzr_lab.workbench.recording import record
    from tenzr_lab.workbench.report import Report, last
    from tenzr_lab.workbench.sweep import plot, sweep
    from tenzr_lab.workbench.watching import watch

# Each loads on first use, so that importing the package is quick.
_HOMES = {
    "Cache": "cache.cache",
    "get_cache": "cache.cache",
    "Executable": "compilers.executable",
    "Program": "program.program",
    "diff": "workbench.diff",
    "compile": "workbench.functions",
    "explore": "workbench.functions",
    "trace": "workbench.functions",
    "info": "workbench.info",
    "jit": "workbench.jit",
    "record": "workbench.recording",
    "Report": "workbench.report",
    "last": "workbench.report",
    "plot": "workbench.sweep",
    "sweep": "workbench.sweep",
    "watch": "workbench.watching",
    "CacheInspector": "notebook.inspector",
}

__version__ = "0.1.0"
__all__ = [
    "Cache",
    "CacheInspector",
    "CompileError",
    "Executable",
    "ExecuteError",
    "InputMismatchError",
    "InvalidProgramError",
    "LimitError",
    "NonStaticShapeError",
    "PluginError",
    "Program",
    "Report",
    "TenzrError",
    "UnsupportedDTypeError",
    "UnsupportedOpError",
    "compile",
    "diff",
    "explore",
    "get_cache",
    "info",
    "jit",
    "last",
    "plot",
    "record",
    "sweep",
    "trace",
    "watch",
]


if not _typing.TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> _typing.Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: _typing.Any) -> None:
    """Called by `%load_ext tenzr_lab`."""
    from tenzr_lab.notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: _typing.Any) -> None:
    """Called by `%unload_ext tenzr_lab`."""
    from tenzr_lab.notebook import magics

    magics.unload(shell)
