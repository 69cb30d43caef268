"""The code that a run is of: a cell, a block, a script or a function."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tenzr_lab.pipeline.options import Options
from tenzr_lab.program.ir import digest
from tenzr_lab.timing.rerun import Rerun
from tenzr_lab.timing.table import Code, Point
from tenzr_lab.units import clip


@dataclasses.dataclass(frozen=True)
class Subject:
    """The code that a record is of."""

    name: str
    """The name that lists of cache entries show."""
    origin: str
    """Runs with one origin share a timing table."""
    file: str
    rerun: Rerun | None = None
    point: Point = ()
    text: str | None = None
    """The source of a cell or a block."""
    unrounded: Sequence[Any] = ()
    """In a sweep over dtypes, arrays that inputs may have been rounded from."""
    code: Code = ()


def origin_of(text: str, options: Options) -> str:
    """The key of a run's timing table: its label, or else the digest of its text."""
    return options.origin or digest(text.strip())


def title_of(text: str) -> str:
    """The last statement that is not indented further than the first: it tends to say what a cell is for."""
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    indent = len(lines[0]) - len(lines[0].lstrip()) if lines else 0
    starts = [line.strip() for line in lines if line[indent : indent + 1].isidentifier()]
    assignments = [line for line in starts if not line.startswith("print(")]
    return clip((assignments or starts or ["cell"])[-1], 60)
