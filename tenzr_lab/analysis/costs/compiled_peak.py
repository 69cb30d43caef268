"""What fills the memory of a compiled program: its buffer assignment, in the names and lines of the user's code."""

import dataclasses
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tenzr_lab import memos
from tenzr_lab.analysis.costs import live
from tenzr_lab.analysis.costs.live import KINDS, LiveArray, Moment, Peak
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import buffers, hlo, recompiling
from tenzr_lab.analysis.stages.origins import Origin, Origins
from tenzr_lab.compat import sources
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator, Sites
from tenzr_lab.program.source import Source

_VIEWS = ("bitcast", "reshape")


class Usage(NamedTuple):
    """The memory that one call of a compiled program uses on one device."""

    peak: Peak
    moments: Sequence[Moment]
    temporary: int
    """The bytes that are reserved for temporaries."""

    def temporaries(self, devices: int = 1) -> Peak:
        """The part of the peak that is neither input nor output, on so many devices."""
        inside = [array for array in self.peak.arrays if array.kind in (live.RESIDUAL, live.TEMPORARY)]
        return Peak(self.temporary * devices, inside * devices if self.temporary else [], self.peak.source)

    def with_lines(self, new: Mapping[Source | None, Source | None]) -> "Usage":
        found = [dataclasses.replace(array, source=new.get(array.source, array.source)) for array in self.peak.arrays]
        moments = [moment._replace(source=new.get(moment.source, moment.source)) for moment in self.moments]
        peak = Peak(self.peak.bytes, found, new.get(self.peak.source, self.peak.source))
        return Usage(peak, moments, self.temporary)


def of_part(part: Part, *, may_compile: bool) -> Usage | None:
    """The usage of a part's executable. None if its compiler does not say, or only in a dump that may not be made."""
    assert part.executable is not None
    if (assignment := buffers.of_compiled(part.executable.compiled)) is not None:
        return of_assignment(part.program, assignment, part.executable.sites)
    dumped = recompiling.dump_of(part, may_compile=may_compile)
    if dumped is None or (assignment := buffers.of_dump(dumped.files)) is None:
        return None
    return of_assignment(part.program, assignment, dumped.sites)


def of_assignment(program: Program, assignment: buffers.Assignment, sites: Sites) -> Usage:
    """An assignment in a program's names and lines. A cell that hits with the same names reuses the last answer."""
    naming, lines, last = _naming(program), [op.source for op in program.ops], _last_answer(assignment)
    for old_naming, old_lines, usage in last:
        if old_naming == naming:
            return usage.with_lines(dict(zip(old_lines, lines, strict=True)))
    usage = _usage(program, assignment, Locator(sites, program.ops))
    last[:] = [(naming, lines, usage)]
    return usage


@memos.by_identity
def _last_answer(assignment: buffers.Assignment) -> list[tuple[object, list[Source | None], Usage]]:
    """Holds the last usage computed, for reuse on a hit, with its program's `_naming` and top-level lines."""
    return []


def _naming(program: Program) -> object:
    """All that a usage takes from a program, except for the name of the cell's file, which an edit changes."""
    names = [value.name for value in (*program.inputs, *program.outputs)]
    places = [
        (
            sources.outside_frames(op.traceback, inside_trace=False),
            op.name_stack,
            [*map(weakref.ref, op.operator.bodies)],
        )
        for op in program.ops
    ]
    return names, places


def _usage(program: Program, assignment: buffers.Assignment, locator: Locator) -> Usage:
    steps, origins = assignment.steps, Origins(assignment.module, locator, program.ops, program.inputs)
    describe = _Describer(program, assignment, origins)
    spans = [(start, end, describe(buffer)) for start, end, buffer in _spans(assignment.buffers)]
    changes = {kind: [0] * (len(steps) + 1) for kind in KINDS}
    for start, end, array in spans:
        changes[array.kind][start] += array.bytes
        changes[array.kind][end + 1] -= array.bytes
    held = list(zip(*(itertools.accumulate(changes[kind]) for kind in KINDS), strict=True))
    running = [index for index, step in enumerate(steps) if step.is_kernel] or [len(steps) - 1]
    moments = {i: Moment(steps[i].name, origins.of(steps[i])[0].source, held[i]) for i in running}
    # Of equally full moments, take the one with the fewest bytes of outputs, which may only be reserved.
    fullest = max(running, key=lambda i: (sum(held[i]), -held[i][KINDS.index(live.OUTPUT)]))
    alive = live.largest_first(array for start, end, array in spans if start <= fullest <= end)
    peak = Peak(float(assignment.total), alive, moments[fullest].source)
    return Usage(peak, list(moments.values()), assignment.temporary)


