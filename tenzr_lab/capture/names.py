"""Finding the user's name for an array, down to `params['w']` or `model.layers[0].kernel`.

The walk reads dictionaries and slots directly. It calls no property, `__getattr__`, `__repr__` or pytree
rule, since any of them could have an effect that a plain run would not have.
"""

import collections
import contextlib
import enum
import functools
import inspect
import itertools
import re
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tenzr_lab.compat import arrays, refs, sources
from tenzr_lab.program.bytecode import with_nested
from tenzr_lab.units import clip

_MAX_DEPTH = 12
_MAX_OBJECTS = 20_000  # For each variable, so that a long list of numbers cannot use up the others' share.
_MAX_TOTAL = 100_000
_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_NAMED = (*arrays.DEVICE_ARRAYS, refs.Ref)
_HISTORY = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__")


class Names:
    """The first name found for each array. It keeps none of them alive."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[weakref.ref[Any], str]] = {}

    def of(self, array: object) -> str | None:
        reference, name = self._found.get(id(array), (None, None))
        return name if reference is not None and reference() is array else None

    def learn(self, variables: Iterable[tuple[str, Any]], *, follow_functions: bool = True) -> "Names":
        """Name the arrays in these variables. Earlier variables and shorter paths come first."""
        roots = list(variables)
        # An array that is a variable of its own is called by that, even if an earlier one contains it.
        for name, value in roots:
            self._note(value, name)
        seen: set[int] = set()
        for root in roots:
            queue = collections.deque([(*root, 0)])
            limit = min(len(seen) + _MAX_OBJECTS, _MAX_TOTAL)
            while queue and len(seen) < limit:
                path, value, depth = queue.popleft()
                if id(value) in seen or self._note(value, path) or depth == _MAX_DEPTH:
                    continue
                seen.add(id(value))
                if not follow_functions or (used := variables_used_by(value)) is None:
                    queue.extend((path + step, child, depth + 1) for step, child in children(value))
                else:
                    roots.extend(used)
        return self

    def alias(self, array: Any, other: object) -> None:
        """Give an array the name of something else."""
        if (name := self.of(other)) is not None:
            self._note(array, name)

    def _note(self, value: Any, name: str) -> bool:
        if type(value) not in _NAMED and not issubclass(type(value), np.ndarray):
            return False
        if self.of(value) is None:
            self._found[id(value)] = weakref.ref(value), clip(name, 200)
        return True


def mentioned(text: str, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The variables that appear in source text, in order of appearance."""
    code = re.sub(r"(?m)^\s*#.*", "", text)
    return [(name, namespace[name]) for name in dict.fromkeys(re.findall(r"[^\W\d]\w*", code)) if name in namespace]


