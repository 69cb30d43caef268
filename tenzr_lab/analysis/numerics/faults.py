"""The notes on NaN, infinities and wrapped integers: which outputs to explain, what to blame, and in what words."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tenzr_lab import units
from tenzr_lab.analysis.numerics import dataflow, dependence, nan_search, ops, traps, wrap_search, wraps
from tenzr_lab.analysis.numerics.agreement import has, is_finite, read, widened
from tenzr_lab.analysis.numerics.backward import BodyRun, Fault, Trail
from tenzr_lab.analysis.numerics.budget import Budget
from tenzr_lab.analysis.numerics.dependence import Mask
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
NOT_SEARCHED = Wording("numerics", "{outputs}. The search for where that begins stopped short, since {why}")
WRAPS = Wording("numerics", "{outputs}. It begins at {where}: {witness}, which does not fit {dtype} and {what}")
_WRAPS_AROUND = (
    "wraps around. Compute it in floats, as in 2.0 ** n, or in a wider integer type (int64 needs jax_enable_x64)"
)
_CAST = "{}. Scale the values into its range first, or cast to a wider dtype"

_MAX_NOTES = 3
# Primitives that can fill in part of an array of NaN padding.
_FILLING = frozenset({"scatter", "dynamic_update_slice", "select_n", "concatenate"})
# Primitives that can take an infinity to a finite number on purpose.
_ABSORBING = frozenset({"exp", "div", "max", "min", "reduce_max", "reduce_min", "logistic", "tanh", "clamp"})


@dataclasses.dataclass(frozen=True)
class Evaluated:
    """A program with the arrays that it took and gave. An output that is gone is None."""

    program: Program
    file: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    first_row: int = dataclasses.field(default=0, kw_only=True)
    """The first row of the window, if the arrays are a window onto larger ones."""

    def names(self, indices: Iterable[int]) -> list[str]:
        return [self.program.outputs[index].name for index in indices]

    def describe(self, bad: Sequence[int]) -> str:
        """The start of a note on these outputs, such as `g has NaN`."""
        tests = {"NaN": np.isnan, "infinity": np.isinf}
        kinds = [kind for kind, test in tests.items() if any(has(test, self.outputs[index]) for index in bad)]
        verb, joint = ("has", " and ") if len(bad) == 1 else ("have", " or ")
        return f"{_listed(self.names(bad))} {verb} {joint.join(kinds)}"

    def maker_of(self, output: int) -> Op | None:
        return dataflow.maker(self.program, self.program.results[output])

    def line_of(self, output: int) -> int | None:
        return None if (op := self.maker_of(output)) is None else line_in(op.traceback, self.file)


def is_on_nan(note: Note) -> bool:
    """Whether a note begins with `Evaluated.describe`, and is not about a wrapped integer."""
    said = str(note.fields.get("outputs", "")) if note.kind == "numerics" and note.fields.get("trap") != "wrap" else ""
    return said.endswith(("NaN", "infinity"))


def _listed(names: Sequence[str]) -> str:
    """Outputs' names for a note. One that the cell only showed is called `<line 3>` in the program."""
    return units.listing([f"the result of {name[1:-1]}" if name.startswith("<") else name for name in names])


def where(source: Source | None, op: Op, steps: Sequence[tuple[str, int]] = ()) -> str:
    """An op's place in a note, such as `energy, line 3 (length = jnp.sqrt(squares)), in a gradient`."""
    said = [f"the op {op.name}" if source is None else f"{source} ({units.clip(source.text, 70)})"]
    if "jvp" in (transforms := op.name_stack.transforms):
        said.append("in the backward pass of a gradient" if "transpose" in transforms else "in a gradient")
    if steps:
        said.append(f"at {' in '.join(f'step {step} of the {loop}' for loop, step in reversed(steps))} (from 0)")
    return ", ".join(said)


