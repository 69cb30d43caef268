"""Building a program's ops from JAX's calls and jaxprs.

Calls are brought into the form that they take under `jax.jit`: `jnp`'s thin wrappers are opened, and casts
of Python numbers are folded. So a recorded cell and a traced function give the same ops.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenzr_lab import memos
from tenzr_lab.compat import arrays, capping, describe, jaxprs
from tenzr_lab.compat.jaxprs import Call, Jaxpr
from tenzr_lab.compat.sources import NO_NAMES, NameStack, Traceback, name_stack_of
from tenzr_lab.program import ir
from tenzr_lab.program.ir import Atom, Body, Constant, Op, Operator, Value, count_ops
from tenzr_lab.program.source import Source, innermost


class Builder:
    """Collects ops in order. The calls given to it must be frozen with `bodies.freeze_call`."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def add(
        self,
        call: Call,
        inputs: Sequence[Atom],
        types: Sequence[arrays.Aval],
        source: Source | None,
        traceback: Traceback,
        name_stack: NameStack = NO_NAMES,
        *,
        has_effect: bool = False,
    ) -> Sequence[Atom]:
        """Add the ops that a call stands for, and return its results."""
        if (jaxpr := jaxprs.inlined(call)) is not None:
            return self.inline(body_of(jaxpr), inputs, source, traceback, name_stack)
        if (folded := _fold(call, inputs, types)) is not None:
            return (folded,)
        outputs = tuple([Value("", aval) for aval in types])
        self.ops.append(Op(_operator(call, has_effect), tuple(inputs), outputs, source, traceback, name_stack))
        return outputs

    def inline(
        self, body: Body, inputs: Sequence[Atom], source: Source | None, traceback: Traceback, name_stack: NameStack
    ) -> list[Atom]:
        """Add a body's ops, and return its results. Ops that have no source line take the one given."""
        atoms: dict[Atom, Atom] = dict(zip(body.inputs, inputs, strict=True))
        for op in body.ops:
            operands = tuple([atoms.get(atom, atom) for atom in op.inputs])
            types = [value.aval for value in op.outputs]
            if (folded := _fold(op.call, operands, types)) is not None:
                atoms[op.outputs[0]] = folded
            else:
                where = (source, traceback) if op.source is None else (op.source, op.traceback)
                outputs = tuple([Value("", aval) for aval in types])
                self.ops.append(Op(op.operator, operands, outputs, *where, op.name_stack.inside(name_stack)))
                atoms.update(zip(op.outputs, outputs, strict=True))
        return [atoms.get(atom, atom) for atom in body.results]


def with_call(op: Op, change: Callable[[Call], Call]) -> Op:
    """An op with `change` applied to its call, if the op has an effect. Any other op is returned as it is."""
    if not op.operator.effects:
        return op
    return dataclasses.replace(op, operator=_new_operator(change(op.call), has_effect=not op.operator.bodies))


_SIMPLE_TYPES = frozenset({type(None), int, bool})


def _are_simple(params: Iterable[Any]) -> bool:
    """Whether these parameters can be told apart by their types and `==` alone."""
    for value in params:
        kind = type(value)
        if not (kind in _SIMPLE_TYPES or (_has_only_ints(value) if kind is tuple else isinstance(value, np.dtype))):
            return False
    return True


def _has_only_ints(items: tuple[Any, ...]) -> bool:
    """Whether a tuple holds only ints, at any depth. Bools are refused, since `(1,) == (True,)`."""
    return all(type(item) is int or (type(item) is tuple and _has_only_ints(item)) for item in items)


@functools.lru_cache(maxsize=4096, typed=True)
def _simple_operator(
    primitive: Any, context: Any, was_in_context: bool, names: tuple[str, ...], *values: Any
) -> Operator:
    """A shared operator. Most ops are the same few of JAX's own, with parameters that are small numbers."""
    return _new_operator(Call(primitive, dict(zip(names, values, strict=True)), context, was_in_context), False)


def _operator(call: Call, has_effect: bool) -> Operator:
    params = call.params
    if has_effect or not _are_simple(params.values()) or not describe.is_jax_primitive(call.primitive):
        return _new_operator(call, has_effect)
    return _simple_operator(call.primitive, call.context, call.was_in_context, tuple(params), *params.values())


def _new_operator(call: Call, has_effect: bool) -> Operator:
    bodies = tuple(map(body_of, jaxprs.nested(call.params)))
    inner = [op.operator for body in bodies for op in body.ops]
    primitive = describe.describe_primitive(call.primitive)
    params = describe.describe(describe.relevant_params(call), lambda jaxpr: body_of(jaxpr).digest)
    digest = ir.digest(primitive, params, describe.describe_context(call.context))
    effects = {effect for operator in inner for effect in operator.effects}
    if has_effect:
        effects.add(call.primitive.name)
    name = call.params["name"] if call.primitive.name == "jit" else call.primitive.name
    is_portable = not describe.is_of_this_process(primitive + params) and all(each.is_portable for each in inner)
    has_while = capping.is_loop(call) or any(each.has_while for each in inner)
    return Operator(name, call, digest, bodies, frozenset(effects), is_portable, has_while)


