"""The user's source code: the expression behind an op, and edits to it."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import itertools
import linecache
import os
import re
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from tenzr_lab.advice.scopes import Scope
from tenzr_lab.compat import sources
from tenzr_lab.compat.sources import Span
from tenzr_lab.introspect.parsing import FUNCTIONS as FUNCTIONS
from tenzr_lab.introspect.parsing import File as File
from tenzr_lab.introspect.parsing import Site as Site
from tenzr_lab.introspect.parsing import file_named as file_named
from tenzr_lab.introspect.parsing import sites_of
from tenzr_lab.introspect.parsing import span_of as span_of
from tenzr_lab.program.ir import Op

COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)
_MAX_ALIASES = 6  # Names can refer to each other in a circle.
EDITED_FILE, EDITED_CELL = "<edited file", "<edited cell"
"""Edited text runs under a file name that starts with one of these."""


def own_sites(op: Op) -> list[Site]:
    """The site that each of the user's frames was at when an op was made, innermost first, within the op's scope."""
    return sites_of(op.traceback)


def site_of(op: Op) -> Site | None:
    """The expression of the user's that made an op, or None if its source is not known."""
    return next(iter(own_sites(op)), None)


def all_sites(scope: Scope, op: Op) -> list[Site]:
    """An op's own sites, and then those of the calls and loops that it is inside."""
    outer = [] if scope.outer is None or scope.around is None else all_sites(scope.outer, scope.around)
    return [*own_sites(op), *outer]


def callers_of(around: Site, sites: Sequence[Site]) -> Sequence[Site]:
    """Among an op's sites, innermost first, the calls that led to a loop around the op."""
    return sites[next(index for index, site in enumerate(sites) if around.contains(site)) + 1 :]


def loops_around(op: Op) -> list[Site]:
    """The Python loops and comprehensions that an op was made in, innermost first."""
    around = (outer for site in own_sites(op) for outer in site.outwards() if outer.function is site.function)
    return [site for site in around if isinstance(site.node, (ast.For, ast.While, *COMPREHENSIONS))]


@dataclasses.dataclass(frozen=True)
class Transformation:
    """A use of `vmap`, `jacfwd` or the like."""

    made: Site
    """The call `jax.vmap(f)`."""
    applied: Site
    """The call of the function that it returned."""

    @property
    def is_direct(self) -> bool:
        """Whether the two calls are written together, as in `jax.vmap(f)(x)`."""
        return called(self.applied) == self.made


def transformations(scope: Scope, op: Op, names: Collection[str]) -> Iterator[Transformation]:
    """The transformations with one of these names that an op ran under, innermost first."""
    for site in all_sites(scope, op):
        if isinstance(site.node, ast.Call):
            found = [made for made in wrappers_of(called(site)) if made.callee in names]
            yield from (Transformation(made, site) for made in reversed(found))


def wrappers_of(function: Site) -> Iterator[Site]:
    """The steps that made a function, outermost first: for `f = jit(vmap(g))`, the two calls and the `def` of `g`."""
    current: Site | None = function
    for _ in range(_MAX_ALIASES):
        if current is not None and isinstance(current.node, ast.Name):
            current = definition_of(current)
        elif current is not None:
            yield current
            node = current.node
            current = current.at(node.args[0]) if isinstance(node, ast.Call) and node.args else None


def definition_of(name: Site) -> Site | None:
    """The `def` or the expression that a variable was last given, in its own file or in an earlier cell."""
    assert isinstance(name.node, ast.Name)
    variable, line = name.node.id, name.statement.line
    for block in (*(site.node for site in name.outwards() if isinstance(site.node, FUNCTIONS)), name.file.tree):
        if isinstance(block, FUNCTIONS) and variable in parameters(block.args):
            return None
        if (found := _bound_in(block, variable, line if block is name.function else None)) is not None:
            return name.at(found)
    for file in cells_with(variable):
        if file is not name.file and is_cell(name.file.name) and (site := top_level_definition(file, variable)):
            return site
    return None


def resolved(site: Site) -> Site:
    """For a variable, the expression that it was given in the same function. Any other site is returned as it is."""
    found = definition_of(site) if isinstance(site.node, ast.Name) else None
    is_near = found is not None and isinstance(found.node, ast.expr) and found.function is site.function
    return resolved(found) if found is not None and is_near else site


