"""The views of a program's stages: source, listings, fusion and passes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from tenzr_lab import units
from tenzr_lab.analysis.explorer.fusion import Fusion
from tenzr_lab.analysis.stages.listing import Line, Listing, SourceBlock
from tenzr_lab.views import glossary
from tenzr_lab.views.page import DIFF_KINDS, CodeLine, Content, Link, Links, Piece, Section, Table, label

if TYPE_CHECKING:
    from tenzr_lab.analysis.explorer.passes import Pass

_MAX_WIDTH = 400
_MAX_LINES = 5000
_MAX_KERNELS = 50
_MAX_DIFF_LINES, _LEAST_LINES_PER_PASS = 2000, 20  # The passes share the lines.
# The op is the first word after `=`, and in HLO after the result's type.
_OP = re.compile(r'( = (?:\([^=]*?\) |\w+\[\S* )?"?(?:stablehlo\.|func\.|chlo\.)?)([a-z][\w-]*)(?=[ ("])')
_TYPE = re.compile(r"(tensor<[^ ]*>|\b(?:[a-z]++[0-9]\w*+|pred|bool|key<\w+>)\[[0-9,]*\])")


def listing(listing: Listing, links: Links) -> Content:
    lines = listing.lines
    cut = f"The last {units.count(len(lines) - _MAX_LINES, 'line')} are left out. " if len(lines) > _MAX_LINES else ""
    # Thousands of lines share a few sources, and an id is quicker to hash than a source.
    sources = {id(line.source): line.source for line in lines if line.source is not None}
    marks = {key: (label(source), links.all([source])) for key, source in sources.items()}
    shown = [_line(line, *marks.get(id(line.source), ("", []))) for line in lines[:_MAX_LINES]]
    return Content(f"{cut}print(report.{listing.stage}) shows all, unedited.", listing=shown)


def _line(line: Line, gutter: str, links: Sequence[Link]) -> CodeLine:
    return CodeLine(pieces(units.clip(line.text, _MAX_WIDTH)), gutter, links)


def pieces(text: str) -> list[Piece]:
    """A line of a listing, with its op and its types marked."""
    if (op := _OP.search(text)) is None:
        return _typed(text)
    meaning = glossary.ops().get(op[2].replace("-", "_"), "")
    return [*_typed(text[: op.end(1)]), ("op", op[2], meaning), *_typed(text[op.end() :])]


def _typed(text: str) -> list[Piece]:
    if "[" not in text and "<" not in text:
        return [("", text, "")] if text else []
    return [("type" if index % 2 else "", part, "") for index, part in enumerate(_TYPE.split(text)) if part]


def source(blocks: Sequence[SourceBlock], links: Links) -> Content:
    lines: list[CodeLine] = []
    for block in blocks:
        if lines:
            lines.append(CodeLine([]))
        if block.title:
            lines.append(CodeLine([("op", block.title, "")]))
        lines += [
            CodeLine([("", units.clip(s.text, _MAX_WIDTH), "")], str(s.line), links.all([s])) for s in block.lines
        ]
    return Content(listing=lines[:_MAX_LINES])


def _of_diff(lines: Sequence[str], most: int) -> list[CodeLine]:
    """A diff as coloured code. Each line starts with `-`, `+` or a space."""
    shown = [CodeLine([(DIFF_KINDS.get(line[:1], ""), units.clip(line, _MAX_WIDTH), "")]) for line in lines[:most]]
    rest = [CodeLine([("", f"… and {units.count(len(lines) - most, 'more line')}", "")])] if len(lines) > most else []
    return shown + rest


def passes(found: Sequence[Pass]) -> Content:
    most = max(_LEAST_LINES_PER_PASS, _MAX_DIFF_LINES // max(1, len(found)))
    sections = [
        Section(
            f"{step.name}: {step.ops_before:,} → {units.count(step.ops, 'op')}",
            Content(listing=_of_diff(step.diff.splitlines(), most)),
        )
        for step in found[: _MAX_DIFF_LINES // _LEAST_LINES_PER_PASS]
    ]
    return Content(
        f"{units.count(len(found), 'pass')} changed the module. report.passes() has each whole.", sections=sections
    )


def fusion(found: Fusion, links: Links) -> Content:
    shown = found.kernels[:_MAX_KERNELS]
    rows = [
        (
            kernel.name,
            units.clip(kernel.type, 40),
            units.listing([f"{name} ×{n}" if n > 1 else name for name, n in Counter(kernel.ops).items()], 10)
            or "(added by XLA)",
            units.listing([*map(label, kernel.sources)], 4),
        )
        for kernel in shown
    ]
    tints = [links.all(kernel.sources) for kernel in shown]
    caption = "The memory traffic is unknown: how often some kernels run depends on the values."
    if found.traffic is not None:
        before, after = map(units.size, found.traffic)
        everywhere = ", on all devices" if found.devices > 1 else ""
        caption = f"The memory traffic is {before} with each op on its own, and {after} as compiled{everywhere}."
    caption += f" This is jax {jax.__version__} on {found.device}; others fuse differently."
    if len(found.kernels) > len(shown):
        caption += f" The last {len(found.kernels) - len(shown):,} kernels are left out; report.hlo has all."
    return Content(caption, tables=[Table(("kernel", "result", "ops", "source"), rows, 4, tints)])
