"""A large graph as boxes within boxes: an overview, and a small drawing of what is inside each box."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Literal

from tenzr_lab.analysis.explorer.nesting import BACKWARD, FORWARD, Group, Groups
from tenzr_lab.analysis.stages.listing import sorted_lines
from tenzr_lab.program.source import Source
from tenzr_lab.units import clip, count, listing

Edge = tuple[int, str]
"""The index of the node that a value comes from, and its type."""

MAX_DRAWN = 1000
"""The most nodes in all drawings of the insides of boxes, which bounds the time that their layout takes."""
_IN_OVERVIEW, _IN_BOX = 9, 24
"""The most parts that one box is shown as: in the overview, which should fit the tab, and in a drawing of its own."""
_MAX_ROWS = 12
"""The overview opens a box only if it then has no more rows than this."""
_MAIN_SHARE = 0.6
"""The overview opens a box that has more than this share of the ops around it."""
_MAX_PERIOD = 6
"""The longest sequence of parts that is recognised when it repeats."""
_MAX_VARIABLES = 5
"""The most input variables, and the most output variables, that get a node each in the overview."""
_LONG_PREFIX = re.compile(r"^.{12,}?(?=([\[.][^\[.]*){2}$)")
"""All of a long name but its last two keys or attributes."""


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
    """An op's parameters and constants. Two ops are copies if their titles, operands and forms are equal."""
    ops: int = 1
    """How many ops the node stands for. One of JAX's own functions, such as `relu`, can have several."""
    lines: tuple[Source, ...] = ()
    """For a box, the source lines of its ops."""
    inside: int | None = None
    """For a box, the number of the drawing of its inside, if there is one."""

    @property
    def op_name(self) -> str:
        """The title without its constants, which may be the user's data."""
        return self.title.partition("(")[0]


@dataclasses.dataclass(eq=False)
class _Box:
    """A group and its parts. A repeat has the parts of its first copy."""

    group: Group
    parts: list[_Item]
    copies: Sequence[_Box] = ()

    @functools.cached_property
    def ops(self) -> list[int]:
        return [index for part in self.copies or self.parts for index in _ops(part)]

    @property
    def first_copy(self) -> _Box:
        return self.copies[0] if self.copies else self


_Item = _Box | int
"""A part of a box: another box, or the index of an op's node."""


def _ops(part: _Item) -> list[int]:
    return [part] if isinstance(part, int) else part.ops


def _names(parts: Sequence[_Item]) -> list[str]:
    """The titles of the named boxes among some parts. A box of neighbouring lines has no name."""
    return [part.group.title for part in parts if isinstance(part, _Box) and part.group.kind != "lines"]


def _simplified(parts: Sequence[_Item]) -> list[_Item]:
    """The parts without the boxes that only wrap one thing, and without a round that is the only one of its loop."""
    found: list[_Item] = []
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


def line_title(source: Source) -> str:
    return f"{source.line}: {clip(source.text.removeprefix('return '), 24)}" if source.text else str(source)


def _variable(node: Node) -> str:
    """The variable that an input or an output is in: `params` for `params['w']`."""
    return re.split(r"[\[.]| #", node.title)[0]


def _arrays_title(names: Sequence[str]) -> str:
    """One title for several inputs, such as `12 arrays of params`."""
    paths = [re.split(r"\[| #", name)[0].split(".") for name in names]
    levels = [{path[depth] for path in paths} for depth in range(min(2, *map(len, paths)))]
    shared = listing(sorted(levels[-1] if all(len(level) == 1 for level in levels) else levels[0]), 2)
    return f"{count(len(names), 'array')} of {clip(shared, 24)}"


def _outermost_box(nodes: Sequence[Node]) -> _Box:
    """All ops, in nested boxes for their groups."""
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
    return only if isinstance(only, _Box) and only.group.kind == "function" else _Box(root.group, parts)


