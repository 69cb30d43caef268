"""Parsing StableHLO with the MLIR that jaxlib bundles."""

import re
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax._src.lib.mlir import ir

from tenzr_lab.compat.arrays import Aval
from tenzr_lab.errors import InvalidProgramError, NonStaticShapeError, UnsupportedDTypeError, first_line
from tenzr_lab.units import clip

_BYTECODE = b"ML\xefR"
_DTYPES = (
    "bool int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
)


class Parsed(NamedTuple):
    text: str
    """As MLIR prints it, with no locations."""
    inputs: tuple[Aval, ...]
    outputs: tuple[Aval, ...]
    lines: list[int | None]
    """For each line of `text`, its number in the source."""


def parse(source: str | bytes, *, for_calling: bool) -> Parsed:
    """Text, MLIR bytecode, or the portable bytecode of `jax.export`. Only `for_calling` are its types read."""
    with mlir.make_ir_context():
        module = _module(source)
        if not for_calling:
            return Parsed(str(module), (), (), [])
        functions = {op.sym_name.value: op for op in module.body.operations if op.operation.name == "func.func"}
        if hollow := next((name for name, op in functions.items() if not len(op.regions[0].blocks)), None):
            raise InvalidProgramError(f"@{hollow} has no body")
        if "main" not in functions:
            found = ", ".join(f"@{name}" for name in functions) or "no function"
            raise InvalidProgramError(f"the module has {clip(found, 200)}; call the one to run @main")
        if "private" in str(functions["main"].sym_visibility):
            raise InvalidProgramError("@main is private; make it public")
        main, dtypes = (
            functions["main"].type,
            {_spelling(name): np.dtype(getattr(jnp, name)) for name in _DTYPES.split()},
        )
        inputs = tuple(_aval(kind, f"input {index}", dtypes) for index, kind in enumerate(main.inputs))
        outputs = tuple(_aval(kind, f"output {index}", dtypes) for index, kind in enumerate(main.results))
        located = module.operation.get_asm(enable_debug_info=True)
        return Parsed(str(module), inputs, outputs, _source_lines(located))


def _module(source: str | bytes) -> Any:
    try:
        if isinstance(source, bytes) and source.startswith(_BYTECODE) and b"StableHLO_v" in source[:32]:
            return ir.Module.parse(str(_jax.mlir.deserialize_portable_artifact(source)))
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        found = [(re.search(r":([0-9]+):([0-9]+)", str(d.location)), d.message) for d in error.error_diagnostics]
        place, message = found[0] if found else (None, first_line(error))
        raise InvalidProgramError(_complaint(source, place, message)) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidProgramError(f"the StableHLO is not valid text or bytecode: {first_line(error, 80)}") from None


def _complaint(source: str | bytes, place: re.Match[str] | None, message: str) -> str:
    lines = source.split("\n") if isinstance(source, str) else []
    if place is None or not 0 < int(place[1]) <= len(lines):
        return f"the StableHLO is not valid: {clip(message, 500)}"
    line, column = int(place[1]), int(place[2])
    pointer = f"\n{lines[line - 1]}\n{'^':>{column}}" if len(lines[line - 1]) <= 200 else ""
    return f"the StableHLO is not valid at line {line}, column {column}: {clip(message, 500)}{pointer}"


def _spelling(dtype: str) -> str:
    return str(mlir.dtype_to_ir_type(np.dtype(getattr(jnp, dtype))))


def _aval(kind: Any, what: str, dtypes: dict[str, np.dtype]) -> Aval:
    if not str(kind).startswith("tensor<"):
        raise InvalidProgramError(f"{what} of @main is a {kind}; only tensors can be passed in and out")
    tensor = ir.ShapedType(kind)
    if not tensor.has_static_shape or "bounds" in str(kind):
        raise NonStaticShapeError(f"{what} of @main is a {kind}; give every dimension a size")
    if str(tensor.element_type) not in dtypes:
        raise UnsupportedDTypeError(f"{what} of @main is a {kind}, and JAX has no array of {tensor.element_type}")
    return core.ShapedArray(tuple(tensor.shape), dtypes[str(tensor.element_type)])


def _source_lines(located: str) -> list[int | None]:
    aliases = dict(re.findall(r'(?m)^(#loc[0-9]*) = loc\("-":([0-9]+):', located))
    uses = (re.search(r"loc\((#loc[0-9]*)\)$", line[-24:]) for line in located.splitlines() if line[:4] != "#loc")
    return [int(aliases[use[1]]) if use and use[1] in aliases else None for use in uses]
