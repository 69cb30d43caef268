"""Running a program op by op through the cache's eager domain: one executable per distinct op."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tenzr_lab.analysis.opbyop import OpLookup
from tenzr_lab.cache.cache import Cache
from tenzr_lab.cache.lookup import Request, find_or_compile
from tenzr_lab.compat import arrays
from tenzr_lab.compilers.protocol import Compiler
from tenzr_lab.program.evaluate import Evaluator
from tenzr_lab.program.ir import Op, Value
from tenzr_lab.program.program import Program, assemble


def run(program: Program, inputs: Sequence[Any], compiler: Compiler, cache: Cache) -> tuple[list[Any], list[OpLookup]]:
    """The program's outputs, and what the cache did for each op."""
    lookups = []

    def apply(op: Op, operands: list[Any]) -> Sequence[Any]:
        single = _alone(op, operands, program)
        entry, lookup = find_or_compile(cache, Request(single, compiler, {}, op.name, op.name, "eager"))
        seconds = 0.0 if lookup.hit else entry.executable.compile_seconds
        lookups.append(OpLookup(op, entry.key, lookup.hit, seconds))
        return entry.executable.compiled.run(*operands)

    return Evaluator(program.inputs, program.ops, program.results).run(inputs, apply), lookups


def _alone(op: Op, operands: Sequence[Any], program: Program) -> Program:
    """A program of one op. Its constants become inputs, so that `x * 2` and `x * 3` share it, as in eager JAX."""
    pairs = enumerate(zip(op.inputs, operands, strict=True))
    inputs = [Value(f"arg{index}", atom.aval, arrays.placement(data)) for index, (atom, data) in pairs]
    outputs = [(f"result{index}", value) for index, value in enumerate(op.outputs)]
    alone = dataclasses.replace(op, inputs=tuple(inputs))
    return assemble({value: value for value in inputs}, [alone], outputs, program.settings)
