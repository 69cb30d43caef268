"""The user's bytecode, which is read on every run of a cell, and seldom changes."""

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType


@functools.lru_cache(maxsize=512)
def instructions(code: CodeType) -> Sequence[dis.Instruction]:
    return tuple(dis.get_instructions(code))


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Some code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)
