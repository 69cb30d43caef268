"""What the workbench needs from a compiler."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax

from tenzr_lab.program.program import Program

Options = Mapping[str, bool | int | float | str]


@dataclasses.dataclass(frozen=True)
class Costs:
    """A compiler's own estimates for one run, in bytes. None where it gives none."""

    traffic_before: float | None
    traffic_after: float | None
    working_memory: int | None
    """Outputs and temporary buffers."""


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What a compiler makes of one StableHLO module."""

    run: Callable[..., list[Any]]
    """Takes the inputs, unchecked, and returns the outputs."""
    optimised_text: Callable[[], str]
    dump: Callable[[], tuple[dict[str, Any], list[bytes]]]
    """JSON and bytes for `Compiler.load`. Raises `NotSerialisable`. Call it before the first run."""
    costs: Costs
    seconds: float
    """The time that the compile itself took."""
    nbytes: int
    device: str


class Compiler(Protocol):
    """Turns StableHLO into something that runs."""

    name: str

    def revision(self) -> str:
        """Everything about the compiler and its client that could change an executable."""

    def compile(self, module: jax.stages.Lowered, options: Options) -> Compiled:
        """Compile a lowered module, or raise `CompileError`."""

    def passes(self, module: jax.stages.Lowered) -> list[tuple[str, str]]:
        """Compile again, and return the module as it arrived and after each pass, with the pass's name."""

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        """What `Compiled.dump` wrote for this program, whose bytes have been checked."""
