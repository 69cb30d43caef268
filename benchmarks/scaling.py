"""What ten times the ops, leaves or loop steps cost each step of a report, in time and in Python's peak memory.

The runs that count are hits, so XLA's compiles are left out. All else that a hit would reuse is forgotten before each.
"""

import collections
import contextlib
import functools
import gc
import pkgutil
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks.harness import Notebook, Result
from tenzr_lab import memos
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.views import graph

FLAGS = "%%tenzr --no-time --compile-budget off --budget 100ms --max-ops 10000 --show profile,memory,numerics\n"
NAN = "\nbad = jnp.log(-1 - y * y)"
# For each way to grow: the smaller size, the set-up and the cell. Each ends in a NaN, which is then searched for.
CELLS: dict[str, tuple[int, Callable[[int], str], Callable[[int], str]]] = {
    "ops": (20, lambda n: "w = normal((8, 8))", lambda n: "y = w" + "\ny = jnp.tanh(y @ w)" * n + NAN),
    "leaves": (
        20,
        lambda n: f"tree = [normal((8,)) for _ in range({n})]",
        lambda n: "grown = jax.tree.map(jnp.tanh, tree)\ny = grown[-1]" + NAN,
    ),
    "steps": (
        300,
        lambda n: "w, turn = normal((8, 8)), jax.jit(lambda v: jnp.tanh(v @ w))",
        lambda n: f"y = w\nfor _ in range({n}):\n    y = turn(y)\ny = jax.lax.scan(body, y, length={n})[0]" + NAN,
    ),
}
STEPS = {
    "recording and parts": ("notebook.cell:CellBody.run", "capture.outputs:finish"),
    "account": ("pipeline.accounting:Meter.settle", "pipeline.accounting:Meter.close"),
    "comparison and NaN search": ("analysis.numerics.checks:compare",),
    "lost digits": ("analysis.numerics.losses:lost_digits",),
    "advice": ("advice.search:advise",),
    "hotspots": ("analysis.costs.profile:measure",),
    "memory": ("analysis.costs.memory:analyse",),
    "explorer and other views": ("views.render:as_html",),
}
ROUNDS = 3


def _measured(nb: Notebook, cell: str, *, is_memory: bool) -> dict[str, float]:
    """Each step's seconds, or the bytes that it had allocated at its peak."""
    found: dict[str, float] = collections.defaultdict(float)

    def wrapped(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def measure(*args: Any, **kwargs: Any) -> Any:
            tracemalloc.reset_peak()
            before, start = tracemalloc.get_traced_memory()[0], time.perf_counter()
            result = function(*args, **kwargs)
            found[step] += tracemalloc.get_traced_memory()[1] - before if is_memory else time.perf_counter() - start
            return result

        return measure

    for forget in (
        memos.clear_tables,
        hlo.parse_once.cache_clear,
        graph._svgs.cache_clear,
    ):
        forget()
    gc.collect()
    with contextlib.ExitStack() as stack:
        for step, functions in STEPS.items():
            for name in functions:
                original = pkgutil.resolve_name(f"tenzr_lab.{name}")
                stack.enter_context(mock.patch(f"tenzr_lab.{name.replace(':', '.')}", wrapped(step, original)))
        gc.disable()  # A full collection costs what the whole process holds, and would land on any one step.
        stack.callback(gc.enable)
        if is_memory:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        assert "HIT" in nb.run(cell)
    assert found.keys() == STEPS.keys(), found.keys()
    return found


def _figures(nb: Notebook, setup: str, cell: str) -> dict[tuple[str, str], float]:
    nb.run(setup)
    nb.run(FLAGS + cell)
    rounds = [_measured(nb, FLAGS + cell, is_memory=False) for _ in range(ROUNDS)]
    peaks = _measured(nb, FLAGS + cell, is_memory=True)
    times = {(step, "time"): statistics.median(found[step] for found in rounds) for step in STEPS}
    return times | {(step, "memory"): peaks[step] for step in STEPS}


def run(nb: Notebook) -> Iterator[Result]:
    nb.run("def body(v, _):\n    return jnp.tanh(v @ w), None")
    ratios: dict[tuple[str, str], dict[str, float]] = collections.defaultdict(dict)
    for way, (size, setup, cell) in CELLS.items():
        small, large = (_figures(nb, setup(n), cell(n)) for n in (size, 10 * size))
        for key in small:
            ratios[key][way] = large[key] / small[key]
    for (step, what), by_way in sorted(ratios.items(), key=lambda item: item[0][1] == "memory"):
        detail = ", ".join(f"{way} {ratio:.1f}×" for way, ratio in by_way.items())
        yield Result(f"Ten times the size, {what}: {step}", max(by_way.values()), 12, detail=detail)
