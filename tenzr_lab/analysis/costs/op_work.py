"""The FLOPs and the memory traffic of a program's ops, if each runs on its own."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from tenzr_lab import memos
from tenzr_lab.analysis.costs import formulas
from tenzr_lab.analysis.costs.formulas import ELEMENTWISE, PRODUCTS, REDUCTIONS, ROUTINES, Work, words
from tenzr_lab.analysis.stages.hlo import Array
from tenzr_lab.compat import arrays
from tenzr_lab.program.builder import body_of
from tenzr_lab.program.ir import Atom, Body, Constant, Op
from tenzr_lab.program.program import Program

# These move, compare, convert or select.
_NO_ARITHMETIC = words(
    """
    all_gather all_to_all bitcast_convert_type broadcast_in_dim complex concatenate conj convert_element_type copy
    debug_callback debug_print device_put dynamic_slice dynamic_update_slice empty empty2 eq eq_to gather ge get gt imag
    iota is_finite le le_to lt lt_to name ne new_ref optimization_barrier pad pmax pmin ppermute psum psum_invariant
    pvary real reduce_precision reduce_scatter reshape reshard rev scatter select_n sharding_constraint slice sort split
    squeeze stack swap tile top_k transpose unstack approx_top_k freeze
    """
)
_NO_TRAFFIC = words("name optimization_barrier pvary sharding_constraint platform_index random_wrap random_unwrap")
_CALLS = words("jit remat2 checkpoint closed_call call custom_jvp_call custom_vjp_call composite custom_vmap_call")
_counted = memos.Table[Work](1024)
"""By the program's key, so that a cell that is edited and still hits is not counted again."""


def of_program(program: Program) -> Work:
    return _counted.get(program.key) or _counted.setdefault(program.key, of_ops(program.ops))


def of_ops(ops: Iterable[Op]) -> Work:
    """The work of these ops, with all that is inside them. In a loop, an array is updated in place."""
    known: dict[tuple[str, bool], Work] = {}

    def of_body(body: Body, in_loop: bool) -> Work:
        if (body.digest, in_loop) not in known:
            known[body.digest, in_loop] = sum((of_op(op, in_loop) for op in body.ops), Work())
        return known[body.digest, in_loop]

    def of_op(op: Op, in_loop: bool) -> Work:
        if not (runs := _bodies_run(op)):
            return Work(_op_flops(op), _op_bytes(op, in_loop))
        name = op.primitive
        if name == "cond":
            return formulas.either([of_body(body, in_loop) for body, _ in runs])
        return sum((of_body(body, in_loop or name in ("scan", "while")) * times for body, times in runs), Work())

    return sum((of_op(op, in_loop=False) for op in ops), Work())


def _bodies_run(op: Op) -> list[tuple[Body, float]]:
    """The bodies that a call, a loop or a branch runs, and how often; NaN where that depends on values."""
    name, params, bodies = op.primitive, op.call.params, op.operator.bodies
    if not bodies:
        return []
    if name in _CALLS:
        return [(bodies[0], 1.0)]
    if name == "scan":
        return [(bodies[0], params["length"])]
    if name == "shard_map":
        return [(bodies[0], params["mesh"].size)]
    if name == "custom_linear_solve":
        return [(body_of(params["jaxprs"].solve), 1.0)]
    if name == "cond" and (platforms := params.get("branches_platforms")):
        here = {jax.default_backend().replace("gpu", "cuda")}
        return [(body, 1.0) for body, of in zip(bodies, platforms, strict=True) if of is None or here & set(of)][:1]
    return [(body, math.nan) for body in bodies] if name in ("cond", "while") else []


def _array(atom: Atom) -> Array:
    if not arrays.is_array_type(aval := atom.aval):  # A reference is counted by what is read from it or written to it.
        return Array("", (0,), 0)
    return Array(arrays.short_dtype(aval.dtype), aval.shape, 8 * aval.dtype.itemsize)


