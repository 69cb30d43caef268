"""A StableHLO module, as a compiler is given it: lowered from a program, or written by hand."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, pjrt, settings, stablehlo
from tenzr_lab.compat.describe import describe_settings
from tenzr_lab.errors import LimitError
from tenzr_lab.program import ir, sites
from tenzr_lab.program.ir import Value
from tenzr_lab.program.program import Lowering, Program, lower
from tenzr_lab.program.sites import Locator, Sites
from tenzr_lab.program.source import Source

_MAX_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class Module:
    """The text of a module, with what a compiler needs to know about it."""

    text: str
    inputs: Sequence[arrays.Aval]
    outputs: Sequence[arrays.Aval]
    where: Callable[[int], str]
    """Gives the user's line for a line number of `text`, such as `line 3: y = f(x)`; empty if unknown."""
    devices: int
    constant_inputs: int = 0
    """How many of a handwritten module's inputs are large constants, which jax 0.12 passes before the others."""
    lowered: jax.stages.Lowered | None = None
    """JAX's own form of the module; None for a handwritten one."""
    trace_seconds: float = 0.0
    seconds: float = 0.0
    """The time that tracing and lowering took together."""
    sites: Callable[[], Sites] = lambda: Sites((), (), (), ())

    @property
    def constants(self) -> Sequence[Any]:
        """Arrays that `@main` takes before the inputs."""
        return () if self.lowered is None else pjrt.hidden_constants(self.lowered)

    def located_text(self) -> str:
        return self.text if self.lowered is None else self.lowered.as_text(debug_info=True)


def parse(source: str | bytes, *, for_calling: bool = True) -> Module:
    """Check StableHLO that is given as text or bytecode.

    Raises `InvalidProgramError`, `NonStaticShapeError`, `UnsupportedDTypeError` or `LimitError`.
    """
    if len(source) > _MAX_BYTES:
        raise LimitError("the StableHLO is over the limit of 256 MB; pass large constants as inputs")
    text, inputs, outputs, lines, devices, constants = stablehlo.parse(source, for_calling=for_calling)

    def where(line: int) -> str:
        return f"line {lines[line - 1]} of the StableHLO" if 0 < line <= len(lines) and lines[line - 1] else ""

    return Module(text, inputs, outputs, where, devices, constants)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Handwritten(Program):
    """Stands for a module where the cache expects a program. It has no ops."""

    module: Module

    @functools.cached_property
    def key(self) -> str:
        return ir.digest("handwritten", self.module.text, describe_settings(self.settings))


def handwritten(source: str | bytes) -> Handwritten:
    module = parse(source)
    hidden = module.constant_inputs
    inputs = tuple(Value(f"{'constant' if i < hidden else 'arg'}{i}", aval) for i, aval in enumerate(module.inputs))
    outputs = tuple(Value(f"result{index}", aval) for index, aval in enumerate(module.outputs))
    under = dict(settings.current())
    if any(value.dtype.name in ("float64", "int64", "uint64", "complex128") for value in (*inputs, *outputs)):
        under["jax_enable_x64"] = True
    return Handwritten(inputs, (), outputs, (), tuple(under.items()), module=module)


def module_of(program: Program, platform: str | None = None) -> Module:
    """Lower a program for a compiler's `platform`. Raises `InvalidProgramError` if JAX cannot lower it."""
    if isinstance(program, Handwritten):
        return program.module
    return of_lowering(program, lower(program, platform))


def of_lowering(program: Program, lowering: Lowering, *, is_direct: bool = False) -> Module:
    """The module of a lowered program. With `is_direct`, the program is one call, and JAX lowered its function."""
    lowered, trace_seconds, seconds = lowering
    text = lowered.as_text()
    found = functools.cache(lambda: sites.of_lowering(program.ops, lowered, text, is_direct=is_direct))

    def where(line: int) -> str:
        source = _source(stablehlo.read(text), line - 1, Locator(found(), program.ops))
        return "" if source is None else f"{source}: {source.text}"

    devices = stablehlo.device_count(lowered.compiler_ir())
    return Module(text, *program.types, where, devices, 0, lowered, trace_seconds, seconds, found)


def _source(functions: Mapping[str, stablehlo.Statement], index: int, locator: Locator) -> Source | None:
    """The source of the op on a line. An op without one, as in a function of JAX's own, takes that of its caller."""
    statements = [(name, each) for name, f in functions.items() for block in f.blocks for each in block.walk()]
    around = [(name, statement) for name, statement in statements if index in statement.lines]
    for _, statement in reversed(around):
        if (source := locator.source(locator.of_statement(statement))) is not None:
            return source
    calls = (each for _, each in statements if around and each.name == "func.call" and each.symbol == around[0][0])
    return next((_source(functions, call.lines[0], locator) for call in calls), None)
