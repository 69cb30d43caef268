"""Comparing the listings of two runs, whatever the user called their variables."""

import re
from collections.abc import Mapping, Sequence

from tenzr_lab.analysis.stages import diffs, listing
from tenzr_lab.analysis.summaries.summary import Summary


def of_programs(stage: str, old: Summary, new: Summary) -> list[diffs.DiffLine]:
    """The differences between two programs at one stage. Renaming a variable makes no difference."""
    old_inputs, new_inputs = _input_names(stage, old), _input_names(stage, new)
    # An input that only one side has stands for the first such input of the other.
    only_old = [name for name in old_inputs if name not in new_inputs]
    only_new = [name for name in new_inputs if name not in old_inputs]
    new_to_old = dict(zip(only_new, only_old, strict=True)) if len(only_old) == len(only_new) else {}
    shown = old.listings[stage], new.listings[stage]
    return diffs.of_listings(_renamed(stage, old, {}), _renamed(stage, new, new_to_old), shown)


def _input_names(stage: str, summary: Summary) -> Sequence[str]:
    if stage == "program":
        return summary.input_names
    return [f"%{name}" for name in listing.identifiers(summary.input_names)]


def _renamed(stage: str, summary: Summary, inputs: Mapping[str, str]) -> list[str]:
    """A listing with these new names for its inputs, and with numbers for the results that the user named."""
    lines, names = summary.listings[stage], dict(inputs)
    if stage == "program":
        names |= {name: f"%named.{n}" for n, name in enumerate(summary.result_names) if not name.startswith("%")}
    if not names:
        return list(lines)
    variable = re.compile(rf"(?<![\w%.=])(?:{'|'.join(map(re.escape, names))})(?![\w.'\[(=])")
    # The functions after a program's own have variables of their own.
    end = lines.index("") if stage == "program" and "" in lines else len(lines)
    return [*(variable.sub(lambda match: names[match[0]], line) for line in lines[:end]), *lines[end:]]
