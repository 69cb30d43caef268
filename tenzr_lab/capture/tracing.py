"""Tracing a function abstractly, as `jax.jit` does."""

import dataclasses
import inspect
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tenzr_lab.compat import arrays, bodies, dispatch, features, jaxprs, settings
from tenzr_lab.errors import InvalidProgramError, NonStaticShapeError
from tenzr_lab.program.builder import body_of
from tenzr_lab.program.ir import Value
from tenzr_lab.program.program import Convention, Program, assemble


@dataclasses.dataclass(frozen=True)
class Traced:
    """The result of tracing a function."""

    program: Program
    inputs: Sequence[Any]
    """The leaves of the arguments that are not static."""
    muted: bool
    """Whether debug prints were left out."""
    acts: bool
    """Whether calling the function would print, or donate an array."""
    seconds: float
    jaxpr: jaxprs.Jaxpr


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static_argnums: int | Sequence[int],
    *,
    mute: bool = False,
) -> Traced:
    """Trace `fn` afresh. Errors in it surface as they do under `jax.jit`."""
    if not callable(fn):
        raise TypeError(f"expected a function to trace, got {type(fn).__name__}")
    features.require(features.Feature.PROGRAMS)
    static = static_positions(static_argnums, len(args))
    dynamic = [None if index in static else arg for index, arg in enumerate(args)]
    paths, tree = jax.tree.flatten_with_path((dynamic, dict(kwargs)))
    parameters = parameter_names(fn, len(args))
    names = [_argument_name(path, parameters) for path, _ in paths]
    leaves = [leaf for _, leaf in paths]
    inputs = [_input(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
    output_names: list[str] = []

    # A new function each time: JAX would answer from its cache, though a global may have changed since.
    def flat(*tracers: Any) -> list[Any]:
        positional, keywords = tree.unflatten(tracers)
        result = fn(*(args[i] if i in static else arg for i, arg in enumerate(positional)), **keywords)
        found = jax.tree.leaves_with_path(result)
        output_names.extend("result" + jax.tree_util.keystr(path) for path, _ in found)
        return [leaf for _, leaf in found]

    flat.__name__ = flat.__qualname__ = function_name(fn)
    with settings.traceable():
        start = time.perf_counter()
        jaxpr = jax.jit(flat).trace(*map(_stand_in, inputs, leaves)).jaxpr
        seconds = time.perf_counter() - start
        program = program_of(jaxpr, inputs, output_names, mute=mute)
    prints = jaxprs.has_prints(jaxpr)
    donates = any(jaxprs.donates(jaxprs.call_of(equation)) for equation in jaxpr.eqns)
    return Traced(program, leaves, mute and prints, prints or donates, seconds, jaxpr)


def program_of(jaxpr: jaxprs.Jaxpr, inputs: Sequence[Value], output_names: Sequence[str], *, mute: bool) -> Program:
    """The program of a traced function."""
    if len(jaxpr.invars) != len(inputs) or any(not _is_data(value) for _, value in jaxprs.constants(jaxpr)):
        raise InvalidProgramError("the function closes over a tracer or a ref; pass arrays as arguments instead")
    body = body_of(bodies.freeze(jaxprs.lowered_form(jaxpr), mute=mute))
    public = {old: Value(new.name, old.aval, new.placement) for old, new in zip(body.inputs, inputs, strict=True)}
    return assemble(public, body.ops, list(zip(output_names, body.results, strict=True)), settings.current())


def program_of_invocation(invocation: dispatch.Invocation) -> tuple[Program, list[bool]]:
    """The program of a call to a jitted function, and for each argument, whether `jax.jit` keeps it as an input."""
    jaxpr = invocation.jaxpr
    described = zip(invocation.names, jaxpr.in_avals, invocation.arguments, strict=True)
    inputs = [Value(name or f"arg{i}", aval, arrays.placement(data)) for i, (name, aval, data) in enumerate(described)]
    paths = jax.tree.leaves_with_path(invocation.out_tree.unflatten([0] * len(jaxpr.out_avals)))
    whole = program_of(jaxpr, inputs, ["result" + jax.tree_util.keystr(path) for path, _ in paths], mute=False)
    used = {*whole.results, *(atom for op in whole.ops for atom in op.inputs)}
    kept = [invocation.keeps_unused or value in used for value in whole.inputs]
    formats = [tuple(itertools.compress(invocation.formats("in"), kept)), tuple(invocation.formats("out"))]
    convention = Convention(
        tuple(index for index, donated in enumerate(itertools.compress(invocation.donated, kept)) if donated),
        *(side if any(item is not None for item in side) else () for side in formats),
    )
    return dataclasses.replace(whole, inputs=tuple(itertools.compress(whole.inputs, kept)), convention=convention), kept


def _is_data(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and arrays.is_array_type(jax.typeof(value))


def function_name(fn: Any) -> str:
    while hasattr(fn, "func") and not hasattr(fn, "__name__"):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def origin(fn: Any) -> str:
    """A text that tells one function from another, and stays the same when the function is edited and redefined."""
    layers, name = [], function_name(fn)
    for _ in range(32):  # An object that has every attribute would be unwrapped for ever.
        code = getattr(fn, "__code__", None)
        layers.append(type(fn).__name__ if code is None else code.co_qualname)
        if code is not None and code.co_name == "<lambda>":
            layers.append(code.co_code.hex() + " ".join(code.co_names))
        if (fn := getattr(fn, "__wrapped__", None) or getattr(fn, "func", None)) is None:
            break
    return f"function {name} {' '.join(layers)}"


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional parameters of `fn`."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return names + [f"{rest}[{index}]" for index in range(count - len(names))]


def _argument_name(path: Sequence[Any], parameters: Sequence[str]) -> str:
    group, argument, *rest = path
    return (argument.key if group.idx else parameters[argument.idx]) + jax.tree_util.keystr(tuple(rest))


def static_positions(static_argnums: int | Sequence[int], count: int) -> set[int]:
    numbers = (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
    if any(not -count <= number < count for number in numbers):
        raise ValueError(f"static_argnums is {static_argnums}, but there are {count} positional arguments")
    return {number % count for number in numbers}


def _input(name: str, leaf: Any) -> Value:
    try:
        aval = arrays.abstract(leaf)
    except TypeError:
        aval = None
    if aval is None or not arrays.is_array_type(aval):
        advice = "pass an array, or list the argument in static_argnums"
        raise InvalidProgramError(f"{name} is a {type(leaf).__name__}; {advice}")
    if not all(isinstance(size, int) for size in aval.shape):
        raise NonStaticShapeError(f"{name} has the shape {aval.shape}; give every dimension a size")
    return Value(name, aval, arrays.placement(leaf))


def _stand_in(value: Value, leaf: Any) -> Any:
    """The argument to trace with. With x64 off, a `ShapeDtypeStruct` would lose the 64 bits that an array keeps."""
    is_narrowed = arrays.is_device_array(leaf) and jax.dtypes.canonicalize_dtype(leaf.dtype, True) != leaf.dtype
    return leaf if is_narrowed else arrays.specification(value.aval, value.placement)
