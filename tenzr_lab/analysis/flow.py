"""A program, its StableHLO or its optimised HLO as nodes and edges, with calls, loops and fusions as groups."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Literal

from tenzr_lab.analysis import hlo, listing
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program import text
from tenzr_lab.program.ir import Atom, Constant, Op, bodies_in, type_text
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source
from tenzr_lab.units import listing as listed

Edge = tuple[int, str]
"""The index of the node that a value comes from, and its type."""
Groups = tuple[tuple[int, str], ...]
"""The number and title of each group that a node is in, outermost first."""

_MAX_NODES = 20_000  # Past this, calls stay closed: opening each at every use can grow a graph exponentially.


@dataclasses.dataclass(frozen=True)
class Node:
    kind: Literal["input", "op", "call", "output", "folded"]
    title: str
    detail: str = ""
    operands: tuple[Edge, ...] = ()
    source: Source | None = None
    groups: Groups = ()


def of_stage(stage: str, program: Program, executable: Executable | None) -> list[Node]:
    if stage == "program":
        return _of_program(program)
    assert executable is not None
    locator = Locator(executable.sites, program.ops)
    if stage == "hlo":
        return _of_hlo(hlo.of_executable(executable), program, locator)
    return _of_stablehlo(executable.stablehlo, program, [*map(locator.source, executable.sites.stablehlo)])


class _Flow:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._groups = 0

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def within(self, groups: Groups, title: str) -> Groups:
        self._groups += 1
        return (*groups, (self._groups, title))

    @property
    def has_room(self) -> bool:
        return len(self.nodes) < _MAX_NODES

    def region(self, head: Node, bodies: Callable[[int, Groups], Sequence[Edge]]) -> int:
        """A loop or a branch: its operands meet in one node, its bodies follow, and its results leave from another."""
        groups = self.within(head.groups, head.title)
        start = self.add(dataclasses.replace(head, kind="call", groups=groups))
        ends = tuple(bodies(start, groups))
        return self.add(Node("call", f"end {head.title.partition('(')[0]}", "", ends, head.source, groups))

    def finish(self, program: Program, edges: Sequence[Edge | None]) -> list[Node]:
        # Effect tokens come before the outputs.
        for value, edge in zip(program.outputs, edges[max(0, len(edges) - len(program.outputs)) :], strict=False):
            self.add(Node("output", value.name, type_text(value.aval), () if edge is None else (edge,)))
        return self.nodes


def _of_program(program: Program) -> list[Node]:
    flow = _Flow()

    def walk(ops: Sequence[Op], made: dict[Atom, Edge | None], outer: Source | None, groups: Groups) -> None:
        for op in ops:
            source, bodies, edges = op.source or outer, op.operator.bodies, [made.get(atom) for atom in op.inputs]
            title = text.title(bodies[0]) if op.is_call else op.name
            # A function of JAX's own, such as `relu`, is one node, unless it is all that there is.
            is_users = any(inner.source for body in bodies_in([op]) for inner in body.ops)
            if op.is_call and flow.has_room and (is_users or (len(program.ops) == 1 and not groups)):
                inside: dict[Atom, Edge | None] = dict(zip(bodies[0].inputs, edges, strict=True))
                walk(bodies[0].ops, inside, source, flow.within(groups, title))
                made.update(zip(op.outputs, map(inside.get, bodies[0].results), strict=True))
                continue
            if any(isinstance(atom, Constant) for atom in op.inputs):
                title += f"({listed([repr(atom) if isinstance(atom, Constant) else '·' for atom in op.inputs], 4)})"
            node = Node("call" if op.is_call else "op", title, "", tuple(filter(None, edges)), source, groups)

            def open_bodies(
                start: int, inner_groups: Groups, op: Op = op, source: Source | None = source
            ) -> list[Edge]:
                ends = []
                for body in op.operator.bodies:
                    inside: dict[Atom, Edge | None] = {value: (start, type_text(value.aval)) for value in body.inputs}
                    is_alone = len(op.operator.bodies) == 1
                    walk(
                        body.ops,
                        inside,
                        source,
                        inner_groups if is_alone else flow.within(inner_groups, text.title(body)),
                    )
                    ends += [edge for atom in body.results if (edge := inside.get(atom))]
                return ends

            has_region = op.name in ("scan", "while", "cond", "remat2", "shard_map") and not op.is_call
            index = flow.region(node, open_bodies) if has_region and flow.has_room else flow.add(node)
            made.update((value, (index, type_text(value.aval))) for value in op.outputs)

    made: dict[Atom, Edge | None] = {}
    for value in program.inputs:
        made[value] = flow.add(Node("input", value.name, type_text(value.aval))), type_text(value.aval)
    walk(program.ops, made, None, ())
    return flow.finish(program, [made.get(atom) for atom in program.results])


def _of_hlo(module: hlo.Module, program: Program, locator: Locator) -> list[Node]:
    flow = _Flow()

    def walk(
        name: str, parameter: Callable[[int], Edge | None], outer: Source | None, groups: Groups
    ) -> list[Edge | None]:
        made: dict[str, Edge | None] = {}
        result: list[Edge | None] = []
        for step in module.computations.get(name, ()):
            edges, source = [made.get(operand) for operand in step.operands], locator.source(module.site(step)) or outer
            node = Node("op", step.opcode, "", tuple(filter(None, edges)), source, groups)
            if step.is_root and step.opcode == "tuple":
                return edges
            if step.parameter is not None:
                made[step.name] = parameter(step.parameter)
            elif step.opcode == "constant":
                made[step.name] = None
            elif step.opcode == "get-tuple-element" and edges:
                made[step.name] = edges[0] and (edges[0][0], step.type)
            elif step.opcode in ("fusion", "call") and step.called and flow.has_room:
                ends = walk(step.called[0], dict(enumerate(edges)).get, source, flow.within(groups, step.name))
                joined = dataclasses.replace(node, title="tuple", operands=tuple(filter(None, ends)))
                made[step.name] = ends[0] if len(ends) == 1 else (flow.add(joined), "")
            elif step.opcode in ("while", "conditional") and flow.has_room:

                def open_bodies(
                    start: int, inner: Groups, step: hlo.Instruction = step, at: Source | None = source
                ) -> list[Edge]:
                    return [
                        edge for body in step.called for edge in walk(body, lambda _: (start, ""), at, inner) if edge
                    ]

                made[step.name] = flow.region(node, open_bodies), ""
            else:
                made[step.name] = flow.add(node), "" if step.type.startswith("(") else step.type
            result = [made[step.name]] if step.is_root else result
        return result

    parameters = {s.parameter: s.type for s in module.computations.get(module.entry, ()) if s.parameter is not None}
    names = listing.parameter_names(program, len(parameters))
    inputs = {i: (flow.add(Node("input", names[i], kind)), kind) for i, kind in sorted(parameters.items())}
    return flow.finish(program, walk(module.entry, inputs.get, None, ()))


_STATEMENT = re.compile(r' *(?:(%[\w-]+)(:[0-9]+)? = )?"?((?:\w+\.)+\w+|call|return)\b"?(?: @("[^"]*"|[\w$.-]+))?')
_USE = re.compile(r"(%[\w-]+)(?:#([0-9]+))?")
_TENSOR = re.compile(r"tensor<((?:[0-9]+x)*)([^ ,]*?)>(?![>\w])")


def _of_stablehlo(module: str, program: Program, sources: Sequence[Source | None]) -> list[Node]:
    flow, lines = _Flow(), module.splitlines()
    starts = {m[1]: i for i, line in enumerate(lines) if (m := re.match(r'  func\.func \w+ @("[^"]*"|[\w$.-]+)', line))}

    def depth(index: int) -> int:
        return len(lines[index]) - len(lines[index].lstrip()) if index < len(lines) else 0

    def walk(first: int, made: dict[str, list[Edge | None]], outer: Source | None, groups: Groups) -> list[Edge | None]:
        """The block that starts at this line. Returns what it returns."""
        level, index = depth(first), first
        while depth(index) >= level > 0:
            start, index = index, index + 1
            if (match := _STATEMENT.match(lines[start])) is None:
                continue
            while depth(index) > level or (depth(index) == level and not _STATEMENT.match(lines[index])):
                index += 1  # Its regions.
            result, several, name, callee = match.groups()
            name = name.removeprefix("stablehlo.").removeprefix("func.")
            uses = [(made.get(value), int(part or 0)) for value, part in _USE.findall(lines[start], match.end())]
            edges = [found[min(part, len(found) - 1)] for found, part in uses if found]
            # An op with regions has its location on its last line.
            source = (sources[index - 1] if index <= len(sources) else None) or outer
            node = Node("op", f"{name} {callee}" if callee else name, "", tuple(filter(None, edges)), source, groups)
            if name == "return":
                return edges
            if name == "constant":
                made[result] = [None]
            elif name == "call" and callee in starts and flow.has_room:
                inside = {f"%arg{number}": [edge] for number, edge in enumerate(edges)}
                made[result] = walk(starts[callee] + 1, inside, source, flow.within(groups, callee.strip('"')))
            elif name in ("while", "case", "if"):
                blocks = [i for i in range(start + 1, index) if depth(i) > level and depth(i - 1) == level]

                def open_bodies(
                    head: int,
                    inner: Groups,
                    line: str = lines[start],
                    blocks: list[int] = blocks,
                    at: Source | None = source,
                ) -> list[Edge]:
                    made.update({value: [(head, "")] for value in re.findall(r"(%iterArg\w*) =", line)})
                    return [edge for block in blocks for edge in walk(block, made, at, inner) if edge]

                made[result] = [(flow.region(node, open_bodies), "")]
            else:
                made[result] = [(flow.add(node), "" if several else _last_type(lines[start] + lines[index - 1]))]
        return []

    main = starts.get("main", 0)
    arguments = re.findall(r"(%arg[0-9]+): (\S+)", lines[main])
    made: dict[str, list[Edge | None]] = {}
    for name, (value, kind) in zip(listing.parameter_names(program, len(arguments)), arguments, strict=False):
        made[value] = [(flow.add(Node("input", name, _last_type(kind))), _last_type(kind))]
    return flow.finish(program, walk(main + 1, made, None, ()))


def _last_type(statement: str) -> str:
    found = _TENSOR.findall(statement[-300:])
    return f"{found[-1][1]}[{found[-1][0].rstrip('x').replace('x', ',')}]" if found else ""