def at(wording: Wording, blamed: Source | None, outermost: Op, file: str, /, **fields: Any) -> Note:
    """A note that blames a line, which may be in a helper. `outermost` is the program's top-level op around it."""
    line = blamed.line if blamed is not None and blamed.file == file else line_in(outermost.traceback, file)
    return wording.at(line, None if blamed is None else blamed.text, **fields)


def to_explain(program: Program, bad: Mapping[int, Any]) -> list[int]:
    """The indices of the bad outputs, except those that the cell goes on to clean, as with `where` or `nanmean`."""
    finite = {atom for index, atom in enumerate(program.results) if index not in bad and ops.is_float(atom)}

    def is_cleaned(index: int) -> bool:
        cleaning = {"select_n"} if has(np.isnan, bad[index]) else {"select_n", *_ABSORBING}
        reached, cleaned = {program.results[index]}, set[Atom]()
        for op in program.ops:
            if not reached.isdisjoint(op.inputs):
                made = [value for value in op.outputs if ops.is_float(value)]
                reached.update(made)
                if not cleaned.isdisjoint(op.inputs) or any(i.primitive in cleaning for i in all_ops([op])):
                    cleaned.update(made)
        return not cleaned.isdisjoint(finite)

    used = {atom for op in program.ops for atom in op.inputs}
    return [index for index in bad if program.results[index] not in used or not is_cleaned(index)]


def explain(run: Evaluated, bad: Sequence[int], budget: Budget) -> Iterator[tuple[list[int], Note | Fault | None]]:
    """The bad outputs in groups with one origin each.

    A group comes with its note, or with a fault that is `compiled only`, or with None if the user wrote its values.
    """
    program, left = run.program, list(bad)
    for _ in range(_MAX_NOTES):
        if not left:
            return
        budget.check_memory(2 * sum(math.prod(program.outputs[index].shape) for index in left))
        search = nan_search.NanSearch(budget, dict(zip(program.results, run.outputs, strict=True)))
        of_inputs = search.follow(program, run.inputs, _masks(run, left), BodyRun(first_row=run.first_row))
        trail = search.trail
        fault = _first_fault(program, trail)
        cause: Note | Fault
        if (given := _nan_input(run, left, of_inputs, trail, fault)) is not None:
            group = _reached(program, [program.inputs[given]], left) or left
            cause = came_in(run, given, run.describe(group))
        elif fault is not None:
            start = program.ops[fault.place.op_id[0]].outputs if fault.place.op_id else program.results
            group = _reached(program, start, left) or left
            cause = fault if fault.cause == "compiled only" else _begins(run, group, fault, trail, of_inputs)
        else:
            has_nan = any(has(np.isnan, run.outputs[index]) for index in left)
            if has_nan and not trail.faults and all(mask is None for mask in of_inputs):
                raise StoppedShort("it could not be followed through a loop or a ref")
            break
        yield group, cause
        left = [index for index in left if index not in group]
    yield left, None


def explain_wrap(run: Evaluated, bad: Sequence[int], budget: Budget) -> Note | None:
    """The note on the first wrap behind the bad elements of these outputs. With none given, behind any output."""
    program, search = run.program, wrap_search.WrapSearch(budget)
    masks = _masks(run, bad) if bad else [dependence.everything(value.shape) for value in program.outputs]
    search.follow(program, run.inputs, masks, BodyRun(first_row=run.first_row))
    if (fault := _first_fault(program, search.trail)) is None:
        return None
    op, outermost = op_at(program.ops, fault.place.op_id), program.ops[fault.place.op_id[0]]
    group = _reached(program, outermost.outputs, bad or range(len(program.outputs)))
    if bad:
        said = run.describe(group)
    else:
        kind = "an integer overflow" if ops.is_signed(op.outputs[0]) else "an overflow"
        said = f"{_listed(run.names(group))} {'comes' if len(group) == 1 else 'come'} from {kind}"
    witness, what = _witness(op, fault), _WRAPS_AROUND
    if op.primitive == "convert_element_type":
        witness = f"a cast of {witness.partition(' = ')[2]}"
        what = _CAST.format("is clamped" if wraps.is_clamping(op) else "wraps around")
    fields = {"where": where(op.source, op, fault.place.steps), "witness": witness, "dtype": str(op.dtype)}
    return _note(WRAPS, run, op, fault, outputs=said, trap="wrap", what=what, **fields)


