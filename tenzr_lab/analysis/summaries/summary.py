"""A program as plain data, which is what a saved report keeps of it, and what diffs and budgets read.

These classes are part of the saved format (`docs/saving.md`), so a new field needs a default. None means unknown.
"""

import dataclasses
import functools
import math
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import jax
import msgspec

from tenzr_lab.analysis.costs import kernel_work
from tenzr_lab.analysis.costs.counts import counts
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, listing, sharding
from tenzr_lab.analysis.stages.origins import Origins
from tenzr_lab.compat import versions
from tenzr_lab.notes import Note
from tenzr_lab.program import text
from tenzr_lab.program.ir import Op, all_ops, count_ops, digest
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source
from tenzr_lab.version import VERSION

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e60)]
Count = Annotated[int, msgspec.Meta(ge=0)]
STAGES = ("program", "stablehlo", "hlo")


@dataclasses.dataclass(frozen=True)
class LineFigures:
    """One source line's share of a program's figures. A kernel counts for each line that it fuses."""

    file: str
    """The file's name without its folder; empty for a cell."""
    line: int
    source: str
    figures: dict[str, Amount]


@dataclasses.dataclass(frozen=True)
class LineTime:
    """A profile's time for the lines with one text."""

    source: str
    seconds: Amount
    spread_s: Amount | None


@dataclasses.dataclass(frozen=True)
class CompiledLoop:
    """A line of the user's that runs a `scan`, a `fori_loop` or a `while_loop`."""

    file: str
    line: int
    source: str
    rounds: Count | None
    """The rounds of the line's longest loop; None if they depend on values."""


@dataclasses.dataclass(frozen=True)
class Summary:
    """One program: its identity, its figures and, if they were asked for, its listings."""

    key: str
    signature: str
    compiler: str
    device: str
    figures: dict[str, Count | Amount | None]
    is_spread: bool = False
    """Whether the program runs on several devices."""
    lines: tuple[LineFigures, ...] = ()
    """The source lines, in order of first use."""
    jit_s: Amount | None = None
    jit_iqr_s: Amount | None = None
    line_times: tuple[LineTime, ...] | None = None
    source: tuple[str, ...] = ()
    input_names: tuple[str, ...] = ()
    result_names: tuple[str, ...] = ()
    """The names of each op's results in the program's listing."""
    listings: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    @property
    def loop_headers(self) -> list[str]:
        """The lines of the source that start a Python loop."""
        return [line.strip() for line in self.source if line.lstrip().startswith(("for ", "while "))]


def known(value: float | None) -> float | None:
    """None in place of NaN and infinity, which JSON lacks."""
    return value if value is not None and math.isfinite(value) else None


def of_part(part: Part, stages: Iterable[str] = (), *, by_line: bool = False) -> Summary:
    """Summarise a part, with a listing for each of the `stages` that it has, and with `by_line` each line's share."""
    program, executable, counted = part.program, part.executable, counts(part)
    has = {"program": True, "stablehlo": executable is not None, "hlo": bool(part.hlo)}
    labels = text.labels(program.inputs, program.ops)
    is_on_one_device = counted.collectives is None and executable is not None
    figures = {
        "ops": counted.ops,
        "kernels": counted.kernels,
        "collectives": 0 if is_on_one_device else counted.collectives,
        "flops": known(counted.flops),
        "traffic_bytes": counted.traffic and known(counted.traffic[1]),
        "unfused_traffic_bytes": counted.traffic and known(counted.traffic[0]),
        "peak_bytes": known(counted.peak),
        "library_bytes": counted.library_bytes,
    }
    return Summary(
        key=program.key,
        signature=program.signature,
        compiler="" if executable is None else executable.compiler,
        device="" if executable is None else executable.compiled.device,
        figures={name: None if value is None else round(value) for name, value in figures.items()},
        is_spread=counted.collectives is not None,
        lines=_by_line(part) if by_line else (),
        jit_s=None if part.row is None else known(part.row.jit_s),
        jit_iqr_s=None if part.row is None else known(part.row.jit_iqr_s),
        line_times=_line_times(part),
        source=tuple(line.text for block in listing.source_blocks(part) for line in block.lines),
        input_names=tuple(value.name for value in program.inputs),
        result_names=tuple(labels[value] for op in program.ops for value in op.outputs),
        listings={s: tuple(line.text for line in listing.of_stage(s, part).lines) for s in stages if has[s]},
    )


