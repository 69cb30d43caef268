"""Which of a program's ops went into which kernel."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

from tenzr_lab.analysis.costs import counts
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.analysis.stages.listing import sorted_lines
from tenzr_lab.program import text
from tenzr_lab.program.ir import Op, OpId, walk
from tenzr_lab.program.sites import Locator
from tenzr_lab.program.source import Source

# XLA replaces these instructions with new ones that have no metadata. The primitives that can lead to each:
_REWRITTEN = {
    "convolution": frozenset({"conv_general_dilated"}),
    "dot": frozenset({"dot_general"}),
    "reduce-window": frozenset(
        f"{kind}{how}" for kind in ("cum", "reduce_", "reduce_window_") for how in ("sum", "prod", "max", "min")
    ),
}
_REWRITABLE = frozenset().union(*_REWRITTEN.values())
_PRODUCTS = ("dot", "convolution")
# XLA adds these to change an array's layout or dtype, and gives them the metadata of the op beside them.
_MOVES = {"bitcast", "broadcast", "convert", "copy", "pad", "reshape", "reverse", "slice", "transpose"}
_MOVING_OPS = re.compile(
    "broadcast_in_dim|convert|copy|gather|pad|reshape|rev|slice|split|squeeze|stack|tile|transpose"
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One instruction that XLA launches, with the ops and source lines behind it."""

    name: str
    type: str
    ops: tuple[str, ...]
    """The program's ops that have a part in it. The compiler may put a cheap op in several kernels.

    A kernel that only moves data for an op, as a copy before a matmul does, has the names of its own instructions.
    """
    sources: tuple[Source, ...]


def kernels(module: hlo.HloModule, locator: Locator, ops: Sequence[Op] = ()) -> list[Kernel]:
    """A module's kernels. The program's `ops` serve to name those that XLA made of one op and left without metadata."""
    found = {step.name: of_instruction(module, step, locator) for step in module.kernels}
    unnamed = {step.name for step in module.kernels if not any(op_ids(module, step, locator))}
    rewritable = [(i, op) for i, op in walk(ops) if op.primitive in _REWRITABLE] if unnamed else []
    while unnamed and rewritable:
        group, before, after = _connected(module, min(unnamed), unnamed)
        unnamed -= {step.name for step in group}
        if not (candidates := _made_from(module, locator, group, before, after, rewritable)):
            continue
        name, lines = " or ".join(sorted({op.name for op in candidates})), {op.source for op in candidates}
        sources = tuple(filter(None, lines)) if len(lines) == 1 else ()
        has_product = any(step.operation in _PRODUCTS for kernel in group for step in _steps(module, kernel))
        for kernel in group:
            own = _opcodes(module, kernel)
            names = own if has_product and _MOVES.issuperset(own) else (name,)
            found[kernel.name] = Kernel(kernel.name, kernel.type, names, sources)
    return list(found.values())


def _steps(module: hlo.HloModule, kernel: hlo.Instruction) -> list[hlo.Instruction]:
    """The instructions inside a kernel, without parameters and constants, and then the kernel itself."""
    return [step for step in (*module.inside(kernel), kernel) if step.opcode not in ("parameter", "constant")]


def _opcodes(module: hlo.HloModule, kernel: hlo.Instruction) -> tuple[str, ...]:
    """The distinct opcodes that do a kernel's work."""
    steps = (step for step in _steps(module, kernel) if step.is_kernel and step.opcode != "fusion")
    return tuple(dict.fromkeys(step.opcode for step in steps))


def _connected(module: hlo.HloModule, start: str, unnamed: set[str]) -> tuple[list[hlo.Instruction], ...]:
    """The unnamed kernels that are connected to `start`, the instructions that feed them, and those that they feed."""
    queue, seen = [module.by_name[start]], {start}
    before: list[hlo.Instruction] = []
    after: list[hlo.Instruction] = []
    for step in queue:
        for neighbours, outside in ((module.operands(step), before), (module.users[step.name], after)):
            for near in (near for near in neighbours if near.name not in seen and near.opcode != "constant"):
                seen.add(near.name)
                is_view = near.opcode == "bitcast" and all(each.name in unnamed for each in module.operands(near))
                (queue if near.name in unnamed or is_view else outside).append(near)
    return [step for step in queue if step.name in unnamed], before, after


