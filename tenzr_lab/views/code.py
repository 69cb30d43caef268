"""The view of each kernel's generated code."""

from collections.abc import Sequence

from tenzr_lab import units
from tenzr_lab.analysis.explorer.code import STAGES, KernelCode, MachineCode
from tenzr_lab.views.page import CodeLine, Content, Links, Section, Table, label

_MAX_KERNELS = 50
_MAX_LINES = 5000
"""The most lines of one stage, for all kernels together."""


def content(found: MachineCode, links: Links) -> Content:
    shown = found.kernels[:_MAX_KERNELS]
    rows = [(kernel.name, units.listing([*map(label, kernel.sources)], 4), _remarks(kernel)) for kernel in shown]
    tints = [links.all(kernel.sources) for kernel in shown]
    sections = [Section(STAGES[stage], _listing(shown, stage, links), stage=stage) for stage in found.stages]
    calls = " and ".join(f'report.code("{stage}")' for stage in found.stages)
    caption = f"The code that XLA generated for {found.device}. All of it is in {calls}."
    if len(found.kernels) > len(shown):
        caption += f" The last {units.count(len(found.kernels) - len(shown), 'kernel')} are left out here."
    return Content(caption, tables=[Table(("kernel", "source", "code"), rows, 3, tints)], sections=sections)


def _remarks(kernel: KernelCode) -> str:
    return "; ".join(filter(None, [f"vector width: {kernel.vector}" if kernel.vector else "", kernel.remark]))


def _listing(kernels: Sequence[KernelCode], stage: str, links: Links) -> Content:
    """Each kernel's code under its name, which is linked to all of its source lines."""
    lines, most = list[CodeLine](), _MAX_LINES // max(1, len(kernels))
    for kernel in kernels:
        text = kernel.texts.get(stage, "").expandtabs(4).splitlines()
        if len(text) > most:
            text[most:] = [f"… and {units.count(len(text) - most, 'more line')}"]
        lines.append(
            CodeLine([("op", kernel.name, ""), ("type", f"  {_remarks(kernel)}", "")], "", links.all(kernel.sources))
        )
        lines += [CodeLine([("", units.clip(line, 200), "")]) for line in (*text, "")]
    return Content(listing=lines)
