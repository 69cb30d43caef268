"""Everything about a call of a jitted function that can make JAX compile again, by argument path.

Like the search for names, this runs none of the user's code: no `repr`, `==` or pytree rule.
"""

import dataclasses
import itertools
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from tenzr_lab.capture import names
from tenzr_lab.compat import arrays, settings, sources
from tenzr_lab.compat.compiles import JitCall
from tenzr_lab.compat.describe import describe, identity
from tenzr_lab.program import text
from tenzr_lab.program.ir import exact_type_text
from tenzr_lab.units import clip

Cause = Literal["shape", "dtype", "weak type", "placement", "static", "object", "structure", "setting", "function"]
_MAX_STATIC = 2000
_MAX_DEPTH = 10


class Fact(NamedTuple):
    cause: Cause
    text: str
    exact: object


Signature = Mapping[tuple[str, str], Fact]
"""By path and aspect."""


class Change(NamedTuple):
    cause: Cause
    text: str


def of_call(call: JitCall) -> Signature:
    arguments = _as_the_user_gave_them(call)
    known = names.Names() if arguments is None else names.Names().learn(arguments.items(), follow_functions=False)
    given = enumerate(zip(call.names, call.leaves, strict=True))
    paths = text.distinct([known.of(leaf) or name or f"argument {index}" for index, (name, leaf) in given])
    facts = {("", "nesting"): Fact("structure", clip(nesting := _nesting(call.tree), 80), hash(nesting))}
    for path, leaf, aval in zip(paths, call.leaves, call.types, strict=True):
        facts[path, "type"] = Fact("shape", exact_type_text(aval), None)
        placement = arrays.placement(leaf)
        facts[path, "placement"] = Fact("placement", text.commitment(placement), describe(placement))
    static = (*call.static.items(), *_node_data(call.tree, paths))
    found = itertools.chain.from_iterable(_static(name, value, 0) for name, value in static)
    facts.update(((path, "static"), fact) for path, fact in itertools.islice(found, _MAX_STATIC))
    scalars = itertools.chain.from_iterable(_scalars(*item, 0) for item in (arguments or call.arguments).items())
    facts.update(((path, "alias"), fact) for path, fact in itertools.islice(scalars, _MAX_STATIC) if fact)
    facts.update(((name, "setting"), Fact("setting", clip(str(v), 60), None)) for name, v in settings.current())
    return facts


def changes(old: Signature, new: Signature) -> list[Change]:
    found: list[Change] = []
    nesting, aliases = [], dict[tuple[str, str], str]()
    for (path, aspect), after in new.items():
        if aspect == "alias" and (before := old.get((path, aspect))) is not None:
            aliases.setdefault((before.text, after.text), path)
    for (path, aspect), after in new.items():
        if (before := old.get((path, aspect))) is None:
            found += [Change("structure", f"{path} added")] if aspect in ("type", "static") else []
        elif before == after or aspect == "alias":
            continue
        elif aspect == "nesting":
            nesting.append(Change("structure", f"the arguments: {before.text} → {after.text}"))
        elif before.text != after.text:
            cause = _type_change(before.text, after.text) if aspect == "type" else after.cause
            # A library keeps static values under names of its own. The user's is where the same change shows.
            is_foreign = aspect == "static" and (path, "alias") not in new
            name = aliases.get((before.text, after.text), path) if is_foreign else path
            found.append(Change("static" if cause == "object" else cause, f"{name}: {before.text} → {after.text}"))
        else:
            found.append(Change(after.cause, f"{path}: another {after.text if aspect == 'static' else 'sharding'}"))
    gone = (path for path, aspect in old if (path, aspect) not in new and aspect in ("type", "static"))
    return list(dict.fromkeys([*found, *(Change("structure", f"{path} removed") for path in gone)])) or nesting


def _nesting(tree: Any) -> str:
    """`(*, [*, *], scale=None)`. A tree's own text would call the `repr` of its static data."""

    def of(node: Any) -> str:
        if (found := node.node_data()) is None or found[0] is type(None):
            return "*" if found is None else "None"
        inside = ", ".join(map(of, node.children()))
        return {list: "[{}]", tuple: "({})", dict: "{{{}}}"}.get(found[0], found[0].__name__ + "({})").format(inside)

    positional, keywords = tree.children()
    named = (f"{name}={of(child)}" for name, child in zip(keywords.node_data()[1], keywords.children(), strict=True))
    return f"({', '.join((*map(of, positional.children()), *named))})"


def _scalars(path: str, value: Any, depth: int) -> Iterator[tuple[str, Fact | None]]:
    """None for each thing that is no scalar, so that a bound on the results bounds the walk."""
    yield path, Fact("static", clip(repr(value), 40), None) if names.is_scalar(value) else None
    if depth < _MAX_DEPTH and not arrays.is_device_array(value):
        for step, part in names.children(value, scalars=True):
            yield from _scalars(path + step, part, depth + 1) if step else ()


def _type_change(old: str, new: str) -> Cause:
    if old.partition("[")[2] != new.partition("[")[2]:
        return "shape"
    return "weak type" if old.startswith("weak") != new.startswith("weak") else "dtype"


def _as_the_user_gave_them(call: JitCall) -> Mapping[str, Any] | None:
    """If the call came through a library's `jit`, which regroups the arguments, those in its outermost frame."""
    frame, outermost = call.caller, None
    while frame is not None and not sources.is_user_file(frame.f_code.co_filename):
        frame, outermost = frame.f_back, frame
    if outermost is None or type(args := outermost.f_locals.get("args")) is not tuple:
        return None
    code, kwargs = names.user_code(call.function), outermost.f_locals.get("kwargs")
    parameters = code.co_varnames[: code.co_argcount] if code is not None else ()
    labels = (parameters[i] if i < len(parameters) else f"args[{i}]" for i in range(len(args)))
    return dict(zip(labels, args, strict=True)) | (kwargs if type(kwargs) is dict else {})


def _node_data(tree: Any, paths: Sequence[str], depth: int = 0) -> Iterator[tuple[str, Any]]:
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


def _static(path: str, value: Any, depth: int) -> Iterator[tuple[str, Fact]]:
    kind = type(value)
    if names.is_scalar(value):
        yield path, Fact("static", clip(repr(value), 40), repr(value))
    elif kind is frozenset:
        members = sorted(repr(item) if names.is_scalar(item) else type(item).__name__ for item in value)
        yield path, Fact("static", clip(f"{{{', '.join(members)}}}", 40), hash(tuple(members)))
    elif issubclass(kind, (type, np.dtype)):
        yield path, Fact("static", value.__name__ if issubclass(kind, type) else value.name, None)
    elif kind is jax.tree_util.PyTreeDef:
        yield path, Fact("structure", f"{value.num_leaves} leaves", None)
        for index, (_, data) in enumerate(_node_data(value, ())):
            yield from _static(f"{path}[{index}]", data, depth + 1) if depth < _MAX_DEPTH else ()
    elif kind is types.MethodType:
        yield path, Fact("object", f"method {value.__name__}", (identity(value.__self__), identity(value.__func__)))
    elif not any("__eq__" in vars(base) for base in kind.__mro__[:-1]):
        inner = names.unwrapped(value)[-1]
        label = f"function {inner.__name__}" if type(inner) is types.FunctionType else f"{kind.__name__} object"
        yield path, Fact("object", label, identity(value) or id(value))
    elif depth < _MAX_DEPTH:
        for index, (step, part) in enumerate(names.children(value, scalars=True)):
            yield from _static(path + (step or f"[{index}]"), part, depth + 1)