class _Drawing:
    """One drawing while it is made: a node for each part, and then nodes for the values that come in and go out."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.edges: list[dict[int, str]] = [{} for _ in nodes]
        """For each node, the type of the value that it reads from each other node."""
        self._added: dict[Hashable, int] = {}

    def add(self, key: Hashable, node: Node) -> int:
        """The index of the node with this key. `node` is added if there is none yet."""
        if key not in self._added:
            self._added[key] = len(self.nodes)
            self.nodes.append(node)
            self.edges.append({})
        return self._added[key]

    def add_operand(self, reader: int, key: Hashable, node: Node) -> None:
        self.edges[reader][self.add(key, node)] = ""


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

    def drawings(self, most: int) -> list[tuple[str, list[Node]]]:
        """The overview and then the insides of boxes, outermost first, up to `most` nodes. Each has its box's path."""
        found: list[tuple[str, list[Node]]] = []
        # Each box comes with its path, the drawing that has its node, and the index of that node.
        queue: list[tuple[str, _Box, list[Node], int]] = [("", _outermost_box(self._nodes), [], 0)]
        numbers: dict[Hashable, int] = {}
        size, has_passes = 0, BACKWARD in self._passes
        for path, box, around, place in queue:
            # Calls of one function that look the same, as most of a normalisation's do, share a drawing.
            ops = box.first_copy.ops
            inputs = tuple(o for i in ops for o, _ in self._nodes[i].operands if self._nodes[o].kind == "input")
            look = (self._form(*box.parts), self._lines(ops), inputs, self._pass(box))
            if found and look in numbers:
                around[place] = dataclasses.replace(around[place], inside=numbers[look])
                continue
            # An optimiser's update has more ops than the model and they say less, so it gets less of the room.
            is_outside_passes = has_passes and not any(self._passes[index] for index in ops)
            if found and size >= (most / 3 if is_outside_passes else most):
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

    def _pass(self, part: _Item) -> str:
        """The pass of a gradient that all of a part's ops are in; empty if there is none."""
        found = {self._passes[index] for index in _ops(part)}
        return found.pop() if len(found) == 1 else ""

    def _find_form(self, *parts: _Item) -> int:
        """A number that is the same for parts with the same ops, constants, shapes and wiring."""
        ops = [index for part in parts for index in _ops(part)]
        places = {index: place for place, index in enumerate(ops)}
        form: list[Hashable] = [re.sub(r"\d+", "", name) for name in _names(parts)]
        for node in map(self._nodes.__getitem__, ops):
            reads = [(places.get(origin), kind) for origin, kind in node.operands]
            form.append((node.title, node.form, *reads))
        return self._forms.setdefault(tuple(form), len(self._forms))

    def _without_repeats(self, parts: list[_Item]) -> list[_Item]:
        """The parts, with one box for each run of equal parts, or of equal sequences of a few parts."""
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
                least_copies = 2 if any(isinstance(each, _Box) for each in first) else 4
                if end - start >= least_copies * period:
                    copies = [self._joined(parts[at : at + period]) for at in range(start, end, period)]
                    part, size = _Box(copies[0].group, copies[0].parts, copies), end - start
                    break
            found.append(part)
            start += size
        return found

    def _joined(self, parts: list[_Item]) -> _Box:
        """One box for some neighbours, named after their boxes or else their lines."""
        if len(parts) == 1 and isinstance(parts[0], _Box) and not parts[0].copies:
            return parts[0]
        names = _names(parts)
        lines = self._lines([index for part in parts for index in _ops(part)])
        if names:
            title = ", ".join(names) if len(names) < 3 else f"{names[0]} … {names[-1]}"
        elif len(lines) == 1:
            title = line_title(lines[0])
        elif not lines:
            title = "no source line"
        elif lines[0].file == lines[-1].file:
            title = f"lines {lines[0].line} to {lines[-1].line}"
        else:
            title = f"{lines[0]} to {lines[-1]}"
        return _Box(Group(title, "function" if names else "lines"), parts)

    def _lines(self, ops: Sequence[int]) -> tuple[Source, ...]:
        return sorted_lines(self._nodes[index].source for index in ops)

    def _fewer(self, parts: list[_Item], most: int) -> list[_Item]:
        """The parts, joined until there are at most `most`.

        Repeats are joined first, then the ops of each line, then all that lies between named boxes, then neighbours.
        """

        def by_line(part: _Item) -> object:
            return self._nodes[part].source if isinstance(part, int) else part

        def by_name(part: _Item) -> object:
            return part if _names([part]) else None

        parts = self._without_repeats(parts)
        for key in (by_line, by_name):
            runs = [list(run) for _, run in itertools.groupby(parts, key)]
            # Loose ops would hide the boxes among them.
            is_mixed = _names(parts) and (key is by_line or most == _IN_OVERVIEW)
            if 1 < len(runs) < len(parts) and (len(parts) > most or is_mixed):
                parts = self._without_repeats([run[0] if len(run) == 1 else self._joined(run) for run in runs])
        if len(parts) > most:
            size = math.ceil(len(parts) / min(most, _IN_OVERVIEW))
            runs = [parts[start : start + size] for start in range(0, len(parts), size)]
            parts = [run[0] if len(run) == 1 else self._joined(run) for run in runs]
        return parts

    def _shown(self, box: _Box, groups: Groups, most: int, rows: int = 0) -> Iterator[tuple[_Item, Groups]]:
        """The parts in a box's drawing, each with the boxes that are open around it.

        The passes of a gradient are open, and so is a box that has most of the ops, while there is room.
        """
        parts = self._fewer(box.parts, most)
        is_split = any(isinstance(part, _Box) and part.group.kind == "pass" for part in parts)
        rows += 0 if is_split else len(parts) - 1
        for part in parts:
            if isinstance(part, _Box) and not part.copies:
                is_most = part.group.kind != "lines" and len(part.ops) > _MAIN_SHARE * len(box.ops)
                has_boxes = any(isinstance(inner, _Box) for inner in part.parts)
                is_in_open_region = bool(groups) and box.group.kind == "region"
                has_room = not is_in_open_region and rows + len(self._fewer(part.parts, most)) <= _MAX_ROWS
                is_main = len(parts) == 1 or (is_most and has_boxes and has_room and most == _IN_OVERVIEW)
                if is_main or part.group.title in (FORWARD, BACKWARD):
                    yield from self._shown(part, (*groups, part.group), most, rows)
                    continue
            yield part, groups

    def _drawing(self, shown: Sequence[tuple[_Item, Groups]], is_overview: bool) -> list[Node]:
        """The nodes for some parts, in their order, and then for the arrays that they read and make."""
        drawing = _Drawing([self._node(part, groups) for part, groups in shown])
        home = {index: number for number, (part, _) in enumerate(shown) for index in _ops(part)}
        self._add_operands(drawing, [part for part, _ in shown], home, is_overview)
        if is_overview:
            self._add_outputs(drawing, home)
        else:
            used = {origin for edges in drawing.edges for origin in edges}
            for number, (part, _) in enumerate(shown):
                if number not in used and (result := self._result(part)) is not None:
                    drawing.edges[drawing.add(("out", number), result)][number] = ""
        pairs = zip(drawing.nodes, drawing.edges, strict=True)
        return [dataclasses.replace(node, operands=tuple(edges.items())) for node, edges in pairs]

    def _add_operands(self, drawing: _Drawing, parts: list[_Item], home: dict[int, int], is_overview: bool) -> None:
        """Join each part to all that it reads. `home` has, for each op in the drawing, the number of its part."""
        passes = [self._pass(part) for part in parts]
        for number, part in enumerate(parts):
            own, is_op, groups = passes[number], isinstance(part, int), drawing.nodes[number].groups
            add_operand = functools.partial(drawing.add_operand, number)
            reads = dict(edge for index in _ops(part) for edge in self._nodes[index].operands)
            weights = self._weights(reads)
            from_other_passes = {}
            for origin, kind in reads.items():
                source, made_in = self._nodes[origin], passes[home[origin]] if origin in home else self._passes[origin]
                if source.kind == "input":
                    if is_op and len(weights) > 2 and origin not in self._data:
                        add_operand(("weights", number), Node("input", _arrays_title(weights), groups=groups))
                    elif is_op or (origin in self._data and is_overview and own != BACKWARD):
                        title = _LONG_PREFIX.sub("…", source.title)
                        add_operand((origin, own), dataclasses.replace(source, title=title, groups=groups))
                elif made_in != own and (made_in == BACKWARD or (made_in, own) == (FORWARD, BACKWARD)):
                    from_other_passes[made_in] = kind
                elif origin not in home:
                    add_operand(origin, Node("stub", "in", kind, groups=groups))
                elif home[origin] != number:
                    drawing.edges[number].setdefault(home[origin], kind)
            # Nearly all of a backward pass reads from the forward pass, and edges for that would hide the rest.
            for made_in, kind in from_other_passes.items():
                if is_op and not is_overview and made_in == FORWARD:
                    add_operand(("saved", number), Node("stub", "saved", kind, groups=groups))
                elif not drawing.edges[number] or made_in == BACKWARD:
                    add_operand((made_in, own), Node("stub", f"from the {made_in}", groups=groups))

    def _add_outputs(self, drawing: _Drawing, home: dict[int, int]) -> None:
        """Add the program's outputs: one node for those of each pass, and of each variable if there are few."""
        outputs = [node for node in self._nodes if node.kind == "output" and node.operands]
        is_few = len({*map(_variable, outputs)}) <= _MAX_VARIABLES
        alike = defaultdict(list)
        for node in outputs:
            alike[_variable(node) if is_few else "", self._passes[node.operands[0][0]]].append(node)
        for key, nodes in alike.items():
            if makers := {home[origin]: "" for node in nodes if (origin := node.operands[0][0]) in home}:
                names = listing(list(dict.fromkeys(map(_variable, nodes))))
                node = nodes[0] if len(nodes) == 1 else Node("output", names, count(len(nodes), "array"))
                groups = min((drawing.nodes[number].groups for number in makers), key=len)
                drawing.edges[drawing.add(key, dataclasses.replace(node, groups=groups))].update(makers)

    def _weights(self, read: Iterable[int]) -> list[str]:
        """The names of the inputs among some nodes, other than the data."""
        return [self._nodes[i].title for i in read if self._nodes[i].kind == "input" and i not in self._data]

    def _result(self, part: _Item) -> Node | None:
        """A marker for the last value that leaves a part. One that only the backward pass reads is the last choice."""
        ops, passes = set(_ops(part)), self._passes
        uses = [
            ((passes[index], passes[user]) != (FORWARD, BACKWARD), index, kind)
            for index in ops
            for user, kind in self._users[index]
            if user not in ops
        ]
        if not uses:
            return None
        is_result, _, kind = max(uses)
        return Node("stub", "out" if is_result else "saved", kind)

    def _node(self, part: _Item, groups: Groups) -> Node:
        if isinstance(part, int):
            return dataclasses.replace(self._nodes[part], groups=groups)
        one = [self._nodes[index] for index in part.first_copy.ops]
        weights = self._weights({origin for node in one for origin, _ in node.operands})
        title, detail = clip(part.group.title, 30), count(sum(node.ops for node in one), "op")
        if weights and self._pass(part) != BACKWARD:
            detail += f", {_arrays_title(weights)}"
        elif part.group.kind == "lines":
            names = Counter(node.op_name for node in one)
            detail += f": {names.most_common(1)[0][0]}{', …' if len(names) > 1 else ''}"
        if part.copies:
            first, last = (copy.group.title for copy in (part.copies[0], part.copies[-1]))
            if first != last:
                title = f"{first} … {last}" if _names([part]) else self._joined([*part.ops]).group.title
            title, detail = f"{clip(title, 50)}  ×{len(part.copies)}", f"each {detail}"
        return Node("repeat" if part.copies else "box", title, detail, groups=groups, lines=self._lines(part.ops))
