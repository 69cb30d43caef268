"""The one walk over Python objects, and the ways to step from an object or a function to what it holds.

Dictionaries, slots and closures are read directly. No property, `__getattr__`, `__repr__` or pytree rule of the
user's is called, since any of them could have an effect that a plain run would not have.
"""

import collections
import contextlib
import enum
import functools
import itertools
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from tenzr_lab.compat import arrays, sources
from tenzr_lab.introspect import bytecode
from tenzr_lab.units import clip

Named = tuple[str, Any]
"""A value, with the name or path that leads to it."""

_Label = TypeVar("_Label")
_MAX_CHILDREN = 20_000  # A longer list is data, and walking all of it would slow the cell.
_MAX_WRAPPERS = 12  # `__wrapped__` can form a cycle.
_MODEL_LIBRARIES = ("flax", "equinox", "jax", "optax")
SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_LEAVES = SCALARS | {np.ndarray, *arrays.DEVICE_ARRAYS}


def walk(
    roots: Iterable[tuple[_Label, Any]],
    expand: Callable[[_Label, Any], Iterable[tuple[_Label, Any]]],
    *,
    max_depth: float = math.inf,
    max_objects: float = math.inf,
    depth_first: bool = False,
    expand_again: bool = False,
    expanded: dict[int, Any] | None = None,
) -> Iterator[tuple[_Label, Any]]:
    """Yield the roots and all that they lead to, each with its label, which is usually its path.

    A value is yielded each time that it is reached, but is expanded only the first time. The walk is lazy and
    does not recurse, so a caller can also bound it by taking only so many values.

    Args:
        expand: Gives the labelled values that an object leads to. It is not asked about arrays or Python's scalars.
        max_objects: Nothing more is expanded once `expanded` holds this many.
        depth_first: By default the walk is breadth first, so that the shortest path to a value comes first.
        expand_again: Expand an object under every path to it. Then only `max_depth` ends a cycle.
        expanded: The objects expanded so far, by id, for walks that must not repeat each other's work.
    """
    expanded = {} if expanded is None else expanded
    pending = collections.deque([(iter(roots), 0)])
    while pending:
        siblings, depth = pending[0]
        for label, value in siblings:
            yield label, value
            if type(value) in _LEAVES or depth >= max_depth or len(expanded) >= max_objects:
                continue
            if expand_again or id(value) not in expanded:
                expanded[id(value)] = value  # While it is held, no other object can take its id.
                inside = iter(expand(label, value)), depth + 1
                if depth_first:
                    pending.appendleft(inside)
                    break
                pending.append(inside)
        else:
            pending.popleft()


def leading_to(
    targets: Iterable[Named], holders: Mapping[int, list[Named]], skip: Callable[[Any], bool] = lambda _: False
) -> list[Named]:
    """The targets, and every value through which one can be reached.

    Args:
        holders: By the `id` of each value, the values that refer to it.
        skip: Picks values to leave out, together with those that lead to a target only through them.
    """
    found, pending = {}, list(targets)
    while pending:
        name, value = pending.pop()
        if id(value) not in found and not skip(value):
            found[id(value)] = name, value
            pending += holders.get(id(value), ())
    return list(found.values())


def is_scalar(value: Any) -> bool:
    """Whether a value is a number, a string, an enum member or None, whose `repr` may be shown."""
    return type(value) in SCALARS or issubclass(type(value), (np.number, np.bool_, enum.Enum))


def children(value: Any, path: str = "", *, scalars: bool = False) -> Iterator[Named]:
    """An object's items or attributes, each with `path` extended as the user would: `[0]`, `['w']`, `.kernel`."""
    kind = type(value)
    items: Iterable[tuple[Any, Any]]
    if issubclass(kind, dict):
        items, spell = dict.items(value), _subscript
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        items, spell = zip(kind._fields, tuple.__iter__(value), strict=False), ".{}".format
    elif base := next((base for base in (list, tuple, collections.deque) if issubclass(kind, base)), None):
        items, spell = enumerate(base.__iter__(value)), "[{}]".format
    elif issubclass(kind, jax.core.Tracer):
        items, spell = (("", v) for name, v in attributes(value) if name in arrays.TRACER_FIELDS), "{}".format
    elif kind in SCALARS or issubclass(kind, (type, types.ModuleType, types.FunctionType)):
        return
    else:
        items, spell = attributes(value), functools.partial(_attribute, package_of(kind) in _MODEL_LIBRARIES)
    for key, child in list(itertools.islice(items, _MAX_CHILDREN)):
        if scalars or type(child) not in SCALARS:
            yield path + spell(key), child


def _subscript(key: Any) -> str:
    is_plain = type(key) in SCALARS or (type(key) is tuple and all(type(item) in SCALARS for item in key))
    return f"[{clip(repr(key), 60)}]" if is_plain else f"[<{type(key).__name__}>]"


