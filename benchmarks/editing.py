"""The edit-and-see loop: running a cell again under `%%tenzr`, with its report rendered.

Two thirds of a re-run's cost go while the cell runs: following arrays, looking for loops, and keeping the account. The
rest is matching the tape, comparing and rendering. With many leaves, JAX leaves its fast path under any trace, and
about every third run sets off a full garbage collection, which the median leaves out.
"""

import functools
from collections.abc import Callable, Iterator

from benchmarks.harness import REFERENCE, STEP, Notebook, Result, interleaved, versus
from tenzr_lab.compat import observing, sources

BY_HAND = """
lowered = jax.jit(lambda params, h: gradient(params, h)).lower(params, tokens)
print(lowered.as_text())
grads = jax.block_until_ready(lowered.compile()(params, tokens))
"""
SMALL = "y = tokens\nfor _ in range(5):\n    y = jnp.tanh(y) + tokens"
TRAINING = """
def layer_loss(p, h):
    return (forward([p], h) ** 2).mean()
step = jax.jit(lambda p, h: jax.tree.map(lambda w, g: w - 0.01 * g, p, jax.grad(layer_loss)(p, h)))
def fit(p, x):
    for _ in range(3000):
        p = step(p, x[:4])
    return jax.block_until_ready(p)
trivial_step = jax.jit(lambda w: w + 1)
def count(w):
    for _ in range(3000):
        w = trivial_step(w)
    return jax.block_until_ready(w)
"""
LOOPS = {
    "3,000 jitted steps of one layer, in a function": ("p = fit(params[0], tokens)", 1.1),
    "3,000 jitted steps that do next to nothing": ("w = count(tokens)", None),
}
LEAVES = "leaves = [normal((4,)) for _ in range(2000)]"
MAPPED = "doubled = jax.block_until_ready(jax.tree.map(lambda leaf: leaf * 2, leaves))"


class BareRecorder(list[object]):
    """Notes each call with its traceback, and does nothing with them. No recorder can cost less."""

    def starting(self, call: object, _: object) -> None:
        self.extend((call, sources.stack_traceback()))

    def executed(self, *_: object) -> None: ...

    def raised(self) -> None: ...

    def missed(self, *_: object) -> None: ...

    def read(self, *_: object) -> None: ...


def _rerun(nb: Notebook, cell: str, rounds: int, *others: Callable[[], object]) -> list[float]:
    """The seconds of a hit with its report, and those of the plain cell and of the others."""
    with_magic = f"%%tenzr --compile-budget off\n{cell}"
    found = interleaved(*(functools.partial(nb.run, text) for text in (with_magic, cell)), *others, rounds=rounds)
    assert "HIT" in nb.run(with_magic)
    return found


def _bare(nb: Notebook, cell: str) -> None:
    with observing.observing(BareRecorder()):
        nb.run(cell)


def _with_floor(nb: Notebook, title: str, cell: str, rounds: int, limit: float) -> Iterator[Result]:
    magic, plain, bare = _rerun(nb, cell, rounds, functools.partial(_bare, nb, cell))
    yield Result(f"{title} / plain", magic / plain, limit, detail=versus(magic, plain))
    yield Result("The same under a hook that only notes each call / plain", bare / plain, None)


def run(nb: Notebook) -> Iterator[Result]:
    yield from _with_floor(nb, "Re-run of the reference cell", REFERENCE, 41, 1.3)
    magic, hand = interleaved(lambda: nb.run("%%tenzr\n" + REFERENCE), lambda: nb.run(BY_HAND), rounds=5, warm=1)
    yield Result("By hand with jax.jit / re-run of the reference cell", hand / magic, None, detail=versus(hand, magic))
    magic, plain = _rerun(nb, STEP, 41)
    more = (magic - plain) * 1e3
    yield Result("Re-run of one jitted step − the plain cell", more, None, " ms", detail=versus(magic, plain))
    magic, plain = _rerun(nb, SMALL, 41)
    more = (magic - plain) * 1e3
    yield Result("Re-run of a 10-op cell − the plain cell", more, None, " ms", detail=versus(magic, plain))

    nb.run(TRAINING)
    for title, (cell, limit) in LOOPS.items():
        magic, plain = _rerun(nb, cell, 11)
        yield Result(f"{title} / plain", magic / plain, limit, detail=versus(magic, plain))

    nb.run(LEAVES)
    yield from _with_floor(nb, "A hit on a tree.map over 2,000 leaves", MAPPED, 11, 8)
    nb.run("del leaves, doubled")
