"""The commands of `%tenzr`."""

import os
import re
from typing import Any

from tenzr_lab.api.diff import diff
from tenzr_lab.api.environment import availabilities, describe_targets, install_targets
from tenzr_lab.api.report import Report, findings_of
from tenzr_lab.cache.cache import remove_files
from tenzr_lab.errors import TenzrError
from tenzr_lab.notebook import flags
from tenzr_lab.notebook.flags import ARGUMENTS, HELP, flag_named, refuse, show
from tenzr_lab.notebook.watching import CellWatcher
from tenzr_lab.pipeline import session, spelling
from tenzr_lab.pipeline.options import suggestion, view_named
from tenzr_lab.pipeline.session import get_cache
from tenzr_lab.program.program import Program
from tenzr_lab.units import count
from tenzr_lab.views import cache as cache_views

_TAKES_NAMES = ("diff", "why")
_SIDES = (Report, Program, str, os.PathLike)
_DIFF_TAKES = (
    "diff takes two reports, each a name bound with %%tenzr -o NAME or the path of a saved one; "
    "one path, to compare with the last run; or none for the last two runs"
)


class Commands:
    """Each command is the method of its name, and takes the words that follow it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._inspector: Any = None
        self._watcher = CellWatcher(shell)

    def run(self, line: str) -> None:
        # A file's name may really have a typographic dash in it.
        words = [word if os.path.isfile(word) else spelling.plain(word) for word in flags.split(line)]
        if not words or words[0].lower() == "help" or "--help" in map(flag_named, words):
            return show(HELP)
        typed, *words = words
        if (name := typed.lower()) not in ARGUMENTS:
            if flag_named(typed.partition("=")[0]):
                refuse(f"{typed} is an option of the cell magic; start the cell with %%tenzr {line}")
            refuse(f"there is no command {typed!r}; {suggestion(typed, ARGUMENTS)}")
        if name not in _TAKES_NAMES:
            words = [_fixed_word(name, word) for word in words]
        return getattr(self, f"_{name}")(words)

    def _stats(self, _: list[str]) -> None:
        show("\n".join(cache_views.overview(get_cache())))

    def _cache(self, _: list[str]) -> None:
        if not hasattr(self._shell, "kernel"):
            return show(cache_views.as_text(get_cache()))
        from tenzr_lab.notebook.inspector import CacheInspector

        # One widget for all runs of the command: a widget lives until it is closed, displayed or not.
        if self._inspector is None or self._inspector.comm is None:
            self._inspector = CacheInspector()
        return show(self._inspector)

    def _clear(self, words: list[str]) -> None:
        cache = get_cache()
        entries = cache.stats().entries + cache.stats("eager").entries
        cache.clear()
        files = f"; the files in {cache.directory} {'are removed' if words else 'stay'}" if cache.directory else ""
        if words and (problem := remove_files(cache)):
            files = f"; {problem}"
        show(f"Cleared {count(entries, 'executable')} from memory{files}.")

    def _diff(self, words: list[str]) -> None:
        names, stage = _names_and_stage(words)
        latest = session.current().comparable_reports
        labelled = {part.name: report for report in latest for part in findings_of(report).parts[:1] if part.name}
        # A label gives way to a variable that holds a report or a path, but not to the function that it is named after.
        known = {name: v for name, v in self._shell.user_ns.items() if name not in labelled or isinstance(v, _SIDES)}
        variables = labelled | known
        if len(names) > 2:
            refuse(_DIFF_TAKES)
        for name in names:
            if name.isidentifier() and name not in variables and not os.path.isfile(name):
                refuse(f"there is no variable {name}; bind a report with %%tenzr -o {name}")
        sides = [variables.get(name, name) for name in names]
        if len(sides) == 1 and not isinstance(sides[0], (str, os.PathLike)):
            refuse(_DIFF_TAKES)
        try:
            show(diff(*sides, stage=stage))
        except OSError as error:
            refuse(f"cannot read {error.filename}: {error.strerror}")
        except (TypeError, ValueError, TenzrError) as error:
            refuse(str(error))

    def _watch(self, words: list[str]) -> None:
        if "off" in words:
            self._watcher.turn_off()
            return show("No more notes after plain cells. %tenzr why still lists JAX's compiles.")
        self._watcher.turn_on()
        return show("Watching: plain cells now get recompile and stale notes. %tenzr why lists JAX's compiles.")

    def _info(self, _: list[str]) -> None:
        for found in availabilities():
            state = f"{found.devices} · {found.revision}" if found.available else f"missing: {found.advice}"
            show(f"{found.compiler:<8}{state}")
        show(describe_targets())

    def _targets(self, words: list[str]) -> None:
        try:
            return install_targets() if words else show(describe_targets())
        except TenzrError as error:
            refuse(str(error))

    def _why(self, words: list[str]) -> None:
        if len(words) > 1:
            refuse("why takes the name of one function, or none")
        show(self._watcher.why(_name(words[0].removesuffix("()")) if words else None))

    def close(self) -> None:
        self._watcher.turn_off()
        if self._inspector is not None:
            self._inspector.close()


def _fixed_word(command: str, word: str) -> str:
    known = ARGUMENTS[command]
    for choice in known:
        if spelling.folded(word) == spelling.folded(choice):
            return choice
    refuse(f"{command} does not take {word!r}" + (f"; {suggestion(word, known)}" if known else ""))


def _name(word: str) -> str:
    return spelling.variable(word) or word


def _pieces(word: str) -> list[str]:
    """The names in a word, which commas separate. A path stays whole, though it may have a comma or a space."""
    path = word.strip(", ")
    is_path = os.path.isfile(os.path.expanduser(path)) or re.fullmatch(r"(?i)(?!.*\.json.).*\.json", path)
    return [path] if is_path else re.findall(r"[^\s,=]+", word)


def _names_and_stage(words: list[str]) -> tuple[list[str], str]:
    """The arguments of `diff`. A stage may be given by its label on screen, and before the names or after them."""
    rest, names, stage = [piece for word in words for piece in _pieces(word)], [], "program"
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            names.append(_name(word))
        elif spelling.folded(word) != "stage":
            refuse(f"diff does not take {word!r}; its one option is --stage")
        elif not rest:
            refuse("--stage takes program, stablehlo or hlo")
        else:
            length = 2 if view_named(" ".join(rest[:2])) else 1
            stage, rest = view_named(" ".join(rest[:length])) or rest[0], rest[length:]
    return names, stage