def _made_from(
    module: hlo.HloModule,
    locator: Locator,
    group: Sequence[hlo.Instruction],
    before: Sequence[hlo.Instruction],
    after: Sequence[hlo.Instruction],
    rewritable: Sequence[tuple[OpId, Op]],
) -> list[Op]:
    """The ops that these kernels can have come from, going by their kind, their operands' sizes and their place."""
    primitives = {name for kernel in group for step in _steps(module, kernel) for name in _primitives_behind(step)}
    sizes = {array.size for step in before for array in step.arrays}
    first = max((op_id[0] for step in before for op_id in op_ids(module, step, locator)), default=0)
    last = min((max(ids)[0] for step in after if (ids := list(op_ids(module, step, locator)))), default=math.inf)
    found = [(op_id, op) for op_id, op in rewritable if op.primitive in primitives]
    found = [(op_id, op) for op_id, op in found if op.inputs[0].aval.size in sizes] or found
    found = [(op_id, op) for op_id, op in found if first <= op_id[0] <= last] or found
    return [op for _, op in found]


def _primitives_behind(step: hlo.Instruction) -> frozenset[str]:
    """The primitives that XLA could have rewritten to an instruction."""
    names = _REWRITTEN.get(step.operation, frozenset())
    if step.opcode != "reduce-window":
        return names
    # A large reduction becomes windows that do not overlap, and a cumulative one becomes windows that slide.
    is_strided = "stride=" in step.attribute("window")
    return frozenset(name for name in names if "window" in name or name.startswith("cum") != is_strided)


def op_ids(module: hlo.HloModule, kernel: hlo.Instruction, locator: Locator) -> Iterator[OpId]:
    """The id of the op behind each of a kernel's instructions, where that is known."""
    return filter(None, (locator.op_id(module.location(step), step.primitive) for step in _steps(module, kernel)))


def of_instruction(module: hlo.HloModule, kernel: hlo.Instruction, locator: Locator) -> Kernel:
    """One kernel, with the ops and lines that its metadata names."""
    ops: dict[tuple[int | None, str], str] = {}  # Names, by the index of the top-level op and the scope inside that.
    sources, moved_for = set(), set()
    steps = _steps(module, kernel)
    for step in steps:
        location = module.location(step)
        if (op := locator.top_level_op(location)) is not None:
            source = locator.source(location)
            if _is_named_after_neighbour(module, step):
                moved_for.add(source)
                continue
            # Inside a call or a loop, only JAX's name for the primitive says which op it was.
            is_inner = op.operator.bodies and source != op.source
            name = text.title(op.operator.bodies[0]) if op.is_call else op.name
            name = step.primitive if is_inner else name
            # A matmul that XLA merged with the transpose after it has the metadata of that transpose.
            if step.operation in _PRODUCTS and _MOVING_OPS.search(step.primitive):
                (name,) = _REWRITTEN[step.operation]
            ops.setdefault((location[0], step.scope if is_inner else ""), name)
            sources.add(source)
    if not ops:
        for opcode in _REWRITTEN.keys() & {step.operation for step in steps}:
            if (op := locator.only_line_of(_REWRITTEN[opcode])) is not None:
                ops[0, opcode] = op.name
                sources.add(op.source)
    if moved_for and not ops:
        return Kernel(kernel.name, kernel.type, _opcodes(module, kernel), sorted_lines(moved_for))
    in_order = tuple(name for _, name in sorted(ops.items(), key=lambda item: item[0][0] or 0))
    return Kernel(kernel.name, kernel.type, in_order, sorted_lines(sources))


def _is_named_after_neighbour(module: hlo.HloModule, step: hlo.Instruction) -> bool:
    """Whether an instruction only moves data, though its metadata names an op that computes."""
    if step.opcode == "fusion":  # As a rule, it repeats the metadata of an instruction inside it.
        is_repeated = any(inner.scope == step.scope for inner in module.inside(step))
        return is_repeated or _MOVES.issuperset(_opcodes(module, step))
    return step.opcode in _MOVES and not _MOVING_OPS.search(step.primitive)


@dataclasses.dataclass(frozen=True)
class Fusion:
    kernels: Sequence[Kernel]
    traffic: tuple[float, float] | None
    """The bytes read and written with each op on its own, and as compiled. None if they depend on values."""
    device: str
    devices: int


def analyse(part: Part) -> Fusion:
    assert part.executable is not None
    ops, module = part.program.ops, hlo.of_executable(part.executable)
    found = kernels(module, Locator(part.executable.sites, ops), ops)
    traffic = counts.traffic(part.program, part.executable)
    return Fusion(found, traffic, part.executable.compiled.device, module.devices)
