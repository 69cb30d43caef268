"""The `Compiler` protocol, `Executable`, and one module per compiler."""

import difflib

from tenzr_lab.compilers.protocol import Compiler
from tenzr_lab.compilers.xla import Xla
from tenzr_lab.errors import CompileError

_COMPILERS: dict[str, Compiler] = {compiler.name: compiler for compiler in (Xla(),)}


def find(name: str) -> Compiler:
    """The compiler with this name.

    Raises:
        CompileError: there is none.
    """
    if name not in _COMPILERS:
        close = difflib.get_close_matches(str(name), _COMPILERS, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(_COMPILERS)}"
        raise CompileError(f"there is no compiler called {name!r}; {advice}")
    return _COMPILERS[name]
