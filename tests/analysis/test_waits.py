"""The notes `overhead` and `timer`. Sleeps and slow programs keep each verdict far from its threshold."""

import pytest

from tests.support import need

SLOW = """
from timeit import default_timer as clock
slow = jax.jit(lambda a: lax.fori_loop(0, 40, lambda i, b: jnp.tanh(b @ a), a))
big = jnp.eye(300)
slow(big).block_until_ready()
def bench(f):
    start = time.time()
    f(big)
    return time.time() - start
"""
QUICK = """
step = jax.jit(lambda v: v + 1)
step(x)
def loader(count, seconds):
    for _ in range(count):
        time.sleep(seconds)
        yield
"""


def found(report, kind):
    return [note for note in report.notes if note.kind == kind]


@pytest.mark.parametrize(("turns", "seconds"), [(10, 0.05), (100, 0.005)], ids=["unrolled", "folded"])
def test_a_slow_loader_leaves_the_device_idle(nb, turns, seconds):
    nb.run(QUICK)
    (note,) = found(nb.tenzr(f"pass\nfor _ in loader({turns}, {seconds}):\n    x = step(x)"), "overhead")
    assert (note.line, note.source, note.fields["function"]) == (2, "time.sleep(seconds)", "step")
    assert 0.5 < note.fields["share"] <= 1 and note.fields["each"] > seconds / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "model"),
    [
        ("nnx.jit", "nnx.Sequential(*[nnx.Sequential() for _ in range(400)])"),
        ("eqx.filter_jit", "[eqx.nn.Identity() for _ in range(2000)]"),
    ],
)
def test_a_librarys_wrapper_is_put_at_the_line_that_calls_it(nb, wrapper, model):
    nb.ns[wrapper[:3]] = need({"nnx": "flax.nnx", "eqx": "equinox"}[wrapper[:3]])
    nb.run(f"model = {model}\n@{wrapper}\ndef step(model, v):\n    return v + 1\nstep(model, x)")
    nb.tenzr("step(model, x)")
    cell = "until = time.time() + 0.6\nfor i in itertools.count():\n    x = step(model, x)\n"
    (note,) = found(nb.tenzr(cell + "    if i > 5 and time.time() > until: break"), "overhead")
    assert (note.line, note.source) == (3, "x = step(model, x)") and wrapper in note.message


@pytest.mark.parametrize("more", ["float(big[0, 0])", "time.sleep(0.005)"])
def test_a_loop_that_keeps_the_device_busy_has_no_overhead(nb, more):
    nb.run(SLOW)
    assert not found(nb.tenzr(f"for _ in range(6):\n    big = slow(big)\n    {more}"), "overhead")


def test_neither_the_recorder_nor_a_compile_is_overhead(nb):
    nb.run("state = [x] * 200\nstep = jax.jit(lambda state: state[0])\nother = jax.jit(lambda v: time.sleep(0.3) or v)")
    cell = "for i in range(40):\n    y = step(state)\n    if i == 20: other(x)"
    assert not found(nb.tenzr(cell), "overhead")


@pytest.mark.parametrize(
    ("cell", "line", "source"),
    [
        ("t = time.perf_counter()\ny = slow(big)\ntook = time.perf_counter() - t", 3, "took = time.perf_counter() - t"),
        ("a = clock()\ny = slow(big)\nb = clock()\nprint(y.sum(), b - a)", 3, "b = clock()"),
        ("for _ in range(2):\n    a = clock()\n    slow(big)\n    print(clock() - a)", 4, "print(clock() - a)"),
        ("bench(lambda a: slow(a).block_until_ready())\nbench(slow)", 2, "return time.time() - start"),
    ],
)
def test_a_stopwatch_that_does_not_wait_is_blamed_where_it_stops(nb, cell, line, source):
    nb.run(SLOW + "big.sum()")
    nb.tenzr("slow(big).block_until_ready()")  # A first observed call searches the heap, which can take long.
    assert [(note.line, note.source) for note in found(nb.tenzr(cell), "timer")] == [(line, source)]


def test_a_stopwatch_that_waits_gets_no_note(nb):
    nb.run(SLOW)
    cell = """
        before = slow(big)
        a = clock()
        y = np.asarray(slow(big))
        took = clock() - a
        a = clock()
        y = slow(big)
        dispatch = clock() - a
        jax.block_until_ready(y)
        whole = clock() - a
        for i in range(2):
            y = slow(big)
            if i == 0: print(y[0, 0].item(), clock() - a)
        stamp = time.time()
        after = slow(big)
        stamp = time.time()
    """
    assert not found(nb.tenzr(cell), "timer")
