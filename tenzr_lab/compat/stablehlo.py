"""The one reader of StableHLO, on the MLIR bindings that jaxlib bundles.

`parse` checks what a user wrote, `read` gives a module's structure as plain data, and `origins` says where each line
of a lowered module came from. MLIR numbers no lines when it prints, so the printed text is parsed again: each op's
location is then its line.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import deserialize_portable_artifact, ir
from jax.interpreters import mlir

from tenzr_lab.compat.arrays import Aval
from tenzr_lab.errors import InvalidProgramError, NonStaticShapeError, UnsupportedDTypeError, first_line
from tenzr_lab.units import clip

_BYTECODE = b"ML\xefR"
_SYMBOLS = {"func.func": "sym_name", "func.call": "callee", "stablehlo.custom_call": "call_target_name"}
_DTYPES = (
    "bool int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
)


def _location_test(subclass: str, method: str) -> Callable[[Any], bool]:
    """A test for one kind of location. Newer bindings have a class for each kind, and older ones a method."""
    kind = getattr(ir, subclass, None)
    return getattr(ir.Location, method) if kind is None else lambda location: isinstance(location, kind)


_IS_NAME, _IS_FILE = _location_test("NameLoc", "is_a_name"), _location_test("FileLineColLoc", "is_a_file")
_IS_CALL, _IS_FUSED = _location_test("CallSiteLoc", "is_a_callsite"), _location_test("FusedLoc", "is_a_fused")


class Parsed(NamedTuple):
    """A module that was given as text or bytecode, once it is checked."""

    text: str
    """The module as MLIR prints it, with no locations."""
    inputs: tuple[Aval, ...]
    outputs: tuple[Aval, ...]
    lines: list[int | None]
    """For each line of `text`, its number in the source."""
    devices: int
    constants: int
    """How many of the inputs are large constants, which jax 0.12 passes before the others."""


class Operand(NamedTuple):
    """A block's argument or a statement's result."""

    number: int
    type: str
    """The type, as in `f32[8,64]`; empty if the value is no tensor."""


class Block(NamedTuple):
    arguments: tuple[Operand, ...]
    statements: tuple["Statement", ...]

    def walk(self) -> Iterator["Statement"]:
        """Each statement, followed by those inside it."""
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()


class Statement(NamedTuple):
    """One op of a module."""

    name: str
    """The op's name with its dialect, as in `stablehlo.add`."""
    symbol: str
    """The name of the function that it defines or calls, or a custom call's target; otherwise empty."""
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    blocks: tuple[Block, ...]
    lines: range
    """The indices of its lines in the text. `origins` gives its location for the last of them."""


@functools.lru_cache(maxsize=4)  # The listing and the graph of a report read the same text.
def read(text: str) -> Mapping[str, Statement]:
    """The functions of a module, by name. The text must be as MLIR prints it, with no locations."""
    numbers, type_text = itertools.count(), functools.cache(_type_text)
    operands: dict[Any, Operand] = {}

    def define(values: Any) -> tuple[Operand, ...]:
        defined = []
        for value in _items(values):
            defined.append(operand := Operand(next(numbers), type_text(value.type)))
            operands[value] = operand
        return tuple(defined)

    def block_of(block: Any) -> Block:
        return Block(define(block.arguments), tuple([statement_of(op) for op in block.operations]))

    def statement_of(view: Any) -> Statement:
        name = (op := view.operation).name
        symbol = op.attributes[_SYMBOLS[name]].value if name in _SYMBOLS else ""
        used = tuple(filter(None, map(operands.get, _items(op.operands))))
        blocks = tuple([block_of(block) for region in _items(op.regions) for block in region.blocks])
        return Statement(name, symbol, used, define(op.results), blocks, next(spans))

    with mlir.make_ir_context():
        module = _module(text)
        spans = _spans(module)
        statements = block_of(module.body).statements
    return {statement.symbol: statement for statement in statements if statement.name == "func.func"}


def origins(lowered: Any, text: str, is_wanted: Callable[[str], bool]) -> list[tuple[str, str]]:
    """For each line of a lowered module, JAX's name for the op and its innermost `file:line` in a wanted file."""
    return [
        (location.name_str if _IS_NAME(location) else "", _place(location, is_wanted)) if location else ("", "")
        for location in _locations(lowered.compiler_ir(), text)
    ]


def device_count(module: Any) -> int:
    attributes = module.operation.attributes
    names = ("mhlo.num_partitions", "mhlo.num_replicas")
    counts = (attributes[name] for name in names if name in attributes)
    return max((count.value for count in counts if isinstance(count, ir.IntegerAttr)), default=1)


