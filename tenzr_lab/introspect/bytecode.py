"""The names that code reads, assigns and calls, found in its bytecode, which exists even when its source does not.

A cell's code is read on every run and seldom changes, so the answers are cached.
"""

import dis
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Literal

GLOBAL_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
_NAMED_LOADS = (*GLOBAL_LOADS, "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_TRANSFORMATIONS = ("vmap", "jit", "grad", "value_and_grad", "jacfwd", "jacrev", "hessian", "checkpoint", "vectorize")


@functools.lru_cache(maxsize=512)
def instructions(code: CodeType) -> Sequence[dis.Instruction]:
    return tuple(dis.get_instructions(code))


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Some code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _all_instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for part in with_nested(code) for step in instructions(part)]


def _start(step: dis.Instruction) -> object:
    """The line and column at which an instruction's expression starts."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def local_names(code: CodeType) -> Sequence[str]:
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def globals_and_attributes(code: CodeType) -> Sequence[str]:
    """The names of the globals and attributes in some code. Unlike `globals_read`, this need not disassemble it."""
    return [name for part in with_nested(code) for name in part.co_names]


@functools.lru_cache(maxsize=1024)
def globals_read(code: CodeType) -> Sequence[str]:
    return tuple(dict.fromkeys(step.argval for step in _all_instructions(code) if step.opname in GLOBAL_LOADS))


def imports(code: CodeType) -> list[str]:
    """The names of the modules that some code imports."""
    return [step.argval for step in _all_instructions(code) if step.opname == "IMPORT_NAME"]


def assigned_names(code: CodeType) -> frozenset[str]:
    """The variables that a cell's own code binds or deletes."""
    writes = ("STORE_NAME", "DELETE_NAME", "STORE_GLOBAL")
    return frozenset(step.argval for step in instructions(code) if step.opname in writes)


def read_before_assigned(cell: CodeType) -> set[str]:
    """The variables that a cell may read before it has assigned them."""
    is_read_first: dict[str, bool] = {}
    for step in instructions(cell):
        if step.opname in (*GLOBAL_LOADS, "STORE_NAME"):
            is_read_first.setdefault(step.argval, step.opname != "STORE_NAME")
    return {name for name in globals_read(cell) if is_read_first.get(name, True)}


@functools.lru_cache(maxsize=1024)
def words(code: CodeType) -> frozenset[str]:
    """Every name and string in the code. They include the attributes and keys that it looks up."""
    return frozenset(step.argval for step in _all_instructions(code) if isinstance(step.argval, str))


@functools.lru_cache(maxsize=1024)
def variables_changed(function: CodeType) -> frozenset[str]:
    """The globals and closure variables that a function assigns, or assigns an item or attribute of."""
    steps = _all_instructions(function)
    # The store of `calls[0] += 1` starts at the same place in the source as the load of `calls`.
    stores = {_start(step) for step in steps if step.opname in ("STORE_SUBSCR", "STORE_ATTR")}
    return frozenset(
        step.argval
        for step in steps
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
        or (step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and _start(step) in stores)
    )


@functools.lru_cache(maxsize=1024)
def fingerprint(code: CodeType) -> int:
    """A hash that stays the same when a function is defined again with the same text."""
    parts = list(with_nested(code))
    literals = (repr(item) for part in parts for item in part.co_consts if not isinstance(item, CodeType))
    return hash((*((part.co_code, part.co_names) for part in parts), *literals))


@functools.lru_cache(maxsize=4096)
def fate_of_result(code: CodeType, offset: int) -> Literal["returned", "ignored", "used"]:
    """How a function treats the result of the instruction at `offset`. Ignoring one item of a tuple counts too."""
    steps = instructions(code)
    if not (later := _after(code, offset)):
        return "used"
    if later[0].opname in ("RETURN_VALUE", "POP_TOP"):
        return "returned" if later[0].opname == "RETURN_VALUE" else "ignored"
    is_unpacked = later[0].opname == "UNPACK_SEQUENCE"
    stores = itertools.takewhile(lambda step: step.opname.startswith("STORE_FAST"), later[is_unpacked:])
    targets = [name for step in stores for name in _variables(step, "STORE")][: later[0].argval if is_unpacked else 1]
    read = {name for step in steps for name in _variables(step, "LOAD")}
    return "ignored" if set(targets) - read else "used"


