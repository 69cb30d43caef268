"""The notes on NaN, infinities and wrapped integers: which outputs to explain, what to blame, and in what words."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tenzr_lab import units
from tenzr_lab.analysis.numerics import dependence, ops, origin, traps, wraps
from tenzr_lab.analysis.numerics.agreement import has, is_finite, read
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.dependence import Mask
from tenzr_lab.analysis.numerics.origin import BodyRun, Fault, Trail
from tenzr_lab.compat import arrays
from tenzr_lab.errors import StoppedShort
from tenzr_lab.notes import Note, Wording
from tenzr_lab.program.ir import Atom, Constant, Op, Value, all_ops, op_at
from tenzr_lab.program.program import Program
from tenzr_lab.program.source import Source, line_in

BEGINS = Wording("numerics", "{outputs}. It begins at {where}: {witness}{fix}")
CAME_IN = Wording(
    "numerics",
    "{outputs}. It came in with the input {name}, which has {count:count NaN} among {size:count element}{first}. "
    "Look at the cell that made {name}; if NaN marks missing data, use jnp.nanmean and its kin, or jnp.nan_to_num",
)
WRAPS = Wording("numerics", "{outputs}. It begins at {where}: {witness}, which does not fit {dtype} and {what}")
_WRAPS_AROUND = (
    "wraps around. Compute it in floats, as in 2.0 ** n, or in a wider integer type (int64 needs jax_enable_x64)"
)
_CAST = "{}. Scale the values into its range first, or cast to a wider dtype"

_MAX_NOTES = 3
_FILLING = frozenset({"scatter", "dynamic_update_slice", "select_n", "concatenate"})
# What can take an infinity to a finite number on purpose.
_ABSORBING = frozenset({"exp", "div", "max", "min", "reduce_max", "reduce_min", "logistic", "tanh", "clamp"})


def is_on_nan(note: Note) -> bool:
    """Whether a note is one of those that begin with `describe_outputs`, other than on a wrapped integer."""
    said = str(note.fields.get("outputs", "")) if note.kind == "numerics" and note.fields.get("trap") != "wrap" else ""
    return said.endswith(("NaN", "infinity"))


def listed(names: Sequence[str]) -> str:
    """An output that the cell only showed is called `<line 3>`."""
    return units.listing([f"the result of {name[1:-1]}" if name.startswith("<") else name for name in names])


def describe_outputs(names: Sequence[str], data: Sequence[Any]) -> str:
    """`g has NaN`."""
    kinds = [kind for kind, test in (("NaN", np.isnan), ("infinity", np.isinf)) if any(has(test, v) for v in data)]
    verb, joint = ("has", " and ") if len(names) == 1 else ("have", " or ")
    return f"{listed(names)} {verb} {joint.join(kinds)}"


def where(source: Source | None, op: Op, steps: Sequence[tuple[str, int]] = ()) -> str:
    """`energy, line 3 (length = jnp.sqrt(squares)), in a gradient`."""
    said = [f"the op {op.name}" if source is None else f"{source} ({units.clip(source.text, 70)})"]
    if "jvp" in (transforms := op.name_stack.transforms):
        said.append("in the backward pass of a gradient" if "transpose" in transforms else "in a gradient")
    if steps:
        said.append(f"at {' in '.join(f'step {step} of the {loop}' for loop, step in reversed(steps))} (from 0)")
    return ", ".join(said)


def at(wording: Wording, blamed: Source | None, outermost: Op, file: str, /, **fields: Any) -> Note:
    """A note about a line that may be in a helper. `outermost` is the op of the program that it is in."""
    line = blamed.line if blamed is not None and blamed.file == file else line_in(outermost.traceback, file)
    return wording.at(line, None if blamed is None else blamed.text, **fields)


def to_explain(program: Program, outputs: Sequence[Any], bad: Collection[int]) -> list[int]:
    """The bad outputs, but for those that the cell itself goes on to clean, as with `where` or `nanmean`."""
    finite = {atom for index, atom in enumerate(program.results) if index not in bad and ops.is_float(atom)}

    def is_cleaned(index: int) -> bool:
        cleaning = {"select_n"} if has(np.isnan, outputs[index]) else {"select_n", *_ABSORBING}
        reached, cleaned = {program.results[index]}, set[Atom]()
        for op in program.ops:
            if not reached.isdisjoint(op.inputs):
                made = [value for value in op.outputs if ops.is_float(value)]
                reached.update(made)
                if not cleaned.isdisjoint(op.inputs) or any(ops.primitive(i) in cleaning for i in all_ops([op])):
                    cleaned.update(made)
        return not cleaned.isdisjoint(finite)

    used = {atom for op in program.ops for atom in op.inputs}
    return [index for index in bad if program.results[index] not in used or not is_cleaned(index)]


def explain(
    program: Program,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    bad: Sequence[int],
    file: str,
    budget: Budget,
    first_row: int = 0,
) -> Iterator[tuple[list[int], Note | Fault | None]]:
    """Groups of bad outputs, each with its note, or with a fault that is `compiled only`, or None if it was written."""
    left = list(bad)
    for _ in range(_MAX_NOTES):
        budget.check_memory(2 * sum(math.prod(program.outputs[index].shape) for index in left))
        masks = [origin.not_finite(data) if index in left else None for index, data in enumerate(outputs)]
        search = origin.NanSearch(budget, dict(zip(program.results, outputs, strict=True)))
        of_inputs = search.follow(program, inputs, masks, BodyRun(first_row=first_row))
        fault, results = _first(program, search.trail), {program.outputs[index]: outputs[index] for index in left}
        if (given := _nan_input(program, inputs, of_inputs, search.trail, results, fault)) is not None:
            fault = None
        if given is None and fault is None:
            has_nan = any(has(np.isnan, outputs[index]) for index in left)
            if has_nan and not search.trail.faults and all(mask is None for mask in of_inputs):
                raise StoppedShort("it could not be followed through a loop or a ref")
            break
        if fault is None:
            start: Sequence[Atom] = [program.inputs[given or 0]]
        else:
            start = program.ops[fault.place.op_id[0]].outputs if fault.place.op_id else program.results
        group = [index for index in left if program.results[index] in _downstream(program, start)] or left
        left = [index for index in left if index not in group]
        said = describe_outputs([program.outputs[i].name for i in group], [outputs[i] for i in group])
        if fault is None:
            yield group, came_in(program, given or 0, inputs[given or 0], said, file)
        elif fault.cause == "compiled only":
            yield group, fault
        else:
            pairs = zip(program.inputs, of_inputs, strict=True)
            infinite = [value.name for value, mask in pairs if mask is not None]
            yield group, _begins(program, fault, search.trail, said, infinite, file)
        if not left:
            return
    yield left, None


def explain_wrap(
    program: Program,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    bad: Sequence[int],
    file: str,
    budget: Budget,
    first_row: int = 0,
) -> Note | None:
    """The note on the first wrapped integer that the bad elements come from, or with none, that any output does."""
    masks: list[Mask] = [
        (origin.not_finite(data) if index in bad else None) if bad else dependence.everything(value.shape)
        for index, (value, data) in enumerate(zip(program.outputs, outputs, strict=True))
    ]
    search = origin.WrapSearch(budget)
    search.follow(program, inputs, masks, BodyRun(first_row=first_row))
    if (fault := _first(program, search.trail)) is None:
        return None
    op, outermost = op_at(program.ops, fault.place.op_id), program.ops[fault.place.op_id[0]]
    reached = _downstream(program, outermost.outputs)
    group = [i for i, atom in enumerate(program.results) if atom in reached and masks[i] is not None]
    names = [program.outputs[index].name for index in group]
    kind = "an integer overflow" if ops.is_signed(op.outputs[0]) else "an overflow"
    said = f"{listed(names)} {'comes' if len(names) == 1 else 'come'} from {kind}"
    said = describe_outputs(names, [outputs[index] for index in group]) if bad else said
    witness, what = _witness(op, fault), _WRAPS_AROUND
    if ops.primitive(op) == "convert_element_type":
        witness = f"a cast of {witness.partition(' = ')[2]}"
        what = _CAST.format("is clamped" if wraps.is_clamping(op) else "wraps around")
    fields = {
        "where": where(op.source, op, fault.place.steps),
        "witness": witness,
        "dtype": str(op.dtype),
        "what": what,
    }
    return at(WRAPS, op.source, outermost, file, outputs=said, trap="wrap", **fields, **_facts(op, fault))


def has_written_infinity(program: Program, inputs: Sequence[Any]) -> bool:
    constants = [atom.data for op in all_ops(program.ops) for atom in op.inputs if isinstance(atom, Constant)]
    given = (data for data in inputs if not arrays.is_abstract(data) and not arrays.is_deleted(data))
    return any(not is_finite(data) for data in itertools.chain(constants, given))


def _first(program: Program, trail: Trail) -> Fault | None:
    """An infinity that was computed is blamed before the NaN that it led to. A NaN that was only put in is no fault."""
    for causes in (("computed", "compiled only"), ("from infinities", "written")):
        faults = [fault for fault in trail.faults if fault.cause in causes and not _is_masked_row(program, fault)]
        if faults := [fault for fault in faults if fault.cause != "written" or trail.computes_with_nan]:
            return min(faults, key=lambda fault: fault.place.order)
    return None


def _is_masked_row(program: Program, fault: Fault) -> bool:
    """Whether `logsumexp` only passes on the -inf of a row that is all masked, which it does by taking log(0)."""
    op = op_at(program.ops, fault.place.op_id) if fault.cause == "computed" else None
    is_ours = op is not None and ops.primitive(op) == "log" and ops.function_called(op) == "logsumexp"
    return is_ours and fault.result[fault.index] == -np.inf


def _nan_input(
    program: Program,
    inputs: Sequence[Any],
    masks: Sequence[Mask],
    trail: Trail,
    bad: Mapping[Value, Any],
    fault: Fault | None,
) -> int | None:
    """The input whose NaN is to blame for the `bad` outputs. Padding is blamed only if nothing else is."""
    padded = []
    for index, (value, data, mask) in enumerate(zip(program.inputs, inputs, masks, strict=True)):
        if mask is None or not np.isnan(read(data)[mask]).any():
            continue
        if not trail.primitives.isdisjoint(_FILLING) and any(_fills(*pair, value, data) for pair in bad.items()):
            padded.append(index)
        # An input with no name is one that the cell wrote, as in `jnp.array([1.0, jnp.nan])`.
        elif trail.computes_with_nan or not value.name.startswith("<"):
            return index
    return padded[0] if padded and trail.computes_with_nan and fault is None else None


def _fills(output: Value, new: Any, given: Value, old: Any) -> bool:
    """Whether an output is a later state of an input, or one with fewer NaN."""
    if (output.shape, output.dtype) != (given.shape, given.dtype):
        return False
    return output.name == given.name or np.isnan(read(new)).sum() < np.isnan(read(old)).sum()


def _downstream(program: Program, atoms: Sequence[Atom]) -> set[Atom]:
    reached = set(atoms)
    for op in program.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def came_in(program: Program, index: int, data: Any, outputs: str, file: str) -> Note:
    value, nans = program.inputs[index], np.asarray(np.isnan(read(data)))
    line = next((line_in(op.traceback, file) for op in program.ops if value in op.inputs), None)
    first = f", the first at {list(origin.first_index(nans))}" if nans.ndim else ""
    first += _no_infinity(value.dtype)
    return CAME_IN.at(line, outputs=outputs, name=value.name, count=int(nans.sum()), size=nans.size, first=first)


def _begins(program: Program, fault: Fault, trail: Trail, outputs: str, infinite: Sequence[str], file: str) -> Note:
    op, outermost = op_at(program.ops, fault.place.op_id), program.ops[fault.place.op_id[0]]
    own = fault.function.ops[fault.place.op_id[-1]]
    is_infinity = _stands_for_infinity(op, fault)
    evidence = traps.Evidence(
        primitive=ops.primitive(op),
        operands=_elements(op, fault),
        dtype=fault.result.dtype,
        is_nan=bool(np.isnan(fault.result[fault.index])) and not is_infinity,
        text="" if op.source is None else op.source.text,
        function=ops.function_called(op),
        before=[near.name for near in origin.upstream(fault.function, own.inputs, 4) if near.name not in ops.MOVING],
        after=trail.primitives,
        in_gradient="jvp" in op.name_stack.transforms,
        in_loop=bool(fault.place.steps),
        is_masked_gradient=trail.is_masked_gradient,
        is_from_infinities=fault.cause == "from infinities",
    )
    witness, trap = _witness(op, fault), traps.recognise(evidence)
    if fault.cause == "written":
        witness, trap = f"{op.name} is given a NaN as a constant{_no_infinity(fault.result.dtype)}", None
    elif is_infinity:
        witness += f", since {fault.result.dtype} has no infinity"
    elif fault.cause == "from infinities" and infinite:
        witness += f"; the infinity came in with {units.listing(list(infinite))}"
    place = where(op.source, op, fault.place.steps) + _repetition(program, fault)
    fix = {"fix": "" if trap is None else f". {trap.advice(evidence)}", "trap": trap and trap.name}
    return at(
        BEGINS, op.source, outermost, file, outputs=outputs, where=place, witness=witness, **fix, **_facts(op, fault)
    )


def _stands_for_infinity(op: Op, fault: Fault) -> bool:
    """Whether a NaN is an overflow in a dtype that has no infinity, such as float8_e4m3fn."""
    if ops.can_hold(fault.result.dtype, np.inf) or op.is_call or fault.cause == "written":
        return False
    pairs = zip(op.inputs, fault.operands, strict=True)
    operands = [read(data).astype(np.float32) if ops.is_float(atom) else data for atom, data in pairs]
    wide = read(ops.run_retyped(op, operands, lambda _: np.dtype(np.float32))[0])
    return abs(wide[fault.index]) > float(jnp.finfo(fault.result.dtype).max)


def _no_infinity(dtype: Any) -> str:
    """For a NaN that was made before the op ran, what else it may be."""
    return "" if ops.can_hold(dtype, np.inf) else f" (as a number over {float(jnp.finfo(dtype).max):g} is in {dtype})"


def _facts(op: Op, fault: Fault) -> dict[str, Any]:
    return {
        "op": op.name,
        "op_id": fault.place.op_id,
        "index": fault.whole_index,
        "steps": tuple(step for _, step in fault.place.steps),
    }


def _elements(op: Op, fault: Fault) -> list[Any]:
    if ops.primitive(op) not in ops.ELEMENTWISE:
        return []
    return [ops.element(data, fault.result.shape, fault.index) for data in fault.operands]


def _witness(op: Op, fault: Fault) -> str:
    """The op's operands and result at one bad index."""
    result, index = fault.result[fault.index], f" at index {list(fault.whole_index)}" if fault.index else ""
    if elements := _elements(op, fault):
        return ops.equation(op, elements, result) + index
    given = [
        read(data)
        for position, (atom, data) in enumerate(zip(op.inputs, fault.operands, strict=True))
        if (ops.is_float(atom) or ops.is_signed(atom)) and (position != 1 or not op.name.startswith("scatter"))
    ]
    if (
        ops.primitive(op) == "cholesky"
        and (matrix := given[0][fault.index[:-2]]).size <= 1000**2
        and np.isfinite(matrix).all()
    ):
        smallest = np.linalg.eigvalsh(matrix.astype(ops.wide_dtype(matrix.dtype)))[0]
        return f"cholesky gives NaN{index}, for a matrix whose smallest eigenvalue is {ops.number(smallest)}"
    real = [data.real.astype(np.float64) for data in given if data.size]
    ranges = [" to ".join(dict.fromkeys(map(ops.number, (data.min(), data.max())))) for data in real]
    return f"{op.name} gives {ops.number(result)}{index}" + (
        f", from values of {' and '.join(ranges[:2])}" if ranges else ""
    )


def _repetition(program: Program, fault: Fault) -> str:
    """Which round it was of a Python loop, as over a model's layers, if the line ran several times."""
    for depth in range(len(fault.place.op_id), 0, -2):
        op_id = fault.place.op_id[:depth]
        siblings = program.ops if depth == 1 else op_at(program.ops, op_id[:-2]).operator.bodies[op_id[-2]].ops
        own = siblings[op_id[-1]]
        if own.source is None or own.traceback is None or "transpose" in own.name_stack.transforms:
            continue
        frames = own.traceback.raw_frames()
        is_same = [
            op.source == own.source
            and op.name_stack.transforms == own.name_stack.transforms
            and op.traceback is not None
            and op.traceback.raw_frames() == frames
            for op in siblings
        ]
        starts = [index for index, same in enumerate(is_same) if same and (index == 0 or not is_same[index - 1])]
        if len(starts) > 1 and len({siblings[index].operator.digest for index in starts}) == 1:
            return f", in round {sum(start <= op_id[-1] for start in starts) - 1} (from 0) of {len(starts)}"
    return ""
