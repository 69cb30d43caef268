"""Jitted functions whose globals or helpers have changed since JAX traced them.

What a function can read is noted when it is traced, and compared later. It is never traced again to find out.
"""

import dataclasses
import dis
import functools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tenzr_lab.capture import dependence, names
from tenzr_lab.compat import arrays, jaxprs, sources, wrappers
from tenzr_lab.program.ir import type_text
from tenzr_lab.units import clip, listing

_MAX_VALUES = 300
_MAX_DEPTH = 8
_SAMPLE = 4096  # Elements of a large array that are compared.


@dataclasses.dataclass(frozen=True)
class _Seen:
    text: str
    exact: object
    array: weakref.ref[Any] | None = None


@dataclasses.dataclass(frozen=True)
class _Trace:
    name: str
    function: weakref.ref[Any]
    values: dict[str, _Seen]


_traces: weakref.WeakKeyDictionary[jaxprs.Jaxpr, _Trace] = weakref.WeakKeyDictionary()
_names: set[str] = set()


def remember(name: str, function: Any, jaxpr: jaxprs.Jaxpr) -> None:
    """Call it just after `function` was traced."""
    if jaxpr not in _traces and (values := snapshot(function)):
        _traces[jaxpr] = _Trace(name, weakref.ref(function), values)
        _names.add(name)


def knows(name: str) -> bool:
    return name in _names


def complaint(jaxpr: jaxprs.Jaxpr) -> str | None:
    """What has changed since this trace was made, if anything, and what to do."""
    trace = _traces.get(jaxpr)
    if trace is None or (function := trace.function()) is None:
        return None
    if not (found := changes(trace.values, snapshot(function))):
        return None
    return (
        f"{trace.name} still computes with what it read when it was traced, though that has changed "
        f"({listing(found, 3, '; ')}); pass such a value as an argument, or define {trace.name} again"
    )


def complaints_about(values: Sequence[Any]) -> list[str]:
    """For code whose calls cannot be seen: the complaints about the jitted functions that these may call."""
    reach = dependence.functions_within_reach(values)
    functions = {id(layer) for value in reach if wrappers.keeps_its_trace(value) for layer in names.unwrapped(value)}
    found = (complaint(jaxpr) for jaxpr, trace in list(_traces.items()) if id(trace.function()) in functions)
    return list(dict.fromkeys(filter(None, found)))


def changes(old: dict[str, _Seen], new: dict[str, _Seen]) -> list[str]:
    found = []
    for path, before in old.items():
        after = new.get(path, before)
        if before.text != after.text:
            found.append(f"{path}: {before.text} → {after.text}")
        elif before.exact != after.exact or _has_other_values(before, after):
            found.append(f"{path} has other {'code' if before.text == 'a function' else 'values'}")
    return found


def _has_other_values(before: _Seen, after: _Seen) -> bool:
    # JAX's arrays cannot change, so they are read only if the variable now holds another.
    old, new = (None if seen.array is None else seen.array() for seen in (before, after))
    if (
        old is None
        or new is None
        or old is new
        or not all(not a.is_deleted() and a.is_fully_addressable for a in (old, new))
    ):
        return False
    return _sample(arrays.peek(old)) != _sample(arrays.peek(new))


def _sample(array: np.ndarray) -> bytes:
    return array.flat[:: max(1, array.size // _SAMPLE)].tobytes()


def snapshot(function: Any) -> dict[str, _Seen]:
    """What a function reads besides its arguments, at any depth of helpers."""
    found: dict[str, _Seen] = {}
    for path, seen in _walk("", function, _Use(), set(), 0):
        found.setdefault(path, seen)
        if len(found) == _MAX_VALUES:
            break
    found.pop("", None)
    return found


@dataclasses.dataclass(frozen=True)
class _Use:
    """How a function uses the objects that it reads."""

    words: frozenset[str] = frozenset()
    """Its attribute names and strings."""
    stored: frozenset[str] = frozenset()
    mutates: bool = False


def _walk(path: str, value: Any, use: _Use, visited: set[int], depth: int) -> Iterator[tuple[str, _Seen]]:
    kind = type(value)
    if names.is_scalar(value):
        yield path, _Seen(clip(repr(value), 40), repr(value))
    elif arrays.is_device_array(value):
        yield path, _Seen(type_text(value.aval), None, weakref.ref(value))
    elif kind is np.ndarray:
        yield path, _Seen(f"{value.dtype}{list(value.shape)}", None if value.dtype.hasobject else hash(_sample(value)))
    elif id(value) not in visited and depth < _MAX_DEPTH:
        visited.add(id(value))
        if kind is types.FunctionType and sources.is_user_file(value.__code__.co_filename):
            yield path, _Seen("a function", fingerprint(value.__code__))
            use = _use(value.__code__)
            parts = [(name, item) for name, item in dependence.read_by(value) if name not in use.stored]
        elif (inner := wrappers.wrapped_functions(value) or _inner(value)) is not None:
            parts = [(path, function) for function in inner]
        elif kind in (types.FunctionType, types.BuiltinFunctionType, np.ufunc):
            parts = []
        else:
            parts = [] if use.mutates else _used_parts(path, value, use)
        if path and callable(value) and isinstance(name := _library_name(value), str):
            yield path, _Seen(name, None)
        for step, part in parts:
            yield from _walk(step, part, use, visited, depth + 1)


def _library_name(value: Any) -> str | None:
    """So that `activation = jnp.sin` after `jnp.tanh` is seen."""
    inner = names.unwrapped(value)[-1]
    if type(inner) is types.FunctionType and not sources.is_user_file(inner.__code__.co_filename):
        return inner.__name__
    return None


def _inner(value: Any) -> list[Any] | None:
    return names.unwrapped(value)[1:2] or None


def _used_parts(path: str, value: Any, use: _Use) -> list[tuple[str, Any]]:
    parts = list(names.children(value, scalars=True))
    named = [(step, part) for step, part in parts if step.strip(".[]'") in use.words]
    # An object's other attributes are no concern of this function's, but a container may be passed on whole.
    whole = parts if isinstance(value, (dict, list, tuple)) else []
    return [(path + step, part) for step, part in named or whole]


@functools.lru_cache(maxsize=1024)
def _use(code: types.CodeType) -> _Use:
    steps = [step for part in _codes(code) for step in dis.get_instructions(part)]
    words = frozenset(step.argval for step in steps if isinstance(step.argval, str))
    stored = frozenset(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF"))
    # A function that counts its own traces changes what it reads.
    return _Use(words, stored, any(step.opname in ("STORE_SUBSCR", "STORE_ATTR") for step in steps))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=1024)
def fingerprint(code: types.CodeType) -> int:
    """The same for a function that is defined again with the same text."""
    literals = (repr(item) for part in _codes(code) for item in part.co_consts if not isinstance(item, types.CodeType))
    return hash((*((part.co_code, part.co_names) for part in _codes(code)), *literals))
