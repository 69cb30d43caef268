"""The one reader of XLA's buffer assignment: which array is in which memory, from which step to which.

The assignment gives each value its place in memory. How long the value stays there follows from the scheduled HLO.
A CPU's executable has its assignment as a protobuf. A plugin, such as a GPU's, gives it only as text in a dump.

One array can be many of XLA's values: a loop has a value for its carry at the start of the body, at its end and after
the loop, all in the same memory. Here those become one `Buffer`.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenzr_lab import memos
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.compat import assignment
from tenzr_lab.compat.assignment import Allocation, Placed
from tenzr_lab.compilers.executable import Compiled
from tenzr_lab.compilers.files import DumpFiles

_WHOLE = -1
_HELD_ONLY = -2  # The key for the operands of an asynchronous op, which stay alive but are not in its result.
_Contents = dict[int, list[Placed]]
"""The values in an instruction's result, by their position in its tuple; or under `_WHOLE`, for an array."""
# A loop's output starts as an array that only these opcodes have made.
_FILLS = ("broadcast", "constant", "copy", "bitcast", "parameter", "tuple", "get-tuple-element")


class Buffer(NamedTuple):
    """An array in memory, from the step `start` to the step `end`, both included."""

    array: hlo.Array
    bytes: int
    start: int
    end: int
    writer: hlo.Instruction
    position: int
    """The buffer's position among the writer's results."""
    allocation: int
    is_phi: bool
    """Whether XLA's value only stands for another one, as a loop's parameter or a branch's result does."""
    is_output: bool = False


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The buffers of a compiled module, and the steps that their lifetimes are counted in."""

    module: hlo.HloModule
    steps: Sequence[hlo.Instruction]
    """In the order that they run. A loop's body comes once, before the loop itself."""
    buffers: Sequence[Buffer]
    total: int
    """The bytes of all allocations."""
    temporary: int
    """The bytes of the allocations that hold no input, output or constant."""


@memos.by_identity
def of_compiled(compiled: Compiled) -> Assignment | None:
    """An executable's assignment. None if only a dump would have it, and the compile left no dump."""
    if compiled.files is not None:
        return of_dump(compiled.files)
    allocations = compiled.allocations()
    return _read(hlo.parse_once(compiled.optimised_text()), allocations) if allocations else None


@memos.by_identity
def of_dump(files: DumpFiles) -> Assignment | None:
    """The assignment in a dump, if it has one."""
    allocations = assignment.from_text(files.text("buffer-assignment.txt"))
    return _read(hlo.parse_once(files.hlo), allocations) if allocations else None


def _read(module: hlo.HloModule, allocations: Sequence[Allocation]) -> Assignment:
    kept = [allocation for allocation in allocations if not allocation.is_elsewhere]
    schedule = _Schedule(module, [value for allocation in allocations for value in allocation.values])
    steps = schedule.steps
    slots: dict[tuple[int, int, int], list[Buffer]] = defaultdict(list)  # By allocation, offset and size.
    for number, allocation in enumerate(kept):
        for placed in allocation.values:
            if placed not in schedule.starts or not placed.size:
                continue
            step, start, end = module.by_name[placed.instruction], schedule.starts[placed], schedule.ends[placed]
            is_input = step.parameter is not None and allocation.is_given and not start
            if allocation.is_given and not allocation.is_returned:  # A constant, or an input that is not donated.
                start, end = 0, len(steps)
            if (array := step.array_at(placed.path)) is not None:
                is_phi = step.opcode in ("while", "conditional", "parameter") and not is_input
                position = placed.path[0] if placed.path else 0
                buffer = Buffer(array, placed.size, start, end, step, position, number, is_phi)
                slots[number, placed.offset, placed.size].append(buffer)

    loop_ends = {
        inner.name: moment
        for moment, step in enumerate(steps)
        if step.opcode == "while"
        for inner in module.steps_in(*step.called)
        if inner.parameter is not None
    }
    buffers = []
    for values in slots.values():
        for buffer in _merged(module, sorted(values, key=lambda value: (value.start, value.end)), loop_ends):
            is_output = kept[buffer.allocation].is_returned and buffer.end >= len(steps)
            buffers.append(buffer._replace(end=min(buffer.end, len(steps) - 1), is_output=is_output))
    temporary = sum(allocation.size for allocation in kept if not (allocation.is_given or allocation.is_returned))
    return Assignment(module, steps, buffers, sum(allocation.size for allocation in kept), temporary)


