"""The interface of a compiler (`Compiler` and `Job`), `Executable`, and one module per compiler."""

import difflib

import jax

from tenzr_lab.compat import settings
from tenzr_lab.compilers import cards, iree, pjrt
from tenzr_lab.compilers.job import Compiler
from tenzr_lab.compilers.pjrt import Xla
from tenzr_lab.errors import CompileError

NAMES = ("xla", "plugin", "iree")
_XLA = Xla()


def usual_spelling(spec: str) -> str:
    """A compiler's name in lower case and without spaces, as `xla` for ` XLA`. A plugin's path keeps its case."""
    name, colon, path = str(spec).partition(":")
    return name.strip().lower() + colon + path.strip()


def find_target(name: str) -> Compiler:
    """The compiler for a target such as `a100x8`. For `cpu` and `here` it is JAX's own.

    Raises:
        CompileError: there is no such target.
        PluginError: the GPU compiler is not installed.
    """
    if (word := name.strip().lower()) not in cards.HERE:
        from tenzr_lab.compilers.target import TargetCompiler

        return TargetCompiler(cards.target_named(name))
    if word == "cpu" and settings.has_started() and (own := jax.default_backend()) != "cpu":
        raise CompileError(f"JAX runs on the {own} here, so there is no target cpu; the target here is that device")
    return _XLA


def find(spec: str) -> Compiler:
    """The compiler `xla`, `iree`, `plugin` or `plugin:PATH`, in any letter case.

    Raises:
        CompileError: there is none, or it is not installed.
        PluginError: the plugin cannot be loaded.
    """
    name, colon, path = usual_spelling(spec).partition(":")
    if name == "plugin":
        return pjrt.find_plugin(path)
    if name in NAMES and not colon:
        return _XLA if name == "xla" else iree.find()
    if name.partition("x")[0] in cards.cards():
        raise CompileError(f"{name} is a target, and not a compiler; use --target {name}, or target={name!r}")
    close = difflib.get_close_matches(name, NAMES, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(NAMES)}"
    raise CompileError(f"there is no compiler called {spec!r}; {advice}")
