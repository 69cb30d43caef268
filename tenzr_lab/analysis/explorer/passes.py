"""The compiler's passes that changed a program, each with its diff."""

import dataclasses

from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import diffs, hlo, listing, recompiling
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.program.program import Program


@dataclasses.dataclass(frozen=True, repr=False)
class Pass:
    """One compiler pass, and what it did to the module."""

    name: str
    text: str
    """The whole module after it, as the compiler printed it."""
    ops_before: int
    ops: int
    diff: str
    """The lines that it changed, with metadata and renumbering left out."""

    def __repr__(self) -> str:
        return f"<Pass {self.name}: {self.ops_before} → {self.ops} ops>"


def compiler_passes(part: Part) -> tuple[Pass, ...]:
    """The passes that changed more than names and metadata. They take another compile."""
    dumps = recompiling.once(None, "passes", part.program, part.choice, _dump_each_pass)
    found, before, ops_before = [], None, 0
    for name, text in waiting.result_of(dumps):
        module = hlo.parse(text)
        after = [line.text for line in listing.of_hlo(module, part.program, None)]
        ops = sum(step.parameter is None for body in module.computations.values() for step in body)
        if before is not None and before != after and (changes := diffs.of_listings(before, after)):
            found.append(Pass(name, text, ops_before, ops, "\n".join(diffs.unified(changes))))
        before, ops_before = after, ops
    return tuple(found)


def _dump_each_pass(program: Program, choice: CompilerChoice) -> list[tuple[str, str]]:
    """The module as it arrived and after each pass, with the pass's name."""
    return choice.start(program)[0].passes()
