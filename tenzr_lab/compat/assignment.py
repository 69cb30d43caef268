"""The two forms in which XLA gives out its buffer assignment: a protobuf from an executable, and text in a dump.

The numbers of the fields are those of XLA's `hlo.proto`. jaxlib has no Python classes for its messages.
"""

import re
from collections import defaultdict
from typing import Any, NamedTuple

HOST_SPACE = 5
"""XLA's number for the host's memory, where an accelerator's program keeps `pinned_host` arrays."""
_ALLOCATION = re.compile(r"allocation [0-9]+: (?:0x\w+, )?size ([0-9]+)(.*)")
_VALUE = re.compile(r" value: <[0-9]+ ([\w.-]+)(?:\{([0-9,]*)\})?[^>]*> \(size=([0-9]+),offset=([0-9]+)\)")


class Placed(NamedTuple):
    """One value, and where it lies in its allocation."""

    instruction: str
    path: tuple[int, ...]
    """The buffer's position in the instruction's result, if that is a tuple."""
    offset: int
    size: int


class Allocation(NamedTuple):
    """One piece of memory that a call reserves."""

    size: int
    is_given: bool
    """Whether the allocation holds an input or a constant."""
    is_returned: bool
    is_elsewhere: bool
    """Whether the allocation is outside the device's memory: on the host, or on a thread's stack."""
    values: list[Placed]


def from_text(text: str) -> list[Allocation]:
    """The allocations in a dump's `buffer-assignment.txt`."""
    found: list[Allocation] = []
    for line in text.partition("\n\n")[0].splitlines():
        if match := _ALLOCATION.match(line):
            is_given = "parameter" in match[2] or "constant" in match[2]
            is_elsewhere = "thread-local" in match[2] or f"color {HOST_SPACE}," in match[2]
            found.append(Allocation(int(match[1]), is_given, "maybe-live-out" in match[2], is_elsewhere, []))
        elif (match := _VALUE.match(line)) and found:
            index = tuple(map(int, re.findall("[0-9]+", match[2] or "")))
            found[-1].values.append(Placed(match[1], index, int(match[4]), int(match[3])))
    return found


def from_executable(loaded: Any) -> list[Allocation]:
    """The allocations of a PJRT executable. Empty if it does not give them, as with every plugin's client."""
    try:
        if not (message := _fields(loaded.get_compiled_memory_stats().serialized_buffer_assignment_proto)):
            return []
        module = _fields(loaded.hlo_modules()[0].as_serialized_hlo_module_proto())
    except (RuntimeError, AttributeError):
        return []
    instructions = (_fields(each) for computation in module[3] for each in _fields(computation)[2])
    names = {sum(each[35]): str(each[1][0], "utf-8") for each in instructions}
    # A number that is 0 is left out of its message, so the sum of a field is its value.
    places = {sum(value[1]): _fields(value[3][0]) for value in map(_fields, message[1])}

    def placed(assigned: dict[int, list[Any]]) -> Placed:
        place = places[sum(assigned[1])]
        index = _packed(place[3][0]) if place[3] else ()
        return Placed(names.get(sum(place[4]), ""), index, sum(assigned[2]), sum(assigned[3]))

    return [
        Allocation(
            size=sum(each[2]),
            is_given=any(each[5] + each[12]),
            is_returned=any(each[7]),
            is_elsewhere=any(each[3]) or sum(each[8]) == HOST_SPACE,
            values=[placed(_fields(assigned)) for assigned in each[9]],
        )
        for each in map(_fields, message[3])
    ]


def _fields(message: bytes | memoryview) -> dict[int, list[Any]]:
    """The values of each field of a protobuf, by its number: integers, or views of the bytes."""
    data, at, found = memoryview(message), 0, defaultdict[int, list[Any]](list)
    while at < len(data):
        tag, at = _varint(data, at)
        field, wire_type = tag >> 3, tag & 7
        if wire_type == 0:
            number, at = _varint(data, at)
            found[field].append(number)
        else:  # Bytes: type 2 gives their number first, type 1 has eight, and type 5 has four.
            length, at = _varint(data, at) if wire_type == 2 else (8 if wire_type == 1 else 4, at)
            found[field].append(data[at : at + length])
            at += length
    return found


def _packed(data: memoryview) -> tuple[int, ...]:
    found, at = [], 0
    while at < len(data):
        number, at = _varint(data, at)
        found.append(number)
    return tuple(found)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The integer that starts at this position, and the position after it."""
    number = shift = 0
    while (byte := data[at]) > 127:
        number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1
