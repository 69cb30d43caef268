"""Reading optimised HLO, which XLA gives only as text."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) (?:\(.*)?\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_NAME = re.compile(r"%([\w.-]+)")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_LAYOUT = re.compile(r"\{[^{}]*\}|/\*.*?\*/")
# These name or rearrange buffers, and launch nothing.
_FREE = frozenset(
    {
        "parameter",
        "constant",
        "tuple",
        "get-tuple-element",
        "bitcast",
        "after-all",
        "opt-barrier",
        "add-dependency",
    }
)
_CONTROL = frozenset({"call", "while", "conditional"})


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    opcode: str
    operands: tuple[str, ...]
    called: tuple[str, ...]
    is_root: bool
    parameter: int | None


@dataclasses.dataclass(frozen=True)
class Module:
    computations: Mapping[str, tuple[Instruction, ...]]
    entry: str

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
        return sum(step.opcode not in _FREE and step.opcode not in _CONTROL for step in self.scheduled())

    @functools.cached_property
    def is_countable(self) -> bool:
        """Whether XLA's cost model covers it: that counts a loop's body once, and a library call not at all."""
        return not any(step.opcode in ("while", "conditional", "custom-call") for step in self.scheduled())


@functools.lru_cache(maxsize=16)
def read(text: str) -> Module:
    """Lines that are not understood are skipped."""
    computations: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations.setdefault(header[2], [])
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            root, name, type_, opcode, rest = match.groups()
            inside, _, attributes = rest.partition(")")
            called = [
                n for group in _CALLED.findall(attributes.partition("metadata=")[0]) for n in _NAME.findall(group)
            ]
            index = int(inside) if opcode == "parameter" and inside.isascii() and inside.isdigit() else None
            operands = tuple(_NAME.findall(inside))
            current.append(
                Instruction(name, _LAYOUT.sub("", type_), opcode, operands, tuple(called), bool(root), index)
            )
    return Module({name: tuple(body) for name, body in computations.items()}, entry)
