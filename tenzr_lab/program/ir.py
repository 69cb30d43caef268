"""The parts of a program (values, constants, ops, and the bodies of calls and loops), and their digests."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tenzr_lab.compat import arrays
from tenzr_lab.compat.describe import array_digest, describe, describe_type
from tenzr_lab.compat.jaxprs import Call
from tenzr_lab.compat.sources import NO_NAMES, NameStack, Traceback
from tenzr_lab.errors import InvalidProgramError
from tenzr_lab.program.source import Source, line_in

OpId = tuple[int, ...]
"""Where an op is in its program. `(3,)` is op 3, and `(3, 0, 5)` is op 5 in body 0 of op 3, and so on inwards."""


@functools.lru_cache(maxsize=4096)
def type_text(aval: arrays.Aval) -> str:
    """A type as the program prints it, such as `f32[8,64]`."""
    if not arrays.is_array_type(aval):
        return aval.str_short(short_dtypes=True)
    return f"{arrays.short_dtype(aval.dtype)}[{','.join(map(str, aval.shape))}]"


def shape_of(atom: Atom) -> tuple[int, ...]:
    """The shape of a value or a constant; empty for one that is no array, such as a token."""
    return tuple(getattr(atom.aval, "shape", ()))


def exact_type_text(aval: arrays.Aval) -> str:
    """A type's text that also shows whether it is weak, such as `weak f32[]`."""
    return ("weak " if getattr(aval, "weak_type", False) else "") + type_text(aval)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An input, an output or an intermediate result: a name and a type, and never any data."""

    name: str
    aval: arrays.Aval
    placement: Any = None
    """The devices that an input is committed to, as `arrays.placement` gives them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def nbytes(self) -> int:
        return arrays.nbytes(self.aval)

    def __repr__(self) -> str:
        return f"{self.name}: {type_text(self.aval)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """Data that is part of the program: a Python number, or an array that a traced function closed over."""

    data: Any
    aval: arrays.Aval
    unrounded: float | None = None
    """For a float, the float64 number that the user gave."""

    @functools.cached_property
    def digest(self) -> str:
        data = array_digest(self.data) if self.aval.shape else arrays.to_host(self.data).tobytes().hex()
        return f"{describe_type(self.aval)}={data}@{describe(arrays.placement(self.data))}"

    def __repr__(self) -> str:
        if self.aval.shape or arrays.key_storage(self.data) is not None:
            return f"constant {type_text(self.aval)}"
        return str(arrays.to_host(self.data)[()])


Atom = Value | Constant


class Step(NamedTuple):
    """One call that JAX executed, as it was made. `jnp.mean` is one step, and two ops."""

    call: Call
    inputs: tuple[Atom, ...]
    outputs: tuple[Value, ...]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """What an op does, apart from which values it does it to."""

    name: str
    call: Call
    digest: str
    bodies: tuple[Body, ...]
    effects: frozenset[str]
    """The primitives, at any depth, that have side effects such as printing or calling Python."""
    is_portable: bool
    """Whether another process would compute the same digest for this operator and its bodies."""
    has_while: bool
    """Whether the operator is a `while` loop, or has one at any depth."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One operation of a program."""

    operator: Operator
    inputs: tuple[Atom, ...]
    outputs: tuple[Value, ...]
    source: Source | None
    traceback: Traceback
    name_stack: NameStack = NO_NAMES
    """The named scopes and transforms around the op, within its own body. Like `source`, they are in no key."""

    @property
    def name(self) -> str:
        """The name of the JAX primitive, or for a call, the name of the function."""
        return self.operator.name

    @property
    def primitive(self) -> str:
        """The name of the JAX primitive, which for a call is `jit`."""
        return self.operator.call.primitive.name

    @property
    def line(self) -> int | None:
        """The number of the innermost line of the user's code behind this op."""
        return None if self.source is None else self.source.line

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the first result."""
        return self.outputs[0].shape if self.outputs else None

    @property
    def dtype(self) -> Any:
        """The dtype of the first result."""
        return self.outputs[0].dtype if self.outputs else None

    @property
    def call(self) -> Call:
        return self.operator.call

    @property
    def is_call(self) -> bool:
        return self.operator.call.primitive.name == "jit"

    def __repr__(self) -> str:
        operands = ", ".join(atom.name if isinstance(atom, Value) else repr(atom) for atom in self.inputs)
        return f"{', '.join(map(repr, self.outputs))} = {self.name}({operands})"


@dataclasses.dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Body:
    """A function inside a program: a jitted helper, a loop's body or a branch."""

    name: str
    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Atom, ...]
    digest: str
    op_count: int


