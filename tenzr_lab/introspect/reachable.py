"""Questions about all the values and functions that some code can reach."""

import itertools
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tenzr_lab.compat import arrays, dispatch
from tenzr_lab.introspect import bytecode, objects
from tenzr_lab.introspect.objects import Named

# These bound the time that an answer takes.
_MAX_REACHED, _MAX_HELPERS = 50_000, 200
_HOST_PACKAGES = ("numpy", "scipy", "pandas", "matplotlib", "seaborn", "plotly", "sklearn", "PIL", "torch", "h5py")
_HOST_READS = ("block_until_ready", "numpy", "np", "__array__", "device_get")


def variables_read(value: Any, namespace: Mapping[str, Any], among: Collection[str]) -> set[str]:
    """The notebook's variables, out of `among`, that a function can read, itself or through the functions it calls."""
    return {
        name
        for _, found in _reachable([("", value)], namespace)
        if type(found) is types.FunctionType and found.__globals__ is namespace
        for name in bytecode.globals_read(found.__code__)
        if name in among
    }


def may_read_arrays(code: types.CodeType, namespace: Mapping[str, Any]) -> bool:
    """Whether a function, or one of the user's that it calls, waits for an array or could hand one to NumPy."""

    def expand(_: str, value: Any) -> Iterable[Named]:
        return objects.variables_of(value) if objects.is_user_function(value) else ()

    def may_read(value: Any) -> bool:
        if objects.is_user_function(value):
            return not bytecode.words(value.__code__).isdisjoint(_HOST_READS)
        return _package(value) in _HOST_PACKAGES

    reached = objects.walk(objects.globals_of(code, namespace), expand, max_objects=_MAX_HELPERS)
    return any(may_read(value) for _, value in reached) or not bytecode.words(code).isdisjoint(_HOST_READS)


def _package(value: Any) -> str:
    kind = type(value)
    if kind is types.ModuleType:
        return value.__name__.partition(".")[0]
    return objects.package_of(value if kind in (types.FunctionType, types.BuiltinFunctionType) else kind)


def jitted_reader(
    roots: Sequence[Named], namespace: Mapping[str, Any], among: Collection[str]
) -> tuple[str, str] | None:
    """The names of a jitted function that the roots lead to, and of a variable in `among` that it reads."""
    for path, value in _reachable(roots, namespace):
        if dispatch.keeps_its_trace(value) and (read := variables_read(value, namespace, among)):
            return path, min(read)
    return None


def deleted_array(roots: Sequence[Named], namespace: Mapping[str, Any]) -> str | None:
    """The name of an array that the roots lead to, and that has been deleted or donated."""
    found = _reachable(roots, namespace)
    return next((path for path, value in found if arrays.is_device_array(value) and value.is_deleted()), None)


def _reachable(roots: Sequence[Named], namespace: Mapping[str, Any]) -> Iterator[Named]:
    """Each value that the roots hold or can call, once, with the methods of the classes that the notebook defined."""

    def expand(path: str, value: Any) -> Iterable[Named]:
        kind = type(value)
        if (inside := dispatch.wrapped_functions(value)) is not None:
            return [(path, function) for function in inside]
        if kind is types.FunctionType:
            return [(name or path, item) for name, item in objects.variables_of(value)]
        if issubclass(kind, type):
            own = [base for base in value.__mro__ if vars(base).get("__module__") == namespace.get("__name__")]
            return [(f"{base.__name__}.{name}", member) for base in own for name, member in vars(base).items()]
        return itertools.chain([(path, kind)], objects.children(value, path))

    expanded: dict[int, Any] = {}
    for path, value in itertools.islice(objects.walk(roots, expand, expanded=expanded), _MAX_REACHED):
        if id(value) not in expanded:
            yield path, value
