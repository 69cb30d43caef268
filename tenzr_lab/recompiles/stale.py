"""Jitted functions whose globals or helpers have changed since JAX traced them.

The values that a function can read are noted when it is traced, and compared later. It is never traced again.
"""

import dataclasses
import functools
import itertools
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tenzr_lab.compat import arrays, dispatch, jaxprs, monitoring, settings, sources
from tenzr_lab.introspect import bytecode, objects
from tenzr_lab.program.ir import type_text
from tenzr_lab.recompiles.findings import CallChange, StaleTrace
from tenzr_lab.recompiles.signatures import scalar_text
from tenzr_lab.units import listing

# The values are read at each compile and each recorded call, so these bound the time that it takes.
_MAX_VALUES, _MAX_OBJECTS, _MAX_DEPTH = 300, 2000, 16
_MAX_COMPARED_BYTES, _SAMPLE = 2**24, 4096  # Of a larger array, only so many elements are compared.


class _Reading(NamedTuple):
    """A snapshot of one value, which does not keep it alive."""

    text: str
    exact: object = None
    """Tells apart two values that have the same text."""
    array: weakref.ref[Any] | None = None
    is_code: bool = False


Reads = Mapping[str, _Reading]
"""The values that a function can read, by path."""


@dataclasses.dataclass(frozen=True)
class _Trace:
    name: str
    signature: str
    function: weakref.ref[Any]
    static: Mapping[str, weakref.ref[Any]]
    """Static arguments that can change in place, such as `self`."""
    reads: Reads
    settings: Reads
    """The settings that JAX's dispatcher ignores, so that a call goes on using this trace when they change."""

    def check(self) -> StaleTrace | None:
        if (function := self.function()) is None:
            return None
        static = {name: value for name, reference in self.static.items() if (value := reference()) is not None}
        found = changes(self.reads, reads_of(function, static)) + changes(self.settings, _settings())
        return StaleTrace(self.name, self.signature, tuple(found)) if found else None


class Traces:
    """The values that each of JAX's traces read when it was made. An entry lasts as long as JAX keeps the trace."""

    def __init__(self) -> None:
        self._traces: weakref.WeakKeyDictionary[jaxprs.Jaxpr, _Trace] = weakref.WeakKeyDictionary()
        self._names: set[str] = set()

    def add(self, name: str, call: monitoring.JitCall, shown: str) -> None:
        """Note what a function reads, just after it was traced. `name` is JAX's name for it, and `shown` the user's."""
        mutable = {label: value for label, value in call.static.items() if type(value).__weakrefoffset__}
        if call.jaxpr not in self._traces and type(call.function).__weakrefoffset__:
            static = {label: weakref.ref(value) for label, value in mutable.items()}
            reads = reads_of(call.function, mutable)
            ignored = {} if call.transformations else _settings()
            function = weakref.ref(call.function)
            self._traces[call.jaxpr] = _Trace(shown, _signature(call), function, static, reads, ignored)
            self._names.add(name)

    def check_call(self, name: str) -> StaleTrace | None:
        """Check the trace of the jitted function that is being called. An unknown name saves reading the stack."""
        if name not in self._names or (call := monitoring.jit_call()) is None:
            return None
        if (trace := self._traces.get(call.jaxpr)) is None and not call.transformations:
            # JAX has traced it anew for another setting, but its dispatcher still answers with the old executable.
            now, same = _settings(), (call.function, _signature(call))
            older = (old for old in list(self._traces.values()) if (old.function(), old.signature) == same)
            trace = next((old for old in older if changes(old.settings, now)), None)
        return None if trace is None else trace.check()

    def check_reachable(self, values: Iterable[Any]) -> list[StaleTrace]:
        """Check the jitted functions that these values are or can call. This is for code whose calls cannot be seen."""
        reached = objects.walk(
            (("", value) for value in values),
            lambda _, value: objects.variables_of(value) if type(value) is types.FunctionType else (),
        )
        jitted = {id(f) for _, value in reached if dispatch.keeps_its_trace(value) for f in objects.unwrapped(value)}
        found = (trace.check() for trace in list(self._traces.values()) if id(trace.function()) in jitted)
        return list(dict.fromkeys(filter(None, found)))


def _signature(call: monitoring.JitCall) -> str:
    return listing([*map(type_text, call.types)])


def _settings() -> Reads:
    return {name: _Reading(repr(value)) for name, value in settings.ignored_when_warm().items()}


def changes(old: Reads, new: Reads) -> list[CallChange]:
    found = []
    for path, before in old.items():
        after = new.get(path, before)
        if before.text != after.text:
            found.append(CallChange("function", "changed", path, before.text, after.text))
        elif before.exact != after.exact or _has_other_values(before, after):
            found.append(CallChange("function", "code" if before.is_code else "values", path))
    return found


