"""Counting FLOPs and bytes moved, for a program's ops and for the kernels of its optimised HLO.

XLA's own analysis takes a loop's body once, a LAPACK call as nothing and a gather as its whole table, and other PJRT
clients do not offer it. So both are counted here from the shapes, by the rules in `docs/memory.md`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tenzr_lab.analysis.stages.hlo import Array, HloModule, Instruction
from tenzr_lab.compat import arrays
from tenzr_lab.program.builder import body_of
from tenzr_lab.program.ir import Atom, Body, Constant, Op
from tenzr_lab.program.program import Program


@dataclasses.dataclass(frozen=True)
class Work:
    """Floating-point operations, and bytes read and written. NaN means unknown."""

    flops: float = 0.0
    bytes: float = 0.0

    def __add__(self, other: Work) -> Work:
        return Work(self.flops + other.flops, self.bytes + other.bytes)

    def __mul__(self, times: float) -> Work:
        # No work is no work, even if it is done an unknown number of times.
        return Work(self.flops and self.flops * times, self.bytes and self.bytes * times)


def _either(branches: Sequence[Work]) -> Work:
    """What is known of a branch without knowing which one is taken."""
    flops, moved = {branch.flops for branch in branches}, {branch.bytes for branch in branches}
    return Work(*(values.pop() if len(values) == 1 else math.nan for values in (flops, moved)))


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The arithmetic. A primitive and its HLO opcode share these rules.

_ELEMENTWISE = _names(
    """
    abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp cos cosh cosine
    cumlogsumexp cummax cummin cumprod cumsum digamma div divide erf erf_inv erfc exp exp2 expm1 exponential
    exponential-minus-one floor igamma igammac integer_pow lgamma log log-plus-one log1p log2 logistic max maximum min
    minimum mul multiply neg negate nextafter one_minus_square polygamma pow power regularized_incomplete_beta rem
    remainder round round-nearest-afz round-nearest-even rsqrt sign sin sine sinh sqrt square sub subtract tan tanh zeta
    """
)
_REDUCTIONS = _names("argmax argmin reduce reduce_max reduce_min reduce_prod reduce_sum")
# These count in any dtype, since a quantised model does most of its work in them.
_PRODUCTS = _names("dot_general ragged_dot_general conv_general_dilated dot ragged-dot scaled-dot convolution")


def _is_float(array: Array) -> bool:
    return array.dtype.startswith(("f", "bf", "c"))


def _real_operations(name: str, operands: Sequence[Array]) -> int:
    """How many real operations stand for one on these operands."""
    if not any(array.dtype.startswith("c") for array in operands):
        return 1
    if name in _ELEMENTWISE or name in _REDUCTIONS:
        return 6 if name in ("mul", "multiply", "div", "divide", "square") else 2
    return 4


def _dot(left: Array, result: Array, contracted: Sequence[int], ragged: Sequence[int] = ()) -> float:
    """If the ragged axis is summed over, the result has a slice for each group, and each sums only its own terms."""
    groups = max(result.shape[0], 1) if set(ragged) & set(contracted) else 1
    return 2 * result.size * math.prod(size for axis, size in enumerate(left.shape) if axis in contracted) / groups


def _reads(*fields: Sequence[int]) -> int:
    """`_axis_reads` for a window with several axes. Each argument has a value for each axis."""
    return math.prod(_axis_reads(*axis) for axis in zip(*fields, strict=True))


@functools.lru_cache(maxsize=1024)
def _axis_reads(
    length: int, positions: int, window: int, stride: int, padding: int, input_dilation: int, window_dilation: int
) -> int:
    """How many elements of its input a sliding window covers in all its positions, without padding and holes.

    In position i, element j of the window lies at `i * stride + j * window_dilation - padding`. For each value of the
    index with the shorter range, this counts the values of the other that land on an element of the input.
    """
    (few, outer_step), (many, step) = sorted([(positions, stride), (window, window_dilation)])
    starts, common = np.arange(few) * outer_step - padding, math.gcd(step, input_dilation)
    starts, period = starts[starts % common == 0], input_dilation // common
    first = np.maximum(-(starts // step), 0)
    last = np.minimum(((length - 1) * input_dilation - starts) // step, many - 1)
    first += (-starts // common * pow(step // common, -1, period) - first) % period  # The first that is not in a hole.
    return int(np.maximum((last - first) // period + 1, 0).sum())


def _attention(operands: Sequence[Array], axis: int, window: int, *, is_causal: bool, is_backward: bool) -> float:
    """The two products of cuDNN's attention, or the four of their gradients. `axis` is that of the sequence."""
    query, key, value = (operand.shape for operand in operands[:3])
    # Paged keys have a row for each page, and not for each sequence.
    queries, keys = query[axis], key[0] * key[axis] // max(query[0], 1)
    reach = window or queries
    pairs = _axis_reads(keys, queries, reach, 1, reach - 1, 1, 1) if is_causal or window else queries * keys
    return (4 if is_backward else 2) * query[0] * query[3 - axis] * pairs * (query[3] + value[3])


