"""The user's cells and modules as syntax trees, and places in them."""

from __future__ import annotations

import ast
import dataclasses
import functools
import linecache
from collections.abc import Iterator
from typing import Any

from tenzr_lab.compat import sources
from tenzr_lab.compat.sources import Span

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class File:
    """A parsed cell or module."""

    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        self.lines = text.split("\n")
        self.tree = ast.parse(text)
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._nodes = {span_of(node): node for node in self.parents if isinstance(node, (ast.expr, ast.stmt))}

    def node_at(self, span: Span) -> ast.AST | None:
        if span not in self._nodes:
            # Python starts the call of a method on the line of its name, if the object is on an earlier one.
            ending = (n for s, n in self._nodes.items() if s[2:] == span[2:] and s[0] < span[0])
            return next((node for node in ending if isinstance(node, (ast.Call, ast.Attribute))), None)
        return self._nodes[span]

    def offset(self, line: int, column: int) -> int:
        """The index in `text` of a line and a column. The column counts bytes, as those of `ast` do."""
        line_start = sum(len(text) + 1 for text in self.lines[: line - 1])
        return line_start + len(self.lines[line - 1].encode()[:column].decode())

    def text_of(self, node: ast.AST) -> str:
        """An expression as the user wrote it, on one line."""
        span = span_of(node)
        return self.text[self.offset(*span[:2]) : self.offset(*span[2:])] if span[0] == span[2] else ast.unparse(node)


def span_of(node: Any) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def file_named(name: str) -> File | None:
    """The parsed cell or module with this file name. None if its source is gone, or is not Python."""
    return _parsed(name, "".join(linecache.getlines(name)))


@functools.lru_cache(maxsize=32)
def _parsed(name: str, text: str) -> File | None:
    try:
        return File(name, text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


@dataclasses.dataclass(frozen=True)
class Site:
    """An expression or a statement of the user's."""

    file: File
    node: ast.AST

    @property
    def line(self) -> int:
        return span_of(self.node)[0]

    @property
    def text(self) -> str:
        return self.file.text_of(self.node)

    @property
    def line_text(self) -> str:
        return self.file.lines[self.line - 1].strip()

    @property
    def parent(self) -> Site:
        return self.at(self.file.parents[self.node])

    @property
    def statement(self) -> Site:
        return next(site for site in self.outwards() if isinstance(site.node, ast.stmt))

    @property
    def function(self) -> ast.AST:
        """The function or lambda whose body holds this site, or else the whole file."""
        for site in self.outwards():
            parent = self.file.parents[site.node]
            if isinstance(parent, FUNCTIONS):
                body = parent.body if isinstance(parent.body, list) else [parent.body]
                if site.node in body:
                    return parent
        return self.file.tree

    @property
    def callee(self) -> str:
        """The last name of the function that this site calls: `scan` for `jax.lax.scan(...)`. Otherwise empty."""
        called = self.node.func if isinstance(self.node, ast.Call) else None
        if isinstance(called, ast.Attribute):
            return called.attr
        return called.id if isinstance(called, ast.Name) else ""

    def at(self, node: ast.AST) -> Site:
        return Site(self.file, node)

    def outwards(self) -> Iterator[Site]:
        """This site, and each one around it."""
        node = self.node
        while node in self.file.parents:
            yield self.at(node)
            node = self.file.parents[node]

    def contains(self, other: Site) -> bool:
        return self in other.outwards()

    def argument(self, position: int, keyword: str) -> ast.expr | None:
        """An argument of a call, however it is passed."""
        assert isinstance(self.node, ast.Call)
        by_keyword = next((given.value for given in self.node.keywords if given.arg == keyword), None)
        return self.node.args[position] if position < len(self.node.args) else by_keyword


def sites_of(traceback: sources.Traceback) -> list[Site]:
    """The expression that each of the user's frames was evaluating, innermost first, within the traced function."""
    found = []
    for code, span in sources.user_spans(traceback):
        if (file := file_named(code.co_filename)) is None or (node := file.node_at(span)) is None:
            break
        found.append(Site(file, node))
        if sources.is_top_level(code):  # Further out is whatever ran the cell.
            break
    return found
