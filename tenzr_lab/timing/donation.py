"""Timing code that donates its inputs, and so updates them in place. Only private copies are ever donated."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tenzr_lab.compat import arrays, jaxprs
from tenzr_lab.program.ir import Atom, Step
from tenzr_lab.timing.measure import Task, wait


def donated_operands(steps: Sequence[Step]) -> set[Atom]:
    """The operands that the recorded calls donated when they ran."""
    return {
        atom
        for step in steps
        if step.call.donated_before
        for atom, was_donated in zip(step.inputs[::-1], step.call.donated_before[::-1], strict=False)
        if was_donated
    }


def own_results(steps: Sequence[Step]) -> set[Atom]:
    """The results that surely have buffers of their own. The result of `device_put`, say, may share its operand's."""
    return {value for step in steps if step.call.primitive.name == "jit" for value in step.outputs}


def as_written(steps: Sequence[Step], copied: Collection[Atom]) -> list[Step]:
    """The steps with their donation restored, for each operand that is a copied input or has a buffer of its own."""
    safe = {*copied, *own_results(steps)}

    def restored(step: Step) -> Step:
        donated = donated_operands([step]) & safe
        if not donated:
            return step
        return step._replace(call=jaxprs.with_donation(step.call, [atom in donated for atom in step.inputs]))

    return [*map(restored, steps)]


def task(
    run: Callable[..., Sequence[Any]], inputs: Sequence[Any], donated: Collection[int], reusable: Collection[int]
) -> Task:
    """A task that gives `run` new arrays for the donated inputs of each call. Making them is not timed.

    Args:
        reusable: The outputs that may be the next call's inputs, as in a training loop. That saves a copy, which can
            take far longer than the call, but changes the values.
    """
    outputs: list[Any] = []
    ready: list[list[Any]] = []

    def kind(array: Any) -> object:
        return array.aval, array.sharding, arrays.placement(array)

    def prepare() -> None:
        spare = collections.defaultdict(list)
        for array in {id(outputs[index]): outputs[index] for index in reusable if outputs}.values():
            if arrays.is_device_array(array) and not array.is_deleted():
                spare[kind(array)].append(array)
        outputs.clear()
        given = list(inputs)
        for index in donated:
            alike = spare[kind(inputs[index])]
            given[index] = alike.pop(0) if alike else arrays.device_copy(inputs[index])
            wait(given[index])
        ready[:] = [given]

    def call() -> None:
        outputs.extend(run(*ready.pop()))
        wait(outputs)

    return Task(call, prepare=prepare)
