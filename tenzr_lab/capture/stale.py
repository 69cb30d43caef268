"""Jitted functions whose globals or helpers have changed since JAX traced them.

What a function can read is noted when it is traced, and compared later. It is never traced again to find out.
"""

import dataclasses
import dis
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tenzr_lab.capture import dependence, names
from tenzr_lab.compat import arrays, jaxprs, sources, wrappers
from tenzr_lab.compat.compiles import JitCall
from tenzr_lab.program.bytecode import instructions, with_nested
from tenzr_lab.program.ir import type_text
from tenzr_lab.units import clip, listing

_MAX_VALUES = 300
_MAX_OBJECTS = 2000
_MAX_DEPTH = 16
_SAMPLE = 4096  # Elements of a large array that are compared.


@dataclasses.dataclass(frozen=True)
class _Seen:
    text: str
    exact: object
    array: weakref.ref[Any] | None = None


@dataclasses.dataclass(frozen=True)
class _Trace:
    name: str
    signature: str
    function: weakref.ref[Any]
    static: dict[str, weakref.ref[Any]]
    """Static arguments that can change in place, such as `self`."""
    values: dict[str, _Seen]


_traces: weakref.WeakKeyDictionary[jaxprs.Jaxpr, _Trace] = weakref.WeakKeyDictionary()
_names: set[str] = set()


def remember(name: str, call: JitCall) -> None:
    """Call it just after the function was traced."""
    objects = {label: value for label, value in call.static.items() if type(value).__weakrefoffset__}
    if call.jaxpr not in _traces and (values := snapshot(call.function, objects)):
        static = {label: weakref.ref(value) for label, value in objects.items()}
        signature = listing([*map(type_text, call.types)])
        _traces[call.jaxpr] = _Trace(name, signature, weakref.ref(call.function), static, values)
        _names.add(name)


def knows(name: str) -> bool:
    return name in _names


def complaint(jaxpr: jaxprs.Jaxpr) -> str | None:
    """What has changed since this trace was made, if anything, and what to do."""
    trace = _traces.get(jaxpr)
    if trace is None or (function := trace.function()) is None:
        return None
    static = {label: value for label, reference in trace.static.items() if (value := reference()) is not None}
    if not (found := changes(trace.values, snapshot(function, static))):
        return None
    return (
        f"{trace.name}({trace.signature}) still computes with what it read when it was traced, though that has changed "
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


def snapshot(function: Any, static: Mapping[str, Any] | None = None) -> dict[str, _Seen]:
    """What a function reads besides its traced arguments, at any depth of helpers."""
    code, visited, found = names.user_code(function), set[int](), dict[str, _Seen]()
    use = _Use() if code is None else _use(code)
    for root in (("", function), *(static or {}).items()):
        for path, seen in itertools.islice(_walk(*root, use, visited, 0), _MAX_VALUES):
            found.setdefault(path, seen)
    found.pop("", None)
    return found


@dataclasses.dataclass(frozen=True)
class _Use:
    """How a function uses the objects that it reads."""

    words: frozenset[str] = frozenset()
    """Its attribute names and strings."""
    changed: frozenset[str] = frozenset()
    """The variables that it assigns to or into, as one that counts its own traces does."""


def _walk(path: str, value: Any, use: _Use, visited: set[int], depth: int) -> Iterator[tuple[str, _Seen]]:
    if names.is_scalar(value):
        yield path, _Seen(clip(repr(value), 40), repr(value))
    elif arrays.is_device_array(value):
        yield path, _Seen(type_text(value.aval), None, weakref.ref(value))
    elif type(value) is np.ndarray:
        yield path, _Seen(f"{value.dtype}{list(value.shape)}", None if value.dtype.hasobject else hash(_sample(value)))
    elif id(value) not in visited and depth < _MAX_DEPTH and len(visited) < _MAX_OBJECTS:
        visited.add(id(value))
        if type(value) is types.FunctionType:
            code = value.__code__
            if sources.is_user_file(code.co_filename):
                yield path, _Seen("a function", fingerprint(code))
                use = _use(code)
            elif names.user_code(value) is None:
                yield path, _Seen(value.__name__, None)
        for step, part, how in _parts(path, value, use):
            yield from _walk(step, part, how, visited, depth + 1)


def _parts(path: str, value: Any, use: _Use) -> list[tuple[str, Any, _Use]]:
    kind = type(value)
    if kind is types.FunctionType and sources.is_user_file(value.__code__.co_filename):
        return [(name, item, use) for name, item in dependence.read_by(value) if name not in use.changed]
    if inner := wrappers.wrapped_functions(value) or names.unwrapped(value)[1:2]:
        bound = [("self", value.__self__)] if kind is types.MethodType else []
        bound += [*value.keywords.items(), ("args", value.args)] if kind is functools.partial else []
        use = _use(code) if (code := names.user_code(value)) is not None else use
        return [(step, part, use) for step, part in (*((path, function) for function in inner), *bound)]
    if kind is types.FunctionType:
        # A library's closure, such as an optimiser's `update`, which holds its learning rate.
        cells = [] if sources.is_jax_file(value.__code__.co_filename) else names.closure_of(value)
        root = path.partition("'s ")[0]
        return [(f"{root}'s {name}", item, _Use()) for name, item in cells]
    own = [base for base in kind.__mro__[::-1] if _is_users_class(base)]
    members = {f".{name}": member for base in own for name, member in vars(base).items()}
    members |= dict(parts := list(names.children(value, scalars=True)))
    words = use.words | {"__call__"}
    for _ in range(3):  # What a method reads of `self`, and what the methods that it calls do.
        codes = [code for step, member in members.items() if step[1:] in words and (code := names.user_code(member))]
        words = words.union(*(_use(code).words for code in codes))
    named = [(step, part) for step, part in members.items() if step.strip(".[]'") in words]
    if issubclass(kind, (dict, list, tuple)):
        named = named or parts  # It may be passed on whole.
    elif not own and kind.__module__.partition(".")[0] == "flax":
        named = [(step, part) for step, part in parts if not names.is_scalar(part)]
    return [(path + step, part, _Use(words)) for step, part in named]


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(vars(kind).get("__module__", ""))
    file = vars(module).get("__file__") if module is not None else None
    return kind.__module__ == "__main__" or (file is not None and sources.is_user_file(file))


@functools.lru_cache(maxsize=1024)
def _use(code: types.CodeType) -> _Use:
    steps = [step for part in with_nested(code) for step in instructions(part)]
    # `calls[0] += 1` starts in the source where its `calls` does.
    targets = {_start(step) for step in steps if step.opname in ("STORE_SUBSCR", "STORE_ATTR")}
    changed = (
        step.argval
        for step in steps
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
        or (step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and _start(step) in targets)
    )
    return _Use(frozenset(step.argval for step in steps if isinstance(step.argval, str)), frozenset(changed))


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


@functools.lru_cache(maxsize=1024)
def fingerprint(code: types.CodeType) -> int:
    """The same for a function that is defined again with the same text."""
    literals = (
        repr(item) for part in with_nested(code) for item in part.co_consts if not isinstance(item, types.CodeType)
    )
    return hash((*((part.co_code, part.co_names) for part in with_nested(code)), *literals))
