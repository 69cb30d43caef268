"""Comparing two listings, with renumbering ignored."""

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

_NAME = re.compile(r"[%@][\w.$'-]+")
_DEFINITION = re.compile(r"\s*(?:ROOT )?((?:[%@][\w.$'-]+[^=]*)) = (?:\(.*?\) |\S+\[\S* )?\"?([\w.-]+)")
_CONTEXT = 2
_EXACT_UP_TO = 1500  # Past this many lines, matching ignores very common ones, which keeps it from being quadratic.


class Change(NamedTuple):
    kind: Literal["same", "changed", "skipped"]
    old: str | None
    new: str | None


def changes(old: Sequence[str], new: Sequence[str]) -> list[Change]:
    """The lines that differ, side by side, with a little context. Empty if there are none."""
    is_large = max(len(old), len(new)) > _EXACT_UP_TO
    matcher = difflib.SequenceMatcher(None, essence(old), essence(new), autojunk=is_large)
    found: list[Change] = []
    for group in matcher.get_grouped_opcodes(_CONTEXT):
        found += [Change("skipped", None, None)] if found else []
        for tag, i, j, k, m in group:
            pairs = itertools.zip_longest(old[i:j], new[k:m])
            found += [Change("same" if tag == "equal" else "changed", *pair) for pair in pairs]
    return found


def essence(lines: Sequence[str]) -> list[str]:
    """Each line with its generated names replaced by the op that defines them, which renumbering leaves alone."""
    defined: dict[str, str] = {}

    def mask(match: re.Match[str]) -> str:
        return defined.get(match[0]) or re.sub(r"[._]?[0-9]+\b", "", match[0])

    masked = []
    for line in lines:
        if (definition := _DEFINITION.match(line)) and definition[2] != "parameter":
            defined.update(dict.fromkeys(_NAME.findall(definition[1]), f"%<{definition[2]}>"))
        masked.append(_NAME.sub(mask, line).replace("ROOT ", ""))
    return masked


def unified(found: Sequence[Change]) -> list[str]:
    """The same as one column, with `-` and `+`."""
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
