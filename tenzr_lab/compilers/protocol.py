"""What the workbench needs from a compiler."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax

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
