"""A large graph as boxes within boxes: an overview, and a small drawing of what is inside each box."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from operator import itemgetter
from typing import Literal

from tenzr_lab.analysis.explorer.nesting import BACKWARD, FORWARD, Group, Groups
from tenzr_lab.program.source import Source
from tenzr_lab.units import clip, count, listing

Edge = tuple[int, str]
"""The index of the node that a value comes from, and its type."""

MAX_DRAWN = 1000
"""The most nodes in all drawings of the insides of boxes, which bounds the time that their layout takes."""
_IN_OVERVIEW, _IN_BOX = 9, 24  # The most parts of one box.
_MAX_ROWS = 12
_MAX_PERIOD = 6
_MAX_VARIABLES = 5


@dataclasses.dataclass(frozen=True)
class Node:
    """One node of a graph. Its operands are the edges that lead to it."""

    kind: Literal["input", "op", "call", "output", "box", "repeat", "stub"]
    title: str
    detail: str = ""
    operands: tuple[Edge, ...] = ()
    source: Source | None = None
    groups: Groups = ()
    form: Hashable = None
    """For an op, all that its title and operands leave out: its parameters, constants and results' types."""
    ops: int = 1
    """How many ops it stands for. A function of JAX's own has several."""
    lines: tuple[Source, ...] = ()
    """For a box, the source lines of its ops."""
    inside: int | None = None
    """For a box, the number of the drawing of its inside, if there is one."""


@dataclasses.dataclass(eq=False)
class _Box:
    """A group and its parts: boxes, and the indices of ops. A repeat has the parts of its first copy."""

    group: Group
    parts: list[_Box | int]
    copies: Sequence[_Box] = ()

    @functools.cached_property
    def ops(self) -> list[int]:
        return [index for part in self.copies or self.parts for index in _ops(part)]


def _ops(part: _Box | int) -> list[int]:
    return [part] if isinstance(part, int) else part.ops


def _simplified(parts: Sequence[_Box | int]) -> list[_Box | int]:
    """The parts without the boxes that only wrap one thing, and without a round that is the only one of its loop."""
    found: list[_Box | int] = []
    titles = Counter(_names(parts))
    for part in parts:
        if isinstance(part, int):
            found.append(part)
            continue
        inside, kind = _simplified(part.parts), part.group.kind
        only = inside[0] if len(inside) == 1 else None
        if isinstance(only, _Box) and only.group.kind in ("function", "lines") and kind not in ("round", "region"):
            found.append(_Box(part.group, only.parts))
        elif (kind == "round" and titles[part.group.title] == 1) or (kind == "function" and isinstance(only, _Box)):
            found += inside
        else:
            found.append(only if only is not None and kind in ("round", "lines") else _Box(part.group, inside))
    return found


def _name(node: Node) -> str:
    """A title without its constants, which may be the user's data."""
    return node.title.partition("(")[0]


def line_title(source: Source) -> str:
    return f"{source.line}: {clip(source.text.removeprefix('return '), 24)}" if source.text else str(source)


def _variable(node: Node) -> str:
    return re.split(r"[\[.]| #", node.title)[0]


def _arrays(names: Sequence[str]) -> str:
    """`12 arrays of params`."""
    paths = [re.split(r"\[| #", name)[0].split(".") for name in names]
    levels = [{path[depth] for path in paths} for depth in range(min(2, *map(len, paths)))]
    shared = listing(sorted(levels[-1] if all(len(level) == 1 for level in levels) else levels[0]), 2)
    return f"{count(len(names), 'array')} of {clip(shared, 24)}"