def variable_assigned(code: CodeType, offset: int) -> str | None:
    """The variable that the result of the instruction at `offset` is directly assigned to."""
    if not (later := _after(code, offset)) or later[0].opname == "STORE_DEREF":
        return None
    return next(iter(stored_by(later[0])), None)


def function_called(code: CodeType, offset: int) -> str | None:
    """The last name of the function that the instruction at `offset` calls: `log` for `jnp.log(x)` or `vmap(log)(x)`.

    For a layer that is made and called at once, as in `nn.Dense(width)(x)`, it is `Dense`.
    It is empty if the function has no name there, and None if the instruction is no call.
    """
    *earlier, call = (step for step in instructions(code) if step.offset <= offset)
    if "CALL" not in call.opname or (whole := call.positions) is None:
        return None
    # The function is the longest expression that starts where the call does, and is shorter than the call.
    name = found = ""
    for step in earlier:
        names = _variables(step, "LOAD") or ([step.argval] if step.opname in _NAMED_LOADS else [])
        name, span = next(iter(names), name), step.positions
        is_shorter = span is not None and span != whole and span[::2] == whole[::2]  # Line and column.
        if is_shorter and (names or ("CALL" in step.opname and found in _TRANSFORMATIONS)):
            found = name
    return found


def callee(code: CodeType, offset: int) -> str:
    """The name that a frame at this offset is calling: `f` for `f(x)` and `a.b.f(x)`.

    Unlike `function_called`, it is quick enough for each sample of a stack, and is empty for `t[0](x)` and `m()(x)`.
    """
    return _callees(code).get(offset, "")


@functools.lru_cache(maxsize=256)
def _callees(code: CodeType) -> dict[int, str]:
    found: dict[int, str] = {}
    names: dict[object, str] = {}  # A call starts in the source where the expression for its function does.
    steps = list(dis.get_instructions(code))
    ends = [*(step.offset for step in steps[1:]), len(code.co_code)]
    for step, end in zip(steps, ends, strict=True):
        if step.opname.startswith((*_NAMED_LOADS, "LOAD_FAST")):
            names[_start(step)] = step.argval[0] if isinstance(step.argval, tuple) else step.argval
        elif step.opname.startswith(("CALL", "PRECALL")):
            found |= dict.fromkeys(range(step.offset, end, 2), names.get(_start(step), ""))
        if step.opname.startswith(("CALL", "BINARY_")):
            names.pop(_start(step), None)
    return found


def _after(code: CodeType, offset: int) -> Sequence[dis.Instruction]:
    """The next few instructions after the one at `offset`."""
    steps = instructions(code)
    index = sum(step.offset <= offset for step in steps)
    index += steps[index - 1].opname == "PRECALL"  # On Python 3.11 it may make the call that follows it.
    return steps[index : index + 20]


def stored_by(step: dis.Instruction) -> list[str]:
    """The variables that an instruction assigns."""
    return [step.argval] if step.opname in ("STORE_NAME", "STORE_GLOBAL", "STORE_DEREF") else _variables(step, "STORE")


def _variables(step: dis.Instruction, verb: str) -> list[str]:
    """The locals that an instruction loads or stores. From Python 3.13 on, one instruction may name two."""
    verbs = re.findall("(LOAD|STORE)_FAST", step.opname)
    named = step.argval if type(step.argval) is tuple else [step.argval]
    return [name for action, name in zip(verbs, named, strict=False) if action == verb]


@functools.lru_cache(maxsize=1024)
def loop_spans(code: CodeType) -> list[range]:
    """The offsets of each loop in some code, shortest first."""
    ends = {
        step.argval: step.offset
        for step in instructions(code)
        if "BACKWARD" in step.opname and "NO_INTERRUPT" not in step.opname
    }
    return sorted((range(start, end + 2) for start, end in ends.items()), key=len)