def compiled_loops(part: Part) -> list[CompiledLoop]:
    lengths: dict[tuple[Source, str], list[int]] = defaultdict(list)
    for op in all_ops(part.program.ops):
        if op.source is not None and (name := op.primitive) in ("scan", "while"):
            lengths[op.source, name].append(int(op.call.params.get("length", 0)))
    return [
        CompiledLoop(_file_name(at), at.line, at.text, max(found) if name == "scan" else None)
        for (at, name), found in lengths.items()
    ]


def is_cells_file(file: str) -> bool:
    """Whether this is the made-up file name of a notebook's cell."""
    return "ipykernel_" in file or file.startswith("<")


def _file_name(at: Source) -> str:
    return "" if is_cells_file(at.file) else os.path.basename(at.file)


def place_text(file: str, line: int) -> str:
    """`model.py:3`, or in a cell `line 3`."""
    return f"{file}:{line}" if file else f"line {line}"


def _line_times(part: Part) -> tuple[LineTime, ...] | None:
    if (profile := part.results.get("profile")) is None:
        return None
    return tuple(
        LineTime(
            spot.origin.source.text if spot.origin.source else "", spot.seconds, known(spot.spread * profile.seconds)
        )
        for spot in profile.totals(lambda origin: origin.source.text if origin.source else "")
    )


def _by_line(part: Part) -> tuple[LineFigures, ...]:
    """Each line's share of the figures. A kernel's traffic is shared equally among the lines that it fuses."""
    shares: dict[tuple[str, int], dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def share(figure: str, amount: float, among: Iterable[Source | None]) -> None:
        places = {(each.file, each.line) for each in among if each is not None}
        for place in places if amount > 0 else ():
            shares[place][figure] += amount / len(places)

    def share_ops(ops: Sequence[Op], outer: Source | None) -> None:
        for op in ops:
            inner = [each for body in op.operator.bodies for each in body.ops]
            share("ops", count_ops([op]) - count_ops(inner), [op.source or outer])
            share_ops(inner, op.source or outer)

    share_ops(part.program.ops, None)
    if part.executable is not None and (module := hlo.of_executable(part.executable)).entry:
        origins = Origins(module, Locator(part.executable.sites, part.program.ops), part.program.ops)
        for kernel in (step for step in module.scheduled() if step.is_kernel):
            runs = module.launches[kernel.name] * module.devices
            steps = [step for step in module.inside(kernel) if step.is_kernel] if kernel.opcode == "fusion" else []
            lines = {step.name: [origin.source for origin in origins.of(step)] for step in steps or [kernel]}
            fused = [line for found in lines.values() for line in found]
            share("kernels", len({(line.file, line.line) for line in fused if line}), fused)
            share("traffic_bytes", kernel_work.of_kernel(module, kernel).bytes * runs, fused)
            for step in steps or [kernel]:
                share("flops", kernel_work.flops_of(module, step) * runs, lines[step.name])
        for collective in sharding.collectives(part.program, part.executable):
            share("collectives", 1, [collective.source])
    if (memory := part.results.get("memory")) is not None:
        for array in memory.compiled.arrays:
            share("peak_bytes", array.bytes, [array.source] if array.kind != "input" else [])
    return tuple(
        LineFigures(
            _file_name(each),
            each.line,
            each.text,
            {figure: round(amount, 2) for figure, amount in shares[each.file, each.line].items()},
        )
        for each in listing.source_lines(part)
    )


def why_incomplete(notes: Iterable[Note]) -> str:
    """The note that says which array work is in no program; empty if there is none."""
    return next((str(note) for note in notes if note.fields.get("leaves_work_out")), "")


@dataclasses.dataclass(frozen=True)
class Environment:
    """Where a report was made."""

    versions: Mapping[str, str]
    machine: Mapping[str, str | int]

    def differences(self, other: "Environment") -> list[str]:
        """How this JAX differs from that of another environment, in phrases such as `jax 0.10.2, not 0.12.2`."""
        found = {self.versions.get(name, "unknown"): name for name in ("jaxlib", "jax")}
        return [
            f"{name} {version}, not {other.versions.get(name, 'unknown')}"
            for version, name in found.items()
            if version != other.versions.get(name)
        ]

    @property
    def processor(self) -> str:
        return f"{self.machine.get('processor') or 'an unknown processor'} with {self.machine.get('cores')} cores"


def this_environment() -> Environment:
    packages = {"tenzr_lab": VERSION, "jax": jax.__version__, "jaxlib": versions.JAXLIB}
    machine: dict[str, str | int] = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count() or 0,
        "host": digest(platform.node())[:8],
    }
    return Environment({**packages, "python": platform.python_version()}, machine)


@functools.cache
def _processor() -> str:
    """The processor's model. On Linux, `platform.processor()` is empty or gives only the architecture."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text(errors="replace")) if info.exists() else None
    return model[1] if model else platform.processor()
