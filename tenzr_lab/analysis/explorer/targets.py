"""What a program needs of each target that it was compiled for: memory, kernels, and a lower bound on its time."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

from tenzr_lab.analysis.costs import counts, kernel_work
from tenzr_lab.analysis.explorer import code
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo, sharding
from tenzr_lab.compilers.cards import Card, Target, cards
from tenzr_lab.notes import Note, Wording

DEFAULT_SHARE = 0.75
"""How much of a card's memory JAX takes, unless `XLA_CLIENT_MEM_FRACTION` says otherwise."""
_DOES_NOT_FIT = "it does not fit the target {target}: the peak is {peak:size} on each card, "
_TOO_LARGE = Wording("memory", _DOES_NOT_FIT + "which has {memory:size}")
_OVER_SHARE = Wording(
    "memory",
    _DOES_NOT_FIT + "and JAX reserves {usable:size} of its {memory:size}; XLA_CLIENT_MEM_FRACTION raises that",
)
_ONLY_THE_LARGER = Wording(
    "memory",
    "it fits the target {target}, which has {memory:size} on each card, but not the smaller {title}: the peak is "
    "{peak:size}, and JAX reserves {usable:size} of that card. Use --target {smaller} for that one, as on Colab",
)
_FELL_BACK = Wording(
    "target",
    "XLA could not generate a kernel for one matrix product on {target}, so all of them were compiled as calls to "
    "cuBLAS. A real card would fuse some, so its kernels, its peak and its bound may differ",
)
_IDLE_CARDS = Wording(
    "target",
    "the program uses {used} of the {count} cards of {target}; give its inputs a NamedSharding over {count} devices, "
    "for which an AbstractMesh will do",
)


@dataclasses.dataclass(frozen=True)
class TargetRow:
    """The program on one target. Figures are for each device, and None where they are unknown or do not apply."""

    target: str
    part: Part = dataclasses.field(repr=False)
    device: str | None = None
    """None if the compile failed."""
    kernels: int | None = None
    libraries: tuple[str, ...] = ()
    """The library behind each kernel that is a call to one."""
    collectives: int | None = None
    peak_bytes: int | None = None
    memory_bytes: int | None = None
    fits: bool | None = None
    """Whether the peak is within the share of the card's memory that JAX takes by default."""
    bound_s: float | None = None
    """A lower bound on the time of one call."""


@dataclasses.dataclass(frozen=True)
class Targets:
    rows: Sequence[TargetRow]
    notes: Sequence[Note]


def compare(names: Sequence[str], parts: Sequence[Part]) -> Targets:
    """A row for each named target, given the part that was compiled for it, and the notes on those rows."""
    rows = [_row(name, part) for name, part in zip(names, parts, strict=True)]
    return Targets(rows, [note for row in rows for note in _notes(row, names)])


def _notes(row: TargetRow, names: Sequence[str]) -> Iterator[Note]:
    if (executable := row.part.executable) is None or (target := executable.compiled.target) is None:
        return
    peak, memory = row.peak_bytes or 0, target.card.memory
    if row.fits is False:
        wording = _TOO_LARGE if peak > memory else _OVER_SHARE
        yield wording.at(None, target=row.target, peak=peak, memory=memory, usable=memory * DEFAULT_SHARE)
    elif row.fits and target.card.smaller:
        smaller = Target(cards()[target.card.smaller], target.count)
        if peak > (usable := smaller.card.memory * DEFAULT_SHARE) and smaller.name not in names:
            other = {"smaller": smaller.name, "title": smaller.card.title, "usable": usable}
            yield _ONLY_THE_LARGER.at(None, target=row.target, peak=peak, memory=memory, **other)
    if executable.compiled.fell_back:
        yield _FELL_BACK.at(None, target=row.target)
    if (used := hlo.of_executable(executable).devices) < target.count:
        yield _IDLE_CARDS.at(None, used=used, count=target.count, target=row.target)


def _row(name: str, part: Part) -> TargetRow:
    if (executable := part.executable) is None:
        return TargetRow(name, part)
    module, counted, compiled = hlo.of_executable(executable), counts.counts(part), executable.compiled
    libraries = tuple(filter(None, map(code.library_of, module.kernels)))
    collectives = len(sharding.collectives(part.program, executable))
    peak = None if math.isnan(counted.peak) else int(counted.peak)
    row = TargetRow(name, part, compiled.device, counted.kernels, libraries, collectives, peak)
    if compiled.target is None:
        return row
    card = compiled.target.card
    fits = None if peak is None else peak <= card.memory * DEFAULT_SHARE
    return dataclasses.replace(row, memory_bytes=card.memory, fits=fits, bound_s=_bound(module, card))


def _bound(module: hlo.HloModule, card: Card) -> float:
    """A lower bound on the seconds that a module's kernels take, one after another, at the card's published rates.

    Each takes as long as its matrix products or its memory traffic, whichever is longer. Anything uncertain counts as
    nothing: other arithmetic, convolutions, collectives, launches, branches, loops of unknown length, and traffic that
    the L2 cache could hold.
    """
    total = 0.0
    for kernel in module.kernels:
        products = [step for step in (*module.inside(kernel), kernel) if step.operation == "dot"]
        computing = sum(_or_zero(kernel_work.flops_of(module, step)) / _rate(module, step, card) for step in products)
        moved = _or_zero(kernel_work.of_kernel(module, kernel).bytes) if kernel.opcode == "fusion" or products else 0.0
        uncached = moved - 2 * card.device["l2_cache_size"]  # The cache may be full of inputs, and end full of outputs.
        total += _or_zero(module.launches[kernel.name]) * max(computing, uncached / card.device["memory_bandwidth"])
    return total


def _or_zero(figure: float) -> float:
    return 0.0 if math.isnan(figure) else figure


def _rate(module: hlo.HloModule, product: hlo.Instruction, card: Card) -> float:
    """The card's FLOP/s for a matrix product. An f32 product counts at the rate of TF32."""
    # An algorithm that was asked for may compute in a narrower type than its operands'.
    is_narrowed = re.search(r"(?i)dot_(?:bf16|f16|any_f8)", product.text) is not None
    rate = None if is_narrowed else card.tflops.get(module.operands(product)[0].arrays[0].dtype)
    return 1e12 * (rate or max(card.tflops.values()))
