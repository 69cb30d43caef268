"""Which of the functions within a cell's reach read certain notebook variables."""

import functools
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tenzr_lab.capture import names
from tenzr_lab.compat import arrays, wrappers
from tenzr_lab.program.bytecode import instructions, with_nested

_MAX_OBJECTS = 50_000
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL")


def read_from_before(code: types.CodeType) -> set[str]:
    """The variables whose values from before the cell it may read."""
    first: dict[str, bool] = {}
    for step in instructions(code):
        if step.opname in (*_LOADS, "STORE_NAME"):
            first.setdefault(step.argval, step.opname in _LOADS)
    return {name for name in _globals_read(code) if first.get(name, True)}


def variables_read(value: Any, namespace: Mapping[str, Any], among: Collection[str]) -> set[str]:
    """Which of these variables a function can read, itself or through what it can call."""
    functions = (found for _, found in _reachable([("", value)], namespace) if _is_helper(found, namespace))
    return {name for function in functions for name in _globals_read(function.__code__) if name in among}


def frozen_reader(
    roots: list[tuple[str, Any]], namespace: Mapping[str, Any], among: Collection[str]
) -> tuple[str, str] | None:
    """A jitted function within reach that reads one of these variables, and the variable."""
    for path, value in _reachable(roots, namespace):
        if wrappers.keeps_its_trace(value) and (read := variables_read(value, namespace, among)):
            return path, min(read)
    return None


def deleted_array(roots: list[tuple[str, Any]], namespace: Mapping[str, Any]) -> str | None:
    """The name of an array in these variables that has been deleted or donated."""
    found = _reachable(roots, namespace)
    return next((path for path, value in found if arrays.is_device_array(value) and value.is_deleted()), None)


def read_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The variables that a function reads, without the globals that only share a name with an attribute."""
    attributes = _attributes_only(function.__code__)
    return [(name, item) for name, item in names.variables_used_by(function) or [] if name not in attributes]


@functools.lru_cache(maxsize=1024)
def _attributes_only(code: types.CodeType) -> frozenset[str]:
    return frozenset(names.global_names(code)) - {*_globals_read(code), *code.co_freevars, *code.co_varnames}


def functions_within_reach(values: Sequence[Any]) -> list[Any]:
    """Those of these values that are callable, and what the user's functions among them can call."""
    found = {id(value): value for value in values if callable(value)}
    for value in (queue := list(found.values())):
        for _, item in read_by(value) if type(value) is types.FunctionType else ():
            if callable(item) and id(item) not in found:
                queue.append(found.setdefault(id(item), item))
    return queue


def _is_helper(value: Any, namespace: Mapping[str, Any]) -> bool:
    return type(value) is types.FunctionType and value.__globals__ is namespace


def _globals_read(code: types.CodeType) -> Iterator[str]:
    return (step.argval for part in with_nested(code) for step in instructions(part) if step.opname in _LOADS)


def _reachable(roots: list[tuple[str, Any]], namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    queue, seen = list(roots), set()
    for path, value in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if len(queue) < _MAX_OBJECTS and not arrays.is_device_array(value):
            queue += _neighbours(path, value, namespace)


def _neighbours(path: str, value: Any, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    kind = type(value)
    if (inside := wrappers.wrapped_functions(value)) is not None:
        return [(path, function) for function in inside]
    if kind is types.FunctionType:
        return [(name or path, item) for name, item in read_by(value)]
    if issubclass(kind, type):
        own = [base for base in value.__mro__ if vars(base).get("__module__") == namespace.get("__name__")]
        return [(f"{base.__name__}.{name}", member) for base in own for name, member in vars(base).items()]
    return [(path, kind), *((path + step, child) for step, child in names.children(value))]
