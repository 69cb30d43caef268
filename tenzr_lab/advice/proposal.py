"""What a rule is given, and what it proposes."""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from tenzr_lab.advice import syntax
from tenzr_lab.advice.guesses import guess_dispatch, guess_seconds
from tenzr_lab.advice.scopes import Scope, scopes_of
from tenzr_lab.advice.syntax import Edit, Site
from tenzr_lab.advice.versions import IMPORTS, Version
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import sources
from tenzr_lab.introspect import objects
from tenzr_lab.program.ir import Op
from tenzr_lab.program.program import Program

Aim = Literal["time", "compile", "memory"]
Locals = Mapping[tuple[str, int], Mapping[str, Any]]
"""The variables of each function that ran eagerly, by its file and its first line."""

UNKNOWN: Any = object()
_HOLE = re.compile(r"\b_([0-9]+)\b")
_MODULE = re.compile(rf"(?<![\w.])({'|'.join(IMPORTS)})(?=\.)")


@dataclasses.dataclass(frozen=True, eq=False)
class SearchedProgram:
    """One program from a run of some version of the code, with all else that the rules may ask about that run."""

    program: Program
    record: Record
    version: Version
    variables: Mapping[str, Any]
    """The notebook's variables after the run; empty if they are not known."""
    parts: Sequence[Record]
    """The records of all the run's programs."""
    is_tuning: bool = False
    locals: Locals = dataclasses.field(default_factory=dict)
    recompiling: float = 0.0
    """The seconds that JAX spends compiling in every run of the code, if that is known."""

    @property
    def file(self) -> str:
        """The cell's file."""
        return self.version.name_of(self.version.cell)

    @functools.cached_property
    def is_eager(self) -> bool:
        """Whether the program's own ops ran one by one. Only then do their frames go out to the cell's top level."""
        ends = (*self.program.ops[:1], *self.program.ops[-1:])
        return any(sources.is_top_level(code) for op in ends for code, _ in sources.user_spans(op.traceback))

    @functools.cached_property
    def scopes(self) -> list[Scope]:
        return scopes_of(self.program)

    @functools.cached_property
    def seconds(self) -> float:
        """A guess at the program's time as it ran, on the same scale as a proposal's `saving`."""
        return guess_seconds(self.program.ops) + (guess_dispatch(self.program.ops) if self.is_eager else 0.0)

    @functools.cached_property
    def ops_inside(self) -> Mapping[Site, list[Op]]:
        """For each statement, loop or function, the program's own ops that it made, also through calls."""
        by_stack, found = collections.defaultdict(list), collections.defaultdict[Site, list[Op]](list)
        for op in self.program.ops:
            by_stack[op.traceback].append(op)
        for ops in by_stack.values():
            for site in {outer: None for inner in syntax.own_sites(ops[0]) for outer in inner.outwards()}:
                found[site] += ops
        return found

    def has_long_loop(self, site: Site) -> bool:
        """Whether a site is or calls a loop that is far too long to unroll."""
        for program in (part.program for part in self.parts if part.is_iteration):
            assert program is not None
            first, last = (syntax.loops_around(op) for op in (program.ops[0], program.ops[-1]))
            if (loop := next((loop for loop in first if loop in last), None)) is not None:
                callers = syntax.callers_of(loop, syntax.own_sites(program.ops[0]))
                if any(map(site.contains, (loop, *callers))):
                    return True
        return False

    def having(self, *names: str) -> Iterator[Scope]:
        """The scopes that have an op with one of these names."""
        return (scope for scope in self.scopes if not scope.by_name.keys().isdisjoint(names))

    def written(self, *names: str, beside: Sequence[str] = ()) -> Iterator[tuple[Scope, Op]]:
        """The ops with these names that the user wrote, each with its scope.

        Args:
            beside: If given, only the scopes that also have an op with one of these names are searched.
        """
        return ((scope, op) for scope in self.having(*(beside or names)) for op in scope.written(*names))

    def line_of(self, scope: Scope, op: Op) -> int | None:
        """The innermost line of the cell that led to an op."""
        return next((site.line for site in syntax.all_sites(scope, op) if site.file.name == self.file), None)

    def fill(self, site: Site, formula: str, operands: Sequence[str] = ()) -> str:
        """A formula with the names that modules have at a site, and with the operands for `_0`, `_1` and so on."""

        def operand(hole: re.Match[str]) -> str:
            before, after = hole.string[: hole.start()].rstrip()[-1:], hole.string[hole.end() :][:1]
            text = operands[int(hole[1])]
            return text if before in "([,:" and after in ")]," else syntax.wrapped(text)

        return _HOLE.sub(operand, _MODULE.sub(lambda module: self.module(module[1], site), formula))

    def module(self, usual_name: str, site: Site) -> str:
        """The name of one of `versions.IMPORTS` at a site. If it has none yet, `Version.after` adds the import."""
        variables, path = self.version.namespace_of(site.file.name), IMPORTS[usual_name][0]
        aliases = [name for name, value in list(variables.items()) if value is sys.modules.get(path, UNKNOWN)]
        shadowed = syntax.variables(site.function, how=ast.Store) if site.function is not site.file.tree else []
        if aliases := [name for name in aliases if name[0] != "_" and name not in shadowed]:
            return usual_name if usual_name in aliases else aliases[0]
        is_taken = usual_name in variables or usual_name in shadowed
        if path.startswith("jax.") and (is_taken or usual_name == "lax"):
            return self.module("jax", site) + path.removeprefix("jax")
        return usual_name

    def value_of(self, site: Site) -> Any:
        """The value that a variable, an attribute of one or a class's name had in the run, or `UNKNOWN`."""
        if isinstance(site.node, ast.Attribute):
            owner = self.value_of(site.at(site.node.value))
            return UNKNOWN if owner is UNKNOWN else dict(objects.attributes(owner)).get(site.node.attr, UNKNOWN)
        if not isinstance(site.node, (ast.Name, ast.ClassDef)):
            return UNKNOWN
        name = site.node.id if isinstance(site.node, ast.Name) else site.node.name
        for function in (outer.node for outer in site.outwards() if isinstance(outer.node, syntax.FUNCTIONS)):
            if name in syntax.local_names(function):
                return self.locals.get((site.file.name, syntax.first_line(function)), {}).get(name, UNKNOWN)
        known = self.variables if syntax.is_cell(site.file.name) else self.version.namespace_of(site.file.name)
        return known.get(name, UNKNOWN)