def _attribute(of_library: bool, name: Any) -> str:
    # The user never writes a library's private field, such as a flax variable's `_raw_value`.
    return "" if type(name) is not str or (of_library and name.startswith("_")) else f".{name}"


def package_of(definition: Any) -> str:
    """The top-level package that defines a class or a function."""
    return str(definition.__module__).partition(".")[0]


def attributes(value: Any) -> list[Named]:
    """The names and values in an object's slots and its `__dict__`."""
    found: list[Named] = []
    for name, descriptor in _descriptors(type(value)):
        with contextlib.suppress(AttributeError, TypeError):  # An empty slot.
            field = descriptor.__get__(value)
            found += list(field.items()) if name == "__dict__" and type(field) is dict else [(name, field)]
    return found


def copy_attributes(old: Any, new: Any, copy: Callable[[Any], Any]) -> None:
    """Give `new` a copy of each of the attributes of `old`, which has the same class, and no others."""
    for name, descriptor in _descriptors(type(old)):
        with contextlib.suppress(AttributeError):  # An empty slot, or one that cannot be written.
            if name == "__dict__":
                fields = {key: copy(field) for key, field in descriptor.__get__(old).items()}
                descriptor.__get__(new).clear()
                descriptor.__get__(new).update(fields)
            else:
                descriptor.__set__(new, copy(descriptor.__get__(old)))


def _descriptors(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, descriptor)
        for base in kind.__mro__
        for name, descriptor in vars(base).items()
        if type(descriptor) is types.MemberDescriptorType
        or (name == "__dict__" and type(descriptor) is types.GetSetDescriptorType)
    ]


def is_user_module(value: Any) -> bool:
    """Whether a value is a module that was loaded from one of the user's files."""
    file = vars(value).get("__file__") if issubclass(type(value), types.ModuleType) else None
    return file is not None and sources.is_user_file(file)


def is_user_class(kind: type) -> bool:
    """Whether a class was defined in a cell or in one of the user's files."""
    name = vars(kind).get("__module__")
    return name == "__main__" or (isinstance(name, str) and is_user_module(sys.modules.get(name)))


def is_user_function(value: Any) -> bool:
    return type(value) is types.FunctionType and sources.is_user_file(value.__code__.co_filename)


def is_generated(code: types.CodeType) -> bool:
    """Whether code has no source, like the methods that `dataclass` and `NamedTuple` write."""
    return code.co_filename == "<string>"


def closure(function: types.FunctionType) -> list[Named]:
    """A function's closure variables, without those that are not assigned yet."""
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found.append((name, cell.cell_contents))
    return found


def globals_of(code: types.CodeType, namespace: Mapping[str, Any]) -> list[Named]:
    """The variables of a namespace that some code reads."""
    return [(name, namespace[name]) for name in bytecode.globals_read(code) if name in namespace]


def defaults(function: types.FunctionType) -> list[Named]:
    """The default values of a function's parameters."""
    code, values = function.__code__, function.__defaults__ or ()
    # A library may give its wrapper the defaults of the wrapped function, without the parameters.
    parameters = itertools.chain(reversed(code.co_varnames[: code.co_argcount]), itertools.repeat(""))
    return [*zip(parameters, reversed(values), strict=False), *(function.__kwdefaults__ or {}).items()]


def variables_of(function: types.FunctionType, *, roughly: bool = False) -> list[Named]:
    """The globals, closure variables and defaults that a function can read.

    A library's function is not looked into: it leads only to the function that it wraps, whose name is empty.

    Args:
        roughly: Save disassembling the code, and also give each global that has the name of an attribute in it.
    """
    if not is_user_function(function):
        return [("", function.__wrapped__)] if hasattr(function, "__wrapped__") else []
    code, namespace = function.__code__, function.__globals__
    names = bytecode.globals_and_attributes(code) if roughly else bytecode.globals_read(code)
    return [*((name, namespace[name]) for name in names if name in namespace), *closure(function), *defaults(function)]


def unwrapped(value: Any) -> list[Any]:
    """A callable, and each one that it wraps in turn, through methods, partials and decorators."""
    layers = [value]
    while len(layers) < _MAX_WRAPPERS:
        kind = type(value)
        if kind is types.MethodType or issubclass(kind, functools.partial):
            value = value.__func__ if kind is types.MethodType else value.func
        elif issubclass(kind, type) or (value := dict(attributes(value)).get("__wrapped__")) is None:
            break
        layers.append(value)
    return layers


def user_code(value: Any) -> types.CodeType | None:
    """The code of the innermost of the user's functions that a callable is or wraps."""
    for layer in reversed(unwrapped(value)):
        for function in (layer, vars(type(layer)).get("__call__")):
            if function is not None and is_user_function(function):
                return function.__code__
    return None