def every_variable(namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """All variables but IPython's history."""
    return [(name, value) for name, value in list(namespace.items()) if not _HISTORY.fullmatch(str(name))]


def in_frame(frame: types.FrameType) -> Mapping[str, Any]:
    """The variables that a running frame sees."""
    code, live = frame.f_code, frame.f_locals
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return collections.ChainMap(live, frame.f_globals)
    local = dict(live)
    if type(live) is dict:
        # Before Python 3.13 this is a snapshot that the frame keeps, and with it arrays that the code deletes.
        for name in _local_names(code):
            live.pop(name, None)
    return collections.ChainMap(local, frame.f_globals)


def of_frame(frame: types.FrameType) -> list[tuple[str, Any]]:
    """Those of them that its code mentions."""
    variables, code = in_frame(frame), frame.f_code
    words = dict.fromkeys((*_local_names(code), *global_names(code)))
    return [(name, variables[name]) for name in words if name in variables and name.isidentifier()]


def _local_names(code: types.CodeType) -> tuple[str, ...]:
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def unwrapped(value: Any) -> list[Any]:
    """A callable, and each one that it wraps in turn."""
    layers = [value]
    while len(layers) < _MAX_DEPTH:
        kind = type(value)
        if kind is types.MethodType or issubclass(kind, functools.partial):
            value = value.__func__ if kind is types.MethodType else value.func
        elif not issubclass(kind, type) and (inner := dict(_attributes(value)).get("__wrapped__")) is not None:
            value = inner
        else:
            break
        layers.append(value)
    return layers


def user_code(value: Any) -> types.CodeType | None:
    """The code of the innermost of the user's functions that a callable wraps."""
    for layer in reversed(unwrapped(value)):
        for function in (layer, vars(type(layer)).get("__call__")):
            if type(function) is types.FunctionType and sources.is_user_file(function.__code__.co_filename):
                return function.__code__
    return None


def is_scalar(value: Any) -> bool:
    """Whether a value is immutable, and its `repr` is safe to call."""
    return type(value) in _SCALARS or issubclass(type(value), (np.number, np.bool_, enum.Enum))


def variables_used_by(value: Any) -> list[tuple[str, Any]] | None:
    """For one of the user's functions, the globals, closure variables and defaults that it can read."""
    if type(value) is not types.FunctionType:
        return None
    code = value.__code__
    if not sources.is_user_file(code.co_filename):
        return [("", value.__wrapped__)] if hasattr(value, "__wrapped__") else []
    used = [(name, value.__globals__[name]) for name in global_names(code) if name in value.__globals__]
    used += closure_of(value)
    used += zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
    return [*used, *(value.__kwdefaults__ or {}).items()]


def closure_of(function: types.FunctionType) -> list[tuple[str, Any]]:
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            found.append((name, cell.cell_contents))
    return found


def global_names(code: types.CodeType) -> Iterator[str]:
    return (name for part in with_nested(code) for name in part.co_names)


def children(value: Any, *, scalars: bool = False) -> Iterator[tuple[str, Any]]:
    """What an object holds, each with the text that leads to it."""
    kind = type(value)
    items: Iterable[tuple[Any, Any]]
    if issubclass(kind, dict):
        items, spell = dict.items(value), _subscript
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        items, spell = zip(kind._fields, tuple.__iter__(value), strict=False), ".{}".format
    elif base := next((base for base in (list, tuple, collections.deque) if issubclass(kind, base)), None):
        items, spell = enumerate(base.__iter__(value)), _subscript
    elif issubclass(kind, jax.core.Tracer):
        items, spell = (("", v) for name, v in _attributes(value) if name in arrays.TRACER_FIELDS), "{}".format
    elif kind in _SCALARS or issubclass(kind, (type, types.ModuleType, types.FunctionType)):
        return
    else:
        items, spell = _attributes(value), functools.partial(_attribute, _is_library_type(kind))
    for step, child in list(itertools.islice(items, _MAX_OBJECTS)):
        if scalars or type(child) not in _SCALARS:
            yield spell(step), child


def _subscript(key: Any) -> str:
    is_plain = type(key) in _SCALARS or (type(key) is tuple and all(type(item) in _SCALARS for item in key))
    return f"[{clip(repr(key), 60)}]" if is_plain else f"[<{type(key).__name__}>]"


def _attribute(of_library: bool, name: Any) -> str:
    # A library's private field, such as a flax variable's `_raw_value`, is not how the user spells it.
    return "" if type(name) is not str or (of_library and name.startswith("_")) else f".{name}"


def _attributes(value: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for name, descriptor in _fields(type(value)):
        with contextlib.suppress(AttributeError, TypeError):  # An empty slot.
            field = descriptor.__get__(value)
            found += list(field.items()) if name == "__dict__" and type(field) is dict else [(name, field)]
    return found


def _fields(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, descriptor)
        for base in kind.__mro__
        for name, descriptor in vars(base).items()
        if type(descriptor) is types.MemberDescriptorType
        or (name == "__dict__" and type(descriptor) is types.GetSetDescriptorType)
    ]


def _is_library_type(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in ("flax", "equinox", "jax", "optax")
