"""The differences between two listings, with renumbering ignored."""

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

_NAME = re.compile(r"[%@][\w.$'-]+")
_ARGUMENT = re.compile(r"(%[\w.$'-]+): tensor<")
_CONTEXT = 2  # The unchanged lines that are shown on each side of a change.
_EXACT_UP_TO = 1500  # Past this many lines, matching ignores very common ones, which keeps it from being quadratic.


class DiffLine(NamedTuple):
    """One row of a side-by-side diff. A side that has no line there is None."""

    kind: Literal["same", "changed", "skipped"]
    old: str | None
    new: str | None


def _aligned(old: Sequence[str], new: Sequence[str]) -> list[tuple[bool, int | None, int | None]]:
    """Two texts side by side. For each row: whether its lines are equal, and the index of each side's line."""
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=max(len(old), len(new)) > _EXACT_UP_TO)
    return [
        (tag == "equal", *pair)
        for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes()
        for pair in itertools.zip_longest(range(old_start, old_end), range(new_start, new_end))
    ]


def _row(is_same: bool, old: Sequence[str], a: int | None, new: Sequence[str], b: int | None) -> DiffLine:
    return DiffLine("same" if is_same else "changed", None if a is None else old[a], None if b is None else new[b])


def of_listings(old: Sequence[str], new: Sequence[str], shown: Sequence[Sequence[str]] = ()) -> list[DiffLine]:
    """The lines that differ, side by side, with a little context. Empty if there are none.

    Lines are matched with their generated names masked. Two that match still differ if their operands do not
    come from lines that were matched with each other. `shown` has the two listings to show in their place.
    """
    (old_masked, old_uses), (new_masked, new_uses) = _masked(old), _masked(new)
    rows = _aligned(old_masked, new_masked)
    partner = {a: b for is_equal, a, b in rows if is_equal}
    taken = set(partner.values())

    def has_same_operands(a: int | None, b: int | None) -> bool:
        assert a is not None and b is not None
        return all(
            old_place == new_place and (partner[old_line] == new_line if old_line in partner else new_line not in taken)
            for (old_line, old_place), (new_line, new_place) in zip(old_uses[a], new_uses[b], strict=False)
        )

    old, new = shown or (old, new)
    return near_changes([_row(is_equal and has_same_operands(a, b), old, a, new, b) for is_equal, a, b in rows])


def of_sources(old: Sequence[str], new: Sequence[str]) -> list[DiffLine]:
    """Every line of two versions of the user's code, side by side."""
    return [_row(is_equal, old, a, new, b) for is_equal, a, b in _aligned(old, new)]


def near_changes(rows: Sequence[DiffLine]) -> list[DiffLine]:
    """The changed rows and a few around each. A `skipped` row stands for each gap between them."""
    near = {i + step for i, row in enumerate(rows) if row.kind == "changed" for step in range(-_CONTEXT, _CONTEXT + 1)}
    found: list[DiffLine] = []
    for index, row in enumerate(rows):
        if index in near:
            if found and index - 1 not in near:
                found.append(DiffLine("skipped", None, None))
            found.append(row)
    return found


def _masked(lines: Sequence[str]) -> tuple[list[str], list[list[tuple[int, int]]]]:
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
            lines += [f"- {row.old}" for row in group if row.old is not None]
            lines += [f"+ {row.new}" for row in group if row.new is not None]
        else:
            lines += ["  …" if kind == "skipped" else f"  {change.new}" for change in group]
    return lines
