"""Tab completion on the line of `%%tenzr` and `%tenzr`."""

import glob
import re
from collections.abc import Iterable, Iterator
from typing import Any

from IPython.core.completer import Completion

from tenzr_lab import compilers
from tenzr_lab.compilers import cards
from tenzr_lab.notebook import flags
from tenzr_lab.pipeline import options
from tenzr_lab.pipeline.analyses import VIEWS
from tenzr_lab.pipeline.grid import DTYPES

_MAGICS = ("%%tenzr", "%tenzr")
_LINE = re.compile(r"\s*(%%?tenzr)(\s.*?)([^\s,=\[(*'\"]*)")


def matches(shell: Any, line: str) -> tuple[str, list[str]] | None:
    """The unfinished last word of a line, and its completions. None if the line has no magic of ours."""
    if (match := _LINE.fullmatch(line)) is None:
        return None
    magic, before, start = match.groups()
    if re.search(r"\s#", before + start):
        return start, []
    choices = _for_cell(shell, before, start) if magic == "%%tenzr" else _for_command(shell, before.split(), start)
    found = [choice for choice in choices if choice.startswith(start)]
    return start, found or [choice for choice in choices if choice.lower().startswith(start.lower())]


def _for_cell(shell: Any, before: str, start: str) -> list[str]:
    flag, values = None, ""
    for word in re.finditer(r"[^\s=]+", before):
        if found := flags.flag_named(word[0]):
            flag, values = found, before[word.end() + 1 :]
    if start.startswith("-") or flag not in flags.TAKES_A_VALUE:
        return list(flags.FLAGS)
    if flag == "--show":
        return [*VIEWS, "all"]
    if flag == "--only":
        return _variables(shell)
    if not start and re.search(r"[^\s,=\[(*]\s+$", values):
        return list(flags.FLAGS)  # The flag has its value.
    if flag == "--target":
        return [*cards.cards(), "cpu"]
    if flag == "--compiler":
        name, colon, path = start.partition(":")
        paths = sorted(glob.glob(f"{glob.escape(path)}*")) if colon else []
        return [f"{name}:{found}" for found in paths] if colon else list(compilers.NAMES)
    if flag in ("--sweep", "--input"):
        is_name = "=" not in values or (flag == "--input" and "[" in values)
        return _variables(shell) if is_name else list(DTYPES)
    return []


def _for_command(shell: Any, words: list[str], start: str) -> list[str]:
    if not words:
        return ["--help"] if start.startswith("-") else list(flags.ARGUMENTS)
    command = words[0].lower()
    if command == "diff":
        if words[-1].rstrip("=") == "--stage":
            return list(options.STAGES)
        return ["--stage"] if start.startswith("-") else _variables(shell)
    if command == "why":
        return [name for name in _variables(shell) if callable(shell.user_ns[name])]
    return list(flags.ARGUMENTS.get(command, ()))


def _variables(shell: Any) -> list[str]:
    """The names of the user's own variables, without IPython's `In`, `Out` and `exit`."""
    hidden = shell.user_ns_hidden
    return sorted(
        name
        for name, value in shell.user_ns.items()
        if not name.startswith("_") and not (name in hidden and hidden[name] is value)
    )


class _Completions:
    """Takes the place of the completer's `completions`, to answer alone on the line of a magic.

    A hook's matches are mixed with Jedi's. A matcher can suppress those only from IPython 8.6, and only if it has some.
    """

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.usual = shell.Completer.completions

    def __call__(self, text: str, offset: int) -> Iterator[Any]:
        found = matches(self.shell, text[:offset].rpartition("\n")[2])
        if found is None:
            return self.usual(text, offset)
        start, choices = found
        return (Completion(offset - len(start), offset, choice, type="keyword") for choice in choices)


def _hook(shell: Any, event: Any) -> Iterable[str] | None:
    """The completions for front ends that call `shell.complete`, which leaves Jedi out."""
    found = matches(shell, event.text_until_cursor)
    return found[1] if found is not None and found[0] == event.symbol else None


def install(shell: Any) -> None:
    shell.Completer.completions = _Completions(shell)
    for magic in _MAGICS:
        shell.set_hook("complete_command", _hook, str_key=magic)


def remove(shell: Any) -> None:
    if isinstance(ours := shell.Completer.completions, _Completions):
        shell.Completer.completions = ours.usual
    for magic in _MAGICS:
        shell.strdispatchers["complete_command"].strs.pop(magic, None)
