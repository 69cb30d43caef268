"""The one reader of optimised HLO.

It reads text, which is all that pass dumps and other PJRT clients give. jaxlib's `HloModule` is no alternative: its
instructions show neither their metadata nor the computations that they call, and jaxlib 0.7 cannot list them.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tenzr_lab.compat.assignment import HOST_SPACE
from tenzr_lab.compat.sources import is_user_file
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.introspect.collector import collector_paused
from tenzr_lab.program.sites import Location, op_index

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*)?\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_NAME = re.compile(r"%([\w.-]+)")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_PLACE = re.compile(r'source_file="([^"]*)" source_line=([0-9]+)')
_FRAME = re.compile(r"stack_frame_id=([0-9]+)")
_SCOPE = re.compile(r'op_name="([^";]*)')
_ARRAY = re.compile(r"\b(([a-z]+)([0-9]{0,3})\w*)\[([0-9,<=]*)\]")
_LAYOUT = re.compile(r"\{[^{}]*\}|/\*.*?\*/")
# These name or rearrange buffers, and launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}
_CONTROL = frozenset({"call", "while", "conditional"})
_CONTAINERS = _CONTROL | {"fusion"}
_LIBRARY_OPERATIONS = {
    "dot": re.compile(r"__cublas\$(gemm|lt\$matmul)"),
    "convolution": re.compile(r"__cudnn\$conv(Forward|Backward|BiasActivation)"),
    "attention": re.compile(r"__cudnn\$fmha"),
}
_TRIPS = re.compile(r"known_trip_count\W+n\W+([0-9]+)")


class Array(NamedTuple):
    """One array in a type."""

    dtype: str
    """The dtype as HLO spells it: `f32`, `s8`, `pred`."""
    shape: tuple[int, ...]
    bits: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size * self.bits + 7) // 8


@functools.lru_cache(maxsize=4096)
def arrays_in(type_text: str) -> tuple[Array, ...]:
    """The arrays of a type such as `(f32[8], s32[])`, in order."""
    return tuple(
        Array(dtype, tuple(map(int, re.findall("[0-9]+", shape))), int(bits or 8))
        for dtype, kind, bits, shape in _ARRAY.findall(type_text)
        if kind != "token"
    )


@functools.lru_cache(maxsize=256)
def _element_types(tuple_type: str) -> list[str]:
    found, depth = [""], 0
    for piece in tuple_type[1:-1].split(", "):
        found[-1] += piece
        depth += piece.count("(") - piece.count(")")
        if depth:
            found[-1] += ", "
        else:
            found.append("")
    return found


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation."""

    name: str
    type: str
    """Without its layout, as in `f32[8,64]` or `(f32[8], s32[])`."""
    opcode: str
    operands: tuple[str, ...]
    called: tuple[str, ...]
    """The names of the computations that it fuses, calls or reduces with."""
    is_root: bool
    parameter: int | None
    """For a parameter, its position."""
    frame: int
    """The number of its innermost Python stack frame in the module's table; 0 if it has none."""
    scope: str
    """JAX's name for the op that it came from, with the scopes around that."""
    text: str

    @property
    def primitive(self) -> str:
        """The JAX primitive that it came from, if XLA kept that."""
        return self.scope.rpartition("/")[2]

    @property
    def operation(self) -> str:
        """The instruction's opcode; for a matrix product in cuBLAS or cuDNN, `dot`, `convolution` or `attention`."""
        if self.opcode != "custom-call":
            return self.opcode
        target = self.attribute("custom_call_target")
        return next((name for name, pattern in _LIBRARY_OPERATIONS.items() if pattern.match(target)), self.opcode)

    @property
    def nbytes(self) -> int:
        """The size of its result, on each device."""
        return sum(array.nbytes for array in self.arrays)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return arrays_in(self.type)

    @property
    def size(self) -> int:
        """The number of elements in its first result."""
        return self.arrays[0].size if self.arrays else 0

    def array_at(self, index: tuple[int, ...]) -> Array | None:
        """The array at a position in its result, whose tuples may be nested. None for a tuple or a token."""
        found = self.type
        for position in index:
            found = _element_types(found)[position]
        return None if found.startswith("(") else next(iter(arrays_in(found)), None)

    @property
    def is_on_host(self) -> bool:
        """Whether its result is an array in the host's memory, and not in the accelerator's."""
        return f"S({HOST_SPACE})" in self.text.partition(f" {self.opcode}(")[0]

    @property
    def is_kernel(self) -> bool:
        """Whether XLA launches the instruction. Of an asynchronous op, only the `-start` counts."""
        return not (self.opcode in _FREE or self.opcode in _CONTROL or self.opcode.endswith(("-done", "-update")))

    @property
    def trips(self) -> float:
        """How often a loop's body runs; NaN if that depends on values."""
        return int(found[1]) if (found := _TRIPS.search(self.text)) else math.nan

    def attribute(self, name: str) -> str:
        """The text after `name=`, without its braces or quotes; empty if there is none."""
        found = re.search(rf'\b{name}=(?:\{{([^}}]*)|"([^"]*)|([^\s,]*))', self.text)
        return "" if found is None else found[1] or found[2] or found[3] or ""


