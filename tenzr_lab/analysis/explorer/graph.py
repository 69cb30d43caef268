"""A program, its StableHLO or its HLO as nodes and edges, and in boxes when that is too large."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from tenzr_lab.analysis.explorer.boxes import MAX_DRAWN, Edge, Folding, Node, line_title
from tenzr_lab.analysis.explorer.nesting import Group, Groups, groups_of
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, instances
from tenzr_lab.analysis.stages.listing import parameter_names
from tenzr_lab.compat import stablehlo
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program import text
from tenzr_lab.program.ir import Atom, Body, Constant, Op, bodies_in, count_ops, type_text
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source, place
from tenzr_lab.units import count, listing

_MAX_NODES = 20_000
"""Past this many nodes, calls stay closed: opening each at every use can grow a graph exponentially."""
_FOLD_PAST = 40
"""A graph with more nodes opens as an overview of boxes."""
_LARGE_OPS = 100
"""From this many ops, a report draws only the program. Its later stages take long to read and to lay out."""
_CALLS = ("remat2", "closed_call")


def _of_stage(stage: str, program: Program, executable: Executable | None) -> list[Node]:
    if stage == "program":
        return _of_program(program)
    assert executable is not None
    locator = Locator(executable.sites, program.ops)
    if stage == "hlo":
        return _of_hlo(hlo.of_executable(executable), program, locator)
    return _of_stablehlo(stablehlo.read(executable.stablehlo), program, locator)


class _Builder:
    """Collects a graph's nodes, in order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    @property
    def has_room(self) -> bool:
        return len(self.nodes) < _MAX_NODES

    def add_inputs(self, names: Sequence[str], types: Sequence[str]) -> list[Edge]:
        return [(self.add(Node("input", name, kind)), kind) for name, kind in zip(names, types, strict=False)]

    def open_region(self, head: Node, title: str = "") -> tuple[int, Groups]:
        """Start a loop or a branch, with one node where its operands meet. Its bodies go in the groups returned."""
        groups = (*head.groups, Group(title or head.title, "region"))
        return self.add(dataclasses.replace(head, kind="call", groups=groups)), groups

    def close_region(self, start: int, ends: Sequence[Edge | None]) -> int:
        """Add the node that the results of a loop or a branch leave from."""
        head = self.nodes[start]
        title = f"end {head.op_name}"
        return self.add(dataclasses.replace(head, title=title, ops=0, operands=tuple(filter(None, ends))))

    def finish(self, program: Program, edges: Sequence[Edge | None]) -> list[Node]:
        """Add the program's outputs, given the edges of the results, and return all nodes."""
        # Effect tokens come before the outputs.
        for value, edge in zip(program.outputs, edges[max(0, len(edges) - len(program.outputs)) :], strict=False):
            self.add(Node("output", value.name, type_text(value.aval), () if edge is None else (edge,)))
        return self.nodes


def _of_program(program: Program) -> list[Node]:
    builder = _Builder()
    graph = instances.Graph(program.ops if program.op_count < _MAX_NODES else (), {})
    under: dict[instances.Placed | None, dict[Op, instances.Placed]] = defaultdict(dict)
    for each in graph.ops:
        under[each.outer][each.op] = each

    def walk(
        function: Program | Body, inputs: Sequence[Edge | None], outer: instances.Placed | None, around: Groups
    ) -> list[Edge | None]:
        made: dict[Atom, Edge | None] = dict(zip(function.inputs, inputs, strict=True))
        placed = [under[outer][op] for op in function.ops] if graph.ops else []
        nested = groups_of(graph, placed, outer)
        for op in function.ops:
            here, within = under[outer].get(op), next(nested, ())
            # A jitted function is both a call in the program and a frame of the traceback.
            is_repeated = around and within and around[-1].title == within[0].title
            groups = around + (within[1:] if is_repeated else within)
            source, bodies, edges = (here or op).source, op.operator.bodies, [made.get(atom) for atom in op.inputs]
            title = text.title(bodies[0]) if op.is_call else op.name
            # A function of JAX's own, such as `relu`, is one node, unless it is all that there is.
            is_users = bodies and any(inner.source for body in bodies_in([op]) for inner in body.ops)
            is_alone = len(program.ops) == 1 and function is program
            if builder.has_room and (op.is_call or op.primitive in _CALLS) and (is_users or is_alone):
                inner = (*groups, Group(title, "function")) if op.is_call else groups
                made.update(zip(op.outputs, walk(bodies[0], edges, here, inner), strict=True))
                continue
            constants = [atom for atom in op.inputs if isinstance(atom, Constant)]
            if constants:
                title += f"({listing([repr(atom) if isinstance(atom, Constant) else '·' for atom in op.inputs], 4)})"
            form = op.operator.digest, *(each.aval if each.aval.shape else each.digest for each in constants)
            node = Node("call" if op.is_call else "op", title, "", tuple(filter(None, edges)), source, groups, form)
            if op.primitive in ("scan", "while", "cond", "shard_map") and builder.has_room:
                length = op.call.params.get("length")
                start, inner = builder.open_region(node, f"scan of {count(length, 'step')}" if length else op.name)
                ends = []
                for number, body in enumerate(bodies):
                    role = ("condition", "body")[number] if op.name == "while" else f"branch {number}"
                    own = inner if len(bodies) == 1 else (*inner, Group(role, "function"))
                    ends += walk(body, [(start, type_text(value.aval)) for value in body.inputs], here, own)
                index = builder.close_region(start, ends)
            else:
                index = builder.add(dataclasses.replace(node, ops=count_ops([op])) if bodies else node)
            made.update((value, (index, type_text(value.aval))) for value in op.outputs)
        return [made.get(atom) for atom in function.results]

    inputs = builder.add_inputs([value.name for value in program.inputs], [type_text(v.aval) for v in program.inputs])
    return builder.finish(program, walk(program, inputs, None, ()))


