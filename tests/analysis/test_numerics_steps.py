"""A NaN in a training loop: the first bad step, its op, the batch's bad element, and how the values grew."""

import random

import pytest

from tenzr_lab.introspect import bytecode
from tests.support.shell import run_both_ways

ASKED = "--no-time --show numerics"
FIT = """
X, Y = jnp.ones((90, 16, 8)) / 8, np.linspace(1, 2, 90 * 16, dtype='f4').reshape(16, 90).T.copy()
def fit(p, x, y, rate=0.1):
    target = jnp.log(y)
    loss, g = jax.value_and_grad(lambda p: jnp.mean((x @ p - target) ** 2))(p)
    return p - rate * g, loss
jitted, donating = jax.jit(fit), jax.jit(fit, donate_argnums=0)
def train(step, rounds):
    p = jnp.zeros(8)
    for i in range(rounds):
        p, loss = step(p, X[i], Y[i])
    return p
"""


def the_note(report):
    (note,) = [note for note in report.notes if note.kind == "numerics"]
    return note


@pytest.mark.parametrize(
    ("step", "rounds", "bad"),
    [("jitted", 90, 0), ("jitted", 90, 62), ("donating", 90, 80), ("donating", 12, 5), ("fit", 90, 70)],
)
def test_a_bad_batch_is_found_at_its_step(nb, step, rounds, bad):
    nb.run(f"{FIT}Y[{bad}, 7] = -1")
    note = the_note(nb.tenzr(f"p = train({step}, {rounds})", ASKED))
    assert note.message.startswith(f"step {bad} (from 0) is the first") and note.source == "target = jnp.log(y)"
    assert "log(-1) = NaN at index [7]" in note.message and "learning rate" not in note.message
    assert ("y[7] is -1" in note.message) == (bad > 0 and step != "fit")


def test_a_nan_in_the_data_names_the_argument_and_the_element(nb):
    nb.run(f"{FIT}Y[75, 3] = np.nan")
    note = the_note(nb.tenzr("p = train(jitted, 90)", ASKED))
    assert (
        "step 75 " in note.message
        and "the input y, which has 1 NaN among 16 elements, the first at [3]" in note.message
    )


def test_values_that_grew_point_to_the_learning_rate(nb):
    nb.run(f"{FIT}fast = jax.jit(functools.partial(fit, rate=30.0))")
    note = the_note(nb.tenzr("p = train(fast, 90)", ASKED))
    nb.run(
        "p, finite = jnp.zeros(8), []\nfor i in range(90):\n    p, loss = fast(p, X[i], Y[i])\n    finite.append(bool(jnp.isfinite(loss)))"
    )
    assert f"step {nb.ns['finite'].index(False)} " in note.message and "learning rate" in note.message


@pytest.mark.slow
def test_masks_padding_and_cleaned_values_are_not_the_first_bad_step(nb):
    nb.run(
        f"""{FIT}Y[70, 7] = -1
@jax.jit
def step(p, log, i, y):
    p, loss = fit(p, X[0], y)
    return p, log.at[i].set(loss), jnp.where(y > 1.5, y, -jnp.inf)
"""
    )
    cell = """
        p, log = jnp.zeros(8), jnp.full(90, jnp.nan)
        for i in range(90):
            cleaned = jnp.where(x > 2, jnp.sqrt(x - 2), 0)
            p, log, masked = step(p, log, i, Y[i])
        """
    note = the_note(nb.tenzr(cell, ASKED))
    assert "step 70 " in note.message and note.source == "target = jnp.log(y)"
    nb.run("Y[70, 7] = 1")
    assert not [note for note in nb.tenzr(cell, ASKED).notes if "first to make" in note.message]


@pytest.mark.slow
def test_a_nan_planted_in_any_layer_at_any_step_is_located(nb):
    nb.run(
        """
        def loss(ws, gains):
            h = x
            for index, w in enumerate(ws):
                h = jnp.tanh(w @ h) * jnp.sqrt(gains[index])
            return (h ** 2).mean()
        @functools.partial(jax.jit, donate_argnums=0)
        def step(ws, gains):
            return jax.tree.map(lambda w, g: w - 0.01 * g, ws, jax.grad(loss)(ws, gains))
        """
    )
    draw = random.Random(0)
    for step, layer in ((draw.randrange(100), draw.randrange(3)) for _ in range(4)):
        nb.run(f"ws, G = [jnp.eye(4) for _ in range(3)], np.ones((100, 3), 'f4')\nG[{step}, {layer}] = -1")
        message = the_note(nb.tenzr("for gains in G:\n    ws = step(ws, gains)", ASKED)).message
        assert f"step {step} " in message and f"in round {layer} (from 0) of 3: sqrt(-1)" in message


@pytest.mark.parametrize(("share", "said"), [(1e9, "step 70 (from 0)"), (0, "--show numerics")])
def test_unasked_the_watch_finds_the_step_if_it_is_cheap_or_else_names_the_flag(nb, monkeypatch, share, said):
    monkeypatch.setattr("tenzr_lab.capture.nonfinite._SHARE", share)
    nb.run(f"{FIT}Y[70, 7] = -1")
    assert said in the_note(nb.tenzr("p = train(donating, 90)")).message


def test_the_watch_changes_no_result():
    plain, watched, _ = run_both_ways(f"{FIT}Y[70, 7] = -1", "p = train(donating, 90)", "p", ASKED)
    assert plain == watched