class Folding:
    """Folds a graph's nodes into boxes, and draws those."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._forms: dict[Hashable, int] = {}
        self._form = functools.cache(self._find_form)
        self._passes = [next((g.title for g in node.groups if g.kind == "pass"), "") for node in nodes]
        self._users: list[list[Edge]] = [[] for _ in nodes]
        for index, node in enumerate(nodes):
            for origin, kind in node.operands:
                self._users[origin].append((index, kind))
        # An array with a variable to itself is likely the data, so the overview shows it. Others are in their boxes.
        bare = [i for i, node in enumerate(nodes) if node.kind == "input" and node.title == _variable(node)]
        self._data = set(bare if len(bare) <= _MAX_VARIABLES else ())
        boxes: dict[Group, _Box] = {}
        root = _Box(Group("", "region"), [])
        for index, node in enumerate(nodes):
            if node.kind not in ("input", "output"):
                box = root
                for group in node.groups:
                    if group not in boxes:
                        box.parts.append(boxes.setdefault(group, _Box(group, [])))
                    box = boxes[group]
                box.parts.append(index)
        parts = _simplified(root.parts)
        # A frame around everything would only take room.
        only = parts[0] if len(parts) == 1 else None
        self._root = only if isinstance(only, _Box) and only.group.kind == "function" else _Box(root.group, parts)

    def drawings(self, most: int) -> list[tuple[str, list[Node]]]:
        """The overview and then the insides of boxes, outermost first, up to `most` nodes. Each has its box's path."""
        found: list[tuple[str, list[Node]]] = []
        queue: list[tuple[str, _Box, list[Node], int]] = [("", self._root, [], 0)]
        numbers: dict[Hashable, int] = {}
        size, has_passes = 0, BACKWARD in self._passes
        for path, box, around, place in queue:
            # Calls of one function that look the same, as most of a normalisation's do, share a drawing.
            ops = (box.copies[0] if box.copies else box).ops
            inputs = tuple(o for i in ops for o, _ in self._nodes[i].operands if self._nodes[o].kind == "input")
            look = (self._form(*box.parts), self._lines(ops), inputs, self._pass(box))
            if found and look in numbers:
                around[place] = dataclasses.replace(around[place], inside=numbers[look])
                continue
            # An optimiser's update has more ops than the model and they say less, so it gets less of the room.
            if found and size >= (most / 3 if has_passes and not any(self._passes[i] for i in ops) else most):
                continue
            shown = list(self._shown(box, (), _IN_BOX if found else _IN_OVERVIEW))
            nodes = self._drawing(shown, is_overview=not found)
            if found:
                around[place] = dataclasses.replace(around[place], inside=len(found))
                numbers[look], size = len(found), size + len(nodes)
            for number, (part, groups) in enumerate(shown):
                if isinstance(part, _Box):
                    names = [path, *(g.title for g in groups if g.kind == "pass"), part.group.title]
                    queue.append((" / ".join(filter(None, names)), part, nodes, number))
            found.append((path, nodes))
        return found

    def _pass(self, part: _Box | int) -> str:
        """The pass that all of a part is in, if any."""
        found = {self._passes[index] for index in _ops(part)}
        return found.pop() if len(found) == 1 else ""

    def _find_form(self, *parts: _Box | int) -> int:
        """A number that is the same for parts with the same ops, constants, shapes and wiring."""
        ops = [index for part in parts for index in _ops(part)]
        places = {index: place for place, index in enumerate(ops)}
        form: list[Hashable] = [re.sub(r"\d+", "", name) for name in _names(parts)]
        for node in map(self._nodes.__getitem__, ops):
            reads = [(places.get(origin), kind) for origin, kind in node.operands]
            form.append((node.title, node.form, *reads))
        return self._forms.setdefault(tuple(form), len(self._forms))

    def _without_repeats(self, parts: list[_Box | int]) -> list[_Box | int]:
        """With one box for each run of equal parts, or of equal sequences of a few parts."""
        forms, found, start = [self._form(part) for part in parts], [], 0
        while start < len(parts):
            part, size = parts[start], 1
            for period in range(1, _MAX_PERIOD + 1):
                if forms[start + period : start + period + 1] != [forms[start]]:
                    continue
                first, end = parts[start : start + period], start + period
                while forms[end : end + period] == forms[start : start + period] and (
                    self._form(*parts[end : end + period]) == self._form(*first)
                ):
                    end += period
                is_worth_it = end - start >= (2 * period if any(isinstance(p, _Box) for p in first) else 4 * period)
                if is_worth_it:
                    copies = [self._joined(parts[at : at + period]) for at in range(start, end, period)]
                    part, size = _Box(copies[0].group, copies[0].parts, copies), end - start
                    break
            found.append(part)
            start += size
        return found

    def _joined(self, parts: list[_Box | int]) -> _Box:
        """One box for some neighbours, named after their boxes or else their lines."""
        if len(parts) == 1 and isinstance(parts[0], _Box) and not parts[0].copies:
            return parts[0]
        names = _names(parts)
        lines = self._lines([index for part in parts for index in _ops(part)])
        if names:
            title = ", ".join(names) if len(names) < 3 else f"{names[0]} … {names[-1]}"
        elif len(lines) == 1:
            title = line_title(lines[0])
        else:
            title = " to ".join(map(str, lines[:: len(lines) - 1]))
            if lines and lines[0].file == lines[-1].file:
                title = f"lines {lines[0].line} to {lines[-1].line}"
        return _Box(Group(title or "no source line", "function" if names else "lines"), parts)

    def _lines(self, ops: Sequence[int]) -> tuple[Source, ...]:
        found = {(s.file, s.line): s for index in ops if (s := self._nodes[index].source)}
        return tuple(found[where] for where in sorted(found))

    def _fewer(self, parts: list[_Box | int], most: int) -> list[_Box | int]:
        """At most `most` parts: repeats are folded, then the ops of a line, all that has no name, and neighbours."""
        parts = self._without_repeats(parts)
        for is_by_line in (True, False):
            keys = [
                (self._nodes[part].source if isinstance(part, int) else part) if is_by_line else _names([part]) and part
                for part in parts
            ]
            runs = [
                [part for _, part in run] for _, run in itertools.groupby(zip(keys, parts, strict=True), itemgetter(0))
            ]
            # Loose ops would hide the boxes among them.
            is_mixed = _names(parts) and (is_by_line or most == _IN_OVERVIEW)
            if 1 < len(runs) < len(parts) and (len(parts) > most or is_mixed):
                parts = self._without_repeats([run[0] if len(run) == 1 else self._joined(run) for run in runs])
        if len(parts) > most:
            size = math.ceil(len(parts) / min(most, _IN_OVERVIEW))
            runs = [parts[start : start + size] for start in range(0, len(parts), size)]
            parts = [run[0] if len(run) == 1 else self._joined(run) for run in runs]
        return parts

    def _shown(self, box: _Box, groups: Groups, most: int, rows: int = 0) -> Iterator[tuple[_Box | int, Groups]]:
        """The parts in a box's drawing, each with the boxes that are open around it.

        The passes of a gradient are open, and so is a box that has most of the ops, while there is room.
        """
        parts = self._fewer(box.parts, most)
        is_split = any(isinstance(part, _Box) and part.group.kind == "pass" for part in parts)
        rows += 0 if is_split else len(parts) - 1
        for part in parts:
            if isinstance(part, _Box) and not part.copies:
                is_most = part.group.kind != "lines" and len(part.ops) > 0.6 * len(box.ops)
                has_boxes = any(isinstance(inner, _Box) for inner in part.parts)
                has_room = rows + len(self._fewer(part.parts, most)) <= _MAX_ROWS and not (
                    groups and box.group.kind == "region"
                )
                is_main = len(parts) == 1 or (is_most and has_boxes and has_room and most == _IN_OVERVIEW)
                if is_main or part.group.title in (FORWARD, BACKWARD):
                    yield from self._shown(part, (*groups, part.group), most, rows)
                    continue
            yield part, groups

    def _drawing(self, shown: Sequence[tuple[_Box | int, Groups]], is_overview: bool) -> list[Node]:
        """The nodes for some parts, in their order, and then for the arrays that they read and make."""
        home = {index: number for number, (part, _) in enumerate(shown) for index in _ops(part)}
        nodes = [self._node(part, groups) for part, groups in shown]
        edges: list[dict[int, str]] = [{} for _ in shown]
        extra: dict[Hashable, int] = {}

        def add(key: Hashable, node: Node) -> int:
            if key not in extra:
                extra[key] = len(nodes)
                nodes.append(node)
                edges.append({})
            return extra[key]

        passes = [self._pass(part) for part, _ in shown]
        for number, (part, groups) in enumerate(shown):
            own, is_op, others = passes[number], isinstance(part, int), {}
            reads = dict(edge for index in _ops(part) for edge in self._nodes[index].operands)
            held = [self._nodes[o].title for o in reads if self._nodes[o].kind == "input" and o not in self._data]
            for origin, kind in reads.items():
                source, made_in = self._nodes[origin], passes[home[origin]] if origin in home else self._passes[origin]
                if source.kind == "input":
                    if is_op and len(held) > 2 and origin not in self._data:
                        edges[number][add(("held", number), Node("input", _arrays(held), groups=groups))] = ""
                    elif is_op or (origin in self._data and is_overview and own != BACKWARD):
                        title = re.sub(r"^.{12,}?(?=([\[.][^\[.]*){2}$)", "…", source.title)
                        edges[number][add((origin, own), dataclasses.replace(source, title=title, groups=groups))] = ""
                elif made_in != own and (made_in == BACKWARD or (made_in, own) == (FORWARD, BACKWARD)):
                    others[made_in] = kind
                elif origin not in home:
                    edges[number][add(origin, Node("stub", "in", kind, groups=groups))] = ""
                elif home[origin] != number:
                    edges[number].setdefault(home[origin], kind)
            # Nearly all of a backward pass reads from the forward pass, and edges for that would hide the rest.
            for made_in, kind in others.items():
                if is_op and not is_overview and made_in == FORWARD:
                    edges[number][add(("saved", number), Node("stub", "saved", kind, groups=groups))] = ""
                elif not edges[number] or made_in == BACKWARD:
                    edges[number][add((made_in, own), Node("stub", f"from the {made_in}", groups=groups))] = ""
        if is_overview:
            outputs = [node for node in self._nodes if node.kind == "output" and node.operands]
            is_few = len({*map(_variable, outputs)}) <= _MAX_VARIABLES
            keys = [(_variable(n) if is_few else "", self._passes[n.operands[0][0]]) for n in outputs]
            for key in dict.fromkeys(keys):
                same = [node for node, each in zip(outputs, keys, strict=True) if each == key]
                names = listing(list(dict.fromkeys(map(_variable, same))))
                made = {home[origin]: "" for node in same if (origin := node.operands[0][0]) in home}
                if made:
                    node = same[0] if len(same) == 1 else Node("output", names, count(len(same), "array"))
                    groups = min((shown[number][1] for number in made), key=len)
                    edges[add(key, dataclasses.replace(node, groups=groups))].update(made)
        else:
            used = {origin for each in edges for origin in each}
            for number in (number for number in range(len(shown)) if number not in used):
                if (result := self._result(shown[number][0])) is not None:
                    edges[add(("out", number), result)][number] = ""
        return [dataclasses.replace(n, operands=tuple(each.items())) for n, each in zip(nodes, edges, strict=True)]

    def _result(self, part: _Box | int) -> Node | None:
        """A marker for the last value that leaves a part, other than for the backward pass if any does."""
        ops, passes = set(_ops(part)), self._passes
        uses = [
            ((passes[index], passes[user]) != (FORWARD, BACKWARD), index, kind)
            for index in ops
            for user, kind in self._users[index]
            if user not in ops
        ]
        return Node("stub", "out" if max(uses)[0] else "saved", max(uses)[2]) if uses else None

    def _node(self, part: _Box | int, groups: Groups) -> Node:
        if isinstance(part, int):
            return dataclasses.replace(self._nodes[part], groups=groups)
        one = [self._nodes[index] for index in (part.copies[0] if part.copies else part).ops]
        read = {origin for node in one for origin, _ in node.operands} - self._data
        held = [self._nodes[origin].title for origin in sorted(read) if self._nodes[origin].kind == "input"]
        title, detail = clip(part.group.title, 30), count(sum(node.ops for node in one), "op")
        if held and self._pass(part) != BACKWARD:
            detail += f", {_arrays(held)}"
        elif part.group.kind == "lines":
            names = Counter(map(_name, one))
            detail += f": {names.most_common(1)[0][0]}{', …' if len(names) > 1 else ''}"
        if part.copies:
            first, last = (copy.group.title for copy in (part.copies[0], part.copies[-1]))
            if first != last:
                title = f"{first} … {last}" if _names([part]) else self._joined([*part.ops]).group.title
            title, detail = f"{clip(title, 50)}  ×{len(part.copies)}", f"each {detail}"
        return Node("repeat" if part.copies else "box", title, detail, groups=groups, lines=self._lines(part.ops))


def _names(parts: Sequence[_Box | int]) -> list[str]:
    """The titles of the boxes that are more than some neighbouring lines."""
    return [part.group.title for part in parts if isinstance(part, _Box) and part.group.kind != "lines"]