def parse(source: str | bytes, *, for_calling: bool) -> Parsed:
    """Check text, MLIR bytecode, or the portable bytecode of `jax.export`. With `for_calling`, read its types too."""
    with mlir.make_ir_context():
        module = _module(source)
        if not for_calling:
            return Parsed(str(module), (), (), [], device_count(module), 0)
        functions = {op.sym_name.value: op for op in module.body.operations if op.operation.name == "func.func"}
        if hollow := next((name for name, op in functions.items() if not len(op.regions[0].blocks)), None):
            raise InvalidProgramError(f"@{hollow} has no body")
        if "main" not in functions:
            found = ", ".join(f"@{name}" for name in functions) or "no function"
            raise InvalidProgramError(f"the module has {clip(found, 200)}; call the one to run @main")
        if "private" in str(functions["main"].sym_visibility):
            raise InvalidProgramError("@main is private; make it public")
        main = functions["main"].type
        dtypes = [np.dtype(getattr(jnp, name)) for name in _DTYPES.split()]
        by_spelling = {str(mlir.dtype_to_ir_type(dtype)): dtype for dtype in dtypes}
        inputs = tuple(_aval(kind, f"input {index}", by_spelling) for index, kind in enumerate(main.inputs))
        outputs = tuple(_aval(kind, f"output {index}", by_spelling) for index, kind in enumerate(main.results))
        attributes, text = functions["main"].attributes, str(module)
        constants = sum("jax.const" in each for each in attributes["arg_attrs"]) if "arg_attrs" in attributes else 0
        lines = [
            location.start_line if location and _IS_FILE(location) and location.filename == "-" else None
            for location in _locations(module, text)
        ]
        return Parsed(text, inputs, outputs, lines, device_count(module), constants)


def _module(source: str | bytes) -> Any:
    try:
        if isinstance(source, bytes) and source.startswith(_BYTECODE) and b"StableHLO_v" in source[:32]:
            return ir.Module.parse(str(deserialize_portable_artifact(source)))
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        found = [(re.search(r":([0-9]+):([0-9]+)", str(d.location)), d.message) for d in error.error_diagnostics]
        place, message = found[0] if found else (None, first_line(error))
        raise InvalidProgramError(_complaint(source, place, message)) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidProgramError(f"the StableHLO is not valid text or bytecode: {first_line(error, 80)}") from None


def _complaint(source: str | bytes, place: re.Match[str] | None, message: str) -> str:
    """The message for a module that MLIR refuses, with a pointer to the place if that is known."""
    lines = source.split("\n") if isinstance(source, str) else []
    if place is None or not 0 < int(place[1]) <= len(lines):
        return f"the StableHLO is not valid: {clip(message, 500)}"
    line, column = int(place[1]), int(place[2])
    pointer = f"\n{lines[line - 1]}\n{'^':>{column}}" if len(lines[line - 1]) <= 200 else ""
    return f"the StableHLO is not valid at line {line}, column {column}: {clip(message, 500)}{pointer}"


def _aval(kind: Any, what: str, dtypes: dict[str, np.dtype]) -> Aval:
    if not str(kind).startswith("tensor<"):
        raise InvalidProgramError(f"{what} of @main is a {kind}; only tensors can be passed in and out")
    tensor = ir.ShapedType(kind)
    if not tensor.has_static_shape or "bounds" in str(kind):
        raise NonStaticShapeError(f"{what} of @main is a {kind}; give every dimension a size")
    if str(tensor.element_type) not in dtypes:
        raise UnsupportedDTypeError(f"{what} of @main is a {kind}, and JAX has no array of {tensor.element_type}")
    return jax.core.ShapedArray(tuple(tensor.shape), dtypes[str(tensor.element_type)])


def _type_text(kind: Any) -> str:
    if not isinstance(kind, ir.RankedTensorType):
        return ""
    return f"{kind.element_type}[{','.join(map(str, kind.shape))}]"


def _items(sequence: Any) -> list[Any]:
    # Iterating over one of the bindings' lists ends in an exception, which costs more than reading the list.
    return [sequence[index] for index in range(len(sequence))]


def _op_locations(module: Any) -> list[Any]:
    """The location of each op, after those of the ops inside it."""
    locations, advance = [], ir.WalkResult.ADVANCE

    def visit(op: Any) -> Any:
        locations.append(op.location)
        return advance

    module.operation.walk(visit)
    return locations


def _spans(parsed: Any) -> Iterator[range]:
    """The lines of each op of a module that was parsed from MLIR's own text, in the order of `_op_locations`."""
    last = 0
    for location in _op_locations(parsed):
        # An op that a short form such as `reduce applies add` implies has no line of its own.
        first = location.start_line - 1 if _IS_FILE(location) else last
        # An op with regions is closed on the line after the last op inside it.
        last = last + 1 if last > first else first
        yield range(first, last + 1)


def _locations(module: Any, text: str) -> list[Any]:
    """For each line of a module's text, the location of the op that ends there, or None."""
    found: list[Any] = [None] * (text.count("\n") + 1)
    # Locations only annotate, so a module whose text MLIR cannot read back must still compile.
    with contextlib.suppress(ir.MLIRError):
        locations, spans = _op_locations(module), list(_spans(ir.Module.parse(text, module.context)))
        if len(locations) == len(spans):
            ends = {lines[-1]: location for lines, location in zip(spans, locations, strict=True)}
            found = [*map(ends.get, range(len(found)))]
    return found


def _place(location: Any, is_wanted: Callable[[str], bool]) -> str:
    """The innermost `file:line` of a location that is in a wanted file, or nothing."""
    if _IS_NAME(location):
        return _place(location.child_loc, is_wanted)
    if _IS_CALL(location):
        return _place(location.callee, is_wanted) or _place(location.caller, is_wanted)
    if _IS_FILE(location):
        return f"{file}:{location.start_line}" if is_wanted(file := location.filename) else ""
    parts = location.locations if _IS_FUSED(location) else ()
    return next(filter(None, (_place(part, is_wanted) for part in parts)), "")
