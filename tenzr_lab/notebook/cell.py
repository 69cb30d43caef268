"""Running a cell under `%%tenzr`: its body as IPython would run it, then its report.

A nested `run_cell` will not do: it ignores a trailing semicolon, and reports success after an error.
"""

import ast
import collections
import contextlib
import functools
import inspect
import io
import itertools
import sys
import tokenize
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from tenzr_lab import notes
from tenzr_lab.api.report import publish
from tenzr_lab.compat import sources
from tenzr_lab.errors import TenzrError
from tenzr_lab.findings import Outcome
from tenzr_lab.introspect import collector
from tenzr_lab.notebook import flags, muting, preloading, timers
from tenzr_lab.notebook.flags import PARSER, Arguments, refuse, show
from tenzr_lab.notebook.progress import ProgressLine
from tenzr_lab.pipeline import session, spelling
from tenzr_lab.pipeline.options import suggestion
from tenzr_lab.pipeline.run import Run
from tenzr_lab.pipeline.sweep import CellSweep
from tenzr_lab.timing.rerun import Cell


class CellBody:
    """A cell's body, parsed, with its source registered for tracebacks and `inspect`."""

    def __init__(self, shell: Any, raw: str) -> None:
        self._shell = shell
        self._may_await = False
        self.value: Any = None
        """The value of the last expression, once the cell has run."""
        request = shell.displayhook.exec_result
        self.is_whole_cell = request is not None and request.info.raw_cell.lstrip().startswith("%%tenzr")
        """False if some other code called the magic, and expects its value back."""
        self.source = shell.transform_cell(raw)
        number = getattr(request, "execution_count", None) or shell.execution_count
        # A re-run gets the file and the code objects of the first run, so that its stacks equal those of the last.
        first, self._codes = session.current().cells.setdefault((raw, self.source), (number, {}))
        self.file = _register(shell.compile, self.source, raw, first, number)
        with self._own_traceback():
            self._tree = shell.transform_ast(shell.compile.ast_parse(self.source, filename=self.file))

    def as_cell(self) -> Cell:
        shell = self._shell
        muted = functools.partial(muting.muted, shell)

        def read(text: str) -> CodeType:
            return shell.compile(shell.compile.ast_parse(shell.transform_cell(text)), self.file, "exec")

        return Cell(self._tree, self.file, shell.user_global_ns, shell.user_ns, shell.compile, muted, read)

    def run(self) -> None:
        # IPython's frames have new code on each run, so with them no stack would equal one of the last run.
        with self._own_traceback(), sources.stacks_from_here():
            for code in self._statements():
                self.value = eval(code, self._shell.user_global_ns, self._shell.user_ns)

    async def run_async(self) -> None:
        self._may_await = True
        with self._own_traceback():
            for code in self._statements():
                self.value = eval(code, self._shell.user_global_ns, self._shell.user_ns)
                if code.co_flags & inspect.CO_COROUTINE:
                    self.value = await self.value

    def _statements(self) -> Iterator[CodeType]:
        shell, nodes = self._shell, list(self._tree.body)
        shows = shell.ast_node_interactivity
        if nodes and shows == "last_expr_or_assign" and (name := _assigned_name(nodes[-1])):
            nodes.append(
                ast.copy_location(ast.Expr(ast.copy_location(ast.Name(name, ast.Load()), nodes[-1])), nodes[-1])
            )
        for node in nodes:
            is_last = node is nodes[-1]
            if is_last and isinstance(node, ast.Expr) and shows != "none":
                tree, mode = ast.Expression(node.value), "eval"
            elif shows == "all" or (is_last and shows == "last"):
                tree, mode = ast.Interactive([node]), "single"  # type: ignore[assignment]
            else:
                tree, mode = ast.Module([node], []), "exec"  # type: ignore[assignment]
            with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if self._may_await else 0):
                code = shell.compile(tree, self.file, mode)
            yield self._codes.setdefault((self.file, code), code)

    def show_output(self) -> Any:
        """Show what IPython shows after a cell, so that it comes before the report. Returns the magic's value."""
        value = None if _ends_with_semicolon(self.source) else self.value
        if not self.is_whole_cell:
            return value
        if value is not None:
            sys.displayhook(value)
        inline = sys.modules.get("matplotlib_inline.backend_inline")
        if inline is not None and inline.flush_figures in self._shell.events.callbacks["post_execute"]:
            # If drawing fails, IPython's own call at the end of the cell reports that.
            with contextlib.suppress(Exception):
                inline.flush_figures()
        return None

    @contextlib.contextmanager
    def _own_traceback(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.is_whole_cell:
                _trim_next_traceback(self._shell, error, self.file)
            raise


def _register(compiler: Any, source: str, raw: str, first: int, number: int) -> str:
    """Register the source and return its file name. That depends on the text, and in a terminal on the run too."""
    if (shown := getattr(compiler, "_filename_map", None)) is None:  # Before IPython 8, tracebacks show the file.
        return compiler.cache(source, number, raw_code=raw)
    file = compiler.cache(source, first, raw_code=raw)
    shown[file] = number
    return file


def awaits(source: str) -> bool:
    """Whether transformed source has `await` at its top level."""
    try:
        code = compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return bool(code.co_flags & inspect.CO_COROUTINE)


def _assigned_name(node: ast.stmt) -> str | None:
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    is_assignment = isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign))
    return targets[0].id if is_assignment and len(targets) == 1 and isinstance(targets[0], ast.Name) else None


