"""`%%tenzr` and `%tenzr`."""

import ast
import collections
import re
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display

from tenzr_lab.errors import TenzrError
from tenzr_lab.notebook import arguments, commands, completion
from tenzr_lab.notebook.arguments import Arguments
from tenzr_lab.notebook.cell import Body, awaits
from tenzr_lab.notebook.defaults import Defaults
from tenzr_lab.notebook.status import Status
from tenzr_lab.workbench.options import suggestion
from tenzr_lab.workbench.recording import Run
from tenzr_lab.workbench.report import publish
from tenzr_lab.workbench.sweep_cell import CellSweep

_CALL = "get_ipython().run_cell_magic('tenzr', "


@magics_class
class TenzrMagics(Magics, Defaults):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell=shell)
        self._commands, self._status = commands.Commands(shell), Status(shell)

    def close(self) -> None:
        self._commands.close()
        self._status.close()

    @no_var_expand
    @cell_magic
    def tenzr(self, line: str, cell: str) -> Any:
        given = arguments.parse(line, self.defaults())
        if given.help:
            return print(arguments.PARSER.format_help())
        body, run, sweep = self._prepare(given, cell)
        with run.recording():
            body.run()
        return self._finish(given, body, run, sweep)

    tenzr.__doc__ = arguments.PARSER.format_help()

    @no_var_expand
    @line_magic("tenzr")
    def tenzr_line(self, line: str) -> None:
        self._commands.run(line)

    tenzr_line.__doc__ = commands.HELP

    async def tenzr_async(self, line: str, cell: str) -> Any:
        """The same, for a cell with `await` at its top level."""
        given = arguments.parse(line, self.defaults())
        if given.help:
            return print(arguments.PARSER.format_help())
        body, run, sweep = self._prepare(given, cell)
        with run.recording():
            await body.run_async()
        return self._finish(given, body, run, sweep)

    def _prepare(self, given: Arguments, cell: str) -> tuple[Body, Run, CellSweep | None]:
        variables = collections.ChainMap(self.shell.user_ns, self.shell.user_global_ns)
        words = set(re.findall(r"[^\W\d]\w*", cell))
        for name in given.options.only:
            if name not in words and name not in variables:
                arguments.refuse(f"--only {name}: there is no such variable; {suggestion(name, sorted(words))}")
        body = Body(self.shell, cell)
        sweep = _sweep(given, body) if given.axes or given.inputs else None
        options = given.options if sweep is None else sweep.first_options
        return body, Run(body.source, body.file, lambda: variables, options, body.as_cell()), sweep

    def _finish(self, given: Arguments, body: Body, run: Run, sweep: CellSweep | None) -> Any:
        value = body.show_output()
        findings = run.findings(body.value)
        report = publish(findings if sweep is None else sweep.run(findings, progress=not given.quiet))
        if given.output is not None:
            self.shell.user_ns[given.output] = report
        if not given.quiet:
            display(report)
        if sweep is not None and sweep.interrupted:
            raise KeyboardInterrupt  # The finished rows are safe now, and "Run All" should still stop.
        return value

    def await_cell(self, lines: list[str]) -> list[str]:
        """An input transformer. IPython cannot await a magic, so a cell that awaits becomes an awaited call."""
        if len(lines) != 1 or not lines[0].startswith(_CALL) or not self.shell.autoawait:
            return lines
        if "await" not in lines[0] and "async" not in lines[0]:
            return lines
        try:
            line, cell = ast.literal_eval("(" + lines[0].removeprefix(_CALL))
            is_async = awaits(self.shell.transform_cell(cell))
        except (SyntaxError, ValueError):
            return lines
        call = f"await get_ipython().magics_manager.registry['TenzrMagics'].tenzr_async({line!r}, {cell!r})\n"
        return [call] if is_async else lines


def _sweep(given: Arguments, body: Body) -> CellSweep:
    if awaits(body.source):
        arguments.refuse("a cell that awaits cannot be swept; move the await to an earlier cell")
    try:
        return CellSweep(body.as_cell(), body.source, given.axes, given.inputs, given.options)
    except (ValueError, TenzrError) as error:
        arguments.refuse(str(error))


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
