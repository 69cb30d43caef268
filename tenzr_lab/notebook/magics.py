"""`%%tenzr` and `%tenzr`. What runs and shows a cell is imported on first use, so that loading is quick."""

import ast
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tenzr_lab.notebook import completion, usage
from tenzr_lab.notebook.defaults import Defaults
from tenzr_lab.notebook.status import Status

_CALL = "get_ipython().run_cell_magic('tenzr', "


@magics_class
class TenzrMagics(Magics, Defaults):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell=shell)
        self._status = Status(shell)
        self._commands: Any = None

    def close(self) -> None:
        if self._commands is not None:
            self._commands.close()
        self._status.close()

    @no_var_expand
    @cell_magic
    def tenzr(self, line: str, cell: str) -> Any:
        from tenzr_lab.notebook import running

        return running.run(self.shell, line, cell, self.defaults())

    tenzr.__doc__ = usage.PARSER.format_help()

    @no_var_expand
    @line_magic("tenzr")
    def tenzr_line(self, line: str) -> None:
        from tenzr_lab.notebook.commands import Commands

        self._commands = self._commands or Commands(self.shell)
        self._commands.run(line)

    tenzr_line.__doc__ = usage.HELP

    async def tenzr_async(self, line: str, cell: str) -> Any:
        """The same, for a cell with `await` at its top level."""
        from tenzr_lab.notebook import running

        return await running.run_async(self.shell, line, cell, self.defaults())

    def await_cell(self, lines: list[str]) -> list[str]:
        """An input transformer. IPython cannot await a magic, so a cell that awaits becomes an awaited call."""
        if len(lines) != 1 or not lines[0].startswith(_CALL) or not self.shell.autoawait:
            return lines
        if "await" not in lines[0] and "async" not in lines[0]:
            return lines
        from tenzr_lab.notebook.cell import awaits

        try:
            line, cell = ast.literal_eval("(" + lines[0].removeprefix(_CALL))
            is_async = awaits(self.shell.transform_cell(cell))
        except (SyntaxError, ValueError):
            return lines
        call = f"await get_ipython().magics_manager.registry['TenzrMagics'].tenzr_async({line!r}, {cell!r})\n"
        return [call] if is_async else lines


def load(shell: Any) -> None:
    unload(shell)
    magics = TenzrMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_post.append(magics.await_cell)
    completion.install(shell)


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop("TenzrMagics", None)
    if magics is not None:
        shell.input_transformers_post.remove(magics.await_cell)
        completion.remove(shell)
        magics.close()
        shell.configurables.remove(magics)
        for table in shell.magics_manager.magics.values():
            table.pop("tenzr", None)
