"""A version of the user's code: the text of each cell and file that has been edited, and its compiled code."""

from __future__ import annotations

import ast
import copy
import dataclasses
import difflib
import functools
import itertools
import linecache
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tenzr_lab.advice import flow, patch, shortening, syntax
from tenzr_lab.advice.patch import Change
from tenzr_lab.advice.syntax import Edit, File, Site
from tenzr_lab.introspect import bytecode

IMPORTS = {
    "jax": ("jax", "import jax"),
    "jnp": ("jax.numpy", "import jax.numpy as jnp"),
    "lax": ("jax.lax", "from jax import lax"),
    "np": ("numpy", "import numpy as np"),
    "functools": ("functools", "import functools"),
    "nn": ("flax.linen", "import flax.linen as nn"),
    "nnx": ("flax.nnx", "from flax import nnx"),
    "eqx": ("equinox", "import equinox as eqx"),
}
"""The modules that an edit may use, by their usual names."""

_numbers = itertools.count(1)


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    """The user's code with some edits. An `original` is a file's own name; its edited text runs under another."""

    cell: str
    """The file of the cell that is run."""
    notebook: Mapping[str, Any]
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))

    def name_of(self, original: str) -> str:
        """The name under which a file runs in this version."""
        if original not in self.texts:
            return original
        kind = syntax.EDITED_CELL if syntax.is_cell(original) else syntax.EDITED_FILE
        return f"{kind} {self.number}.{list(self.texts).index(original)}>"

    def original_of(self, name: str) -> str:
        return next((original for original in self.texts if self.name_of(original) == name), name)

    def text_of(self, original: str) -> str:
        return self.texts.get(original) or _unedited(original)

    def namespace_of(self, name: str) -> Mapping[str, Any]:
        """The variables that a file's functions see, as they are now."""
        if syntax.is_cell(original := self.original_of(name)):
            return self.notebook
        namespaces = (vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType)
        return next((found for found in namespaces if found.get("__file__") == original), {})

    def register(self) -> None:
        """Let the rules find the source of the edited text's ops."""
        for original, text in self.texts.items():
            name = self.name_of(original)
            linecache.cache[name] = len(text), None, [f"{line}\n" for line in text.splitlines()], name

    def unregister(self) -> None:
        for original in self.texts:
            linecache.cache.pop(self.name_of(original), None)

    def after(self, edits: Sequence[Edit]) -> Version:
        """This version with further edits, with the imports that they need, and without the lines that they make dead.

        Raises:
            SyntaxError: The edits do not fit the code around them.
        """
        texts = dict(self.texts)
        for file in dict.fromkeys(edit.site.file for edit in edits):
            own = [edit for edit in edits if edit.site.file is file]
            text = flow.without_dead_lines(file, syntax.edited(file, own), functools.partial(self._may_go, file))
            texts[self.original_of(file.name)] = _with_imports(text, own, self.namespace_of(file.name))
        return Version(self.cell, self.notebook, texts)

    def in_full(self) -> Version:
        """This version with all the rounds of any loop that was cut short."""
        return Version(self.cell, self.notebook, {name: shortening.in_full(text) for name, text in self.texts.items()})

    def _may_go(self, file: File, variable: str) -> bool:
        return self.original_of(file.name) == self.cell and not flow.is_read_in_another_cell(variable, file)

    def changes(self, earlier: Version | None = None) -> list[Change]:
        """The changes since an earlier version, by default the user's own. The cell itself comes last."""
        found, earlier = [], earlier or Version(self.cell, self.notebook)
        for original in sorted(self.texts, key=lambda original: original == self.cell):
            before, after = (shortening.in_full(version.text_of(original)) for version in (earlier, self))
            if before != after and syntax.is_cell(original):
                where = patch.cell_name(_unedited(original))
                found.append(Change(where, patch.as_typed(before), patch.as_typed(after)))
            elif before != after:
                found.append(Change(original, before, after))
        return found

    def line_as_shown(self, site: Site) -> str:
        """The text of a site's line, without any call that cuts a loop short."""
        return shortening.in_full(site.file.text).split("\n")[site.line - 1].strip()

    def original_line(self, line: int | None) -> int | None:
        """The line of the user's own cell that became a given line of this version."""
        if line is None or self.cell not in self.texts:
            return line
        old, new = [text.rstrip("\n") for text in linecache.getlines(self.cell)], self.texts[self.cell].split("\n")
        for tag, start, _, first, stop in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if first < line <= stop:
                return min(start + (line - first if tag == "equal" else 1), len(old))
        return None

    def recode(self, old: types.CodeType) -> types.CodeType:
        """The code that one of the user's functions has in this version."""
        return self._counterparts.get((old.co_filename, _place(old)), old)

    @functools.cached_property
    def _counterparts(self) -> dict[tuple[str, object], types.CodeType]:
        found: dict[tuple[str, object], types.CodeType] = {}
        for original, text in self.texts.items():
            olds = _functions(_unedited(original), original)
            news = _functions(text, self.name_of(original))
            for name in olds.keys() & news.keys():
                found |= {(original, _place(old)): new for old, new in _paired(olds[name], news[name])}
        return found

    def statements_to_rerun(self) -> Iterator[tuple[str, str | None, ast.stmt]]:
        """The statements of earlier cells and files that must run again, each with its file and its class, if any.

        Those are the statements that are new or changed outside any function's body, and those that wrap their results.
        """
        for original in (original for original in self.texts if original != self.cell):
            old, namespace = ast.parse(_unedited(original)), self.namespace_of(original)
            known, rebound = {_outline(node) for node in ast.walk(old) if isinstance(node, ast.stmt)}, set[str]()
            for node in ast.parse(self.texts[original]).body:
                names = [node.name] if isinstance(node, ast.FunctionDef) else flow.assigned([node])
                wraps = isinstance(node, ast.Assign) and all(callable(namespace.get(name)) for name in names)
                if isinstance(node, ast.ClassDef):
                    yield from ((original, node.name, member) for member in node.body if _outline(member) not in known)
                elif _outline(node) not in known or (wraps and any(flow.reads(name, node) for name in rebound)):
                    rebound.update(names)
                    yield original, None, node


