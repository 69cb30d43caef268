"""A program, its StableHLO or its optimised HLO as nodes and edges."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

from tenzr_lab.analysis import hlo
from tenzr_lab.program import text
from tenzr_lab.program.ir import Atom, Constant, Value, type_text
from tenzr_lab.program.program import Program
from tenzr_lab.units import listing


@dataclasses.dataclass(frozen=True)
class Node:
    kind: Literal["input", "op", "call", "output"]
    title: str
    detail: str = ""
    operands: tuple[tuple[int, str], ...] = ()
    """The index of each earlier node that feeds it, and the type of what flows."""


def of_program(program: Program) -> list[Node]:
    nodes = [Node("input", value.name, type_text(value.aval)) for value in program.inputs]
    producers: dict[Atom, int] = {value: index for index, value in enumerate(program.inputs)}

    def edges(atoms: Sequence[Atom]) -> tuple[tuple[int, str], ...]:
        return tuple((producers[atom], type_text(atom.aval)) for atom in atoms if isinstance(atom, Value))

    for op in program.ops:
        has_constant = any(isinstance(atom, Constant) for atom in op.inputs)
        operands = [repr(atom) if isinstance(atom, Constant) else "·" for atom in op.inputs]
        title = text.title(op.operator.bodies[0]) if op.is_call else op.name
        title += f"({listing(operands, 4)})" if has_constant else ""
        kind: Literal["call", "op"] = "call" if op.operator.bodies else "op"
        nodes.append(Node(kind, title, str(op.source or ""), edges(op.inputs)))
        producers.update(dict.fromkeys(op.outputs, len(nodes) - 1))
    for value, result in zip(program.outputs, program.results, strict=True):
        nodes.append(Node("output", value.name, type_text(value.aval), edges([result])))
    return nodes


def of_hlo(module: hlo.Module, program: Program) -> list[Node]:
    """The entry computation."""
    instructions = module.computations.get(module.entry, ())
    names = _parameter_names(program, sum(step.parameter is not None for step in instructions))
    nodes: list[Node] = []
    made: dict[str, tuple[int, str]] = {}
    for step in instructions:
        operands = tuple(made[name] for name in step.operands if name in made)
        if step.is_root and step.opcode == "tuple":
            return nodes + _outputs(program, operands)
        if step.parameter is not None:
            nodes.append(Node("input", names[step.parameter], step.type))
        else:
            nodes.append(Node("call" if step.called else "op", step.opcode, step.name, operands))
        made[step.name] = len(nodes) - 1, step.type
    return nodes + _outputs(program, [made[step.name] for step in instructions if step.is_root])


_DEFINITION = re.compile(r'    (?:(%[\w-]+)(?::\d+)? = )?"?([\w.]+)"?(?: @("[^"]*"|[\w$.-]+))?')
_USE = re.compile(r"%[\w-]+")
_TENSOR = re.compile(r"tensor<((?:\d+x)*)([^ ,]*?)>(?![>\w])")


def of_stablehlo(module: str, program: Program) -> list[Node]:
    """The function `main`. An op's regions belong to its node."""
    header, _, rest = module.partition("func.func public @main(")[2].partition("\n")
    arguments = re.findall(r"(%arg\d+): (\S+)", header)
    names = _parameter_names(program, len(arguments))
    nodes = [Node("input", name, _last_type(kind)) for name, (_, kind) in zip(names, arguments, strict=True)]
    made = {value: (index, nodes[index].detail) for index, (value, _) in enumerate(arguments)}
    for statement in re.split(r"\n(?=    (?:%|return|stablehlo\.|call|\"))", "\n" + rest.partition("\n  }")[0])[1:]:
        if (match := _DEFINITION.match(statement)) is None:
            continue
        result, name, callee = match.groups()
        operands = tuple(made[value] for value in _USE.findall(statement, match.end()) if value in made)
        if name == "return":
            return nodes + _outputs(program, operands)
        is_nested = bool(callee) or "\n" in statement
        title = name.removeprefix("stablehlo.")
        nodes.append(Node("call" if is_nested else "op", title, (callee or "").strip('"'), operands))
        if result:
            several = f"{result}:" in statement.partition("=")[0]
            made[result] = len(nodes) - 1, "" if several else _last_type(statement)
    return nodes


def _last_type(statement: str) -> str:
    found = _TENSOR.findall(statement)
    return f"{found[-1][1]}[{found[-1][0].rstrip('x').replace('x', ',')}]" if found else ""


def _parameter_names(program: Program, count: int) -> list[str]:
    # Effect tokens and large constants come first, as hidden parameters.
    return ["constant"] * (count - len(program.inputs)) + [value.name for value in program.inputs]


def _outputs(program: Program, edges: Sequence[tuple[int, str]]) -> list[Node]:
    pairs = zip(reversed(program.outputs), reversed(edges), strict=False)
    return [Node("output", value.name, type_text(value.aval), (edge,)) for value, edge in pairs][::-1]


def first_part(nodes: Sequence[Node], most: int) -> Sequence[Node]:
    """At most `most` nodes: the first ops, with the inputs that they use."""
    if len(nodes) <= most:
        return nodes
    places: dict[int, int] = {}
    for index, node in enumerate(nodes):
        if node.kind != "input":
            new = [i for i in dict.fromkeys((*(source for source, _ in node.operands), index)) if i not in places]
            if len(places) + len(new) > most:
                break
            places.update((i, place) for place, i in enumerate(new, len(places)))
    return [
        dataclasses.replace(nodes[i], operands=tuple((places[source], type_) for source, type_ in nodes[i].operands))
        for i in places
    ]