@dataclasses.dataclass(frozen=True, eq=False)
class Proposal:
    """A change that is worth a trial."""

    blamed: Site
    """The code that is slow."""
    edits: tuple[Edit, ...]
    """The edits that the user would make. The trial runs exactly these."""
    aims: tuple[Aim, ...] = ("time",)
    """The measures that the change should improve. The first that gains is the one reported."""
    saving: float | None = None
    """A guess at the seconds that it saves in one run of the program, on the scale of `guesses`."""
    caveat: str = ""
    """A sentence on when the change would not mean the same."""
    line: int | None = None
    """The line of the cell that leads to `blamed`."""
    cause: str = ""
    """A sentence on what was seen or counted. A proposal can become an idea only if it or its rule has one."""
    nbytes: int = 0
    """A guess at the memory that it saves, if the rule has one."""
    gradient: Site | None = None
    """For a change of precision, the call that gives the gradient, whose error is then reported."""


Find = Callable[[SearchedProgram], Iterable[Proposal]]


@dataclasses.dataclass(frozen=True)
class Rule:
    """A pattern that XLA leaves slow, and the change for it."""

    name: str
    reason: str
    """Why the change helps, in two sentences."""
    find: Find
    """Yields the proposals for a program. It must cost next to nothing on a program without the pattern.
    It may propose several spellings of one change: those that do not fit are dropped, and the first that pays is kept.
    """
    cause: str
    """The text of an idea whose proposal has no `cause`. Only a rule whose change nearly always pays has one."""
    may_need_jit: bool
    """Whether the change is slow to trace, and so may pay in eager code only with `jit` around it."""


def rule(name: str, reason: str, *, cause: str = "", may_need_jit: bool = False) -> Callable[[Find], Rule]:
    """The decorator that makes a `Rule` of its `find` function."""
    return lambda find: Rule(name, reason, find, cause, may_need_jit)