def _fold(call: Call, inputs: Sequence[Atom], types: Sequence[arrays.Aval]) -> Atom | None:
    """The result of a call that needs no op, such as a cast of a Python number. None for any other call."""
    name = call.primitive.name
    # Eager code never binds `stop_gradient`, and nothing differentiates a program.
    if name in ("stage", "stop_gradient"):
        return inputs[0]
    if name != "convert_element_type" or call.params["sharding"] is not None:
        return None
    (operand,), (aval,) = inputs, types
    if operand.aval == aval:
        return operand
    if not isinstance(operand, Constant) or aval.shape or not arrays.is_host_array(operand.data):
        return None
    if getattr(operand.aval.dtype, "kind", "") == "c":
        return None
    data = np.asarray(operand.data)
    unrounded = None if aval.dtype.kind in "biu" else operand.unrounded
    return Constant(_cast(data.tobytes(), data.dtype, aval), aval, unrounded)


@functools.lru_cache(maxsize=1024)
def _cast(bits: bytes, dtype: np.dtype, aval: arrays.Aval) -> Any:
    """The number with these bits, cast to another type. Programs use the same few numbers again and again."""
    with np.errstate(all="ignore"):
        return arrays.host_copy(np.frombuffer(bits, dtype).reshape(()).astype(aval.dtype), aval)


class Number(NamedTuple):
    """A number on the host. Two are equal only if they have the same type and bits."""

    bits: bytes
    aval: arrays.Aval
    unrounded: float | None

    def as_constant(self) -> Constant:
        return Constant(_cast(self.bits, self.aval.dtype, self.aval), self.aval, self.unrounded)


# Programs use the same few numbers again and again. The bits are in the key, so 0.0 and -0.0 stay apart.
_number = functools.lru_cache(maxsize=1024)(Number)


def number_or_constant(data: object, aval: arrays.Aval) -> Number | Constant:
    """A scalar as a `Number`, and other data as a `Constant`. Later changes to `data` do not reach either."""
    if arrays.is_device_array(data):
        return Constant(data, aval)
    if not aval.shape and getattr(aval.dtype, "kind", "V") in "biuf":
        return _number(np.asarray(data, aval.dtype).tobytes(), aval, float(data) if isinstance(data, float) else None)
    return Constant(arrays.host_copy(data, aval), aval)


def constant(data: object, aval: arrays.Aval) -> Constant:
    return made.as_constant() if isinstance(made := number_or_constant(data, aval), Number) else made


@memos.by_identity
def body_of(jaxpr: Jaxpr) -> Body:
    """A frozen jaxpr as ops. A warm function keeps its jaxpr, and reading that again would cost half a plain run."""
    builder, variables = Builder(), jaxprs.parameters(jaxpr)
    given = jaxprs.argument_names(jaxpr)
    names = given if len(given) == len(variables) else [""] * len(variables)
    inputs = [Value(name or f"arg{i}", var.aval) for i, (name, var) in enumerate(zip(names, variables, strict=True))]
    atoms: dict[object, Atom] = dict(zip(variables, inputs, strict=True))
    atoms.update((var, Constant(data, var.aval)) for var, data in jaxprs.constants(jaxpr))

    def read(atom: jaxprs.Jaxpr) -> Atom:
        return constant(atom.val, atom.aval) if jaxprs.is_literal(atom) else atoms[atom]

    for equation in jaxpr.eqns:
        traceback = jaxprs.traceback_of(equation)
        results = builder.add(
            jaxprs.call_of(equation),
            [read(atom) for atom in equation.invars],
            [var.aval for var in equation.outvars],
            innermost(traceback, inside_trace=True),
            traceback,
            name_stack_of(equation),
            has_effect=jaxprs.equation_reaches_outside(equation),
        )
        atoms.update(zip(equation.outvars, results, strict=True))
    ops, outputs = name_values(builder.ops, [read(atom) for atom in jaxpr.outvars], {})
    digest = ir.structure(inputs, ops, outputs)
    return Body(jaxprs.function_name(jaxpr), tuple(inputs), ops, outputs, digest, count_ops(ops))


def name_values(
    ops: Sequence[Op], results: Sequence[Atom], renamed: Mapping[Atom, Value]
) -> tuple[tuple[Op, ...], tuple[Atom, ...]]:
    """The ops and results with the values in `renamed` replaced, and all other values numbered from `%1`."""
    values, named, number = dict(renamed), [], 0
    for op in ops:
        outputs = []
        for value in op.outputs:
            if value not in values:
                number += 1
                values[value] = Value(f"%{number}", value.aval)
            outputs.append(values[value])
        inputs = tuple([values.get(atom, atom) for atom in op.inputs])
        named.append(Op(op.operator, inputs, tuple(outputs), op.source, op.traceback, op.name_stack))
    return tuple(named), tuple(values.get(atom, atom) for atom in results)
