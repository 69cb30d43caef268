"""The notes `host-read` and `constant`, and the note on a donated array."""

import jax
import jax.numpy as jnp
import pytest

import tenzr_lab as tz
from tests.support.shell import kinds


def messages(report, kind):
    return [(note.line, note.message) for note in report.notes if note.kind == kind]


@pytest.mark.parametrize(
    "line",
    [
        "z = 1 if y > 0 else 2",
        "assert y > 0",
        "z = float(y)",
        "z = int(y)",
        "z = y.item()",
        "z = x.tolist()",
        "z = math.sqrt(y)",
        "z = max(y, 3)",
        "z = [0, 1, 2][n]",
        "z = range(n)",
        "if y > 0: print('positive')",
        "print('positive' if y > 0 else 'negative')",
        "print('positive' if float(y) > 0 else 'negative')",
        "print(x[x > 2])",
        "jnp.zeros(int(n))",
        "jnp.log(float(y))",
        "z = x / float(y); print(z)",
        "s = float(y); print(s); z = x / s; print(z)",
        "s = y.item(); print(s); z = 1 if s > 0 else 2",
        "seen = []; seen.append(float(y)); z = 1 if seen[-1] > 0 else 2",
        "d = {}; d['s'] = float(y); z = x / d['s']",
        "h = []; h.append(float(y)); z = x * h[0]",
        "a, b = float(y), 1; print(b); z = x * a",
        "scale = lambda v: v / float(v.sum()); print(scale(x))",
        "z = x if isinstance(y, jax.core.Tracer) or y > 0 else -x",
        "if not isinstance(y, jax.core.Tracer): assert y > 0",
        "try: z = float(y)\nexcept TypeError: z = 0",
        "try: z = float(y)\nexcept jax.errors.ConcretizationTypeError: z = 0",
        "try: z = float(y)\nexcept KeyError: z = 0",
        "try: z = float(y)\nexcept Exception: raise",
        "z = jnp.zeros(n)",
        "z = jnp.arange(n)",
        "z = x.reshape(n, -1)",
        "z = x[:n]",
        "z = x[x > 2]",
        "z = jnp.unique(x)",
        "z = jnp.nonzero(x)",
        "z = jnp.repeat(x, n)",
        "z = jax.grad(lambda v: v if v > 0 else -v)(y)",
        "print(y, x)",
        "z = f'{y} {x!r}'",
        "z = x[n]",
        "z = x ** n",
        "z = x.at[n].set(y)",
        "z = jnp.roll(x, n)",
        "z = jnp.where(y > 0, x, 0)",
        "z = lax.dynamic_slice(x, (n,), (1,))",
        "z = lax.cond(y > 0, jnp.sin, jnp.cos, x)",
        "z = lax.fori_loop(0, n, lambda i, v: v + 1, x)",
        "z = jax.random.key(n)",
        "z = jnp.linspace(0, y, 3)",
        "z = len(x) + x.shape[0]",
    ],
)
def test_host_read_is_noted_exactly_where_jit_refuses(nb, line):
    cell = f"y = x.sum(); n = (x > 2).sum()\n{line}"
    refused = nb.attempt("@jax.jit\ndef f(x):\n    " + cell.replace("\n", "\n    ") + "\nf(x)").error is not None
    assert [line for line, _ in messages(nb.tenzr(cell), "host-read")] == [2] * refused


@pytest.mark.parametrize(
    "lines",
    [
        "print(f'loss {y:.3f}')",
        "print('loss', y.item(), x.tolist(), bool(y > 0))",
        "print('%.3f' % y, '{:.3f}'.format(y))",
        "print([round(float(v), 2) for v in x], math.exp(y) / n)",
        "title = f'{float(y) * n:.2f}'",
        "float(y)",
        "value = float(y)\nprint(value)",
        "a, b = float(y), int(y)\nprint(a, b)",
        "total = 0\nfor v in x:\n    total += v.item()\nprint(total / n)",
        "losses = []\nlosses.append(float(y))\nmean = np.mean(losses)\nprint(mean)",
        "history = {}\nhistory['loss'] = float(y)",
        "logging.getLogger().debug('%f', float(y))",
        "metrics = {}\nmetrics.update(loss=100 * y.item())",
        "def accuracy(v):\n    return float(v.mean())\nprint(accuracy(x))",
        "def each(v):\n    return [float(item) for item in v]\nprint(each(x))",
        "def step(v):\n    return v * 2, float(v.sum())\nw, loss = step(x)\nz = w + 1\nprint(loss)",
        "def fit(w):\n    seen = []\n    seen.append(float(w.sum()))\n    return w * 2, seen\nw, seen = fit(x)",
        "print(jax.tree.map(lambda v: float(v.sum()), [x, y]))",
    ],
)
def test_a_read_that_only_logs_gets_no_note(nb, lines):
    nb.run("import logging\nn = 4")
    assert not messages(nb.tenzr(f"y = x.sum()\n{lines}"), "host-read")


def test_a_helpers_read_is_noted_only_where_its_value_is_used(nb):
    nb.run("def total(v):\n    return float(v.sum())")
    assert [line for line, _ in messages(nb.tenzr("print(total(x))\nz = x / total(x)"), "host-read")] == [2]


