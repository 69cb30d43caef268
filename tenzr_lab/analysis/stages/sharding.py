"""What the partitioner made of a program: how each array is spread, and the collectives between the devices."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, listing
from tenzr_lab.compat import arrays
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.program import text
from tenzr_lab.program.ir import Value
from tenzr_lab.program.program import Program
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source

_COLLECTIVE = re.compile(r"((?:ragged-)?all-(?:reduce|gather|to-all)|reduce-scatter|collective-(?:permute|broadcast))")
_BY_USER = re.compile(r"/(psum|pmax|pmin|all_gather|all_to_all|ragged_all_to_all|ppermute|reduce_scatter)[^/]*$")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange of data between devices."""

    kind: str
    type: str
    bytes: int
    """The size of its result on each device."""
    inserted: bool
    """Whether the partitioner added it. Otherwise the user wrote it, as a `psum` or the like."""
    source: Source | None


@dataclasses.dataclass(frozen=True)
class Spread:
    """How one array is laid out over the devices."""

    value: Value
    is_input: bool
    spec: str
    shard_shape: tuple[int, ...]
    tiles: dict[tuple[range, ...], list[int]]
    """Each part of the array, and the ids of the devices that hold it."""
    compiled: "Spread | None" = None
    """The layout in the compiled program, if that differs from the layout of the code's own array."""


def collectives(program: Program, executable: Executable) -> list[Collective]:
    return of_module(hlo.of_executable(executable), Locator(executable.sites, program.ops))


def of_module(module: hlo.HloModule, locator: Locator) -> list[Collective]:
    found = []
    # A TPU does a reduce-scatter as a fusion of this name, with an all-reduce of the whole array inside it.
    fused = {name for name in module.computations if name.startswith("all-reduce-scatter")}
    for step in (step for name, steps in module.computations.items() if name not in fused for step in steps):
        kind = _COLLECTIVE.match("reduce-scatter" if fused.intersection(step.called) else step.opcode)
        # An asynchronous collective is counted at its `-done`, since the type of its `-start` has the operands too.
        if kind and not step.opcode.endswith(("-start", "-update")):
            started = module.operands(step) if step.opcode.endswith("-done") else module.inside(step)
            located = next((each for each in (step, *started) if each.scope), step)
            source = locator.source(module.location(located))
            is_inserted = not _BY_USER.search(located.scope)
            found.append(Collective(kind[1], step.type, step.nbytes, is_inserted, source))
    return found


def _spreads(part: Part, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Spread]:
    """The layouts of a part's inputs and then of its outputs, given their shardings in the executable."""
    values, found = (*part.program.inputs, *part.program.outputs), []
    for index, (value, compiled) in enumerate(zip(values, (*inputs, *outputs), strict=True)):
        spread = _spread(value, compiled, index < len(inputs))
        if index < len(part.shardings) and part.shardings[index] is not None:
            actual = _spread(value, part.shardings[index], spread.is_input)
            spread = actual if _holders(actual) == _holders(spread) else dataclasses.replace(actual, compiled=spread)
        found.append(spread)
    return found


def _holders(spread: Spread) -> dict[tuple[range, ...], set[int]]:
    return {tile: set(ids) for tile, ids in spread.tiles.items()}


def _spread(value: Value, sharding: Any, is_input: bool) -> Spread:
    tiles: dict[tuple[range, ...], list[int]] = defaultdict(list)
    for device, index in arrays.reduced(sharding).devices_indices_map(value.shape).items():
        tiles[tuple(range(size)[part] for size, part in zip(value.shape, index, strict=True))].append(device.id)
    unnamed = "one device" if len(sharding.device_set) == 1 else "replicated" if len(tiles) == 1 else "split"
    spec = text.spec_text(getattr(sharding, "spec", unnamed))
    return Spread(value, is_input, spec, tuple(map(len, next(iter(tiles)))), dict(tiles))


@dataclasses.dataclass(frozen=True)
class Partitioning:
    spreads: Sequence[Spread]
    collectives: Sequence[Collective]
    per_device: listing.Listing


def analyse(part: Part) -> Partitioning | None:
    """How a part is spread over the devices. None if it runs on one device."""
    if (executable := part.executable) is None:
        return None
    compiled = executable.compiled
    spreads = [] if compiled.shardings is None else _spreads(part, *compiled.shardings())
    # An old jaxlib does not say how a target's arrays are spread, but its collectives are known.
    if not spreads and not (compiled.target and hlo.of_executable(executable).devices > 1):
        return None
    return Partitioning(spreads, collectives(part.program, executable), listing.of_stage("hlo", part))
