"""The user's source and the three stages as lines that a person can read, each with its source line."""

import ast
import dataclasses
import functools
import linecache
import os
import re
import zlib
from collections import defaultdict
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
_MAX_CELL_LINES = 400
"""Of a longer cell, only the functions and statements that an op comes from are shown."""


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


@dataclasses.dataclass(frozen=True)
class SourceBlock:
    """Consecutive lines of one file, with their indentation."""

    title: str
    """The helper's name; empty for the cell."""
    lines: Sequence[Source]


def source_blocks(part: Part) -> tuple[SourceBlock, ...]:
    """The source to show for a part: the cell first, then the helpers in order of first use."""
    used: dict[tuple[str, range, str], list[Source]] = defaultdict(list)  # By file, line numbers and title.
    cell = linecache.getlines(part.file)
    # A script has a file on disk, and only the statements that computed something are of interest there.
    if 0 < len(cell) <= _MAX_CELL_LINES and not os.path.exists(part.file):
        used[part.file, range(1, len(cell) + 1), ""] = []
    for source in source_lines(part):
        known = (key for key in used if key[0] == source.file and source.line in key[1])
        used[next(known, None) or (source.file, *_around(source))].append(source)
    return tuple(_block(*key, sources) for key, sources in used.items())


def _block(file: str, numbers: range, title: str, sources: Sequence[Source]) -> SourceBlock:
    # The file may have been edited since, so a line that an op comes from keeps the text that it had then.
    recorded, texts = {source.line: source.text for source in sources}, linecache.getlines(file)
    lines = []
    for number in numbers:
        text = texts[number - 1].rstrip().expandtabs(4) if number <= len(texts) else ""
        if number in recorded and recorded[number] != text.strip():
            text = recorded[number]
        lines.append(Source(file, number, title, text))
    return SourceBlock(title, lines)


def _around(source: Source) -> tuple[range, str]:
    """The line numbers and the name of the outermost function around a line; or else those of its statement."""
    spans = _spans("".join(linecache.getlines(source.file)))
    return next((span for span in spans if source.line in span[0]), (range(source.line, source.line + 1), ""))


@functools.lru_cache(maxsize=64)
def _spans(text: str) -> list[tuple[range, str]]:
    """The line numbers and the name of each top-level statement and each method of a file."""
    try:
        statements = [(node, "") for node in ast.parse(text).body]
    except (SyntaxError, ValueError):
        return []
    spans = []
    for node, prefix in statements:
        if isinstance(node, ast.ClassDef):
            statements += [(member, f"{prefix}{node.name}.") for member in node.body]
        else:
            first = min(line.lineno for line in (node, *getattr(node, "decorator_list", ())))
            spans.append((range(first, (node.end_lineno or first) + 1), prefix + getattr(node, "name", "")))
    return spans
