"""The note `broadcast`."""

import pytest

import tenzr_lab as tz
from tests.support import need

SETUP = """
X, w, y = jnp.ones((6, 3)), jnp.ones((3, 1)), jnp.arange(6.0)
labels = jnp.ones((6, 1))
column = y[:, None] * 2
host_column = np.arange(6.0)[:, None]
def loss(w):
    guess = jnp.tanh(X @ w + 1)
    return ((guess - y) ** 2).mean()
head = lambda out: out[:, :1]
"""


def blamed(report):
    return [(note.line, note.source) for note in report.notes if note.kind == "broadcast"]


ACCIDENTS = """\
z = X @ w - y
z = y * jax.nn.sigmoid(X @ w)
z = X @ w - np.ones(6)
z = (head(X @ X.T) - y).sum()
z = jnp.where(X @ w > 0, y, 0)
z = jax.vmap(lambda row: w.T @ row + 1)(X) - y
z = jnp.split(X @ jnp.ones((3, 2)), 2, axis=1)[0] - y
z = jnp.ones((2, 6, 3)) @ w - y
z = jnp.abs(X.sum(1) - labels).mean()
z = (X.argmax(1) == labels).mean()
z = jax.jit(lambda a, b: ((a - b) ** 2).mean())(labels, y)
z = jax.jit(lambda v: ((X @ v - labels) ** 2).mean())(w[:, 0])
z = lax.scan(lambda c, _: (c + (X @ w - y).sum(), None), 0.0, length=2)
"""


@pytest.mark.slow
def test_a_column_that_meets_a_vector_is_blamed(nb, monkeypatch):
    monkeypatch.setattr("tenzr_lab.capture.broadcasts._MAX_NOTES", 100)
    nb.run(SETUP)
    report = nb.tenzr(ACCIDENTS)
    assert blamed(report) == list(enumerate(ACCIDENTS.splitlines(), 1))
    assert "a column f32[6,1] meets a vector f32[6], so the result is f32[6,6]" in str(report.notes)


def test_a_function_that_is_explored_is_blamed(nb):
    nb.run(SETUP)
    assert blamed(tz.explore(nb.ns["loss"], nb.ns["w"], no_time=True)) == [(7, "return ((guess - y) ** 2).mean()")]


@pytest.mark.parametrize(
    "call",
    [
        "jax.grad(loss)(w)",
        "jax.jit(jax.grad(loss))(w)",
        "jax.vmap(loss)(jnp.stack([w, w]))",
        "[loss(w) for _ in range(70)]",
    ],
)
def test_the_helpers_line_is_blamed_once_and_again_on_a_rerun(nb, call):
    nb.run(SETUP)
    for _ in range(2):
        report = nb.tenzr(f"pass\nz = {call}")
        assert blamed(report) == [(2, "return ((guess - y) ** 2).mean()")]
    assert "in loss, line 7, a column f32[" in str(report)


def test_a_librarys_loss_is_put_at_the_line_that_calls_it(nb):
    need("optax")
    line = "return optax.sigmoid_binary_cross_entropy(X @ w, y).mean()"
    nb.run(f"{SETUP}\nimport optax\ndef loss(w):\n    {line}")
    assert blamed(nb.tenzr("g = jax.jit(jax.grad(loss))(w)")) == [(1, line)]


ON_PURPOSE = """
a = ((y[:, None] - y) ** 2).mean()
c = y.reshape(-1, 1)
b = (c - y).mean()
e = jnp.expand_dims(y, 1)
d = (jnp.sin(e) * y).sum()
norms = (X**2).sum(1, keepdims=True)
f = (norms + (X**2).sum(1) - 2 * X @ X.T).mean()
square = X @ X.T
g = (square / square.sum(1, keepdims=True)).mean(), jax.nn.softmax(square), square * (X @ w), square + y
h = jnp.outer(X @ w, y).sum(), jnp.kron(X @ w, y), jnp.cov(X), jnp.vander(y), jnp.tril(square), jax.nn.one_hot(X.argmax(1), 6)
steps = jnp.arange(6)
rows = steps[:, None]
mask = jnp.where(rows >= steps, square, 0).sum()
scores = X @ w
i = scores - scores.T, scores - scores.ravel(), scores - y[None, :], scores[:, 0] - y, scores - labels
first = X[:, :1]
m = (first - y).mean()
n = jax.vmap(lambda score: score - y)(scores)
o = scores * jnp.ones(4)
p = (square @ c) * y
"""
INPUTS_ON_PURPOSE = """
j = (column - y).mean(), (host_column - y).mean()
k = labels * y
apart = lambda a, b: jnp.abs(a - b).mean()
q = apart(np.arange(6.0)[:, None], y)
"""


def test_an_axis_that_was_added_on_purpose_gets_no_note(nb):
    nb.run(SETUP)
    assert blamed(nb.tenzr("\n".join(ON_PURPOSE.splitlines()[:6]) + "\n" + INPUTS_ON_PURPOSE)) == []
    body = ON_PURPOSE.replace("\n", "\n    ")
    nb.run(f"@jax.jit\ndef whole(X, w, y, labels):{body}return a, b, d")
    assert blamed(nb.tenzr("z = whole(X, w, y, labels)")) == []
