"""Calling what the workbench compiled, against `jax.jit`.

A warm `tz.jit` call pays for counting the hit, and for reading the settings that JAX's dispatcher ignores.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import tenzr_lab as tz
from benchmarks.harness import REFERENCE, Notebook, Result, interleaved, versus


def _repeated(fn: Callable[..., Any], args: tuple[Any, ...], number: int) -> Callable[[], None]:
    def work() -> None:
        for _ in range(number):
            result = fn(*args)
        jax.block_until_ready(result)

    return work


def run(nb: Notebook) -> Iterator[Result]:
    nb.run("%%tenzr -q --no-time -o report\n" + REFERENCE)
    variables, executable = nb.variables, nb.variables["report"].executable
    inputs = tuple(eval(value.name, variables) for value in executable.inputs)
    jitted, args = jax.jit(variables["gradient"]), (variables["params"], variables["tokens"])
    ours, theirs = interleaved(
        lambda: [jax.block_until_ready(executable(*inputs)) for _ in range(20)],
        lambda: [jax.block_until_ready(jitted(*args)) for _ in range(20)],
        rounds=41,
    )
    yield Result(
        "The compiled record / jax.jit of the function", ours / theirs, 1.1, detail=versus(ours / 20, theirs / 20)
    )

    def double(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf * 2, tree)

    program = tz.trace(double, jnp.ones(8))
    (hits,) = interleaved(_repeated(tz.compile, (program,), 200), rounds=31)
    yield Result("A hit of tz.compile in memory", hits / 200 * 1e6, None, " µs")

    for title, tree, number in (("one array", jnp.ones(8), 2000), ("100 leaves", [jnp.ones(8)] * 100, 100)):
        pair = (_repeated(jit(double), (tree,), number) for jit in (tz.jit, jax.jit))
        ours, theirs = (total / number for total in interleaved(*pair, rounds=31))
        yield Result(f"Warm tz.jit call / jax.jit: {title}", ours / theirs, None, detail=versus(ours, theirs))