def cells_after(cell: File, word: str) -> Iterator[File]:
    """The cells that have a word in their text, and were first run after a cell."""
    return itertools.takewhile(
        lambda file: file is not cell, (f for f in cells_with("") if word in f.text or f is cell)
    )


def top_level_definition(file: File, name: str) -> Site | None:
    """The `def` or the expression that a file last gives a variable."""
    return None if (found := _bound_in(file.tree, name, None)) is None else Site(file, found)


def cells_with(word: str) -> Iterator[File]:
    """The cells that have a word in their text, the latest first."""
    for cell in reversed(list(linecache.cache)):
        if is_cell(cell) and any(word in line for line in linecache.getlines(cell)) and (file := file_named(cell)):
            yield file


def is_cell(name: str) -> bool:
    """Whether a file's source was registered by a notebook, and not read from disk."""
    entry: Any = linecache.cache.get(name, ())
    # IPython 7 gives its cells a modification time, as if they were files.
    is_registered = len(entry) == 4 and (entry[1] is None or not os.path.exists(name))
    return is_registered and sources.is_user_file(name) and not name.startswith((EDITED_FILE, "<string>"))


def _bound_in(block: Any, variable: str, before: int | None) -> ast.AST | None:
    """The `def` or the expression that a block's own statements last give a variable, before a line if one is given."""
    for statement in reversed(block.body if isinstance(block.body, list) else []):
        if before is None or statement.lineno < before:
            if isinstance(statement, ast.FunctionDef) and statement.name == variable:
                return statement
            if isinstance(statement, ast.Assign) and [*map(ast.unparse, statement.targets)] == [variable]:
                return statement.value
    return None


def variables(*nodes: ast.AST, how: type[ast.expr_context] = ast.expr_context) -> list[str]:
    """The variables that appear in some code, in order. `ast.Load` or `ast.Store` narrows them down."""
    found = [n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, how)]
    return list(dict.fromkeys(node.id for node in sorted(found, key=span_of)))


def parameters(code: ast.AST) -> set[str]:
    """The names of all the parameters in some code. For those of just one function, pass its `args`."""
    return {node.arg for node in ast.walk(code) if isinstance(node, ast.arg)}


def local_names(function: ast.AST) -> set[str]:
    """The parameters of a function, and the variables that it assigns."""
    return parameters(function).union(variables(function, how=ast.Store))


def stores(*nodes: ast.AST) -> list[ast.AST]:
    """Each target that some code assigns to, such as `x`, `self.w` or `table[i]`."""
    return [part for node in nodes for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Store)]


def called(call: Site) -> Site:
    """The function that a call calls."""
    assert isinstance(call.node, ast.Call)
    return call.at(call.node.func)


def positional(call: Site) -> list[str]:
    """The text of each of a call's positional arguments."""
    assert isinstance(call.node, ast.Call)
    return [call.file.text_of(node) for node in call.node.args]


def keywords(call: Site, without: Collection[str] = ()) -> list[str]:
    """The text of each of a call's keyword arguments, such as `axis=0`."""
    assert isinstance(call.node, ast.Call)
    return [call.file.text_of(given) for given in call.node.keywords if given.arg not in without]


def index_parts(site: Site) -> list[Site]:
    """For a subscript such as `x[i, :]`, the index of each axis. Any other site has none."""
    if not isinstance(site.node, ast.Subscript):
        return []
    return [site.at(part) for part in getattr(site.node.slice, "elts", [site.node.slice])]


def unused_name(site: Site, *wanted: str) -> str:
    """The first of these names that neither the site's file nor the notebook has, numbered if need be."""
    choices = (*wanted, *(f"{wanted[0]}{number}" for number in range(2, 1000)))
    taken = vars(sys.modules["__main__"]).keys() | vars(builtins).keys()
    return next(name for name in choices if name not in taken and not re.search(rf"\b{name}\b", site.file.text))


def block_of(statement: Site) -> list[Any]:
    """The statements of the block that a statement is in."""
    fields = (part for _, part in ast.iter_fields(statement.parent.node))
    return next(part for part in fields if isinstance(part, list) and statement.node in part)