def _of_hlo(module: hlo.HloModule, program: Program, locator: Locator) -> list[Node]:
    builder = _Builder()

    def walk(name: str, inputs: Sequence[Edge | None], outer: Source | None, groups: Groups) -> list[Edge | None]:
        made: dict[str, Edge | None] = {}
        result: list[Edge | None] = []
        for step in module.computations.get(name, ()):
            edges = [made.get(operand) for operand in step.operands]
            source = locator.source(module.location(step)) or outer
            node = Node("op", step.opcode, "", tuple(filter(None, edges)), source, groups)
            if step.is_root and step.opcode == "tuple":
                return edges
            if step.parameter is not None:
                made[step.name] = inputs[step.parameter] if step.parameter < len(inputs) else None
            elif step.opcode == "constant":
                made[step.name] = None
            elif step.opcode == "get-tuple-element" and edges:
                made[step.name] = edges[0] and (edges[0][0], step.type)
            elif step.opcode in ("fusion", "call") and step.called and builder.has_room:
                ends = walk(step.called[0], edges, source, (*groups, Group(step.name, "region")))
                joined = dataclasses.replace(node, title="tuple", operands=tuple(filter(None, ends)))
                made[step.name] = ends[0] if len(ends) == 1 else (builder.add(joined), "")
            elif step.opcode in ("while", "conditional") and builder.has_room:
                start, inner = builder.open_region(node)
                ends = [edge for body in step.called for edge in walk(body, [(start, "")], source, inner)]
                made[step.name] = builder.close_region(start, ends), ""
            else:
                made[step.name] = builder.add(node), "" if step.type.startswith("(") else step.type
            result = [made[step.name]] if step.is_root else result
        return result

    types = [step.type for step in module.parameters]
    inputs = builder.add_inputs(parameter_names(program, len(types)), types)
    return builder.finish(program, walk(module.entry, inputs, None, ()))


def _of_stablehlo(functions: Mapping[str, stablehlo.Statement], program: Program, locator: Locator) -> list[Node]:
    builder = _Builder()
    # One table serves all blocks, since a loop or a branch can use the values around it.
    made: dict[stablehlo.Operand, Edge | None] = {}

    def walk(
        block: stablehlo.Block, inputs: Sequence[Edge | None], outer: Source | None, groups: Groups
    ) -> list[Edge | None]:
        made.update(zip(block.arguments, inputs, strict=False))
        for step in block.statements:
            name, edges = step.name.removeprefix("stablehlo.").removeprefix("func."), [*map(made.get, step.operands)]
            source = locator.source(locator.of_statement(step)) or outer
            title = f"{name} {step.symbol}" if step.symbol else name
            node = Node("op", title, "", tuple(filter(None, edges)), source, groups)
            if name == "return":
                return edges
            if name == "call" and builder.has_room:
                ends = walk(functions[step.symbol].blocks[0], edges, source, (*groups, Group(step.symbol, "function")))
                made.update(zip(step.results, ends, strict=False))
            elif name in ("while", "case", "if"):
                start, inner = builder.open_region(node)
                ends = [e for body in step.blocks for e in walk(body, [(start, "")] * len(edges), source, inner)]
                made.update(dict.fromkeys(step.results, (builder.close_region(start, ends), "")))
            elif name != "constant":
                kind = step.results[0].type if len(step.results) == 1 else ""
                made.update(dict.fromkeys(step.results, (builder.add(node), kind)))
        return []

    (main,) = functions["main"].blocks
    types = [argument.type for argument in main.arguments]
    inputs = builder.add_inputs(parameter_names(program, len(types)), types)
    return builder.finish(program, walk(main, inputs, None, ()))


