"""The notes `host-read`, `constant`, `stale` and `churn`."""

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
        "z = f'{y:.2f}'",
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


def test_a_read_in_a_helper_points_at_the_cell_and_names_the_helper(nb):
    nb.run("def clip(v):\n    return v if v.max() < 1 else v / 2")
    ((line, message),) = messages(nb.tenzr("y = -x\nz = clip(x)"), "host-read")
    assert line == 2 and "clip, line 2" in message and "jnp.where" in message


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


SETUP = """
gain, table, host, config, act = 2.0, jnp.ones(4), np.ones(4, 'f4'), {'lr': 0.1, 'step': 0}, jnp.tanh
class Options: pass
options = Options(); options.scale, options.seen = 1.0, 0
def helper(v):
    return v + 1
traces = []
@jax.jit
def f(v):
    traces.append(v.shape)
    return act(helper(v) * gain * table * host * config['lr'] * options.scale)
y = f(x)
"""


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("gain = 5.0", "gain: 2.0 → 5.0"),
        ("table = table + 1", "table has other values"),
        ("host[0] = 7", "host has other values"),
        ("config['lr'] = 0.5", "config['lr']: 0.1 → 0.5"),
        ("options.scale = 3.0", "options.scale: 1.0 → 3.0"),
        ("act = jnp.sin", "act: tanh → sin"),
        ("def helper(v):\n    return v + 2", "helper has other code"),
        ("def helper(v):\n    return v + 1", None),
        ("table = jnp.ones(4)", None),
        ("config['step'] = options.seen = 9", None),
        ("f(x[:1])", None),
    ],
)
def test_stale(nb, change, says):
    assert not kinds(nb.tenzr(SETUP))
    nb.run(change)
    traces = list(nb.ns["traces"])
    found = messages(nb.tenzr("z = -x\ny = f(z)"), "stale")
    assert [(line, says in message) for line, message in found] == ([(2, True)] if says else [])
    assert nb.ns["traces"] == traces


ADAM = "import optax\nopt = optax.adam(0.1)\nf = jax.jit(lambda v: opt.update(v, opt.init(v))[0])"


@pytest.mark.parametrize(
    ("setup", "change", "says"),
    [
        (ADAM, "opt = optax.adam(0.5)", "-0.1 → -0.5"),
        (ADAM, "opt = optax.adam(0.1)", None),
        ("from flax import nnx\nnet = nnx.Linear(4, 1, rngs=nnx.Rngs(0))\nf = jax.jit(lambda v: net(v))", "net.kernel[...] *= 2", "net.kernel has other values"),
        ("class M:\n    k = 1\n    @functools.partial(jax.jit, static_argnums=0)\n    def go(self, v):\n        return v * self.k\nm = M(); f = m.go", "m.k = 3", "self.k: 1 → 3"),
        ("cfg, calls = {'a': 1}, [0]\n@jax.jit\ndef f(v):\n    calls[0] += 1\n    out = {}\n    out['y'] = v * cfg['a']\n    return out", "cfg['a'] = 2; f(x[:1])", "(cfg['a']: 1 → 2)"),
        ("import flax.linen as nn\nk = 1\nclass N(nn.Module):\n    def __call__(self, v):\n        return v * k\nnet = N()\nf = jax.jit(lambda v: net.apply({}, v))", "k = 2", "k: 1 → 2"),
    ],
)  # fmt: skip
def test_stale_objects(nb, setup, change, says):
    nb.run(setup)
    assert [kinds(nb.tenzr("y = f(x)")) for _ in range(2)] == [set(), set()]
    nb.run(change)
    assert [says in message for _, message in messages(nb.tenzr("y = f(x)"), "stale")] == [True] * bool(says)


def test_stale_under_grad_and_within_one_cell(nb):
    cell = "lr = 1.0\nf = jax.jit(lambda v: (v * lr).sum())\nfor lr in (1.0, 2.0):\n    y = jax.grad(f)(x)"
    assert [line for line, _ in messages(nb.tenzr(cell), "stale")] == [4]


def test_a_newer_trace_is_not_stale(nb):
    nb.tenzr("gain = 2.0\nf = jax.jit(lambda v: v * gain)\ny = f(x)")
    nb.run("gain = 3.0")
    assert "stale" not in kinds(nb.tenzr("y = f(x[:2])"))


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("tick += 1\ny = x / tick", "(1.0 → 2.0 → 3.0)"),
        ("tick += 1\nx = jnp.concatenate([x, x])", "x had another shape on each of the last 3 runs"),
        ("tick += 1\ny = x[:tick]", "f32[1] → f32[2] → f32[3]"),
    ],
)
def test_churn_from_the_third_run(nb, cell, says):
    nb.run("tick = 0")
    found = [messages(nb.tenzr(cell), "churn") for _ in range(3)]
    assert found[:2] == [[], []] and found[2][0][0] == 2 and says in found[2][0][1]


def test_a_hit_ends_churn(nb):
    for value in (1, 2, 2, 3):
        nb.ns["tick"] = value
        assert not kinds(nb.tenzr("y = x / tick"))


def test_notes_have_lines(nb):
    report = nb.tenzr("n = 3\ny = jnp.ones(n) * 2\njax.debug.print('{}', y)")
    assert {note.kind: note.line for note in report.notes} == {"no-inputs": 2, "effect": 3}
    assert jax.numpy.array_equal(nb.ns["y"], jnp.full(3, 2.0))
