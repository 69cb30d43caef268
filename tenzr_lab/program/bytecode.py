"""The user's bytecode, which is read on every run of a cell, and seldom changes."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType


@functools.lru_cache(maxsize=512)
def instructions(code: CodeType) -> Sequence[dis.Instruction]:
    return tuple(dis.get_instructions(code))
