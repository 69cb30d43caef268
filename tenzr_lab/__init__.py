"""A tensor-compiler workbench for JAX notebooks. Start with `%load_ext tenzr_lab`, or `import tenzr_lab as tz`."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from tenzr_lab.errors import (
    CompileError,
    ExecuteError,
    InputMismatchError,
    InvalidProgramError,
    LimitError,
    NonStaticShapeError,
    PluginError,
    ReportFileError,
    TenzrError,
    UnsupportedDTypeError,
    UnsupportedOpError,
)
from tenzr_lab.version import VERSION as _VERSION

if _typing.TYPE_CHECKING:
    from tenzr_lab.api.diff import diff
    from tenzr_lab.api.environment import info, install_targets, machine
    from tenzr_lab.api.functions import compile, explore, trace
    from tenzr_lab.api.jit import jit
    from tenzr_lab.api.load import load
    from tenzr_lab.api.record import record
    from tenzr_lab.api.report import Report, last
    from tenzr_lab.api.sweep import plot, sweep
    from tenzr_lab.api.watch import watch
    from tenzr_lab.cache.cache import Cache
    from tenzr_lab.compilers.executable import Executable
    from tenzr_lab.notebook.inspector import CacheInspector
    from tenzr_lab.pipeline.session import get_cache
    from tenzr_lab.program.program import Program
    from tenzr_lab.testing.budgets import expect
    from tenzr_lab.testing.exercises import check

# Each loads on first use. So importing the package is quick, and `tenzr run` leaves importing JAX to the script.
_HOMES = {
    "Cache": "cache.cache",
    "get_cache": "pipeline.session",
    "Executable": "compilers.executable",
    "Program": "program.program",
    "diff": "api.diff",
    "compile": "api.functions",
    "explore": "api.functions",
    "trace": "api.functions",
    "info": "api.environment",
    "install_targets": "api.environment",
    "jit": "api.jit",
    "load": "api.load",
    "check": "testing.exercises",
    "expect": "testing.budgets",
    "machine": "api.environment",
    "record": "api.record",
    "Report": "api.report",
    "last": "api.report",
    "plot": "api.sweep",
    "sweep": "api.sweep",
    "watch": "api.watch",
    "CacheInspector": "notebook.inspector",
}

if "jax" in _sys.modules:
    _importlib.import_module("tenzr_lab.compat")  # It warns of a JAX that is too new.

__version__ = _VERSION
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
    "ReportFileError",
    "TenzrError",
    "UnsupportedDTypeError",
    "UnsupportedOpError",
    "check",
    "compile",
    "diff",
    "expect",
    "explore",
    "get_cache",
    "info",
    "install_targets",
    "jit",
    "last",
    "load",
    "machine",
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