def test_the_search_goes_through_a_check_of_equinox(nb):
    nb.run(
        "import equinox as eqx\n@jax.jit\ndef f(v):\n    v = eqx.error_if(v, v.sum() > 99, 'no')\n    return jnp.sqrt(v - 2)"
    )
    assert the_note(nb.tenzr("y = f(x)")).source == "return jnp.sqrt(v - 2)"


def test_unasked_the_watch_does_not_wait_inside_a_stopwatch(nb, monkeypatch):
    monkeypatch.setattr("tenzr_lab.capture.nonfinite._SHARE", 1e9)
    nb.run(f"{FIT}Y[70, 7] = -1")
    timed = "start = time.perf_counter()\np = train(jitted, 90)\n{}took = time.perf_counter() - start"
    assert "--show numerics" in the_note(nb.tenzr(timed.format(""))).message
    assert "step 70 " in the_note(nb.tenzr(timed.format("p.block_until_ready()\n"))).message


def test_a_token_outside_the_vocabulary_is_named(nb, monkeypatch):
    monkeypatch.setattr("tenzr_lab.pipeline.calls.LARGE_OPS", 2)
    nb.run(
        """
        import flax.linen as nn
        size, batches = 10, np.arange(420).reshape(70, 2, 3) % 10
        batches[66, 1, 2] = 10
        @jax.jit
        def step(table, ids):
            return table + nn.Embed(size, size).apply({'params': {'embedding': table}}, ids).mean()
        """
    )
    report = nb.tenzr("table = jnp.zeros((10, 10))\nfor ids in batches:\n    table = step(table, ids)", ASKED)
    assert "step 66 " in the_note(report).message and "ids[1, 2] is 10; earlier steps had 0 to 9" in str(report)
    assert "the loop makes a NaN" in str(report)


def test_a_layer_that_is_made_and_called_at_once_goes_by_its_class():
    code = compile("nn.Embed(c.vocab, c.width)(ids)", "", "eval")
    last = max(step.offset for step in bytecode.instructions(code) if step.opname == "CALL")
    assert bytecode.function_called(code, last) == "Embed"


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("for i in range(90):\n    if i % 4 == 0:\n        p, _ = jitted(p, X[i], Y[i])", "the step with i = 72 "),
        ("for y in Y:\n    p = jitted(p, X[0], y)[0] if y[0] < 1.02 else jitted(p, X[1], y)[0]", "step 72 "),
        (
            "for epoch in range(3):\n    for i in range(30):\n        p, _ = jitted(p, X[i], Y[30 * epoch + i])",
            "epoch = 2, i = 12 ",
        ),
        (
            "for i, y in enumerate(Y):\n    a = hide(y)\n    b = hide(y)\n    c = hide(y)\n    d = hide(y)\n    e = hide(y)\n"
            "    p, _ = jitted(p, X[i], y)",
            "step 72 ",
        ),
    ],
    ids=["now and then", "two branches", "epochs", "after masks"],
)
def test_the_step_is_the_one_that_the_loop_counts(nb, cell, said):
    nb.run(f"{FIT}Y[72, 7] = -1\np, hide = jnp.zeros(8), jax.jit(lambda y: jnp.where(y > 1.5, y, -jnp.inf))")
    assert said in the_note(nb.tenzr(cell, ASKED)).message


def test_a_loop_that_asserts_gets_its_step_below_the_error(nb):
    nb.run(f"{FIT}Y[72, 7] = -1\np = jnp.zeros(8)")
    outcome = nb.attempt(
        f"%%tenzr {ASKED}\nfor y in Y:\n    p, loss = jitted(p, X[0], y)\n    assert np.isfinite(loss)"
    )
    assert type(outcome.error) is AssertionError and "step 72 (from 0) is the first" in outcome.out


def test_slow_growth_is_growth_and_an_element_that_the_op_never_sees_is_not_blamed(nb):
    nb.run("grow, rows = jax.jit(lambda p, row: (p * 1.1, row.sum())), np.ones((1000, 2), 'f4')\nrows[916] = 0")
    message = the_note(nb.tenzr("p = x\nfor row in rows:\n    p, total = grow(p, row)", ASKED)).message
    assert message.startswith("step 916 ") and "learning rate" in message and "row[0]" not in message
    assert "lambda(…)[0] has infinity" in message


def test_a_shard_map_is_blamed_at_its_step(nb):
    nb.run(
        "mesh = jax.sharding.Mesh(jax.devices(), 'd')\n"
        "f = jax.jit(jax.shard_map(lambda v: jnp.log(v), mesh=mesh, in_specs=jax.P('d'), out_specs=jax.P('d')))"
    )
    assert "step 1 " in the_note(nb.tenzr("for i in range(3):\n    y = f(x - i)", ASKED)).message


def test_unasked_the_watch_outlasts_the_ops_that_set_a_loop_up(nb, monkeypatch):
    monkeypatch.setattr("tenzr_lab.capture.nonfinite._SHARE", 1e9)
    monkeypatch.setattr("tenzr_lab.capture.nonfinite._MAX_UNWATCHED", 10)
    nb.run(f"{FIT}Y[70, 7] = -1")
    assert "step 70 " in the_note(nb.tenzr(f"y = x{' + 1' * 20}\np = train(jitted, 90)")).message