def _elimination(m: int, n: int, k: int) -> float:
    """The FLOPs of `k` steps of Gaussian elimination on an m × n matrix. Householder's method takes twice as many."""
    return 2 * m * n * k - (m + n) * k**2 + 2 * k**3 / 3


def _factorisation(name: str, operands: Sequence[Array], *, has_vectors: bool) -> float:
    """The textbook count (Golub and Van Loan, Matrix Computations), by the name of JAX's primitive."""
    if name == "tridiagonal_solve":
        return 8.0 * operands[-1].size
    *batch, m, n = (1, 1, *operands[0].shape)
    short, long = sorted((m, n))
    if name == "triangular_solve":
        return float(n * operands[-1].size)
    reflectors = (1, *operands[-1].shape)[-1]
    return (
        math.prod(batch)
        * {
            "cholesky": n**3 / 3,
            "lu": _elimination(m, n, short),
            "geqrf": 2 * _elimination(m, n, short),
            "householder_product": 2 * _elimination(m, n, reflectors),
            "eigh": 9 * n**3,
            "eig": (25 if has_vectors else 10) * n**3,
            "schur": (25 if has_vectors else 10) * n**3,
            "svd": 14 * long * short**2 + 8 * short**3 if has_vectors else 4 * long * short**2 - 4 * short**3 / 3,
            "hessenberg": 10 * n**3 / 3,
            "tridiagonal": 4 * n**3 / 3,
        }[name]
    )


# Each of those primitives, and how the routines behind it are named in LAPACK, cuSOLVER and HLO.
_ROUTINES = {
    "cholesky": "potrf|cholesky",
    "lu": "getrf",
    "geqrf": "geqrf|geqp3",
    "householder_product": "orgqr|ungqr",
    "triangular_solve": "trsm|triangular-?solve",
    "eigh": "syev|heev",
    "eig": "geev",
    "schur": "gees",
    "svd": "gesdd|gesvd",
    "hessenberg": "gehrd",
    "tridiagonal": "sytrd|hetrd",
    "tridiagonal_solve": "gtsv",
}


def _fft(lengths: Sequence[int], operand: Array, result: Array) -> float:
    """5 N log2 N, or half of that if one side is real."""
    each = 5.0 if operand.dtype == result.dtype else 2.5
    return each * max(operand.size, result.size) * math.log2(max(math.prod(lengths), 1))


# A program's ops, each run on its own.

# These move, compare, convert or select.
_NO_ARITHMETIC = _names(
    """
    all_gather all_to_all bitcast_convert_type broadcast_in_dim complex concatenate conj convert_element_type copy
    debug_callback debug_print device_put dynamic_slice dynamic_update_slice empty empty2 eq eq_to gather ge get gt imag
    iota is_finite le le_to lt lt_to name ne new_ref optimization_barrier pad pmax pmin ppermute psum psum_invariant
    pvary real reduce_precision reduce_scatter reshape reshard rev scatter select_n sharding_constraint slice sort split
    squeeze stack swap tile top_k transpose unstack approx_top_k freeze
    """
)
_NO_TRAFFIC = _names("name optimization_barrier pvary sharding_constraint platform_index random_wrap random_unwrap")
_CALLS = _names("jit remat2 checkpoint closed_call call custom_jvp_call custom_vjp_call composite custom_vmap_call")
_of_programs: weakref.WeakKeyDictionary[Program, Work] = weakref.WeakKeyDictionary()


def of_program(program: Program) -> Work:
    if (found := _of_programs.get(program)) is None:
        found = _of_programs[program] = of_ops(program.ops)
    return found


