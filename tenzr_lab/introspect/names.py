"""The user's variables, and the names that they give to arrays."""

import collections
import inspect
import re
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from tenzr_lab.compat import arrays, refs
from tenzr_lab.introspect import bytecode, objects
from tenzr_lab.introspect.objects import Named
from tenzr_lab.units import clip

# These bound the time that naming takes. An array that is out of reach only stays unnamed.
_MAX_DEPTH, _MAX_NAME = 12, 200
_MAX_OBJECTS_EACH = 20_000  # So that one large variable cannot use up the others' share.
_MAX_OBJECTS = 100_000
_JAX_ARRAYS = (*arrays.DEVICE_ARRAYS, refs.Ref)
_IPYTHON_HISTORY = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__")


class Names:
    """The first name found for each array, such as `params['w']` or `model.layers[0].kernel`. It keeps none alive."""

    def __init__(self) -> None:
        self._arrays: dict[int, weakref.ref[Any]] = {}
        self._names: dict[int, str] = {}
        self.tracers: dict[int, str] = {}
        """The first name of each tracer that was met."""

    def of(self, array: object) -> str | None:
        reference = self._arrays.get(id(array))
        return self._names[id(array)] if reference is not None and array is not None and reference() is array else None

    def arrays(self) -> dict[str, Any]:
        """The arrays that are still alive, by name."""
        return {self._names[key]: array for key, found in self._arrays.items() if (array := found()) is not None}

    def learn(self, variables: Iterable[Named], *, follow_functions: bool = True) -> Self:
        """Name the arrays in these variables. Earlier variables and shorter paths come first."""
        roots, expanded = list(variables), dict[int, Any]()

        def expand(path: str, value: Any) -> Iterable[Named]:
            if follow_functions and type(value) is types.FunctionType:
                roots.extend(objects.variables_of(value, roughly=True))
                return ()
            return () if _is_array(value) else objects.children(value, path)

        # An array that is a variable of its own is called by that, even if an earlier variable contains it.
        self._add(roots)
        for root in roots:
            limit = min(len(expanded) + _MAX_OBJECTS_EACH, _MAX_OBJECTS)
            self._add(objects.walk([root], expand, max_depth=_MAX_DEPTH, max_objects=limit, expanded=expanded))
        return self

    def alias(self, array: Any, other: object) -> None:
        """Give an array the name of another."""
        if (name := self.of(other)) is not None:
            self._add([(name, array)])

    def _add(self, values: Iterable[Named]) -> None:
        for name, value in values:
            if _is_array(value):
                if (known := self._arrays.get(id(value))) is None or known() is not value:
                    self._arrays[id(value)] = weakref.ref(value)
                    self._names[id(value)] = clip(name, _MAX_NAME)
            elif issubclass(type(value), jax.core.Tracer) and name not in self.tracers.values():
                self.tracers.setdefault(id(value), clip(name, _MAX_NAME))


def _is_array(value: Any) -> bool:
    return type(value) in _JAX_ARRAYS or issubclass(type(value), np.ndarray)


def mentioned(text: str, namespace: Mapping[str, Any]) -> list[Named]:
    """The variables that appear in source text, in order of appearance."""
    # A magic has become a call of `get_ipython()`, with its code in a string.
    code = re.sub(r"(?m)^\s*#.*|\bget_ipython\b|\\n", " ", text)
    return [(name, namespace[name]) for name in dict.fromkeys(re.findall(r"[^\W\d]\w*", code)) if name in namespace]


def every_variable(namespace: Mapping[str, Any]) -> list[Named]:
    """All variables but IPython's history."""
    return [(name, value) for name, value in list(namespace.items()) if not _IPYTHON_HISTORY.fullmatch(str(name))]


def in_frame(frame: types.FrameType) -> Mapping[str, Any]:
    """The variables that a running frame sees."""
    code, live = frame.f_code, frame.f_locals
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return collections.ChainMap(live, frame.f_globals)
    local = dict(live)
    if type(live) is dict and frame.f_trace is None:
        # Before Python 3.13 this is a snapshot that the frame keeps, and with it arrays that the code deletes.
        # Under a debugger it must stay whole, since Python copies it back to the variables.
        for name in bytecode.local_names(code):
            live.pop(name, None)
    return collections.ChainMap(local, frame.f_globals)


def of_frame(frame: types.FrameType) -> list[Named]:
    """The variables that a running frame's code mentions."""
    variables, code = in_frame(frame), frame.f_code
    words = dict.fromkeys((*bytecode.local_names(code), *bytecode.globals_and_attributes(code)))
    words.pop("get_ipython", None)
    return [(name, variables[name]) for name in words if name in variables and name.isidentifier()]
