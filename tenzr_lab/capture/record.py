"""The result of recording a cell or tracing a function."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tenzr_lab.capture.lifetimes import Lifetimes
from tenzr_lab.compat import arrays
from tenzr_lab.compat.profiling import ProfiledCalls
from tenzr_lab.notes import Note
from tenzr_lab.program.ir import Atom, Step, Value
from tenzr_lab.program.program import Program


@dataclasses.dataclass(frozen=True)
class Replay:
    """The calls behind a program, as JAX was asked to make them."""

    inputs: Mapping[Value, Any]
    steps: Sequence[Step]
    results: Sequence[Atom]
    is_traced: bool = False
    """True if the calls come from a trace, so that the user's code has never made these exact calls."""


@dataclasses.dataclass(frozen=True)
class Stretch:
    """The lines that a part covers in its cell, and how often and for how long they ran."""

    label: str = ""
    """Such as `lines 1-3` or `the loop at line 4`."""
    repeats: int = 1
    seconds: float = 0.0
    """The wall time of all of its repeats, with JAX's compiles and the Python that led up to its ops."""


@dataclasses.dataclass
class SeenCalls:
    """The times and the profile of the calls that the code itself made of one jitted function."""

    seconds: list[float] = dataclasses.field(default_factory=list)
    profiled: ProfiledCalls | None = None


@dataclasses.dataclass(frozen=True)
class Record:
    """A program with the data that it ran on. It holds arrays, so it must not outlive the making of a report."""

    program: Program | None
    notes: Sequence[Note] = ()
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any | None] = ()
    """The eager result for each output, or None where it is gone."""
    unrounded: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """By name, the NumPy inputs that JAX rounded, as the user gave them. Only for `--show numerics`."""
    ended_with: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For an iteration, by name, the values that the loop's carried inputs had when the loop ended."""
    replay: Replay | None = None
    partial: str | None = None
    """Why the program is less than all the array work that the code did, if it is."""
    is_iteration: bool = False
    """Whether the program is one iteration of a long loop."""
    acted: bool = False
    """Whether an op had an effect or donated an array."""
    makes_host_inputs: bool = False
    """Whether the code itself made one of the inputs, as a NumPy array."""
    trace_seconds: float | None = None
    """How long JAX took to trace the function. None for a cell or a block."""
    warm_seconds: float = 0.0
    """A rough guess at how long the code would take to run again."""
    is_released: bool = False
    """Whether the record's arrays were released, so that the program cannot be run."""
    lifetimes: Sequence[Lifetimes] = ()
    """The lifetimes of the arrays, for each of the cell's parts."""
    stretch: Stretch = Stretch()
    seen_calls: Mapping[str, SeenCalls] = dataclasses.field(default_factory=dict)
    """The measured calls of each jitted function, by the digest of its body."""
    is_explained: bool = False
    """Whether the NaN of a large model has been found already, so that the program is not evaluated op by op again."""
    whole: "Record | None" = None
    """If the program is one call that was taken out of a record, that record. Where several calls were taken out,
    all but one have an empty record here, so that the code's values are checked once."""
    before: Sequence["Record"] = ()
    after: Sequence["Record"] = ()
    """If the program is one part of a cell, `before` and `after` are the other parts, in order."""

    def with_each_part(self, **changes: Any) -> "Record":
        """The record with the same fields changed in it and in its other parts."""
        before = [dataclasses.replace(part, **changes) for part in self.before]
        after = [dataclasses.replace(part, **changes) for part in self.after]
        return dataclasses.replace(self, before=before, after=after, **changes)

    @property
    def has_run(self) -> bool:
        """Whether the user's code has run on these inputs, and with the constants that the program has."""
        return bool(self.outputs) and not self.is_stale

    @property
    def is_stale(self) -> bool:
        return any(note.kind == "stale" for note in self.notes)

    @property
    def spans_processes(self) -> bool:
        """Whether other processes hold parts of its arrays. Every rank must then run the program equally often."""
        return jax.process_count() > 1 and any(map(arrays.spans_processes, (*self.inputs, *self.outputs)))