def of_ops(ops: Iterable[Op], *, in_loop: bool = False) -> Work:
    """The work of these ops, with all that is inside them. In a loop, an update of an array is done in place."""
    known: dict[tuple[str, bool], Work] = {}

    def of_body(body: Body, in_loop: bool) -> Work:
        if (body.digest, in_loop) not in known:
            known[body.digest, in_loop] = sum((of_op(op, in_loop) for op in body.ops), Work())
        return known[body.digest, in_loop]

    def of_op(op: Op, in_loop: bool) -> Work:
        if not (runs := bodies_run(op)):
            return Work(_op_flops(op), _op_bytes(op, in_loop))
        name = op.call.primitive.name
        if name == "cond":
            return _either([of_body(body, in_loop) for body, _ in runs])
        return sum((of_body(body, in_loop or name in ("scan", "while")) * times for body, times in runs), Work())

    return sum((of_op(op, in_loop) for op in ops), Work())


def bodies_run(op: Op) -> list[tuple[Body, float]]:
    """The bodies that a call, a loop or a branch runs, and how often; NaN where that depends on values."""
    name, params, bodies = op.call.primitive.name, op.call.params, op.operator.bodies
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
    name = op.call.primitive.name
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
    name, params = op.call.primitive.name, op.call.params
    if name in _NO_ARITHMETIC:
        return 0.0
    operands, results = [*map(_array, op.inputs)], [*map(_array, op.outputs)]
    if name not in _PRODUCTS and not any(map(_is_float, (*operands, *results))):
        return 0.0
    size = results[0].size if results else 0
    if name == "fft":
        return _fft(params["fft_lengths"], operands[0], results[0])
    if name in _ELEMENTWISE:
        count: float = size
    elif name in _REDUCTIONS:
        count = operands[0].size
    elif name.startswith(("reduce_window", "select_and_gather")):
        count = _pooling(params, operands[0], results[0])
    elif name.startswith("select_and_scatter"):
        count = _pooling(params, operands[1], operands[0])
    elif name.startswith("scatter-") or name == "addupdate":
        count = operands[1 if name == "addupdate" else 2].size
    elif name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        count = _dot(operands[0], results[0], contracted)
    elif name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        count = _dot(operands[0], results[0], numbers.dot_dimension_numbers[0][0], numbers.lhs_ragged_dimensions)
    elif name == "conv_general_dilated":
        image, kernel, output = (
            [array.shape[axis] for axis in axes]
            for array, axes in zip((*operands, *results), params["dimension_numbers"], strict=True)
        )
        before = [low for low, _ in params["padding"]]
        moves = params["window_strides"], before, params["lhs_dilation"], params["rhs_dilation"]
        count = 2 * output[0] * output[1] * kernel[1] * _reads(image[2:], output[2:], kernel[2:], *moves)
    elif name.startswith("dot_product_attention_"):
        is_causal = params.get("use_causal_mask") or "CAUSAL" in str(params.get("mask_type"))
        window, axis = params.get("sliding_window_length") or 0, 1 + params["layout"]
        count = _attention(operands, axis, window, is_causal=is_causal, is_backward="_bwd" in name)
    elif name == "qr":
        reflectors = Array("", (min(operands[0].shape[-2:]),), 0)
        count = _factorisation("geqrf", operands[:1], has_vectors=True)
        count += _factorisation("householder_product", (results[0], reflectors), has_vectors=True)
    elif name in _ROUTINES or name == "geqp3":
        count = _factorisation(name.replace("geqp3", "geqrf"), operands, has_vectors=len(results) > 1)
    else:
        count = math.nan
    return float(count * _real_operations(name, operands))


def _pooling(params: Mapping[str, Any], image: Array, output: Array) -> int:
    dilations = (params.get(name, [1] * len(image.shape)) for name in ("base_dilation", "window_dilation"))
    before = [low for low, _ in params["padding"]]
    return _reads(image.shape, output.shape, params["window_dimensions"], params["window_strides"], before, *dilations)


# The kernels of optimised HLO, on one device.

