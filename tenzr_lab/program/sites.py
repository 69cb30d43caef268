"""Tracing a line of compiler output back to an op and a source line.

An executable carries the locations of the program that compiled it. `Sites` keeps enough of that program to
translate them for any other that shares the executable.
"""

import dataclasses
import difflib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tenzr_lab.compat import stablehlo
from tenzr_lab.compat.sources import is_user_file
from tenzr_lab.program.ir import Op, OpId, walk
from tenzr_lab.program.source import Source

Location = tuple[int | None, str]
"""What the compiler keeps of an op: the index of the top-level op around it, and the user's innermost `file:line`."""

_SCOPE = re.compile(r"^jit\(main\)/op([0-9]{1,9})\b")


def scope(index: int) -> str:
    """The name scope that an op is lowered under. It survives into the metadata of optimised HLO."""
    return f"op{index}"


def op_index(scoped_name: str, *, is_direct: bool = False) -> int | None:
    """The index of the top-level op that a name in the compiler's output belongs to.

    `is_direct` says that the module is that of a jitted function, whose call is the program's only op.
    """
    if is_direct:
        return 0 if scoped_name.startswith("jit(") and "/" in scoped_name else None
    return int(match[1]) if (match := _SCOPE.match(scoped_name)) else None


@dataclasses.dataclass(frozen=True)
class Sites:
    """Where the ops of the compiled program were. It has only texts and numbers, so that it can go to disk as JSON."""

    ops: Sequence[str]
    """The primitive of each top-level op."""
    inner_ops: Sequence[str]
    """The primitive of each op in the bodies."""
    inner_places: Sequence[str]
    """The `file:line` of each op in the bodies."""
    stablehlo: Sequence[Location]
    """For each line of the StableHLO text, the location of the op that ends there."""


def of_lowering(ops: Sequence[Op], lowered: Any, text: str, *, is_direct: bool = False) -> Sites:
    inner = list(_inner_ops(ops, set()))
    places = ["" if op.source is None else f"{op.source.file}:{op.source.line}" for op in inner]
    origins = stablehlo.origins(lowered, text, is_user_file)
    locations = [(op_index(name, is_direct=is_direct), place) for name, place in origins]
    return Sites(_primitives(ops), _primitives(inner), places, locations)


def _primitives(ops: Sequence[Op]) -> list[str]:
    return [op.primitive for op in ops]


def _inner_ops(ops: Sequence[Op], seen: set[int]) -> Iterator[Op]:
    for body in (body for op in ops for body in op.operator.bodies):
        if id(body) not in seen:
            seen.add(id(body))
            yield from body.ops
            yield from _inner_ops(body.ops, seen)


class Locator:
    """Translates the compiler's locations to `ops`, which may belong to another cell than the one that compiled."""

    def __init__(self, sites: Sites, ops: Sequence[Op]) -> None:
        self._ops, self._stablehlo = ops, sites.stablehlo
        self._indices: dict[int | None, int] = dict(_matching(sites.ops, _primitives(ops)))
        inner = list(_inner_ops(ops, set()))
        pairs = reversed(_matching(sites.inner_ops, _primitives(inner)))
        self._inner = {sites.inner_places[old]: inner[new].source for old, new in pairs if sites.inner_places[old]}

    def of_statement(self, statement: stablehlo.Statement) -> Location:
        last = statement.lines[-1]
        return self._stablehlo[last] if last < len(self._stablehlo) else (None, "")

    def top_level_op(self, location: Location) -> Op | None:
        index = self._indices.get(location[0])
        return None if index is None else self._ops[index]

    def source(self, location: Location) -> Source | None:
        op = self.top_level_op(location)
        inner = self._inner.get(location[1]) if op is None or op.operator.bodies else None
        return inner or (None if op is None else op.source)

    def op_id(self, location: Location, primitive: str = "") -> OpId | None:
        """The op at a location, or if several fit, the innermost call or loop that has them all.

        A top-level op is known exactly. One inside it is known by its line, and by its primitive if that is given.
        """
        index = self._indices.get(location[0])
        source = self.source(location)
        if index is not None and not self._ops[index].operator.bodies:
            return (index,)
        if source is not None:
            for name in (primitive, ""):
                if (index, source, name) in self._ids:
                    return self._ids[index, source, name] or None
        return None if index is None else (index,)

    def only_line_of(self, primitives: frozenset[str]) -> Op | None:
        """The innermost op of one of these primitives, if all such ops, at any depth, come from one line."""
        found = [pair for name in primitives for pair in self._by_primitive[name]]
        if len({op.source for _, op in found}) != 1:
            return None
        return max(found, key=lambda pair: (len(pair[0]), pair[0]))[1]

    @functools.cached_property
    def _by_primitive(self) -> dict[str, list[tuple[OpId, Op]]]:
        found = defaultdict(list)
        for op_id, op in walk(self._ops):
            found[op.primitive].append((op_id, op))
        return found

    @functools.cached_property
    def _ids(self) -> dict[tuple[int | None, Source | None, str], OpId]:
        """Op ids by top-level op (None for any), line and primitive (empty for any)."""
        ids: dict[tuple[int | None, Source | None, str], OpId] = {}
        for op_id, op in walk(self._ops):
            for key in itertools.product((op_id[0], None), (op.source,), (op.primitive, "")):
                ids[key] = _enclosing(ids.get(key, op_id), op_id)
        return ids


def _enclosing(first: OpId, second: OpId) -> OpId:
    """The innermost op that is or contains both; empty if there is none."""
    shared = 0
    while shared < min(len(first), len(second)) and first[shared] == second[shared]:
        shared += 1
    # An id has an odd length, since a body's index is always followed by an op's.
    return first[: shared if shared % 2 else max(shared - 1, 0)]


def _matching(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The index pairs of the same ops. Programs that share an executable differ by ops that lower to nothing."""
    if list(old) == list(new):
        return [(index, index) for index in range(len(old))]
    blocks = difflib.SequenceMatcher(None, old, new).get_matching_blocks()
    return [(a + offset, b + offset) for a, b, size in blocks for offset in range(size)]
