"""The peak memory of a run: the most that the cell's arrays and a compiled call's temporaries hold at once."""

import collections
import functools
from concurrent.futures import Future

from tenzr_lab.advice.guard import CompiledCall, Guard, OutOfBudget
from tenzr_lab.advice.verdicts import LEAST_SAVING
from tenzr_lab.compat import arrays, settings
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.errors import StoppedShort, TenzrError, first_line
from tenzr_lab.program.program import Program

_CALLS_COMPILED = 3  # Each costs a compile, so only the calls with the largest arrays are looked at.


def of_run(guard: Guard, choice: CompilerChoice, deadline: float) -> float:
    """The peak, in bytes, of the run that a guard has watched."""
    footprints = [(footprint(call, choice), call) for call in large_calls(guard)]
    if not all(waiting.wait_for(future, deadline, 0.0) for future, _ in footprints):
        raise OutOfBudget
    try:
        return max([guard.peak, *(future.result() + call.others_held for future, call in footprints)])
    except TenzrError as error:
        raise StoppedShort(f"it does not compile: {first_line(error)}") from None


def start_compiling(guard: Guard, choice: CompilerChoice) -> None:
    """Start the compiles that `of_run` will wait for."""
    for call in large_calls(guard):
        footprint(call, choice)


def large_calls(guard: Guard) -> list[CompiledCall]:
    """The calls that may hold much memory of which only the compiler knows."""
    least = LEAST_SAVING["memory"] / 100
    calls = [call for call in guard.calls.values() if call.program.op_count > 1 and call.largest > least]
    return sorted(calls, key=lambda call: -call.largest)[:_CALLS_COMPILED]


def footprint(call: CompiledCall, choice: CompilerChoice) -> Future[float]:
    """The bytes that one call needs. A compile cannot be stopped, so it runs on a thread that can be left behind."""
    if call.footprint is None:
        call.footprint = waiting.in_background(functools.partial(_bytes_needed, call.program, choice))
    return call.footprint


def _bytes_needed(program: Program, choice: CompilerChoice) -> float:
    with settings.without_recording(), settings.applied(program.settings):
        compiled = choice.compile(program)[1]
    if compiled.working_memory is None or compiled.shardings is not None:
        raise StoppedShort("the compiler does not say how much memory the code takes on one device")
    # A donated input shares the buffer of an output of its type.
    donated = collections.Counter(program.inputs[index].aval for index in program.convention.donated)
    shared = donated & collections.Counter(value.aval for value in program.outputs)
    inputs = sum(value.nbytes for value in program.inputs) - sum(map(arrays.nbytes, shared.elements()))
    return compiled.working_memory + inputs