def _by_source(nodes: Sequence[Node]) -> list[Node]:
    """The nodes of a later stage in groups by function and line, since a compiler keeps no calls or modules."""
    groups: dict[object, Group] = {}

    def around(source: Source | None) -> Groups:
        if source is None:
            return (groups.setdefault(None, Group("no source line", "lines")),)
        line = groups.setdefault(place(source), Group(line_title(source), "lines"))
        function = groups.setdefault((source.file, source.function), Group(source.function, "function"))
        return (line,) if source.function.startswith("<") else (function, line)

    # The ops' parameters are not read at these stages, so no two ops may count as copies.
    return [dataclasses.replace(node, groups=around(node.source), form=index) for index, node in enumerate(nodes)]


def _unfolded(nodes: Sequence[Node]) -> list[Node]:
    """The nodes without the frames around loop rounds, which would clutter a drawing of every op."""
    return [dataclasses.replace(n, groups=tuple(g for g in n.groups if g.kind != "round")) for n in nodes]


def _subgraph(nodes: Sequence[Node], chosen: Collection[int]) -> list[Node]:
    """The chosen nodes, and a marker for each value that comes into them from elsewhere."""
    places: dict[int, int] = {}
    shown: list[Node] = []
    for index in sorted(chosen):
        for origin, kind in nodes[index].operands:
            if origin not in places:
                outside = nodes[origin]
                marker = Node("input", f"from {outside.source or outside.op_name}", kind)
                places[origin] = len(shown)
                shown.append(outside if outside.kind == "input" else marker)
        operands = tuple((places[origin], kind) for origin, kind in nodes[index].operands)
        places[index] = len(shown)
        shown.append(dataclasses.replace(nodes[index], operands=operands))
    return shown


@dataclasses.dataclass(frozen=True)
class LineCosts:
    """Each source line's share of the time, or of the memory at the peak."""

    of: Literal["time", "memory at the peak"]
    shares: Mapping[tuple[str, int], float]


def _line_costs(part: Part) -> LineCosts | None:
    if (profile := part.results.get("profile")) is not None and profile.seconds:
        hotspots = profile.totals(lambda origin: place(origin.source))
        return LineCosts("time", {place(hotspot.origin.source): hotspot.share for hotspot in hotspots})
    if (memory := part.results.get("memory")) is not None and memory.peak_bytes > 0:
        totals: dict[tuple[str, int], float] = defaultdict(float)
        for array in memory.compiled.arrays:
            totals[place(array.source)] += array.bytes / memory.peak_bytes
        return LineCosts("memory at the peak", dict(totals))
    return None


@dataclasses.dataclass(frozen=True)
class StageGraph:
    """A stage as the report draws it."""

    stage: str
    drawings: Sequence[tuple[str, Sequence[Node]]]
    """The whole graph or its overview, and then the insides of boxes, each with its box's path."""
    costs: LineCosts | None = None
    undrawn: Sequence[str] = ()
    """The later stages that the report leaves out."""


def stages_of(part: Part) -> list[str]:
    """The stages that a part has a graph of."""
    if part.executable is None:
        return ["program"]
    return ["program", "stablehlo", "hlo"] if part.hlo else ["program", "stablehlo"]


def graphs(part: Part) -> tuple[StageGraph, ...]:
    """The graphs of the Graph tab."""
    if part.program.op_count >= _LARGE_OPS:
        return (dataclasses.replace(stage_graph(part, "program"), undrawn=stages_of(part)[1:]),)
    return tuple(stage_graph(part, stage) for stage in stages_of(part))


def stage_graph(part: Part, stage: str) -> StageGraph:
    nodes = _of_stage(stage, part.program, part.executable)
    if len(nodes) <= _FOLD_PAST:
        drawings = [("", _unfolded(nodes))]
    elif stage == "program":
        drawings = Folding(nodes).drawings(MAX_DRAWN)
    else:
        drawings = Folding(_by_source(nodes)).drawings(0)
    return StageGraph(stage, drawings, _line_costs(part))


def selected(part: Part, stage: str, is_folded: bool | None, only: int | str | None) -> list[Node]:
    """The nodes for `Report.graph`. `only` is the number of a line, or the name of a function."""
    nodes = _of_stage(stage, part.program, part.executable)
    if only is not None:
        lines = {index: node.source for index, node in enumerate(nodes) if node.source is not None}
        named = {place(source) for source in lines.values() if only in (source.line, source.function)}
        chosen = [index for index, source in lines.items() if place(source) in named]
        if not chosen:
            known = listing(list(dict.fromkeys(map(str, lines.values()))), 12, "; ")
            raise ValueError(f"no op comes from {only!r}; there are {known}")
        nodes = _subgraph(nodes, chosen)
    elif is_folded is None:
        is_folded = len(nodes) > _FOLD_PAST
    if not is_folded:
        return _unfolded(nodes)
    ((_, overview),) = Folding(nodes if stage == "program" else _by_source(nodes)).drawings(0)
    return overview
