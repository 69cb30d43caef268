"""Tab completion for the magics."""

from typing import Any

from tenzr_lab import compilers
from tenzr_lab.notebook import usage
from tenzr_lab.workbench.choices import VIEWS

_MAGICS = ("%%tenzr", "%tenzr")
_VALUES = {"--show": VIEWS, "--compiler": compilers.NAMES}
_TAKES_VARIABLES = ("--only", "--sweep", "--input", "diff", "why")


def _complete(shell: Any, event: Any) -> list[str] | None:
    magic, *words = event.text_until_cursor.removesuffix(event.symbol).split() or [""]
    if magic not in _MAGICS or "\n" in event.text_until_cursor:
        return None
    if magic == "%tenzr":
        context, choices = (words[0], usage.ARGUMENTS.get(words[0], ())) if words else ("", usage.ARGUMENTS)
    else:
        flags = (word.partition("=")[0] for word in reversed(words) if word.startswith("-"))
        context = "" if event.symbol.startswith("-") else next(flags, "")
        choices = _VALUES.get(context, usage.FLAGS)
    return [name for name in shell.user_ns if name[:1] != "_"] if context in _TAKES_VARIABLES else list(choices)


def install(shell: Any) -> None:
    for magic in _MAGICS:
        shell.set_hook("complete_command", _complete, str_key=magic)


def remove(shell: Any) -> None:
    for magic in _MAGICS:
        shell.strdispatchers["complete_command"].strs.pop(magic, None)