def _spans(found: Sequence[buffers.Buffer]) -> Iterator[tuple[int, int, buffers.Buffer]]:
    """The first and last step of each stretch in which a buffer takes up memory."""
    tenants = defaultdict(list)
    for buffer in found:
        tenants[buffer.allocation].append(buffer)
        yield buffer.start, buffer.end, buffer
    # An output's memory is taken for the whole call, though XLA may lend it to temporaries until it is written.
    for output in (buffer for buffer in found if buffer.is_output):
        free_from = 0
        for tenant in sorted(tenants[output.allocation], key=lambda buffer: buffer.start):
            if free_from < tenant.start:
                yield free_from, tenant.start - 1, output
            free_from = max(free_from, tenant.end + 1)


class _Describer:
    """Gives a buffer its kind, its name and its line."""

    def __init__(self, program: Program, assignment: buffers.Assignment, origins: Origins) -> None:
        module = self._module = assignment.module
        self._origins, self._steps = origins, assignment.steps
        # JAX passes the arrays that a function closes over before the program's own inputs, so match from the end.
        inputs = zip(module.parameters[::-1], program.inputs[::-1], strict=False)
        outputs = zip(module.results(module.steps_in(module.entry))[::-1], program.outputs[::-1], strict=False)
        self._inputs = {step.name: value for step, value in inputs}
        self._outputs = {module.skip_back(step, _VIEWS).name: value.name for step, value in outputs}
        self._first_use = {atom: op.source for op in program.ops[::-1] for atom in op.inputs}

    def __call__(self, buffer: buffers.Buffer) -> LiveArray:
        writer = buffer.writer
        size = buffer.bytes, buffer.array.shape, re.sub("^s", "i", buffer.array.dtype).replace("pred", "bool")
        if (value := self._inputs.get(writer.name)) is not None:
            owner = self._origins.graph.owner(value)
            return LiveArray(*size, live.INPUT, self._first_use.get(value), value.name, owner)
        origin = self._origin(writer, buffer.position)
        if writer.opcode in ("constant", "parameter"):
            kind = live.CONSTANT
        elif buffer.is_output:
            kind = live.OUTPUT
        elif not origin.is_backward and self._origins.of(self._steps[buffer.end])[0].is_backward:
            kind = live.RESIDUAL
        else:
            kind = live.TEMPORARY
        name = self._outputs.get(writer.name, "") if buffer.is_output else ""
        return LiveArray(*size, kind, origin.source, name, "" if origin.source is None else origin.function)

    def _origin(self, writer: hlo.Instruction, position: int) -> Origin:
        """The origin of one of a kernel's results. An array that a loop stacks belongs to the line of each slice."""
        module = self._module
        inside = module.steps_in(*writer.called) if writer.opcode == "fusion" else []
        results = module.results(inside or [writer])
        root = module.skip_back(results[position if len(results) > 1 else 0], _VIEWS)
        if root.opcode == "dynamic-update-slice" and "/while/body/" in root.scope:
            stored = module.skip_back(module.operands(root)[1], _VIEWS)
            if inside and stored.parameter is not None:
                stored = module.skip_back(module.operands(writer)[stored.parameter], _VIEWS)
            if stored.opcode == "get-tuple-element":
                stored = module.operands(stored)[0]
            root = stored if stored.is_kernel else root
        return self._origins.of(root if root.scope and root.is_kernel else writer)[0]