def _op_bytes(op: Op, in_loop: bool) -> float:
    """The bytes that an op reads and writes. A slice or a gather reads only the elements that it takes."""
    name = op.primitive
    if name in _NO_TRAFFIC:
        return 0.0
    # A Python number is part of the code.
    sizes = [0 if isinstance(atom, Constant) and not _array(atom).shape else _array(atom).nbytes for atom in op.inputs]
    read, written = sum(sizes), sum(_array(value).nbytes for value in op.outputs)
    if name in ("slice", "dynamic_slice", "gather"):
        return read - max(sizes[0] - written, 0) + written
    if in_loop and (name == "dynamic_update_slice" or name.startswith("scatter")):
        update = _array(op.inputs[1 if name == "dynamic_update_slice" else 2]).nbytes
        return read - sizes[0] + update * (2 if name.startswith("scatter-") else 1)
    return read + written


def _op_flops(op: Op) -> float:
    name, params = op.primitive, op.call.params
    if name in _NO_ARITHMETIC:
        return 0.0
    operands, results = [*map(_array, op.inputs)], [*map(_array, op.outputs)]
    if name not in PRODUCTS and not any(map(formulas.is_float, (*operands, *results))):
        return 0.0
    size = results[0].size if results else 0
    if name == "fft":
        return formulas.fft(params["fft_lengths"], operands[0], results[0])
    if name in ELEMENTWISE:
        count: float = size
    elif name in REDUCTIONS:
        count = operands[0].size
    elif name.startswith(("reduce_window", "select_and_gather")):
        count = _pooling(params, operands[0], results[0])
    elif name.startswith("select_and_scatter"):
        count = _pooling(params, operands[1], operands[0])
    elif name.startswith("scatter-") or name == "addupdate":
        count = operands[1 if name == "addupdate" else 2].size
    elif name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        count = formulas.dot(operands[0], results[0], contracted)
    elif name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        (contracted, _), _ = numbers.dot_dimension_numbers
        count = formulas.dot(operands[0], results[0], contracted, numbers.lhs_ragged_dimensions)
    elif name == "conv_general_dilated":
        image, kernel, output = (
            [array.shape[axis] for axis in axes]
            for array, axes in zip((*operands, *results), params["dimension_numbers"], strict=True)
        )
        before = [low for low, _ in params["padding"]]
        moves = params["window_strides"], before, params["lhs_dilation"], params["rhs_dilation"]
        count = 2 * output[0] * output[1] * kernel[1] * formulas.window_reads(image[2:], output[2:], kernel[2:], *moves)
    elif name.startswith("dot_product_attention_"):
        is_causal = params.get("use_causal_mask") or "CAUSAL" in str(params.get("mask_type"))
        window, axis = params.get("sliding_window_length") or 0, 1 + params["layout"]
        count = formulas.attention(operands, axis, window, is_causal=is_causal, is_backward="_bwd" in name)
    elif name == "qr":
        reflectors = Array("", (min(operands[0].shape[-2:]),), 0)
        count = formulas.factorisation("geqrf", operands[:1], has_vectors=True)
        count += formulas.factorisation("householder_product", (results[0], reflectors), has_vectors=True)
    elif name in ROUTINES or name == "geqp3":
        count = formulas.factorisation(name.replace("geqp3", "geqrf"), operands, results, has_vectors=len(results) > 1)
    else:
        count = math.nan
    return float(count * formulas.real_operations(name, operands))


def _pooling(params: Mapping[str, Any], image: Array, output: Array) -> int:
    dilations = (params.get(name, [1] * len(image.shape)) for name in ("base_dilation", "window_dilation"))
    before = [low for low, _ in params["padding"]]
    window, strides = params["window_dimensions"], params["window_strides"]
    return formulas.window_reads(image.shape, output.shape, window, strides, before, *dilations)