def not_searched(run: Evaluated, why: str, bad: Sequence[int] | None = None) -> list[Note]:
    """The note on bad outputs whose origin is not known, by default all that are not finite."""
    if bad is None:
        bad = to_explain(run.program, {i: data for i, data in enumerate(run.outputs) if not is_finite(data)})
    if not bad:
        return []
    said = run.describe(bad)
    if said.endswith(("has infinity", "have infinity")) and has_written_infinity(run.program, run.inputs):
        return []  # It is likely to be a mask.
    return [NOT_SEARCHED.at(run.line_of(bad[0]), outputs=said, why=why)]


def _masks(run: Evaluated, bad: Sequence[int]) -> Sequence[Mask]:
    return [nan_search.not_finite(data) if index in bad else None for index, data in enumerate(run.outputs)]


def _reached(program: Program, atoms: Sequence[Atom], outputs: Iterable[int]) -> list[int]:
    """The outputs, among the given ones, that are computed from the atoms."""
    reached = dataflow.downstream(program, atoms)
    return [index for index in outputs if program.results[index] in reached]


def has_written_infinity(program: Program, inputs: Sequence[Any]) -> bool:
    """Whether any constant or input is not finite, as a mask of `-inf` is."""
    constants = [atom.data for op in all_ops(program.ops) for atom in op.inputs if isinstance(atom, Constant)]
    given = (data for data in inputs if not arrays.is_abstract(data) and not arrays.is_deleted(data))
    return any(not is_finite(data) for data in itertools.chain(constants, given))


def _first_fault(program: Program, trail: Trail) -> Fault | None:
    """The fault to blame. A computed infinity comes before the NaN that it led to. A NaN only put in is no fault."""
    for causes in (("computed", "compiled only"), ("from infinities", "written")):
        faults = [fault for fault in trail.faults if fault.cause in causes and not _is_masked_row(program, fault)]
        if faults := [fault for fault in faults if fault.cause != "written" or trail.computes_with_nan]:
            return min(faults, key=lambda fault: fault.place.order)
    return None


def _is_masked_row(program: Program, fault: Fault) -> bool:
    """Whether `logsumexp` only passes on the -inf of a row that is all masked, which it does by taking log(0)."""
    op = op_at(program.ops, fault.place.op_id) if fault.cause == "computed" else None
    is_ours = op is not None and op.primitive == "log" and ops.function_called(op) == "logsumexp"
    return is_ours and fault.result[fault.index] == -np.inf


def _nan_input(
    run: Evaluated, bad: Sequence[int], masks: Sequence[Mask], trail: Trail, fault: Fault | None
) -> int | None:
    """The input whose NaN is to blame for the `bad` outputs. Padding is blamed only if nothing else is."""
    padded, results = [], [(run.program.outputs[index], run.outputs[index]) for index in bad]
    for index, (value, data, mask) in enumerate(zip(run.program.inputs, run.inputs, masks, strict=True)):
        if mask is None or not np.isnan(read(data)[mask]).any():
            continue
        if not trail.primitives.isdisjoint(_FILLING) and any(_fills(*pair, value, data) for pair in results):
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


def came_in(run: Evaluated, index: int, outputs: str) -> Note:
    """The note that blames the input with this index. `outputs` describes the outputs that its NaN spoils."""
    value, nans = run.program.inputs[index], np.asarray(np.isnan(read(run.inputs[index])))
    line = next((line_in(op.traceback, run.file) for op in run.program.ops if value in op.inputs), None)
    first = f", the first at {list(dependence.first_index(nans))}" if nans.ndim else ""
    first += _no_infinity(value.dtype)
    return CAME_IN.at(line, outputs=outputs, name=value.name, count=int(nans.sum()), size=nans.size, first=first)


