"""`tz.record`: what `%%tenzr` does for a cell, for a block of code."""

import contextlib
import itertools
import linecache
import sys
from types import FrameType
from typing import Any, Self

from tenzr_lab.api.report import Report, publish
from tenzr_lab.introspect import names
from tenzr_lab.pipeline import session
from tenzr_lab.pipeline.options import CELL_OPTIONS, parse
from tenzr_lab.pipeline.run import Run
from tenzr_lab.program.ir import digest

_BLOCK = "the last tz.record block"


class record:
    """Do for a block what `%%tenzr` does for a cell. The report is in `.report` afterwards.

    The options are the magic's: `name`, `show`, `only`, `max_ops`, `budget`, `no_time`, `eager`, `compiler` and
    `options`.
    A block cannot run again, so it is timed by replay.
    """

    def __init__(self, **options: Any) -> None:
        with session.current().noting_errors(_BLOCK):
            self._options = parse(options, CELL_OPTIONS)
            if self._options.time or self._options.tune:
                name = "time" if self._options.time else "tune"
                fix = f"use tz.explore or %%tenzr --{name}"
                raise ValueError(f"a block cannot run again, so {name}=True cannot work; {fix}")
        self._active: tuple[Run, contextlib.AbstractContextManager[None]] | None = None
        self.report: Report | None = None

    def __enter__(self) -> Self:
        if self._active is not None:
            raise RuntimeError("this recording is in progress; call tz.record() again for another")
        frame = sys._getframe(1)
        run = Run(
            session.current(),
            _block_text(frame),
            frame.f_code.co_filename,
            lambda: names.in_frame(frame),
            self._options,
        )
        self.report, self._active = None, (run, run.recording())
        self._active[1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        assert self._active is not None
        (run, recording), self._active = self._active, None
        with session.current().noting_errors(_BLOCK):
            recording.__exit__(*error)
            if error[0] is None:
                self.report = publish(run.outcome())
                return
        if run.after_error is not None:
            self.report = publish(run.after_error)
        session.current().note_error(_BLOCK, error[1])


def _block_text(frame: FrameType) -> str:
    """The source of the `with` block that a frame is entering. Without source, its place and its names."""
    code = frame.f_code
    lines = linecache.getlines(code.co_filename, frame.f_globals)[frame.f_lineno - 1 :]

    def indent(line: str) -> int:
        return len(line) - len(line.lstrip())

    def is_inside(line: str) -> bool:
        return not line.strip() or indent(line) > indent(lines[0]) or line.lstrip().startswith((")", "#"))

    if block := "".join(itertools.takewhile(is_inside, lines[1:])):
        return block
    place = f"# {code.co_filename}:{frame.f_lineno} {digest(code.co_code.hex())}"
    return f"{place}\n({' '.join((*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names))})"
