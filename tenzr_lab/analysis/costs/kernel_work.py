"""The FLOPs and the memory traffic of the kernels in optimised HLO. A kernel's figures are for one device."""

import math
import re
from collections.abc import Iterable, Sequence

from tenzr_lab import memos
from tenzr_lab.analysis.costs import formulas
from tenzr_lab.analysis.costs.formulas import ELEMENTWISE, PRODUCTS, ROUTINES, Work, words
from tenzr_lab.analysis.stages.hlo import Array, HloModule, Instruction

_SLICES = words("slice dynamic-slice gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # With the position of the operand that has the new values.
# Each element of the result takes at most one element of each operand.
_ONE_TO_ONE = ELEMENTWISE | words(
    "and bitcast broadcast compare concatenate convert copy not or pad reshape reverse select transpose xor"
)
_CALLS_WITHOUT_ARITHMETIC = re.compile("topk|sort|threefry|pivots|allocatebuffer|sharding|reorder", re.IGNORECASE)


@memos.by_identity
def of_module(module: HloModule) -> Work:
    """The work of one call, on all of its devices together."""
    if not module.entry:
        return Work(math.nan, math.nan)
    return _of_computation(module, module.entry) * module.devices


def _of_computation(module: HloModule, name: str) -> Work:
    return sum((of_kernel(module, step) for step in module.steps_in(name)), Work())


def of_kernel(module: HloModule, step: Instruction) -> Work:
    """The work of one launch of a scheduled instruction; `module.launches` says how many there are.

    A call, a loop or a branch counts all that runs inside it.
    """
    if step.opcode == "conditional":
        return formulas.either([_of_computation(module, name) for name in step.called])
    if not step.is_kernel:
        return sum((_of_computation(module, name) * times for name, times in module.runs_of(step)), Work())
    return Work(flops_of(module, step), _kernel_bytes(module, step))


def flops_of(module: HloModule, step: Instruction) -> float:
    """The FLOPs of one kernel, or of one instruction inside a fusion."""
    name = step.operation.removesuffix("-start")
    if name in ("fusion", "async", "call"):
        return sum((flops_of(module, inner) for inner in module.steps_in(*step.called)), 0.0)
    operands, results = [array for operand in module.operands(step) for array in operand.arrays], step.arrays
    # XLA turns a thin product into `multiply` and `reduce`.
    is_product = name in PRODUCTS or step.primitive == "dot_general"
    if not operands or not results or not (is_product or any(map(formulas.is_float, (*operands, *results)))):
        return 0.0
    if name == "fft":
        return formulas.fft(_numbers(step.attribute("fft_length")), operands[0], results[0])
    if name in ELEMENTWISE:
        count: float = results[0].size
    elif name == "reduce":
        count = operands[0].size
    elif name in ("reduce-window", "select-and-scatter"):
        count = _window_reads(step, operands[0].shape, (results[0] if name == "reduce-window" else operands[1]).shape)
    elif name == "scatter":
        does_arithmetic = any(inner.opcode in ELEMENTWISE for inner in module.steps_in(*step.called))
        count = operands[-1].size if does_arithmetic else 0
    elif name in ("dot", "ragged-dot", "scaled-dot"):
        in_cublas = re.search(r"lhs_contracting_dimensions\W*?\[([^\]]*)", step.text)
        contracted = in_cublas[1] if in_cublas else step.attribute("lhs_contracting_dims")
        count = formulas.dot(operands[0], results[0], _numbers(contracted), _numbers(step.attribute("lhs_ragged_dims")))
    elif name == "convolution":
        count = _convolution(step, operands[0], operands[1], results[0])
    elif name == "attention":
        axis = 1 if re.search(r"batch_dimensions\W+0\W+2", step.text) else 2  # The heads are a batch axis.
        window = int(found[1]) if (found := re.search(r"sliding_window_length\W+([0-9]+)", step.text)) else 0
        is_backward = "Backward" in step.attribute("custom_call_target")
        count = formulas.attention(operands, axis, window, is_causal='CAUSAL"' in step.text, is_backward=is_backward)
    elif name in ("custom-call", "cholesky", "triangular-solve"):
        count = _library_call(step, operands)
    else:
        count = 0
    return float(count * formulas.real_operations(name, operands))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", text)]


def _window_reads(step: Instruction, image: Sequence[int], output: Sequence[int]) -> int:
    """The elements that an instruction's window, such as `size=3x3 stride=2x2 pad=0_1x0_1`, reads from an image."""
    given = dict(re.findall(r"(\w+)=(\S+)", step.attribute("window")))
    fields = (
        [int(axis.partition("_")[0]) for axis in given[name].split("x")] if name in given else [default] * len(image)
        for name, default in (("size", 1), ("stride", 1), ("pad", 0), ("lhs_dilate", 1), ("rhs_dilate", 1))
    )
    return formulas.window_reads(image, output, *fields)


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
    for name, routines in ROUTINES.items():
        if re.search(routines, target, re.IGNORECASE):
            # LAPACK's 78 is the letter N, for no vectors.
            is_without = re.search(r"mode = 78|compute_uv = false|compute_left = 78.*compute_right = 78", step.text)
            return formulas.factorisation(name, operands, step.arrays, has_vectors=not is_without)
    return 0.0 if _CALLS_WITHOUT_ARITHMETIC.search(target) else math.nan


def _kernel_bytes(module: HloModule, kernel: Instruction) -> float:
    """The bytes that a kernel reads and writes. It is taken to read each element of an operand at most once."""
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
    """The bytes that a kernel's steps write; and for each value, the number of its elements that each slice reads."""
    whole = {"": math.inf}
    wanted: dict[str, dict[str, float]] = {}
    written, in_place = 0.0, set()
    for result in module.results(steps):
        update = module.skip_back(result, ["bitcast"])
        parts = module.operands(update)
        if update.opcode in _UPDATES and len(parts) > 1 and module.skip_back(parts[0], ["bitcast"]).name in given:
            in_place.add(update.name)
            written += parts[_UPDATES[update.opcode]].nbytes
        else:
            written += result.nbytes
    for step in reversed(steps):
        needs = [whole] * len(step.operands)
        if step.name in in_place:
            # A scatter that adds reads the old values; one that sets does not.
            needs[0] = {step.name: flops_of(module, step) / formulas.real_operations("", step.arrays)}
        elif step.opcode in _SLICES and needs:
            own = sum(wanted.get(step.name, whole).values())
            needs[0] = {step.name: min(own, sum(array.size for array in step.arrays))}
        elif step.opcode in _ONE_TO_ONE:
            needs = [wanted.get(step.name, whole)] * len(needs)
        for name, need in zip(step.operands, needs, strict=True):
            wanted.setdefault(name, {}).update(need)
    return written, wanted
