"""A StableHLO module, as a compiler is given it: lowered from a program, or written by hand."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, pjrt, settings, stablehlo
from tenzr_lab.compat.describe import describe_settings
from tenzr_lab.errors import LimitError
from tenzr_lab.program import key, sites
from tenzr_lab.program.ir import Value
from tenzr_lab.program.program import Program, lower
from tenzr_lab.program.sites import Sites

_MAX_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class Module:
    text: str
    inputs: Sequence[arrays.Aval]
    outputs: Sequence[arrays.Aval]
    where: Callable[[int], str]
    """From the number of a line of `text` to the user's line, such as `line 3: y = f(x)`; empty if unknown."""
    lowered: jax.stages.Lowered | None = None
    """If it is a program's."""
    trace_seconds: float = 0.0
    seconds: float = 0.0
    """For tracing and lowering together."""
    sites: Callable[[], Sites] = lambda: Sites((), (), (), ())

    @property
    def devices(self) -> int:
        counts = re.findall(r"mhlo\.num_(?:partitions|replicas) = ([0-9]+)", self.text[:1000])
        return max(map(int, counts), default=1)

    @property
    def constants(self) -> Sequence[Any]:
        """Arrays that `@main` takes before the inputs."""
        return () if self.lowered is None else pjrt.hidden_constants(self.lowered)

    def located_text(self) -> str:
        return self.text if self.lowered is None else self.lowered.as_text(debug_info=True)


def parse(source: str | bytes, *, for_calling: bool = True) -> Module:
    """Raises `InvalidProgramError`, `NonStaticShapeError`, `UnsupportedDTypeError` or `LimitError`."""
    if len(source) > _MAX_BYTES:
        raise LimitError("the StableHLO is over the limit of 256 MB; pass large constants as inputs")
    text, inputs, outputs, lines = stablehlo.parse(source, for_calling=for_calling)

    def where(line: int) -> str:
        return f"line {lines[line - 1]} of the StableHLO" if 0 < line <= len(lines) and lines[line - 1] else ""

    return Module(text, inputs, outputs, where)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Handwritten(Program):
    """Stands for a module where the cache expects a program. It has no ops."""

    module: Module

    @functools.cached_property
    def key(self) -> str:
        return key.digest("handwritten", self.module.text, describe_settings(self.settings))


def handwritten(source: str | bytes) -> Handwritten:
    module = parse(source)
    # In what jax 0.12 lowers, large constants are leading arguments.
    hidden = module.text.partition("@main(")[2].partition("\n")[0].count("jax.const = true")
    inputs = tuple(Value(f"{'constant' if i < hidden else 'arg'}{i}", aval) for i, aval in enumerate(module.inputs))
    outputs = tuple(Value(f"result{index}", aval) for index, aval in enumerate(module.outputs))
    under = dict(settings.current())
    if any(value.dtype.name in ("float64", "int64", "uint64", "complex128") for value in (*inputs, *outputs)):
        under["jax_enable_x64"] = True
    return Handwritten(inputs, (), outputs, (), tuple(under.items()), module=module)


def module_of(program: Program) -> Module:
    """Raises `InvalidProgramError` if JAX cannot lower the program."""
    if isinstance(program, Handwritten):
        return program.module
    lowered, trace_seconds, seconds = lower(program)
    found = functools.cache(lambda: sites.of_lowering(program.ops, lowered))

    def where(line: int) -> str:
        locator, known = sites.Locator(found(), program.ops), found().stablehlo
        source = _source(text, line, lambda index: locator.source(known[index]) if index < len(known) else None)
        return "" if source is None else f"{source}: {source.text}"

    text = lowered.as_text()
    inputs, outputs = program.types
    return Module(text, inputs, outputs, where, lowered, trace_seconds, seconds, found)


def _source(text: str, line: int, source_at: Callable[[int], Any]) -> Any:
    """An op with regions has its location on its last line, and one in a function of JAX's has its caller's."""
    lines, index = text.splitlines(), line - 1
    for _ in range(32):
        if not 0 <= index < len(lines):
            break
        indent = lines[index][: len(lines[index]) - len(lines[index].lstrip())]
        closing = (i for i in range(index, len(lines)) if lines[i].startswith(indent + "}"))
        if source := source_at(index) or (lines[index].endswith("{") and source_at(next(closing, index))):
            return source
        headers = (re.match(r" *func\.func \w+ (@\S+?\()", earlier) for earlier in lines[index::-1])
        name = next((header[1] for header in headers if header), "@main(")
        index = next((i for i, other in enumerate(lines) if f"call {name}" in other), -1)
    return None
