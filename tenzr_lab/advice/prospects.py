"""Asking every rule about a run, and guessing which of the proposals matter."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Iterator, Sequence

from tenzr_lab.advice import outlining, rules
from tenzr_lab.advice.proposal import Proposal, Rule, SearchedProgram
from tenzr_lab.advice.verdicts import LEAST_SAVING

_LEAST_SHARE = 0.15  # A change must save 23% of the time to gain 1.3×, and the guess is rough.
_LEAST_SHARE_WHEN_TUNING = 0.02  # A small cause may matter once a larger one is gone, and there is time to try it.
_SHARE_OF_AN_IDEA, _SECONDS_OF_AN_IDEA = 0.4, 5e-3  # No trial backs an idea, so its cause must look large.


@dataclasses.dataclass(frozen=True, eq=False)
class Prospect:
    """A proposal, with a guess at how much it matters to the whole run."""

    rule: Rule
    proposal: Proposal
    saving: float
    """A guess at the seconds that it saves in all; 0 for one that is not about time."""
    share: float
    """The saving, as a share of the run's guessed time."""

    @property
    def key(self) -> object:
        """A key that stays the same for the same change, wherever other edits move its lines."""
        return self.rule.name, *((edit.site.text, edit.text) for edit in self.proposal.edits)

    @property
    def cause(self) -> str:
        """The sentence for an idea. It is empty unless the saving looks large."""
        is_large = self.share >= _SHARE_OF_AN_IDEA and self.saving >= _SECONDS_OF_AN_IDEA
        return (self.proposal.cause or self.rule.cause) if is_large else ""

    def is_rival_of(self, other: "Prospect") -> bool:
        """Whether both are ways to speed up the same code, so that taking one may shut out the other."""
        return "time" in self.proposal.aims and self.proposal.blamed == other.proposal.blamed

    def overlaps(self, other: "Prospect") -> bool:
        """Whether two changes touch the same line, so that pasting one would undo the other."""
        return self.proposal.blamed == other.proposal.blamed or any(
            a.site.file is b.site.file and a.span[0] <= b.span[2] and b.span[0] <= a.span[2]
            for a in self.proposal.edits
            for b in other.proposal.edits
        )


@functools.cache
def all_rules() -> list[Rule]:
    modules = pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")
    members = (member for module in modules for member in vars(importlib.import_module(module.name)).values())
    return sorted((member for member in members if isinstance(member, Rule)), key=lambda rule: rule.name)


def proposals(subject: SearchedProgram) -> Iterator[tuple[Rule, Proposal]]:
    """Every rule's proposals for one program."""
    for rule in all_rules():
        for proposal in rule.find(subject):
            yield rule, proposal
            if rule.may_need_jit and subject.is_eager and (edits := outlining.with_jit(subject, proposal)):
                caveat = f"{proposal.caveat} {outlining.CAVEAT}".lstrip()
                yield rule, dataclasses.replace(proposal, edits=tuple(edits), caveat=caveat)


def of_run(parts: Sequence[SearchedProgram]) -> list[Prospect]:
    """The proposals that could gain enough, the most promising first, and those that are not about time last."""
    merged: dict[object, tuple[Rule, Proposal, float]] = {}
    for part in parts:
        # A line that runs several times, as in a helper, gives one proposal for all of them.
        for rule, new in proposals(part):
            _, first, saving = merged.get((rule.name, new.edits), (rule, new, 0.0))
            merged[rule.name, new.edits] = rule, first, saving + (new.saving or 0.0) * part.record.stretch.repeats
    if not merged:
        return []
    total = sum(part.seconds * part.record.stretch.repeats for part in parts) + parts[0].recompiling
    least = _LEAST_SHARE_WHEN_TUNING if parts[0].is_tuning else _LEAST_SHARE
    found = []
    for rule, proposal, saving in merged.values():
        share = saving / max(total, 1e-12)
        is_worth_timing = share >= least and saving >= LEAST_SAVING["time"] / 2
        if aims := tuple(aim for aim in proposal.aims if aim != "time" or is_worth_timing or proposal.saving is None):
            found.append(Prospect(rule, dataclasses.replace(proposal, aims=aims), saving, share))
    return sorted(found, key=lambda prospect: -prospect.share)