def test_a_read_that_jit_has_just_traced_gets_no_note(nb):
    assert not messages(nb.tenzr("n = (x > 2).sum()\nz = jax.jit(lambda v: v[: int(n)])(x)"), "host-read")


@pytest.mark.parametrize(
    "body",
    [
        "if not_jax_tracer(ok):\n        if not np.all(ok):\n            raise ValueError",
        "if isinstance(ok, jax.core.Tracer):\n        return\n    require(ok)",
    ],
)
def test_a_guarded_argument_check_gets_no_note(nb, body):
    """A library that is not in site-packages, such as a clone of NumPyro, counts as the user's code."""
    nb.run("def not_jax_tracer(v):\n    return not isinstance(v, jax.core.Tracer)\ndef require(v):\n    assert v.all()")
    nb.run(f"def check(ok):\n    {body}\njax.jit(check)(x > 0)")
    assert [line for line, _ in messages(nb.tenzr("check(x > 0)\nrequire(x > 0)"), "host-read")] == [2]


def test_a_read_in_a_helper_points_at_the_cell_and_names_the_helper(nb):
    nb.run("def clip(v):\n    return v if v.max() < 1 else v / 2")
    ((line, message),) = messages(nb.tenzr("y = -x\nz = clip(x)"), "host-read")
    assert line == 2 and "clip, line 2" in message and "jnp.where" in message


@pytest.mark.slow
def test_a_plot_is_no_host_read(nb):
    assert not kinds(nb.tenzr("import matplotlib.pyplot as plt\nplt.plot(x, x * 2)\nplt.title(x.sum())\nplt.close()"))


@pytest.mark.parametrize("make", ["jnp.ones((600, 600))", "np.ones((600, 600), 'f4')"])
@pytest.mark.parametrize("body", ["(grid * q[0]).sum()", "lax.scan(lambda c, v: (c + (grid * v).sum(), c), 0.0, q)"])
def test_a_large_constant_is_named(nb, make, body):
    nb.run(f"grid = {make}\n@jax.jit\ndef f(q):\n    return {body}")
    ((line, message),) = messages(nb.tenzr("y = -x\ny = f(y)"), "constant")
    assert line == 2 and message.startswith("f closes over grid (f32[600,600], 1.44 MB)")


def test_constants_of_functions_and_of_the_same_cell(nb):
    grid = jnp.ones((600, 600))
    assert "grid" in messages(tz.explore(lambda q: grid * q, 1.0, no_time=True), "constant")[0][1]
    assert "constant" in kinds(nb.tenzr("g = jnp.ones((600, 600)) * x[0]\ny = jax.jit(lambda q: g * q)(2.0)"))
    assert not kinds(nb.tenzr("y = jax.jit(lambda q: x * q)(x) + jax.jit(lambda a: a.sum())(g)"))


def test_notes_have_lines(nb):
    report = nb.tenzr("n = 3\ny = jnp.ones(n) * 2\njax.debug.print('{}', y)")
    assert {note.kind: note.line for note in report.notes} == {"no-inputs": 2, "effect": 3}
    assert jax.numpy.array_equal(nb.ns["y"], jnp.full(3, 2.0))


DONOR = (
    "update = jax.jit(lambda p: {'w': p['w'] + 1}, donate_argnums=0)\np, other = {'w': jnp.ones(5)}, {'w': jnp.ones(5)}"
)


def after_error(nb, cell):
    before, error = tz.last(), nb.attempt(f"%%tenzr -q\n{cell}").error
    assert "deleted" in str(error)
    return [] if tz.last() is before else [(note.line, note.source, note.message) for note in tz.last().notes]


@pytest.mark.parametrize("use", ["p['w'] + 1", "update(p)", "p['w'].block_until_ready()"])
def test_a_deleted_array_is_traced_to_the_line_that_donated_it(nb, use):
    nb.run(DONOR)
    ((line, source, message),) = after_error(nb, f"pass\nq = update(p)\nr = update(other)\n{use}")
    assert (line, source) == (2, "q = update(p)")
    assert message.startswith("p['w'] (f32[5]) was deleted when `q = update(p)` donated it to update.")


@pytest.mark.parametrize("magic", ["%%tenzr -q --no-time\n", ""])
def test_a_donation_in_an_earlier_cell_is_found(nb, magic):
    nb.run(DONOR)
    nb.run(f"{magic}q = update(p)")
    ((line, source, message),) = after_error(nb, "z = -p['w']")
    assert (line, source) == (None, "q = update(p)") and "in an earlier cell" in message


def test_a_donation_in_a_folded_loop_is_a_guess_and_a_deletion_is_no_donation(nb):
    nb.run(DONOR)
    cell = "for i in range(99):\n    best = p if i == 90 else best\n    p = update(p)\nr = update(other)\n-best['w']"
    ((line, _, message),) = after_error(nb, "best = None\n" + cell)
    assert line == 4 and "probably `p = update(p)`" in message
    assert after_error(nb, "v = jnp.ones(5)\nv.delete()\n-v") == []