@dataclasses.dataclass(frozen=True, eq=False)
class HloModule:
    """Computations by name. `entry` names the one that runs first."""

    computations: Mapping[str, tuple[Instruction, ...]]
    entry: str
    name: str
    user_lines: Mapping[int, str]
    """For each Python stack frame, the user's innermost `file:line` at or around it; empty if there is none."""
    devices: int = 1
    """How many devices run it, each on its own share of the arrays."""
    donated: frozenset[int] = frozenset()
    """The positions of the parameters whose buffers are reused for outputs."""

    @functools.cached_property
    def by_name(self) -> dict[str, Instruction]:
        return {step.name: step for steps in self.computations.values() for step in steps}

    @functools.cached_property
    def parameters(self) -> list[Instruction]:
        """The entry's parameters, in order."""
        found = {step.parameter: step for step in self.steps_in(self.entry) if step.parameter is not None}
        return [found[position] for position in sorted(found)]

    def steps_in(self, *computations: str) -> list[Instruction]:
        return [step for name in computations for step in self.computations.get(name, ())]

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.by_name[name] for name in instruction.operands if name in self.by_name]

    def results(self, steps: Sequence[Instruction]) -> list[Instruction]:
        """The instruction that makes each result of a computation with these steps."""
        root = next((step for step in steps if step.is_root), steps[-1])
        return self.operands(root) if root.opcode == "tuple" else [root]

    def skip_back(self, step: Instruction, opcodes: Collection[str]) -> Instruction:
        """The nearest instruction with none of these opcodes, going back through first operands."""
        while step.opcode in opcodes and (operands := self.operands(step)):
            step = operands[0]
        return step

    @functools.cached_property
    def users(self) -> dict[str, list[Instruction]]:
        """For each instruction's name, the instructions that take its result."""
        found: dict[str, list[Instruction]] = {name: [] for name in self.by_name}
        for step in self.by_name.values():
            for operand in self.operands(step):
                found[operand.name].append(step)
        return found

    def location(self, instruction: Instruction) -> Location:
        """Where an instruction came from, in the program that was compiled."""
        index = self._op_index(instruction.scope)
        # Old versions print the place on the instruction itself.
        if not instruction.frame and (place := _PLACE.search(instruction.text)):
            return index, f"{_unescape(place[1])}:{place[2]}"
        return index, self.user_lines.get(instruction.frame, "")

    @functools.cached_property
    def _op_index(self) -> Callable[[str], Any]:
        """`op_index` with a cache, since thousands of instructions share a few scopes."""
        # A module that the workbench lowered is always `jit_main`.
        is_direct = self.name != "jit_main" and self.name.startswith("jit_")
        return functools.cache(functools.partial(op_index, is_direct=is_direct))

    def reachable(self, computations: Sequence[str], through: Collection[str] | None = None) -> list[str]:
        """These computations, and once each all that they call. `through` has the only opcodes to follow."""
        order, seen = list(computations), set(computations)
        for name in order:
            for step in self.computations.get(name, ()):
                if step.called and (through is None or step.opcode in through):
                    order += [called for called in step.called if called not in seen]
                    seen.update(step.called)
        return order

    def inside(self, instruction: Instruction) -> list[Instruction]:
        """The instructions that one calls or fuses, at any depth. Reducers are left out, since they may be shared."""
        if instruction.opcode not in _CONTAINERS:
            return []
        return self.steps_in(*self.reachable(instruction.called, _CONTAINERS))

    def scheduled(self) -> list[Instruction]:
        """The instructions of the entry, and once each those of the loops, branches and calls under it."""
        return self.steps_in(*self.reachable([self.entry], _CONTROL))

    @functools.cached_property
    def kernels(self) -> list[Instruction]:
        return [step for step in self.scheduled() if step.is_kernel]

    @functools.cached_property
    def launched(self) -> list[Instruction]:
        """The kernels as they are generated and launched. On a CPU, a small loop with all its kernels becomes one."""
        scheduled = self.scheduled()
        loops = {step.name for step in scheduled if step.opcode == "call" and "xla_cpu_small_call" in step.text}
        inlined = {inner.name for name in loops for inner in self.inside(self.by_name[name])}
        return [step for step in scheduled if (step.is_kernel or step.name in loops) and step.name not in inlined]

    @property
    def kernel_count(self) -> int:
        return len(self.kernels)

    @functools.cached_property
    def launches(self) -> dict[str, float]:
        """How often each scheduled instruction runs in one call, by name; NaN where that depends on values."""
        found: dict[str, float] = {}

        def visit(computation: str, times: float, path: tuple[str, ...]) -> None:
            for step in () if computation in path else self.computations.get(computation, ()):
                found[step.name] = found.get(step.name, 0.0) + times
                for name, runs in self.runs_of(step):
                    visit(name, times * runs, (*path, computation))

        visit(self.entry, 1.0, ())
        return found

    def runs_of(self, step: Instruction) -> list[tuple[str, float]]:
        """The computations under a call, a loop or a branch, and how often each runs in one run of the step."""
        if step.opcode == "while":
            condition = step.attribute("condition").lstrip("%")
            return [(name, step.trips + 1 if name == condition else step.trips) for name in step.called]
        runs = math.nan if step.opcode == "conditional" else 1.0
        return [(name, runs) for name in step.called] if step.opcode in _CONTROL else []