def _ends_with_semicolon(source: str) -> bool:
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    silent = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT)
    return next((token.string for token in reversed(tokens) if token.type not in silent), "") == ";"


def _trim_next_traceback(shell: Any, error: BaseException, file: str) -> None:
    """Have IPython show this error without the frames that lead through the magic to the cell."""
    previous, show = vars(shell).get("showtraceback"), shell.showtraceback

    def restore(*_: object) -> None:
        if vars(shell).get("showtraceback") is show_trimmed:
            del shell.showtraceback
            if previous is not None:
                shell.showtraceback = previous

    def show_trimmed(*args: Any, **kwargs: Any) -> Any:
        restore()
        if args or sys.exc_info()[1] is not error:
            return show(*args, **kwargs)
        start = error.__traceback__
        while start is not None and start.tb_frame.f_code.co_filename != file:
            start = start.tb_next
        if start is None:
            return shell.showsyntaxerror() if isinstance(error, SyntaxError) else show(**kwargs)
        return show((type(error), error, start), **{**kwargs, "tb_offset": 0})

    shell.showtraceback = show_trimmed


def run(shell: Any, line: str, cell: str, defaults: Mapping[str, Any]) -> Any:
    given = flags.parse(line, defaults, _variables(shell))
    if given.help:
        return show(PARSER.format_help())
    body, started, sweep = _prepare(shell, given, cell)
    timing = timers.recording_timers(shell, started.recorder, body.file)
    with _reporting_after_error(shell, given, started), preloading.during_compiles(), started.recording(), timing:
        body.run()
    return _finish(shell, given, body, started, sweep)


async def run_async(shell: Any, line: str, cell: str, defaults: Mapping[str, Any]) -> Any:
    given = flags.parse(line, defaults, _variables(shell))
    if given.help:
        return show(PARSER.format_help())
    body, started, sweep = _prepare(shell, given, cell)
    timing = timers.recording_timers(shell, started.recorder, body.file)
    with _reporting_after_error(shell, given, started), started.recording(), timing:
        await body.run_async()
    return _finish(shell, given, body, started, sweep)


@contextlib.contextmanager
def _reporting_after_error(shell: Any, given: Arguments, run: Run) -> Iterator[None]:
    """If the run has something to say about the cell's error, show that below the traceback."""
    try:
        yield
    finally:
        if run.after_error is not None:
            report = publish(run.after_error, is_of_a_cell=True)

            def show_once(_: object) -> None:
                shell.events.unregister("post_run_cell", show_once)
                show(report)

            if not given.quiet:
                shell.events.register("post_run_cell", show_once)


def _variables(shell: Any) -> Mapping[str, Any]:
    return collections.ChainMap(shell.user_ns, shell.user_global_ns)


def _names_in(cell: str) -> set[str]:
    """Every word that could be a variable. A regular expression's `\\w` would split names at combining marks."""
    runs = itertools.groupby(cell, lambda character: f"_{character}".isidentifier())
    return {name for _, run in runs if (name := spelling.variable("".join(run)))}


def _prepare(shell: Any, given: Arguments, cell: str) -> tuple[CellBody, Run, CellSweep | None]:
    variables = _variables(shell)
    words = _names_in(cell) if given.options.only else set()
    for name in given.options.only:
        if name not in words and name not in variables:
            refuse(f"--only {name}: there is no such variable; {suggestion(name, sorted(words))}")
    body = CellBody(shell, cell)
    sweep = _sweep(given, body) if given.axes or given.inputs else None
    options = given.options if sweep is None else sweep.first_options
    return body, Run(session.current(), body.source, body.file, lambda: variables, options, body.as_cell()), sweep


@contextlib.contextmanager
def _interrupts_without_traceback() -> Iterator[None]:
    """Show no traceback for an interrupt after the cell has run, since it has only the workbench's frames."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        # IPython's hook for an error that renders itself.
        vars(interrupt)["_render_traceback_"] = lambda: ["KeyboardInterrupt: stopped after the cell itself had run"]
        raise


@_interrupts_without_traceback()
@collector.collecting_only_young_objects()
def _finish(shell: Any, given: Arguments, body: CellBody, run: Run, sweep: CellSweep | None) -> Any:
    value = body.show_output()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # The cell has closed or replaced it.
            stream.flush()
    with contextlib.ExitStack() as progress:
        progress.enter_context(ProgressLine(shell, is_quiet=given.quiet))
        outcome = run.outcome(body.value)
        if sweep is not None:
            progress.close()  # A sweep has a bar of its own.
            outcome = Outcome(sweep.run(outcome.findings, progress=not given.quiet))
        report = publish(outcome, given.output, is_of_a_cell=True)
        if given.output is not None:
            shell.user_ns[given.output] = report
        if not hasattr(shell, "kernel"):
            progress.close()  # A console has one line for both, and its report has no pictures to wait for.
        if not given.quiet:
            with notes.doing("drawing the report"):
                show(report)
    advice = outcome.findings.advice
    if (sweep is not None and sweep.interrupted) or (advice is not None and advice.was_interrupted):
        raise KeyboardInterrupt  # What was found is safe now, and "Run All" should still stop.
    return value


def _sweep(given: Arguments, body: CellBody) -> CellSweep:
    if awaits(body.source):
        refuse("a cell that awaits cannot be swept; move the await to an earlier cell")
    try:
        return CellSweep(session.current(), body.as_cell(), body.source, given.axes, given.inputs, given.options)
    except (ValueError, TenzrError) as error:
        refuse(str(error))
