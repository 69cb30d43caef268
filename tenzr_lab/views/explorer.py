"""The views of a program's stages: listings, graphs, fusion and passes."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from tenzr_lab import units
from tenzr_lab.analysis import flow, folding, fusion, hlo, listing, memory
from tenzr_lab.analysis.passes import Pass
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.errors import TenzrError
from tenzr_lab.program.ir import count_ops
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator
from tenzr_lab.views import code, layout, links
from tenzr_lab.views.page import Content, Part, Table

TITLES = {"program": "Program", "stablehlo": "StableHLO", "hlo": "Optimised HLO"}
FOLD_PAST = 80
_MAX_PARTS = 8
_PART_NODES = 40
_MAX_KERNELS = 50
_MAX_DIFF_LINES = 2000


@dataclasses.dataclass(frozen=True)
class Explorer:
    program: Program
    executable: Executable | None = None

    @functools.cached_property
    def links(self) -> links.Links:
        return links.Links(self.program.ops)

    @property
    def _is_small(self) -> bool:
        # One call to `jax.random` can lower to hundreds of lines, which a small cell's report has no room for.
        return count_ops(self.program.ops) < 100

    def source(self) -> Content:
        return code.of_sources(self.links)

    def code(self, stage: str) -> Content:
        lines = listing.of_stage(stage, self.program, self.executable)
        return code.content(lines, self.links, f"report.{stage}", 100 if self._is_small else 600)

    def graphs(self) -> Content:
        """The program's, with the later stages' folded under it."""
        has_hlo = self.executable is not None and bool(self.executable.compiled.optimised_text())
        stages = ["program", "stablehlo", "hlo"][: 1 + (self.executable is not None) + has_hlo]
        pool = ThreadPoolExecutor(len(stages), "tenzr-layout")  # Each mostly waits for its own Graphviz.
        try:
            first, *rest = pool.map(self.graph, stages)
        finally:
            pool.shutdown(wait=False)
        later = [Part(TITLES[stage], content) for stage, content in zip(stages[1:], rest, strict=True)]
        return dataclasses.replace(first, parts=[*first.parts, *later])

    def graph(self, stage: str) -> Content:
        from tenzr_lab.views.graph import draw

        nodes, call = flow.of_stage(stage, self.program, self.executable), f"report.graph({stage!r}"
        is_whole = len(nodes) <= (FOLD_PAST if stage == "program" or not self._is_small else FOLD_PAST // 2)
        lines = {} if is_whole or stage != "program" else dict([*folding.by_line(nodes).items()][:_MAX_PARTS])
        graphs = [
            nodes if is_whole else folding.fold(nodes),
            *(folding.part(nodes, i, _PART_NODES) for i in lines.values()),
        ]
        try:
            whole, *pictures = layout.svgs([draw(graph, self.links).source for graph in graphs])
        except TenzrError as error:
            return Content(f"Not drawn: {error}. {call}).source has the DOT text.", is_failure=True)
        parts = []
        for (source, indices), picture in zip(lines.items(), pictures, strict=True):
            cut = f"The first {_PART_NODES} of its {len(indices):,} ops." if len(indices) > _PART_NODES else ""
            parts.append(Part(f"{source}: {units.clip(source.text, 70)}", Content(cut, svg=picture, is_graph=True)))
        caption = f"{call}).export(path) writes it as SVG or DOT."
        if not is_whole:
            opening = f"{call}, part=…) opens a line or a function, and fold=False draws all."
            caption = f"{len(nodes):,} nodes, folded by source line. {opening}"
        return Content(caption, svg=whole, is_graph=True, parts=parts)

    def fusion(self) -> Content:
        assert self.executable is not None
        module = hlo.of_executable(self.executable)
        kernels = fusion.kernels(module, Locator(self.executable.sites, self.program.ops))
        rows = [
            (
                units.clip(kernel.name, 40),
                units.clip(kernel.type, 40),
                units.listing([f"{name} ×{n}" if n > 1 else name for name, n in Counter(kernel.ops).items()], 10)
                or "(unknown)",
                units.listing([*map(links.label, kernel.sources)], 4),
            )
            for kernel in kernels[:_MAX_KERNELS]
        ]
        tints = [[*filter(None, map(self.links.of, kernel.sources))] for kernel in kernels[:_MAX_KERNELS]]
        traffic = "XLA cannot estimate this program's memory traffic."
        if (estimates := memory.traffic(self.executable)) is not None:
            before, after = map(units.size, estimates)
            traffic = f"XLA estimates {before} of memory traffic with each op on its own, and {after} as compiled."
        cut = (
            f" The last {len(kernels) - len(rows):,} kernels are left out; report.hlo has all."
            if len(kernels) > len(rows)
            else ""
        )
        where = f"This is jax {jax.__version__} on {self.executable.compiled.device}; others fuse differently."
        return Content(f"{traffic} {where}{cut}", tables=[Table(("kernel", "result", "ops", "source"), rows, 4, tints)])


def passes(found: Sequence[Pass]) -> Content:
    most = max(20, _MAX_DIFF_LINES // max(1, len(found)))
    parts = [
        Part(
            f"{step.name}: {step.ops_before:,} → {units.count(step.ops, 'op')}",
            Content(listing=code.of_diff(step.diff.splitlines(), most)),
        )
        for step in found[: _MAX_DIFF_LINES // 20]
    ]
    return Content(
        f"{units.count(len(found), 'pass')} changed the module. report.passes() has each whole.", parts=parts
    )
