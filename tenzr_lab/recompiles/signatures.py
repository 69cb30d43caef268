"""Everything about a call of a jitted function that can make JAX compile again, and how two calls differ.

This runs none of the user's code: no `repr`, `==` or pytree rule.
"""

import dataclasses
import itertools
import os
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from tenzr_lab.compat import arrays, settings, sources
from tenzr_lab.compat.describe import describe, identity
from tenzr_lab.compat.monitoring import JitCall
from tenzr_lab.introspect import objects
from tenzr_lab.introspect.names import Names
from tenzr_lab.introspect.objects import Named
from tenzr_lab.program import text
from tenzr_lab.program.ir import exact_type_text
from tenzr_lab.recompiles.findings import CallChange, Cause
from tenzr_lab.units import clip

_MAX_VALUES, _MAX_DEPTH = 2000, 10  # They bound the time that is added to each of the user's compiles.
_IN_A_TREE = "'s static fields"
_NUMBER = re.compile(r"-?[0-9][0-9.e+-]*")
_Aspect = Literal["type", "placement", "static", "setting"]


class _Detail(NamedTuple):
    """One property of a call, with the cause to report if it changes."""

    cause: Cause
    text: str
    exact: Any = None
    """Tells apart two values that have the same text."""


@dataclasses.dataclass(frozen=True)
class CallSignature:
    """The properties of a call that JAX's cache is keyed on."""

    nesting: _Detail
    details: Mapping[tuple[str, _Aspect], _Detail]
    """Each property, by the path of its argument or the name of its setting."""
    given: Mapping[str, _Detail]
    """Each scalar and function in the arguments, by the path that the user would write."""
    filters_numbers: bool
    """Whether the call came through `equinox.filter_jit`, which treats everything but arrays as static."""


def scalar_text(value: Any) -> str:
    """A scalar as text. A float is shown without the rounding error in its last digits."""
    return clip(repr(float(f"{value:.12g}") if type(value) is float else value), 40)


def of_call(call: JitCall) -> CallSignature:
    arguments = _as_the_user_gave_them(call)
    known = Names().learn((arguments or {}).items(), follow_functions=False)
    given = enumerate(zip(call.names, call.leaves, strict=True))
    paths = text.distinct([known.of(leaf) or name or f"argument {index}" for index, (name, leaf) in given])

    details: dict[tuple[str, _Aspect], _Detail] = {}
    for path, leaf, aval in zip(paths, call.leaves, call.types, strict=True):
        exact = {field: getattr(aval, field, None) for field in ("shape", "weak_type", "dtype")}
        details[path, "type"] = _Detail("shape", exact_type_text(aval), exact)
        placement = arrays.placement(leaf)
        details[path, "placement"] = _Detail("placement", text.commitment(placement), describe(placement))
    static = _walk([*call.static.items(), *_node_data(call.tree, paths)], _static_parts)
    found = ((path, detail) for path, value in static if (detail := _static_detail(value)))
    for path, detail in itertools.islice(found, _MAX_VALUES):
        details[path, "static"] = detail
    for name, value in settings.current():
        details[name, "setting"] = _Detail("setting", clip(str(value), 60))

    values = itertools.islice(_walk((arguments or call.arguments).items(), _public_parts), _MAX_VALUES)
    statics = ((path, value) for path, value in values if objects.is_scalar(value) or callable(value))
    users = {path: detail for path, value in statics if (detail := _static_detail(value))}
    filters = call.caller is not None and call.caller.f_globals.get("__name__", "").startswith("equinox.")
    nesting = _nesting(call.tree)
    return CallSignature(_Detail("structure", clip(nesting, 80), hash(nesting)), details, users, filters)


def changes(old: CallSignature, new: CallSignature) -> list[CallChange]:
    # A library keeps static values under names of its own. The user's name is the one that shows the same change.
    users_paths = {(old.given.get(path), after): path for path, after in reversed(list(new.given.items()))}
    found = []
    for (path, aspect), after in new.details.items():
        if (before := old.details.get((path, aspect))) is None:
            if aspect in ("type", "static"):
                found.append(CallChange("structure", "added", path))
            continue
        is_librarys = aspect == "static" and path not in new.given
        name = users_paths.get((before, after), path) if is_librarys else path
        if before.text != after.text:
            cause = _type_cause(before.exact, after.exact) if aspect == "type" else after.cause
            if new.filters_numbers and is_librarys and _IN_A_TREE not in path and _NUMBER.fullmatch(after.text):
                cause = "number"
            found.append(CallChange("static" if cause == "object" else cause, "changed", name, before.text, after.text))
        elif before != after and aspect != "type":
            what = after.text if aspect == "static" else "sharding"
            found.append(CallChange(after.cause, "replaced", name, what, what))
    for path, aspect in old.details:
        if aspect in ("type", "static") and (path, aspect) not in new.details:
            found.append(CallChange("structure", "removed", path))
    if not found and old.nesting != new.nesting:
        return [CallChange("structure", "changed", "the arguments", old.nesting.text, new.nesting.text)]
    return list(dict.fromkeys(found))


def _type_cause(old: Mapping[str, Any], new: Mapping[str, Any]) -> Cause:
    if old["shape"] != new["shape"] or old == new:
        return "shape"
    return "weak type" if old["weak_type"] != new["weak_type"] else "dtype"


