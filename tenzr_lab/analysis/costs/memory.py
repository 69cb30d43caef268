"""What fills the memory: in the compiled program, and in the code as it ran."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tenzr_lab import compilers, memos, units
from tenzr_lab.analysis.costs import counts
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import buffers, dump, hlo, recompiling
from tenzr_lab.analysis.stages.origins import Origin, Origins
from tenzr_lab.cache import borrowing
from tenzr_lab.capture import lifetimes
from tenzr_lab.capture.lifetimes import Lifetimes
from tenzr_lab.compat import arrays, jaxprs, profiling, settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.protocol import Compiled, CompilerChoice
from tenzr_lab.errors import TenzrError
from tenzr_lab.program.ir import Op, Value
from tenzr_lab.program.program import Program, assemble
from tenzr_lab.program.sites import Locator, Sites
from tenzr_lab.program.source import Source

if TYPE_CHECKING:
    import pandas as pd

KINDS = INPUT, CONSTANT, OUTPUT, RESIDUAL, TEMPORARY = (
    "input",
    "constant",
    "output",
    "kept for the backward pass",
    "temporary",
)
_MAX_COMPILES = 6
_TOLERANCE = 1.05  # A call is not looked into if its temporaries could raise the peak by no more than this factor.


@dataclasses.dataclass(frozen=True)
class LiveArray:
    """An array in memory."""

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    kind: str
    source: Source | None = None
    name: str = ""
    """For an input or an output, the user's name for it."""
    function: str = ""
    """The function or module that made it."""

    @property
    def type(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Moment(NamedTuple):
    """What is in memory while one kernel runs."""

    kernel: str
    source: Source | None
    by_kind: tuple[int, ...]
    """The bytes of each of `KINDS`."""


@dataclasses.dataclass(frozen=True)
class Peak:
    bytes: float = math.nan
    arrays: Sequence[LiveArray] = ()
    """Largest first."""
    source: Source | None = None
    """The line that was running."""


@dataclasses.dataclass(frozen=True, repr=False)
class Memory:
    """What `report.memory` is. Figures of the compiled program are for one device."""

    compiled: Peak
    moments: Sequence[Moment]
    eager: Peak
    is_observed: bool
    """Whether the eager peak comes from watching the code run, or else from the order of its ops."""
    is_whole: bool
    """Whether the eager peak covers all of the code, and the temporaries of every call that could raise it."""
    devices: int = 1
    in_library: LiveArray | None = None
    """A large array inside a library's kernel, which the compiled peak leaves out."""
    is_asked_for: bool = True
    """If not, it has only what needed no compile."""
    is_of_a_part: bool = False
    """Whether the compiled program is only one part of the code that ran, such as one round of a loop."""

    @property
    def peak_bytes(self) -> float:
        """What the compiled program reserves for one call; NaN if its compiler does not say."""
        return self.compiled.bytes

    @property
    def eager_peak_bytes(self) -> float:
        """The most that the code's arrays held at once, running one call at a time."""
        return self.eager.bytes

    @property
    def at_peak(self) -> pd.DataFrame:
        """The arrays in memory at the compiled program's fullest moment, largest first."""
        return _to_frame(self.compiled.arrays)

    @property
    def eager_at_peak(self) -> pd.DataFrame:
        """The same for the code as it ran."""
        return _to_frame(self.eager.arrays)

    @property
    def timeline(self) -> pd.DataFrame:
        """A row per kernel, in order, with the bytes in memory while it runs: in all, and of each kind."""
        import pandas as pd

        rows = [(m.kernel, sum(m.by_kind), *m.by_kind, *_place(m.source)) for m in self.moments]
        return pd.DataFrame(rows, columns=["kernel", "bytes", *KINDS, "line", "source"]).astype({"line": "Int64"})

    def __repr__(self) -> str:
        return f"<Memory: peak {units.size(self.peak_bytes)} compiled, {units.size(self.eager_peak_bytes)} eager>"


def _place(source: Source | None) -> tuple[int | None, str]:
    return (None, "") if source is None else (source.line, source.text)


def _to_frame(found: Iterable[LiveArray]) -> pd.DataFrame:
    import pandas as pd

    rows = [(a.bytes, a.shape, a.dtype, a.kind, *_place(a.source), a.name, a.function) for a in found]
    columns = ["bytes", "shape", "dtype", "kind", "line", "source", "name", "function"]
    return pd.DataFrame(rows, columns=columns).astype({"line": "Int64"})


def _largest_first(found: Iterable[LiveArray]) -> list[LiveArray]:
    return sorted(found, key=lambda array: -array.bytes)


def alike(found: Sequence[LiveArray]) -> list[tuple[LiveArray, int]]:
    """Arrays that differ only in their names, such as those of each layer, with their number. Largest in all first."""
    keys = [LiveArray(a.bytes, a.shape, a.dtype, a.kind, None if a.kind == INPUT else a.source) for a in found]
    first = dict(zip(keys[::-1], found[::-1], strict=True))
    return sorted(((first[key], n) for key, n in Counter(keys).items()), key=lambda pair: -pair[0].bytes * pair[1])


def preview(part: Part) -> tuple[Callable[[], Memory], str] | None:
    """How to analyse the part from what is compiled already, and a name for its lifetimes. None if that cannot be."""
    if part.donating_program is not None and not (
        part.is_compiled_donating or (part.row is not None and part.row.donates)
    ):
        return None
    return functools.partial(
        analyse, part, may_compile=False
    ), f"{part.donating_program is None} {_serial(*part.lifetimes)}"


_serials = itertools.count()


@memos.by_identity
def _serial(*histories: Lifetimes) -> int:
    return next(_serials)


def analyse(part: Part, *, may_compile: bool = True) -> Memory:
    sized = recompiling.as_donated(part)
    assert part.executable is not None and sized.executable is not None
    described = _of_part(part, sized, may_compile=may_compile)
    peak, moments = (Peak(), ()) if described is None else described[:2]
    if not math.isnan(reserved := counts.peak(sized.executable)):
        peak = dataclasses.replace(peak, bytes=reserved)
    module, calls = hlo.of_executable(part.executable), Calls(part.program.settings, part=part, may_compile=may_compile)
    if described is not None and _is_one_whole_call(part):
        calls.known[part.program.ops[0].operator.digest] = _temporaries(described, module.devices)
    histories = part.lifetimes or [lifetimes.of_program(sized.program)]
    eager, is_settled = as_it_ran(histories, calls)
    is_whole = is_settled and all(history.is_whole for history in histories)
    in_library = None
    if (step := counts.in_library_kernel(part.executable)) is not None:
        source = Origins(module, Locator(part.executable.sites, part.program.ops), part.program.ops).of(step)[0].source
        in_library = LiveArray(step.nbytes, step.arrays[0].shape, step.arrays[0].dtype, TEMPORARY, source)
    is_of_a_part = len(histories) > 1 or not histories[0].is_whole
    return Memory(
        peak, moments, eager, bool(part.lifetimes), is_whole, module.devices, in_library, may_compile, is_of_a_part
    )


def _is_one_whole_call(part: Part) -> bool:
    """Whether the executable does just what JAX does for the program's only op."""
    ops = part.program.ops
    return len(ops) == 1 and part.choice.label == ("xla", "") and set(ops[0].outputs) <= set(part.program.results)


# The compiled program.


class _Described(NamedTuple):
    """A buffer assignment, in the names and lines of one program."""

    peak: Peak
    moments: Sequence[Moment]
    temporary: int

    def with_lines(self, new: Mapping[Source | None, Source | None]) -> _Described:
        found = [dataclasses.replace(array, source=new.get(array.source, array.source)) for array in self.peak.arrays]
        moments = [moment._replace(source=new.get(moment.source, moment.source)) for moment in self.moments]
        peak = Peak(self.peak.bytes, found, new.get(self.peak.source, self.peak.source))
        return _Described(peak, moments, self.temporary)


@dataclasses.dataclass
class _Kept:
    """What was worked out for one compiled program, so that a hit in the cache does not work it out again."""

    assignment: buffers.Assignment | None
    sites: Sites
    last: tuple[object, list[Source | None], _Described] | None = None
    """The `_naming` of the last program that was described, the lines of its top-level ops, and the result."""


_kept: weakref.WeakKeyDictionary[Compiled, dict[object, _Kept]] = weakref.WeakKeyDictionary()


def _of_part(part: Part, sized: Part, *, may_compile: bool) -> _Described | None:
    assert part.executable is not None and sized.executable is not None
    executable = sized.executable

    def read() -> _Kept | None:
        if (assignment := buffers.of_compiled(executable.compiled)) is not None:
            return _Kept(assignment, executable.sites)
        if not may_compile:
            return None
        dumped = dump.of_part(sized)
        return _Kept(None, executable.sites) if dumped is None else _Kept(buffers.of_dump(dumped.files), dumped.sites)

    return _described(part.program, part, sized.program.convention.donated, read)


def _described(
    program: Program, within: Part | None, key: object, read: Callable[[], _Kept | None]
) -> _Described | None:
    """What `read` gives is kept for each `key`, for as long as the executable of `within` lives."""
    known = {} if within is None or within.executable is None else _kept.setdefault(within.executable.compiled, {})
    if (kept := known.get(key) or read()) is None:
        return None
    known[key] = kept
    if kept.assignment is None:
        return None
    naming, lines = _naming(program), [op.source for op in program.ops]
    if (last := kept.last) is not None and last[0] == naming:
        return last[2].with_lines(dict(zip(last[1], lines, strict=True)))
    described = _compiled(program, kept.assignment, Locator(kept.sites, program.ops))
    kept.last = naming, lines, described
    return described


def _naming(program: Program) -> object:
    """All that a description takes from a program, except for the cell's file, which an edit renames."""
    return [value.name for value in (*program.inputs, *program.outputs)], [
        (profiling.frames(op.traceback, inside_trace=False), op.name_stack, [*map(weakref.ref, op.operator.bodies)])
        for op in program.ops
    ]


def _compiled(program: Program, assignment: buffers.Assignment, locator: Locator) -> _Described:
    steps, origins = assignment.steps, Origins(assignment.module, locator, program.ops, program.inputs)
    described = _Describer(program, assignment.module, origins, steps)
    spans = [(buffer.start, buffer.end, described(buffer)) for buffer in assignment.buffers]
    # An output's memory is taken for the whole call, though XLA may lend it to temporaries until it is written.
    tenants = defaultdict(list)
    for buffer in assignment.buffers:
        tenants[buffer.allocation].append(buffer)
    for output in (buffer for buffer in assignment.buffers if buffer.is_output):
        free_from = 0
        for tenant in sorted(tenants[output.allocation], key=lambda buffer: buffer.start):
            if free_from < tenant.start:
                spans.append((free_from, tenant.start - 1, described(output)))
            free_from = max(free_from, tenant.end + 1)

    changes = {kind: [0] * (len(steps) + 1) for kind in KINDS}
    for start, end, array in spans:
        changes[array.kind][start] += array.bytes
        changes[array.kind][end + 1] -= array.bytes
    held = list(zip(*(itertools.accumulate(changes[kind]) for kind in KINDS), strict=True))
    running = [index for index, step in enumerate(steps) if step.is_kernel] or [len(steps) - 1]
    moments = {i: Moment(steps[i].name, origins.of(steps[i])[0].source, held[i]) for i in running}
    # Of equally full moments, the one at which the least is only set aside for outputs.
    fullest = max(running, key=lambda i: (sum(held[i]), -held[i][KINDS.index(OUTPUT)]))
    alive = _largest_first(array for start, end, array in spans if start <= fullest <= end)
    peak = Peak(float(assignment.total), alive, moments[fullest].source)
    return _Described(peak, list(moments.values()), assignment.temporary)


class _Describer:
    """Gives a buffer its kind, its name and its line."""

    def __init__(
        self, program: Program, module: hlo.HloModule, origins: Origins, steps: Sequence[hlo.Instruction]
    ) -> None:
        self._module, self._origins, self._steps = module, origins, steps
        entry = module.computations[module.entry]
        # JAX passes the arrays that a function closes over before the program's own inputs.
        parameters = sorted((step for step in entry if step.parameter is not None), key=lambda s: -(s.parameter or 0))
        self._inputs = {step.name: value for step, value in zip(parameters, program.inputs[::-1], strict=False)}
        self._first_use = {atom: op.source for op in program.ops[::-1] for atom in op.inputs}
        root = next(step for step in entry if step.is_root)
        results = module.operands(root) if root.opcode == "tuple" else [root]
        pairs = zip(results[::-1], program.outputs[::-1], strict=False)
        self._outputs = {self._through_views(step).name: value.name for step, value in pairs}

    def __call__(self, buffer: buffers.Buffer) -> LiveArray:
        writer = buffer.writer
        size = buffer.bytes, buffer.array.shape, re.sub("^s", "i", buffer.array.dtype).replace("pred", "bool")
        if (value := self._inputs.get(writer.name)) is not None:
            return LiveArray(*size, INPUT, self._first_use.get(value), value.name, self._origins.graph.owner(value))
        origin = self._origin(writer, buffer.position)
        if writer.opcode in ("constant", "parameter"):
            kind = CONSTANT
        elif buffer.is_output:
            kind = OUTPUT
        elif not origin.is_backward and self._origins.of(self._steps[buffer.end])[0].is_backward:
            kind = RESIDUAL
        else:
            kind = TEMPORARY
        name = self._outputs.get(writer.name, "") if buffer.is_output else ""
        return LiveArray(*size, kind, origin.source, name, "" if origin.source is None else origin.function)

    def _origin(self, writer: hlo.Instruction, position: int) -> Origin:
        """What a loop stacks belongs to the line that computes each slice, rather than to the loop."""
        module = self._module
        inside = module.computations.get(writer.called[0], ()) if writer.opcode == "fusion" else ()
        root = next((step for step in inside if step.is_root), writer)
        if root.opcode == "tuple":  # A kernel with several results.
            root = module.operands(root)[position]
        root = self._through_views(root)
        if root.opcode == "dynamic-update-slice" and "/while/body/" in root.scope:
            stored = self._through_views(module.operands(root)[1])
            if inside and stored.parameter is not None:
                stored = self._through_views(module.operands(writer)[stored.parameter])
            if stored.opcode == "get-tuple-element":
                stored = module.operands(stored)[0]
            root = stored if stored.is_kernel else root
        return self._origins.of(root if root.scope and root.is_kernel else writer)[0]

    def _through_views(self, step: hlo.Instruction) -> hlo.Instruction:
        while step.opcode in ("bitcast", "reshape") and step.operands:
            step = self._module.operands(step)[0]
        return step


# The code as it ran, one call at a time.


class Calls:
    """Finds the temporaries that a jitted call or a loop has while it runs, from an executable of that op alone."""

    def __init__(
        self,
        under: settings.Settings,
        seconds: float | None = None,
        part: Part | None = None,
        *,
        may_compile: bool = True,
    ) -> None:
        self._part, self._most = part, _MAX_COMPILES if may_compile else 0
        self._settings, self._start, self._seconds = under, time.perf_counter(), seconds
        self.known: dict[str, Peak | None] = {}

    def temporaries(self, op: Op) -> Peak | None:
        """None if there is no time left to find out, or the op cannot be compiled on its own."""
        if op.operator.digest not in self.known and len(self.known) < self._most:
            future = waiting.in_background(lambda: self._find(op))
            is_done = waiting.wait_for(future, self._start, self._seconds)
            self.known[op.operator.digest] = future.result() if is_done else None
        return self.known.get(op.operator.digest)

    def _find(self, op: Op) -> Peak | None:
        inputs = {atom: Value(f"arg{i}", atom.aval) for i, atom in enumerate(op.inputs) if isinstance(atom, Value)}
        program = assemble(inputs, [op], [(f"out{i}", value) for i, value in enumerate(op.outputs)], self._settings)
        if jaxprs.is_jitted_by_user(op.call):
            program = _as_jax_compiled(op, self._settings)
        within = self._part if program.is_portable else None  # Otherwise its key may be new each time.
        try:
            described = _described(program, within, program.key, lambda: _read_alone(program))
        except TenzrError:
            return None
        return None if described is None else _temporaries(described)


def _as_jax_compiled(op: Op, under: settings.Settings) -> Program:
    given = [Value(f"arg{i}", atom.aval, getattr(atom, "placement", None)) for i, atom in enumerate(op.inputs)]
    program = borrowing.program_of_call(op, given, [f"out{i}" for i in range(len(op.outputs))], under)
    return program.donating(jaxprs.donated_positions(program.ops[0].call))


def _read_alone(program: Program) -> _Kept:
    """From the executable that JAX ran for this call, if that can be had; or else from a compile."""
    with settings.without_recording(), settings.applied(program.settings):
        if (borrowed := borrowing.borrow(program)) and (assignment := buffers.of_compiled(borrowed[1])):
            return _Kept(assignment, borrowed[0].sites())
    files, sites = dump.of_program(program, CompilerChoice(compilers.find("xla"), {}))
    return _Kept(None if files is None else buffers.of_dump(files), sites)


def _temporaries(described: _Described, devices: int = 1) -> Peak:
    """The part of a compiled peak that is neither input nor output, on all devices."""
    inside = [array for array in described.peak.arrays if array.kind in (RESIDUAL, TEMPORARY) and described.temporary]
    return Peak(described.temporary * devices, inside * devices, described.peak.source)


def most_temporaries(op: Op) -> int:
    """If nothing inside it were fused or freed."""
    return sum(_result_sizes([op])) - _largest_result(op)


def _may_hold(op: Op, nbytes: float) -> bool:
    """Whether `most_temporaries` is over so many bytes. For a large function, its first few ops say so."""
    return any(total > nbytes for total in itertools.accumulate(_result_sizes([op]), initial=-_largest_result(op)))


def _result_sizes(ops: Sequence[Op]) -> Iterator[int]:
    for op in ops:
        yield from (value.nbytes for value in op.outputs if arrays.is_array_type(value.aval))
        for body in op.operator.bodies:
            yield from _result_sizes(body.ops)


def _largest_result(op: Op) -> int:
    return max((value.nbytes for value in op.outputs if arrays.is_array_type(value.aval)), default=0)


def held_at(history: Lifetimes) -> dict[int, int]:
    """The bytes alive at each moment at which an array is made."""
    changes: dict[float, int] = defaultdict(int)
    for array in history.arrays:
        changes[array.start] += (size := arrays.nbytes(array.aval))
        changes[array.end + 1] -= size
    totals = dict(zip(sorted(changes), itertools.accumulate(changes[at] for at in sorted(changes)), strict=True))
    return {array.start: totals[array.start] for array in history.arrays}


def ran_as_compiled(part: Part) -> bool:
    """Whether the code made one call and kept all of its results, so that it needed what the executable needs."""
    if len(part.lifetimes) != 1 or len(part.program.ops) != 1 or part.choice.label != ("xla", ""):
        return False
    made = [array.start for array in part.lifetimes[0].arrays if array.start]
    return part.lifetimes[0].is_whole and len(set(made)) == 1 and len(made) == len(part.program.outputs)


def peak_as_it_ran(part: Part) -> tuple[float, bool] | None:
    """The bytes, and whether they are all or only a lower bound. It compiles nothing. None if the code was not run."""
    if not part.lifetimes:
        return None
    if (analysed := part.results.get("memory")) is not None:
        return analysed.eager_peak_bytes, analysed.is_whole
    return _peak_of_lifetimes(*part.lifetimes)


@memos.by_identity
def _peak_of_lifetimes(*histories: Lifetimes) -> tuple[float, bool]:
    held = [held_at(history) for history in histories]
    most = max(max(each.values(), default=0) for each in held)
    is_whole = all(history.is_whole for history in histories) and not any(
        _may_hold(op, _TOLERANCE * most - each.get(now, 0))
        for history, each in zip(histories, held, strict=True)
        for now, op in history.calls.items()
    )
    return most, is_whole


def as_it_ran(histories: Sequence[Lifetimes], calls: Calls) -> tuple[Peak, bool]:
    """The highest peak of a cell's parts, and whether every call was looked into that could raise it."""
    peaks = [_eager(history, calls) for history in histories]
    return max((peak for peak, _ in peaks), key=lambda peak: peak.bytes), all(is_settled for _, is_settled in peaks)


def _eager(history: Lifetimes, calls: Calls) -> tuple[Peak, bool]:
    """The peak, and whether every call was looked into that could raise it by more than 5%."""
    if not (held := held_at(history)):
        return Peak(0.0), True
    fullest = max(held, key=held.__getitem__)
    most, inside, is_settled = float(held[fullest]), None, True
    sizes = {
        digest: most_temporaries(op) for digest, op in {o.operator.digest: o for o in history.calls.values()}.items()
    }
    bounds = {now: held.get(now, 0) + sizes[op.operator.digest] for now, op in history.calls.items()}
    for now in sorted(bounds, key=lambda now: -bounds[now]):
        if bounds[now] <= _TOLERANCE * most:
            break
        if (found := calls.temporaries(history.calls[now])) is None:
            is_settled = False
        elif held.get(now, 0) + found.bytes > most:
            fullest, most, inside = now, held.get(now, 0) + found.bytes, found
    return peak_at(history, fullest, inside), is_settled


def peak_at(history: Lifetimes, now: int, inside: Peak | None) -> Peak:
    """The arrays alive at a moment, with those `inside` the call that was running."""
    alive, running = [], None
    for each in history.arrays:
        if each.start <= now <= each.end:
            source = None if each.origin is None else each.origin.source
            running = source if each.start == now else running
            kind = INPUT if not each.start else OUTPUT if math.isinf(each.end) else TEMPORARY
            size = arrays.nbytes(each.aval), each.aval.shape, arrays.short_dtype(each.aval.dtype)
            function = "" if source is None or source.function.startswith("<") else source.function
            alive.append(LiveArray(*size, kind, source, each.name, function))
    total = float(sum(array.bytes for array in alive))
    if inside is None:
        return Peak(total, _largest_first(alive), running)
    return Peak(total + inside.bytes, _largest_first((*alive, *inside.arrays)), running)
