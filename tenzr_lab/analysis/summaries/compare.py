"""Comparing listings, with renumbering ignored: those of two runs, and those before and after each compiler pass."""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, listing
from tenzr_lab.analysis.summaries.summary import Summary
from tenzr_lab.compat import settings
from tenzr_lab.compilers import waiting
from tenzr_lab.program.program import Program

_NAME = re.compile(r"[%@][\w.$'-]+")
_ARGUMENT = re.compile(r"(%[\w.$'-]+): tensor<")
_CONTEXT = 2
_EXACT_UP_TO = 1500  # Past this many lines, matching ignores very common ones, which keeps it from being quadratic.


class DiffLine(NamedTuple):
    """One row of a side-by-side diff. A side that has no line there is None."""

    kind: Literal["same", "changed", "skipped"]
    old: str | None
    new: str | None


def of_programs(stage: str, old: Summary, new: Summary) -> list[DiffLine]:
    """The differences at one stage. What the user calls a variable is none of them."""
    texts = [side.listings[stage] for side in (old, new)]
    names = [list(side.input_names) for side in (old, new)]
    if stage != "program":
        names = [[f"%{name}" for name in listing.identifiers(side)] for side in names]
    # An input that only one side has stands for the first such input of the other.
    only_old, only_new = ([name for name in own if name not in other] for own, other in (names, names[::-1]))
    renames = [{}, dict(zip(only_new, only_old, strict=True)) if len(only_old) == len(only_new) else {}]
    for side, rename in zip((old, new), renames, strict=True) if stage == "program" else ():
        rename |= {name: f"%named.{n}" for n, name in enumerate(side.result_names) if not name.startswith("%")}
    compared = [_renamed(lines, rename, stage) for lines, rename in zip(texts, renames, strict=True)]
    return diff_lines(compared[0], compared[1], texts)


def _renamed(lines: Sequence[str], names: Mapping[str, str], stage: str) -> list[str]:
    if not names:
        return list(lines)
    variable = re.compile(rf"(?<![\w%.=])(?:{'|'.join(map(re.escape, names))})(?![\w.'\[(=])")
    # The functions after a program's own have variables of their own.
    end = lines.index("") if stage == "program" and "" in lines else len(lines)
    return [*(variable.sub(lambda match: names[match[0]], line) for line in lines[:end]), *lines[end:]]


def diff_lines(old: Sequence[str], new: Sequence[str], shown: Sequence[Sequence[str]] | None = None) -> list[DiffLine]:
    """The lines that differ, side by side, with a little context. Empty if there are none.

    Lines are matched with their generated names masked. Two that match still differ if their operands do not
    come from lines that were matched with each other. `shown` has the two listings to show in their place.
    """
    (old_masked, old_uses), (new_masked, new_uses) = _read(old), _read(new)
    is_large = max(len(old), len(new)) > _EXACT_UP_TO
    opcodes = difflib.SequenceMatcher(None, old_masked, new_masked, autojunk=is_large).get_opcodes()
    partner = {
        a: b for tag, i, j, k, m in opcodes if tag == "equal" for a, b in zip(range(i, j), range(k, m), strict=True)
    }
    taken, (old, new) = set(partner.values()), shown or (old, new)

    def is_same(a: int | None, b: int | None) -> bool:
        return (a is not None and b is not None and partner.get(a) == b) and all(
            part == other and (partner[x] == y if x in partner else y not in taken)
            for (x, part), (y, other) in zip(old_uses[a], new_uses[b], strict=False)
        )

    rows = [
        DiffLine("same" if is_same(a, b) else "changed", None if a is None else old[a], None if b is None else new[b])
        for _, i, j, k, m in opcodes
        for a, b in itertools.zip_longest(range(i, j), range(k, m))
    ]
    return near_changes(rows)