def _begins(run: Evaluated, group: Sequence[int], fault: Fault, trail: Trail, of_inputs: Sequence[Mask]) -> Note:
    """The note that blames an op for a group of outputs. `of_inputs` masks the bad inputs that reach them."""
    program = run.program
    op = op_at(program.ops, fault.place.op_id)
    infinite = [value.name for value, mask in zip(program.inputs, of_inputs, strict=True) if mask is not None]
    own = fault.function.ops[fault.place.op_id[-1]]
    before = dataflow.upstream(fault.function, own.inputs, 4)
    is_infinity = _stands_for_infinity(op, fault)
    evidence = traps.Evidence(
        primitive=op.primitive,
        operands=_elements(op, fault),
        dtype=fault.result.dtype,
        is_nan=bool(np.isnan(fault.result[fault.index])) and not is_infinity,
        text="" if op.source is None else op.source.text,
        function=ops.function_called(op),
        before=[near.name for near in before if near.name not in ops.MOVING],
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
        witness += f"; the infinity came in with {units.listing(infinite)}"
    place = where(op.source, op, fault.place.steps) + _repetition(program, fault)
    fix = {"fix": "" if trap is None else f". {trap.advice(evidence)}", "trap": trap and trap.name}
    return _note(BEGINS, run, op, fault, outputs=run.describe(group), where=place, witness=witness, **fix)


def _stands_for_infinity(op: Op, fault: Fault) -> bool:
    """Whether a NaN is an overflow in a dtype that has no infinity, such as float8_e4m3fn."""
    if ops.can_hold(fault.result.dtype, np.inf) or op.is_call or fault.cause == "written":
        return False
    pairs = zip(op.inputs, fault.operands, strict=True)
    operands = [read(data).astype(np.float32) if ops.is_float(atom) else data for atom, data in pairs]
    wide = read(ops.run_retyped(op, operands, lambda _: np.dtype(np.float32))[0])
    return abs(wide[fault.index]) > float(jnp.finfo(fault.result.dtype).max)


def _no_infinity(dtype: Any) -> str:
    """For a dtype that has no infinity, the remark that its NaN may be an overflow."""
    return "" if ops.can_hold(dtype, np.inf) else f" (as a number over {float(jnp.finfo(dtype).max):g} is in {dtype})"


def _note(wording: Wording, run: Evaluated, op: Op, fault: Fault, /, **fields: Any) -> Note:
    """The note on a fault at `op`, with the fields that locate it."""
    op_id, steps = fault.place.op_id, tuple(step for _, step in fault.place.steps)
    fields |= {"op": op.name, "op_id": op_id, "index": fault.whole_index, "steps": steps}
    return at(wording, op.source, run.program.ops[op_id[0]], run.file, **fields)


def _elements(op: Op, fault: Fault) -> list[Any]:
    if op.primitive not in ops.ELEMENTWISE:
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
    matrix = given[0][fault.index[:-2]] if op.primitive == "cholesky" else None
    if matrix is not None and matrix.size <= 1000**2 and np.isfinite(matrix).all():
        smallest = np.linalg.eigvalsh(widened(matrix))[0]
        return f"cholesky gives NaN{index}, for a matrix whose smallest eigenvalue is {ops.number(smallest)}"
    real = [data.real.astype(np.float64) for data in given if data.size]
    ranges = [" to ".join(dict.fromkeys(map(ops.number, (data.min(), data.max())))) for data in real]
    origin = f", from values of {' and '.join(ranges[:2])}" if ranges else ""
    return f"{op.name} gives {ops.number(result)}{index}{origin}"


def _repetition(program: Program, fault: Fault) -> str:
    """The words on which round of a Python loop it was, as over a model's layers, if the line ran several times."""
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
