"""Registering `%%tenzr` and `%tenzr`, with their `%config` defaults.

The modules that run and show a cell are imported on first use, so that loading is quick.
"""

import ast
import contextlib
import re
from typing import Any

import traitlets
from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tenzr_lab.errors import TenzrError
from tenzr_lab.notebook import completion, flags
from tenzr_lab.notebook.status import Status
from tenzr_lab.pipeline import options, session

_CALL = re.compile(r"get_ipython\(\)\.run_(cell|line)_magic(\(['\"]tenzr.*\))\n?")
_MAGIC_LINE = re.compile(r"(?im)^\s*%%\s*tenzr")
_CELL = "the last %%tenzr cell"
_SWITCHES = ("no_time", "eager", "quiet")
_TRAITS = ("budget", "compile_budget", "max_ops", "show", "compiler", "options", *_SWITCHES)


def _trait(default: object, help: str) -> Any:
    """A trait that takes whatever the option of its name takes. `TenzrMagics._check` validates it."""
    return traitlets.Any(default, help=help).tag(config=True)


@magics_class
class TenzrMagics(Magics):
    budget = _trait(options.DEFAULT_BUDGET, "Time allowed for measuring: seconds, or text such as '500ms'.")
    compile_budget = _trait(options.DEFAULT_COMPILE_BUDGET, "Time to wait for the compiler; None for no limit.")
    max_ops = _trait(options.DEFAULT_MAX_OPS, "Stop recording past this many ops.")
    show = _trait("", "The views to open, as a list or with commas between them.")
    compiler = _trait("xla", "The compiler, or several with commas between them.")
    no_time = _trait(False, "If True, measure nothing without --time, --budget or --sweep.")
    eager = _trait(False, "If True, also run each program op by op.")
    quiet = _trait(False, "If True, display no report.")
    options: Any = traitlets.Dict(help="Compiler options; --option adds to them.").tag(config=True)

    @traitlets.validate(*_TRAITS)
    def _check(self, proposal: Any) -> Any:
        name, value = proposal.trait.name, proposal.value
        try:
            if name in _SWITCHES:
                return options.switch(value)
            checked = options.parse({name: value}, options.MAGIC_OPTIONS)
        except (ValueError, TenzrError) as error:
            # `%config` has stored the bad value already, and that would stop the extension from loading again.
            for holder in filter(None, (self, self.parent)):
                holder.config.get(type(self).__name__, {}).pop(name, None)
            raise traitlets.TraitError(f"TenzrMagics.{name}: {error}") from None
        return checked.max_ops if name == "max_ops" else value

    def defaults(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TRAITS}

    def __init__(self, shell: Any) -> None:
        super().__init__(shell=shell)
        self._status = Status(shell)
        self._commands: Any = None
        # People add the magic after they meet a problem, so plain `jax.jit` is seen from now on.
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(session.current().compiles.subscribed(lambda _: None))
        shell.events.register("post_run_cell", _note_early_error)
        self._watching.callback(shell.events.unregister, "post_run_cell", _note_early_error)

    def close(self) -> None:
        self._watching.close()
        if self._commands is not None:
            self._commands.close()
        self._status.close()

    @no_var_expand
    @cell_magic
    def tenzr(self, line: str, cell: str) -> Any:
        from tenzr_lab.notebook.cell import run

        with session.current().noting_errors(_CELL):
            return run(self.shell, line, cell, self.defaults())

    tenzr.__doc__ = flags.PARSER.format_help()

    @no_var_expand
    @line_magic("tenzr")
    def tenzr_line(self, line: str) -> None:
        from tenzr_lab.notebook.commands import Commands

        self._commands = self._commands or Commands(self.shell)
        self._commands.run(line)

    tenzr_line.__doc__ = flags.HELP

    async def tenzr_async(self, line: str, cell: str) -> Any:
        """`%%tenzr` for a cell with `await` at its top level."""
        from tenzr_lab.notebook.cell import run_async

        with session.current().noting_errors(_CELL):
            return await run_async(self.shell, line, cell, self.defaults())

    def rewrite_call(self, lines: list[str]) -> list[str]:
        """An input transformer. It mends the calls of our magics that IPython would refuse or could not await."""
        if len(lines) != 1 or (match := _CALL.fullmatch(lines[0])) is None:
            return lines
        try:
            name, line, *body = ast.literal_eval(match[2])
        except (SyntaxError, ValueError):
            return lines
        if name != "tenzr":
            # IPython ends a magic's name only at a plain space, and not at a tab, a no-break space or a comment.
            if not re.match(r"tenzr[\s#]", name):
                return lines
            line = f"{name.removeprefix('tenzr')} {line}"
        if body == [""] and _needs_no_body(line):
            body = ["\n"]  # IPython refuses an empty body before the magic can answer.
        if body and self._awaits(body[0]):
            # IPython cannot await a magic.
            return [f"await get_ipython().magics_manager.registry['TenzrMagics'].tenzr_async{(line, *body)!r}\n"]
        return [f"get_ipython().run_{match[1]}_magic{('tenzr', line, *body)!r}\n"]

    def _awaits(self, cell: str) -> bool:
        if not self.shell.autoawait or ("await" not in cell and "async" not in cell):
            return False
        from tenzr_lab.notebook.cell import awaits

        try:
            return awaits(self.shell.transform_cell(cell))
        except (SyntaxError, ValueError):
            return False


def _note_early_error(result: Any) -> None:
    """Mark the last report as outdated if a cell ended before it could make a new one.

    IPython refuses a cell with no body or with a comment above `%%tenzr`. A plain cell may raise before `tz.explore`.
    """
    if not (error := result and (result.error_before_exec or result.error_in_exec)):
        return
    text = result.info.raw_cell or ""
    is_refused = isinstance(error, (UsageError, SyntaxError)) and _MAGIC_LINE.search(text)
    is_meant_to_report = re.search(r"\b(explore|record)\s*\(", text) and not isinstance(error, AssertionError)
    if is_refused or (is_meant_to_report and not session.current().unfinished):
        session.current().note_error(_CELL, error)


def _needs_no_body(line: str) -> bool:
    """Whether the flags ask for the help or are wrong, so that the cell's body would not run anyway."""
    try:
        return "--help" in flags.flags(line)
    except UsageError:
        return True


def load(shell: Any) -> None:
    unload(shell)
    magics = TenzrMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_post.append(magics.rewrite_call)
    completion.install(shell)


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop("TenzrMagics", None)
    if magics is not None:
        shell.input_transformers_post.remove(magics.rewrite_call)
        completion.remove(shell)
        magics.close()
        shell.configurables.remove(magics)
        for table in shell.magics_manager.magics.values():
            table.pop("tenzr", None)
