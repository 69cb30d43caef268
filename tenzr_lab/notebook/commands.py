"""The commands of `%tenzr`."""

import shlex
from typing import Any

from IPython.display import display

from tenzr_lab.cache.cache import get_cache
from tenzr_lab.errors import TenzrError
from tenzr_lab.notebook.usage import ARGUMENTS, HELP, Parser, refuse
from tenzr_lab.notebook.watching import CellWatcher
from tenzr_lab.units import count
from tenzr_lab.views import cache as cache_views
from tenzr_lab.workbench.choices import suggestion
from tenzr_lab.workbench.diff import diff
from tenzr_lab.workbench.info import availabilities

_TAKES_NAMES = ("diff", "why")

_DIFF = Parser(prog="diff", add_help=False, allow_abbrev=False)
_DIFF.add_argument("names", nargs="*")
_DIFF.add_argument("--stage", default="program")


class Commands:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._inspector: Any = None
        self._watcher = CellWatcher(shell)

    def run(self, line: str) -> None:
        try:
            name, *words = shlex.split(line, comments=True) or ["--help"]
        except ValueError as error:
            refuse(f"cannot read the command: {str(error).lower()}")
        if name in ("-h", "--help", "help"):
            return print(HELP)
        if name not in ARGUMENTS:
            refuse(f"there is no command {name!r}; {suggestion(name, ARGUMENTS)}")
        known = ARGUMENTS[name]
        for word in words:
            if name not in _TAKES_NAMES and word not in known:
                refuse(f"{name} does not take {word!r}" + (f"; {suggestion(word, known)}" if known else ""))
        return getattr(self, f"_{name}")(words)

    def _stats(self, _: list[str]) -> None:
        print("\n".join(cache_views.overview(get_cache())))

    def _cache(self, _: list[str]) -> None:
        if not hasattr(self._shell, "kernel"):
            return print(cache_views.as_text(get_cache()))
        from tenzr_lab.notebook.inspector import CacheInspector

        # One widget for all runs of the command: a widget lives until it is closed, displayed or not.
        if self._inspector is None or self._inspector.comm is None:
            self._inspector = CacheInspector()
        return display(self._inspector)

    def _clear(self, words: list[str]) -> None:
        cache = get_cache()
        entries = cache.stats().entries + cache.stats("eager").entries
        cache.clear(disk=bool(words))
        files = f"; the files in {cache.directory} {'are removed' if words else 'stay'}" if cache.directory else ""
        print(f"Cleared {count(entries, 'executable')} from memory{files}.")

    def _diff(self, words: list[str]) -> None:
        given = _DIFF.parse_intermixed_args(words)
        if len(given.names) not in (0, 2):
            refuse("diff takes the names of two reports, as bound with %%tenzr -o NAME, or none for the last two runs")
        for name in given.names:
            if name not in self._shell.user_ns:
                refuse(f"there is no variable {name}; bind a report with %%tenzr -o {name}")
        try:
            display(diff(*(self._shell.user_ns[name] for name in given.names), stage=given.stage))
        except (TypeError, ValueError, TenzrError) as error:
            refuse(str(error))

    def _watch(self, words: list[str]) -> None:
        if "off" in words:
            self._watcher.turn_off()
            return print("No longer watching JAX's compiles.")
        self._watcher.turn_on()
        return print("Watching JAX's compiles; its hits in memory cannot be seen. %tenzr why lists them.")

    def _info(self, _: list[str]) -> None:
        for found in availabilities():
            state = f"{found.devices} · {found.revision}" if found.available else f"missing: {found.advice}"
            print(f"{found.compiler:<8}{state}")

    def _why(self, words: list[str]) -> None:
        if len(words) > 1:
            refuse("why takes the name of one function, or none")
        print(self._watcher.why(words[0] if words else None))

    def close(self) -> None:
        self._watcher.turn_off()
        if self._inspector is not None:
            self._inspector.close()
