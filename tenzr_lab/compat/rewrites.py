"""Rewrites of StableHLO, for compilers that cannot take it as JAX writes it: IREE, and older plugins."""

import re
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir


def without_shardings(text: str) -> str:
    """A module for one device, without the annotations that only XLA reads."""
    text = re.sub(r"(?m)^ *sdy\.mesh .*$", "", text)
    same = r"stablehlo.reshape \1 : (\2) -> \2"
    text = re.sub(r"(?m)sdy\.sharding_constraint (%\S+) <.*> : (tensor<.*>)$", same, text)
    text = re.sub(r"(?m)stablehlo\.custom_call @Sharding\((%[^)]+)\).* -> (tensor<.*>)$", same, text)
    return re.sub(r"(, )?sdy\.sharding = #sdy\.sharding<[^>]*>(?(1)|(?:, )?)", "", text)


def without_fma(text: str) -> str:
    """A module with a multiply and an add for each `fma`, a new op that JAX's random normals use. They round twice."""
    return re.sub(
        r"(?m)%([\w.]+) = stablehlo\.fma (%\S+), (%\S+), (%\S+) : (tensor<\S+>)( loc\(.*\))?$",
        r"%product_\1 = stablehlo.multiply \2, \3 : \5\6 %\1 = stablehlo.add %product_\1, \4 : \5\6",
        text,
    )


def with_bounds_checks(text: str) -> str:
    """A module whose gathers clamp their indices, and whose scatters drop what is outside. IREE checks neither.

    The old line numbers are the locations of the new text's ops.
    """
    if "stablehlo.gather" not in text and "stablehlo.scatter" not in text:
        return text
    with mlir.make_ir_context():
        module, found = ir.Module.parse(text), []

        def collect(op: Any) -> Any:
            if op.name in ("stablehlo.gather", "stablehlo.scatter"):
                found.append(op)
            return ir.WalkResult.ADVANCE

        module.operation.walk(collect)
        for op in found:
            with ir.InsertionPoint(op), op.location:
                (_clamp if op.name == "stablehlo.gather" else _divert)(op)
        return module.operation.get_asm(enable_debug_info=True)


def _clamp(gather: Any) -> None:
    dims = hlo.GatherDimensionNumbers(gather.attributes["dimension_numbers"])
    shape, sizes = _shape_of(gather.operands[0]), list(ir.DenseI64ArrayAttr(gather.attributes["slice_sizes"]))
    indices, like = _indices(gather.operands[1], dims.index_vector_dim)
    last = [shape[axis] - sizes[axis] for axis in dims.start_index_map]
    gather.operands[1] = hlo.clamp(like([0] * len(last)), indices, like(last))


def _divert(scatter: Any) -> None:
    """Pad the operands, send each window that would not fit to the padding, and cut that off again."""
    dims, count = hlo.ScatterDimensionNumbers(scatter.attributes["scatter_dimension_numbers"]), len(scatter.results)
    shape, updates = _shape_of(scatter.operands[0]), _shape_of(scatter.operands[-1])
    axes = dims.scattered_dims_to_operand_dims
    widths = (updates[axis] for axis in dims.update_window_dims)
    thin = (*dims.inserted_window_dims, *dims.input_batching_dims)
    window = [1 if axis in thin else next(widths) for axis in range(len(shape))]
    indices, like = _indices(scatter.operands[count], dims.index_vector_dim)
    fits = hlo.compare(
        hlo.clamp(like([0] * len(axes)), indices, like([shape[a] - window[a] for a in axes])),
        indices,
        hlo.ComparisonDirectionAttr.get("EQ"),
    )
    scatter.operands[count] = hlo.select(fits, indices, like([shape[axis] for axis in axes]))
    for name in ("indices_are_sorted", "unique_indices"):
        scatter.attributes[name] = ir.BoolAttr.get(False)
    zeros, ones = mlir.dense_int_array([0] * len(shape)), mlir.dense_int_array([1] * len(shape))
    padding = mlir.dense_int_array([window[axis] if axis in axes else 0 for axis in range(len(shape))])
    for index, result in enumerate(scatter.results):
        zero = hlo.convert(ir.RankedTensorType.get([], ir.ShapedType(result.type).element_type), _constant(0, "i4"))
        scatter.operands[index] = padded = hlo.pad(scatter.operands[index], zero, zeros, padding, zeros)
        result.set_type(padded.type)
        cut = hlo.slice(result, zeros, mlir.dense_int_array(shape), ones)
        cut.owner.move_after(scatter)
        result.replace_all_uses_except(cut, cut.owner.operation)


def _indices(indices: Any, vector_axis: int) -> tuple[Any, Any]:
    """The indices in a type that holds any size, and a function from one index vector to an array like them."""
    shape, dtype = _shape_of(indices), "i4" if str(indices.type).endswith(("xi32>", "<i32>")) else "i8"
    kind = ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(np.dtype(dtype)))
    axes = [vector_axis] if vector_axis < len(shape) else []

    def like(vector: list[int]) -> Any:
        return hlo.broadcast_in_dim(kind, _constant(vector if axes else vector[0], dtype), mlir.dense_int_array(axes))

    return hlo.convert(kind, indices), like


def _constant(value: Any, dtype: str) -> Any:
    return hlo.constant(ir.DenseElementsAttr.get(np.array(value, dtype)))


def _shape_of(value: Any) -> list[int]:
    return ir.ShapedType(value.type).shape
