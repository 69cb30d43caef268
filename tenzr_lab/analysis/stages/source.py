"""The user's source behind a program: the whole cell, and each helper that an op comes from."""

import ast
import dataclasses
import functools
import linecache
import os
from collections import defaultdict
from collections.abc import Sequence

from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages.listing import source_lines
from tenzr_lab.program.source import Source

_MAX_CELL_LINES = 400
"""Of a longer cell, only the functions and statements that an op comes from are shown."""


@dataclasses.dataclass(frozen=True)
class SourceBlock:
    """Consecutive lines of one file, with their indentation."""

    title: str
    """The helper's name; empty for the cell."""
    lines: Sequence[Source]


def blocks(part: Part) -> tuple[SourceBlock, ...]:
    """The source to show for a part: the cell first, then the helpers in order of first use."""
    used: dict[tuple[str, range, str], list[Source]] = defaultdict(list)  # By file, line numbers and title.
    cell = linecache.getlines(part.file)
    # A script has a file on disk, and only the statements that computed something are of interest there.
    if 0 < len(cell) <= _MAX_CELL_LINES and not os.path.exists(part.file):
        used[part.file, range(1, len(cell) + 1), ""] = []
    for source in source_lines(part):
        known = (key for key in used if key[0] == source.file and source.line in key[1])
        used[next(known, None) or (source.file, *_around(source))].append(source)
    return tuple(_block(*key, sources) for key, sources in used.items())


def _block(file: str, numbers: range, title: str, sources: Sequence[Source]) -> SourceBlock:
    # The file may have been edited since, so a line that an op comes from keeps the text that it had then.
    recorded, texts = {source.line: source.text for source in sources}, linecache.getlines(file)
    lines = []
    for number in numbers:
        text = texts[number - 1].rstrip().expandtabs(4) if number <= len(texts) else ""
        if number in recorded and recorded[number] != text.strip():
            text = recorded[number]
        lines.append(Source(file, number, title, text))
    return SourceBlock(title, lines)


def _around(source: Source) -> tuple[range, str]:
    """The line numbers and the name of the outermost function around a line; or else those of its statement."""
    spans = _spans("".join(linecache.getlines(source.file)))
    return next((span for span in spans if source.line in span[0]), (range(source.line, source.line + 1), ""))


@functools.lru_cache(maxsize=64)
def _spans(text: str) -> list[tuple[range, str]]:
    """The line numbers and the name of each top-level statement and each method of a file."""
    try:
        statements = [(node, "") for node in ast.parse(text).body]
    except (SyntaxError, ValueError):
        return []
    spans = []
    for node, prefix in statements:
        if isinstance(node, ast.ClassDef):
            statements += [(member, f"{prefix}{node.name}.") for member in node.body]
        else:
            first = min(line.lineno for line in (node, *getattr(node, "decorator_list", ())))
            spans.append((range(first, (node.end_lineno or first) + 1), prefix + getattr(node, "name", "")))
    return spans
