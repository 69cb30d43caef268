"""The facts about repeated compiles, JAX's and the workbench's, and the notes that put them into words."""

import dataclasses
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import cachetools

from tenzr_lab import notes
from tenzr_lab.cache.outline import Outline
from tenzr_lab.compat import arrays, sources
from tenzr_lab.notes import Note
from tenzr_lab.program.ir import first_line_of, type_text
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import innermost, line_in
from tenzr_lab.units import listing

Cause = Literal[
    "shape", "dtype", "weak type", "placement", "static", "number", "object", "structure", "setting", "function"
]
How = Literal["changed", "added", "removed", "replaced", "code", "values", "new function", "loop body", "unknown"]

RUN_AGAIN = "If a function ran before %load_ext tenzr_lab, run its definition again, and then its calls."
MAX_FUNCTIONS, _MAX_LATEST = 256, 20  # They bound the memory of a long session.
_MAX_NOTES = 5
_EARLIER = notes.Wording("recompile", "when this line ran before, " + notes.RECOMPILED.sentence)
_NEEDED = notes.Wording("recompile", notes.RECOMPILED.sentence.partition(". ")[0])
# An eager op gets a note from this many lengths of one axis, or this many shapes of any kind, at one place.
_LEAST_LENGTHS, _LEAST_SHAPES = 8, 20
_MOST_SHAPES = 64  # No more are kept for one place.
_NEW_SHAPES = notes.Wording(
    "recompile",
    "JAX compiled eager ops {compiles:,} times, which cost {seconds:seconds}, since each new shape compiles each op "
    "again: {op}{where} met {shapes:list}. To avoid that, pad to a few fixed sizes and mask the rest, or do this "
    "work in NumPy",
)
_WORDING: dict[How, str] = {
    "changed": "{path}: {before} → {after}",
    "added": "{path} added",
    "removed": "{path} removed",
    "replaced": "{path}: another {after}",
    "code": "{path} has other code",
    "values": "{path} has other values",
    "new function": "a new function object",
    "loop body": "its body has other constants or code",
    "unknown": "no visible change: JAX dropped its executable, or jit has other options",
}
_FIXES: dict[Cause, str] = {
    "function": "create the jitted function or loop body once, outside any loop and in an earlier cell",
    "object": "create that object once and reuse it, since JAX compares it by identity",
    "shape": "pad to one shape, or drop a short last batch",
    "weak type": "start from an array with a dtype, such as jnp.zeros((), jnp.float32), not a Python number",
    "dtype": "cast to one dtype before the call",
    "placement": "jax.device_put the first input to where the later ones are",
    "number": "pass the number as an array, as with jnp.asarray, unless it decides a shape or a branch: filter_jit "
    "treats a Python number as static",
    "static": "pass the static value as an ordinary argument, unless it decides a shape or a branch",
    "structure": "keep the arguments' structure the same from call to call",
    "setting": "keep JAX's settings and caches as they are between calls",
}
CHURN_FROM = 3  # Two misses in a row can be a first run and an edit.


@dataclasses.dataclass(frozen=True)
class CallChange:
    """One way in which a call of a jitted function differs from an earlier call."""

    cause: Cause
    how: How
    path: str = ""
    """The argument, variable or setting, as the user would write it."""
    before: str = ""
    after: str = ""

    def __str__(self) -> str:
        return _WORDING[self.how].format(path=self.path, before=self.before, after=self.after)


class EagerOp(NamedTuple):
    """A function of JAX's or of a library's, compiled for one call outside `jit`."""

    name: str
    types: tuple[arrays.Aval, ...]
    """The types of its operands and results, without the scalars."""
    takes_arrays: bool


@dataclasses.dataclass(frozen=True)
class EagerSite:
    """The compiles of the eager op that one place in the code calls."""

    stack: sources.Traceback
    compiles: int = 0
    seconds: float = 0.0
    ops: tuple[EagerOp, ...] = ()

    @property
    def has_ever_new_shapes(self) -> bool:
        """Whether the op keeps meeting new shapes.

        A few lengths of one axis are enough. Shapes that differ in more ways may be those of a model's layers.
        """
        seen = {tuple(aval.shape for aval in op.types) for op in self.ops}
        sizes = sorted({sum(map(math.prod, shapes)) for shapes in seen})
        if len(seen) < _LEAST_LENGTHS or all(later >= 1.5 * size for size, later in itertools.pairwise(sizes)):
            return False  # Sizes that double are the buckets that the note asks for, or a benchmark's.
        if len(seen) >= _LEAST_SHAPES:
            return True
        if not self.ops[0].takes_arrays or len({tuple(map(len, shapes)) for shapes in seen}) > 1:
            return False
        each_array = (set(zip(*shapes, strict=True)) for shapes in zip(*seen, strict=True))
        return all(sum(len(set(sizes)) > 1 for sizes in axes) <= 1 for axes in each_array)


