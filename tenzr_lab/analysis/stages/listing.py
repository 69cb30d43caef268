"""The three stages as lines that a person can read, each with the source line that it came from."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tenzr_lab import memos
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.compat import stablehlo
from tenzr_lab.program import text
from tenzr_lab.program.ir import Op
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source, place

_LARGE_DENSE = re.compile(r"dense<[^>]{60,}>")
_ATTRIBUTES = re.compile(
    r' \{jax\.result_info = "[^"]*"\}| attributes \{mhlo\.num_[^}]*\}|, precision = \[DEFAULT, DEFAULT\]'
)
_HLO_NOISE = re.compile(r', (?:metadata=\{(?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+\}|backend_config=.*)|/\*index=[0-9]+\*/')
_LARGE_CONSTANT = re.compile(r" constant\(.{60,}\)")
_DEFAULT_LAYOUT = re.compile(r"\{(?<=\]\{)(?:(?:(?:(?:4,)?3,)?2,)?1,)?0\}")


class Line(NamedTuple):
    text: str
    source: Source | None = None


@dataclasses.dataclass(frozen=True)
class Listing:
    stage: str
    lines: Sequence[Line]


def of_stage(stage: str, part: Part) -> Listing:
    """The listing of the stage `program`, `stablehlo` or `hlo`."""
    program, executable = part.program, part.executable
    if stage == "program":
        located = text.located_lines(program.inputs, program.ops, program.outputs, program.results)
        lines = [Line(*line) for line in located]
    elif executable is None:  # The compile is still running, and has not handed over the source lines yet.
        lines = [Line(line) for line in (part.pending_stablehlo or "").splitlines()]
    elif stage == "hlo":
        lines = of_hlo(hlo.of_executable(executable), program, Locator(executable.sites, program.ops))
    else:
        lines = _of_stablehlo(executable.stablehlo, program, Locator(executable.sites, program.ops))
    return Listing(stage, lines)


program_listing = functools.partial(of_stage, "program")
stablehlo_listing = functools.partial(of_stage, "stablehlo")
hlo_listing = functools.partial(of_stage, "hlo")


def source_lines(part: Part) -> tuple[Source, ...]:
    """The lines of the user's code that the ops come from, at any depth, in order of first use."""
    return _source_lines(part.program)


def sorted_lines(sources: Iterable[Source | None]) -> tuple[Source, ...]:
    """Each of these lines once, in the order of the code."""
    found = {place(source): source for source in sources if source is not None}
    return tuple(found[key] for key in sorted(found))


@memos.by_identity
def _source_lines(program: Program) -> tuple[Source, ...]:
    def sources(ops: Sequence[Op], seen: set[int]) -> Iterator[Source]:
        for op in ops:
            if op.source is not None:
                yield op.source
            for body in op.operator.bodies:
                if id(body) not in seen:
                    seen.add(id(body))
                    yield from sources(body.ops, seen)

    return tuple({place(source): source for source in sources(program.ops, set())}.values())


def parameter_names(program: Program, count: int) -> list[str]:
    """Names for the `count` parameters of a compiled module, where effect tokens and large constants come first."""
    hidden = [f"constant{index}" for index in range(count - len(program.inputs))]
    return hidden + [value.name for value in program.inputs]


def identifiers(names: Sequence[str]) -> list[str]:
    """The names as single, distinct tokens: `params['w']` becomes `params.w`."""
    return text.distinct([re.sub(r"\W+", ".", name).strip(".") or "input" for name in names])


def _of_stablehlo(module: str, program: Program, locator: Locator) -> list[Line]:
    """The module with the program's names on the arguments of `@main`, and without large constants or bookkeeping."""
    functions = stablehlo.read(module)
    statements = [each for function in functions.values() for block in function.blocks for each in block.walk()]
    # A statement comes before any on the same line that are inside it.
    starting = {each.lines[0]: each for each in reversed(statements) if each.name != "func.return"}
    headers, main = {function.lines[0] for function in functions.values()}, functions["main"]
    given = identifiers(parameter_names(program, len(main.blocks[0].arguments)))
    names = {f"%arg{number}": name for number, name in enumerate(given)}
    lines: list[Line] = []
    for index, raw in enumerate(module.splitlines()):
        line = _ATTRIBUTES.sub("", _LARGE_DENSE.sub(lambda match: f"dense<… {zlib.crc32(match[0].encode()):08x}>", raw))
        if index in main.lines:
            line = _renamed(line, r"%arg[0-9]+\b", names)
        source = locator.source(locator.of_statement(starting[index])) if index in starting else None
        lines += _signature(line) if index in headers else [Line(line, source)]
    return lines


def _signature(line: str) -> list[Line]:
    """A function's header, with one argument a line if it is long."""
    if len(line) <= 120:
        return [Line(line)]
    return [Line(part) for part in re.sub(r"(?<=\()(?=%)|(?<=,) (?=%)|(?<=\)) (?=->)", "\n      ", line).splitlines()]


def _renamed(line: str, pattern: str, names: dict[str, str]) -> str:
    return re.sub(pattern, lambda match: f"%{names[match[0]]}" if match[0] in names else match[0], line)


def of_hlo(module: hlo.HloModule, program: Program, locator: Locator | None) -> list[Line]:
    """The module without metadata. The entry is first, and any other computation comes after its first caller."""
    given = identifiers(parameter_names(program, len(module.parameters)))
    names = {f"%{step.name}": name for step, name in zip(module.parameters, given, strict=False)}
    lines = []
    for name in module.reachable([module.entry]):
        lines.append(Line(f"{'ENTRY ' if name == module.entry else ''}%{name} {{"))
        for step in module.steps_in(name):
            line = _DEFAULT_LAYOUT.sub("", _HLO_NOISE.sub("", step.text))
            line = _renamed(line, r"%[\w.-]+", names) if name == module.entry else line
            line = _LARGE_CONSTANT.sub(" constant(…)", line)
            source = locator.source(module.location(step)) if locator and step.parameter is None else None
            lines.append(Line(line, source))
        lines += [Line("}"), Line("")]
    return lines[:-1]
