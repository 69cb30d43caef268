"""The line of the user's code that an op came from."""

import dataclasses
import functools
import linecache
from typing import NamedTuple

from tenzr_lab.compat import sources


@dataclasses.dataclass(frozen=True, slots=True)
class Source:
    """A line of the user's code. In a `%%tenzr` cell, line 1 is the one after the magic."""

    file: str
    line: int
    function: str
    text: str

    def __str__(self) -> str:
        return f"line {self.line}" if self.function.startswith("<") else f"{self.function}, line {self.line}"


def place(source: Source | None) -> tuple[str, int]:
    """A source's file and line, to sort and group by."""
    return ("", 0) if source is None else (source.file, source.line)


@functools.lru_cache(maxsize=4096)
def innermost(traceback: sources.Traceback, file: str | None = None, *, inside_trace: bool = False) -> Source | None:
    """The innermost of the user's lines in a traceback, or the innermost in `file`."""
    for code, line in sources.user_frames(traceback, inside_trace=inside_trace):
        if file is None or code.co_filename == file:
            text = linecache.getline(code.co_filename, line).strip()
            return Source(code.co_filename, line, _function(code.co_qualname, code.co_name), text)
    return None


@functools.lru_cache(maxsize=1024)
def _function(qualified: str, name: str) -> str:
    """The name to show for a function. A lambda or a comprehension takes the name of the function around it."""
    return next((part for part in qualified.split(".")[::-1] if not part.startswith("<")), name)


def line_in(traceback: sources.Traceback, file: str | None) -> int | None:
    """The number of the innermost line in `file`; with no file, of the line of the cell or script that was running."""
    if file is None:
        return next((line for code, line in sources.user_frames(traceback) if sources.is_top_level(code)), None)
    source = innermost(traceback, file)
    return None if source is None else source.line


def current_line(file: str) -> int | None:
    return line_in(sources.stack_traceback(), file)


class Place(NamedTuple):
    """Where an op was bound. Its line and name stack are looked up only on demand, since that takes time."""

    stack: sources.Traceback
    info: sources.SourceInfo

    @property
    def traceback(self) -> sources.Traceback:
        """The traceback that JAX gives the op. For an op of a backward pass, that is the forward op's."""
        return self.info.traceback or self.stack

    @property
    def name_stack(self) -> sources.NameStack:
        return sources.name_stack_in(self.info)

    @property
    def source(self) -> Source | None:
        return innermost(self.traceback) or innermost(self.stack)


def here(stack: sources.Traceback) -> Place:
    """The place of an op that is being bound, given the stack."""
    return Place(stack, sources.source_info())
