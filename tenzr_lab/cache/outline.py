"""What is remembered of a lookup, in order to explain later misses.

An outline holds only texts, shapes and digests, and so keeps no JAX object alive.
"""

import dataclasses
import enum
import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tenzr_lab.compat import jaxprs
from tenzr_lab.compat.describe import describe, describe_type
from tenzr_lab.program import text
from tenzr_lab.program.ir import Constant, Op, Value, count_ops, exact_type_text, shape_of
from tenzr_lab.program.program import Program
from tenzr_lab.units import clip

_ASSIGNMENT = re.compile(r"([^\W\d]\w*)\s*=(?!=)")

Shape = tuple[int, ...]


class KeyPart(NamedTuple):
    """Something that a key covers: `text` is for messages, and `exact` for comparing."""

    text: str
    exact: str


class InputOutline(NamedTuple):
    name: str
    type: KeyPart
    placement: KeyPart
    shape: Shape


class OpOutline(NamedTuple):
    name: str
    """The primitive's name. Every call is named `call`, since a function's name is not in the key."""
    label: str
    """The op's name in messages."""
    where: str
    """The op's line, as in ` (line 2)`; empty for an op in a library's function."""
    digest: str
    bodies: tuple[tuple["OpOutline", ...], ...]
    size: int
    """The number of ops that it stands for, those of its bodies included."""
    constants: tuple[KeyPart, ...]
    attributes: Mapping[str, str]
    settings: Mapping[str, KeyPart]
    operands: str
    result: str
    shapes: tuple[Shape, ...]
    variable: str
    """The user's name for its result; empty if there is none."""


@dataclasses.dataclass(frozen=True)
class Outline:
    """A program and the conditions of its compile."""

    origin: str
    """The cell or function that the lookup came from."""
    settings: Mapping[str, KeyPart]
    """JAX's settings, the compiler and its options."""
    inputs: tuple[InputOutline, ...]
    ops: tuple[OpOutline, ...]
    """The program's own ops, then those of its functions and loops."""
    own_ops: int
    outputs: tuple[str, ...]
    functions: frozenset[str]
    """The user's functions that the ops came from."""

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset((*(item.name for item in self.inputs), *self.outputs))

    @functools.cached_property
    def op_counts(self) -> Counter[str]:
        return Counter(op.name for op in self.ops)


def outline(program: Program, origin: str, compiling: Mapping[str, Any]) -> Outline:
    """The outline of a lookup. `compiling` holds whatever the key covers besides the program."""
    convention = program.convention
    asked = {
        "donated inputs": list(convention.donated),
        "in_shardings": convention.in_formats,
        "out_shardings": convention.out_formats,
    }
    bodies: dict[str, tuple[OpOutline, ...]] = {}
    functions: set[str] = set()

    def of(ops: Sequence[Op]) -> tuple[OpOutline, ...]:
        functions.update(op.source.function for op in ops if op.source is not None)
        for body in (body for op in ops for body in op.operator.bodies):
            if body.digest not in bodies:
                bodies[body.digest] = of(body.ops)
        return tuple(
            _op(op, tuple(bodies[body.digest] for body in op.operator.bodies), ops[index + 1 : index + 2])
            for index, op in enumerate(ops)
        )

    own = of(program.ops)
    return Outline(
        origin,
        {name: key_part(value) for name, value in (*compiling.items(), *program.settings, *asked.items())},
        tuple(map(_input, program.inputs)),
        (*own, *(op for body in bodies.values() for op in body)),
        len(own),
        tuple(value.name for value in program.outputs),
        frozenset(name for name in functions if not name.startswith("<")),
    )


def key_part(value: Any) -> KeyPart:
    return KeyPart(value.name if isinstance(value, enum.Enum) else clip(str(value), 80), describe(value))


def _input(value: Value) -> InputOutline:
    return InputOutline(
        value.name,
        KeyPart(exact_type_text(value.aval), describe_type(value.aval)),
        KeyPart(text.commitment(value.placement), describe(value.placement)),
        shape_of(value),
    )


def _op(op: Op, bodies: tuple[tuple[OpOutline, ...], ...], following: Sequence[Op]) -> OpOutline:
    return OpOutline(
        name="call" if op.is_call else op.name,
        label=text.title(op.operator.bodies[0]) if op.is_call else op.name,
        where="" if op.source is None else f" ({op.source})",
        digest=op.operator.digest,
        bodies=bodies,
        size=count_ops([op]),
        constants=tuple(KeyPart(repr(atom), atom.digest) for atom in op.inputs if isinstance(atom, Constant)),
        attributes=text.attributes(op),
        settings=_context(op.call.context),
        operands=", ".join(exact_type_text(atom.aval) for atom in op.inputs),
        result=", ".join(exact_type_text(value.aval) for value in op.outputs),
        shapes=tuple(map(shape_of, op.outputs)),
        variable=_variable(op, following),
    )


def _variable(op: Op, following: Sequence[Op]) -> str:
    """The name of an output, or else the variable that is assigned on the line whose last op this is."""
    if len(op.outputs) != 1:
        return ""
    if not op.outputs[0].name.startswith(("%", "<", "result")):
        return op.outputs[0].name
    is_last = not following or following[0].source != op.source
    return match[1] if is_last and op.source and (match := _ASSIGNMENT.match(op.source.text)) else ""


@functools.lru_cache(maxsize=64)
def _context(context: Any) -> Mapping[str, KeyPart]:
    return {name: key_part(value) for name, value in jaxprs.context_settings(context).items()}