def _unedited(original: str) -> str:
    return "".join(linecache.getlines(original))


def _with_imports(text: str, edits: Sequence[Edit], namespace: Mapping[str, Any]) -> str:
    used = {name for edit in edits for name in re.findall(r"(?<![\w.])(\w+)\.", edit.text)}
    tree = ast.parse(text)
    bound = {(alias.asname or alias.name).split(".")[0] for alias in ast.walk(tree) if isinstance(alias, ast.alias)}
    bound |= {*flow.assigned([tree]), *syntax.parameters(tree)}
    missing = [line for name, (_, line) in IMPORTS.items() if name in used - bound and name not in namespace]
    # A docstring and imports from `__future__` must stay first.
    body = tree.body[ast.get_docstring(tree) is not None :]
    line = syntax.first_line(next(node for node in body if getattr(node, "module", "") != "__future__")) - 1
    lines = text.split("\n")
    return "\n".join([*lines[:line], *missing, *lines[line:]])


def _functions(text: str, name: str) -> dict[str, list[types.CodeType]]:
    """The code of each function in a text, by its qualified name."""
    code = compile(text, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found: dict[str, list[types.CodeType]] = {}
    for function in bytecode.with_nested(code):
        found.setdefault(function.co_qualname, []).append(function)
    return found


def _place(code: types.CodeType) -> object:
    """A key that tells a function from the others of its file, however the file was compiled."""
    ends = ((line or 0, column or 0) for _, line, _, column in code.co_positions())
    return code.co_qualname, code.co_firstlineno, max(ends)


def _paired(olds: list[types.CodeType], news: list[types.CodeType]) -> Iterator[tuple[types.CodeType, types.CodeType]]:
    """Pair functions of one name, such as lambdas, across an edit that may have added or removed some."""
    if len(olds) == len(news):
        yield from zip(olds, news, strict=True)
        return
    before, after = ([bytecode.fingerprint(code) for code in side] for side in (olds, news))
    for _, start, stop, first, last in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        if stop - start == last - first:
            yield from zip(olds[start:stop], news[first:last], strict=True)


def _outline(statement: ast.stmt) -> str:
    """A statement without the bodies of its functions."""
    for node in ast.walk(statement := copy.deepcopy(statement)):
        if isinstance(node, syntax.FUNCTIONS):
            node.body = []
    return ast.dump(statement)
