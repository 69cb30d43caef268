"""A tensor-compiler workbench for JAX notebooks. Start with `%load_ext tenzr_lab`, or `import tenzr_lab as tz`."""

from typing import Any as _Any

from tenzr_lab.cache.cache import Cache, get_cache
from tenzr_lab.compilers.executable import Executable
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
from tenzr_lab.program.program import Program
from tenzr_lab.workbench.functions import compile, explore, trace
from tenzr_lab.workbench.recording import record
from tenzr_lab.workbench.report import Report, last

__version__ = "0.1.0"
__all__ = [
    "Cache",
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
    "explore",
    "get_cache",
    "last",
    "record",
    "trace",
]


def load_ipython_extension(shell: _Any) -> None:
    """Called by `%load_ext tenzr_lab`."""
    from tenzr_lab.notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    """Called by `%unload_ext tenzr_lab`."""
    from tenzr_lab.notebook import magics

    magics.unload(shell)