def of_executable(executable: Executable) -> HloModule:
    """An executable's optimised module."""
    return parse_once(executable.compiled.optimised_text())


@functools.lru_cache(maxsize=16)
def parse_once(text: str) -> HloModule:
    """Like `parse`, for a text that several views of one report ask about."""
    with collector_paused():
        return parse(text)


def parse(text: str) -> HloModule:
    """Read a module's text. Lines that are not understood are skipped."""
    computations: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations.setdefault(header[2], [])
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            current.append(_instruction(match))
    title = re.match(r"HloModule ([^\s,]+)", text)
    first_line = text.partition("\n")[0]
    return HloModule(
        computations={name: tuple(body) for name, body in computations.items()},
        entry=entry,
        name=title[1] if title else "",
        user_lines=_user_lines(text),
        devices=math.prod(map(int, re.findall(r"\b(?:num_partitions|replica_count)=([0-9]+)", first_line))),
        donated=frozenset(map(int, re.findall(r"\(([0-9]+), \{[0-9,]*\}, m(?:ay|ust)-alias\)", first_line))),
    )


def _instruction(match: re.Match[str]) -> Instruction:
    root, name, type_, opcode, rest = match.groups()
    inside, _, attributes = rest.partition(")")
    frame, scope = _FRAME.search(attributes), _SCOPE.search(attributes)
    before_metadata = attributes.partition("metadata=")[0]
    return Instruction(
        name=name,
        type=_LAYOUT.sub("", type_),
        opcode=opcode,
        operands=tuple(_NAME.findall(inside)),
        called=tuple(_NAME.findall(" ".join(_CALLED.findall(before_metadata)))) if "%" in before_metadata else (),
        is_root=bool(root),
        parameter=int(inside) if opcode == "parameter" and inside.isascii() and inside.isdigit() else None,
        frame=int(frame[1]) if frame else 0,
        scope=scope[1] if scope else "",
        text=match.string,
    )


def _user_lines(text: str) -> dict[int, str]:
    def table(heading: str, pattern: str) -> dict[int, list[str]]:
        section = text.partition(f"\n{heading}\n")[2].partition("\n\n")[0]
        return {int(number): fields for number, *fields in re.findall(rf"(?m)^([0-9]+) {pattern}", section)}

    files = {number: _unescape(name) for number, (name,) in table("FileNames", '"(.*)"$').items()}
    places = table("FileLocations", r"\{file_name_id=([0-9]+) function_name_id=[0-9]+ line=([0-9]+)")
    frames = table("StackFrames", r"\{file_location_id=([0-9]+) parent_frame_id=([0-9]+)")
    lines: dict[int, str] = {}
    for number, (place, parent) in frames.items():  # A frame comes after its parent.
        file, line = map(int, places.get(int(place), (0, 0)))
        if file in files:
            # XLA prints each parent's number one too high.
            lines[number] = f"{files[file]}:{line}" if is_user_file(files[file]) else lines.get(int(parent) - 1, "")
    return lines


def _unescape(text: str) -> str:
    """A file's name, from the C escapes in which XLA prints its UTF-8 bytes."""
    try:
        return text.encode().decode("unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        return text
