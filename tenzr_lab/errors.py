"""The errors that tenzr-lab raises."""

import warnings
from pathlib import Path

from tenzr_lab.units import clip


class TenzrError(Exception):
    """The base of every error that tenzr-lab raises."""

    # A compile that failed fills these in.
    diagnostics: str = ""
    """All that the compiler said."""
    dump: Path | None = None
    """A folder with the module, the flags and the versions."""
    command: str | None = None
    """A shell command that repeats the compile."""


class InputMismatchError(TenzrError):
    """An executable was called with the wrong number, dtype, shape or placement of inputs."""


class InvalidProgramError(TenzrError):
    """The operations do not form one program that JAX can lower."""


class UnsupportedOpError(TenzrError):
    """The compiler cannot translate one of the program's ops."""


class UnsupportedDTypeError(TenzrError):
    """The compiler cannot handle one of the program's dtypes."""


class NonStaticShapeError(TenzrError):
    """A shape is not known until run time."""


class CompileError(TenzrError):
    """The compiler refused the program or its options."""


class ExecuteError(TenzrError):
    """An executable failed while it ran."""


class PluginError(TenzrError):
    """A PJRT plugin could not be loaded."""


class LimitError(TenzrError):
    """The request is past a stated limit."""


class ReportFileError(TenzrError, ValueError):
    """A file is cut short, is not a saved report, or is from a newer version."""


class StoppedShort(Exception):
    """A step of the workbench cannot go on. The message says why, and goes into a note; users never see the error."""


def first_line(error: BaseException, limit: int = 300) -> str:
    """The start of an error's message, short enough for a note."""
    return clip(str(error).strip().partition("\n")[0] or type(error).__name__, limit)


def warn_without_raising(message: str, stacklevel: int) -> None:
    """Give a `RuntimeWarning`. Where warnings are errors it is only shown, since the user's code can go on."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, __file__, 0, line="")