def _walk(roots: Iterable[Named], expand: Callable[[str, Any], Iterable[Named]]) -> Iterator[Named]:
    # To JAX it makes no difference whether two equal parts are one object, so each is listed under its own path.
    return objects.walk(roots, expand, max_depth=_MAX_DEPTH, depth_first=True, expand_again=True)


def _public_parts(path: str, value: Any) -> Iterable[Named]:
    return ((path + step, part) for step, part in objects.children(value, scalars=True) if step)


def _static_detail(value: Any) -> _Detail | None:
    """A static value as JAX compares it, or None if JAX compares it by its parts."""
    kind = type(value)
    if objects.is_scalar(value):
        return _Detail("static", scalar_text(value), repr(value))
    if kind is frozenset:
        members = sorted(repr(item) if objects.is_scalar(item) else type(item).__name__ for item in value)
        return _Detail("static", clip(f"{{{', '.join(members)}}}", 40), hash(tuple(members)))
    if issubclass(kind, (type, np.dtype)):
        return _Detail("static", value.__name__ if issubclass(kind, type) else value.name)
    if kind is jax.tree_util.PyTreeDef:
        return _Detail("structure", f"{value.num_leaves} leaves")
    if kind is types.MethodType:
        return _Detail("object", f"method {value.__name__}", (identity(value.__self__), identity(value.__func__)))
    if any("__eq__" in vars(base) for base in kind.__mro__[:-1]):
        return None
    inner = objects.unwrapped(value)[-1]
    label = f"function {inner.__name__}" if type(inner) is types.FunctionType else f"{kind.__name__} object"
    return _Detail("object", label, identity(value) or id(value))


def _static_parts(path: str, value: Any) -> Iterable[Named]:
    if type(value) is jax.tree_util.PyTreeDef:
        return ((f"{path}{_IN_A_TREE}[{index}]", data) for index, (_, data) in enumerate(_node_data(value, ())))
    parts = () if _static_detail(value) else objects.children(value, scalars=True)
    return ((path + (step or f"[{index}]"), part) for index, (step, part) in enumerate(parts))


def _nesting(tree: Any) -> str:
    """The arguments' structure as text, such as `(*, [*, *], scale=None)`. JAX's own would call the user's `repr`."""
    positional, keywords = tree.children()
    pairs = zip(keywords.node_data()[1], keywords.children(), strict=True)
    named = (f"{name}={_nesting_of(child)}" for name, child in pairs)
    return f"({', '.join((*map(_nesting_of, positional.children()), *named))})"


def _nesting_of(node: Any) -> str:
    if (found := node.node_data()) is None or found[0] is type(None):
        return "*" if found is None else "None"
    inside = ", ".join(map(_nesting_of, node.children()))
    return {list: "[{}]", tuple: "({})", dict: "{{{}}}"}.get(found[0], found[0].__name__ + "({})").format(inside)


def _as_the_user_gave_them(call: JitCall) -> Mapping[str, Any] | None:
    """The arguments from the first frame of a library's `jit`, which regroups them. None if the call was direct."""
    frame, outermost = call.caller, None
    while frame is not None and not sources.is_user_file(frame.f_code.co_filename):
        frame, outermost = frame.f_back, frame
    if outermost is None or type(args := outermost.f_locals.get("args")) is not tuple:
        return None
    # A library's bound method or partial holds the first arguments itself.
    bound = dict(objects.attributes(outermost.f_locals.get("self")))
    first = (bound["__self__"],) if "__self__" in bound else bound.get("args")
    args = (*first, *args) if type(first) is tuple else args
    code, kwargs = objects.user_code(call.function), outermost.f_locals.get("kwargs")
    parameters = code.co_varnames[: code.co_argcount] if code is not None else ()
    labels = (parameters[i] if i < len(parameters) else f"args[{i}]" for i in range(len(args)))
    return dict(zip(labels, args, strict=True)) | (kwargs if type(kwargs) is dict else {})


def _node_data(tree: Any, paths: Sequence[str], depth: int = 0) -> Iterator[Named]:
    """The static data in the nodes of a pytree, such as the optimiser in a training state."""
    if (node := tree.node_data()) is None or depth > 4 * _MAX_DEPTH:
        return
    kind, data = node
    if data is not None and not issubclass(kind, (dict, tuple, list)):
        path = _common_path(paths) or kind.__name__
        fields = [f.name for f in dataclasses.fields(kind) if _is_static(f)] if dataclasses.is_dataclass(kind) else []
        if type(data) is tuple and len(data) == len(fields):
            yield from ((f"{path}.{name}", value) for name, value in zip(fields, data, strict=True))
        else:
            yield f"{path} ({kind.__name__})", data
    start = 0
    for child in tree.children():
        yield from _node_data(child, paths[start : start + child.num_leaves], depth + 1)
        start += child.num_leaves


def _is_static(field: dataclasses.Field[Any]) -> bool:
    return field.metadata.get("static") is True or field.metadata.get("pytree_node") is False


def _common_path(paths: Sequence[str]) -> str:
    return re.sub(r"(\.\w*|\[[^\[]*)$", "", os.path.commonprefix(list(paths)))  # noqa: RUF071 (not file paths)