@dataclasses.dataclass(frozen=True)
class Compile:
    """One of JAX's compiles."""

    function: str | None
    """The function's name. None for a function of JAX's or of a library's, most of which are one op."""
    seconds: float
    """The time for tracing, lowering and compiling."""
    stack: sources.Traceback
    changes: tuple[CallChange, ...] = ()
    """The differences from the closest earlier compile. There are none unless this is a recompile."""
    remark: str = "first seen"
    """The reason for a compile that is not a recompile."""
    same_program: bool = False
    """Whether JAX had compiled this very program before, for another function object."""
    signature: str = ""
    owner: weakref.ref[Any] | None = None
    """The function that was given to `jit`."""
    is_expected: bool = False
    """Whether only shapes differ and the call is from a new line, as when evaluation follows training."""
    is_loaded: bool = False
    """Whether the executable came from JAX's disk cache, and so was traced and lowered but not compiled."""
    eager: EagerOp | None = None
    new_arguments: tuple[CallChange, ...] = ()
    """For a new function with an earlier one's name and code, the differences from that one's closest call."""

    @property
    def reason(self) -> str:
        if self.changes:
            rest = [f"and {len(self.changes) - 3} more"] if len(self.changes) > 3 else []
            reason = "; ".join([*map(str, self.changes[:3]), *rest])
        else:
            reason = "; ".join([self.remark, *map(str, self.new_arguments[:2])])
        if self.same_program:
            reason += " (the same program compiled again)"
        return f"{reason} (loaded from JAX's disk cache)" if self.is_loaded else reason


@dataclasses.dataclass(frozen=True)
class Total:
    """The compiles of one function, added up."""

    function: str | None
    compiles: int = 0
    seconds: float = 0.0
    recompiles: int = 0
    lost_seconds: float = 0.0
    """The time that the recompiles took."""
    latest: tuple[Compile, ...] = ()
    sites: tuple[EagerSite, ...] = ()
    """For the functions of JAX and of libraries, the places that called them."""

    @property
    def latest_recompiles(self) -> list[Compile]:
        return [compile for compile in self.latest if compile.changes]

    @property
    def unexpected(self) -> list[Compile]:
        return [compile for compile in self.latest_recompiles if not compile.is_expected]

    @property
    def causes(self) -> set[Cause]:
        return {change.cause for compile in self.unexpected for change in compile.changes}

    @property
    def reasons(self) -> list[str]:
        """The distinct reasons for the latest recompiles or, if there are none, for the latest compiles."""
        shown = self.latest_recompiles or self.latest
        return list(dict.fromkeys(compile.reason for compile in shown)) if self.function is not None else []

    @property
    def is_avoidable(self) -> bool:
        """Whether the user could have saved a recompile."""
        again = self.unexpected
        if len(again) == 1 and "function" in self.causes:
            return again[0].same_program  # A function that was made once more, as another program, had to be compiled.
        return bool(again)


class Tally:
    """Keeps a `Total` for each of the functions that were compiled most recently."""

    def __init__(self) -> None:
        self._totals: cachetools.LRUCache[str | None, Total] = cachetools.LRUCache(MAX_FUNCTIONS)
        self._sites: cachetools.LRUCache[object, EagerSite] = cachetools.LRUCache(MAX_FUNCTIONS)
        self._lock = threading.Lock()

    def add(self, compile: Compile) -> None:
        with self._lock:
            total, is_again = self._totals.get(compile.function, Total(None)), bool(compile.changes)
            self._totals[compile.function] = Total(
                compile.function,
                total.compiles + (0 if compile.is_loaded else 1),
                total.seconds + compile.seconds,
                total.recompiles + (1 if is_again else 0),
                total.lost_seconds + (compile.seconds if is_again else 0.0),
                (*total.latest, compile)[-_MAX_LATEST:],
            )
            if compile.eager is not None:
                old = self._sites.get(key := (compile.stack, compile.eager.name), EagerSite(compile.stack))
                ops = (*old.ops, compile.eager)[:_MOST_SHAPES]
                self._sites[key] = EagerSite(old.stack, old.compiles + 1, old.seconds + compile.seconds, ops)

    def totals(self) -> list[Total]:
        """The totals, with the function that lost most time first, and JAX's own functions last."""
        with self._lock:
            sites = tuple(self._sites.values())
            totals = [t if t.function else dataclasses.replace(t, sites=sites) for t in self._totals.values()]
        return sorted(totals, key=lambda t: (t.function is None, -t.lost_seconds, -t.seconds))