class _Schedule:
    """Follows the values through a module, to find the step that makes each one and the last step that needs it."""

    def __init__(self, module: hlo.HloModule, values: Sequence[Placed]) -> None:
        self.steps: list[hlo.Instruction] = []
        self.starts: dict[Placed, int] = {}
        self.ends: dict[Placed, int] = {}
        self._module = module
        self._visited: dict[str, _Contents] = {}
        self._made: dict[str, _Contents] = defaultdict(lambda: defaultdict(list))
        for value in values:
            self._made[value.instruction][value.path[0] if value.path else _WHOLE].append(value)
        self._run(module.entry, ())

    def _run(self, computation: str, arguments: Sequence[_Contents]) -> _Contents:
        """Add a computation's steps, and return its result."""
        if computation in self._visited:
            return self._visited[computation]
        results: dict[str, _Contents] = {}
        first = len(self.steps)
        returned = self._visited[computation] = {}
        for step in self._module.computations.get(computation, ()):
            operands, made = [results.get(name, {}) for name in step.operands], self._made.get(step.name, {})
            if step.parameter is None:
                passed = self._passed_on(step, operands)
            else:
                passed = arguments[step.parameter] if step.parameter < len(arguments) else {}
            results[step.name], now = passed | made, len(self.steps)
            self.starts |= dict.fromkeys(_all_in(made), now if step.parameter is None else first)
            reads = () if step.opcode in ("get-tuple-element", "call") else operands
            self.ends |= dict.fromkeys(_all_in(*reads, results[step.name]), now)
            self.steps.append(step)
            if step.is_root:
                returned |= results[step.name]
        self.ends |= dict.fromkeys(_all_in(returned), len(self.steps))
        return returned

    def _passed_on(self, step: hlo.Instruction, operands: Sequence[_Contents]) -> _Contents:
        """The values in a step's result that other steps made. The computations that it calls are run here."""
        match step.opcode:
            case "tuple":
                return {position: _all_in(operand) for position, operand in enumerate(operands)}
            case "get-tuple-element":  # The elements of a tuple inside a tuple are not told apart.
                return {_WHOLE: operands[0].get(int(step.attribute("index")), operands[0].get(_WHOLE, []))}
            case "call":
                return self._run(step.called[0], operands)
            case "conditional":
                branches = [self._run(name, [given]) for name, given in zip(step.called, operands[1:], strict=False)]
                return branches[0] if branches else {}
            case "while":
                for name in step.called:
                    self._run(name, operands)
        if step.opcode.endswith("-start"):  # An asynchronous op reads its operands until it is done.
            inner = self._run(step.called[0], operands) if step.opcode == "async-start" else {}
            return {_HELD_ONLY: _all_in(*operands), 1: _all_in(inner)}
        if step.opcode.endswith("-done"):
            return {_WHOLE: _all_in({**operands[0], _HELD_ONLY: []})}
        is_view = step.opcode == "while" or step.name not in self._made
        return operands[0] if operands and is_view else {}


def _all_in(*contents: _Contents) -> list[Placed]:
    return [value for each in contents for values in each.values() for value in values]


def _merged(module: hlo.HloModule, values: Sequence[Buffer], loop_ends: dict[str, int]) -> Iterator[Buffer]:
    """Merge the values in one piece of memory into the arrays that they stand for, each with its writer.

    `loop_ends` has, for the parameter of each loop's body and condition, the step at which that loop ends.
    """
    current, loop_end = values[0], loop_ends.get(values[0].writer.name, -1)
    for value in values[1:]:
        is_in_loop, starts_loop = value.start <= loop_end, value.writer.name in loop_ends
        loop_end = max(loop_end, loop_ends.get(value.writer.name, -1))
        written = current if value.is_phi else value
        if is_in_loop or (value.is_phi and (not starts_loop or _is_fill(module, current.writer))):
            current = written._replace(start=current.start, end=max(current.end, value.end, loop_end))
        else:
            # A kernel that writes over its operand needs one buffer, and not two.
            if current.start < value.start:
                yield current._replace(end=min(current.end, value.start - 1))
            current = written._replace(start=value.start, end=max(current.end, value.end, loop_end), array=value.array)
    yield current


def _is_fill(module: hlo.HloModule, step: hlo.Instruction) -> bool:
    """Whether an instruction only makes an empty array for a loop to write into."""
    steps = module.inside(step) if step.opcode == "fusion" else (step,)
    is_simple = all(inner.opcode in _FILLS for inner in steps) or "AllocateBuffer" in step.text
    return is_simple and step.parameter is None and all(_is_fill(module, operand) for operand in module.operands(step))
