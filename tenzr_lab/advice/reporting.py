"""Putting what a search found into words: the advice, the ideas, and the list of what else was tried."""

import ast
import collections
import dataclasses
import difflib
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from tenzr_lab import units
from tenzr_lab.advice import flow, patch, syntax
from tenzr_lab.advice.notes import Advice, Tried
from tenzr_lab.advice.patch import Change, Measure
from tenzr_lab.advice.prospects import Prospect
from tenzr_lab.advice.verdicts import Verdict
from tenzr_lab.advice.versions import Version
from tenzr_lab.notes import Note, Wording

_ADVICE = Wording("advice", "{what}: {benefit} (measured: {figures}, {agreement}){but}.{caveat}")
_IDEA = Wording("idea", "{cause} Add {flag} to try a change.")
_MOST_IDEAS = 2  # More would crowd the first screen.
_BENEFITS = {
    "run": "{}× faster",
    "cell": "the cell runs {}× faster",
    "compile": "it compiles {}× faster",
    "memory": "{}× less peak memory",
}


@dataclasses.dataclass(frozen=True)
class Step:
    """A change that was tried on one version of the code."""

    prospect: Prospect
    before: Version
    after: Version
    verdict: Verdict
    stacked: Sequence[str] = ()
    """The lists that the change turns into arrays."""
    dropped: Sequence[str] = ()
    """The variables that the cell no longer sets."""

    def lines(self) -> tuple[str, str]:
        return changed_lines(self.after.changes(self.before))

    @property
    def line(self) -> int | None:
        return self.before.original_line(self.prospect.proposal.line)

    @property
    def source(self) -> str:
        return self.before.line_as_shown(self.prospect.proposal.blamed)


@dataclasses.dataclass(frozen=True)
class Reporter:
    """Puts gains into words, for one search."""

    is_one_call: bool
    target: str
    shortened: str = ""
    """A phrase for the rounds of a loop that were run, if not all were."""

    def measure(self, verdict: Verdict) -> Measure:
        if verdict.aim != "time":
            return verdict.aim
        return "run" if self.is_one_call else "cell"

    def benefit(self, verdict: Verdict) -> str:
        where = f" on {self.target}" if self.target and verdict.aim == "memory" else ""
        return _BENEFITS[self.measure(verdict)].format(units.significant(verdict.gain, 2)) + where

    @property
    def _on_rounds(self) -> str:
        return f" on {self.shortened}" if self.shortened else ""

    def figures(self, verdict: Verdict) -> str:
        return figures(verdict) + self._on_rounds

    def summary(self, verdict: Verdict) -> str:
        return f"{self.benefit(verdict)} (measured: {self.figures(verdict)})."

    def advice(self, steps: Sequence[Step], summary: str) -> Iterator[Advice]:
        """A note for each step, in order. The last of several also has the `summary` of them all."""
        for order, step in enumerate(steps):
            prospect, verdict, (replaces, change) = step.prospect, step.verdict, step.lines()
            caveats = list(_caveats(step))
            if order and step is steps[-1]:
                caveats.append(f"Together: {summary}")
            costs, blamed = [*verdict.digit_costs, *verdict.costs], prospect.proposal.blamed
            what = _what_to_do(step.source, replaces, change, is_own_line=blamed.function is blamed.file.tree)
            but = f", but {' and '.join(costs)}" if costs else ""
            caveat = "".join(f" {caveat}" for caveat in caveats)
            is_one_line = "\n" not in replaces.strip() + change.strip()
            edit = f"`{units.clip(replaces.strip(), 60)}` → `{change.strip()}`" if is_one_line else what
            if blamed.function is not blamed.file.tree:
                edit = f"in {getattr(blamed.function, 'name', 'a lambda')} ({_place(blamed)}), {edit}"
            gain = self.benefit(verdict) + self._on_rounds
            note = _ADVICE.at(
                step.line,
                step.source,
                what=f"then {what}" if order else what,
                benefit=self.benefit(verdict),
                figures=self.figures(verdict),
                agreement=verdict.remark,
                but=but,
                caveat=caveat,
                brief=f"{'then ' if order else ''}{edit}: {gain}, {verdict.remark}{but}.{caveat}",
                rule=prospect.rule.name,
                reason=prospect.rule.reason,
                change=change,
                replaces=replaces,
                measure=self.measure(verdict),
                gain=verdict.gain,
                before=verdict.before,
                after=verdict.after,
                order=order,
            )
            yield Advice(note.kind, note.line, note.message, source=note.source, fields=note.fields)


def _caveats(step: Step) -> Iterator[str]:
    if step.prospect.proposal.caveat:
        yield step.prospect.proposal.caveat
    if step.stacked:
        yield f"Afterwards {units.listing([*step.stacked])} is an array, and no longer a list."
    if step.dropped:
        yield f"The cell no longer sets {units.listing([*step.dropped], 20)}."
    yield from _resets(step)


def _resets(step: Step) -> Iterator[str]:
    """A warning for each changed earlier cell that, if run again, would undo what later cells did to its variables."""
    for original, text in step.after.texts.items():
        cell = syntax.file_named(original) if syntax.is_cell(original) and original != step.after.cell else None
        if cell is not None and text != step.before.texts.get(original):
            statements = [node for node in cell.tree.body if isinstance(node, (ast.Assign, ast.AugAssign))]
            changed = [
                name
                for name in flow.assigned(statements)
                for later in syntax.cells_after(cell, name)
                if flow.first_use(name, later.tree.body) == "read" and name in flow.assigned(_top_level(later))
            ]
            if changed:
                names = units.listing([*dict.fromkeys(changed)])
                where = patch.cell_name(cell.text)
                yield f"Running all of {where} again would reset {names}, so run only its changed part."


