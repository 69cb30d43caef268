"""Private copies of the user's variables, functions and objects, so that their code can run again and change nothing.

A copy of a function reads its globals from a copy of its namespace, and JAX has cached nothing for it. Objects are
copied field by field, so none of the user's code runs. Classes are not copied, since JAX and its libraries know them
by identity: `Copies.reset` puts copies of their members into them, and `restoring_classes` takes those out again.
"""

import builtins
import collections
import contextlib
import copy
import functools
import io
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from tenzr_lab.compat import arrays
from tenzr_lab.errors import StoppedShort
from tenzr_lab.introspect import objects
from tenzr_lab.timing.originals import (
    Originals,
    base_of,
    holds_objects,
    is_written_by_user,
    items_of,
    kind_of,
    members_of,
    taken_apart,
)

_Fill = Callable[[], object]


def _set_members(owner: type, members: Mapping[str, Any]) -> None:
    now = members_of(owner)
    for name in now.keys() - members.keys():
        type.__delattr__(owner, name)
    for name, value in members.items():
        if name not in now or now[name] is not value:
            type.__setattr__(owner, name, value)


@contextlib.contextmanager
def restoring_classes(members: Mapping[type, Mapping[str, Any]]) -> Iterator[None]:
    """Put the real members of these classes back at the end.

    A class that is added to `members` meanwhile is restored from there, since that entry has its real members.
    """
    real = {owner: members_of(owner) for owner in members}
    try:
        yield
    finally:
        with contextlib.ExitStack() as stack:
            for owner, own in {**members, **real}.items():
                stack.callback(_set_members, owner, own)


