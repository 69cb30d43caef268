"""The one reader of optimised HLO.

It reads text, which is all that pass dumps and other PJRT clients give. jaxlib's `HloModule` would not spare that:
its instructions show neither their metadata nor the computations that they call, and jaxlib 0.7 cannot list them.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tenzr_lab.compat.assignment import HOST_SPACE
from tenzr_lab.compat.sources import is_user_file
from tenzr_lab.compilers.protocol import Executable
from tenzr_lab.introspect.objects import collector_paused
from tenzr_lab.program.sites import Location, op_index

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*)?\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_NAME = re.compile(r"%([\w.-]+)")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_PLACE = re.compile(r'source_file="([^"]*)" source_line=([0-9]+)')
_FRAME, _SCOPE = re.compile(r"stack_frame_id=([0-9]+)"), re.compile(r'op_name="([^";]*)')
_ARRAY = re.compile(r"\b(([a-z]+)([0-9]{0,3})\w*)\[([0-9,<=]*)\]")
_LAYOUT = re.compile(r"\{[^{}]*\}|/\*.*?\*/")
# These name or rearrange buffers, and launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}
_CONTROL = frozenset({"call", "while", "conditional"})
_STANDS_FOR = {
    "dot": re.compile(r"__cublas\$(gemm|lt\$matmul)"),
    "convolution": re.compile(r"__cudnn\$conv(Forward|Backward|BiasActivation)"),
    "attention": re.compile(r"__cudnn\$fmha"),
}
_TRIPS = re.compile(r"known_trip_count\W+n\W+([0-9]+)")


class Array(NamedTuple):
    """One array in a type."""

    dtype: str
    """As HLO spells it: `f32`, `s8`, `pred`."""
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
def _elements(tuple_type: str) -> list[str]:
    """The types in a tuple's type."""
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
    """Its key in the module's `frames`, or 0."""
    scope: str
    """JAX's name for the op that it came from, with the scopes around that."""
    text: str

    @property
    def primitive(self) -> str:
        """The JAX primitive that it came from, if XLA kept that."""
        return self.scope.rpartition("/")[2]

    @property
    def operation(self) -> str:
        """Its opcode; for a matrix product in cuBLAS or cuDNN, `dot`, `convolution` or `attention`."""
        if self.opcode != "custom-call":
            return self.opcode
        target = self.attribute("custom_call_target")
        return next((name for name, pattern in _STANDS_FOR.items() if pattern.match(target)), self.opcode)

    @property
    def nbytes(self) -> int:
        """The size of its result, on each device."""
        return sum(array.nbytes for array in self.arrays)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return arrays_in(self.type)

    def array_at(self, index: tuple[int, ...]) -> Array | None:
        """The array at a position in its result, whose tuples may be nested. None for a tuple or a token."""
        found = functools.reduce(lambda outer, position: _elements(outer)[position], index, self.type)
        return None if found.startswith("(") else next(iter(arrays_in(found)), None)

    @property
    def is_on_host(self) -> bool:
        """Whether its result is an array in the host's memory, and not in the accelerator's."""
        return f"S({HOST_SPACE})" in self.text.partition(f" {self.opcode}(")[0]

    @property
    def is_kernel(self) -> bool:
        """Whether XLA launches it. Work that runs in the background is launched by its `-start`, and only then."""
        return not (self.opcode in _FREE or self.opcode in _CONTROL or self.opcode.endswith(("-done", "-update")))

    @property
    def trips(self) -> float:
        """How often a loop's body runs; NaN if that depends on values."""
        return int(found[1]) if (found := _TRIPS.search(self.text)) else math.nan

    def attribute(self, name: str) -> str:
        """The text after `name=`, without its braces or quotes; empty if there is none."""
        found = re.search(rf'\b{name}=(?:\{{([^}}]*)|"([^"]*)|([^\s,]*))', self.text)
        return "" if found is None else found[1] or found[2] or found[3] or ""


class Frame(NamedTuple):
    """One frame of the Python stack that XLA keeps for an instruction."""

    file: str
    line: int
    parent: int


