"""A program as a person reads it: one op a line, with shapes, names and source lines."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format

from tenzr_lab.compat import arrays, describe, jaxprs
from tenzr_lab.program.ir import Atom, Body, Constant, Op, Value, bodies_in, type_text
from tenzr_lab.program.source import Source
from tenzr_lab.units import clip, listing

# Parameters that repeat the result's type, or matter only to JAX. They are still part of the key.
_UNSHOWN = frozenset(
    """
    copy_semantics ctx_mesh differentiated dtype ft_in ft_out in_layouts in_shardings in_tree inline
    logging_record new_dtype new_sizes np_printoptions out_layouts out_shardings preferred_element_type
    prevent_cse result_avals shape srcs weak_type
    """.split()  # noqa: SIM905
)
_COMMENT_COLUMN = 72


def lines(
    inputs: Sequence[Value], ops: Sequence[Op], outputs: Sequence[Value], results: Sequence[Atom]
) -> Iterator[str]:
    """The lines of `located_lines`, each with its source line as a comment."""
    for line, source in located_lines(inputs, ops, outputs, results):
        yield line if source is None else f"{line:<{_COMMENT_COLUMN}}  # {source}"


def located_lines(
    inputs: Sequence[Value], ops: Sequence[Op], outputs: Sequence[Value], results: Sequence[Atom]
) -> Iterator[tuple[str, Source | None]]:
    """The program, then each distinct function, loop body and branch in it."""
    bodies = list(bodies_in(ops))
    titles = dict(zip((body.digest for body in bodies), distinct([title(body) for body in bodies]), strict=True))
    yield from _function("program", inputs, ops, results, [value.name for value in outputs], titles)
    for body in bodies:
        yield "", None
        yield from _function(titles[body.digest], body.inputs, body.ops, body.results, None, titles)


def title(body: Body) -> str:
    return body.name.strip("_<>") or "body"


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with a mark on each repeat: `x = x + 1` has an input `x` and an output `x'`."""
    seen: dict[str, int] = {}
    marked = []
    for name in names:
        repeats = seen[name] = seen.get(name, -1) + 1
        marked.append(name + ("'" * repeats if repeats < 3 else f"'{repeats}"))
    return marked


def labels(inputs: Sequence[Value], ops: Sequence[Op]) -> dict[Value, str]:
    """A distinct name for each value."""
    values = [*inputs, *(value for op in ops for value in op.outputs)]
    return dict(zip(values, distinct([value.name for value in values]), strict=True))


def _function(
    name: str,
    inputs: Sequence[Value],
    ops: Sequence[Op],
    results: Sequence[Atom],
    output_names: Sequence[str] | None,
    titles: dict[str, str],
) -> Iterator[tuple[str, Source | None]]:
    names = labels(inputs, ops)

    def use(atom: Atom) -> str:
        return repr(atom) if isinstance(atom, Constant) else names[atom]

    def define(value: Value) -> str:
        return f"{names[value]}: {type_text(value.aval)}"

    yield from _wrapped(f"{name}(", [define(value) for value in inputs], "):")
    for op in ops:
        called = [titles[body.digest] for body in op.operator.bodies]
        head = f"call {called.pop()}" if op.is_call else op.name
        arguments = [*called, *map(use, op.inputs), *(f"{k}={v}" for k, v in attributes(op).items())]
        targets = ", ".join(map(define, op.outputs))
        line = f"  {targets}{' = ' if targets else ''}{head}({', '.join(arguments)})"
        yield line, op.source
    returned = [use(atom) for atom in results]
    for index, output in enumerate(output_names or ()):
        if getattr(results[index], "name", None) != output:
            returned[index] = f"{output} = {returned[index]}"
    yield from _wrapped("  return (", returned, ")") if len(returned) != 1 else [(f"  return {returned[0]}", None)]


def _wrapped(start: str, items: list[str], end: str) -> list[tuple[str, None]]:
    one_line = start + ", ".join(items) + end
    indent = start[: len(start) - len(start.lstrip())]
    parts = [one_line] if len(one_line) <= 100 else [start, *(f"{indent}    {item}," for item in items), indent + end]
    return [(part, None) for part in parts]


def attributes(op: Op) -> dict[str, str]:
    """The parameters that tell a reader something, as short texts."""
    params = describe.relevant_params(op.call)
    if op.name == "dot_general" and not op.is_call:
        contract, batch = params.pop("dimension_numbers")
        params = {"contract": contract, "batch": batch, **params}
    if params.get("unroll") == 1:
        del params["unroll"]
    return {
        name: clip(_parameter_text(value), 60)
        for name, value in params.items()
        if name not in _UNSHOWN and not _is_blank(value) and not jaxprs.nested({name: value})
    }


def _is_blank(value: Any) -> bool:
    return value is None or value is False or (type(value) in (tuple, list) and all(map(_is_blank, value)))


def _parameter_text(value: Any) -> str:
    if hasattr(value, "_fields") and "__str__" not in vars(type(value)):
        fields = zip(value._fields, value, strict=True)
        return f"({', '.join(f'{name}={_parameter_text(item)}' for name, item in fields if not _is_blank(item))})"
    if type(value) in (tuple, list):
        return f"[{','.join(map(_parameter_text, value))}]"
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, np.dtype):
        return arrays.short_dtype(value)
    function = getattr(value, "callback_func", value)
    if callable(function):
        return getattr(function, "__name__", type(function).__name__)
    return repr(value) if isinstance(value, str) else " ".join(str(value).split())


def devices(sharding: Any) -> str:
    """A sharding's devices as text, such as `cpu:0`. Those of a mesh are in the mesh's order."""
    if isinstance(sharding, Format):
        return devices(sharding.sharding)
    mesh = getattr(sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        return str(mesh)
    members = sorted(sharding.device_set, key=lambda d: d.id) if mesh is None else list(mesh.devices.flat)
    if len(members) > 2 and [device.id for device in members] == [*range(members[0].id, members[-1].id + 1)]:
        return f"{members[0].platform}:{members[0].id}–{members[-1].id}"
    return listing([f"{device.platform}:{device.id}" for device in members], 8)


def commitment(placement: Any | None) -> str:
    """A placement as text, such as `committed to cpu:0`."""
    if placement is None:
        return "uncommitted"
    if isinstance(placement, Format):
        return f"{commitment(placement.sharding)} with the layout {getattr(placement.layout, 'major_to_minor', 'AUTO')}"
    spec = getattr(placement, "spec", None)
    return f"committed to {devices(placement)}" + ("" if spec is None else f" as {spec_text(spec)}")


def spec_text(spec: Any) -> str:
    """A partition spec as `P('i', None)`, also in versions of JAX that print `PartitionSpec`."""
    return str(spec).replace("PartitionSpec", "P")
