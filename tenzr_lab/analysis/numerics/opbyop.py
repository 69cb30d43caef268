"""Running a program op by op through the cache's eager domain, which has an executable per distinct op.

A jitted function is opened, so that its ops run one by one too.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tenzr_lab.analysis.numerics import agreement, checks, dataflow, ops
from tenzr_lab.analysis.part import Part, Values
from tenzr_lab.cache.lookup import Request, find_or_compile
from tenzr_lab.compat import arrays, settings
from tenzr_lab.errors import StoppedShort
from tenzr_lab.program.evaluate import evaluate, run
from tenzr_lab.program.ir import Op, OpId, Value, type_text
from tenzr_lab.program.program import Program, assemble

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("op", "operands", "line", "hits", "misses", "compile_s")


class OpLookup(NamedTuple):
    """The cache's lookup of one op, or of the whole program if `op` is None."""

    op: Op | None
    key: str
    hit: bool
    compile_seconds: float


@dataclasses.dataclass(frozen=True)
class OpByOp:
    """The lookups of one run, and whether its outputs agreed with the cell's."""

    lookups: Sequence[OpLookup]
    agrees: bool | None
    """None if the results differ and may be sensitive to rounding, or a loop did not end."""
    whole: OpLookup
    """The lookup of the whole program, for comparison."""

    def rows(self) -> list[dict[str, Any]]:
        """A row per distinct op, in order of first use."""
        rows: dict[str, dict[str, Any]] = {}
        for op, key, hit, seconds in self.lookups:
            assert op is not None
            operands = ", ".join(type_text(atom.aval) for atom in op.inputs)
            row = rows.setdefault(key, dict(zip(_COLUMNS, (op.name, operands, op.line, 0, 0, 0.0), strict=True)))
            row["hits" if hit else "misses"] += 1
            row["compile_s"] += seconds
        return list(rows.values())

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.rows(), columns=list(_COLUMNS))


def run_op_by_op(part: Part, values: Values) -> OpByOp:
    assert part.executable is not None and part.cache is not None
    program, lookups = part.program, []

    def look_up_and_run(op_id: OpId, op: Op, operands: list[Any]) -> Sequence[Any]:
        if not ops.has_only_arrays(op):  # An executable of its own cannot be given a ref.
            return run(op_id, op, operands)
        single = _isolated(program, op, [arrays.placement(data) for data in operands])
        request = Request(single, part.choice.compiler, {}, op.name, op.name, "eager")
        entry, lookup = find_or_compile(values.cache, request)
        lookups.append(OpLookup(op, entry.key, lookup.hit, 0.0 if lookup.hit else entry.executable.compile_seconds))
        # The cache's executable has no cap on the rounds of a loop.
        return run(op_id, op, operands) if op.operator.has_while else entry.executable.compiled.run(*operands)

    with settings.without_recording(), settings.applied(program.settings):
        agrees = None
        with contextlib.suppress(StoppedShort):
            results = evaluate(dataflow.flattened(program), values.record.inputs, look_up_and_run)
            pairs = enumerate(zip(checks.eager_results(values.record), results, strict=True))
            apart = {index: pair for index, pair in pairs if not agreement.difference(*pair).agrees}
            agrees = not checks.worse(program, values.record.inputs, apart)
    is_hit = part.cache.lookup.hit
    whole = OpLookup(None, part.cache.key, is_hit, 0.0 if is_hit else part.executable.compile_seconds)
    return OpByOp(lookups, agrees, whole)


def _isolated(program: Program, op: Op, placements: Sequence[Any]) -> Program:
    """A program of one op, whose operands are committed to these shardings or to None.

    Constants become inputs, so that `x * 2` and `x * 3` give the same program, as in eager JAX.
    """
    operands = enumerate(zip(op.inputs, placements, strict=True))
    inputs = tuple(Value(f"arg{index}", atom.aval, placement) for index, (atom, placement) in operands)
    outputs = [(f"result{index}", value) for index, value in enumerate(op.outputs)]
    alone = dataclasses.replace(op, inputs=inputs)
    return assemble({value: value for value in inputs}, [alone], outputs, program.settings)