def count_ops(ops: Iterable[Op]) -> int:
    """How many ops there are with calls opened. A loop's body counts once."""
    return sum(sum(body.op_count for body in op.operator.bodies) + (not op.is_call) for op in ops)


def bodies_in(ops: Iterable[Op], seen: set[str] | None = None) -> Iterator[Body]:
    """Each distinct body under these ops, at any depth, in order of first use."""
    seen = set() if seen is None else seen
    for op in ops:
        for body in op.operator.bodies:
            if body.digest not in seen:
                seen.add(body.digest)
                yield body
                yield from bodies_in(body.ops, seen)


def all_ops(ops: Sequence[Op]) -> list[Op]:
    """These ops, then those of each distinct body under them."""
    return [*ops, *(op for body in bodies_in(ops) for op in body.ops)]


def walk(ops: Sequence[Op], within: OpId = ()) -> Iterator[tuple[OpId, Op]]:
    """Every op with its id, each followed by the ops inside it. A helper's ops come once for each call of it.

    An inner op's name stack includes those of the ops around it. If it has no source line of its own, it gets the
    line of the nearest op around it.
    """
    for index, op in enumerate(ops):
        yield (*within, index), op
        for number, body in enumerate(op.operator.bodies):
            yield from walk([_inside(op, inner) for inner in body.ops], (*within, index, number))


def op_at(ops: Sequence[Op], op_id: OpId) -> Op:
    """The op with this id, as `walk` gives it."""
    try:
        op = ops[op_id[0]]
        for number, index in zip(op_id[1::2], op_id[2::2], strict=True):
            op = _inside(op, op.operator.bodies[number].ops[index])
    except (IndexError, ValueError):
        raise InvalidProgramError(f"the program has no op with the id {op_id}") from None
    return op


def _inside(outer: Op, op: Op) -> Op:
    located = op if op.source is not None else outer
    stack = op.name_stack.inside(outer.name_stack)
    return Op(op.operator, op.inputs, op.outputs, located.source, located.traceback, stack)


Operation = TypeVar("Operation", Op, Step)


def needed_for(results: Iterable[Atom], operations: Sequence[Operation]) -> list[Operation]:
    """The operations that these results depend on, and any op with an effect, in order."""
    wanted, kept = set(results), []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs) or (isinstance(operation, Op) and _must_stay(operation)):
            wanted.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def _must_stay(op: Op) -> bool:
    """Whether an op has an effect, or may write to a ref that a later op reads."""
    may_write = op.primitive not in ("get", "freeze") and any(arrays.is_ref_type(a.aval) for a in op.inputs)
    return may_write or bool(op.operator.effects)


def first_line_of(ops: Sequence[Op], file: str) -> int | None:
    """The line in `file` of the first op that has a line there."""
    return next((line for op in ops if (line := line_in(op.traceback, file)) is not None), None)


def digest(*parts: str) -> str:
    """One hex digest of several texts. Keys are made with it, so a change would turn every cache file into a miss."""
    return hashlib.sha256("".join(f"{len(part)}:{part}" for part in parts).encode()).hexdigest()


def structure(inputs: Sequence[Value], ops: Sequence[Op], results: Sequence[Atom]) -> str:
    """A digest of what the ops compute from inputs of these types."""
    numbers: dict[Value, str] = {}

    def define(value: Value) -> str:
        numbers[value] = str(len(numbers))
        return describe_type(value.aval)

    def use(atom: Atom) -> str:
        return atom.digest if isinstance(atom, Constant) else numbers[atom]

    lines = [f"{define(value)}@{describe(value.placement)}" for value in inputs]
    lines += [f"{op.operator.digest}({' '.join(map(use, op.inputs))}){' '.join(map(define, op.outputs))}" for op in ops]
    return digest(*lines, " ".join(map(use, results)))