_SLICES = _names("slice dynamic-slice gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # With the position of the operand that has the new values.
# Each element of the result takes at most one element of each operand.
_ONE_TO_ONE = _ELEMENTWISE | _names(
    "and bitcast broadcast compare concatenate convert copy not or pad reshape reverse select transpose xor"
)
_CALLS_WITHOUT_ARITHMETIC = re.compile("topk|sort|threefry|pivots|allocatebuffer|sharding|reorder", re.IGNORECASE)


@functools.lru_cache(maxsize=16)
def of_module(module: HloModule) -> Work:
    """The work of one call, on all of its devices together."""
    if not module.entry:
        return Work(math.nan, math.nan)
    return _of_computation(module, module.entry) * module.devices


def _of_computation(module: HloModule, name: str) -> Work:
    return sum((of_kernel(module, step) for step in module.computations.get(name, ())), Work())


def of_kernel(module: HloModule, step: Instruction) -> Work:
    """The work of one launch of a scheduled instruction; `module.launches` says how many there are.

    A call, a loop or a branch counts all that runs inside it.
    """
    if step.opcode == "conditional":
        return _either([_of_computation(module, name) for name in step.called])
    if not step.is_kernel:
        return sum((_of_computation(module, name) * times for name, times in module.runs_of(step)), Work())
    return Work(flops_of(module, step), _kernel_bytes(module, step))


def flops_of(module: HloModule, step: Instruction) -> float:
    """The FLOPs of one kernel, or of one instruction inside a fusion."""
    name = step.operation.removesuffix("-start")
    if name in ("fusion", "async", "call"):
        return sum((flops_of(module, s) for called in step.called for s in module.computations.get(called, ())), 0.0)
    operands, results = [array for operand in module.operands(step) for array in operand.arrays], step.arrays
    # XLA turns a thin product into `multiply` and `reduce`.
    is_product = name in _PRODUCTS or step.primitive == "dot_general"
    if not operands or not results or not (is_product or any(map(_is_float, (*operands, *results)))):
        return 0.0
    if name == "fft":
        return _fft(_numbers(step.attribute("fft_length")), operands[0], results[0])
    if name in _ELEMENTWISE:
        count: float = results[0].size
    elif name == "reduce":
        count = operands[0].size
    elif name in ("reduce-window", "select-and-scatter"):
        count = _window_reads(step, operands[0].shape, (results[0] if name == "reduce-window" else operands[1]).shape)
    elif name == "scatter":
        combiner = (s for called in step.called for s in module.computations.get(called, ()))
        count = operands[-1].size * any(s.opcode in _ELEMENTWISE for s in combiner)
    elif name in ("dot", "ragged-dot", "scaled-dot"):
        in_cublas = re.search(r"lhs_contracting_dimensions\W*?\[([^\]]*)", step.text)
        contracted = in_cublas[1] if in_cublas else step.attribute("lhs_contracting_dims")
        count = _dot(operands[0], results[0], _numbers(contracted), _numbers(step.attribute("lhs_ragged_dims")))
    elif name == "convolution":
        count = _convolution(step, operands[0], operands[1], results[0])
    elif name == "attention":
        axis = 1 if re.search(r"batch_dimensions\W+0\W+2", step.text) else 2  # The heads are a batch axis.
        window = int(found[1]) if (found := re.search(r"sliding_window_length\W+([0-9]+)", step.text)) else 0
        is_backward = "Backward" in step.attribute("custom_call_target")
        count = _attention(operands, axis, window, is_causal='CAUSAL"' in step.text, is_backward=is_backward)
    elif name in ("custom-call", "cholesky", "triangular-solve"):
        count = _library_call(step, operands)
    else:
        count = 0
    return float(count * _real_operations(name, operands))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", text)]


def _window_reads(step: Instruction, image: Sequence[int], output: Sequence[int]) -> int:
    """From a window such as `size=3x3 stride=2x2 pad=0_1x0_1`, and the lengths of the axes that it slides along."""
    given = dict(re.findall(r"(\w+)=(\S+)", step.attribute("window")))
    fields = (
        [int(axis.partition("_")[0]) for axis in given[name].split("x")] if name in given else [default] * len(image)
        for name, default in (("size", 1), ("stride", 1), ("pad", 0), ("lhs_dilate", 1), ("rhs_dilate", 1))
    )
    return _reads(image, output, *fields)


def _convolution(step: Instruction, image: Array, kernel: Array, output: Array) -> float:
    # cuDNN's gradients have the labels and the window of the forward convolution.
    if "BackwardFilter" in (target := step.attribute("custom_call_target")):
        kernel, output = output, kernel
    elif "BackwardInput" in target:
        image, output = output, image
    image_axes, kernel_axes, output_axes = (
        dict(zip(labels, array.shape, strict=True))
        for labels, array in zip(re.split("_|->", step.attribute("dim_labels")), (image, kernel, output), strict=True)
    )
    spatial = sorted(filter(str.isdigit, image_axes))
    reads = _window_reads(step, [image_axes.pop(axis) for axis in spatial], [output_axes.pop(axis) for axis in spatial])
    # For int8, cuDNN splits the features over a second axis, which is labelled `?`.
    return 2.0 * reads * math.prod(output_axes.values()) * kernel_axes["i"] * kernel_axes.get("?", 1)


def _library_call(step: Instruction, operands: Sequence[Array]) -> float:
    target = step.attribute("custom_call_target") or step.opcode
    for name, routines in _ROUTINES.items():
        if re.search(routines, target, re.IGNORECASE):
            # LAPACK's 78 is the letter N, for no vectors.
            is_without = re.search(r"mode = 78|compute_uv = false|compute_left = 78.*compute_right = 78", step.text)
            return _factorisation(name, operands, has_vectors=not is_without)
    return 0.0 if _CALLS_WITHOUT_ARITHMETIC.search(target) else math.nan


def _kernel_bytes(module: HloModule, kernel: Instruction) -> float:
    """What it reads of each operand, once, and what it writes."""
    operands = {operand.name: operand for operand in module.operands(kernel)}
    if kernel.opcode.endswith("-start"):  # Its own type also lists its operands. That of its `-done` does not.
        return sum(step.nbytes for step in (*operands.values(), *module.users[kernel.name][:1]))
    if kernel.opcode == "custom-call":
        target, results = kernel.attribute("custom_call_target"), kernel.arrays
        has_scratch = target.startswith(("__cublas", "__cudnn", "__cub")) and len(results) > 1
        written = sum(array.nbytes for array in (results[:-1] if has_scratch else results))
        return 0.0 if target == "AllocateBuffer" else written + sum(step.nbytes for step in operands.values())
    steps: Sequence[Instruction]
    if kernel.opcode != "fusion" or not kernel.called:
        steps, given = (kernel,), operands
    else:
        steps, passed = module.computations.get(kernel.called[0], (kernel,)), module.operands(kernel)
        given = {s.name: passed[s.parameter] for s in steps if s.parameter is not None and s.parameter < len(passed)}
        given |= {s.name: s for s in steps if s.opcode == "constant"}
    stored, wanted = _accesses(module, steps, given)
    return stored + sum(
        min(step.nbytes, sum(wanted.get(name, {}).values()) * max(array.bits for array in step.arrays) / 8)
        for name, step in given.items()
        if step.arrays and (step.opcode != "constant" or step.arrays[0].shape)
    )


def _accesses(
    module: HloModule, steps: Sequence[Instruction], given: Iterable[str]
) -> tuple[float, dict[str, dict[str, float]]]:
    """The bytes that a kernel's steps write, and for each value, how many of its elements each slice of it needs."""
    root = next((step for step in steps if step.is_root), steps[-1])
    whole = {"": math.inf}
    wanted: dict[str, dict[str, float]] = {}
    written, in_place = 0.0, set()
    for result in module.operands(root) if root.opcode == "tuple" else (root,):
        update = _before_bitcasts(module, result)
        parts = module.operands(update)
        if update.opcode in _UPDATES and len(parts) > 1 and _before_bitcasts(module, parts[0]).name in given:
            in_place.add(update.name)
            written += parts[_UPDATES[update.opcode]].nbytes
        else:
            written += result.nbytes
    for step in reversed(steps):
        needs = [whole] * len(step.operands)
        if step.name in in_place:
            # A scatter that adds reads the old values; one that sets does not.
            needs[0] = {step.name: flops_of(module, step) / _real_operations("", step.arrays)}
        elif step.opcode in _SLICES and needs:
            own = sum(wanted.get(step.name, whole).values())
            needs[0] = {step.name: min(own, sum(array.size for array in step.arrays))}
        elif step.opcode in _ONE_TO_ONE:
            needs = [wanted.get(step.name, whole)] * len(needs)
        for name, need in zip(step.operands, needs, strict=True):
            wanted.setdefault(name, {}).update(need)
    return written, wanted


def _before_bitcasts(module: HloModule, step: Instruction) -> Instruction:
    while step.opcode == "bitcast" and (operands := module.operands(step)):
        step = operands[0]
    return step
