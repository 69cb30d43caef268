"""Finding the values that another run of the user's code needs copies of, and how each is copied."""

import collections
import concurrent.futures
import dataclasses
import enum
import functools
import io
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from tenzr_lab.compat import arrays, dispatch
from tenzr_lab.errors import StoppedShort
from tenzr_lab.introspect import bytecode, objects

Kind = Literal["data", "container", "object", "function", "module", "class", "wrapper", "output", "shared"]
"""How a value is copied. `data` is copied whole, and a `wrapper`, such as a tuple or a partial, is built anew.
An `output`, such as an open file or a figure, is replaced by a stand-in that keeps nothing."""

_MAX_VALUES = 500_000  # Each trial has to copy them all again.
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque)
_WRAPPERS = (tuple, functools.partial, types.MethodType, staticmethod, classmethod, property)
_MEMOISED = type(functools.cache(abs))
_COPIED_WHOLE = frozenset({"array", "pandas", "random", "scipy", "torch"})
# The objects of these packages are constants, or stand for something outside the notebook's data.
_SHARED = frozenset(
    """
    IPython asyncio concurrent dataclasses ipykernel ipywidgets jaxlib logging matplotlib multiprocessing numpy pathlib
    tenzr_lab threading traitlets typing
    """.split()  # noqa: SIM905
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags. A class written in Python has only the first.


def kind_of(value: Any) -> Kind:
    kind = type(value)
    if kind is types.FunctionType:
        return "function"
    if kind is types.ModuleType:
        return "module" if objects.is_user_module(value) else "shared"
    if issubclass(kind, type):
        return "class" if objects.is_user_class(value) and not issubclass(value, enum.Enum) else "shared"
    if kind is types.BuiltinMethodType:  # Such as `history.append`.
        return "wrapper" if kind_of(value.__self__) in ("data", "container") else "shared"
    # The global generators are shared, and `isolation.random_states` puts their states back.
    is_global_generator = value is vars(random)["_inst"] or value is vars(np.random.mtrand)["_rand"]
    if is_global_generator or (issubclass(kind, np.ndarray) and not value.flags.writeable):
        return "shared"
    if dispatch.is_jitted(value) or kind is _MEMOISED or issubclass(kind, _WRAPPERS):
        return "wrapper"
    return _kind_of_instances(kind)


def _kind_of_instances(kind: type) -> Kind:
    package = objects.package_of(kind)
    generators = (np.random.Generator, np.random.RandomState, np.random.SeedSequence)
    if issubclass(kind, (*arrays.DEVICE_ARRAYS, np.ndarray, bytearray, io.StringIO, io.BytesIO, *generators)):
        return "data"
    if arrays.is_ref_class(kind) or package in _COPIED_WHOLE:
        return "data"
    is_drawing = package == "matplotlib" and hasattr(kind, "draw")
    if is_drawing or issubclass(kind, io.IOBase) or package in ("_csv", "tqdm"):
        return "output"
    if kind is types.SimpleNamespace:
        return "object"
    if issubclass(kind, _CONTAINERS):
        return "container"
    is_native = any(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )
    if is_native:
        return "data" if hasattr(kind, "__next__") else "shared"
    # A copy with a finaliser would close or delete what the original still uses.
    is_shared = package in _SHARED or issubclass(kind, enum.Enum) or hasattr(kind, "__del__")
    return "shared" if is_shared or (package == "jax" and "__call__" not in dir(kind)) else "object"


def is_written_by_user(function: types.FunctionType) -> bool:
    return objects.is_user_function(function) and not objects.is_generated(function.__code__)


@dataclasses.dataclass
class Originals:
    """The values that a run needs its own copies of."""

    values: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The values by `id`. Any value that leads to one of them must be among them too."""
    members: dict[type, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The methods and class variables of each of the user's classes."""
    stand_ins: dict[int, Any] = dataclasses.field(default_factory=dict)
    """By the `id` of a namespace or a module, its earlier state, which is copied in its place."""

    @property
    def nbytes(self) -> int:
        held = (value for value in self.values.values() if arrays.is_device_array(value) or type(value) is np.ndarray)
        return sum(value.nbytes for value in held)

    def reach(self, roots: Iterable[objects.Named]) -> None:
        """Add the values that code could change through these variables, and the user's code that they lead to.

        Raises:
            StoppedShort: One of the values cannot be copied.
        """
        holders: dict[int, list[objects.Named]] = collections.defaultdict(list)
        # Inside a library's function, lists and objects belong to the library, and are not copied.
        pending, seen, needed = [(name, value, False) for name, value in roots], dict[object, Any](), []
        while pending:
            name, value, is_in_library = pending.pop()
            if (id(value), is_in_library) in seen:
                continue
            kind = kind_of(value)
            if not is_in_library:
                _refuse_if_it_would_change(name, value, kind)
            if kind == "shared":
                continue
            seen[id(value), is_in_library] = value
            if len(seen) > _MAX_VALUES:
                raise StoppedShort(f"the code reaches over {_MAX_VALUES:,} objects, which are too many to copy")
            is_users = is_written_by_user(value) if kind == "function" else objects.is_user_class(type(value))
            if is_users or kind in ("module", "class"):
                is_in_library = False
            is_marker = kind == "object" and not is_users and not objects.attributes(value)  # Compared by identity.
            if kind == "function" and not is_users:
                is_in_library = True
            elif kind not in ("wrapper", "class") and not is_in_library and not is_marker:
                needed.append((name, value))
            for label, part in self._parts(name, value, kind):
                if type(part) not in objects.SCALARS:
                    if kind != "class":  # A class is never copied, whatever it holds.
                        holders[id(part)].append((name, value))
                    pending.append((label, part, is_in_library))
        self.values |= {id(value): value for _, value in objects.leading_to(needed, holders)}

    def read_by(self, code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[objects.Named]:
        """The globals that some code reads, and the user's modules that it imports."""
        yield from objects.globals_of(code, namespace)
        for imported in bytecode.imports(code):
            # The import may be relative, and a package has its loaded modules among its variables.
            for name in (imported, imported.partition(".")[0], (namespace.get("__package__") or "").partition(".")[0]):
                if (module := sys.modules.get(name)) is not None:
                    yield name, self.stand_ins.get(id(module), module)

    def _parts(self, name: str, value: Any, kind: Kind) -> Iterator[objects.Named]:
        if kind == "function" and is_written_by_user(value):
            namespace = self.stand_ins.get(id(value.__globals__), value.__globals__)
            yield from self.read_by(value.__code__, namespace)
        if kind == "module":
            yield from (pair for pair in vars(value).items() if not pair[0].startswith("__"))
        elif kind == "class":
            yield from self.members.setdefault(value, members_of(value)).items()
            yield from ((name, base) for base in value.__bases__)
        else:
            yield from ((name, part) for part in (*_contents(value, kind), type(value)))


def _refuse_if_it_would_change(name: str, value: Any, kind: Kind) -> None:
    """Raise if another run would use up items that the user's code has yet to read, or act on their own object."""
    is_users = objects.is_user_class(type(value)) and not isinstance(value, (enum.Enum, BaseException, type))
    if type(value) is types.GeneratorType:
        what = "a generator"
    elif isinstance(value, io.IOBase) and kind == "output" and not value.closed and not value.writable():
        what = "an open file"
    elif kind == "shared" and (is_users or isinstance(value, concurrent.futures.Executor)):
        what = f"an object of type {type(value).__name__}"
    else:
        return
    raise StoppedShort(f"the code reads {what} through {name}, which cannot be copied; make it in the cell itself")


def _contents(value: Any, kind: Kind) -> list[Any]:
    """The parts of a value, which its copy needs copies of."""
    if kind == "function":
        return [part for _, part in (*objects.closure(value), *objects.defaults(value), *vars(value).items())]
    if kind == "wrapper":
        return taken_apart(value)[0]
    if holds_objects(value):
        return list(value.flat)
    fields = [field for _, field in objects.attributes(value)] if kind in ("object", "container") else []
    return [*fields, *items_of(value)] if kind == "container" else fields


def holds_objects(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == object and value.ndim > 0


def base_of(container: Any) -> Any:
    """The built-in container class that a container is an instance of."""
    return next(base for base in _CONTAINERS if issubclass(type(container), base))


def items_of(container: Any) -> list[Any]:
    """A container's items, read without its own methods. A dict's keys and values alternate."""
    base = base_of(container)
    if issubclass(base, dict):
        return [part for pair in base.items(container) for part in pair]
    return list(base.__iter__(container))


def taken_apart(value: Any) -> tuple[list[Any], Callable[..., Any]]:
    """A wrapper's parts, and the function that makes one like it from such parts."""
    kind = type(value)
    if issubclass(kind, tuple):
        return list(tuple.__iter__(value)), lambda *items: tuple.__new__(kind, items)
    if issubclass(kind, functools.partial):
        count = len(value.args)

        def bind(function: Any, *given: Any) -> Any:
            return kind(function, *given[:count], **dict(zip(value.keywords, given[count:], strict=True)))

        return [value.func, *value.args, *value.keywords.values()], bind
    if kind is types.BuiltinMethodType:
        return [value.__self__], lambda owner: getattr(owner, value.__name__)
    if kind is types.MethodType:
        return [value.__func__, value.__self__], kind
    if issubclass(kind, property):
        return [value.fget, value.fset, value.fdel], kind
    if kind is _MEMOISED:
        return [value.__wrapped__], functools.lru_cache(**value.cache_parameters())
    if dispatch.is_jitted(value):
        return dispatch.wrapped_functions(value) or [], functools.partial(dispatch.jitted_like, value)
    return [value.__func__], kind


def members_of(owner: type) -> dict[str, Any]:
    """A class's methods and variables, without Python's own entries, such as `__dict__`."""
    return {name: value for name, value in vars(owner).items() if not name.startswith("__") or callable(value)}