def first_line(statement: ast.AST) -> int:
    """The line on which a statement starts, with its decorators."""
    return min(span_of(node)[0] for node in (statement, *getattr(statement, "decorator_list", ())))


def source_of(file: File, statements: Sequence[ast.stmt]) -> str:
    """Statements in a row as the user wrote them, with their comments and without their indentation."""
    first, last = statements[0], statements[-1]
    if file.lines[first.lineno - 1].encode()[: first.col_offset].strip():  # It shares its line.
        return "\n".join(map(ast.unparse, statements))
    return _dedented(file.lines[first_line(first) - 1 : span_of(last)[2]])


def indented(file: File, text: str) -> str:
    """Some lines, indented by one level of the width that the file uses."""
    blocks = (node.body[0] for node in file.tree.body if getattr(node, "body", None))  # type: ignore[attr-defined]
    starts = (file.lines[first.lineno - 1].encode()[: first.col_offset].decode() for first in blocks)
    return textwrap.indent(text, next((start for start in starts if start.isspace()), "    "))


def _dedented(lines: Sequence[str]) -> str:
    """Some lines without the first one's indentation. A comment or a continued line may be indented less."""
    indentation = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    return "\n".join(line.removeprefix(indentation) for line in lines)


def wrapped(expression: str) -> str:
    """An expression in parentheses, unless it needs none as an operand."""
    node = ast.parse(expression, mode="eval").body
    is_whole = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant))
    return expression if is_whole or node.col_offset > 0 else f"({expression})"


@dataclasses.dataclass(frozen=True)
class Edit:
    """New text in place of a site, or of several statements in a row."""

    site: Site
    text: str
    """The new text, without the site's indentation."""
    last: ast.AST | None = None
    adds: Literal["before", "after"] | None = None
    """If given, the text is a new statement beside the site, which stays."""

    @property
    def span(self) -> Span:
        node = self.site.node
        start, end = span_of(node)[:2], span_of(self.last or node)[2:]
        if self.adds == "before":
            return (first_line(node), start[1]) * 2
        if self.adds == "after":  # And after its comment.
            return (end[0], len(self.site.file.lines[end[0] - 1].encode())) * 2
        return (*start, *end)

    @property
    def added_lines(self) -> int:
        return self.indented.count("\n") - (self.span[2] - self.span[0])

    @property
    def indented(self) -> str:
        first = self.site.file.lines[self.site.line - 1]
        text = {"before": f"{self.text}\n", "after": f"\n{self.text}", None: self.text}[self.adds]
        return re.sub(r"\n(?!\n)", "\n" + first[: len(first) - len(first.lstrip())], text)


def replacing(site: Site, expression: str) -> Edit:
    """The edit that puts an expression at a site, in parentheses only if it would mean something else without."""

    def meaning(edit: Edit) -> str | None:
        try:
            return ast.dump(ast.parse(edited(site.file, [edit])))
        except SyntaxError:
            return None

    bare, safe = Edit(site, expression), Edit(site, f"({expression})")
    return bare if meaning(bare) == meaning(safe) else safe


def with_arguments(call: Site, *arguments: str) -> Edit:
    """The edit that calls the same function with these arguments."""
    return Edit(call, f"{called(call).text}({', '.join(arguments)})")


def with_keyword(call: Site, keyword: str) -> Edit:
    """The edit that gives a call one more keyword argument."""
    return with_arguments(call, *positional(call), *keywords(call), keyword)


def edited(file: File, edits: Sequence[Edit]) -> str:
    """A file's text after edits that do not overlap."""
    text = file.text
    for edit in sorted(edits, key=lambda edit: edit.span, reverse=True):
        text = text[: file.offset(*edit.span[:2])] + edit.indented + text[file.offset(*edit.span[2:]) :]
    return text


def edited_lines(edits: Sequence[Edit], first: ast.AST, last: ast.AST) -> str:
    """The lines from one statement to another after edits inside them, without their indentation."""
    lines = edited(edits[0].site.file, edits).split("\n")
    return _dedented(lines[span_of(first)[0] - 1 : span_of(last)[2] + sum(edit.added_lines for edit in edits)])
