"""Tracing a line of compiler output back to an op and a source line.

An executable carries the locations of the program that compiled it. `Sites` keeps enough of that program to
translate them for any other that shares the executable.
"""

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tenzr_lab.compat.sources import is_user_file
from tenzr_lab.program.ir import Op
from tenzr_lab.program.source import Source

Site = tuple[int | None, str]
"""The index of one of the program's own ops, and the innermost of the user's lines as `file:line`."""

_SCOPE = re.compile(r"^jit\(main\)/op([0-9]+)\b")
_ALIAS = re.compile(r"(?m)^(#loc[0-9]*) = loc\((.*)\)$")
_PLACE = re.compile(r'"((?:[^"\\]|\\.)*)":([0-9]+):')
_USE = re.compile(r"loc\((#loc[0-9]*)\)$")


def scope(index: int) -> str:
    """The name scope that an op is lowered under. It survives into the metadata of optimised HLO."""
    return f"op{index}"


def op_index(scoped_name: str) -> int | None:
    return int(match[1]) if (match := _SCOPE.match(scoped_name)) else None


@dataclasses.dataclass(frozen=True)
class Sites:
    """Only texts and numbers, so that it can go to disk as JSON."""

    ops: Sequence[str]
    inner_ops: Sequence[str]
    inner_places: Sequence[str]
    stablehlo: Sequence[Site]
    """For each line of the StableHLO text."""


def of_lowering(ops: Sequence[Op], module: Any) -> Sites:
    inner = list(_inner(ops, set()))
    places = ["" if op.source is None else f"{op.source.file}:{op.source.line}" for op in inner]
    return Sites(_kinds(ops), _kinds(inner), places, _of_stablehlo(module.as_text(debug_info=True)))


def _kinds(ops: Sequence[Op]) -> list[str]:
    return [op.call.primitive.name for op in ops]


def _inner(ops: Sequence[Op], seen: set[int]) -> Iterator[Op]:
    for body in (body for op in ops for body in op.operator.bodies):
        if id(body) not in seen:
            seen.add(id(body))
            yield from body.ops
            yield from _inner(body.ops, seen)


def _of_stablehlo(text: str) -> list[Site]:
    aliases = dict(_ALIAS.findall(text))

    @functools.cache
    def place(alias: str) -> str:
        definition = aliases.get(alias, "")
        if match := _PLACE.match(definition):
            file = re.sub(rb"\\([0-9A-F]{2}|\\)", _byte, match[1].encode()).decode(errors="replace")
            return f"{file}:{match[2]}" if is_user_file(file) else ""
        return next(filter(None, map(place, re.findall(r"#loc[0-9]*", definition.rpartition('"')[2]))), "")

    uses = (_USE.search(line[-24:]) for line in text.splitlines() if not line.startswith("#loc"))
    return [(None, "") if use is None else (op_index(aliases.get(use[1], " ")[1:]), place(use[1])) for use in uses]


def _byte(escape: re.Match[bytes]) -> bytes:
    return b"\\" if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())


class Locator:
    """Answers in terms of `ops`, which may belong to another cell than the one that `sites` came from."""

    def __init__(self, sites: Sites, ops: Sequence[Op]) -> None:
        self.only_line_of = functools.cache(self._only_line_of)
        self._ops = {old: ops[new] for old, new in _matching(sites.ops, _kinds(ops))}
        inner = list(_inner(ops, set()))
        pairs = reversed(_matching(sites.inner_ops, _kinds(inner)))
        self._inner = {sites.inner_places[old]: inner[new].source for old, new in pairs if sites.inner_places[old]}

    def op(self, site: Site) -> Op | None:
        return None if site[0] is None else self._ops.get(site[0])

    def _only_line_of(self, primitives: frozenset[str]) -> Op | None:
        """An op of one of these kinds, if all of them, at any depth, come from one line."""
        ops = [(op, op.source) for op in self._ops.values()]
        for op, outer in ops:
            ops += (
                [(inner, inner.source or outer) for body in op.operator.bodies for inner in body.ops]
                if len(ops) < 20_000
                else []
            )
        found = {source: op for op, source in ops if op.call.primitive.name in primitives}
        return next((dataclasses.replace(op, source=source) for source, op in found.items() if len(found) == 1), None)

    def source(self, site: Site) -> Source | None:
        op = self.op(site)
        inner = self._inner.get(site[1]) if op is None or op.operator.bodies else None
        return inner or (None if op is None else op.source)


def _matching(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    # They differ only for two programs that lower alike, and then by ops that lower to nothing.
    if list(old) == list(new):
        return [(index, index) for index in range(len(old))]
    blocks = difflib.SequenceMatcher(None, old, new).get_matching_blocks()
    return [(a + offset, b + offset) for a, b, size in blocks for offset in range(size)]