@dataclasses.dataclass(frozen=True)
class StaleTrace:
    """A trace that JAX still uses, though something that the function read has changed since."""

    function: str
    signature: str
    changes: tuple[CallChange, ...]

    def note(self) -> Note:
        return notes.STALE.at(None, function=self.function, signature=self.signature, changes=[*map(str, self.changes)])


def stale_notes(traces: Sequence[StaleTrace]) -> list[Note]:
    """One note for the traces of a function that share their changes."""
    distinct = {(trace.function, trace.changes): trace for trace in traces}
    return [trace.note() for trace in distinct.values()][:_MAX_NOTES]


def recompile_notes(totals: Sequence[Total], file: str | None) -> list[Note]:
    """A note, with a fix, for each function that was compiled again needlessly. It points at a line of `file`."""
    found = [_recompile_note(total, file) for total in totals if total.is_avoidable][:_MAX_NOTES]
    sites = [site for total in totals for site in total.sites]
    return [*found, _new_shapes_note(sites, file)] if any(site.has_ever_new_shapes for site in sites) else found


def needed_notes(totals: Sequence[Total]) -> list[Note]:
    """A note, with no fix, for each function that had to be compiled for new arguments, as after a cell is edited."""
    found = []
    for total in totals:
        again = [compile for compile in total.latest if compile.changes or compile.new_arguments]
        differences = (change for compile in again for change in compile.changes or compile.new_arguments)
        changes = [str(change) for change in differences if change.cause != "function"]
        if changes and not total.is_avoidable:
            fields = {"function": total.function, "recompiles": len(again), "seconds": sum(c.seconds for c in again)}
            found.append(_NEEDED.at(line_in(again[0].stack, None), reasons=[listing(changes, 3, "; ")], **fields))
    return found[:_MAX_NOTES]


def _new_shapes_note(sites: Sequence[EagerSite], file: str | None) -> Note:
    """One note, at the costliest op, since one change of the shapes mends all the ops that follow."""
    top = max((site for site in sites if site.has_ever_new_shapes), key=lambda site: site.seconds)
    again, source = [site for site in sites if site.compiles >= _LEAST_LENGTHS], innermost(top.stack)
    each_array = zip(*(op.types for op in top.ops), strict=False)
    return _NEW_SHAPES.at(
        line_in(top.stack, file),
        None if source is None else source.text,
        compiles=sum(site.compiles for site in again),
        seconds=sum(site.seconds for site in again),
        op=top.ops[0].name.removeprefix("_").removeprefix("reduce_"),
        where="" if source is None or source.file == file or source.function.startswith("<") else f" in {source},",
        shapes=max((list(dict.fromkeys(map(type_text, types))) for types in each_array), key=len, default=[]),
    )


def _recompile_note(total: Total, file: str | None) -> Note:
    call = innermost(total.unexpected[0].stack)
    return notes.RECOMPILED.at(
        line_in(total.unexpected[0].stack, file),
        place=call and (call.file, call.line),
        function=total.function,
        recompiles=total.recompiles,
        seconds=total.lost_seconds,
        reasons=total.reasons,
        fixes=[fix for cause, fix in _FIXES.items() if cause in total.causes][:2],
    )


def earlier_note(total: Total, line: int | None) -> Note:
    """The note for recompiles that this line made in an earlier run, which had no report."""
    return _EARLIER.at(line, **_recompile_note(total, None).fields)


def churn_notes(runs: Sequence[Outline], program: Program, file: str) -> list[Note]:
    """A note if a cell missed the workbench's cache on every run, because one shape or literal kept changing.

    `runs` are the cell's latest runs, which all missed. The last is that of `program`.
    """
    if len(runs) < CHURN_FROM or len({tuple(op.name for op in run.ops) for run in runs}) > 1:
        return []
    for value, *inputs in zip(program.inputs, *(run.inputs for run in runs), strict=False):
        if len(set(seen := [item.type.text for item in inputs])) == len(runs):
            line = first_line_of([op for op in program.ops if value in op.inputs], file)
            return [notes.INPUT_CHURNS.at(line, name=value.name, runs=len(runs), seen=seen)]
    for index, ops in enumerate(zip(*(run.ops for run in runs), strict=True)):
        line = line_in(program.ops[min(index, len(program.ops) - 1)].traceback, file)
        for constants in zip(*(op.constants for op in ops), strict=False):
            if len({fact.exact for fact in constants}) == len(runs):
                seen = list(dict.fromkeys(fact.text for fact in constants))
                return [notes.LITERAL_CHURNS.at(line, where=ops[-1].where, runs=len(runs), seen=seen)]
        if len(set(seen := [op.result for op in ops])) == len(runs):
            return [notes.RESULT_CHURNS.at(line, op=ops[-1].label, runs=len(runs), seen=seen)]
    return []