@dataclasses.dataclass(frozen=True, eq=False)
class HloModule:
    """Computations by name. `entry` names the one that runs first."""

    computations: Mapping[str, tuple[Instruction, ...]]
    entry: str
    name: str
    frames: Mapping[int, Frame]
    devices: int = 1
    """How many devices run it, each on its own share of the arrays."""
    donated: frozenset[int] = frozenset()
    """The positions of the parameters whose buffers are reused for outputs."""

    @functools.cached_property
    def by_name(self) -> dict[str, Instruction]:
        return {step.name: step for steps in self.computations.values() for step in steps}

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.by_name[name] for name in instruction.operands if name in self.by_name]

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
        # Old versions print the place on the instruction itself.
        place = None if instruction.frame else _PLACE.search(instruction.text)
        if (key := (instruction.scope, instruction.frame, place and place[0])) not in self._locations:
            self._locations[key] = self._location(instruction, place)
        return self._locations[key]

    @functools.cached_property
    def _locations(self) -> dict[object, Location]:
        """Thousands of instructions share a few places."""
        return {}

    def _location(self, instruction: Instruction, place: re.Match[str] | None) -> Location:
        # A module that the workbench lowered is always `jit_main`.
        index = op_index(instruction.scope, is_direct=self.name.startswith("jit_") and self.name != "jit_main")
        if place:
            return index, f"{_unescape(place[1])}:{place[2]}"
        number = instruction.frame
        while (frame := self.frames.get(number)) is not None and not is_user_file(frame.file):
            number = frame.parent if frame.parent < number else 0
        return index, "" if frame is None else f"{frame.file}:{frame.line}"

    def inside(self, instruction: Instruction) -> Iterator[Instruction]:
        """The instructions that one calls or fuses, at any depth. Reducers are left out, since they may be shared."""
        names = list(instruction.called) if instruction.opcode in ("fusion", *_CONTROL) else []
        for name in names:
            for step in self.computations.get(name, ()):
                yield step
                if step.opcode in ("fusion", *_CONTROL):
                    names += [called for called in step.called if called not in names]

    def scheduled(self) -> Iterator[Instruction]:
        """The instructions of the entry, and once each those of the loops, branches and calls under it."""
        names = [self.entry]
        for name in names:
            for instruction in self.computations.get(name, ()):
                yield instruction
                if instruction.opcode in _CONTROL:
                    names += [called for called in instruction.called if called not in names]

    @functools.cached_property
    def kernel_count(self) -> int:
        return sum(step.is_kernel for step in self.scheduled())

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
        """The computations under a call, a loop or a branch, and how often each runs when that runs once."""
        if step.opcode == "while":
            test = step.attribute("condition").lstrip("%")
            return [(name, step.trips + (name == test)) for name in step.called]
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
    """Lines that are not understood are skipped."""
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
    first = text.partition("\n")[0]
    return HloModule(
        {name: tuple(body) for name, body in computations.items()},
        entry,
        title[1] if title else "",
        _frames(text),
        math.prod(map(int, re.findall(r"\b(?:num_partitions|replica_count)=([0-9]+)", first))),
        frozenset(map(int, re.findall(r"\(([0-9]+), \{[0-9,]*\}, m(?:ay|ust)-alias\)", first))),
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


def _frames(text: str) -> dict[int, Frame]:
    def table(heading: str, pattern: str) -> dict[int, list[str]]:
        section = text.partition(f"\n{heading}\n")[2].partition("\n\n")[0]
        return {int(number): fields for number, *fields in re.findall(rf"(?m)^([0-9]+) {pattern}", section)}

    files = table("FileNames", '"(.*)"$')
    places = table("FileLocations", r"\{file_name_id=([0-9]+) function_name_id=[0-9]+ line=([0-9]+)")
    frames = {}
    for number, (place, parent) in table(
        "StackFrames", r"\{file_location_id=([0-9]+) parent_frame_id=([0-9]+)"
    ).items():
        file, line = map(int, places.get(int(place), "00"))
        if file in files:
            # XLA prints each parent's number one too high.
            frames[number] = Frame(_unescape(files[file][0]), line, int(parent) - 1)
    return frames


def _unescape(text: str) -> str:
    try:
        return text.encode().decode("unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        return text