def _has_other_values(before: _Reading, after: _Reading) -> bool:
    # JAX's arrays cannot change, so they are read only if the variable now holds another.
    old, new = (None if reading.array is None else reading.array() for reading in (before, after))
    if old is None or new is None or old is new:
        return False
    is_readable = all(not array.is_deleted() and array.is_fully_addressable for array in (old, new))
    return is_readable and _sample(arrays.peek(old)) != _sample(arrays.peek(new))


def _sample(array: np.ndarray) -> bytes:
    return (array if array.nbytes <= _MAX_COMPARED_BYTES else array.flat[:: max(1, array.size // _SAMPLE)]).tobytes()


class _Access(NamedTuple):
    """The way by which a function reaches a value."""

    path: str
    words: frozenset[str] = frozenset()
    """The names and strings in the code that uses the value. Only attributes and keys among them are followed."""


def reads_of(function: Any, static: Mapping[str, Any] | None = None) -> Reads:
    """The values that a function reads besides its traced arguments, at any depth of helpers."""
    words, expanded, reads = _words_of(function), dict[int, Any](), dict[str, _Reading]()
    for name, root in (("", function), *(static or {}).items()):
        roots = [(_Access(name, words), root)]
        values = objects.walk(
            roots, _parts, max_depth=_MAX_DEPTH, max_objects=_MAX_OBJECTS, depth_first=True, expanded=expanded
        )
        found = ((access.path, reading) for access, value in values if (reading := _reading(value)))
        for path, reading in itertools.islice(found, _MAX_VALUES):
            reads.setdefault(path, reading)
    reads.pop("", None)
    return reads


def _reading(value: Any) -> _Reading | None:
    """A value's snapshot, or None for an object that is compared only by its parts."""
    if objects.is_scalar(value):
        return _Reading(scalar_text(value), repr(value))
    if arrays.is_device_array(value):
        return _Reading(type_text(value.aval), array=weakref.ref(value))
    if type(value) is np.ndarray:
        return _Reading(f"{value.dtype}{list(value.shape)}", None if value.dtype.hasobject else hash(_sample(value)))
    if objects.is_user_function(value):
        return _Reading("a function", bytecode.fingerprint(value.__code__), is_code=True)
    if type(value) is types.FunctionType and objects.user_code(value) is None:
        return _Reading(value.__name__)
    return None


def _parts(access: _Access, value: Any) -> list[tuple[_Access, Any]]:
    """The values that code can reach in one step from this one."""
    (path, words), kind = access, type(value)
    if objects.is_scalar(value):
        return []
    if objects.is_user_function(value):
        # A function that counts its own traces changes a variable, and that does not make it stale.
        words, changed = bytecode.words(value.__code__), bytecode.variables_changed(value.__code__)
        parts = [(name, item) for name, item in objects.variables_of(value) if name not in changed]
    elif inner := dispatch.wrapped_functions(value) or objects.unwrapped(value)[1:2]:
        words, parts = _words_of(value) or words, [(path, function) for function in inner]
        if kind is types.MethodType:
            parts.append(("self", value.__self__))
        elif kind is functools.partial:
            parts += [*value.keywords.items(), ("args", value.args)]
    elif kind is types.FunctionType:
        # A library's closure, such as an optimiser's `update`, which holds its learning rate.
        cells = [] if sources.is_jax_file(value.__code__.co_filename) else objects.closure(value)
        owner = path.partition("'s ")[0]
        words, parts = frozenset(), [(f"{owner}'s {name}", item) for name, item in cells]
    else:
        words, members = _members_used(value, words)
        parts = [(path + step, member) for step, member in members]
    return [(_Access(name, words), part) for name, part in parts]


def _members_used(value: Any, words: frozenset[str]) -> tuple[frozenset[str], list[objects.Named]]:
    """`words` with those of the methods that they name, and the value's items and attributes that any of them names."""
    kind, children = type(value), list(objects.children(value, scalars=True))
    own = [base for base in kind.__mro__[::-1] if objects.is_user_class(base)]
    members = {f".{name}": member for base in own for name, member in vars(base).items()} | dict(children)
    words |= {"__call__"}
    for _ in range(3):  # A method may call another.
        words = words.union(*(_words_of(member) for step, member in members.items() if step[1:] in words))
    named = [(step, member) for step, member in members.items() if step.strip(".[]'") in words]
    if issubclass(kind, (dict, list, tuple)):
        return words, named or children  # If the code names no item, it may pass on the whole container.
    if not own and objects.package_of(kind) == "flax":
        return words, [(step, child) for step, child in children if not objects.is_scalar(child)]
    return words, named


def _words_of(function: Any) -> frozenset[str]:
    return frozenset() if (code := objects.user_code(function)) is None else bytecode.words(code)
