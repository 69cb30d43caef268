"""A program: array operations from typed inputs to outputs, with its key and its lowering to StableHLO."""

import dataclasses
import functools
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tenzr_lab.compat import arrays, jaxprs, pjrt, settings, sources
from tenzr_lab.compat.describe import describe, describe_settings
from tenzr_lab.errors import InvalidProgramError, first_line
from tenzr_lab.program import ir, sites, text
from tenzr_lab.program.builder import name_values
from tenzr_lab.program.evaluate import evaluate
from tenzr_lab.program.ir import Atom, Op, OpId, Value, needed_for
from tenzr_lab.units import listing

_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))


@dataclasses.dataclass(frozen=True)
class Convention:
    """The donation and the shardings that a caller of `jit` asked for, for the inputs and outputs."""

    donated: tuple[int, ...] = ()
    in_formats: tuple[Any, ...] = ()
    out_formats: tuple[Any, ...] = ()
    """For each output, a sharding, a `Format` or None; or empty if nothing was asked for."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Array operations from typed inputs to outputs. `print` shows it, one op a line.

    Programs are immutable, and equal when their keys are.
    """

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    results: tuple[Atom, ...]
    """What each output is: an op's result, an input passed through, or a constant."""
    settings: settings.Settings
    """The JAX settings that the ops ran under, and are lowered under."""
    convention: Convention = Convention()

    @functools.cached_property
    def signature(self) -> str:
        """The inputs, as in `x: f32[8,64], w: f32[64,64]`."""
        return ", ".join(map(repr, self.inputs))

    @functools.cached_property
    def key(self) -> str:
        """A hex digest of the structure. Names, line numbers and the inputs' values play no part."""
        structure = ir.structure(self.inputs, self.ops, self.results)
        return ir.digest(structure, describe_settings(self.settings), describe(vars(self.convention)))

    @functools.cached_property
    def effects(self) -> frozenset[str]:
        """The primitives, at any depth, that have side effects such as printing or calling Python."""
        return frozenset(effect for op in self.ops for effect in op.operator.effects)

    @functools.cached_property
    def op_count(self) -> int:
        """How many ops there are with calls opened. A loop's body counts once."""
        return ir.count_ops(self.ops)

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        """The names of the program's primitives, at any depth."""
        return frozenset(op.primitive for op in ir.all_ops(self.ops))

    @functools.cached_property
    def is_portable(self) -> bool:
        """Whether the program's key is the same in every process."""
        return all(op.operator.is_portable for op in self.ops)

    @property
    def types(self) -> tuple[list[arrays.Aval], list[arrays.Aval]]:
        """The types of the inputs, and those of the outputs."""
        return [value.aval for value in self.inputs], [value.aval for value in self.outputs]

    @functools.cached_property
    def compiler_options(self) -> dict[str, Any]:
        """The options that the program's functions were jitted with. XLA takes options only for a whole program."""
        return {name: value for op in self.ops for name, value in jaxprs.compiler_options(op.call).items()}

    @functools.cached_property
    def has_while(self) -> bool:
        """Whether the program has a `while` loop, at any depth."""
        return any(op.operator.has_while for op in self.ops)

    def donating(self, inputs: Iterable[int]) -> "Program":
        """The same program with these inputs donated, except those whose memory no output can reuse."""
        room, donated = Counter((value.shape, value.dtype) for value in self.outputs), []
        for index in inputs:
            if room[kind := (self.inputs[index].shape, self.inputs[index].dtype)]:
                room[kind] -= 1
                donated.append(index)
        if tuple(donated) == self.convention.donated:
            return self
        return dataclasses.replace(self, convention=dataclasses.replace(self.convention, donated=tuple(donated)))

    def stage(self, *inputs: Any) -> list[Any]:
        """Bind the ops under the current trace, each in a named scope that identifies it in the compiler's output."""

        def bind(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
            # The op's own name stack is left out: programs that differ only in that share an executable.
            with sources.located_at(op.traceback), jax.named_scope(sites.scope(op_id[0])):
                return op.call.bind(operands)

        return evaluate(self, inputs, bind)

    def stablehlo(self) -> str:
        """The program as StableHLO text. Nothing is compiled or executed.

        Raises:
            InvalidProgramError: JAX cannot lower the ops as one program.
        """
        return lower(self).module.as_text()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return "\n".join(text.lines(self.inputs, self.ops, self.outputs, self.results))


def assemble(
    inputs: Mapping[Any, Value],
    ops: Sequence[Op],
    outputs: Sequence[tuple[str, Atom]],
    under: settings.Settings,
) -> Program:
    """A program of the ops that the named outputs need. `inputs` maps each operand to the input that it becomes."""
    results = [atom for _, atom in outputs]
    named = [Value(name, atom.aval) for name, atom in outputs]
    renamed: dict[Atom, Value] = dict(inputs)
    for atom, value in zip(results, named, strict=True):
        if isinstance(atom, Value):
            renamed.setdefault(atom, value)
    kept, final = name_values(needed_for(results, ops), results, renamed)
    if any(map(_is_wide, inputs.values())):  # Without x64, lowering would narrow a 64-bit input.
        under = tuple((dict(under) | {"jax_enable_x64": True}).items())
    return Program(tuple(inputs.values()), kept, tuple(named), final, under)


def _is_wide(value: Value) -> bool:
    return arrays.is_array_type(value.aval) and value.dtype in _WIDE


class Lowering(NamedTuple):
    """A lowered program, and how long that took."""

    module: jax.stages.Lowered
    trace_seconds: float
    seconds: float
    """The time for tracing and lowering together."""


def lower(program: Program, platform: str | None = None) -> Lowering:
    """Stage the ops under `jax.jit` and lower them, by default for JAX's own backend."""

    def main(*inputs: Any) -> list[Any]:
        return program.stage(*inputs)

    specifications = [arrays.specification(value.aval, value.placement) for value in program.inputs]
    convention = program.convention
    asked: dict[str, Any] = {"donate_argnums": convention.donated}
    if program.compiler_options:
        asked["compiler_options"] = program.compiler_options
    if convention.in_formats:
        asked["in_shardings"] = convention.in_formats
    if convention.out_formats:
        asked["out_shardings"] = list(convention.out_formats)
    try:
        with settings.without_recording(), settings.applied(program.settings):
            # Pruning unused inputs would give programs that lower alike different calling conventions.
            start = time.perf_counter()
            traced = jax.jit(main, keep_unused=True, **asked).trace(*specifications)
            tracing = time.perf_counter() - start
            return Lowering(pjrt.lower(traced, platform), tracing, time.perf_counter() - start)
    except Exception as error:  # JAX's refusals have no common type.
        raise InvalidProgramError(_refusal(program, error)) from error


def _refusal(program: Program, error: Exception) -> str:
    """The message for a program that JAX would not lower."""
    if "incompatible devices" not in str(error):
        return f"JAX cannot stage the ops as one program ({type(error).__name__}: {first_line(error)})"
    placed = {text.devices(value.placement): value.name for value in program.inputs if value.placement is not None}
    found = "these ops use several sets or meshes"
    if len(placed) > 1:
        found = listing([f"{name} is on {devices}" for devices, name in placed.items()], 3, " and ")
    return f"one XLA program runs on one set of devices, but {found}"
