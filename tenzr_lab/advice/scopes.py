"""A program as the rules look at it: each function's ops with who makes and uses each value, and a guess at costs."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tenzr_lab.compat import jaxprs
from tenzr_lab.program.evaluate import can_descend
from tenzr_lab.program.ir import Atom, Body, Constant, Op
from tenzr_lab.program.program import Program

# Rough speeds of one CPU core. They only decide what is worth a trial, and in which order.
_SECONDS_PER_FLOP = 2e-11
_SECONDS_PER_ELEMENT = 3e-10
_SECONDS_PER_COMPARISON = 1e-8
_SECONDS_PER_STEP = 1e-7
_SECONDS_PER_CALL, _SECONDS_UNDER_GRAD, _SECONDS_PER_OPERAND = 1e-5, 1e-4, 1e-6
_WHILE_STEPS = 20
_FACTORISATIONS = {"svd": 40, "eig": 100, "eigh": 30, "qr": 8, "lu": 3, "cholesky": 2}
_USUALLY_FUSED = frozenset({"broadcast_in_dim", "iota", "reshape", "squeeze", "transpose", "convert_element_type"})


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """The program's own ops, or those of one call of a jitted helper, of a loop's body or of a branch."""

    function: Program | Body
    outer: Scope | None = None
    around: Op | None = None
    """The op of `outer` that it is a body of."""

    @property
    def ops(self) -> Sequence[Op]:
        return self.function.ops

    @functools.cached_property
    def by_name(self) -> dict[str, list[Op]]:
        found = collections.defaultdict(list)
        for op in self.ops:
            found[op.name].append(op)
        return dict(found)

    @functools.cached_property
    def position(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.ops)}

    @functools.cached_property
    def producer(self) -> dict[Atom, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @functools.cached_property
    def _users(self) -> dict[Atom, list[Op]]:
        found = collections.defaultdict(list)
        for op in self.ops:
            if "transpose" not in op.name_stack.transforms:
                for atom in dict.fromkeys(op.inputs):
                    found[atom].append(op)
        return dict(found)

    @functools.cached_property
    def _results(self) -> frozenset[Atom]:
        return frozenset(self.function.results)

    def users(self, atom: Atom) -> Sequence[Op]:
        """The ops that read a value. Those of a backward pass do not count, since they follow the forward code."""
        return self._users.get(atom, ())

    def is_kept(self, atom: Atom) -> bool:
        """Whether the function returns a value. What a differentiated helper returns may be only a residual."""
        return atom in self._results and "jvp" not in self._outer_transforms

    def only_user(self, atom: Atom) -> Op | None:
        users = self.users(atom)
        return users[0] if len(users) == 1 and not self.is_kept(atom) else None

    def written(self, *names: str) -> Iterator[Op]:
        """The ops with these names that the user wrote, and that no backward pass derived."""
        for name in names:
            yield from (op for op in self.by_name.get(name, ()) if "transpose" not in self.transforms(op))

    @functools.cached_property
    def _outer_transforms(self) -> tuple[str, ...]:
        return () if self.outer is None or self.around is None else self.outer.transforms(self.around)

    def transforms(self, op: Op) -> tuple[str, ...]:
        """`vmap`, `jvp` and `transpose`, as far as they were applied to an op."""
        return self._outer_transforms + op.name_stack.transforms

    @property
    def is_loop_body(self) -> bool:
        return self.around is not None and self.around.call.primitive.name in ("scan", "while")

    @functools.cached_property
    def runs(self) -> float:
        """How often it runs in one run of the program."""
        return 1.0 if self.outer is None or self.around is None else self.outer.runs * _steps(self.around)

    def freed(self, root: Op, others: Iterable[Op]) -> list[Op]:
        """`root`, and those of the other ops that nothing needs once it is replaced."""
        gone = {root}
        for op in sorted(set(others) - gone, key=self.position.__getitem__, reverse=True):
            if all(not self.is_kept(value) and gone.issuperset(self.users(value)) for value in op.outputs):
                gone.add(op)
        return list(gone)


def scopes_of(program: Program) -> list[Scope]:
    """The program's scope and every one inside it, but for the insides of JAX's own functions."""
    found = [Scope(program)]
    for scope in found:
        for op in scope.ops:
            if op.operator.bodies and can_descend(op) and not is_library_call(op):
                found += [Scope(body, scope, op) for body in op.operator.bodies]
    return found


def is_library_call(op: Op) -> bool:
    """Whether an op is a function of JAX's, such as `jnp.sort`, with none of the user's code inside."""
    if not op.is_call or jaxprs.is_jitted_by_user(op.call):
        return False
    return all(inner.source is None for inner in op.operator.bodies[0].ops)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def size_of(atom: Atom) -> int:
    return math.prod(shape_of(atom))


def product_seconds(terms: float, elements: float) -> float:
    """A guess at the time of a product that multiplies `terms` pairs, and reads and writes `elements` numbers."""
    return 2 * terms * _SECONDS_PER_FLOP + elements * _SECONDS_PER_ELEMENT


def guess_seconds(ops: Iterable[Op], of_branches: Callable[[Iterable[float]], float] = sum) -> float:
    """A guess at how long these ops take when compiled."""
    return sum((_seconds(op, of_branches) for op in ops), 0.0)


def guess_copy(nbytes: int) -> float:
    return nbytes * _SECONDS_PER_ELEMENT / 4


def guess_dispatch(ops: Iterable[Op]) -> float:
    """A guess at the time that Python takes to issue these ops one by one."""
    return sum(
        (_SECONDS_UNDER_GRAD if op.name_stack.transforms else _SECONDS_PER_CALL) + len(op.inputs) * _SECONDS_PER_OPERAND
        for op in ops
    )


def _seconds(op: Op, of_branches: Callable[[Iterable[float]], float]) -> float:
    name = op.call.primitive.name
    if op.operator.bodies and (can_descend(op) or name == "shard_map"):
        each = (guess_seconds(body.ops, of_branches) for body in op.operator.bodies)
        return _steps(op) * (_SECONDS_PER_STEP + (of_branches if name == "cond" else sum)(each))
    if name in _USUALLY_FUSED or not op.outputs or not op.inputs:
        return 0.0
    first, result = shape_of(op.inputs[0]), size_of(op.outputs[0])
    if name == "dot_general":
        (contracted, _), _ = op.call.params["dimension_numbers"]
        elements = result + sum(map(size_of, op.inputs))
        return product_seconds(result * math.prod(first[axis] for axis in contracted), elements)
    if name == "conv_general_dilated":
        features = shape_of(op.inputs[1])[op.call.params["dimension_numbers"].rhs_spec[0]]
        return product_seconds(result * size_of(op.inputs[1]) / max(features, 1), result)
    if name == "sort":
        return result * math.log2(first[op.call.params["dimension"]] + 1) * _SECONDS_PER_COMPARISON
    if name in _FACTORISATIONS:
        largest = max(map(size_of, (*op.inputs, *op.outputs)))
        return _FACTORISATIONS[name] * product_seconds(largest * min(first[-2:]), 0)
    if name == "triangular_solve":
        return product_seconds(2 * result * first[-1], size_of(op.inputs[0]))
    if name.startswith("scatter") or name == "dynamic_update_slice":
        return max(map(size_of, op.inputs[1:]), default=0) * _SECONDS_PER_ELEMENT
    return (math.prod(first) if name.startswith(("reduce", "arg")) else result) * _SECONDS_PER_ELEMENT


def _steps(op: Op) -> float:
    name = op.call.primitive.name
    return op.call.params["length"] if name == "scan" else _WHILE_STEPS if name == "while" else 1


@dataclasses.dataclass(frozen=True)
class Selection:
    """The part of an array that a chain of slices, reversals and squeezes keeps."""

    ops: tuple[Op, ...]
    indices: tuple[range | int, ...]
    """For each axis of the array, the positions that are kept; a number if the axis is gone."""


def selection_of(scope: Scope, array: Atom) -> Selection | None:
    """What is taken from an array, if that is its only use."""
    indices: list[range | int] = [range(size) for size in shape_of(array)]
    ops: list[Op] = []
    while (op := scope.only_user(array)) is not None and op.inputs[0] is array and (steps := _index_of(op)) is not None:
        axes = [(axis, kept) for axis, kept in enumerate(indices) if isinstance(kept, range)]
        for (axis, kept), step in zip(axes, steps, strict=True):
            indices[axis] = kept[step]
        ops.append(op)
        array = op.outputs[0]
    return Selection(tuple(ops), tuple(indices)) if ops else None


def _index_of(op: Op) -> Sequence[slice | int] | None:
    """An op as a NumPy index with one entry per axis, if it is one."""
    params, axes = op.call.params, range(len(shape_of(op.inputs[0])))
    match op.call.primitive.name:
        case "slice":
            strides = params["strides"] or [1 for _ in axes]
            return [*map(slice, params["start_indices"], params["limit_indices"], strides)]
        case "dynamic_slice" if all(isinstance(start, Constant) for start in op.inputs[1:]):
            starts = [int(start.data) for start in op.inputs[1:] if isinstance(start, Constant)]
            return [slice(start, start + size) for start, size in zip(starts, params["slice_sizes"], strict=True)]
        case "rev":
            return [slice(None, None, -1 if axis in params["dimensions"] else 1) for axis in axes]
        case "squeeze":
            return [0 if axis in params["dimensions"] else slice(None) for axis in axes]
    if op.name == "_flip" and is_library_call(op) and len(inner := op.operator.bodies[0].ops) == 1:
        return _index_of(inner[0])
    return None


def subscript(indices: Sequence[range | int], shape: Sequence[int]) -> str:
    """Positions as the text of an index, such as `[:, 2:5]`; empty if they keep everything."""

    def written(kept: range | int, size: int) -> str:
        if isinstance(kept, int):
            return str(kept)
        first, end = (0, size) if kept.step > 0 else (size - 1, -1)
        stop = kept[-1] + (1 if kept.step > 0 else -1) if kept else kept.start
        text = f"{'' if kept.start == first else kept.start}:{'' if stop == end else stop}"
        return text if kept.step == 1 else f"{text}:{kept.step}"

    parts = [written(kept, size) for kept, size in zip(indices, shape, strict=True)]
    while parts and parts[-1] == ":":
        parts.pop()
    return f"[{', '.join(parts)}]" if parts else ""