def _top_level(cell: syntax.File) -> list[ast.stmt]:
    return [node for node in cell.tree.body if not isinstance(node, (ast.FunctionDef, ast.ClassDef))]


def others(tried: Iterable[Step], kept: Sequence[Step]) -> list[Tried]:
    """One entry for each rule and line that gave no advice, without the spellings that did not fit."""
    advised, found = {(step.prospect.rule.name, step.source) for step in kept}, dict[object, Tried]()
    for step in tried:
        verdict, key = step.verdict, (step.prospect.rule.name, step.source)
        if verdict.outcome != "does not fit" and key not in advised and key not in found:
            remark = "; ".join(filter(None, [verdict.remark, figures(verdict), *verdict.costs]))
            found[key] = Tried(key[0], step.line, step.lines()[1], verdict.outcome, remark)
    return list(found.values())


def ideas(untried: Sequence[Prospect], cell: str, flag: str) -> Iterator[Note]:
    """A note for each large cause whose change was not tried. `flag` is how the user would ask for a trial."""
    said = list[Prospect]()
    for prospect in untried:
        if (cause := prospect.cause) and len(said) < _MOST_IDEAS and not any(map(prospect.overlaps, said)):
            said.append(prospect)
            if (blamed := prospect.proposal.blamed).file.name != cell:
                cause = f"{cause[:-1]} ({_place(blamed)}: `{units.clip(blamed.line_text, 60)}`)."
            yield _IDEA.at(prospect.proposal.line, blamed.line_text, cause=cause, flag=flag, rule=prospect.rule.name)


def _place(site: syntax.Site) -> str:
    """A site's cell or file and its line, as in `In[3], line 2`."""
    name = site.file.name
    if name.startswith((syntax.EDITED_CELL, syntax.EDITED_FILE)):  # The line is counted after the earlier changes.
        return f"the edited {'cell' if name.startswith(syntax.EDITED_CELL) else 'file'}, line {site.line}"
    return f"{patch.cell_name(site.file.text) if syntax.is_cell(name) else os.path.basename(name)}, line {site.line}"


def figures(verdict: Verdict) -> str:
    """A verdict's figures, as in `5.8 ms → 0.21 ms`. Empty if nothing was measured."""
    unit = units.size if verdict.aim == "memory" else units.seconds
    return "" if math.isnan(verdict.before) else f"{unit(verdict.before)} → {unit(verdict.after)}"


_Hunk = collections.namedtuple("_Hunk", "tag old_start old_end new_start new_end")


def changed_lines(changes: Sequence[Change]) -> tuple[str, str]:
    """The whole statements that changes replace, and the new ones. Lines for another cell get a comment on where."""
    old, new = list[str](), list[str]()
    for change in changes:
        before, after = change.before.split("\n"), change.after.split("\n")
        opcodes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
        hunks = [_Hunk(*opcode) for opcode in opcodes if opcode[0] != "equal"]
        if all(hunk.tag == "insert" for hunk in hunks) and len(changes) > 1:
            added = [line for hunk in hunks for line in after[hunk.new_start : hunk.new_end] if line]
            new += [f"# Add to {change.where}:", *added, "# Then:"]
            continue
        imports = after[hunks[0].new_start : hunks[0].new_end]
        if hunks[0].tag == "insert" and len(hunks) > 1 and all("import " in line for line in imports):
            new, hunks = [*imports, *new], hunks[1:]
        first, last = hunks[0], hunks[-1]
        start, end = _whole_statements(change.before, first.old_start, last.old_end)
        old += before[start:end]
        new += after[first.new_start - (first.old_start - start) : last.new_end + (end - last.old_end)]
    return "\n".join(old), "\n".join(new)


def _whole_statements(text: str, start: int, end: int) -> tuple[int, int]:
    """A range of lines, counted from 0, widened so that it has at least one line and cuts no simple statement."""
    end = max(end, start + 1)
    try:
        tree = ast.parse(text)
    except SyntaxError:  # The text has a magic.
        return start, end
    simple = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    spans = [(node.lineno - 1, node.end_lineno or 0) for node in simple]
    touched = [(first, last) for first, last in spans if first < end and start < last]
    return min([start, *(first for first, _ in touched)]), max([end, *(last for _, last in touched)])


def _what_to_do(source: str, replaces: str, change: str, *, is_own_line: bool) -> str:
    decorator, _, rest = change.partition("\n")
    if decorator.startswith("@") and rest == replaces:
        return f"put `{decorator}` on `{units.clip(replaces, 60)}`"
    if "\n" in change:
        return f"rewrite `{units.clip(source, 60)}` as the Advice tab shows"
    if is_own_line and replaces.strip() == source:
        return f"write `{change.strip()}`"
    first, *more = replaces.strip().split("\n")
    rest = f" and the {units.count(len(more), 'line')} after it" if more else ""
    return f"write `{change.strip()}` in place of `{units.clip(first, 60)}`{rest}"