def of_sources(old: Sequence[str], new: Sequence[str]) -> list[DiffLine]:
    """Every line of two versions of the user's code, side by side."""
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=max(len(old), len(new)) > _EXACT_UP_TO).get_opcodes()
    return [
        DiffLine("same" if tag == "equal" else "changed", *pair)
        for tag, i, j, k, m in opcodes
        for pair in itertools.zip_longest(old[i:j], new[k:m])
    ]


def near_changes(rows: Sequence[DiffLine]) -> list[DiffLine]:
    """The changed rows and a few around each. A `skipped` row stands for each gap between them."""
    near = {i + step for i, row in enumerate(rows) if row.kind == "changed" for step in range(-_CONTEXT, _CONTEXT + 1)}
    found: list[DiffLine] = []
    for index, row in enumerate(rows):
        if index in near:
            found += [DiffLine("skipped", None, None), row] if found and index - 1 not in near else [row]
    return found


def _read(lines: Sequence[str]) -> tuple[list[str], list[list[tuple[int, int]]]]:
    """Each line with generated names masked; and for each of its operands, the line and place that define it."""
    defined: dict[str, tuple[int, int]] = {}
    inputs: set[str] = set()
    masked, uses, is_entry = [], [], False

    def mask(match: re.Match[str]) -> str:
        name = match[0]
        return name if name in inputs else "%" if name in defined else re.sub(r"[._][0-9]+\b", "", name)

    for index, line in enumerate(lines):
        is_entry = line.startswith("ENTRY") or (is_entry and line != "}")
        inputs.update(_ARGUMENT.findall(line))
        targets, equals, rest = line.partition(" = ")
        results = _NAME.findall(targets) if equals and "func.func" not in targets else []
        if is_entry and " parameter(" in rest:
            inputs.update(results)
        operands = _NAME.findall(rest if results else line)
        uses.append([defined[name] for name in operands if name in defined and name not in inputs])
        defined.update((name, (index, place)) for place, name in enumerate(results))
        masked.append(_NAME.sub(mask, line).replace("ROOT ", ""))
    return masked, uses


def unified(found: Sequence[DiffLine]) -> list[str]:
    """A diff as one column, with `-` before old lines and `+` before new ones."""
    lines = []
    for kind, run in itertools.groupby(found, key=lambda change: change.kind):
        group = list(run)
        if kind == "changed":
            lines += [f"- {c.old}" for c in group if c.old is not None] + [
                f"+ {c.new}" for c in group if c.new is not None
            ]
        else:
            lines += ["  …" if kind == "skipped" else f"  {change.new}" for change in group]
    return lines


@dataclasses.dataclass(frozen=True, repr=False)
class Pass:
    """One compiler pass, and what it did to the module."""

    name: str
    text: str
    """The whole module after it, as the compiler printed it."""
    ops_before: int
    ops: int
    diff: str
    """What it changed, with metadata and renumbering left out."""

    def __repr__(self) -> str:
        return f"<Pass {self.name}: {self.ops_before} → {self.ops} ops>"


def that_changed(dumps: Iterable[tuple[str, str]], program: Program) -> list[Pass]:
    """The passes that changed the module. `dumps` has the module as it arrived, then after each named pass."""
    found, before, ops_before = [], None, 0
    for name, dumped in dumps:
        module = hlo.parse(dumped)
        after = [line.text for line in listing.of_hlo(module, program, None)]
        ops = sum(step.parameter is None for body in module.computations.values() for step in body)
        if before is not None and before != after and (changes := diff_lines(before, after)):
            found.append(Pass(name, dumped, ops_before, ops, "\n".join(unified(changes))))
        before, ops_before = after, ops
    return found


def compiler_passes(part: Part) -> tuple[Pass, ...]:
    """Compile again with a dump after each pass. That is no lookup, and leaves nothing in the cache."""

    def dump() -> list[tuple[str, str]]:
        with settings.without_recording(), settings.applied(part.program.settings):
            return part.choice.start(part.program)[0].passes()

    return tuple(that_changed(waiting.result_of(waiting.in_background(dump)), part.program))