class Copies:
    """Copies of namespaces and of some values, which refer to each other as the originals do. The rest is shared.

    Args:
        own_builtins: Replacements for some builtins, such as `print`, which only the copied code sees.
        recode: Gives the code for the copy of one of the user's functions.
    """

    def __init__(
        self,
        originals: Originals,
        own_builtins: Mapping[str, Any],
        recode: Callable[[types.CodeType], types.CodeType] = lambda code: code,
    ) -> None:
        self._originals, self._builtins, self._recode = originals, vars(builtins) | dict(own_builtins), recode
        self._copies: dict[int, Any] = {}
        self._change: Callable[[Any], Any] | None = None
        self.modules: dict[int, types.ModuleType] = {}
        """By the `id` of each namespace, the module that holds its copy."""
        # A value can reach itself, so each copy is made empty first. Containers are filled last, since they hash keys.
        self._unfilled_objects: list[_Fill] = []
        self._unfilled_containers: list[_Fill] = []
        self._fills: list[tuple[list[_Fill], _Fill]] = []  # Each with its queue, so that `reset` can repeat it.

    def of(self, value: Any) -> Any:
        """The copy of a value, or the value itself if it needs none."""
        return self._filled(self._copy(self._originals.stand_ins.get(id(value), value)))

    def of_namespace(self, namespace: dict[str, Any]) -> dict[str, Any]:
        return vars(self._filled(self._module(namespace)))

    def of_members(self, owner: type) -> dict[str, Any]:
        return self._filled(self._dict(self._originals.members[owner]))

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        """Each original that has been copied, with its copy."""
        return ((self._originals.values[key], new) for key, new in self._copies.items())

    def reset_arrays(self, change: Callable[[Any], Any] | None) -> None:
        """Make each `reset` pass the copies of arrays through `change`. A new `change` drops the copies made so far."""
        if change is not self._change:
            self._copies = {key: new for key, new in self._copies.items() if not arrays.is_device_array(new)}
        self._change = change

    def reset(self) -> None:
        """Undo what a run has changed. Functions and objects stay the same ones, so JAX's caches stay warm for them."""
        for key, new in list(self._copies.items()):
            is_intact = arrays.is_device_array(new) and not new.is_deleted()
            owner = new.__self__ if type(new) in (types.MethodType, types.BuiltinMethodType) else new
            if not is_intact and (isinstance(new, tuple) or kind_of(owner) == "data"):
                del self._copies[key]
        for queue, fill in self._fills:
            queue.append(fill)
        for owner in self._originals.members:
            _set_members(owner, self.of_members(owner))
        self._filled(None)

    def release(self) -> None:
        """Free the arrays now. A namespace and its functions form a cycle, which JAX's caches may also hold."""
        for module in self.modules.values():
            vars(module).clear()
        self._copies.clear()
        self._fills.clear()

    def _filled(self, result: Any) -> Any:
        """Fill all the copies that are still empty, and then return `result`."""
        while waiting := self._unfilled_objects or self._unfilled_containers:
            waiting.pop()()
        return result

    def _fill_later(self, fill: _Fill, *, is_container: bool = False) -> None:
        queue = self._unfilled_containers if is_container else self._unfilled_objects
        self._fills.append((queue, fill))
        queue.append(fill)

    def _copy(self, value: Any) -> Any:
        if id(value) not in self._originals.values:
            return value
        if id(value) not in self._copies:
            new = self._new(value)
            self._copies.setdefault(id(value), new)
        return self._copies[id(value)]

    def _dict(self, mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._copy(item) for name, item in dict(mapping).items()}

    def _new(self, value: Any) -> Any:
        if type(value) is types.ModuleType:
            return self._module(vars(value))
        match kind_of(value):
            case "function":
                return self._function(value)
            case "wrapper":
                parts, build = taken_apart(value)
                copied = [*map(self._copy, parts)]
                # `jit` and `partial` look into their parts, so those must be filled first.
                return build(*(copied if isinstance(value, (tuple, types.MethodType)) else self._filled(copied)))
            case "output":
                return _stand_in(value)
            case "data" if holds_objects(value):  # Such as the axes of a figure.
                return np.frompyfunc(self._copy, 1, 1)(value)
            case "data" | "shared":
                return _data_copy(value) if self._change is None else self._change(_data_copy(value))
            case "container":
                base = base_of(value)
                new = base.__new__(type(value))
                if base is collections.deque:
                    base.__init__(new, maxlen=value.maxlen)
                self._fill_later(functools.partial(self._fill_container, value, new), is_container=True)
            case _:
                new = types.SimpleNamespace() if type(value) is types.SimpleNamespace else object.__new__(type(value))
        if type(value) not in (list, dict):
            self._fill_later(functools.partial(objects.copy_attributes, value, new, self._copy))
        return new

    def _fill_container(self, old: Any, new: Any) -> None:
        base, items = base_of(old), [*map(self._copy, items_of(old))]
        while self._unfilled_objects:
            self._unfilled_objects.pop()()
        base.clear(new)
        if issubclass(base, dict):
            for key, item in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(new, key, item)
        else:
            (base.update if base is set else base.extend)(new, items)

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        code, namespace = old.__code__, old.__globals__
        if is_written_by_user(old):
            code, namespace = self._recode(code), vars(self._module(namespace))
        cells = {name: types.CellType() for name in code.co_freevars}
        new = types.FunctionType(code, namespace, old.__name__, None, tuple(cells.values()))
        new.__qualname__, new.__module__, new.__annotations__ = old.__qualname__, old.__module__, old.__annotations__

        def fill() -> None:
            vars(new).update(self._dict(vars(old)))
            new.__defaults__ = old.__defaults__ and tuple(map(self._copy, old.__defaults__))
            new.__kwdefaults__ = old.__kwdefaults__ and self._dict(old.__kwdefaults__)
            for name, content in objects.closure(old):
                if name in cells:
                    cells[name].cell_contents = self._copy(content)

        self._fill_later(fill)
        return new

    def _module(self, old: dict[str, Any]) -> types.ModuleType:
        old = self._originals.stand_ins.get(id(old), old)
        if id(old) not in self.modules:
            new = vars(self.modules.setdefault(id(old), types.ModuleType("")))
            new["__builtins__"] = self._builtins

            def fill() -> None:
                variables = self._dict(old) | {"__builtins__": self._builtins}
                variables.pop("__warningregistry__", None)  # Python's record of the warnings that it has shown.
                if variables.get("print") is print:
                    del variables["print"]
                new.clear()
                new.update(variables)

            self._fill_later(fill)
        return self.modules[id(old)]


class _Ignoring:
    """Stands in for a figure or a CSV writer: any of its methods can be called, and does nothing."""

    def __getattr__(self, name: str) -> "_Ignoring":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Ignoring":
        return self

    def __iter__(self) -> Iterator["_Ignoring"]:
        yield self


def _stand_in(output: Any) -> Any:
    if isinstance(output, io.IOBase):
        return io.StringIO() if isinstance(output, io.TextIOBase) else io.BytesIO()
    return type(output)(output.iterable, disable=True) if hasattr(output, "iterable") else _Ignoring()


def _data_copy(value: Any) -> Any:
    if arrays.is_device_array(value):
        return value if value.is_deleted() else arrays.device_copy(value).block_until_ready()
    if arrays.is_ref_class(type(value)):
        return jax.new_ref(value[...])
    if isinstance(value, np.ndarray):
        return np.array(value, order="K", subok=not isinstance(value, np.memmap))
    try:
        return copy.deepcopy(value)
    except TypeError:
        raise StoppedShort(f"the code uses an object of type {type(value).__name__}, which cannot be copied") from None
